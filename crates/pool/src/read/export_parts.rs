//! Writing one plain object to a bucket from bytes that arrive in order, in parts if it is large.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tender_storage::{Bytes, Store, Unfinished};

use crate::transfer::Sender;
use crate::{Error, Result};

/// The smallest part that S3 allows.
const PART_BYTES_MIN: u64 = 5 << 20;
const PARTS_MAX: u64 = 10_000;

/// Writes one object. If it is dropped before its last byte, no object appears.
pub(super) struct ObjectWriter {
    upload: Arc<PartUpload>,
    part_bytes: u64,
    bytes_left: u64,
    /// The part that is being gathered, its size and its index.
    part: (Vec<Bytes>, u64, usize),
}

struct PartUpload {
    store: Arc<dyn Store>,
    key: String,
    parts: usize,
    /// The upload's id, set by the first part to be sent.
    id: OnceLock<tender_storage::Result<String>>,
    receipts: Mutex<BTreeMap<usize, String>>,
    is_joined: OnceLock<()>,
}

impl ObjectWriter {
    /// A writer for an object of `size` bytes, in parts of about `request_bytes`.
    pub(super) fn new(store: Arc<dyn Store>, key: String, size: u64, request_bytes: usize) -> Self {
        let part_bytes = (request_bytes as u64).max(PART_BYTES_MIN).max(size.div_ceil(PARTS_MAX));
        let (parts, (id, receipts, is_joined)) =
            (size.div_ceil(part_bytes) as usize, Default::default());
        let upload = Arc::new(PartUpload { store, key, parts, id, receipts, is_joined });
        Self { upload, part_bytes, bytes_left: size, part: Default::default() }
    }

    pub(super) fn write(&mut self, mut bytes: Bytes, sender: &mut Sender<'_>) -> Result<()> {
        if bytes.len() as u64 > self.bytes_left {
            return Err(Error::Internal("a file has more bytes than its size"));
        }
        while !bytes.is_empty() {
            let (pieces, size, index) = &mut self.part;
            let piece = bytes.split_to(bytes.len().min((self.part_bytes - *size) as usize));
            *size += piece.len() as u64;
            self.bytes_left -= piece.len() as u64;
            pieces.push(piece);
            if *size == self.part_bytes || self.bytes_left == 0 {
                let next = (Vec::new(), 0, *index + 1);
                let ((pieces, size, index), upload) =
                    (std::mem::replace(&mut self.part, next), self.upload.clone());
                sender.start(size as usize, move |_| upload.send(index, pieces))?;
            }
        }
        Ok(())
    }

    pub(super) fn finish(self, sender: &mut Sender<'_>) -> Result<()> {
        match (self.bytes_left, self.upload.parts) {
            (0, 0) => sender.start(0, move |_| self.upload.send(0, Vec::new())),
            (0, _) => Ok(()),
            _ => Err(Error::Internal("a file has fewer bytes than its size")),
        }
    }
}

impl PartUpload {
    fn send(&self, index: usize, pieces: Vec<Bytes>) -> Result<()> {
        let Self { store, key, .. } = self;
        if self.parts <= 1 {
            return Ok(store.put(key, pieces)?);
        }
        let id = self.id.get_or_init(|| store.begin_parts(key)).clone()?;
        let receipt = store.put_part(key, &id, index, pieces)?;
        let mut receipts = self.receipts.lock();
        receipts.insert(index, receipt);
        if receipts.len() == self.parts {
            store.join_parts(key, &id, std::mem::take(&mut *receipts).into_values().collect())?;
            self.is_joined.get_or_init(|| ());
        }
        Ok(())
    }
}

impl Drop for PartUpload {
    /// Abandons an unfinished upload, whose parts would otherwise be billed for ever.
    fn drop(&mut self) {
        if let (Some(Ok(id)), None) = (self.id.take(), self.is_joined.get()) {
            let _ = self.store.abandon(&Unfinished {
                key: self.key.clone(),
                id,
                started: Default::default(),
            });
        }
    }
}
