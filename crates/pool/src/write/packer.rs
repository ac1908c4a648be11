//! Gathering frames into packs, and uploading the packs in the background.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tender_storage::{Bytes, ErrorKind};

use crate::ids::MIRROR;
use crate::table::FramePlace;
use crate::transfer::Sender;
use crate::{Error, HOME_TIER, Lease, ObjectId, Result, parity};

const MAGIC: &[u8] = b"TNDRPACK";

/// Smaller frames are copied together, since each part of a request's body costs a system call.
const PART_BYTES: usize = 256 << 10;

/// A pack that is still taking frames.
pub(crate) struct OpenPack {
    pub(crate) id: ObjectId,
    pub(crate) bytes: usize,
    is_mirrored: bool,
    parts: Vec<Bytes>,
    small: Vec<u8>,
}

impl OpenPack {
    pub(crate) fn new(lease: &Lease, is_mirrored: bool) -> Self {
        let mut small = Vec::with_capacity(PART_BYTES);
        small.extend(MAGIC);
        Self { id: lease.next_id(), bytes: MAGIC.len(), is_mirrored, parts: Vec::new(), small }
    }

    pub(crate) fn push(&mut self, frame: Bytes) -> FramePlace {
        let place =
            FramePlace { pack: self.id, offset: self.bytes as u32, length: frame.len() as u32 };
        self.bytes += frame.len();
        if self.small.len() + frame.len() > PART_BYTES {
            self.close_part();
        }
        if frame.len() >= PART_BYTES {
            self.parts.push(frame)
        } else {
            self.small.extend_from_slice(&frame)
        }
        place
    }

    fn close_part(&mut self) {
        if self.small.len() > PART_BYTES / 8 * 7 {
            let full = std::mem::replace(&mut self.small, Vec::with_capacity(PART_BYTES));
            self.parts.push(full.into());
        } else if !self.small.is_empty() {
            // The buffer's spare room would be held for as long as the pack is.
            self.parts.push(Bytes::copy_from_slice(&self.small));
            self.small.clear();
        }
    }
}

/// The packs that are on their way to one tier.
pub(crate) struct Uploads<'a> {
    lease: &'a Lease,
    sender: Sender<'a>,
    /// Whether the tier must show that it holds each pack.
    is_checked: bool,
    adds_parity: bool,
    /// Once this is set, the uploads in flight give up the link.
    pub(crate) cancelled: Arc<AtomicBool>,
}

impl<'a> Uploads<'a> {
    pub(crate) fn new(lease: &'a Lease) -> Self {
        let pool = lease.pool();
        let (sender, adds_parity) =
            (Sender::new(pool, pool.store().clone()), pool.wants_parity(HOME_TIER));
        Self { lease, sender, is_checked: false, adds_parity, cancelled: Arc::default() }
    }

    /// Uploads to a tier, which must then show that it holds each pack.
    pub(crate) fn checked(lease: &'a Lease, tier: &str) -> Result<Self> {
        let pool = lease.pool();
        let (sender, adds_parity) =
            (Sender::new(pool, pool.own_store(tier)?), pool.wants_parity(tier));
        Ok(Self { lease, sender, is_checked: true, adds_parity, cancelled: Arc::default() })
    }

    /// The size of the next pack, when about `bytes_left` are still to be sent.
    pub(crate) fn pack_bytes(&self, bytes_left: u64) -> usize {
        self.sender.pace().request_bytes(bytes_left)
    }

    pub(crate) fn start(&mut self, mut pack: OpenPack) -> Result<()> {
        pack.close_part();
        if pack.is_mirrored {
            self.upload(pack.id.pack_key() + MIRROR, pack.parts.clone(), None)?;
        }
        let parity_key = (self.adds_parity && !pack.is_mirrored).then(|| pack.id.parity_key());
        self.upload(pack.id.pack_key(), pack.parts, parity_key)
    }

    fn upload(&mut self, key: String, parts: Vec<Bytes>, parity_key: Option<String>) -> Result<()> {
        if self.lease.is_rehearsal {
            return Ok(());
        }
        let (is_checked, cancelled) = (self.is_checked, self.cancelled.clone());
        let started = self.sender.start(parts.iter().map(Bytes::len).sum(), move |store| {
            // A cold class would bill a second copy for months.
            if is_checked {
                store.put(&key, parts.clone())?;
            } else {
                store.put_fixed(&key, parts.clone(), &cancelled)?;
            }
            if is_checked && !store.holds(&key, &parts)? {
                let cause =
                    "the store does not show that it holds what was sent, so the original is kept";
                return Err(tender_storage::Error::new(
                    ErrorKind::Other,
                    store.location().describe(&key),
                    cause,
                )
                .into());
            }
            // Parity is written second, since parity that is older than its pack is not trusted.
            if let Some(key) = parity_key {
                store.put_fixed(&key, vec![parity::encode(&parts)?], &cancelled)?;
            }
            Ok(())
        });
        self.unless_cancelled(started)
    }

    /// Returns when every pack started so far is durable.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let finished = self.sender.finish();
        self.unless_cancelled(finished)
    }

    fn unless_cancelled(&self, uploaded: Result<()>) -> Result<()> {
        uploaded.map_err(|error| {
            if self.cancelled.load(Ordering::Relaxed) { Error::Cancelled } else { error }
        })
    }
}

/// Writes fresh frames for chunks that a shelf already has, to compact or heal it.
pub(crate) struct Rewrite {
    is_mirrored: bool,
    pack: Option<OpenPack>,
    /// Each chunk's ordinal and new place.
    pub(crate) places: Vec<(u32, FramePlace)>,
}

impl Rewrite {
    pub(crate) fn new(is_mirrored: bool) -> Self {
        Self { is_mirrored, pack: None, places: Vec::new() }
    }

    pub(crate) fn push(
        &mut self,
        uploads: &mut Uploads<'_>,
        ordinal: u32,
        frame: Bytes,
    ) -> Result<()> {
        let pack = self.pack.get_or_insert_with(|| OpenPack::new(uploads.lease, self.is_mirrored));
        self.places.push((ordinal, pack.push(frame)));
        // Nobody waits for these packs, and a colder tier charges more for each object, so they are
        // of the full size.
        if pack.bytes >= uploads.lease.pool().options().limits.pack_bytes {
            self.flush(uploads)
        } else {
            Ok(())
        }
    }

    pub(crate) fn flush(&mut self, uploads: &mut Uploads<'_>) -> Result<()> {
        self.pack.take().map_or(Ok(()), |pack| uploads.start(pack))
    }
}
