//! What no honest root and sound network would produce.

use std::{fs, sync::Arc};

use super::{
    manifest::{Entry, Kind},
    *,
};

/// Paths that end in a slash are directories, and the others files of one byte.
fn manifest(paths: &[&str]) -> Manifest {
    let entry = |path: &&str| {
        let (path, kind) = match path.strip_suffix('/') {
            Some(path) => (path, Kind::Directory),
            None => (*path, Kind::File { len: 1 }),
        };
        Entry { path: path.into(), kind, mode: 0o755 }
    };
    Manifest {
        id: 0,
        name: Some("top".into()),
        origin: None,
        entries: paths.iter().map(entry).collect(),
    }
}

fn bundles(manifest: &Manifest) -> Vec<Bundle> {
    let zeros = |pieces: Vec<Piece>| {
        let data = vec![0u8; Piece::span(&pieces)].into();
        Bundle { pieces, data, checksums: Vec::new() }
    };
    plan(manifest, &FileSet::new()).map(zeros).collect()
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
fn bundles_cover_every_entry_within_their_limits() {
    let (mut random, full) = (fastrand::Rng::with_seed(1), bundle::MAX_BYTES as u64);
    let mut manifest = manifest(&["f"; 3 * bundle::MAX_PIECES]);
    for entry in &mut manifest.entries[..100] {
        entry.kind = Kind::File { len: [0, 1, full - 1, full, 3 * full][random.usize(..5)] };
    }
    let (mut lens, mut len) = (Vec::new(), 0);
    for pieces in plan(&manifest, &FileSet::new()) {
        assert!(pieces.len() <= bundle::MAX_PIECES && Piece::span(&pieces) <= bundle::MAX_BYTES);
        assert!(pieces.windows(2).all(|pair| pair[0].bytes.end == pair[1].bytes.start));
        for piece in pieces {
            len += piece.bytes.len() as u64;
            if piece.is_last {
                lens.push(std::mem::take(&mut len));
            }
        }
    }
    assert_eq!(lens, manifest.entries.iter().map(Entry::len).collect::<Vec<_>>());
}

#[test]
fn a_flipped_bit_fails_its_file() {
    let manifest = Arc::new(manifest(&["/", "a", "b", "c"]));
    let mut bundle = Checksums::new(manifest.clone()).add_to(bundles(&manifest).remove(0)).unwrap();
    bundle.data.as_bytes_mut().unwrap()[1] ^= 1;
    let error = Checksums::new(manifest).verify(bundle).err().unwrap();
    assert_eq!(error.to_string(), r#""top/b" does not match its checksum"#);
}

#[test]
fn an_unfinished_copy_is_never_installed() {
    let dir = tempfile::tempdir().unwrap();
    let names: Vec<_> = (0..bundle::MAX_PIECES).map(|n| format!("{n:04}")).collect();
    let paths: Vec<_> = ["/"].into_iter().chain(names.iter().map(String::as_str)).collect();
    let manifest = Arc::new(manifest(&paths));
    let destination = Destination::new(&dir.path().join("a/b"), 0, manifest.clone(), false);
    let mut writer = Writer::new(destination.unwrap(), Fingerprints::new()).unwrap();
    writer.write(&bundles(&manifest)[0]).unwrap();
    assert!(writer.commit().is_err());
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn an_existing_file_must_keep_its_contents_until_the_commit() {
    for (replacement, is_kept) in [("a", true), ("b", false)] {
        let dir = tempfile::tempdir().unwrap();
        let (path, other) = (dir.path().join("held"), dir.path().join("other"));
        let manifest = Arc::new(manifest(&[""]));
        fs::write(&path, "a").unwrap();
        let existing = fingerprint(&manifest, &path, &candidates(&manifest, &path).unwrap());
        let writer = Writer::new(Destination::new(&path, 0, manifest, false).unwrap(), existing);
        fs::write(&other, replacement).unwrap();
        fs::rename(other, path).unwrap();
        assert_eq!(writer.unwrap().commit().is_ok(), is_kept);
    }
}

#[test]
fn a_sweep_spares_a_running_cast() {
    let dir = tempfile::tempdir().unwrap();
    let running = staging::Staging::create(dir.path(), 1).unwrap();
    fs::write(running.copy(), "kept").unwrap();
    staging::sweep(dir.path(), 2);
    assert_eq!(fs::read(running.copy()).unwrap(), b"kept");
}
