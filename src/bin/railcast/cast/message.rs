//! What the ranks of a cast say to each other.
//!
//! Every message is a value or the reason why its sender has none, so no rank is left to guess.

use anyhow::{Context, Result, anyhow, ensure};
use railcast::{Rank, Tensor, TensorSet};
use serde::{Serialize, de::DeserializeOwned};

use super::files::{Manifest, Piece, Window};

pub const ROOT: Rank = 0;
/// The key under which each receiver tells the root whether it has the files.
pub const OUTCOME: &str = "cast/outcome";

const HEADER: &str = "header";
const DATA: &str = "data";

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

pub fn encode_manifest(manifest: &Result<Manifest>) -> TensorSet {
    TensorSet::from([(HEADER, encode(manifest.as_ref()))])
}

pub fn decode_manifest(message: TensorSet) -> Result<Manifest> {
    let manifest: Manifest = header(&message)?;
    manifest.validate().context("the root's list of files is invalid")?;
    Ok(manifest)
}

pub fn encode_window(window: &Result<Window>) -> TensorSet {
    let header = (HEADER, encode(window.as_ref().map(|window| &window.checksums)));
    let data = window.iter().map(|window| (DATA, window.data.clone()));
    data.chain([header]).collect()
}

pub fn decode_window(mut message: TensorSet, pieces: Vec<Piece>) -> Result<Window> {
    let checksums = header(&message)?;
    let data = message.swap_remove(DATA).context("the root sent a window without data")?;
    let (sent, expected) = (data.byte_len(), Piece::span(&pieces));
    ensure!(sent == expected, "the root sent a window of {sent} bytes, not {expected}");
    Ok(Window { pieces, data, checksums })
}

fn header<T: DeserializeOwned>(message: &TensorSet) -> Result<T> {
    let header = message.get(HEADER).context("the root is not running `railcast cast`")?;
    decode(header)?.map_err(|reason| anyhow!("rank {ROOT} failed: {reason}"))
}

/// Escapes what a terminal would act on, and leaves names that are already quoted as they are.
fn inert(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\'' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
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
