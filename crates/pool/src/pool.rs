//! A handle on a pool: making one, opening one, and what the other modules share.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tender_codec::Codec;
use tender_storage::{ListPrice, Location, Requests, Store};

use crate::buckets::check_fit;
use crate::cache::Reading;
use crate::journal::Folded;
use crate::meta::TableCache;
use crate::meter::Meter;
use crate::pipeline::Pipeline;
use crate::probe::prove_put_if_absent;
use crate::tiers::OpenTiers;
use crate::{Error, HOME_TIER, ObjectId, Options, Result, Shelf, State, Traffic};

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
    suspected: Mutex<BTreeSet<ObjectId>>,
    traffic: Traffic,
    meter: Arc<Mutex<Meter>>,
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
        let Options { environment, limits, .. } = pool.options();
        let random = environment.random();
        prove_put_if_absent(&**pool.store(), random, limits.transfer_threads > 0)?;
        check_fit(&**pool.store(), random)?;
        let made =
            pool.state().head == 0 && pool.append(&pool.seal(&State::default(), Vec::new())?)?;
        pool.refresh()?;
        Ok((pool, made))
    }

    pub(crate) fn unread(store: Arc<dyn Store>, options: Options) -> Self {
        Self::metered(store, options, Arc::default())
    }

    fn metered(store: Arc<dyn Store>, options: Options, meter: Arc<Mutex<Meter>>) -> Self {
        let (folded, tables, idle_codecs, tiers, suspected, traffic) = Default::default();
        meter.lock().watch(HOME_TIER, &store);
        Self(
            Arc::new(Shared {
                store,
                options,
                folded,
                tables,
                idle_codecs,
                tiers,
                suspected,
                traffic,
                meter,
            }),
            None,
        )
    }

    /// A handle at the same state with connections of its own.
    pub fn reopen(&self) -> Result<Self> {
        let other = self.sibling(tender_storage::open(self.location())?);
        other.folded().state = self.state();
        Ok(other)
    }

    fn sibling(&self, store: Arc<dyn Store>) -> Self {
        Self::metered(store, self.options().clone(), self.0.meter.clone())
    }

    pub(crate) fn with_reading(&self, reading: Arc<Reading>) -> Self {
        Self(self.0.clone(), Some(reading))
    }

    pub(crate) fn as_reader(&self) -> Option<&Reading> {
        self.1.as_deref()
    }

    /// A handle for reading only, which also knows shelves that no entry names yet.
    pub(crate) fn foreseeing<'a>(&self, shelves: impl Iterator<Item = &'a Arc<Shelf>>) -> Self {
        let (view, mut state) = (self.sibling(self.store().clone()), self.state());
        shelves.for_each(|shelf| {
            _ = Arc::make_mut(&mut state).shelves.entry(shelf.id).or_insert(shelf.clone())
        });
        view.folded().state = state;
        view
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

    pub(crate) fn meter(&self) -> MutexGuard<'_, Meter> {
        self.0.meter.lock()
    }

    pub(crate) fn open_tiers(&self) -> MutexGuard<'_, OpenTiers> {
        self.0.tiers.lock()
    }

    /// The packs in which this handle has found damage.
    pub(crate) fn suspected(&self) -> MutexGuard<'_, BTreeSet<ObjectId>> {
        self.0.suspected.lock()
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
