//! Making a pool, and opening one.

use std::sync::Arc;

use tender_storage::Store;

use crate::buckets::check_fit;
use crate::pool::Pool;
use crate::probe::prove_put_if_absent;
use crate::{Error, Options, Result, State};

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
        let random = pool.options().environment.random();
        prove_put_if_absent(&**pool.store(), random, pool.is_threaded())?;
        check_fit(&**pool.store(), random)?;
        let made =
            pool.state().head == 0 && pool.append(&pool.seal(&State::default(), Vec::new())?)?;
        pool.refresh()?;
        Ok((pool, made))
    }
}
