//! The process that writes one job process's deferred saves. Its stdin is the queue, and its stdout the arena.

use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use signal_hook::consts::SIGXFSZ;

use super::arena::{Arena, Word, now};
use super::marks::{Marks, boot};
use super::memory;
use super::order::{Image, Order, cut_short, mend_time};
use super::syncer::{Syncer, Unsynced};
use crate::job::PASSED_ON;
use crate::job::processes::WRITER;

struct Writer {
    queue: OwnedFd,
    arena: Arena,
    marks: Marks,
    syncer: Syncer,
}

/// Serves as a writer and returns true, if this process was started as one. Call it early in
/// `main`.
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

/// Writes the orders in the queue. With `is_once` it only empties the queue.
fn serve(marks: Marks, is_once: bool) -> io::Result<()> {
    // A scheduler signals every process, and the job saves in answer. A limit on files' size is an error.
    for signal in PASSED_ON.into_iter().chain([SIGXFSZ]) {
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
    let queue = io::stdin().as_fd().try_clone_to_owned()?;
    let arena = Arena(Arc::new(io::stdout().as_fd().try_clone_to_owned()?.into()));
    let syncer = Syncer::new(arena.clone(), marks.clone());
    let writer = Arc::new(Writer { queue, arena, marks, syncer });
    let (syncing, whole) = mpsc::channel();
    let (follower, watcher) = (writer.clone(), writer.clone());
    std::thread::Builder::new().spawn(move || follower.syncer.follow(whole))?;
    if !is_once {
        std::thread::Builder::new().spawn(move || memory::watch(&watcher.arena, &watcher.queue))?;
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

    fn finish(&self, order: &Order, file: &File) -> Option<Unsynced> {
        let inode = |file: &File| file.metadata().map_or(0, |found| found.ino());
        let name = format!("{}-{}-{}", inode(&self.arena.0), inode(file), order.modified);
        let mark = self.marks.unwritten_folder().join(&name);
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
        // The kernel breaks the lease of a writer that stands still, and the job may then write over the file.
        let is_ours = || file.metadata().map_or(true, |found| found.len() == order.size);
        if let Err(error) = &written
            && is_ours()
        {
            self.fail(order, file, error);
            let _ = fs::rename(&mark, self.marks.failed_folder().join(name));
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
        self.syncer.count(1);
        Some(whole)
    }

    /// Leaves what a plain save would have: a short file, and an error for the job to raise.
    fn fail(&self, order: &Order, file: &File, error: &io::Error) {
        let _ = cut_short(order, file);
        self.arena.set(Word::HasFailed, 1);
        self.arena.set(Word::Unraised, error.raw_os_error().unwrap_or(libc::EIO) as u64);
        self.marks.note_failure(&format!("the save {} could not be written: {error}", order.path));
    }

    /// Writes an order's file. Returns the file's mark as unsynced, and the nanoseconds that the
    /// work took.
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
