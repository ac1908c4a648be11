//! What holds a version whole, whatever the rules say: a tag, a reader, an adapter or a resume.

use std::collections::{BTreeMap, BTreeSet};

use tender_policy::Stay;
use tender_pool::{Attempt, Checkpoint, Held, History, Name, Outcome, State, Version, VersionId};

/// The pins that reach across names.
pub(crate) struct Pins<'a> {
    state: &'a State,
    open_runs: BTreeSet<&'a Name>,
    /// The versions in use, which are also kept from moving to a colder tier.
    in_use: BTreeSet<VersionId>,
    needed: BTreeSet<VersionId>,
}

impl<'a> Pins<'a> {
    pub(crate) fn of(state: &'a State) -> Self {
        let open_runs =
            BTreeSet::from_iter(state.leases.values().filter_map(|lease| lease.run.as_ref()));
        let live = state.held().filter(|held| held.trashed_in.is_none());
        let mut pins = Self {
            state,
            open_runs,
            in_use: state.leases.values().flat_map(|lease| lease.reading.clone()).collect(),
            needed: live.filter_map(|held| held.version.adapts.clone()).collect(),
        };
        for (name, _) in state.runs.iter().filter(|(_, run)| !run.is_removed) {
            pins.pin_origin(name);
            pins.pin_inputs(name);
        }
        pins
    }

    /// Pins what a fork or a rollback began from, while it runs and until it can resume without
    /// that.
    fn pin_origin(&mut self, run: &Name) -> Option<()> {
        let lineage =
            Some(tender_checkpoints::era_of(self.state, run)).filter(|_| !self.is_finished(run))?;
        let began = self.state.runs.get(run)?.attempts.get(&lineage);
        let origin = began.filter(|began| began.asked_from.is_some())?.origin()?;
        let own = Vec::from_iter(self.state.names.get(run).into_iter().flat_map(History::live));
        let records = || own.iter().filter_map(|version| version.checkpoint.as_ref());
        let newest = records().rfind(|record| record.resumable && record.lineage >= lineage);
        let has_all = |newest: &Checkpoint| {
            newest.companions.iter().all(|path| records().any(|own| own.path == *path))
        };
        if self.is_open(run) && self.last_attempt(run)?.number == lineage {
            self.in_use.insert(origin.clone());
        }
        if !newest.is_some_and(has_all) {
            let live = Vec::from_iter(
                self.state.names.get(&origin.name)?.live().map(|version| &**version),
            );
            let at = live.iter().position(|version| version.number == origin.number)?;
            self.needed.extend(companions(&live[..=at]).map(Version::id).chain([origin]));
        }
        Some(())
    }

    /// Pins the inputs of a run that has not finished, since it will read them again when it is
    /// relaunched.
    fn pin_inputs(&mut self, run: &Name) {
        let last = self.last_attempt(run).filter(|_| !self.is_finished(run));
        let inputs =
            last.into_iter().flat_map(|last| &last.inputs).map(|input| input.version.clone());
        if self.is_open(run) { self.in_use.extend(inputs) } else { self.needed.extend(inputs) }
    }

    pub(crate) fn last_attempt(&self, run: &Name) -> Option<&'a Attempt> {
        self.state.runs.get(run)?.attempts.values().next_back()
    }

    /// Whether a reader, an adapter or a run needs a version.
    pub(crate) fn is_wanted(&self, version: &VersionId) -> bool {
        self.in_use.contains(version) || self.needed.contains(version)
    }

    pub(crate) fn is_open(&self, run: &Name) -> bool {
        self.open_runs.contains(run)
    }

    pub(crate) fn is_finished(&self, run: &Name) -> bool {
        let outcome =
            || self.state.runs.get(run)?.reports.get(&self.last_attempt(run)?.number)?.outcome;
        !self.is_open(run) && outcome() == Some(Outcome::Succeeded)
    }

    /// The pins on a name's live versions, by number. `live` comes oldest first.
    pub(crate) fn within(
        &self,
        name: &Name,
        history: &History,
        live: &[&Held],
    ) -> BTreeMap<u64, Pin> {
        let mut pins = BTreeMap::<u64, Pin>::new();
        let mut pin = |number, stay, is_warm| Pin { stay, is_warm }.add_to(&mut pins, number);
        history.tags.values().for_each(|&number| pin(number, Stay::Lasting, false));
        let [first, last] = [0, u64::MAX].map(|number| VersionId { name: name.clone(), number });
        self.needed.range(&first..=&last).for_each(|id| pin(id.number, Stay::Unknown, false));
        self.in_use.range(&first..=&last).for_each(|id| pin(id.number, Stay::Unknown, true));

        // What is put by hand is one series, whatever its folders were called. A resume puts back
        // its newest, with the checkpoints that the newest names.
        let versions = Vec::from_iter(live.iter().map(|held| &*held.version));
        let is_by_hand = |version: &&Version| {
            version.capture.is_none() && version.checkpoint.is_some() && !version.is_stripped()
        };
        let newest = versions.iter().rposition(is_by_hand);
        let resumable =
            versions.iter().rposition(|version| is_by_hand(version) && version.is_resumable());
        for at in newest.into_iter().chain(resumable) {
            for version in companions(&versions[..=at]).chain([versions[at]]) {
                pin(version.number, Stay::Unknown, false);
            }
        }
        pins
    }

    /// The pin of a checkpoint that a resume of this lineage would restore.
    pub(crate) fn for_resume(&self, run: &Name, lineage: u32) -> Pin {
        let is_present = self.last_attempt(run).is_some_and(|last| last.lineage <= lineage)
            && !self.is_finished(run);
        Pin {
            stay: if is_present { Stay::Unknown } else { Stay::Lasting },
            is_warm: is_present && self.is_open(run),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Pin {
    pub(crate) stay: Stay,
    /// Whether the version must not move to a colder tier.
    pub(crate) is_warm: bool,
}

impl Pin {
    /// Adds this pin to a name's pins, which are by number. Of two pins on one version, the
    /// stronger stays.
    pub(crate) fn add_to(self, pins: &mut BTreeMap<u64, Self>, number: u64) {
        let pin = pins.entry(number).or_insert(self);
        *pin = Self { stay: self.stay.max(pin.stay), is_warm: self.is_warm || pin.is_warm };
    }
}

/// The companions of the last of these versions: for each path that it names, the last version
/// there.
fn companions<'v>(versions: &[&'v Version]) -> impl Iterator<Item = &'v Version> {
    let paths = versions
        .last()
        .and_then(|last| last.checkpoint.as_ref())
        .into_iter()
        .flat_map(|record| &record.companions);
    paths.filter_map(|path| {
        let is_there = |version: &&Version| {
            version.checkpoint.as_ref().is_some_and(|record| record.path == *path)
        };
        versions.iter().copied().rfind(is_there)
    })
}
