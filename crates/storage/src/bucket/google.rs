//! Google Cloud Storage. Google's own library finds and refreshes the application default
//! credentials: a key, a login, a federated or impersonated identity, or the instance's.

use std::path::PathBuf;
use std::sync::Arc;

use google_cloud_auth::credentials::{self, AccessTokenCredentials, service_account};
use object_store::CredentialProvider;
use object_store::client::HttpConnector;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use parking_lot::Mutex;

use super::login::{fault_of_token_file, reason_of};
use super::signed::{Signed, Signer, failed};
use super::transport::Transport;
use super::{Client, unusable, variable};
use crate::location::Endpoint;
use crate::{BucketUrl, Error, ErrorKind, Result, patience};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const NONE_FOUND: &str = "no credentials were found; set GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_OAUTH_ACCESS_TOKEN; for a public bucket, add ?anonymous=true";

pub(super) fn client(url: &BucketUrl, transport: &Transport) -> Result<Client> {
    let endpoint = url.endpoint.clone().or_else(|| variable("STORAGE_EMULATOR_HOST"));
    let endpoint = endpoint.as_deref().map(Endpoint::parse).transpose()?;
    let options = transport.options(endpoint.as_ref());
    let server = endpoint.as_ref().map_or("https://storage.googleapis.com", Endpoint::as_str);
    let is_anonymous = url.is_set("anonymous");
    let login = Login::find();
    if matches!(login, Login::Instance)
        && !is_anonymous
        && endpoint.as_ref().is_some_and(Endpoint::is_loopback)
        && variable("GCE_METADATA_HOST").is_none()
    {
        return Err(unusable(url, ErrorKind::NoCredentials, NONE_FOUND));
    }
    let invalid = |error| unusable(url, ErrorKind::Invalid, error);
    let store = GoogleCloudStorageBuilder::new()
        .with_bucket_name(&url.bucket)
        .with_base_url(server)
        .with_credentials(Arc::new(Tokens { url: url.clone(), login, source: Mutex::default() }))
        .with_skip_signature(is_anonymous)
        .with_client_options(options.clone())
        .with_retry(patience::retry())
        .with_http_connector(transport.clone())
        .build()
        .map_err(invalid)?;
    let (http, bucket_url) =
        (transport.connect(&options).map_err(invalid)?, format!("{server}/{}", url.bucket));
    Ok(Client {
        multipart: Arc::new(store.clone()),
        store: Arc::new(store.clone()),
        lists_from_a_key: true,
        signed: Signed { signer: Signer::Google { store }, http, bucket_url, is_anonymous },
        is_providers: endpoint.is_none(),
        is_at_list_price: false,
    })
}

enum Login {
    Token(String),
    KeyFile(PathBuf),
    Key(String),
    /// The file of application default credentials.
    Default(PathBuf),
    Instance,
}

impl Login {
    fn find() -> Self {
        let gclouds = std::env::home_dir()
            .map(|home| home.join(".config/gcloud/application_default_credentials.json"));
        let default = variable("GOOGLE_APPLICATION_CREDENTIALS").map(PathBuf::from);
        (variable("GOOGLE_OAUTH_ACCESS_TOKEN").map(Self::Token))
            .or_else(|| variable("GOOGLE_SERVICE_ACCOUNT").map(|path| Self::KeyFile(path.into())))
            .or_else(|| variable("GOOGLE_SERVICE_ACCOUNT_KEY").map(Self::Key))
            .or_else(|| default.or(gclouds.filter(|path| path.exists())).map(Self::Default))
            .unwrap_or(Self::Instance)
    }

    /// Where a federated identity's own token is.
    fn token_file(&self) -> Option<String> {
        let Self::Default(path) = self else { return None };
        let json: serde_json::Value = serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
        json.pointer("/credential_source/file")?.as_str().map(Into::into)
    }

    fn source(&self) -> std::result::Result<AccessTokenCredentials, Box<dyn std::error::Error>> {
        let key = match self {
            Self::KeyFile(path) => serde_json::from_slice(&std::fs::read(path)?)?,
            Self::Key(json) => serde_json::from_str(json)?,
            _ => {
                return Ok(credentials::Builder::default()
                    .with_scopes([SCOPE])
                    .build_access_token_credentials()?);
            }
        };
        let scopes = service_account::AccessSpecifier::from_scopes([SCOPE]);
        Ok(service_account::Builder::new(key)
            .with_access_specifier(scopes)
            .build_access_token_credentials()?)
    }
}

struct Tokens {
    url: BucketUrl,
    login: Login,
    source: Mutex<Option<AccessTokenCredentials>>,
}

impl Tokens {
    async fn token(&self) -> Result<String> {
        // `object_store` asks for a token before a write, even if it is told to sign nothing.
        if self.url.is_set("anonymous") {
            return Err(unusable(
                &self.url,
                ErrorKind::Denied,
                "nothing can be written with anonymous=true",
            ));
        }
        if let Login::Token(token) = &self.login {
            return Ok(token.clone());
        }
        let source = {
            let mut held = self.source.lock();
            match &*held {
                Some(source) => source.clone(),
                None => {
                    held.insert(self.login.source().map_err(|error| self.refusal(&*error))?).clone()
                }
            }
        };
        let error = match tokio::time::timeout(patience::silence(), source.access_token()).await {
            Ok(Ok(token)) => return Ok(token.token),
            Ok(Err(error)) => self.refusal(&error),
            Err(late) => self.refusal(&late),
        };
        // A source that has been refused once never asks again, and the user may sign in anew meanwhile.
        self.source.lock().take();
        Err(error)
    }

    fn refusal(&self, error: &dyn std::error::Error) -> Error {
        let cause = self.login.token_file().and_then(|path| fault_of_token_file(&path));
        let cause = cause.unwrap_or_else(|| reason_of(error));
        let cause = match &self.login {
            Login::Instance => format!("{NONE_FOUND} (the instance's identity: {cause})"),
            Login::KeyFile(path) | Login::Default(path) => format!(
                "the credentials in {} could not be used: {cause}; sign in again or check that file",
                path.display()
            ),
            _ => {
                format!("the credentials in GOOGLE_SERVICE_ACCOUNT_KEY could not be used: {cause}")
            }
        };
        unusable(&self.url, ErrorKind::NoCredentials, cause)
    }
}

/// Leaves the tokens out.
impl std::fmt::Debug for Tokens {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokens").field("url", &self.url).finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Tokens {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        Ok(Arc::new(GcpCredential { bearer: self.token().await.map_err(failed)? }))
    }
}
