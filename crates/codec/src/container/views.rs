//! The tensors in a `torch.save` archive, each as a view of one of its storages.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use super::zip_directory::{ZipMember, archive_ending_at};
use super::{Parsed, or_default, read, require, sure};
use crate::{Dtype, PickleNode, ReadAt};

/// The most wrappers around a tensor. A parameter wraps a tensor, which may wrap another.
const WRAPPERS_MAX: usize = 4;
const DIMENSIONS_MAX: usize = 64;

/// A plain, dense tensor. Its offset and strides are in elements.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TensorView<'a> {
    pub storage: &'a str,
    pub dtype: Dtype,
    pub offset: u64,
    pub shape: Vec<u64>,
    pub strides: Vec<u64>,
}

impl<'a> TensorView<'a> {
    /// The view that a node describes. `None` for anything else, such as a sparse, quantized or
    /// sharded tensor.
    pub fn of(node: PickleNode<'a>) -> Option<Self> {
        let (mut class, mut arguments) = (node.class()?, node.arguments()?);
        for _ in 0..WRAPPERS_MAX {
            let first = arguments.items().next()?;
            (class, arguments) = match class {
                "_rebuild_tensor_v2" => return Self::rebuilt(arguments, false),
                "_rebuild_tensor_v3" => return Self::rebuilt(arguments, true),
                "_rebuild_parameter"
                | "_rebuild_parameter_with_state"
                | "_rebuild_device_tensor_from_cpu_tensor" => (first.class()?, first.arguments()?),
                "_rebuild_from_type_v2" => (first.global()?, arguments.items().nth(2)?),
                _ => return None,
            };
        }
        None
    }

    /// Reads a view from `(storage, offset, shape, strides, requires_grad, hooks, [dtype],
    /// [flags])`.
    fn rebuilt(arguments: PickleNode<'a>, names_dtype: bool) -> Option<Self> {
        let mut arguments = arguments.items();
        // A storage is the persistent id `("storage", TYPE, KEY, LOCATION, COUNT)`.
        let mut storage = arguments.next()?.persistent()?.items().skip(1);
        let (kind, storage) = (storage.next()?, storage.next()?.text()?);
        let (offset, shape, strides) =
            (arguments.next()?.count()?, arguments.next()?.counts()?, arguments.next()?.counts()?);
        let mut rest = arguments.skip(2);
        let dtype = Dtype::of_torch(if names_dtype { rest.next()? } else { kind }.global()?)?;
        // A flag says that the values are to be negated or conjugated.
        let is_plain = rest.next().is_none_or(|flags| flags.entries().next().is_none());
        let is_sound = is_plain && shape.len() == strides.len() && shape.len() <= DIMENSIONS_MAX;
        is_sound.then_some(Self { storage, dtype, offset, shape, strides })
    }

    /// The view's bytes in a storage that lies at this range, if they are all inside it.
    pub fn within(&self, storage: &Range<u64>) -> Option<Range<u64>> {
        if self.shape.contains(&0) {
            return Some(storage.start..storage.start);
        }
        let mut steps = self.shape.iter().zip(&self.strides);
        let last = steps.try_fold(self.offset, |sum, (size, stride)| {
            sum.checked_add((size - 1).checked_mul(*stride)?)
        })?;
        let end = last
            .checked_add(1)?
            .checked_mul(self.dtype.bytes)
            .filter(|end| *end <= storage.end - storage.start)?;
        Some(storage.start + self.offset * self.dtype.bytes..storage.start + end)
    }
}

/// An archive's pickle, and where its storages are.
pub struct TorchArchive {
    pub pickle: Vec<u8>,
    storages: HashMap<Vec<u8>, ZipMember>,
}

impl TorchArchive {
    /// Opens an archive. `None` unless that range of the file is an archive that a little-endian
    /// PyTorch wrote.
    pub fn open(file: &dyn ReadAt, range: Range<u64>) -> io::Result<Option<Self>> {
        or_default(Self::parse(file, range).map(Some))
    }

    fn parse(file: &dyn ReadAt, range: Range<u64>) -> Parsed<Self> {
        let archive = archive_ending_at(file, range.end)?;
        require(archive.body.start == range.start)?;
        let stem =
            sure(archive.members.iter().find_map(|member| member.name.strip_suffix(b"/data.pkl")))?
                .to_vec();
        let (mut pickle, mut storages) = (Vec::new(), HashMap::new());
        for member in archive.members {
            let whole = || read(file, member.range(file)?.start, member.size);
            match member.name.strip_prefix(&stem[..]) {
                Some(b"/data.pkl") => pickle = whole()?,
                Some(b"/byteorder") => require(whole()? == b"little")?,
                rest => {
                    if let Some(key) = rest.and_then(|rest| rest.strip_prefix(b"/data/")) {
                        storages.insert(key.to_vec(), member);
                    }
                }
            }
        }
        Ok(Self { pickle, storages })
    }

    /// The offset that [`Self::bytes_of`] reads at.
    pub fn header_of(&self, view: &TensorView<'_>) -> Option<u64> {
        Some(self.storages.get(view.storage.as_bytes())?.header_offset)
    }

    /// The range of the file from a view's first byte to its last. `None` if the archive lacks
    /// some.
    pub fn bytes_of(
        &self,
        file: &dyn ReadAt,
        view: &TensorView<'_>,
    ) -> io::Result<Option<Range<u64>>> {
        let find = || {
            let storage = sure(self.storages.get(view.storage.as_bytes()))?.range(file)?;
            Ok(view.within(&storage).filter(|bytes| bytes.end <= file.size()))
        };
        or_default(find())
    }
}
