//! Who may ask.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use tender_codec::Hash;

use crate::Refusal;

pub(crate) fn check(token: Option<&str>, headers: &HeaderMap) -> Result<(), Refusal> {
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
    let shown = text(AUTHORIZATION)
        .split_once(' ')
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    // Comparing hashes takes a time that tells nothing of the token.
    match shown
        .is_some_and(|(_, shown)| Hash::of(shown.trim().as_bytes()) == Hash::of(token.as_bytes()))
    {
        true => Ok(()),
        false => Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "the token is missing or wrong; set TENDER_ZONE_TOKEN, or HF_TOKEN for a Hub client",
        )),
    }
}
