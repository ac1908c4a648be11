//! The price book: each provider's own units, months and minimums, and a team's changes.

#![allow(clippy::unwrap_used)]

use jiff::{SignedDuration, Timestamp};
use tender_cost::{Book, Change, Decimal, Objects, Price, Side};
use tender_policy::Settings;

const THOUSAND_GIB: Objects = Objects { count: 1, bytes: 1000 << 30 };

fn price(settings: &str, name: &str) -> Price {
    Book::of(&Settings::parse(settings).unwrap()).unwrap().get(name).unwrap().clone()
}

fn day(date: &str) -> Timestamp {
    format!("2026-{date}T00:00Z").parse().unwrap()
}

fn shown(usd: Decimal) -> String {
    usd.round_dp(4).normalize().to_string()
}

#[test]
fn each_provider_has_its_own_month_and_gigabyte() {
    let held =
        |name, from, until| shown(price("", name).of_holding(THOUSAND_GIB, day(from), day(until)));
    assert_eq!(held("s3-standard", "02-01", "03-01"), "23");
    assert_eq!(held("s3-standard", "02-15", "04-01"), "34.5");
    assert_eq!(held("s3-standard", "04-22", "04-01"), "0");
    // 672 hours of 730, and 28 days of 30 for 1.0737 TB.
    assert_eq!(held("gcs-standard", "02-01", "03-01"), "18.411");
    assert_eq!(held("b2", "02-01", "03-01"), "6.965");
}

#[test]
fn small_objects_pay_the_minimum_size_or_the_overhead() {
    let small = Objects { count: 1 << 20, bytes: 1 << 30 };
    // 128 GiB at 0.0125; and 33 GiB at 0.0036 with 8 at 0.023.
    assert_eq!(
        ["s3-standard-ia", "s3-glacier"].map(|name| shown(price("", name).per_month(small))),
        ["1.6", "0.3028"]
    );
}

#[test]
fn a_saving_is_valued_at_the_volume_step_that_it_comes_off() {
    let at =
        |tib: u64| shown(price("", "s3-standard").at_volume(tib << 40).per_month(THOUSAND_GIB));
    assert_eq!([50, 51, 501].map(at), ["23", "22", "21"]);
}

#[test]
fn a_thaw_is_its_retrieval_its_requests_and_its_readable_copy() {
    let (deep, packs) = (price("", "s3-deep-archive"), Objects { count: 50_000, ..THOUSAND_GIB });
    let thaw = deep.of_thaw(packs, "bulk", 3, day("04-01")).unwrap();
    assert_eq!((shown(thaw.usd), thaw.takes.as_hours()), ("6.05".into(), 48));
    assert_eq!(deep.of_thaw(packs, "expedited", 3, day("04-01")), None);
}

#[test]
fn a_move_pays_for_leaving_early_and_for_leaving_the_provider() {
    let (standard, cool, own) =
        (price("", "s3-standard"), price("", "s3-standard-ia"), Price::flat("", 0.into(), 1 << 30));
    let side = |price| Side { price, objects: THOUSAND_GIB };
    let worth = |to| {
        let change = Change {
            home: Some(&standard),
            old: side(&cool),
            age: SignedDuration::from_hours(240),
            new: vec![side(to)],
            stay: None,
        };
        let worth = change.worth(day("04-01"));
        (
            worth.fees.round_dp(2).to_string(),
            worth.break_even.map(|time| time.strftime("%F").to_string()),
        )
    };
    // Twenty days at 12.50 a month and 10 of retrieval; then 90 of egress, repaid in 8.67 months.
    assert_eq!(worth(&standard), ("18.33".into(), None));
    assert_eq!(worth(&own), ("108.33".into(), Some("2026-12-17".into())));
}

#[test]
fn the_settings_change_a_price_or_add_one() {
    let settings = r#"
        price.s3-standard.storage = 0.018
        price.ours = { like = "azure-archive", storage = "$0.001", as_of = 2026-12-01 }
        price.checked = { like = "ours", unverified = "" }
        price.smr = { storage = 8, unit = "TB", month = "730h" }
    "#;
    assert_eq!(
        shown(price(settings, "s3-standard").at_volume(u64::MAX).per_month(THOUSAND_GIB)),
        "18"
    );
    assert_eq!(
        price(settings, "ours").to_string(),
        "ours (prices of 2026-12-01; unverified: every price)"
    );
    assert_eq!(price(settings, "checked").to_string(), "checked (prices of 2026-12-01)");
    assert_eq!(price(settings, "ours").minimum_duration.as_hours(), 180 * 24);
    assert_eq!(shown(price(settings, "smr").per_tb_month()), "8");
}

#[test]
fn every_listed_price_has_a_date() {
    assert!(Book::of(&Settings::default()).unwrap().0.values().all(|price| price.as_of.is_some()));
}
