//! The spool: captured saves on this machine that are not stored yet.
//!
//! One folder serves one run in one output folder, and whoever holds its lock works on it.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tender_codec::Hash;
use tender_layouts::Layouts;
use tender_pool::{Deltas, LeaseId, Name, PathContext, Pool, Report, Result, remove_tree};
use tender_storage::create_private_folder;

use super::held::HeldCheckpoint;
use crate::job::processes::Process;
use crate::json::{read_json, write_json};
use crate::nodes::seat::Seat;

const RECORD: &str = "run.json";
const CAPTURES: &str = "captures";

pub(crate) struct Spool {
    pub(crate) folder: PathBuf,
    _lock: File,
}

/// The attempt that a spool belongs to.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) pool: String,
    pub(crate) location: String,
    pub(crate) run: Name,
    pub(crate) attempt: u32,
    pub(crate) lineage: u32,
    pub(crate) lease: LeaseId,
    /// This node's place among several nodes.
    pub(crate) seat: Option<Seat>,
    pub(crate) layouts: Layouts,
    pub(crate) deltas: Deltas,
    /// The output folder's path, as bytes, since a path need not be text.
    pub(crate) out: Vec<u8>,
    pub(crate) job: Option<Process>,
    /// How long the restore took.
    pub(crate) restore_micros: u64,
    /// The attempt's report, written when the job ends.
    pub(crate) report: Option<Report>,
    /// If the run has been renamed, the entry as of which `run` is its name.
    #[serde(default)]
    pub(crate) named_in: u64,
}

impl Record {
    pub(crate) fn run_now(&self, state: &tender_pool::State) -> Name {
        state.name_now(&self.run, self.named_in.max(self.lease.0))
    }

    pub(crate) fn inputs(&self, state: &tender_pool::State) -> Vec<tender_pool::Input> {
        let attempt = state.runs.get(&self.run).and_then(|run| run.attempts.get(&self.attempt));
        attempt.map(|attempt| attempt.inputs.clone()).unwrap_or_default()
    }

    /// The folders of `--data`.
    pub(crate) fn data_folders(&self, state: &tender_pool::State) -> Vec<PathBuf> {
        let attempt = state.runs.get(&self.run).and_then(|run| run.attempts.get(&self.attempt));
        let foreign = attempt.iter().flat_map(|own| &own.foreign_inputs).map(|other| &other.input);
        let inputs = attempt.iter().flat_map(|own| &own.inputs).chain(foreign);
        inputs.map(|input| input.path.clone().into()).collect()
    }

    pub(crate) fn out(&self) -> PathBuf {
        OsString::from_vec(self.out.clone()).into()
    }
}

impl Spool {
    pub(crate) fn place(spools: &Path, pool: &Pool, run: &Name, out: &Path, node: u32) -> PathBuf {
        let (id, location) = (pool.state().pool.clone(), pool.location().to_string());
        let parts = [
            id.as_bytes(),
            location.as_bytes(),
            run.as_str().as_bytes(),
            out.as_os_str().as_bytes(),
            // Nodes may share a home folder.
            &node.to_le_bytes(),
        ];
        spools.join(format!("{:.16}", Hash::of_parts(&parts)))
    }

    /// Locks the spool in a folder. `None` if another process has it.
    pub(crate) fn lock(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join("lock");
        loop {
            create_private_folder(folder).at(folder)?;
            let lock = File::options().append(true).create(true).open(&path).at(&path)?;
            // A file system without locks is no reason to refuse.
            if let Err(TryLockError::WouldBlock) = lock.try_lock() {
                return Ok(None);
            }
            // The lock file's last holder may have removed it meanwhile.
            if fs::metadata(&path)
                .is_ok_and(|named| lock.metadata().is_ok_and(|held| held.ino() == named.ino()))
            {
                return Ok(Some(Self { folder: folder.into(), _lock: lock }));
            }
        }
    }

    /// Creates the folder of captures. Hard links cannot cross mounts, even of one file system, so
    /// the captures go beside the output folder if that is on its mount and the spool is not.
    pub(crate) fn prepare(&self, out: &Path) -> Result<()> {
        let captures = self.captures();
        let mut name = OsString::from(".");
        name.extend([self.folder.file_name().unwrap_or_default(), ".tender-spool".as_ref()]);
        let beside = out.with_file_name(name);
        let is_better = mount_of(&self.folder) != mount_of(out)
            && out.parent().and_then(mount_of) == mount_of(out);
        if is_better && create_private_folder(&beside).is_ok() {
            std::os::unix::fs::symlink(&beside, &captures).at(&captures)
        } else {
            fs::create_dir_all(&captures).at(&captures)
        }
    }

    /// Whether the spool's captures are on a disk that this machine does not have, as when homes
    /// are shared.
    pub(crate) fn is_elsewhere(&self) -> bool {
        self.captures().is_symlink() && !self.captures().exists()
    }

    pub(crate) fn captures(&self) -> PathBuf {
        self.folder.join(CAPTURES)
    }

    /// The folder for copies that are needed only while they are being stored.
    pub(crate) fn scratch(&self) -> PathBuf {
        self.captures().join("scratch")
    }

    pub(crate) fn record(&self) -> Option<Record> {
        record_in(&self.folder)
    }

    /// Returns the spool's record, having given it and the captures their run's present name.
    /// Another run may have the old one.
    pub(crate) fn renamed_record(&self, state: &tender_pool::State) -> Result<Option<Record>> {
        let Some(mut record) = self.record() else { return Ok(None) };
        let (old, new) = (record.run.clone(), record.run_now(state));
        if old == new || record.pool != state.pool {
            return Ok(Some(record));
        }
        for mut held in self.held().into_iter().filter(|held| held.capture.run == old) {
            held.name = state.name_now(&held.name, record.named_in.max(record.lease.0));
            held.capture.run = new.clone();
            held.seal();
        }
        record.report.iter_mut().for_each(|report| report.run = new.clone());
        (record.run, record.named_in) = (new, state.head);
        self.write_record(&record).map(|()| Some(record))
    }

    pub(crate) fn write_record(&self, record: &Record) -> Result<()> {
        write_json(&self.folder.join(RECORD), record)
    }

    /// The captures in the spool, oldest first.
    pub(crate) fn held(&self) -> Vec<HeldCheckpoint> {
        held_in(&self.folder)
    }

    /// Removes everything but the lock.
    pub(crate) fn clear(&self) -> Result<()> {
        let beside = fs::read_link(self.captures()).ok();
        let inside =
            fs::read_dir(&self.folder).at(&self.folder)?.flatten().map(|entry| entry.path());
        let mut doomed = beside.into_iter().chain(inside.filter(|path| !path.ends_with("lock")));
        doomed.try_for_each(|path| remove_tree(&path).at(&path))
    }

    pub(crate) fn remove(self) {
        let _ = self.clear().map(|()| remove_tree(&self.folder));
    }
}

/// The device, and the mount where the kernel tells those apart.
fn mount_of(path: &Path) -> Option<(u64, u64)> {
    #[cfg(target_os = "linux")]
    let mount = {
        use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
        statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).map_or(0, |found| found.stx_mnt_id)
    };
    #[cfg(not(target_os = "linux"))]
    let mount = 0;
    Some((fs::metadata(path).ok()?.dev(), mount))
}

pub(super) fn record_in(spool: &Path) -> Option<Record> {
    read_json(&spool.join(RECORD))
}

fn held_in(spool: &Path) -> Vec<HeldCheckpoint> {
    let folders = fs::read_dir(spool.join(CAPTURES))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let mut held: Vec<_> = folders.filter_map(HeldCheckpoint::read).collect();
    held.sort_by_key(|held| (held.order, held.capture.number));
    held
}

/// What one spool holds.
#[derive(Debug, Clone, Serialize)]
pub struct Spooled {
    #[serde(skip)]
    pub(crate) folder: PathBuf,
    pub pool: String,
    pub run: Name,
    pub attempt: u32,
    /// Whether the spool's job is alive.
    pub running: bool,
    /// The checkpoints that wait, oldest first.
    pub waiting: Vec<String>,
    pub bytes: u64,
}

/// Every spool on this machine, oldest attempt first. It takes no lock.
pub fn spooled(spools: &Path) -> Vec<Spooled> {
    let describe = |folder: PathBuf| {
        let (record, held): (Record, _) = (record_in(&folder)?, held_in(&folder));
        Some(Spooled {
            folder,
            pool: record.location,
            run: record.run,
            attempt: record.attempt,
            running: record.job.is_some_and(|job| job.is_alive()),
            waiting: held.iter().map(HeldCheckpoint::label).collect(),
            bytes: held.iter().map(HeldCheckpoint::bytes).sum(),
        })
    };
    let mut found: Vec<_> = fs::read_dir(spools)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| describe(entry.path()))
        .collect();
    found.sort_by_key(|spool| (spool.run.clone(), spool.attempt));
    found
}
