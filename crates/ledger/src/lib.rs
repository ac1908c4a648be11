//! The journal as usage records.
//!
//! The fold grows with the pool's history, so it is kept beside the pool's summaries, and a bill
//! reads only the entries since.

mod attempts;
mod holdings;
mod renames;
mod scores;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use tender_cost::{Account, Deal, Dealing, Millis, Objects, RequestCounts, Stuff, Usage};
use tender_pool::{
    HOME_TIER, JournalEntry, Kind, LeaseId, Name, Op, Pool, Result, ShelfId, Thawed, Version,
    VersionId,
};
use tender_storage::{AfterDelete, Requests};

use crate::attempts::Clock;
pub use crate::attempts::StoredCheckpoint;
use crate::holdings::KeptShelf;
pub use crate::scores::Score;
use crate::scores::Scores;

/// The name under which the ledger is cached. The number changes with any type inside [`Ledger`],
/// and with what the fold makes of an entry.
const KEPT_AS: &str = "ledger-6";
const DAY: Millis = 86_400_000;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub usage: Usage,
    /// Each text of the settings, with when it was applied.
    pub settings: Vec<(Millis, String)>,
    /// The time of the entry being folded. It never goes back.
    time: Millis,
    shelves: BTreeMap<ShelfId, KeptShelf>,
    /// Lots whose account the next commit of their lease will tell.
    pending: BTreeMap<LeaseId, Vec<u32>>,
    versions: BTreeMap<Name, BTreeMap<u64, HeldVersion>>,
    sources: u32,
    /// The clock of each attempt of each run.
    clocks: Vec<Vec<Clock>>,
    scores: Scores,
    /// The tiers whose buckets keep what is deleted.
    after_delete: BTreeMap<String, AfterDelete>,
    /// The holdings that a bucket keeps for good, each with when it was deleted.
    undeleted: Vec<(u32, Millis)>,
    /// The holding that today's entries add to.
    journal: Option<u32>,
    #[serde(skip)]
    index: Index,
}

#[derive(Debug, Default)]
struct Index {
    accounts: HashMap<Account, u32>,
    runs: HashMap<String, u32>,
    /// By account and tier, today's dealings, which more requests may join.
    open: HashMap<(u32, u32), usize>,
}

/// A version that is still held.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct HeldVersion {
    account: u32,
    source: u32,
    size: u64,
    used: Millis,
    /// The holding of its list of needs.
    list: Option<u32>,
}

impl Ledger {
    /// Reads the ledger up to the pool handle's current state.
    pub fn read(pool: &Pool) -> Result<Self> {
        let state = pool.state();
        let (folded, mut ledger) = pool.kept_fold::<Self>(KEPT_AS)?.unwrap_or_default();
        if folded < state.head {
            ledger.index.accounts = ledger.usage.accounts.iter().cloned().zip(0..).collect();
        }
        ledger.index_runs();
        ledger.tier(HOME_TIER);
        if folded < state.head {
            let stored = pool.entry_times(folded + 1)?;
            pool.read_journal(folded + 1..=state.head, |entry, bytes| {
                // A writer's clock may be ahead, and a store's times are those of the last copying.
                let time =
                    stored.get(&entry.number).map_or(entry.time, |stored| entry.time.min(*stored));
                ledger.fold(&entry, time.as_millisecond(), bytes);
            })?;
            if state.head - folded >= pool.options().limits.summary_entries as u64 {
                pool.keep_fold(KEPT_AS, &state, &ledger);
            }
        }
        Ok(ledger)
    }

    /// A run's index in [`Usage::runs`].
    pub fn run(&self, name: &str) -> Option<u32> {
        self.index.runs.get(name).copied()
    }

    /// The shelves that a run pays for.
    pub fn shelves_of(&self, run: u32) -> BTreeSet<ShelfId> {
        let is_own = |kept: &KeptShelf| self.usage.account_of(kept.lot).run == Some(run);
        self.shelves.iter().filter(|(_, kept)| is_own(kept)).map(|(id, _)| *id).collect()
    }

    /// When a version was stored, or last known to be read.
    pub fn last_use(&self, version: &Version) -> Option<Millis> {
        Some(self.versions.get(&version.name)?.get(&version.number)?.used)
    }

    fn fold(&mut self, entry: &JournalEntry, time: Millis, bytes: u64) {
        let time = time.max(self.time);
        if time / DAY != self.time / DAY {
            self.journal = None;
            self.index.open.clear();
        }
        self.time = time;
        // A checkpoint's place in its job depends on the report that comes with it.
        let (reports, others): (Vec<_>, Vec<_>) =
            entry.ops.iter().partition(|op| matches!(op, Op::Report(_)));
        let subject = reports
            .into_iter()
            .chain(others)
            .fold(None, |first, op| first.or(self.apply(op, entry)));
        let payer = self
            .account_of_run(entry)
            .or(subject)
            .unwrap_or_else(|| self.account(Account::default()));
        entry.used.0.iter().for_each(|(tier, requests)| self.deal(payer, tier, *requests));
        self.hold_entry(bytes);
    }

    /// Applies one operation, and returns the account of the data that it is about.
    fn apply(&mut self, op: &Op, entry: &JournalEntry) -> Option<u32> {
        match op {
            Op::OpenLease { run: Some(run), .. } => _ = self.open_run(run),
            Op::CloseLease { lease } => _ = self.pending.remove(lease),
            Op::AddShelf(shelf) => {
                let account =
                    self.account_of_run(entry).unwrap_or_else(|| self.account(Account::default()));
                self.add_shelf(shelf, account);
            }
            Op::ReviseShelf { shelf, .. } => return self.revise_shelf(shelf.id, Some(shelf)),
            Op::ReleaseShelf { shelf } => _ = self.revise_shelf(*shelf, None),
            Op::Commit(version) => return Some(self.commit(version, entry)),
            Op::Note { name, number, note } => {
                _ = self.scores.note(name, *number, &note.metrics, |_| None)
            }
            Op::Rename(renaming) => self.rename(renaming),
            Op::Twin { name, number, twin } => {
                let size = self.known(name, *number)?.size;
                self.count_save(
                    &twin.capture.run,
                    (name, *number),
                    Some(&twin.checkpoint),
                    None,
                    size,
                );
            }
            Op::Read { name, number, .. } => {
                let known = self.use_version(&VersionId { name: name.clone(), number: *number })?;
                self.count_read(entry.run.as_ref(), known);
                return Some(known.account);
            }
            Op::Expire { name, number, .. } | Op::Remove { name, number } => {
                let list = self.versions.get_mut(name)?.remove(number)?.list?;
                self.delete(list, self.time);
            }
            Op::Settings { text, tiers, .. } => {
                // An empty tier may have fixed costs.
                tiers.keys().for_each(|name| _ = self.tier(name));
                self.settings.push((self.time, text.clone()));
                self.index.open.clear();
            }
            Op::Meter { after_delete: Some(tiers) } => self.note_after_delete(tiers),
            Op::StartAttempt(attempt) => self.start_attempt(attempt, entry),
            Op::Report(report) => _ = self.report(report),
            Op::Thaw(Thawed { name, tier, speed, days, packs, bytes }) => {
                let below = self
                    .versions
                    .range::<Name, _>(name..)
                    .find(|(own, known)| own.is_within(name) && !known.is_empty());
                let own = below.and_then(|(_, known)| Some(known.values().next_back()?.account));
                let account = self
                    .account_of_run(entry)
                    .or(own)
                    .unwrap_or_else(|| self.account(Account::default()));
                let deal = Deal::Thaw {
                    objects: Objects { count: *packs, bytes: *bytes },
                    speed: speed.clone(),
                    days: *days,
                };
                let tier = self.tier(tier);
                self.usage.dealings.push(Dealing { account, tier, time: self.time, deal });
                return Some(account);
            }
            _ => {}
        }
        None
    }

    fn commit(&mut self, version: &Version, entry: &JournalEntry) -> u32 {
        self.scores.commit(version);
        // What a rule leaves of a version is its owner's, though a tidy stores it.
        let heir = version
            .origin
            .and_then(|origin| Some(*self.versions.get(&version.name)?.range(origin..).next()?.1));
        let maker = version.capture.as_ref().map(|capture| &capture.run).or(entry.run.as_ref());
        let run =
            maker.and_then(|run| self.run(run.as_str())).filter(|_| version.kind != Kind::Dataset);
        let kind =
            [Stuff::Dataset, Stuff::Derived, Stuff::Checkpoint, Stuff::Model, Stuff::Artifact]
                [version.kind as usize];
        let own = Account {
            name: version.name.to_string(),
            kind: Some(kind),
            owner: entry.by.clone(),
            run,
        };
        let account = heir.map_or_else(|| self.account(own), |heir| heir.account);
        let source = heir.map_or(self.sources, |heir| heir.source);
        self.sources = self.sources.wrapping_add(1);
        self.assign_lots(version, entry, account, source);
        let list = self.hold_list(version, account);
        let versions = self.versions.entry(version.name.clone()).or_default();
        // Each snapshot of an output is the same files again.
        let replaced = versions
            .values()
            .next_back()
            .filter(|_| version.kind == Kind::Artifact && version.capture.is_some())
            .map_or(0, |last| last.size);
        let used = heir.map_or(self.time, |heir| heir.used);
        versions.insert(
            version.number,
            HeldVersion { account, source, size: version.bytes, used, list },
        );
        if let Some(maker) = maker.filter(|_| heir.is_none() && run.is_some()) {
            let record = version.checkpoint.as_ref().filter(|_| version.capture.is_some());
            self.count_save(
                maker,
                (&version.name, version.number),
                record,
                version.step,
                version.bytes.saturating_sub(replaced),
            );
        }
        account
    }

    fn known(&mut self, name: &Name, number: u64) -> Option<&mut HeldVersion> {
        self.versions.get_mut(name)?.get_mut(&number)
    }

    fn use_version(&mut self, id: &VersionId) -> Option<HeldVersion> {
        let time = self.time;
        let known = self.known(&id.name, id.number)?;
        known.used = time;
        Some(*known)
    }

    fn account(&mut self, account: Account) -> u32 {
        *self.index.accounts.entry(account).or_insert_with_key(|account| {
            self.usage.accounts.push(account.clone());
            self.usage.accounts.len() as u32 - 1
        })
    }

    fn tier(&mut self, name: &str) -> u32 {
        let tiers = &mut self.usage.tiers;
        tiers.iter().position(|tier| tier == name).unwrap_or_else(|| {
            tiers.push(name.into());
            tiers.len() - 1
        }) as u32
    }

    fn deal(&mut self, account: u32, tier: &str, requests: Requests) {
        let tier = self.tier(tier);
        let dealings = &mut self.usage.dealings;
        let at = *self.index.open.entry((account, tier)).or_insert_with(|| {
            let deal = Deal::Requests {
                counts: RequestCounts::default(),
                read_bytes: 0,
                written_bytes: 0,
            };
            dealings.push(Dealing { account, tier, time: self.time, deal });
            dealings.len() - 1
        });
        if let Deal::Requests {
            counts: RequestCounts { reads, writes, lists },
            read_bytes,
            written_bytes,
        } = &mut dealings[at].deal
        {
            let more = [
                requests.reads,
                requests.writes,
                requests.lists,
                requests.read_bytes,
                requests.written_bytes,
            ];
            for (sum, more) in
                [reads, writes, lists, read_bytes, written_bytes].into_iter().zip(more)
            {
                *sum = sum.saturating_add(more);
            }
        }
    }
}

#[cfg(test)]
mod tests;
