//! What a chunk's bytes are known to hold.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    /// Text, and anything unknown.
    Bytes,
    F8,
    F16,
    Bf16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    /// Quantised blocks of this many bytes.
    Block(u8),
}

/// The types that can be subtracted. A type's place here, from 1, is its code in frames and
/// catalogues.
const NUMBERS: [Element; 9] = {
    use Element::*;
    [F8, F16, Bf16, F32, F64, I8, I16, I32, I64]
};

impl Element {
    /// The type's code in frames and catalogues. Zero unless it is a number.
    pub fn code(self) -> u8 {
        NUMBERS.iter().position(|number| *number == self).map_or(0, |at| at as u8 + 1)
    }

    pub fn number(code: u8) -> Option<Self> {
        NUMBERS.get(usize::from(code).checked_sub(1)?).copied()
    }

    /// The integer type of this many bits, signed or not, since only its width matters.
    pub(crate) fn integer(bits: &str) -> Self {
        match bits {
            "8" => Self::I8,
            "16" => Self::I16,
            "32" => Self::I32,
            "64" => Self::I64,
            _ => Self::Bytes,
        }
    }

    /// An element's width, in bytes.
    pub fn width(self) -> usize {
        match self {
            Self::Bytes | Self::F8 | Self::I8 => 1,
            Self::F16 | Self::Bf16 | Self::I16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
            Self::Block(bytes) => bytes.into(),
        }
    }

    pub fn is_float(self) -> bool {
        self.exponent().1 != 0
    }

    /// Whether this type can be coded against `base`: the same type, or for fp32 a rounding of it.
    pub fn can_follow(self, base: Self) -> bool {
        self.code() != 0
            && (self == base || self == Self::F32 && matches!(base, Self::Bf16 | Self::F16))
    }

    /// The shift and mask that give a float's exponent, or eight bits of it.
    pub(crate) fn exponent(self) -> (u32, u8) {
        match self {
            Self::F8 => (3, 0x0f),
            Self::F16 => (10, 0x1f),
            Self::Bf16 => (7, 0xff),
            Self::F32 => (23, 0xff),
            Self::F64 => (52, 0xff),
            _ => (0, 0),
        }
    }
}
