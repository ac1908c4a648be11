//! Whether one piece is finished, and taking hold of it when it is.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use tender_layouts::{Certainty, Content, End, Facts, Form, Verdict, is_note};

use super::job::{Ending, JobActivity, LONG_QUIET, QUIET};
use super::patience::{Habit, cut_off, has_outlived, has_shrunk, patience};
use super::rounds::Rounds;
use super::sighting::{SeenFile, Sighting};

/// A job that leaves its first checkpoint alone for this long has finished it, whatever a layout says.
const ABANDONED: Duration = Duration::from_secs(60);
/// A file that comes out smaller this many times in a row is simply smaller now.
const SHRINKINGS_MAX: u32 = 2;
/// A folder of no more files than this is cheap to hold again each time that it gains one.
const FEW_FILES: usize = 8;
pub(super) const DELETED: &str = "the job deleted it before it could be captured";

/// When a piece must be shown again, even if it has not changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Again {
    Never,
    Soon,
    /// The piece is unfinished, and may be finished by a file that makes no event of its own.
    OnAnyEvent,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JudgedBy {
    /// By names and times alone. Judging fails with `WouldBlock` if they are not enough.
    Names,
    Files,
    /// By the files alone, as if no built-in layout knew the piece.
    WithoutLayout,
}

/// The piece that is being looked at, as it is on disk.
pub trait Disk {
    type Hold;

    fn judge(&mut self, reading: JudgedBy) -> io::Result<Verdict>;

    /// Whether any process of the job has the file open to write.
    fn is_open(&mut self, file: &SeenFile) -> bool;

    /// Whether it is known that the file could not be written.
    fn has_failed(&self, _: &SeenFile) -> bool {
        false
    }

    fn content(&mut self, file: &SeenFile) -> io::Result<Content>;

    /// Keeps the piece's files as they were listed. `None` if they have changed since. `facts` is
    /// `None` for a file that is no checkpoint.
    fn hold(&mut self, facts: Option<&Facts>, must_copy: bool) -> io::Result<Option<Self::Hold>>;
}

pub(super) enum LookResult<H> {
    /// The piece is as it was when it was last held.
    Unchanged,
    /// The piece is not part of any save.
    Ignored,
    /// The piece is unfinished. Has the reason, if that is worth reporting should the job end now.
    Unfinished(Again, Option<String>),
    Held {
        hold: H,
        facts: Option<Facts>,
        is_note: bool,
        is_unchecked: bool,
        is_short: bool,
        has_no_end: bool,
        amends: bool,
    },
}

/// What is known of one path.
#[derive(Default)]
pub(super) struct PathFacts {
    shown: Vec<SeenFile>,
    /// When the piece was first seen as in `shown`, and when it was last found open.
    since: Duration,
    pub(super) last_open: Duration,
    /// When the piece was first seen to differ from what was held.
    pub(super) begun: Option<Duration>,
    /// The files that were last held, or were there before the job.
    pub(super) captured: Option<Vec<SeenFile>>,
    /// The files that `captured` replaced.
    replaced: Option<Vec<SeenFile>>,
    is_inherited: bool,
    /// Whether the piece was written over unseen, so that its files may be of two saves until the
    /// job is seen to rest.
    may_be_mixed: bool,
    /// The habit that the piece fell short of, once its series has been given a lesser one.
    expected: Option<Habit>,
    /// What the piece had when it looked finished, if it has not been held since.
    pub(super) owed: Option<Habit>,
    rounds: Rounds,
    /// The verdict on `shown`, if that is torn.
    torn: Option<String>,
    beside: u64,
    /// Whether the piece has shown itself to be a log or a database.
    pub(super) is_ignored: bool,
}

/// What is known of the paths that differ only in their numbers.
#[derive(Default)]
pub(super) struct SeriesFacts {
    /// What the series' last save wrote.
    pub(super) habit: Option<Habit>,
    /// When the series' last save was written, and when any of its checkpoints was last written to.
    latest: i128,
    active: i128,
    /// When the first file of the most recently written checkpoint was written.
    active_began: i128,
    /// Set once the job has shown that it finishes what a layout calls torn.
    pub(super) is_layout_wrong: bool,
    /// The path and files of the last checkpoint that the job left torn, until `is_layout_wrong` is
    /// set.
    left_torn: Option<(String, Vec<SeenFile>)>,
    shrinkings: (u32, i128),
}

fn habit_of<'a>(files: impl Iterator<Item = &'a SeenFile>) -> Habit {
    Habit::of(files.map(|file| (&file.path, file.size)))
}

impl PathFacts {
    pub(super) fn inherited(files: &[SeenFile]) -> Self {
        let mut known =
            Self { captured: Some(files.into()), is_inherited: true, ..Self::default() };
        known.rounds.settle(files);
        known
    }
}

impl SeriesFacts {
    pub(super) fn inherit(&mut self, sighting: &Sighting) {
        if sighting.time() >= self.latest {
            (self.habit, self.latest) = (Some(habit_of(sighting.files.iter())), sighting.time());
        }
    }
}

pub(super) struct PieceLook<'a, D> {
    pub(super) disk: &'a mut D,
    pub(super) sighting: &'a Sighting,
    pub(super) known: &'a mut PathFacts,
    pub(super) series: &'a mut SeriesFacts,
    pub(super) job: &'a JobActivity,
}

impl<D: Disk> PieceLook<'_, D> {
    pub(super) fn settle(&mut self) -> io::Result<LookResult<D::Hold>> {
        let (sighting, job) = (self.sighting, self.job);
        self.known.owed = None;
        if self.known.shown != sighting.files || self.known.begun.is_none() {
            (self.known.shown, self.known.since, self.known.torn) =
                (sighting.files.clone(), job.now, None);
        }
        if std::mem::replace(&mut self.known.beside, sighting.beside) != sighting.beside {
            self.known.torn = None;
        }
        if self
            .known
            .captured
            .as_deref()
            .is_some_and(|held| sighting.since(Some(held)).next().is_none())
        {
            return Ok(LookResult::Unchanged);
        }
        self.known.begun.get_or_insert(job.now);
        let state = sighting.files.iter().filter(|file| file.is_state());
        if let Some(began) = state.map(|file| file.modified).min()
            && sighting.time() >= self.series.active
        {
            (self.series.active, self.series.active_began) = (sighting.time(), began);
        }
        if let Some(file) = sighting.files.iter().find(|file| self.disk.has_failed(file)) {
            let reason = format!("the disk failed the write of {}", file.path);
            return Ok(LookResult::Unfinished(Again::OnAnyEvent, Some(reason)));
        }
        if !sighting.is_loose && self.known.torn.is_none() {
            match self.disk.judge(JudgedBy::Names) {
                Ok(Verdict::Torn(reason)) => self.known.torn = Some(reason),
                Ok(Verdict::Unrecognised) if sighting.candidate.form != Form::File => {
                    return Ok(self.unrecognised());
                }
                _ => {}
            }
        }
        if self.known.torn.is_some() && !self.doubts_layout() {
            return Ok(self.torn());
        }
        let open = Vec::from_iter(sighting.files.iter().filter(|file| self.disk.is_open(file)));
        let mut contents = BTreeMap::new();
        self.note_round(&open, &mut contents)?;
        if !open.is_empty() {
            return self.while_open();
        }
        let mut verdict = if sighting.is_loose {
            Verdict::Unrecognised
        } else {
            self.disk.judge(JudgedBy::Files)?
        };
        if let Verdict::Torn(reason) = verdict {
            self.known.torn = Some(reason);
            if !self.doubts_layout() {
                return Ok(self.torn());
            }
            verdict = self.disk.judge(JudgedBy::WithoutLayout)?;
        } else if matches!(&verdict, Verdict::Whole(facts) if facts.certainty == Certainty::Proven && sighting.files.len() > 1)
        {
            self.series.is_layout_wrong = false;
        }
        match verdict {
            Verdict::Whole(facts) => self.believe(Some(facts), contents),
            Verdict::Unrecognised if sighting.candidate.form == Form::File => {
                self.believe(None, contents)
            }
            Verdict::Unrecognised => Ok(self.unrecognised()),
            Verdict::Torn(_) => Ok(LookResult::Unfinished(Again::OnAnyEvent, None)),
        }
    }

    fn closed_for(&self) -> Duration {
        self.job.since(self.known.since.max(self.known.last_open))
    }

    /// The result for an unrecognised piece. A folder that has nothing of a checkpoint yet may be
    /// about to.
    fn unrecognised(&self) -> LookResult<D::Hold> {
        let is_only_logs =
            !self.sighting.files.is_empty() && !self.sighting.files.iter().any(SeenFile::is_state);
        if is_only_logs || self.series.habit.is_none() && self.closed_for() >= LONG_QUIET {
            LookResult::Ignored
        } else {
            LookResult::Unfinished(Again::OnAnyEvent, None)
        }
    }

    fn torn(&mut self) -> LookResult<D::Hold> {
        let Sighting { candidate, files, .. } = self.sighting;
        let is_same_place =
            self.series.left_torn.as_ref().is_none_or(|(path, _)| *path == candidate.path);
        // In one folder, only a pause shows that a save was left as it is.
        let is_at_rest = !candidate.is_overwritten() || self.closed_for() >= QUIET;
        if self.series.habit.is_none() && is_same_place && is_at_rest {
            self.series.left_torn = Some((candidate.path.clone(), files.clone()));
        }
        LookResult::Unfinished(Again::OnAnyEvent, None)
    }

    /// Whether the layout seems wrong: the job finishes save after save, and each is called torn.
    fn doubts_layout(&mut self) -> bool {
        if self.series.is_layout_wrong || self.series.habit.is_some() {
            return self.series.is_layout_wrong;
        }
        let Sighting { candidate, files, .. } = self.sighting;
        let is_repeat = self.series.left_torn.as_ref().is_some_and(|(path, before)| {
            let is_another = *path != candidate.path
                || candidate.is_overwritten()
                    && self.sighting.since(Some(before)).count() == files.len();
            is_another && habit_of(before.iter()).has_the_names_of(&habit_of(files.iter()))
        });
        let is_abandoned = self.closed_for() >= ABANDONED && !self.job.is_saving;
        self.series.is_layout_wrong = (is_repeat || is_abandoned)
            && !files.iter().any(|file| self.disk.is_open(file))
            && (self.sighting.is_loose
                || matches!(self.disk.judge(JudgedBy::WithoutLayout), Ok(Verdict::Whole(_))));
        self.series.is_layout_wrong
    }

    fn while_open(&mut self) -> io::Result<LookResult<D::Hold>> {
        let (sighting, job) = (self.sighting, self.job);
        self.known.last_open = job.now;
        if sighting.is_loose {
            let open_for = job.since(self.known.begun.unwrap_or(job.now));
            let content = self.disk.content(&sighting.files[0])?;
            let is_log = content.is_text && sighting.files[0].size > 0 && open_for >= QUIET;
            // A memory map or a table is changed in place. A save starts from an empty file.
            let old_size =
                self.series.habit.as_ref().and_then(|habit| habit.size_of(&sighting.files[0].path));
            let is_kept_open = open_for >= ABANDONED
                && Some(sighting.files[0].size) >= old_size
                && content.end != End::Missing;
            if content.is_database || is_log || is_kept_open {
                self.known.is_ignored = true;
                return Ok(LookResult::Ignored);
            }
            let again = if open_for < LONG_QUIET { Again::Soon } else { Again::OnAnyEvent };
            return Ok(LookResult::Unfinished(again, None));
        }
        if job.ending.is_some() {
            return Err(io::Error::other("something is still writing to it"));
        }
        self.owe(habit_of(sighting.files.iter()));
        Ok(LookResult::Unfinished(Again::Soon, None))
    }

    fn owe(&mut self, habit: Habit) {
        if self.sighting.candidate.form == Form::Folder && self.known.captured.is_none() {
            self.known.owed = Some(habit);
        }
    }

    fn content_of(
        &mut self,
        file: &SeenFile,
        contents: &mut BTreeMap<String, Content>,
    ) -> io::Result<Content> {
        if let Some(content) = contents.get(&file.path) {
            return Ok(*content);
        }
        let content = self.disk.content(file)?;
        contents.insert(file.path.clone(), content);
        Ok(content)
    }

    fn note_round(
        &mut self,
        open: &[&SeenFile],
        contents: &mut BTreeMap<String, Content>,
    ) -> io::Result<()> {
        let Sighting { candidate, files, .. } = self.sighting;
        if candidate.form == Form::File
            || !candidate.is_overwritten() && self.known.captured.is_none()
        {
            return Ok(());
        }
        let mut changed = Vec::new();
        for file in files.iter().filter(|file| file.is_state() && !is_note(&file.path)) {
            if self.known.rounds.is_news(file) {
                let is_begun = open.contains(&file) || file.size == 0;
                changed.push((
                    file,
                    if is_begun { End::Missing } else { self.content_of(file, contents)?.end },
                ));
            }
        }
        self.known.rounds.note(changed);
        Ok(())
    }

    /// Holds a piece whose files are closed, unless there is a reason to think that it is unfinished.
    fn believe(
        &mut self,
        facts: Option<Facts>,
        mut contents: BTreeMap<String, Content>,
    ) -> io::Result<LookResult<D::Hold>> {
        let (sighting, job) = (self.sighting, self.job);
        let candidate = &sighting.candidate;
        // A callback or another rank has added files to a checkpoint that was already held.
        let amends = self
            .known
            .captured
            .as_ref()
            .is_some_and(|held| held.iter().all(|file| file.is_among(&sighting.files)));
        let before = if amends { &self.known.replaced } else { &self.known.captured };
        let new = Vec::from_iter(sighting.since(before.as_deref()).cloned());
        let habit = habit_of(new.iter());
        self.known.may_be_mixed |= sighting.is_late && before.is_some() && !amends && new.len() > 1;
        if amends && sighting.files.iter().any(|file| file.modified >= self.series.latest) {
            // The next checkpoint may be begun before this one is held again, and must be as full.
            self.series.habit = Some(habit.clone());
        }
        let certainty = facts.as_ref().map_or(Certainty::Marked, |facts| facts.certainty);
        let (mut last, mut has_no_end) = (None, false);
        if certainty != Certainty::Proven {
            let mut state = Vec::from_iter(new.iter().filter(|file| file.is_state()));
            state.sort_by_key(|file| file.modified);
            for file in state {
                let content = self.content_of(file, &mut contents)?;
                has_no_end |= content.end == End::Missing;
                last = Some((file, content));
            }
        }
        if facts.is_none() && last.is_none_or(|(_, content)| content.is_database) {
            self.known.is_ignored = last.is_some();
            return Ok(LookResult::Ignored);
        }
        if has_no_end && !job.has_succeeded() {
            self.known.torn = Some("it is cut short".into());
            if !self.doubts_layout() {
                return Ok(self.torn());
            }
        }
        let unchecked = last.filter(|(file, content)| content.end != End::Reached && file.size > 0);
        if let Some(put_off) =
            self.doubt(certainty, &habit, amends, unchecked.map(|(file, _)| file))
        {
            return Ok(put_off);
        }
        let expected =
            self.known.expected.as_ref().or(self.series.habit.as_ref()).filter(|_| !amends);
        let is_mixed = certainty != Certainty::Proven
            && (self.known.may_be_mixed || self.known.rounds.stale(&sighting.files).is_some());
        let is_short = is_mixed
            || expected.is_some_and(|expected| {
                has_no_end
                    || unchecked.is_some_and(|(file, _)| {
                        has_shrunk(file.size, expected.size_of(&file.path))
                    })
                    || cut_off(certainty, &habit, Some(expected)).is_some()
                    || patience(certainty, &habit, Some(expected), job.world).is_err()
            });
        let must_copy = candidate.is_overwritten()
            || self.known.captured.is_some() && candidate.form != Form::Folder;
        let Some(hold) = self.disk.hold(facts.as_ref(), must_copy)? else {
            self.known.last_open = job.now;
            self.owe(habit);
            return Ok(LookResult::Unfinished(
                Again::Soon,
                Some("it changed while it was being read".into()),
            ));
        };
        if sighting.time() >= self.series.latest
            || self.series.habit.is_none()
            || candidate.is_overwritten()
        {
            (self.series.habit, self.series.latest) = (Some(habit), sighting.time());
        }
        self.series.shrinkings = Default::default();
        let earlier = self.known.captured.replace(sighting.files.clone());
        if !amends {
            self.known.replaced = earlier;
        }
        self.known.rounds.settle(&sighting.files);
        (self.known.expected, self.known.may_be_mixed, self.known.begun) = (None, false, None);
        let is_note = facts.is_none()
            && (is_note(&candidate.path)
                || last.is_some_and(|(file, content)| content.is_text || file.size == 0));
        Ok(LookResult::Held {
            hold,
            facts,
            is_note,
            is_unchecked: unchecked.is_some() && !is_note,
            is_short,
            has_no_end,
            amends,
        })
    }

    /// The result to give if the piece may be unfinished, or `None` to hold it. `unchecked` is its
    /// last file, if nothing in that shows where it ends.
    fn doubt(
        &mut self,
        certainty: Certainty,
        habit: &Habit,
        amends: bool,
        unchecked: Option<&SeenFile>,
    ) -> Option<LookResult<D::Hold>> {
        let (sighting, job) = (self.sighting, self.job);
        if job.has_succeeded() {
            return None;
        }
        let quiet = match job.ending {
            Some(Ending::Stopped) => job.since(self.known.since).max(QUIET),
            _ if job.is_saving => Duration::ZERO,
            _ => job.since(self.known.since),
        };
        let has_gone_on = job.has_gone_on_since(self.known.since.max(self.known.last_open));
        let has_successor =
            !sighting.candidate.is_overwritten() && self.series.active > sighting.time();
        let expected =
            self.known.expected.as_ref().or(self.series.habit.as_ref()).filter(|_| !amends);
        let shrunk = unchecked.filter(|file| {
            has_shrunk(file.size, expected.and_then(|habit| habit.size_of(&file.path)))
        });
        if shrunk.is_some() && self.series.shrinkings.1 != sighting.time() {
            self.series.shrinkings = (self.series.shrinkings.0 + 1, sighting.time());
        }
        let shrunk =
            shrunk.filter(|_| self.series.shrinkings.0 <= SHRINKINGS_MAX && !has_successor);
        let suspicion = cut_off(certainty, habit, expected)
            .filter(|_| !has_outlived(job.ending, self.closed_for()))
            .or_else(|| {
                let file = shrunk.filter(|_| self.closed_for() < LONG_QUIET)?;
                Some(format!("its {} is smaller than that of the save before it", file.path))
            });
        // A last rename, or an empty marker, also leaves a folder newer than its files, but before the next is begun.
        let may_be_going = sighting.may_be_going()
            && (sighting.folder_modified > Some(self.series.active_began)
                || expected.is_some_and(|expected| habit.lacks(expected).next().is_some()));
        let stale =
            self.known.rounds.stale(&sighting.files).filter(|_| certainty != Certainty::Proven);
        // A single file is complete by itself. The grouper decides whether more of its save may
        // come.
        let own = if sighting.candidate.form == Form::File { Certainty::Proven } else { certainty };
        let is_small_and_in_place = sighting.candidate.is_overwritten()
            && sighting.candidate.form == Form::Folder
            && sighting.files.len() <= FEW_FILES
            && certainty != Certainty::Amended;
        let wait = patience(own, habit, expected, job.world).and_then(|wait| match stale {
            Some((file, false)) => Err(format!("its {file} is from the save before it")),
            Some((_, true)) => Ok(LONG_QUIET),
            None if self.known.may_be_mixed && certainty != Certainty::Proven => {
                Ok(wait.max(QUIET))
            }
            // The folder may be written over before any wait is up, so it is held now and the
            // grouper waits.
            None if expected.is_none() && is_small_and_in_place => Ok(Duration::ZERO),
            None if expected.is_none() && !amends && self.known.rounds.has_come_round() => {
                Ok(Duration::ZERO)
            }
            None => Ok(wait),
        });
        // Frameworks delete a checkpoint once it has a successor, and a kill can stop that half-way.
        let reason = if may_be_going && quiet < QUIET && has_successor {
            DELETED.into()
        } else if certainty == Certainty::Amended && self.known.is_inherited {
            // In a folder from an earlier attempt, new weights beside an old marker are a second save.
            return Some(LookResult::Unfinished(Again::OnAnyEvent, None));
        } else if let Some(reason) = suspicion.filter(|_| !has_gone_on) {
            reason
        } else {
            match wait {
                Ok(wait) if quiet >= wait || has_gone_on => return None,
                Ok(_) if has_successor && !may_be_going => return None,
                Ok(_) => "the job ended before the save was seen to finish".into(),
                Err(_)
                    if has_gone_on
                        && quiet >= LONG_QUIET
                        && !sighting.may_be_going()
                        && job.world <= 1 =>
                {
                    return None;
                }
                Err(reason) if job.ending.is_none() && quiet < LONG_QUIET => reason,
                Err(reason) => {
                    // If the script has changed its habit, the next save will show it.
                    if self.known.expected.is_none() {
                        self.known.expected = self.series.habit.replace(habit.clone());
                    }
                    return Some(LookResult::Unfinished(Again::OnAnyEvent, Some(reason)));
                }
            }
        };
        self.owe(habit.clone());
        Some(LookResult::Unfinished(Again::Soon, Some(reason)))
    }
}
