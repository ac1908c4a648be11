//! The journal as usage records. A run owns the shelves that its leases added, for as long as they are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tender_cost::{AttemptUsage, Decimal, Holding, Objects, Purpose, RequestCounts, RunUsage};
use tender_pool::{
    Attempt, Error, HOME_TIER, JournalEntry, Kind, LeaseId, Name, Op, Pool, Report, Result, Run,
    Shelf, ShelfId,
};
use tender_storage::Requests;

/// Reads the journal once, from the first entry of the earliest of the runs.
pub fn run_usages<'a>(
    pool: &Pool,
    names: impl IntoIterator<Item = &'a Name>,
) -> Result<BTreeMap<Name, RunUsage>> {
    let state = pool.state();
    let missing = |name| {
        Error::Missing(format!("there is no run named {name}; `tender status` lists the runs"))
    };
    let find =
        |name| Ok((name, state.runs.get(name).ok_or_else(|| missing(name))?, Holdings::default()));
    let mut runs = names.into_iter().map(find).collect::<Result<Vec<_>>>()?;
    if let Some(first) = runs.iter().map(|(_, run, _)| run.first_entry).min() {
        pool.read_journal(first..=state.head, |entry| {
            runs.iter_mut().for_each(|(name, _, holdings)| holdings.fold(name, &entry))
        })?;
    }
    let usage = |run: &Run, holdings: Holdings| RunUsage {
        holdings: holdings.ended.into_iter().chain(holdings.kept.into_values().flatten()).collect(),
        attempts: run
            .attempts
            .values()
            .map(|attempt| attempt_usage(attempt, run.reports.get(&attempt.number)))
            .collect(),
    };
    Ok(runs.into_iter().map(|(name, run, holdings)| (name.clone(), usage(run, holdings))).collect())
}

fn attempt_usage(attempt: &Attempt, report: Option<&Report>) -> AttemptUsage {
    let waits = report.map(|report| report.waits).unwrap_or_default();
    let price = attempt.accelerator_price.as_ref().and_then(|price| price.parse::<Decimal>().ok());
    AttemptUsage {
        ended: report.is_some_and(|report| report.outcome.is_some()),
        requests: report
            .map(|report| report.requests)
            .map(|Requests { reads, writes, lists }| RequestCounts { reads, writes, lists }),
        data_wait: waits.data_micros.map(Duration::from_micros),
        checkpoint_wait: waits.checkpoint_micros.map(Duration::from_micros),
        restore_wait: waits.restore_micros.map(Duration::from_micros),
        usd_per_hour: price
            .zip(attempt.accelerators)
            .and_then(|(price, count)| price.checked_mul(count.into())),
    }
}

#[derive(Default)]
struct Holdings {
    leases: BTreeSet<LeaseId>,
    /// One for each tier that a shelf is on.
    kept: BTreeMap<ShelfId, Vec<Holding>>,
    ended: Vec<Holding>,
    /// Shelves whose purpose the next commit will tell.
    uncommitted: Vec<ShelfId>,
}

impl Holdings {
    fn fold(&mut self, name: &Name, entry: &JournalEntry) {
        let holding = |shelf: &Shelf, purpose| {
            let holding = |(tier, objects): (&str, Objects)| Holding {
                purpose,
                tier: tier.into(),
                objects,
                from: entry.time,
                until: None,
            };
            objects_by_tier(shelf).into_iter().map(holding).collect()
        };
        // What a rule leaves of a run's version is the run's, though a tidy's lease stores it.
        let is_remnant = entry.ops.iter().any(|op| {
            matches!(op, Op::Commit(version) if version.origin.is_some() && version.capture.as_ref().is_some_and(|capture| capture.run == *name))
        });
        for op in &entry.ops {
            match op {
                Op::OpenLease { run: Some(run), .. } if run == name => {
                    _ = self.leases.insert(LeaseId(entry.number))
                }
                Op::AddShelf(shelf) if is_remnant || self.leases.contains(&shelf.id.0.lease) => {
                    self.kept.insert(shelf.id, holding(shelf, Purpose::Checkpoints));
                    self.uncommitted.push(shelf.id);
                }
                Op::Commit(version) if is_remnant || self.leases.contains(&version.lease) => {
                    for shelf in
                        self.uncommitted.drain(..).filter(|_| version.kind != Kind::Checkpoint)
                    {
                        self.kept
                            .get_mut(&shelf)
                            .into_iter()
                            .flatten()
                            .for_each(|held| held.purpose = Purpose::Output);
                    }
                }
                Op::ReviseShelf { shelf, .. } => {
                    if let Some(purpose) = self.end(shelf.id, entry) {
                        self.kept.insert(shelf.id, holding(shelf, purpose));
                    }
                }
                Op::ReleaseShelf { shelf } => _ = self.end(*shelf, entry),
                _ => {}
            }
        }
    }

    fn end(&mut self, shelf: ShelfId, entry: &JournalEntry) -> Option<Purpose> {
        let held = self.kept.remove(&shelf)?;
        let purpose = held.first()?.purpose;
        self.ended.extend(held.into_iter().map(|held| Holding { until: Some(entry.time), ..held }));
        Some(purpose)
    }
}

/// With its table, which is at home, and all mirrors.
fn objects_by_tier(shelf: &Shelf) -> BTreeMap<&str, Objects> {
    let mut tiers = BTreeMap::from([(
        HOME_TIER,
        Objects { count: 2, bytes: shelf.table.bytes.saturating_mul(2) },
    )]);
    for span in &shelf.packs {
        let (count, bytes) = (
            u64::from(span.count) * shelf.pack_copies(),
            span.bytes.saturating_mul(shelf.pack_copies()),
        );
        *tiers.entry(&span.tier).or_default() += Objects { count, bytes };
    }
    tiers
}
