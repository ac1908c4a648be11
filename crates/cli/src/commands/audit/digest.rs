//! What of an audit is shown to a person, in the terminal or on a page.

use std::cmp::Reverse;

use tender_audit::{AGES, Declined, Finding, FindingEntry, Sum, Survey, Waste};
use tender_cost::Money;
use tender_layouts::Condition;
use tender_pool::show_path;

use super::{AuditResult, wording};
use crate::terminal::{TextTable, units};

/// All of the bytes, divided in one way.
pub(super) struct Breakdown {
    pub(super) heading: &'static str,
    pub(super) rows: Vec<(String, Sum)>,
}

pub(super) fn monthly(sum: &Sum) -> String {
    sum.known_per_month().map_or("unknown".into(), units::money)
}

/// A path to show, relative to the source if there is only one.
fn shown(survey: &Survey, path: &[u8]) -> String {
    let below = path
        .strip_prefix(&survey.tree.full_folder(0)[..])
        .filter(|below| survey.sources.len() == 1 && !below.is_empty());
    String::from_utf8_lossy(below.unwrap_or(path)).into()
}

pub(super) fn summary(
    AuditResult { survey, totals, findings, estimate, .. }: &AuditResult<'_>,
) -> Vec<String> {
    let (all, waste) = (&totals.all, findings.sum());
    let cost = match all.known_per_month().map(units::money) {
        None => "has no known price".into(),
        Some(usd) if all.unpriced_bytes > 0 => format!(
            "costs {usd} a month, and {} of it has no known price",
            units::bytes(all.unpriced_bytes)
        ),
        Some(usd) if survey.has_assumed_price() => {
            format!("costs {usd} a month, at an assumed price")
        }
        Some(usd) => format!("costs {usd} a month"),
    };
    let conditions = || survey.items.iter().filter_map(|item| Some(&item.checkpoint()?.condition));
    let counts = [
        ("whole", conditions().filter(|own| **own == Condition::Whole).count()),
        ("unfinished", conditions().filter(|own| matches!(own, Condition::Torn(_))).count()),
        (
            "not known to be whole",
            conditions().filter(|own| matches!(own, Condition::Unknown(_))).count(),
        ),
    ];
    let counts = Vec::from_iter(
        counts
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(word, count)| format!("{count} {word}")),
    );
    let share = waste
        .per_month
        .share_of(all.per_month)
        .map(|share| format!(" ({})", units::percent(share)));
    let of = |waste| {
        findings.found.iter().filter(move |own| own.waste == waste).flat_map(|own| &own.entries)
    };
    let [cold, packed] = [Waste::Cold, Waste::SmallObjects]
        .map(|waste| of(waste).map(|entry| entry.sum.bytes).sum::<u64>());
    let unsettled: u64 = of(Waste::Torn)
        .filter(|entry| entry.to_delete.is_empty())
        .map(|entry| entry.sum.bytes)
        .sum();
    let ways = [
        ("deleting", waste.bytes - cold - packed - unsettled),
        ("moving", cold),
        ("packing", packed),
    ]
    .into_iter();
    let ways = ways
        .filter(|(_, bytes)| *bytes > 0)
        .map(|(way, bytes)| format!("{way} {}", units::bytes(bytes)));
    let ways = units::capitalised(&Vec::from_iter(ways).join(" and "));
    let unsure: Sum = findings.unsure.iter().map(|entry| entry.sum).sum();
    let provisioned =
        survey.provisioned().map(|(_, is_known)| is_known).max().filter(|_| waste.bytes > 0);
    let lines = [
        Some(format!("{} in {} {cost}.", units::bytes(all.bytes), units::count(all.files, "file"))),
        survey.holes.as_ref().map(|note| units::capitalised(note) + "."),
        (totals.live.bytes < all.bytes).then(|| {
            format!(
                "Of that, {} and {} a month are what a plain listing shows.",
                units::bytes(totals.live.bytes),
                monthly(&totals.live)
            )
        }),
        (!counts.is_empty()).then(|| {
            format!(
                "It has {} in {}: {}.",
                units::count(conditions().count(), "checkpoint"),
                units::count(totals.runs.len(), "run"),
                counts.join(", ")
            )
        }),
        Some(if !ways.is_empty() {
            format!("{ways} would save {} a month{}.", monthly(&waste), share.unwrap_or_default())
        } else if survey.notes.is_empty() && unsure.bytes == 0 {
            "No waste was found.".into()
        } else {
            "No waste was found in what could be seen. The notes say what could not.".into()
        }),
        provisioned.map(|is_known| {
            let start = if is_known { "This file system is provisioned:" } else { "If this is a provisioned file system such as Lustre," };
            format!("{start} you pay for its size, so freeing space saves nothing until it is shrunk.")
        }),
        (unsure.bytes > 0).then(|| {
            format!("Deleting {} of old checkpoints ({} a month) is not counted, since one of them may be the best.", units::bytes(unsure.bytes), monthly(&unsure))
        }),
        Some(match estimate {
            Ok(own) => format!(
                "In a pool, its {} of runs, models and datasets would take about {} ({} to {}), with nothing deleted.",
                units::bytes(own.bytes),
                units::bytes(own.pool_bytes),
                units::bytes(own.low),
                units::bytes(own.high)
            ),
            Err(reason) => format!("Its size in a pool is unknown: {reason}."),
        }),
        (survey.bytes_read() > 0).then(|| {
            format!("The audit read {} of headers and samples.", units::bytes(survey.bytes_read()))
        }),
    ];
    lines.into_iter().flatten().collect()
}

pub(super) fn fees(finding: &Finding) -> String {
    let fees = Some(finding.fees).filter(|fees| *fees > Money::ZERO).map(units::money);
    fees.map(|fees| format!(", for a one-time fee of {fees}")).unwrap_or_default()
}

pub(super) fn entries(survey: &Survey, entries: &[FindingEntry], top: usize) -> Vec<String> {
    let lines = entries.iter().take(top).map(|entry| {
        let copy =
            entry.copy_of.as_ref().map(|kept| format!("a copy of {}, ", shown(survey, kept)));
        let (size, path) = (units::bytes(entry.sum.bytes), shown(survey, &entry.path));
        format!("{size:>9}  {path}: {}{}", copy.unwrap_or_default(), entry.reason)
    });
    let more =
        (entries.len() > top).then(|| format!("{:>9}  and {} more", "", entries.len() - top));
    lines.chain(more).map(|line| show_path(line.as_bytes())).collect()
}

pub(super) fn of_declined(survey: &Survey, declined: &[Declined], top: usize) -> TextTable {
    let mut table = TextTable::new([
        "COLD, AND NOT WORTH MOVING",
        ">SIZE",
        ">FILES",
        "TO",
        ">FEES",
        "BREAKS EVEN",
    ]);
    for one in declined.iter().take(top) {
        let date = one.break_even.map_or("never".into(), units::date);
        table.row([
            shown(survey, &one.path),
            units::bytes(one.bytes),
            one.files.to_string(),
            one.to.clone(),
            units::money(one.fees),
            date,
        ]);
    }
    if declined.len() > top {
        table.row([format!("and {} more", declined.len() - top)]);
    }
    table
}

pub(super) fn breakdowns(
    AuditResult { survey, totals, folders, .. }: &AuditResult<'_>,
    top: usize,
) -> Vec<Breakdown> {
    let tier = |tier: &tender_audit::PricedClass| {
        let price = tier.price.as_ref().map_or("no known price", |price| &price.title);
        let class = if tier.name.is_empty() { String::new() } else { format!(" {}", tier.name) };
        format!("{}{class}, at {price}", survey.sources[tier.source].label())
    };
    let named = |name: &str| if name.is_empty() { "unknown".into() } else { name.to_owned() };
    let ages = AGES.iter().map(|(label, _)| *label).chain(["unknown"]);
    let kinds = totals.kinds.iter().map(|(kind, sum)| (wording::of_kind(*kind).1.into(), *sum));
    let runs =
        totals.runs.iter().map(|(run, sum)| (shown(survey, &survey.tree.shown_folder(*run)), *sum));
    let has_owners = totals.owners.iter().any(|(name, _)| !name.is_empty());
    let owners = totals.owners.iter().filter(|_| has_owners).map(|(name, sum)| (named(name), *sum));
    let tiers = survey.tiers.iter().map(tier).zip(totals.tiers.iter().copied());
    let folders = folders.iter().map(|(folder, is_own_only, sum)| {
        let path = shown(survey, &survey.tree.shown_folder(*folder));
        (if *is_own_only { format!("{path} (its own files)") } else { path }, *sum)
    });
    let all = [
        Breakdown::of("Folder", folders, Some(top.saturating_mul(2))),
        Breakdown::of("Kind", kinds, Some(usize::MAX)),
        Breakdown::of("Run", runs, Some(top)),
        Breakdown::of("Owner", owners, Some(top)),
        Breakdown::of("Written", ages.map(String::from).zip(totals.ages), None),
        Breakdown::of("Tier", tiers, Some(usize::MAX)),
    ];
    all.into_iter().filter(|one| !one.rows.is_empty()).collect()
}

impl Breakdown {
    /// Builds a breakdown. With `top`, the most expensive rows come first and the rest are one row.
    fn of(
        heading: &'static str,
        rows: impl Iterator<Item = (String, Sum)>,
        top: Option<usize>,
    ) -> Self {
        let mut rows = Vec::from_iter(rows.filter(|(_, sum)| sum.files > 0 || sum.bytes > 0));
        if let Some(top) = top {
            rows.sort_by_key(|(_, sum)| Reverse((sum.per_month, sum.bytes)));
            if rows.len() > top.saturating_add(1) {
                let rest = rows.split_off(top);
                rows.push((
                    format!("{} more", rest.len()),
                    rest.into_iter().map(|(_, sum)| sum).sum(),
                ));
            }
        }
        Self { heading, rows }
    }
}

pub(super) fn notes(report: &AuditResult<'_>, top: usize) -> Vec<String> {
    let mut notes = Vec::from_iter(report.notes().map(|note| show_path(note.as_bytes())));
    let most = top.max(5).saturating_mul(4);
    if notes.len() > most {
        let more = notes.split_off(most).len();
        notes.push(format!("{more} more notes are in `tender audit --json`"));
    }
    notes
}
