//! Google Cloud Storage. `object_store` finds and refreshes the application default credentials:
//! a service account's key, `gcloud`'s login, or the instance's identity.

use std::sync::Arc;

use object_store::gcp::GoogleCloudStorageBuilder;

use super::transport::{self, Transport};
use super::{Client, unusable, variable};
use crate::location::Endpoint;
use crate::{BucketUrl, ErrorKind, Result};

pub(super) fn client(url: &BucketUrl, transport: &Transport) -> Result<Client> {
    let endpoint = url.endpoint.clone().or_else(|| variable("STORAGE_EMULATOR_HOST"));
    let endpoint = endpoint.as_deref().map(Endpoint::parse).transpose()?;
    let is_providers = endpoint.is_none();
    let mut builder = GoogleCloudStorageBuilder::from_env()
        .with_bucket_name(&url.bucket)
        .with_client_options(transport::options(endpoint.as_ref()))
        .with_retry(transport::retry())
        .with_http_connector(transport.clone());
    if let Some(endpoint) = &endpoint {
        builder = builder.with_base_url(endpoint.as_str());
    }
    let has_key =
        ["GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY"]
            .map(variable);
    match variable("GOOGLE_OAUTH_ACCESS_TOKEN") {
        Some(token) => builder = builder.with_bearer_token(token),
        None if endpoint.is_some_and(|endpoint| endpoint.is_loopback())
            && has_key.iter().all(Option::is_none) =>
        {
            let cause = "no credentials were found; set GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_OAUTH_ACCESS_TOKEN";
            return Err(unusable(url, ErrorKind::NoCredentials, cause));
        }
        None => {}
    }
    let store = builder.build().map_err(|error| unusable(url, ErrorKind::Invalid, error))?;
    Ok(Client {
        store: Arc::new(store),
        checksummed: None,
        signed: None,
        is_providers,
        is_at_list_price: false,
    })
}
