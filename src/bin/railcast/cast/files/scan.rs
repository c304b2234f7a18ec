//! Lists the source.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use walkdir::WalkDir;

use super::{
    manifest::{Entry, FileId, Kind, Manifest},
    staging,
};

/// Every rank holds the manifest, for a moment twice over, within its 512 MiB.
const MAX_MANIFEST: usize = 128 << 20;

/// Lists `source`, following symbolic links.
pub fn scan(source: &Path) -> Result<Manifest> {
    let tree = WalkDir::new(source).follow_links(true).sort_by_file_name().into_iter();
    let mut entries = Vec::new();
    let mut size = 0;
    for found in
        tree.filter_entry(|found| found.depth() == 0 || !staging::is_staging(found.file_name()))
    {
        let found = found.map_err(|error| explain(error, source))?;
        let metadata = found.metadata().map_err(|error| explain(error, source))?;
        let kind = if metadata.is_dir() {
            Kind::Directory
        } else if metadata.is_file() {
            Kind::File { len: metadata.len() }
        } else {
            bail!("{:?} is a pipe, socket or device, which cannot be cast", found.path());
        };
        let path = found.path().strip_prefix(source)?.as_os_str().to_owned();
        size += size_of::<Entry>() + path.len();
        ensure!(
            size <= MAX_MANIFEST,
            "{source:?} has too many files for one cast: listing them takes over {} MiB",
            MAX_MANIFEST >> 20
        );
        entries.push(Entry { path, kind, mode: metadata.mode() });
    }
    let identify = || -> io::Result<_> {
        // A path such as `.` does not show its name.
        let named = if source.file_name().is_some() { source } else { &source.canonicalize()? };
        Ok((named.file_name().map(Into::into), FileId::of(&fs::metadata(source)?)))
    };
    let (name, origin) = identify().with_context(|| format!("cannot read {source:?}"))?;
    Ok(Manifest { id: getrandom::u64()?, name, origin, entries })
}

fn explain(error: walkdir::Error, source: &Path) -> Error {
    let path = error.path().unwrap_or(source);
    match (error.io_error(), fs::read_link(path)) {
        (None, _) => anyhow!("{path:?} is a symbolic link that loops back to a directory above it"),
        (Some(cause), Ok(target)) => {
            anyhow!("cannot follow the symbolic link {path:?} to {target:?}: {cause}")
        }
        (Some(cause), Err(_)) => anyhow!("cannot read {path:?}: {cause}"),
    }
}
