//! However a bill is cut up, its parts add up exactly.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use tender_cost::*;

use crate::scene::*;

const LENGTH: Millis = 100 * DAY;
const PRICES: [&str; 4] = [
    "tier.home.price = 's3-standard'\ntier.cool = { url = '/cool', price = 's3-glacier' }",
    "tier.home.price = 'gcs-standard'\ntier.cool = { url = '/cool', price = 'gcs-nearline' }\ncompute.provider = 'aws'",
    "tier.home = { usd_per_tb_month = 37.77, staff_per_month = 1000 }\ntier.cool = { url = '/cool', usd_per_tb_month = 3, throughput_per_month = 7 }",
    "compute.staging_per_tb_month = 81",
];

fn scenes() -> impl Strategy<Value = (Scene, Millis)> {
    let (time, size) = (
        || APRIL..APRIL + LENGTH,
        || (0..50u32, 1..1000u64).prop_map(|(bits, bytes)| bytes << bits),
    );
    let runs =
        vec((time(), 0..40 * DAY as u64, vec((0..12u32, size(), any::<bool>()), 0..4)), 1..6);
    let holdings =
        vec((option::of(0..6u32), 0..2u32, size(), time(), option::of(0..LENGTH)), 0..12);
    (runs, holdings, vec((time(), 0..PRICES.len()), 0..4), time()).prop_map(
        |(runs, holdings, mut changes, now)| {
            let mut scene = Scene::new(PRICES[0]);
            changes.sort_unstable();
            changes.into_iter().for_each(|(time, at)| scene.apply(time, PRICES[at]));
            for (number, (from, millis, reads)) in runs.into_iter().enumerate() {
                let run = scene.run(
                    &format!("project-{}/{number}", number % 2),
                    from,
                    Duration::from_millis(millis),
                );
                let attempt = scene.attempt(run);
                attempt.checkpoint_wait = Some(Duration::from_millis(millis / 7));
                attempt.readings.extend(reads.into_iter().map(|(source, size, is_staged)| {
                    VersionRead {
                        source,
                        size,
                        bytes: None,
                        staged_bytes: size * u64::from(is_staged),
                    }
                }));
                let deal = Deal::Requests {
                    counts: RequestCounts { reads: millis, writes: 7, lists: 1 },
                    read_bytes: millis,
                    written_bytes: 3,
                };
                let account = attempt.account;
                scene.usage.dealings.push(Dealing { account, tier: run % 2, time: from, deal });
            }
            for (run, tier, bytes, from, length) in holdings {
                let run = run.filter(|run| (*run as usize) < scene.usage.runs.len());
                scene.hold(
                    run.map_or(Stuff::Dataset, |_| Stuff::Checkpoint),
                    run,
                    tier,
                    bytes,
                    from,
                    length.map(|length| from + length),
                );
            }
            (scene, now + 20 * DAY)
        },
    )
}

fn check(test: impl Fn(&Accounts<'_>)) {
    let config =
        ProptestConfig { cases: 100, failure_persistence: None, ..ProptestConfig::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let result = runner.run(&scenes(), |(scene, now)| {
        test(&scene.at(now));
        Ok(())
    });
    result.unwrap();
}

#[test]
fn the_runs_and_the_unallocated_part_sum_to_the_pools_total() {
    check(|accounts| {
        let runs = Vec::from_iter(
            (0..accounts.usage.runs.len() as u32).map(|run| (run, Outlook::default())),
        );
        let whole = accounts.statement(ALWAYS, &[GroupBy::Tier], None);
        let parts = Vec::from_iter(
            accounts.bills(&runs).iter().map(Bill::storage_usd).chain([whole.unallocated]),
        );
        assert_eq!(parts.iter().copied().sum::<Money>(), whole.total.usd);
        assert_eq!(Money::cents_of_parts(&parts).iter().sum::<i64>(), whole.total.usd.cents());
        for key in GroupBy::ALL {
            let total = accounts.statement(ALWAYS, &[key], None).total;
            assert_eq!(
                (total.usd, total.idle_usd, total.held_bytes),
                (whole.total.usd, whole.total.idle_usd, whole.total.held_bytes)
            );
        }
        // Sharing moves money between payers, and makes none.
        let mut unread = accounts.usage.clone();
        unread.lots.iter_mut().for_each(|lot| lot.sources.clear());
        assert_eq!(
            Accounts::new(&unread, accounts.prices, accounts.now)
                .statement(ALWAYS, &[GroupBy::Run], None)
                .total
                .usd,
            whole.total.usd
        );
    });
}

#[test]
fn days_sum_to_the_month_for_each_run() {
    check(|accounts| {
        let sums = |rows: Vec<Row>| {
            let mut sums = BTreeMap::<_, [Money; 2]>::new();
            for row in rows {
                let [usd, idle] = sums.entry(row.labels[0].clone()).or_default();
                (*usd, *idle) = (*usd + row.usd, *idle + row.idle_usd.unwrap_or_default());
            }
            sums
        };
        let may: Period = "2026-05".parse().unwrap();
        let alone = |day: Millis| {
            accounts
                .statement(
                    may.start() + day * DAY..may.start() + (day + 1) * DAY,
                    &[GroupBy::Run],
                    None,
                )
                .rows
        };
        let month = sums(accounts.statement(may.start()..may.end(), &[GroupBy::Run], None).rows);
        assert_eq!(
            sums(
                accounts
                    .statement(
                        may.start()..may.end(),
                        &[GroupBy::Run, GroupBy::Time(Unit::Day)],
                        None
                    )
                    .rows
            ),
            month
        );
        assert_eq!(sums((0..31).flat_map(alone).collect()), month);
    });
}
