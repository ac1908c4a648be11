//! How long versions can still be brought back.

use jiff::Timestamp;
use tender_pool::{Pool, Result, Version};

use crate::Terms;
use crate::ages::Ages;

/// For each version, the time from which a tidy may end it. `None` for one that is not in the
/// trash, or if the settings cannot be read.
pub fn kept_until(pool: &Pool, versions: &[&Version]) -> Result<Vec<Option<Timestamp>>> {
    let state = pool.state();
    let trashed = Vec::from_iter(versions.iter().map(|version| {
        let held = state.find(&version.name, version.number)?;
        Some((held.trashed_in?, held.pruned_by.is_some()))
    }));
    let entries = trashed.iter().flatten().map(|&(entry, _)| entry);
    let ages = Ages::read(pool, entries, pool.options().environment.now())?;
    let terms = ages.is_read().then(|| Terms::in_force(pool).ok()).flatten();
    let until = |(entry, is_pruned)| {
        let stay = terms.as_ref()?.settings.trash.keeps(is_pruned);
        ages.time_of(entry).saturating_add(stay).ok()
    };
    Ok(trashed.into_iter().map(|own| own.and_then(until)).collect())
}
