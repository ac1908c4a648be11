//! What a run used, in no currency.

use std::time::Duration;

use jiff::Timestamp;
use rust_decimal::Decimal;

use crate::Objects;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct RunUsage {
    pub holdings: Vec<Holding>,
    pub attempts: Vec<AttemptUsage>,
}

/// Bytes kept for a stretch of time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holding {
    pub purpose: Purpose,
    pub tier: String,
    pub objects: Objects,
    pub from: Timestamp,
    /// `None` while they are still kept.
    pub until: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Checkpoints,
    Output,
}

/// `None` is unknown throughout.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AttemptUsage {
    /// False if it is running or died, so that its figures stop at its last report.
    pub ended: bool,
    pub requests: Option<RequestCounts>,
    pub data_wait: Option<Duration>,
    pub checkpoint_wait: Option<Duration>,
    pub restore_wait: Option<Duration>,
    /// What all its accelerators together cost for an hour.
    pub usd_per_hour: Option<Decimal>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RequestCounts {
    pub reads: u64,
    pub writes: u64,
    pub lists: u64,
}
