//! The keys for S3 and its compatibles, kept fresh for as long as a run lasts.
//!
//! They come from `aws-config`, which knows profiles, SSO, `credential_process` and roles.
//! `object_store` alone knows none of those, and always falls back to the instance's metadata.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::Region;
use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{self, TlsContext, TrustStore};
use aws_smithy_runtime_api::client::http::SharedHttpClient;
use object_store::aws::AwsCredential;
use tokio::sync::Mutex;

use crate::bucket::login::{fault_of_token_file, reason_of};
use crate::bucket::{unusable, variable};
use crate::web::{Authorities, explain_distrust, is_distrust};
use crate::{BucketUrl, ErrorKind, Provider, Result};

/// Keys are fetched again halfway to their expiry, and at least this often.
const REFRESH: Duration = Duration::from_secs(300);
/// After a fetch that fails, the old keys are used for this long before the next try.
const REFRESH_AFTER_FAILURE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Keys {
    url: BucketUrl,
    /// The bucket's region, which also serves for STS.
    pub(super) region: String,
    /// The client for STS and SSO. Set if there are more authorities to trust than the system's.
    http: Option<SharedHttpClient>,
    /// Whether the store may be in the cloud that this machine is in. If not, the machine's
    /// identity is asked for only at an endpoint that a variable names.
    is_own_cloud: bool,
    held: Mutex<Option<CachedKeys>>,
}

#[derive(Debug)]
struct CachedKeys {
    credential: Arc<AwsCredential>,
    refresh_at: SystemTime,
    expiry: Option<SystemTime>,
}

impl Keys {
    pub(super) fn new(
        url: BucketUrl,
        region: String,
        authorities: &Authorities,
        is_own_cloud: bool,
    ) -> Self {
        let http = authorities.pem().and_then(client_trusting);
        Self { url, region, http, is_own_cloud, held: Mutex::default() }
    }

    /// A new chain of credential providers. A provider parses the profile's files only once, so
    /// each fetch has a new one.
    fn provider(&self) -> CredentialsProviderChain {
        let config = ProviderConfig::without_region()
            .with_region(Some(Region::new(self.region.clone())))
            .with_behavior_version(Some(aws_config::BehaviorVersion::latest()));
        let config = self.http.iter().cloned().fold(config, ProviderConfig::with_http_client);
        let profiles = ProfileFileCredentialsProvider::builder().configure(&config);
        if let Some(profile) = self.url.option("profile") {
            return CredentialsProviderChain::first_try(
                "Profile",
                profiles.profile_name(profile).build(),
            );
        }
        if self.url.provider == Provider::Tencent
            && let (Some(id), Some(key)) =
                (variable("TENCENTCLOUD_SECRET_ID"), variable("TENCENTCLOUD_SECRET_KEY"))
        {
            let token = variable("TENCENTCLOUD_SESSION_TOKEN");
            let keys = Credentials::new(id, key, token, None, "Tencent");
            return CredentialsProviderChain::first_try("Tencent", keys);
        }
        let variables = EnvironmentVariableCredentialsProvider::new();
        let mut chain = CredentialsProviderChain::first_try("Environment", variables)
            .or_else("Profile", profiles.build());
        let may_ask = |endpoint| self.is_own_cloud || variable(endpoint).is_some();
        if may_ask("AWS_ENDPOINT_URL_STS") {
            let identity = WebIdentityTokenCredentialsProvider::builder().configure(&config);
            chain = chain.or_else("Web identity", identity.build());
        }
        if may_ask("AWS_CONTAINER_CREDENTIALS_FULL_URI") {
            chain = chain
                .or_else("Container", EcsCredentialsProvider::builder().configure(&config).build());
        }
        if may_ask("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
            chain = chain
                .or_else("Instance", ImdsCredentialsProvider::builder().configure(&config).build());
        }
        chain
    }

    async fn fetch(&self) -> std::result::Result<CachedKeys, CredentialsError> {
        let (fetched, now) = (self.provider().provide_credentials().await?, SystemTime::now());
        let expiry = fetched.expiry();
        let left = expiry.map_or(Duration::MAX, |end| end.duration_since(now).unwrap_or_default());
        let credential = Arc::new(AwsCredential {
            key_id: fetched.access_key_id().into(),
            secret_key: fetched.secret_access_key().into(),
            token: fetched.session_token().map(Into::into),
        });
        Ok(CachedKeys { credential, refresh_at: now + REFRESH.min(left / 2), expiry })
    }

    pub(super) async fn current(&self) -> Result<Arc<AwsCredential>> {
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
            (Err(error), _) => Err(unusable(&self.url, ErrorKind::NoCredentials, why_none(&error))),
        }
    }

    /// Newer keys than those that the store has refused, if there are any.
    pub(super) async fn after(&self, refused: &AwsCredential) -> Option<Arc<AwsCredential>> {
        let mut guard = self.held.lock().await;
        let held = guard.as_mut()?;
        // Another request may have been refused first, and have fetched the new keys.
        if *held.credential == *refused {
            *held = self.fetch().await.ok()?;
        }
        Some(held.credential.clone()).filter(|newer| **newer != *refused)
    }
}

/// An HTTP client for STS and SSO. It differs from `aws-config`'s own client only in what it
/// trusts.
fn client_trusting(pem: &[u8]) -> Option<SharedHttpClient> {
    let trusted = TrustStore::default().with_pem_certificate(pem);
    let context = TlsContext::builder().with_trust_store(trusted).build().ok()?;
    Some(aws_smithy_http_client::Builder::new().build_with_connector_fn(
        move |settings, runtime| {
            let mut connector = aws_smithy_http_client::Connector::builder();
            connector.set_connector_settings(settings.cloned());
            connector.set_sleep_impl(runtime.and_then(|runtime| runtime.sleep_impl()));
            connector
                .proxy_config(ProxyConfig::from_env())
                .tls_provider(tls::Provider::Rustls(CryptoMode::AwsLc))
                .tls_context(context.clone())
                .build()
        },
    ))
}

fn why_none(error: &CredentialsError) -> String {
    if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
        return "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket, add ?anonymous=true".into();
    }
    if is_distrust(error) {
        return format!(
            "the credentials could not be loaded: {}",
            explain_distrust(&reason_of(error), "AWS_CA_BUNDLE")
        );
    }
    let token_file =
        variable("AWS_WEB_IDENTITY_TOKEN_FILE").and_then(|path| fault_of_token_file(&path));
    token_file.unwrap_or_else(|| {
        format!(
            "the credentials could not be loaded: {}; sign in again or check the profile",
            reason_of(error)
        )
    })
}
