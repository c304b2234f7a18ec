//! A few cells in shared memory, through which pieces pass from one process's private memory to
//! another's.
//!
//! The holder copies a piece in while the reader copies an earlier one out. The cells stay in the
//! cache, so that takes a third of the time of the kernel's single copy, and needs no permission.

use std::{
    cell::UnsafeCell,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crossbeam::utils::CachePadded;

use super::board::PIECE;

/// Enough that neither end waits out the other's short pauses.
const CELLS: usize = 8;

/// Each end keeps its own position, and believes nothing of the other's but whether it may go on.
#[repr(C)]
pub(super) struct Pipe {
    cells: [Cell; CELLS],
    emptied: CachePadded<AtomicU64>,
}

#[repr(C)]
struct Cell {
    header: CachePadded<Header>,
    bytes: UnsafeCell<[u8; PIECE]>,
}

#[repr(C)]
struct Header {
    /// One more than the position at which it was last filled.
    filled: AtomicU64,
    label: [AtomicU64; 3],
}

/// Says what a cell has.
#[derive(Clone, Copy)]
pub(super) struct Label {
    /// Of the read.
    pub serial: u64,
    pub piece: u64,
    /// If not, the holder no longer lends the source.
    pub has_bytes: bool,
}

impl Pipe {
    fn cell(&self, position: u64) -> &Cell {
        &self.cells[(position % CELLS as u64) as usize]
    }
}

/// The holder's end.
#[derive(Default)]
pub(super) struct Inlet {
    position: u64,
}

impl Inlet {
    /// The [`PIECE`] bytes of the next cell, unless the reader has yet to empty it.
    pub fn free_cell(&self, pipe: &Pipe) -> Option<*mut u8> {
        // Acquire: the reader has finished with what we are about to overwrite.
        let in_use = self.position.wrapping_sub(pipe.emptied.load(Acquire));
        (in_use < CELLS as u64).then(|| pipe.cell(self.position).bytes.get().cast())
    }

    /// Hands the [free cell](Self::free_cell) to the reader.
    pub fn push(&mut self, pipe: &Pipe, Label { serial, piece, has_bytes }: Label) {
        let header = &pipe.cell(self.position).header;
        for (field, word) in header.label.iter().zip([serial, piece, has_bytes.into()]) {
            field.store(word, Relaxed);
        }
        self.position += 1;
        // Release: publishes the label and the bytes.
        header.filled.store(self.position, Release);
    }
}

/// The reader's end.
#[derive(Default)]
pub(super) struct Outlet {
    position: u64,
}

impl Outlet {
    /// The label and the [`PIECE`] bytes of the next cell, if it has been filled.
    pub fn peek(&self, pipe: &Pipe) -> Option<(Label, *const u8)> {
        let Cell { header, bytes } = pipe.cell(self.position);
        // Acquire: pairs with `push`.
        if header.filled.load(Acquire) != self.position + 1 {
            return None;
        }
        let [serial, piece, has_bytes] = header.label.each_ref().map(|field| field.load(Relaxed));
        Some((Label { serial, piece, has_bytes: has_bytes != 0 }, bytes.get().cast_const().cast()))
    }

    /// Gives that cell back.
    pub fn pop(&mut self, pipe: &Pipe) {
        self.position += 1;
        // Release: pairs with `free_cell`.
        pipe.emptied.store(self.position, Release);
    }
}
