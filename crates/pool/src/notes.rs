//! Notes that the holders of one lease leave for each other. They cost no journal entry, the pool
//! does not interpret them, and they are swept with the lease.

use tender_storage::{Bytes, ErrorKind, Object};

use crate::error::if_present;
use crate::{Error, Lease, LeaseId, Pool, Result};

pub(crate) const NOTES: &str = "notes/";
/// A writer's number is taken again only by a restart, so the next free one is never far.
const WRITER_TRIES: u32 = 1000;
/// Keeps a second try away from the numbers that the other nodes try first.
const WRITER_STRIDE: u32 = 1 << 16;

fn key_of(lease: LeaseId, name: &str) -> String {
    format!("{}{NOTES}{name}", lease.folder())
}

impl Pool {
    pub fn read_note(&self, lease: LeaseId, name: &str) -> Result<Option<Bytes>> {
        Ok(if_present(self.store().get(&key_of(lease, name)))?.filter(|note| !note.is_empty()))
    }
}

impl Lease {
    /// Posts a note, replacing any of that name.
    pub fn post(&self, name: &str, note: Vec<u8>) -> Result<()> {
        Ok(self.pool().store().put(&key_of(self.id(), name), vec![note.into()])?)
    }

    /// Reads the note of each name, in order.
    pub fn read_notes(&self, names: &[String]) -> Result<Vec<Option<Bytes>>> {
        self.pool().transfers().map(names, |name| self.pool().read_note(self.id(), name))
    }

    /// The notes whose names start with `folder/`, each with its name for a key.
    pub fn notes(&self, folder: &str) -> Result<Vec<Object>> {
        let (mut found, start) = (Vec::new(), key_of(self.id(), "").len());
        self.pool().store().list(&key_of(self.id(), &format!("{folder}/")), "", &mut |object| {
            if object.size > 0 {
                found.push(Object { key: object.key[start..].into(), ..object })
            }
        })?;
        Ok(found)
    }

    /// Deletes notes. Without permission to delete, it empties each instead, and an empty note
    /// counts as none.
    pub fn withdraw(&self, names: &[String]) -> Result<()> {
        let delete = |name: &String| match self.pool().store().delete(&key_of(self.id(), name)) {
            Err(error) if error.kind == ErrorKind::Denied => self.post(name, Vec::new()),
            deleted => Ok(deleted?),
        };
        self.pool().transfers().map(names, delete).map(drop)
    }

    /// Claims a free writer number. No two handles may name objects alike, so each takes its number
    /// with put-if-absent.
    pub(crate) fn claim_writer(&self, first: u32) -> Result<u32> {
        let numbers =
            (0..WRITER_TRIES).filter_map(|tries| first.checked_add(tries * WRITER_STRIDE));
        for writer in numbers {
            match self
                .pool()
                .store()
                .create(&key_of(self.id(), &format!("writers/{writer}")), "taken\n".into())
            {
                Err(error) if error.kind == ErrorKind::Exists => {}
                claimed => return Ok(claimed.map(|()| writer)?),
            }
        }
        Err(Error::Refused(format!("lease {} has no room for another writer", self.id().0)))
    }
}
