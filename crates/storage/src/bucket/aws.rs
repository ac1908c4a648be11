//! S3 and its compatibles, Tencent COS among them.
//!
//! Credentials come from `aws-config`, which knows profiles, SSO, `credential_process` and roles.
//! `object_store` alone knows none of those, and always falls back to the instance's metadata.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::environment::{
    EnvironmentVariableCredentialsProvider, EnvironmentVariableRegionProvider,
};
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::{ConfigLoader, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_types::service_config::ServiceConfigKey;
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AwsCredential, Checksum};
use object_store::client::HttpConnector;
use tokio::sync::Mutex;

use super::signed::{Signed, Signer};
use super::transport::{self, Transport};
use super::{Client, unusable, variable};
use crate::location::Endpoint;
use crate::{BucketUrl, ErrorKind, Provider, Result};

const DEFAULT_REGION: &str = "us-east-1";

/// Credentials are fetched again halfway to their expiry, and at least this often, which
/// picks up keys that something else rotates in a profile.
const REFRESH: Duration = Duration::from_secs(300);

pub(super) async fn client(url: &BucketUrl, transport: &Transport) -> Result<Client> {
    let mut region = url.region.clone();
    if region.is_none() {
        let chain = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new());
        region = chain
            .or_else(ProfileFileRegionProvider::new())
            .region()
            .await
            .map(|region| region.to_string());
    }
    let loader =
        aws_config::from_env().region(Region::new(region.clone().unwrap_or(DEFAULT_REGION.into())));
    let config = url.profile.iter().fold(loader, ConfigLoader::profile_name).load().await;
    let endpoint = match (url.provider, &url.endpoint, &url.region) {
        (_, Some(endpoint), _) => Some(endpoint.clone()),
        (Provider::Tencent, None, Some(region)) => {
            Some(format!("https://{}.cos.{region}.myqcloud.com", url.bucket))
        }
        (Provider::Tencent, None, None) => {
            return Err(unusable(
                url,
                ErrorKind::Invalid,
                "add the bucket's region, as in ?region=ap-guangzhou",
            ));
        }
        _ => configured_endpoint(&config),
    };
    let endpoint = endpoint.as_deref().map(Endpoint::parse).transpose()?;
    let options = transport::options(endpoint.as_ref());
    if endpoint.is_none() && url.region.is_none() {
        // The profile's region is the user's, and the bucket may be in another.
        region =
            object_store::aws::resolve_bucket_region(&url.bucket, &options).await.ok().or(region);
    }
    let region = region.unwrap_or(DEFAULT_REGION.into());
    let credentials = Arc::new(Refreshing {
        url: url.clone(),
        source: source(url, &config, endpoint.as_ref()),
        held: Mutex::default(),
    });

    let named_in_host = url.provider == Provider::Tencent && url.endpoint.is_none();
    let server = endpoint.as_ref().map_or_else(
        || format!("https://s3.{region}.amazonaws.com"),
        |endpoint| endpoint.as_str().into(),
    );
    let bucket_url =
        if named_in_host { server.clone() } else { format!("{server}/{}", url.bucket) };
    let invalid = |error| unusable(url, ErrorKind::Invalid, error);
    let http = transport.connect(&options).map_err(invalid)?;
    let builder = AmazonS3Builder::new()
        .with_bucket_name(&url.bucket)
        .with_region(&region)
        .with_endpoint(server)
        .with_virtual_hosted_style_request(named_in_host)
        .with_credentials(credentials)
        .with_disable_bulk_delete(true)
        .with_client_options(options)
        .with_retry(transport::retry())
        .with_http_connector(transport.clone());
    let checksummed =
        builder.clone().with_unsigned_payload(true).with_checksum_algorithm(Checksum::CRC64NVME);
    let (store, checksummed) =
        (builder.build().map_err(invalid)?, checksummed.build().map_err(invalid)?);
    Ok(Client {
        is_providers: endpoint.is_none(),
        is_at_list_price: endpoint.is_none() && region == DEFAULT_REGION,
        store: Arc::new(store.clone()),
        checksummed: Some(checksummed),
        signed: Signed { signer: Signer::S3 { store, region }, http, bucket_url },
    })
}

/// `AWS_ENDPOINT_URL_S3`, `AWS_ENDPOINT_URL`, or their equivalents in the profile.
fn configured_endpoint(config: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder()
        .service_id("S3")
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url")
        .build()
        .ok()?;
    config
        .service_config()
        .and_then(|services| services.load_config(key))
        .or(config.endpoint_url().map(Into::into))
}

fn source(
    url: &BucketUrl,
    config: &SdkConfig,
    endpoint: Option<&Endpoint>,
) -> SharedCredentialsProvider {
    if let Some(profile) = &url.profile {
        return SharedCredentialsProvider::new(
            ProfileFileCredentialsProvider::builder().profile_name(profile).build(),
        );
    }
    if url.provider == Provider::Tencent
        && let (Some(id), Some(key)) =
            (variable("TENCENTCLOUD_SECRET_ID"), variable("TENCENTCLOUD_SECRET_KEY"))
    {
        let token = variable("TENCENTCLOUD_SESSION_TOKEN");
        return SharedCredentialsProvider::new(Credentials::new(id, key, token, None, "Tencent"));
    }
    let may_use_roles =
        url.provider == Provider::S3 && !endpoint.is_some_and(Endpoint::is_loopback);
    config.credentials_provider().filter(|_| may_use_roles).unwrap_or_else(|| {
        let chain = CredentialsProviderChain::first_try(
            "Environment",
            EnvironmentVariableCredentialsProvider::new(),
        );
        SharedCredentialsProvider::new(
            chain.or_else("Profile", ProfileFileCredentialsProvider::builder().build()),
        )
    })
}

#[derive(Debug)]
struct Refreshing {
    url: BucketUrl,
    source: SharedCredentialsProvider,
    /// The credentials, and when to fetch them again.
    held: Mutex<Option<(Arc<AwsCredential>, SystemTime)>>,
}

#[async_trait::async_trait]
impl CredentialProvider for Refreshing {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut held = self.held.lock().await;
        let now = SystemTime::now();
        if let Some((credential, _)) = held.as_ref().filter(|(_, until)| now < *until) {
            return Ok(credential.clone());
        }
        let fetched = self.source.provide_credentials().await.map_err(|error| {
            object_store::Error::Generic {
                store: "S3",
                source: Box::new(unusable(&self.url, ErrorKind::NoCredentials, why_none(&error))),
            }
        })?;
        let left = fetched
            .expiry()
            .map_or(Duration::MAX, |expiry| expiry.duration_since(now).unwrap_or_default());
        let credential = Arc::new(AwsCredential {
            key_id: fetched.access_key_id().into(),
            secret_key: fetched.secret_access_key().into(),
            token: fetched.session_token().map(Into::into),
        });
        *held = Some((credential.clone(), now + REFRESH.min(left / 2)));
        Ok(credential)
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
