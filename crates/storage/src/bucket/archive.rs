//! Cold classes: checking an upload without reading it back, and thawing.
//!
//! S3 thaws an object in place, for some days. Azure would do so for good, and charge for leaving
//! the archive early, so there a thaw is a hot copy under `thawed/`, which a tidy deletes in time.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode};
use md5::{Digest, Md5};
use object_store::ObjectStoreExt;

use super::Bucket;
use super::signed::{Signed, Signer, refusal};
use crate::{Error, ErrorKind, Result, THAWED, Thaw, Warmth};

impl Bucket {
    /// Where an object's bytes can be read, if anywhere.
    pub(super) fn readable_key(&self, key: &str) -> String {
        let is_copied = matches!(self.client.signed.signer, Signer::Azure { .. })
            && self.class.is_some_and(|class| class.is_archive);
        if is_copied { format!("{THAWED}{key}") } else { key.into() }
    }

    /// `None` if the object does not exist.
    async fn head(
        &self,
        signed: &Signed,
        path: &object_store::path::Path,
    ) -> object_store::Result<Option<HeaderMap>> {
        let reply = signed.send(Request::head(signed.url_of(path)).body(Bytes::new())).await?;
        match reply.status() {
            StatusCode::OK => Ok(Some(reply.into_parts().0.headers)),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(refusal(&reply)),
        }
    }

    /// Whether the store's own account of an object shows that it has these bytes.
    pub(super) fn vouches_for(&self, key: &str, parts: &[Bytes]) -> Result<bool> {
        let (path, size) =
            (self.path(key)?, parts.iter().map(|part| part.len() as u64).sum::<u64>());
        let digest = || parts.iter().fold(Md5::new(), Md5::chain_update).finalize();
        if let signed @ Signed { signer: Signer::Azure { .. }, .. } = &self.client.signed {
            let headers = self.run(key, self.head(signed, &path))?.unwrap_or_default();
            return Ok(headers
                .get("content-md5")
                .is_some_and(|own| *own == BASE64_STANDARD.encode(digest())));
        }
        let found = self.run(key, self.client.store.head(&path))?;
        let is_digest = |tag: &str| {
            tag.trim_matches('"')
                == String::from_iter(digest().iter().map(|byte| format!("{byte:02x}")))
        };
        // S3 has checked the body against the checksum that came with it. Google's tag is its MD5.
        Ok(found.size == size
            && (self.client.checksummed.is_some() || found.e_tag.as_deref().is_some_and(is_digest)))
    }

    pub(super) fn ask_warmth(&self, key: &str) -> Result<Warmth> {
        let signed = &self.client.signed;
        if matches!(signed.signer, Signer::Google { .. }) {
            return Ok(Warmth::Readable);
        }
        let readable = self.readable_key(key);
        let Some(headers) = self.run(key, self.head(signed, &self.path(&readable)?))? else {
            return match readable == key
                || self.run(key, self.head(signed, &self.path(key)?))?.is_none()
            {
                true => Err(Error::new(
                    ErrorKind::NotFound,
                    self.location.describe(key),
                    "no such object",
                )),
                false => Ok(Warmth::Frozen),
            };
        };
        let has = |name: &str, text: &str| {
            headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .is_some_and(|value| value.contains(text))
        };
        let is_archived = ["x-amz-storage-class", "x-cos-storage-class"].iter().any(|name| {
            headers.get(*name).is_some_and(|class| class == "GLACIER") || has(name, "ARCHIVE")
        });
        let is_restoring = |state: &str| {
            ["x-amz-restore", "x-cos-restore"]
                .iter()
                .any(|name| has(name, &format!("ongoing-request=\"{state}\"")))
        };
        Ok(match () {
            _ if is_restoring("true")
                || has("x-ms-archive-status", "pending")
                || has("x-ms-copy-status", "pending") =>
            {
                Warmth::Thawing
            }
            _ if has("x-ms-copy-status", "failed") || has("x-ms-copy-status", "aborted") => {
                Warmth::Frozen
            }
            _ if is_archived && !is_restoring("false") => Warmth::Frozen,
            _ => Warmth::Readable,
        })
    }

    pub(super) fn ask_thaw(&self, key: &str, Thaw { speed, days }: Thaw) -> Result<()> {
        let signed = &self.client.signed;
        let (path, copy) = (self.path(key)?, self.path(&self.readable_key(key))?);
        self.run(key, async {
            let request = match signed.signer {
                Signer::Google { .. } => return Ok(()),
                Signer::S3 { .. } => {
                    let tier = format!("<Tier>{speed:?}</Tier>");
                    let body = format!(
                        "<RestoreRequest><Days>{days}</Days><GlacierJobParameters>{tier}</GlacierJobParameters></RestoreRequest>"
                    );
                    Request::post(signed.url_of(&path) + "?restore=")
                        .header("content-type", "application/xml")
                        .header("content-md5", BASE64_STANDARD.encode(Md5::digest(&body)))
                        .body(body.into())
                }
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
