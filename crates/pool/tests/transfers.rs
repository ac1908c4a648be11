//! The transfer engine, with its threads, against a store that is drawn from a seed: its pace
//! wanders, and it has stragglers, replies that break off, and failures.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tender_codec::CutSizes;
use tender_pool::{
    Deltas, Draft, Error, FolderSource, Kind, Limits, Options, Pool, Progress, RemoteSource,
    Restore, Role, System, Version,
};
use tender_storage::{
    Asked, Bytes, ErrorKind, Location, MemoryStore, Object, Origin, OriginFile, Pace, Requests,
    Result, Stat, Store, Unfinished, Way,
};

const SEEDS: u64 = 12;
const LIMITS: Limits = Limits {
    cores: 3,
    memory_bytes: 0,
    cut: CutSizes { chunk_bytes: 4096, tensor_bytes_min: 64 },
    pack_bytes: 30_000,
    read_bytes: 20_000,
    shelf_chunks: 60,
    page_entries: 8,
    inline_needs: 3,
    summary_entries: 3,
};

type Files = BTreeMap<String, Vec<u8>>;

struct Unsteady {
    inner: MemoryStore,
    location: Location,
    random: Mutex<SmallRng>,
    /// The requests for data that it still answers. Once that is negative, it is out of reach.
    lifetime: AtomicI64,
}

impl Unsteady {
    fn new(seed: u64) -> Arc<Self> {
        let location = Location::parse("s3://bucket/pool", "/".as_ref()).unwrap();
        let random = SmallRng::seed_from_u64(seed).into();
        Arc::new(Self {
            inner: MemoryStore::default(),
            location,
            random,
            lifetime: i64::MAX.into(),
        })
    }

    fn draw(&self, range: Range<usize>) -> usize {
        self.random.lock().random_range(range)
    }

    fn travel(&self, key: &str) -> Result<()> {
        let micros = if self.draw(0..20) == 0 { 10_000 } else { self.draw(0..300) };
        std::thread::sleep(Duration::from_micros(micros as u64));
        if self.lifetime.fetch_sub(1, Relaxed) < 0 {
            return Err(tender_storage::Error::new(ErrorKind::Unreachable, key, "no answer"));
        }
        Ok(())
    }

    fn pool(self: &Arc<Self>) -> Pool {
        let options = Options::new(Arc::new(System(|said| panic!("{said}"))), "test".into());
        Pool::init(self.clone(), Options { limits: LIMITS, ..options }).unwrap().0
    }

    fn files(&self) -> Files {
        let mut keys = Vec::new();
        self.list("", "", &mut |object| keys.push(object.key)).unwrap();
        keys.into_iter().map(|key| (key.clone(), self.get(&key).unwrap().into())).collect()
    }
}

struct Broken;

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::ConnectionReset.into())
    }
}

impl Store for Unsteady {
    fn pace(&self, _: Way) -> Pace {
        let bytes_min = self.draw(1..20_000);
        Pace { requests: self.draw(1..24), bytes_min, bytes_max: 2 * bytes_min, is_slow: false }
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.travel(key).and_then(|()| self.inner.get_range(key, range))
    }

    fn ask_for_range<'a>(&'a self, key: &str, range: Range<u64>) -> Asked<'a> {
        let key = key.to_owned();
        Box::new(move || {
            let bytes = self.get_range(&key, range)?;
            let cut = self.draw(0..5 * bytes.len()).min(bytes.len());
            Ok(Box::new(io::Cursor::new(bytes.slice(..cut)).chain(Broken)))
        })
    }

    fn put(&self, key: &str, parts: Vec<Bytes>) -> Result<()> {
        self.travel(key).and_then(|()| self.inner.put(key, parts))
    }

    fn location(&self) -> &Location {
        &self.location
    }

    fn get(&self, key: &str) -> Result<Bytes> {
        self.inner.get(key)
    }

    fn stat(&self, key: &str) -> Result<Stat> {
        self.inner.stat(key)
    }

    fn create(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.inner.create(key, bytes)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.inner.delete(key)
    }

    fn list(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> Result<()> {
        self.inner.list(prefix, after, visit)
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        Ok(Vec::new())
    }

    fn abandon(&self, _: &Unfinished) -> Result<()> {
        Ok(())
    }

    fn requests(&self) -> Requests {
        self.inner.requests()
    }
}

/// A store's objects as the source of a `put`.
struct Objects(Arc<Unsteady>);

impl Origin for Objects {
    fn files(&self) -> Result<Vec<OriginFile>> {
        let mut files = Vec::new();
        self.0.list("", "", &mut |Object { key, size, modified }| {
            files.push(OriginFile { path: key, size, modified, tag: None })
        })?;
        Ok(files)
    }

    fn read(&self, file: &OriginFile, range: Range<u64>) -> Result<Bytes> {
        self.0.get_range(&file.path, range)
    }

    fn pace(&self) -> Pace {
        self.0.pace(Way::Down)
    }

    fn describe(&self, path: &str) -> String {
        path.into()
    }
}

/// Weights that drift with each step, and files of every size that stay as they are.
fn checkpoint(seed: u64, step: u8) -> Files {
    let mut random = SmallRng::seed_from_u64(seed);
    let mut noise = |size: usize| Vec::from_iter((0..size).map(|_| random.random::<u8>()));
    let sizes = [0, 1, 700, 4096, 4097, 30_000, 150_000];
    let mut files = Files::from_iter(sizes.map(|size| (format!("{size}.bin"), noise(size))));
    files.insert("zeros".into(), vec![0; 50_000]);
    let header = r#"{"a":{"dtype":"BF16","shape":[50000],"data_offsets":[0,100000]},
        "b":{"dtype":"BF16","shape":[30000],"data_offsets":[100000,160000]}}"#;
    let weight = |byte: u8| [(byte / 2) + step * (byte & 1), 0x3c];
    let weights = Vec::from_iter(noise(80_000).into_iter().flat_map(weight));
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &weights].concat();
    files.insert("model.safetensors".into(), file);
    files
}

fn put(pool: &Pool, files: &Files, progress: &Progress) -> tender_pool::Result<Arc<Version>> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    pool.put(&FolderSource::new(folder.path(), Default::default())?, &draft(), progress)
}

fn draft() -> Draft {
    Draft { deltas: Deltas::Max, ..Draft::new("run".parse().unwrap(), Kind::Checkpoint) }
}

fn files_in(folder: &Path) -> Files {
    let read = |entry: std::fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), std::fs::read(entry.path()).unwrap())
    };
    std::fs::read_dir(folder).unwrap().flatten().map(read).collect()
}

fn get(pool: &Pool, version: &Version) -> Files {
    let folder = tempfile::tempdir().unwrap();
    pool.get(version, folder.path(), &Restore::default(), &Progress::default()).unwrap();
    files_in(folder.path())
}

/// They are of a file's cuts as well as its bytes.
fn digests(pool: &Pool, version: &Version) -> Vec<[u8; 16]> {
    pool.entries(version).filter_map(|entry| Some(entry.unwrap().file()?.digest)).collect()
}

#[test]
fn every_kind_of_transfer_delivers_the_same_bytes() {
    for seed in 0..SEEDS {
        let (pool, progress) = (Unsteady::new(seed).pool(), Progress::default());
        let (other, imports) = (Unsteady::new(seed + 100).pool(), Unsteady::new(seed + 200).pool());
        for step in 0..2 {
            let files = checkpoint(seed, step);
            let version = put(&pool, &files, &progress).unwrap();
            assert!(get(&pool, &version) == files, "get, seed {seed}");
            assert!(step == 0 || version.added_bytes < 40_000, "no delta was made, seed {seed}");

            let (entry, mut read) =
                (pool.find(&version, b"model.safetensors").unwrap(), Vec::new());
            let keep = |bytes: &[u8]| {
                read.extend_from_slice(bytes);
                Ok(())
            };
            pool.read_file(&version, &entry, keep).unwrap();
            assert!(read == files["model.safetensors"], "cat, seed {seed}");

            let copy = pool.copy(&version, &other, draft().name, Deltas::Max, &progress).unwrap();
            assert!(get(&other, &copy) == files, "copy, seed {seed}");

            let bucket = Unsteady::new(seed + 300);
            let target: Arc<dyn Store> = bucket.clone();
            pool.export(&version, &target, &Restore::default(), &progress).unwrap();
            assert!(bucket.files() == files, "export, seed {seed}");

            let origin = Box::new(Objects(bucket));
            let listed = origin.files().unwrap();
            let source = RemoteSource::new(origin, listed, |_| Role::Other).unwrap();
            let import = imports.put(&source, &draft(), &progress).unwrap();
            assert!(get(&imports, &import) == files, "import, seed {seed}");
            assert_eq!(digests(&imports, &import), digests(&pool, &version));
            let samples = |version: &Version| {
                let record = serde_json::to_value(version).unwrap();
                [
                    record["sketch"][0].as_u64().unwrap().to_string(),
                    record["tensors"]["hash"].as_str().unwrap().into(),
                ]
            };
            assert_eq!(samples(&import), samples(&version), "seed {seed}");
        }
    }
}

#[test]
fn a_put_that_is_cancelled_or_cut_off_says_which_and_commits_nothing() {
    for seed in 0..SEEDS {
        let (store, files) = (Unsteady::new(seed), checkpoint(seed, 0));
        let (pool, progress) = (store.pool(), Arc::new(Progress::default()));
        let (steps, own) = (AtomicI64::new(store.draw(0..60) as i64), Arc::downgrade(&progress));
        progress.hold_back(move || {
            if steps.fetch_sub(1, Relaxed) == 0 {
                own.upgrade().unwrap().cancel();
            }
            false
        });
        assert!(matches!(put(&pool, &files, &progress), Err(Error::Cancelled)), "seed {seed}");

        store.lifetime.store(store.draw(0..8) as i64, Relaxed);
        let failed = put(&pool, &files, &Progress::default()).unwrap_err();
        assert_eq!(failed.storage_kind(), Some(ErrorKind::Unreachable), "seed {seed}");
        assert!(pool.state().names.is_empty());

        store.lifetime.store(i64::MAX, Relaxed);
        assert!(get(&pool, &put(&pool, &files, &Progress::default()).unwrap()) == files);
    }
}

#[test]
fn a_get_that_is_cut_off_goes_on_to_the_right_files() {
    for seed in 0..SEEDS {
        let (store, files) = (Unsteady::new(seed), checkpoint(seed, 0));
        let (pool, folder) = (store.pool(), tempfile::tempdir().unwrap());
        let version = put(&pool, &files, &Progress::default()).unwrap();
        let get = || pool.get(&version, folder.path(), &Restore::default(), &Progress::default());
        store.lifetime.store(store.draw(0..8) as i64, Relaxed);
        assert_eq!(get().unwrap_err().storage_kind(), Some(ErrorKind::Unreachable), "seed {seed}");
        store.lifetime.store(i64::MAX, Relaxed);
        get().unwrap();
        assert!(files_in(folder.path()) == files, "seed {seed}");
    }
}
