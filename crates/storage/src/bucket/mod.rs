//! A store in a bucket, through `object_store`.

mod archive;
mod aws;
mod aws_keys;
mod azure;
mod census;
mod explain;
mod google;
mod hazards;
mod lifecycle;
mod multipart;
mod origin;
mod rules;
mod signed;
mod transport;
mod upload;

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{
    Attribute, Attributes, GetOptions, GetResult, ObjectStore, ObjectStoreExt, PutMode, PutPayload,
    WriteMultipart,
};
use tokio::runtime::Runtime;

use crate::{
    BucketUrl, Class, Error, ErrorKind, ListPrice, Location, Object, Provider, Requests, Result,
    Stat, Store, Thaw, Unfinished, Warmth,
};
pub use census::{Census, Listed, Standing};
pub use hazards::{AfterDelete, BucketRules, Harm, Hazard};
pub use lifecycle::Expiry;
pub(crate) use origin::Objects;
use signed::{Signed, Signer};
use transport::Transport;
pub(crate) use transport::{retry_patience, silence};

/// Multipart uploads go in parts of at least this size, and S3 allows 10,000 of them.
const PART_BYTES_MIN: u64 = 16 << 20;
const PARTS_MAX: u64 = 10_000;
const PART_BYTES_IN_FLIGHT: u64 = 128 << 20;
const TRIAL_BYTES_MAX: usize = 64 << 10;

pub(crate) struct Bucket {
    location: Location,
    prefix: String,
    /// Of what it writes.
    class: Option<Class>,
    client: Client,
    transport: Transport,
    runtime: Runtime,
}

/// What a provider's module makes.
struct Client {
    store: Arc<dyn ObjectStore>,
    /// On S3, `store` guards each body with a signed SHA-256. This sends a CRC instead, which
    /// costs both ends a tenth as much, and which older servers ignore or refuse.
    checksummed: Option<object_store::aws::AmazonS3>,
    signed: Signed,
    /// Whether it is the provider's own service, and whether in the region of the price book.
    is_providers: bool,
    is_at_list_price: bool,
}

impl Bucket {
    pub(crate) fn open(url: &BucketUrl, class: Option<Class>) -> Result<Self> {
        let location = Location::Bucket(url.clone());
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(std::thread::available_parallelism().map_or(1, usize::from).min(8))
            .enable_all()
            .build()
            .map_err(|error| Error::from_io(&location, &error))?;
        let transport = Transport::new(url.provider);
        let client = match url.provider {
            Provider::S3 | Provider::Tencent => runtime.block_on(aws::client(url, &transport)),
            Provider::Google => google::client(url, &transport),
            Provider::Azure => azure::client(url, &transport),
        }?;
        Ok(Self { location, prefix: url.prefix.clone(), class, client, transport, runtime })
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

    fn send_parts(
        &self,
        key: &str,
        writer: &mut WriteMultipart,
        part_bytes: u64,
        reader: &mut dyn Read,
    ) -> Result<()> {
        loop {
            self.run(
                key,
                writer.wait_for_capacity((PART_BYTES_IN_FLIGHT / part_bytes).max(1) as usize),
            )?;
            let part = read_up_to(key, reader, part_bytes)?;
            if part.is_empty() {
                return Ok(());
            }
            let _spawning = self.runtime.enter();
            writer.put(part);
        }
    }
}

async fn until_set(flag: &AtomicBool) {
    while !flag.load(Ordering::Relaxed) {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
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

    fn open_range(&self, key: &str, range: Range<u64>) -> Result<Box<dyn Read + '_>> {
        let options = GetOptions::new().with_range(Some(range));
        let pieces =
            self.read(key, async |path| match self.client.store.get_opts(&path, options).await {
                Err(error) if explain::is_past_the_end(&error) => {
                    Ok(futures::stream::empty().boxed())
                }
                reply => reply.map(GetResult::into_stream),
            })?;
        Ok(Box::new(Body { runtime: &self.runtime, pieces, current: Bytes::new() }))
    }

    fn stat(&self, key: &str) -> Result<Stat> {
        self.ask_stat(key)
    }

    fn put(&self, key: &str, parts: Vec<Bytes>) -> Result<()> {
        self.put_unless(key, parts, &AtomicBool::new(false))
    }

    fn put_unless(&self, key: &str, parts: Vec<Bytes>, cancelled: &AtomicBool) -> Result<()> {
        let (path, body) = (self.path(key)?, PutPayload::from_iter(parts));
        let class =
            Attributes::from_iter(self.class.map(|class| (Attribute::StorageClass, class.name)));
        let send = |store: &dyn ObjectStore| {
            let request = store.put_opts(&path, body.clone(), class.clone().into());
            let request = async {
                tokio::select! {
                    sent = request => sent.map(Some),
                    () = until_set(cancelled) => Ok(None),
                }
            };
            self.run(key, request)?.map(drop).ok_or_else(|| {
                Error::new(ErrorKind::Other, self.location.describe(key), "it was cancelled")
            })
        };
        match (&self.client.checksummed, self.transport.checks_crc()) {
            (Some(store), Some(true)) => return send(store),
            // A small object finds out, since it costs little to send again.
            (Some(store), None) if body.content_length() <= TRIAL_BYTES_MAX => {
                let tried = send(store);
                if self.transport.checks_crc() != Some(false) {
                    return tried;
                }
            }
            _ => {}
        }
        send(&*self.client.store)
    }

    fn holds(&self, key: &str, parts: &[Bytes]) -> Result<bool> {
        let can_read = !self.class.is_some_and(|class| class.is_archive);
        Ok(self.vouches_for(key, parts)? || can_read && self.get(key)? == parts.concat())
    }

    fn warmth(&self, key: &str) -> Result<Warmth> {
        self.ask_warmth(key)
    }

    fn thaw(&self, key: &str, thaw: Thaw) -> Result<()> {
        self.ask_thaw(key, thaw)
    }

    fn create(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.run(
            key,
            self.client.store.put_opts(&self.path(key)?, bytes.into(), PutMode::Create.into()),
        )
        .map(drop)
    }

    fn upload(&self, key: &str, size: u64, reader: &mut dyn Read) -> Result<()> {
        let part_bytes = PART_BYTES_MIN.max(size.div_ceil(PARTS_MAX));
        if size <= part_bytes {
            return self.put(key, vec![read_up_to(key, reader, size)?]);
        }
        let upload = self.run(key, self.client.store.put_multipart(&self.path(key)?))?;
        let mut writer = WriteMultipart::new_with_chunk_size(upload, part_bytes as usize);
        match self.send_parts(key, &mut writer, part_bytes, reader) {
            Ok(()) => self.run(key, writer.finish()).map(drop),
            Err(error) => {
                // The first failure is the one to report.
                let _ = self.run(key, writer.abort());
                Err(error)
            }
        }
    }

    fn delete(&self, key: &str) -> Result<()> {
        match self.run(key, self.client.store.delete(&self.path(key)?)) {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    fn list(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> Result<()> {
        let folder = self.path(prefix)?;
        let mut listing = match after {
            "" => self.client.store.list(Some(&folder)),
            _ => self.client.store.list_with_offset(Some(&folder), &self.path(after)?),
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
            signed @ Signed { signer: Signer::S3 { .. }, .. } => {
                self.run("", signed.unfinished(&self.prefix))
            }
            _ => Ok(Vec::new()),
        }
    }

    fn abandon(&self, upload: &Unfinished) -> Result<()> {
        let Signer::S3 { store, .. } = &self.client.signed.signer else {
            return Ok(());
        };
        match self.run(&upload.key, store.abort_multipart(&self.path(&upload.key)?, &upload.id)) {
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

fn read_up_to(key: &str, reader: &mut dyn Read, limit: u64) -> Result<Bytes> {
    let mut bytes = Vec::with_capacity(limit as usize);
    reader.take(limit).read_to_end(&mut bytes).map_err(|error| Error::from_io(key, &error))?;
    Ok(bytes.into())
}

/// A variable's value, unless it is unset or blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn unusable(url: &BucketUrl, kind: ErrorKind, cause: impl std::fmt::Display) -> Error {
    Error::new(kind, Location::Bucket(url.clone()), cause)
}
