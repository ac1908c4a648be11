//! Versions and local folders: reading one to store it, and writing one back.

mod compare;
mod copies;
mod earlier;
mod folders;
mod mapping;
mod partial;
mod reserved;
mod restore;
mod reuse;
mod source;
mod staging;
mod target;
mod unpack;
mod walk;

use std::ffi::OsStr;
use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use copies::Copies;
pub(crate) use earlier::{Earlier, holds};
pub use folders::CachedFolder;
pub use partial::{PartialCopy, Scratch};
pub use restore::{Occupied, Restore, Restored};
pub use source::{FolderSource, LocalFile};
pub use walk::Links;

use crate::Mtime;

/// The suffix of the marker file beside a staged folder, which says what the folder holds.
pub const STAGED_MARK: &str = ".tender-staged";

/// The suffix of the mount that has a checkpoint's on-demand files, which are fetched as they are
/// read.
pub const ON_DEMAND_MARK: &str = ".tender-on-demand";

/// The inode numbers of on-demand files, which are far from a disk's own.
pub const ON_DEMAND_INODES: std::ops::RangeFrom<u64> = 1 << 62..;

/// Where a link leads, if that is to an on-demand file.
pub fn on_demand_target(link: &Path) -> Option<PathBuf> {
    let is_mount =
        |folder: &Path| folder.as_os_str().as_bytes().ends_with(ON_DEMAND_MARK.as_bytes());
    fs::read_link(link).ok().filter(|target| target.parent().is_some_and(is_mount))
}

/// What a write to a file changes, and a new link to it or an unlink does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub modified: Mtime,
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            size: metadata.len(),
            modified: Mtime { seconds: metadata.mtime(), nanos: metadata.mtime_nsec() as u32 },
        }
    }

    /// How long after one write another may still get the same time: a tick of the kernel's clock,
    /// or two seconds on a file system that keeps no fractions.
    pub fn resolution(&self) -> Duration {
        Duration::from_millis(if self.modified.nanos == 0 { 2000 } else { 12 })
    }
}

fn join(root: &Path, path: &[u8]) -> PathBuf {
    let mut joined = PathBuf::with_capacity(root.as_os_str().len() + 1 + path.len());
    joined.push(root);
    joined.extend((!path.is_empty()).then(|| OsStr::from_bytes(path)));
    joined
}

/// Removes a file or a tree, read-only folders included. It is no error if nothing is there.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path).or_else(|_| {
            fs::set_permissions(path, Permissions::from_mode(0o700))?;
            fs::read_dir(path)?.try_for_each(|entry| remove_tree(&entry?.path()))?;
            fs::remove_dir(path)
        }),
        _ => fs::remove_file(path),
    }
}

/// How many bytes this user may still write. A file system that tells no size is taken to be
/// endless.
pub fn free_bytes(folder: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(folder)?;
    Ok(if disk.f_blocks == 0 { u64::MAX } else { disk.f_bavail.saturating_mul(disk.f_frsize) })
}
