//! Builds a copy of the source from bundles, out of sight.

use std::{
    fs::{DirBuilder, File, Permissions},
    io::{self, Write},
    os::{
        fd::IntoRawFd,
        unix::fs::{DirBuilderExt, PermissionsExt},
    },
};

use anyhow::{Context, Result, ensure};

use super::{Bundle, Destination, Fingerprints, manifest::Entry, staging::Staging};

/// Must be given every bundle, in order. Dropping it leaves the destination as it was.
pub struct Writer {
    destination: Destination,
    /// The files that are in place already, and in no bundle.
    existing: Fingerprints,
    /// The file that the last bundle ended in. Closed before its directory is removed.
    open: Option<File>,
    staging: Staging,
    entries_written: usize,
}

impl Writer {
    pub fn new(destination: Destination, existing: Fingerprints) -> Result<Self> {
        destination.check()?;
        Ok(Self {
            staging: destination.stage()?,
            destination,
            existing,
            open: None,
            entries_written: 0,
        })
    }

    pub fn write(&mut self, bundle: &Bundle) -> Result<()> {
        let data = bundle.data.as_bytes()?;
        let manifest = self.destination.manifest.clone();
        for piece in &bundle.pieces {
            let entry = piece.entry(&manifest);
            self.write_piece(entry, &data[piece.bytes.clone()], piece.is_last).with_context(
                || format!("cannot write {:?}", entry.under(&self.destination.path)),
            )?;
            self.entries_written += usize::from(piece.is_last);
        }
        Ok(())
    }

    /// Moves the finished copy into place.
    pub fn commit(self) -> Result<()> {
        let is_complete =
            self.entries_written + self.existing.len() == self.destination.manifest.entries.len();
        ensure!(is_complete, "the stream ended before the last file");
        self.destination.install(&self.staging.copy(), &self.existing)
    }

    fn write_piece(&mut self, entry: &Entry, bytes: &[u8], is_last: bool) -> io::Result<()> {
        let path = entry.under(&self.staging.copy());
        if entry.is_dir() {
            // Ours to fill, move and remove, until it is in place and gets its own mode.
            return DirBuilder::new().mode(entry.permissions() | 0o700).create(path);
        }
        let mut file = self.open.take().map_or_else(|| File::create_new(path), Ok)?;
        file.write_all(bytes)?;
        if !is_last {
            self.open = Some(file);
            return Ok(());
        }
        file.set_permissions(Permissions::from_mode(entry.permissions()))?;
        if self.destination.sync {
            file.sync_all()?;
        }
        close(file)
    }
}

/// A network file system may report a full disk only now, which dropping the file would ignore.
fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and `into_raw_fd` leaves it with no other owner.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}
