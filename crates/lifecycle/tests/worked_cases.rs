//! Rules and prices together, on cases whose answers are known to the cent.

#![allow(clippy::unwrap_used)]

use jiff::{SignedDuration, Timestamp};
use tender_cost::{Book, Change, Decimal, Objects, Price, Side};
use tender_policy::{Candidate, Retention, Settings};

const CHECKPOINT: Objects = Objects { count: 1, bytes: 420_000_000_000 };

/// In a month of 720 hours.
fn hour(number: u64) -> Timestamp {
    "2026-04-01T00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_hours(number as i64)
}

fn cents(usd: Decimal) -> String {
    format!("{:.2}", usd.round_dp(2))
}

/// A checkpoint each hour, 500 steps apart, pruned at once. Visits the saves that are held after each.
fn train(rule: &str, saves: u64, mut visit: impl FnMut(u64, &[u64])) {
    let (retention, mut held) =
        (Retention { keep: rule.parse().ok(), ..Retention::default() }, Vec::new());
    for now in 1..=saves {
        held.push(now);
        let candidate = |&save: &u64| Candidate {
            step: Some(500 * save),
            saved: hour(save),
            age: hour(now).duration_since(hour(save)),
            is_resumable: true,
            ..Candidate::default()
        };
        let mut fates =
            retention.fates(&Vec::from_iter(held.iter().map(candidate)), true).into_iter();
        held.retain(|_| fates.next().unwrap().weights.is_some());
        visit(now, &held);
    }
}

#[test]
fn the_last_five_and_the_logarithmic_steps_count_once() {
    let (mut counts, mut last) = (Vec::new(), Vec::new());
    train("last=5,log", 700, |now, held| {
        counts.extend([3, 10, 100, 300, 700].contains(&now).then_some(held.len()));
        last = held.iter().map(|save| 500 * save).collect();
    });
    assert_eq!(counts, [3, 7, 10, 12, 13]);
    assert_eq!(last[..8], [1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000, 200_000]);
    assert_eq!(last[8..], [348_000, 348_500, 349_000, 349_500, 350_000]);
}

#[test]
fn three_weeks_of_hourly_checkpoints_cost_what_each_rule_leaves() {
    let price = Price::flat("NVMe", 50.into(), 1_000_000_000_000);
    for (rule, hours, usd) in [
        ("all", 126_756, "3697.05"),
        ("within=7d", 70_476, "2055.55"),
        ("last=5,log", 5_721, "166.86"),
    ] {
        let (mut held_hours, mut cost) = (0, Decimal::ZERO);
        train(rule, 503, |now, held| {
            held_hours += held.len();
            cost +=
                price.of_holding(CHECKPOINT, hour(now), hour(now + 1)) * Decimal::from(held.len());
        });
        assert_eq!((held_hours, cents(cost)), (hours, usd.into()), "{rule}");
    }
}

#[test]
fn a_colder_class_costs_more_for_checkpoints_that_last_five_hours() {
    let (book, stay) = (Book::of(&Settings::default()).unwrap(), SignedDuration::from_hours(5));
    let [standard, cool] = ["s3-standard", "s3-standard-ia"].map(|name| book.get(name).unwrap());
    let cost = |price: &Price| {
        let one = |save| {
            price.of_holding(CHECKPOINT, hour(save), hour(save + 5))
                + price.of_removal(CHECKPOINT, stay, hour(save + 5))
        };
        cents((0..504).map(one).sum())
    };
    assert_eq!([standard, cool].map(cost), ["31.49", "2464.28"]);

    // Thirty days of the cool class are 16.3 of the standard one, and the requests add a little.
    let side = |price| Side { price, objects: Objects { count: 20_000, ..CHECKPOINT } };
    let change = Change {
        home: Some(standard),
        old: side(standard),
        age: SignedDuration::ZERO,
        new: vec![side(cool)],
        stay: Some(stay),
    };
    let worth = change.worth(hour(0));
    assert_eq!([worth.fees, worth.saving_per_month].map(cents), ["5.08", "4.11"]);
    assert_eq!(worth.break_even.unwrap().strftime("%F").to_string(), "2026-04-18");
}
