//! Who may ask, and for what.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use axum::extract::connect_info::Connected;
use axum::http::header::{AUTHORIZATION, HOST};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::serve::IncomingStream;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use tender_codec::Hash;
use tender_pool::Name;

use crate::listener::Listener;
use crate::{Refusal, Route, peer};

pub enum Audience {
    /// The user who started the server.
    Owner,
    LocalUsers,
    /// Whoever shows this token, or one that [`limited_token`] has made from it.
    Bearers(String),
}

/// What a caller may read: the whole pool, or only a name and those below it.
#[derive(Debug, PartialEq)]
pub(crate) struct ReadScope(Option<Name>);

impl ReadScope {
    pub(crate) fn is_whole_pool(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn has(&self, name: &Name) -> bool {
        self.0.as_ref().is_none_or(|prefix| name.is_within(prefix))
    }

    pub(crate) fn check(&self, name: &Name) -> Result<(), Refusal> {
        if self.has(name) { Ok(()) } else { self.check_whole_pool() }
    }

    pub(crate) fn check_whole_pool(&self) -> Result<(), Refusal> {
        let Some(prefix) = &self.0 else { return Ok(()) };
        Err(Refusal::new(
            StatusCode::FORBIDDEN,
            format!("this token opens only what is stored under {prefix}/"),
        ))
    }
}

/// A token for the names under `prefix`. Every server that has `token` can check it, with no list to keep.
pub fn limited_token(token: &str, prefix: &Name) -> String {
    let key = blake3::derive_key("Tender zone token for a prefix, 1", token.as_bytes());
    let proof = blake3::keyed_hash(&key, prefix.as_str().as_bytes());
    format!("{}.{:.40}", BASE64_URL_SAFE_NO_PAD.encode(prefix.as_str()), proof.to_hex())
}

fn scope_of(shown: &str, token: &str) -> Option<ReadScope> {
    // Comparing hashes takes a time that tells nothing of the token.
    let is = |expected: &str| Hash::of(shown.as_bytes()) == Hash::of(expected.as_bytes());
    if is(token) {
        return Some(ReadScope(None));
    }
    let prefix = BASE64_URL_SAFE_NO_PAD.decode(shown.split_once('.')?.0).ok()?;
    let prefix = str::from_utf8(&prefix).ok()?.parse().ok()?;
    is(&limited_token(token, &prefix)).then_some(ReadScope(Some(prefix)))
}

/// The other end of one connection.
#[derive(Clone)]
pub(crate) struct Caller {
    /// The caller's address, and the server's.
    ends: Option<(SocketAddr, SocketAddr)>,
    is_owner: Arc<OnceLock<bool>>,
}

impl Connected<IncomingStream<'_, Listener>> for Caller {
    fn connect_info(stream: IncomingStream<'_, Listener>) -> Self {
        Self { ends: *stream.remote_addr(), is_owner: Arc::default() }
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

/// The authentication challenge for a route. A browser can ask a person only for a password.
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
) -> Result<ReadScope, Refusal> {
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
        return is_local.then_some(ReadScope(None)).ok_or_else(refusal);
    };
    let scope = token_in(text(AUTHORIZATION), route).and_then(|shown| scope_of(&shown, token));
    let cause =
        "the token is missing or wrong; set TENDER_ZONE_TOKEN, or HF_TOKEN for a Hub client";
    scope.ok_or_else(|| Refusal::new(StatusCode::UNAUTHORIZED, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limited_token_opens_its_prefix_and_cannot_be_moved_to_another() {
        let name = |text: &str| text.parse::<Name>().unwrap();
        let limited = limited_token("secret", &name("team-a"));
        let scope = scope_of(&limited, "secret").unwrap();
        let opened =
            ["team-a", "team-a/run", "team-ab", "team-b/team-a"].map(|own| scope.has(&name(own)));
        assert_eq!(opened, [true, true, false, false]);

        let (_, proof) = limited.split_once('.').unwrap();
        let moved = format!("{}.{proof}", BASE64_URL_SAFE_NO_PAD.encode("team-b"));
        let narrower = limited_token(&limited, &name("team-b"));
        assert_eq!([&moved, &narrower].map(|shown| scope_of(shown, "secret")), [None, None]);
        assert_eq!(scope_of(&limited, "another"), None);
    }
}
