//! Cases whose answers are known to the cent.

use std::time::Duration;

use tender_cost::Component::*;
use tender_cost::*;

use crate::scene::*;

const TWO_TIERS: &str =
    "tier.home.usd_per_tb_month = 50\ntier.cool = { url = '/cool', usd_per_tb_month = 10 }\n";

fn stalled(scene: &mut Scene, job: f64, stall: f64) -> u32 {
    let run = scene.run("campaign", APRIL, hours(job));
    let attempt = scene.attempt(run);
    (attempt.data_wait, attempt.data_storage_wait) = (Some(hours(stall + 9.0)), Some(hours(stall)));
    run
}

#[test]
fn a_stall_of_twelve_percent_is_priced_and_never_added_to_the_compute_again() {
    for (price, job, expected) in [
        ("2", 504.0, "7741.44"),
        ("3.99", 504.0, "15444.17"),
        ("6.88", 504.0, "26630.55"),
        ("2", 504.0 / 0.88, "8797.09"),
    ] {
        let mut scene = Scene::new("");
        let run = stalled(&mut scene, job, 0.12 * job);
        scene.attempt(run).price = price.parse().ok();
        let bill = scene.bill(run, APRIL + 30 * DAY);
        assert_eq!(dollars(bill.usd_of(IdleAccelerators)), expected);
        assert_eq!(bill.with_compute_usd(), bill.compute_usd);
        assert_eq!(
            scene.at(APRIL + 30 * DAY).statement(ALWAYS, &[GroupBy::Run], None).total.usd,
            Money::ZERO
        );
    }
}

#[test]
fn the_six_rows_count_the_fast_tier_once() {
    let mut scene = Scene::new(&format!("{TWO_TIERS}compute.staging_per_tb_month = 50"));
    let (run, end) = (stalled(&mut scene, 504.0, 60.48), APRIL + 21 * DAY);
    for _ in 0..3 {
        let copy = scene.hold(Stuff::Dataset, None, 1, 10 * TB, APRIL, None);
        scene.read(run, copy, 10 * TB);
    }
    scene.hold(Stuff::Derived, Some(run), 1, 6 * TB, APRIL, None);
    scene.hold(Stuff::Derived, Some(run), 1, 3 * TB, APRIL, Some(end));
    scene.attempt(run).readings[0].staged_bytes = 3 * TB;
    (0..13).for_each(|_| {
        _ = scene.hold(Stuff::Checkpoint, Some(run), 0, 420_000_000_000, APRIL, None)
    });
    // A rule moves the checkpoints down when the run finishes.
    let moved = Relief { saving_per_month: "218.4".parse().unwrap(), ..Relief::default() };
    let bill = scene.at(end).bills(&[(run, Outlook(vec![moved]))]).remove(0);
    let rows = [
        DatasetCapacity,
        DerivedCopies,
        CheckpointCapacity,
        FastTierPremium,
        IdleAccelerators,
        Retention,
    ];
    assert_eq!(
        rows.map(|row| dollars(bill.usd_of(row))),
        ["210.00", "84.00", "38.22", "236.88", "7741.44", "1375.20"]
    );
    assert_eq!([bill.total_usd(), bill.compute_usd.unwrap()].map(dollars), ["9685.74", "64512.00"]);
}

#[test]
fn a_shared_dataset_is_split_by_bytes_read_and_an_unread_one_is_unallocated() {
    for (size, reads, expected) in
        [(50, [30, 15, 5], [30_000, 15_000, 5000]), (10, [1, 1, 1], [3334, 3333, 3333])]
    {
        let mut scene = Scene::new("tier.home.usd_per_tb_month = 10");
        let data = scene.hold(Stuff::Dataset, None, 0, size * TB, APRIL, None);
        for (day, read) in (0..).zip(reads) {
            let run = scene.run(&format!("run-{day}"), APRIL + day * 7 * DAY, hours(1.0));
            scene.read(run, data, read * TB);
        }
        let april = scene.at(APRIL + 30 * DAY).statement(ALWAYS, &[GroupBy::Run], None);
        assert_eq!(
            Money::cents_of_parts(&Vec::from_iter(april.rows.iter().map(|row| row.usd))),
            expected
        );
        assert_eq!(april.unallocated, Money::ZERO);
        assert_eq!(
            scene.at(APRIL + 60 * DAY).statement(ALWAYS, &[GroupBy::Run], None).unallocated,
            april.total.usd
        );
    }
}

#[test]
fn leftovers_can_cost_as_much_as_the_training() {
    for (price, bytes) in [(23, 155_826_086_956_522), (50, 71_680_000_000_000)] {
        let mut scene = Scene::new(&format!("tier.home.usd_per_tb_month = {price}"));
        let run = scene.run("short", APRIL, hours(336.0));
        scene.hold(Stuff::Checkpoint, Some(run), 0, bytes, APRIL, None);
        let bill = scene.bill(run, APRIL + 14 * DAY);
        assert_eq!([bill.compute_usd, bill.usd_of(Retention)].map(dollars), ["43008.00"; 2]);
    }
}

#[test]
fn a_sweep_multiplies_the_checkpoints_and_not_the_dataset() {
    let mut scene = Scene::new("tier.home.usd_per_tb_month = 10");
    let data = scene.hold(Stuff::Dataset, None, 0, 50 * TB, APRIL, None);
    for number in 0..40 {
        let run = scene.run(&format!("sweep/{number}"), APRIL, hours(1.0));
        scene.read(run, data, 50 * TB);
        scene.hold(Stuff::Checkpoint, Some(run), 0, TB, APRIL, None);
    }
    let rows =
        scene.at(APRIL + 30 * DAY).statement(ALWAYS, &[GroupBy::Project, GroupBy::Kind], None).rows;
    let shown = rows
        .iter()
        .filter(|row| row.usd > Money::ZERO)
        .map(|row| format!("{:?} {}", row.labels, dollars(row.usd)));
    assert_eq!(
        Vec::from_iter(shown),
        [
            r#"[Some("sweep"), Some("dataset")] 500.00"#,
            r#"[Some("sweep"), Some("checkpoint")] 400.00"#
        ]
    );
}

#[test]
fn seconds_added_to_each_save_are_paid_by_every_accelerator() {
    for (saves, seconds, expected) in [(300, 10, "106.67"), (700, 30, "746.67")] {
        let mut scene = Scene::new("");
        let run = scene.run("slow", APRIL, hours(504.0));
        scene.attempt(run).checkpoint_wait = Some(Duration::from_secs(saves * seconds));
        assert_eq!(dollars(scene.bill(run, APRIL + 21 * DAY).total_usd()), expected);
    }
}

#[test]
fn a_month_of_s3_goes_by_its_volume_steps() {
    let mut scene = Scene::new("tier.home.price = 's3-standard'");
    let run = scene.run("big", APRIL, hours(504.0));
    scene.hold(Stuff::Checkpoint, Some(run), 0, 100 * TB, APRIL + DAY, Some(APRIL + 22 * DAY));
    assert_eq!(dollars(scene.bill(run, APRIL + 90 * DAY).total_usd()), "1485.44");
}

#[test]
fn hardware_of_ones_own_costs_its_copies_licences_and_staff() {
    let costs = "redundancy = 1.5, licence_per_tb_month = 10, staff_per_month = 3000, throughput_per_month = 600";
    let mut scene = Scene::new(&format!("tier.home = {{ usd_per_tb_month = 8, {costs} }}"));
    let [small, _] = [25, 75].map(|size| {
        let run = scene.run(&format!("run-{size}"), APRIL, hours(1.0));
        scene.hold(Stuff::Checkpoint, Some(run), 0, size * TB, APRIL, Some(APRIL + 30 * DAY));
        run
    });
    let bill = scene.bill(small, APRIL + 61 * DAY);
    assert_eq!(
        [CheckpointCapacity, Staff, ProvisionedThroughput].map(|row| dollars(bill.usd_of(row))),
        ["550.00", "750.00", "150.00"]
    );
    // In May it is empty.
    assert_eq!(
        dollars(scene.at(APRIL + 61 * DAY).statement(ALWAYS, &[GroupBy::Run], None).unallocated),
        "3600.00"
    );
}

#[test]
fn reads_from_another_cloud_and_early_deletes_have_their_fees() {
    let mut scene = Scene::new("tier.home.price = 's3-standard-ia'\ncompute.provider = 'lambda'");
    let run = scene.run("far", APRIL, hours(1.0));
    scene.hold(Stuff::Checkpoint, Some(run), 0, 1000 << 30, APRIL, Some(APRIL + 6 * DAY));
    let counts = RequestCounts { reads: 1_000_000, writes: 100_000, lists: 0 };
    let (account, deal) = (
        scene.attempt(run).account,
        Deal::Requests { counts, read_bytes: 100 << 30, written_bytes: TB },
    );
    scene.usage.dealings.push(Dealing { account, tier: 0, time: APRIL, deal });
    let bill = scene.bill(run, APRIL + 30 * DAY);
    let rows = [CheckpointCapacity, EarlyDeletion, Requests, Retrieval, Egress];
    assert_eq!(
        rows.map(|row| dollars(bill.usd_of(row))),
        ["2.50", "10.00", "2.00", "1.00", "9.00"]
    );
}

#[test]
fn a_price_applies_from_its_date_and_a_comparison_tells_it_from_use() {
    let mut scene = Scene::new("");
    scene.hold(Stuff::Dataset, None, 0, TB, APRIL, None);
    let (july, now) = (APRIL + 91 * DAY, APRIL + 121 * DAY);
    scene.hold(Stuff::Dataset, None, 0, TB, july, None);
    let total =
        |scene: &Scene| dollars(scene.at(now).statement(ALWAYS, &[GroupBy::Run], None).total.usd);
    // The first real price stands for all the time before it.
    scene.apply(APRIL + 50 * DAY, "tier.home.usd_per_tb_month = 30");
    assert_eq!(total(&scene), "151.00");
    scene.apply(july, "tier.home.usd_per_tb_month = 60");
    assert_eq!(total(&scene), "211.00");
    let Shift { before, after, by_price, .. } = scene
        .at(now)
        .comparison("2026-Q3".parse().unwrap(), &[GroupBy::Tier], None)
        .shifts
        .remove(0);
    assert_eq!([before, after, by_price].map(dollars), ["91.00", "120.00", "60.00"]);
    scene.apply(now, "tier.home = { usd_per_tb_month = 90, since = 2026-06-30 }");
    assert_eq!(total(&scene), "273.00");
}

#[test]
fn what_was_not_measured_is_unknown_and_a_dead_attempt_makes_estimates() {
    let mut scene = Scene::new("");
    let run = scene.run("blind", APRIL, hours(1.0));
    let seen = scene.attempt(run).clone();
    *scene.attempt(run) = AttemptUsage {
        data_wait: None,
        data_storage_wait: None,
        checkpoint_wait: None,
        ..seen.clone()
    };
    let bill = scene.bill(run, APRIL + DAY);
    assert_eq!(
        (bill.usd_of(IdleAccelerators), bill.waits.batches),
        (None, Wait { time: None, basis: Basis::Unknown })
    );

    // It saved four times in eight hours, and died unseen.
    let saves = StoredSaves { count: 4, last: hours(8.0), ..StoredSaves::default() };
    scene.usage.runs[0].attempts = vec![
        AttemptUsage { has_succeeded: None, job: Some(hours(8.0)), saves, ..seen.clone() },
        seen,
    ];
    let waits = scene.bill(run, APRIL + DAY).waits;
    assert_eq!(
        waits.on(Cause::LostProgress),
        Wait { time: Some(hours(1.0)), basis: Basis::Estimated }
    );
    assert_eq!(waits.on(Cause::Checkpoint).basis, Basis::Estimated);
}
