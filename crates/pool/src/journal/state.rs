//! The fold of the journal: everything that the pool holds, at one entry.
//!
//! It grows with versions and shelves, not with packs, chunks or files.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use jiff::Timestamp;
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use tender_codec::Hash;
use tender_storage::AfterDelete;

use super::entry::{Entry, Features, Op, Sealed};
use crate::{
    Attempt, Capture, Error, LeaseId, Name, ObjectId, Ordinals, Ref, Report, Result, Selector,
    Shelf, ShelfId, TierPlace, Twin, Version, VersionId,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub pool: String,
    /// The number of the last entry folded.
    pub head: u64,
    pub(crate) head_hash: Hash,
    pub(crate) features: Features,
    /// The team's settings, as TOML.
    pub settings: String,
    /// Those other than home.
    pub tiers: BTreeMap<String, TierPlace>,
    /// The tiers in buckets whose packs get parity.
    pub parity: BTreeSet<String>,
    /// The tiers whose buckets were last seen to keep what is deleted.
    pub after_delete: BTreeMap<String, AfterDelete>,
    /// The entry since which reads have been recorded, while they are.
    pub reads_since: Option<u64>,
    pub leases: BTreeMap<LeaseId, OpenLease>,
    pub shelves: BTreeMap<ShelfId, Arc<Shelf>>,
    pub names: BTreeMap<Name, History>,
    pub runs: BTreeMap<Name, Run>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OpenLease {
    pub owner: String,
    pub purpose: String,
    pub run: Option<Name>,
    /// Shelves that it has added for a version that is not committed yet.
    pub pending: Vec<ShelfId>,
    pub reading: Vec<VersionId>,
    /// The positions of its objects that a shelf has ever named.
    pub(crate) named: RangeSet<u128>,
}

/// The versions of one name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// Numbers are never used again, even when their versions are gone.
    pub last_number: u64,
    pub versions: BTreeMap<u64, Held>,
    pub tags: BTreeMap<String, u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Held {
    pub version: Arc<Version>,
    /// The entry that put it in the trash, while it is there.
    pub trashed_in: Option<u64>,
    /// The rule that did so, if one did.
    pub pruned_by: Option<String>,
    pub twins: Vec<Twin>,
    /// The entry that committed it, or its origin.
    pub stored_in: u64,
    /// The last entry to store it, undelete it, read it or resume from it.
    pub used_in: u64,
    /// When a read was last recorded, by its reader's clock.
    pub(crate) last_read: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The entry that opened its first attempt's lease.
    pub first_entry: u64,
    pub attempts: BTreeMap<u32, Attempt>,
    /// Each attempt's latest report.
    pub reports: BTreeMap<u32, Report>,
    /// For each attempt, the captures that were ever committed.
    pub captures: BTreeMap<u32, Ordinals>,
}

impl Run {
    /// An attempt had at least this many ranks.
    pub fn least_ranks(&self, attempt: u32) -> Option<usize> {
        let world = self.reports.get(&attempt).and_then(|report| report.world_size);
        Some(world.unwrap_or(1).max(self.attempts.get(&attempt)?.nodes) as usize)
    }
}

impl History {
    /// Oldest first. Captured versions go by attempt and capture, whatever order they were stored in.
    /// What a rule has left of a version comes just before it.
    pub fn in_order(&self) -> Vec<&Held> {
        let mut all = Vec::from_iter(self.versions.values());
        all.sort_by_key(|held| (held.version.place(), Reverse(held.version.number)));
        let is_captured = |held: &&Held| held.version.capture.is_some();
        let mut captured = Vec::from_iter(all.iter().copied().filter(is_captured));
        captured.sort_by_key(|held| &held.version.capture);
        all.iter_mut()
            .filter(|held| is_captured(held))
            .zip(captured)
            .for_each(|(place, held)| *place = held);
        all
    }

    /// The versions that are not in the trash, oldest first.
    pub fn live(&self) -> impl DoubleEndedIterator<Item = &Arc<Version>> {
        self.in_order()
            .into_iter()
            .filter(|held| held.trashed_in.is_none())
            .map(|held| &held.version)
    }

    pub fn tags_of(&self, number: u64) -> impl Iterator<Item = &str> {
        self.tags.iter().filter(move |(_, tagged)| **tagged == number).map(|(tag, _)| tag.as_str())
    }
}

impl State {
    /// Every version, those in the trash included.
    pub fn held(&self) -> impl Iterator<Item = &Held> {
        self.names.values().flat_map(|history| history.versions.values())
    }

    /// The names that start with this text, in order.
    pub fn names_under(&self, start: &str) -> impl Iterator<Item = (&Name, &History)> {
        let from_start = self.names.range::<str, _>((Bound::Included(start), Bound::Unbounded));
        from_start.take_while(move |(name, _)| name.as_str().starts_with(start))
    }

    pub fn find(&self, name: &Name, number: u64) -> Option<&Held> {
        self.names.get(name)?.versions.get(&number)
    }

    pub(crate) fn next_number(&self, name: &Name) -> u64 {
        self.names.get(name).map_or(0, |history| history.last_number).saturating_add(1)
    }

    pub fn tags_of(&self, version: &Version) -> Vec<&str> {
        let history = self.names.get(&version.name);
        history.into_iter().flat_map(|history| history.tags_of(version.number)).collect()
    }

    pub fn is_live(&self, version: &Version) -> bool {
        self.find(&version.name, version.number).is_some_and(|held| held.trashed_in.is_none())
    }

    pub fn history(&self, name: &Name) -> Result<&History> {
        let history = self.names.get(name).filter(|history| !history.versions.is_empty());
        history.ok_or_else(|| {
            Error::Missing(format!("nothing is stored as {name}; `tender ls` lists the names"))
        })
    }

    /// The live version that a ref means.
    pub fn resolve(&self, reference: &Ref) -> Result<Arc<Version>> {
        if reference.selector == Selector::Newest
            && let Some(state) = self.newest_state(&reference.name)
        {
            return Ok(state.clone());
        }
        self.select(reference, false)?.ok_or_else(|| match self.select(reference, true) {
            Ok(Some(version)) => Error::Missing(format!(
                "{version} is in the trash; `tender undelete {version}` brings it back"
            )),
            _ if let Some(left) = self.left_of(reference) => {
                Error::Missing(format!("{reference} is gone; a rule has left {left} of it"))
            }
            _ => Error::Missing(format!(
                "{reference} does not exist; `tender ls {}` lists the versions",
                reference.name
            )),
        })
    }

    fn left_of(&self, reference: &Ref) -> Option<&Arc<Version>> {
        let Selector::Number(number) = reference.selector else { return None };
        self.names.get(&reference.name)?.live().rfind(|version| version.origin == Some(number))
    }

    /// The newest match among the live versions, or among those in the trash.
    pub(crate) fn select(&self, reference: &Ref, trashed: bool) -> Result<Option<Arc<Version>>> {
        let history = self.history(match &reference.selector {
            Selector::Tag(tag) => self.holder_of_tag(&reference.name, tag),
            _ => &reference.name,
        })?;
        let matches = |version: &Version| match &reference.selector {
            Selector::Newest => true,
            Selector::Number(number) => version.number == *number,
            Selector::Step(step) => version.step == Some(*step),
            Selector::Tag(tag) => history.tags.get(tag) == Some(&version.number),
        };
        let found = history
            .in_order()
            .into_iter()
            .rfind(|held| held.trashed_in.is_some() == trashed && matches(&held.version));
        Ok(found.map(|held| held.version.clone()))
    }

    pub fn has_committed(&self, capture: &Capture) -> bool {
        let captures =
            self.runs.get(&capture.run).and_then(|run| run.captures.get(&capture.attempt));
        captures.is_some_and(|captures| captures.contains(&capture.number))
    }

    /// Whether this record of a shelf is still the newest.
    pub(crate) fn has_shelf(&self, shelf: &Shelf) -> bool {
        self.shelves.get(&shelf.id).is_some_and(|current| **current == *shelf)
    }

    /// A lease past the head is neither open nor closed: this state has not seen it.
    pub(crate) fn has_closed(&self, lease: LeaseId) -> bool {
        lease.0 <= self.head && !self.leases.contains_key(&lease)
    }

    /// Whether an object's lease is open and a shelf has named it, now or before.
    pub(crate) fn has_named(&self, object: ObjectId) -> bool {
        self.leases.get(&object.lease).is_some_and(|lease| lease.named.contains(&object.position()))
    }

    /// The positions of all objects that shelves and versions name.
    pub(crate) fn named_objects(&self) -> RangeSet<u128> {
        let shelves =
            self.shelves.values().flat_map(|shelf| shelf.objects().map(|(_, positions)| positions));
        shelves
            .chain(self.held().filter_map(|held| Some(held.version.needs.pointer()?.positions())))
            .collect()
    }

    /// Never fails: an entry's author checked it, and a change to something that is gone does nothing.
    pub(crate) fn fold(&mut self, Sealed { entry, hash, .. }: &Sealed) {
        (self.head, self.head_hash) = (entry.number, *hash);
        self.pool.clone_from(&entry.pool);
        for (known, listed) in [
            (&mut self.features.read, &entry.features.read),
            (&mut self.features.write, &entry.features.write),
        ] {
            known.extend_from_slice(listed);
            known.sort();
            known.dedup();
        }
        entry.ops.iter().for_each(|op| _ = self.apply(op, entry));
    }

    fn apply(&mut self, op: &Op, entry: &Entry) -> Option<()> {
        let head = self.head;
        match op {
            Op::OpenLease { purpose, run } => {
                let lease = OpenLease {
                    owner: entry.by.clone(),
                    purpose: purpose.clone(),
                    run: run.clone(),
                    pending: Vec::new(),
                    reading: Vec::new(),
                    named: RangeSet::new(),
                };
                self.leases.insert(LeaseId(head), lease);
            }
            Op::CloseLease { lease } => _ = self.leases.remove(lease),
            Op::AddShelf(shelf) => {
                self.shelve(shelf);
                self.leases.get_mut(&shelf.id.0.lease)?.pending.push(shelf.id);
            }
            Op::ReviseShelf { shelf, .. } => self.shelve(shelf),
            Op::ReleaseShelf { shelf } => _ = self.shelves.remove(shelf),
            Op::Commit(version) => self.commit(version),
            Op::Twin { name, number, twin } => {
                self.count_capture(&twin.capture);
                self.find_mut(name, *number)?.twins.push(twin.clone());
            }
            Op::Tag { name, tag, number: Some(number) } => {
                _ = self.names.get_mut(name)?.tags.insert(tag.clone(), *number)
            }
            Op::Tag { name, tag, number: None } => _ = self.names.get_mut(name)?.tags.remove(tag),
            Op::Trash { name, number } => self.find_mut(name, *number)?.trashed_in = Some(head),
            Op::Prune { name, number, rule } => {
                let held = self.find_mut(name, *number)?;
                (held.trashed_in, held.pruned_by) = (Some(head), Some(rule.clone()));
            }
            Op::Read { name, number, lease } => {
                let held = self.find_mut(name, *number)?;
                (held.used_in, held.last_read) = (head, Some(entry.time));
                let id = held.version.id();
                let reading = &mut self.leases.get_mut(lease.as_ref()?)?.reading;
                reading.extend((!reading.contains(&id)).then_some(id));
            }
            Op::Undelete { name, number } => {
                let held = self.find_mut(name, *number)?;
                (held.trashed_in, held.pruned_by, held.used_in) = (None, None, head);
            }
            Op::Expire { name, number, .. } | Op::Remove { name, number } => {
                let history = self.names.get_mut(name)?;
                history.versions.remove(number);
                history.tags.retain(|_, tagged| tagged != number);
            }
            Op::Settings { text, tiers, records_reads, parity } => {
                self.parity.clone_from(parity);
                (self.settings, self.tiers) = (text.clone(), tiers.clone());
                self.reads_since = self.reads_since.or(Some(head)).filter(|_| *records_reads);
            }
            Op::StartAttempt(attempt) => {
                // Many nodes gather under their lease before the attempt starts.
                let mut leases = self.leases.iter();
                let own = leases.find(|(_, lease)| lease.run.as_ref() == Some(&attempt.run));
                let first_entry = own.map_or(head, |(id, _)| id.0);
                let run = self
                    .runs
                    .entry(attempt.run.clone())
                    .or_insert_with(|| Run { first_entry, ..Run::default() });
                run.attempts.insert(attempt.number, attempt.clone());
                let inputs = attempt.inputs.iter().map(|input| input.version.clone());
                for VersionId { name, number } in inputs.chain(attempt.origin()) {
                    self.find_mut(&name, number).into_iter().for_each(|held| held.used_in = head);
                }
            }
            Op::Meter { after_delete } => self.after_delete = after_delete.clone()?,
            Op::Thaw(_) => {}
            Op::Report(report) => {
                _ = self.runs.get_mut(&report.run)?.reports.insert(report.attempt, report.clone())
            }
        }
        Some(())
    }

    fn find_mut(&mut self, name: &Name, number: u64) -> Option<&mut Held> {
        self.names.get_mut(name)?.versions.get_mut(&number)
    }

    fn shelve(&mut self, shelf: &Arc<Shelf>) {
        self.shelves.insert(shelf.id, shelf.clone());
        for (first, positions) in shelf.objects() {
            if let Some(lease) = self.leases.get_mut(&first.lease) {
                lease.named.insert(positions);
            }
        }
    }

    fn commit(&mut self, version: &Arc<Version>) {
        let history = self.names.entry(version.name.clone()).or_default();
        history.last_number = history.last_number.max(version.number);
        let is_of_its_line = |held: &&Held| held.version.place() == version.place();
        let line = version.origin.into_iter().flat_map(|origin| history.versions.range(origin..));
        let (stored_in, used_in) = (line.map(|(_, held)| held).filter(is_of_its_line))
            .map(|held| (held.stored_in, held.used_in))
            .max()
            .unwrap_or((self.head, self.head));
        let held = Held {
            version: version.clone(),
            trashed_in: None,
            pruned_by: None,
            twins: Vec::new(),
            stored_in,
            used_in,
            last_read: None,
        };
        history.versions.insert(version.number, held);
        if let Some(lease) = self.leases.get_mut(&version.lease) {
            lease.pending.clear();
        }
        version.capture.iter().for_each(|capture| self.count_capture(capture));
    }

    fn count_capture(&mut self, capture: &Capture) {
        if let (Some(run), Some(end)) =
            (self.runs.get_mut(&capture.run), capture.number.checked_add(1))
        {
            run.captures.entry(capture.attempt).or_default().insert(capture.number..end);
        }
    }
}
