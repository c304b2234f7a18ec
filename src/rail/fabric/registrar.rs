//! Registers tensors' memory with one NIC. Where that pins pages, a worker near the NIC does it, so
//! that all rails pin at once and none holds up a message.

use std::sync::{Arc, Once};

use crossbeam::queue::SegQueue;
use ofi::{Access, Domain};
use topology::CpuList;

use super::locked::{Locked, Unregistered};
use crate::{
    memory::{Memory, Span},
    mover::{Lookup, Registry, Window, Workers},
    rail::Remote,
};

/// Pinning this much takes a millisecond or two, which is all that a transfer waits before it
/// starts. A terabyte still takes fewer regions than a NIC has.
const WINDOW: usize = 32 << 20;

/// A registered window. Reads into it share it.
pub(super) type Region = Arc<Locked<Arc<Memory>>>;

pub(super) struct Registrar {
    /// None where registering pins nothing, and so takes no time.
    worker: Option<Workers>,
    registry: Registry<Region>,
    domain: Domain,
    done: Arc<SegQueue<Done>>,
    /// How many regions the worker has yet to report closed.
    closing: usize,
}

/// Memory comes back with these, since its owner's destructor could wait for the worker.
enum Done {
    Registered(Window, Option<Region>),
    Closed(Arc<Memory>),
}

impl Registrar {
    /// The result must outlive the domain's endpoints.
    pub fn new(domain: Domain, cpus: Option<CpuList>) -> Self {
        let pins = domain.offer().provider.locks_memory();
        Self {
            worker: pins.then(|| Workers::new("railcast-pin", 1, cpus)),
            registry: Registry::new(if pins { WINDOW } else { usize::MAX }),
            domain,
            done: Arc::default(),
            closing: 0,
        }
    }

    #[cfg(test)]
    pub fn domain(&self) -> Domain {
        self.domain.clone()
    }

    /// Finds the region in which `span` starts, or begins to register that.
    pub fn look_up(&mut self, span: &Span) -> Lookup<'_, Region> {
        self.registry.look_up(span);
        while let Some(window) = self.registry.poll_request() {
            let Some(worker) = &mut self.worker else {
                self.registry.handle_answer(&window, register(&self.domain, &window));
                continue;
            };
            let (domain, done) = (self.domain.clone(), self.done.clone());
            worker.submit(move || {
                let region = register(&domain, &window);
                done.push(Done::Registered(window, region));
            });
        }
        self.registry.look_up(span)
    }

    /// Where peers find the start of `span`, if that is registered.
    pub fn remote(&mut self, span: &Span) -> Option<Remote> {
        let Lookup::Found { region, range } = self.look_up(span) else { return None };
        let ofi::Remote { key, address } = region.region.remote(range.start);
        Some(Remote { key, address })
    }

    /// Whether the worker has something to report, which only a poll finds.
    pub fn is_busy(&self) -> bool {
        self.registry.has_pending() || self.closing > 0
    }

    /// Closes the regions of freed blocks, and says whether any registration has ended.
    pub fn poll(&mut self) -> bool {
        let mut has_registered = false;
        while let Some(done) = self.done.pop() {
            match done {
                Done::Registered(window, region) => {
                    has_registered = true;
                    if let Some(unwanted) = self.registry.handle_answer(&window, region) {
                        self.close(unwanted);
                    }
                }
                Done::Closed(memory) => {
                    self.closing -= 1;
                    drop(memory);
                }
            }
        }
        while let Some(regions) = self.registry.poll_retired() {
            for region in regions {
                self.close(region);
            }
        }
        has_registered
    }

    fn close(&mut self, region: Region) {
        let Some(worker) = &mut self.worker else { return };
        let done = self.done.clone();
        self.closing += 1;
        worker.submit(move || {
            let memory = region.owner.clone();
            drop(region);
            done.push(Done::Closed(memory));
        });
    }
}

fn register(domain: &Domain, Window { memory, range, .. }: &Window) -> Option<Region> {
    let access = if memory.is_writable() {
        Access::REMOTE_READ | Access::READ_INTO
    } else {
        Access::REMOTE_READ
    };
    let start = memory.as_ptr().wrapping_add(range.start);
    // SAFETY: the window lies in the memory. Its region is closed only after the endpoint, or once
    // the block is retired. Whoever starts or exposes a transfer keeps the block until it is over.
    let region = unsafe { Locked::new(domain, memory.clone(), start, range.len(), access) };
    region.inspect_err(|why| report(range.len(), why)).ok().map(Arc::new)
}

/// Warns once for each kind of cause, since the same one tends to hit every block.
fn report(bytes: usize, why: &Unregistered) {
    static OVER_LIMIT: Once = Once::new();
    static OTHER: Once = Once::new();
    let once = match why {
        Unregistered::OverLimit { .. } => &OVER_LIMIT,
        _ => &OTHER,
    };
    once.call_once(|| {
        tracing::warn!("copying through messages, slowly: cannot register {bytes} bytes: {why}");
    });
    tracing::debug!(bytes, %why, "window not registered");
}
