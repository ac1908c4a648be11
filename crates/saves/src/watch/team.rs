//! The kinds of piece that a job always writes together, and their saves.
//!
//! A piece that is written a second time begins the team's next save. A team starts as all that the
//! job wrote in one burst, and is split whenever the job goes on without some of it.

use std::collections::BTreeSet;
use std::time::Duration;

use tender_layouts::{is_auxiliary, is_note, name_of, parent_of};

use super::job::{JobActivity, LONG_QUIET, QUIET, nanos};
use super::save::{Ended, PieceRole, PieceWrite, SaveEnd, WatchedSave};
use super::usual::{Lack, Usual, says_the_step};
use super::verdict::{doubt_of_size, fate_of};
use crate::numbering::shape_of;

/// No job pauses longer than this between two files of a save.
const PAUSE_MAX: Duration = Duration::from_secs(600);

pub(super) struct Team<T> {
    /// The training that the team belongs to.
    pub(super) training: String,
    /// The word, such as `best`, that names the team's pieces as ones that come only sometimes.
    pub(super) occasion: Option<&'static str>,
    pub(super) usual: Usual,
    /// The team's saves, oldest first. All but the last are closed.
    pub(super) saves: Vec<WatchedSave<T>>,
    /// Notes that were written again, which either begin the next save or belong to none.
    early: Vec<PieceWrite<T>>,
}

/// What a team needs from, and leaves to, the grouper.
pub(super) struct Context<'a, T> {
    pub(super) job: &'a JobActivity,
    pub(super) look: u64,
    pub(super) last_id: &'a mut u64,
    pub(super) ended: &'a mut Vec<Ended<T>>,
    /// The teams that have been split off.
    pub(super) new_teams: Vec<Team<T>>,
}

impl<T> Context<'_, T> {
    fn new_save(&mut self, entries: Vec<PieceWrite<T>>) -> WatchedSave<T> {
        *self.last_id += 1;
        WatchedSave::new(*self.last_id, entries)
    }
}

/// Whether two paths are the same file in different folders, as an actor's and a critic's are, or
/// two trials'.
fn is_lookalike(a: &str, b: &str) -> bool {
    parent_of(a) != parent_of(b) && shape_of(name_of(a)) == shape_of(name_of(b))
}

fn is_below(path: &str, folder: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'))
}

impl<T> Team<T> {
    pub(super) fn new(training: String, occasion: Option<&'static str>, usual: Usual) -> Self {
        Self { training, occasion, usual, saves: Vec::new(), early: Vec::new() }
    }

    fn entries(&self) -> impl Iterator<Item = &PieceWrite<T>> {
        self.saves.iter().flat_map(|save| &save.entries).chain(&self.early)
    }

    pub(super) fn keys(&self) -> BTreeSet<&String> {
        self.usual.places.keys().chain(self.entries().map(|entry| &entry.key)).collect()
    }

    pub(super) fn lookalike_of(&self, key: &str) -> Option<&String> {
        self.keys().into_iter().find(|own| is_lookalike(own, key))
    }

    pub(super) fn has_state(&self) -> bool {
        self.usual.places.values().any(|place| place.part > PieceRole::Note)
            || self.entries().any(PieceWrite::is_state)
    }

    /// Whether the team has something that only a later look can settle.
    pub(super) fn is_waiting(&self) -> bool {
        !self.early.is_empty()
            || self
                .saves
                .iter()
                .any(|save| save.has_held() || save.closed.is_some() && !save.is_done)
    }

    /// The save that a write at this time belongs to, if it is not a repeat.
    fn save_at(&self, time: i128) -> Option<usize> {
        let last = self.saves.len().checked_sub(1)?;
        let is_before = self.saves[last].began().is_some_and(|began| time < began);
        Some(if is_before && last > 0 && !self.saves[last - 1].is_done { last - 1 } else { last })
    }

    /// Whether a kind of piece that has not been seen before belongs to this team's latest save.
    pub(super) fn accepts(&self, new: &PieceWrite<T>) -> bool {
        let Some(save) = self.save_at(new.time).map(|at| &self.saves[at]) else { return false };
        let time_of = |entry: &PieceWrite<T>| if entry.is_open { entry.began } else { entry.time };
        let Some(last) = save.entries.iter().map(time_of).max().filter(|_| !save.is_done) else {
            return false;
        };
        let pause = (new.began - last).max(0);
        let (is_close, part) = (pause < nanos(QUIET), save.part());
        let has_unfinished =
            save.entries.iter().any(|entry| entry.is_unfinished() && entry.is_state());
        let steps = || save.entries.iter().filter_map(|entry| entry.step.zip(new.step));
        let has_same_step = steps().any(|(own, new)| own == new);
        let has_other_step = !has_same_step && steps().next().is_some();
        if new.family.is_some() && save.entries.iter().any(|entry| entry.family == new.family) {
            return false;
        }
        if part <= Some(PieceRole::Note) && !has_unfinished {
            return is_close && save.has_held();
        }
        // What comes with every save comes with the first, so this is the next trial's.
        let is_first = self.usual.places.is_empty()
            || save.closed.is_some() && self.usual.places.values().all(|place| place.saves <= 1);
        let has_lookalike = save.entries.iter().any(|entry| is_lookalike(&entry.path, &new.path));
        if has_lookalike && !is_first && !has_same_step {
            return false;
        }
        if new.part >= PieceRole::Sufficient
            && has_other_step
            && (has_unfinished || part >= Some(PieceRole::Sufficient))
        {
            return is_close && !has_unfinished;
        }
        if is_close {
            return true;
        }
        let has_state =
            save.entries.iter().any(|entry| entry.is_state() && (is_first || !entry.is_open));
        if save.has_stepped || pause > nanos(PAUSE_MAX) || !has_state {
            return false;
        }
        let is_sufficient = part >= Some(PieceRole::Sufficient);
        if !new.is_state() {
            is_first && !is_sufficient
        } else if has_lookalike {
            has_same_step || is_first && !has_other_step
        } else {
            has_same_step || is_first || !is_sufficient && is_auxiliary(&new.path)
        }
    }

    /// Whether a new kind of piece, which joined a save before it was finished, is no part of it after all.
    pub(super) fn disowns(&self, new: &PieceWrite<T>, save: Option<u64>) -> bool {
        let Some(save) = self.saves.iter().find(|own| Some(own.id) == save) else { return false };
        let earlier = || save.entries.iter().filter(|entry| entry.began <= new.began);
        let is_stranger = |entry: &PieceWrite<T>| {
            let is_far = entry.is_unfinished() || new.began - entry.time >= nanos(QUIET);
            entry.step.zip(new.step).is_some_and(|(own, new)| own != new)
                && is_far
                && (entry.part >= PieceRole::Sufficient
                    || entry.is_unfinished() && entry.is_state())
        };
        new.part >= PieceRole::Sufficient
            && !self.usual.places.contains_key(&new.key)
            && earlier().any(|entry| {
                new.family.is_some() && entry.family == new.family || is_stranger(entry)
            })
    }

    /// Takes out the entry of a piece that was unfinished, or was written again as one save.
    pub(super) fn remove(
        &mut self,
        path: &str,
        is_it: impl Fn(&PieceWrite<T>) -> bool,
    ) -> Option<(PieceWrite<T>, Option<u64>)> {
        let is_it = |entry: &PieceWrite<T>| entry.path == path && is_it(entry);
        if let Some(at) = self.early.iter().position(is_it) {
            return Some((self.early.remove(at), None));
        }
        self.saves.iter_mut().rev().find_map(|save| {
            let at = save.entries.iter().position(is_it)?;
            Some((save.entries.remove(at), Some(save.id)))
        })
    }

    /// Forgets the pieces at some paths altogether. Returns their keys.
    pub(super) fn remove_all(&mut self, is_it: impl Fn(&str) -> bool) -> BTreeSet<String> {
        let lists = self.saves.iter_mut().map(|save| &mut save.entries).chain([&mut self.early]);
        let removed = lists
            .flat_map(|entries| Vec::from_iter(entries.extract_if(.., |entry| is_it(&entry.path))));
        let keys = BTreeSet::from_iter(removed.map(|entry| entry.key));
        self.usual.places.retain(|key, _| !keys.contains(key));
        keys
    }

    /// Drops a note that the job deletes as soon as it has saved, such as a lock. Returns its key.
    pub(super) fn drop_passing_note(&mut self, path: &str, job: &JobActivity) -> Option<String> {
        let save = self.saves.last_mut().filter(|save| save.closed.is_none())?;
        let at = save.entries.iter().position(|entry| entry.path == path && !entry.is_state())?;
        // Numbered counters are removed by rotation instead.
        if is_note(path) && name_of(&save.entries[at].key).contains('#') {
            return None;
        }
        let changed = save.entries.iter().map(|entry| entry.seen).max()?;
        if job.since(changed) >= LONG_QUIET {
            return None;
        }
        let key = save.entries.remove(at).key;
        self.usual.places.remove(&key);
        Some(key)
    }

    /// Puts an entry back in the save that it was taken from, unless it has since become a later write.
    pub(super) fn put_back(&mut self, entry: PieceWrite<T>, id: u64, context: &mut Context<'_, T>) {
        let Some(at) = self.saves.iter().position(|save| save.id == id) else {
            return self.insert(entry, context);
        };
        let next = self.saves.get(at + 1).filter(|next| next.find(&entry.key).is_none());
        let next_began = self.saves[at].next_began.or(next.and_then(WatchedSave::began));
        let began = entry.began;
        let entry = PieceWrite { began: entry.time, ..entry };
        let is_past = self.usual.is_fast && self.usual.is_past(&entry, &self.saves[at].entries);
        if entry.is_in_place && (is_past || next_began.is_some_and(|next| next < entry.time)) {
            self.saves[at].has_lost = true;
            self.insert(entry, context)
        } else {
            self.add_to(at, PieceWrite { began, ..entry })
        }
    }

    fn add_to(&mut self, at: usize, mut entry: PieceWrite<T>) {
        let save = &mut self.saves[at];
        if entry.is_unfinished() && entry.is_state() {
            let look = entry.look;
            let is_beside = |other: &&mut PieceWrite<T>| {
                other.is_unfinished()
                    && other.is_state()
                    && other.look == look
                    && other.first_look < look
            };
            for other in save.entries.iter_mut().filter(is_beside) {
                (other.has_overlapped, entry.has_overlapped) = (true, true);
            }
        }
        (save.has_stepped, save.is_done) = (false, save.is_done && !entry.is_held());
        save.entries.push(entry);
        if save.closed.is_some() {
            save.has_lost |= self.usual.is_jumbled(save);
            self.usual.learn(save);
        }
    }

    pub(super) fn insert(&mut self, new: PieceWrite<T>, context: &mut Context<'_, T>) {
        let last = self.saves.len().wrapping_sub(1);
        let at = self.save_at(new.time).filter(|&at| self.saves[at].find(&new.key).is_none());
        let at = at.filter(|&at| at != last || self.saves[at].closed.is_none());
        if let Some(at) = at {
            if new.is_state() && at == last && self.usual.is_past(&new, &self.saves[at].entries) {
                return self.begin_with(vec![new], context);
            }
            if new.is_state() && at == last && !self.early.iter().any(|note| self.is_racing(note)) {
                self.dismiss_early(context);
            }
            return self.add_to(at, new);
        }
        let Some(save) = self.saves.last().filter(|save| save.closed.is_none()) else {
            return self.saves.push(context.new_save(vec![new]));
        };
        let Some(old) = save.find(&new.key) else { return self.add_to(last, new) };
        let stale = self.usual.stale(save);
        let is_replaced = stale.iter().any(|(entry, witness)| {
            entry.key == new.key
                && (self.usual.is_on_time(witness, &new)
                    || new.step.is_some() && new.step == witness.step)
        });
        if is_replaced {
            let keys = BTreeSet::from_iter(stale.iter().map(|(entry, _)| entry.key.clone()));
            let next = stale.iter().map(|(_, witness)| witness.time).min();
            let is_old = |entry: &mut PieceWrite<T>| {
                let is_left = !entry.is_state()
                    && Some(entry.time) < next
                    && self.usual.is_past(&new, std::slice::from_ref(entry));
                entry.key == new.key || keys.contains(&entry.key) || is_left
            };
            let old = self.saves[last].entries.extract_if(.., is_old).collect();
            let closed = Some((context.look, context.job.now));
            self.saves
                .insert(last, WatchedSave { closed, has_lost: true, ..context.new_save(old) });
            return self.add_to(last + 1, new);
        }
        if !new.is_state() && self.has_state() {
            return self.repeat_note(new, context);
        }
        // Where steps are known, they may show that this save's last pieces are the next one's first.
        let is_ahead = |entry: &&PieceWrite<T>| {
            let old = &save.entries[old];
            entry.step == new.step
                && old.step.is_some()
                && old.step < new.step
                && old.time <= entry.time
                && entry.key != new.key
        };
        let start = save.entries.iter().filter(is_ahead).map(|entry| entry.time).min();
        let is_next = |entry: &mut PieceWrite<T>| {
            start.is_some_and(|start| entry.time >= start) && entry.key != new.key
        };
        let mut next = Vec::from_iter(self.saves[last].entries.extract_if(.., is_next));
        next.push(new);
        self.begin_with(next, context);
    }

    /// Takes new kinds of piece that came just before the next save. What comes with every save
    /// comes with the first, so they join the first if they were close to it.
    pub(super) fn take_in(
        &mut self,
        mut entries: Vec<PieceWrite<T>>,
        context: &mut Context<'_, T>,
    ) {
        if let Some(first) = self.saves.last_mut().filter(|_| self.usual.places.is_empty())
            && let Some(end) = first.entries.iter().map(|entry| entry.time).max()
            && entries.iter().all(|entry| entry.began - end < nanos(QUIET))
        {
            return first.entries.append(&mut entries);
        }
        self.begin_with(entries, context);
    }

    /// Closes the latest save, and begins the next.
    fn begin_with(&mut self, mut entries: Vec<PieceWrite<T>>, context: &mut Context<'_, T>) {
        if let Some(save) = self.saves.last_mut().filter(|save| save.closed.is_none()) {
            save.closed = Some((context.look, context.job.now));
            save.next_began = entries.iter().map(|entry| entry.began).min();
            save.has_lost |= self.usual.is_jumbled(save);
            self.usual.learn(save);
        }
        // A note that follows its save's state is left from a save that the watcher missed.
        let is_left = |note: &mut PieceWrite<T>| {
            self.usual.is_fast
                && entries.iter().any(|entry| self.usual.is_past(entry, std::slice::from_ref(note)))
        };
        let left = Vec::from_iter(self.early.extract_if(.., is_left));
        let ended = context.new_save(left).publish(SaveEnd::Partial);
        context.ended.extend(ended);
        entries.append(&mut self.early);
        self.saves.push(context.new_save(entries));
    }

    /// Gives each piece that had one key its own. `earlier` has that key's writes, newest first.
    pub(super) fn rename(
        &mut self,
        (old, new): (&str, &str),
        key_of: impl Fn(&str) -> String,
        earlier: Vec<PieceWrite<T>>,
    ) {
        let place = self.usual.places.remove(old);
        let entries =
            self.saves.iter_mut().flat_map(|save| &mut save.entries).chain(&mut self.early);
        entries.filter(|entry| entry.key == old).for_each(|entry| entry.key = key_of(&entry.path));
        if earlier.iter().all(|entry| entry.key == new) {
            return self.usual.places.extend(place.map(|place| (new.into(), place)));
        }
        let Some((last, before)) = self.saves.split_last_mut() else { return };
        // These writes were taken for saves of their own. Those that still wait can join the last
        // save.
        for save in before.iter_mut().rev().filter(|save| !save.is_done) {
            if save.entries.iter().any(|entry| last.find(&entry.key).is_some()) {
                break;
            }
            last.entries.append(&mut save.entries);
        }
        for entry in earlier {
            if last.find(&entry.key).is_none() {
                last.entries.push(entry);
            }
        }
    }

    fn repeat_note(&mut self, new: PieceWrite<T>, context: &mut Context<'_, T>) {
        let Some(at) = self.early.iter().position(|early| early.key == new.key) else {
            return self.early.push(new);
        };
        let old = std::mem::replace(&mut self.early[at], new);
        if self.is_racing(&old) {
            let ended = context.new_save(vec![old]).publish(SaveEnd::Partial);
            context.ended.extend(ended);
        } else {
            self.dismiss_early(context);
        }
    }

    /// Keeps a save's last note in that save when it is written again at once. It takes a whole
    /// look to show that no state was written in between.
    fn take_corrections(&mut self) {
        let Some(save) = self.saves.last_mut().filter(|save| save.closed.is_none()) else { return };
        for new in std::mem::take(&mut self.early) {
            let is_corrected = |old: &PieceWrite<T>| {
                old.path == new.path
                    && old.is_held()
                    && new.began - old.time < nanos(QUIET)
                    && save.entries.iter().any(PieceWrite::is_state)
                    && save.entries.iter().all(|entry| entry.time <= old.time)
            };
            match save.entries.iter().position(is_corrected) {
                Some(old) => save.entries[old] = new,
                None => self.early.push(new),
            }
        }
    }

    /// Whether a counter came so soon after the team's state that a save between them may have been missed.
    fn is_racing(&self, note: &PieceWrite<T>) -> bool {
        let is_close =
            |entry: &PieceWrite<T>| entry.is_state() && note.time - entry.time < nanos(QUIET);
        says_the_step(&note.key) && self.entries().any(is_close)
    }

    /// Moves notes that are written on their own schedule to teams of their own.
    fn dismiss_early(&mut self, context: &mut Context<'_, T>) {
        for entry in std::mem::take(&mut self.early) {
            self.usual.places.remove(&entry.key);
            for save in &mut self.saves {
                let old = Vec::from_iter(save.entries.extract_if(.., |old| old.key == entry.key));
                let ended = context.new_save(old).publish(SaveEnd::Whole);
                context.ended.extend(ended);
            }
            let mut team = Self::new(self.training.clone(), self.occasion, Usual::default());
            team.saves.push(context.new_save(vec![entry]));
            context.new_teams.push(team);
        }
    }

    /// Publishes each save that has ended.
    pub(super) fn advance(&mut self, context: &mut Context<'_, T>) {
        let job = context.job;
        self.take_corrections();
        self.settle_early(context);
        let mut may_learn_more = false;
        for at in 0..self.saves.len() {
            if self.saves[at].closed.is_some() {
                may_learn_more |= !self.saves[at].is_done && !self.settle_closed(at, context);
                continue;
            }
            let save = &mut self.saves[at];
            if !save.entries.iter().any(PieceWrite::is_unfinished)
                && job.has_stepped_since(save.seen())
            {
                save.has_stepped = true;
            }
            if save.has_held() && (!may_learn_more || job.ending.is_some()) {
                let fate = fate_of(save, &self.usual, self.occasion.is_some(), job);
                context.ended.extend(fate.and_then(|fate| save.publish(fate)));
            }
        }
        // A save that is not settled needs those after it, which show what the watcher missed.
        let (last, mut is_needed) = (self.saves.last().map(|save| save.id), false);
        self.saves.retain(|save| {
            let is_awaited = save.entries.iter().any(PieceWrite::is_unfinished);
            is_needed |= !save.is_done && !is_awaited;
            is_needed || is_awaited || !save.is_done || Some(save.id) == last
        });
    }

    fn settle_early(&mut self, context: &mut Context<'_, T>) {
        let (job, usual) = (context.job, &self.usual);
        let Some(seen) = self.early.iter().map(|entry| entry.seen).max() else { return };
        let first_state = usual
            .places
            .values()
            .filter(|place| place.part > PieceRole::Note)
            .map(|place| place.offset)
            .min();
        let current = self.saves.last();
        let leads = self.early.iter().all(|entry| {
            let place = usual.places.get(&entry.key);
            let is_in_current = current.is_some_and(|save| {
                let own = save.find(&entry.key).map(|at| save.entries[at].time);
                save.entries.iter().all(|other| !other.is_state() || Some(other.time) >= own)
            });
            is_in_current && place.is_none_or(|place| Some(place.offset) <= first_state)
        });
        let is_regular = self.early.iter().all(|entry| usual.places.contains_key(&entry.key));
        let is_early = job.since(seen) < LONG_QUIET || leads && is_regular;
        if job.has_succeeded() && !job.may_hide_crash
            || job.has_gone_on_since(seen)
            || !is_early
            || job.ending.is_some() && !leads
        {
            self.dismiss_early(context);
        } else if job.ending.is_some() {
            let reason = "the job ended before the rest of the save began".into();
            let fate = if job.has_succeeded() {
                SaveEnd::of_shortfall(reason, job)
            } else {
                SaveEnd::CutShort(reason)
            };
            let ended = context.new_save(std::mem::take(&mut self.early)).publish(fate);
            context.ended.extend(ended);
        }
    }

    /// Ends a closed save if it can. Returns false if the team may yet learn from this save what
    /// the next should have.
    fn settle_closed(&mut self, at: usize, context: &mut Context<'_, T>) -> bool {
        let (job, save) = (context.job, &self.saves[at]);
        let (look, time) = save.closed.unwrap_or_default();
        let is_over = job.ending.is_some();
        let mut unfinished =
            save.entries.iter().filter(|entry| entry.is_unfinished() && entry.is_state());
        let awaited = unfinished.clone().find(|entry| self.usual.places.contains_key(&entry.key));
        if awaited.is_some() && !is_over {
            return true;
        }
        let lacking = self.usual.lacking(save);
        // The last piece of this save may have been written just after the watcher looked for it.
        let has_seen_all = job.is_full_look && context.look > look;
        if !is_over
            && (unfinished.next().is_some() && job.since(time) <= LONG_QUIET + QUIET
                || !lacking.is_empty() && !has_seen_all)
        {
            return false;
        }
        let was_hurried =
            self.usual.is_fast || save.entries.iter().any(|entry| entry.look + 1 >= look);
        let was_missed = |lack: &Lack<'_>| {
            let mut later = self.saves[at + 1..].iter().flat_map(|save| &save.entries);
            was_hurried
                && (lack.says_the_step()
                    || later.any(|entry| entry.key == lack.key && entry.first_look <= look))
        };
        let is_partial = awaited.is_some() || save.has_lost || lacking.iter().any(was_missed);
        let absent = lacking.iter().filter(|lack| !was_missed(lack));
        let absent = BTreeSet::from_iter(absent.map(|lack| lack.key.to_owned()));
        let doubt = doubt_of_size(save, job);
        if !absent.is_empty() && save.finished().next().is_some() && !is_partial && doubt.is_none()
        {
            self.split(at, &absent, context);
        }
        let save = &mut self.saves[at];
        save.is_done = true;
        let fate = if is_partial { SaveEnd::Partial } else { SaveEnd::Whole };
        context.ended.extend(save.publish(doubt.unwrap_or(fate)));
        true
    }

    /// Moves to a new team the kinds of piece that the job has gone on without, since they are not
    /// part of every save.
    fn split(&mut self, at: usize, absent: &BTreeSet<String>, context: &mut Context<'_, T>) {
        // Trials that go at their own pace are split by folder, so that each keeps all its files.
        let next = self
            .saves
            .get(at + 1)
            .and_then(|next| next.entries.iter().find(|entry| entry.is_state()));
        let own = next.map(|entry| entry.key.clone()).unwrap_or_default();
        let keys = Vec::from_iter(self.keys().into_iter().cloned());
        let trials = keys.iter().filter(|key| is_lookalike(key, &own));
        let trials = BTreeSet::from_iter(trials.map(|key| parent_of(key)));
        let is_by_folder = absent.iter().all(|key| trials.contains(parent_of(key)));
        let is_beside = |key: &str| {
            absent
                .iter()
                .map(|gone| parent_of(gone))
                .any(|gone| gone == parent_of(key) || is_below(key, gone))
        };
        // Something must stay, or the new team would be split in the same way for ever.
        let is_by_folder = is_by_folder && !keys.iter().all(|key| is_beside(key));
        let leaves = |key: &str| absent.contains(key) || is_by_folder && is_beside(key);
        let mut other = Self::new(self.training.clone(), self.occasion, self.usual.clone());
        other.usual.places.retain(|key, _| leaves(key));
        self.usual.places.retain(|key, _| !leaves(key));
        let lists =
            self.saves[at..].iter_mut().map(|save| &mut save.entries).chain([&mut self.early]);
        let mut moved = Vec::new();
        for entries in lists {
            moved.extend(entries.extract_if(.., |entry| leaves(&entry.key)));
        }
        moved.sort_by_key(|entry| entry.time);
        moved.into_iter().for_each(|entry| other.insert(entry, context));
        context.new_teams.push(other);
    }
}
