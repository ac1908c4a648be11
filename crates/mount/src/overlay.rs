//! The local folder that takes whatever is written in a mount.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use rustix::fs::OFlags;

/// The folder that takes a mount's writes. It has the version's folders only where something was
/// written in them.
pub(crate) struct Overlay {
    root: PathBuf,
}

impl Overlay {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub(crate) fn local(&self, path: &[u8]) -> PathBuf {
        self.root.join(OsStr::from_bytes(path))
    }

    /// A path's place in the overlay, with the folders above it made.
    pub(crate) fn place(&self, path: &[u8]) -> io::Result<PathBuf> {
        let local = self.local(path);
        local.parent().map_or(Ok(()), fs::create_dir_all).map(|()| local)
    }

    pub(crate) fn metadata(&self, path: &[u8]) -> io::Result<Metadata> {
        fs::symlink_metadata(self.local(path)).map_err(|error| match error.kind() {
            // An overlay that cannot be made has nothing in it.
            io::ErrorKind::NotADirectory | io::ErrorKind::PermissionDenied => {
                rustix::io::Errno::NOENT.into()
            }
            _ => error,
        })
    }

    pub(crate) fn children(&self, folder: &[u8]) -> Vec<OsString> {
        let inside = fs::read_dir(self.local(folder)).into_iter().flatten().flatten();
        inside.map(|entry| entry.file_name()).collect()
    }

    /// Opens a file to read, and to write too if its mode allows that.
    pub(crate) fn open(&self, path: &[u8]) -> io::Result<File> {
        let (mut options, local) = (File::options(), self.local(path));
        options.read(true).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
        options.clone().write(true).open(&local).or_else(|_| options.open(&local))
    }

    /// The statistics of the disk that the overlay is on, or would be.
    pub(crate) fn disk(&self) -> Option<rustix::fs::StatVfs> {
        self.root.ancestors().find_map(|above| rustix::fs::statvfs(above).ok())
    }
}
