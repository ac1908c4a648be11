//! A store in memory, for tests and simulations.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::{Error, ErrorKind, Location, Object, Requests, Result, Stat, Store, Unfinished};

/// A store in memory. Its clock stands still until it is set.
pub struct MemoryStore {
    location: Location,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    objects: BTreeMap<String, (Bytes, Timestamp)>,
    now: Timestamp,
    requests: Requests,
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self { location: Location::Folder("memory".into()), inner: Mutex::default() }
    }
}

impl MemoryStore {
    pub fn set_time(&self, now: Timestamp) {
        self.inner.lock().now = now;
    }

    fn write(&self, key: &str, bytes: Bytes, replace: bool) -> Result<()> {
        let inner = &mut *self.inner.lock();
        inner.requests.writes += 1;
        if !replace && inner.objects.contains_key(key) {
            return Err(Error::new(ErrorKind::Exists, key, "already exists"));
        }
        inner.objects.insert(key.into(), (bytes, inner.now));
        Ok(())
    }
}

impl Store for MemoryStore {
    fn location(&self) -> &Location {
        &self.location
    }

    fn get(&self, key: &str) -> Result<Bytes> {
        let mut inner = self.inner.lock();
        inner.requests.reads += 1;
        let found = inner.objects.get(key).map(|(bytes, _)| bytes.clone());
        found.ok_or_else(|| Error::new(ErrorKind::NotFound, key, "no such object"))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let bytes = self.get(key)?;
        let within = |offset: u64| offset.min(bytes.len() as u64) as usize;
        Ok(bytes.slice(within(range.start)..within(range.end)))
    }

    fn stat(&self, key: &str) -> Result<Stat> {
        let size = self.get(key)?.len() as u64;
        let written = self.inner.lock().objects.get(key).map(|(_, time)| *time);
        Ok(Stat { size, written, is_archived: false })
    }

    fn put(&self, key: &str, parts: Vec<Bytes>) -> Result<()> {
        self.write(key, parts.concat().into(), true)
    }

    fn create(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.write(key, bytes, false)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.inner.lock().objects.remove(key);
        Ok(())
    }

    fn list(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> Result<()> {
        let mut inner = self.inner.lock();
        inner.requests.lists += 1;
        let found: Vec<_> =
            (inner.objects.range::<str, _>((Bound::Excluded(after.max(prefix)), Bound::Unbounded)))
                .take_while(|(key, _)| key.starts_with(prefix))
                .map(|(key, (bytes, modified))| Object {
                    key: key.clone(),
                    size: bytes.len() as u64,
                    modified: *modified,
                })
                .collect();
        drop(inner);
        found.into_iter().for_each(visit);
        Ok(())
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        Ok(Vec::new())
    }

    fn abandon(&self, _upload: &Unfinished) -> Result<()> {
        Ok(())
    }

    fn requests(&self) -> Requests {
        self.inner.lock().requests
    }
}
