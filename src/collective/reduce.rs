//! The arithmetic of reductions.

use std::fmt;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use crate::{DType, Error, Result, tensor::shard::cast::cast};

/// Elements that are reduced at a time, so that their accumulators stay in the first cache.
const BLOCK: usize = 2048;

/// How a reduction combines elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Integers wrap around. For booleans it is `Or`.
    Sum,
    /// Integers wrap around. For booleans it is `And`.
    Product,
    /// A NaN wins.
    Min,
    /// A NaN wins.
    Max,
    /// The sum over the number of members. Integers round toward zero.
    Avg,
    /// Bitwise, of integers or booleans.
    And,
    /// Likewise.
    Or,
    /// Likewise.
    Xor,
}

impl ReduceOp {
    /// Every operation.
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::Avg,
        Self::And,
        Self::Or,
        Self::Xor,
    ];
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

type Combine = fn(&mut [u8], &[u8]);
type Divide = fn(&mut [u8], usize);

/// One operation on one type. The order of its inputs fixes the result's bits.
#[derive(Clone, Copy)]
pub(super) struct Reducer {
    /// The type of partial results.
    pub accumulator: DType,
    combine: Combine,
    divide: Option<Divide>,
}

/// The compiler turns this loop into vector instructions.
#[inline(always)]
fn zip<T: Pod>(totals: &mut [u8], terms: &[u8], combine: impl Fn(T, T) -> T) {
    let width = size_of::<T>();
    for (total, term) in totals.chunks_exact_mut(width).zip(terms.chunks_exact(width)) {
        let combined =
            combine(bytemuck::pod_read_unaligned(total), bytemuck::pod_read_unaligned(term));
        total.copy_from_slice(bytemuck::bytes_of(&combined));
    }
}

#[inline(always)]
fn map<T: Pod>(totals: &mut [u8], change: impl Fn(T) -> T) {
    for total in totals.chunks_exact_mut(size_of::<T>()) {
        let changed = change(bytemuck::pod_read_unaligned(total));
        total.copy_from_slice(bytemuck::bytes_of(&changed));
    }
}

macro_rules! of_integers {
    ($type:ty, $op:expr) => {{
        let combine: Combine = match $op {
            ReduceOp::Sum | ReduceOp::Avg => |a, b| zip(a, b, <$type>::wrapping_add),
            ReduceOp::Product => |a, b| zip(a, b, <$type>::wrapping_mul),
            ReduceOp::Min => |a, b| zip(a, b, <$type>::min),
            ReduceOp::Max => |a, b| zip(a, b, <$type>::max),
            ReduceOp::And => |a, b| zip(a, b, |a: $type, b| a & b),
            ReduceOp::Or => |a, b| zip(a, b, |a: $type, b| a | b),
            ReduceOp::Xor => |a, b| zip(a, b, |a: $type, b| a ^ b),
        };
        let divide: Divide = |a, n| map(a, |a: $type| (i128::from(a) / n as i128) as $type);
        Some((combine, divide))
    }};
}

macro_rules! of_floats {
    ($type:ty, $op:expr) => {{
        let combine: Option<Combine> = match $op {
            ReduceOp::Sum | ReduceOp::Avg => Some(|a, b| zip(a, b, |a: $type, b| a + b)),
            ReduceOp::Product => Some(|a, b| zip(a, b, |a: $type, b| a * b)),
            ReduceOp::Min => {
                Some(|a, b| zip(a, b, |a: $type, b| if b < a || b.is_nan() { b } else { a }))
            }
            ReduceOp::Max => {
                Some(|a, b| zip(a, b, |a: $type, b| if b > a || b.is_nan() { b } else { a }))
            }
            ReduceOp::And | ReduceOp::Or | ReduceOp::Xor => None,
        };
        let divide: Divide = |a, n| map(a, |a: $type| a / n as $type);
        combine.map(|combine| (combine, divide))
    }};
}

fn kernels(dtype: DType, op: ReduceOp) -> Option<(Combine, Divide)> {
    match (dtype, op) {
        (DType::Bool, ReduceOp::Avg) => None,
        (DType::Bool, ReduceOp::Sum) => kernels(DType::U8, ReduceOp::Or),
        (DType::Bool | DType::U8, _) => of_integers!(u8, op),
        (DType::U16, _) => of_integers!(u16, op),
        (DType::U32, _) => of_integers!(u32, op),
        (DType::U64, _) => of_integers!(u64, op),
        (DType::I8, _) => of_integers!(i8, op),
        (DType::I16, _) => of_integers!(i16, op),
        (DType::I32, _) => of_integers!(i32, op),
        (DType::I64, _) => of_integers!(i64, op),
        (DType::F32, _) | (DType::C64, ReduceOp::Sum | ReduceOp::Avg) => of_floats!(f32, op),
        (DType::F64, _) => of_floats!(f64, op),
        _ => None,
    }
}

impl Reducer {
    pub fn new(dtype: DType, op: ReduceOp) -> Result<Self> {
        let accumulator = if dtype.is_castable() { DType::F32 } else { dtype };
        let (combine, divide) = kernels(accumulator, op)
            .ok_or_else(|| Error::Invalid(format!("{dtype} cannot be reduced by {op}")))?;
        Ok(Self { accumulator, combine, divide: (op == ReduceOp::Avg).then_some(divide) })
    }

    /// Combines `terms`, in their order, into `out`. If those stand for all of a group's `members`, the
    /// result is final.
    pub fn reduce(
        &self,
        terms: Terms<'_>,
        out: &mut [u8],
        out_type: DType,
        members: Option<usize>,
    ) {
        let (count, width) = (out.len() / out_type.width(), self.accumulator.width());
        let mut totals = vec![0; count.min(BLOCK) * width];
        let mut widened = vec![0; if terms.dtype == self.accumulator { 0 } else { totals.len() }];
        for (block, out) in out.chunks_mut(BLOCK * out_type.width()).enumerate() {
            let (first, count) = (block * BLOCK, out.len() / out_type.width());
            let range = first * terms.dtype.width()..(first + count) * terms.dtype.width();
            let totals = &mut totals[..count * width];
            convert(&terms.bytes[0][range.clone()], terms.dtype, totals, self.accumulator);
            for term in &terms.bytes[1..] {
                if terms.dtype == self.accumulator {
                    (self.combine)(totals, &term[range.clone()]);
                } else {
                    let widened = &mut widened[..totals.len()];
                    convert(&term[range.clone()], terms.dtype, widened, self.accumulator);
                    (self.combine)(totals, widened);
                }
            }
            if let (Some(divide), Some(members)) = (self.divide, members) {
                divide(totals, members);
            }
            convert(totals, self.accumulator, out, out_type);
        }
    }
}

/// One or more arrays of one length.
pub(super) struct Terms<'a> {
    pub bytes: Vec<&'a [u8]>,
    pub dtype: DType,
}

fn convert(from: &[u8], from_type: DType, to: &mut [u8], to_type: DType) {
    if from_type == to_type { to.copy_from_slice(from) } else { cast(from, from_type, to, to_type) }
}
