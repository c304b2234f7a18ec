//! Where ranks meet. Rank 0 runs the hub on a thread, and then joins it like any other rank.
//!
//! The hub knows nothing of what is said: in each round it waits for a word from every rank, and
//! gives all of them to all. It stays for the job's life, to turn away a rank claimed twice.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, Weak},
    thread::JoinHandle,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::channel::{self, Answer, Call, Rejection, Side};
use crate::{
    Provider, Rank,
    config::{Settings, Token},
};

/// How long a connection has to prove itself.
const HANDSHAKE: Duration = Duration::from_secs(10);
/// How long a hub whose job has failed stays to tell the ranks that are still starting.
const LINGER: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(10);

/// Dropping it stops the hub.
pub(super) struct Hub {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

type Outbox = mpsc::UnboundedSender<Arc<[u8]>>;

struct Meeting {
    world_size: u32,
    provider: Provider,
    present: BTreeMap<Rank, Outbox>,
    said: BTreeMap<Rank, Vec<u8>>,
    /// Whether a round has ended, after which nobody can be replaced.
    has_begun: bool,
    /// The answer to everything, once the join cannot succeed.
    failure: Option<Answer>,
    /// The ranks that have come at some time.
    seen: BTreeSet<Rank>,
    /// The answers that some connection has yet to write.
    unwritten: Vec<Weak<[u8]>>,
}

impl Hub {
    pub fn start(listener: std::net::TcpListener, settings: &Settings) -> io::Result<Self> {
        let meeting = Arc::new(Mutex::new(Meeting {
            world_size: settings.world_size,
            provider: settings.provider,
            present: BTreeMap::new(),
            said: BTreeMap::new(),
            has_begun: false,
            failure: None,
            seen: BTreeSet::new(),
            unwritten: Vec::new(),
        }));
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
    let Call::Hello { rank, world_size, provider } = hello.await.map_err(io::Error::from)?? else {
        return Err(Rejection::Stranger);
    };
    let (outbox, mut answers) = mpsc::unbounded_channel();
    let is_admitted = meeting.lock().admit(rank, (world_size, provider), &outbox);
    let (mut reader, mut writer) = stream.split();
    // Even a rank that was turned away is read to the end: closing early could reset its answer.
    let listen = async {
        while let Ok(call) = channel::read(&mut reader).await {
            if is_admitted {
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
    if is_admitted {
        meeting.lock().leave(rank);
    }
    Ok(())
}

impl Meeting {
    fn admit(&mut self, rank: Rank, (size, provider): (u32, Provider), outbox: &Outbox) -> bool {
        let differs = |name, theirs: String, ours: String| {
            (theirs != ours)
                .then(|| format!("{name} is {theirs} on rank {rank}, but {ours} on rank 0"))
        };
        let difference =
            differs("RAILCAST_WORLD_SIZE", size.to_string(), self.world_size.to_string())
                .or(differs("RAILCAST_PROVIDER", provider.to_string(), self.provider.to_string()))
                .or((rank >= size).then(|| format!("there is no rank {rank} in a job of {size}")));
        let refusal = if self.present.contains_key(&rank) {
            Answer::Taken
        } else if self.has_begun {
            Answer::Later
        } else {
            self.seen.insert(rank);
            if let Some(difference) = difference {
                self.fail(Answer::Failed(difference));
            }
            let Some(failure) = self.failure.clone() else {
                self.present.insert(rank, outbox.clone());
                return true;
            };
            failure
        };
        _ = outbox.send(self.encode(&refusal));
        false
    }

    fn hear(&mut self, rank: Rank, call: Call) {
        match call {
            Call::Say(word) => _ = self.said.insert(rank, word),
            Call::Fail(why) => self.fail(Answer::Failed(format!("rank {rank}: {why}"))),
            Call::GiveUp | Call::Hello { .. } => {
                let missing = Answer::Missing(self.missing(rank));
                if rank == 0 {
                    self.seen.extend(0..self.world_size);
                    self.fail(missing);
                } else {
                    let missing = self.encode(&missing);
                    _ = self.present[&rank].send(missing);
                }
            }
        }
        self.settle();
    }

    /// The ranks that never came. Only if there are none is it those that came and went, since
    /// they have most likely just run out of patience before `asker`.
    fn missing(&self, asker: Rank) -> Vec<Rank> {
        let silent =
            (0..self.world_size).filter(|rank| *rank != asker && !self.said.contains_key(rank));
        let (came, never_came): (Vec<_>, _) = silent.partition(|rank| self.seen.contains(rank));
        if never_came.is_empty() { came } else { never_came }
    }

    fn leave(&mut self, rank: Rank) {
        self.present.remove(&rank);
        self.said.remove(&rank);
        self.settle();
    }

    /// Ends the round if everybody has spoken, or the join if somebody never will.
    fn settle(&mut self) {
        if self.said.len() == self.world_size as usize {
            self.has_begun = true;
            let words = std::mem::take(&mut self.said).into_values().collect();
            self.tell_all(&Answer::All(words));
        } else if self.has_begun
            && !self.said.is_empty()
            && self.present.len() < self.world_size as usize
        {
            let gone = (0..).find(|rank| !self.present.contains_key(rank)).expect("one is gone");
            self.fail(Answer::Failed(format!("rank {gone} exited during the join")));
        }
    }

    fn fail(&mut self, failure: Answer) {
        if self.failure.is_none() {
            self.tell_all(&failure);
            self.failure = Some(failure);
        }
    }

    fn encode(&mut self, answer: &Answer) -> Arc<[u8]> {
        let encoded = channel::encode(answer).into();
        self.unwritten.retain(|answer| answer.strong_count() > 0);
        self.unwritten.push(Arc::downgrade(&encoded));
        encoded
    }

    fn tell_all(&mut self, answer: &Answer) {
        let encoded = self.encode(answer);
        self.present.values().for_each(|outbox| _ = outbox.send(encoded.clone()));
    }

    fn is_owing(&self) -> bool {
        let is_unheard = self.failure.is_some() && self.seen.len() < self.world_size as usize;
        is_unheard || self.unwritten.iter().any(|answer| answer.strong_count() > 0)
    }
}
