//! Folders and buckets behind one interface. This is the only crate that knows a cloud, or the Hub.
//!
//! The interface blocks, and callers overlap requests with threads. Code above it therefore runs
//! unchanged under a deterministic scheduler.

mod bucket;
mod class;
mod error;
mod folder;
mod hub;
mod link;
mod location;
mod memory;
mod origin;
mod patience;
mod private;
mod requests;
mod web;
mod zone;

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub use bucket::{
    AfterDelete, BucketRules, Census, Expiry, Harm, Hazard, ListedObject, ObjectState,
};
use bytes::Buf;
pub use bytes::Bytes;
pub use class::{Class, Speed, ThawRequest, Warmth};
pub use error::{Error, ErrorKind, Result};
pub use hub::{HubUrl, Repository};
use jiff::Timestamp;
pub use link::bandwidth::limit_bandwidth;
pub use link::{Pace, Way};
pub use location::{BucketUrl, Location, Provider, from_home};
pub use memory::MemoryStore;
pub use origin::{Origin, OriginFile};
pub use private::{create_private_folder, is_private};
pub use requests::Requests;
pub use zone::{Zone, ZoneServer};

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
    /// When the object was written, by the store's clock.
    pub modified: Timestamp,
}

/// What a store says of one object, without reading it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stat {
    pub size: u64,
    /// When the object was last written, if it is a file, which can change in place.
    pub written: Option<Timestamp>,
    /// Whether the object is in an archive class, thawed or not.
    pub is_archived: bool,
}

/// What a writer began and never finished: a multipart upload, or a folder's temporary file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unfinished {
    pub key: String,
    pub id: String,
    pub started: Timestamp,
}

/// A request that may be on its way. Calling it waits for the reply to begin.
pub type Asked<'a> = Box<dyn FnOnce() -> Result<Box<dyn Read + 'a>> + 'a>;

/// A place for objects. Keys are relative, with `/` between their parts.
///
/// A write is atomic, and durable when it returns. A write that fails may still take effect, even later.
pub trait Store: Send + Sync {
    fn location(&self) -> &Location;

    fn get(&self, key: &str) -> Result<Bytes>;

    /// The bytes in `range`, which is not empty. Fewer, or none, when the object ends sooner.
    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes>;

    /// The bytes in `range` as they arrive, so that they need not all be held at once. A distant
    /// store is asked straight away, so that one thread can have several requests in flight.
    fn ask_for_range<'a>(&'a self, key: &str, range: Range<u64>) -> Asked<'a> {
        let key = key.to_owned();
        Box::new(move || Ok(Box::new(self.get_range(&key, range)?.reader())))
    }

    fn pace(&self, way: Way) -> Pace {
        Pace::nearby(way)
    }

    /// How long to leave between two writes to one key.
    fn rewrite_pause(&self) -> Duration {
        Duration::ZERO
    }

    fn stat(&self, key: &str) -> Result<Stat>;

    /// Writes the parts, end to end, as one object.
    fn put(&self, key: &str, parts: Vec<Bytes>) -> Result<()>;

    /// Like `put`, for bytes that do no harm if they land again later, so that a late request can be
    /// repeated. It may fail early once `cancelled` is set, and the object may then exist or not.
    fn put_fixed(&self, key: &str, parts: Vec<Bytes>, _cancelled: &AtomicBool) -> Result<()> {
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
    fn thaw(&self, _key: &str, _thaw: ThawRequest) -> Result<()> {
        Ok(())
    }

    /// Writes an object only if the key is free.
    ///
    /// [`ErrorKind::Exists`] is not proof of a rival: it is also the answer to the retry of a write
    /// that landed, and S3's answer while another write is in flight. Read the key to find out.
    fn create(&self, key: &str, bytes: Bytes) -> Result<()>;

    /// Begins an object that is written in parts, which only a bucket can do. Returns the upload's id.
    fn begin_parts(&self, key: &str) -> Result<String> {
        Err(takes_no_parts(self.location(), key))
    }

    /// Uploads one part, and returns its receipt. Parts may come in any order, and all but the last
    /// are of one size.
    fn put_part(&self, key: &str, _id: &str, _index: usize, _bytes: Vec<Bytes>) -> Result<String> {
        Err(takes_no_parts(self.location(), key))
    }

    fn join_parts(&self, key: &str, _id: &str, _receipts: Vec<String>) -> Result<()> {
        Err(takes_no_parts(self.location(), key))
    }

    /// Deletes an object, and succeeds whether or not it exists.
    fn delete(&self, key: &str) -> Result<()>;

    /// Visits, in no particular order, each object below the folder `prefix` whose key sorts after `after`.
    fn list(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> Result<()>;

    fn unfinished(&self) -> Result<Vec<Unfinished>>;

    fn abandon(&self, upload: &Unfinished) -> Result<()>;

    /// Names something that is there for as long as the store is. While a folder lacks it, that folder
    /// is taken for a bare mount point: it is [`ErrorKind::Unreachable`], and nothing is written to it.
    fn recognise_by(&self, _key: &str) {}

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

fn takes_no_parts(location: &Location, key: &str) -> Error {
    Error::new(ErrorKind::Invalid, location.describe(key), "only a bucket takes an object in parts")
}

/// Opens a folder or a bucket. Nothing is created, and nothing is known to exist yet.
pub fn open(location: &Location) -> Result<Arc<dyn Store>> {
    open_in_class(location, None)
}

/// Like [`open`], for a store whose objects are written in a class.
pub fn open_in_class(location: &Location, class: Option<Class>) -> Result<Arc<dyn Store>> {
    Ok(match location {
        Location::Folder(root) => Arc::new(folder::FolderStore::new(root)),
        Location::Bucket(url) => Arc::new(bucket::Bucket::open(url, class)?),
    })
}

/// The objects at a URL, as plain files.
pub fn open_origin(url: &BucketUrl) -> Result<Box<dyn Origin>> {
    Ok(Box::new(bucket::Objects::open(url)?))
}
