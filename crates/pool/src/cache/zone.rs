//! Asking a zone's servers for chunks before asking the pool.
//!
//! Each cell belongs to the server that scores highest for it, so clients agree without the servers
//! knowing each other, and one that is lost or added moves only its own share.
//!
//! A reply has each chunk as a frame with no bases, after its length in four bytes, low byte first.
//! No server is trusted: each chunk is checked against the hash in the pool's own table.

use std::collections::VecDeque;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use tender_codec::Hash;
use tender_storage::{Zone, ZoneServer};

use super::Cell;
use crate::chunk_set::Stretch;
use crate::want::{Visit, Want};
use crate::{ChunkSet, Error, Reader, Result, VersionId};

/// How many bytes a frame may exceed its chunk by, as it does when the chunk is stored raw.
const FRAME_EXCESS_MAX: u32 = 64;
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
    /// The chunks that the request asks for. Refuses any that the version does not need.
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

/// A server that has failed, by its place in the list, and how.
type Fault = (usize, String);

/// The place in `ids` of the server that has a cell, which is given by its shelf's family and its place on the shelf.
fn owner_among<'a>(ids: impl Iterator<Item = &'a str>, cell: (u64, usize)) -> usize {
    ids.enumerate().max_by_key(|(_, id)| score(id, cell)).map_or(0, |(at, _)| at)
}

/// A server's score for a cell. A server ranks each run of neighbouring cells by their hashes, and
/// its score is the rank. So each has as many high scores as any other, and shares vary about 30%
/// less than with the hashes alone.
fn score(id: &str, (family, index): (u64, usize)) -> (usize, [u8; 32]) {
    const RUN: usize = 32;
    let hash_of = |index: usize| {
        Hash::of_parts(&[&family.to_le_bytes(), &(index as u64).to_le_bytes(), id.as_bytes()]).0
    };
    let (own, first) = (hash_of(index), index - index % RUN);
    ((first..first + RUN).filter(|other| hash_of(*other) < own).count(), own)
}

impl Reader {
    pub(crate) fn zone(&self) -> Option<&Zone> {
        self.cache_view().and(self.options().zone.as_deref())
    }

    /// Fetches chunks from the zone or the pool, and visits them in order.
    pub(super) fn fetch_chunks<T>(&self, wants: Vec<Want<T>>, visit: Visit<'_, T>) -> Result<()> {
        let mut wants = VecDeque::from(wants);
        if let Some((zone, view)) = self.zone().zip(self.cache_view()).filter(|_| !wants.is_empty())
        {
            let mut servers = zone.servers();
            while !servers.is_empty() {
                let owners = self.owners_of(&wants, &servers);
                if owners.is_empty() {
                    break;
                }
                let fault = self.ask_zone(&servers, &owners, &view.version, &mut wants, visit)?;
                let Some((at, cause)) = fault else { continue };
                let server = servers.remove(at);
                if server.set_aside() {
                    let other = if servers.is_empty() {
                        "from the pool"
                    } else {
                        "through the zone's other servers"
                    };
                    self.warn(&format!("reading {other}, and not through {server}: {cause}"));
                }
            }
        }
        self.fetch(wants.into(), &mut |want, fetched| {
            self.traffic().pool.fetch_add(want.slot.size.into(), Relaxed);
            visit(want, fetched.map(|fetched| fetched.chunk))
        })
    }

    /// The server of each of the first chunks. The list ends at a chunk that a tidy has dropped,
    /// which the pool then explains.
    fn owners_of<T>(&self, wants: &VecDeque<Want<T>>, servers: &[Arc<ZoneServer>]) -> Vec<usize> {
        let mut last = None::<(Cell, usize)>;
        let owner = |want: &Want<T>| {
            if last.as_ref().is_none_or(|(cell, _)| !cell.contains(want.address)) {
                let cell = self.cell_of(want.address).ok()?;
                let owner = owner_among(servers.iter().map(|server| server.id()), cell.place());
                last = Some((cell, owner));
            }
            last.as_ref().map(|(_, owner)| *owner)
        };
        wants.iter().take(REQUEST_CHUNKS_MAX).map_while(owner).collect()
    }

    /// Makes one request of each of the `owners`, and takes the chunks that arrive off the front of `wants`.
    fn ask_zone<T>(
        &self,
        servers: &[Arc<ZoneServer>],
        owners: &[usize],
        version: &VersionId,
        wants: &mut VecDeque<Want<T>>,
        visit: Visit<'_, T>,
    ) -> Result<Option<Fault>> {
        let mut asked = vec![Vec::<Stretch>::new(); servers.len()];
        for (&Want { address, .. }, &owner) in wants.iter().zip(owners) {
            match asked[owner].last_mut() {
                Some(last) if (last.0, last.ordinals().end) == (address.shelf, address.ordinal) => {
                    last.2 += 1
                }
                _ => asked[owner].push(Stretch::of(address)),
            }
        }
        let mut replies = std::collections::BTreeMap::new();
        for (at, chunks) in asked.into_iter().enumerate().filter(|(_, chunks)| !chunks.is_empty()) {
            let request =
                ChunkRequest { pool: self.state().pool.clone(), version: version.clone(), chunks };
            match servers[at].ask(serde_json::to_vec(&request).unwrap_or_default()) {
                Ok(reply) => replies.insert(at, reply),
                Err(cause) => return Ok(Some((at, cause))),
            };
        }
        let mut frame = Vec::new();
        for &owner in owners {
            let Some((want, reply)) = wants.pop_front().zip(replies.get_mut(&owner)) else { break };
            let passed = match read_frame(reply, want.slot.size, &mut frame) {
                Ok(()) => {
                    self.with_codec(|codec| match codec.decode(&frame, &[], &want.slot.hash) {
                        Ok(chunk) => {
                            self.traffic().zone.fetch_add(chunk.len() as u64, Relaxed);
                            Ok(visit(want, Ok(chunk)))
                        }
                        Err(_) => Err((want, WRONG_BYTES)),
                    })
                }
                Err(cause) => Err((want, cause)),
            };
            match passed {
                Ok(visited) => visited?,
                Err((want, cause)) => {
                    wants.push_front(want);
                    return Ok(Some((owner, cause.into())));
                }
            }
        }
        Ok(None)
    }
}

const WRONG_BYTES: &str = "it sent wrong bytes";

fn read_frame(
    reply: &mut impl Read,
    chunk_bytes: u32,
    frame: &mut Vec<u8>,
) -> std::result::Result<(), &'static str> {
    let (mut length, broken) = ([0; 4], |_| "its reply broke off");
    reply.read_exact(&mut length).map_err(broken)?;
    let length = u32::from_le_bytes(length);
    if length > chunk_bytes.saturating_add(FRAME_EXCESS_MAX) {
        return Err(WRONG_BYTES);
    }
    frame.resize(length as usize, 0);
    reply.read_exact(frame).map_err(broken)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_get_even_shares_in_any_order_and_a_lost_one_moves_only_its_own() {
        let owners = |ids: &[&'static str]| {
            let owner = |index| ids[owner_among(ids.iter().copied(), (0, index))];
            Vec::from_iter((0..3000).map(owner))
        };
        let before = owners(&["a:1", "b:1", "c:1"]);
        assert_eq!(owners(&["c:1", "a:1", "b:1"]), before);
        for id in ["a:1", "b:1", "c:1"] {
            let share = before.iter().filter(|owner| **owner == id).count();
            assert!((950..1050).contains(&share), "{id} has {share}");
        }
        let after = owners(&["a:1", "c:1"]);
        assert!(before.iter().zip(&after).all(|(old, new)| old == new || *old == "b:1"));
    }
}
