//! What is audited: a folder, a bucket, or a listing that was saved of one.

mod folder;
mod listing;

use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
pub(crate) use listing::Dates;
pub use listing::{DateOrder, Hints};
use tender_cost::Price;
use tender_storage::{BucketUrl, Census, Location, Provider};

use crate::tree::{Builder, FileRow};

/// Endings of object names that are tried as a listing before they are taken for a prefix.
const LISTINGS: [&str; 4] = [".json/", ".csv/", ".gz/", ".parquet/"];

/// A source, as the user gave it.
#[derive(Debug, Clone)]
pub struct GivenSource {
    /// Where the source is. `None` means standard input.
    pub location: Option<Location>,
    /// The price of data in the source's usual class, or in no class.
    pub price: Option<Price>,
}

pub struct AuditedSource {
    /// Where the source is. A folder's path has its symbolic links resolved.
    pub location: Option<Location>,
    pub format: SourceKind,
    pub provider: Option<Provider>,
    /// Whether the provider's prices apply, as they do not to a server that only speaks its protocol.
    pub(crate) is_providers: bool,
    pub(crate) price: Option<Price>,
    pub(crate) access: Access,
}

pub(crate) enum Access {
    Folder,
    Bucket { census: Arc<Census>, prefix: String },
    None,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    Folder,
    Bucket,
    /// An inventory report, or a saved listing.
    Listing,
}

/// Where a source's rows and remarks go.
pub(crate) struct Intake<'a> {
    pub(crate) builder: &'a mut Builder,
    pub(crate) notes: &'a mut Vec<String>,
    pub(crate) hints: Hints,
    /// A callback that is given the bytes of each batch.
    pub(crate) advance: &'a (dyn Fn(u64) + Sync),
}

impl AuditedSource {
    pub fn label(&self) -> String {
        self.location.as_ref().map_or("standard input".into(), |location| {
            location.describe("").trim_end_matches('/').into()
        })
    }

    pub(crate) fn read(
        GivenSource { location, price }: GivenSource,
        earlier: &[Self],
        intake: &mut Intake<'_>,
    ) -> Result<Self> {
        let location = match location {
            // A pipe such as /dev/fd/63 has no path of its own.
            Some(Location::Folder(path)) if path.is_dir() => Some(Location::Folder(
                path.canonicalize().with_context(|| path.display().to_string())?,
            )),
            other => other,
        };
        let mut source = Self {
            location,
            format: SourceKind::Listing,
            provider: None,
            is_providers: true,
            price,
            access: Access::None,
        };
        if let Some(other) = earlier.iter().find(|other| overlap(&other.location, &source.location))
        {
            bail!(
                "{} overlaps {}, so it would be counted twice; audit one of them",
                source.label(),
                other.label()
            );
        }
        match source.location.clone() {
            Some(Location::Folder(path)) if path.is_dir() => {
                let root = path.join("").into_os_string().into_vec();
                intake.builder.begin(root.clone());
                folder::walk(&root, intake).with_context(|| source.label())?;
                (source.format, source.access) = (SourceKind::Folder, Access::Folder);
            }
            Some(Location::Bucket(url)) => source.read_bucket(&url, intake)?,
            local => {
                let path = local.as_ref().and_then(Location::folder);
                source.provider = listing::read_file(path, &source.label(), intake)?;
            }
        }
        Ok(source)
    }

    fn read_bucket(&mut self, url: &BucketUrl, intake: &mut Intake<'_>) -> Result<()> {
        let census = Census::open(url)?;
        let key = url.prefix.trim_end_matches('/');
        if LISTINGS.iter().any(|end| url.prefix.ends_with(end))
            && let Ok(bytes) = census.read(key, None)
        {
            self.provider = listing::read_object((&census, key), bytes, &self.label(), intake)?;
            return Ok(());
        }
        intake.builder.begin(format!("{}/", self.label()).into());
        let (mut pushed, mut count) = (Ok(()), 0);
        let unseen = census.list(&mut |objects| {
            count += objects.len();
            (intake.advance)(objects.iter().map(|object| object.size).fold(0, u64::saturating_add));
            for object in objects {
                let row = FileRow {
                    size: object.size,
                    modified: object.modified.map(|time| time.as_second()),
                    used: object.used.map(|time| time.as_second()),
                    owner: object.owner.as_bytes(),
                    class: object.class.as_bytes(),
                    standing: object.standing,
                    digest: object.digest.as_bytes(),
                    ..FileRow::default()
                };
                if let Some(path) = object.key.strip_prefix(&url.prefix).filter(|_| pushed.is_ok())
                {
                    pushed = intake.builder.push(path.as_bytes(), &row);
                }
            }
        })?;
        pushed.with_context(|| self.label())?;
        intake.notes.extend(unseen);
        intake
            .notes
            .extend((count == 0).then(|| format!("{}: no objects are there", self.label())));
        (self.format, self.provider, self.is_providers) =
            (SourceKind::Bucket, Some(url.provider), census.is_providers());
        self.access = Access::Bucket { census: Arc::new(census), prefix: url.prefix.clone() };
        Ok(())
    }

    /// The lifecycle rules of the source's bucket, if they can be asked for.
    pub fn lifecycle(&self) -> Result<Option<serde_json::Value>> {
        match &self.access {
            Access::Bucket { census, .. } => Ok(census.lifecycle()?),
            _ => Ok(None),
        }
    }
}

fn overlap(one: &Option<Location>, other: &Option<Location>) -> bool {
    match (one, other) {
        (Some(Location::Folder(one)), Some(Location::Folder(other))) => {
            one == other
                || one.is_dir()
                    && other.is_dir()
                    && (one.starts_with(other) || other.starts_with(one))
        }
        (Some(Location::Bucket(one)), Some(Location::Bucket(other))) => {
            (one.provider, &one.endpoint) == (other.provider, &other.endpoint)
                && one.overlaps(other)
        }
        (None, None) => true,
        _ => false,
    }
}
