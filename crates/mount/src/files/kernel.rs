//! The kernel's requests, and their replies.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, IoSlice};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use fuser::{
    BackingId, BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, Generation, INodeNo,
    InitFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs,
    ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use tender_pool::Content;

use super::{Answer, Lookup, MountedFiles, OpenMode};
use crate::nodes::Thing;

const NO_HANDLE: FileHandle = FileHandle(0);
const FIRST: Generation = Generation(0);
/// Where files are this large on average, a request for each open costs nothing that shows.
const LARGE_FILE_BYTES: u64 = 4 << 20;

/// Sends an error, or else does the rest with the value.
macro_rules! answer {
    ($reply:ident, $result:expr, |$value:pat_param| $then:expr) => {
        match $result {
            Ok($value) => $then,
            Err(error) => $reply.error(error),
        }
    };
}

fn enter(reply: ReplyEntry, found: Answer<Lookup>) {
    answer!(reply, found, |found| reply.entry(&found.valid_for, &found.attributes, FIRST))
}

impl MountedFiles {
    /// What the kernel is to use in place of a file in the overlay, if it may.
    fn backing(
        &self,
        number: INodeNo,
        register: impl FnOnce(&File) -> io::Result<BackingId>,
    ) -> Option<Arc<BackingId>> {
        if self.opens != OpenMode::PassedThrough {
            return None;
        }
        let file = self.open_local(number).ok()?;
        let mut inodes = self.inodes.lock();
        inodes
            .get(number)?
            .backing
            .get_or_insert_with(|| register(&file).ok().map(Arc::new))
            .clone()
    }
}

impl Filesystem for MountedFiles {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.feed.note_mounted();
        let _ = config.set_max_background(64);
        for flag in [
            InitFlags::FUSE_DO_READDIRPLUS,
            InitFlags::FUSE_PARALLEL_DIROPS,
            InitFlags::FUSE_CACHE_SYMLINKS,
        ] {
            let _ = config.add_capabilities(flag);
        }
        // A stored file is never passed through: the kernel would read the cache's bytes unchecked.
        let version = self.feed.version();
        if version.bytes / version.files.max(1) >= LARGE_FILE_BYTES
            && self.owner.0 == 0
            && config.add_capabilities(InitFlags::FUSE_PASSTHROUGH).is_ok()
            && config.set_max_stack_depth(1).is_ok()
        {
            self.opens = OpenMode::PassedThrough;
        } else if config.capabilities().contains(InitFlags::FUSE_NO_OPEN_SUPPORT) {
            self.opens = OpenMode::Unannounced;
        }
        Ok(())
    }

    fn lookup(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let found = self.path_in(folder, name).and_then(|path| self.find(path));
        enter(reply, found.inspect(|found| self.remember(found)))
    }

    fn forget(&self, _: &Request, number: INodeNo, lookups: u64) {
        self.inodes.lock().forget(number, lookups);
    }

    fn getattr(&self, _: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(reply, self.attributes(number), |(attributes, time)| reply.attr(&time, &attributes))
    }

    fn readlink(&self, _: &Request, number: INodeNo, reply: ReplyData) {
        let target = self.inode(number).and_then(|inode| match inode.thing {
            Thing::Stored(ref node) if let Content::Link(target) = &node.content => {
                Ok(target.clone())
            }
            Thing::Stored(_) => Err(Errno::EINVAL),
            Thing::Local(path) => {
                Ok(fs::read_link(self.overlay.local(&path))?.as_os_str().as_bytes().into())
            }
        });
        answer!(reply, target, |target| reply.data(&target))
    }

    fn open(&self, _: &Request, number: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.backing(number, |file| reply.open_backing(file)) {
            Some(backing) => reply.opened_passthrough(NO_HANDLE, FopenFlags::empty(), &backing),
            None if self.opens == OpenMode::Unannounced => reply.error(Errno::ENOSYS),
            None => reply.opened(NO_HANDLE, FopenFlags::FOPEN_KEEP_CACHE),
        }
    }

    fn read(
        &self,
        _: &Request,
        number: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let pieces = self.inode(number).and_then(|inode| match inode.thing {
            Thing::Stored(node) => {
                let file = inode.stored.map_or_else(|| self.open_stored(number, &node), Ok)?;
                let pieces = self.told(file.read(offset, size.into()))?;
                self.count_read(pieces.iter().map(|piece| piece.len()).sum());
                Ok(pieces)
            }
            Thing::Local(_) => {
                let file = self.open_local(number)?;
                let left = file.metadata()?.len().saturating_sub(offset);
                let mut bytes = vec![0; left.min(size.into()) as usize];
                Ok(file.read_exact_at(&mut bytes, offset).map(|()| vec![bytes.into()])?)
            }
        });
        answer!(reply, pieces, |pieces| {
            reply.data_vectored(&Vec::from_iter(pieces.iter().map(|piece| IoSlice::new(piece))))
        })
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let handle = FileHandle(self.handles.fetch_add(1, Relaxed));
        reply.opened(handle, FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE);
    }

    fn readdir(
        &self,
        _: &Request,
        folder: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let listed = self.listed((folder, handle.0, offset), |next, name, found| {
            reply.add(found.attributes.ino, next, found.attributes.kind, name)
        });
        answer!(reply, listed, |()| reply.ok())
    }

    fn readdirplus(
        &self,
        _: &Request,
        folder: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let listed = self.listed((folder, handle.0, offset), |next, name, found| {
            let Lookup { attributes, valid_for, .. } = found;
            let is_full = reply.add(attributes.ino, next, name, valid_for, attributes, FIRST);
            // The kernel does not count the two dots.
            if !is_full && next > 2 {
                self.remember(found);
            }
            is_full
        });
        answer!(reply, listed, |()| reply.ok())
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.listings.lock().remove(&handle.0);
        reply.ok();
    }

    /// Reports the file system's sizes. The free space is the overlay's.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        const BLOCK: u64 = 4096;
        let (version, disk) = (self.feed.version(), self.overlay.disk());
        let (free, inodes) =
            disk.map_or((0, 0), |disk| (disk.f_bavail * disk.f_frsize / BLOCK, disk.f_favail));
        let (blocks, files) = (version.bytes.div_ceil(BLOCK) + free, version.files + inodes);
        reply.statfs(blocks, free, free, files, inodes, BLOCK as u32, 255, BLOCK as u32);
    }

    fn create(
        &self,
        _: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        answer!(reply, self.make_file(folder, name, mode & !umask, flags), |found| {
            let (Lookup { attributes, valid_for, .. }, flags) = (&found, FopenFlags::empty());
            match self.backing(attributes.ino, |file| reply.open_backing(file)) {
                Some(backing) => reply
                    .created_passthrough(valid_for, attributes, FIRST, NO_HANDLE, flags, &backing),
                None => reply.created(valid_for, attributes, FIRST, NO_HANDLE, flags),
            }
        })
    }

    fn write(
        &self,
        _: &Request,
        number: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let written = self.write_to(number, offset, bytes);
        answer!(reply, written, |()| reply.written(bytes.len() as u32))
    }

    fn fsync(&self, _: &Request, number: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let synced = self.open_local(number).map_or(Ok(()), |file| Ok(file.sync_all()?));
        answer!(reply, synced, |()| reply.ok())
    }

    fn setattr(
        &self,
        _: &Request,
        number: INodeNo,
        mode: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let changed =
            self.change(number, (mode, size, modified)).and_then(|()| self.attributes(number));
        answer!(reply, changed, |(attributes, time)| reply.attr(&time, &attributes))
    }

    fn mkdir(
        &self,
        _: &Request,
        folder: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        enter(
            reply,
            self.make(folder, name, |local| DirBuilder::new().mode(mode & !umask).create(local)),
        )
    }

    fn symlink(
        &self,
        _: &Request,
        folder: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        enter(reply, self.make(folder, name, |local| std::os::unix::fs::symlink(target, local)))
    }

    fn link(&self, _: &Request, number: INodeNo, folder: INodeNo, name: &OsStr, reply: ReplyEntry) {
        enter(reply, self.link_to(number, folder, name))
    }

    fn unlink(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer!(reply, self.remove(folder, name, |local| fs::remove_file(local)), |()| reply.ok())
    }

    fn rmdir(&self, _: &Request, folder: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer!(reply, self.remove(folder, name, |local| fs::remove_dir(local)), |()| reply.ok())
    }

    fn rename(
        &self,
        _: &Request,
        folder: INodeNo,
        name: &OsStr,
        to_folder: INodeNo,
        to_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        // The kernel has already seen to it that nothing is replaced, if that was asked.
        let moved = if flags.difference(RenameFlags::RENAME_NOREPLACE).is_empty() {
            self.move_to((folder, name), (to_folder, to_name))
        } else {
            Err(Errno::EINVAL)
        };
        answer!(reply, moved, |()| reply.ok())
    }
}
