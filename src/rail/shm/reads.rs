//! Our reads from one peer, copied a piece at a time.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{
    board::{Board, PIECE, Pieces, ReadRequest, SLOTS, all_pieces, piece_range},
    pipe::{Label, Outlet},
    process::PrivateMemory,
    segment::Side,
};
use crate::{
    memory::{
        Span,
        copy::{copy, should_stream},
    },
    rail::{Event, Remote},
};

/// When the pipe has been empty for about a piece's time, the holder is asleep or busy with others,
/// and we have the kernel copy for us.
const PATIENCE: Duration = Duration::from_micros(15);

/// Where a read's bytes are.
pub(super) enum Location {
    Mapped(Span),
    /// At this address of the holder's.
    Private(u64),
}

pub(super) struct Read {
    location: Location,
    /// The holder's count when it granted the read.
    take_backs: Option<u64>,
    into: Span,
    token: u64,
    /// Where it is posted, if it is.
    slot: Option<usize>,
    /// Its serial number, if the holder is to send the pieces through the pipe.
    piped_as: Option<u64>,
    /// Pieces that are not in place, and that the holder is not known to be putting there.
    untried: Pieces,
    /// Pieces that the holder was invited to copy.
    shared: Pieces,
    claimed_by_holder: Pieces,
    /// How many later reads have ended before it.
    overtaken: usize,
    /// Whether some of the source could not be had.
    has_failed: bool,
}

impl Read {
    /// `location` must have as many bytes as `into`.
    pub fn new(location: Location, take_backs: Option<u64>, into: &Span, token: u64) -> Self {
        into.prepare_to_fill();
        Self {
            location,
            take_backs,
            into: into.clone(),
            token,
            slot: None,
            piped_as: None,
            untried: all_pieces(into.len()),
            shared: 0,
            claimed_by_holder: 0,
            overtaken: 0,
            has_failed: false,
        }
    }

    /// Closes `pieces` to the holder, and returns those that are ours. All of a piped read's are,
    /// since a cell that comes too late is only dropped.
    fn take(&mut self, board: &Board, pieces: Pieces) -> Pieces {
        let shared = pieces & self.shared;
        let won = match self.slot {
            Some(slot) if shared != 0 => board.take(slot, shared),
            _ => 0,
        };
        let ours = if self.piped_as.is_some() { pieces } else { pieces & !shared | won };
        self.untried &= !pieces;
        self.claimed_by_holder |= pieces & !ours;
        ours
    }

    fn fail(&mut self, board: &Board) {
        self.has_failed = true;
        self.take(board, self.untried);
    }

    /// Copies a piece, unless the holder has claimed it. Returns the bytes copied. A refusal by the
    /// kernel ends the use of the `private` memory.
    fn copy_piece(
        &mut self,
        piece: u32,
        board: &Board,
        private: &mut Option<PrivateMemory>,
    ) -> usize {
        if self.take(board, 1 << piece) == 0 {
            return 0;
        }
        let range = piece_range(piece, self.into.len());
        let address = match &self.location {
            Location::Mapped(from) => {
                // SAFETY: the range is within the location, which is a mapping of its own.
                return unsafe { self.put(piece, from.as_ptr().add(range.start)) };
            }
            Location::Private(address) => address.wrapping_add(range.start as u64),
        };
        let hold = self.into.hold();
        let to = self.into.as_ptr().wrapping_add(range.start);
        // SAFETY: the range is within the span, which is ours to write.
        let copied =
            private.and_then(|memory| unsafe { memory.read(address, to, range.len()) }.ok());
        drop(hold);
        if copied.is_none() {
            *private = None;
        }
        if copied != Some(range.len()) {
            self.fail(board);
        }
        range.len()
    }

    /// Puts a piece in its place, and returns its length.
    ///
    /// # Safety
    /// `from` has that many bytes, outside the span.
    unsafe fn put(&self, piece: u32, from: *const u8) -> usize {
        let range = piece_range(piece, self.into.len());
        let _hold = self.into.hold();
        let to = self.into.as_ptr().wrapping_add(range.start);
        // SAFETY: the caller's promise. The range is within the span, which is ours to write.
        unsafe { copy(from, to, range.len(), should_stream(self.into.buffer_len())) };
        range.len()
    }

    /// The pieces left that we would copy without waiting for the pipe.
    fn unpiped(&self) -> Pieces {
        if self.piped_as.is_some() { 0 } else { self.untried }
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
    outlet: Outlet,
    /// Since when the pipe has brought nothing, though we wait for it.
    dry_since: Option<Instant>,
    /// The holder's, while the kernel lets us read it.
    pub private: Option<PrivateMemory>,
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

    /// Adds a read, and invites the holder to copy from `source` with us: to `target`, or with none
    /// to the pipe.
    pub fn post(&mut self, mut read: Read, board: &Board, source: Remote, target: Option<Remote>) {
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
        read.piped_as = target.is_none().then_some(self.posted);
        self.push(read);
    }

    /// Empties the pipe's next cell, if it is full, and returns how many bytes were of use.
    pub fn take_cell(&mut self, ours: &Side) -> Option<usize> {
        let (Label { serial, piece, has_bytes }, bytes) = self.outlet.peek(&ours.pipe)?;
        let piece = u32::try_from(piece).unwrap_or(u32::MAX);
        let bit = Pieces::checked_shl(1, piece).unwrap_or(0);
        let wants_it = |read: &&mut Read| read.piped_as == Some(serial) && read.untried & bit != 0;
        let mut copied = 0;
        match self.active.iter_mut().find(wants_it) {
            Some(read) if has_bytes => {
                read.untried &= !bit;
                // SAFETY: a cell has room for any piece, and lies in a mapping of its own.
                copied = unsafe { read.put(piece, bytes) };
                self.dry_since = None;
            }
            Some(read) => read.fail(&ours.board),
            None => {}
        }
        self.outlet.pop(&ours.pipe);
        Some(copied)
    }

    /// Copies the pieces that are ours alone, or else those that are left, of the oldest read that
    /// has any. Stopping there lets the caller start another while the holder still has work.
    pub fn advance(&mut self, board: &Board) -> usize {
        // New reads must not keep coming before an old one that the holder has left to us.
        let is_overdue =
            self.active.iter().any(|read| read.overtaken >= SLOTS && read.unpiped() != 0);
        let has_own =
            !is_overdue && self.active.iter().any(|read| read.unpiped() & !read.shared != 0);
        let due =
            |read: &Read| if has_own { read.unpiped() & !read.shared } else { read.unpiped() };
        let Some(read) = self.active.iter_mut().find(|read| due(read) != 0) else {
            return self.bypass_dry_pipe(board);
        };
        let mut copied = 0;
        while due(read) != 0 {
            copied += read.copy_piece(due(read).trailing_zeros(), board, &mut self.private);
        }
        copied
    }

    /// Copies one piece that the pipe has been slow to bring: if it can, one that is not on its way.
    fn bypass_dry_pipe(&mut self, board: &Board) -> usize {
        let Some(oldest) = self.active.iter().position(|read| read.untried != 0) else { return 0 };
        if self.private.is_none()
            || self.dry_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE
        {
            return 0;
        }
        let unclaimed =
            |read: &Read| read.untried & read.slot.map_or(0, |slot| board.unclaimed(slot));
        let mut choices = self.active.iter().map(unclaimed).enumerate();
        let (index, pieces) = choices
            .find(|(_, pieces)| *pieces != 0)
            .unwrap_or((oldest, self.active[oldest].untried));
        self.active[index].copy_piece(pieces.trailing_zeros(), board, &mut self.private)
    }

    /// Drops a read that is over, and returns how it ended.
    pub fn pop_over(&mut self, board: &Board, holder: &Side) -> Option<Event<'static>> {
        let index = self.active.iter().position(|read| read.is_over(board))?;
        for read in &mut self.active[..index] {
            read.overtaken += 1;
        }
        let Read { token, has_failed, take_backs, .. } = self.active.remove(index);
        if self.active.is_empty() {
            self.dry_since = None;
        }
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

    pub fn has_work(&self, ours: &Side) -> bool {
        let can_copy =
            |read: &Read| read.unpiped() != 0 || (read.untried != 0 && self.private.is_some());
        self.active.iter().any(|read| can_copy(read) || read.is_over(&ours.board))
            || (!self.is_empty() && self.outlet.peek(&ours.pipe).is_some())
    }
}
