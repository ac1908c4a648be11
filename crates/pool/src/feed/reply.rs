//! Answering another node's request for chunks. `cache/zone.rs` has the reply's form.

use std::sync::{Arc, OnceLock};

use lru::LruCache;
use parking_lot::Mutex;
use tender_codec::{Element, Hash};
use tender_storage::Bytes;

use super::Feed;
use crate::read::held_bytes;
use crate::transfer::batches_of;
use crate::want::Want;
use crate::{CachingReader, ChunkRequest, ChunkSet, Error, Pool, Result};

/// A chunk smaller than this is quicker to code again than to look up.
const KEPT_BYTES_MIN: u32 = 16 << 10;

/// The frames that were sent last. The cache has chunks decoded, and a zone's nodes mostly ask for
/// the same ones at about the same time, so this spares coding each for every node.
pub struct Frames {
    bytes_max: usize,
    kept: Mutex<KeptFrames>,
}

struct KeptFrames {
    /// The frames by their chunks' hashes, each with its chunk's size.
    frames: LruCache<Hash, (Arc<OnceLock<Bytes>>, usize)>,
    bytes: usize,
}

impl Frames {
    pub fn for_server_of(pool: &Pool) -> Arc<Self> {
        let kept = Mutex::new(KeptFrames { frames: LruCache::unbounded(), bytes: 0 });
        Arc::new(Self { bytes_max: pool.budget().bytes() / 4, kept })
    }

    /// Where a chunk's frame is, or will be once someone has coded it.
    fn place_for(&self, want: &Want<()>) -> Arc<OnceLock<Bytes>> {
        if want.slot.size < KEPT_BYTES_MIN {
            return Arc::default();
        }
        let KeptFrames { frames, bytes } = &mut *self.kept.lock();
        let size = want.slot.size as usize;
        let (place, _) = frames.get_or_insert(want.slot.hash, || {
            *bytes += size;
            (Arc::default(), size)
        });
        let place = place.clone();
        while *bytes > self.bytes_max {
            *bytes -= frames.pop_lru().map_or(*bytes, |(_, (_, size))| size);
        }
        place
    }
}

/// Chunks that another node has asked for.
pub struct ZoneReply {
    reader: CachingReader,
    wants: Vec<Want<()>>,
}

impl Feed {
    /// Checks another node's request. The bases of a version's deltas are other versions' data, which
    /// only one who `may_read_all` is given.
    pub fn reply_to(&self, request: &ChunkRequest, may_read_all: bool) -> Result<ZoneReply> {
        let allowed = if may_read_all { &self.0.loader.needs } else { self.own_chunks()? };
        Ok(ZoneReply {
            reader: self.reader().clone(),
            wants: request.wants(self.reader(), allowed)?,
        })
    }

    fn own_chunks(&self) -> Result<&ChunkSet> {
        if let Some(known) = self.0.own_chunks.get() {
            return Ok(known);
        }
        let (mut own, reader) = (self.chunks_of_files()?, self.reader());
        own.extend(self.0.loader.needs.stretches().filter(|stretch| reader.holds_pages(stretch.0)));
        Ok(self.0.own_chunks.get_or_init(|| own))
    }

    pub(super) fn chunks_of_files(&self) -> Result<ChunkSet> {
        let (reader, version, mut chunks) = (self.reader(), self.version(), ChunkSet::default());
        for entry in reader.entries(version) {
            let entry = reader.naming(version, b"", entry)?;
            chunks.extend(
                entry.file().iter().flat_map(|file| &file.extents).map(|extent| extent.chunks),
            );
        }
        Ok(chunks)
    }
}

impl ZoneReply {
    /// Sends the chunks. They are gathered a few at a time, so that a slow receiver keeps no cell
    /// locked.
    pub fn send(
        mut self,
        frames: &Frames,
        sink: &mut dyn FnMut(Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let wants = std::mem::take(&mut self.wants).into_iter().map(Ok);
        let job_bytes = |_| self.reader.held_job_bytes(u64::MAX);
        self.reader.transfers().run_weighed(
            batches_of(wants, job_bytes, |want| want.slot.size as usize),
            |wants| 2 * held_bytes(wants),
            |wants| self.framed(&wants, frames),
            sink,
        )
    }

    fn framed(&self, wants: &[Want<()>], frames: &Frames) -> Result<Vec<u8>> {
        let places = Vec::from_iter(wants.iter().map(|want| frames.place_for(want)));
        let uncoded =
            Vec::from_iter(wants.iter().zip(&places).filter(|(_, place)| place.get().is_none()));
        let chunks =
            self.reader.gather(uncoded.iter().map(|(want, _)| (*want).clone()).collect())?;
        let all_bytes: u64 = wants.iter().map(|want| u64::from(want.slot.size)).sum();
        self.reader.traffic().count_cached(all_bytes - chunks.len() as u64);
        let mut rest = &chunks[..];
        for (want, place) in uncoded {
            let chunk = rest.split_off(..want.slot.size as usize).unwrap_or_default();
            // Only a chunk over the format's limit fails, and its empty frame is refused by the client.
            let code = || self.reader.with_codec(|codec| codec.encode(chunk, Element::Bytes));
            place.get_or_init(|| code().unwrap_or_default().into());
        }
        let mut reply = Vec::new();
        for place in &places {
            let frame = place.get().ok_or(Error::Internal("a chunk was not coded"))?;
            reply.extend((frame.len() as u32).to_le_bytes());
            reply.extend_from_slice(frame);
        }
        Ok(reply)
    }
}
