//! Size budgets, which only warn.

use tender_policy::Settings;
use tender_pool::{Name, Pool, Result};

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Overrun {
    pub prefix: String,
    pub budget_bytes: u64,
    /// The bytes that the budget's versions need, on all tiers and with the trash. A shelf that
    /// they need part of counts by its share of chunks.
    pub stored_bytes: u64,
}

/// The budgets that are exceeded, among all of them or among those that `name` comes under.
pub fn overruns(pool: &Pool, settings: &Settings, name: Option<&Name>) -> Result<Vec<Overrun>> {
    let (state, mut overruns) = (pool.state(), Vec::new());
    for (prefix, &budget_bytes) in &settings.budgets {
        let is_under = |name: &Name| {
            name.as_str().starts_with(prefix) || prefix.strip_suffix('/') == Some(name.as_str())
        };
        if name.is_some_and(|name| !is_under(name)) {
            continue;
        }
        let histories = state.names.iter().filter(|(name, _)| is_under(name));
        let needed = pool.needed_by(
            histories.flat_map(|(_, history)| history.versions.values()).map(|held| &*held.version),
        )?;
        let shares = needed.shelves().filter_map(|(id, ordinals)| {
            let (shelf, count) = (
                state.shelves.get(&id)?,
                ordinals.iter().map(|range| range.len() as u128).sum::<u128>(),
            );
            u64::try_from(u128::from(shelf.stored_bytes()) * count / u128::from(shelf.held.max(1)))
                .ok()
        });
        let stored_bytes = shares.fold(0, u64::saturating_add);
        overruns.extend((stored_bytes > budget_bytes).then(|| Overrun {
            prefix: prefix.clone(),
            budget_bytes,
            stored_bytes,
        }));
    }
    Ok(overruns)
}
