//! The file system: a version's entries, and beside them or in their place the overlay's.
//!
//! A version never changes, so the kernel may keep its names, attributes and pages for good. It is
//! also told not to announce opens and closes, which leaves a warm read with no request at all.

mod kernel;
mod writes;

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fuser::{Errno, FileAttr, INodeNo};
use parking_lot::{Mutex, RwLock};
use tender_pool::{Feed, FeedFile, TreeNode};

use crate::nodes::{Inode, Inodes, Thing, stored_attributes};
use crate::overlay::Overlay;

pub(crate) const FOR_GOOD: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long the kernel may cache overlay entries, since someone may change the overlay's own
/// folder.
const BRIEFLY: Duration = Duration::from_secs(1);
const WARNINGS_APART: Duration = Duration::from_secs(10);

type Answer<T> = Result<T, Errno>;

pub(crate) struct MountedFiles {
    feed: Feed,
    overlay: Overlay,
    bytes_read: Arc<AtomicU64>,
    inodes: Mutex<Inodes>,
    /// The stored paths that have been removed or replaced. The next mount has the version whole again.
    hidden: RwLock<HashSet<Vec<u8>>>,
    /// Held while a stored file is copied to the overlay.
    copying: Mutex<()>,
    /// The listings of open folders, by handle.
    listings: Mutex<HashMap<u64, Arc<Listing>>>,
    handles: AtomicU64,
    owner: (u32, u32),
    opens: OpenMode,
    warned: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OpenMode {
    Answered,
    /// Opens are announced, and the kernel reads and writes the overlay's files by itself.
    PassedThrough,
    Unannounced,
}

struct Listing {
    stored: Vec<TreeNode>,
    local: Vec<OsString>,
}

/// Something that has a name, and for how long the kernel may believe it.
struct Lookup {
    thing: Thing,
    attributes: FileAttr,
    valid_for: Duration,
}

impl MountedFiles {
    pub(crate) fn new(
        feed: Feed,
        overlay: Overlay,
        bytes_read: Arc<AtomicU64>,
    ) -> tender_pool::Result<Self> {
        let inodes = Mutex::new(Inodes::new(feed.find(b"")?));
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let (hidden, copying, listings, handles, warned) = Default::default();
        let opens = OpenMode::Answered;
        Ok(Self {
            feed,
            overlay,
            bytes_read,
            inodes,
            hidden,
            copying,
            listings,
            handles,
            owner,
            opens,
            warned,
        })
    }

    /// Tells whoever mounted the cause of an error, since the reader sees only an I/O error.
    fn told<T>(&self, result: tender_pool::Result<T>) -> Answer<T> {
        result.map_err(|error| {
            let warned = &mut *self.warned.lock();
            if warned.is_none_or(|then| then.elapsed() > WARNINGS_APART) {
                *warned = Some(Instant::now());
                self.feed
                    .reader()
                    .warn(&format!("a read of {} failed: {error}", self.feed.version()));
            }
            Errno::EIO
        })
    }

    fn inode(&self, number: INodeNo) -> Answer<Inode> {
        self.inodes.lock().get(number).cloned().ok_or(Errno::ESTALE)
    }

    fn path_in(&self, folder: INodeNo, name: &OsStr) -> Answer<Vec<u8>> {
        Ok(match self.inode(folder)?.thing.path() {
            b"" => name.as_bytes().into(),
            above => [above, name.as_bytes()].join(&b'/'),
        })
    }

    fn stored(&self, node: TreeNode) -> Lookup {
        let number = self.inodes.lock().number_of_stored(&node);
        let attributes = stored_attributes(number, &node, self.owner);
        Lookup { thing: Thing::Stored(node), attributes, valid_for: FOR_GOOD }
    }

    fn local(&self, path: Vec<u8>) -> Answer<Lookup> {
        let found = self.overlay.metadata(&path)?;
        let attributes = self.inodes.lock().local_attributes(&found)?;
        Ok(Lookup { thing: Thing::Local(path), attributes, valid_for: BRIEFLY })
    }

    /// The version's entry at a path, unless that has been removed or replaced.
    fn shown(&self, path: &[u8]) -> Answer<Option<TreeNode>> {
        if self.hidden.read().contains(path) { Ok(None) } else { self.told(self.feed.lookup(path)) }
    }

    fn shown_in(&self, folder: &[u8]) -> Answer<Vec<TreeNode>> {
        let mut children = self.told(self.feed.children(folder))?;
        let hidden = self.hidden.read();
        children.retain(|node| !hidden.contains(&node.path[..]));
        Ok(children)
    }

    fn find(&self, path: Vec<u8>) -> Answer<Lookup> {
        match self.shown(&path)? {
            Some(node) => Ok(self.stored(node)),
            None => self.local(path),
        }
    }

    fn remember(&self, found: &Lookup) {
        self.inodes.lock().remember(found.attributes.ino, found.thing.clone());
    }

    fn attributes(&self, number: INodeNo) -> Answer<(FileAttr, Duration)> {
        match self.inode(number)? {
            Inode { thing: Thing::Stored(node), .. } => {
                Ok((stored_attributes(number, &node, self.owner), FOR_GOOD))
            }
            Inode { local: Some(file), .. } => {
                Ok((self.inodes.lock().local_attributes(&file.metadata()?)?, BRIEFLY))
            }
            Inode { thing: Thing::Local(path), .. } => {
                let attributes = self.local(path)?.attributes;
                if attributes.ino == number {
                    Ok((attributes, BRIEFLY))
                } else {
                    Err(Errno::ESTALE)
                }
            }
        }
    }

    fn list(&self, folder: INodeNo) -> Answer<Listing> {
        let thing = self.inode(folder)?.thing;
        let stored = match &thing {
            Thing::Stored(node) => self.shown_in(&node.path)?,
            Thing::Local(_) => Vec::new(),
        };
        let mut local = self.overlay.children(thing.path());
        local.retain(|name| {
            stored.binary_search_by(|node| node.name().cmp(name.as_bytes())).is_err()
        });
        Ok(Listing { stored, local })
    }

    /// A folder's entries from an offset on, each with the offset of the next.
    fn listed(
        &self,
        (folder, handle, offset): (INodeNo, u64, u64),
        mut add: impl FnMut(u64, &OsStr, &Lookup) -> bool,
    ) -> Answer<()> {
        let known = self.listings.lock().get(&handle).cloned().filter(|_| offset > 0);
        let listing = known.map_or_else(|| self.list(folder).map(Arc::new), Ok)?;
        self.listings.lock().insert(handle, listing.clone());
        let (Listing { stored, local }, (attributes, valid_for)) =
            (&*listing, self.attributes(folder)?);
        let itself = Lookup { thing: self.inode(folder)?.thing, attributes, valid_for };
        for index in offset as usize..2 + stored.len() + local.len() {
            let mut add =
                |name: &[u8], found: &Lookup| add(index as u64 + 1, OsStr::from_bytes(name), found);
            let is_full = match index.checked_sub(2) {
                None => add(&b".."[..=index], &itself),
                Some(at) if let Some(node) = stored.get(at) => {
                    add(node.name(), &self.stored(node.clone()))
                }
                Some(at) => {
                    let name = &local[at - stored.len()];
                    let found = self.local(self.path_in(folder, name)?);
                    found.is_ok_and(|found| add(name.as_bytes(), &found))
                }
            };
            if is_full {
                break;
            }
        }
        Ok(())
    }

    fn open_stored(&self, number: INodeNo, node: &TreeNode) -> Answer<Arc<FeedFile>> {
        let file = Arc::new(self.told(self.feed.open(node))?);
        match file
            .is_large()
            .then(|| self.inodes.lock())
            .as_mut()
            .and_then(|inodes| inodes.get(number))
        {
            Some(inode) => Ok(inode.stored.get_or_insert(file).clone()),
            None => Ok(file),
        }
    }

    fn open_local(&self, number: INodeNo) -> Answer<Arc<File>> {
        match self.inode(number)? {
            Inode { thing: Thing::Stored(_), .. } => Err(Errno::EROFS),
            Inode { local: Some(file), .. } => Ok(file),
            Inode { thing: Thing::Local(path), .. } => {
                let file = self.overlay.open(&path)?;
                let is_it = self.inodes.lock().number_of_local(&file.metadata()?) == number;
                if is_it { Ok(file.into()) } else { Err(Errno::ESTALE) }
            }
        }
    }

    fn count_read(&self, bytes: usize) {
        self.bytes_read.fetch_add(bytes as u64, Relaxed);
    }
}
