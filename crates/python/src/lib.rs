//! `tender._native`, on which `python/tender` is built. Every call that may wait releases the GIL.

mod files;
mod own;
mod pool;
mod tensors;
mod watch;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use pyo3::prelude::*;
use tender_client::{Client, Voice};
use tender_pool::{Error, Progress, show_path};

const SIGNALS_EVERY: Duration = Duration::from_millis(100);

pyo3::import_exception!(tender._errors, NotFound);
mod other {
    pyo3::import_exception!(tender._errors, Error);
}

fn raised(error: impl Into<anyhow::Error>) -> PyErr {
    // An exception in a callback is raised as it is.
    let error = match error.into().downcast::<PyErr>() {
        Ok(exception) => return exception,
        Err(error) => error,
    };
    let is_missing = |error: &Error| {
        matches!(error, Error::Missing(_))
            || error.storage_kind() == Some(tender_storage::ErrorKind::NotFound)
    };
    if error.downcast_ref().is_some_and(is_missing) {
        NotFound::new_err(format!("{error:#}"))
    } else {
        other::Error::new_err(format!("{error:#}"))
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

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::files::{File, View};
    #[pymodule_export]
    use super::{locate_pool, pool::Pool, tensors::Memory, watch::Watch};
}
