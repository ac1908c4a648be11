//! Everything that a bucket is billed for, under the keys that it really has. It only reads.

mod azure;
pub(super) mod google;
mod s3;

use std::ops::Range;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::{Request, StatusCode};
use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::explain::explain;

use super::signed::{Signed, Signer, refusal};
use super::{Bucket, lifecycle};
use crate::origin::changed;
use crate::{BucketUrl, Error, ErrorKind, Result};

const REQUESTS_AT_ONCE: usize = 32;
/// A listing is split by folder unless that would take many more requests. It is split if a page's
/// keys lie in this few folders, or if the folders are this few in all.
const FOLDERS_IN_PAGE_MAX: usize = 8;
const FOLDERS_MAX: usize = 256;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectState {
    #[default]
    Current,
    /// An older version, or a snapshot.
    Noncurrent,
    SoftDeleted,
    /// The parts of an upload that was never completed.
    Unfinished,
}

#[derive(Debug, Clone, Default)]
pub struct ListedObject {
    /// The object's key, from the bucket's root.
    pub key: String,
    pub size: u64,
    pub modified: Option<Timestamp>,
    pub used: Option<Timestamp>,
    pub class: String,
    pub owner: String,
    /// The object's MD5, or an ETag that is made from MD5s.
    pub digest: String,
    pub standing: ObjectState,
}

/// Which objects a listing asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum ListingScope {
    Current,
    Versions,
    /// Soft-deleted objects, which Google lists separately.
    SoftDeleted,
}

#[derive(Clone)]
struct Ask {
    scope: ListingScope,
    prefix: String,
    by_folder: bool,
    /// What the page before gave to go on from. Empty for the first.
    after: Vec<(&'static str, String)>,
}

#[derive(Default)]
struct ListingPage {
    objects: Vec<ListedObject>,
    folders: Vec<String>,
    next: Option<Vec<(&'static str, String)>>,
}

pub struct Census(Bucket);

impl Census {
    pub fn open(url: &BucketUrl) -> Result<Self> {
        Bucket::open(url, None).map(Self)
    }

    /// Whether the store is the provider's own service, so that the provider's prices apply.
    pub fn is_providers(&self) -> bool {
        self.0.client.is_providers
    }

    /// Visits everything below the prefix, in no order. Returns what could not be seen, in words.
    pub fn list(&self, visit: &mut dyn FnMut(Vec<ListedObject>)) -> Result<Vec<String>> {
        let (signed, mut unseen) = (&self.0.client.signed, Vec::new());
        let root =
            |scope| Ask { scope, prefix: self.0.prefix.clone(), by_folder: false, after: vec![] };
        let first = |scope| self.0.run("", signed.step(root(scope)));
        let is_refusal = |error: &Error| error.is_refusal();
        let mut begun = vec![match first(ListingScope::Versions) {
            Err(error) if is_refusal(&error) => first(ListingScope::Current).inspect(|_| {
                unseen
                    .push(format!("older versions could not be listed, and are left out: {error}"))
            }),
            listed => listed,
        }?];
        if matches!(signed.signer, Signer::Google { .. }) {
            match first(ListingScope::SoftDeleted) {
                // The listing is refused where the bucket has no such policy.
                Err(error) if matches!(error.kind, ErrorKind::Other | ErrorKind::Unsupported) => {}
                Err(error) => unseen.push(format!("soft-deleted objects are left out: {error}")),
                Ok(listed) => begun.push(listed),
            }
        }
        let (mut waiting, mut running) = (Vec::new(), FuturesUnordered::new());
        loop {
            for (objects, more) in begun.drain(..) {
                visit(objects);
                waiting.extend(more);
            }
            while running.len() < REQUESTS_AT_ONCE
                && let Some(ask) = waiting.pop()
            {
                running.push(async move { (ask.prefix.clone(), signed.step(ask).await) });
            }
            match self.0.runtime.block_on(running.next()) {
                None => break,
                Some((_, Ok(listed))) => begun.push(listed),
                Some((prefix, Err(error))) => {
                    match explain(&self.0.location, &prefix[self.0.prefix.len()..], &error) {
                        error if error.kind == ErrorKind::Denied => unseen
                            .push(format!("this could not be listed, and is left out: {error}")),
                        error => return Err(error),
                    }
                }
            }
        }
        if !matches!(signed.signer, Signer::Azure { .. }) {
            match self.0.run("", signed.unfinished_sizes(&self.0.prefix)) {
                Ok(uploads) => visit(uploads),
                Err(error) => unseen.push(format!("unfinished uploads are left out: {error}")),
            }
        }
        Ok(unseen)
    }

    /// Exactly these bytes of the object at a key from the bucket's root, or else all of it.
    pub fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let (signed, shown) =
            (&self.0.client.signed, key.strip_prefix(&self.0.prefix).unwrap_or(key));
        let mut request = Request::get(signed.url_of(key));
        if let Some(Range { start, end }) = range {
            request = request.header("range", format!("bytes={start}-{}", end.saturating_sub(1)));
        }
        let bytes = self.0.run(shown, signed.fetch(request))?;
        if range.is_none_or(|range| bytes.len() as u64 == range.end - range.start) {
            Ok(bytes)
        } else {
            Err(changed(self.0.location.describe(shown)))
        }
    }

    /// The bucket's lifecycle rules, as its provider's command takes them. `None` on Azure, where
    /// they belong to the account, and these credentials do not reach them.
    pub fn lifecycle(&self) -> Result<Option<Value>> {
        let signed = &self.0.client.signed;
        self.0.run("", async {
            match signed.signer {
                Signer::S3 => lifecycle::of_s3(signed).await.map(Some),
                Signer::Google { .. } => google::lifecycle(signed).await.map(Some),
                Signer::Azure { .. } => Ok(None),
            }
        })
    }
}

impl Signed {
    pub(super) async fn fetch(
        &self,
        request: http::request::Builder,
    ) -> object_store::Result<Bytes> {
        let reply = self.send(request.body(Bytes::new())).await?;
        match reply.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(reply.into_body()),
            _ => Err(refusal(&reply)),
        }
    }

    async fn page(&self, ask: &Ask) -> object_store::Result<ListingPage> {
        let own =
            [("prefix", &ask.prefix[..]), ("delimiter", if ask.by_folder { "/" } else { "" })];
        let after = ask.after.iter().map(|(name, value)| (*name, &value[..]));
        let query = query(own.into_iter().chain(after));
        let page = match self.signer {
            Signer::S3 => s3::page(self, ask.scope, &query).await,
            Signer::Google { .. } => google::page(self, ask.scope, &query).await,
            Signer::Azure { .. } => azure::page(self, ask.scope, &query).await,
        }?;
        let is_below =
            |folder: &String| folder.len() > ask.prefix.len() && folder.starts_with(&ask.prefix);
        if page.next.as_ref() == Some(&ask.after) || !page.folders.iter().all(is_below) {
            return Err(super::signed::failed("the server's listing does not move on"));
        }
        Ok(page)
    }

    /// One page's objects, and the listings that follow from it.
    async fn step(&self, mut ask: Ask) -> object_store::Result<(Vec<ListedObject>, Vec<Ask>)> {
        let mut page = self.page(&ask).await?;
        if page.next.is_some() && ask.after.is_empty() {
            let below = page.objects.iter().filter_map(|object| object.key.get(ask.prefix.len()..));
            let mut folders = Vec::from_iter(below.filter_map(|key| Some(key.split_once('/')?.0)));
            folders.dedup();
            let by_folder = Ask { by_folder: true, ..ask.clone() };
            let split = self.page(&by_folder).await?;
            if folders.len() <= FOLDERS_IN_PAGE_MAX
                || split.next.is_none() && split.folders.len() <= FOLDERS_MAX
            {
                (ask, page) = (by_folder, split);
            }
        }
        let below = |prefix| Ask { scope: ask.scope, prefix, by_folder: false, after: Vec::new() };
        let mut more = Vec::from_iter(page.folders.into_iter().map(below));
        more.extend(page.next.map(|after| Ask { after, ..ask }));
        Ok((page.objects, more))
    }
}

/// `&NAME=VALUE` for each that has a value.
pub(super) fn query<'a>(parameters: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let given = parameters.into_iter().filter(|(_, value)| !value.is_empty());
    given
        .map(|(name, value)| format!("&{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC)))
        .collect()
}
