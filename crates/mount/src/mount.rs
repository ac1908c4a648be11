//! Mounting and unmounting, and finding what is at a folder already.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fuser::{Config, MountOption, Session};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use tender_codec::Hash;
use tender_pool::{Error, Feed, PathContext, Pool, Result, Version};
use tender_storage::create_private_folder;

use crate::files::{Files, Gauges};
use crate::overlay::Overlay;
use crate::table::{SUBTYPE, mounted_at};

/// A thread that waits for the network serves nobody else.
const THREADS: usize = 16;
/// The kernel's own read-ahead: a chunk, where its default is an eighth of one.
const READ_AHEAD_KIB: &str = "1024";

/// The folder and device of each mount that this process has made. It is held while one is being made.
static MADE: Mutex<Vec<(PathBuf, Option<String>)>> = Mutex::new(Vec::new());

/// A folder that is to show a version. While this is held, no other Tender here mounts on it.
pub struct Site {
    pool: Pool,
    version: Arc<Version>,
    /// With no link in it.
    pub folder: PathBuf,
    /// This machine's place for what is kept about the folder.
    own: PathBuf,
    _lock: Option<File>,
}

pub enum Occupant {
    Nothing,
    Files,
    /// A live mount of the same version.
    Same,
    Other,
}

pub struct Mount {
    folder: PathBuf,
    device: Option<String>,
    overlay: PathBuf,
    gauges: Arc<Gauges>,
}

/// A claim on another process's mount, which that keeps for as long as it can.
pub struct Guest {
    root: File,
}

impl Guest {
    pub fn leave(&self) {
        let _ = self.root.unlock();
    }
}

fn is_dead(folder: &Path) -> bool {
    matches!(rustix::fs::statfs(folder), Err(Errno::NOTCONN | Errno::CONNABORTED))
}

/// The mount leaves the tree at once, and ends when its last file is closed.
fn detach(folder: &Path) -> io::Result<()> {
    rustix::mount::unmount(folder, UnmountFlags::DETACH).or_else(|error| {
        // Wherever `fuser` may have found the one that mounted, since a job's PATH may lack them.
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

/// Mounts nothing on an empty folder, and unmounts it.
pub fn try_fuse(folder: &Path) -> io::Result<()> {
    struct Empty;
    impl fuser::Filesystem for Empty {}
    Session::new(Empty, folder, &Config::default()).map(drop)
}

impl Site {
    /// Makes the folder if it is missing, and clears a mount that a killed Tender left there.
    pub fn prepare(pool: &Pool, version: &Arc<Version>, folder: &Path) -> Result<Self> {
        let folder = Self::locate(folder)?;
        let host = rustix::system::uname();
        let name = Hash::of_parts(&[host.nodename().to_bytes(), folder.as_os_str().as_bytes()]);
        let user = rustix::process::getuid().as_raw();
        let cache = pool.options().cache.clone();
        let cache = cache.unwrap_or_else(|| std::env::temp_dir().join(format!("tender-{user}")));
        let own = cache.join(format!("mounts/{user}-{name:.24}"));
        let lock = create_private_folder(&own).and_then(|()| File::create(own.join("lock"))).ok();
        lock.iter().for_each(|lock| _ = lock.lock());
        while mounted_at(&folder).is_some() && is_dead(&folder) {
            detach(&folder).at(&folder)?;
            pool.warn(&format!("cleared a stale mount at {}", folder.display()));
        }
        if fs::metadata(&folder).is_ok_and(|found| !found.is_dir()) {
            return Err(Error::Refused(format!("{} is not a folder", folder.display())));
        }
        fs::create_dir_all(&folder).at(&folder)?;
        Ok(Self { pool: pool.clone(), version: version.clone(), folder, own, _lock: lock })
    }

    /// Its whole path. It need not exist, and may be a dead mount.
    pub fn locate(folder: &Path) -> Result<PathBuf> {
        let whole: PathBuf = std::path::absolute(folder).at(folder)?.components().collect();
        let known = whole.ancestors().find_map(|above| {
            Some(above.canonicalize().ok()?.join(whole.strip_prefix(above).ok()?))
        });
        Ok(known.unwrap_or(whole).components().collect())
    }

    /// Tells versions apart in the table of mounts.
    fn identity(&self) -> Hash {
        Hash::of_parts(&[self.pool.state().pool.as_bytes(), self.version.to_string().as_bytes()])
    }

    fn source(&self) -> String {
        let shown = self.version.to_string();
        let shown =
            shown.replace(|c: char| !c.is_ascii_alphanumeric() && !"/@._-".contains(c), "_");
        format!("{SUBTYPE}:{shown:.100}:{:.12}", self.identity())
    }

    pub fn occupant(&self) -> Result<Occupant> {
        if let Some(listed) = mounted_at(&self.folder) {
            return Ok(if listed.source == self.source() {
                Occupant::Same
            } else {
                Occupant::Other
            });
        }
        let mut inside = fs::read_dir(&self.folder).at(&self.folder)?.flatten();
        let has_files = inside.any(|entry| entry.file_name() != "lost+found");
        Ok(if has_files { Occupant::Files } else { Occupant::Nothing })
    }

    /// `None` if the mount went meanwhile.
    pub fn join(&self) -> Result<Option<Guest>> {
        let root = File::open(&self.folder).at(&self.folder)?;
        let _ = root.lock_shared();
        Ok(matches!(self.occupant()?, Occupant::Same).then_some(Guest { root }))
    }

    /// The inner error is why FUSE does not work here. By default the overlay is in the cache.
    pub fn mount(&self, feed: Feed, overlay: Option<&Path>) -> Result<io::Result<Mount>> {
        let default = || self.own.join(format!("{:.24}", self.identity()));
        let overlay = overlay.map_or_else(|| Ok(default()), Self::locate)?;
        let own =
            [Some(&*overlay), self.pool.options().cache.as_deref(), self.pool.location().folder()];
        if let Some(own) = own.into_iter().flatten().find(|own| own.starts_with(&self.folder)) {
            let (own, folder) = (own.display(), self.folder.display());
            return Err(Error::Refused(format!(
                "a mount at {folder} would hide {own}; choose another folder"
            )));
        }
        let gauges = Arc::<Gauges>::default();
        let files = Files::new(feed, Overlay::new(overlay.clone()), gauges.clone())?;
        let mut config = Config::default();
        config.n_threads = Some(THREADS);
        config.mount_options = vec![
            MountOption::FSName(self.source()),
            MountOption::Subtype(SUBTYPE.into()),
            MountOption::NoAtime,
        ];
        let mut made = MADE.lock();
        let started = Session::new(files, &self.folder, &config).and_then(|session| {
            let gauges = gauges.clone();

            std::thread::Builder::new().name("mount".into()).spawn(move || {
                let _ = session.run();
                gauges.has_ended.store(true, Relaxed);
            })
        });
        Ok(started.map(|_| {
            let device = mounted_at(&self.folder).map(|listed| listed.device);
            made.push((self.folder.clone(), device.clone()));
            // Only root may.
            let setting = |device| format!("/sys/class/bdi/{device}/read_ahead_kb");
            device.iter().for_each(|device| _ = fs::write(setting(device), READ_AHEAD_KIB));
            Mount { folder: self.folder.clone(), device, overlay, gauges }
        }))
    }
}

impl Mount {
    /// Of stored files, by the kernel. What it had in its page cache is not counted again.
    pub fn bytes_read(&self) -> u64 {
        self.gauges.bytes_read.load(Relaxed)
    }

    /// Whether it was unmounted.
    pub fn has_ended(&self) -> bool {
        self.gauges.has_ended.load(Relaxed)
    }

    /// `None` if nothing is in it.
    pub fn overlay(&self) -> Option<&Path> {
        self.overlay.read_dir().ok()?.next().map(|_| &*self.overlay)
    }

    fn is_uppermost(&self) -> bool {
        !self.has_ended() && mounted_at(&self.folder).map(|listed| listed.device) == self.device
    }

    /// Returns false, having done nothing, while a [`Guest`] uses it.
    pub fn unmount_unless_shared(&self) -> bool {
        let root = self.is_uppermost().then(|| File::open(&self.folder).ok()).flatten();
        let is_shared = root
            .as_ref()
            .is_some_and(|root| matches!(root.try_lock(), Err(TryLockError::WouldBlock)));
        (!is_shared).then(|| self.unmount()).is_some()
    }

    pub fn unmount(&self) {
        if self.is_uppermost() {
            let _ = detach(&self.folder);
        }
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        self.unmount();
        MADE.lock().retain(|(_, device)| *device != self.device);
    }
}
