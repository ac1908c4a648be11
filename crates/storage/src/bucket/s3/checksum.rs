//! What a body is sent with, so that the server can tell that it came whole.

use aws_lc_rs::digest::{Context, SHA256};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use crc_fast::CrcAlgorithm;
use md5::{Digest, Md5};

pub(super) const CRC_HEADER: &str = "x-amz-checksum-crc64nvme";

/// How a body is checksummed. A bucket with Object Lock refuses a write that has neither a CRC nor
/// an MD5.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Checksum {
    /// A CRC. It costs both ends a tenth as much as the others, and older servers ignore or refuse
    /// it.
    Crc,
    /// An MD5, with a signed SHA-256. Every server but S3 Express takes it.
    Md5,
    /// Only the signed SHA-256.
    Signature,
}

impl Checksum {
    pub(super) fn header(self, body: &[Bytes]) -> Option<(&'static str, String)> {
        match self {
            Self::Crc => {
                let mut crc = crc_fast::Digest::new(CrcAlgorithm::Crc64Nvme);
                body.iter().for_each(|piece| crc.update(piece));
                Some((CRC_HEADER, BASE64_STANDARD.encode(crc.finalize().to_be_bytes())))
            }
            Self::Md5 => {
                let md5 = body.iter().fold(Md5::new(), Md5::chain_update).finalize();
                Some(("content-md5", BASE64_STANDARD.encode(md5)))
            }
            Self::Signature => None,
        }
    }

    /// The body's SHA-256, if the signature is to cover the body.
    pub(super) fn sha256(self, body: &[Bytes]) -> Option<Vec<u8>> {
        if self == Self::Crc {
            return None;
        }
        let mut sha256 = Context::new(&SHA256);
        body.iter().for_each(|piece| sha256.update(piece));
        Some(sha256.finish().as_ref().into())
    }
}
