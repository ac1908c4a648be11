//! Unfinished multipart uploads on S3, which are billed but appear in no listing of objects.

use std::collections::BTreeSet;

use bytes::Bytes;
use http::{Request, StatusCode};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::signed::{Signed, failed, refusal};
use crate::Unfinished;

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Page {
    is_truncated: bool,
    next_key_marker: String,
    next_upload_id_marker: String,
    upload: Vec<Upload>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Upload {
    key: String,
    upload_id: String,
    initiated: Timestamp,
}

impl Signed {
    pub(super) async fn unfinished(&self, prefix: &str) -> object_store::Result<Vec<Unfinished>> {
        let mut found = self.list_by(prefix).await?;
        if found.is_empty() && !prefix.is_empty() {
            // MinIO takes a prefix for a whole key. Given none, it lists the uploads of every bucket.
            let keys: BTreeSet<_> =
                self.list_by("").await?.into_iter().map(|upload| upload.key).collect();
            for key in keys.iter().filter(|key| key.starts_with(prefix)) {
                found.extend(self.list_by(key).await?);
            }
        }
        let within = |Upload { key, upload_id, initiated }| {
            Some(Unfinished {
                key: key.strip_prefix(prefix)?.into(),
                id: upload_id,
                started: initiated,
            })
        };
        Ok(found.into_iter().filter_map(within).collect())
    }

    async fn list_by(&self, prefix: &str) -> object_store::Result<Vec<Upload>> {
        let (mut found, mut page) = (Vec::new(), Page::default());
        loop {
            let parameters = [
                ("prefix", prefix),
                ("key-marker", &page.next_key_marker),
                ("upload-id-marker", &page.next_upload_id_marker),
            ];
            let query: String = (parameters.into_iter().filter(|(_, value)| !value.is_empty()))
                .map(|(name, value)| {
                    format!("&{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))
                })
                .collect();
            page = self.page(&query).await?;
            found.append(&mut page.upload);
            if !page.is_truncated || page.next_key_marker.is_empty() {
                return Ok(found);
            }
        }
    }

    async fn page(&self, query: &str) -> object_store::Result<Page> {
        let reply = self
            .send(Request::get(format!("{}?uploads={query}", self.bucket_url)).body(Bytes::new()))
            .await?;
        match reply.status() {
            StatusCode::OK => quick_xml::de::from_reader(&reply.body()[..]).map_err(failed),
            // Listing uploads is a permission of its own, and nothing else depends on it.
            StatusCode::FORBIDDEN | StatusCode::NOT_IMPLEMENTED => Ok(Page::default()),
            _ => Err(refusal(&reply)),
        }
    }
}
