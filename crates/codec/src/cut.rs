//! Where a file is cut into chunks.
//!
//! A tensor is cut at fixed distances from its own start, so that it makes the same chunks in any
//! container. The bytes between tensors are cut by content, so that an insertion moves only the
//! boundaries near it.

use std::collections::VecDeque;
use std::io;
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

impl CutSizes {
    pub fn chunk_bytes_max(self) -> usize {
        4 * self.chunk_bytes
    }

    /// The length of the chunk that `bytes` start with. `None` if that depends on bytes after them.
    fn first_chunk(self, bytes: &[u8], is_end: bool) -> Option<usize> {
        let (mean, most) = (self.chunk_bytes, self.chunk_bytes_max());
        let length = FastCDC::new(bytes, mean / 2, mean, most).cut(0, bytes.len()).1;
        Some(length).filter(|_| is_end || length < bytes.len() || length == most)
    }

    /// The offset and length of each chunk in bytes that are cut by content, if one begins at `start`.
    /// `is_end` if a tensor or the file's end comes after them. Any thread can work these out for [`Cutter::foresee`].
    pub fn guess_cuts(self, mut start: u64, mut bytes: &[u8], is_end: bool) -> Vec<(u64, usize)> {
        let mut cuts = Vec::new();
        while !bytes.is_empty()
            && let Some(length) = self.first_chunk(bytes, is_end)
        {
            cuts.push((start, length));
            (start, bytes) = (start + length as u64, &bytes[length..]);
        }
        cuts
    }

    /// The chunks from `lead` on, until one ends where a guess begins. `lead` is what the guesses before
    /// left uncut, and `bytes` follow it at `start`. `guesses` are those of `bytes`, and get these too.
    pub fn join_cuts(
        self,
        lead: &[u8],
        start: u64,
        bytes: &[u8],
        is_end: bool,
        guesses: &mut Vec<(u64, usize)>,
    ) {
        let taken = bytes.len().min(self.chunk_bytes_max().saturating_sub(lead.len()));
        let across = [lead, &bytes[..taken]].concat();
        let mut offset = start - lead.len() as u64;
        let mut found = self.first_chunk(&across, is_end && taken == bytes.len());
        while let Some(length) = found {
            let Err(index) = guesses.binary_search_by_key(&offset, |guess| guess.0) else { return };
            guesses.insert(index, (offset, length));
            offset += length as u64;
            let is_new = guesses.binary_search_by_key(&offset, |guess| guess.0).is_err();
            let rest = offset.checked_sub(start).map(|passed| &bytes[passed as usize..]);
            let rest = rest.filter(|rest| is_new && !rest.is_empty());
            found = rest.and_then(|rest| self.first_chunk(rest, is_end));
        }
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
    tensors: VecDeque<Tensor>,
    position: u64,
    guesses: VecDeque<(u64, usize)>,
    /// Bytes that were read to look for a boundary.
    window: Vec<u8>,
}

impl Cutter {
    /// `tensors` come from the file's [`Outline`](crate::Outline).
    pub fn new(mut tensors: Vec<Tensor>, sizes: CutSizes) -> Self {
        tensors.retain(|tensor| {
            tensor.range.end - tensor.range.start >= sizes.tensor_bytes_min.max(1)
        });
        Self {
            sizes,
            tensors: tensors.into(),
            position: 0,
            guesses: VecDeque::new(),
            window: Vec::new(),
        }
    }

    /// Where the next cut begins.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// What will be cut by content, in a file of this size. Ask before the first cut.
    pub fn untyped_ranges(&self, size: u64) -> VecDeque<Range<u64>> {
        let starts = [0].into_iter().chain(self.tensors.iter().map(|tensor| tensor.range.end));
        let ends = self.tensors.iter().map(|tensor| tensor.range.start).chain([size]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty()).collect()
    }

    /// Takes the result of [`CutSizes::guess_cuts`], in file order. It saves reading, and changes no cut.
    pub fn foresee(&mut self, guesses: Vec<(u64, usize)>) {
        self.guesses.extend(guesses);
    }

    pub fn next(&mut self, file: &dyn ReadAt) -> io::Result<Option<Cut>> {
        let offset = self.position;
        if offset >= file.size() {
            return Ok(None);
        }
        self.tensors.pop_front_if(|tensor| tensor.range.end <= offset);
        let (length, element) = match self.tensors.front() {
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
        while self.guesses.pop_front_if(|(start, _)| *start < rest.start).is_some() {}
        if let Some((_, length)) = self.guesses.pop_front_if(|(start, _)| *start == rest.start) {
            return Ok(length);
        }
        let (mean, left) = (self.sizes.chunk_bytes, rest.end - rest.start);
        if left <= mean as u64 / 2 {
            return Ok(left as usize);
        }
        // Nineteen chunks in twenty end within twice the mean.
        let mut limit = 2 * mean;
        loop {
            let length = left.min(limit as u64) as usize;
            self.window.resize(length, 0);
            file.read_at(rest.start, &mut self.window)?;
            match self.sizes.first_chunk(&self.window, length as u64 == left) {
                Some(length) => return Ok(length),
                None => limit *= 2,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guesses_of(file: &[u8], sizes: CutSizes, span: usize) -> Vec<(u64, usize)> {
        let (mut all, mut lead) = (Vec::new(), &file[..0]);
        for (start, bytes) in (0..).step_by(span).zip(file.chunks(span)) {
            let is_end = start + span >= file.len();
            let mut guesses = sizes.guess_cuts(start as u64, bytes, is_end);
            let cut = guesses.iter().map(|guess| guess.1).sum::<usize>();
            sizes.join_cuts(lead, start as u64, bytes, is_end, &mut guesses);
            lead = &bytes[cut..];
            all.extend(guesses);
        }
        all
    }

    #[test]
    fn joined_guesses_leave_few_cuts_to_the_one_thread() {
        let sizes = CutSizes { chunk_bytes: 256, tensor_bytes_min: 32 };
        let file =
            Vec::from_iter((0..20_000u32).flat_map(|seed| crate::Hash::of(&seed.to_le_bytes()).0));
        let guesses = guesses_of(&file, sizes, 8 * 256);
        let cuts = Vec::from_iter(FastCDC::new(&file, 128, 256, 1024));
        let missed = cuts.iter().filter(|cut| !guesses.contains(&(cut.offset as u64, cut.length)));
        let missed = missed.count();
        assert!(missed * 12 < cuts.len(), "{missed} of {}", cuts.len());
    }

    #[test]
    fn guesses_from_spans_of_any_size_change_no_cut() {
        let sizes = CutSizes { chunk_bytes: 256, tensor_bytes_min: 32 };
        let noise = |seed: u32| crate::Hash::of(&seed.to_le_bytes()).0;
        let mut file = Vec::from_iter((0..2000).flat_map(noise));
        file[9000..14_001].fill(0);
        let expected = FastCDC::new(&file, 128, 256, 1024).map(|chunk| chunk.length);
        let expected = Vec::from_iter(expected);
        for span in (1..3000).step_by(37) {
            let mut cutter = Cutter::new(Vec::new(), sizes);
            cutter.foresee(guesses_of(&file, sizes, span));
            let cuts = std::iter::from_fn(|| cutter.next(&file).unwrap());
            assert_eq!(Vec::from_iter(cuts.map(|cut| cut.length)), expected, "{span}");
        }
    }
}
