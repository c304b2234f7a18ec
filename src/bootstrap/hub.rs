//! Where ranks meet. Rank 0 runs the hub on a thread, and then joins it like any other rank.
//!
//! It stays for the job's life, to admit later joiners and to turn away a rank claimed twice.

use std::{io, sync::Arc, thread::JoinHandle, time::Duration};

use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    channel::{self, Call, Rejection, Side, Terms},
    meeting::Meeting,
};
use crate::config::{Settings, Token};

/// How long a connection has to prove itself.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// How long a hub whose job has failed stays to tell the ranks that are still starting.
const LINGER: Duration = Duration::from_secs(3);
/// The kernel gives up after about ten of these.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(10);

/// Dropping it stops the hub.
pub(super) struct Hub {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Hub {
    pub fn start(listener: std::net::TcpListener, settings: &Settings) -> io::Result<Self> {
        let meeting = Arc::new(Mutex::new(Meeting::new(Terms::of(settings))));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _context = runtime.enter();
            TcpListener::from_std(listener)?
        };
        let ((stop, stopped), token) = (oneshot::channel(), settings.token.clone());
        let thread = std::thread::Builder::new().name("railcast-hub".into()).spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    () = accept(listener, token, &meeting) => {}
                    () = async { _ = stopped.await; linger(&meeting).await } => {}
                }
            });
        })?;
        Ok(Self { stop: Some(stop), thread: Some(thread) })
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.stop = None;
        self.thread.take().map(JoinHandle::join);
    }
}

async fn accept(listener: TcpListener, token: Option<Token>, meeting: &Arc<Mutex<Meeting>>) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        // Failing for lack of descriptors passes, as connections that prove nothing time out.
        let Ok((stream, from)) = listener.accept().await else {
            sleep(PAUSE).await;
            continue;
        };
        let (token, meeting) = (token.clone(), meeting.clone());
        connections.spawn(async move {
            match serve(stream, token, &meeting).await {
                Err(why @ (Rejection::Version(_) | Rejection::Token)) => {
                    tracing::warn!("turned away {from}: {why}");
                }
                Err(why) => tracing::debug!("dropped {from}: {why}"),
                Ok(()) => {}
            }
        });
    }
}

/// Waits until every rank has been given the hub's last word.
async fn linger(meeting: &Mutex<Meeting>) {
    let all_know = async {
        while meeting.lock().is_owing() {
            sleep(PAUSE).await;
        }
    };
    _ = timeout(LINGER, all_know).await;
}

async fn serve(
    mut stream: TcpStream,
    token: Option<Token>,
    meeting: &Mutex<Meeting>,
) -> Result<(), Rejection> {
    let hello = timeout(HANDSHAKE, async {
        channel::authenticate(&mut stream, Side::Hub, token.as_ref()).await?;
        Ok::<Call, Rejection>(channel::read(&mut stream).await?)
    });
    let Call::Hello { rank, terms } = hello.await.map_err(io::Error::from)?? else {
        return Err(Rejection::Stranger);
    };
    keep_alive(&stream)?;
    let (outbox, mut answers) = mpsc::unbounded_channel();
    let admitted = meeting.lock().admit(rank, terms, &outbox);
    let (mut reader, mut writer) = stream.split();
    // Even a rank that was turned away is read to the end: closing early could reset its answer.
    let listen = async {
        while let Ok(call) = channel::read(&mut reader).await {
            if let Some(rank) = admitted {
                meeting.lock().hear(rank, call);
            }
        }
    };
    let speak = async {
        while let Some(answer) = answers.recv().await
            && channel::write(&mut writer, &answer).await.is_ok()
        {}
    };
    tokio::select! { () = listen => {} () = speak => {} }
    if let Some(rank) = admitted {
        meeting.lock().leave(rank);
    }
    Ok(())
}

/// A host that vanishes closes no connection, yet its ranks must become free to return.
fn keep_alive(stream: &TcpStream) -> io::Result<()> {
    use rustix::net::sockopt;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEP_ALIVE)?;
    #[cfg(target_os = "linux")]
    sockopt::set_tcp_user_timeout(stream, 10 * KEEP_ALIVE.as_millis() as u32)?;
    Ok(sockopt::set_tcp_keepintvl(stream, KEEP_ALIVE)?)
}
