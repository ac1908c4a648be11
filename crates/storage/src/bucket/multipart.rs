//! Unfinished multipart uploads on S3, which are billed but appear in no listing of objects.
//! `object_store` cannot list them, so this module signs that request itself.

use std::collections::BTreeSet;

use bytes::Bytes;
use http::StatusCode;
use jiff::Timestamp;
use object_store::RetryConfig;
use object_store::aws::{AmazonS3, AwsAuthorizer};
use object_store::client::{HttpClient, HttpError, HttpRequestBody};
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use crate::Unfinished;

pub(super) struct Uploads {
    pub(super) store: AmazonS3,
    pub(super) http: HttpClient,
    pub(super) bucket_url: String,
    pub(super) region: String,
}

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

impl Uploads {
    pub(super) async fn list(&self, prefix: &str) -> object_store::Result<Vec<Unfinished>> {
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

    pub(super) async fn abort(&self, path: &Path, id: &String) -> object_store::Result<()> {
        self.store.abort_multipart(path, id).await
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
        let RetryConfig { backoff, max_retries, .. } = super::transport::retry();
        let (mut reply, mut pause) = (self.ask(query).await?, backoff.init_backoff);
        for _ in 0..max_retries {
            if reply
                .as_ref()
                .is_ok_and(|(status, _)| !matches!(status.as_u16(), 408 | 429 | 500 | 502..=504))
            {
                break;
            }
            tokio::time::sleep(pause).await;
            (reply, pause) =
                (self.ask(query).await?, pause.mul_f64(backoff.base).min(backoff.max_backoff));
        }
        let (status, body) = reply.map_err(failed)?;
        match status {
            StatusCode::OK => quick_xml::de::from_reader(&body[..]).map_err(failed),
            // Listing uploads is a permission of its own, and nothing else depends on it.
            StatusCode::FORBIDDEN | StatusCode::NOT_IMPLEMENTED => Ok(Page::default()),
            _ => Err(failed(format!("status code: {status}: {}", String::from_utf8_lossy(&body)))),
        }
    }

    /// The inner error is one that may pass.
    async fn ask(
        &self,
        query: &str,
    ) -> object_store::Result<Result<(StatusCode, Bytes), HttpError>> {
        let url = format!("{}?uploads={query}", self.bucket_url);
        let mut request = http::Request::get(url).body(HttpRequestBody::empty()).map_err(failed)?;
        let credential = self.store.credentials().get_credential().await?;
        AwsAuthorizer::new(&credential, "s3", &self.region).try_authorize(&mut request, None)?;
        Ok(async {
            let response = self.http.execute(request).await?;
            Ok((response.status(), response.into_body().bytes().await?))
        }
        .await)
    }
}

fn failed(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> object_store::Error {
    object_store::Error::Generic { store: "S3", source: error.into() }
}
