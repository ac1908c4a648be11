//! A tidy's plan, as text for people.

use std::collections::BTreeMap;
use std::fmt::Write;

use rust_decimal::Decimal;
use tender_lifecycle::{Action, Figures, TidyPlan, Verb};
use tender_pool::{first_few, show_path};

use crate::commands::prices;
use crate::terminal::TextTable;
use crate::terminal::units::{self, count};

/// A list of versions is cut short after this many.
const NAMED_MAX: usize = 3;

pub(super) fn plan(plan: &TidyPlan) -> String {
    let mut table = TextTable::new([
        "ACTION",
        "WHAT",
        "RULE",
        ">FREES",
        ">FEES",
        ">SAVES A MONTH",
        "BREAKS EVEN",
    ]);
    let (declined, due): (Vec<_>, Vec<_>) =
        plan.actions.iter().partition(|action| action.heading.declined.is_some());
    for action in &due {
        let Figures { fees, saving_per_month, break_even, .. } = action.figures;
        let [frees, fees, saving] =
            [frees(&action.figures), units::usd(fees), units::usd(saving_per_month)];
        let break_even = break_even.map(units::date).unwrap_or_default();
        table.row([
            action.heading.verb.as_str().into(),
            what(action),
            action.heading.rule.to_string(),
            frees,
            fees,
            saving,
            break_even,
        ]);
    }
    let mut text = if due.is_empty() { String::new() } else { table.to_string() };
    for line in chores(plan)
        .into_iter()
        .chain(declined.iter().map(|action| refusal(action)))
        .chain(remarks(plan))
    {
        let _ = writeln!(text, "{}", show_path(line.as_bytes()));
    }
    let used = plan.terms.tariff.tiers().iter().enumerate().filter(|(rank, _)| {
        plan.actions.iter().any(|action| action.figures.tiers.contains_key(rank))
    });
    text + &prices::footnotes(used.map(|(_, priced)| priced))
}

/// A tidy's total, in words. `done` is the bytes that were freed, if the plan was carried out.
pub(super) fn total(total: &Figures, done: Option<u64>) -> String {
    let (is_done, freed_now) =
        (done.is_some(), done.and_then(|bytes| bytes.try_into().ok()).unwrap_or(total.freed_bytes));
    let later = match total.freed_later_bytes {
        0 => String::new(),
        bytes => format!(" now and {} as the trash expires", units::signed_bytes(bytes)),
    };
    let moved = match total.moved_bytes {
        0 => String::new(),
        bytes => {
            format!(", and {} {}", if is_done { "moved" } else { "move" }, units::bytes(bytes))
        }
    };
    let way = if total.saving_per_month < Decimal::ZERO { "costs" } else { "saves" };
    let (monthly, fees) = (units::usd(total.saving_per_month.abs()), units::usd(total.fees));
    let (verb, freed) =
        (if is_done { "freed" } else { "this would free" }, units::signed_bytes(freed_now.max(0)));
    let kept = match total.kept_bytes {
        ..=0 => String::new(),
        bytes => format!(
            " The bucket's versioning or soft delete still holds {}, which is billed.",
            units::signed_bytes(bytes)
        ),
    };
    format!(
        "{verb} {freed}{later}{moved}.{kept} That {way} {monthly} a month, for {fees} in fees (estimated)"
    )
}

fn frees(figures: &Figures) -> String {
    let all = units::signed_bytes(figures.freed_bytes.saturating_add(figures.freed_later_bytes));
    if figures.freed_later_bytes > 0 { format!("{all} later") } else { all }
}

fn what(action: &Action) -> String {
    let Figures { packs, copied_bytes, .. } = action.figures;
    match (action.heading.verb, &action.heading.to) {
        (_, Some(tier)) => {
            format!("{} to {tier}, copying {}", action.refs(), units::bytes(copied_bytes))
        }
        (Verb::Release, _) => count(packs, "pack"),
        (Verb::Compact, _) => {
            format!("{}, copying {}", count(packs, "pack"), units::bytes(copied_bytes))
        }
        (Verb::Sweep, _) => count(packs, "object"),
        _ => action.refs(),
    }
}

fn refusal(action: &Action) -> String {
    let Figures { fees, saving_per_month, break_even, .. } = action.figures;
    let (verb, reason) =
        (action.heading.verb.as_str(), action.heading.declined.unwrap_or_default());
    let refusal = format!("declined to {verb} {}: {reason}", what(action));
    if saving_per_month <= Decimal::ZERO {
        return format!("{refusal}. It would cost {} and save nothing", units::usd(fees));
    }
    format!(
        "{refusal}. It would cost {} and save {} a month, breaking even {}",
        units::usd(fees),
        units::usd(saving_per_month),
        break_even.map_or("never".into(), |time| format!("on {}", units::date(time))),
    )
}

fn chores(plan: &TidyPlan) -> Vec<String> {
    let leases = plan.close.iter().map(|stale| {
        format!(
            "close the lease of `{}` by {}, silent since {}",
            stale.lease.purpose,
            stale.lease.owner,
            units::time(stale.last_seen)
        )
    });
    let ((uploads, thawed), (packs, bytes)) = (plan.leftovers(), plan.without_parity);
    let others = [(uploads, "abandon", "unfinished upload"), (thawed, "delete", "thawed pack")];
    leases
        .chain(
            others
                .iter()
                .filter(|(number, ..)| *number > 0)
                .map(|(number, verb, noun)| format!("{verb} {}", count(*number, noun))),
        )
        .chain((packs > 0).then(|| {
            format!("add parity to {}, reading {}", count(packs, "pack"), units::bytes(bytes))
        }))
        .collect()
}

/// What the rules ask for and will not get.
pub(in crate::commands) fn remarks(plan: &TidyPlan) -> Vec<String> {
    let mut whole = BTreeMap::<_, Vec<_>>::new();
    plan.kept_whole.iter().for_each(|(version, reason)| {
        whole.entry((&version.name, reason)).or_default().push(&**version)
    });
    let whole = whole.into_iter().map(|((_, reason), versions)| {
        format!("kept whole: {}, because {reason}", first_few(NAMED_MAX, &versions))
    });
    let bases = plan.bases.iter().map(|base| {
        let dependants = Vec::from_iter(base.dependants.iter().map(|version| &**version));
        format!(
            "{} of {} cannot be freed: it is the base of {}",
            units::bytes(base.bytes),
            base.version,
            first_few(NAMED_MAX, &dependants)
        )
    });
    whole.chain(bases).chain(plan.doubts.iter().cloned()).collect()
}
