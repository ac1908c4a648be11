//! Changes, which all go to the overlay. A stored file is copied there before it is changed or moved,
//! and one that is removed is only hidden.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

use fuser::{Errno, INodeNo, TimeOrNow};
use tender_pool::{Content, TreeNode, remove_tree};

use super::{Answer, Lookup, MountedFiles};
use crate::nodes::{Thing, stored_attributes};

impl MountedFiles {
    /// A path at which nothing of the version shows.
    fn free_path(&self, folder: INodeNo, name: &OsStr) -> Answer<Vec<u8>> {
        let path = self.path_in(folder, name)?;
        if self.shown(&path)?.is_some() { Err(Errno::EEXIST) } else { Ok(path) }
    }

    /// Hides a stored entry, and removes what an earlier mount left behind it.
    fn hide(&self, node: &TreeNode) -> Answer<()> {
        let local = self.overlay.local(&node.path);
        let is_folder = node.content == Content::Folder;
        if is_folder
            && !(self.shown_in(&node.path)?.is_empty()
                && self.overlay.children(&node.path).is_empty())
        {
            return Err(Errno::ENOTEMPTY);
        }
        if self.overlay.metadata(&node.path).is_ok() {
            remove_tree(&local)?;
        }
        self.hidden.write().insert(node.path.to_vec());
        Ok(())
    }

    /// Makes a stored file or link a local one, with at most its first `kept_bytes`.
    fn copy_up(&self, number: INodeNo, kept_bytes: u64) -> Answer<()> {
        if matches!(self.inode(number)?.thing, Thing::Local(_)) {
            return Ok(());
        }
        let _turn = self.copying.lock();
        let Thing::Stored(node) = self.inode(number)?.thing else { return Ok(()) };
        // The file is open, and has lost its name to another file.
        if self.shown(&node.path)?.is_none() {
            return Err(Errno::EROFS);
        }
        let local = self.overlay.place(&node.path)?;
        let copied = match &node.content {
            // Fail as across disks, which makes `mv` copy the folder file by file.
            Content::Folder => return Err(Errno::EXDEV),
            Content::Link(target) => remove_tree(&local)
                .and_then(|()| std::os::unix::fs::symlink(OsStr::from_bytes(target), &local))
                .map_err(Errno::from),
            Content::File(content) => {
                self.copy_file(number, &node, content.size.min(kept_bytes), &local)
            }
        };
        copied.inspect_err(|_| _ = fs::remove_file(&local))?;
        self.inodes.lock().note_copy(number, &self.overlay.metadata(&node.path)?);
        self.hidden.write().insert(node.path.to_vec());
        Ok(())
    }

    fn copy_file(&self, number: INodeNo, node: &TreeNode, bytes: u64, local: &Path) -> Answer<()> {
        const STEP_BYTES: u64 = 4 << 20;
        remove_tree(local)?;
        let mut copy = File::options()
            .write(true)
            .create_new(true)
            .mode(node.mode & 0o777 | 0o600)
            .open(local)?;
        let stored = self.open_stored(number, node)?;
        for offset in (0..bytes).step_by(STEP_BYTES as usize) {
            for piece in self.told(stored.read(offset, STEP_BYTES.min(bytes - offset)))? {
                copy.write_all(&piece)?;
            }
        }
        Ok(copy.set_modified(stored_attributes(number, node, self.owner).mtime)?)
    }

    pub(super) fn make(
        &self,
        folder: INodeNo,
        name: &OsStr,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Answer<Lookup> {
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
    ) -> Answer<Lookup> {
        let (mut options, mut made) = (File::options(), None);
        let kept = flags & (rustix::fs::OFlags::EXCL | rustix::fs::OFlags::TRUNC).bits() as i32;
        options.read(true).write(true).create(true).mode(mode & 0o777).custom_flags(kept);
        let found =
            self.make(folder, name, |local| options.open(local).map(|file| made = Some(file)))?;
        // A file's maker may write to it, whatever its mode.
        if let Some(file) = made.filter(|_| mode & 0o600 != 0o600) {
            self.inodes.lock().hold(found.attributes.ino, || Some(file));
        }
        Ok(found)
    }

    pub(super) fn write_to(&self, number: INodeNo, offset: u64, bytes: &[u8]) -> Answer<()> {
        self.copy_up(number, u64::MAX)?;
        Ok(self.open_local(number)?.write_all_at(bytes, offset)?)
    }

    /// Keeps a file within reach of whoever has it open, before it loses its name or its mode.
    fn hold(&self, path: &[u8]) {
        let Ok(found) = self.overlay.metadata(path) else { return };
        let mut inodes = self.inodes.lock();
        let number = inodes.number_of_local(&found);
        inodes.hold(number, || self.overlay.open(path).ok());
    }

    pub(super) fn remove(
        &self,
        folder: INodeNo,
        name: &OsStr,
        remove: fn(&Path) -> io::Result<()>,
    ) -> Answer<()> {
        let path = self.path_in(folder, name)?;
        if let Some(node) = self.shown(&path)? {
            return self.hide(&node);
        }
        self.hold(&path);
        Ok(remove(&self.overlay.local(&path))?)
    }

    pub(super) fn move_to(&self, from: (INodeNo, &OsStr), to: (INodeNo, &OsStr)) -> Answer<()> {
        let (from, to) = (self.path_in(from.0, from.1)?, self.path_in(to.0, to.1)?);
        if let Some(node) = self.shown(&from)? {
            let number = self.inodes.lock().number_of_stored(&node);
            self.copy_up(number, u64::MAX)?;
        }
        self.shown(&to)?.map_or(Ok(()), |node| self.hide(&node))?;
        let (moved, target) = (self.overlay.metadata(&from)?, self.overlay.place(&to)?);
        self.hold(&to);
        let mut inodes = self.inodes.lock();
        fs::rename(self.overlay.local(&from), target)?;
        inodes.rename(&moved, &from, &to);
        Ok(())
    }

    pub(super) fn link_to(&self, number: INodeNo, folder: INodeNo, name: &OsStr) -> Answer<Lookup> {
        // Fail as across disks, which makes most callers copy instead.
        let Thing::Local(path) = self.inode(number)?.thing else { return Err(Errno::EXDEV) };
        self.hold(&path);
        self.make(folder, name, |local| fs::hard_link(self.overlay.local(&path), local))
    }

    pub(super) fn change(
        &self,
        number: INodeNo,
        (mode, size, modified): (Option<u32>, Option<u64>, Option<TimeOrNow>),
    ) -> Answer<()> {
        if matches!(self.inode(number)?.thing, Thing::Stored(node) if node.content == Content::Folder)
        {
            return Err(Errno::EROFS);
        }
        self.copy_up(number, size.unwrap_or(u64::MAX))?;
        let path = self.inode(number)?.thing.path().to_vec();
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
