//! A fetch, from its call to its result.

use std::{collections::BTreeSet, mem, sync::atomic::Ordering::Relaxed, time::Duration};

use smol_str::SmolStr;

use super::{
    Versions,
    download::Download,
    holdings::{Holding, Role},
    request::{FetchRequest, Placement},
};
use crate::{
    Error, Loss, OperationKind, Rank, Result, TensorSet, Waiting,
    inert::inert,
    limits,
    protocol::{
        Context, Lease, OpId, Outcome, Returned,
        jobs::JobHandle,
        share::plan::{schedule::Schedule, sharding::Sharding},
        wire::{
            frame::{TransferId, Violation},
            versions::{ChunkId, Holder, HoldingId, Unavailable, VersionFrame, Wanted},
        },
    },
    stats::Progress,
    tensor::{Task, shard::Store},
};

pub(super) struct Fetch {
    op: OpId,
    name: SmolStr,
    request: FetchRequest,
    /// The caller's own.
    tensors: Option<TensorSet>,
    new: TensorSet,
    /// Whom it has asked, once anybody has announced the name.
    pub coordinator: Option<Rank>,
    /// Until then, the time since it last asked who is lost.
    pub unheard_for: Duration,
    /// The coordinator's.
    incarnation: u64,
    pub state: State,
}

pub(super) enum State {
    /// With whether a publisher may yet join, even when every peer has gone.
    Asking {
        expects_arrivals: bool,
    },
    /// It only waits for its version to exist.
    Probing,
    /// Waiting for callers' streams. Until they have passed, nobody is told to wait for us.
    Ordering(Download, JobHandle),
    /// Waiting to hear of relays.
    Joining(Download),
    Downloading(Download),
    /// All has come, and a job looks at the destinations that may share memory.
    Comparing(JobHandle),
}

impl Fetch {
    pub fn new(
        op: OpId,
        name: SmolStr,
        request: FetchRequest,
        tensors: Option<TensorSet>,
        state: State,
    ) -> Self {
        Self {
            op,
            name,
            request,
            tensors,
            new: TensorSet::new(),
            coordinator: None,
            unheard_for: Duration::ZERO,
            incarnation: 0,
            state,
        }
    }

    pub fn waiting(&self) -> Waiting {
        let (peers, progress) = match &self.state {
            State::Downloading(it) => (BTreeSet::from_iter(it.sources()), it.progress()),
            _ => (BTreeSet::from_iter(self.coordinator), Progress::default()),
        };
        let is_probe = matches!(self.state, State::Probing);
        let operation = if is_probe { OperationKind::Publish } else { OperationKind::Fetch };
        Waiting::new(self.op, operation, peers).under(&self.name, None).with(progress)
    }

    fn error_for(&self, why: Unavailable, coordinator: Rank, cx: &mut Context) -> Error {
        match why {
            Unavailable::Gone => {
                let version =
                    if let Wanted::Exactly(version) = self.request.wanted { version } else { 0 };
                Error::NoSuchVersion {
                    publisher: coordinator,
                    name: self.name.to_string(),
                    version,
                }
            }
            Unavailable::Lost(peer) => cx.check_reachable(peer).err().unwrap_or_else(|| {
                let why = format!("rank {coordinator} lost it before it had published its part");
                Error::lost(peer, Loss::Disconnected(why))
            }),
            Unavailable::Inconsistent(why) => Error::Sharding(inert(&why)),
        }
    }
}

/// Jobs that concern a whole fetch are known as its chunk 0.
fn job_id(holding: HoldingId, cx: &Context) -> TransferId {
    TransferId::Chunk(ChunkId { reader: Holder { rank: cx.me, holding }, number: 0 })
}

impl Versions {
    /// Sends the fetches that have asked nobody, or a rank that their name has since left.
    pub(super) fn ask_all(&mut self, cx: &mut Context) {
        let mut due = Vec::new();
        for (&id, fetch) in
            self.fetches.iter().filter(|(_, it)| matches!(it.state, State::Asking { .. }))
        {
            match (fetch.coordinator, self.names.coordinator(&fetch.name)) {
                (None, _) => due.push(id),
                (Some(asked), Some(current)) if asked != current => {
                    self.mail.send(asked, VersionFrame::Leave { holding: id }, cx);
                    due.push(id);
                }
                (Some(_), _) => {}
            }
        }
        for id in due {
            self.ask(id, None, cx);
        }
    }

    /// Asks the name's coordinator, unless another is given.
    pub(super) fn ask(&mut self, id: HoldingId, coordinator: Option<Rank>, cx: &mut Context) {
        let fetch = self.fetches.get_mut(&id).expect("it has yet to ask");
        let expects_arrivals = matches!(fetch.state, State::Asking { expects_arrivals: true });
        if coordinator.is_none()
            && !expects_arrivals
            && let Err(error) = self.names.check_expected(&fetch.name)
        {
            return self.fail_fetch(id, error, cx);
        }
        if coordinator.is_none() && self.names.awaits_successor(&fetch.name, expects_arrivals) {
            fetch.coordinator = None;
            return;
        }
        let Some(coordinator) = coordinator.or_else(|| self.names.coordinator(&fetch.name)) else {
            if let Err(error) = self.names.listen(cx)
                && !expects_arrivals
            {
                self.fail_fetch(id, error, cx);
            }
            return;
        };
        if let Err(error) = cx.check_reachable(coordinator) {
            return self.fail_fetch(id, error, cx);
        }
        fetch.coordinator = Some(coordinator);
        fetch.incarnation = cx.links.roster.member(coordinator).incarnation;
        let (name, wanted) = (fetch.name.clone(), fetch.request.wanted_from(coordinator, cx));
        let is_probe = matches!(fetch.state, State::Probing);
        self.mail.send(
            coordinator,
            VersionFrame::Fetch { holding: id, name, wanted, is_probe },
            cx,
        );
    }

    pub(super) fn handle_found(
        &mut self,
        coordinator: Rank,
        id: HoldingId,
        version: Result<u64, Unavailable>,
        publishers: &[Rank],
        sharding: &[u8],
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let Some(fetch) = self.fetches.get(&id).filter(|it| it.coordinator == Some(coordinator))
        else {
            return Ok(());
        };
        let started = match (version, &fetch.state) {
            (Err(why), State::Asking { .. } | State::Probing) => {
                Err(fetch.error_for(why, coordinator, cx))
            }
            (Ok(version), State::Asking { .. }) => {
                let sharding = Sharding::decode(sharding)?.renumbered(publishers)?;
                self.start_download(id, version, sharding, cx)
            }
            (Ok(_), State::Probing) => {
                cx.ops.finish(fetch.op, Ok(()));
                self.fetches.remove(&id);
                Ok(())
            }
            // It has asked twice, as its name moved away and back.
            _ => Ok(()),
        };
        if let Err(error) = started {
            self.fail_fetch(id, error, cx);
        }
        Ok(())
    }

    fn start_download(
        &mut self,
        id: HoldingId,
        version: u64,
        sharding: Sharding,
        cx: &mut Context,
    ) -> Result<()> {
        Error::check_limit(self.holdings.len() + 1, limits::EXPOSURES, "versions")?;
        let fetch = &self.fetches[&id];
        let (name, coordinator) = (fetch.name.clone(), fetch.coordinator.expect("it has answered"));
        let Placement { store, needs, offered, new } =
            fetch.request.place(fetch.tensors.as_ref(), &sharding, coordinator, &cx.pool)?;
        if fetch.tensors.is_some() {
            self.make_room(&name, version, &store, cx)?;
        }
        let fetch = self.fetches.get_mut(&id).expect("just found");
        let is_delta = fetch.tensors.is_some()
            && sharding.base.is_some()
            && fetch.request.base == sharding.base;
        let schedule = Schedule::new(sharding, needs, is_delta, &cx.links.roster).offering(offered);
        let download = Download::new(
            Holder { rank: cx.me, holding: id },
            schedule,
            fetch.request.is_written.clone(),
        );
        let fences = store.fences();
        fetch.new = new;
        self.holdings
            .insert(id, Holding::new(name, version, coordinator, store.into(), Role::Fetching));
        if fences.is_empty() {
            return self.join(id, download, cx);
        }
        let job = cx.transfers.start_job(job_id(id, cx), Task::waiting_for(fences));
        fetch.state = State::Ordering(download, job);
        Ok(())
    }

    /// Withdraws the versions of `name` that are served from memory that `store` is about to fill.
    fn make_room(
        &mut self,
        name: &str,
        version: u64,
        store: &Store,
        cx: &mut Context,
    ) -> Result<()> {
        let mut displaced = Vec::new();
        for (&id, holding) in self.holdings.iter().filter(|(_, it)| it.name == name) {
            let mut shared = store.shared_with(&holding.store);
            let (clash, why) = match (holding.role, holding.version == version) {
                (Role::Fetching, true) => continue,
                (Role::Fetching, false) => (shared.next(), "is being filled with another version"),
                (Role::Publisher { .. }, true) => {
                    let clash = shared.find(|(_, is_the_same)| !is_the_same);
                    (clash, "shares memory with the version, which this rank publishes")
                }
                (Role::Publisher { .. } | Role::Relay, _) => {
                    displaced.extend(shared.next().map(|_| id));
                    continue;
                }
            };
            if let Some((name, _)) = clash {
                return Err(Error::Invalid(format!("the destination {name:?} {why}")));
            }
        }
        for id in displaced {
            self.drop_holding(id, cx);
        }
        Ok(())
    }

    fn join(&mut self, id: HoldingId, download: Download, cx: &mut Context) -> Result<()> {
        let Holding { coordinator, version, .. } = self.holdings[&id];
        let offer = download.schedule.encode_offer();
        Error::check_limit(offer.len(), limits::MANIFEST, "bytes of names and shapes in a set")?;
        cx.check_reachable(coordinator)?;
        self.mail.send_with_tail(
            coordinator,
            VersionFrame::Join { holding: id, version },
            &offer,
            cx,
        );
        self.fetches.get_mut(&id).expect("it has a holding").state = State::Joining(download);
        Ok(())
    }

    pub(super) fn handle_relays(
        &mut self,
        coordinator: Rank,
        id: HoldingId,
        relays: &[Holder],
        offers: &[u8],
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let Some(fetch) =
            self.fetches.get_mut(&id).filter(|it| it.coordinator == Some(coordinator))
        else {
            return Ok(());
        };
        let State::Joining(download) = &mut fetch.state else { return Err("relays came unasked") };
        download.schedule.add_relays(relays, offers, &cx.links.roster)?;
        if let State::Joining(download) = mem::replace(&mut fetch.state, State::Probing) {
            fetch.state = State::Downloading(download);
        }
        self.advance_fetch(id, cx);
        Ok(())
    }

    /// Takes a fetch as far as it can go for now.
    pub(super) fn advance_fetch(&mut self, id: HoldingId, cx: &mut Context) {
        if let Err(error) = self.try_advance(id, cx) {
            self.fail_fetch(id, error, cx);
        }
    }

    fn try_advance(&mut self, id: HoldingId, cx: &mut Context) -> Result<()> {
        let Some(fetch) = self.fetches.get_mut(&id) else { return Ok(()) };
        match &mut fetch.state {
            State::Asking { .. } | State::Probing | State::Joining(_) => {}
            State::Ordering(_, job) => {
                if job.result().cloned().transpose()?.is_some()
                    && let State::Ordering(download, _) =
                        mem::replace(&mut fetch.state, State::Probing)
                {
                    self.join(id, download, cx)?;
                }
            }
            State::Downloading(download) => {
                if download.advance(&mut self.mail, cx)? {
                    match self.holdings[&id].store.overlap_check() {
                        Some(task) => {
                            fetch.state =
                                State::Comparing(cx.transfers.start_job(job_id(id, cx), task))
                        }
                        None => self.deliver(id, cx),
                    }
                }
            }
            State::Comparing(job) => {
                if job.result().cloned().transpose()?.is_some() {
                    self.deliver(id, cx);
                }
            }
        }
        Ok(())
    }

    fn deliver(&mut self, id: HoldingId, cx: &mut Context) {
        let Fetch { op, tensors, new, incarnation, .. } =
            self.fetches.remove(&id).expect("it has just ended");
        let holding = self.holdings.get_mut(&id).expect("it has filled one");
        holding.role = Role::Relay;
        self.mail.send(holding.coordinator, VersionFrame::Whole { holding: id }, cx);
        let tensors = tensors.into_iter().flatten().chain(new).collect();
        let lease = Lease {
            holding: id,
            version: holding.version,
            publisher: holding.coordinator,
            incarnation,
            tensors,
        };
        cx.ops.finish(op, Outcome::ok(Returned::Version(lease.into())));
    }

    pub(super) fn fail_fetch(&mut self, id: HoldingId, error: Error, cx: &mut Context) {
        let Some(Fetch { op, name, request, tensors, coordinator, state, .. }) =
            self.fetches.remove(&id)
        else {
            return;
        };
        if matches!(error, Error::PeerLost { .. }) {
            self.names.note_failure(&name);
        }
        match state {
            State::Downloading(download) => download.cancel(&mut self.mail, cx),
            other => drop(other),
        }
        if self.holdings.contains_key(&id) {
            self.drop_holding(id, cx);
        } else if let Some(coordinator) = coordinator {
            self.mail.send(coordinator, VersionFrame::Leave { holding: id }, cx);
        }
        let returned = match tensors {
            Some(tensors) if request.is_written.load(Relaxed) => {
                Returned::Incomplete(tensors.into())
            }
            untouched => untouched.into(),
        };
        cx.ops.finish(op, Outcome::failed(error, returned));
    }

    /// The peer will neither answer nor serve.
    pub(super) fn leave_peer(&mut self, peer: Rank, error: &Error, cx: &mut Context) {
        for id in Vec::from_iter(self.fetches.keys().copied()) {
            let Fetch { coordinator, state, .. } = self.fetches.get_mut(&id).expect("just listed");
            match state {
                State::Downloading(download) => {
                    download.handle_departure(peer, error, &mut self.mail, cx);
                    self.advance_fetch(id, cx);
                }
                State::Comparing(_) => {}
                _ if *coordinator == Some(peer) => self.fail_fetch(id, error.clone(), cx),
                _ => {}
            }
        }
        // Those that know of no publisher may have been listening to it.
        self.ask_all(cx);
    }
}
