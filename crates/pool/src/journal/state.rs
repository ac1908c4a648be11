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
use super::renaming::Renamed;
use crate::{
    Attempt, AttemptId, Capture, Error, LeaseId, Name, Note, ObjectId, Ordinals, Ref, Report,
    Result, Selector, Shelf, ShelfId, TierPlace, Twin, Version, VersionId,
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
    /// The tiers other than home, by name.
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
    /// The renamings by entry, for clients that know a run or a version by an earlier name.
    pub(super) renamings: BTreeMap<u64, Renamed>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OpenLease {
    pub owner: String,
    pub purpose: String,
    pub run: Option<Name>,
    /// Shelves that the lease has added for a version that is not committed yet.
    pub pending: Vec<ShelfId>,
    pub reading: Vec<VersionId>,
    /// The positions of the lease's objects that a shelf has ever named.
    pub(crate) named: RangeSet<u128>,
}

/// The versions of one name.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// The highest version number so far. Numbers are never used again, even when their versions
    /// are gone.
    pub last_number: u64,
    pub versions: BTreeMap<u64, Held>,
    pub tags: BTreeMap<String, u64>,
    /// Where the name's versions went, with what was added to their numbers, until it gets new
    /// ones.
    pub renamed_to: Option<(Name, u64)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Held {
    pub version: Arc<Version>,
    /// The entry that put the version in the trash, while it is there.
    pub trashed_in: Option<u64>,
    /// The rule that put the version in the trash, if one did.
    pub pruned_by: Option<String>,
    pub twins: Vec<Twin>,
    /// The version's notes, oldest first.
    pub notes: Vec<Note>,
    /// The newest value of each metric in `notes`.
    pub scores: BTreeMap<String, f64>,
    /// The entry that committed the version, or that committed its origin.
    pub stored_in: u64,
    /// The last entry to store the version, undelete it, read it or resume from it.
    pub used_in: u64,
    /// When a read was last recorded, by its reader's clock.
    pub(crate) last_read: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The entry that opened the run's first attempt's lease.
    pub first_entry: u64,
    pub attempts: BTreeMap<u32, Attempt>,
    /// For each attempt that resumed, the attempt that wrote that checkpoint. It outlasts the checkpoint.
    pub(super) parents: BTreeMap<u32, AttemptId>,
    /// Each attempt's latest report.
    pub reports: BTreeMap<u32, Report>,
    /// For each attempt, the captures that were ever committed.
    pub captures: BTreeMap<u32, Ordinals>,
    /// For each attempt, the versions that its job asked for by itself, each with the entry of that.
    pub reads: BTreeMap<u32, Vec<(VersionId, u64)>>,
    /// Whether the run was removed whole, and is here only for its bill and its trash.
    pub is_removed: bool,
}

impl Run {
    /// The last attempt that was told where to start, or else the first.
    pub fn era(&self) -> u32 {
        let is_told = |attempt: &&Attempt| attempt.asked_fresh || attempt.asked_from.is_some();
        self.attempts.values().rfind(is_told).map_or(1, |attempt| attempt.number)
    }

    /// The least number of ranks that an attempt is known to have had.
    pub fn least_ranks(&self, attempt: u32) -> Option<usize> {
        let world = self.reports.get(&attempt).and_then(|report| report.world_size);
        Some(world.unwrap_or(1).max(self.attempts.get(&attempt)?.nodes) as usize)
    }
}

impl History {
    /// The versions, oldest first. Captured versions go by attempt and capture, whatever order they
    /// were stored in. What a rule has left of a version comes just before it.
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

    /// A name, and those below it.
    pub fn names_within<'a>(
        &'a self,
        name: &Name,
    ) -> impl Iterator<Item = (&'a Name, &'a History)> {
        self.names_under(name.as_str()).filter(|(own, _)| own.is_within(name))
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
            Error::Missing(match self.names.get(name).and_then(|own| own.renamed_to.as_ref()) {
                _ if self.removed_as(name).is_some() => {
                    format!("{name} was removed; `tender undelete {name}/` brings it back")
                }
                Some((new, _))
                    if self.names.get(new).is_some_and(|own| !own.versions.is_empty()) =>
                {
                    format!("{name} was renamed to {new}")
                }
                _ if self
                    .names_under(&format!("{name}/"))
                    .any(|(_, own)| !own.versions.is_empty()) =>
                {
                    format!(
                        "nothing is stored as {name}; `tender ls {name}/` lists the names below it"
                    )
                }
                _ => match self.runs.keys().rfind(|run| name.is_within(run) && *run != name) {
                    Some(run) => format!("nothing is stored as {name}; `tender ls {run}/` lists what else that run has stored"),
                    None => format!("nothing is stored as {name}; `tender ls` lists the names"),
                },
            })
        })
    }

    /// The live version that a ref means.
    pub fn resolve(&self, reference: &Ref) -> Result<Arc<Version>> {
        if reference.selector == Selector::Newest
            && let Some(state) = self.newest_state(&reference.name)
        {
            return Ok(state.clone());
        }
        if let Selector::Best(goal) | Selector::BestBelow(goal) = &reference.selector {
            return self.best(reference, false).ok_or_else(|| self.why_no_best(reference, goal));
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

    /// The newest version in the trash that a ref matches.
    pub fn resolve_trashed(&self, reference: &Ref) -> Result<Arc<Version>> {
        let missing = || {
            Error::Missing(format!(
                "{reference} is not in the trash; `tender ls {} --trash` shows what is",
                reference.name
            ))
        };
        self.select(reference, true)?.ok_or_else(missing)
    }

    /// What a rule has left of a numbered version.
    pub fn left_of(&self, reference: &Ref) -> Option<&Arc<Version>> {
        let Selector::Number(number) = reference.selector else { return None };
        self.names.get(&reference.name)?.live().rfind(|version| version.origin == Some(number))
    }

    /// The newest match among the live versions, or among those in the trash.
    pub(crate) fn select(&self, reference: &Ref, trashed: bool) -> Result<Option<Arc<Version>>> {
        let history = self.history(match &reference.selector {
            Selector::Tag(tag) => self.holder_of_tag(&reference.name, tag),
            Selector::Best(_) | Selector::BestBelow(_) => return Ok(self.best(reference, trashed)),
            _ => &reference.name,
        })?;
        let matches = |version: &Version| match &reference.selector {
            Selector::Newest | Selector::Best(_) | Selector::BestBelow(_) => true,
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

    /// Whether a lease has been closed. A lease past the head is neither open nor closed: this
    /// state has not seen it.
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

    /// Applies an entry to the state. It never fails: an entry's author checked it, and a change to
    /// something that is gone does nothing.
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
            Op::Note { name, number, note } => {
                let place = self.find(name, *number)?.version.place();
                let line = self.names.get_mut(name)?.versions.range_mut(place..);
                for (_, held) in line.filter(|(_, held)| held.version.place() == place) {
                    held.notes.push(note.clone());
                    held.scores.extend(note.metrics.clone());
                }
            }
            Op::Rename(renaming) => self.rename(renaming),
            Op::Trash { name, number } => self.find_mut(name, *number)?.trashed_in = Some(head),
            Op::Prune { name, number, rule } => {
                let held = self.find_mut(name, *number)?;
                (held.trashed_in, held.pruned_by) = (Some(head), Some(rule.clone()));
            }
            Op::Read { name, number, lease } => {
                let held = self.find_mut(name, *number)?;
                (held.used_in, held.last_read) = (head, Some(entry.time));
                let id = held.version.id();
                let lease = self.leases.get_mut(lease.as_ref()?)?;
                if !lease.reading.contains(&id) {
                    lease.reading.push(id.clone());
                    let run = self.runs.get_mut(lease.run.as_ref()?)?;
                    run.reads
                        .entry(*run.attempts.keys().next_back()?)
                        .or_default()
                        .push((id, head));
                }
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
                let parent = self.parent_of(attempt).map(Attempt::id);
                let run = self
                    .runs
                    .entry(attempt.run.clone())
                    .or_insert_with(|| Run { first_entry, ..Run::default() });
                run.attempts.insert(attempt.number, attempt.clone());
                run.parents.extend(parent.map(|parent| (attempt.number, parent)));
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
        history.renamed_to = None;
        let line = version.origin.into_iter().flat_map(|origin| history.versions.range(origin..));
        let before = (line.map(|(_, held)| held))
            .filter(|held| held.version.place() == version.place())
            .max_by_key(|held| (held.stored_in, held.used_in));
        let held = Held {
            version: version.clone(),
            trashed_in: None,
            pruned_by: None,
            twins: Vec::new(),
            notes: before.map(|held| held.notes.clone()).unwrap_or_default(),
            scores: before.map(|held| held.scores.clone()).unwrap_or_default(),
            stored_in: before.map_or(self.head, |held| held.stored_in),
            used_in: before.map_or(self.head, |held| held.used_in),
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
