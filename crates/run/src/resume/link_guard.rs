//! Watching a resumed job for a process that cannot follow the links to its shards.
//!
//! A job gets links only if it ran beside Tender when it saved. Its script may since have changed,
//! and now start a container or change the user. The links are broken there, and DeepSpeed then
//! trains on without its optimizer state. So the guard pauses the job, puts real files in the
//! links' places, and lets it go on. A trainer takes seconds to start, so the guard is first.
//! A process that cannot be paused finds an empty file or a whole one, and never a broken link.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tender_checkpoints::numbered_entries;
use tender_mount::{MountTable, OnDemand};

use crate::job::pause::Pause;
use crate::job::probe::Probe;
use crate::job::processes::{name_of, resident_kib, user_of};
use crate::job::whereabouts::{CONTAINER_CLIENTS, job};
use crate::observer::Observer;

const PAUSE_MIN: Duration = Duration::from_millis(20);
/// The pause between looks is this many times a look's length, on a machine with many processes.
const IDLENESS: u32 = 10;
/// Looks are this many times rarer once something has read the checkpoint from here.
const CALM: u32 = 10;
/// A smaller process is no trainer unless it is Python, so `sudo nvidia-smi` costs no download.
const TRAINER_KIB_MIN: u64 = 64 << 10;

pub(crate) struct LinkGuard<'a> {
    files: &'a OnDemand,
    out: PathBuf,
    own_mounts: Option<MountTable>,
    own_user: Option<u32>,
    /// The machine's processes before the job started.
    earlier: BTreeSet<u32>,
    has_saved: AtomicBool,
    is_signalled: AtomicBool,
    has_ended: AtomicBool,
}

impl<'a> LinkGuard<'a> {
    /// Makes a guard. Call it before the job starts.
    pub(crate) fn new(files: &'a OnDemand, out: &Path) -> Self {
        Self {
            files,
            out: out.canonicalize().unwrap_or(out.into()),
            own_mounts: MountTable::of("self"),
            own_user: user_of("self"),
            earlier: numbered_entries("/proc").collect(),
            has_saved: false.into(),
            is_signalled: false.into(),
            has_ended: false.into(),
        }
    }

    /// Records that the job has saved, and so has finished loading.
    pub(crate) fn note_save(&self) {
        self.has_saved.store(true, Relaxed);
    }

    /// Records a signal. A paused job could not act on it, so it goes on while the rest is fetched.
    pub(crate) fn note_signal(&self) {
        self.is_signalled.store(true, Relaxed);
    }

    pub(crate) fn note_end(&self) {
        self.has_ended.store(true, Relaxed);
    }

    /// Watches until the job has saved or ended, or has been given real files.
    pub(crate) fn watch(&self, probe: &Probe, observer: &dyn Observer) {
        let mut is_read = false;
        while !self.has_ended.load(Relaxed) && !self.has_saved.load(Relaxed) {
            let (began, job) = (Instant::now(), job());
            is_read = is_read || self.files.has_been_opened() || probe.has_restored();
            // A container itself is hidden where `/proc` shows only a user's own processes.
            let is_client = |id: &u32| CONTAINER_CLIENTS.contains(&name_of(*id).as_str());
            // A client may be there for something else, so it alone never leaves a shard empty.
            let may_start_container = !is_read && job.iter().any(is_client) && self.has_room();
            if may_start_container || !self.outsiders(&job).is_empty() {
                return self.give_real_files(observer);
            }
            let pause = PAUSE_MIN.max(began.elapsed() * IDLENESS);
            std::thread::sleep(if is_read { pause * CALM } else { pause });
        }
    }

    fn has_room(&self) -> bool {
        tender_pool::free_bytes(&self.out).map_or(true, |free| free >= self.files.linked_bytes())
    }

    /// The processes that may load the checkpoint, and cannot follow its links.
    fn outsiders(&self, job: &[u32]) -> Vec<u32> {
        let is_outsider = |id: &u32| {
            let (name, process) = (name_of(*id), id.to_string());
            if !name.starts_with("python") && resident_kib(&process) < Some(TRAINER_KIB_MIN) {
                return false;
            }
            let mount = self.files.mount_point();
            let as_seen = Path::new("/proc")
                .join(&process)
                .join("root")
                .join(mount.strip_prefix("/").unwrap_or(mount));
            let device = |path: &Path| fs::metadata(path).ok().map(|found| found.dev());
            if user_of(&process) == self.own_user && device(&as_seen) == device(mount) {
                return false;
            }
            // A process that has ended has no table. A container that a daemon has started is no descendant.
            self.own_mounts
                .as_ref()
                .zip(MountTable::of(&process))
                .is_some_and(|(own, theirs)| job.contains(id) || own.lends_to(&theirs, &self.out))
        };
        numbered_entries("/proc")
            .filter(|id| !self.earlier.contains(id))
            .filter(is_outsider)
            .collect()
    }

    fn give_real_files(&self, observer: &dyn Observer) {
        self.is_signalled.store(false, Relaxed);
        let mut pause = Some(Pause::new());
        let mut hold_job = || {
            pause.take_if(|_| self.is_signalled.load(Relaxed));
            if let Some(pause) = &mut pause {
                let job = job();
                job.iter().chain(&self.outsiders(&job)).for_each(|id| pause.add(*id));
            }
        };
        hold_job();
        let fetched = std::thread::scope(|scope| {
            let fetching = scope.spawn(|| self.fetch(observer));
            while !fetching.is_finished() {
                std::thread::sleep(PAUSE_MIN);
                hold_job();
            }
            fetching
                .join()
                .unwrap_or_else(|_| Err(io::Error::other("fetching them ended in a panic")))
        });
        if let Err(error) = fetched
            && !self.has_ended.load(Relaxed)
        {
            observer.warn(&format!(
                "some shards are empty here, and the job will fail if it reads one: {error}"
            ));
        }
    }

    fn fetch(&self, observer: &dyn Observer) -> io::Result<()> {
        let stand_ins = self.files.replace_links()?;
        if !self.has_room() {
            return Err(io::Error::other(
                "it now runs in a container or as another user, and the disk has no room for them all",
            ));
        }
        observer.note(&format!(
            "the job now runs in a container or as another user, so it waits while {} shards are fetched",
            stand_ins.len()
        ));
        stand_ins.iter().try_for_each(|stand_in| stand_in.fill(&self.has_ended))
    }
}
