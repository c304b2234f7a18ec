//! Registers tensors' memory with one NIC. Where that pins pages, a worker near the NIC does it, so
//! that all rails pin at once and none holds up a message.

use std::sync::{Arc, Once};

use crossbeam::queue::SegQueue;
use ofi::{Access, Dmabuf, Domain};
use topology::CpuList;

use super::locked::{Locked, Unregistered};
use crate::{
    memory::{GpuSlots, Memory, Span, cache},
    mover::{Lookup, Registry, Window, Workers},
    rail::{Registered, Remote},
};

/// Pinning this much takes a millisecond or two, which is all that a transfer waits before it
/// starts. A terabyte still takes fewer regions than a NIC has.
const WINDOW: usize = 32 << 20;

/// A registered window. Reads into it share it.
pub(super) type Region = Arc<Locked<Window>>;

pub(super) struct Registrar {
    /// None where registering pins nothing, and so takes no time.
    worker: Option<Workers>,
    registry: Registry<Region>,
    /// The region of the node's slots on a GPU, under GPUDirect.
    gpu_slots: Option<Region>,
    domain: Domain,
    done: Arc<SegQueue<Done>>,
    /// How many regions the worker has yet to report closed.
    closing: usize,
    registered: Registered,
}

/// Memory comes back with these, since its owner's destructor could wait for the worker.
enum Done {
    Registered(Window, Result<Region, Unregistered>),
    /// There was no room for the window, so the cache has been emptied.
    Evicted(Window),
    Closed(Arc<Memory>),
}

/// What to do if the NIC or the locked-memory limit has no room for a window.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WhenFull {
    /// Empty the cache, and try once more.
    Evict,
    Refuse,
}

impl Registrar {
    /// The result must outlive the domain's endpoints.
    pub fn new(domain: Domain, cpus: Option<CpuList>) -> Self {
        let pins = domain.offer().provider.locks_memory();
        Self {
            worker: pins.then(|| Workers::new("railcast-pin", 1, cpus)),
            registry: Registry::new(if pins { WINDOW } else { usize::MAX }),
            gpu_slots: None,
            domain,
            done: Arc::default(),
            closing: 0,
            registered: Registered::default(),
        }
    }

    #[cfg(test)]
    pub fn domain(&self) -> Domain {
        self.domain.clone()
    }

    /// Registers a GPU's slots, for good. The domain must have been opened for that.
    pub fn add_gpu_slots(
        &mut self,
        slots: &'static GpuSlots,
    ) -> Result<(), Box<dyn std::error::Error>> {
        let (fd, device, address) = (slots.dmabuf()?, slots.gpu.index(), slots.address().0);
        let memory = Dmabuf { fd, device, address, len: GpuSlots::LEN };
        let access = Access::REMOTE_READ | Access::READ_INTO;
        // SAFETY: the slots are never freed, and rails use a span only for reads.
        let region = unsafe { ofi::Region::register_dmabuf(&self.domain, memory, access) }?;
        self.gpu_slots = Some(Locked::on_gpu(region, Window::whole(&slots.block)).into());
        Ok(())
    }

    /// Finds the region in which `span` starts, or begins to register that.
    pub fn look_up(&mut self, span: &Span) -> Lookup<'_, Region> {
        if let Some((_, offset)) = span.in_gpu_slots() {
            let found = |region| Lookup::Found { region, range: offset..offset + span.len() };
            return self.gpu_slots.as_ref().map_or(Lookup::Refused, found);
        }
        self.registry.look_up(span);
        while let Some(window) = self.registry.poll_request() {
            self.start(window, WhenFull::Evict);
        }
        self.registry.look_up(span)
    }

    fn start(&mut self, window: Window, when_full: WhenFull) {
        let Some(worker) = &mut self.worker else {
            let result = register(&self.domain, &window);
            return self.finish(&window, result);
        };
        let (domain, done) = (self.domain.clone(), self.done.clone());
        worker.submit(move || match register(&domain, &window) {
            Err(why) if when_full == WhenFull::Evict && is_lack_of_room(&why) => {
                cache::evict();
                done.push(Done::Evicted(window));
            }
            result => done.push(Done::Registered(window, result)),
        });
    }

    fn finish(&mut self, window: &Window, result: Result<Region, Unregistered>) {
        match &result {
            Ok(_) => {
                self.registered.registrations += 1;
                self.registered.bytes += window.range.len() as u64;
            }
            Err(why) if self.registry.wants(window) => {
                report(window.range.len(), why);
                cache::exclude(window.bytes());
            }
            // The memory may have been freed before the worker came to it.
            Err(_) => {}
        }
        if let Some(unwanted) = self.registry.handle_answer(window, result.ok()) {
            self.close(unwanted);
        }
    }

    /// Where peers find the start of `span`, if that is registered.
    pub fn remote(&mut self, span: &Span) -> Option<Remote> {
        let Lookup::Found { region, range } = self.look_up(span) else { return None };
        let ofi::Remote { key, address } = region.region.remote(range.start);
        Some(Remote::new(key, address))
    }

    pub fn registered(&self) -> Registered {
        self.registered
    }

    /// Whether the worker has something to report, which only a poll finds.
    pub fn is_busy(&self) -> bool {
        self.registry.has_pending() || self.closing > 0
    }

    /// Closes the regions of freed blocks, and says whether any registration has ended.
    pub fn poll(&mut self) -> bool {
        let mut has_registered = false;
        self.close_retired();
        while let Some(done) = self.done.pop() {
            // The worker must close what was evicted before it tries again.
            self.close_retired();
            match done {
                Done::Registered(window, result) => {
                    has_registered = true;
                    self.finish(&window, result);
                }
                Done::Evicted(window) => self.start(window, WhenFull::Refuse),
                Done::Closed(memory) => {
                    self.closing -= 1;
                    drop(memory);
                }
            }
        }
        has_registered
    }

    fn close_retired(&mut self) {
        while let Some(regions) = self.registry.poll_retired() {
            for region in regions {
                self.close(region);
            }
        }
    }

    fn close(&mut self, region: Region) {
        self.registered.bytes -= region.owner.range.len() as u64;
        let Some(worker) = &mut self.worker else { return };
        let done = self.done.clone();
        self.closing += 1;
        worker.submit(move || {
            let memory = region.owner.memory.clone();
            drop(region);
            done.push(Done::Closed(memory));
        });
    }
}

fn register(domain: &Domain, window: &Window) -> Result<Region, Unregistered> {
    let access = if window.memory.is_writable() {
        Access::REMOTE_READ | Access::READ_INTO
    } else {
        Access::REMOTE_READ
    };
    let bytes = window.bytes();
    // SAFETY: the region is closed only after the endpoint, or once the block is retired. Whoever
    // starts or exposes a transfer keeps the block and its bytes until that is over. A cached
    // block's bytes can be freed at other times, which at worst has the kernel refuse this call.
    let region = unsafe { Locked::new(domain, window.clone(), bytes.cast(), bytes.len(), access) }?;
    Ok(Arc::new(region))
}

fn is_lack_of_room(why: &Unregistered) -> bool {
    match why {
        Unregistered::OverLimit { .. } => true,
        Unregistered::Refused(error) => error.is_out_of_memory(),
        _ => false,
    }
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
