//! The callers' side of broadcasts: starting one, giving it up, and coming back to it.

use std::{ops::RangeInclusive, sync::Arc};

use super::{
    Broadcasts, Members, Role,
    receiver::Receiver,
    root::Root,
    turns::{Match, Matching},
};
use crate::{
    Error, Rank, Result, TensorSet, limits,
    protocol::{
        Arrays, Context, Filled, OpId, Outcome, Returned, Roster, Step, is_outsider,
        ops::filled::Destination,
        wire::frame::{BroadcastId, BroadcastStatus, Frame, GroupId},
    },
};

/// Groups that are remembered although all their other members have gone.
const DESERTED_GROUPS: usize = 1024;

/// What a caller asks for.
pub(crate) struct Request<'a> {
    pub group: &'a Members,
    pub matching: Matching,
    pub root: Rank,
    /// Those of a receiver's tensors that stand for the same memory.
    pub arrays: Arrays,
}

impl<'a> Request<'a> {
    pub fn new(group: &'a Members, matching: Matching, root: Rank) -> Self {
        Self { group, matching, root, arrays: Arrays::default() }
    }
}

/// Names a broadcast after it has been collected.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Receipt {
    id: BroadcastId,
    root: Rank,
}

/// A broadcast that may yet be collected.
pub(super) struct Call {
    receipt: Receipt,
    /// How many futures wait for it.
    futures: usize,
    /// What the latest repeat brought, unless that took the place of the first call's tensors.
    repeat: Option<Destination>,
    /// Whether the caller has moved on. Nothing that its old futures do can then undo that.
    is_released: bool,
}

impl Broadcasts {
    /// Takes the tensors, unless it fails.
    pub fn start(
        &mut self,
        request: Request<'_>,
        tensors: &mut Option<TensorSet>,
        cx: &mut Context,
    ) -> Result<OpId> {
        let group = request.group;
        let root = request.root;
        let id = match self.find(&request, cx)? {
            Match::New(turn) => BroadcastId { group: group.id, turn },
            Match::Repeat(op) => {
                self.repeat(op, request, tensors, cx)?;
                return Ok(op);
            }
        };
        self.take_turn(id, cx);
        let role = match self.role(id, request, tensors, cx) {
            Ok(role) => role,
            Err(error) => {
                self.tell_refusal(id, group, root, &error, cx);
                return Err(error);
            }
        };
        let op = cx.ops.start();
        self.calls.insert(
            op,
            Call { receipt: Receipt { id, root }, futures: 1, repeat: None, is_released: false },
        );
        if let Role::Root(root) = &role {
            cx.ops.set_aside(op, tensors.take().into());
            cx.lend(op, root.transfer, None);
        }
        self.running.insert(id, (op, role));
        self.replay(id, cx);
        self.reconcile(id.group.label, cx);
        self.update(id, cx, |role, cx| {
            if let Role::Receiver(receiver) = role {
                receiver.announce(cx);
            }
        });
        Ok(op)
    }

    /// Counts a call that its caller could not make, and tells the peers why.
    pub fn refuse(&mut self, request: &Request<'_>, error: &Error, cx: &mut Context) {
        if let Ok(Match::New(turn)) = self.find(request, cx) {
            let id = BroadcastId { group: request.group.id, turn };
            self.take_turn(id, cx);
            self.tell_refusal(id, request.group, request.root, error, cx);
        }
    }

    fn find(&mut self, request: &Request<'_>, cx: &Context) -> Result<Match> {
        if let Matching::Step(step) = request.matching {
            cx.check_open(Some(Step::callers(step)), cx.me)?;
        }
        let is_new = !self.turns.contains_key(&request.group.id);
        Error::check_limit(self.turns.len() + usize::from(is_new), limits::GROUPS, "groups")?;
        let Members { id, ranks, .. } = request.group;
        if ranks.last().copied().is_some_and(is_outsider) {
            self.transient.insert(*id, ranks.clone());
        }
        self.turns.entry(*id).or_default().find(request.matching)
    }

    /// Forgets the groups whose other members have all been forgotten. The latest stay, for a member
    /// that connects again to be told which broadcasts are over.
    pub fn sweep_groups(&mut self, roster: &Roster) {
        let is_deserted = |id: &GroupId, ranks: &mut Arc<[Rank]>| {
            !ranks.iter().any(|&rank| roster.is_peer(rank))
                && !self.calls.values().any(|call| call.receipt.id.group == *id)
        };
        self.deserted.extend(self.transient.extract_if(.., is_deserted).map(|(id, _)| id));
        while self.deserted.len() > DESERTED_GROUPS
            && let Some(id) = self.deserted.pop_front()
        {
            if !self.transient.contains_key(&id) {
                self.turns.remove(&id);
            }
        }
    }

    /// A caller that starts a new broadcast has moved on, so older ones need not be kept for it.
    fn take_turn(&mut self, id: BroadcastId, cx: &mut Context) {
        let mut unwanted = Vec::new();
        for (group, turns) in self.turns.range_mut(id.group.alike()) {
            if *group == id.group {
                turns.take(id.turn);
                unwanted.extend(turns.given_up_steps(limits::GIVEN_UP_STEPS));
            } else {
                unwanted.extend(turns.all_given_up());
            }
        }
        for op in unwanted {
            self.release(op, cx);
        }
    }

    fn role(
        &self,
        id: BroadcastId,
        request: Request<'_>,
        tensors: &mut Option<TensorSet>,
        cx: &mut Context,
    ) -> Result<Role> {
        let Request { group, root, arrays, .. } = request;
        cx.ops.check_room()?;
        group.check(root, &cx.links.roster)?;
        cx.check_open(id.turn.step(), root)?;
        if root != cx.me {
            let destination = Destination::take(tensors, arrays)?;
            return Ok(Role::Receiver(Receiver::new(id, group, root, destination)));
        }
        let nothing = || Error::Invalid("the root of a broadcast must pass its tensors".into());
        let tensors = tensors.as_ref().ok_or_else(nothing)?;
        Root::start(id, group, tensors, self.last_restarted(group), cx).map(Role::Root)
    }

    /// A call that is refused still counts as one of the group's broadcasts, and its peers are
    /// told. Otherwise this rank's later ones would be matched with the wrong data.
    fn tell_refusal(
        &mut self,
        id: BroadcastId,
        group: &Members,
        root: Rank,
        error: &Error,
        cx: &mut Context,
    ) {
        let mut why = error.to_string();
        why.truncate(why.floor_char_boundary(2 * limits::TEXT));
        if root == cx.me {
            for &rank in group.ranks.iter().filter(|&&rank| rank != root) {
                if group.check(rank, &cx.links.roster).is_ok() {
                    cx.links.push(rank, &Frame::Decline { id, failure: Some(why.clone()) });
                }
            }
        } else if group.check(root, &cx.links.roster).is_ok() {
            cx.links.push(root, &Frame::Report { id, status: BroadcastStatus::Failed(why) });
        }
        self.replay(id, cx);
    }

    fn repeat(
        &mut self,
        op: OpId,
        request: Request<'_>,
        tensors: &mut Option<TensorSet>,
        cx: &mut Context,
    ) -> Result<()> {
        let call = &mut self.calls[op];
        let Receipt { id, root } = call.receipt;
        if request.root != root {
            return Err(Error::Invalid(format!(
                "the broadcast to be resumed has rank {root} as its root"
            )));
        }
        let destination = if root == cx.me {
            Destination { tensors: tensors.take(), ..Destination::default() }
        } else {
            Destination::take(tensors, request.arrays)?
        };
        call.repeat = match self.running.get_mut(&id) {
            Some((running, Role::Receiver(receiver))) if *running == op => {
                receiver.redirect(destination).err()
            }
            _ => Some(destination),
        };
        call.futures += 1;
        self.turns.entry(id.group).or_default().forget(op);
        Ok(())
    }

    /// The caller has collected the `outcome`. If it repeated the call, that is for its new
    /// tensors.
    pub fn collected(&mut self, op: OpId, outcome: &mut Outcome) {
        let Some(Call { receipt, repeat, .. }) = self.calls.remove(op) else { return };
        self.turns.entry(receipt.id.group).or_default().forget(op);
        match (&mut outcome.returned, repeat) {
            (Returned::Filled(filled), Some(repeat)) if outcome.result.is_ok() => {
                filled.redirect(repeat)
            }
            (returned, Some(repeat)) => *returned = Some(repeat.tensors.unwrap_or_default()).into(),
            (_, None) => {}
        }
    }

    /// A wait for the broadcast has ended without it. Its caller may now repeat the call.
    pub fn interrupt(&mut self, op: OpId) {
        if let Some(Call { receipt: Receipt { id, .. }, is_released: false, .. }) =
            self.calls.get(op)
        {
            self.turns.entry(id.group).or_default().give_up(id.turn, op);
        }
    }

    /// A future has been dropped. One that never waited wanted no result.
    pub fn give_up(&mut self, op: OpId, has_waited: bool, cx: &mut Context) {
        let Some(call) = self.calls.get_mut(op) else { return };
        call.futures -= 1;
        let group = call.receipt.id.group;
        if call.futures > 0 {
            call.is_released |= !has_waited && !self.turns[&group].is_given_up(op);
            return;
        }
        call.repeat = None;
        if has_waited {
            self.interrupt(op);
        }
        if self.turns[&group].is_given_up(op) {
            cx.ops.drop_set(op);
        } else {
            self.release(op, cx);
        }
    }

    /// Lets the group's next call be a new broadcast. Says whether one had been given up.
    pub fn skip(&mut self, group: &Members, cx: &mut Context) -> bool {
        let earliest = self.turns.get(&group.id).and_then(|turns| turns.earliest_given_up());
        let Some(op) = earliest else { return false };
        self.release(op, cx);
        true
    }

    /// Nobody will repeat this call. It goes on, since other ranks count on it.
    fn release(&mut self, op: OpId, cx: &mut Context) {
        let call = &mut self.calls[op];
        call.is_released = true;
        self.turns.entry(call.receipt.id.group).or_default().forget(op);
        if call.futures == 0 {
            self.calls.remove(op);
            cx.ops.detach(op);
        }
    }

    pub(super) fn release_steps(&mut self, steps: &RangeInclusive<Step>, cx: &mut Context) {
        let is_ended = |call: &Call| call.receipt.id.turn.is_within(steps);
        let ended = self.calls.iter().filter(|(_, call)| is_ended(call));
        for op in Vec::from_iter(ended.map(|(op, _)| op)) {
            self.release(op, cx);
        }
    }

    pub(super) fn release_all(&mut self, cx: &mut Context) {
        for op in Vec::from_iter(self.calls.keys()) {
            self.release(op, cx);
        }
    }

    pub fn receipt(&self, op: OpId) -> Option<Receipt> {
        self.calls.get(op).map(|call| call.receipt)
    }

    /// Undoes the collection of a `result` that never reached the caller.
    pub fn put_back(&mut self, receipt: Receipt, result: Result<TensorSet>, cx: &mut Context) {
        let op = cx.ops.start();
        let outcome = match result {
            Ok(_) if receipt.root == cx.me => Outcome::ok(Some(TensorSet::new())),
            Ok(set) => Outcome::ok(Returned::Filled(Filled::of_set(set, receipt.root).into())),
            Err(error) => error.into(),
        };
        cx.ops.finish(op, outcome);
        self.calls.insert(op, Call { receipt, futures: 0, repeat: None, is_released: false });
        self.interrupt(op);
    }
}
