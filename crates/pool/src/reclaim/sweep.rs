//! Finding the objects that nothing names, at home and on each tier, and deleting them.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use tender_storage::{Object, Store, THAWED, Unfinished};

use crate::ids::OBJECTS;
use crate::lease::HEARTBEAT;
use crate::notes::NOTES;
use crate::{Error, HOME_TIER, LeaseId, ObjectId, Pool, Result, State};

/// What a listing of one tier adds to the journal.
#[derive(Debug, Default)]
pub struct TierSurvey {
    /// The count and size of objects that nothing names or can name.
    pub garbage: (u64, u64),
    /// For each open lease, when it last wrote, and the count and size of what it has not named.
    pub leases: BTreeMap<LeaseId, (Timestamp, (u64, u64))>,
    pub unfinished: Vec<Unfinished>,
    /// Readable copies of archived packs, which the store will not expire by itself.
    pub thawed: Vec<Object>,
}

/// What an object is to a state.
enum ObjectUse {
    Named,
    /// The object's lease is open, and may yet name it.
    Claimed,
    Garbage,
}

impl Pool {
    /// Visits every object in `folder` that Tender wrote under a lease that `state` knows. Anything else there is left alone.
    fn list_objects(
        &self,
        store: &dyn Store,
        folder: &str,
        state: &State,
        mut visit: impl FnMut(Object, LeaseId, ObjectUse),
    ) -> Result<()> {
        // With an entry lost, an object that seems unnamed may be all that is left of a version.
        self.folded().broken.map_or(Ok(()), |number| Err(Error::JournalBroken(number)))?;
        state.features.check_writable()?;
        let named = state.named_objects();
        let mut judge = |object: Object| {
            let (lease, rest) =
                LeaseId::of_key(&object.key).filter(|(lease, _)| lease.0 <= state.head)?;
            let is_note = rest == HEARTBEAT || rest.starts_with(NOTES);
            let id = if is_note { None } else { Some(ObjectId::of_key(&object.key)?) };
            let standing = match id {
                Some(id) if named.contains(&id.position()) => ObjectUse::Named,
                _ if state.has_closed(lease) || id.is_some_and(|id| state.has_named(id)) => {
                    ObjectUse::Garbage
                }
                _ => ObjectUse::Claimed,
            };
            visit(object, lease, standing);
            Some(())
        };
        Ok(store.list(folder, "", &mut |object| _ = judge(object))?)
    }

    /// Lists a tier, in memory that does not grow with the number of objects.
    pub fn survey(&self, tier: &str, state: &State) -> Result<TierSurvey> {
        let store = &*self.own_store(tier)?;
        let mut survey = TierSurvey { unfinished: store.unfinished()?, ..TierSurvey::default() };
        if state.is_archive(tier) {
            store.list(THAWED, "", &mut |copy| survey.thawed.push(copy))?;
        }
        // Keep only the uploads that Tender's own keys could have left.
        survey.unfinished.retain(|upload| {
            ["tmp/", OBJECTS, "journal/", "summary/"].iter().any(|own| upload.key.starts_with(own))
        });
        self.list_objects(store, OBJECTS, state, |object, lease, standing| {
            let add = |(count, bytes): &mut (u64, u64)| {
                (*count, *bytes) = (*count + 1, *bytes + object.size)
            };
            if let ObjectUse::Garbage = standing {
                add(&mut survey.garbage);
            } else if state.leases.contains_key(&lease) {
                let (last_wrote, unnamed) = survey.leases.entry(lease).or_default();
                *last_wrote = object.modified.max(*last_wrote);
                if let ObjectUse::Claimed = standing {
                    add(unnamed);
                }
            }
        })?;
        Ok(survey)
    }

    /// Deletes a tier's garbage, and returns its count and size. Thawed copies of it go too.
    pub fn sweep(&self, tier: &str) -> Result<(u64, u64)> {
        let (store, mut copies) = (self.own_store(tier)?, Vec::new());
        let swept = self.sweep_folders(&*store, &[OBJECTS.into()])?;
        if tier == HOME_TIER {
            let (suspects, state) = (self.suspects()?, self.state());
            let named = state.named_objects();
            let gone = suspects
                .into_iter()
                .filter(|pack| state.has_closed(pack.lease) && !named.contains(&pack.position()));
            gone.for_each(|pack| self.clear_suspect(pack));
        }
        if self.state().is_archive(tier) {
            let named = self.state().named_objects();
            let is_named = |key: &str| {
                ObjectId::of_key(&key[THAWED.len()..])
                    .is_none_or(|id| named.contains(&id.position()))
            };
            store.list(THAWED, "", &mut |copy| {
                copies.extend(Some(copy.key).filter(|key| !is_named(key)))
            })?;
        }
        self.transfers().map(copies, |key| Ok(store.delete(&key)?)).map(|_| swept)
    }

    /// Like `sweep` at home, for some leases only, without listing the rest.
    pub fn sweep_leases(&self, leases: &BTreeSet<LeaseId>) -> Result<(u64, u64)> {
        let store = self.tier_store(HOME_TIER)?;
        self.sweep_folders(&*store, &Vec::from_iter(leases.iter().map(|lease| lease.folder())))
    }

    fn sweep_folders(&self, store: &dyn Store, folders: &[String]) -> Result<(u64, u64)> {
        /// Deleting in rounds bounds the memory.
        const ROUND: usize = 500_000;
        let mut swept = (0, 0);
        loop {
            let mut garbage = Vec::new();
            for folder in folders {
                self.list_objects(store, folder, &self.state(), |object, _, standing| {
                    if matches!(standing, ObjectUse::Garbage) && garbage.len() < ROUND {
                        garbage.push(object);
                    }
                })?;
            }
            self.transfers().map(&garbage, |object| Ok(store.delete(&object.key)?))?;
            swept = (
                swept.0 + garbage.len() as u64,
                swept.1 + garbage.iter().map(|object| object.size).sum::<u64>(),
            );
            if garbage.len() < ROUND {
                return Ok(swept);
            }
        }
    }

    /// Ends the unfinished uploads and deletes the thawed copies that are in a survey.
    pub fn abandon(&self, tier: &str, survey: &TierSurvey) -> Result<()> {
        let store = self.own_store(tier)?;
        self.transfers().map(&survey.unfinished, |upload| Ok(store.abandon(upload)?))?;
        self.transfers().map(&survey.thawed, |copy| Ok(store.delete(&copy.key)?)).map(drop)
    }

    pub(crate) fn own_store(&self, tier: &str) -> Result<std::sync::Arc<dyn Store>> {
        self.check_owns(tier).and_then(|()| self.tier_store(tier))
    }
}
