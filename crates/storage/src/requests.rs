//! Counting requests and bytes in the classes that providers bill.

use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

/// Counts of requests and bytes. Deletes are free everywhere, and are not counted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requests {
    pub reads: u64,
    pub writes: u64,
    pub lists: u64,
    /// The bytes in the bodies that were read.
    pub read_bytes: u64,
    pub written_bytes: u64,
}

impl Requests {
    pub fn total(self) -> u64 {
        self.reads.saturating_add(self.writes).saturating_add(self.lists)
    }

    fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            reads: combine(self.reads, other.reads),
            writes: combine(self.writes, other.writes),
            lists: combine(self.lists, other.lists),
            read_bytes: combine(self.read_bytes, other.read_bytes),
            written_bytes: combine(self.written_bytes, other.written_bytes),
        }
    }
}

impl Add for Requests {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl Sub for Requests {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}
