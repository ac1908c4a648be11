//! The HTTP layer under every provider: time-outs, retries and the count of requests.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytes::Bytes;
use http::{Method, Response, StatusCode};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{Certificate, ClientOptions};
use parking_lot::Mutex;

use super::explain::code_in;
use super::stragglers::length_of;
use super::{stragglers, upload};
use crate::Requests;
use crate::link::{Link, Way};
use crate::location::Endpoint;
use crate::patience::silence;
use crate::web::{Authorities, is_distrust};

#[derive(Debug, Clone)]
pub(super) struct Transport {
    pub(super) link: Arc<Link>,
    requests: Arc<Mutex<Requests>>,
    authorities: Authorities,
}

impl Transport {
    pub(super) fn new() -> Self {
        Self { link: Link::new(), requests: Arc::default(), authorities: Authorities::default() }
    }

    pub(super) fn trusting(&self, authorities: Authorities) -> Self {
        Self { authorities, ..self.clone() }
    }

    pub(super) fn options(&self, endpoint: Option<&Endpoint>) -> ClientOptions {
        let options = ClientOptions::new()
            .with_timeout_disabled()
            .with_allow_http(endpoint.is_some_and(|endpoint| !endpoint.is_encrypted()));
        let trusted = self.authorities.pem().and_then(|pem| Certificate::from_pem_bundle(pem).ok());
        trusted.into_iter().flatten().fold(options, ClientOptions::with_root_certificate)
    }

    pub(super) fn requests(&self) -> Requests {
        *self.requests.lock()
    }
}

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Service {
            transport: self.clone(),
            options: options.clone(),
            clients: Default::default(),
            uploaders: Default::default(),
        }))
    }
}

#[derive(Debug)]
struct Service {
    transport: Transport,
    options: ClientOptions,
    /// The clients for plain and for encrypted requests. Each is made on first use, because loading
    /// the system's certificates takes longer than most commands.
    clients: [OnceLock<HttpClient>; 2],
    uploaders: [OnceLock<reqwest::Client>; 2],
}

enum Reply {
    /// An object, which is read as it arrives. `object_store` resumes one that is cut.
    Streamed(HttpResponse),
    Whole(Response<Bytes>),
}

impl Reply {
    fn status(&self) -> StatusCode {
        match self {
            Self::Streamed(reply) => reply.status(),
            Self::Whole(reply) => reply.status(),
        }
    }
}

fn made_once<T>(
    slot: &OnceLock<T>,
    make: impl FnOnce() -> Result<T, HttpError>,
) -> Result<&T, HttpError> {
    match slot.get() {
        Some(made) => Ok(made),
        None => make().map(|made| slot.get_or_init(|| made)),
    }
}

impl Service {
    /// Sends a request, tells the link how it went, and sends it again if it is late.
    async fn send(&self, request: HttpRequest) -> Result<Reply, HttpError> {
        let (link, load) = (&self.transport.link, stragglers::load_of(&request));
        let (way, bytes) = load.unwrap_or((Way::Down, 0));
        let request = &request;
        let send = |is_repeat| async move {
            let (start, in_flight) =
                (Instant::now(), load.map(|_| link.begin(way, bytes, is_repeat)));
            let reply = self.send_once(request.clone()).await.inspect_err(|error| {
                if error.kind() == HttpErrorKind::Timeout {
                    link.back_off(way);
                }
            })?;
            if matches!(reply.status().as_u16(), 429 | 503) {
                link.back_off(way);
            } else if request.body().content_length() < upload::PIECE_BYTES {
                link.note_answer(start.elapsed());
            }
            match (reply, in_flight) {
                (Reply::Streamed(reply), in_flight) => {
                    Ok(Reply::Streamed(stragglers::watch(request, reply, link.clone(), in_flight)))
                }
                (reply, Some(in_flight)) if reply.status().is_success() => {
                    in_flight.finish(bytes);
                    Ok(reply)
                }
                (reply, _) => Ok(reply),
            }
        };
        let is_late =
            |waited| stragglers::is_repeatable(request) && link.should_repeat(way, bytes, waited);
        stragglers::first_answer(is_late, Reply::status, send).await
    }

    async fn send_once(&self, request: HttpRequest) -> Result<Reply, HttpError> {
        let is_encrypted = request.uri().scheme_str() == Some("https");
        if request.body().content_length() >= upload::PIECE_BYTES {
            return self.send_large(request, is_encrypted).await.map(Reply::Whole);
        }
        let client = made_once(&self.clients[usize::from(is_encrypted)], || {
            let options = self.options.clone().with_no_system_certificates(!is_encrypted);
            let made = ReqwestConnector::default().connect(&options.with_read_timeout(silence()));
            made.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))
        })?;
        self.count(&request);
        let is_object = request.method() == Method::GET && !is_listing(&request);
        let response = tokio::time::timeout(silence(), client.execute(request)).await;
        let response = response.map_err(|late| HttpError::new(HttpErrorKind::Timeout, late))??;
        if is_object && response.status().is_success() {
            return Ok(Reply::Streamed(response));
        }
        let (head, body) = response.into_parts();
        let body = body.bytes().await;
        let body = body.map_err(|error| HttpError::new(HttpErrorKind::Interrupted, error))?;
        Ok(Reply::Whole(Response::from_parts(head, body)))
    }

    /// Sends a large body. `object_store` retries only until a deadline, which one slow try can
    /// pass. So it is left the failures that come quickly, and the others are retried here.
    async fn send_large(
        &self,
        request: HttpRequest,
        is_encrypted: bool,
    ) -> Result<Response<Bytes>, HttpError> {
        let client = made_once(&self.uploaders[usize::from(is_encrypted)], || {
            upload::client(is_encrypted, &self.transport.authorities)
        })?;
        let (start, [first, others @ ..]) =
            (Instant::now(), upload::patiences(request.body().content_length()));
        self.count(&request);
        let mut reply = upload::send(client, request.clone(), first).await;
        for patience in others {
            if start.elapsed() < silence() || reply.as_ref().is_ok_and(|reply| !may_pass(reply)) {
                break;
            }
            self.count(&request);
            reply = upload::send(client, request.clone(), patience).await;
        }
        reply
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
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let reply = self.send(request).await.map_err(|error| {
            // Asking again brings the same certificate.
            if is_distrust(&error) { HttpError::new(HttpErrorKind::Unknown, error) } else { error }
        })?;
        let (response, length) = match reply {
            Reply::Streamed(response) => {
                let length = length_of(&response);
                (response, length)
            }
            Reply::Whole(mut response) => {
                if is_timeout(&response) {
                    *response.status_mut() = StatusCode::REQUEST_TIMEOUT;
                }
                let length = response.body().len() as u64;
                (response.map(Into::into), length)
            }
        };
        let mut requests = self.transport.requests.lock();
        requests.read_bytes = requests.read_bytes.saturating_add(length);
        Ok(response)
    }
}

/// Whether a reply is S3's time-out. S3 answers a body that stalls with a 400, where others send
/// the 408 that clients retry.
fn is_timeout(reply: &Response<Bytes>) -> bool {
    reply.status() == StatusCode::BAD_REQUEST && code_in(reply.body()) == "RequestTimeout"
}

/// Whether the same request may succeed later.
pub(super) fn may_pass(reply: &Response<Bytes>) -> bool {
    matches!(reply.status().as_u16(), 408 | 429 | 500 | 502..=504) || is_timeout(reply)
}

fn is_listing(request: &HttpRequest) -> bool {
    let query = request.uri().query().unwrap_or_default();
    ["list-type=", "comp=list", "uploads", "versions=", "softDeleted="]
        .iter()
        .any(|word| query.contains(word))
}
