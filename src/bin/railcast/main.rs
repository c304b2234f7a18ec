//! The `railcast` command, a thin client of the library.

mod bench;
mod cast;
mod conformance;
mod doctor;
mod launch;
mod output;
#[path = "../../config/path.rs"]
mod path;
mod settings;
mod signals;
mod status;
mod topo;

use std::{env, process::ExitCode};

use clap::{Parser, Subcommand};

/// Moves tensors and files between processes, over libfabric and shared memory.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// Print results as JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command as the ranks of a job on this machine
    Launch(launch::Args),
    /// Show which NICs each rank would use, and why
    Topo(topo::Args),
    /// Copy rank 0's file or directory to every rank
    Cast(cast::Args),
    /// Offer a file or directory to hosts that fetch it, until interrupted
    Serve(cast::serve::Args),
    /// Copy a server's file or directory
    Fetch(cast::fetch::Args),
    /// Measure latency, bandwidth and broadcast between ranks, as JSON lines
    Bench(bench::Args),
    /// Check this host and, run as a job, the paths between ranks
    Doctor(doctor::Args),
    /// Show what your nodes on this host are doing, and what they wait for
    Status(status::Args),
}

/// These commands move only host memory, and efa would otherwise start a CUDA context on GPU 0.
fn keep_libfabric_off_gpus() {
    if env::var_os("FI_HMEM").is_none() {
        tracing::debug!("setting FI_HMEM=system");
        // SAFETY: the process has no other thread yet.
        unsafe { env::set_var("FI_HMEM", "system") };
    }
}

/// Debian's libfabric links libinfinipath. For as long as that takes to load, its handlers would
/// make SIGINT and SIGTERM exit without a word.
fn keep_libfabric_off_signals() {
    // SAFETY: the process has no other thread yet.
    unsafe { env::set_var("IPATH_NO_BACKTRACE", "1") };
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    output::start_logging();
    match &cli.command {
        // The programs that `launch` starts may well use GPUs.
        Command::Launch(_) => {}
        Command::Doctor(args) if args.may_use_gpudirect() => {}
        _ => keep_libfabric_off_gpus(),
    }
    if !matches!(cli.command, Command::Launch(_)) {
        keep_libfabric_off_signals();
    }
    let outcome = match cli.command {
        Command::Launch(args) => launch::run(args).await,
        Command::Topo(args) => topo::run(args, cli.json),
        Command::Bench(args) => bench::run(args).await,
        Command::Cast(args) => cast::run(args, cli.json).await,
        Command::Serve(args) => cast::serve::run(args, cli.json).await,
        Command::Fetch(args) => cast::fetch::run(args, cli.json).await,
        Command::Doctor(args) => doctor::run(args, cli.json).await,
        Command::Status(args) => status::run(&args, cli.json),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if let Some(misuse) = error.downcast_ref::<clap::Error>() {
        misuse.exit();
    }
    output::complain(format_args!("{error:#}"));
    match error.downcast_ref() {
        Some(railcast::Error::Setting { .. }) => ExitCode::from(2),
        _ => ExitCode::FAILURE,
    }
}
