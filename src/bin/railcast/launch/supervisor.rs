//! Waits for the ranks, and decides when to stop waiting.

use std::{collections::BTreeMap, process::ExitStatus, time::Duration};

use anyhow::{Result, bail};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};
use tokio::{process::Child, signal::unix, task::JoinSet, time::sleep};

use super::{group::Group, pulse};
use crate::{
    output::complain,
    signals::{self, Interrupts},
};

/// How long ranks that were asked to stop get to tidy up.
const CLEANUP_TIME: Duration = Duration::from_secs(10);
/// How often the ranks that remain are checked for being stopped.
const STOP_CHECK: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// A rank has failed. The others go on until none has sent a pulse for the grace period.
    Surviving,
    /// The ranks have been asked to stop.
    Stopping,
}

pub struct Supervisor {
    interrupts: Interrupts,
    pulses: unix::Signal,
    grace: Duration,
}

impl Supervisor {
    pub fn new(grace: Duration) -> Result<Self> {
        Ok(Self { interrupts: Interrupts::catch()?, pulses: signals::catch(pulse::SIGNAL)?, grace })
    }

    /// Returns when every rank has exited.
    pub async fn watch(mut self, ranks: Vec<Child>, group: &Group) -> Result<()> {
        let world_size = ranks.len();
        let mut remaining = BTreeMap::from_iter(ranks.iter().map(pid_of).enumerate());
        let wait = |(rank, mut child): (usize, Child)| async move { (rank, child.wait().await) };
        let mut exits: JoinSet<_> = ranks.into_iter().enumerate().map(wait).collect();
        let mut phase = Phase::Running;
        let mut failed = 0;
        let mut interrupted = false;
        let mut deadline = Box::pin(sleep(Duration::MAX));
        loop {
            let wait_for = tokio::select! {
                exit = exits.join_next() => {
                    let Some((rank, status)) = exit.transpose()? else { break };
                    remaining.remove(&rank);
                    let failure = failure(status?).filter(|_| phase != Phase::Stopping);
                    let Some(how) = failure else { continue };
                    complain(format_args!("rank {rank} {how}"));
                    failed += 1;
                    phase = Phase::Surviving;
                    self.grace
                }
                () = stay_stopped(&remaining, self.grace),
                    if phase == Phase::Running && remaining.len() < world_size =>
                {
                    for rank in remaining.keys() {
                        complain(format_args!("rank {rank} is frozen, and the others have exited"));
                    }
                    failed += remaining.len();
                    group.signal(Signal::TERM);
                    phase = Phase::Stopping;
                    CLEANUP_TIME
                }
                _ = self.pulses.recv(), if phase == Phase::Surviving => self.grace,
                signal = self.interrupts.next() => {
                    group.signal(signal);
                    interrupted = true;
                    if std::mem::replace(&mut phase, Phase::Stopping) == Phase::Stopping {
                        continue;
                    }
                    CLEANUP_TIME
                }
                () = &mut deadline => if phase == Phase::Surviving {
                    complain(format_args!("ending the other ranks after {:?}", self.grace));
                    group.signal(Signal::TERM);
                    phase = Phase::Stopping;
                    CLEANUP_TIME
                } else {
                    group.signal(Signal::KILL);
                    Duration::MAX
                },
            };
            deadline.set(sleep(wait_for));
        }
        match failed {
            _ if interrupted => bail!("interrupted"),
            0 => Ok(()),
            _ => bail!("{failed} of {world_size} ranks failed"),
        }
    }
}

fn pid_of(rank: &Child) -> Pid {
    rank.id().and_then(|id| Pid::from_raw(id as i32)).expect("it is not reaped")
}

/// Returns once all `ranks` have been stopped for that long. It counts its checks and reads no
/// clock, so that a job can be suspended as a whole.
async fn stay_stopped(ranks: &BTreeMap<usize, Pid>, time: Duration) {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let is_stopped = |&pid: &Pid| matches!(waitid(WaitId::Pid(pid), options), Ok(Some(_)));
    let mut stopped_for = Duration::ZERO;
    while stopped_for <= time {
        sleep(STOP_CHECK).await;
        if ranks.values().all(is_stopped) {
            stopped_for += STOP_CHECK;
        } else {
            stopped_for = Duration::ZERO;
        }
    }
}

fn failure(status: ExitStatus) -> Option<String> {
    match status.code() {
        Some(0) => None,
        Some(code) => Some(format!("exited with status {code}")),
        None => Some(format!("was killed by {status}").replace("signal:", "signal")),
    }
}
