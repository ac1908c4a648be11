//! Where a store is: a path, or a bucket URL.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use url::{Host, Url};

use crate::{Error, ErrorKind, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Location {
    /// An absolute path.
    Folder(PathBuf),
    Bucket(BucketUrl),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Provider {
    S3,
    Google,
    Azure,
    Tencent,
}

const SCHEMES: [(&str, Provider); 4] = [
    ("s3", Provider::S3),
    ("gs", Provider::Google),
    ("az", Provider::Azure),
    ("cos", Provider::Tencent),
];

impl Provider {
    /// Finds the provider by the scheme that a path in a listing starts with.
    pub fn of_url(path: &[u8]) -> Option<Self> {
        let has = |scheme: &str| {
            path.strip_prefix(scheme.as_bytes()).is_some_and(|rest| rest.starts_with(b"://"))
        };
        SCHEMES.iter().find(|(scheme, _)| has(scheme)).map(|(_, provider)| *provider)
    }
}

/// A bucket's URL: `SCHEME://BUCKET/PREFIX?endpoint=URL&region=NAME`. It never holds a secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BucketUrl {
    pub provider: Provider,
    pub bucket: String,
    /// The prefix of the keys: empty, or parts that each end with `/`.
    pub prefix: String,
    pub endpoint: Option<String>,
    /// The other options, in the order of [`OPTIONS`].
    options: Vec<(&'static str, String)>,
}

/// What may follow the `?` besides `endpoint`: its name, whether only S3 has it, and its values
/// if they are few. S3's are named as in AWS's own clients.
const OPTIONS: [(&str, bool, &[&str]); 7] = [
    ("region", false, &[]),
    ("profile", true, &[]),
    ("addressing_style", true, &["virtual", "path"]),
    ("sse", true, &["AES256", "aws:kms", "aws:kms:dsse"]),
    ("sse_kms_key_id", true, &[]),
    ("requester_pays", true, &["true", "false"]),
    ("anonymous", false, &["true", "false"]),
];

/// Expands a first `~`, for a path that no shell has seen.
pub fn from_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

impl Location {
    /// Reads a location as a user typed it. A relative path starts from `base`.
    pub fn parse(text: impl AsRef<OsStr>, base: &Path) -> Result<Self> {
        let text = text.as_ref();
        let invalid = |cause: &str| {
            Error::new(ErrorKind::Invalid, format_args!("'{}'", text.display()), cause)
        };
        let path = match text.to_str().and_then(|text| text.trim().split_once("://")) {
            None if text.is_empty() => return Err(invalid("a folder or a bucket URL is needed")),
            None => Path::new(text),
            Some(("file", path)) => Path::new(path),
            Some((scheme, rest)) => {
                return BucketUrl::parse(scheme, rest)
                    .map(Self::Bucket)
                    .map_err(|cause| invalid(&cause));
            }
        };
        Ok(Self::Folder(base.join(from_home(path)).components().collect()))
    }

    pub fn folder(&self) -> Option<&Path> {
        match self {
            Self::Folder(path) => Some(path),
            Self::Bucket(_) => None,
        }
    }

    /// The place below this one, at parts joined by `/`.
    pub fn join(&self, path: &str) -> Self {
        match self {
            Self::Folder(root) => Self::Folder(root.join(path)),
            Self::Bucket(url) => Self::Bucket(url.with_prefix(format!("{}{path}/", url.prefix))),
        }
    }

    /// How messages name an object here.
    pub fn describe(&self, key: &str) -> String {
        match self {
            Self::Folder(root) => root.join(key).display().to_string(),
            Self::Bucket(url) => format!("{}://{}/{}{key}", url.scheme(), url.bucket, url.prefix),
        }
    }
}

impl BucketUrl {
    fn parse(scheme: &str, rest: &str) -> std::result::Result<Self, String> {
        let known = SCHEMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(scheme));
        let provider =
            known.ok_or("unknown scheme; use s3://, gs://, az://, cos:// or a folder's path")?.1;
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
        if bucket.is_empty()
            || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        {
            return Err(
                "a bucket's name has only letters, digits, '-', '.' and '_'; put a server in ?endpoint=URL".into(),
            );
        }
        let parts = || prefix.split('/').filter(|part| !part.is_empty());
        if parts().any(|part| matches!(part, "." | "..") || part.contains(char::is_control)) {
            return Err("a prefix cannot hold '.', '..' or control characters".into());
        }
        let prefix = parts().flat_map(|part| [part, "/"]).collect();
        let mut url =
            Self { provider, bucket: bucket.into(), prefix, endpoint: None, options: Vec::new() };
        url.read_options(query)?;
        Ok(url)
    }

    fn read_options(&mut self, query: &str) -> std::result::Result<(), String> {
        let mut given = BTreeMap::from_iter(url::form_urlencoded::parse(query.as_bytes()));
        self.endpoint = given.remove("endpoint").map(Into::into);
        let is_s3 = matches!(self.provider, Provider::S3 | Provider::Tencent);
        let known = OPTIONS.iter().filter(|(_, is_only_s3s, _)| is_s3 || !is_only_s3s);
        for &(name, _, values) in known.clone() {
            let Some(typed) = given.remove(name) else { continue };
            let value = match values.iter().find(|value| value.eq_ignore_ascii_case(&typed)) {
                Some(value) => value.to_string(),
                None if values.is_empty() => typed.into(),
                None => {
                    return Err(format!("write {name}={}", values.join(&format!(" or {name}="))));
                }
            };
            self.options.push((name, value));
        }
        if !given.is_empty() {
            let names = String::from_iter(known.map(|(name, ..)| format!(", '{name}'")));
            return Err(format!("only 'endpoint'{names} may follow the '?'"));
        }
        if self.option("sse") == Some("AES256") && self.option("sse_kms_key_id").is_some() {
            return Err("sse=AES256 uses no KMS key; write sse=aws:kms".into());
        }
        Ok(())
    }

    pub(crate) fn option(&self, name: &str) -> Option<&str> {
        debug_assert!(OPTIONS.iter().any(|(known, ..)| *known == name));
        self.options.iter().find(|(own, _)| *own == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn is_set(&self, name: &str) -> bool {
        self.option(name) == Some("true")
    }

    /// Another place in the same bucket.
    pub fn with_prefix(&self, prefix: String) -> Self {
        Self { prefix, ..self.clone() }
    }

    /// Whether one may lie inside the other. Endpoints are not compared, since a server has many addresses.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.bucket == other.bucket
            && (self.prefix.starts_with(&other.prefix) || other.prefix.starts_with(&self.prefix))
    }

    pub fn scheme(&self) -> &'static str {
        SCHEMES.iter().find(|(_, provider)| *provider == self.provider).map_or("", |(name, _)| name)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = match self {
            Self::Folder(path) => return path.display().fmt(f),
            Self::Bucket(url) => url,
        };
        f.write_str(self.describe("").trim_end_matches('/'))?;
        let endpoint = url.endpoint.iter().map(|endpoint| ("endpoint", endpoint));
        let given = endpoint.chain(url.options.iter().map(|(name, value)| (*name, value)));
        given
            .zip(std::iter::once('?').chain(std::iter::repeat('&')))
            .try_for_each(|((name, value), separator)| write!(f, "{separator}{name}={value}"))
    }
}

/// A server's address, checked.
#[derive(Debug, Clone)]
pub(crate) struct Endpoint(Url);

impl Endpoint {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let url =
            Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let cause = "an endpoint looks like https://HOST or http://HOST:PORT";
        url.map(Self).ok_or_else(|| Error::new(ErrorKind::Invalid, format_args!("'{text}'"), cause))
    }

    pub(crate) fn as_str(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }

    pub(crate) fn into_url(self) -> Url {
        self.0
    }

    pub(crate) fn host_and_port(&self) -> String {
        let port = self.0.port_or_known_default().unwrap_or_default();
        format!("{}:{port}", self.0.host_str().unwrap_or_default())
    }

    /// The server's domain name. `None` for an IP address.
    pub(crate) fn domain(&self) -> Option<&str> {
        self.0.domain()
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        self.0.scheme() == "https"
    }

    /// Whether the server is on this machine. Such a server is not the cloud that the machine runs
    /// in, so the machine's own identity is never fetched for it.
    pub(crate) fn is_loopback(&self) -> bool {
        match self.0.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(text: &str) -> String {
        Location::parse(text, Path::new("/base"))
            .map_or_else(|error| error.to_string(), |location| location.to_string())
    }

    #[test]
    fn spellings_of_one_place_read_alike() {
        for text in ["s3://b/a/c", "S3://b/a/c/", " s3://b//a/c\r\n"] {
            assert_eq!(shown(text), "s3://b/a/c");
        }
        for text in ["pool", "./pool/", "/base/pool", "file:///base/pool"] {
            assert_eq!(shown(text), "/base/pool");
        }
        assert_eq!(
            shown("s3://b?region=r&endpoint=http://h:1"),
            "s3://b?endpoint=http://h:1&region=r"
        );
        assert_eq!(
            shown("s3://b?anonymous=True&sse_kms_key_id=arn:aws:kms:r:1:key/k&profile=p&region=r"),
            "s3://b?region=r&profile=p&sse_kms_key_id=arn:aws:kms:r:1:key/k&anonymous=true"
        );
    }

    #[test]
    fn a_bad_location_says_why() {
        assert!(shown("ftp://b").contains("unknown scheme"));
        assert!(shown("s3://host:9000/b").contains("?endpoint=URL"));
        assert!(shown("s3://b/../c").contains("'..'"));
        assert!(shown("s3://b?secret=1").contains("only 'endpoint', 'region'"));
        assert!(shown("gs://b?sse=AES256").contains("only 'endpoint', 'region', 'anonymous' may"));
        assert!(shown("s3://b?anonymous=yes").contains("write anonymous=true or anonymous=false"));
        assert!(shown("s3://b?sse=AES256&sse_kms_key_id=k").contains("write sse=aws:kms"));
    }
}
