//! The spool's record of deferred files that are not written yet, or not on the disk yet.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tender_checkpoints::nanos_of;
use tender_pool::{Mtime, Stamp};

use crate::observer::Observer;

/// A writer that has died is replaced within this time, or never.
const REPLACING: Duration = Duration::from_secs(1);

/// The folder of marks. Each mark is an empty file, whose name is numbers.
#[derive(Clone)]
pub(crate) struct Marks {
    pub(super) folder: PathBuf,
}

impl Marks {
    pub(crate) fn in_spool(spool: &Path) -> Self {
        Self { folder: spool.join("deferred") }
    }

    /// The folder of unwritten files' marks, each named by the arena, the file's inode and its
    /// time.
    pub(super) fn unwritten_folder(&self) -> PathBuf {
        self.folder.join("unwritten")
    }

    /// The folder of unsynced files' marks, each named by the boot, the file's inode, its time and
    /// its CRC.
    pub(super) fn unsynced_folder(&self) -> PathBuf {
        self.folder.join("unsynced")
    }

    /// The folder that a mark moves to from `unwritten` if the disk fails its file.
    pub(super) fn failed_folder(&self) -> PathBuf {
        self.folder.join("failed")
    }

    /// The folder that has a link to each hidden name that a job may have given a file.
    fn drafts_folder(&self) -> PathBuf {
        self.folder.join("drafts")
    }

    pub(super) fn create(&self) -> io::Result<()> {
        [Self::unwritten_folder, Self::unsynced_folder, Self::failed_folder, Self::drafts_folder]
            .iter()
            .try_for_each(|folder| fs::create_dir_all(folder(self)))
    }

    /// Opens the lock file, on which every writer holds a shared lock.
    pub(super) fn lock(&self) -> io::Result<File> {
        File::options().read(true).append(true).create(true).open(self.folder.join("lock"))
    }

    /// By inode, the time that each unwritten file is to end with.
    pub(crate) fn unwritten(&self) -> BTreeMap<u64, Mtime> {
        let marks = numbered(&self.unwritten_folder()).into_iter();
        marks.map(|(_, [_, inode, nanos])| (inode, time_of(nanos))).collect()
    }

    /// The inode and the time of each file that is cut short because the disk failed it.
    pub(crate) fn failed(&self) -> BTreeSet<(u64, i128)> {
        let marks = numbered(&self.failed_folder()).into_iter();
        marks.map(|(_, [_, inode, nanos])| (inode, nanos.into())).collect()
    }

    /// Removes the marks of an arena whose queue has ended. Its job may have died between a mark
    /// and its order.
    pub(super) fn forget(&self, arena: u64) {
        for (path, [own, _, _]) in numbered(&self.unwritten_folder()) {
            if own == arena {
                let _ = fs::remove_file(path);
            }
        }
    }

    /// Waits for the writers of a job that has ended. Returns when no file is unwritten, or no
    /// writer is left.
    pub(crate) fn settle(&self) {
        for link in fs::read_dir(self.drafts_folder()).into_iter().flatten().flatten() {
            let hidden = fs::read_link(link.path()).unwrap_or_default();
            if hidden.file_name() == Some(&link.file_name()) {
                let _ = fs::remove_file(hidden);
            }
        }
        let mut seen_alive = Instant::now();
        while !self.unwritten().is_empty() && seen_alive.elapsed() < REPLACING {
            if self
                .lock()
                .is_ok_and(|lock| matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)))
            {
                seen_alive = Instant::now();
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Cuts short the files that a power cut has torn, as a plain save would have been. A disk
    /// takes a file's pages in any order, so its index may be there without its tensors.
    pub(crate) fn expose_torn_files(&self, roots: &[&Path], observer: &dyn Observer) {
        let marks = numbered(&self.unsynced_folder()).into_iter().map(|(_, numbers)| numbers);
        let doubted = BTreeMap::from_iter(
            marks
                .filter(|[own, _, _, _]| *own != boot())
                .map(|[_, inode, nanos, crc]| ((inode, nanos), crc)),
        );
        let mut paths = Vec::from_iter(roots.iter().map(PathBuf::from));
        let mut folders = BTreeSet::new();
        while let Some(path) = paths.pop().filter(|_| !doubted.is_empty()) {
            let Ok(found) = fs::metadata(&path) else { continue };
            let nanos = nanos_of(Stamp::of(&found).modified) as u64;
            if found.is_dir() && folders.insert((found.dev(), found.ino())) {
                paths.extend(
                    fs::read_dir(&path).into_iter().flatten().flatten().map(|one| one.path()),
                );
            } else if let Some(&crc) =
                doubted.get(&(found.ino(), nanos)).filter(|_| found.is_file())
                && crc_of(&path).is_ok_and(|now| u64::from(now) != crc)
            {
                observer.warn(&format!(
                    "{} had not reached the disk when the machine stopped",
                    path.display()
                ));
                let _ = File::options()
                    .write(true)
                    .open(&path)
                    .and_then(|file| file.set_len(found.len() / 2));
            }
        }
    }

    /// Why saves have been plain, oldest first.
    pub(crate) fn reasons(&self) -> Vec<String> {
        self.lines("reasons")
    }

    pub(super) fn note_failure(&self, line: &str) {
        let failures = File::options().append(true).create(true).open(self.folder.join("failures"));
        let _ = failures.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
    }

    /// The disk's errors, as writers met them.
    pub(crate) fn failures(&self) -> Vec<String> {
        self.lines("failures")
    }

    fn lines(&self, name: &str) -> Vec<String> {
        let text = fs::read(self.folder.join(name)).unwrap_or_default();
        String::from_utf8_lossy(&text).lines().map(String::from).collect()
    }
}

fn numbered<const N: usize>(folder: &Path) -> Vec<(PathBuf, [u64; N])> {
    let parse = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let numbers = name.to_str()?.split('-').map(|number| number.parse().ok());
        Some((entry.path(), numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?))
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(parse).collect()
}

fn time_of(nanos: u64) -> Mtime {
    Mtime { seconds: (nanos / 1_000_000_000) as i64, nanos: (nanos % 1_000_000_000) as u32 }
}

/// A number that identifies this boot of the machine.
pub(super) fn boot() -> u64 {
    crc32fast::hash(&fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()).into()
}

fn crc_of(path: &Path) -> io::Result<u32> {
    let (mut file, mut crc) =
        (BufReader::with_capacity(1 << 20, File::open(path)?), crc32fast::Hasher::new());
    loop {
        let block = file.fill_buf()?;
        let length = block.len();
        if length == 0 {
            return Ok(crc.finalize());
        }
        crc.update(block);
        file.consume(length);
    }
}
