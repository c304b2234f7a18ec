//! Lists the source.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use walkdir::{DirEntry, WalkDir};

use super::{
    filter::Filter,
    manifest::{Entry, FileId, Kind, Manifest},
    staging,
};

/// Every rank holds the manifest, for a moment twice over, within its 512 MiB.
const MAX_MANIFEST: usize = 128 << 20;

pub struct Scan {
    /// Its files have yet to be given their places.
    pub manifest: Manifest,
    /// Differs from that of an earlier scan if any file's size, times or identity does.
    pub fingerprint: blake3::Hash,
}

/// Lists what `filter` selects of `source`, following symbolic links.
pub fn scan(source: &Path, filter: &Filter) -> Result<Scan> {
    let relative = |path: &Path| path.strip_prefix(source).unwrap_or(path).to_owned();
    let mut linked = BTreeSet::new();
    add_links_on_the_way(source, &mut linked);
    let is_entered = |found: &DirEntry| {
        if found.path_is_symlink() {
            add_links_on_the_way(found.path(), &mut linked);
            linked.extend(found.metadata().map(|target| (target.dev(), target.ino())));
        }
        found.depth() == 0
            || !(staging::is_staging(found.file_name()) || filter.excludes(&relative(found.path())))
    };
    let tree = WalkDir::new(source).follow_links(true).sort_by_file_name().into_iter();
    let (mut entries, mut size, mut fingerprint) = (Vec::new(), 0, blake3::Hasher::new());
    for found in tree.filter_entry(is_entered) {
        let (path, metadata) = match found.and_then(|it| Ok((relative(it.path()), it.metadata()?)))
        {
            Ok(found) => found,
            Err(error) if error.path().is_some_and(|it| is_left_out(it, &relative(it), filter)) => {
                continue;
            }
            Err(error) => return Err(explain(error, source)),
        };
        let kind = if metadata.is_dir() {
            Kind::Directory
        } else if !filter.selects(&path) {
            continue;
        } else if metadata.is_file() {
            let times =
                [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
            fingerprint.update(bytemuck::bytes_of(&times)).update(&metadata.ino().to_ne_bytes());
            Kind::File { start: 0, len: metadata.len() as usize }
        } else {
            let found = source.join(path).components().collect::<PathBuf>();
            bail!("{found:?} is a pipe, socket or device, which cannot be cast");
        };
        let entry = Entry { path: path.into(), kind, mode: metadata.mode() };
        fingerprint.update(&postcard::to_stdvec(&entry)?);
        size += size_of::<Entry>() + entry.path.len();
        ensure!(
            size <= MAX_MANIFEST,
            "{source:?} has too many files for one cast: listing them takes over {} MiB",
            MAX_MANIFEST >> 20
        );
        entries.push(entry);
    }
    let identify = || -> io::Result<_> {
        // A path such as `.` does not show its name.
        let named = if source.file_name().is_some() { source } else { &source.canonicalize()? };
        Ok((named.file_name().map(Into::into), FileId::of(&fs::metadata(source)?)))
    };
    let (name, origin) = identify().with_context(|| format!("cannot read {source:?}"))?;
    let mut manifest = Manifest { name, origin, linked: linked.into_iter().collect(), entries };
    filter.apply(&mut manifest)?;
    Ok(Scan { manifest, fingerprint: fingerprint.finalize() })
}

/// Adds the device and inode of each symbolic link that opening `path` follows.
fn add_links_on_the_way(path: &Path, links: &mut BTreeSet<(u64, u64)>) {
    let mut paths = vec![path.to_owned()];
    while let Some(path) = paths.pop() {
        // Without a final slash, which would follow a link.
        for step in path.components().as_path().ancestors() {
            if let Ok(target) = fs::read_link(step)
                && let Ok(link) = step.symlink_metadata()
                && links.insert((link.dev(), link.ino()))
            {
                paths.push(step.with_file_name(target));
            }
        }
    }
}

/// Whether nothing that is selected can lie at or below a path that cannot be read.
fn is_left_out(path: &Path, relative: &Path, filter: &Filter) -> bool {
    filter.excludes(relative) || (!filter.selects(relative) && !path.is_dir())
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
