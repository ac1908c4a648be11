//! Cold classes: checking an upload without reading it back, and thawing.
//!
//! S3 thaws an object in place, for some days. Azure would do so for good, and charge for leaving
//! the archive early, so there a thaw is a hot copy under `thawed/`, which a tidy deletes in time.
//! What Azure has archived by a rule of its own is read from its usual key, and so is thawed in place.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode};
use md5::{Digest, Md5};
use object_store::ObjectStoreExt;

use super::Bucket;
use super::signed::{Signer, refusal};
use crate::{Error, ErrorKind, Result, Stat, THAWED, ThawRequest, Warmth};

/// Set on an object that S3's Intelligent-Tiering has moved to one of its archives.
const TIERED_ARCHIVE: &str = "x-amz-archive-status";

pub(super) struct Headers(HeaderMap);

impl Headers {
    /// A header's value, or an empty string if it is absent.
    pub(super) fn text(&self, name: &str) -> &str {
        self.0.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// Whether the object is in an archive class. Google's `ARCHIVE` answers at once, and so does
    /// not count.
    fn is_archived(&self) -> bool {
        let classes = ["x-amz-storage-class", "x-cos-storage-class"].map(|name| self.text(name));
        classes.iter().any(|class| *class == "GLACIER" || class.contains("ARCHIVE"))
            || !self.text(TIERED_ARCHIVE).is_empty()
            || self.text("x-ms-access-tier") == "Archive"
    }

    fn warmth(&self) -> Warmth {
        let restore = [self.text("x-amz-restore"), self.text("x-cos-restore")].concat();
        let copy = self.text("x-ms-copy-status");
        if restore.contains("ongoing-request=\"true\"")
            || self.text("x-ms-archive-status").contains("pending")
            || copy == "pending"
        {
            Warmth::Thawing
        } else if matches!(copy, "failed" | "aborted")
            || self.is_archived() && !restore.contains("ongoing-request=\"false\"")
        {
            Warmth::Frozen
        } else {
            Warmth::Readable
        }
    }
}

impl Bucket {
    /// Where an object's bytes can be read, if anywhere.
    pub(super) fn readable_key(&self, key: &str) -> String {
        let is_copied = matches!(self.client.signed.signer, Signer::Azure { .. })
            && self.class.is_some_and(|class| class.is_archive);
        if is_copied { format!("{THAWED}{key}") } else { key.into() }
    }

    /// An object's headers, or `None` if it does not exist.
    pub(super) fn head(&self, key: &str) -> Result<Option<Headers>> {
        let (signed, path) = (&self.client.signed, self.path(key)?);
        self.run(key, async {
            let reply = signed.send(Request::head(signed.url_of(path)).body(Bytes::new())).await?;
            match reply.status() {
                StatusCode::OK => Ok(Some(Headers(reply.into_parts().0.headers))),
                StatusCode::NOT_FOUND => Ok(None),
                _ => Err(refusal(&reply)),
            }
        })
    }

    fn missing(&self, key: &str) -> Error {
        Error::new(ErrorKind::NotFound, self.location.describe(key), "no such object")
    }

    pub(super) fn ask_stat(&self, key: &str) -> Result<Stat> {
        let headers = self.head(key)?.ok_or_else(|| self.missing(key))?;
        // Google gives no Content-Length for an object that it may transcode.
        let sizes = ["x-goog-stored-content-length", "content-length"];
        let size =
            sizes.iter().find_map(|name| headers.text(name).parse().ok()).ok_or_else(|| {
                Error::new(ErrorKind::Other, self.location.describe(key), "the store gave no size")
            })?;
        Ok(Stat { size, written: None, is_archived: headers.is_archived() })
    }

    /// Whether the store's own account of an object shows that it has these bytes.
    pub(super) fn vouches_for(&self, key: &str, parts: &[Bytes]) -> Result<bool> {
        let (path, size) =
            (self.path(key)?, parts.iter().map(|part| part.len() as u64).sum::<u64>());
        let digest = || parts.iter().fold(Md5::new(), Md5::chain_update).finalize();
        if matches!(self.client.signed.signer, Signer::Azure { .. }) {
            let is_same =
                |own: Headers| own.text("content-md5") == BASE64_STANDARD.encode(digest());
            return Ok(self.head(key)?.is_some_and(is_same));
        }
        let found = self.run(key, self.client.store.head(&path))?;
        let is_digest = |tag: &str| {
            tag.trim_matches('"')
                == String::from_iter(digest().iter().map(|byte| format!("{byte:02x}")))
        };
        // S3 has checked the body against the checksum that came with it. Google's tag is its MD5.
        Ok(found.size == size
            && (matches!(self.client.signed.signer, Signer::S3)
                || found.e_tag.as_deref().is_some_and(is_digest)))
    }

    pub(super) fn ask_warmth(&self, key: &str) -> Result<Warmth> {
        if matches!(self.client.signed.signer, Signer::Google { .. }) {
            return Ok(Warmth::Readable);
        }
        let readable = self.readable_key(key);
        match self.head(&readable)? {
            Some(headers) => Ok(headers.warmth()),
            None if readable != key && self.head(key)?.is_some() => Ok(Warmth::Frozen),
            None => Err(self.missing(key)),
        }
    }

    pub(super) fn ask_thaw(
        &self,
        key: &str,
        ThawRequest { speed, days }: ThawRequest,
    ) -> Result<()> {
        let signed = &self.client.signed;
        let (path, copy) = (self.path(key)?, self.path(&self.readable_key(key))?);
        // Intelligent-Tiering brings an object back for good, and refuses a number of days.
        let is_for_good = self.class.is_none()
            && self.head(key)?.is_some_and(|own| !own.text(TIERED_ARCHIVE).is_empty());
        self.run(key, async { let request = match signed.signer {
                Signer::Google { .. } => return Ok(()),
                Signer::S3 => {
                    let days = if is_for_good { String::new() } else { format!("<Days>{days}</Days>") };
let tier = format!("<Tier>{speed:?}</Tier>");
                    let body = format!(
                        "<RestoreRequest>{days}<GlacierJobParameters>{tier}</GlacierJobParameters></RestoreRequest>"
                    );
                    Request::post(signed.url_of(&path) + "?restore=")
                        .header("content-type", "application/xml")
                        .header("content-md5", BASE64_STANDARD.encode(Md5::digest(&body)))
                        .body(body.into())
                }
                Signer::Azure { .. } if copy == path => Request::put(signed.url_of(&path) + "?comp=tier")
                    .header("x-ms-access-tier", "Hot")
                    .header("content-length", "0")
                    .body(Bytes::new()),
                Signer::Azure { .. } => Request::put(signed.url_of(&copy))
                    .header("x-ms-copy-source", signed.source_url_of(&path).await?)
                    .header("x-ms-access-tier", "Hot")
                    .header("x-ms-rehydrate-priority", "Standard")
                    .header("content-length", "0")
                    .body(Bytes::new()),
            };
            let reply = signed.send(request).await?;
            let body = String::from_utf8_lossy(reply.body());
            let is_under_way = ["RestoreAlreadyInProgress", "BlobBeingRehydrated", "PendingCopyOperation"].iter().any(|code| body.contains(code));
            if reply.status().is_success() || is_under_way { Ok(()) } else { Err(refusal(&reply)) }
        })
    }
}
