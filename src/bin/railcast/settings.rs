//! The flags that stand for the `RAILCAST_*` variables. The library parses their values.

/// The settings that all ranks of a job can share.
#[derive(clap::Args)]
#[command(next_help_heading = "Settings (each overrides its RAILCAST_* variable)")]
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
    /// auto, efa, verbs, tcp or shm [default: auto]
    #[arg(long)]
    provider: Option<String>,
    /// Devices or interfaces to use, comma-separated [default: by placement]
    #[arg(long, value_name = "NAMES")]
    nics: Option<String>,
    /// The GPU whose nearest NICs are to be used
    #[arg(long)]
    gpu: Option<String>,
    /// How long a peer may be silent [default: 10]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    pub peer_timeout: Option<String>,
    /// How long to wait for the other ranks to start [default: 300]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    join_timeout: Option<String>,
    /// The libfabric to load [default: the system's]
    #[arg(long, value_name = "PATH")]
    libfabric: Option<String>,
}

impl Settings {
    /// The name and value of each setting that was given.
    fn given(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let flags = [
            ("addr", self.addr.as_deref()),
            ("token", self.token.as_deref()),
            ("no_auth", self.no_auth.then_some("true")),
            ("provider", self.provider.as_deref()),
            ("nics", self.nics.as_deref()),
            ("gpu", self.gpu.as_deref()),
            ("peer_timeout", self.peer_timeout.as_deref()),
            ("join_timeout", self.join_timeout.as_deref()),
            ("libfabric", self.libfabric.as_deref()),
        ];
        flags.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }

    /// The same settings as environment variables.
    pub fn variables(&self) -> impl Iterator<Item = (String, &str)> {
        self.given().map(|(name, value)| (format!("RAILCAST_{}", name.to_uppercase()), value))
    }
}
