//! The flags that stand for the `RAILCAST_*` variables. The library parses their values.

use anyhow::Result;
use railcast::{Config, Node};

use crate::launch::pulse;

const HEADING: &str = "Settings (each overrides its RAILCAST_* variable)";

/// The settings of a command that runs as a rank.
#[derive(clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct JobSettings {
    /// This process's number in the job [default: the launcher's, else 0]
    #[arg(long, allow_negative_numbers = true)]
    rank: Option<String>,
    /// How many ranks the job has [default: the launcher's, else 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    world_size: Option<String>,
    #[command(flatten)]
    pub shared: Settings,
}

impl JobSettings {
    pub fn config(&self) -> railcast::Result<Config> {
        let own = [("rank", self.rank.as_deref()), ("world_size", self.world_size.as_deref())];
        given(own).try_fold(self.shared.config()?, |config, (name, value)| config.set(name, value))
    }

    /// Joins the job, and from then on shows `launch` that this rank is at work.
    pub async fn join(&self) -> Result<Node> {
        let node = self.config()?.join().await?;
        pulse::start();
        Ok(node)
    }
}

/// The settings that all ranks of a job can share.
#[derive(clap::Args)]
#[command(next_help_heading = HEADING)]
pub struct Settings {
    /// Where rank 0 listens
    #[arg(long, value_name = "HOST:PORT")]
    addr: Option<String>,
    /// The job's secret. Other users can read a flag, so prefer the variable
    #[arg(long)]
    token: Option<String>,
    /// Listen beyond loopback without a token
    #[arg(long)]
    no_auth: bool,
    /// Let processes join the job after its start
    #[arg(long)]
    elastic: bool,
    /// auto, efa, verbs, tcp or shm [default: auto]
    #[arg(long)]
    provider: Option<String>,
    /// Devices or interfaces to use, comma-separated [default: by placement]
    #[arg(long, value_name = "NAMES")]
    nics: Option<String>,
    /// The ports at which rails may listen, such as 7000-7100 [default: any]
    #[arg(long, value_name = "FIRST-LAST", allow_hyphen_values = true)]
    ports: Option<String>,
    /// The GPU whose nearest NICs are to be used
    #[arg(long)]
    gpu: Option<String>,
    /// Move GPU memory within a host by CUDA IPC
    #[arg(long)]
    cuda_ipc: bool,
    /// Whether NICs reach GPU memory [default: off]
    #[arg(long, value_name = "on|off|auto")]
    gpudirect: Option<String>,
    /// Whether each NIC gets a thread while bulk data streams [default: if there are cores]
    #[arg(long, value_name = "1|0")]
    rail_threads: Option<String>,
    /// How long a peer may be silent [default: 10]
    #[arg(long, value_name = "DURATION", allow_negative_numbers = true)]
    pub peer_timeout: Option<String>,
    /// How long to wait for the other ranks to start [default: 300]
    #[arg(long, value_name = "DURATION", allow_negative_numbers = true)]
    join_timeout: Option<String>,
    /// The libfabric to load [default: the system's]
    #[arg(long, value_name = "PATH")]
    libfabric: Option<String>,
    /// Serve Prometheus metrics here, or at the next port that is free
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<String>,
    /// Write a trace for Perfetto to a new file in this folder
    #[arg(long, value_name = "FOLDER")]
    trace: Option<String>,
}

impl Settings {
    pub fn config(&self) -> railcast::Result<Config> {
        self.given().try_fold(Config::new(), |config, (name, value)| config.set(name, value))
    }

    /// The text of a setting, from its flag or else its variable.
    pub fn value(&self, name: &str) -> Option<String> {
        let flag = self.given().find(|(given, _)| *given == name);
        let text =
            flag.map(|(_, text)| text.into()).or_else(|| std::env::var(variable(name)).ok())?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn given(&self) -> impl Iterator<Item = (&'static str, &str)> {
        given([
            ("addr", self.addr.as_deref()),
            ("token", self.token.as_deref()),
            ("no_auth", self.no_auth.then_some("true")),
            ("elastic", self.elastic.then_some("true")),
            ("provider", self.provider.as_deref()),
            ("nics", self.nics.as_deref()),
            ("ports", self.ports.as_deref()),
            ("gpu", self.gpu.as_deref()),
            ("cuda_ipc", self.cuda_ipc.then_some("true")),
            ("gpudirect", self.gpudirect.as_deref()),
            ("rail_threads", self.rail_threads.as_deref()),
            ("peer_timeout", self.peer_timeout.as_deref()),
            ("join_timeout", self.join_timeout.as_deref()),
            ("libfabric", self.libfabric.as_deref()),
            ("metrics", self.metrics.as_deref()),
            ("trace", self.trace.as_deref()),
        ])
    }

    /// The same settings as environment variables.
    pub fn variables(&self) -> impl Iterator<Item = (String, &str)> {
        self.given().map(|(name, value)| (variable(name), value))
    }
}

fn variable(name: &str) -> String {
    format!("RAILCAST_{}", name.to_uppercase())
}

/// The name and value of each flag that has one.
fn given<'a>(
    flags: impl IntoIterator<Item = (&'static str, Option<&'a str>)>,
) -> impl Iterator<Item = (&'static str, &'a str)> {
    flags.into_iter().filter_map(|(name, value)| Some((name, value?)))
}
