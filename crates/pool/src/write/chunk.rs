//! A chunk on its way into a pack.

use tender_codec::{Element, Hash};
use tender_storage::Bytes;

use crate::table::Kin;
use crate::{Pool, Result, Role};

/// A chunk on its way into a pack.
pub(super) struct Chunk {
    pub(super) hash: Hash,
    pub(super) size: u32,
    pub(super) role: Role,
    /// The coded chunk. Left out when the index does not lack the chunk.
    pub(super) frame: Option<Bytes>,
    pub(super) kin: Kin,
}

impl Chunk {
    /// A chunk of these bytes, with no frame yet.
    pub(super) fn of(bytes: &[u8], role: Role) -> Self {
        Self {
            hash: Hash::of(bytes),
            size: bytes.len() as u32,
            role,
            frame: None,
            kin: Kin::default(),
        }
    }
}

impl Pool {
    /// A frame that needs no base.
    pub(super) fn plain_frame(&self, bytes: &[u8], element: Element) -> Result<Bytes> {
        Ok(self.with_codec(|codec| codec.encode(bytes, element))?.into())
    }
}
