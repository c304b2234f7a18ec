//! Posts reads. Where the provider can, short ones that follow another share an operation: over
//! tcp each operation costs four system calls, which is more than copying 32 KiB does.

use std::{collections::hash_map::Entry, mem, ops::Range, sync::Once};

use slotmap::Key;
use smallvec::{SmallVec, smallvec};

use super::{FabricRail, Operation, Post, Target, registrar::Region, tcp};
use crate::{
    memory::{DmaGuard, Span},
    mover::Lookup,
    rail::{Event, Port, Refusal, Remote, Traffic},
};

pub(super) struct Piece {
    source: Remote,
    into: Span,
    /// The region of `into`, and where that lies in it.
    region: Region,
    range: Range<usize>,
    token: u64,
    _dma: DmaGuard,
}

pub(super) type Pieces = SmallVec<[Piece; 4]>;

pub(super) fn tokens(pieces: &Pieces) -> SmallVec<[u64; 4]> {
    pieces.iter().map(|piece| piece.token).collect()
}

#[cold]
fn warn_of_copying() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        tracing::warn!(
            "registered arrays are filled through a copy, since efa cannot always stop a read \
             before libfabric 2.5; upgrade that, or receive into arrays from alloc"
        );
    });
}

impl FabricRail {
    /// Whether a failed read stops in bounded time. The owner of borrowed memory waits for that.
    fn can_stop_reads(&self) -> bool {
        self.senders.as_ref().is_none_or(|senders| !senders.reopener.close_waits_for_peers())
    }

    fn can_share(&self, len: usize) -> bool {
        self.max_pieces > 1 && len <= self.sizes.chunk / self.max_pieces
    }

    /// Shortens a long read, or the last of a full operation, that would end in a tiny packet.
    pub(super) fn fit(&self, port: Port, len: usize) -> usize {
        let earlier = match self.gathered.get(&port) {
            _ if !self.is_paced => return len,
            _ if !self.can_share(len) => 0,
            Some(pieces) if pieces.len() + 1 == self.max_pieces => {
                pieces.iter().map(|piece| piece.into.len()).sum()
            }
            _ => return len,
        };
        tcp::avoid_tiny_packet(earlier, len)
    }

    pub(super) fn start_read(
        &mut self,
        port: Port,
        source: Remote,
        into: &Span,
        token: u64,
    ) -> Result<(), Refusal> {
        let (region, range) = match self.registrar.lock().look_up(into) {
            Lookup::Found { region, range } if range.len() == into.len() => (region.clone(), range),
            _ => return Err(Refusal::Unsuitable),
        };
        if into.is_borrowed() && !self.can_stop_reads() {
            warn_of_copying();
            return Err(Refusal::Unsuitable);
        }
        let _dma = into.begin_dma().ok_or(Refusal::Unsuitable)?;
        let piece = Piece { source, into: into.clone(), region, range, token, _dma };
        let will_wait =
            self.can_share(into.len()) && self.connection(port).pending(Traffic::Read) > 0;
        // Earlier pieces go first, or the end of one tensor would come after the next tensor.
        if let Entry::Occupied(earlier) = self.gathered.entry(port)
            && (!will_wait || earlier.get().len() == self.max_pieces)
        {
            let mut earlier = earlier.remove();
            if let Err(refusal) = self.post_read(port, &mut earlier) {
                self.gathered.insert(port, earlier);
                return Err(refusal);
            }
        }
        if !will_wait {
            return self.post_read(port, &mut smallvec![piece]);
        }
        self.gathered.entry(port).or_default().push(piece);
        Ok(())
    }

    /// A piece waits only behind a pending read. With none, the connection must have gone.
    pub(super) fn post_gathered(&mut self, on_event: &mut dyn FnMut(Event<'_>)) {
        if self.gathered.is_empty() {
            return;
        }
        let mut gathered = mem::take(&mut self.gathered);
        gathered.retain(|&port, pieces| {
            if self.post_read(port, pieces).is_err()
                && self.connection(port).pending(Traffic::Read) == 0
            {
                tokens(&mem::take(pieces))
                    .into_iter()
                    .map(Event::ReadStopped)
                    .for_each(&mut *on_event);
            }
            !pieces.is_empty()
        });
        self.gathered = gathered;
    }

    /// Takes the pieces, unless it fails.
    fn post_read(&mut self, port: Port, pieces: &mut Pieces) -> Result<(), Refusal> {
        let connection = &mut self.connections[port.0 as usize];
        let wanted = Post { port, sender: None };
        let Target { endpoint, peer, sender } =
            Target::find(&mut self.endpoint, &mut self.senders, connection, wanted)?;
        let post = Post { port, sender };
        connection.admit(Traffic::Read, endpoint.room())?;
        let parts = pieces.iter().map(|Piece { source, region, range, .. }| {
            (
                ofi::Remote { key: source.key, address: source.address },
                region.region.local(range.clone()),
            )
        });
        let posted = self.operations.try_insert_with_key(|key| {
            // SAFETY: the peer is this endpoint's, and the caller leaves the bytes alone. The table
            // keeps the spans and their regions until the read is over.
            let answer = unsafe { endpoint.read(peer, parts, key.data().as_ffi()) };
            connection
                .posted(Some(Traffic::Read), answer, &mut self.blocked)
                .map(|()| Operation::Read(post, Pieces::new()))
        })?;
        self.operations[posted] = Operation::Read(post, mem::take(pieces));
        self.note_post(post, Traffic::Read);
        Ok(())
    }
}
