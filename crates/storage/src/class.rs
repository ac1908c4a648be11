//! Storage classes: what each provider calls them, and which must be thawed before they are read.

use crate::{Error, ErrorKind, Location, Provider, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Class {
    /// The class's name, as the provider spells it.
    pub name: &'static str,
    /// The class's entry in the price book.
    pub price_name: Option<&'static str>,
    pub is_archive: bool,
}

const fn online(name: &'static str, price_name: &'static str) -> Class {
    Class { name, price_name: Some(price_name), is_archive: false }
}

const fn archive(name: &'static str, price_name: &'static str) -> Class {
    Class { is_archive: true, ..online(name, price_name) }
}

const S3: [Class; 6] = [
    online("STANDARD", "s3-standard"),
    online("STANDARD_IA", "s3-standard-ia"),
    online("ONEZONE_IA", "s3-onezone-ia"),
    online("GLACIER_IR", "s3-glacier-ir"),
    archive("GLACIER", "s3-glacier"),
    archive("DEEP_ARCHIVE", "s3-deep-archive"),
];
/// Google's classes. Even the coldest answers at once.
const GOOGLE: [Class; 4] = [
    online("STANDARD", "gcs-standard"),
    online("NEARLINE", "gcs-nearline"),
    online("COLDLINE", "gcs-coldline"),
    online("ARCHIVE", "gcs-archive"),
];
const AZURE: [Class; 4] = [
    online("Hot", "azure-hot"),
    online("Cool", "azure-cool"),
    online("Cold", "azure-cold"),
    archive("Archive", "azure-archive"),
];
const TENCENT: [Class; 4] = [
    online("STANDARD", "cos-standard"),
    online("STANDARD_IA", "cos-standard-ia"),
    archive("ARCHIVE", "cos-archive"),
    archive("DEEP_ARCHIVE", "cos-deep-archive"),
];

/// S3's classes that a listing may show, and that no tier is written in. An inventory adds the
/// access tier.
const S3_LISTED: [Class; 7] = [
    online("INTELLIGENT_TIERING", "s3-intelligent"),
    online("INTELLIGENT_TIERING/FREQUENT", "s3-intelligent"),
    online("INTELLIGENT_TIERING/INFREQUENT", "s3-intelligent-infrequent"),
    online("INTELLIGENT_TIERING/ARCHIVE_INSTANT_ACCESS", "s3-intelligent-instant"),
    archive("INTELLIGENT_TIERING/ARCHIVE", "s3-intelligent-archive"),
    archive("INTELLIGENT_TIERING/DEEP_ARCHIVE", "s3-intelligent-deep"),
    online("EXPRESS_ONEZONE", "s3-express"),
];
const GOOGLE_LISTED: [Class; 1] = [online("REGIONAL", "gcs-standard")];

/// The sellers of storage through S3's protocol, by their hosts, as the price book names them.
const SELLERS: [(&str, &str); 5] = [
    ("r2.cloudflarestorage.com", "cloudflare"),
    ("wasabisys.com", "wasabi"),
    ("backblazeb2.com", "backblaze"),
    ("cwobject.com", "coreweave"),
    ("cwlota.com", "coreweave"),
];

impl Class {
    /// Whether a read would move an object to a dearer tier.
    pub fn is_warmed_by_reading(&self) -> bool {
        self.name.starts_with("INTELLIGENT_TIERING")
    }
}

impl Provider {
    /// The provider's classes, from hot to cold.
    pub fn classes(self) -> &'static [Class] {
        match self {
            Self::S3 => &S3,
            Self::Google => &GOOGLE,
            Self::Azure => &AZURE,
            Self::Tencent => &TENCENT,
        }
    }

    /// The class that a listing names.
    pub fn listed_class(self, name: &str) -> Option<Class> {
        let more = match self {
            Self::S3 => &S3_LISTED[..],
            Self::Google => &GOOGLE_LISTED,
            _ => &[],
        };
        let mut all = self.classes().iter().chain(more);
        all.find(|class| class.name.eq_ignore_ascii_case(name)).copied()
    }
}

impl Location {
    /// The storage classes available here. A folder has none.
    fn classes(&self) -> &'static [Class] {
        let Self::Bucket(url) = self else { return &[] };
        url.provider.classes()
    }

    /// Finds a class by the provider's name for it, in any case. `hot`, `cool` and `archive` work
    /// for all.
    pub fn class(&self, typed: &str) -> Result<Class> {
        let (classes, name) = (self.classes(), typed.trim().replace(['-', ' '], "_"));
        let common = || match name.to_lowercase().as_str() {
            "hot" => classes.first(),
            "cool" => classes.get(1),
            "archive" => classes.iter().find(|class| class.is_archive),
            _ => None,
        };
        let own = classes.iter().find(|class| class.name.eq_ignore_ascii_case(&name));
        own.or_else(common).copied().ok_or_else(|| {
            let cause = match Vec::from_iter(classes.iter().map(|class| class.name)).join(", ") {
                none if none.is_empty() => "a folder has no storage class; remove it".into(),
                names => format!(
                    "it is not a class of this store; write hot, cool, archive or one of {names}"
                ),
            };
            Error::new(ErrorKind::Invalid, format_args!("{typed:?}"), cause)
        })
    }

    /// Who runs the server, if that is known and is not the protocol's own provider.
    pub fn seller(&self) -> Option<&'static str> {
        let Self::Bucket(url) = self else { return None };
        let host = url.endpoint.as_ref()?.split_once("://")?.1.split([':', '/']).next()?;
        SELLERS.iter().find(|(end, _)| host.ends_with(end)).map(|(_, seller)| *seller)
    }

    /// Whether both are buckets of one server.
    pub fn is_beside(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Bucket(a), Self::Bucket(b)) if (a.provider, &a.endpoint) == (b.provider, &b.endpoint))
    }

    /// The class of an object that is given none. Unknown for a server that is not the provider's own.
    pub fn default_class(&self) -> Option<Class> {
        let is_providers = matches!(self, Self::Bucket(url) if url.endpoint.is_none());
        self.classes().first().copied().filter(|_| is_providers)
    }
}

/// How near an archived object is to being readable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Warmth {
    Frozen,
    Thawing,
    Readable,
}

/// What to ask of an archive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ThawRequest {
    pub speed: Speed,
    /// How long the object is to stay readable.
    pub days: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Speed {
    Expedited,
    Standard,
    Bulk,
}

impl Speed {
    pub const ALL: [Self; 3] = [Self::Expedited, Self::Standard, Self::Bulk];

    pub fn as_str(self) -> &'static str {
        ["expedited", "standard", "bulk"][self as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_is_found_by_either_of_its_names() {
        let class = |url: &str, typed| {
            let class = Location::parse(url, "/".as_ref()).unwrap().class(typed);
            class.map(|class| (class.name, class.is_archive)).map_err(|error| error.to_string())
        };
        assert_eq!(class("s3://b", "Standard-IA"), Ok(("STANDARD_IA", false)));
        assert_eq!(class("s3://b", "archive"), Ok(("GLACIER", true)));
        assert_eq!(class("gs://b", "archive"), Ok(("ARCHIVE", false)));
        assert_eq!(class("az://b", "ARCHIVE"), Ok(("Archive", true)));
        assert!(class("gs://b", "GLACIER").unwrap_err().contains("NEARLINE, COLDLINE"));
        assert!(class("/folder", "cool").unwrap_err().contains("no storage class"));
    }
}
