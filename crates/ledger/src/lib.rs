//! The journal as usage records. A run owns the shelves that its leases added, for as long as they are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tender_cost::{AttemptUsage, Decimal, Holding, Price, Purpose, RequestCounts, RunUsage};
use tender_pool::{
    Attempt, Error, JournalEntry, Kind, LeaseId, Name, Op, Pool, Report, Result, Run, Shelf,
    ShelfId,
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
        holdings: holdings.ended.into_iter().chain(holdings.kept.into_values()).collect(),
        attempts: run
            .attempts
            .values()
            .map(|attempt| attempt_usage(attempt, run.reports.get(&attempt.number)))
            .collect(),
        at_list_price: pool.price_name() == Some(Price::DEFAULT),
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
    kept: BTreeMap<ShelfId, Holding>,
    ended: Vec<Holding>,
    /// Shelves whose purpose the next commit will tell.
    uncommitted: Vec<ShelfId>,
}

impl Holdings {
    fn fold(&mut self, name: &Name, entry: &JournalEntry) {
        let holding = |shelf: &Shelf, purpose| Holding {
            purpose,
            bytes: shelf.stored_bytes(),
            from: entry.time,
            until: None,
        };
        for op in &entry.ops {
            match op {
                Op::OpenLease { run: Some(run), .. } if run == name => {
                    _ = self.leases.insert(LeaseId(entry.number))
                }
                Op::AddShelf(shelf) if self.leases.contains(&shelf.id.0.lease) => {
                    self.kept.insert(shelf.id, holding(shelf, Purpose::Checkpoints));
                    self.uncommitted.push(shelf.id);
                }
                Op::Commit(version) if self.leases.contains(&version.lease) => {
                    for shelf in
                        self.uncommitted.drain(..).filter(|_| version.kind != Kind::Checkpoint)
                    {
                        self.kept.entry(shelf).and_modify(|held| held.purpose = Purpose::Output);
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
        self.ended.push(Holding { until: Some(entry.time), ..held });
        Some(held.purpose)
    }
}
