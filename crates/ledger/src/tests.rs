//! The ledger of a pool in memory, against what the store holds.

use std::sync::Arc;

use tender_pool::testing::{MemoryFiles, TINY};
use tender_pool::{Draft, Options, Progress, System};
use tender_storage::MemoryStore;

use super::*;

fn new_pool() -> Pool {
    let options = Options { limits: TINY, ..Options::new(Arc::new(System(|_| {})), "ada".into()) };
    Pool::init(Arc::new(MemoryStore::default()), options).unwrap().0
}

/// Stores one file of 4,000 bytes that do not compress.
fn put(pool: &Pool, name: &str, seed: u64) -> Arc<Version> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    let bytes = std::iter::successors(Some(seed), next).map(|state| (state >> 56) as u8).take(4000);
    let (files, draft) = (
        MemoryFiles([(b"file".into(), bytes.collect())].into()),
        Draft::new(name.parse().unwrap(), Kind::Dataset),
    );
    pool.put(&files, &draft, &Progress::default()).unwrap()
}

fn held_under(ledger: &Ledger, name: &str) -> u64 {
    let held = ledger.usage.holdings.iter().filter(|held| held.until.is_none());
    held.filter(|held| ledger.usage.account_of(held.lot).name == name)
        .map(|held| held.objects.bytes)
        .sum()
}

#[test]
fn shared_bytes_are_held_under_the_name_that_stored_them_first() {
    let pool = new_pool();
    put(&pool, "data", 1);
    let first = held_under(&Ledger::read(&pool).unwrap(), "data");
    put(&pool, "data", 1);
    let ledger = Ledger::read(&pool).unwrap();
    assert!(first > 4000 && held_under(&ledger, "data") < first + 2000);
    let account = ledger.usage.accounts.iter().find(|account| account.name == "data").unwrap();
    assert_eq!((&*account.owner, account.kind, account.run), ("ada", Some(Stuff::Dataset), None));
    assert!(held_under(&ledger, "") > 0, "the journal is the pool's own");
}

#[test]
fn a_version_in_the_trash_is_still_held() {
    let pool = new_pool();
    let version = put(&pool, "data", 1);
    let before = held_under(&Ledger::read(&pool).unwrap(), "data");
    pool.remove(&[version], false).unwrap();
    assert_eq!(held_under(&Ledger::read(&pool).unwrap(), "data"), before);
}

#[test]
fn a_fold_that_is_kept_and_continued_equals_one_from_the_start() {
    let pool = new_pool();
    for seed in 0..=TINY.summary_entries as u64 {
        put(&pool, "a", seed);
    }
    Ledger::read(&pool).unwrap();
    assert!(pool.kept_fold::<Ledger>(KEPT_AS).unwrap().is_some());
    put(&pool, "b", 99);
    let (continued, mut whole) = (Ledger::read(&pool).unwrap(), Ledger::default());
    whole.tier(HOME_TIER);
    let fold = |entry: JournalEntry, bytes| whole.fold(&entry, entry.time.as_millisecond(), bytes);
    pool.read_journal(1..=pool.state().head, fold).unwrap();
    assert_eq!(continued.usage.accounts, whole.usage.accounts);
    assert_eq!(
        ["a", "b", ""].map(|name| held_under(&continued, name)),
        ["a", "b", ""].map(|name| held_under(&whole, name))
    );
}

#[test]
fn a_bucket_that_keeps_what_is_deleted_goes_on_charging_for_it() {
    let pool = new_pool();
    put(&pool, "data", 1);
    let end = |after: AfterDelete| {
        let mut ledger = Ledger::read(&pool).unwrap();
        ledger.note_after_delete(&[(HOME_TIER.into(), after)].into());
        ledger.delete(0, ledger.time);
        ledger.usage.holdings[0].until.map(|until| (until - ledger.time) / DAY)
    };
    let ends = [AfterDelete::Gone, AfterDelete::KeptDays(7), AfterDelete::KeptForGood].map(end);
    assert_eq!(ends, [Some(0), Some(7), None]);
}
