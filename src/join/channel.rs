//! An authenticated connection between a rank and the hub.
//!
//! Each side sends its protocol version, its job and a nonce, then proves that it holds the token
//! with a keyed hash of both nonces and the hub's job. The caller proves first, so that a stranger
//! who connects learns nothing to test guesses against.
//!
//! A founder of another version must end the join at once, and a stranger who claims one must not.
//! So the newer end goes through the handshake in the older one's version, only to refuse it. That
//! needs the handshake, `Call::Hello`, `Call::Fail` and `Answer::Failed` to stay as they are.

use std::{io, net::IpAddr, ops::RangeInclusive, time::Duration};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::user::UserError;
use crate::{
    Provider, Rank,
    config::{Settings, Token},
    protocol::{Seat, VERSION},
};

const MAGIC: [u8; 8] = *b"railcast";
/// Room for all that the largest job's ranks say in one round.
pub(super) const MAX_ANSWER: u64 = 1 << 30;
/// The longest call lists every rank of the largest job, in a fifth of this.
pub(super) const MAX_CALL: u64 = 1 << 20;
/// How long the other end has to prove itself.
pub(super) const HANDSHAKE: Duration = Duration::from_secs(10);
const SAME_RELEASE: &str = "run the same release of railcast everywhere";

/// What the two ends of a connection must have in common.
#[derive(Clone)]
pub(super) struct Credentials {
    pub token: Option<Token>,
    /// The launcher's job. A rank that was given an address has none, and joins the job there.
    pub job: Option<u64>,
}

/// The settings on which the founders of a job must agree.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct JobParameters {
    pub world_size: u32,
    pub provider: Provider,
    pub is_elastic: bool,
}

impl JobParameters {
    pub fn of(&Settings { world_size, provider, is_elastic, .. }: &Settings) -> Self {
        Self { world_size, provider, is_elastic }
    }

    /// The first way in which `rank`'s parameters do not fit these, which are rank 0's.
    pub fn difference(&self, theirs: &Self, rank: Rank) -> Option<String> {
        let settings = [
            ("WORLD_SIZE", theirs.world_size.to_string(), self.world_size.to_string()),
            ("PROVIDER", theirs.provider.to_string(), self.provider.to_string()),
            ("ELASTIC", theirs.is_elastic.to_string(), self.is_elastic.to_string()),
        ];
        for (name, theirs, ours) in settings {
            if theirs != ours {
                return Some(format!(
                    "RAILCAST_{name} is {theirs} on rank {rank}, but {ours} on rank 0"
                ));
            }
        }
        if rank >= self.world_size {
            return Some(format!("rank {rank} is not below RAILCAST_WORLD_SIZE"));
        }
        None
    }
}

/// From a rank to the hub.
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// With no rank, asks for one in a job that is running.
    Hello { rank: Option<Rank>, parameters: JobParameters },
    /// This rank's part of the current all-gather. In the last round it is the rank's `Member`.
    Contribute { payload: Vec<u8>, is_last: bool },
    /// This rank cannot go on, so the job cannot.
    Fail(String),
    /// This rank's time is up. It asks whom it was waiting for.
    GiveUp,
    /// The reply to [`Answer::Ping`].
    Pong,
    /// In place of a hello, from a member of a running job that has lost its hub.
    Return(Returning),
    /// In place of a hello: asks only for rank 0's `Member`.
    LookUp,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Returning {
    pub seat: Seat,
    pub world_size: u32,
    /// The highest that it knows to have been given out.
    pub last_rank: Rank,
    /// Encoded.
    pub member: Vec<u8>,
}

/// From the hub to a rank.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Answer {
    /// What each rank said in this round.
    All(Vec<Vec<u8>>),
    Failed(String),
    Missing(Vec<Rank>),
    /// A living process has this rank.
    Taken,
    /// The job there cannot take this rank now: it is still starting, or is an earlier one.
    Later,
    /// The job is running. The directory has the `Member` of each rank that is still there.
    Welcome {
        seat: Seat,
        world_size: u32,
        directory: Vec<Vec<u8>>,
        /// An address beyond loopback at which the hub has been reached.
        outward_ip: Option<IpAddr>,
    },
    /// The `Member` of a rank that has just joined, or that was looked up.
    Arrived(Vec<u8>),
    /// Asks a latecomer to show that it is not frozen.
    Ping,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Rejection {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it does not speak railcast's protocol")]
    Stranger,
    #[error(
        "it speaks version {0} of the protocol, and this process version {VERSION}; {SAME_RELEASE}"
    )]
    Version(u32),
    #[error("it belongs to another job")]
    OtherJob,
    #[error("it does not have the same RAILCAST_TOKEN")]
    Token,
    #[error(
        "{0}, and with no token a job on loopback is for one user; give both ends the same \
         RAILCAST_TOKEN, or both RAILCAST_NO_AUTH=1 to let anyone join"
    )]
    User(UserError),
    #[error("{0}")]
    Refused(String),
}

/// Why `who` cannot join a hub of another version.
pub(super) fn version_difference(who: &str, theirs: u32, hub: u32) -> String {
    format!(
        "{who} speaks version {theirs} of the protocol, but rank 0 version {hub}; {SAME_RELEASE}"
    )
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Rank,
    Hub,
}

pub(super) fn random<const LEN: usize>() -> io::Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

/// A key that only the token's holders can make. Each `purpose` gives another.
pub(super) fn derive_key(token: Option<&Token>, purpose: &str, salt: &[u8]) -> blake3::Hash {
    let token = token.map_or("", |token| &token.0);
    blake3::keyed_hash(&blake3::derive_key(purpose, token.as_bytes()), salt)
}

/// `port` is the hub's, as this end sees it. A launcher's job may use any of several, so the proof
/// covers the port. Otherwise whoever held one could pass a rank's proof on to the hub at another.
///
/// Returns the one of `versions` that the other end speaks. Only the hub may allow several.
pub(super) async fn authenticate(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    side: Side,
    Credentials { token, job }: &Credentials,
    port: u16,
    versions: RangeInclusive<u32>,
) -> Result<u32, Rejection> {
    let our_job = job.map_or(0, |job| job ^ u64::from(port)).to_le_bytes();
    let ours = random::<32>()?;
    let token = token.as_ref();
    let greeting = |version: u32| [&MAGIC[..], &version.to_le_bytes(), &our_job, &ours].concat();
    let oldest = *versions.start();
    let newest = *versions.end();
    if oldest == newest {
        stream.write_all(&greeting(newest)).await?;
    }
    if read_array(stream).await? != MAGIC {
        return Err(Rejection::Stranger);
    }
    let version = stream.read_u32_le().await?;
    let their_job = read_array(stream).await?;
    if oldest != newest {
        stream.write_all(&greeting(version.clamp(oldest, newest))).await?;
    }
    if side == Side::Rank && job.is_some() && their_job != our_job {
        return Err(Rejection::OtherJob);
    } else if !versions.contains(&version) {
        return Err(Rejection::Version(version));
    }
    let transcript = match (read_array::<32>(stream).await?, &side) {
        (echo, _) if echo == ours => return Err(Rejection::Stranger),
        (theirs, Side::Rank) => [&ours[..], &theirs, &their_job].concat(),
        (theirs, Side::Hub) => [&theirs[..], &ours, &our_job].concat(),
    };
    let rank_proof = derive_key(token, "railcast 1 rank's proof", &transcript);
    let hub_proof = derive_key(token, "railcast 1 hub's proof", &transcript);
    // Hashes compare in constant time.
    let is_proven = if side == Side::Rank {
        stream.write_all(rank_proof.as_bytes()).await?;
        hub_proof == read_array::<32>(stream).await?
    } else {
        let is_proven = rank_proof == read_array::<32>(stream).await?;
        stream.write_all(if is_proven { hub_proof.as_bytes() } else { &[0; 32] }).await?;
        is_proven
    };
    if is_proven { Ok(version) } else { Err(Rejection::Token) }
}

async fn read_array<const LEN: usize>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("a vector can grow")
}

pub(super) async fn write(
    stream: &mut (impl AsyncWrite + Unpin),
    encoded: &[u8],
) -> io::Result<()> {
    stream.write_u64_le(encoded.len() as u64).await?;
    stream.write_all(encoded).await
}

/// Memory is taken as bytes arrive, not as they are announced.
pub(super) async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    limit: u64,
) -> io::Result<T> {
    let len = stream.read_u64_le().await?;
    let mut bytes = Vec::new();
    if len > limit {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a message is too long"));
    }
    stream.take(len).read_to_end(&mut bytes).await?;
    postcard::from_bytes(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a rank that dialled `port` makes of a hub that listens at 7000.
    async fn dial(port: u16) -> Result<u32, Rejection> {
        let credentials = Credentials { token: Some(Token("secret".into())), job: Some(42) };
        let (mut near, mut far) = tokio::io::duplex(256);
        let rank = async {
            let proven = authenticate(&mut near, Side::Rank, &credentials, port, 1..=1).await;
            drop(near);
            proven
        };
        tokio::join!(rank, authenticate(&mut far, Side::Hub, &credentials, 7000, 1..=1)).0
    }

    #[tokio::test]
    async fn a_handshake_that_is_relayed_from_another_port_gets_no_proof() {
        assert!(dial(7000).await.is_ok());
        assert!(matches!(dial(6999).await, Err(Rejection::OtherJob)));
    }
}
