//! Watching a resumed job for a process that cannot follow the links to its shards.
//!
//! A job gets links only if it ran beside Tender when it saved. Its script may since have changed,
//! and now start a container or change the user. The links are broken there, and DeepSpeed then
//! trains on without its optimizer state. So the guard pauses such a process, puts real files in
//! the links' places, and lets it go on. A trainer takes seconds to start, so the guard is first.
//! A process that cannot be paused finds an empty file or a whole one, and never a broken link.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tender_checkpoints::numbered_entries;
use tender_mount::{MountTable, OnDemand, StandIn};

use crate::job::probe::Probe;
use crate::job::processes::{descendants, name_of, user_of};
use crate::observer::Observer;

const PAUSE_MIN: Duration = Duration::from_millis(20);
/// The pause between looks is this many times a look's length, on a machine with many processes.
const IDLENESS: u32 = 10;
/// Their containers are hidden where `/proc` shows only a user's own processes.
const CONTAINER_CLIENTS: [&str; 3] = ["docker", "podman", "nerdctl"];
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
    is_cancelled: AtomicBool,
}

impl<'a> LinkGuard<'a> {
    /// Call it before the job starts.
    pub(crate) fn new(files: &'a OnDemand, out: &Path) -> Self {
        Self {
            files,
            out: out.canonicalize().unwrap_or(out.into()),
            own_mounts: MountTable::of("self"),
            own_user: user_of("self"),
            earlier: numbered_entries("/proc").collect(),
            has_saved: false.into(),
            is_cancelled: false.into(),
        }
    }

    /// A job that saves has finished loading.
    pub(crate) fn note_save(&self) {
        self.has_saved.store(true, Relaxed);
    }

    /// Call it when the job ends or gets a signal, which a paused process could not act on.
    pub(crate) fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Returns once the job has loaded its checkpoint, or has been given real files.
    pub(crate) fn watch(&self, probe: &Probe, observer: &dyn Observer) {
        while !self.is_cancelled.load(Relaxed) && !self.has_saved.load(Relaxed) {
            let began = Instant::now();
            if !self.outsiders().is_empty() {
                return self.give_real_files(observer);
            }
            if self.files.has_been_opened() || probe.has_restored() {
                return;
            }
            std::thread::sleep(PAUSE_MIN.max(began.elapsed() * IDLENESS));
        }
    }

    /// The processes that may load the checkpoint, and cannot follow its links.
    fn outsiders(&self) -> Vec<u32> {
        let job = BTreeSet::from_iter(descendants().into_iter().map(|process| process.id));
        let is_outsider = |id: &u32| {
            let (name, process) = (name_of(*id), id.to_string());
            if job.contains(id) && CONTAINER_CLIENTS.contains(&name.as_str()) {
                return true;
            }
            if !name.starts_with("python") && resident_kib(*id) < Some(TRAINER_KIB_MIN) {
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
        let mut paused = BTreeSet::new();
        let mut pause_outsiders = || {
            let ids = self.outsiders().into_iter();
            paused.extend(ids.filter(|id| signal(*id, Signal::STOP).is_ok()));
        };
        pause_outsiders();
        let fetched = std::thread::scope(|scope| {
            let fetching = scope.spawn(|| self.fetch(observer));
            while !fetching.is_finished() {
                std::thread::sleep(PAUSE_MIN);
                pause_outsiders();
            }
            fetching.join().unwrap_or_else(|_| Err(io::Error::other("Tender has a bug")))
        });
        if let Err(error) = fetched
            && !self.is_cancelled.load(Relaxed)
        {
            observer.warn(&format!(
                "some shards are empty here, and the job will fail if it reads one: {error}"
            ));
        }
        paused.into_iter().for_each(|id| _ = signal(id, Signal::CONT));
    }

    fn fetch(&self, observer: &dyn Observer) -> io::Result<()> {
        let stand_ins = self.files.replace_links()?;
        observer.note(&format!(
            "the job now runs in a container or as another user, so it waits while {} shards are fetched",
            stand_ins.len()
        ));
        let bytes: u64 = stand_ins.iter().map(StandIn::size).sum();
        if tender_pool::free_bytes(&self.out).is_ok_and(|free| free < bytes) {
            return Err(io::Error::other("the disk has no room for them"));
        }
        stand_ins.iter().try_for_each(|stand_in| stand_in.fill(&self.is_cancelled))
    }
}

fn signal(id: u32, signal: Signal) -> io::Result<()> {
    Ok(kill_process(Pid::from_raw(id as i32).ok_or(io::ErrorKind::NotFound)?, signal)?)
}

fn resident_kib(id: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    let amount = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    amount.split_whitespace().next()?.parse().ok()
}
