//! `railcast launch`: a job on this machine.

mod group;
pub mod pulse;
mod supervisor;

use std::{
    env,
    ffi::OsString,
    io::{self, IsTerminal},
    net::{Ipv4Addr, SocketAddr},
    process::{self, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use group::Group;
use supervisor::Supervisor;
use tokio::{
    net::TcpSocket,
    process::{Child, Command},
};

use crate::{path, settings::Settings};

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    world_size: u32,
    /// How long the others may run after a rank fails, and the last ranks may stay frozen, or `inf`.
    /// railcast's own commands are always left to finish [default: the peer timeout plus 3]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    grace: Option<Duration>,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    #[command(flatten)]
    settings: Settings,
}

pub async fn run(args: Args) -> Result<()> {
    // A bad flag is refused once here, rather than by every rank.
    _ = args.settings.config()?;
    let supervisor = Supervisor::new(args.grace())?;
    let port = reserve_port().context("cannot find a free port on loopback")?;
    let group = Group::new().await.context("cannot start /bin/sh to watch over the ranks")?;
    let outcome = async { supervisor.watch(args.spawn(port.local_addr()?, &group)?, &group).await };
    let outcome = outcome.await;
    group.end().await;
    outcome
}

impl Args {
    fn spawn(&self, addr: SocketAddr, group: &Group) -> Result<Vec<Child>> {
        let (program, arguments) = self.command.split_first().expect("clap requires it");
        let mut command = Command::new(path::expand(program.as_ref(), None)?);
        command
            .args(arguments)
            .env("RAILCAST_WORLD_SIZE", self.world_size.to_string())
            .env("RAILCAST_ADDR", addr.to_string())
            .env("RAILCAST_TOKEN", token()?)
            .env(pulse::VARIABLE, process::id().to_string())
            .envs(self.settings.variables());
        let spawn = |rank: u32| {
            // Reading the terminal would stop the ranks, whose group is in the background.
            let reads = rank == 0 && !io::stdin().is_terminal();
            command.stdin(if reads { Stdio::inherit() } else { Stdio::null() });
            group.spawn(command.env("RAILCAST_RANK", rank.to_string()))
        };
        let ranks: io::Result<_> = (0..self.world_size).map(spawn).collect();
        ranks.with_context(|| format!("cannot run {program:?}"))
    }

    /// By default, long enough for the ranks to notice a lost peer and say so.
    fn grace(&self) -> Duration {
        self.grace.unwrap_or_else(|| {
            let given = self.settings.peer_timeout.clone();
            let given = given.or_else(|| env::var("RAILCAST_PEER_TIMEOUT").ok());
            let peer_timeout = given.and_then(|text| seconds(&text).ok());
            peer_timeout.unwrap_or(Duration::from_secs(10)).saturating_add(Duration::from_secs(3))
        })
    }
}

/// A port that is bound but not listening. The kernel gives it to no other job or connection, yet
/// rank 0 can listen on it, because both sockets allow reuse.
fn reserve_port() -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    Ok(socket)
}

/// One that is set is kept, so that the job can connect to others that have it.
fn token() -> Result<String> {
    if let Some(token) = env::var("RAILCAST_TOKEN").ok().filter(|token| !token.trim().is_empty()) {
        return Ok(token);
    }
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).context("cannot make a token")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(secret)))
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.trim().parse().ok().filter(|&seconds: &f64| seconds >= 0.0);
    let seconds = seconds.context("expected a number of seconds")?;
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}
