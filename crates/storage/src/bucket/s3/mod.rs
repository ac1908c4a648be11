//! S3 and its compatibles, Tencent COS among them.
//!
//! `object_store` makes the requests unsigned, and [`Signing`] completes each just before it is sent.

mod address;
mod checksum;
mod express;
mod keys;
mod profile;
mod signing;

use std::sync::Arc;

use object_store::aws::AmazonS3Builder;
use object_store::client::HttpConnector;

use self::address::Address;
use self::keys::Keys;
use self::profile::Profile;
use self::signing::Signing;
use super::signed::{Signed, Signer};
use super::transport::Transport;
use super::{Client, unusable};
use crate::location::Endpoint;
use crate::{BucketUrl, ErrorKind, Provider, Result, patience};

const DEFAULT_REGION: &str = "us-east-1";

pub(super) async fn client(url: &BucketUrl, transport: &Transport) -> Result<Client> {
    let profile = Profile::load(url).await?;
    let transport = transport.trusting(profile.authorities.clone());
    let endpoint = match (url.provider, &url.endpoint, url.option("region")) {
        (_, Some(endpoint), _) => Some(endpoint.clone()),
        (Provider::Tencent, None, Some(region)) => {
            Some(format!("https://cos.{region}.myqcloud.com"))
        }
        (Provider::Tencent, None, None) => {
            let cause = "add the bucket's region, as in ?region=ap-guangzhou";
            return Err(unusable(url, ErrorKind::Invalid, cause));
        }
        _ => profile.endpoint.clone(),
    };
    let endpoint = endpoint.as_deref().map(Endpoint::parse).transpose()?;
    let options = transport.options(endpoint.as_ref());
    let is_express = express::zone_of(&url.bucket).is_some();
    let mut region = url.option("region").map(String::from);
    if region.is_none() && endpoint.is_none() && !is_express {
        // The profile's region is the user's, and the bucket may be in another.
        region = object_store::aws::resolve_bucket_region(&url.bucket, &options).await.ok();
    }
    let region = region.or(profile.region.clone()).unwrap_or(DEFAULT_REGION.into());
    let style = url.option("addressing_style").or(profile.addressing_style.as_deref());
    let bucket_url =
        Address { bucket: &url.bucket, endpoint: endpoint.as_ref(), region: &region, style }
            .url()
            .map_err(|cause| unusable(url, ErrorKind::Invalid, cause))?;

    let is_own_cloud =
        url.provider == Provider::S3 && !endpoint.as_ref().is_some_and(Endpoint::is_loopback);
    let invalid = |error| unusable(url, ErrorKind::Invalid, error);
    let signing = Signing::new(
        url,
        transport.connect(&options).map_err(invalid)?,
        Keys::new(url.clone(), region.clone(), &profile.authorities, is_own_cloud),
        &bucket_url,
    )?;
    let http = signing.into_client();
    // To `object_store`, any endpoint that names the bucket is virtual-hosted.
    let store = AmazonS3Builder::new()
        .with_bucket_name(&url.bucket)
        .with_endpoint(&bucket_url)
        .with_virtual_hosted_style_request(true)
        .with_skip_signature(true)
        .with_disable_bulk_delete(true)
        .with_retry(patience::retry())
        .with_http_connector(Connected(http.clone()))
        .build()
        .map_err(invalid)?;
    Ok(Client {
        is_providers: endpoint.is_none() && !is_express,
        is_at_list_price: endpoint.is_none() && region == DEFAULT_REGION,
        lists_from_a_key: !is_express,
        multipart: Arc::new(store.clone()),
        store: Arc::new(store),
        signed: Signed {
            signer: Signer::S3,
            http,
            bucket_url,
            is_anonymous: url.is_set("anonymous"),
        },
    })
}

#[derive(Debug)]
struct Connected(object_store::client::HttpClient);

impl HttpConnector for Connected {
    fn connect(
        &self,
        _: &object_store::ClientOptions,
    ) -> object_store::Result<object_store::client::HttpClient> {
        Ok(self.0.clone())
    }
}
