//! Fetching tensors into memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc::sync_channel;

use parking_lot::Mutex;
use tender_pool::{Error, Progress, Result};

use crate::weight::Loops;
use crate::{Weight, Weights};

/// Threads that write to one tensor wait for each other only within a block of this size.
const BLOCK_BYTES: usize = 256 << 10;
/// The size of a window. A stream holds two. Each keeps 128 requests of 1.5 MB in flight.
const WINDOW_BYTES: u64 = 192 << 20;

/// A part, in its file.
struct Placed {
    span: Range<u64>,
    /// The furthest that this part, or a part before it, reaches.
    reach: u64,
    tensor: usize,
    loops: Loops,
}

impl Weights {
    /// Reads tensors into buffers, each of which has the size of its tensor.
    pub fn fill(&self, tensors: Vec<(&Weight, &mut [u8])>, progress: &Progress) -> Result<()> {
        let (mut by_path, mut blocks) = (BTreeMap::new(), Vec::new());
        for (tensor, (weight, buffer)) in tensors.into_iter().enumerate() {
            if buffer.len() as u64 != weight.bytes() {
                return Err(Error::Internal("a tensor's buffer has the wrong size"));
            }
            blocks.push(Vec::from_iter(buffer.chunks_mut(BLOCK_BYTES).map(Mutex::new)));
            for part in weight.parts.iter().filter(|part| part.elements() > 0) {
                let loops = Loops::new(part.start, &part.sides, &weight.grid, weight.dtype.bytes);
                let (_, placed) =
                    by_path.entry(&part.file.path).or_insert((&part.file, Vec::new()));
                placed.push(Placed {
                    span: part.span(weight.dtype.bytes),
                    reach: 0,
                    tensor,
                    loops,
                });
            }
        }
        let (files, mut parts): (Vec<_>, Vec<_>) = by_path.into_values().unzip();
        for placed in &mut parts {
            placed.sort_by_key(|part| part.span.start);
            placed.iter_mut().fold(0, |reach, part| {
                part.reach = part.span.end.max(reach);
                part.reach
            });
        }
        let ranges = parts
            .iter()
            .enumerate()
            .flat_map(|(file, own)| own.iter().map(move |part| (file, part.span.clone())));
        let (reader, stored) =
            (&self.files.reader, Vec::from_iter(files.iter().map(|file| &file.stored)));
        reader.read_ranges(&stored, ranges, |file, offset, chunk| {
            let chunk = reader.naming(
                &self.files.version,
                files[file].path.as_bytes(),
                chunk.map_err(Error::Damaged),
            )?;
            let later = &parts[file][parts[file].partition_point(|part| part.reach <= offset)..];
            let mut written = 0;
            for part in
                later.iter().take_while(|part| part.span.start < offset + chunk.len() as u64)
            {
                part.loops.scatter(offset, chunk, &mut |to, bytes| {
                    write(&blocks[part.tensor], to as usize, bytes);
                    written += bytes.len() as u64;
                });
            }
            progress.advance(written)
        })
    }

    /// Passes on the bytes of some tensors, in order and in pieces, each with its tensor's place among them.
    /// Each has at least one piece.
    pub(crate) fn stream(
        &self,
        tensors: &[&Weight],
        progress: &Progress,
        mut sink: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let limit = WINDOW_BYTES.min(self.files.reader.options().limits.memory_bytes / 4);
        let pieces = tensors
            .iter()
            .enumerate()
            .flat_map(|(at, own)| own.split(limit).into_iter().map(move |piece| (at, piece)));
        let mut pieces = pieces.peekable();
        let windows = std::iter::from_fn(move || {
            let (mut window, mut bytes) = (Vec::new(), 0);
            while let Some(next) =
                pieces.next_if(|(_, piece)| window.is_empty() || bytes + piece.bytes() <= limit)
            {
                bytes += next.1.bytes();
                window.push(next);
            }
            (!window.is_empty()).then_some(window)
        });
        let fetch = |window: Vec<(usize, Weight)>| {
            let mut buffers = Vec::from_iter(
                window.iter().map(|(at, piece)| (*at, vec![0; piece.bytes() as usize])),
            );
            let pairs = window
                .iter()
                .zip(&mut buffers)
                .map(|((_, piece), (_, buffer))| (piece, &mut buffer[..]));
            self.fill(pairs.collect(), progress).map(|()| buffers)
        };
        std::thread::scope(|scope| {
            let (send, fetched) = sync_channel(0);
            scope
                .spawn(move || windows.map(fetch).try_for_each(|window| send.send(window)).is_ok());
            fetched.into_iter().try_for_each(|window| {
                window?.into_iter().try_for_each(|(at, bytes)| sink(at, &bytes))
            })
        })
    }
}

fn write(blocks: &[Mutex<&mut [u8]>], mut to: usize, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (now, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - to % BLOCK_BYTES));
        blocks[to / BLOCK_BYTES].lock()[to % BLOCK_BYTES..][..now.len()].copy_from_slice(now);
        (to, bytes) = (to + now.len(), rest);
    }
}
