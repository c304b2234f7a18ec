//! The request ring, beside the obvious alternative: a mutex around a set and a queue.

#[path = "../src/protocol/keyed/ring.rs"]
mod ring;

use std::{
    collections::{HashSet, VecDeque},
    hint::black_box,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use criterion::{BenchmarkId, Criterion};

#[derive(Default)]
struct LockedSet(Mutex<(HashSet<u64>, VecDeque<u64>)>);

impl LockedSet {
    fn admit(&self, id: u64) -> bool {
        let (set, order) = &mut *self.0.lock().unwrap();
        order.push_back(id);
        if order.len() > 100_000 {
            set.remove(&order.pop_front().unwrap());
        }
        set.insert(id)
    }
}

/// Admits `count` ids, which the threads mint from one counter as a node's callers do.
fn time<T>(threads: u64, count: u64, admit: impl Fn(u64) -> T + Sync) -> Duration {
    let (start, ids) = (Instant::now(), AtomicU64::new(0));
    let work =
        || (0..count / threads).for_each(|_| drop(black_box(admit(ids.fetch_add(1, Relaxed)))));
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    start.elapsed()
}

fn admission(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("admit an id");
    group.warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    for threads in [1, 2] {
        group.bench_function(BenchmarkId::new("ring", threads), |bencher| {
            bencher.iter_custom(|count| {
                let ring: ring::Ring = ring::Ring::default();
                time(threads, count, |id| ring.admit(id))
            });
        });
        group.bench_function(BenchmarkId::new("mutex and set", threads), |bencher| {
            bencher.iter_custom(|count| {
                let set = LockedSet::default();
                time(threads, count, |id| set.admit(id))
            });
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    admission(&mut criterion);
    criterion.final_summary();
}
