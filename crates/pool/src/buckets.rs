//! What the buckets under a pool do to its objects by themselves.

use std::collections::BTreeMap;

use tender_storage::{AfterDelete, BucketRules, Bytes, Harm, Store};

use crate::ids::MARKER;
use crate::journal::key_of;
use crate::{Error, HOME_TIER, Op, PROBES, Pool, Result};

/// The current settings of the pool's buckets.
#[derive(Debug, Default)]
pub struct Buckets {
    /// Each rule that deletes or archives the pool's objects, in words.
    pub dangers: Vec<String>,
    /// What each tier's bucket keeps after a delete. A bucket that could not be asked has what was
    /// last recorded.
    pub after_delete: BTreeMap<String, AfterDelete>,
}

/// The key of the oldest object at home, which shows what the bucket's rules do to all objects.
pub fn first_entry_key() -> String {
    key_of(1)
}

/// Refuses a place in which a lifecycle rule would delete a pool's objects.
pub(crate) fn check_fit(store: &dyn Store, random: u64) -> Result<()> {
    let sample = format!("{PROBES}{random:016x}.sample");
    let mut rules = store.own_rules(&sample)?;
    if rules.unread.is_some() {
        store.put(&sample, vec![Bytes::from("sample\n")])?;
        let shown = store.own_rules(&sample);
        let _ = store.delete(&sample);
        rules = shown?;
    }
    match rules.hazards.iter().find(|hazard| hazard.harm == Harm::LosesData) {
        Some(hazard) => Err(Error::Refused(format!(
            "{} would lose what is stored in it: {}",
            store.location(),
            hazard.message
        ))),
        None => Ok(()),
    }
}

impl Pool {
    /// Reads the buckets' settings, and writes nothing. A tier that is out of reach is skipped.
    pub fn look_at_buckets(&self) -> Buckets {
        let state = self.state();
        let mut found = Buckets { after_delete: state.after_delete.clone(), ..Buckets::default() };
        let buckets = state.tiers.iter().filter(|(_, place)| !place.is_folder());
        let others = buckets.map(|(name, _)| (name.as_str(), MARKER.into()));
        for (tier, sample) in [(HOME_TIER, first_entry_key())].into_iter().chain(others) {
            let Ok(store) = self.tier_store(tier) else { continue };
            let Ok(BucketRules { hazards, after_delete, is_after_delete_guessed, .. }) =
                store.own_rules(&sample)
            else {
                continue;
            };
            let dangers = hazards.iter().filter(|hazard| hazard.harm != Harm::Costs);
            found
                .dangers
                .extend(dangers.map(|hazard| format!("{}: {}", store.location(), hazard.message)));
            if !is_after_delete_guessed || !found.after_delete.contains_key(tier) {
                found.after_delete.insert(tier.into(), after_delete);
            }
        }
        found.after_delete.retain(|_, kept| *kept != AfterDelete::Gone);
        found
    }

    /// Tells the bill what the buckets keep of what is deleted from now on, if that has changed.
    pub fn record_buckets(&self, buckets: &Buckets) {
        if buckets.after_delete != self.state().after_delete {
            self.mention(vec![Op::Meter { after_delete: Some(buckets.after_delete.clone()) }]);
        }
    }
}
