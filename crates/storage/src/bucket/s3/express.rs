//! S3 Express One Zone. Its requests are signed with the keys of a session, which lasts five minutes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use object_store::aws::AwsCredential;
use serde::Deserialize;

pub(super) const SERVICE: &str = "s3express";
pub(super) const TOKEN_HEADER: &str = "x-amz-s3session-token";
const USED_FOR: Duration = Duration::from_secs(3 * 60);

/// The zone in a directory bucket's name, `NAME--ZONE--x-s3`.
pub(super) fn zone_of(bucket: &str) -> Option<&str> {
    Some(bucket.strip_suffix("--x-s3")?.rsplit_once("--")?.1)
}

#[derive(Debug, Clone)]
pub(super) struct Session {
    /// The session's keys. They have no token, since the session's goes in a header of its own.
    pub(super) credential: Arc<AwsCredential>,
    pub(super) token: http::HeaderValue,
    began: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Created {
    credentials: Credentials,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Credentials {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
}

impl Session {
    /// Reads a session from the reply to `CreateSession`.
    pub(super) fn parse(xml: &[u8]) -> Option<Self> {
        let keys = quick_xml::de::from_reader::<_, Created>(xml).ok()?.credentials;
        let credential = AwsCredential {
            key_id: keys.access_key_id,
            secret_key: keys.secret_access_key,
            token: None,
        };
        let token = keys.session_token.parse().ok()?;
        Some(Self { credential: Arc::new(credential), token, began: Instant::now() })
    }

    pub(super) fn is_fresh(&self) -> bool {
        self.began.elapsed() < USED_FOR
    }
}
