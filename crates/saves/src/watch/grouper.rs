//! Sorting the pieces that a job writes into saves.

use std::collections::{BTreeMap, BTreeSet};

use tender_layouts::{
    Candidate, Certainty, Facts, family, is_auxiliary, is_unknown, numbers_in, numbers_its_saves,
    occasion_of, step_in, training_of,
};

use super::job::{JobActivity, QUIET, nanos};
use super::save::{Ended, Partials, PieceRole, PieceStatus, PieceWrite, SaveEnd, WatchedSave};
use super::team::{Context, Team};
use super::usual::Usual;
use crate::numbering::{Launches, Learner, Numbering, Numbers, Recent};
use crate::stored::history::History;

/// A new kind of piece may join any of this many most recently written teams.
const RECENT_TEAMS: usize = 8;

/// One write of a checkpoint, or of another file.
#[derive(Debug, Clone, Copy)]
pub struct Piece<'a> {
    pub candidate: &'a Candidate,
    /// When the piece was last written, in nanoseconds.
    pub time: i128,
    /// What the layout found. `None` unless the piece is a finished checkpoint.
    pub facts: Option<&'a Facts>,
    pub is_note: bool,
    /// Whether nothing in the piece's last file shows that the file is all there.
    pub is_unchecked: bool,
    /// Whether the piece has less that is new than its counterpart in the save before had.
    pub is_short: bool,
    /// Whether a file's own format shows that it stops before its end.
    pub has_no_end: bool,
    /// Whether the job has a file of the piece open for writing.
    pub is_open: bool,
    /// Whether the piece is unfinished only because more of it may come.
    pub looks_whole: bool,
}

/// Sorts pieces into saves. `T` is the caller's hold on a finished piece.
pub struct Grouper<T> {
    /// The learner of each series' numbers, by [`Numbers::family`].
    learners: BTreeMap<String, Learner>,
    launches: Launches,
    teams: Vec<Team<T>>,
    /// The index of each piece's team, by key and training.
    team_of: BTreeMap<(String, String), usize>,
    /// The key of each unfinished piece, by path.
    unfinished: BTreeMap<String, String>,
    /// By path, the save that each piece was last reported with.
    published: BTreeMap<String, (u64, SaveEnd)>,
    /// The indexes of the teams that were written to most recently, the latest last.
    recent: Vec<usize>,
    waiting: BTreeSet<usize>,
    ended: Vec<Ended<T>>,
    partials: Partials<T>,
    look: u64,
    last_id: u64,
}

impl<T> Default for Grouper<T> {
    fn default() -> Self {
        let (learners, launches, teams, team_of, unfinished, published, recent, waiting, ended) =
            Default::default();
        Self {
            learners,
            launches,
            teams,
            team_of,
            unfinished,
            published,
            recent,
            waiting,
            ended,
            partials: Partials(Vec::new()),
            look: 1,
            last_id: 0,
        }
    }
}

impl<T> Grouper<T> {
    /// Takes up what earlier attempts learnt about the numbers in paths.
    pub fn recall(&mut self, history: &History) {
        for (series, numbering) in history.numberings() {
            self.learners.entry(series.clone()).or_default().numbering = numbering.clone();
        }
        for at in history.newest_of_each_strand() {
            let member = &history.members[at];
            let is_heir = member.numbering.as_ref().is_some_and(|own| own.continues.is_some());
            self.launches.add(
                history.strand_name(at),
                member.candidate.clone(),
                member.step,
                is_heir,
            );
        }
    }

    /// Learns from the pieces of the save that the job resumes from, since its next will be like
    /// them.
    pub fn expect(&mut self, pieces: &[Piece<'_>]) {
        let job = &JobActivity::default();
        let mut entries = Vec::new();
        for piece in pieces {
            let key = self.note_numbers(piece, true, job);
            entries.push(PieceWrite {
                first_look: 0,
                look: 0,
                ..self.entry(piece, key, PieceStatus::Published, job)
            });
        }
        let Some(path) = entries.first().map(|first| first.path.clone()) else { return };
        // Learn it twice, since the save that a job resumes from is not usually its first.
        let (mut save, mut usual) = (WatchedSave::new(0, entries), Usual::default());
        for id in [u64::MAX, 0] {
            save.id = id;
            usual.learn(&save);
        }
        // A piece that a later save had without the rest is no longer waited for with the rest.
        let training = training_of(&path);
        for key in usual.places.keys() {
            if let Some(&earlier) = self.team_of.get(&(key.clone(), training.clone())) {
                self.teams[earlier].usual.places.remove(key);
            }
        }
        self.add_team(Team::new(training, occasion_of(&path), usual));
    }

    /// What has been learnt about a checkpoint's path, to be stored with it.
    pub fn numbering_of(&mut self, candidate: &Candidate, step: Option<u64>) -> Numbering {
        let learnt = self
            .learners
            .get(&Numbers::of(candidate).family())
            .map(|learner| learner.numbering.clone());
        Numbering {
            continues: self.launches.continued_by(candidate, step),
            ..learnt.unwrap_or_default()
        }
    }

    /// Records that the job has begun a piece, or is still writing it.
    pub fn begin(&mut self, piece: &Piece<'_>, job: &JobActivity) {
        self.write(piece, PieceStatus::Unfinished, false, job);
    }

    /// Records a finished piece and its hold. With `amends`, the job has added files to a
    /// checkpoint that was finished before.
    pub fn finish(&mut self, piece: &Piece<'_>, hold: T, amends: bool, job: &JobActivity) {
        self.write(piece, PieceStatus::Held(hold), amends, job);
    }

    /// Withdraws a piece that was begun, but is not part of any save after all.
    pub fn withdraw(&mut self, path: &str) {
        self.take_unfinished(path);
    }

    /// Records that the job has deleted a piece that was never held, so its save cannot be whole.
    pub fn lose(&mut self, path: &str) {
        let Some((at, entry, Some(id))) = self.take_unfinished(path) else { return };
        if let Some(save) = self.teams[at].saves.iter_mut().find(|save| save.id == id) {
            save.entries.push(PieceWrite {
                status: PieceStatus::Published,
                time: entry.began,
                is_open: false,
                ..entry
            });
            save.has_lost = true;
        }
    }

    /// Forgets the separate pieces that have turned out to be the first files of this checkpoint.
    pub(super) fn absorb(&mut self, checkpoint: &Candidate) {
        let is_inside = |path: &str| path != checkpoint.path && checkpoint.contains(path);
        self.unfinished.retain(|path, _| !is_inside(path));
        for at in self.recent.clone() {
            let keys = self.teams[at].remove_all(is_inside);
            self.team_of.retain(|(key, _), team| *team != at || !keys.contains(key));
        }
    }

    /// Marks the saves that hold this folder as incomplete: what is held was only the start of it.
    pub(super) fn spoil(&mut self, path: &str) {
        let saves = self
            .waiting
            .iter()
            .flat_map(|at| self.teams[*at].saves.iter().map(move |save| (*at, save)));
        let has_it = |save: &WatchedSave<T>| {
            save.entries.iter().any(|entry| entry.path == path && entry.is_held())
        };
        let found =
            Vec::from_iter(saves.filter(|(_, save)| has_it(save)).map(|(at, save)| (at, save.id)));
        for (at, id) in found {
            self.teams[at]
                .saves
                .iter_mut()
                .filter(|save| save.id == id)
                .for_each(|save| save.has_lost = true);
        }
    }

    /// Records that the job has deleted a piece.
    pub fn forget(&mut self, candidate: &Candidate, job: &JobActivity) {
        self.withdraw(&candidate.path);
        for &at in &self.recent {
            if let Some(key) = self.teams[at].drop_passing_note(&candidate.path, job) {
                self.team_of.remove(&(key, self.teams[at].training.clone()));
                self.waiting.insert(at);
            }
        }
        self.published.remove(&candidate.path);
        if let Some(learner) = self.learners.get_mut(&Numbers::of(candidate).family()) {
            learner.forget(&candidate.path);
        }
    }

    /// Whether the piece at this path has been written over and over with nothing but other notes.
    pub(super) fn is_chatter(&self, candidate: &Candidate) -> bool {
        const WRITES_MIN: u32 = 3;
        let Some(learner) = self.learners.get(&Numbers::of(candidate).family()) else {
            return false;
        };
        let key = Numbers::of(candidate).key(&learner.numbering);
        let team = self
            .team_of
            .get(&(key.clone(), training_of(&candidate.path)))
            .map(|at| &self.teams[*at]);
        team.is_some_and(|team| {
            !team.has_state()
                && team.usual.places.get(&key).is_some_and(|place| place.saves >= WRITES_MIN)
        })
    }

    /// Whether a look should follow soon, even if nothing changes.
    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether the next look should be at the whole folder.
    pub fn wants_full_look(&self) -> bool {
        let is_lacking = |team: &Team<T>| {
            let mut unsettled =
                team.saves.iter().filter(|save| save.closed.is_some() && !save.is_done);
            unsettled.any(|save| {
                !save.entries.iter().any(PieceWrite::is_unfinished)
                    && !team.usual.lacking(save).is_empty()
            })
        };
        self.waiting.iter().any(|at| is_lacking(&self.teams[*at]))
    }

    /// Ends a look. Returns the saves that have ended, oldest first.
    pub fn advance(&mut self, job: &JobActivity) -> Vec<Ended<T>> {
        let mut due = std::mem::take(&mut self.waiting);
        due.extend(&self.recent);
        while let Some(at) = due.pop_first() {
            let known = self.teams.len();
            self.with_team(at, job, |team, context| team.advance(context));
            due.extend(known..self.teams.len());
        }
        self.waiting.retain(|at| self.teams[*at].is_waiting());
        self.look += 1;
        self.ended = self.partials.sift(std::mem::take(&mut self.ended), job);
        self.ended.sort_by_key(|ended| ended.time);
        for Ended { id, fate, pieces, .. } in &self.ended {
            self.published
                .extend(pieces.iter().map(|(path, _)| (path.clone(), (*id, fate.clone()))));
        }
        std::mem::take(&mut self.ended)
    }

    fn write(
        &mut self,
        piece: &Piece<'_>,
        status: PieceStatus<T>,
        amends: bool,
        job: &JobActivity,
    ) {
        let path = &piece.candidate.path;
        let is_new_write = !amends && !self.unfinished.contains_key(path);
        let key = self.note_numbers(piece, is_new_write, job);
        let mut entry = self.entry(piece, key.clone(), status, job);
        let slot = (key.clone(), training_of(path));
        let mut old = self.take_unfinished(path);
        if let Some(&at) = self.team_of.get(&slot).filter(|_| amends && old.is_none()) {
            old = self.teams[at].remove(path, |_| true).map(|(entry, save)| (at, entry, save));
        }
        if amends
            && old.is_none()
            && let Some((id, fate)) = self.published.get(path).cloned()
        {
            return self.ended.extend(WatchedSave::new(id, vec![entry]).publish(fate));
        }
        if entry.is_unfinished() {
            self.unfinished.insert(path.clone(), key.clone());
        }
        let mut place = None;
        if let Some((at, old, save)) = old {
            (entry.began, entry.first_look) = (old.began.min(entry.time), old.first_look);
            entry.has_overlapped = old.has_overlapped;
            if old.time == entry.time && (entry.is_unfinished() || !entry.is_unchecked) && !amends {
                (entry.seen, entry.look) = (old.seen, old.look);
            }
            // A checkpoint that is whole by itself shows only once it is finished that it stands alone.
            let is_known = amends || !self.teams[at].disowns(&entry, save);
            if is_known {
                place = Some((at, save));
            } else {
                self.team_of.remove(&slot);
            }
        }
        let (at, save) = place.unwrap_or_else(|| (self.team_for(&entry, &slot, job), None));
        self.team_of.insert(slot, at);
        self.recent.retain(|other| *other != at);
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_TEAMS - 1));
        self.recent.push(at);
        self.with_team(at, job, |team, context| match save {
            Some(save) => team.put_back(entry, save, context),
            None => team.insert(entry, context),
        });
    }

    fn take_unfinished(&mut self, path: &str) -> Option<(usize, PieceWrite<T>, Option<u64>)> {
        let key = self.unfinished.remove(path)?;
        let at = *self.team_of.get(&(key, training_of(path)))?;
        self.waiting.insert(at);
        self.teams[at]
            .remove(path, PieceWrite::is_unfinished)
            .map(|(entry, save)| (at, entry, save))
    }

    fn entry(
        &self,
        piece: &Piece<'_>,
        key: String,
        status: PieceStatus<T>,
        job: &JobActivity,
    ) -> PieceWrite<T> {
        let path = &piece.candidate.path;
        let is_sufficient = |facts: &&Facts| {
            facts.resumable
                && !is_unknown(&facts.layout)
                && matches!(
                    facts.certainty,
                    Certainty::Proven | Certainty::Marked | Certainty::Amended
                )
                && !is_auxiliary(path)
        };
        let part = match piece.facts.filter(is_sufficient) {
            Some(_) => PieceRole::Sufficient,
            None if piece.is_note => PieceRole::Note,
            None => PieceRole::State,
        };
        let family = piece.facts.filter(is_sufficient).map(|facts| family(&facts.layout, &key));
        // Any other number in a path may be a date or a size.
        let is_step = piece
            .facts
            .is_some_and(|facts| facts.inner_step.is_some() || numbers_its_saves(&facts.layout))
            || numbers_in(path).any(|number| number.is_progress());
        PieceWrite {
            path: path.clone(),
            family: family.filter(|family| *family != key),
            key,
            status,
            part,
            step: piece.facts.map_or_else(|| step_in(path), |facts| facts.step).filter(|_| is_step),
            is_in_place: piece.candidate.is_overwritten(),
            is_unchecked: piece.is_unchecked,
            is_short: piece.is_short,
            has_no_end: piece.has_no_end,
            is_open: piece.is_open,
            looks_whole: piece.looks_whole,
            began: piece.time,
            time: piece.time,
            seen: job.now,
            first_look: self.look,
            look: self.look,
            has_overlapped: false,
        }
    }

    fn team_for(
        &mut self,
        entry: &PieceWrite<T>,
        slot: &(String, String),
        job: &JobActivity,
    ) -> usize {
        let ((key, training), occasion) = (slot, occasion_of(&entry.path));
        let is_fellow = |team: &Team<T>| team.training == *training && team.occasion == occasion;
        if let Some(&at) = self.team_of.get(slot) {
            self.take_in_forerunners(at, entry, job);
            return at;
        }
        // Each trial of a sweep, and each of a job's numbered folders, is saved the way the last
        // one was.
        let others = self
            .team_of
            .range((key.clone(), String::new())..)
            .take_while(|((other, _), _)| other == key);
        let model = others.map(|(_, at)| *at).max().map(|at| &self.teams[at]);
        let is_like_model = |team: &Team<T>| {
            model.is_none_or(|model| {
                model.usual.places.is_empty()
                    || team.usual.places.is_empty()
                    || !model.keys().is_disjoint(&team.keys())
            })
        };
        // The same file in another folder may be another trial's, which keeps to its own folder.
        let lookalike = self.recent.iter().find_map(|at| self.teams[*at].lookalike_of(key));
        let home = lookalike.map(|other| folder_apart(key, other));
        let is_at_home = |team: &Team<T>| {
            home.is_some_and(|home| team.keys().iter().any(|own| own.starts_with(home)))
        };
        let may_join =
            |team: &Team<T>| home.is_none() || is_at_home(team) || team.lookalike_of(key).is_some();
        let willing = self.recent.iter().filter(|at| {
            let team = &self.teams[**at];
            is_fellow(team) && team.accepts(entry) && is_like_model(team) && may_join(team)
        });
        let preference = |at: &&usize| {
            let team = &self.teams[**at];
            (team.has_state(), is_at_home(team), team.usual.places.is_empty())
        };
        if let Some(&at) = willing.max_by_key(preference) {
            return at;
        }
        let mut usual = Usual::default();
        if let Some(model) = model {
            usual = model.usual.clone();
            model.saves.last().into_iter().for_each(|save| usual.learn(save));
            usual.is_borrowed = true;
            let is_free =
                |key: &String| !self.team_of.contains_key(&(key.clone(), training.clone()));
            usual.places.retain(|key, _| key.contains('#') && is_free(key));
        }
        self.add_team(Team::new(training.clone(), occasion, usual))
    }

    /// Moves into a team's next save the new kinds of piece that were written just before it began.
    fn take_in_forerunners(&mut self, at: usize, entry: &PieceWrite<T>, job: &JobActivity) {
        let own = &self.teams[at];
        let begins = own.saves.last().is_none_or(|save| save.find(&entry.key).is_some());
        let is_forerunner = |other: &&usize| {
            let team = &self.teams[**other];
            let is_close = |new: &PieceWrite<T>| {
                new.is_held() && (0..nanos(QUIET)).contains(&(entry.began - new.time))
            };
            **other != at
                && (&team.training, team.occasion) == (&own.training, own.occasion)
                && team.usual.places.is_empty()
                && team.has_state()
                && matches!(&team.saves[..], [save] if save.entries.iter().all(is_close))
        };
        let Some(&other) =
            self.recent.iter().rfind(is_forerunner).filter(|_| begins && entry.is_state())
        else {
            return;
        };
        let entries =
            Vec::from_iter(self.teams[other].saves.drain(..).flat_map(|save| save.entries));
        self.team_of.values_mut().filter(|team| **team == other).for_each(|team| *team = at);
        self.with_team(at, job, |team, context| team.take_in(entries, context));
    }

    fn add_team(&mut self, team: Team<T>) -> usize {
        let at = self.teams.len();
        for key in team.keys() {
            self.team_of.insert((key.clone(), team.training.clone()), at);
        }
        self.waiting.insert(at);
        self.teams.push(team);
        at
    }

    fn with_team(
        &mut self,
        at: usize,
        job: &JobActivity,
        change: impl FnOnce(&mut Team<T>, &mut Context<'_, T>),
    ) {
        let (last_id, ended) = (&mut self.last_id, &mut self.ended);
        let mut context = Context { job, look: self.look, last_id, ended, new_teams: Vec::new() };
        change(&mut self.teams[at], &mut context);
        self.waiting.insert(at);
        context.new_teams.into_iter().for_each(|team| _ = self.add_team(team));
    }

    /// Learns from a piece's path, and returns its key.
    fn note_numbers(&mut self, piece: &Piece<'_>, is_new_write: bool, job: &JobActivity) -> String {
        let numbers = Numbers::of(piece.candidate);
        let learner = self.learners.entry(numbers.family()).or_default();
        let (before, inner_step) =
            (learner.numbering.clone(), piece.facts.and_then(|facts| facts.inner_step));
        let inner_epoch = piece.facts.and_then(|facts| facts.inner_epoch);
        let write = Recent { numbers: numbers.clone(), time: piece.time, inner_step, inner_epoch };
        learner.note(write, is_new_write);
        let key = numbers.key(&learner.numbering);
        if learner.numbering.separating != before.separating && key != numbers.key(&before) {
            self.tell_parts_apart(piece, &numbers.key(&before), job);
        }
        key
    }

    /// Gives separate keys to what seemed one piece's successive writes, but are the parts of one
    /// save.
    fn tell_parts_apart(&mut self, piece: &Piece<'_>, old_key: &str, job: &JobActivity) {
        let (learner, form) =
            (&self.learners[&Numbers::of(piece.candidate).family()], piece.candidate.form);
        let key_of = |path: &str| {
            Numbers::of(&Candidate { path: path.into(), form }).key(&learner.numbering)
        };
        let (own, slots) = (
            training_of(&piece.candidate.path),
            self.team_of.range((old_key.to_owned(), String::new())..),
        );
        let slots = Vec::from_iter(
            slots
                .take_while(|((key, _), _)| key == old_key)
                .filter(|((_, training), _)| *training == own)
                .map(|(slot, at)| (slot.clone(), *at)),
        );
        for (slot, at) in slots {
            let mut earlier = Vec::new();
            for Recent { numbers, time, .. } in learner.recent.iter().rev().skip(1) {
                let candidate = &Candidate { path: numbers.path.clone(), form };
                if training_of(&candidate.path) == slot.1 {
                    let written = Piece { candidate, time: *time, ..*piece };
                    let entry =
                        self.entry(&written, key_of(&candidate.path), PieceStatus::Published, job);
                    earlier.push(PieceWrite { step: None, ..entry });
                }
            }
            self.teams[at].rename((old_key, &key_of(&piece.candidate.path)), key_of, earlier);
            self.team_of.remove(&slot);
            for key in self.teams[at].keys() {
                self.team_of.insert((key.clone(), slot.1.clone()), at);
            }
        }
        for (path, key) in self
            .unfinished
            .iter_mut()
            .filter(|(path, key)| *key == old_key && training_of(path) == own)
        {
            *key = key_of(path);
        }
    }
}

/// The start of a path, up to and with the first folder that another path does not have.
fn folder_apart<'a>(path: &'a str, other: &str) -> &'a str {
    let mut folders = path.match_indices('/').map(|(end, _)| &path[..=end]);
    folders.find(|folder| !other.starts_with(folder)).unwrap_or_default()
}
