//! A handle on one pool, with a method for each operation.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tender_client::{
    Get, ListResult, Put, Remove, Shown, Tensors, calling_run, locate, version_json,
};
use tender_pool::{CachedFolder, Feeds, Held, Kind, Ref, Selector, State, Version};

use crate::files::View;
use crate::own::Own;
use crate::watch::Watch;
use crate::{client, interruptibly, raised, tensors};

/// For the journal: longer than its retries take.
const PATIENCE: Duration = Duration::from_secs(600);

/// The call that has just opened the pool need not read its journal a second time.
const JUST_OPENED: Duration = Duration::from_millis(10);

/// The folders that `path` has returned, which stay in the cache while this process lives.
static FOLDERS: Mutex<Vec<CachedFolder>> = Mutex::new(Vec::new());

/// A message, and metrics.
type Note = (Option<String>, Vec<(String, f64)>);

fn parsed<T: std::str::FromStr>(texts: &[String]) -> Result<Vec<T>, T::Err> {
    texts.iter().map(|text| text.parse()).collect()
}

/// Versions are returned as JSON.
#[pyclass(frozen, module = "tender._native")]
pub(crate) struct Pool {
    location: Option<PathBuf>,
    feeds: Own<Feeds>,
    has_resolved: AtomicBool,
    /// The threads that are recording reads for the bill.
    billing: Own<Mutex<Vec<JoinHandle<()>>>>,
}

impl Pool {
    fn described(&self, version: &Version) -> String {
        version_json(&self.feeds.pool().state(), version).to_string()
    }

    /// This process may have entered a run, or left one, since the last call.
    fn fresh(&self) -> anyhow::Result<&tender_pool::Pool> {
        self.feeds.pool().work_for(calling_run());
        Ok(self.feeds.pool().refresh().map(|()| self.feeds.pool())?)
    }

    /// A numbered ref never changes, so it needs no look at the journal.
    fn resolve(&self, reference: &str, age: Duration) -> tender_pool::Result<Arc<Version>> {
        let reference: Ref = reference.parse()?;
        self.feeds.pool().work_for(calling_run());
        let age = if self.has_resolved.swap(true, Relaxed) { age } else { age.max(JUST_OPENED) };
        let age =
            if matches!(reference.selector, Selector::Number(_)) { Duration::MAX } else { age };
        self.feeds.ask(age, |state| state.resolve(&reference))
    }
}

#[pymethods]
impl Pool {
    #[new]
    fn new(py: Python<'_>, location: Option<PathBuf>) -> PyResult<Self> {
        let pool = py.detach(|| client(location.clone()).open_to_read()).map_err(raised)?;
        Ok(Self {
            location,
            feeds: Own::new(Feeds::new(pool, PATIENCE)),
            has_resolved: false.into(),
            billing: Own::new(Mutex::default()),
        })
    }

    fn put(
        &self,
        py: Python<'_>,
        source: PathBuf,
        name: &str,
        details: (Option<String>, Option<u64>, Vec<String>, Vec<String>),
        note: Note,
    ) -> PyResult<String> {
        let ((kind, step, derived_from, only), (message, metrics)) = (details, note);
        interruptibly(py, |progress| {
            let put = Put {
                source: source.into(),
                name: name.parse()?,
                kind: kind.map(|kind| kind.parse::<Kind>()).transpose()?,
                step,
                derived_from: parsed(&derived_from)?,
                only: parsed(&only)?,
                metrics,
                message,
                base: None,
                deltas: None,
                follow_links: false,
                reread: false,
            };
            let open = || self.fresh().cloned();
            Ok(self.described(&put.execute(&client(self.location.clone()), open, progress)?.1))
        })
    }

    fn get(
        &self,
        py: Python<'_>,
        reference: &str,
        destination: PathBuf,
        only: Vec<String>,
        replace: bool,
    ) -> PyResult<String> {
        interruptibly(py, |progress| {
            let version = self.resolve(reference, Duration::ZERO)?;
            let only = parsed(&only)?;
            let get = Get {
                destination: locate(destination.as_os_str())?,
                only,
                replace,
                skip_damaged: false,
            };
            get.execute(self.feeds.pool(), &version, progress)?;
            Ok(self.described(&version))
        })
    }

    fn path(&self, py: Python<'_>, reference: &str, only: Vec<String>) -> PyResult<PathBuf> {
        interruptibly(py, |progress| {
            let version = self.resolve(reference, Duration::ZERO)?;
            let folders =
                tender_client::path(self.feeds.pool(), &version, &parsed(&only)?, progress)?;
            let (path, mut kept) = (folders.last().map(|own| own.path.clone()), FOLDERS.lock());
            kept.retain(|old| folders.iter().all(|new| new.path != old.path));
            kept.extend(folders);
            Ok(path.unwrap_or_default())
        })
    }

    /// Calls `take` with each tensor's name, type, shape and memory, after each batch has arrived.
    fn tensors(
        &self,
        py: Python<'_>,
        reference: &str,
        choice: (Option<String>, Option<String>, Option<String>, Vec<String>),
        batch_bytes: Option<u64>,
        take: Py<PyAny>,
    ) -> PyResult<Vec<(String, String)>> {
        let (from, key, strip_prefix, only) = choice;
        interruptibly(py, |progress| {
            let version = self.resolve(reference, Duration::ZERO)?;
            let wanted = Tensors { from, key, strip_prefix, only: parsed(&only)? };
            let pool = self.feeds.pool().clone();
            let load = |weights: &_| tensors::load(weights, batch_bytes, &take, progress);
            let names = wanted.with(&pool, &version, load)?;
            // This takes five requests in turn, which the caller need not wait for.
            let mut billing = self.billing.lock();
            billing.retain(|thread| !thread.is_finished());
            billing.push(std::thread::spawn(move || pool.record_use(&version)));
            Ok(names)
        })
    }

    /// Those of a name, oldest first, or the newest of each of several names. With `sort`, the best first.
    fn versions(&self, py: Python<'_>, name: &str, sort: Option<&str>) -> PyResult<Vec<String>> {
        let list = |state: &State| {
            let is_live = |held: &&Held| held.trashed_in.is_none();
            let held = match (tender_client::list(state, name.trim(), false)?, sort) {
                (listed, Some(sort)) => tender_client::rank(state, listed, &sort.parse()?)?,
                (ListResult::Versions(versions), None) => versions,
                (ListResult::Names(names), None) => names
                    .iter()
                    .filter_map(|own| own.in_order().into_iter().rfind(is_live))
                    .collect(),
            };
            anyhow::Ok(
                held.into_iter()
                    .map(|held| version_json(state, &held.version).to_string())
                    .collect(),
            )
        };
        py.detach(|| self.feeds.ask(Duration::ZERO, list)).map_err(raised)
    }

    fn show(&self, py: Python<'_>, reference: &str) -> PyResult<String> {
        interruptibly(py, |_| {
            let pool = self.fresh()?;
            Ok(Shown::of(pool, &pool.state(), &reference.parse()?)?.json().to_string())
        })
    }

    fn tag(
        &self,
        py: Python<'_>,
        reference: &str,
        tag: &str,
        delete: bool,
    ) -> PyResult<Option<String>> {
        interruptibly(py, |_| {
            let (pool, reference) = (self.fresh()?, reference.parse()?);
            if delete {
                return tender_client::untag(pool, &reference, tag).map(|()| None);
            }
            Ok(Some(self.described(&*tender_client::tag(pool, &reference, tag)?)))
        })
    }

    fn note(&self, py: Python<'_>, reference: &str, note: Note) -> PyResult<String> {
        let (message, metrics) = note;
        interruptibly(py, |_| {
            let version = tender_client::note(
                self.fresh()?,
                &reference.parse()?,
                message.as_deref(),
                &metrics,
            )?;
            Ok(self.described(&version))
        })
    }

    fn remove(
        &self,
        py: Python<'_>,
        references: Vec<String>,
        how: (bool, bool, bool, bool),
    ) -> PyResult<String> {
        let (all, run, now, dry_run) = how;
        let remove = Remove { references, all, run, now, dry_run };
        interruptibly(py, |_| {
            let removed =
                remove.execute(&client(self.location.clone()), || self.fresh().cloned())?;
            Ok(remove.json(&removed).to_string())
        })
    }

    fn cost(&self, py: Python<'_>, runs: &str) -> PyResult<String> {
        interruptibly(py, |_| Ok(tender_client::bills::cost(self.fresh()?, runs)?.to_string()))
    }

    fn watch(&self, py: Python<'_>, name: &str, id: &str, new_only: bool) -> PyResult<Watch> {
        interruptibly(py, |_| {
            let (client, pool) = (client(self.location.clone()), self.fresh()?.clone());
            Ok(Watch::new(tender_client::Watch::open(
                &client,
                pool,
                name,
                id.as_bytes(),
                new_only,
            )?))
        })
    }

    /// The longest run of a path's first parts that is a stored name.
    fn name_in(&self, py: Python<'_>, path: &str, age: f64) -> Option<String> {
        let longest = |state: &State| {
            let starts = [path]
                .into_iter()
                .chain(path.rmatch_indices(['/', '@']).map(|(end, _)| &path[..end]));
            let mut starts = starts.filter(|name| {
                state.names.get(*name).is_some_and(|history| !history.versions.is_empty())
            });
            starts.next().map(String::from).ok_or(())
        };
        py.detach(|| {
            self.feeds.ask(Duration::try_from_secs_f64(age).unwrap_or(Duration::MAX), longest)
        })
        .ok()
    }

    /// `age` is how many seconds old the journal may be.
    fn view(&self, py: Python<'_>, reference: &str, age: f64) -> PyResult<View> {
        let feed = py.detach(|| {
            let version =
                self.resolve(reference, Duration::try_from_secs_f64(age).unwrap_or(Duration::MAX))?;
            self.feeds
                .of(&version)
                .inspect(|_| self.feeds.note_read(&version, calling_run().as_ref()))
        });
        feed.map(View::new).map_err(raised)
    }

    fn settle(&self, py: Python<'_>) {
        self.finish_billing(py);
        py.detach(|| self.feeds.settle());
    }

    fn finish_billing(&self, py: Python<'_>) {
        py.detach(|| self.billing.lock().drain(..).for_each(|thread| _ = thread.join()));
    }
}
