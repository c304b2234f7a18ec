//! Gives each distinct content of a source one place in its version.
//!
//! Only files of one size are looked at, and only those that also begin alike are read to their end.

use std::{collections::HashMap, hash::Hash, io::Read, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result};

use super::{
    manifest::{Kind, Manifest},
    stamp,
};

const BEGINNING: usize = 4096;

/// What a file that stands for others must still be when it is read for the version.
#[derive(Clone, Copy, Default)]
pub struct Pin {
    pub inode: Option<u64>,
    pub hash: Option<blake3::Hash>,
}

/// Sets each file's `start`. Returns the pins, by entry.
pub fn lay_out(manifest: &mut Manifest, source: &Path) -> Result<HashMap<usize, Pin>> {
    let mut finder = Finder { manifest, source, originals: HashMap::new(), pins: HashMap::new() };
    let files = (0..manifest.entries.len()).filter(|&index| manifest.entries[index].len() > 0);
    for same_size in groups(files, |index| Ok(manifest.entries[index].len()))? {
        for alike in groups(same_size, |index| finder.hash(index, BEGINNING))? {
            finder.compare(alike)?;
        }
    }
    let (Finder { originals, pins, .. }, mut end) = (finder, 0usize);
    for index in 0..manifest.entries.len() {
        let known = originals.get(&index).map(|&original| manifest.entries[original].range().start);
        if let Kind::File { start, len } = &mut manifest.entries[index].kind {
            *start = known.unwrap_or(end);
            end = end.max(start.saturating_add(*len));
        }
    }
    Ok(pins)
}

struct Finder<'a> {
    manifest: &'a Manifest,
    source: &'a Path,
    /// For each duplicate, an earlier entry with its contents.
    originals: HashMap<usize, usize>,
    pins: HashMap<usize, Pin>,
}

impl Finder<'_> {
    fn compare(&mut self, mut alike: Vec<usize>) -> Result<()> {
        let identify = |index: usize| {
            let path = self.manifest.entries[index].under(self.source);
            let file = path.metadata().with_context(|| format!("cannot read {path:?}"))?;
            Ok((file.dev(), file.ino(), file.modified()?))
        };
        for (identity, names) in keyed_groups(alike.iter().copied(), identify)? {
            self.unite(&names).inode = Some(identity.1);
        }
        alike.retain(|index| !self.originals.contains_key(index));
        if alike.len() > 1 {
            for (hash, equal) in keyed_groups(alike, |index| self.hash(index, usize::MAX))? {
                self.unite(&equal).hash = Some(hash);
            }
        }
        Ok(())
    }

    fn unite(&mut self, files: &[usize]) -> &mut Pin {
        self.originals.extend(files[1..].iter().map(|&index| (index, files[0])));
        self.pins.entry(files[0]).or_default()
    }

    /// Of up to `len` of its first bytes.
    fn hash(&self, index: usize, len: usize) -> Result<blake3::Hash> {
        let entry = &self.manifest.entries[index];
        let (path, len) = (entry.under(self.source), len.min(entry.len()) as u64);
        let hash = || -> Result<_> {
            Ok(blake3::Hasher::new().update_reader(stamp::open(&path)?.take(len))?.finalize())
        };
        hash().with_context(|| format!("cannot read {path:?}"))
    }
}

/// The `files` that share their key with another, each group in order.
fn keyed_groups<K: Hash + Eq>(
    files: impl IntoIterator<Item = usize>,
    key: impl Fn(usize) -> Result<K>,
) -> Result<HashMap<K, Vec<usize>>> {
    let mut groups = HashMap::<K, Vec<usize>>::new();
    for index in files {
        groups.entry(key(index)?).or_default().push(index);
    }
    groups.retain(|_, group| group.len() > 1);
    Ok(groups)
}

fn groups<K: Hash + Eq>(
    files: impl IntoIterator<Item = usize>,
    key: impl Fn(usize) -> Result<K>,
) -> Result<Vec<Vec<usize>>> {
    Ok(keyed_groups(files, key)?.into_values().collect())
}
