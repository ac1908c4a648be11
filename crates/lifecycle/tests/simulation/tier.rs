//! A tier: a corner of the same memory, with the same faults, which may have to be thawed.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use tender_storage::{
    Bytes, Error, ErrorKind, Location, Object, Requests, Result, Store, Thaw, Unfinished, Warmth,
};

pub(crate) const TIERS: &str = "tiers/";
/// An archived object is readable while its key is under this too.
const THAWS: &str = "thaws/";

pub(crate) struct Tier {
    pub(crate) inner: Arc<dyn Store>,
    pub(crate) location: Location,
    pub(crate) is_archive: bool,
}

impl Tier {
    fn key(&self, key: &str) -> String {
        format!("{TIERS}{}", self.location.describe(key))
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
        self.inner.put(&self.key(key), parts)
    }

    fn holds(&self, key: &str, parts: &[Bytes]) -> Result<bool> {
        self.inner.holds(&self.key(key), parts)
    }

    fn warmth(&self, key: &str) -> Result<Warmth> {
        match self.is_archive.then(|| self.inner.get(&format!("{THAWS}{}", self.key(key)))) {
            None | Some(Ok(_)) => Ok(Warmth::Readable),
            Some(Err(error)) if error.kind == ErrorKind::NotFound => {
                self.inner.get(&self.key(key)).map(|_| Warmth::Frozen)
            }
            Some(Err(error)) => Err(error),
        }
    }

    fn thaw(&self, key: &str, _thaw: Thaw) -> Result<()> {
        self.inner.put(&format!("{THAWS}{}", self.key(key)), Vec::new())
    }

    fn create(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.inner.create(&self.key(key), bytes)
    }

    fn upload(&self, key: &str, size: u64, reader: &mut dyn Read) -> Result<()> {
        self.inner.upload(&self.key(key), size, reader)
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
