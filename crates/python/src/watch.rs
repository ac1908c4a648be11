//! The state of one `tender.watch` loop.

use parking_lot::Mutex;
use pyo3::prelude::*;
use tender_client::version_json;

use crate::interruptibly;
use crate::own::Own;

#[pyclass(frozen, module = "tender._native")]
pub(crate) struct Watch(Own<Mutex<tender_client::Watch>>);

impl Watch {
    pub(crate) fn new(watch: tender_client::Watch) -> Self {
        Self(Own::new(watch.into()))
    }
}

#[pymethods]
impl Watch {
    /// The next version, as JSON. It is held until the next call.
    fn poll(&self, py: Python<'_>, must_answer: bool) -> PyResult<Option<String>> {
        interruptibly(py, |_| {
            let mut watch = self.0.lock();
            let version = watch.poll(must_answer)?.inspect(|version| watch.hold(version));
            Ok(version.map(|version| version_json(&watch.pool().state(), &version).to_string()))
        })
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        interruptibly(py, |_| self.0.lock().finish())
    }

    fn release(&self, py: Python<'_>) {
        py.detach(|| self.0.lock().release());
    }

    fn is_done(&self) -> bool {
        self.0.lock().have_runs_ended()
    }
}
