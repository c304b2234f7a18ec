//! A process group that cannot outlive this process.

use std::{io, process::Stdio, time::Duration};

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    time::{sleep, timeout},
};

/// Says that it is ready, then ends its group when its input closes, as it does however we die.
/// A parent-death signal would reach only our children, and not the programs that they start.
const WATCHDOG: &str = "trap '' HUP INT TERM; echo; read _; kill -TERM 0; sleep 2; kill -KILL 0";

/// How long processes that outlive their rank get to exit.
const STRAGGLER_TIME: Duration = Duration::from_secs(2);

/// The ranks, and every process that they start.
pub struct Group {
    id: Pid,
    watchdog: Child,
}

impl Group {
    pub async fn new() -> io::Result<Self> {
        let mut watchdog = Command::new("/bin/sh")
            .args(["-c", WATCHDOG])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        watchdog.stdout.take().expect("it is piped").read_u8().await?;
        let id = watchdog.id().and_then(|id| Pid::from_raw(id as i32)).expect("it is not reaped");
        Ok(Self { id, watchdog })
    }

    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        command.process_group(self.id.as_raw_pid()).spawn()
    }

    pub fn signal(&self, signal: Signal) {
        // A stopped process acts on a signal only once it runs again.
        for signal in [signal, Signal::CONT] {
            _ = kill_process_group(self.id, signal);
        }
    }

    /// Ends whatever is left.
    pub async fn end(mut self) {
        self.signal(Signal::TERM);
        _ = self.watchdog.kill().await;
        let emptied = async {
            while test_kill_process_group(self.id).is_ok() {
                sleep(Duration::from_millis(10)).await;
            }
        };
        if timeout(STRAGGLER_TIME, emptied).await.is_err() {
            self.signal(Signal::KILL);
        }
    }
}
