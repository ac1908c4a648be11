//! Following a job's output folder, look by look.

use std::collections::BTreeMap;
use std::io;

use tender_layouts::{Candidate, Form, Verdict, is_note, is_progress_note, may_name_checkpoints};

use super::grouper::{Grouper, Piece};
use super::job::JobActivity;
use super::pieces::{Again, DELETED, Disk, LookResult, PathFacts, PieceLook, SeriesFacts};
use super::sighting::Sighting;
use crate::stored::history::History;

/// What a look has made of a piece.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PieceState {
    /// The piece is as it was when it was last held, or before the job.
    Unchanged,
    /// The piece is not part of any save: a log, a database, or a folder with no checkpoint in it.
    Ignored,
    Unfinished {
        again: Again,
        /// Why the piece is unfinished, if the user should be told when the job ends with it so.
        reason: Option<String>,
        /// Whether an earlier write of the piece's kind is known, which it must not displace.
        has_predecessor: bool,
    },
    /// The piece is held, and the grouper will report it with its save.
    Held { has_predecessor: bool },
}

/// Follows the pieces in a job's output folder. `H` is the caller's hold on a piece.
pub struct Tracker<H> {
    pub grouper: Grouper<H>,
    /// What is known of each piece, by path.
    known: BTreeMap<String, PathFacts>,
    series: BTreeMap<String, SeriesFacts>,
}

impl<H> Tracker<H> {
    /// A tracker for a job that goes on from what earlier attempts stored.
    pub fn new(history: &History) -> Self {
        let mut tracker =
            Self { grouper: Grouper::default(), known: BTreeMap::new(), series: BTreeMap::new() };
        tracker.grouper.recall(history);
        tracker
    }

    /// Records a piece that was there before the job, so the job's next will be like it. `verdict`
    /// is what its names show, if they are enough. One that is torn and was left in place proves
    /// its layout wrong.
    pub fn inherit(&mut self, sighting: &Sighting, verdict: Option<Verdict>) {
        if verdict != Some(Verdict::Unrecognised) {
            let series = self.series.entry(sighting.candidate.series()).or_default();
            series.inherit(sighting);
            series.is_layout_wrong |= matches!(verdict, Some(Verdict::Torn(_)));
        }
        self.known.insert(sighting.candidate.path.clone(), PathFacts::inherited(&sighting.files));
    }

    /// Looks at one piece. Call it for each piece that may have changed, in the order of their
    /// times, and then end the look with [`Grouper::advance`]. After an error the piece counts as
    /// unfinished.
    pub fn look(
        &mut self,
        disk: &mut impl Disk<Hold = H>,
        sighting: &Sighting,
        job: &JobActivity,
    ) -> io::Result<PieceState> {
        let candidate = &sighting.candidate;
        let path = &candidate.path;
        let is_plain_note = !is_progress_note(path) && !may_name_checkpoints(path);
        let is_ignored = self.known.get(path).is_some_and(|known| known.is_ignored);
        if is_ignored || sighting.is_loose && is_plain_note && self.grouper.is_chatter(candidate) {
            self.grouper.withdraw(path);
            return Ok(PieceState::Ignored);
        }
        if candidate.form != Form::File && !self.known.contains_key(path) {
            self.grouper.absorb(candidate);
        }
        let known = self.known.entry(path.clone()).or_default();
        let series = self.series.entry(candidate.series()).or_default();
        let (has_predecessor, was_layout_wrong) = (series.habit.is_some(), series.is_layout_wrong);
        if known.captured.as_deref().is_some_and(|held| sighting.has_finished_and_replaced(held)) {
            self.grouper.spoil(path);
        }
        let mut outcome = PieceLook { disk, sighting, known, series, job }.settle();
        if series.is_layout_wrong != was_layout_wrong
            && let Ok(LookResult::Unfinished(again, _)) = &mut outcome
        {
            *again = Again::Soon;
        }
        let begun = Piece {
            candidate,
            time: sighting.time(),
            facts: None,
            is_note: sighting.is_loose && is_note(path),
            is_unchecked: false,
            is_short: false,
            has_no_end: false,
            is_open: known.last_open == job.now,
            looks_whole: matches!(outcome, Ok(LookResult::Unfinished(Again::Soon, Some(_)))),
        };
        // Files that are added to a finished checkpoint begin no new save.
        let is_growing = known.captured.as_ref().is_some_and(|held| {
            !held.is_empty() && held.iter().all(|file| file.is_among(&sighting.files))
        });
        if matches!(outcome, Err(_) | Ok(LookResult::Unfinished(..))) && !is_growing {
            self.grouper.begin(&begun, job);
        }
        Ok(match outcome? {
            LookResult::Unchanged => {
                self.grouper.withdraw(path);
                PieceState::Unchanged
            }
            LookResult::Ignored => {
                self.grouper.withdraw(path);
                PieceState::Ignored
            }
            LookResult::Unfinished(again, reason) => {
                PieceState::Unfinished { again, reason, has_predecessor }
            }
            LookResult::Held {
                hold,
                facts,
                is_note,
                is_unchecked,
                is_short,
                has_no_end,
                amends,
            } => {
                let piece = Piece {
                    facts: facts.as_ref(),
                    is_note,
                    is_unchecked,
                    is_short,
                    has_no_end,
                    is_open: false,
                    ..begun
                };
                self.grouper.finish(&piece, hold, amends, job);
                PieceState::Held { has_predecessor }
            }
        })
    }

    /// Forgets a piece that has gone. Returns why it is not stored, if it looked finished and was
    /// never held.
    pub fn forget(&mut self, candidate: &Candidate, job: &JobActivity) -> Option<&'static str> {
        let known = self.known.remove(&candidate.path)?;
        if known.captured.is_some() {
            self.grouper.forget(candidate, job);
        } else if known.owed.is_some() {
            self.grouper.lose(&candidate.path);
        } else {
            self.grouper.withdraw(&candidate.path);
        }
        self.series.entry(candidate.series()).or_default().habit = Some(known.owed?);
        Some(DELETED)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tender_layouts::{Content, End, Facts};

    use super::*;
    use crate::{JudgedBy, SeenFile};

    struct Short {
        has_failed: bool,
    }

    impl Disk for Short {
        type Hold = ();

        fn judge(&mut self, _: JudgedBy) -> io::Result<Verdict> {
            Ok(Verdict::Unrecognised)
        }

        fn is_open(&mut self, _: &SeenFile) -> bool {
            false
        }

        fn has_failed(&self, _: &SeenFile) -> bool {
            self.has_failed
        }

        fn content(&mut self, _: &SeenFile) -> io::Result<Content> {
            Ok(Content { end: End::Missing, is_text: false, is_database: false })
        }

        fn hold(&mut self, _: Option<&Facts>, _: bool) -> io::Result<Option<()>> {
            Ok(Some(()))
        }
    }

    #[test]
    fn a_first_file_that_looks_short_is_believed_in_time_unless_its_write_failed() {
        let sighting = Sighting {
            candidate: Candidate { path: "policy.pt".into(), form: Form::File },
            is_loose: true,
            files: vec![SeenFile { path: "policy.pt".into(), size: 9, inode: 1, modified: 1 }],
            folder_modified: None,
            beside: 0,
            is_late: false,
        };
        for has_failed in [false, true] {
            let mut tracker = Tracker::new(&History::default());
            let is_held = (0..100).any(|seconds| {
                let job =
                    JobActivity { now: Duration::from_secs(seconds), ..JobActivity::default() };
                let standing = tracker.look(&mut Short { has_failed }, &sighting, &job);
                matches!(standing, Ok(PieceState::Held { .. }))
            });
            assert_eq!(is_held, !has_failed);
        }
    }
}
