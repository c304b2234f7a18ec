//! Members that made their group on either side of a restart.
//!
//! They have the same name and ranks, but not the same processes, so each would wait for the other
//! in a group of its own. A receiver notices that: it waits for a plan from a root that has planned
//! for the other group. Its call then fails, and counts in the root's group and not in its own.
//! So once all have made the group anew, their calls match again.

use std::{collections::BTreeMap, ops::Bound};

use super::{Broadcasts, Early, Members, Role};
use crate::{
    Error, Loss, Rank,
    protocol::{
        Context,
        wire::frame::{BroadcastId, BroadcastStatus, Frame, GroupId, Turn},
    },
};

impl Broadcasts {
    pub fn note_restart(&mut self, rank: Rank) {
        self.restarted.retain(|&other| other != rank);
        self.restarted.push(rank);
    }

    /// Forgets what a peer that is lost has said.
    pub fn forget(&mut self, peer: Rank) {
        self.early_bytes.remove(&peer);
        self.early.retain(|_, early| {
            early.retain(|early| early.peer != peer);
            !early.is_empty()
        });
    }

    pub(super) fn last_restarted(&self, group: &Members) -> Option<Rank> {
        self.restarted.iter().rev().copied().find(|&rank| group.contains(rank))
    }

    /// `root` plans for `group`, so its refusals in other groups with that label are out of date.
    pub(super) fn forget_refusals(&mut self, root: Rank, group: GroupId) {
        let others = groups(&self.early, group.label).filter(|&other| other != group);
        let is_refusal =
            |early: &Early| early.peer == root && matches!(early.frame, Frame::Decline { .. });
        let frames = others.flat_map(|other| self.early.range(other.broadcasts()));
        let refused = frames.filter(|(_, frames)| frames.iter().all(is_refusal));
        for id in Vec::from_iter(refused.map(|(&id, _)| id)) {
            self.take_early(id);
        }
    }

    /// Fails the receivers of groups with this label whose roots are in another of them.
    pub(super) fn reconcile(&mut self, label: u64, cx: &mut Context) {
        while let Some((ours, theirs)) = self.find_conflict(label) {
            let Some((_, Role::Receiver(receiver))) = self.running.get(&ours) else { return };
            let root = receiver.root;
            let known = self.last_restarted(&receiver.group);
            let told = self.take_early(theirs).into_iter().find_map(|early| match early.frame {
                Frame::Plan { restarted, .. } => restarted,
                _ => None,
            });
            let restarted = told.or(known).unwrap_or(cx.me);
            self.turns.entry(theirs.group).or_default().take(theirs.turn);
            self.turns.entry(ours.group).or_default().put_back(ours.turn);
            let status = BroadcastStatus::OtherGroup { restarted };
            cx.links.push(root, &Frame::Report { id: theirs, status });
            self.update(ours, cx, |role, _| {
                if let Role::Receiver(receiver) = role {
                    receiver.fail(Error::lost(restarted, Loss::Replaced));
                }
            });
        }
    }

    /// A broadcast that waits for its plan, and the one that its root has started instead.
    fn find_conflict(&self, label: u64) -> Option<(BroadcastId, BroadcastId)> {
        for our_group in groups(&self.running, label) {
            for their_group in groups(&self.early, label).filter(|&group| group != our_group) {
                for (&ours, (_, role)) in self.running.range(our_group.broadcasts()) {
                    let Role::Receiver(receiver) = role else { continue };
                    if receiver.has_plan() {
                        continue;
                    }
                    if let Some(theirs) = self.started_by(receiver.root, their_group, ours.turn) {
                        return Some((ours, theirs));
                    }
                }
            }
        }
        None
    }

    /// The first broadcast in `group` that `root` has started and that would match our `turn`.
    fn started_by(&self, root: Rank, group: GroupId, turn: Turn) -> Option<BroadcastId> {
        let is_start = |frame: &Frame| {
            matches!(frame, Frame::Plan { .. } | Frame::Decline { failure: Some(_), .. })
        };
        let (&id, _) = self.early.range(group.broadcasts()).find(|(id, frames)| {
            id.turn.step() == turn.step()
                && frames.iter().any(|early| early.peer == root && is_start(&early.frame))
        })?;
        Some(id)
    }
}

/// The groups with that label that have a broadcast in `map`.
fn groups<T>(map: &BTreeMap<BroadcastId, T>, label: u64) -> impl Iterator<Item = GroupId> {
    let lowest = *GroupId { label, processes: 0 }.broadcasts().start();
    let next = move |from| {
        let (id, _) = map.range((from, Bound::Unbounded)).next()?;
        Some(id.group).filter(|group: &GroupId| group.label == label)
    };
    std::iter::successors(next(Bound::Included(lowest)), move |group| {
        next(Bound::Excluded(*group.broadcasts().end()))
    })
}
