//! A member's connection to the hub, after the join.
//!
//! In an elastic job a thread follows the hub's announcements. When the hub goes, it calls until
//! there is another, and tells that one that the job is still running.

use std::{
    io,
    net::{Shutdown, TcpStream},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{
    address,
    channel::{self, Answer, Call, HANDSHAKE, MAX_ANSWER, Rejection, Returning},
    hub::Hub,
};
use crate::{
    Error, Result,
    config::Settings,
    protocol::{Member, VERSION},
};

/// The pause between two calls to a hub that is away.
pub(super) const RETURN_PAUSE: Duration = Duration::from_millis(200);

/// The process holds its rank for as long as it keeps this.
pub(crate) struct Membership {
    connection: Connection,
    _hub: Option<Hub>,
    /// In an elastic job, until a thread takes it.
    follower: Option<Follower>,
    /// Dropping it ends that thread.
    stop: Option<oneshot::Sender<()>>,
}

/// Closing would not end it: a thread may be reading a copy, or a forked child holding one.
struct Connection(TcpStream);

impl Drop for Connection {
    fn drop(&mut self) {
        _ = self.0.shutdown(Shutdown::Both);
    }
}

struct Follower {
    settings: Arc<Settings>,
    /// What we tell a new hub.
    ours: Returning,
}

impl Membership {
    pub(super) fn new(
        stream: TcpStream,
        hub: Option<Hub>,
        settings: &Arc<Settings>,
        ours: Returning,
    ) -> Self {
        let follower = settings.is_elastic.then(|| Follower { settings: settings.clone(), ours });
        Self { connection: Connection(stream), _hub: hub, follower, stop: None }
    }

    /// In an elastic job, passes each member that a hub announces to `admit` from now on.
    pub fn follow(&mut self, admit: impl Fn(Member) + Send + 'static) -> Result<()> {
        let Some(mut follower) = self.follower.take() else { return Ok(()) };
        let failed = |error| Error::os("start a thread for arrivals", error);
        let connection = Connection(self.connection.0.try_clone().map_err(failed)?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(failed)?;
        let (stop, stopped) = oneshot::channel();
        self.stop = Some(stop);
        let follow = move || {
            runtime.block_on(async {
                tokio::select! {
                    biased;
                    _ = stopped => {}
                    why = follower.run(connection, &admit) => {
                        tracing::warn!("this node will hear of no more arrivals from rank 0: {why}");
                    }
                }
            });
        };
        let thread = std::thread::Builder::new().name("railcast-news".into()).spawn(follow);
        thread.map(drop).map_err(failed)
    }
}

impl Follower {
    /// Goes on until a hub turns us away.
    async fn run(&mut self, mut connection: Connection, admit: &impl Fn(Member)) -> Rejection {
        loop {
            let Err(error) = self.listen(connection, admit).await;
            tracing::info!("the connection to rank 0 has ended: {error}");
            connection = loop {
                sleep(RETURN_PAUSE).await;
                match self.come_back(admit).await {
                    Ok(connection) => break connection,
                    Err(Rejection::Io(_)) => {}
                    Err(why) => return why,
                }
            };
        }
    }

    async fn listen(
        &mut self,
        connection: Connection,
        admit: &impl Fn(Member),
    ) -> io::Result<std::convert::Infallible> {
        let mut stream = tokio::net::TcpStream::from_std(connection.0.try_clone()?)?;
        address::keep_alive(&stream)?;
        loop {
            match channel::read(&mut stream, MAX_ANSWER).await? {
                Answer::Arrived(member) => self.hear(&member, admit)?,
                Answer::Ping => channel::write(&mut stream, &channel::encode(&Call::Pong)).await?,
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }

    fn hear(&mut self, member: &[u8], admit: &impl Fn(Member)) -> io::Result<()> {
        let member: Member = postcard::from_bytes(member).map_err(io::Error::other)?;
        if member.seat.job == self.ours.seat.job {
            self.ours.last_rank = self.ours.last_rank.max(member.seat.rank);
        }
        admit(member);
        Ok(())
    }

    async fn come_back(&mut self, admit: &impl Fn(Member)) -> Result<Connection, Rejection> {
        let hub_address = self.settings.hub_address.as_ref().expect("a member has a hub");
        let mut stream = address::reach(hub_address, &self.settings, VERSION).await?;
        channel::write(&mut stream, &channel::encode(&Call::Return(self.ours.clone()))).await?;
        let answer = timeout(HANDSHAKE, channel::read(&mut stream, MAX_ANSWER)).await;
        match answer.map_err(io::Error::from)?? {
            Answer::Welcome { directory, .. } => {
                directory.iter().try_for_each(|member| self.hear(member, admit))?;
                Ok(Connection(stream.into_std()?))
            }
            Answer::Taken => Err(Rejection::Refused("another process has its rank now".into())),
            Answer::Failed(why) => Err(Rejection::Refused(crate::inert::inert(&why))),
            _ => Err(io::Error::other("the job there is still starting").into()),
        }
    }
}
