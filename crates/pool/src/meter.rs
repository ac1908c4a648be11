//! What a process has asked of the stores, and how much of that the journal has been told.
//!
//! Each entry carries what its writer has used since its last, so metering costs no request.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tender_storage::{Requests, Store};

use crate::{HOME_TIER, Name, Op, Pool, Thawed, Version};

/// A reader that fetched less writes no entry for it, which would cost more than the read.
const RECORDED_BYTES_MIN: u64 = 16 << 20;
/// A thousand nodes may finish one read together, and none should wait long to say so.
const RACES_MAX: u32 = 8;

/// By tier.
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

/// Shared by the handles that come from one.
#[derive(Default)]
pub(crate) struct Meter {
    stores: Vec<(String, Arc<dyn Store>)>,
    /// Of other processes, which write no entry themselves.
    absorbed: Used,
    recorded: Used,
    pub(crate) run: Option<Name>,
}

impl Meter {
    pub(crate) fn watch(&mut self, tier: &str, store: &Arc<dyn Store>) {
        if !self.stores.iter().any(|(_, known)| Arc::ptr_eq(known, store)) {
            self.stores.push((tier.into(), store.clone()));
        }
    }

    /// With `writes` more at home, which are about to be made.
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

impl Pool {
    /// What this process stores and asks for from now on is that run's.
    pub fn work_for(&self, run: Option<Name>) {
        self.meter().run = run;
    }

    /// What no entry of this process has carried yet.
    pub fn unrecorded(&self) -> Used {
        self.meter().unrecorded(0)
    }

    /// The next entry carries this too.
    pub fn absorb(&self, used: &Used) {
        self.meter().absorbed.absorb(used);
    }

    /// For a process that has read a version, and will write nothing else. Like [`Pool::note_read`], it cannot fail.
    pub fn record_use(&self, version: &Version) {
        let fetched =
            self.unrecorded().0.values().map(|used| used.read_bytes).fold(0, u64::saturating_add);
        if fetched >= RECORDED_BYTES_MIN {
            self.mention(vec![Op::Read {
                name: version.name.clone(),
                number: version.number,
                lease: None,
            }]);
        }
    }

    /// For what a process has asked since its last entry.
    pub fn record_rest(&self) {
        self.mention(vec![Op::Meter { after_delete: None }]);
    }

    pub fn record_thaws(&self, thaws: Vec<Thawed>) {
        if !thaws.is_empty() {
            self.mention(thaws.into_iter().map(Op::Thaw).collect());
        }
    }

    pub(crate) fn mention(&self, ops: Vec<Op>) {
        let mut races = 0..RACES_MAX;
        let _ = self.transact(|_| Ok(races.next().map(|_| ops.clone()).unwrap_or_default()));
    }
}
