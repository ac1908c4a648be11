//! Finding the tensors in a file.
//!
//! A container's header only steers where chunks start and how they are coded. Every byte of the
//! file is stored whatever the header says, so a header that lies costs space and never data.

mod checksums;
mod gguf;
mod mentions;
mod numpy;
mod pickled;
mod safetensors;
mod shard_index;
mod strip;
mod torch;
mod views;
mod zip;
mod zip_directory;

use std::io;
use std::ops::Range;

use crate::{Element, ReadAt};
pub use checksums::TorchChecksums;
pub use mentions::Mentions;
pub(crate) use pickled::{Matrix, Pickled};
pub use shard_index::ShardIndex;
pub use strip::{Splice, StrippedIndex, StrippedTorch};
pub use torch::TorchFacts;
pub use views::{TensorView, TorchArchive};

/// The largest header, index or pickle that is parsed. safetensors itself stops at 100 MB.
const HEADER_BYTES_MAX: u64 = 100_000_000;
const TENSORS_MAX: usize = 1_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Safetensors,
    /// One zip archive: `torch.save`, or NumPy's `.npz`.
    Zip,
    /// Several zip archives end to end: a shard of a PyTorch distributed checkpoint.
    ZipSeries,
    Npy,
    Gguf,
}

/// The bytes of one tensor in its file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tensor {
    pub range: Range<u64>,
    pub element: Element,
}

/// What a file was found to hold.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Outline {
    /// The file's format. `None` unless the file is a whole, consistent container.
    pub format: Option<Format>,
    /// The tensors: in file order, not empty, not overlapping, and inside the file.
    pub tensors: Vec<Tensor>,
    /// What the pickle says, for a file written by `torch.save`.
    pub torch: Option<TorchFacts>,
}

impl Outline {
    /// Parses the file. One that does not parse has the default outline; only a failed read is an error.
    pub fn of(file: &dyn ReadAt) -> io::Result<Self> {
        or_default(Self::parse(file))
    }

    fn parse(file: &dyn ReadAt) -> Parsed<Self> {
        let mut outline = match read(file, 0, 9)?.as_slice() {
            [b'P', b'K', 3, 4, ..] => zip::outline(file)?,
            [b'G', b'G', b'U', b'F', ..] => Self::new(Format::Gguf, gguf::tensors(file)?),
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => {
                Self::new(Format::Npy, vec![numpy::tensor(file, 0..file.size())?])
            }
            [.., b'{'] => Self::new(Format::Safetensors, safetensors::tensors(file)?),
            _ => return Err(Stop::Malformed),
        };
        let tensors = &mut outline.tensors;
        require(tensors.len() <= TENSORS_MAX)?;
        require(tensors.iter().all(|tensor| {
            tensor.range.start <= tensor.range.end && tensor.range.end <= file.size()
        }))?;
        tensors.retain(|tensor| !tensor.range.is_empty());
        tensors.sort_unstable_by_key(|tensor| tensor.range.start);
        require(tensors.is_sorted_by(|a, b| a.range.end <= b.range.start))?;
        Ok(outline)
    }

    fn new(format: Format, tensors: Vec<Tensor>) -> Self {
        Self { format: Some(format), tensors, torch: None }
    }
}

impl Pickled {
    /// Finds the tensors in a pickle. A file that is no pickle has none.
    pub(crate) fn of(file: &dyn ReadAt) -> io::Result<Self> {
        or_default(pickled::tensors(file))
    }
}

fn or_default<T: Default>(parsed: Parsed<T>) -> io::Result<T> {
    match parsed {
        Ok(value) => Ok(value),
        Err(Stop::Malformed) => Ok(T::default()),
        Err(Stop::Io(error)) => Err(error),
    }
}

/// Why parsing stopped.
enum Stop {
    Malformed,
    Io(io::Error),
}

type Parsed<T> = Result<T, Stop>;

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Malformed } else { Self::Io(error) }
    }
}

fn require(condition: bool) -> Parsed<()> {
    if condition { Ok(()) } else { Err(Stop::Malformed) }
}

fn sure<T>(value: Option<T>) -> Parsed<T> {
    value.ok_or(Stop::Malformed)
}

/// Reads part of a header, whose place and length came from the file and may be anything.
fn read(file: &dyn ReadAt, offset: u64, length: u64) -> Parsed<Vec<u8>> {
    require(length <= HEADER_BYTES_MAX)?;
    Ok(file.read_vec(offset, length as usize)?)
}

/// Reads a little-endian integer of `width` bytes.
fn read_uint(file: &dyn ReadAt, offset: u64, width: usize) -> Parsed<u64> {
    sure(crate::wire::WireReader(&read(file, offset, width as u64)?).fixed(width))
}

fn span(start: u64, length: u64) -> Parsed<Range<u64>> {
    Ok(start..sure(start.checked_add(length))?)
}
