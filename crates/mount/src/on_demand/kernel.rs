//! The kernel's requests for files that are fetched on demand. The mount lists nothing.

use std::ffi::OsStr;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, Filesystem, FopenFlags, Generation, INodeNo,
    InitFlags, KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory,
    ReplyEntry, ReplyOpen, Request, TimeOrNow,
};
use rustix::fs::OFlags;
use tender_pool::{Content, Entry, Mtime, ON_DEMAND_INODES};

use super::{Linked, LinkedFiles};
use crate::files::FOR_GOOD;
use crate::nodes::stored_attributes;

/// The block size that files report. Readers size their buffers by it, and a few bytes of another
/// rank's shard should cost little.
const BLOCK_BYTES: u32 = 4096;

pub(super) struct OnDemandMount(pub(super) Arc<LinkedFiles>);

fn attributes_of(number: INodeNo, entry: &Entry) -> FileAttr {
    let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    FileAttr { blksize: BLOCK_BYTES, ..stored_attributes(number, entry, owner) }
}

impl OnDemandMount {
    fn file(&self, number: INodeNo) -> Result<Arc<Linked>, Errno> {
        let at = number.0.checked_sub(ON_DEMAND_INODES.start).ok_or(Errno::EPERM)?;
        self.0.all.read().get(at as usize).cloned().ok_or(Errno::ENOENT)
    }

    /// Makes a file real. Always returns an error: if all went well, one that makes the kernel
    /// retry.
    fn make_real(&self, number: INodeNo, is_to_be_emptied: bool) -> Errno {
        let made =
            self.file(number).and_then(|file| Ok(self.0.make_real(&file, is_to_be_emptied)?));
        made.err().unwrap_or(Errno::ESTALE)
    }
}

impl Filesystem for OnDemandMount {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Without this capability, a file that is opened to be written over would be fetched first.
        let _ = config.add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let at = name.to_str().and_then(|name| name.parse::<u32>().ok());
        let number = at.map(|at| INodeNo(ON_DEMAND_INODES.start + u64::from(at)));
        match number.and_then(|number| Some(attributes_of(number, &self.file(number).ok()?.entry)))
        {
            Some(attributes) => reply.entry(&FOR_GOOD, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let root = Entry {
            path: Vec::new(),
            mode: 0o700,
            modified: Mtime::default(),
            content: Content::Folder,
        };
        let entry = self.file(number).map_or(root, |file| file.entry.clone());
        reply.attr(&FOR_GOOD, &attributes_of(number, &entry))
    }

    fn readdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: u64, reply: ReplyDirectory) {
        reply.ok()
    }

    fn open(&self, _: &Request, number: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let flags = OFlags::from_bits_retain(flags.0 as u32);
        if !flags.intersects(OFlags::WRONLY | OFlags::TRUNC) {
            self.0.has_been_opened.store(true, Relaxed);
        }
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC) {
            reply.error(self.make_real(number, flags.contains(OFlags::TRUNC)))
        } else {
            reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE)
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
        match self.file(number).and_then(|file| Ok(file.read(offset, size.into())?)) {
            Ok(bytes) => reply.data(&bytes),
            Err(error) => reply.error(error),
        }
    }

    /// A new mode, owner or time is not worth a download, and is ignored.
    fn setattr(
        &self,
        request: &Request,
        number: INodeNo,
        _: Option<u32>,
        _: Option<u32>,
        _: Option<u32>,
        size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        match size {
            Some(size) => reply.error(self.make_real(number, size == 0)),
            None => self.getattr(request, number, None, reply),
        }
    }
}
