//! Azure Blob Storage. Credentials are tried in this order: a connection string, a key or a SAS
//! token; a service principal or workload identity; the `az` command's login; the machine's identity.

use std::sync::Arc;

use object_store::azure::{AzureConfigKey as Key, MicrosoftAzureBuilder};
use object_store::client::HttpConnector;

use super::azure_ml::MlIdentity;
use super::signed::{Signed, Signer};
use super::transport::Transport;
use super::{Client, unusable, variable};
use crate::location::Endpoint;
use crate::{BucketUrl, ErrorKind, Result, patience};

/// Each setting, with its name in a connection string and the variable that the `az` command reads.
const SETTINGS: [(Key, &str, &str); 4] = [
    (Key::AccountName, "AccountName", "AZURE_STORAGE_ACCOUNT"),
    (Key::AccessKey, "AccountKey", "AZURE_STORAGE_KEY"),
    (Key::SasKey, "SharedAccessSignature", "AZURE_STORAGE_SAS_TOKEN"),
    (Key::Endpoint, "BlobEndpoint", "AZURE_STORAGE_SERVICE_ENDPOINT"),
];

pub(super) fn client(url: &BucketUrl, transport: &Transport) -> Result<Client> {
    let mut builder = MicrosoftAzureBuilder::from_env();
    let connection = variable("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let field = |wanted: &str| {
        let mut fields = connection.split(';').filter_map(|pair| pair.trim().split_once('='));
        fields
            .find(|(name, _)| name.eq_ignore_ascii_case(wanted))
            .map(|(_, value)| value.to_owned())
    };
    for (key, in_string, name) in SETTINGS {
        if let Some(value) = field(in_string).or_else(|| variable(name)) {
            builder = builder.with_config(key, value);
        }
    }
    let Some(account) = builder.get_config_value(&Key::AccountName) else {
        let cause = "no storage account is named; set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING";
        return Err(unusable(url, ErrorKind::NoCredentials, cause));
    };
    // Azure's clouds for China and the US government have other suffixes.
    let in_cloud =
        field("EndpointSuffix").filter(|_| field("BlobEndpoint").is_none()).map(|suffix| {
            let scheme = field("DefaultEndpointsProtocol").unwrap_or("https".into());
            format!("{scheme}://{account}.blob.{suffix}")
        });
    // The portal puts the usual suffix in every string, which must not hide a variable's endpoint.
    let endpoint = url.endpoint.clone().or(builder.get_config_value(&Key::Endpoint)).or(in_cloud);
    let endpoint = endpoint.as_deref().map(Endpoint::parse).transpose()?;
    let (options, invalid) =
        (transport.options(endpoint.as_ref()), |error| unusable(url, ErrorKind::Invalid, error));
    let is_anonymous = url.is_set("anonymous");
    let explicit =
        [Key::AccessKey, Key::SasKey, Key::Token, Key::ClientSecret, Key::FederatedTokenFile];
    if is_anonymous {
        builder = builder.with_skip_signature(true);
    } else if explicit.iter().all(|key| builder.get_config_value(key).is_none()) {
        if has_command_login() {
            builder = builder.with_use_azure_cli(true);
        } else if let Some(identity) = MlIdentity::of_this_job(url) {
            builder = builder.with_credentials(Arc::new(identity));
        } else if endpoint.as_ref().is_some_and(Endpoint::is_loopback)
            && builder.get_config_value(&Key::MsiEndpoint).is_none()
        {
            let cause = "no credentials were found; set AZURE_STORAGE_KEY or AZURE_STORAGE_CONNECTION_STRING";
            return Err(unusable(url, ErrorKind::NoCredentials, cause));
        }
    }
    if let Some(endpoint) = &endpoint {
        builder = builder.with_endpoint(endpoint.as_str().into());
    }
    let http = transport.connect(&options).map_err(invalid)?;
    let store = builder
        .with_container_name(&url.bucket)
        .with_client_options(options)
        .with_retry(patience::retry())
        .with_http_connector(transport.clone())
        .build()
        .map_err(invalid)?;
    let server = endpoint.as_ref().map_or_else(
        || format!("https://{account}.blob.core.windows.net"),
        |endpoint| endpoint.as_str().into(),
    );
    let signer = Signer::Azure { store: store.clone(), account };
    Ok(Client {
        multipart: Arc::new(store.clone()),
        store: Arc::new(store),
        lists_from_a_key: true,
        signed: Signed {
            signer,
            http,
            bucket_url: format!("{server}/{}", url.bucket),
            is_anonymous,
        },
        is_providers: !endpoint.is_some_and(|endpoint| endpoint.is_loopback()),
        is_at_list_price: false,
    })
}

/// Whether the `az` command is logged in. `az login` lists the user's subscriptions in this file,
/// and `az logout` empties the list.
fn has_command_login() -> bool {
    let folder = variable("AZURE_CONFIG_DIR")
        .map(Into::into)
        .or(std::env::home_dir().map(|home| home.join(".azure")));
    let profile =
        folder.and_then(|folder| std::fs::read_to_string(folder.join("azureProfile.json")).ok());
    profile.is_some_and(|profile| profile.contains("tenantId"))
}
