//! Taking optimizer state out of a container that also holds weights.
//!
//! The result is a recipe, made of ranges of the old file and a few new bytes. No tensor is read.

mod shards;
mod torch;

use std::ops::Range;

pub use shards::StrippedIndex;
pub use torch::StrippedTorch;

/// A piece of a new file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Splice {
    /// A range of the old file.
    Kept(Range<u64>),
    New(Vec<u8>),
}

impl Splice {
    pub fn size(&self) -> u64 {
        match self {
            Self::Kept(range) => range.end - range.start,
            Self::New(bytes) => bytes.len() as u64,
        }
    }
}

#[derive(Debug, Default)]
struct Recipe {
    splices: Vec<Splice>,
    size: u64,
}

impl Recipe {
    /// Keeps a range of the old file, and returns where it starts in the new file.
    fn keep(&mut self, range: Range<u64>) -> u64 {
        let start = self.size;
        self.size = self.size.saturating_add(range.end - range.start);
        match self.splices.last_mut() {
            Some(Splice::Kept(last)) if last.end == range.start => last.end = range.end,
            _ => self.splices.push(Splice::Kept(range)),
        }
        start
    }

    fn add(&mut self, bytes: Vec<u8>) {
        self.size = self.size.saturating_add(bytes.len() as u64);
        self.splices.extend((!bytes.is_empty()).then_some(Splice::New(bytes)));
    }
}
