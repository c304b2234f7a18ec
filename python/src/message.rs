//! A tree's named arrays as one tensor, so that a `send` of them is delivered whole or not at all.
//!
//! It has a magic number, the length of a JSON list of names and descriptions, that list, and then
//! each array's bytes.

use railcast::{DType, Node, Result, Tensor, TensorSet, foreign};

const TAG: u8 = 4;
const MAGIC: &[u8; 8] = b"railtree";
const PREFIX: usize = 16;
/// Each array starts at a multiple of this.
const ALIGN: usize = 64;

/// An array's name, type, shape and tag.
type Entry = (String, DType, Vec<usize>, u8);

pub fn pack(node: &Node, arrays: &TensorSet) -> Result<Tensor> {
    let entry = |(name, tensor): (&str, &Tensor)| -> Entry {
        (name.into(), tensor.dtype(), tensor.shape().into(), tensor.info().tag())
    };
    let list =
        serde_json::to_vec(&Vec::from_iter(arrays.iter().map(entry))).expect("it is plain data");
    let header = [&MAGIC[..], &(list.len() as u64).to_le_bytes(), &list].concat();
    let (mut len, zeros) = (header.len(), Tensor::from(vec![0u8; ALIGN]));
    let mut parts = vec![Tensor::from(header)];
    for (_, tensor) in arrays.iter() {
        let start = len.next_multiple_of(ALIGN);
        parts.extend([zeros.clone().narrow(0, 0..start - len)?, tensor.clone()]);
        len = start + tensor.byte_len();
    }
    Ok(foreign::concatenate(node, parts)?.with_tag(TAG))
}

/// Views of the arrays, if the tensor has been packed.
pub fn unpack(message: &Tensor) -> Option<TensorSet> {
    if message.info().tag() != TAG || message.dtype() != DType::U8 {
        return None;
    }
    let (len, rest) = message.as_bytes().ok()?.strip_prefix(MAGIC)?.split_first_chunk()?;
    let list = rest.get(..usize::try_from(u64::from_le_bytes(*len)).ok()?)?;
    let (mut end, mut arrays) = (PREFIX + list.len(), TensorSet::new());
    for (name, dtype, shape, tag) in serde_json::from_slice::<Vec<Entry>>(list).ok()? {
        let bits = shape.iter().try_fold(dtype.bits(), |bits, &size| bits.checked_mul(size))?;
        let start = end.next_multiple_of(ALIGN);
        end = start.checked_add(bits / 8)?;
        let bytes = message.clone().narrow(0, start..end).ok()?;
        arrays.insert(name, bytes.reinterpret(dtype, &shape).ok()?.with_tag(tag));
    }
    Some(arrays)
}
