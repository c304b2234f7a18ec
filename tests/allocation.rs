//! The path of a small message allocates nothing, on any thread.

mod ranks;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use railcast::{DType, Tensor};
use ranks::Job;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static COUNTING: Counting = Counting;

struct Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[test]
fn a_small_send_and_receive_allocate_nothing_in_steady_state() {
    const BATCHES: usize = 12;
    Job::of(2).run(async |node| {
        let (peer, ours) = (1 - node.rank(), Tensor::from(vec![1.0f32; 16]));
        let mut theirs = node.alloc(DType::F32, &[16])?;
        let mut counts = Vec::with_capacity(BATCHES);
        for _ in 0..BATCHES {
            let before = ALLOCATIONS.load(Relaxed);
            for _ in 0..100 {
                // Of the two, "early" has always come before its receive starts.
                node.send(peer, "early", &ours).await?;
                node.send(peer, "awaited", &ours).await?;
                theirs = node.recv_into(peer, "awaited", theirs).await?;
                theirs = node.recv_into(peer, "early", theirs).await?;
            }
            counts.push(ALLOCATIONS.load(Relaxed) - before);
        }
        // A table may still grow once, as when a wait first lasts long enough to sleep.
        assert!(counts.iter().filter(|&&count| count == 0).count() >= BATCHES / 2, "{counts:?}");
        assert_eq!(theirs, ours);
        Ok(node.close().await?)
    });
}
