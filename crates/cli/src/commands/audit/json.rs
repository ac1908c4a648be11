//! An audit, for a program.

use jiff::Timestamp;
use serde_json::{Value, json};
use tender_audit::{
    AGES, Declined, FileGroup, Finding, FindingEntry, PricedClass, SourceKind, Sum, Survey,
};
use tender_cost::Money;
use tender_layouts::Condition;

use super::{AuditResult, wording};
use crate::terminal::with_path;

pub(super) fn of(report: &AuditResult<'_>) -> Value {
    let AuditResult { survey, totals, findings, estimate, folders } = report;
    let tree = &survey.tree;
    let source = |source: &tender_audit::AuditedSource| {
        let format = match source.format {
            SourceKind::Folder => "folder",
            SourceKind::Bucket => "bucket",
            SourceKind::Listing => "listing",
        };
        json!({"source": source.label(), "format": format})
    };
    let tier = |(tier, sum): (&PricedClass, &Sum)| {
        let basis = match &tier.price {
            None => "unknown",
            Some(_) if tier.is_assumed => "estimated",
            Some(_) => "measured",
        };
        let class = Some(&tier.name).filter(|name| !name.is_empty());
        let price = tier.price.as_ref().map(ToString::to_string);
        with_sum(
            json!({"source": survey.sources[tier.source].label(), "class": class, "price": price, "basis": basis}),
            sum,
        )
    };
    let item = |item: &FileGroup| {
        Some(with_path(
            of_files(survey, item, json!({"kind": wording::of_item(&item.what)?})),
            "path",
            &item.path(tree),
        ))
    };
    let age = |(at, sum): (usize, &Sum)| {
        let from = AGES.get(at).map(|_| at.checked_sub(1).map_or(0, |before| AGES[before].1));
        let under = AGES.get(at).map(|(_, days)| *days).filter(|days| *days < i64::MAX);
        with_sum(json!({"from_days": from, "under_days": under}), sum)
    };
    let is_assumed = survey.has_assumed_price();
    json!({
        "total_bytes": totals.all.bytes,
        "live_bytes": totals.live.bytes,
        "unpriced_bytes": totals.all.unpriced_bytes,
        "files": totals.all.files,
        "usd_per_month": usd(&totals.all),
        "live_usd_per_month": usd(&totals.live),
        "avoidable_usd_per_month": findings.sum().per_month.as_f64(),
        "read_bytes": survey.bytes_read(),
        "sources": Value::from_iter(survey.sources.iter().map(source)),
        "findings": Value::from_iter(findings.found.iter().map(|finding| of_finding(finding, is_assumed))),
        "unsure": Value::from_iter(findings.unsure.iter().map(|entry| with_path(with_sum(json!({"reason": entry.reason}), &entry.sum), "path", &entry.path))),
        "folders": Value::from_iter(folders.iter().map(|(folder, is_own_only, sum)| with_path(with_sum(json!({"own_files_only": is_own_only}), sum), "path", &tree.shown_folder(*folder)))),
        "declined": Value::from_iter(findings.declined.iter().map(of_declined)),
        "pool_estimate": match estimate {
            Ok(estimate) => json!({
                "basis": "estimated",
                "source_bytes": estimate.bytes,
                "bytes": estimate.pool_bytes,
                "low_bytes": estimate.low,
                "high_bytes": estimate.high,
                "samples": estimate.samples,
            }),
            Err(reason) => json!({"basis": "unknown", "bytes": null, "reason": reason}),
        },
        "kinds": Value::from_iter(totals.kinds.iter().map(|(kind, sum)| with_sum(json!({"kind": wording::of_kind(*kind).0}), sum))),
        "tiers": Value::from_iter(survey.tiers.iter().zip(&totals.tiers).map(tier)),
        "runs": Value::from_iter(totals.runs.iter().map(|(run, sum)| with_path(with_sum(json!({}), sum), "path", &tree.shown_folder(*run)))),
        "owners": Value::from_iter(totals.owners.iter().map(|(name, sum)| with_sum(json!({"owner": Some(name).filter(|name| !name.is_empty())}), sum))),
        "ages": Value::from_iter(totals.ages.iter().enumerate().map(age)),
        "checkpoints": Value::from_iter(survey.items.iter().filter_map(|item| of_checkpoint(survey, item))),
        "items": Value::from_iter(survey.items.iter().filter_map(item)),
        "notes": Value::from_iter(report.notes()),
    })
}

fn usd(sum: &Sum) -> Option<f64> {
    sum.known_per_month().map(Money::as_f64)
}

fn with_sum(mut object: Value, sum: &Sum) -> Value {
    (object["bytes"], object["files"]) = (sum.bytes.into(), sum.files.into());
    object["usd_per_month"] = usd(sum).into();
    object
}

fn of_files(survey: &Survey, item: &FileGroup, mut object: Value) -> Value {
    let written = Some(survey.tree.newest(&item.files)).filter(|seconds| *seconds > 0);
    object["written"] =
        json!(written.and_then(|seconds| Timestamp::from_second(seconds.into()).ok()));
    with_sum(object, &survey.sum_of(&item.files))
}

fn of_checkpoint(survey: &Survey, item: &FileGroup) -> Option<Value> {
    let own = item.checkpoint()?;
    let (whole, reason) = match &own.condition {
        Condition::Whole => (Some(true), None),
        Condition::Torn(reason) => (Some(false), Some(reason)),
        Condition::Unknown(reason) => (None, Some(reason)),
    };
    let object = json!({
        "step": own.facts.step,
        "whole": whole,
        "reason": reason,
        "resumable": whole.map(|whole| whole && own.facts.resumable),
        "layout": Some(&own.facts.layout).filter(|layout| !layout.is_empty()),
    });
    let object =
        with_path(of_files(survey, item, object), "run", &survey.tree.shown_folder(item.run?));
    Some(with_path(object, "path", &item.path(&survey.tree)))
}

fn basis(is_estimated: bool) -> &'static str {
    if is_estimated { "estimated" } else { "measured" }
}

fn of_finding(Finding { waste, sum, fees, entries }: &Finding, is_assumed: bool) -> Value {
    let words = wording::of(*waste);
    let entry = |FindingEntry { path, sum, fees, reason, is_estimated, copy_of, to_delete }: &FindingEntry| {
        let object = json!({"reason": reason, "basis": basis(*is_estimated || is_assumed), "fees_usd": fees.as_f64(), "exportable": !to_delete.is_empty()});
        let object = with_path(with_sum(object, sum), "path", path);
        copy_of.iter().fold(object, |object, kept| with_path(object, "copy_of", kept))
    };
    let object = json!({
        "kind": words.key,
        "title": words.title,
        "effort": words.effort,
        "remedy": words.remedy,
        "basis": basis(is_assumed || entries.iter().any(|entry| entry.is_estimated)),
        "fees_usd": fees.as_f64(),
        "unpriced_bytes": sum.unpriced_bytes,
        "items": Value::from_iter(entries.iter().map(entry)),
    });
    with_sum(object, sum)
}

fn of_declined(declined: &Declined) -> Value {
    let object = json!({
        "bytes": declined.bytes,
        "files": declined.files,
        "to": declined.to,
        "saving_usd_per_month": declined.saving_per_month.as_f64(),
        "fees_usd": declined.fees.as_f64(),
        "break_even": declined.break_even,
    });
    with_path(object, "path", &declined.path)
}
