//! Where a file is cut into chunks.
//!
//! A tensor is cut at fixed distances from its own start, so that it makes the same chunks in any
//! container. The bytes between tensors are cut by content, so that an insertion moves only the
//! boundaries near it.

use std::io;
use std::iter::Peekable;
use std::ops::Range;

use fastcdc::v2020::FastCDC;

use crate::{Element, ReadAt, Tensor};

/// Chunk sizes. Changing them loses sharing with stored data, and makes `diff` call equal files modified.
#[derive(Debug, Clone, Copy)]
pub struct CutSizes {
    /// The size of a tensor's chunks and the mean size of the others: a power of two from 256 to 1 MiB.
    pub chunk_bytes: usize,
    /// A smaller tensor stays with the bytes around it.
    pub tensor_bytes_min: u64,
}

impl Default for CutSizes {
    /// A chunk costs about 90 bytes of tables: 0.01% of 1 MiB, and 2% of 4 KiB.
    fn default() -> Self {
        Self { chunk_bytes: 1 << 20, tensor_bytes_min: 4096 }
    }
}

/// One chunk's place in its file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cut {
    pub offset: u64,
    pub length: usize,
    pub element: Element,
}

/// Yields cuts that cover a file exactly once, in order.
pub struct Cutter {
    sizes: CutSizes,
    tensors: Peekable<std::vec::IntoIter<Tensor>>,
    position: u64,
    /// The file's bytes from `window_start`, read to look for boundaries.
    window: Vec<u8>,
    window_start: u64,
}

impl Cutter {
    /// `tensors` come from the file's [`Outline`](crate::Outline).
    pub fn new(mut tensors: Vec<Tensor>, sizes: CutSizes) -> Self {
        tensors.retain(|tensor| {
            tensor.range.end - tensor.range.start >= sizes.tensor_bytes_min.max(1)
        });
        Self {
            sizes,
            tensors: tensors.into_iter().peekable(),
            position: 0,
            window: Vec::new(),
            window_start: 0,
        }
    }

    pub fn next(&mut self, file: &dyn ReadAt) -> io::Result<Option<Cut>> {
        let offset = self.position;
        if offset >= file.size() {
            return Ok(None);
        }
        self.tensors.next_if(|tensor| tensor.range.end <= offset);
        let (length, element) = match self.tensors.peek() {
            Some(tensor) if tensor.range.start <= offset => (
                (tensor.range.end - offset).min(self.sizes.chunk_bytes as u64) as usize,
                tensor.element,
            ),
            next => {
                let end = next.map_or(file.size(), |tensor| tensor.range.start);
                (self.cut_by_content(file, offset..end)?, Element::Bytes)
            }
        };
        self.position += length as u64;
        Ok(Some(Cut { offset, length, element }))
    }

    fn cut_by_content(&mut self, file: &dyn ReadAt, rest: Range<u64>) -> io::Result<usize> {
        let mean = self.sizes.chunk_bytes;
        let (least, most) = (mean / 2, mean * 4);
        let ahead = |limit: usize| (rest.end - rest.start).min(limit as u64) as usize;
        if ahead(most) <= least {
            return Ok(ahead(most));
        }
        if rest.start + ahead(most) as u64 > self.window_start + self.window.len() as u64 {
            self.window.resize(ahead(4 * most), 0);
            self.window_start = rest.start;
            file.read_at(rest.start, &mut self.window)?;
        }
        let bytes = &self.window[(rest.start - self.window_start) as usize..][..ahead(most)];
        Ok(FastCDC::new(bytes, least, mean, most).cut(0, bytes.len()).1)
    }
}
