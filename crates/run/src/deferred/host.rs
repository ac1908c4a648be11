//! What `tender run` does for deferred saves: it gives each process that asks an arena, a queue and a writer.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use super::arena::{Arena, Word};
use super::marks::Marks;
use crate::job::processes::WRITER;

/// The magic numbers of ext4, XFS, Btrfs, F2FS and overlayfs. No other machine reads them behind
/// the kernel's back, and they reserve blocks.
const LOCAL: [u32; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x794c_7630];
/// A writer that dies more often than this is left dead, and the job then saves plainly.
const WRITERS_MAX: usize = 4;

/// The arenas that are in use, and any that were left with an error.
#[derive(Clone, Default)]
pub(crate) struct Host(Arc<Mutex<Vec<Arena>>>);

impl Host {
    /// The variables that tell the probe where it may defer saves, or why it may not.
    pub(crate) fn offer(&self, marks: &Marks, out: &Path) -> Vec<(&'static str, OsString)> {
        let setting = listen(self, marks, out)
            .map_or_else(|cause| cause.to_string(), |device| device.to_string());
        let program = std::env::current_exe().unwrap_or_default();
        vec![("TENDER_PROBE_SAVES", setting.into()), ("TENDER_PROBE_WRITER", program.into())]
    }

    /// Whether the disk has failed a save, and the job has not been told.
    pub(crate) fn has_unraised_error(&self) -> bool {
        self.0.lock().iter().any(|arena| arena.get(Word::Unraised) != 0)
    }

    /// Serves one of the job's processes until it has ended, and all that it posted is written.
    fn serve(&self, line: UnixStream, marks: &Marks) -> io::Result<()> {
        let arena = Arena::create()?;
        self.0.lock().push(arena.clone());
        let served = keep_writer(line, &arena, marks);
        if arena.get(Word::Unraised) == 0 {
            self.0.lock().retain(|other| !Arc::ptr_eq(&other.0, &arena.0));
        }
        served
    }
}

/// Starts listening for processes that want to defer saves. Returns the device of the output
/// folder.
fn listen(host: &Host, marks: &Marks, out: &Path) -> io::Result<u64> {
    marks.create()?;
    if !LOCAL.contains(&(rustix::fs::statfs(out)?.f_type as u32)) {
        let cause = "--out is in memory, on the network or on an unknown file system; put it on ext4, XFS or Btrfs";
        return Err(io::Error::other(cause));
    }
    // A socket's path may have only 107 bytes.
    let folder = File::open(&marks.folder)?;
    let listener = UnixListener::bind(format!("/proc/self/fd/{}/socket", folder.as_raw_fd()))
        .map_err(|error| {
            io::Error::other(format!("the spool cannot hold a socket ({error}); set TENDER_SPOOL"))
        })?;
    let (host, marks) = (host.clone(), marks.clone());
    // With this name, the thread and its writers keep their priority.
    let prompt = || std::thread::Builder::new().name("notify-saves".into());
    prompt().spawn(move || {
        for line in listener.incoming().map_while(Result::ok) {
            let (host, marks) = (host.clone(), marks.clone());
            let _ = prompt().spawn(move || host.serve(line, &marks));
        }
    })?;
    Ok(fs::metadata(out)?.dev())
}

/// Sends the process its arena and its queue, and replaces its writer if that dies.
fn keep_writer(line: UnixStream, arena: &Arena, marks: &Marks) -> io::Result<()> {
    let (sending, queue) = rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let mut writer = start_writer(&queue, arena, marks)?;
    let (files, mut space) = (
        [sending.as_fd(), queue.as_fd(), arena.0.as_fd()],
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))],
    );
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&files));
    let _ = rustix::net::sendmsg(&line, &[IoSlice::new(b"1")], &mut rights, SendFlags::NOSIGNAL);
    drop((line, sending));
    for _ in 1..WRITERS_MAX {
        if writer.wait()?.success() {
            return Ok(());
        }
        writer = start_writer(&queue, arena, marks)?;
    }
    writer.wait().map(drop)
}

/// Starts a writer in a process group of its own, so that it outlives a kill of the job's.
fn start_writer(queue: &OwnedFd, arena: &Arena, marks: &Marks) -> io::Result<std::process::Child> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(WRITER).arg(&marks.folder).process_group(0).current_dir("/");
    command.stdin(queue.try_clone()?).stdout(arena.0.try_clone()?).stderr(Stdio::null()).spawn()
}
