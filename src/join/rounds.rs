//! A rank's side of the join: rounds in which everybody tells everybody.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    address,
    channel::{self, Answer, Call, HANDSHAKE, MAX_ANSWER, Rejection, Terms},
    hub::Hub,
    membership::{Membership, News},
};
use crate::{
    Error, Rank, Result,
    config::{Settings, Token, Venue},
    inert::inert,
    protocol::{Member, VERSION},
};

/// The pause between attempts to reach rank 0 is a tenth of the wait so far, within these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// How long the hub gets to say who is missing, or to see that our rank's last holder has gone.
const GRACE: Duration = Duration::from_secs(1);

/// The two ends of a rank's connection to the hub.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub(super) struct Ends {
    pub rank: IpAddr,
    pub hub: IpAddr,
}

impl Ends {
    pub const LOOPBACK: Self =
        Self { rank: IpAddr::V4(Ipv4Addr::LOCALHOST), hub: IpAddr::V4(Ipv4Addr::LOCALHOST) };
}

/// How a process has got in.
pub(super) enum Entry<T> {
    /// With what each rank said in the first round.
    Founding(Vec<T>),
    /// With its own address on the way to the hub.
    Late { rank: Rank, world_size: u32, members: Vec<(Rank, Member)>, ip: IpAddr },
}

pub(super) struct Rounds {
    /// A job of one has none.
    stream: Option<TcpStream>,
    hub: Option<Hub>,
    /// The token that the hub has accepted.
    pub token: Option<Token>,
    world_size: u32,
    patience: Duration,
    deadline: Instant,
}

/// Why an attempt to enter has failed.
enum Setback {
    Final(Error),
    Taken,
    Passing(String),
}

impl Rounds {
    /// Rounds in which nobody else has a say.
    pub fn alone() -> Self {
        let (patience, deadline) = (Duration::ZERO, Instant::now());
        Self { stream: None, hub: None, token: None, world_size: 1, patience, deadline }
    }

    /// Enters the job's first round, trying until the hub is there. `word` is what this rank says
    /// in it, given the ends of its connection, or why the rank cannot join.
    pub async fn enter<T: Serialize + DeserializeOwned>(
        settings: &Settings,
        word: impl Fn(Ends) -> Result<T>,
    ) -> Result<(Self, Entry<T>)> {
        let (start, patience) = (Instant::now(), settings.join_timeout);
        let (token, world_size) = (settings.token.clone(), settings.world_size);
        let mut rounds =
            Self { token, world_size, patience, deadline: start + patience, ..Self::alone() };
        let Some(venue) = &settings.venue else {
            let (word, rank) = (word(Ends::LOOPBACK)?, settings.rank);
            let standalone =
                Entry::Late { rank, world_size, members: Vec::new(), ip: Ends::LOOPBACK.rank };
            return Ok((
                rounds,
                if settings.is_elastic { standalone } else { Entry::Founding(vec![word]) },
            ));
        };
        let mut taken_since = None;
        loop {
            let why = match rounds.try_enter(venue, settings, &word).await {
                Ok(entry) => {
                    rounds
                        .hub
                        .iter()
                        .filter(|_| !settings.is_elastic)
                        .for_each(Hub::take_down_signpost);
                    return Ok((rounds, entry));
                }
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Passing(why)) => why,
                Err(Setback::Taken) => {
                    let why = format!("rank {} is claimed by another process", settings.rank);
                    // A rank that returns may have to wait for the hub to give up on a crashed host.
                    let waited = taken_since.get_or_insert_with(Instant::now).elapsed();
                    if waited > GRACE && !settings.is_elastic {
                        return Err(Error::Join(why));
                    }
                    why
                }
            };
            sleep((start.elapsed() / 10).clamp(MIN_PAUSE, MAX_PAUSE)).await;
            if Instant::now() >= rounds.deadline {
                let detail = format!("{venue}: {why}");
                return Err(Error::JoinTimeout {
                    missing: vec![0],
                    after: patience,
                    detail: Some(detail),
                });
            }
        }
    }

    async fn try_enter<T: Serialize + DeserializeOwned>(
        &mut self,
        venue: &Venue,
        settings: &Settings,
        word: impl Fn(Ends) -> Result<T>,
    ) -> Result<Entry<T>, Setback> {
        let rank = (!settings.is_late).then_some(settings.rank);
        if rank == Some(0) && self.hub.is_none() {
            let hub = Hub::start(address::listen(venue, settings).await??, venue, settings);
            self.hub = Some(hub.map_err(|error| Error::os("start the job's hub", error))?);
        }
        self.stream = None;
        let reached = timeout_at(self.deadline, address::reach(venue, settings, VERSION)).await;
        let (stream, pass) = match reached.map_err(io::Error::from)? {
            Ok(reached) => reached,
            Err(Rejection::Io(error)) => return Err(error.into()),
            Err(why) => {
                if let Rejection::Version(older @ ..VERSION) = why
                    && rank.is_some()
                {
                    _ = timeout(HANDSHAKE, self.fail_older_job(venue, settings, older)).await;
                }
                return Err(Error::Join(format!("rank 0 at {venue}: {why}")).into());
            }
        };
        self.token = pass.token;
        let stream = self.stream.insert(stream);
        let [ours, hub] =
            [stream.local_addr()?, stream.peer_addr()?].map(|end| end.ip().to_canonical());
        self.call(&Call::Hello { rank, terms: Terms::of(settings) }).await?;
        let word = self.share_failure(word(Ends { rank: ours, hub })).await?;
        match self.ask(&word, false).await? {
            Answer::Taken => Err(Setback::Taken),
            Answer::Later => {
                Err(Setback::Passing("the job there is still starting, or an earlier one".into()))
            }
            Answer::Welcome { rank, world_size, directory } => {
                let members = directory.iter().map(|(rank, word)| Ok((*rank, decode(word)?)));
                Ok(Entry::Late {
                    rank,
                    world_size,
                    members: members.collect::<Result<_>>()?,
                    ip: ours,
                })
            }
            answer => Ok(Entry::Founding(self.words(answer)?)),
        }
    }

    /// Tells a hub of an older `version`, in that version, so that its ranks need not wait for us.
    async fn fail_older_job(
        &mut self,
        venue: &Venue,
        settings: &Settings,
        version: u32,
    ) -> Result<(), Rejection> {
        let (stream, _) = address::reach(venue, settings, version).await?;
        self.stream = Some(stream);
        self.call(&Call::Hello { rank: Some(settings.rank), terms: Terms::of(settings) }).await?;
        let why = channel::version_difference("it", VERSION, version);
        self.call(&Call::Fail(why)).await?;
        // Leaving before the hub has heard would look like a crash.
        self.answer().await?;
        Ok(())
    }

    /// Says `word`, and returns what every rank has said, in order of rank.
    pub async fn exchange<T: Serialize + DeserializeOwned>(&mut self, word: T) -> Result<Vec<T>> {
        self.round(word, false).await
    }

    /// The last round, after which the job is running.
    pub async fn conclude(&mut self, ours: Member) -> Result<Vec<Member>> {
        self.round(ours, true).await
    }

    async fn round<T: Serialize + DeserializeOwned>(
        &mut self,
        word: T,
        is_last: bool,
    ) -> Result<Vec<T>> {
        if self.stream.is_none() {
            return Ok(vec![word]);
        }
        // Everybody is here now, so a rank that came just in time gets its time again.
        self.deadline = Instant::now() + self.patience;
        let answer = self.ask(&word, is_last).await.map_err(gone)?;
        self.words(answer)
    }

    /// Has the hub of a running job, if there is one, introduce us to its members.
    pub async fn enrol(&mut self, ours: &Member) -> Result<()> {
        if self.stream.is_some() {
            self.call(&Call::Say { word: channel::encode(ours), is_last: true })
                .await
                .map_err(gone)?;
        }
        Ok(())
    }

    /// Whether ranks on other hosts may come later.
    pub fn is_open_to_other_hosts(&self, settings: &Settings) -> bool {
        let hub = self.stream.as_ref().and_then(|stream| stream.peer_addr().ok());
        settings.is_elastic && hub.is_some_and(|hub| !hub.ip().to_canonical().is_loopback())
    }

    /// If `result` is an error, ends the join for every rank with it.
    pub async fn share_failure<T>(&mut self, result: Result<T>) -> Result<T> {
        if let Err(error) = &result
            && self.call(&Call::Fail(error.to_string())).await.is_ok()
        {
            // Leaving before the hub has heard would look like a crash.
            _ = timeout(GRACE, self.answer()).await;
        }
        result
    }

    /// What must be kept for as long as this process holds its rank, and in an elastic job where
    /// to hear of arrivals.
    pub fn into_membership(self, is_elastic: bool) -> Result<(Option<Membership>, Option<News>)> {
        let Some(stream) = self.stream else { return Ok((None, None)) };
        let failed = |error| Error::os("keep the connection to rank 0", error);
        let stream = stream.into_std().map_err(failed)?;
        stream.set_nonblocking(false).map_err(failed)?;
        let news = is_elastic.then(|| stream.try_clone().map(News)).transpose().map_err(failed)?;
        Ok((Some(Membership { stream, _hub: self.hub }), news))
    }

    fn stream(&mut self) -> io::Result<&mut TcpStream> {
        self.stream.as_mut().ok_or(io::ErrorKind::NotConnected.into())
    }

    async fn call(&mut self, call: &Call) -> io::Result<()> {
        channel::write(self.stream()?, &channel::encode(call)).await
    }

    async fn answer(&mut self) -> io::Result<Answer> {
        channel::read(self.stream()?, MAX_ANSWER).await
    }

    async fn ask(&mut self, word: &impl Serialize, is_last: bool) -> io::Result<Answer> {
        // The hub may have failed the job and gone, leaving its reason for us to read.
        _ = self.call(&Call::Say { word: channel::encode(word), is_last }).await;
        let deadline = self.deadline;
        if timeout_at(deadline, self.stream()?.peek(&mut [0])).await.is_err() {
            self.call(&Call::GiveUp).await?;
        }
        timeout_at(deadline + GRACE, self.answer()).await?
    }

    fn words<T: DeserializeOwned>(&self, answer: Answer) -> Result<Vec<T>> {
        match answer {
            Answer::All(words) if words.len() == self.world_size as usize => {
                words.iter().map(|word| decode(word)).collect()
            }
            Answer::Failed(why) => Err(Error::Join(inert(&why))),
            Answer::Missing(missing) => {
                Err(Error::JoinTimeout { missing, after: self.patience, detail: None })
            }
            _ => Err(garbled()),
        }
    }
}

fn decode<T: DeserializeOwned>(word: &[u8]) -> Result<T> {
    postcard::from_bytes(word).map_err(|_| garbled())
}

fn garbled() -> Error {
    Error::Join("rank 0 has broken the protocol".into())
}

fn gone(error: io::Error) -> Error {
    Error::Join(format!("rank 0 has gone: {error}"))
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Passing(error.to_string())
    }
}
