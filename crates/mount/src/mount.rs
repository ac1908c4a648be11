//! Showing a version at a folder by FUSE, and finding what is at that folder already.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tender_codec::Hash;
use tender_pool::{Error, Feed, PathContext, Pool, Result, Version};
use tender_storage::create_private_folder;

use crate::files::MountedFiles;
use crate::overlay::Overlay;
use crate::session::{Mounted, detach, is_dead};
use crate::table::{SUBTYPE, mounted_at};

/// The kernel's own read-ahead: a chunk, where its default is an eighth of one.
const READ_AHEAD_KIB: &str = "1024";

/// A folder that is to show a version. While this is held, no other Tender here mounts on it.
pub struct MountPoint {
    pool: Pool,
    version: Arc<Version>,
    /// The folder's path, with no link in it.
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
    mounted: Mounted,
    overlay: PathBuf,
    bytes_read: Arc<AtomicU64>,
}

/// A claim on another process's mount, which that process keeps for as long as it can.
pub struct Guest {
    root: File,
}

impl Guest {
    pub fn leave(&self) {
        let _ = self.root.unlock();
    }
}

impl MountPoint {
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

    /// The folder's absolute path. It need not exist, and may be a dead mount.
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

    /// Joins the mount that is there, as a guest. `None` if the mount went meanwhile.
    pub fn join(&self) -> Result<Option<Guest>> {
        let root = File::open(&self.folder).at(&self.folder)?;
        let _ = root.lock_shared();
        Ok(matches!(self.occupant()?, Occupant::Same).then_some(Guest { root }))
    }

    /// Mounts the version. The inner error is why FUSE does not work here. By default the overlay
    /// is in the cache.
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
        let bytes_read = Arc::<AtomicU64>::default();
        let files = MountedFiles::new(feed, Overlay::new(overlay.clone()), bytes_read.clone())?;
        Ok(Mounted::new(files, &self.folder, self.source()).map(|mounted| {
            if let Some(device) = &mounted.device {
                // Only root may set this.
                let _ = fs::write(format!("/sys/class/bdi/{device}/read_ahead_kb"), READ_AHEAD_KIB);
            }
            Mount { mounted, overlay, bytes_read }
        }))
    }
}

impl Mount {
    /// The bytes of stored files that the kernel has read. What it had in its page cache is not
    /// counted again.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }

    /// Whether the folder has been unmounted.
    pub fn has_ended(&self) -> bool {
        self.mounted.has_ended()
    }

    /// The overlay's folder, or `None` if nothing is in it.
    pub fn overlay(&self) -> Option<&Path> {
        self.overlay.read_dir().ok()?.next().map(|_| &*self.overlay)
    }

    /// Unmounts the folder. Returns false, having done nothing, while a [`Guest`] uses it.
    pub fn unmount_unless_shared(&self) -> bool {
        let root =
            self.mounted.is_uppermost().then(|| File::open(&self.mounted.folder).ok()).flatten();
        let is_shared = root
            .as_ref()
            .is_some_and(|root| matches!(root.try_lock(), Err(TryLockError::WouldBlock)));
        (!is_shared).then(|| self.unmount()).is_some()
    }

    pub fn unmount(&self) {
        self.mounted.unmount();
    }
}
