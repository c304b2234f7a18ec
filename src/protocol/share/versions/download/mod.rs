//! The reader's side of chunks. Each is asked for, read into the pool, and unpacked by a job.
//!
//! So no peer or NIC ever writes to a destination, and a fetch can leave a source, or end, at once.

mod racing;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Duration,
};

use super::{holdings::Holding, mail::Mail};
use crate::{
    Error, Loss, Rank, Result, Tensor,
    protocol::{
        Context,
        jobs::JobHandle,
        share::plan::{
            race::Races,
            schedule::{Chunk, Schedule},
        },
        transfer::Notice,
        wire::{
            frame::{Descriptor, TransferId, Violation},
            versions::{ChunkId, Holder, Refusal, VersionFrame},
        },
    },
    stats::Progress,
    tensor::{
        Payload,
        shard::{Block, Packed, Piece, PieceHeader, TensorKey},
    },
};

/// The bytes that are being read or unpacked at once. They stay in the cache.
const WINDOW: usize = 8 << 20;
/// The bytes and chunks that have been asked for. Asking ahead takes no memory here, and spares each
/// chunk a round trip, which is long behind a full link.
const LOOKAHEAD: usize = 32 << 20;
const MOST_CHUNKS: usize = 256;

const WITHDREW: &str = "withdrew the version";

pub(super) struct Download {
    reader: Holder,
    pub schedule: Schedule,
    is_written: Arc<AtomicBool>,
    /// By number.
    chunks: BTreeMap<u64, InFlight>,
    count: u64,
    /// The bytes of those that are in place.
    received: usize,
    /// What those in flight would come to with no patches.
    len: usize,
    /// The bytes of the pool that they have.
    buffered: usize,
    /// The numbers of those that can be pulled, with their lengths.
    offered: BTreeMap<u64, usize>,
    /// By source, how many chunks had been asked for when one of its chunks first failed its checksum.
    suspects: BTreeMap<usize, u64>,
    races: Races,
    failure: Option<Error>,
}

/// What a holder says of a chunk.
pub(super) struct Answer {
    pub peer: Rank,
    pub number: u64,
    pub headers: Result<Vec<PieceHeader>, Refusal>,
    /// They come with it if we are the holder too.
    pub bytes: Option<Tensor>,
}

struct InFlight {
    chunk: Chunk,
    source: usize,
    state: State,
    buffered: usize,
    /// Counted in ticks.
    age: Duration,
}

enum State {
    Wanted,
    /// It waits for room in the window.
    Offered(Vec<PieceHeader>),
    Reading(Vec<PieceHeader>),
    Unpacking(JobHandle, Arc<OnceLock<Vec<Block>>>),
}

impl Download {
    pub fn new(reader: Holder, schedule: Schedule, is_written: Arc<AtomicBool>) -> Self {
        Self {
            reader,
            schedule,
            is_written,
            chunks: BTreeMap::new(),
            count: 0,
            received: 0,
            len: 0,
            buffered: 0,
            offered: BTreeMap::new(),
            suspects: BTreeMap::new(),
            races: Races::default(),
            failure: None,
        }
    }

    fn transfer(&self, number: u64) -> TransferId {
        TransferId::Chunk(ChunkId { reader: self.reader, number })
    }

    pub fn progress(&self) -> Progress {
        Progress { received: self.received, len: None, activity: self.received as u64 }
    }

    /// The ranks that it waits for.
    pub fn sources(&self) -> impl Iterator<Item = Rank> {
        self.chunks.values().map(|chunk| self.schedule.holder(chunk.source).rank)
    }

    /// Asks for as many chunks as there is room for, and says whether all have come.
    pub fn advance(&mut self, mail: &mut Mail, cx: &mut Context) -> Result<bool> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        self.advance_race(mail, cx)?;
        while self.buffered < WINDOW
            && let Some((number, len)) = self.offered.pop_first()
        {
            self.start_reading(number, len, cx)?;
        }
        while self.len < LOOKAHEAD && self.chunks.len() < MOST_CHUNKS {
            let Some((chunk, source)) = self.schedule.next()? else { break };
            self.request(chunk, source, mail, cx);
        }
        Ok(self.chunks.is_empty())
    }

    /// Returns the chunk's number, unless its source turns out to be lost.
    fn request(
        &mut self,
        chunk: Chunk,
        source: usize,
        mail: &mut Mail,
        cx: &mut Context,
    ) -> Option<u64> {
        let Holder { rank, holding } = self.schedule.holder(source);
        if let Err(error) = cx.check_reachable(rank) {
            self.schedule.settle(source);
            self.schedule.fail(source, error);
            self.schedule.retry(chunk);
            return None;
        }
        let mut pieces = Vec::new();
        for (need, bounds) in &chunk.pieces {
            let (name, need) = self.schedule.need(*need);
            pieces.push(Piece {
                tensor: TensorKey::of(name),
                bounds: bounds.clone(),
                dtype: need.dtype,
            });
        }
        self.count += 1;
        let (fetch, number, is_delta) = (self.reader.holding, self.count, chunk.is_delta);
        mail.send(rank, VersionFrame::Want { fetch, number, holding, pieces, is_delta }, cx);
        self.len += chunk.len;
        self.chunks.insert(
            number,
            InFlight { chunk, source, state: State::Wanted, buffered: 0, age: Duration::ZERO },
        );
        Some(number)
    }

    pub fn handle_chunk(
        &mut self,
        Answer { peer, number, headers, bytes }: Answer,
        holding: &Holding,
        mail: &mut Mail,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let Some(InFlight { chunk, source, state, .. }) = self.chunks.get(&number) else {
            return Ok(());
        };
        if !matches!(state, State::Wanted) || self.schedule.holder(*source).rank != peer {
            return Err("a chunk came that was not asked for");
        }
        let headers = match headers {
            Ok(headers) => headers,
            Err(refusal) => {
                let error = match refusal {
                    Refusal::Withdrawn => cx.blame(peer, WITHDREW),
                    Refusal::Replaced => Error::lost(peer, Loss::Replaced),
                    Refusal::Changed => Error::Corrupt,
                    Refusal::Failed(reason) => Error::PeerFailed { peer, reason, during: None },
                };
                self.leave_source(*source, error, mail, cx);
                return Ok(());
            }
        };
        let len = self.packed_len(chunk, &headers).ok_or("a bad chunk")?;
        if let Some(bytes) = bytes {
            self.start_unpacking(number, Packed { headers, bytes }, holding, cx);
        } else {
            self.chunks.get_mut(&number).expect("just found").state = State::Offered(headers);
            self.offered.insert(number, len);
        }
        Ok(())
    }

    fn start_reading(&mut self, number: u64, len: usize, cx: &mut Context) -> Result<()> {
        let (id, buffer) = (self.transfer(number), Tensor::scratch(&cx.pool, len)?);
        let InFlight { source, state, buffered, .. } =
            self.chunks.get_mut(&number).expect("it is offered");
        if let State::Offered(headers) = state {
            *state = State::Reading(std::mem::take(headers));
        }
        *buffered = len;
        self.buffered += len;
        let peer = self.schedule.holder(*source).rank;
        cx.transfers.expect(id, Payload::sink(vec![buffer]), usize::MAX, &mut cx.links);
        cx.transfers.fetch(id, peer, 0..len, Descriptor::new(), &mut cx.links);
        Ok(())
    }

    /// How many bytes the headers describe, if they suit the chunk.
    fn packed_len(&self, chunk: &Chunk, headers: &[PieceHeader]) -> Option<usize> {
        let mut len = 0;
        for ((need, bounds), header) in chunk.pieces.iter().zip(headers) {
            let whole = self.schedule.need(*need).1.len_of(bounds);
            len += match header.patch_len {
                Some(patch) if chunk.is_delta && (1..whole).contains(&patch) => patch,
                Some(_) => return None,
                None => whole,
            };
        }
        (headers.len() == chunk.pieces.len()).then_some(len)
    }

    fn start_unpacking(
        &mut self,
        number: u64,
        packed: Packed,
        holding: &Holding,
        cx: &mut Context,
    ) {
        let id = self.transfer(number);
        let InFlight { chunk, state, .. } = self.chunks.get_mut(&number).expect("it has come");
        // Needs are numbered as the store's shards are.
        let (task, blocks) = holding.store.unpack(packed, &chunk.pieces, self.is_written.clone());
        *state = State::Unpacking(cx.transfers.start_job(id, task), blocks);
    }

    pub fn handle_notice(
        &mut self,
        number: u64,
        notice: Notice,
        holding: &mut Holding,
        mail: &mut Mail,
        cx: &mut Context,
    ) {
        let id = self.transfer(number);
        let Some(InFlight { source, state, .. }) = self.chunks.get_mut(&number) else { return };
        let source = *source;
        match (state, notice) {
            (State::Reading(_), Notice::Stranded { peer }) => {
                let error = cx.blame(peer, WITHDREW);
                self.leave_source(source, error, mail, cx);
            }
            (State::Reading(_), Notice::Failed(error)) => self.failure = Some(*error),
            (State::Reading(headers), _) if cx.transfers.filled(id).is_some() => {
                let headers = std::mem::take(headers);
                match cx
                    .transfers
                    .take_if_quiet(id)
                    .and_then(Payload::reclaim)
                    .and_then(|mut it| it.pop())
                {
                    Some(bytes) => {
                        self.start_unpacking(number, Packed { headers, bytes }, holding, cx)
                    }
                    // A read that has failed may yet land in it.
                    None => self.retry(number, mail, cx),
                }
            }
            (State::Unpacking(job, _), _) => {
                if let Some(result) = job.result().cloned() {
                    self.finish_unpacking(number, result, holding, mail, cx);
                }
            }
            (State::Wanted | State::Offered(_) | State::Reading(_), _) => {}
        }
    }

    fn finish_unpacking(
        &mut self,
        number: u64,
        result: Result<()>,
        holding: &mut Holding,
        mail: &mut Mail,
        cx: &mut Context,
    ) {
        let InFlight { mut chunk, source, state, .. } = self.remove(number, mail, cx);
        match (result, state) {
            (Ok(()), State::Unpacking(_, blocks)) => {
                self.received += chunk.len;
                let blocks = blocks.get().map_or(&[][..], Vec::as_slice);
                Arc::make_mut(&mut holding.store).add_pieces(&chunk.pieces, blocks);
                self.score(number, source, mail, cx);
            }
            (Ok(()), _) => unreachable!("it was being unpacked"),
            // The destination did not hold the base after all.
            (Err(Error::Corrupt), _) if chunk.is_delta => {
                chunk.is_delta = false;
                self.schedule.retry(chunk);
            }
            (Err(Error::Corrupt), _) => {
                self.schedule.retry(chunk);
                // A source that has just withdrawn may change its bytes, and says so if asked again.
                if number > *self.suspects.entry(source).or_insert(self.count) {
                    self.leave_source(source, Error::Corrupt, mail, cx);
                }
            }
            (Err(error), _) => self.failure = Some(error),
        }
    }

    /// Forgets a chunk. Its holder is told, unless the end of its transfer has said that.
    fn remove(&mut self, number: u64, mail: &mut Mail, cx: &mut Context) -> InFlight {
        let in_flight = self.chunks.remove(&number).expect("it is under way");
        self.offered.remove(&number);
        self.len -= in_flight.chunk.len;
        self.buffered -= in_flight.buffered;
        self.schedule.settle(in_flight.source);
        let rank = self.schedule.holder(in_flight.source).rank;
        match in_flight.state {
            State::Reading(_) => cx.transfers.abandon(self.transfer(number), rank, &mut cx.links),
            State::Unpacking(..) if rank != cx.me => {}
            _ => mail.send(rank, VersionFrame::Cancel { fetch: self.reader.holding, number }, cx),
        }
        in_flight
    }

    /// Gives a chunk up, and has it asked for again.
    fn retry(&mut self, number: u64, mail: &mut Mail, cx: &mut Context) {
        let InFlight { chunk, .. } = self.remove(number, mail, cx);
        self.schedule.retry(chunk);
    }

    /// Gives up the `chosen` among the chunks that have yet to come. They keep their order.
    fn retry_where(
        &mut self,
        mut chosen: impl FnMut(&mut Schedule, &InFlight, &mut Context) -> bool,
        mail: &mut Mail,
        cx: &mut Context,
    ) {
        let mut numbers = Vec::new();
        for (&number, chunk) in self.chunks.iter().rev() {
            if !matches!(chunk.state, State::Unpacking(..)) && chosen(&mut self.schedule, chunk, cx)
            {
                numbers.push(number);
            }
        }
        for number in numbers {
            self.retry(number, mail, cx);
        }
    }

    fn leave_source(&mut self, source: usize, error: Error, mail: &mut Mail, cx: &mut Context) {
        tracing::debug!(peer = self.schedule.holder(source).rank, %error, "leaving a source");
        self.schedule.fail(source, error);
        self.retry_where(|_, chunk, _| chunk.source == source, mail, cx);
    }

    pub fn handle_departure(
        &mut self,
        peer: Rank,
        error: &Error,
        mail: &mut Mail,
        cx: &mut Context,
    ) {
        self.schedule.fail_rank(peer, error);
        self.retry_where(|schedule, chunk, _| schedule.holder(chunk.source).rank == peer, mail, cx);
    }

    /// A source that does not answer may be alive, but we do not wait for it if we have another.
    pub fn tick(&mut self, elapsed: Duration, mail: &mut Mail, cx: &mut Context) {
        self.chunks.values_mut().for_each(|chunk| chunk.age += elapsed);
        let is_stalled = |schedule: &mut Schedule, chunk: &InFlight, cx: &mut Context| {
            let rank = schedule.holder(chunk.source).rank;
            rank != cx.me
                && cx.links.is_stalled(rank, chunk.age)
                && schedule.stall(chunk.source, &chunk.chunk)
        };
        self.retry_where(is_stalled, mail, cx);
        self.start_race_if_due(elapsed);
    }

    /// Once this has returned, nothing writes to the destination.
    pub fn cancel(mut self, mail: &mut Mail, cx: &mut Context) {
        for number in Vec::from_iter(self.chunks.keys().copied()) {
            self.retry(number, mail, cx);
        }
    }
}
