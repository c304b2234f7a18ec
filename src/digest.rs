//! Short names for long things.

/// The same on every host and in every build, unlike the hashes of tables.
pub(crate) fn digest(bytes: impl AsRef<[u8]>) -> u64 {
    let hash = blake3::hash(bytes.as_ref());
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer"))
}
