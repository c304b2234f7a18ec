//! A list of files that `cast` accepts names nothing outside its destination, and nothing twice.

#![no_main]

#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../../src/files/manifest.rs"]
mod manifest;

use std::{
    collections::BTreeMap,
    path::{Component, Path},
};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(manifest) = postcard::from_bytes::<manifest::Manifest>(input) else { return };
    if manifest.validate().is_err() {
        return;
    }
    let is_inside = |path: &Path| path.components().all(|c| matches!(c, Component::Normal(_)));
    assert!(manifest.name.iter().all(|name| is_inside(name.as_ref())));
    let mut is_dir = BTreeMap::new();
    for entry in &manifest.entries {
        assert!(is_inside(entry.path()));
        assert!(entry.path().parent().is_none_or(|parent| is_dir[parent]));
        assert!(is_dir.insert(entry.path(), entry.is_dir()).is_none());
    }
    _ = manifest.byte_len();
});
