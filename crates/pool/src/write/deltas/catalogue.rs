//! Where a version's tensors are, with a sample of each. `docs/reference/format.md` gives the layout.
//!
//! It is only a hint: without it, a later version is stored plain.

use std::cmp::Reverse;
use std::io;
use std::sync::Arc;

use tender_codec::wire::{WireReader, WireWriter};
use tender_codec::{CutSizes, Element, ReadAt, Tensor, TensorSample};

use crate::error::catch_damage;
use crate::want::Want;
use crate::{PageRef, Pool, Result};

/// A version's tensors, in order of path and offset.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Catalogue(pub(crate) Vec<ListedTensor>);

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ListedTensor {
    pub(super) path: Arc<[u8]>,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    pub(super) sample: TensorSample,
}

impl ListedTensor {
    pub(super) fn element(&self) -> Element {
        self.sample.element
    }

    pub(super) fn count(&self) -> u64 {
        self.bytes / self.element().width() as u64
    }

    pub(super) fn position(&self) -> (&[u8], u64) {
        (&self.path, self.offset)
    }
}

impl Catalogue {
    /// The most tensors in a catalogue: about 9 MB of fp32 samples.
    pub(crate) const TENSORS_MAX: usize = 65_536;

    /// A catalogue of these tensors. If there are too many, it keeps the largest.
    pub(crate) fn new(mut listed: Vec<ListedTensor>) -> Self {
        if listed.len() > Self::TENSORS_MAX {
            listed.sort_by_key(|listed| Reverse(listed.count()));
            listed.truncate(Self::TENSORS_MAX);
        }
        listed.sort_by(|a, b| a.position().cmp(&b.position()));
        listed.dedup_by(|a, b| a.position() == b.position());
        Self(listed)
    }

    /// The catalogue of one file's tensors.
    pub(crate) fn of(
        path: &[u8],
        file: &dyn ReadAt,
        tensors: &[Tensor],
        cut: CutSizes,
    ) -> io::Result<Self> {
        let (path, mut listed) = (Arc::<[u8]>::from(path), Vec::new());
        let bytes = |tensor: &Tensor| tensor.range.end - tensor.range.start;
        let large = tensors.iter().filter(|tensor| bytes(tensor) >= cut.base_bytes_min());
        let mut large = Vec::from_iter(large);
        if large.len() > Self::TENSORS_MAX {
            large.sort_by_key(|tensor| Reverse(bytes(tensor)));
            large.truncate(Self::TENSORS_MAX);
        }
        for tensor in large {
            let (offset, bytes) = (tensor.range.start, bytes(tensor));
            let sample = TensorSample::of(file, tensor)?;
            listed.extend(sample.map(|sample| ListedTensor {
                path: path.clone(),
                offset,
                bytes,
                sample,
            }));
        }
        Ok(Self(listed))
    }

    /// Adds the tensors of files that are moved into `folder`, which is empty for the root.
    pub(crate) fn absorb(&mut self, folder: &str, Self(mut more): Self) {
        for file in more.chunk_by_mut(|a, b| a.path == b.path).filter(|_| !folder.is_empty()) {
            let path = Arc::<[u8]>::from([folder.as_bytes(), b"/", &file[0].path].concat());
            file.iter_mut().for_each(|listed| listed.path = path.clone());
        }
        self.0.append(&mut more);
        *self = Self::new(std::mem::take(&mut self.0));
    }

    /// Keeps the tensors for which `moved`, given a path and a range, has a new offset.
    pub(crate) fn relocated(
        self,
        moved: impl Fn(&[u8], std::ops::Range<u64>) -> Option<u64>,
    ) -> Self {
        let relocate = |listed: ListedTensor| {
            Some(ListedTensor {
                offset: moved(&listed.path, listed.offset..listed.offset + listed.bytes)?,
                ..listed
            })
        };
        Self::new(self.0.into_iter().filter_map(relocate).collect())
    }

    /// The tensor that holds this byte of this file.
    pub(super) fn find(&self, path: &[u8], offset: u64) -> Option<usize> {
        let index =
            self.0.partition_point(|listed| listed.position() <= (path, offset)).checked_sub(1)?;
        let listed = &self.0[index];
        (*listed.path == *path && offset - listed.offset < listed.bytes).then_some(index)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let (files, mut out) = (self.0.chunk_by(|a, b| a.path == b.path), Vec::new());
        out.put_count(files.clone().count());
        for file in files {
            out.put_bytes(&file[0].path);
            out.put_count(file.len());
            for listed in file {
                out.put_uint(listed.offset);
                out.put_uint(listed.bytes);
                out.push(listed.element().code());
                out.extend(&listed.sample.bytes);
            }
        }
        out
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = WireReader(bytes);
        let files = reader.list(Self::TENSORS_MAX, |reader| {
            let path = Arc::<[u8]>::from(reader.bytes()?);
            reader.list(Self::TENSORS_MAX, |reader| {
                let (offset, bytes) = (reader.uint::<u64>()?, reader.uint()?);
                let element = offset.checked_add(bytes).and(Element::number(reader.byte()?))?;
                let sample = reader.take(TensorSample::ELEMENTS * element.width())?.into();
                Some(ListedTensor {
                    path: path.clone(),
                    offset,
                    bytes,
                    sample: TensorSample { element, bytes: sample },
                })
            })
        })?;
        reader.end().map(|()| Self::new(files.into_iter().flatten().collect()))
    }
}

impl Pool {
    /// Reads a catalogue. If it is absent or damaged, the result is empty.
    pub(crate) fn catalogue(&self, page: Option<PageRef>) -> Result<Catalogue> {
        let mut catalogue = None;
        if let Some(PageRef { address, hash }) = page
            && let Some(slot) =
                catch_damage(self.slot(address))?.ok().filter(|slot| slot.hash == hash)
        {
            self.fetch(vec![Want::new(address, slot)], &mut |_, fetched| {
                catalogue = fetched.ok().and_then(|fetched| Catalogue::decode(fetched.chunk));
                Ok(())
            })?;
        }
        Ok(catalogue.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_with_too_many_tensors_keeps_the_largest() {
        const SMALL_BYTES: u64 = 64;
        let tensor = |range| Tensor { range, element: Element::F8 };
        let starts = (0..Catalogue::TENSORS_MAX as u64).map(|index| index * SMALL_BYTES);
        let mut tensors = Vec::from_iter(starts.map(|start| tensor(start..start + SMALL_BYTES)));
        let last = Catalogue::TENSORS_MAX as u64 * SMALL_BYTES;
        tensors.push(tensor(last..last + 4096));
        let file = vec![0u8; last as usize + 4096];
        let cut = CutSizes { chunk_bytes: 256, tensor_bytes_min: 16 };

        let mut catalogue = Catalogue::default();
        catalogue.absorb("", Catalogue::of(b"model", &file, &tensors, cut).unwrap());

        assert_eq!(catalogue.0.len(), Catalogue::TENSORS_MAX);
        let found = catalogue.find(b"model", last).map(|index| catalogue.0[index].bytes);
        assert_eq!(found, Some(4096));
    }
}
