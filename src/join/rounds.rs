//! A rank's side of the join: a series of all-gathers through the hub.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    address,
    channel::{self, Answer, Call, HANDSHAKE, JobParameters, MAX_ANSWER, Rejection, Returning},
    hub::Hub,
    hub_state::HubState,
    membership::Membership,
};
use crate::{
    Error, Result,
    config::{HubAddress, Mode, Settings},
    inert::inert,
    protocol::{Member, Roster, Seat, VERSION, is_outsider},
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
    Late { seat: Seat, world_size: u32, members: Vec<Member>, ip: IpAddr },
}

pub(super) struct Rounds {
    /// A job of one has none.
    stream: Option<TcpStream>,
    hub: Option<Hub>,
    world_size: u32,
    join_timeout: Duration,
    deadline: Instant,
}

/// Why an attempt to enter has failed.
enum AttemptError {
    Fatal(Error),
    Taken,
    Transient(String),
}

impl Rounds {
    /// Rounds of this rank alone.
    pub fn alone() -> Self {
        let join_timeout = Duration::ZERO;
        let deadline = Instant::now();
        Self { stream: None, hub: None, world_size: 1, join_timeout, deadline }
    }

    /// Enters the job's first round, trying until the hub is there. `payload` is what this rank
    /// says in it, given the ends of its connection, or why the rank cannot join. `job` names the job
    /// if this rank founds it.
    pub async fn enter<T: Serialize + DeserializeOwned>(
        settings: &Settings,
        job: u64,
        payload: impl Fn(Ends) -> Result<T>,
    ) -> Result<(Self, Entry<T>)> {
        let start = Instant::now();
        let join_timeout = settings.join_timeout;
        let world_size = settings.world_size;
        let mut rounds =
            Self { world_size, join_timeout, deadline: start + join_timeout, ..Self::alone() };
        let Some(hub_address) = &settings.hub_address else {
            return Ok((rounds, Entry::Founding(vec![payload(Ends::LOOPBACK)?])));
        };
        let mut taken_since = None;
        loop {
            let why = match rounds.try_enter(hub_address, settings, job, &payload).await {
                Ok(entry) => {
                    if !settings.is_elastic
                        && let Some(hub) = &rounds.hub
                    {
                        hub.stop_discovery();
                    }
                    return Ok((rounds, entry));
                }
                Err(AttemptError::Fatal(error)) => return Err(error),
                Err(AttemptError::Transient(why)) => why,
                Err(AttemptError::Taken) => {
                    let why = format!("rank {} is claimed by another process", settings.rank);
                    // A rank that returns may have to wait for the hub to give up on a crashed
                    // host.
                    let waited = taken_since.get_or_insert_with(Instant::now).elapsed();
                    if waited > GRACE && !settings.is_elastic {
                        return Err(Error::Join(why));
                    }
                    why
                }
            };
            sleep(pause_after(start.elapsed())).await;
            if Instant::now() >= rounds.deadline {
                let detail = format!("{hub_address}: {why}");
                return Err(Error::JoinTimeout {
                    missing: vec![0],
                    after: join_timeout,
                    detail: Some(detail),
                });
            }
        }
    }

    async fn try_enter<T: Serialize + DeserializeOwned>(
        &mut self,
        hub_address: &HubAddress,
        settings: &Settings,
        job: u64,
        payload: impl Fn(Ends) -> Result<T>,
    ) -> Result<Entry<T>, AttemptError> {
        let rank = (settings.mode != Mode::Late).then_some(settings.rank);
        if rank == Some(0) && self.hub.is_none() {
            let attempt = address::listen(hub_address, settings).await?;
            let issuer = u64::from_le_bytes(channel::random()?);
            let state = HubState::new(JobParameters::of(settings), job, issuer);
            let hub = Hub::start(attempt?, Some(hub_address), settings, state);
            self.hub = Some(hub.map_err(|error| Error::os("start the job's hub", error))?);
        }
        self.stream = None;
        let reached =
            timeout_at(self.deadline, address::reach(hub_address, settings, VERSION)).await;
        let stream = match reached.map_err(io::Error::from)? {
            Ok(reached) => reached,
            Err(Rejection::Io(error)) => return Err(error.into()),
            Err(why) => {
                if let Rejection::Version(older @ ..VERSION) = why
                    && rank.is_some()
                {
                    _ = timeout(HANDSHAKE, self.fail_older_job(hub_address, settings, older)).await;
                }
                return Err(Error::Join(format!("rank 0 at {hub_address}: {why}")).into());
            }
        };
        let stream = self.stream.insert(stream);
        let [ours, hub] =
            [stream.local_addr()?, stream.peer_addr()?].map(|end| end.ip().to_canonical());
        self.call(&Call::Hello { rank, parameters: JobParameters::of(settings) }).await?;
        let payload = self.share_failure(payload(Ends { rank: ours, hub })).await?;
        match self.ask(&payload, false).await? {
            Answer::Taken => Err(AttemptError::Taken),
            Answer::Later => Err(AttemptError::Transient(
                "the job there is still starting, or an earlier one".into(),
            )),
            Answer::Welcome { seat, world_size, directory, outward_ip } => {
                let members =
                    directory.iter().map(|member| decode(member)).collect::<Result<_>>()?;
                // On the hub's own host, we may have reached it by loopback.
                let ip = outward_ip.filter(|_| ours.is_loopback()).unwrap_or(ours);
                Ok(Entry::Late { seat, world_size, members, ip })
            }
            answer => Ok(Entry::Founding(self.payloads(answer)?)),
        }
    }

    /// Tells a hub of an older `version`, in that version, so that its ranks need not wait for us.
    async fn fail_older_job(
        &mut self,
        hub_address: &HubAddress,
        settings: &Settings,
        version: u32,
    ) -> Result<(), Rejection> {
        let stream = address::reach(hub_address, settings, version).await?;
        self.stream = Some(stream);
        self.call(&Call::Hello {
            rank: Some(settings.rank),
            parameters: JobParameters::of(settings),
        })
        .await?;
        let why = channel::version_difference("it", VERSION, version);
        self.call(&Call::Fail(why)).await?;
        // Leaving before the hub has heard would look like a crash.
        self.answer().await?;
        Ok(())
    }

    /// Returns every rank's `payload`, in order of rank.
    pub async fn all_gather<T: Serialize + DeserializeOwned>(
        &mut self,
        payload: T,
    ) -> Result<Vec<T>> {
        self.round(payload, false).await
    }

    /// The last round, after which the job is running.
    pub async fn last_round(&mut self, ours: Member) -> Result<Vec<Member>> {
        self.round(ours, true).await
    }

    async fn round<T: Serialize + DeserializeOwned>(
        &mut self,
        payload: T,
        is_last: bool,
    ) -> Result<Vec<T>> {
        if self.stream.is_none() {
            return Ok(vec![payload]);
        }
        // Everybody is here now, so a rank that came just in time gets its time again.
        self.deadline = Instant::now() + self.join_timeout;
        let answer = self.ask(&payload, is_last).await.map_err(gone)?;
        self.payloads(answer)
    }

    /// Has the hub of a running job, if there is one, introduce us to its members.
    pub async fn enrol(&mut self, ours: &Member) -> Result<()> {
        if self.stream.is_some() {
            self.call(&Call::Contribute { payload: channel::encode(ours), is_last: true })
                .await
                .map_err(gone)?;
        }
        Ok(())
    }

    /// Whether ranks on other hosts may come later.
    pub fn expects_other_hosts(&self, settings: &Settings) -> bool {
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

    /// What must be kept for as long as this process holds its rank.
    pub fn into_membership(
        self,
        settings: &Arc<Settings>,
        roster: &Roster,
    ) -> Result<Option<Membership>> {
        let Some(stream) = self.stream else { return Ok(None) };
        let stream =
            stream.into_std().map_err(|error| Error::os("keep the connection to rank 0", error))?;
        let ranks = roster.iter().map(|(rank, _)| rank).filter(|&rank| !is_outsider(rank));
        let ours = Returning {
            seat: roster.ours().seat,
            world_size: settings.world_size,
            last_rank: ranks.fold(0, u32::max),
            member: channel::encode(roster.ours()),
        };
        Ok(Some(Membership::new(stream, self.hub, settings, ours)))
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

    async fn ask(&mut self, payload: &impl Serialize, is_last: bool) -> io::Result<Answer> {
        // The hub may have failed the job and gone, leaving its reason for us to read.
        _ = self.call(&Call::Contribute { payload: channel::encode(payload), is_last }).await;
        let deadline = self.deadline;
        if timeout_at(deadline, self.stream()?.peek(&mut [0])).await.is_err() {
            self.call(&Call::GiveUp).await?;
        }
        timeout_at(deadline + GRACE, self.answer()).await?
    }

    fn payloads<T: DeserializeOwned>(&self, answer: Answer) -> Result<Vec<T>> {
        match answer {
            Answer::All(payloads) if payloads.len() == self.world_size as usize => {
                payloads.iter().map(|payload| decode(payload)).collect()
            }
            Answer::Failed(why) => Err(Error::Join(inert(&why))),
            Answer::Missing(missing) => {
                Err(Error::JoinTimeout { missing, after: self.join_timeout, detail: None })
            }
            _ => Err(garbled()),
        }
    }
}

/// How long to wait before the next attempt to reach a listener.
pub(super) fn pause_after(waited: Duration) -> Duration {
    (waited / 10).clamp(MIN_PAUSE, MAX_PAUSE)
}

fn decode<T: DeserializeOwned>(payload: &[u8]) -> Result<T> {
    postcard::from_bytes(payload).map_err(|_| garbled())
}

fn garbled() -> Error {
    Error::Join("rank 0 has broken the protocol".into())
}

fn gone(error: io::Error) -> Error {
    Error::Join(format!("rank 0 has gone: {error}"))
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl From<io::Error> for AttemptError {
    fn from(error: io::Error) -> Self {
        Self::Transient(error.to_string())
    }
}
