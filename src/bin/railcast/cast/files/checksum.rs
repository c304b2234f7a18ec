//! A BLAKE3 checksum of every file, made by the root and checked by the others.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{Bundle, Manifest};

/// Must be given every bundle, in order.
pub struct Checksums {
    manifest: Arc<Manifest>,
    /// Of the file that the last bundle ended in.
    hasher: blake3::Hasher,
}

impl Checksums {
    pub fn new(manifest: Arc<Manifest>) -> Self {
        Self { manifest, hasher: blake3::Hasher::new() }
    }

    pub fn add_to(&mut self, bundle: Bundle) -> Result<Bundle> {
        Ok(Bundle { checksums: self.compute(&bundle)?, ..bundle })
    }

    pub fn verify(&mut self, bundle: Bundle) -> Result<Bundle> {
        let mut expected = bundle.checksums.iter();
        let ended = bundle.pieces.iter().filter(|piece| piece.is_last);
        for (piece, checksum) in ended.zip(self.compute(&bundle)?) {
            let path = piece.entry(&self.manifest).under(self.manifest.name());
            ensure!(expected.next() == Some(&checksum), "{path:?} does not match its checksum");
        }
        Ok(bundle)
    }

    fn compute(&mut self, bundle: &Bundle) -> Result<Vec<blake3::Hash>> {
        let data = bundle.data.as_bytes()?;
        let mut checksums = Vec::new();
        for piece in &bundle.pieces {
            self.hasher.update(&data[piece.bytes.clone()]);
            if piece.is_last {
                checksums.push(self.hasher.finalize());
                self.hasher.reset();
            }
        }
        Ok(checksums)
    }
}
