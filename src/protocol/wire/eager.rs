//! The frame of a small tensor.
//!
//! Its cost is most of a message's latency, so unlike a [`Frame`](super::frame::Frame) it is
//! written straight from the caller's key and tensor, and matched to its receive where it lies.

use super::{
    frame::Violation,
    key::{KeyRef, OwnedKey, Step},
};
use crate::{DType, Tensor, TensorInfo, limits, tensor::Dims};

/// The first byte of an eager tensor, which that of no other frame can be.
const KIND: u8 = 0xff;
/// Flags below the length of the key's name.
const HAS_STEP: u64 = 1;
const IS_INTERNAL: u64 = 2;

pub(crate) struct Eager<'a> {
    pub key: KeyRef<'a>,
    pub info: TensorInfo,
    pub bytes: &'a [u8],
}

pub(crate) fn is_small(info: &TensorInfo) -> bool {
    info.byte_len() <= limits::SMALL_TENSOR
}

impl<'a> Eager<'a> {
    #[inline]
    pub fn encode(key: &OwnedKey, tensor: &Tensor, stream: &mut Vec<u8>) {
        let KeyRef { step, name } = key.as_ref();
        let info = tensor.info();
        stream.extend_from_slice(&[KIND, info.dtype() as u8, info.tag(), info.shape().len() as u8]);
        let flags =
            step.map_or(0, |step| HAS_STEP | if step.is_internal() { IS_INTERNAL } else { 0 });
        put(stream, (name.len() as u64) << 2 | flags);
        stream.extend_from_slice(name);
        if let Some(step) = step {
            put(stream, step.number);
        }
        for &size in info.shape().iter() {
            put(stream, size as u64);
        }
        tensor.gather(0..info.byte_len(), stream);
    }

    pub fn is_one(frame: &[u8]) -> bool {
        frame.first() == Some(&KIND)
    }

    #[inline]
    pub fn decode(frame: &'a [u8]) -> Result<Self, Violation> {
        const MALFORMED: Violation = "a small tensor is malformed";
        let (&[_, dtype, tag, dims], mut rest) = frame.split_first_chunk().ok_or(MALFORMED)?;
        let both = take(&mut rest).ok_or(MALFORMED)?;
        let name_len = both >> 2;
        let is_internal = both & IS_INTERNAL != 0;
        if name_len > limits::TEXT as u64 {
            return Err("a name is too long");
        }
        let name = rest.split_off(..name_len as usize).ok_or(MALFORMED)?;
        let step = if both & HAS_STEP == 0 {
            None
        } else {
            Some(Step::new(is_internal, take(&mut rest).ok_or(MALFORMED)?))
        };
        let mut shape = Dims::new();
        for _ in 0..dims {
            shape.push(take(&mut rest).and_then(|size| size.try_into().ok()).ok_or(MALFORMED)?);
        }
        let dtype = *DType::ALL.get(usize::from(dtype)).ok_or(MALFORMED)?;
        let info = TensorInfo::tagged(dtype, shape, tag).map_err(|_| MALFORMED)?;
        if rest.len() != info.byte_len() || !is_small(&info) {
            return Err("a tensor's bytes do not fit its shape");
        }
        Ok(Self { key: KeyRef { step, name }, info, bytes: rest })
    }
}

/// Appends a number in LEB128: seven bits to a byte, the lowest first.
#[inline]
fn put(stream: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        stream.push(number as u8 | 0x80);
        number >>= 7;
    }
    stream.push(number as u8);
}

#[inline]
fn take(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    let mut shift = 0;
    loop {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte & 0x7f).checked_shl(shift)?;
        if byte < 0x80 {
            return Some(number);
        }
        shift += 7;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(step: Option<Step>, name: &str, tensor: &Tensor) -> Vec<u8> {
        let mut frame = Vec::new();
        Eager::encode(&OwnedKey { step, name: name.into() }, tensor, &mut frame);
        frame
    }

    #[test]
    fn its_bytes_are_as_documented() {
        let frame = encoded(Some(Step::callers(300)), "k", &Tensor::from(vec![7u8, 8]).with_tag(9));
        assert_eq!(frame, [0xff, 1, 9, 1, 5, b'k', 0xac, 2, 2, 7, 8]);
    }

    #[test]
    fn any_key_type_and_shape_comes_back_and_no_other_length_does() {
        let mut die = fastrand::Rng::with_seed(1);
        let shapes: [&[usize]; 4] = [&[4], &[0, 1 << 40], &[128, 1, 2, 1, 1, 2], &[]];
        for (&dtype, shape) in DType::ALL.iter().flat_map(|it| shapes.map(|shape| (it, shape))) {
            let Ok(info) = TensorInfo::new(dtype, shape) else { continue };
            let bytes = Vec::from_iter((0..info.byte_len()).map(|_| die.u8(..)));
            let tensor = Tensor::from_owner(bytes.clone(), dtype, shape).unwrap();
            let step = die.bool().then(|| Step::new(die.bool(), u64::MAX >> die.u32(..64)));
            let name = "é".repeat([0, 3, 32, limits::TEXT / 2][die.usize(..4)]);
            let mut frame = encoded(step, &name, &tensor);

            let eager = Eager::decode(&frame).unwrap();
            assert_eq!((eager.key.step, eager.key.name), (step, name.as_bytes()));
            assert_eq!((&eager.info, eager.bytes), (&info, &bytes[..]));
            assert!((0..frame.len()).all(|len| Eager::decode(&frame[..len]).is_err()));
            frame.push(0);
            assert!(Eager::decode(&frame).is_err());
        }
    }

    #[test]
    fn what_passes_a_limit_is_refused() {
        let refusal = |frame: &[u8]| Eager::decode(frame).err();
        let long_name = encoded(None, &"x".repeat(limits::TEXT + 1), &Tensor::scalar(0u8));
        assert_eq!(refusal(&long_name), Some("a name is too long"));
        assert!(refusal(&encoded(None, "", &vec![0u8; limits::SMALL_TENSOR + 1].into())).is_some());
        let with_dims = |dims| [&[KIND, 1, 0, dims, 0][..], &vec![1; dims.into()], &[0]].concat();
        assert_eq!([64, 65].map(|dims| refusal(&with_dims(dims)).is_some()), [false, true]);
        assert!(refusal(&[KIND, DType::ALL.len() as u8, 0, 0, 0, 0]).is_some());
        assert!(refusal(&[KIND; 32]).is_some(), "a number that never ends");
    }
}
