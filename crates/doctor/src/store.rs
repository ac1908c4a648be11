//! A pool's store: whether it can be reached and trusted, and how fast it is.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use tender_pool::{Error, Options, PROBES, Pool};
use tender_storage::{Bytes, ErrorKind, Harm, Location, Store};

use crate::{CheckResult, Doctor, noise};

const OBJECT: usize = 8 << 20;
const THREADS: usize = 8;
const OBJECTS_EACH: usize = 4;

impl Doctor<'_> {
    /// Checks the store, and returns its pool if there is one that can be read.
    pub fn check_store(&mut self, location: &Location, options: Options) -> Option<Pool> {
        let random = options.environment.random();
        let opened =
            tender_storage::open(location).map_err(Error::from).and_then(|store| match Pool::open(
                store.clone(),
                options,
            ) {
                Err(Error::NoPool(_)) => Ok((store, None)),
                pool => Ok((store, Some(pool?))),
            });
        let (store, pool) =
            opened.inspect_err(|error| self.record("pool", CheckResult::Failed, error)).ok()?;
        match &pool {
            Some(_) => self.record("pool", CheckResult::Ok, format!("{location} can be read")),
            None => self.record(
                "pool",
                CheckResult::Warning,
                format!("there is no pool in {location} yet; `tender init` makes one"),
            ),
        }
        // Probing would leave folders behind.
        if (pool.is_some() || location.folder().is_none()) && !self.is_stopped() {
            self.probe(&store, random);
        }
        self.check_rules(location);
        pool
    }

    fn probe(&mut self, store: &Arc<dyn Store>, random: u64) {
        match tender_pool::prove_put_if_absent(&**store, random, true) {
            Err(Error::Storage(error)) if error.kind == ErrorKind::Denied => {
                return self.record(
                    "write",
                    CheckResult::Warning,
                    format!("the pool can only be read from here: {error}"),
                );
            }
            Err(error @ Error::Refused(_)) => {
                self.record("put_if_absent", CheckResult::Failed, error)
            }
            Err(error) => return self.record("write", CheckResult::Failed, error),
            Ok(()) => self.record("put_if_absent", CheckResult::Ok, "two writers cannot both win"),
        }
        let (prefix, keys) = (format!("{PROBES}{random:016x}"), Mutex::new(Vec::new()));
        let timed = self.time_store(&**store, &|name| {
            let key = format!("{prefix}-{name}.probe");
            keys.lock().iter_mut().for_each(|keys| keys.push(key.clone()));
            key
        });
        let mut keys = keys.into_inner().unwrap_or_default();
        keys.sort();
        keys.dedup();
        let left = Vec::from_iter(keys.iter().filter_map(|key| store.delete(key).err()));
        match (timed, left.first()) {
            (Err(error), _) => self.record("write", CheckResult::Failed, error),
            (_, Some(error)) => {
                let place = store.location().describe(&prefix);
                self.record(
                    "write",
                    CheckResult::Warning,
                    format!("a tidy needs to delete, and {place}* could not be: {error}"),
                );
            }
            _ => self.record("write", CheckResult::Ok, "objects can be written, read and deleted"),
        }
    }

    fn time_store(
        &mut self,
        store: &dyn Store,
        key: &(dyn Fn(String) -> String + Sync),
    ) -> tender_storage::Result<()> {
        let (small, bytes) = (key("small".into()), Bytes::from(noise(OBJECT)));
        store.put(&small, vec![bytes.slice(..1024)])?;
        let time = |_| {
            let start = Instant::now();
            store.get(&small).map(|_| start.elapsed().as_secs_f64())
        };
        let mut times = (0..7).map(time).collect::<Result<Vec<_>, _>>()?;
        times.sort_by(f64::total_cmp);
        // A folder would answer from this machine's memory.
        let is_far = store.location().folder().is_none();
        self.measures.pool_latency_seconds = is_far.then(|| times[times.len() / 2]);
        let large = |thread, at| key(format!("{thread}-{at}"));
        let write = self.repeat(THREADS, OBJECTS_EACH, |thread, at| {
            store.put(&large(thread, at), vec![bytes.clone()])
        })?;
        self.measures.pool_write = Some(write * OBJECT as f64);
        if is_far && !self.is_stopped() {
            let read = self.repeat(THREADS, OBJECTS_EACH, |thread, _| {
                store.get(&large(thread, 0)).map(drop)
            })?;
            self.measures.pool_read = Some(read * OBJECT as f64);
        }
        Ok(())
    }

    /// Checks the lifecycle rules of a tier's bucket, whether the home tier or another.
    pub fn check_rules(&mut self, location: &Location) {
        if location.folder().is_some() {
            return;
        }
        let unknown = |cause: &dyn std::fmt::Display| {
            format!(
                "the rules of {location} cannot be read, so make sure that none deletes or archives what is in it: {cause}"
            )
        };
        let sample = tender_pool::first_entry_key();
        let rules = match tender_storage::open(location).and_then(|store| store.own_rules(&sample))
        {
            Ok(rules) => rules,
            Err(error) => {
                return self.record("bucket_rules", CheckResult::Unknown, unknown(&error));
            }
        };
        if let Some(cause) = &rules.unread {
            self.record("bucket_rules", CheckResult::Unknown, unknown(cause));
        } else if rules.hazards.is_empty() {
            self.record("bucket_rules", CheckResult::Ok, format!("none harms {location}"));
        }
        for hazard in rules.hazards {
            let status =
                if hazard.harm == Harm::Costs { CheckResult::Warning } else { CheckResult::Failed };
            self.record("bucket_rules", status, format!("{location}: {}", hazard.message));
        }
    }
}
