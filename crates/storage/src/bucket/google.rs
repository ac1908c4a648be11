//! Google Cloud Storage. `object_store` finds and refreshes the application default credentials:
//! a service account's key, `gcloud`'s login, or the instance's identity.

use std::sync::Arc;

use object_store::client::HttpConnector;
use object_store::gcp::GoogleCloudStorageBuilder;

use super::signed::{Signed, Signer};
use super::transport::{self, Transport};
use super::{Client, unusable, variable};
use crate::location::Endpoint;
use crate::{BucketUrl, ErrorKind, Result};

pub(super) fn client(url: &BucketUrl, transport: &Transport) -> Result<Client> {
    let endpoint = url.endpoint.clone().or_else(|| variable("STORAGE_EMULATOR_HOST"));
    let endpoint = endpoint.as_deref().map(Endpoint::parse).transpose()?;
    let is_providers = endpoint.is_none();
    let options = transport::options(endpoint.as_ref());
    let server = endpoint.as_ref().map_or("https://storage.googleapis.com", Endpoint::as_str);
    let bucket_url = format!("{server}/{}", url.bucket);
    let mut builder = GoogleCloudStorageBuilder::from_env()
        .with_bucket_name(&url.bucket)
        .with_client_options(options.clone())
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
    let invalid = |error| unusable(url, ErrorKind::Invalid, error);
    let (store, http) =
        (builder.build().map_err(invalid)?, transport.connect(&options).map_err(invalid)?);
    Ok(Client {
        multipart: Arc::new(store.clone()),
        store: Arc::new(store.clone()),
        checksummed: None,
        signed: Signed { signer: Signer::Google { store }, http, bucket_url },
        is_providers,
        is_at_list_price: false,
    })
}
