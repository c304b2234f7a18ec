//! What only the token's holders can do: read and write addresses, and stamp messages.

use std::fmt;

use chacha20poly1305::{KeyInit, XChaCha20Poly1305, aead::Aead};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::frame::VERSION;

/// A key that is made from the token.
#[derive(Clone, Default)]
pub(crate) struct Secret(pub [u8; 32]);

/// It follows the wire format's version.
#[derive(Serialize, Deserialize)]
struct Sealed<'a> {
    nonce: [u8; 24],
    ciphertext: &'a [u8],
}

/// Why bytes cannot be opened.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unsealable {
    Garbled,
    Version(u32),
    Token,
}

impl Secret {
    fn hash(&self, purpose: &str, bytes: &[u8]) -> [u8; 32] {
        blake3::Hasher::new_keyed(&self.0)
            .update(purpose.as_bytes())
            .update(bytes)
            .finalize()
            .into()
    }

    fn cipher(&self) -> XChaCha20Poly1305 {
        XChaCha20Poly1305::new(&self.hash("cipher", &[]).into())
    }

    /// Encrypts `value`, so that the result can be kept where strangers read it.
    pub fn seal(&self, value: &impl Serialize) -> Vec<u8> {
        let plain = postcard::to_stdvec(value).expect("a vector can grow");
        // A nonce then recurs only with the same text, and needs no randomness.
        let nonce = *self.hash("nonce", &plain).first_chunk().expect("a hash is longer");
        let ciphertext = &self.cipher().encrypt(&nonce.into(), &plain[..]).expect("it is short");
        postcard::to_stdvec(&(VERSION, Sealed { nonce, ciphertext })).expect("a vector can grow")
    }

    pub fn open<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, Unsealable> {
        let (version, rest) = postcard::take_from_bytes(bytes).or(Err(Unsealable::Garbled))?;
        if version != VERSION {
            // Text and other stray bytes begin with a far higher number than any release has.
            let is_version = version < u32::from(b' ');
            return Err(if is_version {
                Unsealable::Version(version)
            } else {
                Unsealable::Garbled
            });
        }
        let Ok((Sealed { nonce, ciphertext }, [])) = postcard::take_from_bytes(rest) else {
            return Err(Unsealable::Garbled);
        };
        let plain = self.cipher().decrypt(&nonce.into(), ciphertext).or(Err(Unsealable::Token))?;
        match postcard::take_from_bytes(&plain) {
            Ok((value, [])) => Ok(value),
            _ => Err(Unsealable::Garbled),
        }
    }

    /// A hash of `words` that no stranger can make.
    pub fn stamp(&self, words: [u64; 4]) -> u64 {
        let hash = self.hash("stamp", words.map(u64::to_le_bytes).as_flattened());
        u64::from_le_bytes(*hash.first_chunk().expect("a hash is longer"))
    }
}

impl Unsealable {
    /// `what` is what the bytes were taken for, such as "a node's address".
    pub fn explain(&self, what: &str) -> String {
        match self {
            Self::Garbled => format!("that is not {what}, or not all of one"),
            Self::Version(version) => format!(
                "if that is {what}, it is of version {version} of the protocol, and this node \
                 speaks version {VERSION}; run the same release of railcast everywhere"
            ),
            Self::Token => {
                format!("that is {what} from a node with another RAILCAST_TOKEN, or it is damaged")
            }
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_secret_opens_what_is_sealed_and_only_whole() {
        let (ours, text) = (Secret([1; 32]), "the secret of a rail".to_owned());
        let sealed = ours.seal(&text);
        assert!(!sealed.windows(6).any(|window| window == b"secret"));
        assert_eq!(ours.open(&sealed), Ok(text));
        assert_eq!(Secret([2; 32]).open::<String>(&sealed), Err(Unsealable::Token));
        for at in 0..sealed.len() {
            let mut damaged = sealed.clone();
            damaged[at] ^= 1;
            assert!(ours.open::<String>(&damaged).is_err());
            assert!(ours.open::<String>(&sealed[..at]).is_err());
        }
    }
}
