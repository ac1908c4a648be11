//! What each term of a rule keeps, and what none may take.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tender_policy::{Candidate, Retention, Stay};

fn rules(keep: &str, optimizer: &str) -> Retention {
    let parse = |text: &str| (!text.is_empty()).then(|| text.parse().unwrap());
    Retention { keep: parse(keep), keep_optimizer: parse(optimizer), ..Retention::default() }
}

/// For each: `W` if it stays whole, `s` if it is stripped, and `.` if it goes.
fn fates(keep: &str, optimizer: &str, lineage: &[Candidate<'_>]) -> String {
    outcome(&rules(keep, optimizer), lineage)
}

fn outcome(retention: &Retention, lineage: &[Candidate<'_>]) -> String {
    let letter = |fate: tender_policy::Fate| {
        ['.', 's', 'W'][fate.weights.iter().chain(&fate.optimizer).count()]
    };
    retention.fates(lineage, false).into_iter().map(letter).collect()
}

fn at_steps<'a>(steps: &[u64]) -> Vec<Candidate<'a>> {
    steps
        .iter()
        .map(|&step| Candidate { step: Some(step), is_resumable: true, ..Candidate::default() })
        .collect()
}

#[test]
fn a_milestone_that_no_save_falls_on_goes_to_the_next() {
    let lineage = at_steps(&[600, 1200, 1800, 2400, 3000, 4800, 5400, 6000, 6600]);
    assert_eq!(fates("log", "", &lineage), ".W.W..W.W");
    assert_eq!(fates("every=3000", "", &lineage), "....W..WW");
    assert_eq!(fates("log", "", &at_steps(&[1000, 1000, u64::MAX, 3])), ".WWW");
    assert_eq!(fates("", "", &lineage), "WWWWWWWWW");
}

#[test]
fn a_period_keeps_its_last_save() {
    // The 4th is a Sunday.
    let times =
        ["03T22:10", "03T22:50", "03T23:00", "04T23:59", "05T00:00", "05T09:00", "06T09:00"];
    let saved = |time| Candidate {
        saved: format!("2026-01-{time}Z").parse().unwrap(),
        ..Candidate::default()
    };
    let kept = ["hourly", "daily", "weekly", "daily=2", "monthly"]
        .map(|rule| fates(rule, "", &times.map(saved)));
    assert_eq!(kept, [".WWWWWW", "..WW.WW", "...W..W", ".....WW", "......W"]);
}

#[test]
fn the_best_are_kept_in_the_direction_given_and_a_tie_goes_to_the_earliest() {
    let metrics =
        [0.5, 0.2, 0.2, 0.9, 0.4, 0.6].map(|score| BTreeMap::from([("score".to_owned(), score)]));
    let lineage = metrics
        .each_ref()
        .map(|metrics| Candidate { metrics: Some(metrics), ..Candidate::default() });
    assert_eq!(fates("best=1:score:min", "", &lineage), ".W...W");
    assert_eq!(fates("best=3:score:max", "", &lineage), "W..W.W");
}

#[test]
fn a_rule_that_cannot_judge_keeps_and_says_so() {
    let metrics = BTreeMap::from([("eval_loss".to_owned(), 1.0)]);
    let lineage = [Candidate { metrics: Some(&metrics), ..Candidate::default() }; 3];
    for (rule, doubt) in
        [("best=1:evalloss:min", "did you mean `eval_loss`?"), ("log", "has no step")]
    {
        assert_eq!(fates(rule, "", &lineage), "WWW");
        assert!(rules(rule, "").doubt(&lineage).unwrap().contains(doubt));
    }
}

#[test]
fn a_diverged_run_keeps_its_last_finite_checkpoint_whole() {
    let counted = |counts: [u64; 5]| {
        counts.map(|count| Candidate {
            nonfinite: Some([count / 9, count]),
            is_resumable: true,
            ..Candidate::default()
        })
    };
    assert_eq!(fates("last=2", "last=1", &counted([0, 0, 9, 9, 9])), ".W.sW");
    // A mask holds infinities from the start.
    assert_eq!(fates("last=1", "", &counted([4, 4, 4, 900, 900])), "..W.W");
    // Or gains one on the way.
    assert_eq!(fates("last=1", "", &counted([0, 1, 1, 1, 900])), "W..WW");

    let (finite, lost) = (BTreeMap::from([("loss".to_owned(), 1.0)]), BTreeMap::new());
    let unreadable = [&finite, &finite, &lost, &lost]
        .map(|metrics| Candidate { metrics: Some(metrics), ..Candidate::default() });
    assert_eq!(fates("last=1", "", &unreadable), ".W.W");
}

#[test]
fn a_final_save_of_weights_alone_does_not_push_out_the_resume_point() {
    let mut lineage = at_steps(&[1, 2, 3, 4]);
    lineage[3].is_resumable = false;
    assert_eq!(fates("last=1", "", &lineage), "..WW");
    assert_eq!(fates("", "last=2", &lineage), "sWWW");
    lineage[0].pinned = Some(Stay::Lasting);
    assert_eq!(fates("last=3", "last=1", &lineage), "WsWW");
}

#[test]
fn the_last_few_of_a_growing_run_are_expected_to_go_at_its_pace() {
    let hours = SignedDuration::from_hours;
    let lineage = [0, 2, 4].map(|hour| Candidate {
        saved: Timestamp::UNIX_EPOCH + hours(hour),
        ..Candidate::default()
    });
    let stays = |is_growing| {
        Vec::from_iter(
            rules("last=2", "").fates(&lineage, is_growing).iter().map(|fate| fate.weights),
        )
    };
    assert_eq!(stays(true), [None, Some(Stay::For(hours(2))), Some(Stay::For(hours(4)))]);
    assert_eq!(stays(false), [None, Some(Stay::Unknown), Some(Stay::Unknown)]);
}

const TERMS: [&str; 7] =
    ["last=3", "log", "every=2500", "hourly=4", "daily", "best=2:loss", "within=5h"];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), cases: 200, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn pruning_after_each_save_keeps_what_pruning_once_would(
        terms in prop::sample::subsequence(&TERMS, 1..4),
        saves in prop::collection::vec((1..900u64, 1..20_000i64, 0..9u8, 0..3u64, any::<bool>()), 1..40),
    ) {
        let metrics = Vec::from_iter(saves.iter().map(|save| BTreeMap::from([("loss".to_owned(), f64::from(save.2))])));
        let (mut all, mut step, mut saved) = (Vec::new(), 0, Timestamp::UNIX_EPOCH);
        for ((steps, seconds, _, nonfinite, is_resumable), metrics) in saves.into_iter().zip(&metrics) {
            (step, saved) = (step + steps, saved + SignedDuration::from_secs(seconds));
            all.push(Candidate { step: Some(step), saved, is_resumable, nonfinite: Some([nonfinite / 2, nonfinite]), metrics: Some(metrics), ..Candidate::default() });
        }
        let prune = |held: &mut Vec<Candidate<'_>>| {
            let now = held[held.len() - 1].saved;
            held.iter_mut().for_each(|one| one.age = now.duration_since(one.saved));
            let mut fates = rules(&terms.join(","), "").fates(held, true).into_iter();
            held.retain(|_| fates.next().unwrap().weights.is_some());
        };
        let (mut as_it_goes, mut once) = (Vec::new(), all.clone());
        for one in &all {
            as_it_goes.push(*one);
            prune(&mut as_it_goes);
        }
        prune(&mut once);
        let steps = |held: &[Candidate<'_>]| Vec::from_iter(held.iter().map(|one| one.step));
        prop_assert_eq!(steps(&as_it_goes), steps(&once));
        let resume_point = |held: &[Candidate<'_>]| held.iter().rfind(|one| one.is_resumable).map(|one| one.step);
        prop_assert_eq!(resume_point(&once), resume_point(&all));
    }
}

#[test]
fn optimizer_state_goes_only_once_a_run_has_finished_and_other_rules_still_add_up() {
    let lineage = [Candidate { is_resumable: true, ..Candidate::default() }; 3];
    for (typed, is_finished, expected) in [
        (&["until_finished"][..], false, "WWW"),
        (&["until_finished"], true, "sss"),
        (&["last=2,until_finished"], false, "sWW"),
        (&["last=2,until_finished"], true, "sss"),
        (&["until_finished", "last=1"], true, "ssW"),
    ] {
        let own = typed
            .iter()
            .filter_map(|text| text.parse::<tender_policy::Keep>().unwrap().for_run(is_finished));
        let keep_optimizer = tender_policy::Keep::union(&Vec::from_iter(own));
        let retention = Retention { keep_optimizer, is_finished, ..Retention::default() };
        assert_eq!(outcome(&retention, &lineage), expected, "{typed:?}, {is_finished}");
    }
}

#[test]
fn a_version_with_no_score_waits_only_so_long_for_its_evaluator() {
    let scores = [0.1, 0.2].map(|loss| BTreeMap::from([("loss".to_owned(), loss)]));
    let aged = |hours, scores| Candidate {
        age: SignedDuration::from_hours(hours),
        scores,
        ..Candidate::default()
    };
    let lineage = [
        aged(9, Some(&scores[0])),
        aged(1, Some(&scores[1])),
        aged(7, None),
        aged(5, None),
        aged(0, None),
    ];
    let mut retention = rules("best=1:loss", "");
    assert_eq!(outcome(&retention, &lineage), "W...W");
    retention.awaited.insert("loss".into(), SignedDuration::from_hours(6));
    assert_eq!(outcome(&retention, &lineage), "W..WW");
}

#[test]
fn scores_in_other_files_decide_about_optimizer_state_only_if_those_have_some() {
    let outcome = |keep, optimizer, has_state| {
        let scored_elsewhere = [("loss".into(), has_state)].into();
        outcome(&Retention { scored_elsewhere, ..rules(keep, optimizer) }, &at_steps(&[1, 2, 3]))
    };
    assert_eq!(outcome("best=1:loss", "", false), "..W");
    assert_eq!(outcome("", "best=1:loss", false), "WWW");
    assert_eq!(outcome("", "best=1:loss", true), "ssW");
}
