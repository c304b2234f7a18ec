//! Fills bundles from the source.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use railcast::Tensor;

use super::{
    Bundle, Manifest, Piece,
    stamp::{self, CHANGED, FileStatus, Stamp, Stamper},
};

/// Must be given the pieces of every bundle, in order.
pub struct Reader {
    source: PathBuf,
    manifest: Arc<Manifest>,
    stamper: Stamper,
    /// The file that the last bundle ended in.
    open: Option<(File, Stamp)>,
}

impl Reader {
    pub fn new(source: PathBuf, manifest: Arc<Manifest>) -> Self {
        Self { source, manifest, stamper: Stamper::default(), open: None }
    }

    pub fn read(&mut self, mut pieces: Vec<Piece>, mut data: Tensor) -> Result<Bundle> {
        let bytes = data.as_bytes_mut()?;
        for piece in &mut pieces {
            let entry = piece.entry(&self.manifest);
            if !entry.is_dir() {
                let path = entry.under(&self.source);
                self.read_piece(&path, &mut bytes[piece.bytes.clone()], piece)
                    .with_context(|| format!("cannot read {path:?}"))?;
            }
        }
        Ok(Bundle { pieces, data, checksums: Vec::new() })
    }

    fn read_piece(&mut self, path: &Path, bytes: &mut [u8], piece: &mut Piece) -> Result<()> {
        let (mut file, stamp) = self.open.take().map_or_else(|| self.stamper.open(path), Ok)?;
        match file.read_exact(bytes) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => bail!(CHANGED),
            read => read?,
        }
        if piece.is_last {
            let status = stamp.check(&file)?;
            ensure!(file.read(&mut [0])? == 0 && status != FileStatus::Changed, CHANGED);
            piece.is_in_doubt = status == FileStatus::InDoubt;
        } else {
            self.open = Some((file, stamp));
        }
        Ok(())
    }
}

/// Reads again each file that ends in `bundle` and is in doubt. The bundle must have its checksums.
pub fn reread_doubtful(source: &Path, manifest: &Manifest, bundle: Bundle) -> Result<Bundle> {
    let ended = bundle.pieces.iter().filter(|piece| piece.is_last).zip(&bundle.checksums);
    for (piece, checksum) in ended.filter(|(piece, _)| piece.is_in_doubt) {
        let entry = piece.entry(manifest);
        let path = entry.under(source);
        stamp::reread(&path, entry.len(), checksum)
            .with_context(|| format!("cannot read {path:?}"))?;
    }
    Ok(bundle)
}
