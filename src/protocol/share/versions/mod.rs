//! Published versions: transfers that anyone can fetch, from anyone who holds them.
//!
//! A publisher tells every member which names it has. A fetcher asks it for a version, and is told
//! the manifest and a plan. Every version is a transfer of its own, so two can never mix. It is
//! served for as long as a [`Lease`] on it lives.

mod catalogue;
mod fetch;
mod publishers;

use std::sync::{Arc, Weak};

use smol_str::SmolStr;

use super::plan::swarm::Swarm;
use crate::{
    Error, Rank, Result, TensorSet, limits,
    protocol::{
        Context, Lease, Map, OpId,
        ops::lease::Delivery,
        transfer::Notice,
        wire::{
            frame::{Frame, TransferId, VersionId, VersionInfo},
            manifest::Manifest,
        },
    },
    tensor::Payload,
};
use catalogue::{Catalogue, Lookup, WaitingFetch};
use fetch::{Fetcher, PendingFetch};
use publishers::Publisher;

/// A version that we have, or are fetching.
struct LocalVersion {
    version: u64,
    digest: blake3::Hash,
    contents: Contents,
    /// Whether it is in the tensors that a fetcher brought, so that others need copies.
    is_in_place: bool,
    leases: Weak<()>,
    withdrawers: Vec<OpId>,
    /// If we are its publisher.
    publication: Option<Publication>,
}

enum Contents {
    Arriving { names: Vec<SmolStr>, fetchers: Vec<Fetcher> },
    Whole(TensorSet),
}

struct Publication {
    name: SmolStr,
    manifest: Vec<u8>,
    byte_len: usize,
    swarm: Swarm,
    /// Whether later versions have taken its place. It stays for the fetches that have started.
    is_superseded: bool,
}

#[derive(Default)]
pub(crate) struct Versions {
    local: Map<VersionId, LocalVersion>,
    catalogues: Map<SmolStr, Catalogue>,
    /// Who last announced each name.
    publishers: Map<SmolStr, Publisher>,
    asking: Map<u64, PendingFetch>,
    /// Numbers fetches and publications.
    count: u64,
}

impl LocalVersion {
    fn lease(&mut self, id: VersionId) -> Option<Lease> {
        let Contents::Whole(tensors) = &self.contents else { return None };
        let _hold = self.leases.upgrade().unwrap_or_default();
        self.leases = Arc::downgrade(&_hold);
        Some(Lease {
            id,
            version: self.version,
            digest: self.digest,
            tensors: tensors.clone(),
            delivery: Delivery::Done,
            _hold,
        })
    }
}

impl Versions {
    pub fn publish(
        &mut self,
        name: SmolStr,
        version: u64,
        tensors: &TensorSet,
        digest: blake3::Hash,
        cx: &mut Context,
    ) -> Result<Lease> {
        Error::check_limit(self.local.len() + 1, limits::EXPOSURES, "versions")?;
        let is_new = !self.catalogues.contains_key(&name);
        Error::check_limit(
            self.catalogues.len() + usize::from(is_new),
            limits::EXPOSURES,
            "names",
        )?;
        let manifest = Manifest::encode(tensors)?;
        let catalogue = self.catalogues.entry(name.clone()).or_default();
        if let Some(highest) = catalogue.highest.filter(|&highest| version <= highest) {
            return Err(Error::Invalid(format!(
                "version {version} of {name:?} is not above {highest}, the last"
            )));
        }
        self.count += 1;
        let serial = cx.links.roster.member(cx.me).incarnation.wrapping_add(self.count);
        catalogue.versions.insert(version, serial);
        catalogue.highest = Some(version);
        let waiting = std::mem::take(&mut catalogue.waiting);

        let id = VersionId { publisher: cx.me, serial };
        let payload = Payload::source(tensors.iter().map(|(_, tensor)| tensor.clone()).collect());
        let byte_len = payload.len();
        cx.transfers.hold(TransferId::Version(id), payload);
        let publication = Some(Publication {
            name: name.clone(),
            manifest,
            byte_len,
            swarm: Swarm::default(),
            is_superseded: false,
        });
        let local = LocalVersion {
            version,
            digest,
            contents: Contents::Whole(tensors.clone()),
            is_in_place: false,
            leases: Weak::new(),
            withdrawers: Vec::new(),
            publication,
        };
        let lease = self.local.entry(id).or_insert(local).lease(id).expect("it is whole");

        if self.publishers.get(&name).is_none_or(|publisher| publisher.rank != cx.me) {
            let roster = cx.links.roster.clone();
            for (peer, _) in roster.iter().filter(|(rank, _)| *rank != roster.me) {
                cx.links.push(peer, &Frame::Publishes { name: name.clone() });
            }
            self.handle_publishes(cx.me, name.clone(), cx);
        }
        for WaitingFetch { peer, number, version } in waiting {
            self.handle_fetch(peer, number, name.clone(), version, cx);
        }
        Ok(lease)
    }

    /// What a new peer must be told.
    pub fn frames(&self) -> impl Iterator<Item = Frame> {
        self.catalogues.keys().map(|name| Frame::Publishes { name: name.clone() })
    }

    /// A fetch has come to its publisher, which may be the rank that made it.
    pub fn handle_fetch(
        &mut self,
        peer: Rank,
        number: u64,
        name: SmolStr,
        version: Option<u64>,
        cx: &mut Context,
    ) {
        let catalogue = self.catalogues.get_mut(&name);
        let serial = match catalogue.map(|catalogue| (catalogue.look_up(version), catalogue)) {
            // Our `Closing` is the answer.
            _ if cx.is_closing => return,
            Some((Lookup::Found(serial), _)) => Some(serial),
            Some((Lookup::NotYet, catalogue)) => {
                catalogue.waiting.push(WaitingFetch { peer, number, version });
                return;
            }
            Some((Lookup::Gone, _)) | None => None,
        };
        let found = serial.and_then(|serial| {
            Some((serial, self.local.get_mut(&VersionId { publisher: cx.me, serial })?))
        });
        let (info, manifest) = match found {
            Some((
                serial,
                LocalVersion { version, digest, publication: Some(publication), .. },
            )) => {
                let stripes = if peer == cx.me {
                    Vec::new()
                } else {
                    publication.swarm.plan(peer, publication.byte_len, &cx.links.roster)
                };
                let info = VersionInfo { serial, version: *version, digest: *digest, stripes };
                (Some(info), &publication.manifest[..])
            }
            _ => (None, &[][..]),
        };
        if peer == cx.me {
            self.handle_fetch_reply(peer, number, info, &[], cx).expect("we hold what we lend");
        } else {
            cx.links
                .open(peer)
                .push(&Frame::FetchReply { number, info }, |tail| tail.extend_from_slice(manifest));
        }
    }

    pub fn handle_cancel_fetch(&mut self, peer: Rank, number: u64, name: &str) {
        if let Some(catalogue) = self.catalogues.get_mut(name) {
            catalogue.waiting.retain(|waiting| waiting.peer != peer || waiting.number != number);
        }
    }

    pub fn handle_holds(&mut self, peer: Rank, serial: u64, holds: bool, cx: &mut Context) {
        let id = VersionId { publisher: cx.me, serial };
        if let Some(LocalVersion { publication: Some(publication), .. }) = self.local.get_mut(&id) {
            publication.swarm.update(peer, holds);
            self.drop_if_unused(id, cx);
        }
    }

    pub fn handle_notice(&mut self, id: VersionId, notice: Notice, cx: &mut Context) {
        match notice {
            Notice::Stranded { .. } => {
                let error = cx.blame(id.publisher, "withdrew the version");
                self.drop_version(id, error, cx);
            }
            Notice::Failed(error) => self.drop_version(id, *error, cx),
            Notice::Gone => self.ask_all(|_| true, cx),
            Notice::Progress | Notice::ReaderDone { .. } | Notice::Downloaded { .. } => {}
        }
        self.deliver(id, cx);
        self.drop_if_unused(id, cx);
    }

    /// The peer is closing or lost, so it will neither lend, nor serve, nor finish a fetch.
    pub fn handle_departure(&mut self, peer: Rank, error: &Error, cx: &mut Context) {
        for (_, asking) in self.asking.extract_if(|_, asking| asking.publisher == Some(peer)) {
            cx.ops.finish(asking.op, error.clone());
        }
        self.lose_publisher(peer, cx);
        for catalogue in self.catalogues.values_mut() {
            catalogue.waiting.retain(|waiting| waiting.peer != peer);
        }
        for id in Vec::from_iter(self.local.keys().copied().filter(|id| id.publisher == cx.me)) {
            self.handle_holds(peer, id.serial, false, cx);
        }
    }

    /// Holds a lease in its caller's place, until enough later ones of its name have come here too.
    pub fn detach(&mut self, lease: Lease, cx: &mut Context) {
        let publication = self.local.get(&lease.id).and_then(|local| local.publication.as_ref());
        let Some(Publication { name, .. }) = publication else {
            let (id, _) = lease.end();
            return self.drop_if_unused(id, cx);
        };
        let detached = &mut self.catalogues.get_mut(name).expect("names stay").detached;
        detached.insert(lease.version, lease);
        if detached.len() > limits::DETACHED_VERSIONS
            && let Some((_, oldest)) = detached.pop_first()
        {
            let (id, _) = oldest.end();
            if let Some(LocalVersion { publication: Some(publication), leases, .. }) =
                self.local.get_mut(&id)
                && leases.strong_count() == 0
            {
                publication.is_superseded = true;
                self.unlist(id, cx);
                self.drop_if_unused(id, cx);
            }
        }
    }

    /// A lease has been given up. If it was the last, `op` finishes once the version's readers
    /// have.
    pub fn withdraw(&mut self, id: VersionId, op: OpId, cx: &mut Context) {
        let Some(local) = self.local.get_mut(&id).filter(|local| local.leases.strong_count() == 0)
        else {
            return cx.ops.finish(op, Ok(()));
        };
        local.withdrawers.push(op);
        self.unlist(id, cx);
        self.drop_if_unused(id, cx);
    }

    /// Sees to it that no new fetcher is sent to us.
    fn unlist(&mut self, id: VersionId, cx: &mut Context) {
        match self.local.get(&id) {
            Some(LocalVersion { publication: Some(Publication { name, .. }), version, .. }) => {
                self.catalogues.get_mut(name).expect("names stay").versions.remove(version);
            }
            Some(_) => {
                cx.links.push(id.publisher, &Frame::Holds { serial: id.serial, holds: false })
            }
            None => {}
        }
    }

    /// Ends a version that has no lease, if nothing is left to wait for.
    pub fn drop_if_unused(&mut self, id: VersionId, cx: &mut Context) {
        let is_unleased = |local: &&LocalVersion| {
            local.leases.strong_count() == 0 && matches!(local.contents, Contents::Whole(_))
        };
        let Some(local) = self.local.get(&id).filter(is_unleased) else { return };
        let is_wanted = local.publication.as_ref().is_some_and(|p| p.swarm.are_fetching());
        let waits_for_readers = local.publication.as_ref().is_some_and(|p| p.is_superseded)
            || local.withdrawers.iter().any(|&op| !cx.ops.is_detached(op));
        if !waits_for_readers
            || (!is_wanted && cx.transfers.take_if_quiet(TransferId::Version(id)).is_some())
        {
            self.drop_version(id, Error::Closed, cx);
        }
    }

    /// Stops serving and fetching a version at once. Its fetchers get `error`.
    fn drop_version(&mut self, id: VersionId, error: Error, cx: &mut Context) {
        self.unlist(id, cx);
        let Some(LocalVersion { contents, withdrawers, .. }) = self.local.remove(&id) else {
            return;
        };
        cx.transfers.discard(TransferId::Version(id), &mut cx.links);
        if let Contents::Arriving { fetchers, .. } = contents {
            for fetcher in fetchers {
                cx.ops.finish(fetcher.op, error.clone());
            }
        }
        for op in withdrawers {
            cx.ops.finish(op, Ok(()));
        }
    }

    /// Clears away what callers have dropped without a word: fetches, and leases never collected.
    pub fn sweep(&mut self, cx: &mut Context) {
        let dropped =
            Vec::from_iter(self.asking.extract_if(|_, asking| cx.ops.is_detached(asking.op)));
        for (number, PendingFetch { op, name, publisher, .. }) in dropped {
            cx.ops.finish(op, Error::Closed);
            match publisher {
                Some(publisher) if publisher == cx.me => {
                    self.handle_cancel_fetch(publisher, number, &name)
                }
                Some(publisher) => cx.links.push(publisher, &Frame::CancelFetch { number, name }),
                None => {}
            }
        }
        for id in Vec::from_iter(self.local.keys().copied()) {
            self.drop_if_unused(id, cx);
        }
    }

    pub fn close(&mut self, cx: &mut Context) {
        for catalogue in self.catalogues.values_mut() {
            catalogue.detached.clear();
        }
        for (_, asking) in self.asking.drain() {
            cx.ops.finish(asking.op, Error::Closed);
        }
        for id in Vec::from_iter(self.local.keys().copied()) {
            self.drop_version(id, Error::Closed, cx);
        }
    }
}
