//! The settings that libfabric takes only from environment variables.
//!
//! The environment is shared with other threads, other users of libfabric and child processes. So
//! we change it once, only on hosts with RDMA devices, and never over a value of the user's.

use std::env;

use crate::{Device, Provider};

const RXM_BUFFER_SIZE: &str = "FI_OFI_RXM_BUFFER_SIZE";
const DEFAULT_RXM_BUFFER: usize = 16 << 10;

/// Over verbs, rxm locks 2048 buffers for each endpoint, however short its queues: 33 MiB at the
/// default size. Below this limit, a few endpoints would leave nothing for the user's memory.
pub const ROOMY_LOCK_LIMIT: usize = 256 << 20;
/// What to tell a user who has met the limit.
pub const LOCK_LIMIT_CURE: &str = "raise that with `ulimit -l unlimited`, memlock in \
    /etc/security/limits.conf, systemd's LimitMEMLOCK=infinity or Docker's --ulimit memlock=-1";
/// Brings an endpoint down to 3 MiB, so that two fit the common limit of 8 MiB.
const SMALL_RXM_BUFFER: usize = 1 << 10;

/// Leaves room for processes that join later.
const MIN_UNIVERSE: usize = 64;

/// The facts about a host that decide the settings.
#[derive(Clone, Copy, Default)]
pub(crate) struct Host {
    pub efa: bool,
    pub verbs: bool,
    pub lock_limit: Option<usize>,
}

impl Host {
    pub fn probe() -> Self {
        let devices = Device::all();
        let has = |provider| devices.iter().any(|d| d.provider == provider && d.is_present());
        let lock_limit = locked_memory_limit();
        Self { efa: has(Provider::Efa), verbs: has(Provider::Verbs), lock_limit }
    }

    /// The variables to set for a job of `processes`.
    fn settings(
        self,
        processes: usize,
        is_set: impl Fn(&str) -> bool,
    ) -> Vec<(&'static str, String)> {
        let mut settings = Vec::new();
        let mut want = |name, value: &dyn ToString| {
            if !is_set(name) {
                settings.push((name, value.to_string()));
            }
        };
        if self.efa || self.verbs {
            // The cache grants peers every permission, and keeps keys alive after they are closed.
            want("FI_MR_CACHE_MAX_COUNT", &0);
            // rxm's completion queue grows with this, and the default is too much for some devices.
            want("FI_UNIVERSE_SIZE", &processes.max(MIN_UNIVERSE));
        }
        if self.verbs {
            // One receive queue for the endpoint, not 2 MiB of locked buffers for each peer.
            want("FI_OFI_RXM_USE_SRX", &1);
            // By default that queue has 4096 buffers. The pool grows by 1024, so half of that
            // leaves room for messages that arrive early.
            want("FI_OFI_RXM_MSG_RX_SIZE", &512);
            // Lets `Endpoint::reconnect` end a connection whose queue pair has failed.
            want("FI_AV_REMOVE_CLEANUP", &1);
            if self.lock_limit.is_some_and(|limit| limit < ROOMY_LOCK_LIMIT) {
                want(RXM_BUFFER_SIZE, &SMALL_RXM_BUFFER);
                // A real device's queues are locked memory too.
                want("FI_OFI_RXM_MSG_TX_SIZE", &32);
            }
        }
        if self.efa {
            // Our hints turn shm off for sending, but 1.17 would still open it.
            want("FI_EFA_ENABLE_SHM_TRANSFER", &0);
            // Otherwise `fork` aborts the process on kernels before 5.13; later ones ignore this.
            // efa also aborts if it is given both variables.
            if !is_set("FI_EFA_USE_HUGE_PAGE") {
                want("FI_EFA_FORK_SAFE", &1);
            }
        }
        settings
    }

    pub fn prepare_environment(self, processes: usize) {
        for (name, value) in self.settings(processes, |name| env::var_os(name).is_some()) {
            tracing::debug!("setting {name}={value}");
            // SAFETY: Rust's own readers take a lock. C code that calls `getenv` on another thread
            // at this instant does race with us; libfabric has no other way in, and
            // `Libfabric::load` tells callers how to rule it out.
            unsafe { env::set_var(name, value) };
        }
    }
}

/// The size of rxm's buffers, which is the most that it sends eagerly.
pub(crate) fn rxm_buffer_size() -> usize {
    let size = env::var(RXM_BUFFER_SIZE).ok().and_then(|size| size.trim().parse().ok());
    size.unwrap_or(DEFAULT_RXM_BUFFER)
}

/// How many bytes this process may lock, or `None` if it has no limit or is exempt.
#[doc(alias = "RLIMIT_MEMLOCK")]
pub fn locked_memory_limit() -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the pointer is to a live `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    let bytes = isize::try_from(limit.rlim_cur).ok()? as usize;
    (!can_lock(bytes + 1)).then_some(bytes)
}

/// Asks the kernel, because root's exemption is lost in a container and cannot be told from its
/// capabilities there. The mapping is inaccessible, so no page is touched.
#[cfg(target_os = "linux")]
fn can_lock(bytes: usize) -> bool {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_LOCKED;
    // SAFETY: the mapping is new, and is removed unused.
    unsafe {
        let map = libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0);
        map != libc::MAP_FAILED && libc::munmap(map, bytes) == 0
    }
}

#[cfg(not(target_os = "linux"))]
fn can_lock(_bytes: usize) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAPTOP: Host = Host { efa: false, verbs: false, lock_limit: Some(8 << 20) };
    const EFA: Host = Host { efa: true, ..LAPTOP };
    const VERBS: Host = Host { verbs: true, ..LAPTOP };

    fn value(host: Host, processes: usize, users: &str, name: &str) -> Option<String> {
        let settings = host.settings(processes, |name| name == users);
        settings.into_iter().find(|setting| setting.0 == name).map(|setting| setting.1)
    }

    #[test]
    fn a_host_without_rdma_is_left_alone() {
        assert_eq!(LAPTOP.settings(8, |_| false), []);
    }

    #[test]
    fn the_users_values_stand() {
        assert_eq!(Host { efa: true, ..VERBS }.settings(8, |_| true), []);
    }

    #[test]
    fn the_universe_is_the_job_with_a_floor() {
        assert_eq!(value(VERBS, 2, "", "FI_UNIVERSE_SIZE").unwrap(), "64");
        assert_eq!(value(VERBS, 500, "", "FI_UNIVERSE_SIZE").unwrap(), "500");
    }

    #[test]
    fn buffers_shrink_only_for_verbs_under_a_low_limit() {
        assert_eq!(value(VERBS, 2, "", RXM_BUFFER_SIZE).unwrap(), "1024");
        assert_eq!(value(Host { lock_limit: None, ..VERBS }, 2, "", RXM_BUFFER_SIZE), None);
        assert_eq!(value(EFA, 2, "", RXM_BUFFER_SIZE), None);
    }

    #[test]
    fn efa_is_made_safe_to_fork_unless_that_would_abort_it() {
        assert_eq!(value(EFA, 2, "", "FI_EFA_FORK_SAFE").unwrap(), "1");
        assert_eq!(value(EFA, 2, "FI_EFA_USE_HUGE_PAGE", "FI_EFA_FORK_SAFE"), None);
    }
}
