//! What advice makes of a run's waits.

use std::time::Duration;

use tender_cost::*;

use crate::scene::*;

fn found(scene: &Scene) -> Vec<Loss> {
    losses(&scene.at(APRIL + 30 * DAY))
}

#[test]
fn a_stall_names_the_rate_that_removes_it_and_is_not_added_to_a_small_cache() {
    let mut scene = Scene::new("");
    let run = scene.run("hungry", APRIL, hours(100.0));
    assert_eq!(found(&scene), []);
    let attempt = scene.attempt(run);
    (attempt.data_wait, attempt.data_storage_wait, attempt.fetched_bytes) =
        (Some(hours(50.0)), Some(hours(20.0)), 32 * TB);
    attempt.readings.push(VersionRead {
        source: 0,
        size: TB,
        bytes: Some(36 * TB),
        staged_bytes: 0,
    });
    let [stall, cache] = &found(&scene)[..] else { panic!("{:?}", found(&scene)) };
    assert!(
        matches!(stall.waste, Waste::Stall { cause: Cause::Data, rates: Some([100e6, 125e6]), .. }),
        "{stall:?}"
    );
    assert_eq!(cache.waste, Waste::SmallCache { size: TB, fetched: 32 * TB });
    assert_eq!(
        [stall.usd, cache.usd, Some(without_overlap([stall, cache]))].map(dollars),
        ["2560.00", "1920.00", "2560.00"]
    );
}

#[test]
fn an_interval_far_from_dalys_is_named_and_one_near_it_is_not() {
    let saving_every = |seconds: u64| {
        let (mut scene, job) = (Scene::new(""), Duration::from_secs(100 * (seconds + 60)));
        let run = scene.run("eager", APRIL, job);
        let attempt = scene.attempt(run);
        (attempt.checkpoint_wait, attempt.saves) = (
            Some(Duration::from_secs(6000)),
            StoredSaves { count: 100, bytes: TB, last: job, steps: Some((500, 50_000)) },
        );
        found(&scene).into_iter().find(|loss| matches!(loss.waste, Waste::Interval { .. }))
    };
    let loss = saving_every(1800).unwrap();
    let Waste::Interval { best, best_steps, failures, .. } = loss.waste else { panic!() };
    assert_eq!((best.round(), best_steps, failures), (14_080.0, Some(3912), 0));
    // 3.39% of the useful time against 0.85%.
    assert_eq!(format!("{:.4}", loss.seconds / 186_000.0), "0.0245");
    assert_eq!(saving_every(10_000), None);
}

#[test]
fn a_restore_before_a_restart_is_not_also_lost_progress() {
    let mut scene = Scene::new("");
    let run = scene.run("preempted", APRIL, hours(11.0));
    let first = scene.attempt(run);
    (first.restore_wait, first.has_succeeded) = (Some(hours(10.0)), Some(false));
    let second = AttemptUsage { is_restart: true, restore_wait: None, ..first.clone() };
    scene.usage.runs[run as usize].attempts.push(second);
    let waits = scene.bill(run, APRIL + 30 * DAY).waits;
    assert_eq!(waits.on(Cause::LostProgress).time, Some(hours(1.0)));
}
