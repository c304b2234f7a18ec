//! Broadcast: one transfer that the root holds and every other rank fetches.
//!
//! The root sends each rank the manifest and its own part of the plan. Ranks pull from their
//! parents and serve whoever pulls from them, then report to the root. A rank whose parent is
//! lost, late or unable turns to the next source for what it lacks, in the end to the root, which
//! therefore holds the data until every rank has reported.

mod calls;
mod members;
mod receiver;
mod restarts;
mod root;
mod turns;

use std::{
    collections::{BTreeMap, VecDeque},
    ops::RangeInclusive,
    sync::Arc,
};

use postcard::ser_flavors::Size;
use slotmap::SecondaryMap;

use crate::{
    Error, Loss, OperationKind, Rank, Waiting, limits,
    protocol::{
        Context, Map, OpId, Step,
        transfer::Notice,
        wire::frame::{BroadcastId, BroadcastStatus, Frame, GroupId, Violation},
    },
};
use calls::Call;
pub(crate) use calls::{Receipt, Request};
pub(crate) use members::Members;
use receiver::Receiver;
use root::Root;
pub use turns::Matching;
use turns::Turns;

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
pub(crate) struct Broadcasts {
    turns: BTreeMap<GroupId, Turns>,
    /// The members of those groups in `turns` that have an outsider.
    transient: BTreeMap<GroupId, Arc<[Rank]>>,
    /// Those of them that have no member left but us, the latest last.
    deserted: VecDeque<GroupId>,
    calls: SecondaryMap<OpId, Call>,
    running: BTreeMap<BroadcastId, (OpId, Role)>,
    early: BTreeMap<BroadcastId, Vec<Early>>,
    /// The size of each peer's early frames.
    early_bytes: Map<Rank, usize>,
    /// The ranks that have had more than one process, the latest to change last.
    restarted: Vec<Rank>,
}

impl Broadcasts {
    pub fn handle(
        &mut self,
        peer: Rank,
        frame: Frame,
        tail: &[u8],
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let (Frame::Expect { id }
        | Frame::Decline { id, .. }
        | Frame::Plan { id, .. }
        | Frame::Bypass { id, .. }
        | Frame::Report { id, .. }) = frame
        else {
            unreachable!("the engine passes on only the frames of broadcasts");
        };
        if let Frame::Plan { .. } = frame {
            self.forget_refusals(peer, id.group);
        }
        if self.is_future(id) && cx.check_open(id.turn.step(), peer).is_ok() {
            let early = Early { peer, frame, tail: tail.to_vec() };
            let bytes = self.early_bytes.entry(peer).or_default();
            *bytes += early.size();
            self.early.entry(id).or_default().push(early);
            if *bytes > limits::EARLY_PLANS {
                return Err("too many broadcasts ahead");
            }
            self.reconcile(id.group.label, cx);
            return Ok(());
        }
        match (frame, self.running.get_mut(&id).map(|(_, role)| role)) {
            (Frame::Plan { chunk, part, repeats, .. }, Some(Role::Receiver(r)))
                if r.root == peer =>
            {
                r.handle_plan(chunk, part, tail, &repeats, cx)?;
            }
            (Frame::Decline { failure, .. }, Some(Role::Receiver(r))) if r.root == peer => {
                let failed = |reason| Error::PeerFailed { peer, reason, during: None };
                r.fail(failure.map_or(Error::WrongRoot { root: peer, peer }, failed));
            }
            (Frame::Bypass { rank, .. }, Some(Role::Receiver(r))) if r.root == peer => {
                cx.transfers.bypass(r.transfer(), rank, &mut cx.links);
            }
            (Frame::Report { status, .. }, Some(Role::Root(root))) => {
                root.handle_report(peer, status, cx);
            }
            (Frame::Expect { .. }, Some(Role::Root(root))) => root.handle_expect(peer, cx),
            // Our `Closing` is the answer to these.
            (Frame::Expect { .. } | Frame::Plan { .. }, _) if cx.is_closing => {}
            (Frame::Expect { .. }, _) => cx.links.push(peer, &Frame::Decline { id, failure: None }),
            (Frame::Plan { .. }, _) => {
                cx.links.push(peer, &Frame::Report { id, status: BroadcastStatus::WrongRoot });
            }
            _ => {}
        }
        self.update(id, cx, |_, _| ());
        Ok(())
    }

    pub fn waits(&self, cx: &Context) -> impl Iterator<Item = Waiting> {
        self.running.iter().map(|(id, (op, role))| {
            let (peers, transfer) = match role {
                Role::Root(root) => (root.unreported.clone(), root.transfer),
                Role::Receiver(it) if !it.has_plan() => ([it.root].into(), it.transfer()),
                Role::Receiver(it) => (cx.transfers.partners(it.transfer()), it.transfer()),
            };
            let waiting = Waiting::new(*op, OperationKind::Broadcast, peers);
            waiting.in_step(id.turn.step()).with(cx.transfers.progress(transfer))
        })
    }

    fn is_future(&self, id: BroadcastId) -> bool {
        !self.turns.get(&id.group).is_some_and(|turns| turns.is_taken(id.turn))
    }

    /// Whether we may yet come to have this broadcast's bytes.
    pub fn may_come(&self, id: BroadcastId) -> bool {
        self.is_future(id) || self.running.contains_key(&id)
    }

    fn take_early(&mut self, id: BroadcastId) -> Vec<Early> {
        let frames = self.early.remove(&id).unwrap_or_default();
        for early in &frames {
            *self.early_bytes.entry(early.peer).or_default() -= early.size();
        }
        frames
    }

    fn replay(&mut self, id: BroadcastId, cx: &mut Context) {
        for Early { peer, frame, tail } in self.take_early(id) {
            if let Err(violation) = self.handle(peer, frame, &tail, cx) {
                cx.links.lose(peer, Loss::Protocol(violation));
            }
        }
    }

    pub fn handle_notice(&mut self, id: BroadcastId, notice: Notice, cx: &mut Context) {
        self.update(id, cx, |role, cx| match (role, notice) {
            (Role::Receiver(receiver), Notice::Stranded { .. }) => {
                let error = cx.blame(receiver.root, "gave up the broadcast");
                receiver.fail_and_report(error, cx);
            }
            (Role::Receiver(receiver), Notice::Failed(error)) => {
                receiver.fail_and_report(*error, cx)
            }
            (Role::Root(root), Notice::Failed(error)) => root.abort(*error, cx),
            _ => {}
        });
    }

    /// The peer is closing or lost, so it will neither plan nor report.
    pub fn handle_departure(&mut self, peer: Rank, error: &Error, cx: &mut Context) {
        self.update_all(cx, |role, cx| match role {
            Role::Root(root) => root.handle_departure(peer, error, cx),
            Role::Receiver(r) if r.root == peer && !r.has_plan() => r.fail(error.clone()),
            Role::Receiver(_) => {}
        });
    }

    /// A rank has ended these steps, and with them its part in their broadcasts.
    pub fn end_steps(
        &mut self,
        by: Rank,
        steps: &RangeInclusive<Step>,
        error: impl Fn(Option<Step>) -> Error,
        cx: &mut Context,
    ) {
        let is_ended = |id: &BroadcastId| id.turn.is_within(steps);
        for id in Vec::from_iter(self.running.keys().copied().filter(is_ended)) {
            let error = error(id.turn.step());
            self.update(id, cx, |role, cx| match role {
                Role::Root(root) if by == cx.me => root.abort(error, cx),
                Role::Root(root) => root.handle_departure(by, &error, cx),
                Role::Receiver(r) if (by == cx.me || by == r.root) && !r.has_reported() => {
                    r.fail(error);
                }
                Role::Receiver(_) => {}
            });
        }
        for id in Vec::from_iter(self.early.keys().copied().filter(is_ended)) {
            self.replay(id, cx);
        }
        if by == cx.me {
            self.release_steps(steps, cx);
        }
    }

    /// Fails a broadcast of which we are the root.
    pub fn abort(&mut self, id: BroadcastId, error: Error, cx: &mut Context) {
        self.update(id, cx, |role, cx| {
            if let Role::Root(root) = role {
                root.abort(error, cx);
            }
        });
    }

    /// Fails the broadcasts that we receive, and with `even_as_root` the others too.
    pub fn close(&mut self, even_as_root: bool, cx: &mut Context) {
        self.update_all(cx, |role, cx| match role {
            Role::Receiver(receiver) => receiver.fail(Error::Closed),
            Role::Root(root) if even_as_root => root.abort(Error::Closed, cx),
            Role::Root(_) => {}
        });
        for id in Vec::from_iter(self.early.keys().copied()) {
            self.replay(id, cx);
        }
        self.release_all(cx);
    }

    fn update_all(&mut self, cx: &mut Context, change: impl Fn(&mut Role, &mut Context)) {
        for id in Vec::from_iter(self.running.keys().copied()) {
            self.update(id, cx, &change);
        }
    }

    /// Changes a running broadcast, and finishes it if it is then over.
    fn update(
        &mut self,
        id: BroadcastId,
        cx: &mut Context,
        change: impl FnOnce(&mut Role, &mut Context),
    ) {
        let Some((op, role)) = self.running.get_mut(&id) else { return };
        change(role, cx);
        let outcome = match role {
            Role::Root(root) => root.poll_result(cx).map(Into::into),
            Role::Receiver(receiver) => receiver.poll_outcome(cx),
        };
        if let Some(outcome) = outcome {
            cx.ops.finish(*op, outcome);
            self.running.remove(&id);
        }
    }
}
