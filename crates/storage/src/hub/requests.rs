//! Requests to the Hub: its token, its redirects and its rate limit.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use backon::BlockingRetryable;
use parking_lot::Mutex;
use reqwest::blocking::{Client, Response};
use url::Url;

use crate::bucket::variable;
use crate::location::Endpoint;
use crate::{Error, ErrorKind, Result, patience, web};

const ENDPOINT: &str = "https://huggingface.co";
const REDIRECTS_MAX: usize = 10;
/// The longest wait for the rate limit, in seconds. The Hub counts requests in five-minute windows.
const LIMIT_WAIT_MAX: u64 = 360;
const EXPIRIES_MAX: u32 = 4;
const LIMIT_WAITS_MAX: u32 = 8;

pub(super) struct Session {
    client: Client,
    endpoint: Url,
    token: Option<String>,
    /// No thread asks before this.
    limited_until: Mutex<Instant>,
    warn: Box<dyn Fn(&str) + Send + Sync>,
}

pub(super) fn header<'a>(reply: &'a Response, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

/// The user's token: `HF_TOKEN`, or else the one that `hf auth login` saved.
fn token() -> Option<String> {
    let cache = || {
        variable("XDG_CACHE_HOME").map(PathBuf::from).or(Some(std::env::home_dir()?.join(".cache")))
    };
    let home = || variable("HF_HOME").map(PathBuf::from).or(Some(cache()?.join("huggingface")));
    let file = || variable("HF_TOKEN_PATH").map(PathBuf::from).or(Some(home()?.join("token")));
    let saved = || Some(std::fs::read_to_string(file()?).ok()?.trim().to_owned());
    variable("HF_TOKEN").or_else(saved).filter(|token| !token.is_empty())
}

/// The wait that a reply asks for, from `RateLimit: "api";r=0;t=55`, or `Retry-After`.
fn seconds_to_wait(reply: &Response) -> Option<u64> {
    let mut fields = header(reply, "ratelimit").unwrap_or_default().split([';', ',']);
    let reset = fields.find_map(|field| field.trim().strip_prefix("t="));
    reset.or(header(reply, "retry-after"))?.trim().parse().ok()
}

impl Session {
    pub(super) fn new(warn: Box<dyn Fn(&str) + Send + Sync>) -> Result<Self> {
        let endpoint =
            Endpoint::parse(&variable("HF_ENDPOINT").unwrap_or(ENDPOINT.into()))?.into_url();
        let client = web::client().build();
        let client = client
            .map_err(|error| Error::new(ErrorKind::Other, &endpoint, web::cause_of(error)))?;
        Ok(Self { client, endpoint, token: token(), limited_until: Instant::now().into(), warn })
    }

    pub(super) fn address<'a>(&self, parts: impl Iterator<Item = &'a str>) -> Url {
        let mut address = self.endpoint.clone();
        let _ = address.path_segments_mut().map(|mut path| _ = path.pop_if_empty().extend(parts));
        address
    }

    /// Asks until `take` has what it needs from a successful reply. Its error says what was lacking.
    pub(super) fn get<T>(
        &self,
        address: &Url,
        range: Option<&Range<u64>>,
        name: &str,
        take: impl Fn(Response) -> std::result::Result<T, String>,
    ) -> Result<T> {
        let (mut waits, mut expiries) = (0, 0);
        // The outer error is transient, and is retried.
        let once = || loop {
            let until = *self.limited_until.lock();
            std::thread::sleep(until.saturating_duration_since(Instant::now()));
            let reply = self.follow(address, range)?;
            let status = reply.status();
            // The link that the Hub has just given may expire before it is followed.
            let has_expired = status == 403 && reply.url() != address && !self.is_own(reply.url());
            expiries += u32::from(has_expired);
            if status.is_success() {
                return take(reply).map(Ok);
            } else if status == 429 && waits < LIMIT_WAITS_MAX {
                self.hold_off(seconds_to_wait(&reply).unwrap_or(1 << waits));
                waits += 1;
            } else if status.is_server_error() || has_expired && expiries <= EXPIRIES_MAX {
                return Err(status.to_string());
            } else {
                return Ok(Err(self.explain(&reply, name)));
            }
        };
        once.retry(patience::backoff()).call().map_err(|cause| {
            let cause = format!("{self} still fails after retries: {cause}");
            Error::new(ErrorKind::Unreachable, name, cause)
        })?
    }

    fn is_own(&self, address: &Url) -> bool {
        address.origin() == self.endpoint.origin()
    }

    fn hold_off(&self, seconds: u64) {
        let (seconds, now) = (seconds.clamp(1, LIMIT_WAIT_MAX), Instant::now());
        let until = &mut *self.limited_until.lock();
        if *until <= now {
            let hint = if self.token.is_some() { "" } else { "; HF_TOKEN raises it" };
            (self.warn)(&format!("waiting {seconds} s for the Hub's rate limit{hint}"));
        }
        *until = (*until).max(now + Duration::from_secs(seconds));
    }

    fn follow(
        &self,
        address: &Url,
        range: Option<&Range<u64>>,
    ) -> std::result::Result<Response, String> {
        let mut address = address.clone();
        for _ in 0..REDIRECTS_MAX {
            let mut request = self.client.get(address.clone());
            if let Some(token) = self.token.as_ref().filter(|_| self.is_own(&address)) {
                request = request.bearer_auth(token);
            }
            if let Some(range) = range {
                request =
                    request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let reply = request.send().map_err(web::cause_of)?;
            match header(&reply, "location").filter(|_| reply.status().is_redirection()) {
                Some(next) => address = address.join(next).map_err(|error| error.to_string())?,
                None => return Ok(reply),
            }
        }
        Err("it redirects without end".into())
    }

    fn explain(&self, reply: &Response, name: &str) -> Error {
        let access =
            if self.token.is_some() { "check what HF_TOKEN may read" } else { "set HF_TOKEN" };
        let (kind, cause) = match (header(reply, "x-error-code"), reply.status().as_u16()) {
            (Some("GatedRepo"), _) => (
                ErrorKind::Other,
                format!("it is gated; accept its terms on the Hub, and {access}"),
            ),
            (Some("RevisionNotFound"), _) => {
                (ErrorKind::NotFound, "it has no such revision".into())
            }
            (Some("EntryNotFound"), _) => (ErrorKind::NotFound, "it has no such file".into()),
            (_, 401 | 403 | 404) => (
                ErrorKind::NotFound,
                format!(
                    "{self} has no such repository, or it is private; check its name, and {access}"
                ),
            ),
            _ => (ErrorKind::Other, format!("{self} answered {}", reply.status())),
        };
        Error::new(kind, name, cause)
    }
}

impl fmt::Display for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.endpoint.origin().ascii_serialization())
    }
}
