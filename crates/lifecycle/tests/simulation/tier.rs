//! A tier: a corner of the same memory, with the same faults, whose objects may have to be thawed.

use std::ops::Range;
use std::sync::Arc;

use tender_storage::{
    Bytes, Error, ErrorKind, Location, MemoryStore, Object, Requests, Result, Stat, Store,
    ThawRequest, Unfinished, Warmth,
};

pub(crate) const TIERS: &str = "tiers/";
/// An object has been archived behind Tender's back while its key is under this too.
pub(crate) const ARCHIVED: &str = "archived/";
/// An archived object is readable while its key is under this too.
const THAWS: &str = "thaws/";

pub(crate) struct Tier {
    inner: Arc<dyn Store>,
    /// The same objects, with no faults and no turns.
    memory: Arc<MemoryStore>,
    location: Location,
    root: String,
    is_archive: bool,
}

impl Tier {
    pub(crate) fn home(inner: Arc<dyn Store>, memory: Arc<MemoryStore>) -> Self {
        Self {
            location: inner.location().clone(),
            inner,
            memory,
            root: String::new(),
            is_archive: false,
        }
    }

    pub(crate) fn away(&self, location: &Location, is_archive: bool) -> Self {
        let (inner, memory) = (self.inner.clone(), self.memory.clone());
        Self {
            inner,
            memory,
            location: location.clone(),
            root: format!("{TIERS}{}", location.describe("")),
            is_archive,
        }
    }

    fn key(&self, key: &str) -> String {
        format!("{}{key}", self.root)
    }

    fn is_under(&self, folder: &str, key: &str) -> bool {
        self.memory.get(&format!("{folder}{}", self.key(key))).is_ok()
    }

    fn is_archived(&self, key: &str) -> bool {
        self.is_archive || self.is_under(ARCHIVED, key)
    }

    fn readable(&self, key: &str) -> Result<String> {
        match self.warmth(key)? {
            Warmth::Readable => Ok(self.key(key)),
            _ => Err(Error::new(ErrorKind::Archived, key, "it is in an archive class")),
        }
    }
}

impl Store for Tier {
    fn location(&self) -> &Location {
        &self.location
    }

    fn get(&self, key: &str) -> Result<Bytes> {
        self.inner.get(&self.readable(key)?)
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.inner.get_range(&self.readable(key)?, range)
    }

    fn put(&self, key: &str, parts: Vec<Bytes>) -> Result<()> {
        self.inner.put(&self.key(key), parts)?;
        self.memory.delete(&format!("{ARCHIVED}{}", self.key(key)))
    }

    fn stat(&self, key: &str) -> Result<Stat> {
        Ok(Stat { is_archived: self.is_archived(key), ..self.inner.stat(&self.key(key))? })
    }

    fn holds(&self, key: &str, parts: &[Bytes]) -> Result<bool> {
        self.inner.holds(&self.key(key), parts)
    }

    fn warmth(&self, key: &str) -> Result<Warmth> {
        if self.is_archived(key) && !self.is_under(THAWS, key) {
            self.inner.stat(&self.key(key)).map(|_| Warmth::Frozen)
        } else {
            Ok(Warmth::Readable)
        }
    }

    fn thaw(&self, key: &str, _thaw: ThawRequest) -> Result<()> {
        self.inner.put(&format!("{THAWS}{}", self.key(key)), Vec::new())
    }

    fn create(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.inner.create(&self.key(key), bytes)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.inner.delete(&self.key(key))
    }

    fn list(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> Result<()> {
        let root = self.key("").len();
        self.inner.list(&self.key(prefix), &self.key(after), &mut |object| {
            visit(Object { key: object.key[root..].into(), ..object })
        })
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        Ok(Vec::new())
    }

    fn abandon(&self, _upload: &Unfinished) -> Result<()> {
        Ok(())
    }

    fn requests(&self) -> Requests {
        Requests::default()
    }
}
