//! A model or a dataset on the Hugging Face Hub, at one commit.

mod address;
mod requests;

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

pub use address::HubUrl;
use jiff::Timestamp;
use parking_lot::Mutex;
use requests::{Session, header};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use crate::link::Link;
use crate::link::bandwidth::Limited;
use crate::{Bytes, Error, ErrorKind, Origin, OriginFile, Pace, Result, Way};

const LISTING_BYTES_MAX: u64 = 256 << 20;

pub struct Repository {
    session: Session,
    link: Arc<Link>,
    /// The repository's URL, whose revision is a commit.
    url: HubUrl,
    modified: Timestamp,
    /// Where each large file was last redirected. Asking there again does not count against the rate limit.
    redirects: Mutex<HashMap<String, Url>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Revision {
    sha: String,
    last_modified: Option<Timestamp>,
}

#[derive(Deserialize)]
struct HubEntry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: Option<String>,
}

impl Repository {
    /// Opens a repository. `warn` is told of each wait for the rate limit.
    pub fn open(url: &HubUrl, warn: Box<dyn Fn(&str) + Send + Sync>) -> Result<Self> {
        let session = Session::new(warn)?;
        let ask = |url: &HubUrl| {
            let revision = url.revision.as_deref().unwrap_or("main");
            let address = session.address(url.api().chain(["revision", revision]));
            json::<Revision>(&session, address, url).map(|(found, _)| (url.clone(), found))
        };
        let (url, revision) = ask(url).or_else(|error| match error.kind {
            ErrorKind::NotFound if !url.is_dataset => {
                ask(&HubUrl { is_dataset: true, ..url.clone() }).or(Err(error))
            }
            _ => Err(error),
        })?;
        Ok(Self {
            session,
            link: Link::new(),
            url: HubUrl { revision: Some(revision.sha), ..url },
            modified: revision.last_modified.unwrap_or_default(),
            redirects: Mutex::default(),
        })
    }

    pub fn url(&self) -> &HubUrl {
        &self.url
    }

    fn commit(&self) -> &str {
        self.url.revision.as_deref().unwrap_or_default()
    }
}

/// Fetches a page of JSON. Also returns the address of the next page, if there is one.
fn json<T: DeserializeOwned>(
    session: &Session,
    address: Url,
    name: &HubUrl,
) -> Result<(T, Option<Url>)> {
    let (body, next) = session.get(&address, None, &name.to_string(), |reply| {
        let links = header(&reply, "link").unwrap_or_default();
        let next = links.split(',').find(|link| link.contains("rel=\"next\""));
        let next = next.and_then(|link| reply.url().join(link.split(['<', '>']).nth(1)?).ok());
        let mut body = Vec::new();
        match reply.take(LISTING_BYTES_MAX).read_to_end(&mut body) {
            Ok(_) => Ok((body, next)),
            Err(error) => Err(error.to_string()),
        }
    })?;
    let strange = |error| {
        let cause =
            format!("{} does not answer as the Hub does ({error}); check HF_ENDPOINT", session);
        Error::new(ErrorKind::Other, name, cause)
    };
    Ok((serde_json::from_slice(&body).map_err(strange)?, next.filter(|next| *next != address)))
}

impl Origin for Repository {
    fn files(&self) -> Result<Vec<OriginFile>> {
        let mut first = self.session.address(self.url.api().chain(["tree", self.commit()]));
        first.set_query(Some("recursive=true"));
        let (mut files, mut next) = (Vec::new(), Some(first));
        while let Some(address) = next {
            let page: Vec<HubEntry>;
            (page, next) = json(&self.session, address, &self.url)?;
            let listed = page.into_iter().filter(|listed| listed.r#type == "file");
            files.extend(listed.map(|HubEntry { path, size, oid, .. }| OriginFile {
                path,
                size,
                modified: self.modified,
                tag: oid,
            }));
        }
        Ok(files)
    }

    fn read(&self, file: &OriginFile, range: Range<u64>) -> Result<Bytes> {
        let (name, length) = (self.describe(&file.path), range.end - range.start);
        let expected = format!("bytes {}-{}/{}", range.start, range.end - 1, file.size);
        let ask = |address: &Url| {
            self.session.get(address, Some(&range), &name, |reply| {
                let is_right = match header(&reply, "content-range") {
                    Some(given) => given == expected,
                    None => {
                        range.start == 0
                            && reply.content_length().is_none_or(|all| all == file.size)
                    }
                };
                let (place, mut body) = (reply.url().clone(), Vec::with_capacity(length as usize));
                match is_right.then(|| Limited(reply).take(length).read_to_end(&mut body)) {
                    None => Ok(None),
                    Some(Ok(count)) if count as u64 == length => Ok(Some((place, body))),
                    Some(_) => Err("the reply broke off".into()),
                }
            })
        };
        let parts = self.url.page().chain(["resolve", self.commit()]).chain(file.path.split('/'));
        let own = self.session.address(parts);
        let in_flight = self.link.begin(Way::Down, length, false);
        // A redirect is signed, and expires.
        let redirect = self.redirects.lock().get(&file.path).cloned();
        let found =
            redirect.and_then(|redirect| ask(&redirect).ok()).map_or_else(|| ask(&own), Ok)?;
        let other = "the server sent other bytes than were asked for; it must honour Range";
        let (place, body) = found.ok_or_else(|| Error::new(ErrorKind::Other, &name, other))?;
        if length < file.size && place != own {
            self.redirects.lock().insert(file.path.clone(), place);
        }
        in_flight.finish(length);
        Ok(body.into())
    }

    fn pace(&self) -> Pace {
        self.link.pace(Way::Down)
    }

    fn describe(&self, path: &str) -> String {
        if path.is_empty() { self.url.to_string() } else { format!("{}/{path}", self.url) }
    }
}
