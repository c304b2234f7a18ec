//! Everything between this rail and one peer that it has shaken hands with.

use std::{mem::ManuallyDrop, os::fd::AsFd, sync::Arc, thread, time::Duration};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{Shutdown, shutdown},
};

use super::{
    blocks::{Lent, Mapped, PeerBlocks, is_file},
    board::{MAX_READ, OpenPiece, PIECE, ReadRequest, piece_range},
    pipe::{Inlet, Label},
    poller::{Poller, Source, Watched},
    process::{Mark, Process},
    reads::{Location, Read, Reads},
    ring::{Corrupt, MAX_MESSAGE, Reader, Writer},
    segment::{ROOM, Segment, WORK},
    socket::{self, Packet, Received},
};
use crate::{
    memory::{BlockId, Span, copy::copy},
    rail::{Event, Port, Refusal, Remote},
};

/// A shorter read is over before the holder could have learnt of it.
const MIN_SHARED_READ: usize = 16 << 10;
/// More than a socket holds by default, so that one pass finds every descriptor already sent.
const MAX_PACKETS: usize = 1024;
/// How often quarantine is checked. Only memory waits on this.
const QUARANTINE_CHECK: Duration = Duration::from_millis(20);

const CORRUPT: &str = "its shared memory is corrupt";
const REVOKED: &str = "it withdrew the memory that we were reading";

pub(super) struct Link {
    pub socket: Watched,
    pub segment: Arc<Segment>,
    process: Process,
    exit: Option<Watched>,
    writer: Writer,
    reader: Reader,
    /// The length of the last message, if there was no room for it.
    refused_len: Option<usize>,
    /// Whether a read was refused because the peer had blocks still to announce.
    awaits_announcement: bool,
    lent: Lent,
    peer_blocks: PeerBlocks,
    reads: Reads,
    /// Whether we have found out if the kernel lets us read the peer's private memory.
    has_probed: bool,
    inlet: Inlet,
    abandoned: bool,
    /// Why the link must end. Calls are `Busy` until the next turn has delivered the peer's last
    /// messages and reported this.
    fault: Option<String>,
}

/// A piece that we could copy for the peer.
enum Help {
    InPlace {
        from: Mapped,
        to: Span,
    },
    /// With no source, the peer is told that we no longer lend it.
    Piped {
        from: Option<Mapped>,
        cell: *mut u8,
    },
}

impl Link {
    pub fn new(socket: Watched, segment: Segment, lent: Lent, mark: Mark) -> Self {
        segment.ours().set_mark(mark);
        let mut link = Self {
            process: Process::behind(socket.as_fd()),
            socket,
            segment: Arc::new(segment),
            exit: None,
            writer: Writer::default(),
            reader: Reader::default(),
            refused_len: None,
            awaits_announcement: false,
            lent,
            peer_blocks: PeerBlocks::default(),
            reads: Reads::default(),
            has_probed: false,
            inlet: Inlet::default(),
            abandoned: false,
            fault: None,
        };
        link.flush();
        link
    }

    /// Where the kernel will not tell of the exit, the socket's closing still does.
    pub fn watch_exit(&mut self, poller: &Poller, port: Port) {
        let exit = self.process.watch_exit();
        self.exit = exit.and_then(|exit| poller.watch(exit, Source::Peer(port)).ok());
    }

    pub fn send(&mut self, message: &[u8]) -> Result<(), Refusal> {
        match self.writer.push(&self.segment.ours().ring, message) {
            Ok(true) => {
                self.refused_len = None;
                self.wake_peer(WORK);
                return Ok(());
            }
            Ok(false) => self.refused_len = Some(message.len()),
            Err(Corrupt) => self.fail(CORRUPT),
        }
        Err(Refusal::Busy)
    }

    pub fn expose(&mut self, span: &Span) -> Remote {
        span.block().memory().add_borrower(&self.segment);
        Remote { take_backs: Some(self.segment.ours().take_backs()), ..self.lend(span) }
    }

    pub fn lend(&mut self, span: &Span) -> Remote {
        let remote = self.lent.lend(span);
        self.flush_if_needed();
        remote
    }

    pub fn retire(&mut self, block: BlockId) {
        self.lent.retire(block);
        self.flush_if_needed();
    }

    pub fn read(&mut self, source: Remote, into: &Span, token: u64) -> Result<(), Refusal> {
        assert!(into.len() <= MAX_READ);
        if self.abandoned {
            return Err(Refusal::Dead("it has been given up on".into()));
        }
        if self.segment.theirs().has_revoked() {
            self.fail(REVOKED);
        }
        if self.fault.is_some() || self.reads.is_full() {
            return Err(Refusal::Busy);
        }
        // Loaded first: if the peer had announced every block by then, waiting would not help.
        let announced_all = self.segment.theirs().has_announced_all();
        let Some(location) = self.locate(source, into.len(), announced_all) else {
            self.awaits_announcement = !announced_all;
            return Err(if announced_all { Refusal::Unsuitable } else { Refusal::Busy });
        };
        let is_private = matches!(location, Location::Private(_));
        let needs_holder = is_private && self.reads.private.is_none();
        let can_share = !needs_holder && into.len() >= MIN_SHARED_READ;
        let read = Read::new(location, source.take_backs, into, token);
        if can_share && !into.is_private() {
            let target = self.lend(into);
            self.reads.post(read, &self.segment.ours().board, source, Some(target));
        } else if needs_holder || (can_share && is_private) {
            self.reads.post(read, &self.segment.ours().board, source, None);
            self.wake_peer(WORK);
        } else {
            self.reads.push(read);
        }
        Ok(())
    }

    fn locate(&mut self, source: Remote, len: usize, announced_all: bool) -> Option<Location> {
        if is_file(source.key) {
            return self.map(source, len).map(Location::Mapped);
        }
        if announced_all && !self.has_probed {
            self.reads.private = self.process.memory(self.segment.theirs().mark());
            self.has_probed = true;
        }
        self.has_probed.then_some(Location::Private(source.address))
    }

    pub fn map(&mut self, source: Remote, len: usize) -> Option<Span> {
        if !is_file(source.key) {
            return None;
        }
        self.peer_blocks.find(source, len).or_else(|| {
            // The message that named the block has overtaken its descriptor.
            self.receive_packets();
            self.peer_blocks.find(source, len)
        })
    }

    /// Stops all copying in both directions. Messages still pass.
    pub fn abandon(&mut self) {
        self.abandoned = true;
        self.segment.ours().revoke();
        self.reads.withdraw(&self.segment.ours().board);
        self.peer_blocks = PeerBlocks::default();
    }

    /// Delivers messages, then copies up to a chunk. Returns the bytes moved, or why the link must
    /// be closed.
    pub fn turn(
        &mut self,
        inbox: &mut [u8; MAX_MESSAGE],
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<usize, String> {
        let ring = &self.segment.theirs().ring;
        let received = self.reader.drain(ring, inbox, |message| on_event(Event::Message(message)));
        let received = received.map_err(|Corrupt| CORRUPT)?;
        if let Some(fault) = self.fault.take() {
            return Err(fault);
        }
        if received > 0 {
            self.wake_peer(ROOM);
        }
        let copied = match self.advance_reads(on_event) {
            // Our own caller may be waiting for what has come.
            0 if received == 0 => self.help(on_event),
            copied => copied,
        };
        Ok(received + copied)
    }

    fn advance_reads(&mut self, on_event: &mut dyn FnMut(Event<'_>)) -> usize {
        if self.reads.is_empty() {
            return 0;
        }
        let board = &self.segment.ours().board;
        let mut copied = 0;
        for _ in 0..MAX_READ / PIECE {
            let Some(len) = self.reads.take_cell(self.segment.ours()) else { break };
            self.wake_peer(ROOM);
            copied += len;
        }
        copied += self.reads.advance(board);
        while let Some(event) = self.reads.pop_over(board, self.segment.theirs()) {
            if self.segment.theirs().has_revoked() {
                self.fault.get_or_insert_with(|| REVOKED.into());
            }
            if self.fault.is_none() && !self.abandoned {
                on_event(event);
            }
        }
        copied
    }

    /// Copies pieces of the peer's reads from us, and returns the bytes copied.
    fn help(&mut self, on_event: &mut dyn FnMut(Event<'_>)) -> usize {
        let theirs = self.segment.theirs();
        let mut copied = 0;
        for _ in 0..MAX_READ / PIECE {
            let Some((open_piece, help)) = self.next_piece() else { break };
            if !theirs.board.claim(&open_piece) {
                continue;
            }
            let range = piece_range(open_piece.piece, open_piece.request.len);
            let (start, len, stream) = (range.start, range.len(), open_piece.request.stream);
            match help {
                Help::InPlace { from, to } => {
                    // SAFETY: the range is within the request, which is within both mappings, and
                    // the target is a mapping of its own. The peer keeps it for us until we finish.
                    unsafe { copy(from.as_ptr().add(start), to.as_ptr().add(start), len, stream) };
                    theirs.board.finish(&open_piece);
                }
                Help::Piped { from, cell } => {
                    if let Some(from) = &from {
                        // SAFETY: the range is within the source, and the cell is ours and has room.
                        unsafe { copy(from.as_ptr().add(start), cell, len, false) };
                    }
                    let (serial, piece) = (open_piece.serial(), open_piece.piece.into());
                    self.inlet
                        .push(&theirs.pipe, Label { serial, piece, has_bytes: from.is_some() });
                }
            }
            self.wake_peer(WORK);
            copied += len;
        }
        if copied > 0 {
            on_event(Event::Served);
        }
        copied
    }

    /// A piece that we could copy. One that is not piped and names unknown memory is left to the
    /// reader.
    fn next_piece(&self) -> Option<(OpenPiece, Help)> {
        let theirs = self.segment.theirs();
        let open_piece = theirs.board.open_piece()?;
        let ReadRequest { source, target, len, .. } = open_piece.request;
        let help = match target {
            Some(target) => Help::InPlace {
                to: self.peer_blocks.find(target, len)?,
                from: self.lent.find(source, len)?,
            },
            None if self.abandoned => return None,
            None => Help::Piped {
                cell: self.inlet.free_cell(&theirs.pipe)?,
                from: self.lent.find(source, len),
            },
        };
        Some((open_piece, help))
    }

    /// Handles whatever made one of this link's descriptors readable.
    pub fn handle_readable(&mut self) {
        if !self.receive_packets() && self.has_stopped() {
            self.fail("its process has exited");
        }
    }

    /// Returns whether there were any.
    fn receive_packets(&mut self) -> bool {
        for count in 0..MAX_PACKETS {
            match socket::receive(&self.socket) {
                Received::Packet(Packet::Share { key }, Some(file)) if !self.abandoned => {
                    self.peer_blocks.map(key, file);
                }
                Received::Packet(Packet::Retire { key }, _) => self.peer_blocks.unmap(key),
                Received::Packet(Packet::Share { .. } | Packet::WakeUp, _) => {}
                Received::Nothing => return count > 0,
                Received::Packet(..) | Received::Garbage => self.fail("it sent a bad packet"),
                Received::Closed => self.fail("it closed its connection"),
            }
            if self.fault.is_some() {
                break;
            }
        }
        true
    }

    /// Whether [`Self::flush_if_needed`] must be tried again after a while.
    pub fn is_stalled(&self) -> bool {
        self.lent.has_unsent() && !self.abandoned
    }

    pub fn flush_if_needed(&mut self) {
        if self.is_stalled() {
            self.flush();
        }
    }

    fn flush(&mut self) {
        self.lent.flush(self.socket.as_fd());
        self.segment.ours().set_announced_all(!self.lent.has_unsent());
        if !self.lent.has_unsent() {
            self.wake_peer(WORK);
        }
    }

    /// Asks the peer to wake us, and returns whether there is nothing to do until it does.
    pub fn prepare_to_sleep(&mut self) -> bool {
        let ours = self.segment.ours();
        let theirs = self.segment.theirs();
        let needs_room = self.refused_len.is_some() || self.inlet.free_cell(&theirs.pipe).is_none();
        ours.ask_to_be_woken(if needs_room { WORK | ROOM } else { WORK });
        let mut still_full = |len| matches!(self.writer.has_room(&ours.ring, len), Ok(false));
        let may_send = self.refused_len.take_if(|&mut len| !still_full(len)).is_some();
        let may_read = self.awaits_announcement && theirs.has_announced_all();
        if may_read {
            self.awaits_announcement = false;
        }
        !(may_send
            || may_read
            || self.fault.is_some()
            || self.reader.has_messages(&theirs.ring)
            || self.reads.has_work(ours)
            || self.next_piece().is_some())
    }

    fn wake_peer(&self, reason: u32) {
        if self.segment.theirs().take_wake_request(reason) {
            // If the socket is full then the peer has reason enough to wake.
            _ = socket::send(&self.socket, &Packet::WakeUp, None);
        }
    }

    fn fail(&mut self, reason: &str) {
        self.fault.get_or_insert_with(|| reason.into());
    }

    /// Whether the peer is certain to copy no more: it has exited, or closed its end, which it
    /// does only between copies.
    pub fn has_stopped(&self) -> bool {
        let mut signs = vec![PollFd::new(&self.socket, PollFlags::RDHUP)];
        signs.extend(self.exit.iter().map(|exit| PollFd::new(exit, PollFlags::IN)));
        poll(&mut signs, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Whether every withdrawn read's span can be let go.
    pub fn is_quiet(&mut self) -> bool {
        self.reads.withdraw(&self.segment.ours().board);
        self.reads.is_empty() || self.has_stopped()
    }

    /// Ends the link. The peer's mapping of our memory outlives it, and the rail too, so if the
    /// peer is in the middle of a piece then a thread keeps the spans until it finishes or dies.
    pub fn close(mut self: Box<Self>) {
        self.abandon();
        // Unlike closing, this reaches the peer while a forked child has a copy of the socket.
        _ = shutdown(&self.socket, Shutdown::Write);
        if self.is_quiet() {
            return;
        }
        if let Some(exit) = &self.exit {
            exit.unwatch();
        }
        self.socket.unwatch();
        // If there is no thread to be had, the spans are leaked.
        let mut link = ManuallyDrop::new(self);
        _ = thread::Builder::new().name("railcast-quarantine".into()).spawn(move || {
            while !link.is_quiet() {
                thread::sleep(QUARANTINE_CHECK);
            }
            drop(ManuallyDrop::into_inner(link));
        });
    }
}
