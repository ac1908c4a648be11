//! A scene as a pool's settings: to price it, and to carry it out.

use tender_policy::{HOME, Invalid, Settings, as_pattern, show_duration};
use toml::{Table, Value};

use crate::scene::{Cost, PlannedTier, Scene};
use crate::{UNNAMED, whole};

/// How much of a self-hosted tier's price is counted.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Extras {
    None,
    Redundancy,
    All,
}

fn table<const N: usize>(fields: [(&str, Option<Value>); N]) -> Table {
    fields.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}

fn decimal(value: f64) -> Value {
    ((value * 1e7).round() / 1e7).into()
}

fn priced(tier: &PlannedTier, extras: Extras) -> Table {
    let (name, usd) = match &tier.cost {
        Cost::Listed { name, .. } => (Some(name.as_str().into()), None),
        Cost::PerTb(usd) => (None, Some(decimal(*usd))),
    };
    table([
        ("price", name),
        ("usd_per_tb_month", usd),
        (
            "redundancy",
            (tier.redundancy > 1.0 && extras > Extras::None).then(|| decimal(tier.redundancy)),
        ),
        (
            "licence_per_tb_month",
            (tier.licence > 0.0 && extras == Extras::All).then(|| decimal(tier.licence)),
        ),
        ("staff_per_month", (tier.staff > 0.0).then(|| decimal(tier.staff))),
    ])
}

pub(crate) fn to_price(scene: &Scene, extras: Extras) -> String {
    let tier = |tier: &PlannedTier| {
        let mut fields = priced(tier, extras);
        fields.extend(table([("url", (tier.name != HOME).then(|| "/".into()))]));
        (tier.name.clone(), fields.into())
    };
    let compute = table([("provider", scene.job.provider.clone().map(Into::into))]);
    let tiers = Table::from_iter(scene.tiers.iter().map(tier));
    table([("tier", Some(tiers.into())), ("compute", Some(compute.into()))]).to_string()
}

pub(crate) fn to_apply(scene: &Scene) -> Result<String, Invalid> {
    let mut tiers = Table::new();
    for tier in
        scene.tiers.iter().filter(|tier| !matches!(tier.cost, Cost::Listed { is_given: false, .. }))
    {
        let mut fields = priced(tier, Extras::All);
        if tier.name != HOME {
            let url = tier.url.clone().ok_or_else(|| {
                Invalid(format!("settings need tier.{}.url, the tier's place", tier.name))
            })?;
            fields.extend(table([
                ("url", Some(url.into())),
                ("class", tier.class.clone().map(Into::into)),
            ]));
        }
        tiers.insert(tier.name.clone(), fields.into());
    }
    let moved = |tier: usize, condition: (&str, Option<Value>)| {
        (tier > 0).then(|| {
            Value::from(table([("to", Some(scene.tiers[tier].name.as_str().into())), condition]))
        })
    };
    let at_once = |tier| moved(tier, ("after", Some("0s".into())));
    let mut rules = Vec::<Value>::new();
    if let Some(saving) = scene.saving.as_ref().filter(|_| scene.job.is_training) {
        let fault =
            "settings need run.name, since a rule with no name would prune every run in the pool";
        let name = as_pattern(scene.job.name.as_deref().ok_or(Invalid(fault.into()))?);
        let after = saving.tier_after.and_then(|tier| moved(tier, ("finished", Some(true.into()))));
        let moves = Vec::from_iter(at_once(saving.tier).into_iter().chain(after));
        let rule =
            |keep: &Option<tender_policy::Keep>| keep.as_ref().map(|keep| keep.to_string().into());
        rules.push(Value::Table(table([
            ("name", Some(if scene.job.sweep > 1.0 { name + "*" } else { name }.into())),
            ("kind", Some("checkpoint".into())),
            ("keep", rule(&saving.retention.keep)),
            ("keep_optimizer", rule(&saving.retention.keep_optimizer)),
            ("move", (!moves.is_empty()).then(|| moves.into())),
        ])));
    }
    for item in scene.items.iter().filter(|item| item.tier > 0) {
        let (name, kind) = (as_pattern(&item.name), item.stuff.as_str());
        let chosen = if item.name == UNNAMED {
            ("kind", Some(kind.into()))
        } else {
            ("name", Some(name.into()))
        };
        let rule = Value::Table(table([chosen, ("move", at_once(item.tier))]));
        rules.extend((!rules.contains(&rule)).then_some(rule));
    }
    let hourly = scene
        .job
        .gpus
        .as_ref()
        .filter(|gpus| gpus.is_price_given)
        .map(|gpus| table([(gpus.model.as_str(), Some(decimal(gpus.usd_per_hour)))]).into());
    let trash = show_duration(jiff::SignedDuration::from_secs(whole(scene.trash) as i64));
    let filled = |table: Table| (!table.is_empty()).then(|| table.into());
    let text = table([
        ("trash", filled(table([("keep_pruned", scene.job.is_training.then(|| trash.into()))]))),
        ("rule", (!rules.is_empty()).then(|| rules.into())),
        ("tier", filled(tiers)),
        (
            "compute",
            filled(table([
                ("provider", scene.job.provider.clone().map(Into::into)),
                ("usd_per_hour", hourly),
            ])),
        ),
    ])
    .to_string();
    Settings::parse(&text)?;
    Ok(format!(
        "# Applying this replaces all of a pool's settings. To keep those, add it to `tender settings show`.\n\n{text}"
    ))
}
