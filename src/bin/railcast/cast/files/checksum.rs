//! A BLAKE3 checksum of every file, made by the root and checked by the others.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{Manifest, Window};

/// Must be given every window, in order.
pub struct Checksums {
    manifest: Arc<Manifest>,
    /// Of the file that the last window ended in.
    hasher: blake3::Hasher,
}

impl Checksums {
    pub fn new(manifest: Arc<Manifest>) -> Self {
        Self { manifest, hasher: blake3::Hasher::new() }
    }

    pub fn add_to(&mut self, window: Window) -> Result<Window> {
        Ok(Window { checksums: self.compute(&window)?, ..window })
    }

    pub fn verify(&mut self, window: Window) -> Result<Window> {
        let mut expected = window.checksums.iter();
        let ended = window.pieces.iter().filter(|piece| piece.is_last);
        for (piece, checksum) in ended.zip(self.compute(&window)?) {
            let path = piece.entry(&self.manifest).under(self.manifest.name());
            ensure!(expected.next() == Some(&checksum), "{path:?} does not match its checksum");
        }
        Ok(window)
    }

    fn compute(&mut self, window: &Window) -> Result<Vec<blake3::Hash>> {
        let (data, mut checksums) = (window.data.as_bytes()?, Vec::new());
        for piece in &window.pieces {
            self.hasher.update(&data[piece.bytes.clone()]);
            if piece.is_last {
                checksums.push(self.hasher.finalize());
                self.hasher.reset();
            }
        }
        Ok(checksums)
    }
}
