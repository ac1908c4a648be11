//! Who may ask.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use axum::extract::connect_info::Connected;
use axum::http::header::{AUTHORIZATION, HOST};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::serve::IncomingStream;
use base64::prelude::{BASE64_STANDARD, Engine};
use tender_codec::Hash;
use tokio::net::TcpListener;

use crate::{Refusal, Route, peer};

pub enum Audience {
    /// The user who started the server.
    Owner,
    LocalUsers,
    /// Whoever shows this token.
    Bearers(String),
}

/// The other end of one connection.
#[derive(Clone)]
pub(crate) struct Caller {
    /// Its address, and the server's.
    ends: Option<(SocketAddr, SocketAddr)>,
    is_owner: Arc<OnceLock<bool>>,
}

impl Connected<IncomingStream<'_, TcpListener>> for Caller {
    fn connect_info(stream: IncomingStream<'_, TcpListener>) -> Self {
        let _ = stream.io().set_nodelay(true);
        let ends = stream.io().local_addr().ok().map(|own| (*stream.remote_addr(), own));
        Self { ends, is_owner: Arc::default() }
    }
}

impl Caller {
    fn is_owner(&self) -> bool {
        *self.is_owner.get_or_init(|| {
            let user = self.ends.and_then(|(caller, own)| peer::user_at(caller, own));
            user == Some(rustix::process::geteuid().as_raw())
        })
    }
}

/// A browser can ask a person only for a password.
pub(crate) fn challenge(route: Route) -> HeaderValue {
    HeaderValue::from_static(match route {
        Route::Reports => "Basic realm=\"Tender: any name, and the token as the password\"",
        _ => "Bearer",
    })
}

fn token_in(authorization: &str, route: Route) -> Option<String> {
    let (scheme, shown) = authorization.split_once(' ')?;
    match (scheme.to_ascii_lowercase().as_str(), route) {
        ("bearer", _) => Some(shown.trim().into()),
        ("basic", Route::Reports) => {
            let pair = String::from_utf8(BASE64_STANDARD.decode(shown.trim()).ok()?).ok()?;
            Some(pair.split_once(':')?.1.trim().into())
        }
        _ => None,
    }
}

pub(crate) fn check(
    audience: &Audience,
    caller: &Caller,
    route: Route,
    headers: &HeaderMap,
) -> Result<(), Refusal> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if matches!(audience, Audience::Owner) && !caller.is_owner() {
        let cause = "this server answers only the user who started it; start it with a token, or with --all-users";
        return Err(Refusal::new(StatusCode::FORBIDDEN, cause));
    }
    let Audience::Bearers(token) = audience else {
        // A web page can point its own name at this machine, and then read what that name serves.
        let is_local = text(HOST).parse::<Authority>().is_ok_and(|authority| {
            let host = authority.host().trim_matches(['[', ']']);
            host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok()
        });
        let refusal = || {
            Refusal::new(
                StatusCode::FORBIDDEN,
                "without a token, call this server localhost or 127.0.0.1",
            )
        };
        return is_local.then_some(()).ok_or_else(refusal);
    };
    let shown = token_in(text(AUTHORIZATION), route);
    // Comparing hashes takes a time that tells nothing of the token.
    match shown.is_some_and(|shown| Hash::of(shown.as_bytes()) == Hash::of(token.as_bytes())) {
        true => Ok(()),
        false => Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "the token is missing or wrong; set TENDER_ZONE_TOKEN, or HF_TOKEN for a Hub client",
        )),
    }
}
