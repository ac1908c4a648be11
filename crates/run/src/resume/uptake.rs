//! Whether the job opens what was restored. Most scripts resume only if they are told to, and
//! otherwise start from nothing without a word. Others fail to load it, and start again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use parking_lot::Mutex;
use tender_checkpoints::{Kept, Listing, Site, candidate_of};
use tender_layouts::{Candidate, Facts, training_of};

use super::lazy::Lazy;
use super::prepare::Resumed;
use crate::job::probe::Probe;
use crate::observer::Observer;

/// The largest files of each checkpoint are watched, up to this many.
const FILES_MAX: usize = 256;

pub(crate) struct Uptake<'a> {
    observer: &'a dyn Observer,
    probe: &'a Probe,
    lazy: Option<&'a Lazy>,
    attempt: u32,
    /// By series and training, the restored checkpoints that have had no successor yet.
    points: Mutex<BTreeMap<(String, String), Kept>>,
    /// The ref of what was restored.
    from: String,
    state: Mutex<UptakeState>,
}

enum UptakeState {
    Watching(Opens),
    /// The job has opened what was restored, or that cannot be known.
    Settled,
    /// The job has not gone on from what was restored.
    Ignored,
}

impl<'a> Uptake<'a> {
    /// Starts watching. Call it once Tender has finished reading the restored files, and before the
    /// job starts.
    pub(crate) fn new(
        site: &Site,
        resumed: &'a Resumed,
        watches_opens: bool,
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
        let listings = resumed
            .points
            .iter()
            .filter_map(|kept| Listing::of(site, &candidate_of(&kept.record)).ok());
        let mut files: Vec<_> = listings.flat_map(files_of).collect();
        let is_watched = watches_opens && !files.is_empty();
        let saved = resumed.files.iter().take(FILES_MAX).map(|file| site.out.join(file));
        files.extend(saved.filter(|file| file.is_file()));
        let state = if is_watched {
            Opens::of(&files).map_or(UptakeState::Settled, UptakeState::Watching)
        } else {
            UptakeState::Settled
        };
        let by_kind = |kept: &Kept| (kind_of(&candidate_of(&kept.record)), kept.clone());
        let points = Mutex::new(resumed.points.iter().map(by_kind).collect());
        Self {
            observer,
            probe,
            lazy: resumed.lazy.as_ref(),
            attempt,
            points,
            from: from.into(),
            state: Mutex::new(state),
        }
    }

    /// Whether the job has opened what was restored. Also true if that cannot be known.
    pub(crate) fn look(&self) -> bool {
        let mut state = self.state.lock();
        if let UptakeState::Watching(opens) = &mut *state
            && (opens.has_been_read()
                || self.probe.has_restored()
                || self.lazy.is_some_and(|lazy| lazy.files.has_been_opened()))
        {
            *state = UptakeState::Settled;
        }
        matches!(*state, UptakeState::Settled)
    }

    /// The job's new lineage, if it has begun one by saving a successor without opening what was
    /// restored, or at an earlier step. `was_open` is what [`Self::look`] said before Tender read
    /// the successor.
    pub(crate) fn lineage_after_saving(
        &self,
        new: &Candidate,
        facts: Option<&Facts>,
        was_open: bool,
    ) -> Option<u32> {
        if let Some(Kept { version, record, .. }) = self.points.lock().remove(&kind_of(new)) {
            let steps = version.step.zip(facts.and_then(|facts| facts.step));
            let goes_back = |(old, step): &(u64, u64)| {
                tender_saves::goes_back((&candidate_of(&record), *old), (new, *step))
            };
            if !was_open {
                self.warn("it saved a new checkpoint and never opened the restored");
            } else if let Some((old, step)) = steps.filter(goes_back) {
                self.warn(&format!(
                    "it went back from step {old} to step {step}, after it was given"
                ));
            }
        }
        if matches!(*self.state.lock(), UptakeState::Ignored) { Some(self.attempt) } else { None }
    }

    /// Warns if the job never opened what was restored. Call it once the job has succeeded.
    pub(crate) fn conclude(&self) {
        if !self.look() {
            self.warn("it finished and never opened the restored");
        }
    }

    fn warn(&self, what: &str) {
        if !matches!(
            std::mem::replace(&mut *self.state.lock(), UptakeState::Ignored),
            UptakeState::Ignored
        ) {
            self.observer.warn(&format!(
                "THE JOB DID NOT RESUME: {what} {0}; make the script resume from its output folder, then launch with --from {0}",
                self.from
            ));
        }
    }
}

fn kind_of(candidate: &Candidate) -> (String, String) {
    (candidate.series(), training_of(&candidate.path))
}

/// The kernel's record of who opens some files, whatever their language.
#[cfg(target_os = "linux")]
struct Opens {
    queue: std::os::fd::OwnedFd,
    /// The files that have been opened, by inotify watch descriptor.
    opened: BTreeSet<i32>,
    /// The files that were opened to write and left as they were, as a deferred save does before it
    /// opens one to ask who else has.
    touched: BTreeSet<i32>,
    /// Whether the job has begun to write over the files. Later opens are its own or Tender's, and
    /// show nothing.
    is_overwritten: bool,
}

#[cfg(target_os = "linux")]
impl Opens {
    fn of(files: &[PathBuf]) -> Option<Self> {
        use rustix::fs::inotify::{CreateFlags, WatchFlags, add_watch, init};
        let queue = init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
        let kinds = WatchFlags::OPEN | WatchFlags::ACCESS | WatchFlags::CLOSE | WatchFlags::MODIFY;
        files.iter().try_for_each(|file| add_watch(&queue, file, kinds).map(drop)).ok()?;
        Some(Self {
            queue,
            opened: BTreeSet::new(),
            touched: BTreeSet::new(),
            is_overwritten: false,
        })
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
                kind if kind.contains(ReadFlags::ACCESS) => return true,
                kind if kind.contains(ReadFlags::CLOSE_WRITE) => {
                    self.opened.remove(&event.wd());
                    self.touched.insert(event.wd());
                }
                _ if self.touched.contains(&event.wd()) => {}
                kind if kind.contains(ReadFlags::OPEN) => _ = self.opened.insert(event.wd()),
                kind if kind.contains(ReadFlags::CLOSE_NOWRITE) => return true,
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs::{self, File};

    use super::*;

    #[test]
    fn a_file_that_was_opened_to_write_and_left_alone_counts_only_once_it_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("last.pt");
        fs::write(&path, "weights").unwrap();
        let mut opens = Opens::of(std::slice::from_ref(&path)).unwrap();
        File::options().append(true).open(&path).unwrap();
        File::open(&path).unwrap();
        assert!(!opens.has_been_read());
        fs::read(&path).unwrap();
        assert!(opens.has_been_read());
    }
}
