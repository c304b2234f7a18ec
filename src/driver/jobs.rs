//! Runs the engine's jobs with its lock released.

use super::{Core, Driver, Locked};

impl Core {
    #[inline]
    pub(super) fn has_jobs(&self) -> bool {
        self.engine.has_jobs() || self.copiers.are_busy()
    }
}

impl Driver {
    /// Takes one step of the first job, and starts others on spare cores.
    #[inline(never)]
    pub(super) fn step_jobs<'a>(&'a self, mut guard: Locked<'a>) -> Locked<'a> {
        let core = &mut *guard;
        if core.copiers.collect(&mut core.engine) {
            core.clock.note_activity();
        }
        let Some(job) = core.copiers.take(&mut core.engine) else { return guard };
        self.unlock(guard);
        job.step();
        let mut core = self.lock();
        core.engine.handle_job(job);
        core.clock.note_activity();
        core
    }
}
