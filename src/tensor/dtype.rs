//! Element types.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! dtypes {
    ($($variant:ident $name:literal $bits:literal $($safetensors:ident)? $doc:literal,)*) => {
        /// The type of a tensor's elements: any that safetensors has, and PyTorch's pairs of `F4`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = $doc] $variant,)*
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The size of one element in bits.
            pub fn bits(self) -> usize {
                match self { $(Self::$variant => $bits,)* }
            }

            /// The size of one element in bytes, which is 0 if it is packed.
            pub(crate) fn width(self) -> usize {
                self.bits() / 8
            }

            fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub(super) fn from_safetensors(dtype: safetensors::Dtype) -> Option<Self> {
                match dtype {
                    $($(safetensors::Dtype::$safetensors => Some(Self::$variant),)?)*
                    _ => None,
                }
            }
        }
    };
}

// A type's position is its number on the wire, so new ones go last.
dtypes! {
    Bool "bool" 8 BOOL "One byte, 0 or 1.",
    U8 "u8" 8 U8 "Unsigned 8-bit integer, or a raw byte.",
    U16 "u16" 16 U16 "Unsigned 16-bit integer.",
    U32 "u32" 32 U32 "Unsigned 32-bit integer.",
    U64 "u64" 64 U64 "Unsigned 64-bit integer.",
    I8 "i8" 8 I8 "Signed 8-bit integer.",
    I16 "i16" 16 I16 "Signed 16-bit integer.",
    I32 "i32" 32 I32 "Signed 32-bit integer.",
    I64 "i64" 64 I64 "Signed 64-bit integer.",
    F16 "f16" 16 F16 "IEEE half precision.",
    BF16 "bf16" 16 BF16 "Brain floating point.",
    F32 "f32" 32 F32 "IEEE single precision.",
    F64 "f64" 64 F64 "IEEE double precision.",
    C64 "c64" 64 C64 "A complex number made of two `f32`.",
    F8E4M3 "f8e4m3" 8 F8_E4M3 "8-bit float with 4 exponent bits.",
    F8E5M2 "f8e5m2" 8 F8_E5M2 "8-bit float with 5 exponent bits.",
    F8E8M0 "f8e8m0" 8 F8_E8M0 "8-bit power-of-two scale.",
    F8E4M3Fnuz "f8e4m3fnuz" 8 F8_E4M3FNUZ "As `F8E4M3`, with no infinity or negative zero.",
    F8E5M2Fnuz "f8e5m2fnuz" 8 F8_E5M2FNUZ "As `F8E5M2`, with no infinity or negative zero.",
    F6E2M3 "f6e2m3" 6 F6_E2M3 "Packed 6-bit float with 2 exponent bits.",
    F6E3M2 "f6e3m2" 6 F6_E3M2 "Packed 6-bit float with 3 exponent bits.",
    F4 "f4" 4 F4 "Packed 4-bit float.",
    F4x2 "f4x2" 8 "Two 4-bit floats in a byte, which PyTorch counts as one element.",
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type that tensors can hold. Element types without one are reached as bytes.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The matching element type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements! {
    u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64
}
