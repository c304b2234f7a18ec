//! The fetcher's side of a version.

use std::sync::Weak;

use smol_str::SmolStr;

use super::{Contents, LocalVersion, Versions, publishers};
use crate::{
    Error, OperationKind, Rank, Waiting,
    protocol::{
        Context, OpId, Outcome, Returned,
        share::plan::check_stripes,
        wire::{
            frame::{Frame, TransferId, VersionId, VersionInfo, Violation},
            manifest::Manifest,
        },
    },
    tensor::Payload,
};

/// Nobody knows how long the pipeline behind a fetcher will grow, so each passes on little at a
/// time.
const CHUNK: usize = 256 << 10;

/// A fetch that has yet to be lent its version.
pub(super) struct PendingFetch {
    pub op: OpId,
    pub name: SmolStr,
    version: Option<u64>,
    /// Whom it has asked, once anybody has announced the name.
    pub publisher: Option<Rank>,
    /// Whether a publisher may yet join, even when every peer has gone.
    expects_arrivals: bool,
}

impl Versions {
    pub fn fetch(
        &mut self,
        op: OpId,
        name: SmolStr,
        version: Option<u64>,
        expects_arrivals: bool,
        cx: &mut Context,
    ) {
        self.count += 1;
        self.asking.insert(
            self.count,
            PendingFetch { op, name, version, publisher: None, expects_arrivals },
        );
        self.ask(self.count, cx);
    }

    /// Whether a version may be lent to us at any moment.
    pub fn is_asking(&self) -> bool {
        !self.asking.is_empty()
    }

    pub fn waits(&self, cx: &Context) -> impl Iterator<Item = Waiting> {
        let asking = self.asking.values().map(|asking| {
            Waiting::new(OperationKind::Fetch, asking.publisher).under(&asking.name, None)
        });
        let arriving = self.local.iter().filter_map(|(&id, local)| {
            let Contents::Arriving { fetchers, .. } = &local.contents else { return None };
            let sources = cx.transfers.partners(TransferId::Version(id));
            Some(vec![Waiting::new(OperationKind::Fetch, sources); fetchers.len()])
        });
        asking.chain(arriving.flatten())
    }

    fn ask(&mut self, number: u64, cx: &mut Context) {
        let asking = self.asking.get_mut(&number).expect("it has yet to ask");
        let op = asking.op;
        let name = asking.name.clone();
        let version = asking.version;
        let publisher = match self.publishers.get(&name) {
            Some(publisher) => publisher.check(cx),
            None => match publishers::listen(cx) {
                Err(error) if !asking.expects_arrivals => Err(error),
                _ => return,
            },
        };
        asking.publisher = publisher.as_ref().ok().copied();
        match publisher {
            Ok(rank) if rank == cx.me => self.handle_fetch(rank, number, name, version, cx),
            Ok(rank) => cx.links.push(rank, &Frame::Fetch { number, name, version }),
            Err(error) => {
                self.asking.remove(&number);
                cx.ops.finish(op, error);
            }
        }
    }

    /// Sends the `chosen` among the fetches that have asked nobody.
    pub(super) fn ask_all(&mut self, chosen: impl Fn(&PendingFetch) -> bool, cx: &mut Context) {
        let unasked = self.asking.iter().filter(|(_, a)| a.publisher.is_none() && chosen(a));
        for number in Vec::from_iter(unasked.map(|(&number, _)| number)) {
            self.ask(number, cx);
        }
    }

    pub fn handle_fetch_reply(
        &mut self,
        publisher: Rank,
        number: u64,
        info: Option<VersionInfo>,
        manifest: &[u8],
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let Some(info) = info else {
            if let Some(PendingFetch { op, name, version, .. }) = self.asking.remove(&number) {
                let name = name.into();
                let version = version.unwrap_or_default();
                cx.ops.finish(op, Error::NoSuchVersion { publisher, name, version });
            }
            return Ok(());
        };
        let id = VersionId { publisher, serial: info.serial };
        let manifest =
            if self.local.contains_key(&id) { None } else { Some(Manifest::decode(manifest)?) };
        if let Some(manifest) = &manifest {
            check_stripes(&info.stripes, manifest.byte_len())?;
        }
        // Our last copy may still be being read. The fetch then asks again when that has gone.
        let op = if manifest.is_some() && cx.transfers.contains(TransferId::Version(id)) {
            self.asking.entry(number).and_modify(|asking| asking.publisher = None);
            None
        } else {
            self.asking.remove(&number).map(|asking| asking.op)
        };
        if let (Some(op), Some(manifest)) = (op, manifest)
            && let Err(error) = self.start_fetching(id, info, manifest, cx)
        {
            cx.ops.finish(op, error);
        }
        let holds = match self.local.get_mut(&id) {
            None => false,
            Some(LocalVersion { contents: Contents::Arriving { fetchers, .. }, .. }) => {
                if let Some(op) = op {
                    fetchers.push(op);
                }
                return Ok(());
            }
            Some(local) => {
                if let Some(op) = op {
                    local.hand_to(op, id, cx);
                }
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
        info: VersionInfo,
        manifest: Manifest,
        cx: &mut Context,
    ) -> Result<(), Error> {
        let transfer = TransferId::Version(id);
        let payload = Payload::sink(manifest.allocate(&cx.pool)?);
        cx.transfers.expect(transfer, payload, CHUNK, &mut cx.links);
        cx.transfers.fetch_striped(transfer, info.stripes, id.publisher, &mut cx.links);
        let contents = Contents::Arriving { names: manifest.into_names(), fetchers: Vec::new() };
        let version = LocalVersion {
            version: info.version,
            digest: info.digest,
            contents,
            leases: Weak::new(),
            withdrawers: Vec::new(),
            publication: None,
        };
        self.local.insert(id, version);
        Ok(())
    }

    /// Gives a version to those who wait for it, if it has just become whole.
    pub(super) fn deliver(&mut self, id: VersionId, cx: &mut Context) {
        let Some(local) = self.local.get_mut(&id) else { return };
        let Contents::Arriving { names, fetchers } = &mut local.contents else { return };
        let tensors = match cx.transfers.filled(TransferId::Version(id)).map(Payload::freeze) {
            None => return,
            Some(Err(error)) => return self.drop_version(id, error, cx),
            Some(Ok(tensors)) => names.drain(..).zip(tensors.iter().cloned()).collect(),
        };
        let fetchers = std::mem::take(fetchers);
        local.contents = Contents::Whole(tensors);
        cx.links.push(id.publisher, &Frame::Holds { serial: id.serial, holds: true });
        for op in fetchers {
            local.hand_to(op, id, cx);
        }
    }
}

impl LocalVersion {
    fn hand_to(&mut self, op: OpId, id: VersionId, cx: &mut Context) {
        let lease = self.lease(id).expect("it is whole");
        cx.ops.finish(op, Outcome::ok(Returned::Version(lease.into())));
        // The version is wanted again, so a withdrawal has nothing to wait for.
        for op in self.withdrawers.drain(..) {
            cx.ops.finish(op, Ok(()));
        }
    }
}
