//! The part in a broadcast of every rank but the root.

use std::mem;

use super::Members;
use crate::{
    Error, Rank, Result,
    protocol::{
        Context, Filled, Outcome, Returned,
        jobs::JobHandle,
        ops::filled::Destination,
        share::plan::check_stripes,
        wire::{
            frame::{BroadcastId, BroadcastStatus, Frame, Part, TransferId, Violation},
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
    Fetching(Manifest, OverlapCheck),
    /// The bytes have come, and a job compares those that are to share memory.
    Comparing(Manifest, JobHandle),
    /// We have told the root that we have it all, and serve our readers to their end.
    Reported(Manifest),
}

impl Receiver {
    pub fn new(id: BroadcastId, group: &Members, root: Rank, destination: Destination) -> Self {
        Self { id, group: group.clone(), root, state: State::Unplanned(destination), failure: None }
    }

    pub fn transfer(&self) -> TransferId {
        let root = self.group.incarnation(self.root).expect("the root is a member");
        TransferId::Broadcast { id: self.id, root }
    }

    pub fn has_plan(&self) -> bool {
        !matches!(self.state, State::Unplanned(_))
    }

    pub fn has_reported(&self) -> bool {
        matches!(self.state, State::Reported(_))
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
        manifest: &[u8],
        repeats: &[Repeat],
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let State::Unplanned(destination) = &mut self.state else { return Err("a second plan") };
        let manifest = Manifest::decode(manifest)?;
        let lengths = Vec::from_iter(manifest.iter().map(|(_, info)| info.byte_len()));
        if !Repeat::are_possible(repeats, &lengths) {
            return Err("a bad plan");
        }
        let repeated: usize = repeats.iter().map(|repeat| lengths[repeat.place]).sum();
        check_stripes(&stripes, manifest.byte_len() - repeated)?;
        // A dependant that starts late can hear that we have left only if it has a link.
        for rank in dependants {
            if rank == cx.me {
                return Err("a bad plan");
            }
            cx.links.open(rank);
        }
        let tensors = match destination.arrange(&manifest, self.root, &cx.pool) {
            Ok(tensors) => tensors,
            Err(error) => {
                self.fail_and_report(error, cx);
                return Ok(());
            }
        };
        let check = mem::take(&mut destination.arrays.overlaps)
            .check(manifest.iter().map(|(name, _)| name));
        let payload = Payload::sink(tensors).without(repeats, &check.tied(repeats));
        cx.transfers.expect(self.transfer(), payload, chunk, &mut cx.links);
        cx.transfers.fetch_striped(self.transfer(), stripes, self.root, &mut cx.links);
        self.state = State::Fetching(manifest, check);
        Ok(())
    }

    fn report(&self, status: BroadcastStatus, cx: &mut Context) {
        cx.links.push(self.root, &Frame::Report { id: self.id, status });
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub fn fail_and_report(&mut self, error: Error, cx: &mut Context) {
        self.report(BroadcastStatus::Failed(error.to_string()), cx);
        self.fail(error);
    }

    fn report_if_whole(&mut self, cx: &mut Context) {
        let id = self.transfer();
        let (manifest, result) = match &mut self.state {
            State::Fetching(manifest, check) if cx.transfers.filled(id).is_some() => {
                if !check.is_empty() {
                    let job = cx.transfers.compare(id, mem::take(check));
                    self.state = State::Comparing(mem::take(manifest), job);
                    return;
                }
                (manifest, Ok(()))
            }
            State::Comparing(manifest, job) => {
                let Some(result) = job.result() else { return };
                (manifest, result.clone())
            }
            _ => return,
        };
        match result {
            Ok(()) => {
                self.state = State::Reported(mem::take(manifest));
                self.report(BroadcastStatus::Received, cx);
            }
            Err(error) => self.fail_and_report(error, cx),
        }
    }

    pub fn poll_outcome(&mut self, cx: &mut Context) -> Option<Outcome> {
        let id = self.transfer();
        if self.failure.is_none() {
            self.report_if_whole(cx);
        }
        let root = self.root;
        let filled = |manifest: &mut Manifest, payload| {
            Returned::Filled(Filled::new(mem::take(manifest), payload, root).into())
        };
        match (&mut self.state, self.failure.take()) {
            (State::Unplanned(_) | State::Fetching(..) | State::Comparing(..), None) => None,
            (State::Reported(manifest), None) => {
                Some(Outcome::ok(filled(manifest, cx.transfers.take_if_quiet(id)?)))
            }
            (State::Unplanned(destination), Some(error)) => {
                cx.transfers.answer_early_pulls(id, &mut cx.links);
                Some(Outcome::failed(error, destination.tensors.take()))
            }
            (
                State::Fetching(manifest, _)
                | State::Comparing(manifest, _)
                | State::Reported(manifest),
                Some(error),
            ) => {
                let mut manifest = mem::take(manifest);
                // This cancels a comparison, which would keep the tensors shared.
                self.state = State::Reported(Manifest::default());
                let payload = cx.transfers.discard(id, &mut cx.links);
                let returned = payload.map(|payload| filled(&mut manifest, payload));
                Some(Outcome::failed(error, returned.unwrap_or_default()))
            }
        }
    }
}
