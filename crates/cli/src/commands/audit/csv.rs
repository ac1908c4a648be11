//! An audit, for a spreadsheet.

use anyhow::Result;
use tender_audit::Sum;
use tender_cost::Money;

use super::digest::{Breakdown, breakdowns};
use super::{AuditResult, wording};
use crate::terminal::{Cell, Sheet};

/// An audit as CSV. Each table's rows sum to the total, except those of the findings.
pub(super) fn of(report: &AuditResult<'_>) -> Result<String> {
    let mut sheet = Sheet::new(["table", "name", "bytes", "files", "usd_per_month", "reason"])?;
    let mut row = |table: &str, name: &str, sum: &Sum, reason: Option<&str>| {
        let usd = sum.known_per_month().map(Money::as_decimal);
        let figures = [Cell::of(Some(sum.bytes)), Cell::of(Some(sum.files)), Cell::of(usd)];
        let labels = [Cell::of(Some(table)), Cell::Name(name)];
        sheet.row(labels.into_iter().chain(figures).chain([Cell::named(reason)]))
    };
    for Breakdown { heading, rows } in breakdowns(report, usize::MAX) {
        rows.iter().try_for_each(|(name, sum)| row(&heading.to_lowercase(), name, sum, None))?;
    }
    for finding in &report.findings.found {
        for entry in &finding.entries {
            let path = String::from_utf8_lossy(&entry.path);
            row(wording::of(finding.waste).key, &path, &entry.sum, Some(&entry.reason))?;
        }
    }
    sheet.finish()
}
