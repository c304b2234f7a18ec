//! Where a reader posts its reads, so that the holder of the bytes can copy some pieces too.
//!
//! Whoever clears a piece's bit copies that piece. The reader works from the front and the holder
//! from the back, and the reader waits only for pieces that the holder is copying into place. It cannot
//! take those back, since a frozen holder may wake at any time and finish its copy.

use std::{
    ops::Range,
    sync::atomic::{
        AtomicU64,
        Ordering::{AcqRel, Acquire, Relaxed, Release},
    },
};

use crossbeam::utils::CachePadded;

use crate::rail::Remote;

/// About 10 µs of copying: long beside a claim or a system call, short beside a chunk.
pub(super) const PIECE: usize = 128 << 10;
pub(super) const MAX_READ: usize = PIECE * Pieces::BITS as usize;
/// Reads in progress from one peer. Their tickets fill a cache line, which is all that an idle
/// holder has to watch.
pub(super) const SLOTS: usize = 8;

/// A set of the pieces of one read, a bit for each.
pub(super) type Pieces = u8;

pub(super) fn all_pieces(len: usize) -> Pieces {
    ((1u32 << len.div_ceil(PIECE)) - 1) as Pieces
}

/// The bytes of one piece of a read of `len` bytes.
pub(super) fn piece_range(piece: u32, len: usize) -> Range<usize> {
    let start = piece as usize * PIECE;
    start.min(len)..(start + PIECE).min(len)
}

/// In a ticket, this bit says that the read is piped. It lies between the pieces and the serial.
const PIPED: u64 = 1 << Pieces::BITS;
const SERIAL_SHIFT: u32 = Pieces::BITS + 1;

/// A read, in terms that the holder can follow.
#[derive(Clone, Copy)]
pub(super) struct ReadRequest {
    pub source: Remote,
    /// With none, the pieces go through the [pipe](super::pipe).
    pub target: Option<Remote>,
    pub len: usize,
    /// Whether to write around the cache.
    pub stream: bool,
}

/// An unclaimed piece as the holder saw it. The request may be torn, but then the claim fails.
pub(super) struct OpenPiece {
    pub request: ReadRequest,
    pub piece: u32,
    slot: usize,
    ticket: u64,
}

impl OpenPiece {
    pub fn serial(&self) -> u64 {
        self.ticket >> SERIAL_SHIFT
    }
}

#[repr(C)]
pub(super) struct Board {
    /// For each slot, a serial number that never recurs and, below it, the unclaimed pieces.
    tickets: CachePadded<[AtomicU64; SLOTS]>,
    slots: [CachePadded<Slot>; SLOTS],
}

#[repr(C)]
struct Slot {
    request: [AtomicU64; 6],
    finished_by_holder: AtomicU64,
}

/// The reader's half.
impl Board {
    /// Every piece of the slot's last read must have been finished or withdrawn.
    pub fn post(&self, slot: usize, serial: u64, request: ReadRequest, open: Pieces) {
        let ReadRequest { source, target, len, stream } = request;
        let (piped, target) = target.map_or((PIPED, Remote::new(0, 0)), |target| (0, target));
        let words =
            [source.key, source.address, target.key, target.address, len as u64, stream.into()];
        for (field, word) in self.slots[slot].request.iter().zip(words) {
            field.store(word, Relaxed);
        }
        self.slots[slot].finished_by_holder.store(0, Relaxed);
        // Release: publishes the stores above, and ends our own use of the target's bytes.
        self.tickets[slot].store(serial << SERIAL_SHIFT | piped | u64::from(open), Release);
    }

    /// Closes `pieces` to the holder, and returns those that it had not claimed.
    pub fn take(&self, slot: usize, pieces: Pieces) -> Pieces {
        // Acquire: pairs with `claim`. A piped read waits for no claimed piece, so nothing else keeps
        // the slot's next request from reaching a holder that has claimed from this one.
        self.tickets[slot].fetch_and(!u64::from(pieces), Acquire) as Pieces & pieces
    }

    pub fn unclaimed(&self, slot: usize) -> Pieces {
        // Relaxed: it is only a hint.
        self.tickets[slot].load(Relaxed) as Pieces
    }

    pub fn finished_by_holder(&self, slot: usize) -> Pieces {
        // Acquire: pairs with `finish`.
        self.slots[slot].finished_by_holder.load(Acquire) as Pieces
    }
}

/// The holder's half.
impl Board {
    /// The last open piece of the oldest read. Where the reader copies as fast as we do and first
    /// pieces are all that is open, the newest read's, which the reader would reach last.
    pub fn open_piece(&self) -> Option<OpenPiece> {
        // Every idle poll comes this far. Relaxed: the tickets are loaded again.
        if self.tickets.iter().fold(0, |open, ticket| open | ticket.load(Relaxed)) as Pieces == 0 {
            return None;
        }
        // Acquire: pairs with `post`.
        let tickets = self.tickets.iter().map(|ticket| ticket.load(Acquire)).zip(0..);
        let open = tickets.filter(|&(ticket, _)| ticket as Pieces != 0);
        let is_in_order = |ticket| ticket & PIPED != 0 || ticket as Pieces > 1;
        let (ticket, slot) =
            open.min_by_key(|&(ticket, _)| if is_in_order(ticket) { ticket } else { !ticket })?;
        let [source_key, source_address, target_key, target_address, len, stream] =
            self.slots[slot].request.each_ref().map(|field| field.load(Relaxed));
        let request = ReadRequest {
            source: Remote::new(source_key, source_address),
            target: (ticket & PIPED == 0).then(|| Remote::new(target_key, target_address)),
            len: len as usize,
            stream: stream != 0,
        };
        Some(OpenPiece { request, piece: (ticket as Pieces).ilog2(), slot, ticket })
    }

    /// Succeeds only if the ticket has not changed, which proves that the request was read whole.
    pub fn claim(&self, open_piece: &OpenPiece) -> bool {
        let claimed = open_piece.ticket & !(1 << open_piece.piece);
        // AcqRel: the request is loaded before this, and the piece is written after.
        self.tickets[open_piece.slot]
            .compare_exchange(open_piece.ticket, claimed, AcqRel, Relaxed)
            .is_ok()
    }

    pub fn finish(&self, open_piece: &OpenPiece) {
        // Release: publishes the piece's bytes, and that we will write no more of them.
        self.slots[open_piece.slot].finished_by_holder.fetch_or(1 << open_piece.piece, Release);
    }
}
