//! Minimums, allowances, discounts and budgets' forecasts.

use std::collections::BTreeMap;

use tender_cost::*;
use tender_policy::Settings;

use crate::scene::*;

/// What some terabytes cost through a number of April's days, at $10 each a month.
fn cost(terms: &str, terabytes: u64, days: Millis) -> String {
    let mut scene = Scene::new(&format!(
        "tier.home.price = 'ours'\n[price.ours]\nstorage = 10\nunit = 'TB'\n{terms}"
    ));
    scene.hold(Stuff::Dataset, None, 0, terabytes * TB, APRIL, None);
    dollars(scene.at(APRIL + days * DAY).statement(ALWAYS, &[GroupBy::Run], None).total.usd)
}

#[test]
fn a_price_has_its_minimum_its_allowance_and_its_discount() {
    assert_eq!(cost("minimum_per_month = '5 TB'", 2, 30), "50.00");
    assert_eq!(cost("minimum_per_month = 50", 2, 15), "25.00");
    assert_eq!(cost("minimum_per_month = 50", 6, 15), "30.00");
    assert_eq!(cost("free = '3 TB'", 2, 30), "0.00");
    assert_eq!(cost("free = '3 TB'", 5, 15), "10.00");
    assert_eq!(cost("discount = '25%'", 2, 30), "15.00");
}

#[test]
fn a_class_beside_a_home_at_another_seller_has_that_sellers_price() {
    let text = "tier.home.price = 'r2-standard'\ntier.cool.url = 's3://b'";
    let title = |site| {
        let sites = BTreeMap::from([(
            "cool".to_owned(),
            TierFacts { price_name: Some("s3-standard-ia"), class: "STANDARD_IA", ..site },
        )]);
        Tariff::of(&Settings::parse(text).unwrap(), TierFacts::default(), &sites)
            .unwrap()
            .get("cool")
            .price
            .title
            .clone()
    };
    assert!(
        title(TierFacts { is_beside_home: true, ..TierFacts::default() }).contains("R2 Infrequent")
    );
    assert!(
        title(TierFacts { seller: Some("cloudflare"), ..TierFacts::default() })
            .contains("R2 Infrequent")
    );
    assert!(title(TierFacts::default()).starts_with("S3"));
}

#[test]
fn an_empty_cold_tier_makes_no_premium() {
    let mut scene = Scene::new(
        "tier.home.usd_per_tb_month = 100\ntier.cool = { url = '/c', usd_per_tb_month = 8 }",
    );
    scene.hold(Stuff::Dataset, None, 0, TB, APRIL, None);
    let premium = |scene: &Scene| {
        let rows = scene.at(APRIL + 30 * DAY).statement(ALWAYS, &[GroupBy::Component], None).rows;
        rows.iter()
            .find(|row| row.labels[0].as_deref() == Some("fast_tier_premium"))
            .map(|row| dollars(row.usd))
    };
    assert_eq!(premium(&scene), None);
    scene.hold(Stuff::Dataset, None, 1, TB, APRIL, None);
    assert_eq!(premium(&scene).as_deref(), Some("92.00"));
}

#[test]
fn the_forecast_goes_on_as_the_last_two_weeks_did() {
    let forecast = |growth: u64| {
        let mut scene = Scene::new("tier.home.usd_per_tb_month = 30");
        scene.hold(Stuff::Dataset, None, 0, 10 * TB, APRIL, None);
        for hour in 0..30 * 24 {
            scene.hold(
                Stuff::Dataset,
                None,
                0,
                growth * TB / 24,
                APRIL + hour * HOUR + HOUR / 2,
                None,
            );
        }
        scene.usage.holdings.retain(|held| held.from < APRIL + 20 * DAY);
        let spending = scene.at(APRIL + 20 * DAY).spending("2026-04".parse().unwrap())[&None];
        [spending.spent, spending.forecast, spending.per_month].map(|usd| usd.as_f64().round())
    };
    // A terabyte costs $1 a day, and one more each day adds half the square of the days.
    assert_eq!(forecast(0), [200.0, 300.0, 300.0]);
    assert_eq!(forecast(1), [400.0, 750.0, 900.0]);
}

#[test]
fn a_pool_that_grows_within_its_minimum_is_forecast_at_the_minimum() {
    let price = "[price.ours]\nstorage = 10\nunit = 'TB'\nminimum_per_month = 60";
    let mut scene =
        Scene::new(&format!("tier.home = {{ price = 'ours', staff_per_month = 30 }}\n{price}"));
    scene.hold(Stuff::Dataset, None, 0, TB, APRIL, None);
    scene.hold(Stuff::Dataset, None, 0, 4 * TB, APRIL + 9 * DAY, None);
    let spending = scene.at(APRIL + 10 * DAY).spending("2026-04".parse().unwrap())[&None];
    assert_eq!(
        [spending.spent, spending.forecast, spending.per_month].map(dollars),
        ["30.00", "90.00", "90.00"]
    );
}
