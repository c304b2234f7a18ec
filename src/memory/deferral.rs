//! Keeps the destructors of callers' memory from running under a node's lock.
//!
//! The last reference to such memory is often dropped deep within a rail or the protocol, and its
//! destructor may be slow, take other locks, or use the node.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    marker::PhantomData,
    sync::Arc,
    thread,
};

type Owner = Arc<dyn Any + Send + Sync>;

thread_local! {
    /// How many owners have been kept, if a deferral is under way. It has no destructor, so the
    /// usual deferral, which keeps none, costs two stores.
    static KEPT: Cell<Option<usize>> = const { Cell::new(None) };
    static OWNERS: RefCell<Vec<Owner>> = const { RefCell::new(Vec::new()) };
    static IS_DROPPING_OWNERS: Cell<bool> = const { Cell::new(false) };
}

/// While one lives, the owners that its thread lets go of are kept. They are dropped with it.
pub(crate) struct Deferral(PhantomData<*const ()>);

impl Deferral {
    pub fn begin() -> Self {
        KEPT.set(KEPT.get().or(Some(0)));
        Self(PhantomData)
    }
}

impl Drop for Deferral {
    #[inline]
    fn drop(&mut self) {
        if let Some(1..) = KEPT.take() {
            drop_owners();
        }
    }
}

#[cold]
fn drop_owners() {
    let was_dropping = IS_DROPPING_OWNERS.replace(true);
    drop(OWNERS.try_with(RefCell::take));
    IS_DROPPING_OWNERS.set(was_dropping);
}

/// Keeps `owner` alive until the current deferral ends, if there is one.
pub(super) fn defer(owner: &Owner) {
    if let Some(kept) = KEPT.get() {
        KEPT.set(Some(kept + 1));
        // This fails only while the thread is ending, when owners are dropped on the spot.
        _ = OWNERS.try_with(|owners| owners.borrow_mut().push(owner.clone()));
    }
}

/// A value whose destructor can wait for all the work of a GPU. If that falls due under a node's
/// lock it gets a thread of its own, since the node's thread must keep up its heartbeats.
pub(crate) struct Offloaded<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Offloaded<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send + 'static> Drop for Offloaded<T> {
    fn drop(&mut self) {
        if KEPT.get().is_some() || IS_DROPPING_OWNERS.get() {
            let value = self.0.take();
            // With no thread to be had, the value is dropped here.
            _ = thread::Builder::new().name("railcast-free".into()).spawn(move || drop(value));
        }
    }
}
