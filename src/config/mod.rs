//! Settings: from the program, then from `RAILCAST_*` variables, then from the launcher.

mod gpudirect;
mod hub_address;
mod launcher;
pub(crate) mod path;
mod ports;
mod provider;
#[cfg(test)]
mod tests;

use std::{fmt, net::TcpListener, ops::RangeInclusive, path::PathBuf, sync::Arc, time::Duration};

pub use gpudirect::GpuDirect;
pub(crate) use hub_address::HubAddress;
use launcher::Launch;
pub use provider::Provider;

use crate::{Error, Rank, Result, limits};

const RANK: &str = "RAILCAST_RANK";
const WORLD_SIZE: &str = "RAILCAST_WORLD_SIZE";
const ADDR: &str = "RAILCAST_ADDR";
const TOKEN: &str = "RAILCAST_TOKEN";
const NO_AUTH: &str = "RAILCAST_NO_AUTH";
const ELASTIC: &str = "RAILCAST_ELASTIC";
const PROVIDER: &str = "RAILCAST_PROVIDER";
const NICS: &str = "RAILCAST_NICS";
const PORTS: &str = "RAILCAST_PORTS";
const RAIL_THREADS: &str = "RAILCAST_RAIL_THREADS";
pub(crate) const GPU: &str = "RAILCAST_GPU";
pub(crate) const CUDA_IPC: &str = "RAILCAST_CUDA_IPC";
const GPUDIRECT: &str = "RAILCAST_GPUDIRECT";
const PEER_TIMEOUT: &str = "RAILCAST_PEER_TIMEOUT";
const JOIN_TIMEOUT: &str = "RAILCAST_JOIN_TIMEOUT";
const LIBFABRIC: &str = "RAILCAST_LIBFABRIC";
const METRICS: &str = "RAILCAST_METRICS";
const TRACE: &str = "RAILCAST_TRACE";

const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// How to join a job. Whatever is left unset comes from the variable of the same name, such as
/// `RAILCAST_PEER_TIMEOUT`.
///
/// ```no_run
/// # async fn example() -> railcast::Result<()> {
/// let config = railcast::Config::new().rank(1).world_size(2).addr("127.0.0.1:7100");
/// let node = config.provider(railcast::Provider::Tcp).join().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    rank: Option<Rank>,
    world_size: Option<u32>,
    addr: Option<String>,
    listener: Option<Arc<TcpListener>>,
    token: Option<Token>,
    no_auth: Option<bool>,
    elastic: Option<bool>,
    mode: Mode,
    provider: Option<Provider>,
    nics: Option<Vec<String>>,
    ports: Option<RangeInclusive<u16>>,
    rail_threads: Option<bool>,
    gpu: Option<String>,
    cuda_ipc: Option<bool>,
    gpudirect: Option<GpuDirect>,
    peer_timeout: Option<Duration>,
    join_timeout: Option<Duration>,
    libfabric: Option<PathBuf>,
    metrics: Option<String>,
    trace: Option<PathBuf>,
}

/// How a node comes by its rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Mode {
    /// It is told, and joins a job under it.
    #[default]
    Ranked,
    /// The running job assigns it.
    Late,
    /// It needs none, since it has no job. If it has chosen one, peers that have too go by that.
    Alone { has_rank: bool },
}

/// A [`Config`] with nothing left open, and nothing wrong that can be seen without joining.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub rank: Rank,
    pub world_size: u32,
    /// A job of one needs none, unless others are to find it. A node that is alone listens there.
    pub hub_address: Option<HubAddress>,
    pub listener: Option<Arc<TcpListener>>,
    pub token: Option<Token>,
    pub no_auth: bool,
    pub is_elastic: bool,
    pub mode: Mode,
    /// Whether the address that was set, if any, is one of loopback.
    is_on_loopback: bool,
    pub provider: Provider,
    pub nics: Vec<String>,
    pub ports: Option<RangeInclusive<u16>>,
    pub rail_threads: Option<bool>,
    pub gpu: Option<String>,
    pub cuda_ipc: bool,
    pub gpudirect: GpuDirect,
    pub peer_timeout: Duration,
    pub join_timeout: Duration,
    pub libfabric: Option<PathBuf>,
    pub metrics: Option<HubAddress>,
    pub trace: Option<PathBuf>,
}

impl Settings {
    /// Whether rank 0 may listen beyond loopback.
    pub fn may_expose(&self) -> bool {
        self.token.is_some() || self.no_auth
    }

    /// Whether nodes on other hosts may come to connect.
    pub fn is_open_to_other_hosts(&self) -> bool {
        self.may_expose() && !self.is_on_loopback
    }

    /// Whether a NIC, library or path has been named, which must not go unchecked.
    pub fn names_a_fabric(&self) -> bool {
        !self.nics.is_empty() || self.libfabric.is_some() || self.gpudirect == GpuDirect::On
    }
}

#[derive(Clone)]
pub(crate) struct Token(pub String);

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

impl Config {
    /// A configuration with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// This process's number in the job. By default the launcher's, or else 0.
    pub fn rank(self, rank: Rank) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// How many processes join. By default the launcher's number, or else 1.
    pub fn world_size(self, world_size: u32) -> Self {
        Self { world_size: Some(world_size), ..self }
    }

    /// The `host:port` where rank 0 listens. By default, a place that the launcher implies. A node
    /// from [`start`](Self::start) listens there itself.
    pub fn addr(self, addr: impl Into<String>) -> Self {
        Self { addr: Some(addr.into()), ..self }
    }

    /// A socket that rank 0 has already bound, say to port 0, to listen on in place of
    /// [`addr`](Self::addr). The other ranks can then be told a port that nothing else can take.
    pub fn listener(self, listener: TcpListener) -> Self {
        Self { listener: Some(Arc::new(listener)), ..self }
    }

    /// The job's secret, which every rank must hold. It is needed beyond loopback, and between
    /// users.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(Token(token.into())), ..self }
    }

    /// Whether anyone may join with no token: from beyond loopback, or as another user.
    pub fn no_auth(self, no_auth: bool) -> Self {
        Self { no_auth: Some(no_auth), ..self }
    }

    /// Whether processes may join after the start: new ones by [`join_late`](Self::join_late), and
    /// a restarted rank by joining as it did before. All founding ranks must say the same.
    ///
    /// With no address and no other rank, joining is the same as a [`start`](Self::start).
    pub fn elastic(self, elastic: bool) -> Self {
        Self { elastic: Some(elastic), ..self }
    }

    /// What carries the traffic. All ranks must say the same.
    pub fn provider(self, provider: Provider) -> Self {
        Self { provider: Some(provider), ..self }
    }

    /// The devices or interfaces to use. By default placement chooses, or for tcp the interface
    /// that reaches rank 0.
    pub fn nics(self, nics: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { nics: Some(nics.into_iter().map(Into::into).collect()), ..self }
    }

    /// The ports at which tcp and verbs rails may listen. Each rank takes one for each of its NICs.
    /// By default the kernel chooses.
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// Whether each NIC gets a thread while bulk data streams. By default it does if the rank has
    /// several NICs, and two more cores than NICs.
    pub fn rail_threads(self, rail_threads: bool) -> Self {
        Self { rail_threads: Some(rail_threads), ..self }
    }

    /// The rank's GPU: its index in PCI order, name or PCI address. By default the current CUDA
    /// device. The rank takes the NICs nearest to it, and only it has direct paths.
    pub fn gpu(self, gpu: impl Into<String>) -> Self {
        Self { gpu: Some(gpu.into()), ..self }
    }

    /// Whether a GPU's bytes go straight to the GPUs of neighbours that say the same. By default
    /// they are staged through host memory.
    pub fn cuda_ipc(self, cuda_ipc: bool) -> Self {
        Self { cuda_ipc: Some(cuda_ipc), ..self }
    }

    /// Whether NICs reach the GPU's memory. By default its bytes are staged through host memory.
    pub fn gpudirect(self, gpudirect: GpuDirect) -> Self {
        Self { gpudirect: Some(gpudirect), ..self }
    }

    /// How long a peer may be silent before it is taken for lost. By default 10 s.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Self { peer_timeout: Some(timeout), ..self }
    }

    /// How long to wait for the other ranks to start. By default 300 s.
    pub fn join_timeout(self, timeout: Duration) -> Self {
        Self { join_timeout: Some(timeout), ..self }
    }

    /// The libfabric to load, in place of the system's.
    pub fn libfabric(self, path: impl Into<PathBuf>) -> Self {
        Self { libfabric: Some(path.into()), ..self }
    }

    /// Serves [`Node::metrics`](crate::Node::metrics) over HTTP at `host:port`, to anybody. If that
    /// port is taken, as by another rank, it uses the next that is free.
    pub fn metrics(self, addr: impl Into<String>) -> Self {
        Self { metrics: Some(addr.into()), ..self }
    }

    /// Writes a trace of the node's operations to a new file in `folder`, for Perfetto.
    pub fn trace(self, folder: impl Into<PathBuf>) -> Self {
        Self { trace: Some(folder.into()), ..self }
    }

    /// Sets the setting called `name`, such as `peer_timeout`, from text as its variable has it.
    pub fn set(self, name: &str, text: &str) -> Result<Self> {
        let text = text.trim();
        Ok(match &*name.trim().to_lowercase() {
            "rank" => self.rank(number(RANK, text)?),
            "world_size" => self.world_size(number(WORLD_SIZE, text)?),
            "addr" => self.addr(text),
            "token" => self.token(text),
            "no_auth" => self.no_auth(switch(NO_AUTH, text)?),
            "elastic" => self.elastic(switch(ELASTIC, text)?),
            "provider" => self.provider(text.parse()?),
            "nics" => self.nics(text.split(',')),
            "ports" => self.ports(ports::parse(text)?),
            "rail_threads" => self.rail_threads(switch(RAIL_THREADS, text)?),
            "gpu" => self.gpu(text),
            "cuda_ipc" => self.cuda_ipc(switch(CUDA_IPC, text)?),
            "gpudirect" => self.gpudirect(text.parse()?),
            "peer_timeout" => self.peer_timeout(seconds(PEER_TIMEOUT, text)?),
            "join_timeout" => self.join_timeout(seconds(JOIN_TIMEOUT, text)?),
            "libfabric" => self.libfabric(text),
            "metrics" => self.metrics(text),
            "trace" => self.trace(text),
            _ => return Err(Error::Invalid(format!("there is no setting called {name:?}"))),
        })
    }

    /// Fills in what is unset from the environment.
    pub(crate) fn into_settings(self) -> Result<Settings> {
        self.resolve(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// For a process whose rank the running job will assign.
    pub(crate) fn late(self) -> Self {
        Self { mode: Mode::Late, ..self }.rank(0).world_size(1)
    }

    /// For a node with no job.
    pub(crate) fn alone(self) -> Result<Self> {
        if self.world_size.is_some_and(|size| size != 1) || self.listener.is_some() {
            return Err(Error::Invalid("a node with no job has no world size or hub".into()));
        }
        Ok(Self { mode: Mode::Alone { has_rank: self.rank.is_some() }, ..self }.world_size(1))
    }

    fn resolve(mut self, variable: impl Fn(&str) -> Option<String>) -> Result<Settings> {
        // Scripts write `NAME=` for a variable that they mean to leave unset.
        let variable = |name: &str| variable(name).filter(|text| !text.trim().is_empty());
        // What a launcher says of its job does not concern a node that has none.
        let is_alone = matches!(self.mode, Mode::Alone { .. });
        let is_heeded = |name: &str| !is_alone || ![RANK, ADDR, ELASTIC].contains(&name);
        if let (None, Some(listener)) = (&self.addr, &self.listener) {
            let bound = listener.local_addr().map_err(|error| bad(ADDR, error.to_string()))?;
            self.addr = Some(bound.to_string());
        }
        let unset = [
            (RANK, self.rank.is_none()),
            (WORLD_SIZE, self.world_size.is_none()),
            (ADDR, self.addr.is_none()),
            (TOKEN, self.token.is_none()),
            (NO_AUTH, self.no_auth.is_none()),
            (ELASTIC, self.elastic.is_none()),
            (PROVIDER, self.provider.is_none()),
            (NICS, self.nics.is_none()),
            (PORTS, self.ports.is_none()),
            (RAIL_THREADS, self.rail_threads.is_none()),
            (GPU, self.gpu.is_none()),
            (CUDA_IPC, self.cuda_ipc.is_none()),
            (GPUDIRECT, self.gpudirect.is_none()),
            (PEER_TIMEOUT, self.peer_timeout.is_none()),
            (JOIN_TIMEOUT, self.join_timeout.is_none()),
            (LIBFABRIC, self.libfabric.is_none()),
            (METRICS, self.metrics.is_none()),
            (TRACE, self.trace.is_none()),
        ];
        for (name, is_unset) in unset {
            if let Some(text) = variable(name).filter(|_| is_unset && is_heeded(name)) {
                self = self.set(name.trim_start_matches("RAILCAST_"), &text)?;
            }
        }
        let launch = Launch::find(&variable).filter(|_| !is_alone);
        let (rank, world_size) = self.rank_and_size(launch.as_ref())?;
        let is_late = self.mode == Mode::Late;
        if self.listener.is_some() && (rank != 0 || is_late) {
            return Err(Error::Invalid("only rank 0 can be given a listener".into()));
        }
        let is_elastic = self.elastic.unwrap_or(false);
        let parse = if is_alone { HubAddress::parse_to_listen } else { HubAddress::parse };
        let given = self.addr.as_deref().map(parse).transpose().map_err(|why| bad(ADDR, why))?;
        let is_on_loopback = given.as_ref().is_some_and(HubAddress::is_loopback);
        let hub_address = match (given, launch) {
            (Some(given), _) => {
                (world_size > 1 || is_elastic || is_late || is_alone).then_some(given)
            }
            (None, _) if world_size == 1 && !is_late => None,
            (None, Some(launch)) if !is_late => Some(launch.hub_address(world_size)?),
            (None, _) => return Err(bad(ADDR, "set it to the host:port where rank 0 listens")),
        };
        if is_elastic && hub_address.is_none() {
            self.mode = Mode::Alone { has_rank: true };
        }
        let mut nics: Vec<String> = Vec::new();
        for nic in self.nics.iter().flatten().map(|nic| nic.trim()) {
            if !nic.is_empty() && !nics.iter().any(|other| other.eq_ignore_ascii_case(nic)) {
                nics.push(nic.into());
            }
        }
        let provider = self.provider.unwrap_or_default();
        if provider == Provider::Shm && !nics.is_empty() {
            return Err(bad(NICS, "the shm provider uses no NIC"));
        }
        let cuda_ipc = self.cuda_ipc.unwrap_or(false);
        let gpudirect = self.gpudirect.unwrap_or_default();
        if provider == Provider::Shm && gpudirect == GpuDirect::On {
            return Err(bad(GPUDIRECT, "the shm provider uses no NIC"));
        }
        if cuda_ipc && !matches!(provider, Provider::Auto | Provider::Shm) {
            let why =
                format!("it needs the provider auto or shm, since {provider} carries everything");
            return Err(bad(CUDA_IPC, why));
        }
        let libfabric = self.libfabric.map(|library| path::expand(&library, None)).transpose();
        let metrics = self.metrics.as_deref().map(HubAddress::parse).transpose();
        let trace = self.trace.map(|folder| path::expand(&folder, None)).transpose();
        let settings = Settings {
            rank,
            world_size,
            hub_address,
            listener: self.listener,
            token: self
                .token
                .map(|Token(token)| Token(token.trim().into()))
                .filter(|t| !t.0.is_empty()),
            no_auth: self.no_auth.unwrap_or(false),
            is_elastic,
            mode: self.mode,
            is_on_loopback,
            provider,
            nics,
            ports: self.ports.map(ports::check).transpose()?,
            rail_threads: self.rail_threads,
            gpu: self.gpu,
            cuda_ipc,
            gpudirect,
            peer_timeout: timeout(PEER_TIMEOUT, self.peer_timeout, 10)?,
            join_timeout: timeout(JOIN_TIMEOUT, self.join_timeout, 300)?,
            libfabric: libfabric.map_err(|error| bad(LIBFABRIC, error.to_string()))?,
            metrics: metrics.map_err(|why| bad(METRICS, why))?,
            trace: trace.map_err(|error| bad(TRACE, error.to_string()))?,
        };
        // Rank 0 would refuse to listen. Every rank checks, so that none waits for it in vain.
        if matches!(settings.hub_address, Some(HubAddress::OnHost { .. })) && !settings.may_expose()
        {
            return Err(token_needed());
        }
        Ok(settings)
    }

    fn rank_and_size(&self, launch: Option<&Launch<'_>>) -> Result<(Rank, u32)> {
        let size = match (self.world_size, launch) {
            (Some(size), _) => size,
            (None, Some(launch)) => launch.size()?,
            (None, None) => 1,
        };
        if !(1..=limits::RANKS).contains(&(size as usize)) {
            return Err(bad(WORLD_SIZE, format!("{size} is not from 1 to {}", limits::RANKS)));
        }
        let is_standalone = matches!(self.mode, Mode::Alone { .. })
            || (self.elastic == Some(true) && self.addr.is_none());
        // A process that is told to run alone ignores the rank that the launcher gave it.
        let launch = launch.filter(|_| size > 1 || is_standalone);
        let rank = match (self.rank, launch) {
            (Some(rank), _) => Some(rank),
            (None, Some(launch)) => Some(launch.rank()?),
            (None, None) if size == 1 => Some(0),
            (None, None) => None,
        };
        match rank {
            Some(rank) if rank < size || (is_standalone && (rank as usize) < limits::RANKS) => {
                Ok((rank, size))
            }
            Some(rank) if is_standalone => {
                Err(bad(RANK, format!("{rank} is not below {}", limits::RANKS)))
            }
            Some(rank) => {
                Err(bad(RANK, format!("{rank} is not below {WORLD_SIZE}, which is {size}")))
            }
            None => {
                Err(bad(RANK, format!("set it to this process's number, from 0 to {}", size - 1)))
            }
        }
    }
}

pub(crate) fn bad(name: &'static str, reason: impl Into<String>) -> Error {
    Error::Setting { name, reason: reason.into() }
}

pub(crate) fn token_needed() -> Error {
    let why = "set it to a secret that all nodes share, in order to listen beyond loopback; \
               or set RAILCAST_NO_AUTH=1 to let anyone join";
    bad(TOKEN, why)
}

fn number(name: &'static str, text: &str) -> Result<u32> {
    text.trim().parse().map_err(|_| bad(name, format!("{text:?} is not a whole number from 0")))
}

fn switch(name: &'static str, text: &str) -> Result<bool> {
    match &*text.to_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(bad(name, format!("{text:?} is neither true nor false"))),
    }
}

fn seconds(name: &'static str, text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // Only a capital M means months there, which nobody means here.
    let duration = seconds.or_else(|| humantime::parse_duration(&text.to_lowercase()).ok());
    duration.ok_or_else(|| {
        bad(name, format!("{text:?} is not a number of seconds, such as 2.5, or like 10s or 2m"))
    })
}

fn timeout(name: &'static str, given: Option<Duration>, default: u64) -> Result<Duration> {
    let timeout = given.unwrap_or(Duration::from_secs(default));
    if !(limits::MIN_TIMEOUT..=MAX_TIMEOUT).contains(&timeout) {
        return Err(bad(name, format!("{timeout:?} is not from 0.1 s to a year")));
    }
    Ok(timeout)
}
