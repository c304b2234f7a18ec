//! What the ranks of a cast say to each other.
//!
//! Every message is a value or the reason why its sender has none, so no rank is left to guess.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use railcast::{Node, Rank, Tensor, TensorSet};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::files::{Bundle, Fingerprints, Manifest, Piece};
use crate::inert::inert;

pub const ROOT: Rank = 0;
/// The key under which each receiver tells the root whether it has the files.
pub const OUTCOME: &str = "cast/outcome";
/// The key under which each receiver tells the root which files it holds already.
pub const HOLDINGS: &str = "cast/holdings";
/// The key under which a fetcher introduces itself to the server.
pub const REQUEST: &str = "serve/request";
/// The key under which the server sends a fetcher the handle of its batch's group.
pub const BATCH: &str = "serve/batch";

const HEADER: &str = "header";
const DATA: &str = "data";

#[derive(Serialize, Deserialize)]
pub struct Fetcher {
    pub rank: Rank,
    pub host: String,
}

impl Fetcher {
    pub fn of(node: &Node) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into();
        Self { rank: node.rank(), host }
    }
}

/// Checksums of files, by their index in the manifest.
pub type Digests = BTreeMap<usize, blake3::Hash>;

pub fn digests(fingerprints: &Fingerprints) -> Digests {
    fingerprints.iter().map(|(&file, fingerprint)| (file, fingerprint.checksum)).collect()
}

pub fn encode(message: Result<&impl Serialize, &anyhow::Error>) -> Tensor {
    let message = message.map_err(|error| format!("{error:#}"));
    postcard::to_stdvec(&message).expect("messages are plain data").into()
}

/// The inner error is the sender's reason, made fit for a terminal.
pub fn decode<T: DeserializeOwned>(message: &Tensor) -> Result<Result<T, String>> {
    let message: Result<T, String> =
        postcard::from_bytes(message.as_bytes()?).context("a peer's message is malformed")?;
    Ok(message.map_err(|reason| inert(&reason)))
}

pub fn encode_header(header: Result<&impl Serialize, &anyhow::Error>) -> TensorSet {
    TensorSet::from([(HEADER, encode(header))])
}

pub fn decode_manifest(message: TensorSet) -> Result<Manifest> {
    let manifest: Manifest = header(&message)?;
    manifest.validate().context("the root's list of files is invalid")?;
    Ok(manifest)
}

pub fn encode_bundle(bundle: &Result<Bundle>) -> TensorSet {
    let header = (HEADER, encode(bundle.as_ref().map(|bundle| &bundle.checksums)));
    let data = bundle.iter().map(|bundle| (DATA, bundle.data.clone()));
    data.chain([header]).collect()
}

pub fn decode_bundle(mut message: TensorSet, pieces: Vec<Piece>) -> Result<Bundle> {
    let checksums = header(&message)?;
    let data = message.swap_remove(DATA).context("the root sent a bundle without data")?;
    let sent = data.byte_len();
    let expected = Piece::span(&pieces);
    ensure!(sent == expected, "the root sent a bundle of {sent} bytes, not {expected}");
    Ok(Bundle { pieces, data, checksums })
}

pub fn header<T: DeserializeOwned>(message: &TensorSet) -> Result<T> {
    let header = message.get(HEADER).context("the root is not running `railcast cast`")?;
    decode(header)?.map_err(|reason| anyhow!("rank {ROOT} failed: {reason}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_reason_is_inert_text() {
        let message = encode(Err::<&(), _>(&anyhow!("no \"é\x1b[2J\"\n")));
        assert_eq!(decode::<()>(&message).unwrap().unwrap_err(), r#"no "é\u{1b}[2J"\n"#);
    }
}
