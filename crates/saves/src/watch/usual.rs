//! What a job's saves usually have, and in what order.

use std::collections::{BTreeMap, BTreeSet};

use tender_layouts::{is_progress_note, name_of};

use super::job::{QUIET, nanos};
use super::save::{PieceRole, PieceWrite, WatchedSave};

/// One kind of piece.
#[derive(Debug, Clone, Copy)]
pub(super) struct PieceKind {
    /// Nanoseconds from the first piece of the save to this one.
    pub(super) offset: i128,
    pub(super) part: PieceRole,
    /// How many saves have had this kind of piece.
    pub(super) saves: u32,
    last_save: u64,
    /// Whether an earlier save went without this kind of piece.
    pub(super) is_late: bool,
    /// Whether the piece's step was that of the other pieces.
    shares_step: bool,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Usual {
    /// The kinds of piece that a save usually has, by key.
    pub(super) places: BTreeMap<String, PieceKind>,
    /// Set once the pieces' order has been seen to vary, as it does when ranks write side by side.
    is_racy: bool,
    /// Set while the order is another trial's, and so not to be relied on.
    pub(super) is_borrowed: bool,
    /// The least time from the start of one save to that of the next, in nanoseconds.
    period: Option<i128>,
    /// Whether the job saves so often that the watcher may miss a write.
    pub(super) is_fast: bool,
}

/// A usual piece that a save does not have.
pub(super) struct Lack<'a> {
    pub(super) key: &'a str,
    pub(super) place: PieceKind,
    /// Whether the piece's turn is still to come.
    pub(super) follows: bool,
    /// Whether the piece came so close to another that the two may change places.
    pub(super) is_close: bool,
}

impl Lack<'_> {
    pub(super) fn says_the_step(&self) -> bool {
        self.place.part == PieceRole::Note && says_the_step(self.key)
    }
}

/// Whether a note is named as one that a resume reads its place from.
pub(super) fn says_the_step(key: &str) -> bool {
    is_progress_note(key) || name_of(key).contains('#')
}

impl Usual {
    /// Learns from a save. It may be given the same save again, when that has gained a piece.
    pub(super) fn learn<T>(&mut self, save: &WatchedSave<T>) {
        // What stays open or torn may never be finished, and no save must come to wait for that.
        let closed =
            || save.entries.iter().filter(|entry| !entry.is_unfinished() || entry.looks_whole);
        let Some(start) = closed().map(|entry| entry.time).min() else { return };
        let is_awaited = |entry: &PieceWrite<T>| {
            entry.is_unfinished() && !entry.looks_whole && self.places.contains_key(&entry.key)
        };
        let is_sound = !save.has_lost && !save.entries.iter().any(is_awaited);
        let is_full = is_sound && self.lacking(save).is_empty();
        let period = save.next_began.zip(save.began()).map(|(next, began)| next - began);
        self.is_fast |= period.is_some_and(|period| period < nanos(QUIET));
        self.period = self.period.into_iter().chain(period.filter(|_| is_sound)).min();
        self.is_racy |= save.finished().filter(|entry| entry.has_overlapped).count() > 1
            || is_full && self.has_order() && !self.is_fast && !self.is_in_order(save);
        let is_own = !self.is_borrowed;
        // What a fast job's save lacks may only have been missed, so the borrowed order stands.
        let is_model = is_full || self.is_borrowed && is_sound && !self.is_fast;
        self.is_borrowed &= !is_model;
        let mut steps = BTreeMap::<u64, usize>::new();
        closed().filter_map(|entry| entry.step).for_each(|step| {
            *steps.entry(step).or_default() += 1;
        });
        let is_earlier = |place: &PieceKind| place.saves > 1 || place.last_save != save.id;
        let is_late = is_own && self.places.values().any(is_earlier);
        for entry in closed() {
            let shares_step = entry.step.is_some_and(|step| steps[&step] > 1);
            let (offset, part) = (entry.time - start, entry.part);
            let new =
                PieceKind { offset, part, saves: 1, last_save: save.id, is_late, shares_step };
            let place = self.places.entry(entry.key.clone()).or_insert(new);
            if std::mem::replace(&mut place.last_save, save.id) != save.id {
                place.saves += 1;
                place.shares_step &= shares_step || !is_full;
            } else if place.saves == 1 {
                place.shares_step = shares_step;
            }
            if is_model {
                (place.offset, place.part) = (offset, part);
            }
        }
    }

    fn has_order(&self) -> bool {
        !self.is_racy && (!self.is_borrowed || self.is_fast)
    }

    /// Whether a piece comes after its turn in a save, and so belongs to the next.
    pub(super) fn is_past<T>(&self, new: &PieceWrite<T>, save: &[PieceWrite<T>]) -> bool {
        let Some(own) = self.places.get(&new.key).filter(|_| self.has_order()) else {
            return false;
        };
        let least = if self.is_fast { 1 } else { nanos(QUIET) };
        save.iter().any(|entry| {
            let is_later = |place: &PieceKind| place.offset - own.offset >= least;
            entry.time < new.began
                && !entry.is_unfinished()
                && entry.step.zip(new.step).is_none_or(|(old, new)| old != new)
                && self.places.get(&entry.key).is_some_and(is_later)
        })
    }

    /// Whether a fast job's save seems to be parts of two, of which the watcher
    /// missed the rest: its pieces are out of order, or one came much later than usual.
    pub(super) fn is_jumbled<T>(&self, save: &WatchedSave<T>) -> bool {
        let mut placed = self.placed(save);
        placed.retain(|(_, entry)| !entry.is_unfinished());
        let is_odd = |pair: &[(PieceKind, &PieceWrite<T>)]| {
            let [(first_place, first), (place, entry)] = pair else { return false };
            let delay = (entry.time - first.time) - (place.offset - first_place.offset);
            let is_unwatched =
                first.look.abs_diff(entry.first_look) <= 1 || entry.first_look < first.look;
            (first.is_in_place || entry.is_in_place)
                && !entry.has_overlapped
                && is_unwatched
                && (entry.time < first.time && place.offset > first_place.offset
                    || self.period.is_some_and(|period| delay > period / 4))
        };
        self.is_fast && self.has_order() && placed.windows(2).any(is_odd)
    }

    /// The usual pieces that a save has neither finished nor begun.
    pub(super) fn lacking<T>(&self, save: &WatchedSave<T>) -> Vec<Lack<'_>> {
        let present = BTreeSet::from_iter(save.entries.iter().map(|entry| &*entry.key));
        let offsets =
            Vec::from_iter(present.iter().filter_map(|key| Some(self.places.get(*key)?.offset)));
        let latest = offsets.iter().max();
        let absent = self.places.iter().filter(|(key, _)| !present.contains(&***key));
        let lack = |(key, place): (_, &PieceKind)| Lack {
            key: String::as_str(key),
            place: *place,
            follows: self.is_racy || latest.is_none_or(|latest| place.offset >= *latest),
            is_close: offsets.iter().any(|offset| (offset - place.offset).abs() < nanos(QUIET)),
        };
        absent.map(lack).collect()
    }

    fn placed<'a, T>(&self, save: &'a WatchedSave<T>) -> Vec<(PieceKind, &'a PieceWrite<T>)> {
        let placed =
            save.entries.iter().filter_map(|entry| Some((*self.places.get(&entry.key)?, entry)));
        let mut placed = Vec::from_iter(placed);
        placed.sort_by_key(|(place, entry)| (place.offset, entry.time));
        placed
    }

    fn is_in_order<T>(&self, save: &WatchedSave<T>) -> bool {
        self.placed(save).is_sorted_by_key(|(_, entry)| entry.time)
    }

    /// The pieces that belong to an earlier save than the others, because the watcher missed the
    /// write that went with them. Each comes with the piece that shows it.
    pub(super) fn stale<'a, T>(
        &self,
        save: &'a WatchedSave<T>,
    ) -> Vec<(&'a PieceWrite<T>, &'a PieceWrite<T>)> {
        let placed = self.placed(save);
        let stepped =
            || placed.iter().filter(|(place, entry)| place.shares_step && entry.step.is_some());
        let newest = stepped().map(|(_, entry)| *entry).max_by_key(|entry| entry.step);
        let (mut stale, mut latest) = (Vec::new(), None::<&PieceWrite<T>>);
        for group in placed.chunk_by(|(a, _), (b, _)| a.offset == b.offset) {
            for (place, entry) in group
                .iter()
                .filter(|(_, entry)| entry.is_held() || entry.is_unfinished() && !entry.is_open)
            {
                let by_step = newest.filter(|_| place.shares_step && entry.step.is_some());
                let witness = match (by_step, latest) {
                    (Some(newest), _) if newest.step > entry.step => Some(newest),
                    (Some(_), Some(earlier)) if earlier.step == entry.step => None,
                    (_, Some(earlier)) if earlier.time > entry.time && self.has_order() => {
                        Some(earlier).filter(|earlier| {
                            let is_around = !earlier.is_in_place && earlier.began < entry.time;
                            earlier.first_look <= entry.look && !entry.has_overlapped && !is_around
                        })
                    }
                    _ => None,
                };
                stale.extend(witness.map(|witness| (*entry, witness)));
            }
            let times = group.iter().map(|(_, entry)| *entry).chain(latest);
            latest = times.max_by_key(|entry| entry.time);
        }
        stale
    }

    /// Whether `new` follows `witness` about as soon as it usually does.
    pub(super) fn is_on_time<T>(&self, witness: &PieceWrite<T>, new: &PieceWrite<T>) -> bool {
        let offset =
            |entry: &PieceWrite<T>| self.places.get(&entry.key).map_or(0, |place| place.offset);
        let usual = (offset(new) - offset(witness)).max(0);
        witness.is_unfinished() || new.began - witness.time <= 4 * usual + nanos(QUIET)
    }
}
