//! What no honest root and sound network would produce.

use std::{fs, path::Path, sync::Arc};

use super::{
    blocks::Blocks,
    destination::Destination,
    existing::{self, Kept},
    filter::{Filter, Globs},
    manifest::{Entry, Kind, Manifest},
    replica::Replica,
    scan::scan,
    source::Source,
    staging::{Owner, Staging},
};
use crate::tensor::shard::{CELL, Storage};

/// Paths that end in a slash are directories, and the others files with the same one byte.
fn manifest(paths: &[&str]) -> Manifest {
    let entry = |path: &&str| {
        let (path, kind) = match path.strip_suffix('/') {
            Some(path) => (path, Kind::Directory),
            None => (*path, Kind::File { start: 0, len: 1 }),
        };
        Entry { path: path.into(), kind, mode: 0o755 }
    };
    Manifest {
        name: Some("top".into()),
        origin: None,
        linked: Vec::new(),
        entries: paths.iter().map(entry).collect(),
    }
}

fn replica(dest: &Path, manifest: Manifest, kept: Kept) -> Arc<Replica> {
    let blocks = Blocks::new(&manifest).unwrap().into();
    Replica::new(Destination::new(dest, manifest, false, 1).unwrap(), blocks, kept).into()
}

fn source(top: &Path) -> Source {
    let scanned = scan(top, &Filter::new(&Globs::default()).unwrap()).unwrap();
    Source::new(top.into(), scanned.manifest).unwrap()
}

#[test]
fn only_a_tree_of_plain_names_is_valid() {
    manifest(&[""]).validate().unwrap();
    manifest(&["/", "..a", "a/", "a/b/", "a/b/c", "a/d", "a.b"]).validate().unwrap();
    for path in ["", ".", "..", "../x", "/etc/x", "a/../../x", "a/./x", "a//x", "a/.", "a/x\0"] {
        assert!(manifest(&["/", "a/", path]).validate().is_err(), "{path:?}");
    }
    let not_trees: [&[&str]; 7] = [
        &[],
        &["../"],
        &["", "a"],
        &["/", "a/b"],
        &["/", "a", "a/b"],
        &["/", "a", "a/"],
        &["/", "b", "a"],
    ];
    for paths in not_trees {
        assert!(manifest(paths).validate().is_err(), "{paths:?}");
    }
    for name in ["", ".", "..", "a/b", "/a", "a/"] {
        assert!(
            Manifest { name: Some(name.into()), ..manifest(&[""]) }.validate().is_err(),
            "{name:?}"
        );
    }
}

#[test]
fn contents_must_lie_end_to_end_or_repeat_one() {
    for (start, len, is_valid) in
        [(0, 1, true), (1, 5, true), (0, 2, false), (2, 1, false), (1, usize::MAX, false)]
    {
        let mut manifest = manifest(&["/", "a", "b"]);
        manifest.entries[2].kind = Kind::File { start, len };
        assert_eq!(manifest.validate().is_ok(), is_valid, "{start} {len}");
    }
}

#[test]
fn blocks_cover_every_content_and_have_numbers_of_their_own() {
    let (mut random, mut manifest, mut start) =
        (fastrand::Rng::with_seed(1), manifest(&["f"; 200]), 0);
    for entry in &mut manifest.entries {
        let len = [0, 1, CELL - 1, CELL, 3 * CELL][random.usize(..5)];
        entry.kind = Kind::File { start, len };
        start += len;
    }
    let blocks = Blocks::new(&manifest).unwrap();
    let all = Vec::from_iter(blocks.runs(0..start).unwrap().iter().flat_map(|run| run.blocks()));
    assert!(
        all.windows(2)
            .all(|it| it[0].range.end == it[1].range.start && it[0].number < it[1].number)
    );
    let last = all.last().unwrap();
    assert!(last.range.end == start && last.number < blocks.count());
    let long = all.iter().find(|block| block.range.len() > 2).unwrap();
    assert!(blocks.runs(long.range.start + 1..long.range.end).is_err());
    assert!(blocks.runs(0..start.next_multiple_of(CELL) + CELL).is_err());
}

#[test]
fn a_relay_passes_on_no_flipped_bit() {
    let dir = tempfile::tempdir().unwrap();
    let (staged, _) = replica(&dir.path().join("a"), manifest(&[""]), Kept::new()).stage().unwrap();
    staged.replica.write(0, b"x").unwrap();
    staged.replica.install().unwrap();
    let mut read = [0];
    staged.replica.read(0, &mut read).unwrap();
    assert_eq!(&read, b"x");
    fs::write(dir.path().join("a"), b"y").unwrap();
    assert!(staged.replica.read(0, &mut read).unwrap_err().to_string().contains("it changed"));
}

#[test]
fn an_unfinished_copy_is_never_installed() {
    let dir = tempfile::tempdir().unwrap();
    let replica = replica(&dir.path().join("a/b"), manifest(&["/", "c"]), Kept::new());
    assert!(replica.stage().unwrap().0.replica.install().is_err());
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn an_existing_file_must_keep_its_contents_until_the_commit() {
    for (replacement, is_kept) in [("a", true), ("b", false)] {
        let dir = tempfile::tempdir().unwrap();
        let (path, other) = (dir.path().join("held"), dir.path().join("other"));
        fs::write(&path, "a").unwrap();
        let manifest = manifest(&[""]);
        let candidates = existing::candidates(&manifest, &Blocks::new(&manifest).unwrap(), &path);
        let reading = existing::read(&candidates.unwrap(), &|| true).remove(0).unwrap();
        let replica = replica(&path, manifest, [(0, reading.stamp)].into());
        replica.blocks.record(0, reading.blocks[0].1).unwrap();
        let (staged, _) = replica.stage().unwrap();
        fs::write(&other, replacement).unwrap();
        fs::rename(other, path).unwrap();
        assert_eq!(staged.replica.install().is_ok(), is_kept);
    }
}

#[test]
fn a_file_that_stands_for_another_must_stay_what_it_was() {
    for is_linked in [false, true] {
        let dir = tempfile::tempdir().unwrap();
        let [a, b, new] = ["a", "b", "new"].map(|name| dir.path().join(name));
        fs::write(&a, "same").unwrap();
        if is_linked { fs::hard_link(&a, &b) } else { fs::write(&b, "same") }.unwrap();
        let source = source(dir.path());
        assert_eq!(source.blocks.byte_len(), 4);
        fs::write(&new, "else").unwrap();
        fs::rename(new, a).unwrap();
        assert!(source.read(0, &mut [0; 4]).unwrap_err().to_string().contains("it changed"));
    }
}

#[test]
fn a_block_that_is_read_again_must_be_the_same() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "old").unwrap();
    let source = source(file.path());
    source.read(0, &mut [0; 3]).unwrap();
    fs::write(&file, "new").unwrap();
    assert!(source.read(0, &mut [0; 3]).is_err() && source.has_failed());
}

#[test]
fn a_sweep_spares_a_running_cast() {
    let (dir, owner) =
        (tempfile::tempdir().unwrap(), |transfer| Owner { destination: 0, transfer });
    let running = Staging::create(dir.path(), owner(1), &mut None).unwrap();
    fs::write(running.copy(), "kept").unwrap();
    owner(2).sweep(dir.path());
    assert!(owner(2).find_abandoned(dir.path()).is_none());
    assert_eq!(fs::read(running.copy()).unwrap(), b"kept");
}
