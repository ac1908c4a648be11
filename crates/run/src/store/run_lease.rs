//! An attempt's lease, which is replaced if a tidy or a later attempt closes it.

use std::sync::Arc;

use parking_lot::Mutex;
use tender_pool::{Error, Lease, Name, Pool, Precondition, Result};

pub(crate) struct RunLease {
    pool: Pool,
    run: Name,
    lease: Mutex<Arc<Lease>>,
    /// On several nodes: the purpose by which they all find the lease, and this node's number.
    shared: Option<(String, u32)>,
}

impl RunLease {
    pub(crate) fn new(lease: Lease, run: &Name, shared: Option<(String, u32)>) -> Self {
        let (pool, lease) = (lease.pool().clone(), Mutex::new(Arc::new(lease)));
        Self { pool, run: run.clone(), lease, shared }
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(crate) fn current(&self) -> Arc<Lease> {
        self.lease.lock().clone()
    }

    pub(crate) fn under_lease<T>(&self, write: impl Fn(&Lease) -> Result<T>) -> Result<T> {
        match write(&*self.renewed()?) {
            Err(Error::Conflict(Precondition::LeaseOpen)) => write(&*self.renewed()?),
            written => written,
        }
    }

    fn renewed(&self) -> Result<Arc<Lease>> {
        let (state, mut lease) = (self.pool.state(), self.lease.lock());
        if !state.leases.contains_key(&lease.id()) && lease.id().0 <= state.head {
            let now = state.name_now(&self.run, lease.id().0);
            if now != self.run {
                return Err(Error::Refused(format!(
                    "{} was taken for dead and is now {now}; `tender flush` stores the rest there",
                    self.run
                )));
            }
            *lease = Arc::new(match &self.shared {
                Some((purpose, node)) => self.pool.share_lease(purpose, &self.run, *node),
                None => self.pool.open_run_lease(&self.run),
            }?);
        }
        Ok(lease.clone())
    }
}
