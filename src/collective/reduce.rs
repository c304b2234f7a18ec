//! The arithmetic of reductions.

use std::fmt;

use bytemuck::Pod;
use serde::{Deserialize, Serialize};

use crate::{
    DType, Error, Result,
    tensor::{copier::prefetch_after, shard::cast::cast},
};

/// Bytes that are reduced at a time. With so few, all terms stream from memory at once.
const BLOCK: usize = 256;
/// Elements at a time, if they are cast. That has a cost for each call.
const CAST_BLOCK: usize = 2048;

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
/// From the second array to the third. The type is that of the tensor.
type Convert = fn(DType, &[u8], &mut [u8]);

/// One operation on one type. The order of its inputs fixes the result's bits.
#[derive(Clone, Copy)]
pub(super) struct Reducer {
    dtype: DType,
    /// Set if totals have a wider type than the tensor's elements.
    widening: Option<Widening>,
    combine: Combine,
    divide: Option<Divide>,
}

#[derive(Clone, Copy)]
struct Widening {
    width: usize,
    widen: Convert,
    narrow: Convert,
}

/// What an array holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// A member's own, or the final result.
    Elements,
    /// Partial results.
    Totals,
}

const TO_F32: Widening = Widening {
    width: size_of::<f32>(),
    widen: |dtype, from, to| cast(from, dtype, to, DType::F32),
    narrow: |dtype, from, to| cast(from, DType::F32, to, dtype),
};

/// For averages, whose sums must not wrap around.
const TO_I128: Widening = Widening {
    width: size_of::<i128>(),
    widen: |dtype, from, to| {
        let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        for (from, to) in from.chunks(dtype.width()).zip(to.chunks_mut(size_of::<i128>())) {
            to.fill(if is_signed && from[from.len() - 1] >= 0x80 { 0xff } else { 0 });
            to[..from.len()].copy_from_slice(from);
        }
    },
    narrow: |dtype, from, to| {
        for (from, to) in from.chunks(size_of::<i128>()).zip(to.chunks_mut(dtype.width())) {
            to.copy_from_slice(&from[..to.len()]);
        }
    },
};
const _: () = assert!(cfg!(target_endian = "little"));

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
        Some((combine, None))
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
        combine.map(|combine| (combine, ($op == ReduceOp::Avg).then_some(divide)))
    }};
}

fn kernels(dtype: DType, op: ReduceOp) -> Option<(Combine, Option<Divide>)> {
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
        let is_narrow = matches!(dtype, DType::F16 | DType::BF16);
        let (combine, divide) = kernels(if is_narrow { DType::F32 } else { dtype }, op)
            .ok_or_else(|| Error::Invalid(format!("{dtype} cannot be reduced by {op}")))?;
        if op == ReduceOp::Avg && divide.is_none() {
            let combine: Combine = |a, b| zip(a, b, <i128>::wrapping_add);
            let divide: Divide = |a, n| map(a, |a: i128| a / n as i128);
            return Ok(Self { dtype, widening: Some(TO_I128), combine, divide: Some(divide) });
        }
        Ok(Self { dtype, widening: is_narrow.then_some(TO_F32), combine, divide })
    }

    /// The bytes of one value.
    pub fn width(&self, stage: Stage) -> usize {
        match (stage, self.widening) {
            (Stage::Totals, Some(widening)) => widening.width,
            _ => self.dtype.width(),
        }
    }

    pub fn widens(&self) -> bool {
        self.widening.is_some()
    }

    /// What values of that stage need in order to become totals, or to be made from those.
    fn widening_of(&self, stage: Stage) -> Option<Widening> {
        self.widening.filter(|_| stage == Stage::Elements)
    }

    /// Combines `terms`, in their order, into totals in `out`. If they stand for all of a group's
    /// `members`, `out` gets the final elements instead.
    pub fn reduce(&self, terms: &Terms<'_>, out: &mut [u8], members: Option<usize>) {
        let stage = Stage::of_result(members);
        let (width, out_width) = (self.width(Stage::Totals), self.width(stage));
        let term_width = self.width(terms.stage);
        let block_len = if self.widening.is_some() { CAST_BLOCK } else { BLOCK / width };
        let room = self.widening.map_or(0, |_| block_len.min(out.len() / out_width) * width);
        let (mut totals, mut widened) = (vec![0; room], vec![0; room]);
        for (block, out) in out.chunks_mut(block_len * out_width).enumerate() {
            prefetch_after(out);
            let (first, count) = (block * block_len, out.len() / out_width);
            let range = first * term_width..(first + count) * term_width;
            let blocks = terms.bytes.iter().map(|term| &term[range.clone()]);
            if let Some(Widening { narrow, .. }) = self.widening_of(stage) {
                let totals = &mut totals[..count * width];
                self.accumulate(blocks, terms.stage, totals, &mut widened, members);
                narrow(self.dtype, totals, out);
            } else {
                self.accumulate(blocks, terms.stage, out, &mut widened, members);
            }
        }
    }

    /// Turns `ours` into the final elements. It takes its turn between the other members' terms.
    ///
    /// Not for a reducer that [widens](Self::widens).
    pub fn reduce_in_place(&self, before: &[&[u8]], ours: &mut [u8], after: &[&[u8]]) {
        let (mut totals, members) = ([0; BLOCK], Some(before.len() + 1 + after.len()));
        for (block, ours) in ours.chunks_mut(BLOCK).enumerate() {
            let range = block * BLOCK..block * BLOCK + ours.len();
            let totals = &mut totals[..ours.len()];
            let terms = (before.iter().map(|term| &term[range.clone()]))
                .chain([&*ours])
                .chain(after.iter().map(|term| &term[range.clone()]));
            self.accumulate(terms, Stage::Totals, totals, &mut [], members);
            ours.copy_from_slice(totals);
        }
    }

    /// Fills `totals` with the reduction of the `terms`, which have as many values.
    fn accumulate<'a>(
        &self,
        terms: impl Iterator<Item = &'a [u8]>,
        stage: Stage,
        totals: &mut [u8],
        widened: &mut [u8],
        members: Option<usize>,
    ) {
        for (index, term) in terms.enumerate() {
            prefetch_after(term);
            let term = match self.widening_of(stage) {
                Some(Widening { widen, .. }) => {
                    widen(self.dtype, term, &mut widened[..totals.len()]);
                    &widened[..totals.len()]
                }
                None => term,
            };
            if index == 0 {
                totals.copy_from_slice(term);
            } else {
                (self.combine)(totals, term);
            }
        }
        if let (Some(divide), Some(members)) = (self.divide, members) {
            divide(totals, members);
        }
    }
}

impl Stage {
    /// That of a reduction which has come to all of the `members`, or with none has not.
    pub fn of_result(members: Option<usize>) -> Self {
        if members.is_some() { Self::Elements } else { Self::Totals }
    }
}

/// One or more arrays of one length.
pub(super) struct Terms<'a> {
    pub bytes: Vec<&'a [u8]>,
    pub stage: Stage,
}
