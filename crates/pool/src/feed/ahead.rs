//! Telling readers that go in order from those that jump about.
//!
//! A stream is a run of reads that each start near the end of the one before. It lies in a large
//! file, or across the small files of a shelf, which were stored in path order.

use std::collections::VecDeque;

use crate::ShelfId;

/// The most streams that are tracked: more than the workers of one node's loaders.
const STREAMS_MAX: usize = 32;
/// A stream counts as live until this many other reads have gone by.
const LIVE_READS: u64 = 1024;

/// On slow connections only many requests at once keep up with a reader, so its lead grows this
/// many times as fast.
const SLOW_LEAD_FACTOR: u64 = 64;

/// How many cells may be on their way.
#[derive(Debug, Clone, Copy)]
pub(super) struct Reach {
    pub(super) in_all: usize,
    /// How many cells may be on their way for one stream.
    pub(super) each: usize,
    /// See [`tender_storage::Pace::is_slow`].
    pub(super) is_slow: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Space {
    /// A file, identified by its digest.
    File([u8; 16]),
    Shelf(ShelfId),
}

struct ReadStream {
    space: Space,
    end: u64,
    /// The bytes that the stream has read, with small reads counting for more.
    credit: u64,
    /// The offset that the stream must reach before more read-ahead is planned.
    due: u64,
    last_read: u64,
    came_in_order: bool,
    /// How many files the stream has begun.
    files: u32,
}

/// The streams being tracked, most recently used first.
#[derive(Default)]
pub(super) struct Streams {
    streams: VecDeque<ReadStream>,
    reads: u64,
    /// The credit of the stream that was last planned for.
    momentum: u64,
    pub(super) misses: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Guess {
    /// The read continues no stream.
    Jump,
    Nothing,
    /// Load this many cells ahead. Past the file's end too, if the file was begun in its turn.
    Ahead {
        cells: usize,
        across_files: bool,
    },
}

impl Streams {
    /// Records a read, and guesses what follows. `was_foreseen` is asked of a new stream: whether
    /// its start was read ahead.
    pub(super) fn read(
        &mut self,
        space: Space,
        (start, length): (u64, u64),
        begins_file: bool,
        cell_bytes: u64,
        reach: impl FnOnce() -> Reach,
        was_foreseen: impl FnOnce() -> bool,
    ) -> Guess {
        // The kernel's requests come a little out of order.
        let (near, credit) = (cell_bytes / 4, length.max(cell_bytes / 64));
        // Among small files, a shuffled pass must seldom seem to be in order.
        let slack = if begins_file && matches!(space, Space::Shelf(_)) { near / 8 } else { near };
        self.reads += 1;
        let continued =
            |stream: &ReadStream| stream.space == space && stream.end.abs_diff(start) <= slack;
        let found = self.streams.iter().position(continued).and_then(|at| self.streams.remove(at));
        let is_new = found.is_none();
        let mut stream = found.unwrap_or_else(|| {
            let came_in_order = matches!(space, Space::File(_)) && start < near && was_foreseen();
            let credit = if came_in_order { self.momentum } else { 0 };
            ReadStream { space, end: 0, credit, due: 0, last_read: 0, came_in_order, files: 0 }
        });
        stream.end = stream.end.max(start + length);
        (stream.credit, stream.last_read) = (stream.credit + credit, self.reads);
        stream.files = stream.files.saturating_add(begins_file.into());
        // Reading one small file through says nothing about the next.
        let has_order = matches!(space, Space::File(_)) || stream.files >= 5;
        let guess = if has_order && stream.credit >= near && stream.end >= stream.due {
            (stream.due, self.momentum) = (stream.end + near, stream.credit);
            let is_live = |other: &&ReadStream| {
                other.credit >= near && self.reads - other.last_read < LIVE_READS
            };
            let live = 1 + self.streams.iter().filter(is_live).count();
            // The lead grows no faster than the reader goes, so that on a full link the cell that
            // it needs next does not share the link with a dozen that it does not.
            let Reach { in_all, each, is_slow } = reach();
            let earned = stream.credit.saturating_mul(if is_slow { SLOW_LEAD_FACTOR } else { 1 });
            let cells = (2 + earned / cell_bytes) as usize;
            let across_files = stream.came_in_order || matches!(space, Space::Shelf(_));
            Guess::Ahead { cells: cells.min((in_all / live).min(each).max(1)), across_files }
        } else if is_new && start >= near {
            Guess::Jump
        } else {
            Guess::Nothing
        };
        self.streams.truncate(STREAMS_MAX - 1);
        self.streams.push_front(stream);
        guess
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn leads(starts: impl Iterator<Item = u64>) -> Vec<usize> {
        let mut streams = Streams::default();
        let guesses = starts.map(|start| {
            streams.read(
                Space::File([0; 16]),
                (start, MIB),
                false,
                8 * MIB,
                || Reach { in_all: 30, each: 16, is_slow: false },
                || false,
            )
        });
        let lead = |guess| if let Guess::Ahead { cells, .. } = guess { Some(cells) } else { None };
        guesses.filter_map(lead).collect()
    }

    #[test]
    fn the_lead_grows_for_a_reader_in_order_and_is_shared_among_several() {
        let alone = leads((0..400).map(|turn| turn * MIB));
        assert_eq!((alone.first(), alone.last()), (Some(&2), Some(&16)));
        let six = leads((0..2400).map(|turn| (turn % 6 * 10_000 + turn / 6) * MIB));
        assert_eq!(six.last(), Some(&5));
    }

    #[test]
    fn a_reader_that_jumps_gets_no_lead() {
        assert_eq!(leads((0..1000).map(|turn| turn * 7919 % 100_003 * MIB)), [0; 0]);
    }
}
