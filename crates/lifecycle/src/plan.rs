//! What a tidy will do, for the whole pool or for a part of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use tender_checkpoints::run_of_node_files;
use tender_pool::{
    Held, LeaseId, Name, OpenLease, Rework, Shelf, ShelfId, State, TierSurvey, Version, VersionId,
};

use crate::ages::Ages;
use crate::judge::RuleVerdict;
use crate::{Action, Figures, HeldBase, Terms};

#[derive(Debug)]
pub struct TidyPlan {
    /// The state that the plan was made from.
    pub(crate) state: Arc<State>,
    pub(crate) ages: Ages,
    pub(crate) damaged: BTreeSet<VersionId>,
    pub terms: Terms,
    /// The actions, including those that are declined.
    pub actions: Vec<Action>,
    /// Leases whose writers have gone silent.
    pub close: Vec<Stale>,
    /// Versions to prune, strip or trim.
    pub(crate) sentenced: Vec<(Arc<Version>, RuleVerdict)>,
    /// The versions in `sentenced` that do not stay in the trash.
    pub(crate) unkept: Vec<Arc<Version>>,
    /// Versions whose time in the trash is up.
    pub expire: Vec<Held>,
    /// Shelves that no version needs.
    pub(crate) release: Vec<Arc<Shelf>>,
    pub released: Figures,
    pub(crate) rework: Vec<ShelfStep>,
    pub compacted: Figures,
    /// The shelves with packs that should have parity and do not, and the count and size of those packs.
    pub(crate) unprotected: Vec<ShelfId>,
    pub without_parity: (u64, u64),
    /// For each tier that can be reached, its garbage, and the uploads and thawed copies that are due to go.
    pub surveys: BTreeMap<String, TierSurvey>,
    /// Versions that a rule would strip, each with the reason that it cannot.
    pub kept_whole: Vec<(Arc<Version>, String)>,
    pub bases: Vec<HeldBase>,
    /// Notes on where a rule cannot judge, and so keeps versions.
    pub doubts: Vec<String>,
    /// What is left alone because it cannot be read.
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct ShelfStep {
    pub(crate) rework: Rework,
    pub(crate) copied_bytes: u64,
    /// Whether any of the shelf changes tiers.
    pub(crate) is_move: bool,
}

#[derive(Debug)]
pub struct Stale {
    pub id: LeaseId,
    pub lease: OpenLease,
    pub last_seen: Timestamp,
}

impl TidyPlan {
    /// The total of the actions that are not declined.
    pub fn total(&self) -> Figures {
        let mut total = Figures::default();
        self.actions
            .iter()
            .filter(|action| action.heading.declined.is_none())
            .for_each(|action| total.add(&action.figures));
        total
    }

    /// How many unfinished uploads the plan abandons, and how many thawed copies it deletes.
    pub fn leftovers(&self) -> (usize, usize) {
        let count = |of: fn(&TierSurvey) -> usize| self.surveys.values().map(of).sum();
        (count(|survey| survey.unfinished.len()), count(|survey| survey.thawed.len()))
    }

    pub fn is_empty(&self) -> bool {
        let is_declined = |action: &Action| action.heading.declined.is_some();
        self.close.is_empty()
            && self.actions.iter().all(is_declined)
            && self.leftovers() == (0, 0)
            && self.unprotected.is_empty()
    }
}

/// How much of the pool a plan is for.
#[derive(Clone, Copy)]
pub(crate) enum PlanScope<'a> {
    Pool,
    /// The names that start with this text, and the shelves that they need.
    Below(&'a str),
    /// What the rules would do to the pool's versions, with nothing listed or counted.
    Rules,
    /// A run's own versions on the home tier, except those known to stay whole.
    Run(&'a Name, &'a BTreeSet<VersionId>),
    /// Figures for the pool or for one run's shelves, with nothing listed and every tier in reach.
    /// Such a plan is never applied.
    Forecast(Option<Share<'a>>),
}

impl PlanScope<'_> {
    pub(crate) fn has(self, version: &Version) -> bool {
        match self {
            // A removed run is kept under a name of its own beside the one that it had.
            Self::Below(start) => {
                let name = version.name.as_str();
                name.starts_with(start)
                    || start.strip_suffix('/') == Some(name)
                    || tender_pool::was_removed_as(name, start)
            }
            Self::Run(run, _) => {
                version.capture.as_ref().is_some_and(|capture| capture.run == *run)
                    || run_of_node_files(version) == Some(run.as_str())
            }
            Self::Forecast(Some((_, shelves))) => version
                .known_shelves()
                .is_none_or(|needed| needed.iter().any(|id| shelves.contains(id))),
            _ => true,
        }
    }
}

/// A run, with the shelves that it pays for.
pub(crate) type Share<'a> = (&'a Name, &'a BTreeSet<ShelfId>);
