//! A member's connection to the hub, after the join.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
};

use super::{
    channel::{self, Answer, Call, MAX_ANSWER},
    hub::Hub,
};
use crate::{Error, Rank, Result, protocol::Member};

/// The process holds its rank for as long as it keeps this.
pub(super) struct Membership {
    pub stream: TcpStream,
    pub _hub: Option<Hub>,
}

impl Drop for Membership {
    /// Closing would not do: a thread may be reading a copy, or a forked child holding one.
    fn drop(&mut self) {
        _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// The hub's announcements of new members.
pub(crate) struct Arrivals(pub TcpStream);

impl Arrivals {
    /// Passes each arrival to `admit`, on a thread that ends with the membership or the hub.
    pub fn follow(mut self, admit: impl Fn(Rank, Member) + Send + 'static) -> Result<()> {
        let follow = move || {
            while let Some((rank, member)) = self.next() {
                admit(rank, member);
            }
        };
        let thread = std::thread::Builder::new().name("railcast-news".into()).spawn(follow);
        thread.map(drop).map_err(|error| Error::os("start a thread for arrivals", error))
    }

    /// Answers pings while it waits.
    fn next(&mut self) -> Option<(Rank, Member)> {
        loop {
            match self.read()? {
                Answer::Arrived(rank, member) => {
                    return Some((rank, postcard::from_bytes(&member).ok()?));
                }
                Answer::Ping => {
                    let pong = channel::encode(&Call::Pong);
                    let len = (pong.len() as u64).to_le_bytes();
                    self.0.write_all(&[&len[..], &pong].concat()).ok()?;
                }
                _ => return None,
            }
        }
    }

    fn read(&mut self) -> Option<Answer> {
        let mut len = [0; 8];
        let mut bytes = Vec::new();
        self.0.read_exact(&mut len).ok()?;
        (&self.0).take(u64::from_le_bytes(len).min(MAX_ANSWER)).read_to_end(&mut bytes).ok()?;
        postcard::from_bytes(&bytes).ok()
    }
}
