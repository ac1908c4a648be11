//! Hints that something in the output folder has changed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;

use notify::event::EventKindMask;
use notify::{RecommendedWatcher, RecursiveMode, Watcher as _};
use tender_saves::Ending;

/// Folders beyond this many are only polled: the kernel's watches are shared.
const WATCHES_MAX: usize = 2000;

pub(crate) enum Hint {
    Changed(PathBuf),
    /// The job has ended: how, and whether a signal ended it.
    JobEnded(Ending, bool),
}

/// The kernel's file events, where it has them.
pub(crate) struct Events {
    source: Option<RecommendedWatcher>,
    watched: BTreeSet<PathBuf>,
}

impl Events {
    pub(crate) fn new(out: &Path, hints: Sender<Hint>) -> Self {
        let send = move |event: notify::Result<notify::Event>| {
            event
                .into_iter()
                .flat_map(|event| event.paths)
                .for_each(|path| drop(hints.send(Hint::Changed(path))))
        };
        let kinds =
            EventKindMask::CREATE | EventKindMask::MODIFY_NAME | EventKindMask::ACCESS_CLOSE;
        let source =
            RecommendedWatcher::new(send, notify::Config::default().with_event_kinds(kinds)).ok();
        let mut events = Self { source, watched: BTreeSet::new() };
        events.watch(out);
        events
    }

    pub(crate) fn watch(&mut self, folder: &Path) {
        if self.watched.len() >= WATCHES_MAX {
            return;
        }
        if let Some(source) = &mut self.source
            && source.watch(folder, RecursiveMode::NonRecursive).is_ok()
        {
            self.watched.insert(folder.into());
        }
    }

    /// Forgets a deleted folder, whose watch the kernel has already dropped.
    pub(crate) fn forget(&mut self, folder: &Path) {
        self.watched.remove(folder);
    }
}
