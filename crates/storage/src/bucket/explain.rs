//! Turning a provider's error into one line that a user can act on.

use std::error::Error as _;

use object_store::client::HttpError;

use super::login::{fault_of_token_file, reason_of};
use super::variable;
use crate::web::{explain_distrust, innermost, is_distrust};
use crate::{Error, ErrorKind, Location, Provider};

const NO_BUCKET: [&str; 2] = ["NoSuchBucket", "ContainerNotFound"];
pub(super) const WRONG_CREDENTIALS: [&str; 9] = [
    "TokenRefreshRequired",
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
    "InvalidTokenId",
    "AuthenticationFailed",
    "AuthorizationFailure",
    "AuthenticationRequired",
];
const NO_PATH_STYLE: [&str; 3] =
    ["PathStyleRequestNotAllowed", "PathStyleDomainForbidden", "SecondLevelDomainForbidden"];
/// The phrases in `object_store`'s Azure login errors, whose type is private.
const AZURE_LOGIN: [&str; 3] =
    ["token request", "federated token file", "az account get-access-token"];
const ARCHIVED: [&str; 3] = ["InvalidObjectState", "BlobArchived", "BlobBeingRehydrated"];
const FULL: [&str; 3] = ["XMinioStorageFull", "QuotaExceeded", "XMinioAdminBucketQuotaExceeded"];

pub(super) fn explain(location: &Location, key: &str, error: &object_store::Error) -> Error {
    let causes = || std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(own) = causes().find_map(|cause| cause.downcast_ref::<Error>()) {
        return own.clone();
    }
    let text = error.to_string();
    let code = element(&text, "Code").unwrap_or_default();
    let said = element(&text, "Message")
        .map_or(innermost(error), |message| format!("{} ({code})", message.trim_end_matches('.')));
    let whole = |kind, cause: &str| Error::new(kind, location, cause);
    let one = |kind, cause: &str| Error::new(kind, location.describe(key), cause);
    match error {
        _ if AZURE_LOGIN.iter().any(|words| text.contains(words)) => {
            let token_file =
                variable("AZURE_FEDERATED_TOKEN_FILE").and_then(|path| fault_of_token_file(&path));
            let cause = token_file.unwrap_or_else(|| reason_of(error));
            let is_silent = causes().any(|cause| cause.is::<HttpError>());
            let kind = if is_silent { ErrorKind::Unreachable } else { ErrorKind::NoCredentials };
            whole(kind, &format!("Azure gave no token: {cause}"))
        }
        // MinIO answers a key that it lacks with a 404.
        _ if code.to_lowercase().starts_with("kms") => {
            whole(ErrorKind::Other, &format!("the KMS key cannot be used: {said}"))
        }
        _ if NO_BUCKET.contains(&code) => whole(ErrorKind::NoBucket, "the bucket does not exist"),
        _ if WRONG_CREDENTIALS.contains(&code) => whole(
            ErrorKind::WrongCredentials,
            &format!("the store refused the credentials ({code})"),
        ),
        _ if code == "RequestTimeTooSkewed" => {
            whole(ErrorKind::Invalid, "this machine's clock is too far from the store's; set it")
        }
        _ if NO_PATH_STYLE.contains(&code) => whole(
            ErrorKind::Invalid,
            "the store wants the bucket in the host name; add addressing_style=virtual to the URL",
        ),
        _ if code == "NotImplemented" || status(&text) == Some(501) => {
            one(ErrorKind::Unsupported, &said)
        }
        _ if is_distrust(error) => {
            let is_s3 = matches!(location, Location::Bucket(url) if matches!(url.provider, Provider::S3 | Provider::Tencent));
            let variable = if is_s3 { "AWS_CA_BUNDLE" } else { "SSL_CERT_FILE" };
            whole(ErrorKind::Invalid, &explain_distrust(&said, variable))
        }
        _ if ARCHIVED.contains(&code) => one(ErrorKind::Archived, "it is in an archive class"),
        _ if FULL.contains(&code) => whole(ErrorKind::Full, &format!("the store is full ({code})")),
        object_store::Error::NotFound { .. } => one(ErrorKind::NotFound, "no such object"),
        object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. } => {
            one(ErrorKind::Exists, "already exists")
        }
        _ if causes().any(|cause| cause.is::<HttpError>()) => {
            whole(ErrorKind::Unreachable, &format!("no answer: {said}"))
        }
        _ => match status(&text) {
            Some(401) => whole(ErrorKind::WrongCredentials, "the store refused the credentials"),
            Some(403) => match asked_to(&text) {
                Some(verb) => one(ErrorKind::Denied, &format!("not allowed to {verb}: {said}")),
                None => one(ErrorKind::Denied, &said),
            },
            Some(408 | 429 | 500 | 502..=504) => {
                whole(ErrorKind::Unreachable, &format!("still failing after retries: {said}"))
            }
            _ => one(ErrorKind::Other, &said),
        },
    }
}

pub(super) fn is_past_the_end(error: &object_store::Error) -> bool {
    status_of(error) == Some(416)
}

pub(super) fn status_of(error: &object_store::Error) -> Option<u16> {
    status(&error.to_string())
}

/// The code in the body of a store's refusal.
pub(super) fn code_in(body: &[u8]) -> &str {
    str::from_utf8(body).ok().and_then(|text| element(text, "Code")).unwrap_or_default()
}

/// The HTTP status in an error's text. `object_store` keeps the status in a private type.
fn status(text: &str) -> Option<u16> {
    text.split_once("status code: ")?.1.get(..3)?.parse().ok()
}

/// What the request in an error's text asked the store to do, in the words of a bucket's permissions.
fn asked_to(text: &str) -> Option<&'static str> {
    text.split("Error performing ").find_map(|rest| {
        let mut words = rest.split(' ');
        let (method, url) = (words.next()?, words.next()?);
        let query = url.split_once('?').map_or("", |(_, query)| query);
        let has = |option| query.split('&').any(|own| own == option);
        match method {
            "GET" if has("list-type=2") || has("comp=list") => Some("list"),
            "GET" | "HEAD" => Some("read"),
            "POST" if has("delete") || has("comp=batch") => Some("delete"),
            "DELETE" => Some("delete"),
            "PUT" | "POST" => Some("write"),
            _ => None,
        }
    })
}

/// The first line of an element in the XML body that the text quotes.
fn element<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.split_once(&format!("<{name}>"))?.1.split(['<', '\n']).next()
}
