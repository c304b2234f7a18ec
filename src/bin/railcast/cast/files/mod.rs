//! A tree of files as a stream of bundles, and back. Everything here blocks, and knows no peers.

mod bundle;
mod checksum;
mod destination;
mod existing;
mod manifest;
mod read;
mod scan;
mod staging;
mod stamp;
#[cfg(test)]
mod tests;
mod write;
#[cfg(linux)]
mod write_detector;

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

pub use bundle::{Bundle, Piece, plan};
pub use checksum::Checksums;
pub use destination::Destination;
pub use existing::{FileSet, Fingerprints, candidates, fingerprint, source_checksums};
pub use manifest::Manifest;
pub use read::{Reader, reread_doubtful};
pub use scan::scan;
pub use write::Writer;

const OWNER_WRITE: u32 = 0o200;

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Makes a `change` to the contents of `dir`, which is writable meanwhile if it was read-only.
fn modify<T>(dir: &Path, mut change: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    /// Ranks that share the directory undo each other's permission, but hardly this often.
    const ATTEMPTS: usize = 1000;

    let mut result = change();
    for _ in 0..ATTEMPTS {
        if !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
            break;
        }
        let mode = fs::metadata(dir)?.mode();
        let opened = mode & OWNER_WRITE == 0 && set_mode(dir, mode | OWNER_WRITE).is_ok();
        result = change();
        if opened {
            set_mode(dir, mode)?;
        }
    }
    result
}
