//! A few threads that run closures in order.

use std::{
    collections::VecDeque,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use topology::CpuList;

/// An idle thread ends after this long. Starting another costs well under a thousandth of that.
const IDLE: Duration = Duration::from_millis(500);

type Work = Box<dyn FnOnce() + Send>;

/// Dropping them waits for the work that has begun, and drops the rest.
pub(crate) struct Workers {
    name: &'static str,
    most: usize,
    cpus: Option<CpuList>,
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Work>,
    threads: usize,
    is_closed: bool,
}

impl Workers {
    /// Up to `most` threads, on `cpus` if those are given. None is started yet.
    pub fn new(name: &'static str, most: usize, cpus: Option<CpuList>) -> Self {
        Self { name, most, cpus, shared: Arc::default(), threads: Vec::new() }
    }

    /// Lets the threads that there are now outlast `self`.
    pub fn detach(&mut self) {
        self.threads.clear();
    }

    /// If the system has no thread to give, the caller does the work.
    pub fn submit(&mut self, work: impl FnOnce() + Send + 'static) {
        let mut state = self.shared.state.lock();
        state.queue.push_back(Box::new(work));
        if self.shared.has_work.notify_one() || state.threads == self.most {
            return;
        }
        self.threads.retain(|thread| !thread.is_finished());
        let (shared, cpus) = (self.shared.clone(), self.cpus.clone());
        let spawned = thread::Builder::new().name(self.name.into()).spawn(move || {
            bind_this_thread(cpus.as_ref());
            shared.serve();
        });
        match spawned {
            Ok(thread) => {
                state.threads += 1;
                self.threads.push(thread);
            }
            Err(_) if state.threads > 0 => {}
            Err(_) => {
                let work = state.queue.pop_back().expect("just pushed");
                drop(state);
                work();
            }
        }
    }
}

impl Shared {
    fn serve(&self) {
        let mut state = self.state.lock();
        while !state.is_closed {
            if let Some(work) = state.queue.pop_front() {
                MutexGuard::unlocked(&mut state, work);
            } else if self.has_work.wait_for(&mut state, IDLE).timed_out() && state.queue.is_empty()
            {
                break;
            }
        }
        state.threads -= 1;
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.is_closed = true;
        let unstarted = std::mem::take(&mut state.queue);
        drop(state);
        self.shared.has_work.notify_all();
        for thread in self.threads.drain(..) {
            // A panic has been printed already.
            _ = thread.join();
        }
        drop(unstarted);
    }
}

/// Moves one of the node's own threads near its NIC.
pub(crate) fn bind_this_thread(cpus: Option<&CpuList>) {
    if let Some(Err(error)) = cpus.map(topology::bind_this_thread) {
        tracing::warn!("a thread of the node runs away from its NIC: {error}");
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn work_runs_in_parallel_and_again_after_the_threads_have_ended() {
        let mut workers = Workers::new("test", 3, None);
        for _ in 0..2 {
            let (barrier, (done, results)) = (Arc::new(Barrier::new(3)), mpsc::channel());
            for _ in 0..6 {
                let (barrier, done) = (barrier.clone(), done.clone());
                workers.submit(move || {
                    barrier.wait();
                    done.send(thread::current().id()).unwrap();
                });
            }
            let threads: foldhash::HashSet<_> = results.iter().take(6).collect();
            assert_eq!(threads.len(), 3);
            for thread in workers.threads.drain(..) {
                thread.join().unwrap();
            }
        }
    }
}
