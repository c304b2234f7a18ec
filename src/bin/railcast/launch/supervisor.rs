//! Waits for the ranks, and decides when to stop waiting.

use std::{process::ExitStatus, time::Duration};

use anyhow::{Result, bail};
use rustix::process::Signal;
use tokio::{process::Child, signal::unix, task::JoinSet, time::sleep};

use super::{group::Group, pulse};
use crate::{
    output::complain,
    signals::{self, Interrupts},
};

/// How long ranks that were asked to stop get to tidy up.
const CLEANUP_TIME: Duration = Duration::from_secs(10);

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
                    let failure = failure(status?).filter(|_| phase != Phase::Stopping);
                    let Some(how) = failure else { continue };
                    complain(format_args!("rank {rank} {how}"));
                    failed += 1;
                    phase = Phase::Surviving;
                    self.grace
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

fn failure(status: ExitStatus) -> Option<String> {
    match status.code() {
        Some(0) => None,
        Some(code) => Some(format!("exited with status {code}")),
        None => Some(format!("was killed by {status}").replace("signal:", "signal")),
    }
}
