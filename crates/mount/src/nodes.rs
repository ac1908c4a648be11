//! The inodes that the kernel knows.
//!
//! A stored entry's number is a hash of its path, so it is the same on every machine and in every
//! mount. One in the overlay has its local number, which follows it through a rename. A stored file
//! that is copied to the overlay keeps its number for as long as the kernel knows it.

use std::collections::{HashMap, VecDeque};
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{BackingId, FileAttr, FileType, INodeNo};
use tender_codec::Hash;
use tender_pool::{Content, Entry, FeedFile, TreeNode};

const LOCAL: u64 = 1 << 62;
/// The most files held open that still have a name. The kernel does not say when it is done with
/// one.
const HELD_MAX: usize = 128;
/// The block size that files report. Readers size their buffers by it.
const BLOCK_BYTES: u32 = 128 << 10;

#[derive(Clone)]
pub(crate) enum Thing {
    Stored(TreeNode),
    Local(Vec<u8>),
}

impl Thing {
    pub(crate) fn path(&self) -> &[u8] {
        match self {
            Self::Stored(node) => &node.path,
            Self::Local(path) => path,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Inode {
    pub(crate) thing: Thing,
    /// A large stored file, once it has been read.
    pub(crate) stored: Option<Arc<FeedFile>>,
    /// A local file that may have no name any more, or no permission to be opened again.
    pub(crate) local: Option<Arc<File>>,
    /// The backing file for passthrough. Every open of an inode must give the kernel the same one,
    /// or none.
    pub(crate) backing: Option<Option<Arc<BackingId>>>,
    /// The local number of its copy in the overlay, if it was a stored file.
    copy: Option<u64>,
    lookups: u64,
}

pub(crate) struct Inodes {
    known: HashMap<u64, Inode>,
    /// The inodes whose files were last held open, oldest first.
    held: VecDeque<INodeNo>,
    /// The inode numbers that copies of stored files keep, by the copies' local numbers.
    copies: HashMap<u64, INodeNo>,
}

fn inode(thing: Thing) -> Inode {
    Inode { thing, stored: None, local: None, backing: None, copy: None, lookups: 0 }
}

impl Inodes {
    pub(crate) fn new(root: TreeNode) -> Self {
        Self {
            known: [(INodeNo::ROOT.0, inode(Thing::Stored(root)))].into(),
            held: VecDeque::new(),
            copies: HashMap::new(),
        }
    }

    pub(crate) fn get(&mut self, number: INodeNo) -> Option<&mut Inode> {
        self.known.get_mut(&number.0)
    }

    pub(crate) fn number_of_stored(&self, node: &TreeNode) -> INodeNo {
        let first = u64::from_le_bytes(Hash::of(&node.path).prefix()) % (LOCAL / 2) + 2;
        let is_free = |number: &u64| {
            self.known.get(number).is_none_or(|known| known.thing.path() == node.path)
        };
        INodeNo((first..).find(is_free).unwrap_or(first))
    }

    pub(crate) fn number_of_local(&self, found: &Metadata) -> INodeNo {
        self.copies.get(&found.ino()).copied().unwrap_or(INodeNo(LOCAL | found.ino()))
    }

    pub(crate) fn local_attributes(&self, found: &Metadata) -> std::io::Result<FileAttr> {
        Ok(FileAttr { ino: self.number_of_local(found), ..found.try_into()? })
    }

    /// Records that a stored file is this file in the overlay from now on.
    pub(crate) fn note_copy(&mut self, number: INodeNo, copy: &Metadata) {
        let Some(known) = self.get(number) else { return };
        (known.thing, known.stored) = (Thing::Local(known.thing.path().into()), None);
        // The kernel has its pages already, and cannot also pass it through.
        (known.copy, known.backing) = (Some(copy.ino()), Some(None));
        self.copies.insert(copy.ino(), number);
    }

    /// Counts a reply that gives the kernel this inode.
    pub(crate) fn remember(&mut self, number: INodeNo, thing: Thing) -> &mut Inode {
        let known = self.known.entry(number.0).or_insert_with(|| inode(thing.clone()));
        // A lookup that raced with the copying may still have found the stored file.
        if known.copy.is_none() || matches!(thing, Thing::Local(_)) {
            known.thing = thing;
        }
        known.lookups += 1;
        known
    }

    pub(crate) fn hold(&mut self, number: INodeNo, open: impl FnOnce() -> Option<File>) {
        let Some(inode) = self.get(number).filter(|inode| inode.local.is_none()) else { return };
        inode.local = open().map(Arc::new);
        self.held.push_back(number);
        let oldest = (self.held.len() > HELD_MAX).then(|| self.held.pop_front()).flatten();
        if let Some(inode) = oldest.and_then(|oldest| self.get(oldest)) {
            inode.local.take_if(|file| file.metadata().is_ok_and(|found| found.nlink() > 0));
        }
    }

    pub(crate) fn forget(&mut self, number: INodeNo, lookups: u64) {
        let Some(known) = self.get(number).filter(|_| number != INodeNo::ROOT) else { return };
        known.lookups = known.lookups.saturating_sub(lookups);
        if known.lookups == 0 {
            let copy = self.known.remove(&number.0).and_then(|known| known.copy);
            copy.inspect(|copy| _ = self.copies.remove(copy));
        }
    }

    pub(crate) fn rename(&mut self, moved: &Metadata, from: &[u8], to: &[u8]) {
        let rename = |inode: &mut Inode| {
            if let Thing::Local(path) = &mut inode.thing
                && let Some(rest @ ([] | [b'/', ..])) = path.strip_prefix(from)
            {
                *path = [to, rest].concat();
            }
        };
        if moved.is_dir() {
            self.known.values_mut().for_each(rename)
        } else {
            self.get(self.number_of_local(moved)).into_iter().for_each(rename)
        }
    }
}

pub(crate) fn kind_of(node: &Entry) -> FileType {
    match node.content {
        Content::Folder => FileType::Directory,
        Content::Link(_) => FileType::Symlink,
        Content::File(_) => FileType::RegularFile,
    }
}

/// A stored entry's attributes. Everything is the mounting user's, and folders are writable, for
/// the overlay's sake.
pub(crate) fn stored_attributes(number: INodeNo, node: &Entry, (uid, gid): (u32, u32)) -> FileAttr {
    let (size, mode) = match &node.content {
        Content::Folder => (4096, node.mode | 0o700),
        Content::Link(target) => (target.len() as u64, 0o777),
        Content::File(file) => (file.size, node.mode | 0o400),
    };
    let whole = Duration::from_secs(node.modified.seconds.unsigned_abs());
    let time = if node.modified.seconds < 0 {
        UNIX_EPOCH.checked_sub(whole)
    } else {
        UNIX_EPOCH.checked_add(whole)
    };
    let nanos = Duration::from_nanos(node.modified.nanos.into());
    let time: SystemTime = time.and_then(|time| time.checked_add(nanos)).unwrap_or(UNIX_EPOCH);
    FileAttr {
        ino: number,
        size,
        blocks: size.div_ceil(512),
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: kind_of(node),
        perm: (mode & 0o1777) as u16,
        nlink: 1,
        uid,
        gid,
        rdev: 0,
        blksize: BLOCK_BYTES,
        flags: 0,
    }
}
