//! What a fetcher and its source say to each other, beside the version.
//!
//! Each fetch or cast has an internal step of its own. An end that stops halfway ends that step, which fails the
//! other. Every reply is a value, or the reason why the source has none.

use std::ops::Range;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{filter::Globs, session::Totals};
use crate::{
    Error, Key, Loss, Node, Operation, Rank, Result, Tensor, digest::digest, inert::inert,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// All ranks have this step, so that their calls match whatever has become of earlier ones.
    Cast {
        step: u64,
    },
    Serve,
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub step: u64,
    pub host: String,
}

/// The reply to a hello.
#[derive(Serialize, Deserialize)]
pub struct Listing<M> {
    pub name: String,
    pub version: u64,
    /// What the source has left out.
    pub globs: Globs,
    pub manifest: M,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The reply has the digest of each block in the ranges.
    Digests(Vec<Range<usize>>),
    /// The reply has the bytes that the fetcher lacks, or in a cast that any rank does.
    Lacks(Vec<Range<usize>>),
    Outcome(Result<Totals, String>),
    /// The fetcher relays no more. A cast does not wait for this.
    Goodbye,
}

pub struct Channel {
    pub node: Node,
    pub peer: Rank,
    pub step: u64,
    /// Whether the other end waits for nothing more from us.
    pub is_over: bool,
}

const HELLO: &str = "railcast.files.hello";
const REQUEST: &str = "railcast.files.request";
const REPLY: &str = "railcast.files.reply";

impl Mode {
    /// That of hellos.
    pub fn key(self) -> Key {
        let step = if let Self::Cast { step } = self { step } else { digest(HELLO) };
        Key::from(HELLO).in_internal_step(step)
    }
}

impl Channel {
    /// The fetcher's end.
    pub async fn open(node: &Node, source: Rank, mode: Mode) -> Result<Self> {
        let step = match mode {
            Mode::Cast { step } => step,
            Mode::Serve => getrandom::u64().map_err(|error| Error::os("draw a number", error))?,
        };
        let host = rustix::system::uname().nodename().to_string_lossy().into();
        let channel = Self::accept(node, source, step);
        let greeted = node.send(source, mode.key(), &encode(&Hello { step, host })).await;
        greeted.map_err(|error| channel.explain(error))?;
        Ok(channel)
    }

    /// The source's end.
    pub fn accept(node: &Node, peer: Rank, step: u64) -> Self {
        Self { node: node.clone(), peer, step, is_over: false }
    }

    pub fn tell(&self, request: &Request) -> Operation<Result<()>> {
        self.node.send(self.peer, self.key(REQUEST), &encode(request))
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.tell(request).await?;
        self.next_reply().await
    }

    pub async fn next_reply<T: DeserializeOwned>(&self) -> Result<T> {
        let reply = self.node.recv(self.peer, self.key(REPLY)).await?;
        decode::<Result<T, String>>(self.peer, &reply)?.map_err(|reason| self.failed(&reason))
    }

    pub async fn next_request(&self) -> Result<Request> {
        decode(self.peer, &self.node.recv(self.peer, self.key(REQUEST)).await?)
    }

    /// Takes the result of [`encode_reply`].
    pub async fn reply(&self, reply: &Tensor) -> Result<()> {
        self.node.send(self.peer, self.key(REPLY), reply).await
    }

    /// The other end's failure.
    pub fn failed(&self, reason: &str) -> Error {
        failed(&self.node, self.peer, reason)
    }

    pub fn explain(&self, error: Error) -> Error {
        explain(&self.node, self.peer, error)
    }

    fn key(&self, name: &str) -> Key {
        Key::from(name).in_internal_step(self.step)
    }
}

const INTERRUPTED: &str = "it was interrupted";

impl Drop for Channel {
    fn drop(&mut self) {
        if !self.is_over {
            self.node.abort_internal_step(self.step, INTERRUPTED);
        }
    }
}

fn failed(node: &Node, peer: Rank, reason: &str) -> Error {
    if peer == node.rank() {
        return Error::Files(reason.into());
    }
    Error::PeerFailed { peer, reason: inert(reason), during: None }
}

/// Puts an error of our work with `other` in the caller's terms, which have no steps or versions.
pub fn explain(node: &Node, other: Rank, error: Error) -> Error {
    match error {
        Error::StepEnded { by, reason, .. } => failed(node, by, &reason),
        Error::NoSuchVersion { .. } => failed(node, other, INTERRUPTED),
        Error::PeerFailed { peer, reason, .. } => failed(node, peer, &reason),
        Error::PeerLost { peer, cause, .. } => Error::lost(peer, cause),
        error => error,
    }
}

pub fn encode_reply(reply: Result<&impl Serialize, &Error>) -> Tensor {
    encode(&reply.map_err(Error::to_string))
}

fn encode(message: &impl Serialize) -> Tensor {
    postcard::to_stdvec(message).expect("a vector can grow").into()
}

pub fn decode<T: DeserializeOwned>(sender: Rank, message: &Tensor) -> Result<T> {
    let malformed = |_| Error::lost(sender, Loss::Protocol("a bad message about files"));
    postcard::from_bytes(message.as_bytes()?).map_err(malformed)
}
