//! Broadcast: one transfer that the root holds and every other rank fetches.
//!
//! The root sends each rank the manifest and its own part of the plan. Ranks pull from their
//! parents and serve whoever pulls from them, then report to the root. A rank whose parent is
//! lost, late or unable turns to the next source for what it lacks, in the end to the root, which
//! therefore holds the data until every rank has reported.

mod plan;
mod receiver;
mod root;

use std::{collections::BTreeSet, sync::Arc};

use postcard::ser_flavors::Size;

use super::{
    Common, Map, OpId, Roster,
    frame::{BroadcastId, Frame, TransferId, Verdict, Violation},
    transfer::Notice,
};
use crate::{Error, Loss, OperationKind, Rank, Result, TensorSet, Waiting, digest::digest, limits};
use receiver::Receiver;
use root::Root;

/// The processes of a broadcast. One that takes a member's rank later is not a member.
#[derive(Clone, Debug)]
pub(crate) struct Members {
    id: u64,
    /// In order.
    pub ranks: Arc<[Rank]>,
    incarnations: Arc<[u64]>,
}

impl Members {
    pub fn new(roster: &Roster, ranks: impl IntoIterator<Item = Rank>) -> Result<Self> {
        let ranks = ranks.into_iter().map(|rank| roster.check(rank).map(|()| rank));
        let ranks: Arc<[Rank]> = ranks.collect::<Result<BTreeSet<_>>>()?.into_iter().collect();
        if ranks.binary_search(&roster.me).is_err() {
            return Err(Error::Invalid(format!("rank {} is not in its own group", roster.me)));
        }
        let incarnations: Arc<[u64]> =
            ranks.iter().map(|&rank| roster.member(rank).incarnation).collect();
        let id = digest(Vec::from_iter(incarnations.iter().flat_map(|n| n.to_le_bytes())));
        Ok(Self { id, ranks, incarnations })
    }

    /// Fails unless the process that has that rank now is a member.
    fn check(&self, peer: Rank, roster: &Roster) -> Result<()> {
        let stranger = |_| Error::Invalid(format!("rank {peer} is not in the group"));
        let index = self.ranks.binary_search(&peer).map_err(stranger)?;
        if self.incarnations[index] == roster.member(peer).incarnation {
            Ok(())
        } else {
            Err(Error::PeerLost { peer, cause: Loss::Replaced })
        }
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
}

impl Early {
    /// About the memory that it takes.
    fn size(&self) -> usize {
        let encoded = postcard::serialize_with_flavor(&self.frame, Size::default());
        size_of::<Self>() + encoded.unwrap_or(0) + self.tail.len()
    }
}

#[derive(Default)]
pub(super) struct Broadcasts {
    /// How many broadcasts we have started in each group.
    started: Map<u64, u64>,
    running: Map<BroadcastId, (OpId, Role)>,
    early: Map<BroadcastId, Vec<Early>>,
    /// The size of each peer's early frames.
    early_bytes: Map<Rank, usize>,
}

impl Broadcasts {
    /// A call that is refused still counts as one of the group's broadcasts, and its peers are
    /// told. Otherwise this rank's later ones would be matched with the wrong data.
    pub fn start(
        &mut self,
        group: &Members,
        root: Rank,
        tensors: &mut Option<TensorSet>,
        cx: &mut Common,
    ) -> Result<OpId> {
        let is_new = !self.started.contains_key(&group.id);
        Error::check_limit(self.started.len() + usize::from(is_new), limits::GROUPS, "groups")?;
        let started = self.started.entry(group.id).or_default();
        let id = BroadcastId { group: group.id, number: *started };
        *started += 1;
        let role = cx.ops.check_room().and(group.check(root, &cx.links.roster)).and_then(|()| {
            if root == cx.me {
                Root::start(id, group, tensors, cx).map(Role::Root)
            } else {
                Receiver::start(id, root, tensors).map(Role::Receiver)
            }
        });
        let role = role.inspect_err(|error| self.refuse(id, group, root, error, cx))?;
        let op = cx.ops.start();

        self.running.insert(id, (op, role));
        self.replay(id, cx);
        self.update(id, cx, |role, cx| {
            if let Role::Receiver(receiver) = role {
                receiver.announce(cx);
            }
        });
        Ok(op)
    }

    fn refuse(
        &mut self,
        id: BroadcastId,
        group: &Members,
        root: Rank,
        error: &Error,
        cx: &mut Common,
    ) {
        let (me, why) = (cx.me, error.to_string());
        if root == me {
            for &rank in group.ranks.iter().filter(|&&rank| rank != me) {
                cx.links.push(rank, &Frame::Disown { id, failure: Some(why.clone()) });
            }
        } else if cx.links.roster.is_peer(root) {
            cx.links.push(root, &Frame::Report { id, verdict: Verdict::Failed(why) });
        }
        self.replay(id, cx);
    }

    pub fn handle(
        &mut self,
        peer: Rank,
        frame: Frame,
        tail: &[u8],
        cx: &mut Common,
    ) -> Result<(), Violation> {
        let (Frame::Expect { id }
        | Frame::Disown { id, .. }
        | Frame::Plan { id, .. }
        | Frame::Bypass { id, .. }
        | Frame::Report { id, .. }) = frame
        else {
            unreachable!("the engine passes on only the frames of broadcasts");
        };
        if self.is_future(id) && !cx.is_closing {
            let early = Early { peer, frame, tail: tail.to_vec() };
            let bytes = self.early_bytes.entry(peer).or_default();
            *bytes += early.size();
            self.early.entry(id).or_default().push(early);
            return (*bytes <= limits::EARLY_PLANS)
                .then_some(())
                .ok_or("too many broadcasts ahead");
        }
        match (frame, self.running.get_mut(&id).map(|(_, role)| role)) {
            (Frame::Plan { chunk, part, repeats, .. }, Some(Role::Receiver(r)))
                if r.root == peer =>
            {
                r.handle_plan(chunk, part, (tail, &repeats), cx)?;
            }
            (Frame::Disown { failure, .. }, Some(Role::Receiver(r))) if r.root == peer => {
                let failed = |reason| Error::PeerFailed { peer, reason };
                r.fail(failure.map_or(Error::WrongRoot { root: peer, peer }, failed));
            }
            (Frame::Bypass { rank, .. }, Some(Role::Receiver(r))) if r.root == peer => {
                cx.transfers.bypass(TransferId::Broadcast { id, root: peer }, rank, &mut cx.links);
            }
            (Frame::Report { verdict, .. }, Some(Role::Root(root))) => {
                root.handle_report(peer, verdict, cx.me);
            }
            (Frame::Expect { .. }, Some(Role::Root(_))) => {}
            // Our `Closing` is the answer to these.
            (Frame::Expect { .. } | Frame::Plan { .. }, _) if cx.is_closing => {}
            (Frame::Expect { .. }, _) => cx.links.push(peer, &Frame::Disown { id, failure: None }),
            (Frame::Plan { .. }, _) => {
                cx.links.push(peer, &Frame::Report { id, verdict: Verdict::WrongRoot });
            }
            _ => {}
        }
        self.update(id, cx, |_, _| ());
        Ok(())
    }

    pub fn waits(&self, cx: &Common) -> impl Iterator<Item = Waiting> {
        self.running.iter().map(|(&id, (_, role))| {
            let peers = match role {
                Role::Root(root) => root.unreported.clone(),
                Role::Receiver(receiver) if !receiver.has_plan() => [receiver.root].into(),
                Role::Receiver(Receiver { root, .. }) => {
                    cx.transfers.partners(TransferId::Broadcast { id, root: *root })
                }
            };
            Waiting::new(OperationKind::Broadcast, peers)
        })
    }

    fn is_future(&self, id: BroadcastId) -> bool {
        id.number >= *self.started.get(&id.group).unwrap_or(&0)
    }

    /// Whether we may yet come to have this broadcast's bytes.
    pub fn may_come(&self, id: BroadcastId) -> bool {
        self.is_future(id) || self.running.contains_key(&id)
    }

    fn replay(&mut self, id: BroadcastId, cx: &mut Common) {
        for early in self.early.remove(&id).unwrap_or_default() {
            *self.early_bytes.entry(early.peer).or_default() -= early.size();
            let Early { peer, frame, tail } = early;
            if let Err(violation) = self.handle(peer, frame, &tail, cx) {
                cx.links.lose(peer, Loss::Protocol(violation));
            }
        }
    }

    pub fn handle_notice(&mut self, id: BroadcastId, notice: Notice, cx: &mut Common) {
        self.update(id, cx, |role, cx| {
            if let (Role::Receiver(receiver), Notice::Stranded { .. }) = (role, notice) {
                receiver.fail(cx.blame(receiver.root, "gave up the broadcast"));
            }
        });
    }

    /// The peer is closing or lost, so it will neither plan nor report.
    pub fn handle_departure(&mut self, peer: Rank, error: &Error, cx: &mut Common) {
        self.update_all(cx, |role, cx| match role {
            Role::Root(root) => root.handle_departure(peer, error, cx),
            Role::Receiver(r) if r.root == peer && !r.has_plan() => r.fail(error.clone()),
            Role::Receiver(_) => {}
        });
    }

    /// Forgets what a process said, now that another has its rank.
    pub fn forget(&mut self, peer: Rank) {
        self.early_bytes.remove(&peer);
        self.early.retain(|_, early| {
            early.retain(|early| early.peer != peer);
            !early.is_empty()
        });
    }

    /// Fails the broadcasts that we receive, and with `even_as_root` the others too.
    pub fn close(&mut self, even_as_root: bool, cx: &mut Common) {
        self.update_all(cx, |role, _| match role {
            Role::Receiver(receiver) => receiver.fail(Error::Closed),
            Role::Root(root) if even_as_root => root.abort(),
            Role::Root(_) => {}
        });
        for id in Vec::from_iter(self.early.keys().copied()) {
            self.replay(id, cx);
        }
    }

    fn update_all(&mut self, cx: &mut Common, change: impl Fn(&mut Role, &mut Common)) {
        for id in Vec::from_iter(self.running.keys().copied()) {
            self.update(id, cx, &change);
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
        }
    }
}
