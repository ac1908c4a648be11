//! Carrying out a plan. Stopping at any point loses nothing, and the next tidy finishes the work.

use serde::Serialize;
use tender_pool::{Error, Pool, Precondition, Progress, Result};

use crate::Plan;

/// What was done, which is less than the plan if the pool changed meanwhile.
#[derive(Debug, Default, Serialize)]
pub struct Done {
    pub expired: usize,
    pub released: usize,
    pub compacted: usize,
    pub deleted_objects: u64,
    /// Deleted, less what compacting wrote.
    pub freed_bytes: u64,
    pub warnings: Vec<String>,
}

pub fn apply(pool: &Pool, plan: &Plan, progress: &Progress) -> Result<Done> {
    let mut done = Done::default();
    pool.close_leases(&plan.close.iter().map(|stale| stale.id).collect::<Vec<_>>())?;
    done.expired = pool.expire(&plan.expire)?;
    done.released = pool.release(&plan.release.iter().map(|shelf| shelf.id).collect::<Vec<_>>())?;
    let written = compact(pool, plan, progress, &mut done)?;
    let (objects, bytes) = pool.sweep()?;
    (done.deleted_objects, done.freed_bytes) = (objects, bytes.saturating_sub(written));
    pool.abandon(&plan.abandon)?;
    Ok(done)
}

/// Returns the bytes that it wrote.
fn compact(pool: &Pool, plan: &Plan, progress: &Progress, done: &mut Done) -> Result<u64> {
    if plan.compact.is_empty() {
        return Ok(0);
    }
    progress.start(plan.compact.iter().map(|compaction| compaction.copied_bytes).sum());
    let lease = pool.open_lease("tidy", None)?;
    let mut written = 0;
    for compaction in &plan.compact {
        match lease.compact(&compaction.shelf, &compaction.needed, &compaction.packs) {
            Ok(Some(bytes)) => (done.compacted, written) = (done.compacted + 1, written + bytes),
            Ok(None) => {}
            Err(Error::Damaged(cause)) => {
                done.warnings.push(format!(
                    "shelf {} is left as it is: {cause}; run `tender verify --deep`",
                    compaction.shelf.id.0
                ));
            }
            // Another tidy took this one for dead.
            Err(Error::Conflict(Precondition::LeaseOpen)) => break,
            Err(error) => return Err(error),
        }
        progress.advance(compaction.copied_bytes)?;
    }
    lease.close().map(|()| written)
}
