//! The hidden folder where a `get` builds its result, so that DEST never holds part of one.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use tender_codec::Hash;

use super::remove_tree;
use crate::{Error, PathContext, Result};

/// The staging folder's name inside DEST, and the end of its name beside DEST. No version may hold
/// such a name, or one `get` could steer the next.
pub(super) const STAGING: &str = ".tender-partial";
const LOCK: &str = "getting";

pub(super) fn is_staging(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').any(|part| part.ends_with(STAGING.as_bytes()))
}

pub(super) struct Staging {
    folder: PathBuf,
    /// Whether an interrupted `get` of the same thing left files here.
    pub(super) resumed: bool,
    _lock: File,
}

impl Staging {
    /// Opens the staging folder. It is beside a DEST that does not exist, and inside one that does,
    /// which may be a mount point.
    pub(super) fn open(destination: &Path, identity: Hash) -> Result<Self> {
        let folder = match destination.file_name().filter(|_| !destination.exists()) {
            Some(name) => destination.with_file_name(
                [".".as_ref(), name, STAGING.as_ref()].into_iter().collect::<OsString>(),
            ),
            None => destination.join(STAGING),
        };
        folder.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).at(parent))?;
        if !fs::symlink_metadata(&folder).is_ok_and(|metadata| metadata.is_dir()) {
            DirBuilder::new().mode(0o700).create(&folder).at(&folder)?;
        }
        let marker = folder.join(LOCK);
        let lock = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .custom_flags(OFlags::NOFOLLOW.bits() as i32)
            .open(&marker)
            .at(&marker)?;
        // A file system without locks is no reason to refuse.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::Refused(format!(
                "{}: another `tender get` is writing there; wait for it",
                destination.display()
            )));
        }
        // An empty file, since freeing a block can wait 50 ms for the disk to discard it.
        let label = folder.join(identity.to_string());
        let resumed = label.exists();
        if !resumed {
            for entry in fs::read_dir(&folder).at(&folder)? {
                let entry = entry.at(&folder)?;
                if entry.file_name() != LOCK {
                    remove_tree(&entry.path()).at(&folder)?;
                }
            }
            File::create_new(&label).at(&label)?;
        }
        Ok(Self { folder, resumed, _lock: lock })
    }

    pub(super) fn tree(&self) -> PathBuf {
        self.folder.join("tree")
    }

    /// Moves the finished tree to DEST: in one step if DEST is new.
    pub(super) fn publish(self, destination: &Path, replace: bool) -> Result<()> {
        if replace && destination.exists() {
            // The old files must not go before the new ones would survive a power cut.
            #[cfg(target_os = "linux")]
            rustix::fs::syncfs(&self._lock).at(destination)?;
            let old = self.folder.join("old");
            remove_tree(&old).and_then(|()| fs::create_dir(&old)).at(&old)?;
            for entry in fs::read_dir(destination).at(destination)? {
                let entry = entry.at(destination)?;
                if entry.file_name() != STAGING {
                    // Moving a folder needs permission to write in it.
                    fs::rename(entry.path(), old.join(entry.file_name()))
                        .or_else(|_| remove_tree(&entry.path()))
                        .at(entry.path())?;
                }
            }
        }
        merge(&self.tree(), destination, destination.is_dir()).at(destination)?;
        self.discard()
    }

    pub(super) fn discard(self) -> Result<()> {
        let Self { folder, _lock: lock, .. } = self;
        // NFS keeps a file that is open, and with it the folder.
        drop(lock);
        remove_tree(&folder).at(&folder)
    }
}

/// Moves `from` to `to`, or merges it into that folder. Never follows a link at the destination.
fn merge(from: &Path, to: &Path, into_folder: bool) -> io::Result<()> {
    if !into_folder {
        return fs::rename(from, to);
    }
    let names: Vec<_> =
        fs::read_dir(from)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
    names.iter().try_for_each(|name| {
        let (from, to) = (from.join(name), to.join(name));
        merge(
            &from,
            &to,
            [&from, &to]
                .iter()
                .all(|path| fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir())),
        )
    })
}
