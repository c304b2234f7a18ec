//! The part in a broadcast of every rank but the root.

use std::mem;

use super::{Filled, Members, filled::Destination};
use crate::{
    Error, Rank, Result,
    protocol::{
        Context, Outcome, Returned,
        wire::{
            frame::{BroadcastId, Frame, Part, Stripe, TransferId, Verdict, Violation},
            manifest::Manifest,
        },
    },
    tensor::{OverlapCheck, Payload, Repeat},
};

pub(super) struct Receiver {
    id: BroadcastId,
    pub group: Members,
    pub root: Rank,
    state: State,
    failure: Option<Error>,
}

enum State {
    /// Waiting for the plan.
    Unplanned(Destination),
    /// Once the bytes have come, those that share memory are compared.
    Fetching(Manifest, OverlapCheck),
    /// We have told the root that we have it all, and serve our readers to their end.
    Reported(Manifest),
}

impl Receiver {
    pub fn new(id: BroadcastId, group: &Members, root: Rank, destination: Destination) -> Self {
        Self { id, group: group.clone(), root, state: State::Unplanned(destination), failure: None }
    }

    pub fn transfer(&self) -> TransferId {
        TransferId::Broadcast { id: self.id, root: self.root }
    }

    pub fn has_plan(&self) -> bool {
        !matches!(self.state, State::Unplanned(_))
    }

    pub fn has_reported(&self) -> bool {
        matches!(self.state, State::Reported(_))
    }

    /// Whether it has work to do with no event to prompt it.
    pub fn is_comparing(&self) -> bool {
        matches!(&self.state, State::Fetching(_, check) if check.has_begun())
    }

    /// Receives into other tensors, unless it has begun with those that it had.
    pub fn redirect(&mut self, destination: Destination) -> Result<(), Destination> {
        if self.has_plan() {
            return Err(destination);
        }
        self.state = State::Unplanned(destination);
        Ok(())
    }

    /// Tells the root that we wait for its plan, so that a rank that is not the root can say so.
    pub fn announce(&mut self, cx: &mut Context) {
        if !self.has_plan() {
            match cx.links.check_staying(self.root) {
                Ok(()) => cx.links.push(self.root, &Frame::Expect { id: self.id }),
                Err(error) => self.fail(error),
            }
        }
    }

    pub fn handle_plan(
        &mut self,
        chunk: usize,
        Part { stripes, dependants }: Part,
        (manifest, repeats): (&[u8], &[Repeat]),
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let State::Unplanned(destination) = &mut self.state else { return Err("a second plan") };
        let manifest = Manifest::decode(manifest)?;
        let lengths = Vec::from_iter(manifest.iter().map(|(_, info)| info.byte_len()));
        Repeat::are_possible(repeats, &lengths).then_some(()).ok_or("a bad plan")?;
        let repeated: usize = repeats.iter().map(|repeat| lengths[repeat.place]).sum();
        check_plan(&stripes, manifest.byte_len() - repeated)?;
        // With a link, one that comes late hears that we have left, and need not wait to find out.
        for rank in dependants {
            cx.links.roster.is_peer(rank).then(|| cx.links.open(rank)).ok_or("a bad plan")?;
        }
        let tensors = match destination.arrange(&manifest, self.root, &cx.pool) {
            Ok(tensors) => tensors,
            Err(error) => {
                self.report(Verdict::Failed(error.to_string()), cx);
                self.fail(error);
                return Ok(());
            }
        };
        let check =
            mem::take(&mut destination.overlaps).check(manifest.iter().map(|(name, _)| name));
        let payload = Payload::sink(tensors).without(repeats);
        cx.transfers.expect(self.transfer(), payload, chunk, &mut cx.links);
        cx.transfers.fetch_striped(self.transfer(), stripes, self.root, &mut cx.links);
        self.state = State::Fetching(manifest, check);
        Ok(())
    }

    fn report(&self, verdict: Verdict, cx: &mut Context) {
        cx.links.push(self.root, &Frame::Report { id: self.id, verdict });
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub fn poll_outcome(&mut self, cx: &mut Context) -> Option<Outcome> {
        let id = self.transfer();
        if self.failure.is_none()
            && let State::Fetching(manifest, check) = &mut self.state
        {
            let payload = &*cx.transfers.filled(id)?;
            match check.advance(|place| payload.tensor(place)) {
                Ok(false) => return None,
                Ok(true) => {
                    self.state = State::Reported(mem::take(manifest));
                    self.report(Verdict::Received, cx);
                }
                Err(error) => {
                    self.report(Verdict::Failed(error.to_string()), cx);
                    self.fail(error);
                }
            }
        }
        let root = self.root;
        let filled = |manifest: &mut Manifest, payload| {
            Returned::Filled(Filled::new(mem::take(manifest), payload, root).into())
        };
        match (&mut self.state, self.failure.take()) {
            (State::Unplanned(_) | State::Fetching(..), None) => None,
            (State::Reported(manifest), None) => {
                Some(Outcome::ok(filled(manifest, cx.transfers.take_if_quiet(id)?)))
            }
            (State::Unplanned(destination), Some(error)) => {
                cx.transfers.answer_early_pulls(id, &mut cx.links);
                Some(Outcome::failed(error, destination.tensors.take()))
            }
            (State::Fetching(manifest, _) | State::Reported(manifest), Some(error)) => {
                let payload = cx.transfers.discard(id, &mut cx.links);
                let returned = payload.map(|payload| filled(manifest, payload));
                Some(Outcome::failed(error, returned.unwrap_or_default()))
            }
        }
    }
}

/// Checks that the stripes tile the bytes.
fn check_plan(stripes: &[Stripe], bytes: usize) -> Result<(), Violation> {
    let covered = stripes.iter().try_fold(0, |end, Stripe { range, .. }| {
        (range.start == end && !range.is_empty()).then_some(range.end)
    });
    (covered == Some(bytes)).then_some(()).ok_or("a bad plan")
}
