//! The keys for S3 and its compatibles, kept fresh for as long as a run lasts.
//!
//! They come from `aws-config`, which knows profiles, SSO, `credential_process` and roles.
//! `object_store` alone knows none of those, and always falls back to the instance's metadata.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::{ConfigLoader, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use http::header::AUTHORIZATION;
use object_store::CredentialProvider;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::HttpRequest;
use tokio::sync::Mutex;

use super::{unusable, variable};
use crate::{BucketUrl, ErrorKind, Provider};

/// Keys are fetched again halfway to their expiry, and at least this often.
const REFRESH: Duration = Duration::from_secs(300);
/// After a fetch that fails, the old keys are used for this long before the next try.
const REFRESH_AFTER_FAILURE: Duration = Duration::from_secs(10);
const TOKEN: &str = "x-amz-security-token";

#[derive(Debug)]
pub(super) struct Keys {
    url: BucketUrl,
    region: String,
    /// Whether the machine's own identity may be asked for.
    may_use_roles: bool,
    held: Mutex<Option<Held>>,
}

#[derive(Debug)]
struct Held {
    credential: Arc<AwsCredential>,
    refresh_at: SystemTime,
    expiry: Option<SystemTime>,
}

pub(super) async fn load_config(url: &BucketUrl, region: &str) -> SdkConfig {
    let loader = aws_config::from_env().region(Region::new(region.to_owned()));
    url.profile.iter().fold(loader, ConfigLoader::profile_name).load().await
}

impl Keys {
    pub(super) fn new(url: BucketUrl, region: String, may_use_roles: bool) -> Self {
        Self { url, region, may_use_roles, held: Mutex::default() }
    }

    /// A provider parses the profile's files only once, so each fetch has a new one.
    async fn provider(&self) -> SharedCredentialsProvider {
        let profiles = ProfileFileCredentialsProvider::builder();
        if let Some(profile) = &self.url.profile {
            return SharedCredentialsProvider::new(profiles.profile_name(profile).build());
        }
        if self.url.provider == Provider::Tencent
            && let (Some(id), Some(key)) =
                (variable("TENCENTCLOUD_SECRET_ID"), variable("TENCENTCLOUD_SECRET_KEY"))
        {
            let token = variable("TENCENTCLOUD_SESSION_TOKEN");
            return SharedCredentialsProvider::new(Credentials::new(
                id, key, token, None, "Tencent",
            ));
        }
        if self.may_use_roles
            && let Some(all) = load_config(&self.url, &self.region).await.credentials_provider()
        {
            return all;
        }
        let variables = EnvironmentVariableCredentialsProvider::new();
        let chain = CredentialsProviderChain::first_try("Environment", variables);
        SharedCredentialsProvider::new(chain.or_else("Profile", profiles.build()))
    }

    async fn fetch(&self) -> Result<Held, CredentialsError> {
        let (fetched, now) =
            (self.provider().await.provide_credentials().await?, SystemTime::now());
        let expiry = fetched.expiry();
        let left = expiry.map_or(Duration::MAX, |end| end.duration_since(now).unwrap_or_default());
        let credential = Arc::new(AwsCredential {
            key_id: fetched.access_key_id().into(),
            secret_key: fetched.secret_access_key().into(),
            token: fetched.session_token().map(Into::into),
        });
        Ok(Held { credential, refresh_at: now + REFRESH.min(left / 2), expiry })
    }

    /// Signs a request whose keys were refused with newer ones. `None` if there are none.
    pub(super) async fn sign_anew(&self, mut request: HttpRequest) -> Option<HttpRequest> {
        let headers = request.headers_mut();
        let (signature, token) = (headers.remove(AUTHORIZATION)?, headers.remove(TOKEN));
        let has_signed = |own: &AwsCredential| {
            signature.to_str().is_ok_and(|text| text.contains(&format!("={}/", own.key_id)))
                && token.as_ref().map(|token| token.as_bytes())
                    == own.token.as_deref().map(str::as_bytes)
        };
        let mut guard = self.held.lock().await;
        let held = guard.as_mut()?;
        // Another request may have been refused first, and have fetched the new keys.
        if has_signed(&held.credential) {
            let refused = std::mem::replace(held, self.fetch().await.ok()?).credential;
            if refused == held.credential {
                return None;
            }
        }
        let digest = digest_of(&request);
        let signer = AwsAuthorizer::new(&held.credential, "s3", &self.region);
        let signer = signer.with_sign_payload(digest.is_some());
        signer.try_authorize(&mut request, digest.as_deref()).ok().map(|()| request)
    }
}

/// The SHA-256 of its body that a request was signed with, unless its body is unsigned.
fn digest_of(request: &HttpRequest) -> Option<Vec<u8>> {
    let hex = request.headers().get("x-amz-content-sha256")?.to_str().ok()?;
    (0..32).map(|at| u8::from_str_radix(hex.get(2 * at..2 * at + 2)?, 16).ok()).collect()
}

#[async_trait::async_trait]
impl CredentialProvider for Keys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let (mut held, now) = (self.held.lock().await, SystemTime::now());
        if let Some(fresh) = held.as_ref().filter(|held| now < held.refresh_at) {
            return Ok(fresh.credential.clone());
        }
        match (self.fetch().await, held.as_mut()) {
            (Ok(fetched), _) => Ok(held.insert(fetched).credential.clone()),
            // The profile may be half written.
            (Err(_), Some(old)) if old.expiry.is_none_or(|expiry| now < expiry) => {
                old.refresh_at = now + REFRESH_AFTER_FAILURE;
                Ok(old.credential.clone())
            }
            (Err(error), _) => Err(object_store::Error::Generic {
                store: "S3",
                source: Box::new(unusable(&self.url, ErrorKind::NoCredentials, why_none(&error))),
            }),
        }
    }
}

fn why_none(error: &CredentialsError) -> String {
    if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
        return "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE".into();
    }
    let causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |&cause| cause.source());
    format!(
        "the credentials could not be loaded: {}; sign in again or check the profile",
        causes.last().unwrap_or(error)
    )
}
