//! The stores that hold packs away from home.
//!
//! A tier's objects lie under a prefix of this pool's own, with the keys that they would have at
//! home. A marker there tells a tier that is not mounted from one that has lost its packs.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use jiff::SignedDuration;
use rangemap::RangeMap;
use tender_storage::{Bytes, ErrorKind, Location, Store, create_private_folder, is_private};

use crate::buckets::check_fit;
use crate::ids::{MARKER, MARKER_FOLDER, OBJECTS};
use crate::journal::JOURNAL;
use crate::{Error, HOME_TIER, ObjectId, Pool, Result, Shelf, ShelfId, State, TierPlace, Version};

/// The folder, in a tier's place, that holds the tiers of all pools.
pub(crate) const TIERS: &str = "tender-tiers";

/// A writer does not ask again this soon about a tier that it could not open.
const OUT_OF_REACH_FOR: SignedDuration = SignedDuration::from_mins(10);

impl State {
    pub fn is_archive(&self, tier: &str) -> bool {
        self.tiers.get(tier).is_some_and(|place| place.is_archive)
    }

    pub(crate) fn has_archived(&self, shelf: &Shelf) -> bool {
        shelf.packs.iter().any(|span| self.is_archive(&span.tier))
    }

    pub(crate) fn has_packs_on(&self, tier: &str) -> bool {
        self.shelves.values().flat_map(|shelf| &shelf.packs).any(|span| span.tier == tier)
    }

    /// The tier that a pack is on. A pack that no shelf names yet, or any more, is looked for at
    /// home.
    pub(crate) fn tier_of(&self, shelf: ShelfId, pack: ObjectId) -> &str {
        let mut spans = self
            .shelves
            .get(&shelf)
            .filter(|_| !self.tiers.is_empty())
            .into_iter()
            .flat_map(|shelf| &shelf.packs);
        spans
            .find(|span| span.positions().contains(&pack.position()))
            .map_or(HOME_TIER, |span| &span.tier)
    }
}

impl TierPlace {
    pub(crate) fn is_at(&self, other: &Self) -> bool {
        (&self.id, &self.url, &self.class) == (&other.id, &other.url, &other.class)
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.url.starts_with('/')
    }

    /// Where the tier's objects are.
    pub(crate) fn root(&self, name: &str) -> Result<Location> {
        let folder = format!("{name}-{}", self.id);
        if !folder.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
            return Err(Error::Refused(format!("{folder:?} is not a tier's name")));
        }
        Ok(Location::parse(&self.url, "/".as_ref())?.join(&format!("{TIERS}/{folder}")))
    }
}

impl Pool {
    /// What tells this pool from a copy of its files: its bucket and prefix, or its path and inode.
    pub fn identity(&self) -> String {
        let Some(folder) = self.location().folder() else { return self.location().describe("") };
        let inode = folder.join(JOURNAL).metadata().map_or(0, |metadata| metadata.ino());
        format!("{} (inode {inode})", folder.canonicalize().unwrap_or(folder.into()).display())
    }

    /// Refuses a tier that another pool owns. A copy of a pool's files has its id and its tiers. It
    /// may read them, and must not change them.
    pub(crate) fn check_owns(&self, tier: &str) -> Result<()> {
        match self.state().tiers.get(tier).filter(|place| place.home != self.identity()) {
            Some(TierPlace { home, .. }) => Err(Error::Refused(format!(
                "the tier {tier} belongs to the pool at {home}; if this is that pool and no copy of it, run `tender settings apply` with --rehome"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn tier_store(&self, tier: &str) -> Result<Arc<dyn Store>> {
        if tier == HOME_TIER {
            return Ok(self.store().clone());
        }
        let state = self.state();
        let place = state
            .tiers
            .get(tier)
            .ok_or_else(|| Error::Missing(format!("there is no tier {tier}")))?;
        // The lock is kept, since the other threads are about to ask for the same tier.
        let mut open = self.open_tiers();
        if let Some((_, store)) = open.stores.get(tier).filter(|(opened, _)| opened == place) {
            return Ok(store.clone());
        }
        let (store, is_marked) = self.open_tier(tier, place)?;
        if !is_marked {
            let cause = format!(
                "the tier {tier} is not there, so mount it, or give its new url in the settings"
            );
            return Err(tender_storage::Error::new(ErrorKind::Invalid, &place.url, cause).into());
        }
        store.recognise_by(MARKER_FOLDER);
        self.meter().watch(tier, &store);
        open.stores.insert(tier.into(), (place.clone(), store.clone()));
        Ok(store)
    }

    pub(crate) fn store_of(&self, shelf: ShelfId, pack: ObjectId) -> Result<Arc<dyn Store>> {
        self.tier_store(self.state().tier_of(shelf, pack))
    }

    /// Whether a pack could be read now: it is not archived, and its tier is there.
    pub(crate) fn is_in_reach(&self, shelf: ShelfId, pack: ObjectId) -> bool {
        let state = self.state();
        let tier = state.tier_of(shelf, pack);
        if tier == HOME_TIER || state.is_archive(tier) {
            return tier == HOME_TIER;
        }
        let now = self.options().environment.now();
        if self
            .open_tiers()
            .failed
            .get(tier)
            .is_some_and(|&then| now.duration_since(then).abs() < OUT_OF_REACH_FOR)
        {
            return false;
        }
        let Err(error) = self.tier_store(tier) else { return true };
        if self.open_tiers().failed.insert(tier.into(), now).is_none() {
            self.warn(&format!("what the tier {tier} holds is stored again, not shared: {error}"));
        }
        false
    }

    /// Lets go of the folders that have been unmounted since they were opened, so that a write shares nothing there.
    pub(crate) fn close_unmounted_tiers(&self) {
        self.open_tiers().stores.retain(|_, (place, store)| {
            !place.is_folder() || store.list(MARKER_FOLDER, "", &mut |_| {}).is_ok()
        });
    }

    /// Opens a tier, and returns whether its marker is there. The marker is found by a listing,
    /// since an archive cannot be read.
    fn open_tier(&self, name: &str, place: &TierPlace) -> Result<(Arc<dyn Store>, bool)> {
        let root = place.root(name)?;
        let class = place.class.as_ref().map(|class| root.class(class)).transpose()?;
        let (store, mut is_marked) = ((self.options().open_tier)(&root, class)?, false);
        store.list(MARKER_FOLDER, "", &mut |_| is_marked = true)?;
        Ok((store, is_marked))
    }

    /// Makes new tiers ready, which proves that each can be written in its class. One that has
    /// packs must be found whole in its new place.
    pub(crate) fn set_up_tiers(&self, tiers: &BTreeMap<String, TierPlace>) -> Result<()> {
        let state = self.state();
        for (name, place) in tiers
            .iter()
            .filter(|(name, place)| !state.tiers.get(*name).is_some_and(|old| old.is_at(place)))
        {
            let refused = |cause: &dyn std::fmt::Display| {
                Error::Refused(format!("the tier {name} cannot be set up: {cause}"))
            };
            let above = Path::new(&place.url).parent().filter(|above| above.is_absolute());
            if let Some(above) = above.filter(|above| !above.is_dir()) {
                return Err(refused(&format_args!(
                    "{} does not exist; mount it or make it",
                    above.display()
                )));
            }
            let (store, is_marked) =
                self.open_tier(name, place).map_err(|error| refused(&error))?;
            if state.has_packs_on(name) && !(is_marked && has_all_packs(&*store, &state, name)?) {
                return Err(Error::Refused(format!(
                    "the tier {name} has packs that {} lacks; copy them there first, or add a tier with another name",
                    store.location()
                )));
            }
            if !is_marked {
                check_fit(&*store, self.options().environment.random())
                    .map_err(|error| refused(&error))?;
                if let Some(folder) = store.location().folder()
                    && self.location().folder().is_some_and(is_private)
                {
                    create_private_folder(folder).map_err(|error| refused(&error))?;
                }
                let text = format!(
                    "The tier {name} of the Tender pool at {}. Do not delete it.\n",
                    place.home
                );
                store.put(MARKER, vec![Bytes::from(text)]).map_err(|error| refused(&error))?;
            }
        }
        Ok(())
    }

    /// The tiers that a version's data is on.
    pub fn tiers_of(&self, version: &Version) -> Result<BTreeSet<String>> {
        let (state, mut tiers) = (self.state(), BTreeSet::new());
        if !state.tiers.is_empty() {
            for (id, ordinals) in self.needed_by([version])?.shelves() {
                let Some(shelf) = state.shelves.get(&id).filter(|shelf| !shelf.pages) else {
                    continue;
                };
                match shelf.only_tier() {
                    Some(tier) => _ = tiers.insert(tier.into()),
                    None => tiers.extend(
                        self.table(id)?.packs_with(ordinals).map(|(_, pack)| pack.tier.clone()),
                    ),
                }
            }
        }
        Ok(if tiers.is_empty() { [HOME_TIER.into()].into() } else { tiers })
    }
}

/// Whether the store has all of a tier's packs, at their right sizes.
fn has_all_packs(store: &dyn Store, state: &State, tier: &str) -> Result<bool> {
    let spans = || {
        state
            .shelves
            .values()
            .flat_map(|shelf| &shelf.packs)
            .filter(|span| span.tier == tier && span.count > 0)
    };
    let (named, mut bytes) =
        (RangeMap::from_iter(spans().map(|span| (span.positions(), span.has_parity))), 0);
    store.list(OBJECTS, "", &mut |object| {
        let is_named = |id: ObjectId| {
            named
                .get(&id.position())
                .is_some_and(|&has_parity| id.is_stored_at(&object.key, has_parity))
        };
        bytes += if ObjectId::of_key(&object.key).is_some_and(is_named) { object.size } else { 0 };
    })?;
    Ok(bytes == spans().map(|span| span.bytes).sum::<u64>())
}
