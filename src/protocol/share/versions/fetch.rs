//! The fetcher's side of a version.

use std::sync::Weak;

use smol_str::SmolStr;

use super::{Contents, LocalVersion, Versions, publishers};
use crate::{
    Error, OperationKind, Rank, Tensor, Waiting,
    protocol::{
        Context, OpId, Outcome, Returned,
        ops::{filled::Destination, lease::Delivery},
        share::plan::check_stripes,
        wire::{
            frame::{Frame, TransferId, VersionId, VersionInfo, Violation},
            manifest::Manifest,
        },
    },
    tensor::{Overlaps, Payload},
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
    overlaps: Overlaps,
}

/// A fetch that has been told which version it gets. The tensors that it has brought are set aside
/// with its operation until they are used, so that a failure returns them.
pub(super) struct Fetcher {
    pub op: OpId,
    overlaps: Overlaps,
    /// Whether the version is coming into its tensors.
    is_in_place: bool,
}

impl Versions {
    pub fn fetch(
        &mut self,
        op: OpId,
        name: SmolStr,
        version: Option<u64>,
        expects_arrivals: bool,
        overlaps: Overlaps,
        cx: &mut Context,
    ) {
        self.count += 1;
        self.asking.insert(
            self.count,
            PendingFetch { op, name, version, publisher: None, expects_arrivals, overlaps },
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
        let mut fetcher = None;
        if manifest.is_some() && cx.transfers.contains(TransferId::Version(id)) {
            self.asking.entry(number).and_modify(|asking| asking.publisher = None);
        } else if let Some(PendingFetch { op, overlaps, .. }) = self.asking.remove(&number) {
            fetcher = Some(Fetcher { op, overlaps, is_in_place: false });
        }
        if let (Some(fetcher), Some(manifest)) = (&mut fetcher, manifest) {
            match fetcher.arrange(&manifest, publisher, cx) {
                Ok(tensors) => {
                    self.start_fetching(id, info, manifest, tensors, fetcher.is_in_place, cx);
                }
                Err(error) => cx.ops.finish(fetcher.op, error),
            }
        }
        let holds = match self.local.get_mut(&id) {
            None => false,
            Some(LocalVersion { contents: Contents::Arriving { fetchers, .. }, .. }) => {
                fetchers.extend(fetcher);
                return Ok(());
            }
            Some(local) => {
                if let Some(fetcher) = fetcher {
                    local.hand_to(fetcher, id, cx);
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
        tensors: Vec<Tensor>,
        is_in_place: bool,
        cx: &mut Context,
    ) {
        let transfer = TransferId::Version(id);
        cx.transfers.expect(transfer, Payload::sink(tensors), CHUNK, &mut cx.links);
        cx.transfers.fetch_striped(transfer, info.stripes, id.publisher, &mut cx.links);
        let contents = Contents::Arriving { names: manifest.into_names(), fetchers: Vec::new() };
        let version = LocalVersion {
            version: info.version,
            digest: info.digest,
            contents,
            is_in_place,
            leases: Weak::new(),
            withdrawers: Vec::new(),
            publication: None,
        };
        self.local.insert(id, version);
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
        for fetcher in fetchers {
            local.hand_to(fetcher, id, cx);
        }
    }
}

impl Fetcher {
    fn take_destination(&self, cx: &mut Context) -> Destination {
        Destination { tensors: cx.ops.take_set(self.op), is_exact: true, ..Default::default() }
    }

    /// The tensors for the version to come into: its own if it has brought any, or else new ones.
    fn arrange(
        &mut self,
        manifest: &Manifest,
        publisher: Rank,
        cx: &mut Context,
    ) -> Result<Vec<Tensor>, Error> {
        let mut destination = self.take_destination(cx);
        self.is_in_place = destination.tensors.is_some();
        let arranged = destination.arrange(manifest, publisher, &cx.pool);
        let tensors =
            arranged.inspect_err(|_| cx.ops.set_aside(self.op, destination.tensors.into()))?;
        // Other fetchers make their copies from these.
        let tags = manifest.iter().map(|(_, info)| info.tag());
        Ok(tensors.into_iter().zip(tags).map(|(tensor, tag)| tensor.with_tag(tag)).collect())
    }
}

impl LocalVersion {
    fn hand_to(&mut self, fetcher: Fetcher, id: VersionId, cx: &mut Context) {
        let mut lease = self.lease(id).expect("it is whole");
        let destination = fetcher.take_destination(cx);
        let Fetcher { op, overlaps, is_in_place } = fetcher;
        if is_in_place {
            lease.delivery = Delivery::Compare(overlaps);
        } else if destination.tensors.is_some() || self.is_in_place {
            lease.delivery = Delivery::Copy(Destination { overlaps, ..destination });
        }
        cx.ops.finish(op, Outcome::ok(Returned::Version(lease.into())));
        // The version is wanted again, so a withdrawal has nothing to wait for.
        for op in self.withdrawers.drain(..) {
            cx.ops.finish(op, Ok(()));
        }
    }
}
