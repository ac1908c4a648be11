//! Finding the weights in a file that is a pickle: NumPy and JAX arrays, PyTorch's storages, and
//! `torch.save`'s format from before 1.6.
//!
//! Such a file has no index, so its pickle is copied without the bytes of its arrays, and then parsed.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::{Parsed, Stop, Tensor, read, read_uint, require, span, sure, torch};
use crate::pickle::{Editable, Id, Pickle, Value};
use crate::wire::WireReader;
use crate::{Element, ReadAt};

/// The first of the pickles that the older `torch.save` writes.
const TORCH_MAGIC: &[u8] = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.";
/// The largest pickle without its arrays: enough for 50,000 arrays. What has more structure than
/// this is data, and not a model.
const SKELETON_BYTES_MAX: usize = 8 << 20;
/// The limit on depth, since values can hold one another in a cycle.
const DEPTH_MAX: usize = 32;
const KEY_BYTES_MAX: usize = 200;
const WINDOW_BYTES: u64 = 16 << 10;

/// The tensors in a pickle.
#[derive(Default)]
pub(crate) struct Pickled {
    /// PyTorch's storages.
    pub(crate) storages: Vec<Tensor>,
    /// NumPy's and JAX's arrays of floats that have two dimensions or more.
    pub(crate) matrices: Vec<Matrix>,
}

pub(crate) struct Matrix {
    pub(crate) tensor: Tensor,
    /// The keys and attributes that lead to the matrix, innermost first.
    pub(crate) keys: Vec<String>,
}

pub(super) fn tensors(file: &dyn ReadAt) -> Parsed<Pickled> {
    require(!file.is_far() && matches!(read(file, 0, 2)?[..], [0x80, 2..=5]))?;
    match storages(file, 0..file.size()) {
        Err(Stop::Malformed) => arrays(file, 0..file.size()),
        storages => Ok(Pickled { storages: storages?, matrices: Vec::new() }),
    }
}

/// Finds the storages in the older `torch.save` format. It has three pickles about itself, the
/// saved object, and a list of its storages' keys. Then comes each storage, after its count of
/// elements.
fn storages(file: &dyn ReadAt, within: Range<u64>) -> Parsed<Vec<Tensor>> {
    require(read(file, within.start, TORCH_MAGIC.len() as u64)? == TORCH_MAGIC)?;
    let mut source = PickleStream::new(file, within.clone());
    (0..3).try_for_each(|_| source.skeleton().map(drop))?;
    let (object, keys) = (source.skeleton()?, source.skeleton()?);
    let (object, keys) = (sure(Pickle::parse(&object))?, sure(Pickle::parse(&keys))?);
    let (elements, mut tensors, mut at) = (torch::storage_elements(&object), Vec::new(), source.at);
    for value in keys.values() {
        let Value::Text(key) = value else { continue };
        let element = *sure(elements.get(key))?;
        let bytes = sure(read_uint(file, at, 8)?.checked_mul(element.width() as u64))?;
        let range = span(at + 8, bytes)?;
        require(range.end <= within.end)?;
        at = range.end;
        tensors.push(Tensor { range, element });
    }
    require(at == within.end).map(|()| tensors)
}

fn arrays(file: &dyn ReadAt, within: Range<u64>) -> Parsed<Pickled> {
    let skeleton = PickleStream::new(file, within).skeleton()?;
    let (pickle, mut found) = (sure(Pickle::parse(&skeleton))?, Pickled::default());
    let mut seen = HashSet::new();
    let mut matrices = Vec::new();
    for value in pickle.values() {
        let Value::Tuple(items) = value else { continue };
        match items[..] {
            // An array's state, and the arguments that rebuild one under protocol 5.
            [_, shape, dtype, _, data] | [data, dtype, shape, _] => {
                matrices.extend(matrix(&pickle, shape, dtype, data).map(|tensor| (data, tensor)));
            }
            // PyTorch pickles a storage as a whole file of the older format.
            [data] if seen.insert(data) => {
                match place_of(&pickle, data).map(|range| storages(file, range)) {
                    None | Some(Err(Stop::Malformed)) => {}
                    Some(storages) => found.storages.extend(storages?),
                }
            }
            _ => {}
        }
    }
    if !matrices.is_empty() {
        let holders = Editable::parse(&skeleton).as_ref().map(holders).unwrap_or_default();
        for (data, tensor) in matrices {
            let path = std::iter::successors(holders.get(&data), |(holder, _)| holders.get(holder));
            let keys = path.take(DEPTH_MAX).filter_map(|(_, key)| Some(key.as_ref()?.to_string()));
            found.matrices.push(Matrix { tensor, keys: keys.collect() });
        }
    }
    Ok(found)
}

/// For each value, the first that holds it, and under which key.
fn holders<'a>(pickle: &Editable<'a>) -> HashMap<Id, (Id, Option<&'a str>)> {
    let mut holders = HashMap::new();
    for holder in pickle.ids() {
        let keyed = pickle.pairs(holder).iter().map(|[key, value]| {
            (*value, pickle.text(*key).filter(|key| key.len() <= KEY_BYTES_MAX))
        });
        for (value, key) in keyed.chain(pickle.parts(holder).map(|part| (part, None))) {
            holders.entry(value).or_insert((holder, key));
        }
    }
    holders
}

fn matrix(pickle: &Pickle<'_>, shape: Id, dtype: Id, data: Id) -> Option<Tensor> {
    pickle.item(&shape, 1)?.count()?;
    let Value::Object { call: Some([_, arguments]), .. } = pickle.get(&dtype) else { return None };
    let element = match pickle.item(arguments, 0)? {
        Value::Global(b"bfloat16") => Element::Bf16,
        Value::Text(b"f2") => Element::F16,
        Value::Text(b"f4") => Element::F32,
        Value::Text(b"f8") => Element::F64,
        _ => return None,
    };
    Some(Tensor { range: place_of(pickle, data)?, element })
}

/// Where a string of bytes that was left out of a skeleton is in the file.
fn place_of(pickle: &Pickle<'_>, bytes: Id) -> Option<Range<u64>> {
    let Value::Bytes(place) = pickle.get(&bytes) else { return None };
    let mut place = WireReader(place);
    Some(place.fixed(8)?..place.fixed(8)?)
}

/// Reads pickles one after another.
struct PickleStream<'a> {
    file: &'a dyn ReadAt,
    at: u64,
    end: u64,
    /// The bytes that were read last, and where they start.
    window: (Vec<u8>, u64),
}

impl<'a> PickleStream<'a> {
    fn new(file: &'a dyn ReadAt, within: Range<u64>) -> Self {
        Self { file, at: within.start, end: within.end, window: (Vec::new(), within.start) }
    }

    fn take(&mut self, length: u64) -> Parsed<&[u8]> {
        require(length <= (self.end - self.at).min(SKELETON_BYTES_MAX as u64))?;
        if self.at + length > self.window.1 + self.window.0.len() as u64 {
            let ahead = length.max(WINDOW_BYTES).min(self.end - self.at);
            self.window = (read(self.file, self.at, ahead)?, self.at);
        }
        let start = (self.at - self.window.1) as usize;
        self.at += length;
        Ok(&self.window.0[start..][..length as usize])
    }

    fn length(&mut self, width: usize) -> Parsed<u64> {
        sure(WireReader(self.take(width as u64)?).fixed(width))
    }

    /// The next pickle, in which each string of bytes is replaced by its start and end in the file.
    fn skeleton(&mut self) -> Parsed<Vec<u8>> {
        let mut skeleton = Vec::new();
        loop {
            require(skeleton.len() <= SKELETON_BYTES_MAX)?;
            let opcode = self.take(1)?[0];
            let operand = Operand::of(opcode);
            skeleton.push(if let Operand::Bytes(_) = operand { b'C' } else { opcode });
            match operand {
                Operand::Fixed(_) if opcode == b'.' => return Ok(skeleton),
                Operand::Fixed(width) => skeleton.extend(self.take(width as u64)?),
                Operand::Counted(width) => {
                    let length = self.length(width)?;
                    skeleton.extend(&length.to_le_bytes()[..width]);
                    skeleton.extend(self.take(length)?);
                }
                Operand::Bytes(width) => {
                    let length = self.length(width)?;
                    require(length <= self.end - self.at)?;
                    skeleton.push(16);
                    skeleton.extend([self.at, self.at + length].map(u64::to_le_bytes).concat());
                    self.at += length;
                }
                Operand::TwoLines => {
                    let mut lines = 0;
                    while lines < 2 && skeleton.len() <= SKELETON_BYTES_MAX {
                        let byte = self.take(1)?[0];
                        lines += u8::from(byte == b'\n');
                        skeleton.push(byte);
                    }
                }
            }
        }
    }
}

/// What follows an opcode. Each number is a width in bytes: its own, or that of its length.
enum Operand {
    Fixed(usize),
    Counted(usize),
    Bytes(usize),
    TwoLines,
}

impl Operand {
    fn of(opcode: u8) -> Self {
        match opcode {
            b'K' | b'q' | b'h' | 0x80 => Self::Fixed(1),
            b'M' => Self::Fixed(2),
            b'J' | b'r' | b'j' => Self::Fixed(4),
            b'G' | 0x95 => Self::Fixed(8),
            0x8a | 0x8c | b'U' => Self::Counted(1),
            0x8b | b'X' | b'T' => Self::Counted(4),
            0x8d => Self::Counted(8),
            b'C' => Self::Bytes(1),
            b'B' => Self::Bytes(4),
            0x8e | 0x96 => Self::Bytes(8),
            b'c' => Self::TwoLines,
            _ => Self::Fixed(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An fp32 array of this shape, as protocol 5 writes it.
    fn array(shape: &[u8], data: &[u8]) -> Vec<u8> {
        let shape = Vec::from_iter(shape.iter().flat_map(|size| [b'K', *size]));
        let length = (data.len() as u64).to_le_bytes();
        let dtype = b"cnumpy\ndtype\n\x8c\x02f4\x89\x88\x87R(";
        [&b"\x80\x05(\x96"[..], &length, data, dtype, &shape, b"t\x8c\x01Ct."].concat()
    }

    fn found(file: &[u8]) -> Vec<Tensor> {
        tensors(&file).unwrap_or_default().matrices.into_iter().map(|own| own.tensor).collect()
    }

    #[test]
    fn a_matrix_is_found_and_a_vector_is_not() {
        let tensor = Tensor { range: 12..28, element: Element::F32 };
        assert_eq!(found(&array(&[2, 2], &[b'.'; 16])), [tensor]);
        assert_eq!(found(&array(&[4], &[b'.'; 16])), []);
    }

    #[test]
    fn a_damaged_pickle_has_nothing_outside_itself() {
        let file = array(&[2, 2], &[0; 16]);
        for at in 0..file.len() {
            assert_eq!(found(&file[..at]), []);
            for byte in 0..=u8::MAX {
                let damaged = [&file[..at], &[byte], &file[at + 1..]].concat();
                assert!(found(&damaged).iter().all(|tensor| tensor.range.end <= file.len() as u64));
            }
        }
    }
}
