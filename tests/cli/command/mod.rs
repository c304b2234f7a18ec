//! Runs the `railcast` command as a user would.

pub mod handshake;
pub mod tree;

use std::{
    env,
    fs::File,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{fs::FileExt, process::CommandExt},
    },
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    fs::inotify::{self, CreateFlags, WatchFlags},
    process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid},
    thread::{CapabilitySet, remove_capability_from_bounding_set},
};

pub const RAILCAST: &str = env!("CARGO_BIN_EXE_railcast");

/// Only ever reached by a test that has hung. Below the join timeout, and ample for an emulator.
const PATIENCE: Duration = Duration::from_secs(200);

pub fn provider() -> String {
    env::var("RAILCAST_PROVIDER").unwrap_or("tcp".into())
}

/// A command in `dir`, which file permissions bind even if the tests run as root.
pub fn program(name: &str, dir: &Path) -> Command {
    let mut command = Command::new(name);
    command.current_dir(dir).stdin(Stdio::null()).env_remove("RUST_LOG");
    command.env("RAILCAST", RAILCAST).env("RAILCAST_PROVIDER", provider());
    let give_up_override = || {
        _ = remove_capability_from_bounding_set(CapabilitySet::DAC_OVERRIDE);
        _ = remove_capability_from_bounding_set(CapabilitySet::LEASE);
        Ok(())
    };
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(give_up_override) };
    command
}

/// `railcast` with arguments that are separated by spaces.
pub fn railcast(dir: &Path, arguments: &str) -> Command {
    let mut command = program(RAILCAST, dir);
    command.args(arguments.split_whitespace());
    command
}

/// A job whose ranks run a shell script, in which `$RAILCAST` is the command.
pub fn launch(dir: &Path, options: &str, script: &str) -> Command {
    let mut command = railcast(dir, &format!("launch {options} -- sh -c"));
    command.arg(script);
    command
}

pub fn run(command: &mut Command) -> Exit {
    Process::start(command).wait()
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A running command, which is killed if its test fails.
pub struct Process {
    child: Child,
    stdout: File,
    stderr: File,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        Self { child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits until standard error has `words`.
    pub fn wait_until_it_says(&self, words: &str) {
        wait_until(&format!("the command says {words:?}"), || text(&self.stderr).contains(words));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Has the kernel signal the process as soon as something is made in `dir`, so that it gets no
    /// further however slow the test is. That holds for as long as the result lives.
    pub fn signal_on_creation(&self, dir: &Path, signal: Signal) -> OwnedFd {
        self.signal_on(WatchFlags::CREATE, dir, signal)
    }

    /// Likewise, as soon as anybody reads `file`.
    pub fn signal_on_read(&self, file: &Path, signal: Signal) -> OwnedFd {
        self.signal_on(WatchFlags::ACCESS, file, signal)
    }

    fn signal_on(&self, event: WatchFlags, path: &Path, signal: Signal) -> OwnedFd {
        const F_SETSIG: i32 = 10;
        let watch = inotify::init(CreateFlags::CLOEXEC).unwrap();
        let pid = self.child.id() as i32;
        for (setting, value) in
            [(libc::F_SETOWN, pid), (F_SETSIG, signal.as_raw()), (libc::F_SETFL, libc::O_ASYNC)]
        {
            // SAFETY: each of these settings takes a number, and the descriptor is open.
            assert_eq!(unsafe { libc::fcntl(watch.as_raw_fd(), setting, value) }, 0);
        }
        inotify::add_watch(&watch, path, event | WatchFlags::ONESHOT).unwrap();
        watch
    }

    pub fn wait_until_frozen(&self) {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let is_frozen = || waitid(WaitId::Pid(Pid::from_child(&self.child)), options).unwrap();
        wait_until("the command is frozen", || is_frozen().is_some());
    }

    /// Waits for that many lines of standard output, and returns them.
    pub fn lines(&self, count: usize) -> Vec<String> {
        wait_until("the lines are printed", || text(&self.stdout).matches('\n').count() >= count);
        text(&self.stdout).lines().map(Into::into).collect()
    }

    pub fn wait(mut self) -> Exit {
        wait_until("the command exits", || self.child.try_wait().unwrap().is_some());
        let code = self.child.wait().unwrap().code();
        Exit { code, stdout: text(&self.stdout), stderr: text(&self.stderr) }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn text(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into()
}

#[derive(Debug)]
pub struct Exit {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Exit {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        self.exited(0, &[])
    }

    /// Asserts the status, and that standard error has each of `words`.
    #[track_caller]
    pub fn exited(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        for word in words {
            assert!(self.stderr.contains(word), "no {word:?} in: {}", self.stderr);
        }
        self
    }
}
