//! Versions: tensors that some ranks publish in shards, and that any rank fetches in any others.
//!
//! The lowest publisher is the version's *coordinator*. It gathers the others' parts in its
//! [`directory`], and tells each fetcher the sharding and some relays. The fetcher then asks those
//! and the publishers for chunks ([`download`]), which they [`serve`] from their [`holdings`].

mod directory;
mod download;
mod fetch;
mod holdings;
mod mail;
mod names;
mod publish;
mod request;
mod serve;
mod unpublished;

use std::{collections::BTreeMap, time::Duration};

use smol_str::SmolStr;

use crate::{
    Error, HeldVersion, Rank, Tensor, TensorSet, Waiting,
    protocol::{
        Context, Map, OpId,
        transfer::Notice,
        wire::{
            frame::{Frame, Violation},
            versions::{ChunkId, Holder, HoldingId, Refusal, VersionFrame, Wanted},
        },
    },
};
use directory::{Directory, Part, Query};
use fetch::{Fetch, State};
use holdings::{Holdings, Role, Series};
use mail::{Letter, Mail};
use names::Names;
pub(crate) use publish::{Base, PublishRequest};
pub(crate) use request::FetchRequest;
use serve::{Request, Server};

#[derive(Default)]
pub(crate) struct Versions {
    names: Names,
    directory: Directory,
    series: Map<SmolStr, Series>,
    /// For each name, the highest version of which each coordinator waits for a part from us.
    awaited: Map<SmolStr, Map<Rank, u64>>,
    holdings: Holdings,
    withdrawing: Vec<HoldingId>,
    server: Server,
    /// A fetch has the number of the holding that it fills.
    fetches: BTreeMap<HoldingId, Fetch>,
    mail: Mail,
    count: u64,
}

fn first_id(cx: &Context) -> HoldingId {
    (cx.links.roster.ours().incarnation >> 1) + 1
}

impl Versions {
    fn new_id(&mut self, cx: &Context) -> HoldingId {
        let id = first_id(cx) + self.count;
        self.count += 1;
        id
    }

    /// With `expects_arrivals`, it waits for a publisher even when every peer has gone.
    pub fn fetch(
        &mut self,
        op: OpId,
        name: SmolStr,
        request: FetchRequest,
        tensors: Option<TensorSet>,
        expects_arrivals: bool,
        cx: &mut Context,
    ) -> HoldingId {
        let id = self.new_id(cx);
        self.fetches
            .insert(id, Fetch::new(op, name, request, tensors, State::Asking { expects_arrivals }));
        self.ask(id, None, cx);
        self.settle(cx);
        id
    }

    /// Has `op` finish when a version that `coordinator` coordinates exists, or never will.
    pub fn probe(
        &mut self,
        op: OpId,
        name: SmolStr,
        version: u64,
        coordinator: Rank,
        cx: &mut Context,
    ) -> HoldingId {
        let id = self.new_id(cx);
        let request = FetchRequest { wanted: Wanted::Exactly(version), ..FetchRequest::default() };
        self.fetches.insert(id, Fetch::new(op, name, request, None, State::Probing));
        self.ask(id, Some(coordinator), cx);
        self.settle(cx);
        id
    }

    /// Ends a fetch, or the holding that it has left for its caller.
    pub fn give_up(&mut self, id: HoldingId, cx: &mut Context) {
        self.fail_fetch(id, Error::Closed, cx);
        self.release(id, cx);
    }

    pub fn handle(
        &mut self,
        peer: Rank,
        frame: VersionFrame,
        tail: &[u8],
        cx: &mut Context,
    ) -> Result<(), Violation> {
        // Our `Closing` is the answer to everything.
        if cx.is_closing {
            return Ok(());
        }
        let handled = self.dispatch(peer, frame, tail, None, cx);
        self.settle(cx);
        handled
    }

    fn dispatch(
        &mut self,
        peer: Rank,
        frame: VersionFrame,
        tail: &[u8],
        chunk: Option<Tensor>,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let (holder, mail) = (|holding| Holder { rank: peer, holding }, &mut self.mail);
        match frame {
            // What others say of us is no news.
            VersionFrame::Publishes { coordinator, .. } if coordinator == cx.me => {}
            VersionFrame::Publishes { name, coordinator } => {
                self.names.handle_publishes(coordinator, name, cx);
                self.ask_all(cx);
            }
            VersionFrame::PublisherLost { name, publisher, incarnation } => {
                self.names.handle_publisher_lost(name, publisher, incarnation, cx);
                self.ask_all(cx);
            }
            VersionFrame::Unheard { holding } => self.handle_unheard(peer, holding, cx),
            VersionFrame::FounderLost { holding, rank } => {
                self.handle_founder_lost(holding, rank, cx)
            }

            VersionFrame::Part { name, version, ranks, holding } => {
                self.names.announce(&name, cx);
                let part = Part { name, version, ranks, publisher: holder(holding), shards: tail };
                self.directory.handle_part(part, mail, cx)?;
                self.ask_all(cx);
            }
            VersionFrame::Disagrees { name, version, coordinator } => {
                self.directory.handle_disagreement(peer, &name, version, coordinator, mail, cx);
            }
            VersionFrame::Fetch { holding, name, wanted, is_probe } => {
                self.directory.handle_query(
                    name,
                    Query { asker: holder(holding), wanted, is_probe },
                    mail,
                    cx,
                );
            }
            VersionFrame::Join { holding, version } => {
                self.directory.handle_join(holder(holding), version, tail, mail, cx)
            }
            VersionFrame::Whole { holding } => {
                self.directory.handle_whole(holder(holding), mail, cx)
            }
            VersionFrame::Leave { holding } => {
                self.directory.handle_leave(holder(holding), mail, cx)
            }

            VersionFrame::Found { holding, version, publishers } => {
                self.handle_found(peer, holding, version, &publishers, tail, cx)?
            }
            VersionFrame::Relays { holding, relays } => {
                self.handle_relays(peer, holding, &relays, tail, cx)?
            }
            VersionFrame::Awaits { name, version } => self.handle_awaits(peer, name, version, cx),
            VersionFrame::Settled { holding } => self.handle_settled(peer, holding, cx),
            VersionFrame::Release { holding } => self.handle_release(peer, holding),

            VersionFrame::Want { fetch, number, holding, .. }
                if holding.wrapping_sub(first_id(cx)) >= self.count =>
            {
                let headers = Err(Refusal::Replaced);
                mail.send(peer, VersionFrame::Chunk { fetch, number, headers }, cx);
            }
            VersionFrame::Want { fetch, number, holding, pieces, is_delta } => {
                let id = ChunkId { reader: holder(fetch), number };
                self.server.handle_want(Request::new(id, holding, pieces, is_delta)?)?;
            }
            VersionFrame::Cancel { fetch, number } => {
                self.server.handle_cancel(ChunkId { reader: holder(fetch), number }, cx);
            }
            VersionFrame::Chunk { fetch: id, number, headers } => {
                if let Some(Fetch { state: State::Downloading(download), .. }) =
                    self.fetches.get_mut(&id)
                {
                    let answer = download::Answer { peer, number, headers, bytes: chunk };
                    download.handle_chunk(answer, &self.holdings[&id], mail, cx)?;
                    self.advance_fetch(id, cx);
                }
            }
        }
        Ok(())
    }

    /// Lets our roles answer each other until none has more to say.
    fn settle(&mut self, cx: &mut Context) {
        loop {
            self.server.advance(&self.holdings, &mut self.mail, cx);
            self.finish_withdrawals(cx);
            let Some(Letter { frame, tail, chunk }) = self.mail.pop() else { return };
            self.dispatch(cx.me, frame, &tail, chunk, cx).expect("we keep to the protocol");
        }
    }

    pub fn handle_notice(&mut self, id: ChunkId, notice: Notice, cx: &mut Context) {
        self.server.handle_notice(id, &notice, &mut self.mail, cx);
        let ChunkId { reader: Holder { rank, holding }, number } = id;
        if rank == cx.me {
            if let Some(Fetch { state: State::Downloading(download), .. }) =
                self.fetches.get_mut(&holding)
            {
                let filled = self.holdings.get_mut(&holding).expect("a download has a holding");
                download.handle_notice(number, notice, filled, &mut self.mail, cx);
            }
            self.advance_fetch(holding, cx);
        }
        self.settle(cx);
    }

    /// The peer is closing or lost, so it will neither coordinate, nor serve, nor finish a fetch.
    pub fn handle_departure(&mut self, peer: Rank, error: &Error, cx: &mut Context) {
        self.names.handle_departure(peer, error, cx);
        self.directory.handle_departure(peer, &mut self.mail, cx);
        self.server.handle_departure(peer, &mut self.mail, cx);
        self.lose_coordinator(peer, cx);
        self.leave_peer(peer, error, cx);
        self.settle(cx);
    }

    pub fn tick(&mut self, elapsed: Duration, cx: &mut Context) {
        self.server.tick(elapsed, &self.holdings, &mut self.mail, cx);
        self.ask_for_losses(elapsed, cx);
        for id in Vec::from_iter(self.fetches.keys().copied()) {
            if let Some(Fetch { state: State::Downloading(download), .. }) =
                self.fetches.get_mut(&id)
            {
                download.tick(elapsed, &mut self.mail, cx);
                self.advance_fetch(id, cx);
            }
        }
        self.settle(cx);
    }

    pub fn has_readers(&self, id: HoldingId) -> bool {
        self.server.has_readers(id)
    }

    /// Whether every new member must be told of our names.
    pub fn is_coordinator(&self) -> bool {
        self.directory.names().next().is_some()
    }

    /// What a new peer must be told.
    pub fn frames(&self, peer: Rank, cx: &Context) -> impl Iterator<Item = Frame> {
        let coordinator = cx.me;
        let announce = move |name: &SmolStr| {
            Frame::Version(VersionFrame::Publishes { name: name.clone(), coordinator })
        };
        self.directory.names().map(announce).chain(self.names.reports(peer))
    }

    /// The caller has a new peer, which may go on where a lost publisher has left off.
    pub fn handle_arrival(&mut self, peer: Rank) {
        self.names.handle_arrival(peer);
    }

    pub fn handle_connect(&mut self, peer: Rank) {
        self.names.handle_connect(peer);
    }

    pub fn note_departure_read(&mut self, peer: Rank) {
        self.names.note_departure_read(peer);
    }

    /// Forgets which parts a lost peer has waited for.
    pub fn forget(&mut self, peer: Rank) {
        self.awaited.retain(|_, coordinators| {
            coordinators.remove(&peer);
            !coordinators.is_empty()
        });
    }

    /// A new process has the peer's rank.
    pub fn renew(&mut self, peer: Rank, cx: &mut Context) {
        self.names.forget(peer);
        self.republish(peer, cx);
    }

    pub fn waits(&self) -> impl Iterator<Item = Waiting> {
        self.fetches.values().map(Fetch::waiting)
    }

    pub fn held(&self) -> impl Iterator<Item = HeldVersion> {
        self.holdings.values().map(|holding| HeldVersion {
            name: holding.name.to_string(),
            number: holding.version,
            is_published: matches!(holding.role, Role::Publisher { .. }),
            bytes: holding.store.byte_len() as u64,
        })
    }

    pub fn close(&mut self, cx: &mut Context) {
        for id in Vec::from_iter(self.fetches.keys().copied()) {
            self.fail_fetch(id, Error::Closed, cx);
        }
        for id in Vec::from_iter(self.holdings.keys().copied()) {
            self.drop_holding(id, cx);
        }
        self.series.values_mut().for_each(|series| series.base = None);
        (self.server, self.mail) = Default::default();
        self.directory.close();
    }
}
