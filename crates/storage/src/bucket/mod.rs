//! A store in a bucket, through `object_store`.

mod archive;
mod azure;
mod azure_ml;
mod census;
mod explain;
mod google;
mod hazards;
mod lifecycle;
mod login;
mod multipart;
mod origin;
mod rules;
mod s3;
mod signed;
mod stragglers;
mod transport;
mod upload;

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    Attribute, Attributes, GetResult, ObjectStore, ObjectStoreExt, PutMode, PutOptions, PutPayload,
};
use tokio::runtime::Runtime;

use crate::{
    Asked, BucketUrl, Class, Error, ErrorKind, ListPrice, Location, Object, Pace, Provider,
    Requests, Result, Stat, Store, ThawRequest, Unfinished, Warmth, Way,
};
pub use census::{Census, ListedObject, ObjectState};
pub use hazards::{AfterDelete, BucketRules, Harm, Hazard};
pub use lifecycle::Expiry;
pub(crate) use origin::Objects;
use signed::{Signed, Signer};
use transport::Transport;

pub(crate) struct Bucket {
    location: Location,
    prefix: String,
    /// The storage class that new objects are written in.
    class: Option<Class>,
    client: Client,
    transport: Transport,
    runtime: Runtime,
    /// Has a clone for each request that is on its way and that nobody waits for yet.
    asked_ahead: Arc<()>,
}

/// What a provider's module makes.
struct Client {
    store: Arc<dyn ObjectStore>,
    multipart: Arc<dyn MultipartStore>,
    /// Whether a listing can begin after a key.
    lists_from_a_key: bool,
    signed: Signed,
    /// Whether the store is the provider's own service, and whether in the region of the price
    /// book.
    is_providers: bool,
    is_at_list_price: bool,
}

impl Bucket {
    pub(crate) fn open(url: &BucketUrl, class: Option<Class>) -> Result<Self> {
        let location = Location::Bucket(url.clone());
        // These threads do the TLS, at about 1 GB/s each.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(cores.min(8).max(cores / 4))
            .enable_all()
            .build()
            .map_err(|error| Error::from_io(&location, &error))?;
        let transport = Transport::new();
        let client = match url.provider {
            Provider::S3 | Provider::Tencent => runtime.block_on(s3::client(url, &transport)),
            Provider::Google => google::client(url, &transport),
            Provider::Azure => azure::client(url, &transport),
        }?;
        let (prefix, asked_ahead) = (url.prefix.clone(), Arc::default());
        Ok(Self { location, prefix, class, client, transport, runtime, asked_ahead })
    }

    fn path(&self, key: &str) -> Result<Path> {
        Path::parse(format!("{}{key}", self.prefix)).map_err(|_| {
            Error::new(
                ErrorKind::Invalid,
                self.location.describe(key),
                "a bucket cannot hold this name",
            )
        })
    }

    fn run<T>(
        &self,
        key: &str,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        self.runtime
            .block_on(request)
            .map_err(|error| explain::explain(&self.location, key, &error))
    }

    /// Reads from where the object's bytes are. A thawed copy that is missing means that it is frozen, or lost.
    fn read<T, F>(&self, key: &str, request: impl FnOnce(Path) -> F) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let readable = self.readable_key(key);
        match self.run(key, request(self.path(&readable)?)) {
            Err(error) if error.kind == ErrorKind::NotFound && readable != key => {
                self.ask_warmth(key)?;
                Err(Error::new(
                    ErrorKind::Archived,
                    self.location.describe(key),
                    "it is in an archive class",
                ))
            }
            read => read,
        }
    }

    /// Writes an object. `is_repeatable` if the write may be sent again while the first is on its
    /// way.
    fn write(
        &self,
        key: &str,
        parts: Vec<Bytes>,
        is_repeatable: bool,
        cancelled: &AtomicBool,
    ) -> Result<()> {
        let (path, body) = (self.path(key)?, PutPayload::from_iter(parts));
        let class =
            Attributes::from_iter(self.class.map(|class| (Attribute::StorageClass, class.name)));
        let mut options = PutOptions::from(class);
        if is_repeatable {
            options.extensions.insert(stragglers::Repeatable);
        }
        let request = async {
            tokio::select! {
                sent = self.client.store.put_opts(&path, body, options) => sent.map(Some),
                () = until_set(cancelled) => Ok(None),
            }
        };
        self.run(key, request)?.map(drop).ok_or_else(|| {
            Error::new(ErrorKind::Other, self.location.describe(key), "it was cancelled")
        })
    }
}

async fn until_set(flag: &AtomicBool) {
    let mut pause = Duration::from_millis(50);
    while !flag.load(Ordering::Relaxed) {
        tokio::time::sleep(pause).await;
        pause = (pause * 5 / 4).min(Duration::from_millis(250));
    }
}

impl Store for Bucket {
    fn location(&self) -> &Location {
        &self.location
    }

    fn get(&self, key: &str) -> Result<Bytes> {
        self.read(key, async |path| self.client.store.get(&path).await?.bytes().await)
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.read(key, async |path| match self.client.store.get_range(&path, range).await {
            Err(error) if explain::is_past_the_end(&error) => Ok(Bytes::new()),
            other => other,
        })
    }

    fn ask_for_range<'a>(&'a self, key: &str, range: Range<u64>) -> Asked<'a> {
        let (key, store) = (key.to_owned(), self.client.store.clone());
        let ask = move |path: Path| async move {
            match store.get_opts(&path, stragglers::resumable(range)).await {
                Err(error) if explain::is_past_the_end(&error) => {
                    Ok(futures::stream::empty().boxed())
                }
                reply => reply.map(GetResult::into_stream),
            }
        };
        // Each request holds a socket, so only as many go ahead as the link has room for. The
        // others wait until they are wanted.
        let has_room = Arc::strong_count(&self.asked_ahead) <= self.pace(Way::Down).requests;
        let path = self.path(&self.readable_key(&key)).ok().filter(|_| has_room);
        let ahead =
            path.map(|path| (self.runtime.spawn(ask.clone()(path)), self.asked_ahead.clone()));
        Box::new(move || {
            let pieces = match ahead.map(|(asked, _)| asked) {
                Some(asked) => self.read(&key, async |_| asked.await?),
                None => self.read(&key, ask),
            }?;
            Ok(Box::new(Body { runtime: &self.runtime, pieces, current: Bytes::new() }))
        })
    }

    fn pace(&self, way: Way) -> Pace {
        self.transport.link.pace(way)
    }

    /// R2 and Google take one write a second to a key. Any server may be R2 behind another name.
    fn rewrite_pause(&self) -> Duration {
        Duration::from_millis(1200)
    }

    fn stat(&self, key: &str) -> Result<Stat> {
        self.ask_stat(key)
    }

    fn put(&self, key: &str, parts: Vec<Bytes>) -> Result<()> {
        self.write(key, parts, false, &AtomicBool::new(false))
    }

    fn put_fixed(&self, key: &str, parts: Vec<Bytes>, cancelled: &AtomicBool) -> Result<()> {
        self.write(key, parts, true, cancelled)
    }

    fn holds(&self, key: &str, parts: &[Bytes]) -> Result<bool> {
        let can_read = !self.class.is_some_and(|class| class.is_archive);
        Ok(self.vouches_for(key, parts)? || can_read && self.get(key)? == parts.concat())
    }

    fn warmth(&self, key: &str) -> Result<Warmth> {
        self.ask_warmth(key)
    }

    fn thaw(&self, key: &str, thaw: ThawRequest) -> Result<()> {
        self.ask_thaw(key, thaw)
    }

    fn create(&self, key: &str, bytes: Bytes) -> Result<()> {
        // A repeat wins or loses as a retry would.
        let mut options = PutOptions::from(PutMode::Create);
        options.extensions.insert(stragglers::Repeatable);
        self.run(key, self.client.store.put_opts(&self.path(key)?, bytes.into(), options)).map(drop)
    }

    fn begin_parts(&self, key: &str) -> Result<String> {
        self.run(key, self.client.multipart.create_multipart(&self.path(key)?))
    }

    fn put_part(&self, key: &str, id: &str, index: usize, bytes: Vec<Bytes>) -> Result<String> {
        let (path, id, body) = (self.path(key)?, id.into(), PutPayload::from_iter(bytes));
        Ok(self.run(key, self.client.multipart.put_part(&path, &id, index, body))?.content_id)
    }

    fn join_parts(&self, key: &str, id: &str, receipts: Vec<String>) -> Result<()> {
        let parts = receipts.into_iter().map(|content_id| PartId { content_id }).collect();
        let (path, id) = (self.path(key)?, id.into());
        self.run(key, self.client.multipart.complete_multipart(&path, &id, parts)).map(drop)
    }

    fn delete(&self, key: &str) -> Result<()> {
        match self.run(key, self.client.store.delete(&self.path(key)?)) {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    fn list(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> Result<()> {
        let folder = self.path(prefix)?;
        let mut listing = if after.is_empty() || !self.client.lists_from_a_key {
            self.client.store.list(Some(&folder))
        } else {
            self.client.store.list_with_offset(Some(&folder), &self.path(after)?)
        };
        while let Some(found) = self.run(prefix, listing.try_next())? {
            // Not every server honours the offset.
            if let Some(key) =
                found.location.as_ref().strip_prefix(&self.prefix).filter(|key| *key > after)
            {
                visit(Object { key: key.into(), size: found.size, modified: time_of(&found) });
            }
        }
        Ok(())
    }

    /// Only S3 and its compatibles list unfinished uploads. Azure discards them after a week.
    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        match &self.client.signed {
            signed @ Signed { signer: Signer::S3, .. } => {
                self.run("", signed.unfinished(&self.prefix))
            }
            _ => Ok(Vec::new()),
        }
    }

    fn abandon(&self, upload: &Unfinished) -> Result<()> {
        let path = self.path(&upload.key)?;
        match self.run(&upload.key, self.client.multipart.abort_multipart(&path, &upload.id)) {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    fn requests(&self) -> Requests {
        self.transport.requests()
    }

    fn own_rules(&self, sample: &str) -> Result<BucketRules> {
        self.ask_rules(sample)
    }

    fn list_price(&self) -> Option<ListPrice> {
        let name = self
            .class
            .or(self.location.default_class().filter(|_| self.client.is_providers))?
            .price_name?;
        Some(ListPrice { name, is_of_its_region: self.client.is_at_list_price })
    }
}

/// A reply that is read as it arrives.
struct Body<'a> {
    runtime: &'a Runtime,
    pieces: BoxStream<'static, object_store::Result<Bytes>>,
    current: Bytes,
}

impl Read for Body<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            match self.runtime.block_on(self.pieces.try_next()).map_err(io::Error::other)? {
                Some(piece) => self.current = piece,
                None => break,
            }
        }
        (&self.current.split_to(buffer.len().min(self.current.len()))[..]).read(buffer)
    }
}

fn time_of(object: &object_store::ObjectMeta) -> Timestamp {
    Timestamp::from_millisecond(object.last_modified.timestamp_millis()).unwrap_or_default()
}

/// A variable's value, unless it is unset or blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn unusable(url: &BucketUrl, kind: ErrorKind, cause: impl std::fmt::Display) -> Error {
    Error::new(kind, Location::Bucket(url.clone()), cause)
}
