//! Broadcast: one transfer that the root holds and every other rank fetches.
//!
//! The root sends each rank the manifest and its own part of the plan. Ranks pull from their
//! parents and serve whoever pulls from them, then report to the root. A rank whose parent is
//! lost, late or unable turns to the next source for what it lacks, in the end to the root, which
//! therefore holds the data until every rank has reported.

mod plan;
mod receiver;
mod root;

use std::{sync::Arc, time::Duration};

use super::{
    Common, Map, OpId, Outcome,
    frame::{BroadcastId, Frame, TransferId, Verdict, Violation},
    transfer::Notice,
};
use crate::{Error, Rank, Result, TensorSet, limits};
use receiver::Receiver;
use root::Root;

/// How long a pull waits for its relay to start the broadcast before it is sent elsewhere.
/// Short of this, waiting is better than loading the root with a second copy.
const LATENESS: Duration = Duration::from_millis(500);

/// The ranks of a broadcast, in order.
#[derive(Clone, Debug)]
pub(crate) struct Members {
    id: u64,
    pub ranks: Arc<[Rank]>,
}

impl Members {
    pub fn new(mut ranks: Vec<Rank>) -> Self {
        ranks.sort_unstable();
        ranks.dedup();
        let hash = blake3::hash(&Vec::from_iter(ranks.iter().flat_map(|rank| rank.to_le_bytes())));
        let id = u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer"));
        Self { id, ranks: ranks.into() }
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }
}

enum Role {
    Root(Root),
    Receiver(Receiver),
}

/// A frame that came before we could act on it.
struct Early {
    peer: Rank,
    frame: Frame,
    tail: Vec<u8>,
    since: Duration,
}

#[derive(Default)]
pub(super) struct Broadcasts {
    /// How many broadcasts we have started in each group.
    started: Map<u64, u64>,
    running: Map<BroadcastId, (OpId, Role)>,
    early: Map<BroadcastId, Vec<Early>>,
    now: Duration,
}

impl Broadcasts {
    /// A call that is refused here does not count as one of the group's broadcasts.
    pub fn start(
        &mut self,
        group: &Members,
        root: Rank,
        mut tensors: Option<TensorSet>,
        cx: &mut Common,
    ) -> Result<OpId, Outcome> {
        let is_new = !self.started.contains_key(&group.id);
        let groups = self.started.len() + usize::from(is_new);
        let id =
            BroadcastId { group: group.id, number: *self.started.get(&group.id).unwrap_or(&0) };
        let role = Error::check_limit(groups, limits::GROUPS, "groups").and_then(|()| {
            if root == cx.me {
                Root::start(id, group, &mut tensors, cx).map(Role::Root)
            } else {
                Receiver::start(id, root, &mut tensors).map(Role::Receiver)
            }
        });
        let role = role.map_err(|error| Outcome::failed(error, tensors))?;
        let op = cx.ops.start();
        self.started.insert(group.id, id.number + 1);
        self.running.insert(id, (op, role));
        self.replay(id, cx);
        self.update(id, cx, |role, cx| {
            if let Role::Receiver(receiver) = role {
                receiver.announce(cx);
            }
        });
        Ok(op)
    }

    pub fn handle(
        &mut self,
        peer: Rank,
        frame: Frame,
        tail: &[u8],
        cx: &mut Common,
    ) -> Result<(), Violation> {
        let (Frame::Expect { id }
        | Frame::Disown { id }
        | Frame::Plan { id, .. }
        | Frame::Report { id, .. }
        | Frame::Pull { id: TransferId::Broadcast { id, .. }, .. }) = frame
        else {
            unreachable!("the engine passes on only the frames of broadcasts");
        };
        let role = self.running.get_mut(&id).map(|(_, role)| role);
        let is_future = id.number >= *self.started.get(&id.group).unwrap_or(&0);
        let is_unplanned = matches!(&role, Some(Role::Receiver(r)) if !r.has_plan());
        if (is_future && !cx.is_closing) || (is_unplanned && matches!(frame, Frame::Pull { .. })) {
            let early = Early { peer, frame, tail: tail.to_vec(), since: self.now };
            self.early.entry(id).or_default().push(early);
            return (self.early.len() <= limits::OPERATIONS).then_some(()).ok_or("too far ahead");
        }
        match (frame, role) {
            (Frame::Pull { id, range, staged }, _) => {
                return cx.transfers.handle_pull(peer, (id, range, staged), &mut cx.links);
            }
            (Frame::Plan { chunk, part, .. }, Some(Role::Receiver(r))) if r.root == peer => {
                r.handle_plan(chunk, part, tail, cx)?;
                self.replay(id, cx);
            }
            (Frame::Disown { .. }, Some(Role::Receiver(r))) if r.root == peer => {
                r.fail(Error::WrongRoot { root: peer, peer });
            }
            (Frame::Report { verdict, .. }, Some(Role::Root(root))) => {
                root.handle_report(peer, verdict, cx.me);
            }
            (Frame::Expect { .. }, Some(Role::Root(_))) => {}
            // Our `Closing` is the answer to these.
            (Frame::Expect { .. } | Frame::Plan { .. }, _) if cx.is_closing => {}
            (Frame::Expect { .. }, _) => cx.links.push(peer, &Frame::Disown { id }),
            (Frame::Plan { .. }, _) => {
                cx.links.push(peer, &Frame::Report { id, verdict: Verdict::WrongRoot });
            }
            _ => {}
        }
        self.update(id, cx, |_, _| ());
        Ok(())
    }

    fn replay(&mut self, id: BroadcastId, cx: &mut Common) {
        for Early { peer, frame, tail, .. } in self.early.remove(&id).unwrap_or_default() {
            if let Err(violation) = self.handle(peer, frame, &tail, cx) {
                cx.links.lose(peer, crate::Loss::Protocol(violation));
            }
        }
    }

    pub fn handle_notice(&mut self, id: BroadcastId, notice: Notice, cx: &mut Common) {
        self.update(id, cx, |role, cx| {
            if let (Role::Receiver(receiver), Notice::SourceFailed { peer, missing }) =
                (role, notice)
            {
                receiver.handle_source_failed(peer, &missing, cx);
            }
        });
    }

    /// The peer is closing or lost, so it will neither plan nor report.
    pub fn handle_departure(&mut self, peer: Rank, error: &Error, cx: &mut Common) {
        self.update_all(cx, |role| match role {
            Role::Root(root) => root.settle(peer, Err(error.clone())),
            Role::Receiver(r) if r.root == peer && !r.has_plan() => r.fail(error.clone()),
            Role::Receiver(_) => {}
        });
    }

    /// Forgets the early pulls of a peer that is done without an answer.
    pub fn forget_pulls(&mut self, peer: Rank, id: BroadcastId) {
        if let Some(early) = self.early.get_mut(&id) {
            early.retain(|early| early.peer != peer || !matches!(early.frame, Frame::Pull { .. }));
        }
    }

    /// Sends the pulls that have waited too long for us to their next source.
    pub fn tick(&mut self, now: Duration, cx: &mut Common) {
        self.now = now;
        self.early.retain(|_, early| {
            early.retain(|early| match early.frame {
                Frame::Pull { id, .. } if now >= early.since + LATENESS => {
                    cx.links.push(early.peer, &Frame::Refuse { id });
                    false
                }
                _ => true,
            });
            !early.is_empty()
        });
    }

    /// Fails the broadcasts that we receive, and with `even_as_root` the others too.
    pub fn close(&mut self, even_as_root: bool, cx: &mut Common) {
        self.update_all(cx, |role| match role {
            Role::Receiver(receiver) => receiver.fail(Error::Closed),
            Role::Root(root) if even_as_root => root.abort(),
            Role::Root(_) => {}
        });
        for id in Vec::from_iter(self.early.keys().copied()) {
            self.replay(id, cx);
        }
    }

    fn update_all(&mut self, cx: &mut Common, change: impl Fn(&mut Role)) {
        for id in Vec::from_iter(self.running.keys().copied()) {
            self.update(id, cx, |role, _| change(role));
        }
    }

    /// Changes a running broadcast, and finishes it if it is then over.
    fn update(
        &mut self,
        id: BroadcastId,
        cx: &mut Common,
        change: impl FnOnce(&mut Role, &mut Common),
    ) {
        let Some((op, role)) = self.running.get_mut(&id) else { return };
        change(role, cx);
        let outcome = match role {
            Role::Root(root) => root.poll_outcome(cx),
            Role::Receiver(receiver) => receiver.poll_outcome(cx),
        };
        if let Some(outcome) = outcome {
            cx.ops.finish(*op, outcome);
            self.running.remove(&id);
            self.replay(id, cx);
        }
    }
}
