//! Writing the next entry, against rivals, lost replies and late requests.

use std::time::Duration;

use backon::BlockingRetryable;
use tender_storage::ErrorKind;

use super::entry::{FORMAT, Features};
use super::room::makes_smaller;
use super::{Entry, Op, Sealed, State, key_of, preconditions};
use crate::error::{catch_damage, if_present};
use crate::ids::MIRROR;
use crate::{Error, Pool, Result};

/// The most races that one write may lose. Each is another writer's success, so this many means a
/// store that misbehaves.
const RACES_MAX: u32 = 1000;
/// How often to try one number when the store neither takes the entry nor shows another.
const TRIES_MAX: u32 = 8;

impl Pool {
    /// Writes the changes that `decide` makes of the newest state, and returns their entry's number.
    /// After a lost race it decides again. If it decides on nothing, nothing is written.
    pub(crate) fn transact(
        &self,
        mut decide: impl FnMut(&State) -> Result<Vec<Op>>,
    ) -> Result<u64> {
        self.refresh()?;
        for race in 0..RACES_MAX {
            self.prepare_to_write()?;
            let state = self.state();
            let head = state.head;
            let decided = decide(&state)
                .and_then(|ops| preconditions::check(self, &state, &ops).map(|()| ops));
            let damage = match catch_damage(decided)? {
                Ok(ops) if ops.is_empty() => return Ok(head),
                Ok(ops) => {
                    let sealed = self.seal(&state, ops)?;
                    drop(state);
                    let append = || self.append(&sealed);
                    let is_smaller = makes_smaller(&sealed.entry.ops);
                    let has_won =
                        if is_smaller { self.with_room(Vec::new(), append) } else { append() };
                    if has_won? {
                        return Ok(sealed.entry.number);
                    }
                    self.options().environment.sleep(self.pause_after(race));
                    None
                }
                Err(cause) => Some(cause),
            };
            self.refresh()?;
            // An object that seemed lost may only have been replaced by a later entry.
            if let Some(cause) = damage.filter(|_| self.state().head == head) {
                return Err(Error::Damaged(cause));
            }
        }
        Err(Error::Refused(format!(
            "{}: the journal could not be written in {RACES_MAX} tries",
            self.location()
        )))
    }

    fn prepare_to_write(&self) -> Result<()> {
        let unrepaired = {
            let mut folded = self.folded();
            folded.state.features.check_writable()?;
            folded.broken.map_or(Ok(()), |number| Err(Error::JournalBroken(number)))?;
            std::mem::take(&mut folded.unrepaired)
        };
        for sealed in unrepaired {
            self.store().put(&key_of(sealed.entry.number), vec![sealed.bytes])?;
            self.warn(&format!(
                "journal entry {} was damaged, and is repaired from its mirror",
                sealed.entry.number
            ));
        }
        Ok(())
    }

    pub(crate) fn seal(&self, state: &State, ops: Vec<Op>) -> Result<Sealed> {
        let environment = &self.options().environment;
        let unique = || format!("{:016x}{:016x}", environment.random(), environment.random());
        let time = environment.now();
        let is_summarised = self.folded().cadence.is_due(&ops, time);
        let meter = self.meter();
        // The writes to come are the entry, its mirror and the summary.
        let (run, used) = (meter.run.clone(), meter.unrecorded(2 + u64::from(is_summarised)));
        drop(meter);
        Sealed::new(Entry {
            run,
            used,
            format: FORMAT,
            pool: if state.head == 0 { unique() } else { state.pool.clone() },
            number: state.head + 1,
            previous: state.head_hash,
            nonce: unique(),
            time,
            by: self.options().owner.clone(),
            features: Features::needed_for(&ops),
            ops,
        })
    }

    /// Writes an entry, and returns whether it won its number.
    pub(crate) fn append(&self, sealed: &Sealed) -> Result<bool> {
        let key = key_of(sealed.entry.number);
        let is_summarised = self.folded().cadence.is_due(&sealed.entry.ops, sealed.entry.time);
        if !self.claim(&key, sealed)? {
            return Ok(false);
        }
        // Noted before the fold, after which another thread may seal the next entry.
        self.meter().note_recorded(&sealed.entry.used);
        self.folded().fold(sealed.entry.number, Some(sealed));
        // The entry stands whatever happens next. `verify` writes a mirror that is missing.
        let _ = self.store().put_fixed(&(key + MIRROR), vec![sealed.bytes.clone()], &false.into());
        if is_summarised {
            let _ = self.write_summary();
        }
        Ok(true)
    }

    fn claim(&self, key: &str, sealed: &Sealed) -> Result<bool> {
        // The outer error is transient, and is retried.
        let once = || match self.store().create(key, sealed.bytes.clone()) {
            Ok(()) => Ok::<_, Error>(Ok(true)),
            Err(error)
                if matches!(
                    error.kind,
                    ErrorKind::Exists | ErrorKind::Unreachable | ErrorKind::Other
                ) =>
            {
                // Only what is there tells a lost race from a lost reply.
                let found = if_present(self.store().get(key)).transpose().ok_or(error)?;
                Ok(found.map(|found| found == sealed.bytes))
            }
            Err(error) => Ok(Err(error.into())),
        };
        let environment = self.options().environment.clone();
        let pauses = (1..TRIES_MAX).map(|tries| self.pause_after(tries));
        once.retry(pauses).sleep(move |pause| environment.sleep(pause)).call()?
    }

    fn pause_after(&self, tries: u32) -> Duration {
        Duration::from_millis(self.options().environment.random() % (8 << tries.min(6)))
    }
}
