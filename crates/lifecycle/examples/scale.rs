//! Very large pools, for the benchmark.
//!
//! `scale versions URL` gives a pool 100,000 versions. `scale petabyte FOLDER` gives one the
//! metadata of a petabyte. `scale ls|put|cat|tidy FOLDER` does that there, and prints what it read.

use std::error::Error;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use tender_lifecycle::Terms;
use tender_policy::Settings;
use tender_pool::testing::{Fabricator, MemoryFiles};
use tender_pool::{Draft, Kind, Options, Pool, Progress, State, System};
use tender_storage::{Bytes, Location, Object, Requests, Result, Store, Unfinished};

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, action, place] = &arguments[..] else { return Err("usage: scale ACTION POOL".into()) };
    let inner = tender_storage::open(&Location::parse(place, &std::env::current_dir()?)?)?;
    let store = Arc::new(Counting {
        inner,
        bytes: 0.into(),
        listed: 0.into(),
        fabricated: OnceLock::new(),
    });
    let (pool, _) = Pool::init(
        store.clone(),
        Options::new(Arc::new(System(|warning| eprintln!("{warning}"))), "scale".into()),
    )?;
    let put = |content: u64| {
        let files = MemoryFiles([(b"file".into(), content.to_string().repeat(500).into())].into());
        pool.put(&files, &Draft::new("small".parse()?, Kind::Dataset), &Progress::default())
    };
    match action.as_str() {
        "versions" => {
            fabricate(&pool, 100_000, 1_600, 0)?;
            // A summary is slowest to read just before its base is written again.
            (0..pool.options().limits.summary_entries as u64 / 2 - 2)
                .try_for_each(|content| put(content).map(drop))?;
        }
        // Versions of 100 GB, one in a hundred of which is half dead.
        "petabyte" => fabricate(&pool, 10_000, 95_368, 100).and_then(|()| put(0).map(drop))?,
        "ls" => _ = pool.state().history(&"sweep/run-7".parse()?)?.live().count(),
        "put" => _ = put(rand::random())?,
        "cat" => _ = MemoryFiles::read(&pool, &*pool.state().resolve(&"small".parse()?)?)?,
        _ => {
            store.fabricated.get_or_init(|| pool.state());
            let plan = tender_lifecycle::plan(
                &pool,
                Terms::new(&pool, Settings::default())?,
                jiff::Timestamp::now(),
            )?;
            assert!(plan.compacted.packs > 0 && plan.surveys["home"].garbage.0 == 0);
        }
    }
    let held: u64 = pool.state().shelves.values().map(|shelf| shelf.stored_bytes()).sum();
    let (read, listed) = (store.bytes.load(Relaxed), store.listed.load(Relaxed));
    println!(
        "{}",
        serde_json::json!({"bytes_read": read, "objects_listed": listed, "bytes_held": held})
    );
    Ok(())
}

/// A hundred versions to a run. With `sparse_every` 0, none is sparse.
fn fabricate(
    pool: &Pool,
    versions: u64,
    chunks: u32,
    sparse_every: u64,
) -> tender_pool::Result<()> {
    let mut fabricator = Fabricator::new(pool.open_lease("fabricate", None)?);
    for index in 0..versions {
        let is_sparse = index.checked_rem(sparse_every) == Some(0);
        fabricator.add(
            format!("sweep/run-{}", index / 100).parse()?,
            index % 100 + 1,
            chunks,
            is_sparse,
        )?;
    }
    fabricator.finish()
}

/// Counts what is read, and lists the packs that the fabricated entries name as if they were there.
struct Counting {
    inner: Arc<dyn Store>,
    bytes: AtomicU64,
    listed: AtomicU64,
    fabricated: OnceLock<Arc<State>>,
}

impl Counting {
    fn counted(&self, read: Result<Bytes>) -> Result<Bytes> {
        read.inspect(|bytes| _ = self.bytes.fetch_add(bytes.len() as u64, Relaxed))
    }
}

impl Store for Counting {
    fn location(&self) -> &Location {
        self.inner.location()
    }

    fn get(&self, key: &str) -> Result<Bytes> {
        self.counted(self.inner.get(key))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.counted(self.inner.get_range(key, range))
    }

    fn list(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> Result<()> {
        let mut visit = |object| {
            self.listed.fetch_add(1, Relaxed);
            visit(object)
        };
        let shelves = self
            .fabricated
            .get()
            .filter(|_| prefix == "objects/")
            .into_iter()
            .flat_map(|state| state.shelves.values());
        for span in shelves.flat_map(|shelf| &shelf.packs) {
            for counter in (span.first.counter..).take(span.count as usize) {
                let key =
                    format!("objects/{}/{}-{counter}.pack", span.first.lease.0, span.first.writer);
                visit(Object {
                    key,
                    size: span.bytes / u64::from(span.count),
                    modified: Default::default(),
                });
            }
        }
        self.inner.list(prefix, after, &mut visit)
    }

    fn stat(&self, key: &str) -> Result<tender_storage::Stat> {
        self.inner.stat(key)
    }

    fn put(&self, key: &str, parts: Vec<Bytes>) -> Result<()> {
        self.inner.put(key, parts)
    }

    fn create(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.inner.create(key, bytes)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.inner.delete(key)
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        self.inner.unfinished()
    }

    fn abandon(&self, upload: &Unfinished) -> Result<()> {
        self.inner.abandon(upload)
    }

    fn requests(&self) -> Requests {
        self.inner.requests()
    }
}
