//! Conversions among `f32`, `f16` and `bf16`. They round to nearest even, as PyTorch's do.

use half::{f16, slice::HalfFloatSliceExt};

use crate::DType;

/// How many elements pass through the stack at once.
const BATCH: usize = 1024;
/// What PyTorch makes of any NaN on x86-64.
const BF16_NAN: u16 = 0xffff;

impl DType {
    /// Whether it is one of the types that can be cast to one another.
    pub(crate) fn is_castable(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    pub(crate) fn can_become(self, other: Self) -> bool {
        self == other || (self.is_castable() && other.is_castable())
    }

    /// The type in which elements travel to a destination of type `wanted`: the shorter one.
    pub(crate) fn on_the_way_to(self, wanted: Self) -> Self {
        if wanted.bits() <= self.bits() { wanted } else { self }
    }
}

/// Fills `to` with the elements of `from`. Neither need be aligned.
pub(crate) fn cast(from: &[u8], from_type: DType, to: &mut [u8], to_type: DType) {
    let mut floats = [0.0; BATCH];
    let from = from.chunks(BATCH * from_type.width());
    for (from, to) in from.zip(to.chunks_mut(BATCH * to_type.width())) {
        let floats = &mut floats[..from.len() / from_type.width()];
        widen(from, from_type, floats);
        narrow(floats, to, to_type);
    }
}

/// Undoes a cast from `to_type` to `f32`. Unlike a cast, this keeps the bits of a NaN.
pub(super) fn uncast(from: &[u8], to: &mut [u8], to_type: DType) {
    if to_type != DType::BF16 {
        return cast(from, DType::F32, to, to_type);
    }
    for (from, to) in from.as_chunks().0.iter().zip(to.as_chunks_mut().0) {
        *to = ((u32::from_ne_bytes(*from) >> 16) as u16).to_ne_bytes();
    }
}

fn widen(from: &[u8], dtype: DType, floats: &mut [f32]) {
    match dtype {
        DType::BF16 => {
            for (from, float) in from.as_chunks().0.iter().zip(floats) {
                *float = f32::from_bits(u32::from(u16::from_ne_bytes(*from)) << 16);
            }
        }
        DType::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..floats.len()];
            bytemuck::cast_slice_mut(halves).copy_from_slice(from);
            halves.convert_to_f32_slice(floats);
        }
        _ => bytemuck::cast_slice_mut(floats).copy_from_slice(from),
    }
}

fn narrow(floats: &[f32], to: &mut [u8], dtype: DType) {
    match dtype {
        // The `half` crate's loop has a branch, and is not vectorised.
        DType::BF16 => {
            for (float, to) in floats.iter().zip(to.as_chunks_mut().0) {
                let bits = float.to_bits();
                let rounded = (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16;
                *to = if float.is_nan() { BF16_NAN } else { rounded }.to_ne_bytes();
            }
        }
        DType::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..floats.len()];
            halves.convert_from_f32_slice(floats);
            to.copy_from_slice(bytemuck::cast_slice(halves));
        }
        _ => to.copy_from_slice(bytemuck::cast_slice(floats)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bf16_survives_being_widened_and_restored() {
        let all = Vec::from_iter((0..=u16::MAX).flat_map(u16::to_ne_bytes));
        let (mut wide, mut restored) = (vec![0; 2 * all.len()], vec![0; all.len()]);
        cast(&all, DType::BF16, &mut wide, DType::F32);
        uncast(&wide, &mut restored, DType::BF16);
        assert!(restored == all);
    }
}
