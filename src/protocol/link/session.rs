//! Which of a pair's connections a message belongs to.
//!
//! Two nodes may connect, part and connect again, and either may have forgotten the last time. So
//! each end of a link has a *tag*, which it has never used before, and stamps are made from both.
//! An end learns the other's tag from a [`Greeting`]. It sends frames only once it has seen a stamp
//! with both tags, so until then the other's tag can still change.

use crate::{
    Rank,
    protocol::{Roster, wire::greeting::Greeting},
};

#[derive(Default)]
pub(crate) struct Session {
    /// What we greet the peer with.
    pub greeting: Greeting,
    /// On our messages, and once we have its tag, on the peer's.
    pub stamp: u64,
    pub peers_stamp: Option<u64>,
    /// The peer's number for us.
    pub our_number: Rank,
    /// Whether a message has come with that stamp.
    pub is_confirmed: bool,
}

/// What a greeting with an unknown stamp means for a link that we have.
pub(crate) enum Verdict {
    /// It is from a session that has ended.
    Stale,
    Current,
    /// The peer has ended our session, and begun another.
    Newer,
}

/// What each message of a session carries in one direction. It says nothing of the other
/// direction's, so whoever takes a dead peer's port cannot answer.
pub(crate) fn stamp(roster: &Roster, [from, to]: [u64; 2], greeting: Greeting) -> u64 {
    roster.secret.stamp([from, to, greeting.from, greeting.to])
}

impl Session {
    pub fn new(roster: &Roster, peer: Rank, tag: u64) -> Self {
        let greeting = Greeting { from: tag, to: 0, number: peer, is_wanted: false };
        let ends = [roster.me, peer].map(|end| roster.member(end).incarnation);
        Self { greeting, stamp: stamp(roster, ends, greeting), ..Self::default() }
    }

    /// The peer's tag, or 0.
    pub fn peers_tag(&self) -> u64 {
        self.greeting.to
    }

    pub fn judge(&self, theirs: Greeting, is_lost: bool) -> Verdict {
        let is_to_another = ![0, self.greeting.from].contains(&theirs.to);
        if is_to_another || theirs.from < self.peers_tag() {
            return Verdict::Stale;
        }
        let is_settled = self.is_confirmed || (is_lost && self.peers_tag() != 0);
        if theirs.from > self.peers_tag() && is_settled { Verdict::Newer } else { Verdict::Current }
    }

    /// Takes the peer's tag from its greeting.
    pub fn learn(&mut self, roster: &Roster, theirs: Greeting) {
        self.greeting.to = theirs.from;
        self.our_number = theirs.number;
        let [us, peer] = [roster.me, self.greeting.number].map(|it| roster.member(it).incarnation);
        self.stamp = stamp(roster, [us, peer], self.greeting);
        let theirs = Greeting { to: self.greeting.from, ..theirs };
        self.peers_stamp = Some(stamp(roster, [peer, us], theirs));
    }
}
