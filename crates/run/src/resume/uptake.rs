//! Whether the job opens what was restored. Most scripts resume only if they are told to, and
//! otherwise start from nothing without a word.

use std::collections::BTreeSet;
use std::path::PathBuf;

use parking_lot::Mutex;

use crate::Observer;
use crate::capture::listing::Listing;
use crate::job::probe::Probe;
use crate::series::{Kept, candidate_of};
use crate::site::Site;

/// The largest files of each checkpoint are watched, up to this many.
const FILES_MAX: usize = 256;

pub(crate) struct Uptake<'a> {
    observer: &'a dyn Observer,
    probe: &'a Probe,
    attempt: u32,
    series: BTreeSet<String>,
    /// The ref of what was restored.
    from: String,
    state: Mutex<State>,
}

enum State {
    Watching(Opens),
    /// The job has opened it, or that cannot be known.
    Settled,
    Ignored,
}

impl<'a> Uptake<'a> {
    /// Call it once Tender has finished reading the restored files, and before the job starts.
    pub(crate) fn new(
        site: &Site,
        points: &[Kept],
        from: &str,
        attempt: u32,
        probe: &'a Probe,
        observer: &'a dyn Observer,
    ) -> Self {
        let files_of = |listing: Listing| {
            let mut files: Vec<_> = listing.files().collect();
            files.sort_by_key(|file| std::cmp::Reverse(file.stamp.size));
            Vec::from_iter(
                files.into_iter().take(FILES_MAX).map(|file| listing.root.join(&file.path)),
            )
        };
        let listings =
            points.iter().filter_map(|kept| Listing::of(site, &candidate_of(&kept.record)).ok());
        let files: Vec<_> = listings.flat_map(files_of).collect();
        let state =
            Opens::of(&files).filter(|_| !files.is_empty()).map_or(State::Settled, State::Watching);
        let series = points.iter().map(|kept| kept.record.series.clone()).collect();
        Self { observer, probe, attempt, series, from: from.into(), state: Mutex::new(state) }
    }

    /// False if the job has not opened it so far.
    pub(crate) fn look(&self) -> bool {
        let mut state = self.state.lock();
        if let State::Watching(opens) = &mut *state
            && (opens.has_been_read() || self.probe.has_restored())
        {
            *state = State::Settled;
        }
        matches!(*state, State::Settled)
    }

    /// A job that saves a successor without having opened it has begun a lineage of its own.
    /// `was_open` is what [`Self::look`] said before Tender read the successor.
    pub(crate) fn lineage_after_saving(&self, series: &str, was_open: bool) -> Option<u32> {
        if !was_open && self.series.contains(series) {
            self.warn("saved a new checkpoint");
        }
        matches!(*self.state.lock(), State::Ignored).then_some(self.attempt)
    }

    /// Call it once the job has succeeded.
    pub(crate) fn conclude(&self) {
        if !self.look() {
            self.warn("finished");
        }
    }

    fn warn(&self, what: &str) {
        if !matches!(std::mem::replace(&mut *self.state.lock(), State::Ignored), State::Ignored) {
            self.observer.warn(&format!(
                "THE JOB DID NOT RESUME: it {what} and never opened the restored {0}; make the script resume from its output folder, then launch with --from {0}",
                self.from
            ));
        }
    }
}

/// The kernel's record of who opens some files, whatever their language.
#[cfg(target_os = "linux")]
struct Opens {
    queue: std::os::fd::OwnedFd,
    /// By watch.
    opened: BTreeSet<i32>,
    /// Once the job has begun to write over them, later opens are its own or Tender's, and show nothing.
    is_overwritten: bool,
}

#[cfg(target_os = "linux")]
impl Opens {
    fn of(files: &[PathBuf]) -> Option<Self> {
        use rustix::fs::inotify::{CreateFlags, WatchFlags, add_watch, init};
        let queue = init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        let kinds =
            WatchFlags::OPEN | WatchFlags::ACCESS | WatchFlags::CLOSE_NOWRITE | WatchFlags::MODIFY;
        files.iter().try_for_each(|file| add_watch(&queue, file, kinds).map(drop)).ok()?;
        Some(Self { queue, opened: BTreeSet::new(), is_overwritten: false })
    }

    fn has_been_read(&mut self) -> bool {
        use rustix::fs::inotify::{ReadFlags, Reader};
        let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
        let mut reader = Reader::new(&self.queue, &mut buffer);
        while let Ok(event) = reader.next() {
            match event.events() {
                _ if self.is_overwritten => {}
                kind if kind.contains(ReadFlags::MODIFY) => {
                    self.opened.remove(&event.wd());
                    self.is_overwritten = true;
                }
                kind if kind.contains(ReadFlags::OPEN) => _ = self.opened.insert(event.wd()),
                kind if kind.intersects(ReadFlags::ACCESS | ReadFlags::CLOSE_NOWRITE) => {
                    return true;
                }
                _ => {}
            }
        }
        // A mapped file is read without events, and stays open.
        !self.opened.is_empty()
    }
}

#[cfg(not(target_os = "linux"))]
struct Opens;

#[cfg(not(target_os = "linux"))]
impl Opens {
    fn of(_: &[PathBuf]) -> Option<Self> {
        None
    }

    fn has_been_read(&mut self) -> bool {
        true
    }
}
