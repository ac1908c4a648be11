//! `tender._native`, on which `python/tender` is built. Every call that may wait releases the GIL.

mod files;
mod own;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use files::View;
use own::Own;
use pyo3::prelude::*;
use tender_client::{Client, Get, Put, Voice, calling_run, locate, version_json};
use tender_pool::{Error, Feeds, Kind, Progress, Ref, Selector, State, Version, show_path};

/// For the journal: longer than its retries take.
const PATIENCE: Duration = Duration::from_secs(600);
const SIGNALS_EVERY: Duration = Duration::from_millis(100);

pyo3::import_exception!(tender._errors, NotFound);
mod other {
    pyo3::import_exception!(tender._errors, Error);
}

fn raised(error: impl Into<anyhow::Error>) -> PyErr {
    let error = error.into();
    let is_missing = |error: &Error| {
        matches!(error, Error::Missing(_))
            || error.storage_kind() == Some(tender_storage::ErrorKind::NotFound)
    };
    match error.downcast_ref().is_some_and(is_missing) {
        true => NotFound::new_err(format!("{error:#}")),
        false => other::Error::new_err(format!("{error:#}")),
    }
}

fn tell(message: &str) {
    let _ = std::io::stderr()
        .write_all(format!("tender: {}\n", show_path(message.as_bytes())).as_bytes());
}

fn client(location: Option<PathBuf>) -> Client {
    let voice = Voice { note: tell, warn: |message| tell(&format!("warning: {message}")) };
    Client::new(location.map(OsString::from), voice)
}

/// Does long work on another thread, and stops it at Ctrl-C.
fn interruptibly<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(&Progress) -> anyhow::Result<T> + Send,
) -> PyResult<T> {
    let (progress, (done, is_done)) = (&Progress::default(), std::sync::mpsc::channel::<()>());
    py.detach(move || {
        std::thread::scope(|scope| {
            let worker = scope.spawn(move || (work(progress), done).0);
            while is_done.recv_timeout(SIGNALS_EVERY)
                == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                Python::attach(|py| py.check_signals()).inspect_err(|_| progress.cancel())?;
            }
            worker.join().unwrap_or(Err(anyhow!("Tender failed unexpectedly"))).map_err(raised)
        })
    })
}

/// Where the pool is, by the command's rules.
#[pyfunction]
fn locate_pool(location: Option<PathBuf>) -> PyResult<String> {
    client(location).location().map(|location| location.to_string()).map_err(raised)
}

/// Versions are returned as JSON.
#[pyclass(frozen, module = "tender._native")]
struct Pool {
    location: Option<PathBuf>,
    feeds: Own<Feeds>,
}

impl Pool {
    fn described(&self, version: &Version) -> String {
        version_json(&self.feeds.pool().state(), version).to_string()
    }

    /// A numbered ref never changes, so it needs no look at the journal.
    fn resolve(&self, reference: &str, age: Duration) -> tender_pool::Result<Arc<Version>> {
        let reference: Ref = reference.parse()?;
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
        Ok(Self { location, feeds: Own::new(Feeds::new(pool, PATIENCE)) })
    }

    fn put(
        &self,
        py: Python<'_>,
        source: PathBuf,
        name: &str,
        details: (Option<String>, Option<u64>, Vec<String>),
    ) -> PyResult<String> {
        let (kind, step, derived_from) = details;
        interruptibly(py, |progress| {
            let put = Put {
                source: source.into(),
                name: name.parse()?,
                kind: kind.map(|kind| kind.parse::<Kind>()).transpose()?,
                step,
                derived_from: derived_from
                    .iter()
                    .map(|parent| parent.parse())
                    .collect::<Result<_, _>>()?,
                base: None,
                deltas: None,
                follow_links: false,
                reread: false,
            };
            let pool = self.feeds.pool();
            let open = || Ok(pool.refresh().map(|()| pool.clone())?);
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
            let only = only.iter().map(|text| text.parse()).collect::<Result<_, _>>()?;
            let get = Get {
                destination: locate(destination.as_os_str())?,
                only,
                replace,
                skip_damaged: false,
            };
            self.feeds.pool().note_read(&version, calling_run().as_ref());
            get.execute(self.feeds.pool(), &version, progress)?;
            self.feeds.pool().record_use(&version);
            Ok(self.described(&version))
        })
    }

    /// Those of a name, oldest first. With no name, the newest of each.
    fn versions(&self, py: Python<'_>, name: Option<&str>) -> PyResult<Vec<String>> {
        let list = |state: &State| {
            let versions = match name.filter(|name| !name.ends_with('/')) {
                Some(name) => Vec::from_iter(state.history(&name.parse()?)?.live()),
                None => {
                    let below = state.names_under(name.unwrap_or(""));
                    Vec::from_iter(below.filter_map(|(_, history)| history.live().next_back()))
                }
            };
            Ok::<_, Error>(
                versions
                    .into_iter()
                    .map(|version| version_json(state, version).to_string())
                    .collect(),
            )
        };
        py.detach(|| self.feeds.ask(Duration::ZERO, list)).map_err(raised)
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
        py.detach(|| self.feeds.settle());
    }
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::files::{File, View};
    #[pymodule_export]
    use super::{Pool, locate_pool};
}
