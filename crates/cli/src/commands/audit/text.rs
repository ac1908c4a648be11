//! An audit, for a person: the answer, what to do, and then where the bytes are.

use tender_audit::{Finding, Survey};

use super::digest::*;
use super::{AuditResult, wording};
use crate::terminal::{TextTable, units};

pub(super) fn of(report: &AuditResult<'_>, top: usize) -> String {
    let AuditResult { survey, findings, .. } = report;
    let mut parts = vec![summary(report).join("\n") + "\n"];
    parts.extend(
        findings
            .found
            .iter()
            .enumerate()
            .map(|(at, finding)| of_finding(survey, at + 1, finding, top)),
    );
    if !findings.unsure.is_empty() {
        let lines =
            entries(survey, &findings.unsure, top).into_iter().map(|line| format!("   {line}\n"));
        parts.push(format!(
            "Not counted, since it may still be needed:\n{}",
            String::from_iter(lines)
        ));
    }
    parts.extend(
        (!findings.declined.is_empty())
            .then(|| of_declined(survey, &findings.declined, top).to_string()),
    );
    parts.extend(breakdowns(report, top).iter().map(table));
    let notes = notes(report, top).into_iter().map(|note| format!("note: {note}\n"));
    parts.extend(notes.reduce(|all, note| all + &note));
    parts.join("\n")
}

fn of_finding(survey: &Survey, rank: usize, finding: &Finding, top: usize) -> String {
    let (words, sum) = (wording::of(finding.waste), &finding.sum);
    let first = [
        format!(
            "{rank}. {}: {} a month, {}{}",
            words.title,
            monthly(sum),
            units::bytes(sum.bytes),
            fees(finding)
        ),
        format!("   {} Effort: {}.", words.remedy, words.effort),
    ];
    let entries =
        entries(survey, &finding.entries, top).into_iter().map(|line| format!("   {line}"));
    first.into_iter().chain(entries).map(|line| line + "\n").collect()
}

fn table(Breakdown { heading, rows }: &Breakdown) -> String {
    let mut table =
        TextTable::new([heading.to_uppercase().as_str(), ">SIZE", ">FILES", ">A MONTH"]);
    for (label, sum) in rows {
        table.row([label.clone(), units::bytes(sum.bytes), sum.files.to_string(), monthly(sum)]);
    }
    table.to_string()
}
