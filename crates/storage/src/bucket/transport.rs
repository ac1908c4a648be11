//! The HTTP layer under every provider: time-outs, retries and the count of requests.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::{CONTENT_LENGTH, IF_NONE_MATCH};
use http::{HeaderValue, Method};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use parking_lot::Mutex;

use super::variable;
use crate::location::Endpoint;
use crate::{Provider, Requests};

const CRC: &str = "x-amz-checksum-crc64nvme";
const RETRY_SECONDS: u64 = 20;
const SILENCE_SECONDS: u64 = 30;

/// A large upload is silent until it ends, so it gets a second for each this many bytes instead.
/// With ten in flight, that suits any link of 5 Mbit/s or more.
const UPLOAD_BYTES_PER_SECOND: usize = 64 << 10;

#[derive(Debug, Clone)]
pub(super) struct Transport {
    provider: Provider,
    requests: Arc<Mutex<Requests>>,
    checks_crc: Arc<OnceLock<bool>>,
}

impl Transport {
    pub(super) fn new(provider: Provider) -> Self {
        Self { provider, requests: Arc::default(), checks_crc: Arc::default() }
    }

    /// Whether the server checks a body against its CRC, once a reply has shown it.
    pub(super) fn checks_crc(&self) -> Option<bool> {
        self.checks_crc.get().copied()
    }

    pub(super) fn requests(&self) -> Requests {
        *self.requests.lock()
    }
}

fn seconds(name: &str, default: u64) -> Duration {
    Duration::from_secs(
        variable(name).and_then(|value| value.parse::<u32>().ok()).map_or(default, u64::from),
    )
}

pub(crate) fn retry_patience() -> Duration {
    seconds("TENDER_RETRY_SECONDS", RETRY_SECONDS)
}

pub(crate) fn silence() -> Duration {
    seconds("TENDER_TIMEOUT_SECONDS", SILENCE_SECONDS).max(Duration::from_secs(1))
}

/// Throttling, server errors, time-outs and cut bodies are retried, with jittered backoff.
pub(super) fn retry() -> RetryConfig {
    let patience = retry_patience();
    let max_backoff = (patience / 5).clamp(Duration::from_millis(200), Duration::from_secs(10));
    RetryConfig {
        backoff: BackoffConfig { init_backoff: Duration::from_millis(50), max_backoff, base: 3.0 },
        // Quick failures use up this count in about `patience`. The deadline leaves room to retry a time-out.
        max_retries: 4 + (patience.as_secs_f64() / max_backoff.as_secs_f64() * 1.5) as usize,
        retry_timeout: patience + silence() * 2,
    }
}

pub(super) fn options(endpoint: Option<&Endpoint>) -> ClientOptions {
    ClientOptions::new()
        .with_timeout_disabled()
        .with_allow_http(endpoint.is_some_and(|endpoint| !endpoint.is_encrypted()))
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Service {
            transport: self.clone(),
            options: options.clone(),
            clients: Default::default(),
        }))
    }
}

#[derive(Debug)]
struct Service {
    transport: Transport,
    options: ClientOptions,
    /// By whether the request is large, then whether it is encrypted. Each is made on first use,
    /// because loading the system's certificates takes longer than most commands.
    clients: [[OnceLock<HttpClient>; 2]; 2],
}

impl Service {
    fn client(&self, large: bool, encrypted: bool) -> object_store::Result<&HttpClient> {
        let slot = &self.clients[usize::from(large)][usize::from(encrypted)];
        if let Some(client) = slot.get() {
            return Ok(client);
        }
        let options = self.options.clone().with_no_system_certificates(!encrypted);
        let options = if large { options } else { options.with_read_timeout(silence()) };
        let client = ReqwestConnector::default().connect(&options)?;
        Ok(slot.get_or_init(|| client))
    }

    fn count(&self, request: &HttpRequest) {
        let mut requests = self.transport.requests.lock();
        requests.written_bytes += request.body().content_length() as u64;
        match *request.method() {
            Method::GET if is_listing(request) => requests.lists += 1,
            Method::GET | Method::HEAD => requests.reads += 1,
            Method::DELETE => {}
            _ => requests.writes += 1,
        }
    }
}

#[async_trait::async_trait]
impl HttpService for Service {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.count(&request);
        if self.transport.provider == Provider::Tencent
            && request.headers().contains_key(IF_NONE_MATCH)
        {
            request
                .headers_mut()
                .insert("x-cos-forbid-overwrite", HeaderValue::from_static("true"));
        }
        let extra =
            Duration::from_secs((request.body().content_length() / UPLOAD_BYTES_PER_SECOND) as u64);
        let client = self
            .client(!extra.is_zero(), request.uri().scheme_str() == Some("https"))
            .map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        let has_crc = request.headers().contains_key(CRC);
        // `object_store` resumes an object's body that is cut, but gives up on any other.
        let is_object = request.method() == Method::GET && !is_listing(&request);
        let response = tokio::time::timeout(silence() + extra, client.execute(request)).await;
        let (head, body) = response
            .map_err(|elapsed| HttpError::new(HttpErrorKind::Timeout, elapsed))??
            .into_parts();
        if has_crc && matches!(head.status.as_u16(), 200 | 400 | 403 | 501) {
            self.transport.checks_crc.get_or_init(|| head.headers.contains_key(CRC));
        }
        if is_object {
            let length =
                head.headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
            let mut requests = self.transport.requests.lock();
            requests.read_bytes = requests.read_bytes.saturating_add(length.unwrap_or(0));
            return Ok(HttpResponse::from_parts(head, body));
        }
        let body = body
            .bytes()
            .await
            .map_err(|error| HttpError::new(HttpErrorKind::Interrupted, error))?;
        self.transport.requests.lock().read_bytes += body.len() as u64;
        Ok(HttpResponse::from_parts(head, body.into()))
    }
}

fn is_listing(request: &HttpRequest) -> bool {
    let query = request.uri().query().unwrap_or_default();
    ["list-type=", "comp=list", "uploads", "versions=", "softDeleted="]
        .iter()
        .any(|word| query.contains(word))
}
