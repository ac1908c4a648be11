//! Imagined trainers, watched by the real tracker, killed at a random write, and resumed.
//!
//! `trainer` draws a job's habits and lists its writes, `watcher` plays them to the tracker and
//! stores what that reports, and `oracle` judges the resume by nothing but what the job wrote.
//! `TENDER_SCHEDULES=FIRST..END` chooses the seeds. A range of one is printed as it runs.

#![allow(clippy::unwrap_used)]

mod oracle;
mod store;
mod trainer;
mod watcher;

use std::ops::Range;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use store::Binding;

fn seeds() -> Range<u64> {
    let range = std::env::var("TENDER_SCHEDULES").unwrap_or("0..4000".into());
    let (first, end) = range.split_once("..").expect("TENDER_SCHEDULES is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn simulate(seed: u64, binding: Binding, is_told: bool) -> Result<oracle::Checked, String> {
    let random = &mut SmallRng::seed_from_u64(seed);
    let schedule = trainer::draw(random);
    if is_told {
        let trainer::Schedule { killed, is_power_cut, keep_last, .. } = schedule;
        println!("killed at {killed}, power cut {is_power_cut}, keep {keep_last:?}");
    }
    let store = watcher::watch(&schedule, binding, random, is_told);
    oracle::check(&schedule, &store)
}

#[test]
fn a_resume_gets_one_finished_save_and_rules_take_only_what_is_superseded() {
    let seeds = seeds();
    let schedules = seeds.end - seeds.start;
    if schedules == 1 {
        simulate(seeds.start, Binding::Saves, true).unwrap();
        return;
    }
    let threads = std::thread::available_parallelism().unwrap().get();
    let work = |first: u64| {
        let (mut failures, mut checked) = (Vec::new(), oracle::Checked::default());
        for seed in (seeds.start + first..seeds.end).step_by(threads) {
            match simulate(seed, Binding::Saves, false) {
                Ok(one) => checked.add(one),
                Err(fault) => failures.push(format!("seed {seed}: {fault}")),
            }
        }
        (failures, checked)
    };
    let (mut failures, mut checked) = (Vec::new(), oracle::Checked::default());
    std::thread::scope(|scope| {
        let workers =
            Vec::from_iter((0..threads as u64).map(|first| scope.spawn(move || work(first))));
        for (found, counted) in workers.into_iter().map(|worker| worker.join().unwrap()) {
            failures.extend(found);
            checked.add(counted);
        }
    });
    println!("{schedules} schedules: {checked:?}");
    let first = failures[..failures.len().min(40)].join("\n");
    assert!(failures.is_empty(), "{} of {schedules} failed:\n{first}", failures.len());
    // A change to the trainers must not leave the oracle with nothing to judge.
    assert!(checked.resumes > schedules / 2 && checked.cut_saves > schedules / 8, "{checked:?}");
    assert!(checked.pruned > schedules / 2, "{checked:?}");
}

/// Too rare for the quick share: a folder that is half written over, or a sweep, behind a shell that hides the kill.
#[test]
fn rare_schedules_pass() {
    for seed in [76_893, 93_794, 852_962, 876_392, 963_714, 994_504] {
        simulate(seed, Binding::Saves, false).unwrap();
    }
}

#[test]
fn the_oracle_rejects_storing_and_pruning_each_series_by_itself() {
    let faults =
        Vec::from_iter((0..500).filter_map(|seed| simulate(seed, Binding::Series, false).err()));
    for kind in ["mixes saves", "was not superseded"] {
        assert!(faults.iter().any(|fault| fault.contains(kind)), "{kind}");
    }
}
