//! Sorting what a job wrote while nobody watched into saves, by the times of its files.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Duration;

use tender_checkpoints::{ListedFile, Listing, Scanner, Site, candidate_of, nanos_of};
use tender_layouts::{
    COUNTER_BYTES, Candidate, Certainty, Content, End, Facts, Form, is_by_product, is_note,
    is_progress_note,
};
use tender_pool::{Entry, LocalFile, Pool, Result, Stamp};
use tender_saves::{
    Ended, Ending, Grouper, Habit, History, JobActivity, Piece, SaveEnd, has_shrunk, series_of,
};

use super::fetch::cannot_restore;
use super::local::Local;
use super::plan::ResumePlan;

/// A local save. A piece with no facts is not a checkpoint.
pub(crate) type Adopted = Ended<(Candidate, Option<Facts>)>;

/// One write, as the grouper is told of it.
#[derive(Debug, Clone)]
pub(crate) struct ReplayedWrite {
    candidate: Candidate,
    facts: Option<Facts>,
    time: i128,
    is_note: bool,
    is_finished: bool,
}

/// The pieces of a save that the job resumes from.
#[derive(Debug, Clone)]
pub(crate) struct ResumedPieces(Vec<ReplayedWrite>);

impl ReplayedWrite {
    fn piece(&self) -> Piece<'_> {
        let Self { candidate, facts, time, is_note, .. } = self;
        Piece {
            candidate,
            time: *time,
            facts: facts.as_ref(),
            is_note: *is_note,
            is_unchecked: false,
            is_short: false,
            has_no_end: false,
            is_open: false,
            looks_whole: false,
        }
    }
}

impl ResumedPieces {
    pub(crate) fn teach<T>(&self, grouper: &mut Grouper<T>) {
        grouper.expect(&Vec::from_iter(self.0.iter().map(ReplayedWrite::piece)));
    }
}

pub(super) struct Replay<'a> {
    site: &'a Site,
    plan: &'a ResumePlan,
    grouper: Grouper<(Candidate, Option<Facts>)>,
    usual: Vec<ResumedPieces>,
    /// By path, the stored files that are not checkpoints, and of a kind that saves have.
    stored: BTreeMap<String, Entry>,
    series: BTreeSet<String>,
    written: Vec<ReplayedWrite>,
}

pub(super) struct Replayed {
    /// The local saves, oldest first.
    pub(super) saves: Vec<Adopted>,
    pub(super) stale_files: Vec<(String, String)>,
    pub(super) grouper: Grouper<(Candidate, Option<Facts>)>,
    pub(super) usual: Vec<ResumedPieces>,
}

impl Replayed {
    /// Whether a whole save has a later checkpoint of this one's series.
    pub(super) fn is_outdone(&self, local: &Local) -> bool {
        let (series, time) = (local.candidate.series(), local.listing.written().map(nanos_of));
        let mut later =
            self.saves.iter().filter(|save| save.fate == SaveEnd::Whole && Some(save.time) > time);
        later.any(|save| save.pieces.iter().any(|(_, (other, _))| other.series() == series))
    }
}

fn file_at(path: &str) -> Candidate {
    Candidate { path: path.into(), form: Form::File }
}

impl<'a> Replay<'a> {
    pub(super) fn new(
        pool: &Pool,
        site: &'a Site,
        plan: &'a ResumePlan,
        history: &History,
    ) -> Result<Self> {
        let saves = || {
            plan.output
                .saves
                .iter()
                .filter_map(|output| output.capture.as_ref().zip(output.output_of.as_ref()))
        };
        let mut series = BTreeSet::from_iter(
            saves().flat_map(|(_, save)| &save.files).map(|file| series_of(file)),
        );
        series.extend(plan.output.undone.keys().cloned());
        let mut stored = BTreeMap::new();
        for version in plan.output.sources().into_iter().filter(|_| !series.is_empty()) {
            for entry in pool.entries(version) {
                let entry = entry.map_err(|error| cannot_restore(version, error))?;
                let Ok(path) = String::from_utf8(entry.path.clone()) else { continue };
                if series.contains(&series_of(&path))
                    && plan.output.source_of(&path) == Some(version)
                    && !plan.has(&path)
                {
                    stored.insert(path, entry);
                }
            }
        }
        let mut usual = BTreeMap::<_, Vec<_>>::new();
        for (at, kept) in plan
            .saves
            .iter()
            .enumerate()
            .flat_map(|(at, save)| save.iter().map(move |kept| (at, kept)))
        {
            let (record, step) = (&kept.record, kept.version.step);
            let facts = Facts {
                layout: record.layout.clone(),
                step,
                resumable: record.resumable,
                certainty: Certainty::Marked,
                ..Facts::default()
            };
            let time = record.written.map_or(0, |written| written.as_nanosecond());
            let written = ReplayedWrite {
                candidate: candidate_of(record),
                facts: Some(facts),
                time,
                is_note: false,
                is_finished: true,
            };
            let save = plan.saves[at][0]
                .save()
                .filter(|_| record.save.is_some())
                .unwrap_or((0, at as u32));
            usual.entry(save).or_default().push(written);
        }
        for (capture, save) in saves() {
            let id = (capture.attempt, save.id);
            for (path, entry) in save.files.iter().filter_map(|path| stored.get_key_value(path)) {
                let is_note =
                    is_note(path) || entry.file().is_none_or(|file| file.size <= COUNTER_BYTES);
                let written = ReplayedWrite {
                    candidate: file_at(path),
                    facts: None,
                    time: nanos_of(entry.modified),
                    is_note,
                    is_finished: true,
                };
                if save.size == 0 || usual.contains_key(&id) {
                    usual.entry(id).or_default().push(written);
                }
            }
        }
        let mut usual = Vec::from_iter(usual.into_values().map(ResumedPieces));
        usual.sort_by_key(|save| save.0.iter().map(|written| written.time).max());
        let mut grouper = Grouper::default();
        grouper.recall(history);
        usual.iter().for_each(|save| save.teach(&mut grouper));
        Ok(Self { site, plan, grouper, usual, stored, series, written: Vec::new() })
    }

    /// Adds a local checkpoint that is later than any stored.
    pub(super) fn add(&mut self, local: &Local, is_finished: bool) {
        let made = || local.listing.items.first().map(|item| item.stamp.modified);
        let time = local.listing.written().or_else(made).map_or(0, nanos_of);
        // Checkpoints come in the order of their steps, which a clock that was set back does not
        // change.
        let before =
            self.written.last().filter(|last| last.candidate.series() == local.candidate.series());
        let time = before
            .filter(|last| is_finished && last.is_finished)
            .map_or(time, |last| time.max(last.time + 1));
        let facts = local.facts().filter(|_| is_finished).cloned();
        self.written.push(ReplayedWrite {
            candidate: local.candidate.clone(),
            facts,
            time,
            is_note: false,
            is_finished,
        });
    }

    /// Adds the other files that saves have had, and returns those that are left from another time.
    fn add_files(&mut self, may_adopt: bool) -> Vec<(String, String)> {
        let (site, mut stale) = (self.site, Vec::new());
        let found = if self.series.is_empty() {
            BTreeMap::new()
        } else {
            Scanner::new(site).with_loose().scan("", |_| {})
        };
        for (path, candidate) in
            found.into_iter().filter(|(path, _)| self.series.contains(&series_of(path)))
        {
            let Some(ListedFile { stamp, .. }) = Listing::of(site, &candidate)
                .ok()
                .and_then(|listing| listing.items.into_iter().next())
            else {
                continue;
            };
            let stored = self.stored.get(&path);
            let is_stored = |entry: &Entry| {
                entry.modified == stamp.modified
                    && entry.file().is_none_or(|file| file.size == stamp.size)
            };
            if stored.is_some_and(is_stored)
                || self.written.iter().any(|other| other.candidate.path == path)
                || site.out.join(&path).is_symlink()
            {
                continue;
            }
            let series = series_of(&path);
            let newest = self
                .stored
                .iter()
                .filter(|(other, _)| series_of(other) == series)
                .map(|(_, entry)| entry)
                .max_by_key(|entry| entry.modified);
            let content =
                LocalFile::open(&site.out.join(&path)).and_then(|file| Content::of(&path, &file));
            let Ok(content) = content else { continue };
            let is_note = is_note(&path) || content.is_text;
            let is_state = !is_note || is_progress_note(&path) || series != path;
            let is_abandoned = self.plan.output.undone.contains_key(&series)
                && (self.plan.may_find_strangers
                    || self.plan.output.has_skipped(&path, stamp.modified));
            if is_state && is_abandoned {
                stale.push((path, "it is from a save that the run does not resume from".into()));
            } else if newest.is_some_and(|newest| stamp.modified < newest.modified) {
                stale.extend(
                    Some((path, "the stored one is newer".into()))
                        .filter(|_| is_state && stored.is_some()),
                );
            } else if may_adopt && !content.is_database {
                let old_size = newest.and_then(Entry::file).map(|file| file.size);
                let has_shrunk = !is_note && has_shrunk(stamp.size, old_size);
                let is_finished = match content.end {
                    End::Reached => true,
                    End::Unknown => !has_shrunk || self.plan.cut_short.is_none(),
                    End::Missing => false,
                };
                stale.extend(Some((path, "it is cut short".into())).filter(|_| !is_finished));
                self.written.push(ReplayedWrite {
                    candidate,
                    facts: None,
                    time: nanos_of(stamp.modified),
                    is_note,
                    is_finished,
                });
            }
        }
        stale
    }

    pub(super) fn finish(mut self, may_adopt: bool) -> Result<Replayed> {
        let mut stale_files = self.add_files(may_adopt);
        self.written.sort_by_key(|written| written.time);
        let (written, mut grouper) = (self.written, self.grouper);
        for one in &written {
            if one.is_finished {
                grouper.finish(
                    &one.piece(),
                    (one.candidate.clone(), one.facts.clone()),
                    false,
                    &JobActivity::default(),
                );
            } else {
                grouper.begin(&one.piece(), &JobActivity::default());
            }
        }
        let ending = if self.plan.cut_short.is_some() { Ending::Died } else { Ending::Succeeded };
        let mut saves = grouper.advance(&JobActivity {
            now: Duration::ZERO,
            ending: Some(ending),
            is_full_look: true,
            ..JobActivity::default()
        });
        let written_at = |path: &String| written.iter().find(|one| one.candidate.path == *path);
        // A user or a launch script may have changed a settings file, which is no save.
        let is_setting = |path: &String| {
            written_at(path).is_some_and(|one| {
                one.is_note && !is_progress_note(path) && series_of(path) == *path
            })
        };
        saves.retain(|save| !save.pieces.iter().all(|(path, _)| is_setting(path)));
        for save in &saves {
            let files = save
                .pieces
                .iter()
                .filter(|(_, (_, facts))| facts.is_none())
                .map(|(path, _)| path.clone());
            match &save.fate {
                SaveEnd::CutShort(reason)
                | SaveEnd::Doubtful(reason)
                | SaveEnd::Unusual(reason) => {
                    stale_files.extend(files.map(|path| (path, reason.clone())))
                }
                SaveEnd::Partial => {
                    let in_place = files.filter(|path| series_of(path) == *path);
                    stale_files.extend(
                        in_place.map(|path| {
                            (path, "the rest of its save has been written over".into())
                        }),
                    );
                }
                SaveEnd::Whole => {
                    self.usual.push(ResumedPieces(
                        save.pieces
                            .iter()
                            .filter_map(|(path, _)| written_at(path))
                            .cloned()
                            .collect(),
                    ));
                }
            }
        }
        Ok(Replayed { saves, stale_files, grouper, usual: self.usual })
    }
}

/// Why a checkpoint's own files show it to be unfinished, where its layout cannot tell. `new` are those
/// that differ from `old`, the files of the last whole one.
pub(super) fn why_unfinished(
    local: &Local,
    new: &[&ListedFile],
    old: &BTreeMap<String, Stamp>,
    before: Option<&Habit>,
) -> io::Result<Option<String>> {
    let mut new = Vec::from_iter(
        new.iter()
            .map(|file| (file.path.to_string_lossy(), *file))
            .filter(|(path, _)| !is_by_product(path)),
    );
    new.sort_by_key(|(_, file)| file.stamp.modified);
    for (at, (path, file)) in new.iter().enumerate() {
        let end = Content::of(path, &LocalFile::open(&local.listing.root.join(&file.path))?)?.end;
        let is_last = at + 1 == new.len();
        let has_shrunk = end == End::Unknown
            && is_last
            && has_shrunk(file.stamp.size, before.and_then(|habit| habit.size_of(path)));
        if end == End::Missing && !local.is_overruled() || has_shrunk {
            return Ok(Some(format!("{path} is cut short")));
        }
    }
    // A job that is cut off in a save over the last leaves its first files newer than its last.
    let mut in_old_order = Vec::from_iter(new.iter().filter(|(path, _)| {
        !is_note(path) && local.candidate.form == Form::Folder && local.candidate.is_overwritten()
    }));
    in_old_order.retain(|(path, _)| {
        old.contains_key(&**path)
            && Candidate::pattern_of(path).is_some()
            && !tender_layouts::numbers_in(path).any(|number| number.is_share())
    });
    in_old_order.sort_by_key(|(path, _)| old[&**path].modified);
    let is_mixed = in_old_order.windows(2).any(|pair| {
        pair[0].1.stamp.modified > pair[1].1.stamp.modified
            && old[&*pair[0].0].modified < old[&*pair[1].0].modified
    });
    Ok(Some("its files are from two saves".into()).filter(|_| is_mixed))
}
