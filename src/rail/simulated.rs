//! An in-memory rail that is as unkind as EFA may be, by the throw of a seeded die.
//!
//! Messages hold 8 KiB and arrive in any order, reads land in any order and late, any call may be
//! refused as busy, and some memory cannot be registered. A rail that is dropped vanishes without
//! a word. EFA's 4 bytes of completion data need no stand-in, since rails are given none at all.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{Event, Port, Rail, Refusal, Remote, Rest, Sizes};
use crate::memory::{Memory, Span};

const SIZES: Sizes = Sizes { message: 8 << 10, chunk: 256 << 10 };

/// What all the rails of one simulation share.
#[derive(Clone)]
pub(crate) struct Network(Arc<Mutex<State>>);

struct State {
    die: fastrand::Rng,
    /// By address. A rail that has been dropped has none.
    endpoints: Vec<Option<Endpoint>>,
}

#[derive(Default)]
struct Endpoint {
    inbox: Vec<Vec<u8>>,
    /// By key. Like a real one, a key outlives its use.
    regions: Vec<Arc<Memory>>,
    /// Each block's key, if it could be registered.
    keys: HashMap<u64, Option<u64>>,
}

pub(crate) struct SimulatedRail {
    network: Network,
    address: usize,
    reads: Vec<(Port, Remote, Span, u64)>,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            die: fastrand::Rng::with_seed(seed),
            endpoints: Vec::new(),
        })))
    }

    pub fn rail(&self) -> SimulatedRail {
        let endpoints = &mut self.0.lock().endpoints;
        endpoints.push(Some(Endpoint::default()));
        SimulatedRail { network: self.clone(), address: endpoints.len() - 1, reads: Vec::new() }
    }
}

impl State {
    fn admit(&mut self) -> Result<(), Refusal> {
        if self.die.u8(..5) == 0 { Err(Refusal::Busy) } else { Ok(()) }
    }

    fn register(&mut self, address: usize, span: &Span) -> Option<u64> {
        let Endpoint { regions, keys, .. } = self.endpoints[address].as_mut()?;
        *keys.entry(span.block().id().0).or_insert_with(|| {
            regions.push(span.block().memory().clone());
            (self.die.u8(..8) > 0).then_some(regions.len() as u64 - 1)
        })
    }
}

impl Rail for SimulatedRail {
    fn sizes(&self) -> Sizes {
        SIZES
    }

    fn address(&self) -> Vec<u8> {
        (self.address as u32).to_le_bytes().into()
    }

    fn connect(&mut self, address: &[u8]) -> Result<Port, String> {
        Ok(Port(u32::from_le_bytes(address.try_into().map_err(|_| "a bad address")?)))
    }

    fn send(&mut self, to: Port, message: &[u8]) -> Result<(), Refusal> {
        assert!(message.len() <= SIZES.message);
        let mut state = self.network.0.lock();
        state.admit()?;
        if let Some(endpoint) = &mut state.endpoints[to.0 as usize] {
            endpoint.inbox.push(message.into());
        }
        Ok(())
    }

    fn expose(&mut self, _: Port, span: &Span) -> Option<Remote> {
        let key = self.network.0.lock().register(self.address, span)?;
        Some(Remote { key, address: span.offset() as u64 })
    }

    fn read(&mut self, from: Port, source: Remote, into: &Span, token: u64) -> Result<(), Refusal> {
        assert!(into.len() <= SIZES.chunk);
        let mut state = self.network.0.lock();
        state.register(self.address, into).ok_or(Refusal::Unsuitable)?;
        state.admit().map(|()| self.reads.push((from, source, into.clone(), token)))
    }

    fn poll(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        let state = &mut *self.network.0.lock();
        let inbox = &mut state.endpoints[self.address].as_mut().expect("we are alive").inbox;
        for _ in 0..state.die.usize(..=inbox.len()) {
            on_event(Event::Message(&inbox.swap_remove(state.die.usize(..inbox.len()))));
        }
        for _ in 0..state.die.usize(..=self.reads.len()) {
            let index = state.die.usize(..self.reads.len());
            let (from, source, into, token) = &self.reads[index];
            let Some(holder) = &state.endpoints[from.0 as usize] else { continue };
            let (memory, start) = (&holder.regions[source.key as usize], source.address as usize);
            assert!(start + into.len() <= memory.len(), "a read leaves its region");
            // SAFETY: the source is within memory that the region keeps mapped, and the caller of
            // `read` lets us write the span.
            unsafe { memory.as_ptr().add(start).copy_to(into.as_ptr(), into.len()) };
            let token = *token;
            self.reads.swap_remove(index);
            on_event(Event::Read(token));
        }
    }

    fn is_sending(&self, _: Port) -> bool {
        false
    }

    fn rest(&mut self) -> Rest<'_> {
        Rest::For(Duration::from_micros(200))
    }
}

impl Drop for SimulatedRail {
    fn drop(&mut self) {
        self.network.0.lock().endpoints[self.address] = None;
    }
}
