//! Where ranks meet. Rank 0 runs the hub on a thread, and then joins it like any other rank.
//!
//! It stays for the job's life, to admit later joiners and to turn away a rank claimed twice. The
//! hub of a rank 0 that has been restarted learns of the job from the members that return to it.

use std::{
    collections::VecDeque,
    future::pending,
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{copy, sink},
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use super::{
    address,
    channel::{self, Answer, Call, Credentials, HANDSHAKE, MAX_CALL, Rejection, Side},
    discovery::DiscoverySocket,
    hub_state::{AnswerSender, HubState},
    user,
};
use crate::{
    Rank,
    config::{HubAddress, Settings},
    protocol::VERSION,
};

/// Connections that have yet to prove themselves, beyond one for each founder. Past that the
/// oldest is dropped, so that idle ones cannot use up the process's descriptors. A rank tries
/// again.
const STRANGERS: usize = 128;
/// How long a hub whose job has failed stays to tell the ranks that are still starting.
const LINGER: Duration = Duration::from_secs(3);
/// A latecomer answers pings only once its node has started, which takes a moment.
const MIN_PING_TIMEOUT: Duration = Duration::from_secs(2);
/// Pings in one timeout.
const PINGS: u32 = 4;
pub(super) const PAUSE: Duration = Duration::from_millis(10);

/// Dropping it stops the hub.
pub(super) struct Hub {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
    discovery: Option<AbortHandle>,
}

/// What all connections share.
struct Shared {
    credentials: Credentials,
    is_for_one_user: bool,
    world_size: u32,
    /// How long a latecomer may be silent while it opens its rails.
    enrol_timeout: Duration,
    /// How long it may be silent after that.
    ping_timeout: Duration,
    state: Mutex<HubState>,
}

impl Hub {
    pub fn start(
        listener: std::net::TcpListener,
        hub_address: Option<&HubAddress>,
        settings: &Settings,
        state: HubState,
    ) -> io::Result<Self> {
        let discovery = match hub_address {
            Some(&HubAddress::Local { job }) => {
                Some(DiscoverySocket::bind(job, listener.local_addr()?.port())?)
            }
            _ => None,
        };
        let credentials = address::credentials(
            hub_address,
            settings,
            discovery.as_ref().map(|socket| socket.hub_info),
        );
        let shared = Arc::new(Shared {
            is_for_one_user: address::is_for_one_user(&credentials, settings),
            credentials,
            world_size: settings.world_size,
            enrol_timeout: settings.join_timeout.max(HANDSHAKE),
            ping_timeout: settings.peer_timeout.max(MIN_PING_TIMEOUT),
            state: Mutex::new(state),
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _context = runtime.enter();
            TcpListener::from_std(listener)?
        };
        let discovery = discovery.map(|discovery| runtime.spawn(discovery.serve()).abort_handle());
        let (stop, stopped) = oneshot::channel();
        let room = settings.world_size as usize + STRANGERS;
        let thread = std::thread::Builder::new().name("railcast-hub".into()).spawn(move || {
            runtime.block_on(async {
                let stop_when_told = async {
                    _ = stopped.await;
                    linger(&shared.state).await;
                };
                tokio::select! {
                    () = accept(&listener, room, &shared) => {}
                    () = stop_when_told => {}
                }
            });
            // Closing would not free the port while a forked child has a copy.
            _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
        })?;
        Ok(Self { stop: Some(stop), thread: Some(thread), discovery })
    }

    /// Frees the job's name on this host, so that its ranks can found another job beside it.
    pub fn stop_discovery(&self) {
        if let Some(discovery) = &self.discovery {
            discovery.abort();
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.stop = None;
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

async fn accept(listener: &TcpListener, room: usize, shared: &Arc<Shared>) {
    let mut connections = JoinSet::new();
    // Dropping one of these ends its connection, unless that has been proven since.
    let mut unproven = VecDeque::<oneshot::Sender<()>>::new();
    loop {
        while connections.try_join_next().is_some() {}
        // Failing for lack of descriptors passes, as connections that prove nothing time out.
        let Ok((mut stream, from)) = listener.accept().await else {
            sleep(PAUSE).await;
            continue;
        };
        if unproven.len() == room {
            unproven.retain(|place| !place.is_closed());
            unproven.drain(..(unproven.len() + 1).saturating_sub(room));
        }
        let (place, pushed_out) = oneshot::channel();
        let shared = shared.clone();
        unproven.push_back(place);
        connections.spawn(async move {
            _ = stream.set_nodelay(true).and(address::keep_alive(&stream));
            let proven = timeout(HANDSHAKE, authenticate(&mut stream, from, &shared));
            let proven = tokio::select! {
                biased;
                proven = proven => proven.unwrap_or_else(|late| Err(io::Error::from(late).into())),
                _ = pushed_out => Err(io::Error::other("too many connections are idle").into()),
            };
            match proven {
                Ok(version) => serve(stream, version, &shared).await,
                Err(why @ (Rejection::Version(_) | Rejection::Token | Rejection::User(_))) => {
                    tracing::warn!("turned away {from}: {why}");
                }
                Err(why) => tracing::debug!("dropped {from}: {why}"),
            }
        });
    }
}

async fn authenticate(
    stream: &mut TcpStream,
    from: SocketAddr,
    shared: &Shared,
) -> Result<u32, Rejection> {
    let ours = stream.local_addr()?;
    // This comes first, as a caller that refuses us hangs up, and then has no user.
    let user = if shared.is_for_one_user { user::check_tcp(ours, from) } else { Ok(()) };
    // A job that is running waits for nobody, so an older caller has nothing to prove.
    let oldest = if shared.state.lock().is_running() { VERSION } else { 0 };
    let version = channel::authenticate(
        stream,
        Side::Hub,
        &shared.credentials,
        ours.port(),
        oldest..=VERSION,
    )
    .await?;
    let Err(why) = user.map_err(Rejection::User) else { return Ok(version) };
    let refusal = Answer::Failed(format!("rank 0 has turned this process away: {why}"));
    _ = channel::write(stream, &channel::encode(&refusal)).await;
    // Closing before the caller does could reset its answer.
    _ = timeout(LINGER, copy(stream, &mut sink())).await;
    Err(why)
}

/// Waits until every rank has been sent the hub's last answer.
async fn linger(state: &Mutex<HubState>) {
    let all_know = async {
        while state.lock().has_unsent() {
            sleep(PAUSE).await;
        }
    };
    _ = timeout(LINGER, all_know).await;
}

/// Serves a connection that has been proven, until it ends.
async fn serve(stream: TcpStream, version: u32, shared: &Shared) {
    let state = &shared.state;
    if let Ok(ours) = stream.local_addr() {
        state.lock().note_reached_at(ours.ip().to_canonical());
    }
    let (mut reader, mut writer) = stream.into_split();
    let Ok(Ok(first)) = timeout(HANDSHAKE, channel::read(&mut reader, MAX_CALL)).await else {
        return;
    };
    let (sender, mut answers) = mpsc::unbounded_channel();
    let admitted = match first {
        first if version == VERSION => state.lock().handle_first_call(first, &sender),
        Call::Hello { rank, .. } => {
            tracing::warn!("turned away a caller: {}", Rejection::Version(version));
            let who = rank.map_or("this process".into(), |rank| format!("rank {rank}"));
            let why = channel::version_difference(&who, version, VERSION);
            state.lock().refuse(rank, why, &sender);
            None
        }
        _ => return,
    };
    let has_spoken = AtomicBool::new(false);
    // Even a rank that was turned away is read to the end: closing early could reset its answer.
    let listen = async {
        while let Ok(call) = channel::read(&mut reader, MAX_CALL).await {
            has_spoken.store(true, Ordering::Relaxed);
            if let Some(rank) = admitted {
                state.lock().handle_call(rank, call);
            }
        }
    };
    let speak = async {
        while let Some(answer) = answers.recv().await
            && channel::write(&mut writer, &answer).await.is_ok()
        {}
    };
    let expire = async {
        match admitted {
            None => sleep(HANDSHAKE).await,
            // Founders are few, and keep their ranks for as long as they live.
            Some(rank) if rank < shared.world_size => pending().await,
            Some(late) => wait_for_silence(late, &has_spoken, &sender, shared).await,
        }
    };
    tokio::select! { () = listen => {} () = speak => {} () = expire => {} }
    if let Some(rank) = admitted {
        state.lock().leave(rank);
    }
}

/// Pings a latecomer until it is found frozen. Its kernel would keep the connection for ever, and
/// any number of latecomers may come.
async fn wait_for_silence(
    rank: Rank,
    has_spoken: &AtomicBool,
    sender: &AnswerSender,
    shared: &Shared,
) {
    let interval = shared.ping_timeout / PINGS;
    let mut silence = Duration::ZERO;
    loop {
        sleep(interval).await;
        // Counting intervals, not reading the clock, keeps a pause of ours from looking like
        // theirs.
        silence += interval;
        if has_spoken.swap(false, Ordering::Relaxed) {
            silence = Duration::ZERO;
        }
        let is_enrolled = shared.state.lock().is_enrolled(rank);
        let limit = if is_enrolled { shared.ping_timeout } else { shared.enrol_timeout };
        if silence >= limit {
            tracing::info!("dropped rank {rank}, which was silent for {silence:?}");
            return;
        }
        if is_enrolled {
            _ = sender.send(channel::encode(&Answer::Ping).into());
        }
    }
}
