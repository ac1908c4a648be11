//! Unfinished multipart uploads on S3, which are billed but appear in no listing of objects.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http::{Request, StatusCode};
use jiff::Timestamp;
use serde::Deserialize;

use super::census::query;
use super::signed::{Signed, failed, refusal};
use crate::{ListedObject, ObjectState, Unfinished};

const UPLOADS_AT_ONCE: usize = 32;

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct UploadsPage {
    is_truncated: bool,
    next_key_marker: String,
    next_upload_id_marker: String,
    upload: Vec<UnfinishedUpload>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct UnfinishedUpload {
    key: String,
    upload_id: String,
    initiated: Timestamp,
    #[serde(default)]
    storage_class: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Parts {
    is_truncated: bool,
    next_part_number_marker: String,
    part: Vec<UploadedPart>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct UploadedPart {
    size: u64,
}

impl Signed {
    /// The unfinished uploads below a prefix. Listing uploads is a permission of its own, and a
    /// pool works without it.
    pub(super) async fn unfinished(&self, prefix: &str) -> object_store::Result<Vec<Unfinished>> {
        let within = |UnfinishedUpload { key, upload_id, initiated, .. }| {
            Some(Unfinished {
                key: key.strip_prefix(prefix)?.into(),
                id: upload_id,
                started: initiated,
            })
        };
        Ok(self.uploads(prefix).await?.into_iter().flatten().filter_map(within).collect())
    }

    /// The unfinished uploads below a prefix, each with the size of its parts.
    pub(super) async fn unfinished_sizes(
        &self,
        prefix: &str,
    ) -> object_store::Result<Vec<ListedObject>> {
        let uploads = self.uploads(prefix).await?;
        let uploads =
            uploads.ok_or_else(|| failed("the store does not let these credentials list them"))?;
        let sized = futures::stream::iter(uploads).map(async |upload| {
            object_store::Result::<_>::Ok(self.size_of(&upload).await?.map(|size| ListedObject {
                key: upload.key,
                size,
                modified: Some(upload.initiated),
                class: upload.storage_class,
                standing: ObjectState::Unfinished,
                ..ListedObject::default()
            }))
        });
        let sized: Vec<_> = sized.buffer_unordered(UPLOADS_AT_ONCE).try_collect().await?;
        Ok(sized.into_iter().flatten().collect())
    }

    /// The size of an upload's parts. `None` if the upload has ended since it was listed.
    async fn size_of(&self, upload: &UnfinishedUpload) -> object_store::Result<Option<u64>> {
        let (mut size, mut parts) = (0u64, Parts::default());
        loop {
            let after = parts.next_part_number_marker;
            let query =
                query([("uploadId", &upload.upload_id[..]), ("part-number-marker", &after)]);
            let url = self.url_of(&upload.key) + &query.replacen('&', "?", 1);
            let reply = self.send(Request::get(url).body(Bytes::new())).await?;
            parts = match reply.status() {
                StatusCode::OK => quick_xml::de::from_reader(&reply.body()[..]).map_err(failed)?,
                StatusCode::NOT_FOUND => return Ok(None),
                _ => return Err(refusal(&reply)),
            };
            size = parts.part.iter().fold(size, |size, part| size.saturating_add(part.size));
            if !parts.is_truncated || parts.next_part_number_marker == after {
                return Ok(Some(size));
            }
        }
    }

    /// The uploads below a prefix. `None` if they may not be listed.
    async fn uploads(&self, prefix: &str) -> object_store::Result<Option<Vec<UnfinishedUpload>>> {
        let Some(mut found) = self.uploads_by(prefix).await? else { return Ok(None) };
        if found.is_empty() && !prefix.is_empty() {
            // MinIO takes a prefix for a whole key. Given none, it lists the uploads of every bucket.
            let all = self.uploads_by("").await?.into_iter().flatten();
            let keys: BTreeSet<_> = all.map(|upload| upload.key).collect();
            for key in keys.iter().filter(|key| key.starts_with(prefix)) {
                found.extend(self.uploads_by(key).await?.into_iter().flatten());
            }
        }
        Ok(Some(found))
    }

    async fn uploads_by(
        &self,
        prefix: &str,
    ) -> object_store::Result<Option<Vec<UnfinishedUpload>>> {
        let (mut found, mut page) = (Vec::new(), UploadsPage::default());
        loop {
            let query = query([
                ("prefix", prefix),
                ("key-marker", &page.next_key_marker),
                ("upload-id-marker", &page.next_upload_id_marker),
            ]);
            let request = Request::get(format!("{}?uploads={query}", self.bucket_url));
            let reply = self.send(request.body(Bytes::new())).await?;
            page = match reply.status() {
                StatusCode::OK => quick_xml::de::from_reader(&reply.body()[..]).map_err(failed)?,
                StatusCode::FORBIDDEN | StatusCode::NOT_IMPLEMENTED => return Ok(None),
                _ => return Err(refusal(&reply)),
            };
            found.append(&mut page.upload);
            if !page.is_truncated || page.next_key_marker.is_empty() {
                return Ok(Some(found));
            }
        }
    }
}
