//! A seeded simulation of the real pool code against a simple model.
//!
//! Writers, a remover, a reader and two tidiers share one store in memory, and in half of the
//! schedules there are rules and tiers. A seed fixes every
//! choice: who runs next, who crashes, which reply is lost, which request lands late, and whose
//! clock is wrong. `TENDER_SCHEDULES=FIRST..END` chooses the seeds.

#![allow(clippy::unwrap_used)]

mod actors;
mod harm;
mod model;
mod stock;
mod tier;
mod world;

use std::ops::Range;

use tender_pool::Precondition;
use world::{Marks, Setup};

fn seeds() -> Range<u64> {
    let range = std::env::var("TENDER_SCHEDULES").unwrap_or("0..400".into());
    let (first, end) = range.split_once("..").expect("TENDER_SCHEDULES is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_schedule_loses_data_or_leaves_garbage() {
    let (mut marks, mut failed) = (Marks::new(), Vec::new());
    for seed in seeds() {
        let outcome = actors::simulate(Setup { seed, ..Setup::default() });
        if !outcome.violations.is_empty() {
            println!("seed {seed}: {:?}", outcome.violations);
            failed.push(seed);
        }
        outcome
            .marks
            .into_iter()
            .for_each(|(mark, count)| *marks.entry(mark).or_default() += count);
    }
    println!("{marks:#?}");
    assert_eq!(failed, [0; 0], "these seeds failed");
    for rare in [
        "crash",
        "lost reply",
        "late put",
        "late create",
        "late delete",
        "compaction",
        "lease closed",
        "damage healed",
        "difference read",
        "patch read",
        "prune",
        "run pruned",
        "strip",
        "move",
        "move up",
        "thaw",
        "rot",
        "pack repaired",
        "pack deleted",
        "pack archived",
        "table deleted",
        "rot without parity",
        "stored after sabotage",
    ] {
        assert!(seeds().count() < 400 || marks.contains_key(rare), "no schedule had a {rare}");
    }
}

#[test]
fn a_crash_at_any_storage_call_loses_nothing() {
    let calm = Setup { seed: 9, is_calm: true, ..Setup::default() };
    let calls = actors::simulate(calm).marks["storage call"];
    assert!(calls > 300);
    for call in 0..calls {
        let outcome = actors::simulate(Setup { crash_at: Some(call), ..calm });
        assert_eq!(outcome.violations, [""; 0], "crash at call {call}");
        assert!(outcome.marks.contains_key("crash"));
    }
}

#[test]
fn a_seed_replays_exactly() {
    let trace = |seed| actors::simulate(Setup { seed, ..Setup::default() }).trace;
    assert!((0..10).all(|seed| trace(seed) == trace(seed) && trace(seed) != trace(seed + 1)));
}

/// Finds a schedule that fails without the precondition, and passes with it.
fn show_needed(precondition: Precondition) {
    let hounds_the_run = precondition == Precondition::NamedOnce;
    let violations = |seed, waived| {
        actors::simulate(Setup { seed, waived, hounds_the_run, ..Setup::default() }).violations
    };
    let seed = (0..20_000).find(|&seed| !violations(seed, Some(precondition)).is_empty());
    println!("{precondition:?} is needed at seed {seed:?}");
    assert_eq!(violations(seed.expect("the precondition made no difference"), None), [""; 0]);
}

macro_rules! needed {
    ($($test:ident: $precondition:ident,)*) => {$(
        #[test]
        fn $test() {
            show_needed(Precondition::$precondition);
        }
    )*};
}

needed! {
    it_fails_if_a_closed_lease_may_name_objects: LeaseOpen,
    it_fails_if_a_pack_may_be_named_twice: NamedOnce,
    it_fails_if_a_commit_may_need_dropped_chunks: NeedsHeld,
    it_fails_if_a_commit_may_share_lost_packs: SharedIsThere,
    it_fails_if_a_capture_may_commit_twice: CaptureIsNew,
    it_fails_if_an_undeleted_version_may_expire: StillInTrash,
    it_fails_if_needed_chunks_may_be_dropped: Unneeded,
    it_fails_if_a_stale_table_may_replace_a_newer: TableUnchanged,
    it_fails_if_a_rule_is_not_asked_again: StillSelected,
    it_fails_if_a_chunk_may_be_archived_once_it_is_used: StillCold,
}
