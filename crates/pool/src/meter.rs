//! What a process has asked of the stores, and how much of that the journal has been told.
//!
//! Each entry carries what its writer has used since its last, so metering costs no request.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tender_storage::{Requests, Store};

use crate::{HOME_TIER, Name};

/// Counts of requests, by tier.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Used(pub BTreeMap<String, Requests>);

impl Used {
    fn add(&mut self, tier: &str, more: Requests) {
        let own = self.0.entry(tier.into()).or_default();
        *own = *own + more;
    }

    pub fn absorb(&mut self, other: &Self) {
        other.0.iter().for_each(|(tier, more)| self.add(tier, *more));
    }

    fn less(mut self, other: &Self) -> Self {
        self.0.retain(|tier, own| {
            *own = *own - other.0.get(tier).copied().unwrap_or_default();
            *own != Requests::default()
        });
        self
    }
}

/// Counts requests for all the handles that come from one.
#[derive(Default)]
pub(crate) struct Meter {
    stores: Vec<(String, Arc<dyn Store>)>,
    /// The requests of other processes, which write no entry themselves.
    pub(crate) absorbed: Used,
    recorded: Used,
    pub(crate) run: Option<Name>,
}

impl Meter {
    pub(crate) fn watch(&mut self, tier: &str, store: &Arc<dyn Store>) {
        if !self.stores.iter().any(|(_, known)| Arc::ptr_eq(known, store)) {
            self.stores.push((tier.into(), store.clone()));
        }
    }

    /// The requests that no entry has recorded, plus `writes` at home that are about to be made.
    pub(crate) fn unrecorded(&self, writes: u64) -> Used {
        let mut all = self.absorbed.clone();
        self.stores.iter().for_each(|(tier, store)| all.add(tier, store.requests()));
        all.add(HOME_TIER, Requests { writes, ..Requests::default() });
        all.less(&self.recorded)
    }

    pub(crate) fn note_recorded(&mut self, used: &Used) {
        self.recorded.absorb(used);
    }
}
