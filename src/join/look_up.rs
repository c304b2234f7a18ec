//! From a `host:port` to the address of the node that listens there.
//!
//! Such a node runs a hub that admits nobody. The hub of a real job answers for its rank 0.

use std::{io, net::TcpListener};

use tokio::time::{Instant, sleep, timeout};

use super::{
    address,
    channel::{self, Answer, Call, HANDSHAKE, MAX_CALL, Rejection},
    hub::Hub,
    hub_state::HubState,
    rounds::pause_after,
};
use crate::{
    Error, Result,
    config::{HubAddress, Settings},
    protocol::{Member, VERSION},
};

/// Binds a socket at `addr`, whose port may be 0.
pub(crate) async fn bind(addr: &str, settings: &Settings) -> Result<TcpListener> {
    bind_at(&HubAddress::parse_to_listen(addr).map_err(Error::Invalid)?, settings).await
}

pub(super) async fn bind_at(at: &HubAddress, settings: &Settings) -> Result<TcpListener> {
    let failed = |error| Error::os(format!("listen at {at}"), error);
    let local = address::resolve(at, settings).await?.map_err(failed)?;
    address::bind_first(local, at).map_err(failed)
}

/// Tells those who prove the token of `ours`, until the result is dropped.
pub(crate) fn answer_look_ups(
    listener: TcpListener,
    ours: &Member,
    settings: &Settings,
) -> Result<impl Send + use<>> {
    let state = HubState::of_one(channel::encode(ours));
    Hub::start(listener, None, settings, state).map_err(|error| Error::os("listen", error))
}

/// Tries until somebody listens at `addr`, for up to the join timeout. Silence is a loss.
pub(crate) async fn look_up(addr: &str, settings: &Settings) -> Result<Member> {
    let at = HubAddress::parse(addr).map_err(Error::Invalid)?;
    let failed = |why: String| Error::Unavailable(format!("cannot connect to {at}: {why}"));
    let (start, patience) = (Instant::now(), settings.join_timeout);
    loop {
        let answer = timeout(settings.peer_timeout.min(patience), ask(&at, settings)).await;
        let failure = match answer.unwrap_or_else(|elapsed| Err(Rejection::Io(elapsed.into()))) {
            Ok(member) => return Ok(member),
            Err(Rejection::Io(error)) if error.kind() == io::ErrorKind::TimedOut => {
                return Err(failed("it does not answer".into()));
            }
            Err(Rejection::Io(error)) => error,
            Err(why) => return Err(failed(why.to_string())),
        };
        sleep(pause_after(start.elapsed())).await;
        if start.elapsed() >= patience {
            return Err(failed(format!("{failure} (RAILCAST_JOIN_TIMEOUT is {patience:?})")));
        }
    }
}

async fn ask(at: &HubAddress, settings: &Settings) -> Result<Member, Rejection> {
    let mut stream = address::reach(at, settings, VERSION).await?;
    channel::write(&mut stream, &channel::encode(&Call::LookUp)).await?;
    let answer = timeout(HANDSHAKE, channel::read(&mut stream, MAX_CALL)).await;
    match answer.map_err(io::Error::from)?? {
        Answer::Arrived(member) => postcard::from_bytes(&member).or(Err(Rejection::Stranger)),
        Answer::Failed(why) => Err(Rejection::Refused(crate::inert::inert(&why))),
        _ => Err(io::Error::other("the job there is not running").into()),
    }
}
