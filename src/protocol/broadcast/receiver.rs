//! The part in a broadcast of every rank but the root.

use smol_str::SmolStr;

use crate::{
    DType, Error, Mismatch, Rank, Result, Tensor, TensorInfo, TensorSet,
    protocol::{
        Common, Goods, Outcome,
        frame::{BroadcastId, Frame, Part, Stripe, TransferId, Verdict, Violation},
        manifest::Manifest,
    },
    tensor::{Payload, Repeat},
};

pub(super) struct Receiver {
    id: BroadcastId,
    pub root: Rank,
    state: State,
    failure: Option<Error>,
}

enum State {
    /// Waiting for the plan, with the caller's tensors if it gave any.
    Unplanned(Option<TensorSet>),
    Fetching {
        names: Vec<SmolStr>,
        has_reported: bool,
    },
}

impl Receiver {
    /// Takes the tensors, unless it fails.
    pub fn start(id: BroadcastId, root: Rank, into: &mut Option<TensorSet>) -> Result<Self> {
        for (_, tensor) in into.iter_mut().flat_map(TensorSet::iter_mut) {
            tensor.check_writable()?;
        }
        Ok(Self { id, root, state: State::Unplanned(into.take()), failure: None })
    }

    fn transfer(&self) -> TransferId {
        TransferId::Broadcast { id: self.id, root: self.root }
    }

    pub fn has_plan(&self) -> bool {
        matches!(self.state, State::Fetching { .. })
    }

    /// Tells the root that we wait for its plan, so that a rank that is not the root can say so.
    pub fn announce(&mut self, cx: &mut Common) {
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
        cx: &mut Common,
    ) -> Result<(), Violation> {
        let State::Unplanned(into) = &mut self.state else { return Err("a second plan") };
        let manifest = Manifest::decode(manifest)?;
        let lengths = Vec::from_iter(manifest.iter().map(|(_, info)| info.byte_len()));
        Repeat::are_possible(repeats, &lengths).then_some(()).ok_or("a bad plan")?;
        let repeated: usize = repeats.iter().map(|repeat| lengths[repeat.place]).sum();
        check_plan(&stripes, manifest.byte_len() - repeated)?;
        // With a link, one that comes late hears that we have left, and need not wait to find out.
        for rank in dependants {
            cx.links.roster.is_peer(rank).then(|| cx.links.open(rank)).ok_or("a bad plan")?;
        }
        let tensors = match into {
            Some(into) => arrange(into, &manifest, self.root),
            None => manifest.allocate(&cx.pool),
        };
        let tensors = match tensors {
            Ok(tensors) => tensors,
            Err(error) => {
                let verdict = Verdict::Failed(error.to_string());
                cx.links.push(self.root, &Frame::Report { id: self.id, verdict });
                self.fail(error);
                return Ok(());
            }
        };
        let payload = Payload::sink(tensors).without(repeats);
        cx.transfers.expect(self.transfer(), payload, chunk, &mut cx.links);
        cx.transfers.fetch_striped(self.transfer(), stripes, self.root, &mut cx.links);
        let names = manifest.into_names();
        self.state = State::Fetching { names, has_reported: false };
        Ok(())
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub fn poll_outcome(&mut self, cx: &mut Common) -> Option<Outcome> {
        let id = self.transfer();
        let (names, has_reported) = match &mut self.state {
            State::Unplanned(into) => {
                let error = self.failure.take()?;
                cx.transfers.answer_early_pulls(id, &mut cx.links);
                return Some(Outcome::failed(error, into.take()));
            }
            State::Fetching { names, has_reported, .. } => (names, has_reported),
        };
        if let Some(error) = self.failure.take() {
            let payload = cx.transfers.discard(id, &mut cx.links);
            let goods = payload.map(|payload| Goods::Sink(std::mem::take(names), payload.into()));
            return Some(Outcome::failed(error, goods.unwrap_or_default()));
        }
        if !cx.transfers.is_whole(id) {
            return None;
        }
        if !std::mem::replace(has_reported, true) {
            cx.links.push(self.root, &Frame::Report { id: self.id, verdict: Verdict::Received });
        }
        let payload = cx.transfers.take_if_quiet(id)?;
        Some(Outcome::ok(Goods::Sink(std::mem::take(names), payload.into())))
    }
}

/// Checks that the stripes tile the bytes.
fn check_plan(stripes: &[Stripe], bytes: usize) -> Result<(), Violation> {
    let covered = stripes.iter().try_fold(0, |end, Stripe { range, .. }| {
        (range.start == end && !range.is_empty()).then_some(range.end)
    });
    (covered == Some(bytes)).then_some(()).ok_or("a bad plan")
}

/// Takes the caller's tensors in the manifest's order, or leaves them all if any does not fit.
fn arrange(into: &mut TensorSet, manifest: &Manifest, root: Rank) -> Result<Vec<Tensor>> {
    let mismatch = |name: &str, sent: Option<&TensorInfo>| {
        let expected = into.get(name).map(|tensor| tensor.info().clone());
        let mismatch = Mismatch { peer: root, name: name.into(), sent: sent.cloned(), expected };
        Err(Error::Mismatch(mismatch.into()))
    };
    for (name, sent) in manifest.iter() {
        if !into.get(name).is_some_and(|tensor| fits(sent, tensor.info())) {
            return mismatch(name, Some(sent));
        }
    }
    let sent: std::collections::HashSet<_> = manifest.iter().map(|(name, _)| name).collect();
    if let Some((extra, _)) = into.iter().find(|(name, _)| !sent.contains(name)) {
        return mismatch(extra, None);
    }
    let twice = || Error::PeerFailed { peer: root, reason: "sent one name twice".into() };
    manifest.iter().map(|(name, _)| into.swap_remove(name).ok_or_else(twice)).collect()
}

/// Ranks may describe the same bytes in any shape, or as raw bytes.
fn fits(sent: &TensorInfo, expected: &TensorInfo) -> bool {
    let dtypes = [sent.dtype(), expected.dtype()];
    sent.byte_len() == expected.byte_len()
        && (dtypes[0] == dtypes[1] || dtypes.contains(&DType::U8))
}
