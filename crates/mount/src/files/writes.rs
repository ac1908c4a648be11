//! Changes, which all go to the overlay. One to a stored entry fails as on a read-only disk.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use fuser::{Errno, INodeNo, TimeOrNow};

use super::{Answer, Files, Found};
use crate::nodes::{Inodes, Thing};

impl Files {
    /// A path that the version does not have.
    fn free_path(&self, folder: INodeNo, name: &OsStr) -> Answer<Vec<u8>> {
        let path = self.path_in(folder, name)?;
        if self.told(self.feed.lookup(&path))?.is_some() { Err(Errno::EROFS) } else { Ok(path) }
    }

    pub(super) fn make(
        &self,
        folder: INodeNo,
        name: &OsStr,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Answer<Found> {
        let path = self.free_path(folder, name)?;
        make(&self.overlay.place(&path)?)?;
        self.local(path).inspect(|found| self.remember(found))
    }

    pub(super) fn make_file(
        &self,
        folder: INodeNo,
        name: &OsStr,
        mode: u32,
        flags: i32,
    ) -> Answer<Found> {
        let (mut options, mut made) = (File::options(), None);
        let kept = flags & (rustix::fs::OFlags::EXCL | rustix::fs::OFlags::TRUNC).bits() as i32;
        options.read(true).write(true).create(true).mode(mode & 0o777).custom_flags(kept);
        let found =
            self.make(folder, name, |local| options.open(local).map(|file| made = Some(file)))?;
        // Its maker may write to it, whatever its mode.
        if let Some(file) = made.filter(|_| mode & 0o600 != 0o600) {
            self.inodes.lock().hold(found.attributes.ino, || Some(file));
        }
        Ok(found)
    }

    pub(super) fn write_to(&self, number: INodeNo, offset: u64, bytes: &[u8]) -> Answer<()> {
        let file = self.open_local(number).inspect_err(|_| self.drop_pages(number))?;
        Ok(file.write_all_at(bytes, offset)?)
    }

    /// The kernel changes its own pages before it asks, and keeps them changed when it is refused.
    /// Dropping one may have to wait for the reply, so another thread does it.
    fn drop_pages(&self, number: INodeNo) {
        let (notifier, (done, is_done)) = (self.gauges.notifier.get().cloned(), mpsc::channel());
        let drop_all =
            move || done.send(notifier.map(|notifier| notifier.inval_inode(number, 0, 0)));
        let _ = std::thread::Builder::new().spawn(drop_all);
        let _ = is_done.recv_timeout(Duration::from_millis(100));
    }

    /// Keeps a file within reach of whoever has it open, before it loses its name or its mode.
    fn hold(&self, path: &[u8]) {
        let Ok(found) = self.overlay.metadata(path) else { return };
        self.inodes.lock().hold(Inodes::number_of_local(&found), || self.overlay.open(path).ok());
    }

    pub(super) fn remove(
        &self,
        folder: INodeNo,
        name: &OsStr,
        remove: fn(&Path) -> io::Result<()>,
    ) -> Answer<()> {
        let path = self.free_path(folder, name)?;
        self.hold(&path);
        Ok(remove(&self.overlay.local(&path))?)
    }

    pub(super) fn move_to(&self, from: (INodeNo, &OsStr), to: (INodeNo, &OsStr)) -> Answer<()> {
        let (from, to) = (self.free_path(from.0, from.1)?, self.free_path(to.0, to.1)?);
        let (moved, target) = (self.overlay.metadata(&from)?, self.overlay.place(&to)?);
        self.hold(&to);
        let mut inodes = self.inodes.lock();
        fs::rename(self.overlay.local(&from), target)?;
        inodes.rename(&moved, &from, &to);
        Ok(())
    }

    pub(super) fn link_to(&self, number: INodeNo, folder: INodeNo, name: &OsStr) -> Answer<Found> {
        // As across disks, which makes most callers copy instead.
        let Thing::Local(path) = self.inode(number)?.thing else { return Err(Errno::EXDEV) };
        self.hold(&path);
        self.make(folder, name, |local| fs::hard_link(self.overlay.local(&path), local))
    }

    pub(super) fn change(
        &self,
        number: INodeNo,
        (mode, size, modified): (Option<u32>, Option<u64>, Option<TimeOrNow>),
    ) -> Answer<()> {
        let path = match self.inode(number)?.thing {
            Thing::Local(path) => path,
            // A lock file that was stored with the data is truncated and given a mode as it is taken.
            Thing::Stored(node) => {
                let is_empty = node.file().is_some_and(|file| file.size == 0);
                return if is_empty && size.unwrap_or(0) == 0 { Ok(()) } else { Err(Errno::EROFS) };
            }
        };
        if self.attributes(number)?.0.kind == fuser::FileType::Symlink {
            return Ok(());
        }
        mode.filter(|mode| mode & 0o600 != 0o600).inspect(|_| self.hold(&path));
        let file = self.open_local(number)?;
        size.map_or(Ok(()), |size| file.set_len(size))?;
        mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode & 0o1777)))?;
        Ok(match modified {
            Some(TimeOrNow::SpecificTime(time)) => file.set_modified(time),
            Some(TimeOrNow::Now) => file.set_modified(SystemTime::now()),
            None => Ok(()),
        }?)
    }
}
