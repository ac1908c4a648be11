//! The process that writes one job process's deferred saves. Its stdin is the queue, and its stdout the arena.

use std::fs::{self, File};
use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use super::arena::{Arena, Word, now};
use super::marks::{Marks, boot};
use super::memory::{Memory, allowance, is_short};
use super::order::{Image, Order, mend_time};
use crate::job::PASSED_ON;
use crate::job::processes::WRITER;

/// In bytes a second, until the disk has been timed: a little under a cloud's cheapest.
const DISK_RATE_ASSUMED: u64 = 100_000_000;
/// The same of reading and summing a file that is still in memory.
const CACHE_RATE: u64 = 1_000_000_000;
/// The time of a smaller file says little of the disk's rate.
const TIMED_BYTES_MIN: u64 = 64 << 20;
/// No more is deferred than the disk takes in this part of the time after which the kernel breaks a lease.
const PATIENCE_DIVISOR: u64 = 3;
/// A job can touch a few hundred megabytes in this time.
const LOOK_EVERY: Duration = Duration::from_millis(40);
const KEPT_MAX: usize = 32;

struct Writer {
    queue: OwnedFd,
    arena: Arena,
    marks: Marks,
    /// Zero until the disk has been timed, and 1 once it has failed.
    disk_rate: AtomicU64,
    unsynced: Mutex<u64>,
}

/// A whole file that may not be on the disk yet.
struct Unsynced {
    file: File,
    path: String,
    mark: Option<PathBuf>,
    began: u64,
}

/// Files that were on their way to the disk together, each of which waited for those before.
#[derive(Default)]
struct Burst {
    began: u64,
    ended: u64,
    bytes: u64,
}

impl Burst {
    /// Returns the disk's rate, if there are bytes enough to tell.
    fn add(&mut self, bytes: u64, began: u64, ended: u64) -> Option<u64> {
        if began > self.ended {
            *self = Self { began, ..Self::default() };
        }
        (self.ended, self.bytes) = (ended, self.bytes + bytes);
        let seconds = ended.saturating_sub(self.began).max(1) as f64 / 1e9;
        (self.bytes >= TIMED_BYTES_MIN).then(|| (self.bytes as f64 / seconds) as u64)
    }
}

/// An early call of `main`. Returns true, having served, if this process was started as a writer.
pub fn serve_if_writer() -> bool {
    let mut words = std::env::args_os();
    let (true, Some(folder)) = (words.next().is_some_and(|name| name == WRITER), words.next())
    else {
        return false;
    };
    if serve(Marks { folder: folder.into() }, words.next().is_some()).is_err() {
        std::process::exit(1);
    }
    true
}

/// With `is_once` it only empties the queue.
fn serve(marks: Marks, is_once: bool) -> io::Result<()> {
    // A scheduler signals every process, and the job saves in answer.
    for signal in PASSED_ON {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let _ = rustix::thread::set_name(c"save-writer");
    // Opened anew, since a lock is shared by all who have the same open file.
    let only_writer = File::open("/proc/self/fd/1")?;
    if !is_once {
        only_writer.lock()?;
    } else if only_writer.try_lock().is_err() {
        return Ok(());
    }
    let _alive = marks.lock().inspect(|lock| drop(lock.lock_shared()));
    let (queue, arena) =
        (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    let (disk_rate, unsynced) = Default::default();
    let writer = Arc::new(Writer { queue, arena: Arena(arena.into()), marks, disk_rate, unsynced });
    writer.arena.set(Word::Unsynced, 0);
    let (syncing, whole) = mpsc::channel();
    let (syncer, watcher) = (writer.clone(), writer.clone());
    std::thread::Builder::new().spawn(move || syncer.follow(whole))?;
    if !is_once {
        std::thread::Builder::new().spawn(move || watcher.watch_memory())?;
    }
    while let Some((order, files)) = writer.peek(is_once)? {
        let Some(file) = files.first() else {
            return Err(io::Error::other("an order has no file"));
        };
        let _ = writer.finish(&order, file).map(|whole| syncing.send(whole));
        rustix::io::retry_on_intr(|| {
            rustix::net::recv(&writer.queue, &mut [0; 1], RecvFlags::empty())
        })?;
    }
    if !is_once {
        writer.marks.forget(writer.arena.0.metadata()?.ino());
    }
    Ok(())
}

impl Writer {
    /// The first order, with its file and the one that it replaces. `None` once no more will come.
    fn peek(&self, is_once: bool) -> io::Result<Option<(Order, Vec<File>)>> {
        let (mut text, mut space) =
            ([0; 64], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let flags =
            RecvFlags::PEEK | if is_once { RecvFlags::DONTWAIT } else { RecvFlags::empty() };
        let receive = || {
            rustix::net::recvmsg(&self.queue, &mut [IoSliceMut::new(&mut text)], &mut rights, flags)
        };
        let length = match rustix::io::retry_on_intr(receive) {
            Err(rustix::io::Errno::AGAIN) if is_once => 0,
            received => received?.bytes,
        };
        let text = String::from_utf8_lossy(&text[..length]);
        let [Ok(place), Ok(length)] = Vec::from_iter(text.split(' ').map(str::parse::<u64>))[..]
        else {
            return Ok(None);
        };
        let mut files = Vec::new();
        for message in rights.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.extend(received.map(File::from));
            }
        }
        let mut order = vec![0; length as usize];
        self.arena.0.read_exact_at(&mut order, place)?;
        Ok(Some((serde_json::from_slice(&order)?, files)))
    }

    /// A file that cannot be written is left without its index, and no more are deferred.
    fn finish(&self, order: &Order, file: &File) -> Option<Unsynced> {
        let inode = |file: &File| file.metadata().map_or(0, |found| found.ino());
        let mark = format!("{}-{}-{}", inode(&self.arena.0), inode(file), order.modified);
        let mark = self.marks.unwritten_folder().join(mark);
        if self.arena.get(Word::Begun) == order.began {
            // The writer before may have finished, and the job have written over the file since.
            if !mark.exists() {
                control_lease(file, libc::F_SETLEASE, libc::F_UNLCK);
                return None;
            }
            let _ = mend_time(order, file);
        }
        self.arena.set(Word::Begun, order.began);
        let written = self.write(order, file);
        if let Err(error) = &written {
            self.fail(&order.path, error);
        }
        if let (Ok((_, busy)), true) = (&written, is_unwanted(file)) {
            self.arena.set(Word::Busy, self.arena.get(Word::Busy) + busy);
        }
        let _ = fs::remove_file(mark);
        control_lease(file, libc::F_SETLEASE, libc::F_UNLCK);
        let own = format!("/proc/self/fd/{}", file.as_raw_fd());
        self.arena.set(Word::FinishedAt, now());
        let whole = Unsynced {
            mark: written.ok()?.0,
            file: File::open(own).ok()?,
            began: order.began,
            path: order.path.clone(),
        };
        self.count_unsynced(1);
        Some(whole)
    }

    fn fail(&self, path: &str, error: &io::Error) {
        self.disk_rate.store(1, Relaxed);
        let line = format!("the save {path} could not be written: {error}\n");
        let failures =
            File::options().append(true).create(true).open(self.marks.folder.join("failures"));
        let _ = failures.and_then(|mut failures| failures.write_all(line.as_bytes()));
    }

    /// Returns the file's mark as unsynced, and the nanoseconds that the work took.
    fn write(&self, order: &Order, file: &File) -> io::Result<(Option<PathBuf>, u64)> {
        let (start, mut paused) = (now(), 0);
        let unsealed = Image { order, arena: &self.arena.0, file }.write(|| {
            let began = now();
            while now() < self.arena.get(Word::QuietUntil) && is_unwanted(file) {
                std::thread::sleep(Duration::from_millis(2));
            }
            paused += now() - began;
        })?;
        if order.must_sync {
            file.sync_data()?;
        }
        let busy = now() - start - paused;
        let (folder, inode) = (self.marks.unsynced_folder(), file.metadata()?.ino());
        let mark = folder.join(format!("{}-{inode}-{}-{}", boot(), order.modified, unsealed.crc));
        let is_marked = File::create(&mark).is_ok() && sync_folder(&folder).is_ok();
        if !is_marked {
            file.sync_data()?;
        }
        unsealed.seal().map(|()| (is_marked.then_some(mark), busy))
    }

    /// Syncs whole files, and keeps them open while the disk has room. Freeing a file takes a third of the
    /// time of writing it, and so falls to this thread when the job rotates its saves.
    fn follow(&self, whole: mpsc::Receiver<Unsynced>) {
        let (mut kept, mut burst) = (Vec::new(), Burst::default());
        loop {
            let next = match whole.recv_timeout(3 * LOOK_EVERY) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                next => next.ok(),
            };
            let is_new = next.is_some();
            kept.extend(next.map(|next| self.sync(next, &mut burst)));
            kept.retain(|file| file.metadata().is_ok_and(|found| found.nlink() > 0));
            let bytes = kept.iter().flat_map(File::metadata).map(|found| found.len()).sum::<u64>();
            let disk = kept.last().and_then(|file| rustix::fs::fstatvfs(file).ok());
            let has_room = disk.is_some_and(|disk| disk.f_bavail * disk.f_frsize > 2 * bytes);
            kept.drain(..kept.len().saturating_sub(if has_room { KEPT_MAX } else { 0 }));
            self.count_unsynced(-i64::from(is_new));
        }
    }

    /// This also times the disk, with whatever else is writing to it.
    fn sync(&self, Unsynced { file, path, mark, began }: Unsynced, burst: &mut Burst) -> File {
        let bytes = file.metadata().ok().filter(|found| found.nlink() > 0).map(|found| found.len());
        match bytes.map(|_| file.sync_data()) {
            Some(Err(error)) => self.fail(&path, &error),
            _ => drop(mark.map(fs::remove_file)),
        }
        if let Some(rate) = burst.add(bytes.unwrap_or(0), began, now()) {
            let _ = self.disk_rate.fetch_update(Relaxed, Relaxed, |old| (old != 1).then_some(rate));
        }
        file
    }

    fn count_unsynced(&self, change: i64) {
        let mut count = self.unsynced.lock();
        *count = count.saturating_add_signed(change);
        self.arena.set(Word::Unsynced, *count);
    }

    /// Without `tender run`, nothing holds the save before an unwritten one, so no more are deferred.
    fn watch_memory(&self) {
        let (memory, parent) = (Memory::under(Path::new("/")), rustix::process::getppid());
        let patience = fs::read_to_string("/proc/sys/fs/lease-break-time").unwrap_or_default();
        // With 0, the kernel never breaks one.
        let patience = patience.trim().parse().ok().filter(|&seconds| seconds > 0).unwrap_or(45);
        loop {
            let (available, held) = (memory.available(), self.arena.bytes());
            let rate = match self.disk_rate.load(Relaxed) {
                0 => DISK_RATE_ASSUMED / self.arena.get(Word::Sharers).max(1),
                rate => rate,
            };
            let most =
                allowance(available, held).min(rate.saturating_mul(patience) / PATIENCE_DIVISOR);
            let is_orphan = rustix::process::getppid() != parent;
            self.arena.set(Word::Allowance, if is_orphan { 0 } else { most });
            let cached = (available / 2).min(CACHE_RATE * patience / PATIENCE_DIVISOR);
            self.arena.set(Word::Readable, cached);
            self.arena.set(Word::IsReady, 1);
            let (wanted, is_needed) = (self.arena.get(Word::Wanted).min(most), || {
                rustix::io::ioctl_fionread(&self.queue) != Ok(0)
            });
            if is_short(available, held) || is_orphan && held > 0 {
                let _ = self.arena.free(is_needed);
            } else if held < wanted && !is_orphan && self.arena.grow(wanted, is_needed).is_ok() {
                continue;
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Whether the file has its lease, and nobody is waiting for it.
fn is_unwanted(file: &File) -> bool {
    control_lease(file, libc::F_GETLEASE, 0) == libc::F_WRLCK
}

#[allow(unsafe_code)]
fn control_lease(file: &File, command: libc::c_int, value: libc::c_int) -> libc::c_int {
    // SAFETY: the descriptor is open for as long as `file` is borrowed, and both commands take an integer.
    unsafe { libc::fcntl(file.as_raw_fd(), command, value) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_file_that_waited_behind_a_large_one_does_not_make_the_disk_seem_slow() {
        let (mut burst, second, gigabyte) = (Burst::default(), 1_000_000_000, 1_000_000_000);
        assert_eq!(burst.add(9 * gigabyte, second, 10 * second), Some(gigabyte));
        assert_eq!(burst.add(gigabyte, 2 * second, 11 * second), Some(gigabyte));
        assert_eq!(burst.add(gigabyte, 50 * second, 52 * second), Some(gigabyte / 2));
        assert_eq!(burst.add(1000, 60 * second, 61 * second), None);
    }
}
