//! Results go to standard output, and everything else to standard error.
//!
//! The ranks of a job often share both, so each message is one write.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

use anyhow::{Context, Result};
use serde::Serialize;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

/// Prints a command's result, as text or as one line of JSON.
pub fn print(result: &(impl Display + Serialize), json: bool) -> Result<()> {
    let text = if json { serde_json::to_string(result)? } else { result.to_string() };
    match io::stdout().write_all(lines(text.trim_end()).as_bytes()) {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Whether the reader of standard output, such as `head`, has gone.
pub fn is_unread() -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let stdout = io::stdout();
    let mut polled = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut polled, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Says how far a command has come.
pub fn progress(message: impl Display) {
    _ = io::stderr().write_all(lines(&message.to_string()).as_bytes());
}

/// Ends the text, and escapes any control character in it, in a way that JSON allows too. Much of
/// it comes from peers and from files.
fn lines(text: &str) -> String {
    let escape = |c: char| match c {
        _ if c == '\n' || !c.is_control() => c.to_string(),
        _ => format!("\\u{:04x}", u32::from(c)),
    };
    text.chars().chain(['\n']).map(escape).collect()
}

/// Reports a failure, whatever the log level.
pub fn complain(message: impl Display) {
    progress(format_args!("railcast: {message}"));
}

/// Wrong usage that only shows once the command is running.
pub fn misuse(setting: &str, problem: impl Display) -> anyhow::Error {
    let kind = clap::error::ErrorKind::ValueValidation;
    clap::Error::raw(kind, format!("{setting}: {problem}\n")).into()
}

/// Logs warnings, or what `RUST_LOG` asks for.
pub fn start_logging() {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::WARN.into());
    let colored = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(io::stderr)
        .with_ansi(colored)
        // Those are reported with `eprintln`, which panics when standard error is closed.
        .log_internal_errors(false)
        .init();
}
