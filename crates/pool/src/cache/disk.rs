//! The cache's files: how much they may take, and which make way for new ones.
//!
//! Evicting the least recently used is the worst rule for training: a pass over more than fits
//! evicts each entry just before it is wanted again. So a reader never evicts what its own version
//! needs, nor what anyone has used since it began. Once nothing else is left, what it fetches is
//! not kept, and each pass hits all that the cache holds.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, IoSlice};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rustix::fs::{OFlags, Timespec, Timestamps, UTIME_NOW};
use rustix::io::ReadWriteFlags;

const FOLDER: &str = "chunks";
/// The sum of the entries' sizes, as text. It is raised before an entry is made, so a crash can
/// only leave it too high, and each scan corrects it.
const LEDGER: &str = "bytes";
const BLOCK_BYTES: u64 = 4096;
/// The space to leave free on the disk, or a twentieth of the disk if that is less.
const FLOOR_BYTES: u64 = 1 << 30;
const LEDGER_PATIENCE: Duration = Duration::from_secs(2);
/// After this long unused, an entry makes way for any other version, and then even for its own.
const IDLE: Duration = Duration::from_secs(3600);
const ABANDONED: Duration = Duration::from_secs(24 * 3600);
/// A reader that found no room looks again after this, or after twenty times as long as the search
/// took.
const REST: Duration = Duration::from_secs(5);

/// An entry's name: the shelf that it belongs to, and a hash of what it holds when it is full.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CacheKey {
    pub(super) family: u64,
    pub(super) name: u128,
}

impl CacheKey {
    /// Stands for a shelf's table among the keys of cells. No file has it.
    pub(crate) fn of_table(shelf: crate::ShelfId) -> Self {
        Self { family: 0, name: shelf.0.position() }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Disk<'a> {
    pub(super) root: &'a Path,
    /// The most that the cache may take. By default, half of what would be free without it.
    pub(super) bytes_max: Option<u64>,
}

/// One reader's right to add entries.
pub(super) struct Claim {
    since: SystemTime,
    spared: OnceLock<HashSet<u64>>,
    search: Mutex<VictimSearch>,
    /// When a write last failed.
    failed: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct VictimSearch {
    /// The entries that the last scan found could be evicted, oldest last.
    victims: Vec<Victim>,
    /// No new entry is made before this.
    resting_until: Option<Instant>,
}

struct Victim {
    key: CacheKey,
    used: SystemTime,
}

impl Claim {
    pub(super) fn new() -> Self {
        let (spared, search, failed) = Default::default();
        Self { since: SystemTime::now(), spared, search, failed }
    }

    pub(super) fn spare(&self, families: impl Iterator<Item = u64>) {
        self.spared.get_or_init(|| families.collect());
    }

    /// Stops all writes for a while.
    pub(super) fn note_failure(&self) {
        *self.failed.lock() = Some(Instant::now());
    }

    fn may_evict(&self, victim: &Victim, now: SystemTime) -> bool {
        let idle = now.duration_since(victim.used).unwrap_or_default();
        if self.spared.get().is_some_and(|own| own.contains(&victim.key.family)) {
            idle > ABANDONED
        } else {
            idle > IDLE || victim.used < self.since
        }
    }
}

impl Disk<'_> {
    fn path(self, CacheKey { family, name }: CacheKey) -> PathBuf {
        self.root.join(format!("{FOLDER}/{:02x}/{family:016x}-{name:032x}", name as u8))
    }

    pub(super) fn open(self, key: CacheKey) -> Option<File> {
        options().open(self.path(key)).ok()
    }

    /// The file that a zone server's clients lock in place of an entry. A few entries share each.
    pub(super) fn zone_turn(self, key: CacheKey) -> Option<File> {
        let path = self.path(key).with_file_name(format!("turn{:x}", (key.name >> 8) % 16));
        options().write(true).create(true).open(path).ok()
    }

    /// The entry, open for writing, if it is there or there is room for it.
    pub(super) fn admit(self, key: CacheKey, bytes: u64, claim: &Claim) -> Option<File> {
        if claim.failed.lock().is_some_and(|failed| failed.elapsed() < REST) {
            return None;
        }
        let path = self.path(key);
        if let Ok(file) = options().write(true).open(&path) {
            return Some(file);
        }
        let (search, start) = (&mut *claim.search.lock(), Instant::now());
        if search.resting_until.is_some_and(|until| start < until) {
            return None;
        }
        let made = self.make(&path, bytes, claim, &mut search.victims);
        search.resting_until =
            made.is_none().then(|| Instant::now() + REST.max(20 * start.elapsed()));
        made
    }

    fn make(
        self,
        path: &Path,
        bytes: u64,
        claim: &Claim,
        victims: &mut Vec<Victim>,
    ) -> Option<File> {
        fs::create_dir_all(path.parent()?).ok()?;
        let ledger = self.root.join(FOLDER).join(LEDGER);
        let ledger = options().write(true).create(true).open(ledger).ok()?;
        let _lock = Lock::take(&ledger, LEDGER_PATIENCE)?;
        if let Ok(file) = options().write(true).open(path) {
            return Some(file);
        }
        let mut text = [0; 20];
        let counted = ledger.read_exact_at(&mut text, 0).ok();
        let counted = counted.and_then(|()| str::from_utf8(&text).ok()?.parse().ok());
        let mut has_scanned = counted.is_none();
        let mut used = counted.unwrap_or_else(|| self.scan(claim, victims));
        let wanted = weight(bytes);
        while !self.has_room(used, wanted) && self.bytes_max.is_none_or(|max| wanted <= max) {
            match victims.pop() {
                Some(victim) => used = used.saturating_sub(self.evict(&victim)),
                None if std::mem::replace(&mut has_scanned, true) => break,
                None => used = self.scan(claim, victims),
            }
        }
        let fits = self.has_room(used, wanted);
        let total = used + if fits { wanted } else { 0 };
        ledger.write_all_at(format!("{total:020}\n").as_bytes(), 0).ok().filter(|()| fits)?;
        let file = options().write(true).create(true).open(path).ok()?;
        file.set_len(bytes).ok().map(|()| file)
    }

    fn has_room(self, used: u64, wanted: u64) -> bool {
        let Ok(disk) = rustix::fs::statvfs(self.root) else { return false };
        let [free, size] = [disk.f_bavail, disk.f_blocks].map(|n| n.saturating_mul(disk.f_frsize));
        let bytes_max = self.bytes_max.unwrap_or(free.saturating_add(used) / 2);
        used.saturating_add(wanted) <= bytes_max && wanted + FLOOR_BYTES.min(size / 20) <= free
    }

    /// Deletes an entry, unless it has been used since the scan. Returns the bytes freed.
    fn evict(self, victim: &Victim) -> u64 {
        let path = self.path(victim.key);
        let is_idle = |found: &fs::Metadata| found.modified().is_ok_and(|now| now == victim.used);
        let found = fs::symlink_metadata(&path).ok().filter(is_idle);
        found.filter(|_| fs::remove_file(&path).is_ok()).map_or(0, |found| weight(found.len()))
    }

    /// Scans the cache for victims, and returns the bytes in use. Files that Tender did not name
    /// are neither counted nor removed.
    fn scan(self, claim: &Claim, victims: &mut Vec<Victim>) -> u64 {
        let inside = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let entries = inside(self.root.join(FOLDER)).flat_map(|folder| inside(folder.path()));
        let (mut used, now) = (0, SystemTime::now());
        victims.clear();
        victims.extend(entries.filter_map(|entry| {
            let (name, found) = (entry.file_name(), entry.metadata().ok()?);
            let (family, name) = name.to_str()?.split_once('-')?;
            let family = u64::from_str_radix(family, 16).ok()?;
            let key = CacheKey { family, name: u128::from_str_radix(name, 16).ok()? };
            used += weight(found.len());
            Some(Victim { key, used: found.modified().ok()? })
                .filter(|victim| claim.may_evict(victim, now))
        }));
        victims.sort_unstable_by_key(|victim| std::cmp::Reverse(victim.used));
        used
    }
}

fn weight(bytes: u64) -> u64 {
    bytes.next_multiple_of(BLOCK_BYTES)
}

/// Options for opening a cache file. Others may write in a shared cache, so links are not followed.
fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).custom_flags(OFlags::NOFOLLOW.bits() as i32);
    options
}

/// Whether written bytes are worth keeping in the kernel's memory once they are on the disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Linger {
    Yes,
    No,
}

pub(super) fn write_at(file: &File, offset: u64, bytes: &[u8], linger: Linger) -> io::Result<()> {
    // `RWF_DONTCACHE`. Linux before 6.14 refuses it, as do some file systems.
    let flags = ReadWriteFlags::from_bits_retain(0x80);
    let done = match linger {
        Linger::No => {
            rustix::io::pwritev2(file, &[IoSlice::new(bytes)], offset, flags).unwrap_or(0)
        }
        Linger::Yes => 0,
    };
    file.write_all_at(&bytes[done..], offset + done as u64)
}

/// Marks an entry as used now, by setting its file's time.
pub(super) fn touch(file: &File) {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let _ = rustix::fs::futimens(file, &Timestamps { last_access: now, last_modification: now });
}

/// A file lock. It is released explicitly, since a forked child may hold the file open.
pub(super) struct Lock<'a>(&'a File);

impl<'a> Lock<'a> {
    /// Takes the lock, or returns `None` if its holder, which may be stopped, keeps it too long. On
    /// a file system without locks this always succeeds.
    pub(super) fn take(file: &'a File, patience: Duration) -> Option<Self> {
        let start = Instant::now();
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            let waited = Some(start.elapsed()).filter(|waited| *waited < patience)?;
            let pause = (waited / 8).clamp(Duration::from_micros(200), Duration::from_millis(50));
            std::thread::sleep(pause);
        }
        Some(Self(file))
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
