//! The client of a zone's server.

use std::fmt;
use std::io::Read;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reqwest::blocking::Client;

use crate::location::Endpoint;
use crate::{Result, web};

/// How long a server that has failed is left alone.
const ASIDE_FOR: Duration = Duration::from_secs(30);

pub struct Zone {
    endpoint: Endpoint,
    token: Option<String>,
    client: OnceLock<std::result::Result<Client, String>>,
    failed: Mutex<Option<Instant>>,
}

impl Zone {
    pub const ROUTE: &str = "/-/chunks/1";

    pub fn new(url: &str, token: Option<String>) -> Result<Self> {
        let (client, failed) = Default::default();
        Ok(Self { endpoint: Endpoint::parse(url)?, token, client, failed })
    }

    pub fn is_up(&self) -> bool {
        self.failed.lock().is_none_or(|failed| failed.elapsed() > ASIDE_FOR)
    }

    /// Returns whether this is its first failure.
    pub fn set_aside(&self) -> bool {
        self.failed.lock().replace(Instant::now()).is_none()
    }

    /// The reply as it arrives, or the cause of there being none. It is not retried: the pool is the retry.
    pub fn ask(&self, body: Vec<u8>) -> std::result::Result<impl Read + use<>, String> {
        let client = self.client.get_or_init(|| {
            let builder = web::client().no_proxy();
            let builder =
                if self.endpoint.is_encrypted() { builder } else { builder.tls_certs_only([]) };
            builder.build().map_err(web::cause_of)
        });
        let request = client.as_ref()?.post(format!("{self}{}", Self::ROUTE)).body(body);
        let request = self.token.iter().fold(request, |request, token| request.bearer_auth(token));
        let reply = request.send().map_err(web::cause_of)?;
        match reply.status().as_u16() {
            200 => Ok(reply),
            401 => Err("it refused the token; check TENDER_ZONE_TOKEN".into()),
            status => {
                let mut said = String::new();
                let _ = reply.take(300).read_to_string(&mut said);
                Err(format!("it answered {status}: {}", said.trim()))
            }
        }
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.endpoint.as_str())
    }
}
