//! Asking a zone's server for chunks before asking the pool.
//!
//! The reply is the chunks, decoded, end to end. The server is not trusted: each is checked against
//! the hash in the pool's own table, and from the first fault on the pool is asked instead.

use std::collections::VecDeque;
use std::io::Read;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use tender_codec::Hash;
use tender_storage::Zone;

use crate::chunk_set::Stretch;
use crate::read::{Visit, Want};
use crate::{ChunkSet, Error, Reader, Result, VersionId};

const REQUEST_CHUNKS_MAX: usize = 1 << 16;

/// The body of a request to a zone's server.
#[derive(Debug, Serialize, Deserialize)]
pub struct ChunkRequest {
    /// The pool's id.
    pub pool: String,
    pub version: VersionId,
    chunks: Vec<Stretch>,
}

impl ChunkRequest {
    /// Refuses any chunk that is not the version's.
    pub(crate) fn wants(&self, pool: &Reader, needs: &ChunkSet) -> Result<Vec<Want<()>>> {
        let count: u64 = self.chunks.iter().map(|stretch| u64::from(stretch.2)).sum();
        if count > REQUEST_CHUNKS_MAX as u64 {
            return Err(Error::Refused(format!("a request may name {REQUEST_CHUNKS_MAX} chunks")));
        }
        if !self.chunks.iter().all(|&stretch| needs.covers(stretch)) {
            return Err(Error::Missing(format!("{} has no such chunk", self.version)));
        }
        let addresses = self.chunks.iter().flat_map(|stretch| stretch.addresses());
        addresses.map(|address| Ok(Want::new(address, pool.slot(address)?))).collect()
    }
}

impl Reader {
    /// Chunks from beyond this machine, in order.
    pub(super) fn fetch_chunks<T>(&self, wants: Vec<Want<T>>, visit: Visit<'_, T>) -> Result<()> {
        let mut wants = VecDeque::from(wants);
        let version = self.cache_view().map(|view| &view.version);
        if let Some((zone, version)) = self.options().zone.as_deref().zip(version) {
            while !wants.is_empty() && zone.is_up() {
                let fault = self.ask_zone(zone, version, &mut wants, visit)?;
                if let Some(cause) = fault.filter(|_| zone.set_aside()) {
                    self.warn(&format!("reading from the pool, and not through {zone}: {cause}"));
                }
            }
        }
        self.fetch(wants.into(), &mut |want, fetched| {
            self.traffic().pool.fetch_add(want.slot.size.into(), Relaxed);
            visit(want, fetched.map(|fetched| fetched.chunk))
        })
    }

    /// Takes the chunks that arrive off the front of `wants`, and returns the server's fault if it had one.
    fn ask_zone<T>(
        &self,
        zone: &Zone,
        version: &VersionId,
        wants: &mut VecDeque<Want<T>>,
        visit: Visit<'_, T>,
    ) -> Result<Option<String>> {
        let (count, mut chunks) = (wants.len().min(REQUEST_CHUNKS_MAX), Vec::<Stretch>::new());
        for &Want { address, .. } in wants.iter().take(count) {
            match chunks.last_mut() {
                Some(last) if (last.0, last.ordinals().end) == (address.shelf, address.ordinal) => {
                    last.2 += 1
                }
                _ => chunks.push(Stretch::of(address)),
            }
        }
        let request =
            ChunkRequest { pool: self.state().pool.clone(), version: version.clone(), chunks };
        let mut reply = match zone.ask(serde_json::to_vec(&request).unwrap_or_default()) {
            Ok(reply) => reply,
            Err(cause) => return Ok(Some(cause)),
        };
        let mut buffer = Vec::new();
        for _ in 0..count {
            let Some(want) = wants.pop_front() else { break };
            buffer.resize(want.slot.size as usize, 0);
            let fault = match reply.read_exact(&mut buffer) {
                Ok(()) if Hash::of(&buffer) == want.slot.hash => {
                    self.traffic().zone.fetch_add(buffer.len() as u64, Relaxed);
                    visit(want, Ok(&buffer))?;
                    continue;
                }
                Ok(()) => "it sent wrong bytes",
                Err(_) => "its reply broke off",
            };
            wants.push_front(want);
            return Ok(Some(fault.into()));
        }
        Ok(None)
    }
}
