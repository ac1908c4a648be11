//! Proving the one atomic step that a pool needs.

use tender_storage::{Bytes, ErrorKind, Store};

use crate::{Error, Result};

/// Where objects that only test a store are written.
pub const PROBES: &str = "tmp/";

/// Some stores accept the condition and overwrite anyway, which would let two writers both win.
pub fn prove_put_if_absent(store: &dyn Store, random: u64) -> Result<()> {
    let key = format!("{PROBES}{random:016x}.probe");
    let create = |text: &'static str| match store.create(&key, Bytes::from(text)) {
        Err(error) if error.kind == ErrorKind::Exists => Ok(false),
        other => other.map(|()| true),
    };
    let honoured =
        create("first").and_then(|_| Ok(!create("second")? && store.get(&key)? == "first"));
    let _ = store.delete(&key);
    let fault = match honoured {
        Ok(true) => return Ok(()),
        Ok(false) => "it let a second write replace the first".into(),
        Err(error) if error.kind == ErrorKind::Other => error.to_string(),
        Err(error) => return Err(error.into()),
    };
    let place = store.location();
    Err(Error::Refused(format!(
        "{place} cannot hold a pool, because it lacks put-if-absent ({fault}); choose another store"
    )))
}
