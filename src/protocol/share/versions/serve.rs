//! The holder's side of chunks, for publishers and relays alike.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::{
    holdings::{Holding, Holdings, Role},
    mail::Mail,
};
use crate::{
    Error, Rank, Tensor,
    protocol::{
        Context, Map,
        jobs::JobHandle,
        share::plan::schedule::{CHUNK_LEN, CHUNK_PIECES},
        transfer::Notice,
        wire::{
            frame::{TransferId, Violation},
            versions::{ChunkId, HoldingId, Refusal, VersionFrame},
        },
    },
    tensor::{
        Payload,
        shard::{Located, Lookup, Packed, Piece, PieceHeader, Store, pack_in_place},
    },
};

/// The bytes that are packed at once. Past this a reader still gets its share, so slow ones cannot
/// starve the others.
const MOST_PACKED: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Server {
    /// For pieces that have yet to come, or for room to pack them.
    waiting: Vec<Request>,
    serving: BTreeMap<ChunkId, Serving>,
    /// By reader, for those that have any.
    packed: Map<Rank, usize>,
    packed_in_all: usize,
}

pub(super) struct Request {
    id: ChunkId,
    holding: HoldingId,
    pieces: Vec<Piece>,
    len: usize,
    is_delta: bool,
    /// The first of the pieces.
    found: Vec<Located>,
    /// How many blocks the holding had when it last lacked the next.
    lacked_at: Option<usize>,
}

struct Serving {
    holding: HoldingId,
    /// The bytes that it has of the pool.
    packed: usize,
    /// Until it can be pulled.
    packing: Option<(JobHandle, Arc<OnceLock<Packed>>)>,
    /// Counted in ticks.
    age: Duration,
}

impl Request {
    pub fn new(
        id: ChunkId,
        holding: HoldingId,
        pieces: Vec<Piece>,
        is_delta: bool,
    ) -> Result<Self, Violation> {
        let len = pieces.iter().fold(0, |len: usize, piece| len.saturating_add(piece.byte_len()));
        if len == 0 || len > CHUNK_LEN || pieces.len() > CHUNK_PIECES {
            return Err("a bad chunk is wanted");
        }
        Ok(Self { id, holding, pieces, len, is_delta, found: Vec::new(), lacked_at: None })
    }

    /// Says whether the holding has all the pieces by now.
    fn find(&mut self, holding: &Holding) -> Result<bool, Refusal> {
        let blocks = Some(holding.store.block_count());
        if self.lacked_at == blocks && holding.role == Role::Fetching {
            return Ok(false);
        }
        match holding.store.look_up(&self.pieces, &mut self.found) {
            Lookup::Found => Ok(true),
            Lookup::NotYet if holding.role == Role::Fetching => {
                self.lacked_at = blocks;
                Ok(false)
            }
            Lookup::NotYet | Lookup::Never => Err(Refusal::Failed("lacks a piece".into())),
        }
    }
}

fn answer(id: ChunkId, headers: Result<Vec<PieceHeader>, Refusal>) -> VersionFrame {
    VersionFrame::Chunk { fetch: id.reader.holding, number: id.number, headers }
}

impl Server {
    pub fn handle_want(&mut self, request: Request) -> Result<(), Violation> {
        if self.serving.contains_key(&request.id) {
            return Err("a chunk is wanted twice");
        }
        self.waiting.push(request);
        Ok(())
    }

    /// Starts on each request that need not wait any longer.
    pub fn advance(&mut self, holdings: &Holdings, mail: &mut Mail, cx: &mut Context) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain_mut(|request| {
            let holding = holdings.get(&request.holding).filter(|holding| !holding.is_ending());
            let started = holding.ok_or(Refusal::Withdrawn).and_then(|holding| {
                Ok(request.find(holding)? && self.start(request, &holding.store, mail, cx)?)
            });
            let is_waiting = matches!(started, Ok(false));
            if let Err(refusal) = started {
                mail.send(request.id.reader.rank, answer(request.id, Err(refusal)), cx);
            }
            is_waiting
        });
        self.waiting = waiting;
    }

    /// Says whether there was room.
    fn start(
        &mut self,
        request: &mut Request,
        store: &Store,
        mail: &mut Mail,
        cx: &mut Context,
    ) -> Result<bool, Refusal> {
        let (id, reader) = (request.id, request.id.reader.rank);
        self.end(id, cx);
        let mut serving =
            Serving { holding: request.holding, packed: 0, packing: None, age: Duration::ZERO };
        if reader != cx.me
            && !request.is_delta
            && let Some((headers, payload)) = pack_in_place(&request.found)
        {
            offer(id, headers, payload, mail, cx);
        } else {
            let share = MOST_PACKED.div_ceil(self.packed.len().max(1));
            let has_its_share = self.packed.get(&reader).is_some_and(|&packed| packed >= share);
            if has_its_share && self.packed_in_all >= MOST_PACKED {
                return Ok(false);
            }
            let buffer = Tensor::scratch(&cx.pool, request.len);
            let buffer = buffer.map_err(|error| Refusal::Failed(error.to_string()))?;
            let found = std::mem::take(&mut request.found);
            let (task, result) = store.pack(&request.pieces, found, request.is_delta, buffer);
            serving.packing = Some((cx.transfers.start_job(TransferId::Chunk(id), task), result));
            serving.packed = request.len;
            *self.packed.entry(reader).or_default() += request.len;
            self.packed_in_all += request.len;
        }
        self.serving.insert(id, serving);
        Ok(true)
    }

    pub fn handle_notice(
        &mut self,
        id: ChunkId,
        notice: &Notice,
        mail: &mut Mail,
        cx: &mut Context,
    ) {
        let Some(serving) = self.serving.get_mut(&id) else { return };
        if matches!(notice, Notice::ReaderDone { .. } | Notice::Failed(_)) {
            return self.end(id, cx);
        }
        let Some((job, packed)) = serving.packing.take_if(|(job, _)| job.result().is_some()) else {
            return;
        };
        let refusal = match (job.result(), Arc::into_inner(packed).and_then(OnceLock::into_inner)) {
            (_, Some(Packed { headers, bytes })) if id.reader.rank == cx.me => {
                // It counts as packed until the reader cancels it.
                return mail.hand_over(answer(id, Ok(headers)), bytes);
            }
            (_, Some(Packed { headers, bytes })) => {
                return offer(id, headers, Payload::source(vec![bytes]), mail, cx);
            }
            (Some(Err(Error::Corrupt)), None) => Refusal::Changed,
            (Some(Err(error)), None) => Refusal::Failed(error.to_string()),
            (_, None) => unreachable!("a job that succeeds leaves its chunk"),
        };
        mail.send(id.reader.rank, answer(id, Err(refusal)), cx);
        self.end(id, cx);
    }

    pub fn handle_cancel(&mut self, id: ChunkId, cx: &mut Context) {
        self.waiting.retain(|request| request.id != id);
        self.end(id, cx);
    }

    /// Stops serving a chunk. A reader that has yet to finish pulling it is refused.
    fn end(&mut self, id: ChunkId, cx: &mut Context) {
        let Some(Serving { packed, .. }) = self.serving.remove(&id) else { return };
        cx.transfers.discard(TransferId::Chunk(id), &mut cx.links);
        self.packed_in_all -= packed;
        if let Some(for_reader) = self.packed.get_mut(&id.reader.rank) {
            *for_reader -= packed;
            if *for_reader == 0 {
                self.packed.remove(&id.reader.rank);
            }
        }
    }

    /// Stops serving the `chosen` chunks at once.
    fn refuse(
        &mut self,
        mut chosen: impl FnMut(ChunkId, &mut Serving, &mut Context) -> bool,
        mail: &mut Mail,
        cx: &mut Context,
    ) {
        let mut refused = Vec::new();
        for (&id, serving) in &mut self.serving {
            if chosen(id, serving, cx) {
                refused.push((id, serving.packing.is_some()));
            }
        }
        for (id, is_unanswered) in refused {
            if is_unanswered {
                mail.send(id.reader.rank, answer(id, Err(Refusal::Withdrawn)), cx);
            }
            self.end(id, cx);
        }
    }

    /// Lets go of a holding that has been removed.
    pub fn cut_off(&mut self, holding: HoldingId, mail: &mut Mail, cx: &mut Context) {
        for request in self.waiting.iter_mut().filter(|request| request.holding == holding) {
            request.found.clear();
        }
        self.refuse(|_, serving, _| serving.holding == holding, mail, cx);
    }

    pub fn is_serving(&self, holding: HoldingId) -> bool {
        self.serving.values().any(|serving| serving.holding == holding)
    }

    pub fn has_readers(&self, holding: HoldingId) -> bool {
        self.is_serving(holding) || self.waiting.iter().any(|request| request.holding == holding)
    }

    pub fn handle_departure(&mut self, peer: Rank, mail: &mut Mail, cx: &mut Context) {
        self.waiting.retain(|request| request.id.reader.rank != peer);
        self.refuse(|id, _, _| id.reader.rank == peer, mail, cx);
        self.packed.remove(&peer);
    }

    /// A relay does not wait for a reader that has stopped answering, since that has other sources.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        holdings: &Holdings,
        mail: &mut Mail,
        cx: &mut Context,
    ) {
        let is_stalled = |id: ChunkId, serving: &mut Serving, cx: &mut Context| {
            serving.age += elapsed;
            let is_relay = !holdings[&serving.holding].is_published();
            is_relay && id.reader.rank != cx.me && cx.links.is_stalled(id.reader.rank, serving.age)
        };
        self.refuse(is_stalled, mail, cx);
    }
}

/// Lets the reader pull a chunk.
fn offer(
    id: ChunkId,
    headers: Vec<PieceHeader>,
    payload: Payload,
    mail: &mut Mail,
    cx: &mut Context,
) {
    cx.transfers.hold(TransferId::Chunk(id), payload);
    cx.transfers.add_reader(TransferId::Chunk(id), id.reader.rank, 0);
    mail.send(id.reader.rank, answer(id, Ok(headers)), cx);
}
