//! Fills windows from the source.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use railcast::Tensor;

use super::{Manifest, Piece, Window};

pub(super) const CHANGED: &str = "it changed during the cast";

/// Must be given the pieces of every window, in order.
pub struct Reader {
    source: PathBuf,
    manifest: Arc<Manifest>,
    /// The file that the last window ended in, and its modification time when it was opened.
    open: Option<(File, SystemTime)>,
}

impl Reader {
    pub fn new(source: PathBuf, manifest: Arc<Manifest>) -> Self {
        Self { source, manifest, open: None }
    }

    pub fn read(&mut self, pieces: Vec<Piece>, mut data: Tensor) -> Result<Window> {
        let bytes = data.as_bytes_mut()?;
        for piece in &pieces {
            let entry = piece.entry(&self.manifest);
            if !entry.is_dir() {
                let path = entry.under(&self.source);
                self.read_piece(&path, &mut bytes[piece.bytes.clone()], piece.is_last)
                    .with_context(|| format!("cannot read {path:?}"))?;
            }
        }
        Ok(Window { pieces, data, checksums: Vec::new() })
    }

    fn read_piece(&mut self, path: &Path, bytes: &mut [u8], is_last: bool) -> Result<()> {
        let (mut file, modified) = self.open.take().map_or_else(|| open(path), Ok)?;
        match file.read_exact(bytes) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => bail!(CHANGED),
            read => read?,
        }
        if is_last {
            ensure!(file.read(&mut [0])? == 0 && file.metadata()?.modified()? == modified, CHANGED);
        } else {
            self.open = Some((file, modified));
        }
        Ok(())
    }
}

pub(super) fn open(path: &Path) -> Result<(File, SystemTime)> {
    // Opening would otherwise wait for ever on a pipe that has taken the file's place.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), CHANGED);
    Ok((file, metadata.modified()?))
}
