//! The bytes that transfers may hold at once.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use sysinfo::{MemoryRefreshKind, Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// The memory that the program and the tables of a large version take.
const OTHER_BYTES: u64 = 64 << 20;
/// What the allocator and a connection keep for a thread that moves data, as measured with huge pages.
pub(crate) const THREAD_BYTES: usize = 2 << 20;
const USUAL_BYTES_MIN: u64 = 384 << 20;
const BYTES_MIN: u64 = 16 << 20;

/// The default memory limit: an eighth of the machine's or the container's memory, since the rest
/// is the job's. A small one gives up to half.
pub fn default_memory_bytes() -> u64 {
    static BYTES: LazyLock<u64> = LazyLock::new(|| total_bytes().map_or(USUAL_BYTES_MIN, share_of));
    *BYTES
}

/// The memory of the machine or container. A Slurm job's limit is its own group's, and not that of
/// the root.
fn total_bytes() -> Option<u64> {
    let (mut system, own) = (System::new().ok()?, Pid::from_u32(std::process::id()));
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, nothing);
    let limits = system.process(own).and_then(Process::cgroup_limits);
    Some(limits.map_or(system.total_memory(), |limits| limits.total_memory))
        .filter(|&bytes| bytes > 0)
}

/// The part of the total memory that transfers get. 100 Gbit/s needs 5 GB in flight.
fn share_of(total_bytes: u64) -> u64 {
    (total_bytes / 8).clamp(USUAL_BYTES_MIN, 16 << 30).min(total_bytes / 2)
}

pub(crate) struct MemoryBudget {
    bytes: usize,
    held: AtomicUsize,
}

/// Bytes of a budget, which go back to it when this is dropped.
pub(crate) struct Hold {
    budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl MemoryBudget {
    /// A budget within a memory limit. A third is left for the allocator's slack, the codecs and
    /// the connections.
    pub(crate) fn within(memory_bytes: u64) -> Arc<Self> {
        let bytes = (memory_bytes.saturating_sub(OTHER_BYTES) / 3 * 2).max(BYTES_MIN);
        Self::of(usize::try_from(bytes).unwrap_or(usize::MAX))
    }

    pub(crate) fn of(bytes: usize) -> Arc<Self> {
        Arc::new(Self { bytes, held: AtomicUsize::new(0) })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes bytes from the budget, if it has room. A stage that holds nothing must `insist`, and
    /// is never refused, so that no stage can starve another.
    pub(crate) fn hold(self: &Arc<Self>, bytes: usize, insists: bool) -> Option<Hold> {
        let more = |held: usize| {
            Some(held + bytes).filter(|&more| insists || bytes == 0 || more <= self.bytes)
        };
        self.held.fetch_update(Relaxed, Relaxed, more).ok()?;
        Some(Hold { budget: self.clone(), bytes })
    }
}

impl Hold {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.budget.held.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_follows_the_machine() {
        let shares = [256, 1024, 3072, 24 << 10, 2 << 20].map(|mib: u64| share_of(mib << 20) >> 20);
        assert_eq!(shares, [128, 384, 384, 3072, 16_384]);
    }
}
