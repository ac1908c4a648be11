//! A plan as its reader sees it: each action, the rule behind it, and what it frees, costs and saves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use tender_cost::Decimal;
use tender_pool::{Name, Version};

/// What an action does, in the order that a tidy does them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verb {
    Prune,
    Strip,
    /// Expire paths in a run's output.
    Trim,
    /// End a version that is in the trash.
    Expire,
    /// `Release` and `Compact` are for space that no other action of this plan frees.
    Release,
    Compact,
    Move,
    Sweep,
}

/// What the versions or packs of one action have in common.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Heading {
    pub verb: Verb,
    pub name: Option<Name>,
    pub rule: Arc<str>,
    /// The tier that a move goes to.
    pub to: Option<String>,
    /// Why the action is declined, if it is.
    pub declined: Option<&'static str>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Figures {
    pub packs: u64,
    pub copied_bytes: u64,
    /// The bytes that change tiers.
    pub moved_bytes: u64,
    /// The bytes that this tidy frees. Negative if it writes more than it deletes.
    pub freed_bytes: i64,
    /// The further bytes freed once what this tidy prunes has left the trash.
    pub freed_later_bytes: i64,
    /// The bytes deleted but not freed, because the bucket keeps them by versioning or soft delete.
    pub kept_bytes: i64,
    pub fees: Decimal,
    /// The monthly saving, once what this tidy prunes has left the trash.
    pub saving_per_month: Decimal,
    /// The date by which every part of the action will have repaid its fees.
    pub break_even: Option<Timestamp>,
    /// The tiers whose prices were used, by rank, each with the bytes that it gains in the end.
    pub tiers: BTreeMap<usize, i64>,
}

#[derive(Debug, Clone)]
pub struct Action {
    pub heading: Heading,
    /// The numbers of the versions acted on, within the heading's name.
    pub numbers: BTreeSet<u64>,
    pub figures: Figures,
}

impl Verb {
    pub fn as_str(self) -> &'static str {
        ["prune", "strip", "trim", "expire", "release", "compact", "move", "sweep"][self as usize]
    }
}

impl Action {
    /// The action's versions, in short: `sft@1-7,9`.
    pub fn refs(&self) -> String {
        const RUNS_MAX: usize = 6;
        let numbers = Vec::from_iter(self.numbers.iter().copied());
        let mut runs = numbers.chunk_by(|a, b| a + 1 == *b);
        let shown = runs.by_ref().take(RUNS_MAX).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let (name, shown) =
            (self.heading.name.as_ref().map_or("", Name::as_str), Vec::from_iter(shown).join(","));
        match runs.flatten().count() {
            0 => format!("{name}@{shown}"),
            more => format!("{name}@{shown} and {more} more"),
        }
    }
}

impl Heading {
    pub(crate) fn of_packs(verb: Verb, rule: &str) -> Self {
        Self { verb, name: None, rule: rule.into(), to: None, declined: None }
    }

    pub(crate) fn of(verb: Verb, version: &Version, rule: &Arc<str>) -> Self {
        Self {
            verb,
            name: Some(version.name.clone()),
            rule: rule.clone(),
            to: None,
            declined: None,
        }
    }
}

impl Figures {
    pub fn add(&mut self, other: &Self) {
        self.packs += other.packs;
        self.copied_bytes = self.copied_bytes.saturating_add(other.copied_bytes);
        self.moved_bytes = self.moved_bytes.saturating_add(other.moved_bytes);
        self.freed_bytes = self.freed_bytes.saturating_add(other.freed_bytes);
        self.freed_later_bytes = self.freed_later_bytes.saturating_add(other.freed_later_bytes);
        self.kept_bytes = self.kept_bytes.saturating_add(other.kept_bytes);
        self.fees = self.fees.saturating_add(other.fees);
        self.saving_per_month = self.saving_per_month.saturating_add(other.saving_per_month);
        self.break_even = self.break_even.max(other.break_even);
        other.tiers.iter().for_each(|(rank, bytes)| self.grow(*rank, *bytes));
    }

    pub(crate) fn grow(&mut self, rank: usize, bytes: i64) {
        let own = self.tiers.entry(rank).or_default();
        *own = own.saturating_add(bytes);
    }

    /// What these figures, which are for after the trash has expired, add to the figures in `now`.
    pub(crate) fn beyond(mut self, now: &Self) -> Self {
        now.tiers.iter().for_each(|(rank, bytes)| self.grow(*rank, bytes.saturating_neg()));
        Self {
            freed_later_bytes: self.freed_bytes.saturating_sub(now.freed_bytes).max(0),
            kept_bytes: self.kept_bytes.saturating_sub(now.kept_bytes).max(0),
            fees: (self.fees - now.fees).max(Decimal::ZERO),
            saving_per_month: (self.saving_per_month - now.saving_per_month).max(Decimal::ZERO),
            tiers: self.tiers,
            ..Self::default()
        }
    }
}

/// Actions being gathered. Each is known by its index.
#[derive(Debug, Default)]
pub(crate) struct Actions {
    places: BTreeMap<Heading, usize>,
    pub(crate) all: Vec<Action>,
}

impl Actions {
    pub(crate) fn place_of(&mut self, heading: Heading) -> usize {
        if self.all.last().is_some_and(|last| last.heading == heading) {
            return self.all.len() - 1;
        }
        *self.places.entry(heading).or_insert_with_key(|heading| {
            self.all.push(Action {
                heading: heading.clone(),
                numbers: BTreeSet::new(),
                figures: Figures::default(),
            });
            self.all.len() - 1
        })
    }

    pub(crate) fn list(&mut self, heading: Heading, version: &Version) -> usize {
        let place = self.place_of(heading);
        self.all[place].numbers.insert(version.number);
        place
    }

    pub(crate) fn credit(&mut self, heading: Heading, figures: &Figures) {
        let place = self.place_of(heading);
        self.all[place].figures.add(figures);
    }

    pub(crate) fn finish(mut self) -> Vec<Action> {
        self.all.sort_by(|a, b| a.heading.cmp(&b.heading));
        self.all
    }
}
