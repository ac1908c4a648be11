//! The identity of a job in Azure Machine Learning, which neither `object_store` nor Azure's Rust library reads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use jiff::Timestamp;
use object_store::CredentialProvider;
use object_store::azure::AzureCredential;
use serde::Deserialize;
use tokio::sync::Mutex;

use super::signed::failed;
use super::{unusable, variable};
use crate::location::Endpoint;
use crate::web::cause_of;
use crate::{BucketUrl, ErrorKind, patience};

/// A token is asked for again halfway to its expiry, and at least this often.
const REFRESH: Duration = Duration::from_secs(300);
const RETRIES: usize = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(200);

pub(super) struct MlIdentity {
    url: BucketUrl,
    endpoint: String,
    secret: String,
    held: Mutex<Option<(Arc<AzureCredential>, Instant)>>,
}

#[derive(Deserialize)]
struct Issued {
    access_token: String,
    /// When the token expires: seconds since 1970, as a number or as text. Older hosts give a date.
    #[serde(default)]
    expires_on: serde_json::Value,
}

impl MlIdentity {
    /// The job's identity, from its `MSI_` variables. App Service sets these variables too, beside
    /// its own, which `object_store` reads.
    pub(super) fn of_this_job(url: &BucketUrl) -> Option<Self> {
        let (endpoint, secret) = (variable("MSI_ENDPOINT")?, variable("MSI_SECRET")?);
        let identity = Self { url: url.clone(), endpoint, secret, held: Mutex::default() };
        Some(identity).filter(|_| variable("IDENTITY_ENDPOINT").is_none())
    }

    async fn ask(&self) -> Result<Issued, String> {
        let mut address =
            Endpoint::parse(&self.endpoint).map_err(|error| error.to_string())?.into_url();
        let identity =
            variable("AZURE_CLIENT_ID").or_else(|| variable("DEFAULT_IDENTITY_CLIENT_ID"));
        address
            .query_pairs_mut()
            .extend_pairs([
                ("api-version", "2017-09-01"),
                ("resource", "https://storage.azure.com"),
            ])
            .extend_pairs(identity.map(|id| ("clientid", id)));
        let client = reqwest::Client::builder().no_proxy().timeout(patience::silence());
        let client =
            client.redirect(reqwest::redirect::Policy::none()).build().map_err(cause_of)?;
        let reply =
            client.get(address).header("secret", &self.secret).send().await.map_err(cause_of)?;
        let (status, body) = (reply.status(), reply.bytes().await.map_err(cause_of)?);
        if !status.is_success() {
            let reason = super::login::reason_in(&String::from_utf8_lossy(&body));
            return Err(reason.unwrap_or(format!("it answered {status}")));
        }
        serde_json::from_slice(&body).map_err(|_| "its answer holds no token".into())
    }
}

impl Issued {
    fn refresh_after(&self) -> Duration {
        let expiry = self.expires_on.as_i64().or_else(|| self.expires_on.as_str()?.parse().ok());
        let left = expiry.map(|expiry| expiry.saturating_sub(Timestamp::now().as_second()).max(0));
        left.map_or(REFRESH, |left| REFRESH.min(Duration::from_secs(left as u64) / 2))
    }
}

/// Leaves the secret out.
impl std::fmt::Debug for MlIdentity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MlIdentity").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl CredentialProvider for MlIdentity {
    type Credential = AzureCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AzureCredential>> {
        let mut held = self.held.lock().await;
        if let Some((token, _)) = held.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(token.clone());
        }
        let backoff = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(RETRIES);
        let issued = (|| self.ask()).retry(backoff).await;
        let issued = issued.map_err(|cause| {
            let cause = format!(
                "Azure ML gave no token at MSI_ENDPOINT: {cause}; check the compute's identity"
            );
            failed(unusable(&self.url, ErrorKind::NoCredentials, cause))
        })?;
        let until = Instant::now() + issued.refresh_after();
        Ok(held
            .insert((Arc::new(AzureCredential::BearerToken(issued.access_token)), until))
            .0
            .clone())
    }
}
