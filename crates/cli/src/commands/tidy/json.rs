//! A tidy's plan, as JSON.

use serde_json::{Value, json};
use tender_lifecycle::{Action, Figures, TidyPlan};

pub(super) fn plan(plan: &TidyPlan) -> Value {
    let lease = |stale: &tender_lifecycle::Stale| json!({"purpose": stale.lease.purpose, "owner": stale.lease.owner, "last_seen": stale.last_seen});
    let base = |base: &tender_lifecycle::HeldBase| {
        let dependants = Vec::from_iter(base.dependants.iter().map(ToString::to_string));
        json!({"ref": base.version.to_string(), "bytes": base.bytes, "dependants": dependants})
    };
    let actions = |is_declined| {
        let chosen =
            plan.actions.iter().filter(|action| action.heading.declined.is_some() == is_declined);
        Vec::from_iter(chosen.map(|action| with_figures(self::action(action), &action.figures)))
    };
    let garbage = || plan.surveys.values().map(|survey| survey.garbage);
    let (unfinished, thawed) = plan.leftovers();
    let plan_json = json!({
        "actions": actions(false),
        "declined": actions(true),
        "kept_whole": kept_whole(plan),
        "held_bases": Vec::from_iter(plan.bases.iter().map(base)),
        "doubts": plan.doubts,
        "close": Vec::from_iter(plan.close.iter().map(lease)),
        "expire": Vec::from_iter(plan.expire.iter().map(|held| held.version.to_string())),
        "release": {"packs": plan.released.packs, "bytes": plan.released.freed_bytes},
        "compact": {"packs": plan.compacted.packs, "bytes": plan.compacted.freed_bytes},
        "sweep": {"objects": garbage().map(|(count, _)| count).sum::<u64>(), "bytes": garbage().map(|(_, bytes)| bytes).sum::<u64>()},
        "add_parity": {"packs": plan.without_parity.0, "bytes": plan.without_parity.1},
        "unfinished_uploads": unfinished,
        "thawed_packs": thawed,
        "prices": Vec::from_iter(plan.terms.tariff.tiers().iter().map(tender_client::bills::tier_json)),
    });
    with_figures(plan_json, &plan.total())
}

pub(in crate::commands) fn kept_whole(plan: &TidyPlan) -> Vec<Value> {
    plan.kept_whole
        .iter()
        .map(|(version, reason)| json!({"ref": version.to_string(), "reason": reason}))
        .collect()
}

pub(in crate::commands) fn action(Action { heading, numbers, .. }: &Action) -> Value {
    let refs = heading
        .name
        .iter()
        .flat_map(|name| numbers.iter().map(move |number| format!("{name}@{number}")));
    let mut action = json!({"action": heading.verb.as_str(), "refs": Vec::from_iter(refs), "rule": *heading.rule, "to": heading.to});
    heading.declined.iter().for_each(|&reason| action["reason"] = reason.into());
    action
}

fn with_figures(mut object: Value, figures: &Figures) -> Value {
    object["freed_bytes"] = figures.freed_bytes.into();
    object["freed_later_bytes"] = figures.freed_later_bytes.into();
    object["kept_by_bucket_bytes"] = figures.kept_bytes.into();
    object["copied_bytes"] = figures.copied_bytes.into();
    object["moved_bytes"] = figures.moved_bytes.into();
    object["fees_usd"] = figures.fees.as_f64().into();
    object["saving_usd_per_month"] = figures.saving_per_month.as_f64().into();
    object["break_even"] = figures.break_even.map(|time| time.strftime("%F").to_string()).into();
    object["basis"] = "estimated".into();
    object
}
