//! Whatever is typed, a plan is refused or adds up.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tender_plan::{InputOrigin, Inputs, KEYS, Plan};

const BASES: [&[(&str, &str)]; 3] = [
    &[("dataset.size", "1 TB")],
    &[("model.parameters", "7B"), ("run.gpus", "8"), ("checkpoint.count", "9")],
    &[("model.parameters", "7B"), ("run.tokens", "1B"), ("run.gpus", "16"), ("pool.tender", "on")],
];

/// The ends of every kind of quantity. A key takes the first that it accepts.
#[rustfmt::skip]
const VALUES: [&str; 36] = [
    "0", "0 B", "0 s", "0%", "0.0001", "1", "1 B", "1 B/s", "1 ms", "0.01%", "1k", "3", "1 to 9",
    "10", "100000", "10M", "1B", "1e12", "1e18", "900 PB", "9 PB/s", "99 years", "100%", "true",
    "none", "fp32", "int4", "all", "last=1,log", "within=1d", "home", "main", "google-lustre-125",
    "s3-deep-archive", "gcs-standard", "H100",
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(10), cases: 400, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_plan_is_refused_or_adds_up(
        base in prop::sample::select(&BASES),
        changes in prop::collection::vec((0..KEYS.len(), 0..VALUES.len()), 1..8),
    ) {
        let mut inputs = Inputs::default();
        base.iter().for_each(|(key, typed)| inputs.set(key, typed, &InputOrigin::Flag).unwrap());
        for (key, first) in changes {
            let (key, mut values) = (KEYS[key].name.replace("*.", ""), VALUES[first..].iter());
            values.find(|typed| inputs.set(&key, typed, &InputOrigin::Flag).is_ok());
        }
        let _ = Plan::settings(&inputs);
        let Ok(plan) = Plan::of(&inputs) else { return Ok(()) };
        let (budget, capacity) = (&plan.figures.budget, &plan.figures.capacity);
        prop_assert!(budget.total_usd.is_finite(), "{inputs:?}");
        prop_assert!(budget.lines.iter().all(|line| line.usd > -1e-9 * budget.storage_usd.max(1.0)), "{inputs:?}: {budget:?}");
        prop_assert!(capacity.bytes <= capacity.peak_bytes, "{inputs:?}");
        prop_assert!(plan.options.is_sorted_by(|a, b| a.total_usd <= b.total_usd), "{inputs:?}");
    }
}
