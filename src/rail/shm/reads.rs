//! Our reads from one peer, copied a piece at a time.

use std::io;

use smallvec::SmallVec;

use super::{
    blocks::Mapped,
    board::{Board, PIECE, Pieces, ReadRequest, SLOTS, all_pieces, piece_range},
    process::{Mark, Process},
    segment::Side,
};
use crate::{
    memory::{
        SharedMap, Span,
        copy::{copy, should_stream},
    },
    rail::{Event, Remote},
};

/// Where a read's bytes are.
pub(super) enum Location {
    Mapped(Mapped<SharedMap>),
    Private { process: Process, mark: Mark, address: u64 },
}

pub(super) struct Read {
    location: Location,
    /// The holder's count when it granted the read.
    take_backs: Option<u64>,
    into: Span,
    token: u64,
    /// Where it is posted, if it is.
    slot: Option<usize>,
    /// Pieces that we have neither copied nor found to be the holder's.
    untried: Pieces,
    /// Pieces that the holder was invited to copy.
    shared: Pieces,
    claimed_by_holder: Pieces,
    /// How many later reads have ended before it.
    overtaken: usize,
    /// Whether the holder has unmapped some of the source.
    has_failed: bool,
}

impl Read {
    /// `location` must have as many bytes as `into`. Only trying shows whether private memory may
    /// be read, so the first piece of that is copied here.
    pub fn start(
        location: Location,
        take_backs: Option<u64>,
        into: &Span,
        token: u64,
    ) -> io::Result<Self> {
        into.prepare_to_fill();
        let untried = all_pieces(into.len());
        let mut read = Self {
            location,
            take_backs,
            into: into.clone(),
            token,
            slot: None,
            untried,
            shared: 0,
            claimed_by_holder: 0,
            overtaken: 0,
            has_failed: false,
        };
        if matches!(read.location, Location::Private { .. }) {
            read.copy_piece(0)?;
            read.untried = if read.has_failed { 0 } else { untried & !1 };
        }
        Ok(read)
    }

    pub fn has_pieces_left(&self) -> bool {
        self.untried != 0
    }

    /// Closes `pieces` to the holder, and returns those that are ours.
    fn take(&mut self, board: &Board, pieces: Pieces) -> Pieces {
        let shared = pieces & self.shared;
        let won = match self.slot {
            Some(slot) if shared != 0 => board.take(slot, shared),
            _ => 0,
        };
        let ours = pieces & !shared | won;
        self.untried &= !pieces;
        self.claimed_by_holder |= pieces & !ours;
        ours
    }

    fn copy_piece(&mut self, piece: u32) -> io::Result<usize> {
        let range = piece_range(piece, self.into.len());
        let _hold = self.into.hold();
        let to = self.into.as_ptr().wrapping_add(range.start);
        let len = range.len();
        match &self.location {
            // SAFETY: the range is within the span, which is ours to write, and within the
            // location, which is a mapping of its own.
            Location::Mapped(from) => unsafe {
                copy(
                    from.as_ptr().add(range.start),
                    to,
                    len,
                    should_stream(self.into.buffer_len()),
                );
            },
            // SAFETY: the range is within the span, which is ours to write.
            Location::Private { process, mark, address } => unsafe {
                let from = address.wrapping_add(range.start as u64);
                self.has_failed |= process.read(*mark, from, to, len)? < len;
            },
        }
        Ok(len)
    }

    /// Whether neither end will write to the span again.
    fn is_over(&self, board: &Board) -> bool {
        let finished = self.slot.map_or(0, |slot| board.finished_by_holder(slot));
        (self.untried | self.claimed_by_holder) & !finished == 0
    }
}

#[derive(Default)]
pub(super) struct Reads {
    /// Oldest first.
    active: SmallVec<[Read; SLOTS]>,
    posted: u64,
}

impl Reads {
    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.active.len() == SLOTS
    }

    /// Adds a read that we will copy alone.
    pub fn push(&mut self, read: Read) {
        self.active.push(read);
    }

    /// Adds a read, and invites the holder to copy from `source` to `target` with us.
    pub fn post(&mut self, mut read: Read, board: &Board, source: Remote, target: Remote) {
        let is_free = |&slot: &usize| self.active.iter().all(|read| read.slot != Some(slot));
        let slot = (0..SLOTS).find(is_free).expect("reads are refused when full");
        let len = read.into.len();
        let stream = should_stream(read.into.buffer_len());
        // A buffer that is used again is filled three times as fast by the core that has it in its
        // cache, so we keep to the first half. With no cache to gain, whoever is free copies.
        let is_cached = !stream && matches!(read.location, Location::Mapped(_)) && len > PIECE;
        let ours_alone = if is_cached { all_pieces(len / 2) } else { 0 };
        read.shared = read.untried & !ours_alone;
        self.posted += 1;
        board.post(slot, self.posted, ReadRequest { source, target, len, stream }, read.shared);
        read.slot = Some(slot);
        self.push(read);
    }

    /// Copies the pieces that are ours alone, or else those that are left, of the oldest read that
    /// has any. Stopping there lets the caller start another while the holder still has work.
    pub fn advance(&mut self, board: &Board) -> io::Result<usize> {
        // New reads must not keep coming before an old one that the holder has left to us.
        let is_overdue =
            self.active.iter().any(|read| read.overtaken >= SLOTS && read.has_pieces_left());
        let has_own =
            !is_overdue && self.active.iter().any(|read| read.untried & !read.shared != 0);
        let due = |read: &Read| if has_own { read.untried & !read.shared } else { read.untried };
        let mut copied = 0;
        if let Some(read) = self.active.iter_mut().find(|read| due(read) != 0) {
            while due(read) != 0 {
                let piece = due(read).trailing_zeros();
                if read.take(board, 1 << piece) != 0 {
                    copied += read.copy_piece(piece)?;
                }
                if read.has_failed {
                    read.take(board, read.untried);
                }
            }
        }
        Ok(copied)
    }

    /// Drops a read that is over, and returns how it ended.
    pub fn pop_over(&mut self, board: &Board, holder: &Side) -> Option<Event<'static>> {
        let index = self.active.iter().position(|read| read.is_over(board))?;
        for read in &mut self.active[..index] {
            read.overtaken += 1;
        }
        let Read { token, has_failed, take_backs, .. } = self.active.remove(index);
        Some(if has_failed {
            Event::ReadStopped(token)
        } else if take_backs == Some(holder.take_backs()) {
            Event::ConfirmedRead(token)
        } else {
            Event::Read(token)
        })
    }

    /// Stops every read. Those that remain have a piece which the holder may still write.
    pub fn withdraw(&mut self, board: &Board) {
        self.active.retain(|read| {
            read.take(board, read.untried);
            !read.is_over(board)
        });
    }

    pub fn has_work(&self, board: &Board) -> bool {
        self.active.iter().any(|read| read.has_pieces_left() || read.is_over(board))
    }
}
