//! Who may ask.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use tender_codec::Hash;

use crate::{Refusal, Route};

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

pub(crate) fn check(token: Option<&str>, route: Route, headers: &HeaderMap) -> Result<(), Refusal> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let Some(token) = token else {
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
