//! S3 and its compatibles, Tencent COS among them.

use std::sync::Arc;

use aws_config::SdkConfig;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_types::service_config::ServiceConfigKey;

use object_store::aws::{AmazonS3Builder, Checksum};
use object_store::client::HttpConnector;

use super::aws_keys::{Keys, load_config};
use super::signed::{Signed, Signer};
use super::transport::{self, Transport};
use super::{Client, unusable};
use crate::location::Endpoint;
use crate::{BucketUrl, ErrorKind, Provider, Result};

const DEFAULT_REGION: &str = "us-east-1";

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
    let config = load_config(url, region.as_deref().unwrap_or(DEFAULT_REGION)).await;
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
    let may_use_roles =
        url.provider == Provider::S3 && !endpoint.as_ref().is_some_and(Endpoint::is_loopback);
    let credentials = Arc::new(Keys::new(url.clone(), region.clone(), may_use_roles));
    transport.renew_with(credentials.clone());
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
        multipart: Arc::new(store.clone()),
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
