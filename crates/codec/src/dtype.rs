//! The types of a tensor's elements, as safetensors and PyTorch name them.

use half::{bf16, f16};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dtype {
    pub safetensors: &'static str,
    /// The type's name in PyTorch, after `torch.`.
    pub torch: &'static str,
    /// The name of PyTorch's storage class for the type, before `Storage`, if it has its own.
    storage: &'static str,
    pub bytes: u64,
}

const fn dtype(
    safetensors: &'static str,
    torch: &'static str,
    storage: &'static str,
    bytes: u64,
) -> Dtype {
    Dtype { safetensors, torch, storage, bytes }
}

impl Dtype {
    pub const BF16: Self = dtype("BF16", "bfloat16", "BFloat16", 2);
    pub const F16: Self = dtype("F16", "float16", "Half", 2);
    pub const F32: Self = dtype("F32", "float32", "Float", 4);
    pub const F64: Self = dtype("F64", "float64", "Double", 8);

    const ALL: [Self; 19] = [
        Self::BF16,
        Self::F16,
        Self::F32,
        Self::F64,
        dtype("BOOL", "bool", "Bool", 1),
        dtype("U8", "uint8", "Byte", 1),
        dtype("I8", "int8", "Char", 1),
        dtype("I16", "int16", "Short", 2),
        dtype("I32", "int32", "Int", 4),
        dtype("I64", "int64", "Long", 8),
        dtype("C64", "complex64", "ComplexFloat", 8),
        dtype("U16", "uint16", "", 2),
        dtype("U32", "uint32", "", 4),
        dtype("U64", "uint64", "", 8),
        dtype("F8_E4M3", "float8_e4m3fn", "", 1),
        dtype("F8_E5M2", "float8_e5m2", "", 1),
        dtype("F8_E4M3FNUZ", "float8_e4m3fnuz", "", 1),
        dtype("F8_E5M2FNUZ", "float8_e5m2fnuz", "", 1),
        dtype("F8_E8M0", "float8_e8m0fnu", "", 1),
    ];

    pub fn of_safetensors(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|own| own.safetensors == name)
    }

    /// The type with a PyTorch name such as `float32` or `FloatStorage`.
    pub fn of_torch(name: &str) -> Option<Self> {
        let storage = name.strip_suffix("Storage").filter(|stem| !stem.is_empty());
        Self::ALL.into_iter().find(|own| own.torch == name || Some(own.storage) == storage)
    }

    /// Whether this is a float that can be cast. Eight-bit floats do not count, since they mean
    /// nothing without their scales.
    pub fn can_be_cast(self) -> bool {
        Self::ALL[..4].contains(&self)
    }

    /// The first element of these bytes, if it can be cast.
    pub fn float(self, bytes: &[u8]) -> Option<f64> {
        match self {
            Self::BF16 => Some(bf16::from_le_bytes(*bytes.first_chunk()?).into()),
            Self::F16 => Some(f16::from_le_bytes(*bytes.first_chunk()?).into()),
            Self::F32 => Some(f32::from_le_bytes(*bytes.first_chunk()?).into()),
            Self::F64 => Some(f64::from_le_bytes(*bytes.first_chunk()?)),
            _ => None,
        }
    }

    /// Appends floats of this type as bf16, fp16 or fp32. Like PyTorch, it goes by way of fp32, and
    /// rounds to the nearest, with ties to even.
    pub fn cast(self, bytes: &[u8], to: Self, out: &mut Vec<u8>) {
        fn each<const N: usize>(
            bytes: &[u8],
            read: impl Fn([u8; N]) -> f32,
            to: Dtype,
            out: &mut Vec<u8>,
        ) {
            let floats = bytes.as_chunks::<N>().0.iter().map(|element| read(*element));
            match to {
                Dtype::BF16 => {
                    out.extend(floats.flat_map(|value| bf16::from_f32(value).to_le_bytes()))
                }
                Dtype::F16 => {
                    out.extend(floats.flat_map(|value| f16::from_f32(value).to_le_bytes()))
                }
                _ => out.extend(floats.flat_map(f32::to_le_bytes)),
            }
        }
        match self {
            Self::BF16 => each(bytes, |element| bf16::from_le_bytes(element).into(), to, out),
            Self::F16 => each(bytes, |element| f16::from_le_bytes(element).into(), to, out),
            Self::F32 => each(bytes, f32::from_le_bytes, to, out),
            _ => each(bytes, |element| f64::from_le_bytes(element) as f32, to, out),
        }
    }
}
