//! What the clients of buckets, the Hub and a zone's servers share.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use reqwest::Certificate;
use reqwest::blocking::{Client, ClientBuilder};

use crate::{Error, ErrorKind, Result, patience};

pub(crate) const USER_AGENT: &str = concat!("tender/", env!("CARGO_PKG_VERSION"));
const CONNECT: Duration = Duration::from_secs(3);

/// An HTTP client that follows no redirect, so that a token goes nowhere by itself.
pub(crate) fn client() -> ClientBuilder {
    Client::builder()
        .user_agent(USER_AGENT)
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT)
        .timeout(patience::silence())
        .http1_only()
}

/// The innermost cause, which holds no URL and so no signature.
pub(crate) fn cause_of(error: reqwest::Error) -> String {
    innermost(&error.without_url())
}

pub(crate) fn innermost(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |&cause| cause.source()).last().unwrap_or(error).to_string()
}

/// Whether a connection failed for the server's certificate.
pub(crate) fn is_distrust(error: &dyn std::error::Error) -> bool {
    innermost(error).contains("invalid peer certificate")
}

/// What to tell a user whose server's certificate was refused for `cause`.
pub(crate) fn explain_distrust(cause: &str, variable: &str) -> String {
    let next_step = if cause.contains("UnknownIssuer") {
        format!("if a private CA signed it, set {variable} to that CA's PEM file")
    } else if cause.contains("CaUsedAsEndEntity") {
        "it is marked as a CA's; give the server one with basicConstraints=CA:FALSE".into()
    } else {
        "check the server's name and this machine's clock".into()
    };
    format!("the server's certificate is not trusted ({cause}); {next_step}")
}

/// Certificate authorities that are trusted besides the system's.
#[derive(Debug, Clone, Default)]
pub(crate) struct Authorities(Option<Arc<[u8]>>);

impl Authorities {
    /// Reads a PEM file of authorities. `setting` is what named the file.
    pub(crate) fn read(setting: &str, path: &Path) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Invalid, format_args!("{setting} ({})", path.display()), cause)
        };
        let authorities = Self(Some(std::fs::read(path).map_err(|error| invalid(&error))?.into()));
        let certificates = authorities.certificates();
        // Only making a client parses the certificates.
        let client = || reqwest::Client::builder().tls_certs_only(certificates.clone()).build();
        if certificates.is_empty() || client().is_err() {
            return Err(invalid(
                &"it is not a PEM file of certificates, each from -----BEGIN CERTIFICATE-----",
            ));
        }
        Ok(authorities)
    }

    pub(crate) fn pem(&self) -> Option<&[u8]> {
        self.0.as_deref()
    }

    pub(crate) fn certificates(&self) -> Vec<Certificate> {
        self.pem().and_then(|pem| Certificate::from_pem_bundle(pem).ok()).unwrap_or_default()
    }
}
