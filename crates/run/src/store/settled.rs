//! Which files of the output are parts of saves, and which writes of those belong to a finished one.
//! The watcher keeps it, and whoever stores the output reads it.

use std::collections::BTreeMap;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;
use tender_pool::Stamp;

use crate::capture::places::FIRST_OUTPUT;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum FileState {
    /// The file is not part of a save, and is stored as it is found.
    Live,
    /// The file may be stored only as it was with this stamp, and from this capture of the output
    /// on. With 0 there, it was in the folder before the job.
    Saved { stamp: Option<Stamp>, output: u32 },
    /// The job seems to have crashed as it wrote the file, whatever its status says. The last good
    /// copy stands.
    CutShort,
    /// The job deleted the file at this time.
    Gone(Instant),
}

#[derive(Debug, Clone, Default)]
pub(crate) struct OutputView {
    /// The state of each file, by path.
    pub(crate) files: BTreeMap<String, FileState>,
    /// A file that is not in `files` and was written after this may not have been seen yet.
    pub(crate) seen_until: Option<SystemTime>,
    /// Whether a watcher has kept this view up to date.
    pub(crate) is_watched: bool,
    /// A counter that goes up whenever more may be stored.
    pub(crate) changes: u64,
    last_output: u32,
}

pub(crate) struct Settled(Mutex<OutputView>);

impl Settled {
    /// `last_output` is the highest capture of the output that the attempt has made.
    pub(crate) fn new(last_output: Option<u32>) -> Self {
        Self(Mutex::new(OutputView {
            last_output: last_output.unwrap_or(FIRST_OUTPUT),
            ..OutputView::default()
        }))
    }

    pub(crate) fn view(&self) -> OutputView {
        self.0.lock().clone()
    }

    pub(crate) fn last_output(&self) -> u32 {
        self.0.lock().last_output
    }

    pub(crate) fn next_output(&self) -> u32 {
        let mut view = self.0.lock();
        view.last_output += 1;
        view.last_output
    }

    pub(crate) fn set(&self, path: &str, standing: FileState) {
        let mut view = self.0.lock();
        let has_changed = view.files.insert(path.into(), standing) != Some(standing);
        view.changes += u64::from(has_changed);
    }

    pub(crate) fn inherit(&self, path: &str, stamp: Option<Stamp>) {
        self.0.lock().files.entry(path.into()).or_insert(FileState::Saved { stamp, output: 0 });
    }

    /// Records that a file has been written again, and that write's save has not ended.
    pub(crate) fn unsettle(&self, path: &str) {
        let mut view = self.0.lock();
        if !matches!(view.files.get(path), Some(FileState::Saved { .. })) {
            view.files.insert(path.into(), FileState::Saved { stamp: None, output: FIRST_OUTPUT });
        }
    }

    /// Forgets a file that has turned out to be a checkpoint.
    pub(crate) fn forget_one(&self, path: &str) {
        self.0.lock().files.remove(path);
    }

    /// Forgets the files that have turned out to be parts of a checkpoint.
    pub(crate) fn forget_all(&self, is_it: impl Fn(&str) -> bool) {
        self.0.lock().files.retain(|path, _| !is_it(path));
    }

    pub(crate) fn note_gone(&self, path: &str) {
        let mut view = self.0.lock();
        match view.files.get_mut(path) {
            Some(standing @ FileState::Saved { .. }) => *standing = FileState::Gone(Instant::now()),
            _ => _ = view.files.remove(path),
        }
    }

    /// Records when a look at the whole folder began. With `None`, the job has ended and all that
    /// it wrote has been seen.
    pub(crate) fn note_full_look(&self, began: Option<SystemTime>) {
        let mut view = self.0.lock();
        (view.seen_until, view.is_watched) = (began, true);
    }
}
