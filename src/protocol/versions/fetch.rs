//! The fetcher's side of a version.

use std::sync::Weak;

use smol_str::SmolStr;

use super::{Contents, Held, Versions};
use crate::{
    Error, OperationKind, Rank, Waiting,
    protocol::{
        Common, Goods, OpId, Outcome,
        frame::{Frame, Loan, Stripe, TransferId, VersionId, Violation},
        manifest::Manifest,
    },
    tensor::Payload,
};

/// Nobody knows how long the pipeline behind a fetcher will grow, so each passes on little at a time.
const CHUNK: usize = 256 << 10;

/// A fetch that has yet to be lent its version.
pub(super) struct Asking {
    pub op: OpId,
    pub name: SmolStr,
    version: Option<u64>,
    /// Whom it has asked, once anybody has announced the name.
    pub publisher: Option<Rank>,
}

impl Versions {
    pub fn fetch(&mut self, op: OpId, name: SmolStr, version: Option<u64>, cx: &mut Common) {
        self.count += 1;
        self.asking.insert(self.count, Asking { op, name, version, publisher: None });
        self.ask(self.count, cx);
    }

    /// Whether a version may be lent to us at any moment.
    pub fn is_asking(&self) -> bool {
        !self.asking.is_empty()
    }

    pub fn waits(&self, cx: &Common) -> impl Iterator<Item = Waiting> {
        let asking = self.asking.values().map(|asking| {
            Waiting::new(OperationKind::Fetch, asking.publisher).under(&asking.name, None)
        });
        let arriving = self.held.iter().filter_map(|(&id, held)| {
            let Contents::Arriving { fetchers, .. } = &held.contents else { return None };
            let sources = cx.transfers.partners(TransferId::Version(id));
            Some(vec![Waiting::new(OperationKind::Fetch, sources); fetchers.len()])
        });
        asking.chain(arriving.flatten())
    }

    fn ask(&mut self, number: u64, cx: &mut Common) {
        let asking = self.asking.get_mut(&number).expect("it has yet to ask");
        let Some(&publisher) = self.publishers.get(&asking.name) else { return };
        let (op, name, version) = (asking.op, asking.name.clone(), asking.version);
        asking.publisher = Some(publisher);
        if publisher == cx.me {
            self.handle_fetch(publisher, number, name, version, cx);
        } else if let Err(error) = cx.links.check_staying(publisher) {
            self.asking.remove(&number);
            cx.ops.finish(op, error);
        } else {
            cx.links.push(publisher, &Frame::Fetch { number, name, version });
        }
    }

    pub fn handle_publishes(&mut self, peer: Rank, name: SmolStr, cx: &mut Common) {
        self.publishers.insert(name.clone(), peer);
        self.ask_all(|asking| asking.name == name, cx);
    }

    /// Sends the `chosen` among the fetches that have asked nobody.
    pub(super) fn ask_all(&mut self, chosen: impl Fn(&Asking) -> bool, cx: &mut Common) {
        let unasked = self.asking.iter().filter(|(_, a)| a.publisher.is_none() && chosen(a));
        for number in Vec::from_iter(unasked.map(|(&number, _)| number)) {
            self.ask(number, cx);
        }
    }

    pub fn handle_lend(
        &mut self,
        publisher: Rank,
        number: u64,
        loan: Option<Loan>,
        manifest: &[u8],
        cx: &mut Common,
    ) -> Result<(), Violation> {
        let Some(loan) = loan else {
            if let Some(Asking { op, name, version, .. }) = self.asking.remove(&number) {
                let (name, version) = (name.into(), version.unwrap_or_default());
                cx.ops.finish(op, Error::NoSuchVersion { publisher, name, version });
            }
            return Ok(());
        };
        let id = VersionId { publisher, serial: loan.serial };
        let manifest =
            (!self.held.contains_key(&id)).then(|| Manifest::decode(manifest)).transpose()?;
        // Our last copy may still be being read. The fetch then asks again when that has gone.
        let op = if manifest.is_some() && cx.transfers.contains(TransferId::Version(id)) {
            self.asking.entry(number).and_modify(|asking| asking.publisher = None);
            None
        } else {
            self.asking.remove(&number).map(|asking| asking.op)
        };
        if let (Some(op), Some(manifest)) = (op, manifest)
            && let Err(error) = self.start_fetching(id, &loan, manifest, cx)
        {
            cx.ops.finish(op, error);
        }
        let holds = match self.held.get_mut(&id) {
            None => false,
            Some(Held { contents: Contents::Arriving { fetchers, .. }, .. }) => {
                fetchers.extend(op);
                return Ok(());
            }
            Some(held) => {
                op.into_iter().for_each(|op| held.hand_to(op, id, cx));
                true
            }
        };
        if publisher != cx.me {
            cx.links.push(publisher, &Frame::Holds { serial: id.serial, holds });
        }
        Ok(())
    }

    fn start_fetching(
        &mut self,
        id: VersionId,
        loan: &Loan,
        manifest: Manifest,
        cx: &mut Common,
    ) -> Result<(), Error> {
        let transfer = TransferId::Version(id);
        let (payload, range) =
            (Payload::sink(manifest.allocate(&cx.pool)?), 0..manifest.byte_len());
        let stripe = (!range.is_empty())
            .then(|| Stripe { range, sources: [loan.source, id.publisher].into_iter().collect() });
        cx.transfers.expect(transfer, payload, CHUNK, &mut cx.links);
        cx.transfers.fetch_striped(transfer, Vec::from_iter(stripe), id.publisher, &mut cx.links);
        let contents = Contents::Arriving { names: manifest.into_names(), fetchers: Vec::new() };
        let (Loan { version, digest, .. }, leases, withdrawers) = (*loan, Weak::new(), Vec::new());
        self.held
            .insert(id, Held { version, digest, contents, leases, withdrawers, publication: None });
        Ok(())
    }

    /// Gives a version to those who wait for it, if it has just become whole.
    pub(super) fn deliver(&mut self, id: VersionId, cx: &mut Common) {
        let Some(held) = self.held.get_mut(&id) else { return };
        let Contents::Arriving { names, fetchers } = &mut held.contents else { return };
        let tensors = match cx.transfers.filled(TransferId::Version(id)).map(|p| p.freeze(&cx.pool))
        {
            None => return,
            Some(Err(error)) => return self.drop_version(id, error, cx),
            Some(Ok(tensors)) => names.drain(..).zip(tensors.iter().cloned()).collect(),
        };
        let fetchers = std::mem::take(fetchers);
        held.contents = Contents::Whole(tensors);
        cx.links.push(id.publisher, &Frame::Holds { serial: id.serial, holds: true });
        fetchers.into_iter().for_each(|op| held.hand_to(op, id, cx));
    }
}

impl Held {
    fn hand_to(&mut self, op: OpId, id: VersionId, cx: &mut Common) {
        let lease = self.lease(id).expect("it is whole");
        cx.ops.finish(op, Outcome::ok(Goods::Version(lease.into())));
        // The version is wanted again, so a withdrawal has nothing to wait for.
        self.withdrawers.drain(..).for_each(|op| cx.ops.finish(op, Ok(())));
    }
}
