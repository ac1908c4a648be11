//! A save in the making: the pieces that have been seen of it so far.

use std::collections::BTreeSet;
use std::time::Duration;

use tender_layouts::{Candidate, training_of};

use super::job::JobActivity;
use crate::numbering::shape_of;

/// How much a piece amounts to by itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PieceRole {
    /// A note: settings, a counter or a link.
    Note,
    State,
    /// A checkpoint with both weights and optimizer state.
    Sufficient,
}

pub(super) enum PieceStatus<T> {
    Unfinished,
    Held(T),
    Published,
}

/// One write of a piece.
pub(super) struct PieceWrite<T> {
    pub(super) path: String,
    /// What the piece shares with its counterparts in other saves.
    pub(super) key: String,
    pub(super) status: PieceStatus<T>,
    pub(super) part: PieceRole,
    pub(super) step: Option<u64>,
    /// The piece's family, set where a framework saves one model under several names, each in its
    /// own time.
    pub(super) family: Option<String>,
    pub(super) is_in_place: bool,
    /// Whether nothing in the piece's last file shows that the file is all there.
    pub(super) is_unchecked: bool,
    /// Whether the piece has less that is new than its counterpart in the save before had.
    pub(super) is_short: bool,
    /// Whether a file's own format shows that it stops before its end.
    pub(super) has_no_end: bool,
    pub(super) is_open: bool,
    /// Whether the piece is unfinished only because more of it may come.
    pub(super) looks_whole: bool,
    /// The file times at which the piece was first seen, and last written.
    pub(super) began: i128,
    pub(super) time: i128,
    /// When the watcher last saw the piece change.
    pub(super) seen: Duration,
    /// The looks at which the piece was first seen, and last changed.
    pub(super) first_look: u64,
    pub(super) look: u64,
    /// Whether another piece of its save was being written at the same time.
    pub(super) has_overlapped: bool,
}

impl<T> PieceWrite<T> {
    pub(super) fn is_unfinished(&self) -> bool {
        matches!(self.status, PieceStatus::Unfinished)
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.status, PieceStatus::Held(_))
    }

    pub(super) fn is_state(&self) -> bool {
        self.part > PieceRole::Note
    }
}

pub(super) struct WatchedSave<T> {
    pub(super) id: u64,
    pub(super) entries: Vec<PieceWrite<T>>,
    /// The look and the time at which the job was seen to begin the next save.
    pub(super) closed: Option<(u64, Duration)>,
    /// The file time at which the next save began.
    pub(super) next_began: Option<i128>,
    /// Whether the save is closed, and nothing more will be decided about it.
    pub(super) is_done: bool,
    /// Whether the job has taken an optimizer step since the save's last write.
    pub(super) has_stepped: bool,
    /// Whether the job deleted a finished piece of the save before the piece was held.
    pub(super) has_lost: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SaveEnd {
    Whole,
    /// The job finished the save, but wrote over some of it before Tender saw that. What is left is
    /// worth storing, and is no place to resume from.
    Partial,
    /// The job says that it succeeded, but seems to have crashed in this save, for this reason. All of it
    /// is stored, and it is no place to resume from.
    Doubtful(String),
    /// The save has less than the saves before it, and nothing else points to a crash. It is the
    /// job's result, and is no place to resume from.
    Unusual(String),
    /// The save was cut short, for the reason given.
    CutShort(String),
}

impl SaveEnd {
    /// The end of a last save that falls short of those before it, though the job's shell exited
    /// with 0.
    pub(super) fn of_shortfall(reason: String, job: &JobActivity) -> Self {
        if job.has_lost_program { Self::Doubtful(reason) } else { Self::Unusual(reason) }
    }

    /// Whether a piece of such a save is stored. Part of a save must not be stored over a whole one's files.
    pub fn stores(&self, piece: &Candidate) -> bool {
        match self {
            Self::Whole | Self::Doubtful(_) | Self::Unusual(_) => true,
            Self::Partial => !piece.is_overwritten(),
            Self::CutShort(_) => false,
        }
    }
}

/// The pieces of a save that have not been reported before. More may follow under the same id.
#[derive(Debug)]
pub struct Ended<T> {
    pub id: u64,
    pub fate: SaveEnd,
    /// Each piece's path and hold, in the order in which they were written.
    pub pieces: Vec<(String, T)>,
    /// When the last of the pieces was written.
    pub time: i128,
}

/// Partial saves that no whole one has followed. A job takes the highest number that it finds, so
/// until then they must not be stored.
pub(super) struct Partials<T>(pub(super) Vec<Ended<T>>);

impl<T> Partials<T> {
    /// Takes the saves that have ended, and returns those that can be reported.
    pub(super) fn sift(&mut self, mut ended: Vec<Ended<T>>, job: &JobActivity) -> Vec<Ended<T>> {
        self.0.extend(ended.extract_if(.., |save| save.fate == SaveEnd::Partial));
        let kinds = |save: &Ended<T>| {
            BTreeSet::from_iter(
                save.pieces.iter().map(|(path, _)| (shape_of(path), training_of(path))),
            )
        };
        let is_followed = |partial: &mut Ended<T>| {
            let mut later = ended.iter().filter(|save| {
                save.fate == SaveEnd::Whole && save.time > partial.time && save.id > partial.id
            });
            job.has_succeeded() || later.any(|save| !kinds(save).is_disjoint(&kinds(partial)))
        };
        let followed = Vec::from_iter(self.0.extract_if(.., is_followed));
        ended.extend(followed);
        if job.ending.is_some() {
            let fate = SaveEnd::CutShort("the job wrote over some of its save".into());
            ended.extend(self.0.drain(..).map(|save| Ended { fate: fate.clone(), ..save }));
        }
        ended
    }
}

impl<T> WatchedSave<T> {
    pub(super) fn new(id: u64, entries: Vec<PieceWrite<T>>) -> Self {
        Self {
            id,
            entries,
            closed: None,
            next_began: None,
            is_done: false,
            has_stepped: false,
            has_lost: false,
        }
    }

    pub(super) fn find(&self, key: &str) -> Option<usize> {
        self.entries.iter().position(|entry| entry.key == key)
    }

    pub(super) fn finished(&self) -> impl Iterator<Item = &PieceWrite<T>> + Clone {
        self.entries.iter().filter(|entry| !entry.is_unfinished())
    }

    pub(super) fn has_held(&self) -> bool {
        self.entries.iter().any(PieceWrite::is_held)
    }

    /// The highest role among the save's finished pieces.
    pub(super) fn part(&self) -> Option<PieceRole> {
        self.finished().map(|entry| entry.part).max()
    }

    pub(super) fn began(&self) -> Option<i128> {
        self.entries.iter().map(|entry| entry.began).min()
    }

    /// When the watcher last saw a piece of the save finished.
    pub(super) fn seen(&self) -> Duration {
        self.finished().map(|entry| entry.seen).max().unwrap_or_default()
    }

    /// Reports the pieces that are held.
    pub(super) fn publish(&mut self, fate: SaveEnd) -> Option<Ended<T>> {
        let fate = if fate == SaveEnd::Whole && self.has_lost { SaveEnd::Partial } else { fate };
        self.entries.sort_by_key(|entry| entry.time);
        let (mut pieces, mut time) = (Vec::new(), 0);
        for entry in self.entries.iter_mut().filter(|entry| entry.is_held()) {
            if let PieceStatus::Held(hold) =
                std::mem::replace(&mut entry.status, PieceStatus::Published)
            {
                pieces.push((entry.path.clone(), hold));
                time = entry.time;
            }
        }
        if pieces.is_empty() { None } else { Some(Ended { id: self.id, fate, pieces, time }) }
    }
}
