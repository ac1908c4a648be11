//! Shelves as bytes held on tiers, from one entry to another.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tender_cost::{Account, Holding, Lot, Millis, Objects};
use tender_pool::{HOME_TIER, JournalEntry, LeaseId, Op, Shelf, ShelfId, Version};
use tender_storage::AfterDelete;

use crate::{DAY, Ledger};

/// A shelf that the pool still has.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct KeptShelf {
    pub(crate) lot: u32,
    /// The shelf's holdings, each with the lease that wrote its objects, which are therefore of one
    /// age.
    holdings: Vec<(LeaseId, u32)>,
}

impl Ledger {
    fn open_lot(&mut self, account: u32) -> u32 {
        self.usage.lots.push(Lot { account, sources: Vec::new() });
        self.usage.lots.len() as u32 - 1
    }

    fn hold(&mut self, lot: u32, tier: u32, objects: Objects) -> u32 {
        self.usage.holdings.push(Holding { lot, tier, objects, from: self.time, until: None });
        self.usage.holdings.len() as u32 - 1
    }

    /// Ends a holding whose objects were deleted at this time, once its bucket lets go of them.
    pub(crate) fn delete(&mut self, at: u32, time: Millis) {
        let held = &mut self.usage.holdings[at as usize];
        let tier = &self.usage.tiers[held.tier as usize];
        match self.after_delete.get(tier).copied().unwrap_or_default() {
            AfterDelete::Gone => held.until = Some(time),
            AfterDelete::KeptDays(days) => {
                held.until = Some(self.time.max(time + Millis::from(days) * DAY))
            }
            AfterDelete::KeptForGood => self.undeleted.push((at, time)),
        }
    }

    /// Records what each bucket does with deleted objects. A new rule also expires the older
    /// versions that a bucket has kept so far. Suspending versioning does not.
    pub(crate) fn note_after_delete(&mut self, tiers: &BTreeMap<String, AfterDelete>) {
        self.after_delete = tiers.clone();
        for (at, time) in std::mem::take(&mut self.undeleted) {
            let tier = &self.usage.tiers[self.usage.holdings[at as usize].tier as usize];
            if tiers.contains_key(tier) {
                self.delete(at, time)
            } else {
                self.undeleted.push((at, time))
            }
        }
    }

    pub(crate) fn add_shelf(&mut self, shelf: &Shelf, account: u32) {
        if !self.shelves.contains_key(&shelf.id) {
            let lot = self.open_lot(account);
            self.pending.entry(shelf.id.0.lease).or_default().push(lot);
            self.shelves.insert(shelf.id, KeptShelf { lot, holdings: Vec::new() });
        }
        self.revise_shelf(shelf.id, Some(shelf));
    }

    /// Updates a shelf's holdings. Objects that stay keep their age, on which a minimum duration
    /// depends. Returns the shelf's account.
    pub(crate) fn revise_shelf(&mut self, id: ShelfId, shelf: Option<&Shelf>) -> Option<u32> {
        let KeptShelf { lot, holdings: before } = self.shelves.remove(&id)?;
        let (mut wanted, mut holdings) =
            (shelf.map(|shelf| self.objects_of(shelf)).unwrap_or_default(), Vec::new());
        for (lease, at) in before {
            let held = self.usage.holdings[at as usize];
            let left = wanted.entry((lease, held.tier)).or_default();
            let stays = Objects {
                count: held.objects.count.min(left.count),
                bytes: held.objects.bytes.min(left.bytes),
            };
            *left = less(*left, stays);
            if stays == Objects::default() {
                self.delete(at, self.time);
                continue;
            }
            self.usage.holdings[at as usize].objects = stays;
            if stays != held.objects {
                self.usage.holdings.push(Holding { objects: less(held.objects, stays), ..held });
                self.delete(self.usage.holdings.len() as u32 - 1, self.time);
            }
            holdings.push((lease, at));
        }
        for ((lease, tier), objects) in
            wanted.into_iter().filter(|(_, objects)| *objects != Objects::default())
        {
            holdings.push((lease, self.hold(lot, tier, objects)));
        }
        self.shelves.extend(shelf.map(|_| (id, KeptShelf { lot, holdings })));
        Some(self.usage.lots[lot as usize].account)
    }

    /// A shelf's objects by lease and tier, including its table, which is on the home tier, and all
    /// mirrors.
    fn objects_of(&mut self, shelf: &Shelf) -> BTreeMap<(LeaseId, u32), Objects> {
        let table = Objects { count: 2, bytes: shelf.table.bytes.saturating_mul(2) };
        let mut all = BTreeMap::from([((shelf.table.object.lease, self.tier(HOME_TIER)), table)]);
        for span in &shelf.packs {
            let (count, bytes) = (
                span.objects() * shelf.pack_copies(),
                span.bytes.saturating_mul(shelf.pack_copies()),
            );
            *all.entry((span.first.lease, self.tier(&span.tier))).or_default() +=
                Objects { count, bytes };
        }
        all
    }

    /// Gives a version the shelves that were added for it, and records that it needs the shelves
    /// that readers pay for.
    pub(crate) fn assign_lots(
        &mut self,
        version: &Version,
        entry: &JournalEntry,
        account: u32,
        source: u32,
    ) {
        // A `put` that goes on from an interrupted one closes that one's lease with its commit.
        let closed = entry
            .ops
            .iter()
            .filter_map(|op| if let Op::CloseLease { lease } = op { Some(*lease) } else { None });
        for lot in
            closed.chain([version.lease]).filter_map(|lease| self.pending.remove(&lease)).flatten()
        {
            self.usage.lots[lot as usize].account = account;
        }
        let (accounts, lots) = (&self.usage.accounts, &mut self.usage.lots);
        let needed = match version.known_shelves() {
            Some(shelves) => {
                Vec::from_iter(shelves.iter().filter_map(|id| Some(self.shelves.get(id)?.lot)))
            }
            None if accounts[account as usize].run.is_some() => Vec::new(),
            // The shelves are too many to list in the entry, and are most likely all that its name
            // has.
            None => {
                let is_named = |lot: &u32| {
                    accounts[lots[*lot as usize].account as usize].name == version.name.as_str()
                };
                self.shelves.values().map(|kept| kept.lot).filter(is_named).collect()
            }
        };
        for lot in needed {
            let lot = &mut lots[lot as usize];
            // A writer that died may have left the lot, under a lease that this commit does not
            // close.
            if accounts[lot.account as usize].kind.is_none() {
                lot.account = account;
            }
            if accounts[lot.account as usize].run.is_none() && lot.sources.last() != Some(&source) {
                lot.sources.push(source);
            }
        }
    }

    pub(crate) fn hold_list(&mut self, version: &Version, account: u32) -> Option<u32> {
        let bytes = Some(version.list_bytes()).filter(|bytes| *bytes > 0)?;
        let (lot, home) = (self.open_lot(account), self.tier(HOME_TIER));
        Some(self.hold(lot, home, Objects { count: 2, bytes }))
    }

    /// Records the storage of a journal entry and its mirror. A day's entries are one holding.
    pub(crate) fn hold_entry(&mut self, bytes: u64) {
        let at = self.journal.unwrap_or_else(|| {
            let (account, home) = (self.account(Account::default()), self.tier(HOME_TIER));
            let lot = self.open_lot(account);
            self.hold(lot, home, Objects::default())
        });
        self.usage.holdings[at as usize].objects += Objects { count: 2, bytes: 2 * bytes };
        self.journal = Some(at);
    }
}

fn less(all: Objects, some: Objects) -> Objects {
    Objects { count: all.count - some.count, bytes: all.bytes - some.bytes }
}
