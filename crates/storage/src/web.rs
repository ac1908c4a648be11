//! Plain HTTP, for the Hub and for a zone's server.

use std::error::Error as _;
use std::time::Duration;

use reqwest::blocking::{Client, ClientBuilder};

pub(crate) const USER_AGENT: &str = concat!("tender/", env!("CARGO_PKG_VERSION"));
const CONNECT: Duration = Duration::from_secs(3);

/// It follows no redirect, so that a token goes nowhere by itself.
pub(crate) fn client() -> ClientBuilder {
    Client::builder()
        .user_agent(USER_AGENT)
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT)
        .timeout(crate::bucket::silence())
        .http1_only()
}

/// The innermost cause, which holds no URL and so no signature.
pub(crate) fn cause_of(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.last().map_or_else(|| error.to_string(), ToString::to_string)
}
