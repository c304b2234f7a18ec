//! Changes to directories that may be read-only.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

const OWNER_WRITE: u32 = 0o200;

pub(super) fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Makes a `change` to the contents of `dir`, which is writable meanwhile if it was read-only.
pub(super) fn modify<T>(dir: &Path, mut change: impl FnMut() -> io::Result<T>) -> io::Result<T> {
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
