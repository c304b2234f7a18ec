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
    channel::{self, Answer, Call, Rejection, Side},
    hub::Hub,
};
use crate::{Error, Result, config::Settings};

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

pub(super) struct Rounds {
    /// A job of one has none.
    stream: Option<TcpStream>,
    hub: Option<Hub>,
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
    /// Enters the job's first round, trying until the hub is there. `word` is what this rank says
    /// in it, given the ends of its connection, or why the rank cannot join.
    pub async fn enter<T: Serialize + DeserializeOwned>(
        settings: &Settings,
        word: impl Fn(Ends) -> Result<T>,
    ) -> Result<(Self, Vec<T>)> {
        let (start, patience) = (Instant::now(), settings.join_timeout);
        let mut rounds = Self { stream: None, hub: None, patience, deadline: start + patience };
        let Some(addr) = &settings.addr else {
            let loopback = Ipv4Addr::LOCALHOST.into();
            return Ok((rounds, vec![word(Ends { rank: loopback, hub: loopback })?]));
        };
        let mut taken_since = None;
        loop {
            let why = match rounds.try_enter(addr, settings, &word).await {
                Ok(words) => return Ok((rounds, words)),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Passing(why)) => why,
                Err(Setback::Taken) => {
                    let why = format!("rank {} is claimed by another process", settings.rank);
                    if taken_since.get_or_insert_with(Instant::now).elapsed() > GRACE {
                        return Err(Error::Join(why));
                    }
                    why
                }
            };
            sleep((start.elapsed() / 10).clamp(MIN_PAUSE, MAX_PAUSE)).await;
            if Instant::now() >= rounds.deadline {
                let detail = format!("{}:{}: {why}", addr.0, addr.1);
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
        addr: &(String, u16),
        settings: &Settings,
        word: impl Fn(Ends) -> Result<T>,
    ) -> Result<Vec<T>, Setback> {
        if settings.rank == 0 && self.hub.is_none() {
            let hub = Hub::start(address::listen(addr, settings).await??, settings);
            self.hub = Some(hub.map_err(|error| Error::os("start the job's hub", error))?);
        }
        self.stream = None;
        let connect = async {
            let mut stream = address::connect(addr).await?;
            channel::authenticate(&mut stream, Side::Rank, settings.token.as_ref()).await?;
            Ok(stream)
        };
        let stream = match timeout_at(self.deadline, connect).await.map_err(io::Error::from)? {
            Ok(stream) => self.stream.insert(stream),
            Err(Rejection::Io(error)) => return Err(error.into()),
            Err(why) => {
                return Err(Error::Join(format!("rank 0 at {}:{}: {why}", addr.0, addr.1)).into());
            }
        };
        let (rank, hub) = (stream.local_addr()?.ip(), stream.peer_addr()?.ip());
        let Settings { world_size, provider, .. } = *settings;
        self.call(&Call::Hello { rank: settings.rank, world_size, provider }).await?;
        let word = word(Ends { rank: rank.to_canonical(), hub: hub.to_canonical() });
        let word = self.share_failure(word).await?;
        match self.ask(&word).await? {
            Answer::Taken => Err(Setback::Taken),
            Answer::Later => Err(Setback::Passing("an earlier job is still running there".into())),
            answer => Ok(self.decode(answer)?),
        }
    }

    /// Says `word`, and returns what every rank has said, in order of rank.
    pub async fn exchange<T: Serialize + DeserializeOwned>(&mut self, word: T) -> Result<Vec<T>> {
        if self.stream.is_none() {
            return Ok(vec![word]);
        }
        // Everybody is here now, so a rank that came just in time gets its time again.
        self.deadline = Instant::now() + self.patience;
        let answer = self.ask(&word).await;
        self.decode(answer.map_err(|error| Error::Join(format!("rank 0 has gone: {error}")))?)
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

    /// What must be kept for as long as this process holds its rank.
    pub fn into_membership(self) -> Option<Box<dyn Send>> {
        Some(Box::new((self.stream?.into_std().ok(), self.hub)))
    }

    fn stream(&mut self) -> io::Result<&mut TcpStream> {
        self.stream.as_mut().ok_or(io::ErrorKind::NotConnected.into())
    }

    async fn call(&mut self, call: &Call) -> io::Result<()> {
        channel::write(self.stream()?, &channel::encode(call)).await
    }

    async fn answer(&mut self) -> io::Result<Answer> {
        channel::read(self.stream()?).await
    }

    async fn ask(&mut self, word: &impl Serialize) -> io::Result<Answer> {
        // The hub may have failed the job and gone, leaving its reason for us to read.
        _ = self.call(&Call::Say(channel::encode(word))).await;
        let deadline = self.deadline;
        if timeout_at(deadline, self.stream()?.peek(&mut [0])).await.is_err() {
            self.call(&Call::GiveUp).await?;
        }
        timeout_at(deadline + GRACE, self.answer()).await?
    }

    fn decode<T: DeserializeOwned>(&self, answer: Answer) -> Result<Vec<T>> {
        let garbled = || Error::Join("rank 0 has broken the protocol".into());
        match answer {
            Answer::All(words) => {
                words.iter().map(|word| postcard::from_bytes(word).map_err(|_| garbled())).collect()
            }
            Answer::Failed(why) => Err(Error::Join(why)),
            Answer::Missing(missing) => {
                Err(Error::JoinTimeout { missing, after: self.patience, detail: None })
            }
            Answer::Taken | Answer::Later => Err(garbled()),
        }
    }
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
