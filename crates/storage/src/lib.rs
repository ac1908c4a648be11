//! Folders and buckets behind one interface. This is the only crate that knows a cloud, or the Hub.
//!
//! The interface blocks, and callers overlap requests with threads. Code above it therefore runs
//! unchanged under a deterministic scheduler.

mod bucket;
mod class;
mod error;
mod folder;
mod hub;
mod location;
mod memory;
mod origin;
mod private;
mod requests;
mod web;
mod zone;

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use bucket::{AfterDelete, BucketRules, Census, Expiry, Harm, Hazard, Listed, Standing};
use bytes::Buf;
pub use bytes::Bytes;
pub use class::{Class, Speed, Thaw, Warmth};
pub use error::{Error, ErrorKind, Result};
pub use hub::{HubUrl, Repository};
use jiff::Timestamp;
pub use location::{BucketUrl, Location, Provider, from_home};
pub use memory::Memory;
pub use origin::{Origin, OriginFile};
pub use private::{create_private_folder, is_private};
pub use requests::Requests;
pub use zone::Zone;

/// Where a store keeps the thawed copies that it does not expire by itself, under their own keys.
pub const THAWED: &str = "thawed/";

/// The entry in the price book for a store's provider and class.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ListPrice {
    pub name: &'static str,
    /// Whether the store is known to be in the region that the entry is for.
    pub is_of_its_region: bool,
}

/// An object as a listing shows it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Object {
    pub key: String,
    pub size: u64,
    /// By the store's clock.
    pub modified: Timestamp,
}

/// What a store says of one object, without reading it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stat {
    pub size: u64,
    /// When it was last written, if it is a file, which can change in place.
    pub written: Option<Timestamp>,
    /// Whether it is in an archive class, thawed or not.
    pub is_archived: bool,
}

/// What a writer began and never finished: a multipart upload, or a folder's temporary file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unfinished {
    pub key: String,
    pub id: String,
    pub started: Timestamp,
}

/// A place for objects. Keys are relative, with `/` between their parts.
///
/// A write is atomic, and durable when it returns. A write that fails may still take effect, even later.
pub trait Store: Send + Sync {
    fn location(&self) -> &Location;

    fn get(&self, key: &str) -> Result<Bytes>;

    /// The bytes in `range`, which is not empty. Fewer, or none, when the object ends sooner.
    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes>;

    /// The same bytes as they arrive, so that they need not all be held at once.
    fn open_range(&self, key: &str, range: Range<u64>) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.get_range(key, range)?.reader()))
    }

    fn stat(&self, key: &str) -> Result<Stat>;

    /// Writes the parts, end to end, as one object.
    fn put(&self, key: &str, parts: Vec<Bytes>) -> Result<()>;

    /// Like `put`, but it may fail early once `cancelled` is set. The object may then exist or not.
    fn put_unless(&self, key: &str, parts: Vec<Bytes>, _cancelled: &AtomicBool) -> Result<()> {
        self.put(key, parts)
    }

    /// Whether the object has exactly these bytes. A bucket goes by its checksums where it can,
    /// since reading a cold class back costs money or is impossible.
    fn holds(&self, key: &str, parts: &[Bytes]) -> Result<bool> {
        Ok(self.get(key)? == parts.concat())
    }

    fn warmth(&self, _key: &str) -> Result<Warmth> {
        Ok(Warmth::Readable)
    }

    /// Starts to make a frozen object readable.
    fn thaw(&self, _key: &str, _thaw: Thaw) -> Result<()> {
        Ok(())
    }

    /// Writes an object only if the key is free.
    ///
    /// [`ErrorKind::Exists`] is not proof of a rival: it is also the answer to the retry of a write
    /// that landed, and S3's answer while another write is in flight. Read the key to find out.
    fn create(&self, key: &str, bytes: Bytes) -> Result<()>;

    /// Writes an object of `size` bytes that may be too large to hold in memory.
    fn upload(&self, key: &str, size: u64, reader: &mut dyn Read) -> Result<()>;

    /// Succeeds whether or not the object exists.
    fn delete(&self, key: &str) -> Result<()>;

    /// Visits, in no particular order, each object below the folder `prefix` whose key sorts after `after`.
    fn list(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> Result<()>;

    fn unfinished(&self) -> Result<Vec<Unfinished>>;

    fn abandon(&self, upload: &Unfinished) -> Result<()>;

    /// Requests made through this handle so far, retries included.
    fn requests(&self) -> Requests;

    /// What a bucket does to objects by itself. Keys that may not read its settings get what the
    /// object at `sample` shows of them.
    fn own_rules(&self, _sample: &str) -> Result<BucketRules> {
        Ok(BucketRules::default())
    }

    fn list_price(&self) -> Option<ListPrice> {
        None
    }
}

/// Opens a folder or a bucket. Nothing is created, and nothing is known to exist yet.
pub fn open(location: &Location) -> Result<Arc<dyn Store>> {
    open_in_class(location, None)
}

/// The same, for a store whose objects are written in a class.
pub fn open_in_class(location: &Location, class: Option<Class>) -> Result<Arc<dyn Store>> {
    Ok(match location {
        Location::Folder(root) => Arc::new(folder::Folder::new(root)),
        Location::Bucket(url) => Arc::new(bucket::Bucket::open(url, class)?),
    })
}

/// The objects at a URL, as plain files.
pub fn open_origin(url: &BucketUrl) -> Result<Box<dyn Origin>> {
    Ok(Box::new(bucket::Objects::open(url)?))
}
