//! Keeps the destructors of callers' memory from running under a node's lock.
//!
//! The last reference to such memory is often dropped deep within a rail or the protocol, and its
//! destructor may be slow, take other locks, or use the node.

use std::{any::Any, cell::RefCell, marker::PhantomData, sync::Arc};

type Owner = Arc<dyn Any + Send + Sync>;

thread_local! {
    static DEFERRED: RefCell<Option<Vec<Owner>>> = const { RefCell::new(None) };
}

/// While one lives, the owners that its thread lets go of are kept. They are dropped with it.
pub(crate) struct Deferral(PhantomData<*const ()>);

impl Deferral {
    pub fn begin() -> Self {
        // This fails only while the thread is ending, when owners are dropped on the spot.
        _ = DEFERRED.try_with(|deferred| _ = deferred.borrow_mut().get_or_insert_default());
        Self(PhantomData)
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        drop(DEFERRED.try_with(RefCell::take));
    }
}

/// Keeps `owner` alive until the current deferral ends, if there is one.
pub(super) fn defer(owner: &Owner) {
    _ = DEFERRED
        .try_with(|deferred| deferred.borrow_mut().as_mut().map(|all| all.push(owner.clone())));
}
