//! Mounting a file system, and unmounting it.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fuser::{Config, Filesystem, MountOption, Session};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use crate::table::{SUBTYPE, mounted_at};

/// How many threads serve a mount. A thread that waits for the network serves nobody else.
const THREADS: usize = 16;

/// The folder and device of each mount that this process has made. It is held while one is being made.
static MADE: Mutex<Vec<(PathBuf, Option<String>)>> = Mutex::new(Vec::new());

/// A mount of this process's. Dropping it unmounts it.
pub(crate) struct Mounted {
    pub(crate) folder: PathBuf,
    pub(crate) device: Option<String>,
    has_ended: Arc<AtomicBool>,
}

impl Mounted {
    /// Mounts a file system. `source` is what the table of mounts shows.
    pub(crate) fn new(files: impl Filesystem, folder: &Path, source: String) -> io::Result<Self> {
        let mut config = Config::default();
        config.n_threads = Some(THREADS);
        config.mount_options = vec![
            MountOption::FSName(source),
            MountOption::Subtype(SUBTYPE.into()),
            MountOption::NoAtime,
        ];
        let mut made = MADE.lock();
        let (session, has_ended) =
            (Session::new(files, folder, &config)?, Arc::<AtomicBool>::default());
        let flag = has_ended.clone();
        std::thread::Builder::new().name("mount".into()).spawn(move || {
            let _ = session.run();
            flag.store(true, Relaxed);
        })?;
        let device = mounted_at(folder).map(|listed| listed.device);
        made.push((folder.into(), device.clone()));
        Ok(Self { folder: folder.into(), device, has_ended })
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    pub(crate) fn is_uppermost(&self) -> bool {
        !self.has_ended() && mounted_at(&self.folder).map(|listed| listed.device) == self.device
    }

    pub(crate) fn unmount(&self) {
        if self.is_uppermost() {
            let _ = detach(&self.folder);
        }
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        self.unmount();
        MADE.lock().retain(|(_, device)| *device != self.device);
    }
}

pub(crate) fn is_dead(folder: &Path) -> bool {
    matches!(rustix::fs::statfs(folder), Err(Errno::NOTCONN | Errno::CONNABORTED))
}

/// Unmounts lazily: the mount leaves the tree at once, and ends when its last file is closed.
pub(crate) fn detach(folder: &Path) -> io::Result<()> {
    rustix::mount::unmount(folder, UnmountFlags::DETACH).or_else(|error| {
        // Look wherever `fuser` may have found `fusermount`, since a job's PATH may lack those
        // folders.
        let usual = ["", "/bin/", "/sbin/", "/usr/bin/"].into_iter().flat_map(|folder| {
            ["fusermount3", "fusermount"].map(|name| OsString::from(format!("{folder}{name}")))
        });
        for helper in std::env::var_os("FUSERMOUNT_PATH").into_iter().chain(usual) {
            let _ = Command::new(helper).arg("-uzq").arg(folder).stderr(Stdio::null()).status();
            if mounted_at(folder).is_none() {
                return Ok(());
            }
        }
        Err(error.into())
    })
}

/// Undoes this process's mounts, and lets it make no other until `end` returns.
pub fn unmount_all_and(end: impl FnOnce()) {
    let made = MADE.lock();
    for (folder, device) in made.iter().rev() {
        if mounted_at(folder).map(|listed| listed.device) == *device {
            let _ = detach(folder);
        }
    }
    end();
}

/// Tests FUSE: mounts an empty file system on an empty folder, and unmounts it.
pub fn try_fuse(folder: &Path) -> io::Result<()> {
    struct Empty;
    impl fuser::Filesystem for Empty {}
    Session::new(Empty, folder, &Config::default()).map(drop)
}
