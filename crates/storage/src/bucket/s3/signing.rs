//! Completing each request to S3: the headers that the URL asks for, a checksum and the signature.

use std::sync::OnceLock;

use bytes::Bytes;
use futures::TryStreamExt;
use http::header::IF_NONE_MATCH;
use http::{HeaderMap, HeaderValue, Method, Request, Response};
use http_body_util::BodyExt;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::{
    HttpClient, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use tokio::sync::Mutex;

use super::checksum::{CRC_HEADER, Checksum};
use super::express::{self, Session};
use super::keys::Keys;
use crate::bucket::explain::{WRONG_CREDENTIALS, code_in};
use crate::bucket::unusable;
use crate::{BucketUrl, ErrorKind, Provider};

/// An object up to this size finds out whether the server checks CRCs, since it costs little to send again.
const TRIAL_BYTES_MAX: usize = 64 << 10;

type Result<T> = std::result::Result<T, HttpError>;

#[derive(Debug)]
pub(super) struct Signing {
    url: BucketUrl,
    http: HttpClient,
    keys: Keys,
    /// The encryption headers for each request that begins an object.
    encryption: HeaderMap,
    checks_crc: OnceLock<bool>,
    /// For S3 Express: where a session is asked for, and the one in use.
    sessions: Option<(String, Mutex<Option<Session>>)>,
}

impl Signing {
    pub(super) fn new(
        url: &BucketUrl,
        http: HttpClient,
        keys: Keys,
        bucket_url: &str,
    ) -> crate::Result<Self> {
        let key = url.option("sse_kms_key_id");
        let method = url.option("sse").or(key.map(|_| "aws:kms"));
        let mut encryption = HeaderMap::new();
        for (name, value) in [
            ("x-amz-server-side-encryption", method),
            ("x-amz-server-side-encryption-aws-kms-key-id", key),
        ] {
            let Some(value) = value else { continue };
            let header = HeaderValue::from_str(value).ok().filter(|_| value.is_ascii());
            let invalid = || unusable(url, ErrorKind::Invalid, "a KMS key's id is plain ASCII");
            encryption.insert(name, header.ok_or_else(invalid)?);
        }
        let sessions = express::zone_of(&url.bucket)
            .map(|_| (format!("{bucket_url}/?session="), Mutex::default()));
        Ok(Self { url: url.clone(), http, keys, encryption, checks_crc: OnceLock::new(), sessions })
    }

    pub(super) fn into_client(self) -> HttpClient {
        HttpClient::new(self)
    }

    fn add_headers(&self, request: &mut HttpRequest) {
        let begins_object = match *request.method() {
            Method::PUT => request.uri().query().is_none(),
            Method::POST => matches!(request.uri().query(), Some("uploads" | "uploads=")),
            _ => false,
        };
        let headers = request.headers_mut();
        if begins_object {
            headers.extend(self.encryption.clone());
        }
        if self.url.is_set("requester_pays") {
            headers.insert("x-amz-request-payer", HeaderValue::from_static("requester"));
        }
        if self.url.provider == Provider::Tencent && headers.contains_key(IF_NONE_MATCH) {
            headers.insert("x-cos-forbid-overwrite", HeaderValue::from_static("true"));
        }
    }

    /// The checksum to send a request with. A part of an upload has no CRC, which would have to be
    /// declared when the upload begins. A create has none on trial, since it cannot be sent again
    /// if the server ignores it.
    fn checksum_for(&self, request: &HttpRequest) -> Checksum {
        let is_part = request.uri().query().is_some();
        let may_try = request.body().content_length() <= TRIAL_BYTES_MAX
            && !request.headers().contains_key(IF_NONE_MATCH);
        match (self.sessions.is_some(), is_part) {
            _ if request.method() != Method::PUT => Checksum::Signature,
            (true, true) => Checksum::Signature,
            (true, false) => Checksum::Crc,
            (false, false) if self.checks_crc.get().copied().unwrap_or(may_try) => Checksum::Crc,
            (false, _) => Checksum::Md5,
        }
    }

    /// Sends a request. If its keys are refused and there are newer ones, sends it again.
    async fn send(&self, mut request: HttpRequest, checksum: Checksum) -> Result<HttpResponse> {
        let body: Vec<Bytes> = request.body().clone().into_data_stream().try_collect().await?;
        if let Some((name, value)) = checksum.header(&body) {
            request.headers_mut().insert(name, value.parse().map_err(fatal)?);
        }
        if self.url.is_set("anonymous") {
            return self.http.execute(request).await;
        }
        let sha256 = checksum.sha256(&body);
        let Some((url, held)) = &self.sessions else {
            return self.send_with_own_keys(&request, sha256.as_deref()).await;
        };
        let mut refused = None;
        loop {
            let session = {
                let mut held = held.lock().await;
                match held
                    .clone()
                    .filter(|held| held.is_fresh() && Some(&held.token) != refused.as_ref())
                {
                    Some(session) => session,
                    None => match self.begin_session(url).await? {
                        Ok(session) => held.insert(session).clone(),
                        Err(refusal) => return Ok(refusal),
                    },
                }
            };
            request.headers_mut().insert(express::TOKEN_HEADER, session.token.clone());
            let (reply, is_refused) =
                self.send_signed(&request, &session.credential, sha256.as_deref()).await?;
            if !is_refused || refused.replace(session.token).is_some() {
                return Ok(reply);
            }
        }
    }

    async fn send_with_own_keys(
        &self,
        request: &HttpRequest,
        sha256: Option<&[u8]>,
    ) -> Result<HttpResponse> {
        let keys = self.keys.current().await.map_err(fatal)?;
        let (reply, is_refused) = self.send_signed(request, &keys, sha256).await?;
        if is_refused && let Some(newer) = self.keys.after(&keys).await {
            return Ok(self.send_signed(request, &newer, sha256).await?.0);
        }
        Ok(reply)
    }

    /// Signs and sends a request. Also returns whether the reply may be a refusal of the keys.
    async fn send_signed(
        &self,
        request: &HttpRequest,
        keys: &AwsCredential,
        sha256: Option<&[u8]>,
    ) -> Result<(HttpResponse, bool)> {
        // The signer panics at what a header cannot hold.
        let texts = [Some(&keys.key_id), keys.token.as_ref(), Some(&self.keys.region)];
        if !texts.into_iter().flatten().all(|text| HeaderValue::from_str(text).is_ok()) {
            let cause = "the keys or the region hold a line break or another control character";
            return Err(fatal(unusable(&self.url, ErrorKind::WrongCredentials, cause)));
        }
        let service = if self.sessions.is_some() { express::SERVICE } else { "s3" };
        let signer = AwsAuthorizer::new(keys, service, &self.keys.region);
        let mut request = request.clone();
        signer
            .with_sign_payload(sha256.is_some())
            .try_authorize(&mut request, sha256)
            .map_err(fatal)?;
        let reply = self.http.execute(request).await?;
        if !matches!(reply.status().as_u16(), 400 | 401 | 403) {
            return Ok((reply, false));
        }
        let (head, body) = reply.into_parts();
        let body = body.bytes().await?;
        // The refusal of a `HEAD` has no body to say why.
        let is_refused = body.is_empty() || WRONG_CREDENTIALS.contains(&code_in(&body));
        Ok((Response::from_parts(head, body.into()), is_refused))
    }

    /// Opens an S3 Express session. The inner error is the store's refusal.
    async fn begin_session(&self, url: &str) -> Result<std::result::Result<Session, HttpResponse>> {
        let request = Request::get(url).body(Bytes::new().into()).map_err(fatal)?;
        let sha256 = Checksum::Signature.sha256(&[]);
        let reply = self.send_with_own_keys(&request, sha256.as_deref()).await?;
        if !reply.status().is_success() {
            return Ok(Err(reply));
        }
        let unread =
            || unusable(&self.url, ErrorKind::Other, "the store gave no S3 Express session");
        Session::parse(&reply.into_body().bytes().await?).map(Ok).ok_or_else(|| fatal(unread()))
    }
}

#[async_trait::async_trait]
impl HttpService for Signing {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse> {
        self.add_headers(&mut request);
        let checksum = self.checksum_for(&request);
        let is_trial =
            checksum == Checksum::Crc && self.sessions.is_none() && self.checks_crc.get().is_none();
        let reply = self.send(request.clone(), checksum).await?;
        if is_trial && matches!(reply.status().as_u16(), 200 | 400 | 403 | 501) {
            let is_checked = reply.headers().contains_key(CRC_HEADER);
            self.checks_crc.get_or_init(|| is_checked);
            if !is_checked {
                return self.send(request, Checksum::Md5).await;
            }
        }
        Ok(reply)
    }
}

/// Wraps an error so that it is not retried.
fn fatal(error: impl std::error::Error + Send + Sync + 'static) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, error)
}
