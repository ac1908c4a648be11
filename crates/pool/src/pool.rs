//! A handle on a pool: making one, opening one, and what the other modules share.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tender_codec::Codec;
use tender_storage::{Bytes, ErrorKind, ListPrice, Location, Requests, Store};

use crate::cache::Reading;
use crate::journal::Folded;
use crate::meta::TableCache;
use crate::pipeline::Pipeline;
use crate::tiers::OpenTiers;
use crate::{Error, Options, Result, Shelf, State, Traffic};

/// Where `init` tries put-if-absent.
const PROBES: &str = "tmp/";

/// Cheap to clone, and safe to share between threads.
#[derive(Clone)]
pub struct Pool(Arc<Shared>, Option<Arc<Reading>>);

struct Shared {
    store: Arc<dyn Store>,
    options: Options,
    folded: Mutex<Folded>,
    tables: Mutex<TableCache>,
    idle_codecs: Mutex<Vec<Codec>>,
    tiers: Mutex<OpenTiers>,
    traffic: Traffic,
}

impl Pool {
    /// Opens a pool without writing anything.
    pub fn open(store: Arc<dyn Store>, options: Options) -> Result<Self> {
        let pool = Self::unread(store, options);
        pool.load_summary()?;
        pool.refresh()?;
        if pool.state().head == 0 {
            Err(Error::NoPool(pool.location().to_string()))
        } else {
            Ok(pool)
        }
    }

    /// Makes a pool, or opens the one that is there. Returns whether it made one.
    pub fn init(store: Arc<dyn Store>, options: Options) -> Result<(Self, bool)> {
        match Self::open(store.clone(), options.clone()) {
            Err(Error::NoPool(_)) => {}
            opened => return opened.map(|pool| (pool, false)),
        }
        let pool = Self::unread(store, options);
        // Tidying deletes from `objects/`, so it must hold nothing older than the journal.
        let mut occupied = false;
        pool.store().list(crate::ids::OBJECTS, "", &mut |_| occupied = true)?;
        pool.refresh()?;
        if occupied && pool.state().head == 0 {
            let place = pool.location();
            return Err(Error::Refused(format!(
                "{place} has an objects/ folder and no journal; choose an empty place"
            )));
        }
        pool.prove_put_if_absent()?;
        let made =
            pool.state().head == 0 && pool.append(&pool.seal(&State::default(), Vec::new())?)?;
        pool.refresh()?;
        Ok((pool, made))
    }

    pub(crate) fn unread(store: Arc<dyn Store>, options: Options) -> Self {
        let (folded, tables, idle_codecs, tiers, traffic) = Default::default();
        Self(Arc::new(Shared { store, options, folded, tables, idle_codecs, tiers, traffic }), None)
    }

    /// A handle at the same state with connections of its own, whose requests are counted apart.
    pub fn reopen(&self) -> Result<Self> {
        let other = Self::unread(tender_storage::open(self.location())?, self.options().clone());
        other.folded().state = self.state();
        Ok(other)
    }

    pub(crate) fn with_reading(&self, reading: Arc<Reading>) -> Self {
        Self(self.0.clone(), Some(reading))
    }

    pub(crate) fn as_reader(&self) -> Option<&Reading> {
        self.1.as_deref()
    }

    /// A handle for reading only, which also knows shelves that no entry names yet.
    pub(crate) fn foreseeing<'a>(&self, shelves: impl Iterator<Item = &'a Arc<Shelf>>) -> Self {
        let (view, mut state) =
            (Self::unread(self.store().clone(), self.options().clone()), self.state());
        shelves.for_each(|shelf| {
            _ = Arc::make_mut(&mut state).shelves.entry(shelf.id).or_insert(shelf.clone())
        });
        view.folded().state = state;
        view
    }

    /// Some stores accept the condition and overwrite anyway, which would let two writers both win.
    fn prove_put_if_absent(&self) -> Result<()> {
        let key = format!("{PROBES}{:016x}.probe", self.options().environment.random());
        let create = |text: &'static str| match self.store().create(&key, Bytes::from(text)) {
            Err(error) if error.kind == ErrorKind::Exists => Ok(false),
            other => other.map(|()| true),
        };
        let honoured = create("first")
            .and_then(|_| Ok(!create("second")? && self.store().get(&key)? == "first"));
        let _ = self.store().delete(&key);
        let fault = match honoured {
            Ok(true) => return Ok(()),
            Ok(false) => "it let a second write replace the first".into(),
            Err(error) if error.kind == ErrorKind::Other => error.to_string(),
            Err(error) => return Err(error.into()),
        };
        let place = self.location();
        Err(Error::Refused(format!(
            "{place} cannot hold a pool, because it lacks put-if-absent ({fault}); choose another store"
        )))
    }

    /// The state at the last entry that this handle has seen.
    pub fn state(&self) -> Arc<State> {
        self.folded().state.clone()
    }

    pub fn location(&self) -> &Location {
        self.store().location()
    }

    /// Of the home tier.
    pub fn list_price(&self) -> Option<ListPrice> {
        self.store().list_price()
    }

    /// Made of the home tier.
    pub fn requests(&self) -> Requests {
        self.store().requests()
    }

    pub fn traffic(&self) -> &Traffic {
        &self.0.traffic
    }

    pub fn options(&self) -> &Options {
        &self.0.options
    }

    pub(crate) fn store(&self) -> &Arc<dyn Store> {
        &self.0.store
    }

    pub(crate) fn folded(&self) -> MutexGuard<'_, Folded> {
        self.0.folded.lock()
    }

    pub(crate) fn tables(&self) -> MutexGuard<'_, TableCache> {
        self.as_reader().and_then(Reading::tables).unwrap_or(&self.0.tables).lock()
    }

    pub(crate) fn open_tiers(&self) -> MutexGuard<'_, OpenTiers> {
        self.0.tiers.lock()
    }

    pub fn warn(&self, message: &str) {
        self.options().environment.warn(message);
    }

    /// Lends a codec, whose buffers outlive any one thread.
    pub(crate) fn with_codec<T>(&self, work: impl FnOnce(&mut Codec) -> T) -> T {
        let mut codec = self.0.idle_codecs.lock().pop().unwrap_or_default();
        let result = work(&mut codec);
        self.0.idle_codecs.lock().push(codec);
        result
    }

    /// Does `work`, which may wait on the store, for several jobs at once. The results are in order.
    pub fn for_each<J: Send, R: Send>(
        &self,
        jobs: impl IntoIterator<Item = J>,
        work: impl Fn(J) -> Result<R> + Sync,
        collect: impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        self.downloads().run(jobs.into_iter().map(Ok), work, collect)
    }

    /// For jobs that wait on the store and return little.
    pub(crate) fn transfers(&self) -> Pipeline {
        let threads = self.options().limits.transfer_threads;
        Pipeline { threads, window: 4 * threads }
    }

    /// For jobs that wait on the store and return megabytes.
    pub(crate) fn downloads(&self) -> Pipeline {
        let threads = self.options().limits.transfer_threads / 2;
        Pipeline { threads, window: threads + 2 }
    }

    pub(crate) fn computations(&self) -> Pipeline {
        let threads = self.options().limits.compute_threads;
        Pipeline { threads, window: threads + 4 }
    }

    pub(crate) fn serially(&self) -> Pipeline {
        Pipeline { threads: 0, window: 0 }
    }
}
