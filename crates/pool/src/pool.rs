//! The handles on a pool, and what they share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tender_codec::Codec;
use tender_storage::{ListPrice, Location, Requests, Store};

use crate::cache::CacheView;
use crate::journal::Folded;
use crate::local::Earlier;
use crate::meter::Meter;
use crate::table_cache::TableCache;
use crate::transfer::{Codecs, MemoryBudget};
use crate::{HOME_TIER, ObjectId, Options, Result, Shelf, State, TierPlace, Traffic};

/// A handle that can change the pool. All that it reads is the pool's own bytes, as a writer, a tidy and `verify` need.
///
/// Cheap to clone, and safe to share between threads.
#[derive(Clone)]
pub struct Pool(Reader);

/// A handle that only reads. One from [`Pool::reading`] takes what it can from this machine's cache and its zone.
#[derive(Clone)]
pub struct Reader {
    shared: Arc<PoolState>,
    cache: Option<Arc<CacheView>>,
    /// The files that a `get` is about to replace.
    earlier: Option<Arc<Earlier>>,
}

impl std::ops::Deref for Pool {
    type Target = Reader;

    fn deref(&self) -> &Reader {
        &self.0
    }
}

struct PoolState {
    store: Arc<dyn Store>,
    options: Options,
    folded: Mutex<Folded>,
    tables: Mutex<TableCache>,
    codecs: Codecs,
    budget: Arc<MemoryBudget>,
    last_read: Mutex<Arc<dyn Store>>,
    tiers: Mutex<OpenTiers>,
    suspected: Mutex<BTreeSet<ObjectId>>,
    traffic: Traffic,
    meter: Arc<Mutex<Meter>>,
}

impl Pool {
    pub(crate) fn unread(store: Arc<dyn Store>, options: Options) -> Self {
        Self::metered(store, options, Arc::default())
    }

    fn metered(store: Arc<dyn Store>, options: Options, meter: Arc<Mutex<Meter>>) -> Self {
        let (folded, tables, tiers, suspected, traffic) = Default::default();
        meter.lock().watch(HOME_TIER, &store);
        let budget = MemoryBudget::within(options.limits.memory_bytes);
        let shared = PoolState {
            codecs: Codecs::new(options.limits.cores, budget.bytes()),
            last_read: store.clone().into(),
            store,
            options,
            folded,
            tables,
            budget,
            tiers,
            suspected,
            traffic,
            meter,
        };
        Self(Reader { shared: Arc::new(shared), cache: None, earlier: None })
    }

    /// A handle at the same state with connections of its own.
    pub fn reopen(&self) -> Result<Self> {
        let other = self.sibling(tender_storage::open(self.location())?);
        other.folded().state = self.state();
        Ok(other)
    }

    /// Another pool, to read with this one's cache and limits. A zone's server may serve either.
    pub fn open_other(&self, location: &Location) -> Result<Self> {
        let zone = self.options().zone.as_ref().map(|zone| Arc::new(zone.afresh()));
        Self::open(tender_storage::open(location)?, Options { zone, ..self.options().clone() })
    }

    fn sibling(&self, store: Arc<dyn Store>) -> Self {
        Self::metered(store, self.options().clone(), self.shared.meter.clone())
    }

    pub(crate) fn through(&self, cache: CacheView) -> Reader {
        Reader { shared: self.shared.clone(), cache: Some(Arc::new(cache)), earlier: None }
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
}

impl Reader {
    /// The same pool, without the cache.
    pub fn pool(&self) -> Pool {
        Pool(Self { shared: self.shared.clone(), cache: None, earlier: None })
    }

    pub(crate) fn reusing(&self, earlier: Earlier) -> Self {
        Self { earlier: Some(Arc::new(earlier)), ..self.clone() }
    }

    pub(crate) fn earlier(&self) -> Option<&Earlier> {
        self.earlier.as_deref()
    }

    pub(crate) fn cache_view(&self) -> Option<&CacheView> {
        self.cache.as_deref()
    }

    /// The state at the last entry that this handle has seen.
    pub fn state(&self) -> Arc<State> {
        self.folded().state.clone()
    }

    pub fn location(&self) -> &Location {
        self.store().location()
    }

    /// The list price of the home tier.
    pub fn list_price(&self) -> Option<ListPrice> {
        self.store().list_price()
    }

    /// The requests made to the home tier so far.
    pub fn requests(&self) -> Requests {
        self.store().requests()
    }

    pub fn traffic(&self) -> &Traffic {
        &self.shared.traffic
    }

    pub fn options(&self) -> &Options {
        &self.shared.options
    }

    pub(crate) fn store(&self) -> &Arc<dyn Store> {
        &self.shared.store
    }

    pub(crate) fn folded(&self) -> MutexGuard<'_, Folded> {
        self.shared.folded.lock()
    }

    pub(crate) fn tables(&self) -> MutexGuard<'_, TableCache> {
        self.cache_view().map_or(&self.shared.tables, |view| &view.tables).lock()
    }

    pub(crate) fn meter(&self) -> MutexGuard<'_, Meter> {
        self.shared.meter.lock()
    }

    pub(crate) fn open_tiers(&self) -> MutexGuard<'_, OpenTiers> {
        self.shared.tiers.lock()
    }

    /// The packs in which this handle has found damage.
    pub(crate) fn suspected(&self) -> MutexGuard<'_, BTreeSet<ObjectId>> {
        self.shared.suspected.lock()
    }

    pub fn warn(&self, message: &str) {
        self.options().environment.warn(message);
    }

    /// Lends a codec, whose buffers outlive any one thread. `work` must not wait on the network.
    pub(crate) fn with_codec<T>(&self, work: impl FnOnce(&mut Codec) -> T) -> T {
        self.shared.codecs.lend(work)
    }

    pub(crate) fn budget(&self) -> &Arc<MemoryBudget> {
        &self.shared.budget
    }

    pub(crate) fn last_read_store(&self) -> Arc<dyn Store> {
        self.shared.last_read.lock().clone()
    }

    pub(crate) fn note_read_from(&self, store: &Arc<dyn Store>) {
        *self.shared.last_read.lock() = store.clone();
    }
}

/// The stores of the tiers that have been opened, by name.
#[derive(Default)]
pub(crate) struct OpenTiers {
    /// Each tier's store, with the place that it was opened for.
    pub(crate) stores: BTreeMap<String, (TierPlace, Arc<dyn Store>)>,
    pub(crate) failed: BTreeMap<String, Timestamp>,
}
