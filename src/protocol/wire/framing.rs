//! Where frames begin and end in a link's stream: each follows its length, a little-endian `u32`.

use super::frame::Violation;
use crate::limits;

const PREFIX: usize = size_of::<u32>();

/// Makes a frame of whatever `encode` appends to `stream`.
#[inline]
pub(crate) fn append(stream: &mut Vec<u8>, encode: impl FnOnce(&mut Vec<u8>)) {
    let start = stream.len();
    stream.extend_from_slice(&[0; PREFIX]);
    encode(stream);
    let len = (stream.len() - start - PREFIX) as u32;
    stream[start..start + PREFIX].copy_from_slice(&len.to_le_bytes());
}

/// Finds the frames in a stream that comes in pieces. Only a frame that spans pieces is copied.
#[derive(Default)]
pub(crate) struct Splitter {
    partial: Vec<u8>,
}

impl Splitter {
    #[inline]
    pub fn push(
        &mut self,
        mut piece: &[u8],
        mut handle: impl FnMut(&[u8]) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        while !piece.is_empty() {
            if self.partial.is_empty()
                && let Some(whole) = piece.split_off(..needed(piece)?)
            {
                handle(&whole[PREFIX..])?;
            } else if self.gather(&mut piece)? {
                handle(&self.partial[PREFIX..])?;
                self.partial.clear();
                self.partial.shrink_to(4 * limits::SMALL_TENSOR);
            }
        }
        Ok(())
    }

    /// Takes more of a frame from `piece`, and says whether it is now whole.
    #[inline(never)]
    fn gather(&mut self, piece: &mut &[u8]) -> Result<bool, Violation> {
        let missing = needed(&self.partial)? - self.partial.len();
        let (more, rest) = piece.split_at(piece.len().min(missing));
        self.partial.extend_from_slice(more);
        *piece = rest;
        Ok(self.partial.len() == needed(&self.partial)?)
    }
}

/// How many bytes the frame that begins with `start` is known to have.
#[inline]
fn needed(start: &[u8]) -> Result<usize, Violation> {
    match start.first_chunk().map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize) {
        len @ ..=limits::FRAME => Ok(PREFIX + len),
        _ => Err("a frame is too long"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_any_cut_of_the_stream() {
        let mut stream = Vec::new();
        for len in 0..40 {
            append(&mut stream, |frame| frame.extend(vec![len as u8; len]));
        }
        for cut in 1..=stream.len() {
            let (mut splitter, mut seen) = (Splitter::default(), 0);
            for piece in stream.chunks(cut) {
                let pushed = splitter.push(piece, |frame| {
                    assert_eq!(frame, vec![seen as u8; seen]);
                    seen += 1;
                    Ok(())
                });
                assert_eq!(pushed, Ok(()));
            }
            assert_eq!(seen, 40);
        }
    }

    #[test]
    fn a_length_past_the_limit_is_refused_before_it_is_allocated() {
        let pushed = Splitter::default().push(&[0xff; 4], |_| Ok(()));
        assert_eq!(pushed, Err("a frame is too long"));
    }
}
