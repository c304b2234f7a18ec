//! Which elements of a box differ from the version before, and patches that carry only those.

use std::sync::Arc;

/// With more than one element in this many changed, the list would save little and cost memory.
const DENSEST: usize = 3;

/// Positions in row-major order, as the gaps between them in postcard's encoding. Most take a byte.
#[derive(Clone)]
pub(crate) struct Changes(Arc<[u8]>);

impl Changes {
    /// Compares elements of `width` bytes. There is no list if too many differ.
    pub fn between(old: &[u8], new: &[u8], width: usize) -> Option<Self> {
        let (most, bits) = (new.len() / width / DENSEST, 8 * width as u32);
        let (old_words, old_rest) = old.as_chunks();
        let (new_words, new_rest) = new.as_chunks();
        let (old_rest, new_rest) = (padded(old_rest), padded(new_rest));
        let words = old_words.iter().zip(new_words).chain([(&old_rest, &new_rest)]);
        let mut positions = Vec::new();
        for (index, (old, new)) in words.enumerate() {
            let mut difference = u64::from_le_bytes(*old) ^ u64::from_le_bytes(*new);
            while difference != 0 {
                let element = difference.trailing_zeros() / bits;
                difference &= !(u64::MAX >> (64 - bits) << (element * bits));
                positions.push(index * 8 / width + element as usize);
            }
            if positions.len() > most {
                return None;
            }
        }
        Some(Self::at(&positions))
    }

    /// The positions must rise.
    pub fn at(positions: &[usize]) -> Self {
        let gap = |next: &mut usize, &position: &usize| {
            Some(position - std::mem::replace(next, position + 1))
        };
        let gaps = Vec::from_iter(positions.iter().scan(0, gap));
        Self(postcard::to_stdvec(&gaps).expect("a vector can grow").into())
    }

    pub fn positions(&self) -> Vec<usize> {
        decode(&self.0).expect("we encoded or checked it").0
    }

    /// The list, and then the values that `elements` has at its positions.
    pub fn patch(&self, elements: &[u8], width: usize) -> Vec<u8> {
        let mut patch = self.0.to_vec();
        for position in self.positions() {
            patch.extend_from_slice(&elements[position * width..][..width]);
        }
        patch
    }

    /// Writes a patch's values to `elements`, and returns its list. There is none if it is malformed.
    pub fn apply(patch: &[u8], elements: &mut [u8], width: usize) -> Option<Self> {
        let (positions, values) = decode(patch)?;
        let is_inside = positions.last().is_none_or(|&last| last < elements.len() / width);
        if !is_inside || values.len() != positions.len() * width {
            return None;
        }
        for (position, value) in positions.into_iter().zip(values.chunks_exact(width)) {
            elements[position * width..][..width].copy_from_slice(value);
        }
        Some(Self(patch[..patch.len() - values.len()].into()))
    }
}

fn padded(rest: &[u8]) -> [u8; 8] {
    let mut word = [0; 8];
    word[..rest.len()].copy_from_slice(rest);
    word
}

/// The positions of a list, and the bytes that follow it.
fn decode(bytes: &[u8]) -> Option<(Vec<usize>, &[u8])> {
    let (mut positions, rest) = postcard::take_from_bytes::<Vec<usize>>(bytes).ok()?;
    let mut next = 0;
    for position in &mut positions {
        *position = position.checked_add(next)?;
        next = position.checked_add(1)?;
    }
    Some((positions, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_turns_the_old_elements_into_the_new() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..500 {
            let (width, count) = (1 << random.usize(..4), random.usize(1..400));
            let mut old = Vec::from_iter((0..count * width).map(|_| random.u8(..)));
            let (mut new, rarity) = (old.clone(), random.usize(1..200));
            let changed = Vec::from_iter((0..count).filter(|_| random.usize(..rarity) == 0));
            for position in &changed {
                new[position * width + random.usize(..width)] ^= 1 << random.u8(..8);
            }
            let Some(changes) = Changes::between(&old, &new, width) else {
                assert!(changed.len() > count / DENSEST);
                continue;
            };
            let patch = changes.patch(&new, width);
            assert!(Changes::apply(&patch[..patch.len() - 1], &mut old, width).is_none());
            assert_eq!(Changes::apply(&patch, &mut old, width).unwrap().positions(), changed);
            assert_eq!(old, new);
        }
    }
}
