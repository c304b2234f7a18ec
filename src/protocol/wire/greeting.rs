//! What lets a node make sense of a message from one that it does not know, or has forgotten.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::header::Header;
use crate::Rank;

/// The most bytes that a [`Part`] takes, apart from its piece of the address.
const OVERHEAD: usize = 32;
/// Greetings of which only some parts have come. The oldest makes way, and is sent again.
const UNFINISHED: usize = 256;

/// It is the body of a probe or a reset, together with its sender's address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Greeting {
    /// The sender's tag for the session. Those of one node rise.
    pub from: u64,
    /// The receiver's, or 0 if the sender has yet to hear of it.
    pub to: u64,
    /// The sender's number for the receiver.
    pub number: Rank,
    /// Whether the sender's application has connected, and is not just using a rank.
    pub is_wanted: bool,
}

/// The address of a node with many NICs is longer than a message.
#[derive(Serialize, Deserialize)]
struct Part<'a> {
    greeting: Greeting,
    index: u8,
    count: u8,
    address: &'a [u8],
}

impl Greeting {
    /// The messages that carry it, each of at most `max_message` bytes.
    pub fn messages(self, header: Header, address: &[u8], max_message: usize) -> Vec<Vec<u8>> {
        let pieces = address.chunks(max_message - Header::LEN - OVERHEAD);
        let count = pieces.len() as u8;
        let message = |(index, address)| {
            let part = Part { greeting: self, index, count, address };
            postcard::to_extend(&part, header.encode().to_vec()).expect("a vector can grow")
        };
        (0..count).zip(pieces).map(message).collect()
    }
}

/// Puts greetings together, by their messages' stamp.
#[derive(Default)]
pub(crate) struct Greetings(IndexMap<u64, Vec<Option<Vec<u8>>>, foldhash::fast::FixedState>);

impl Greetings {
    /// Takes the body of a message. If that was the last part, returns the greeting and address.
    pub fn add(&mut self, stamp: u64, body: &[u8]) -> Option<(Greeting, Vec<u8>)> {
        let Part { greeting, index, count, address } = postcard::from_bytes(body).ok()?;
        let mut parts = self.0.shift_remove(&stamp).unwrap_or_default();
        parts.resize(count.into(), None);
        *parts.get_mut(usize::from(index))? = Some(address.into());
        if parts.iter().all(Option::is_some) {
            return Some((greeting, parts.into_iter().flatten().flatten().collect()));
        }
        // No address is this long, so strangers cannot make us keep more.
        if parts.iter().flatten().map(Vec::len).sum::<usize>() < 32 << 10 {
            self.0.insert(stamp, parts);
        }
        if self.0.len() > UNFINISHED {
            self.0.shift_remove_index(0);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::wire::header::Kind;

    #[test]
    fn a_long_address_comes_whole_from_parts_in_any_order() {
        let greeting =
            Greeting { from: u64::MAX, to: u64::MAX, number: Rank::MAX, is_wanted: true };
        let header = Header { stamp: 1, sequence: 0, ack: 0, kind: Kind::Probe, rail: 0 };
        let address = Vec::from_iter((0..5000).map(|byte| byte as u8));
        let mut messages = greeting.messages(header, &address, 256);
        assert!(messages.iter().all(|message| message.len() <= 256));
        fastrand::Rng::with_seed(1).shuffle(&mut messages);
        let (last, mut greetings) = (messages.pop().unwrap(), Greetings::default());
        for message in messages.iter().chain(&messages) {
            assert_eq!(greetings.add(1, &message[Header::LEN..]), None);
        }
        assert_eq!(greetings.add(1, &last[Header::LEN..]), Some((greeting, address)));
        assert!(greetings.0.is_empty());
    }
}
