//! An audit as a page.

use tender_audit::{Finding, Sum};
use tender_pool::show_path;
use tender_web::page::{Action, Bar, Bars, Block, Figure, Page};

use super::digest::*;
use super::{AuditResult, wording};
use crate::terminal::units;
use crate::terminal::units::{capitalised, dateline};

pub(super) fn of(report: &AuditResult<'_>, top: usize) -> Page {
    let AuditResult { survey, findings, .. } = report;
    let sources = Vec::from_iter(survey.sources.iter().map(|source| source.label()));
    let mut page = Page {
        kind: "Storage audit",
        subject: show_path(sources.join(", ").as_bytes()),
        dateline: dateline("Nothing was changed."),
        figures: figures(report),
        summary: summary(report),
        notes: notes(report, top).iter().map(|note| capitalised(note) + ".").collect(),
        ..Page::default()
    };
    let action = |finding: &Finding| {
        let (words, size) = (wording::of(finding.waste), units::bytes(finding.sum.bytes));
        Action {
            title: format!("{}: {size}", words.title),
            worth: format!("saves {} a month{}", monthly(&finding.sum), fees(finding)),
            sentences: vec![words.remedy.into(), format!("Effort: {}.", words.effort)],
            code: vec![entries(survey, &finding.entries, top).join("\n")],
        }
    };
    let flags =
        (!findings.found.is_empty()).then(|| "The flags are those of `tender audit`.".into());
    page.add(
        "What to do",
        [
            Block::Actions(findings.found.iter().map(action).collect()),
            Block::Text(flags.into_iter().collect()),
        ],
    );
    page.add("Where the bytes are", breakdowns(report, top).into_iter().map(bars));
    page.add(
        "Left where it is",
        [
            Block::Text(entries(survey, &findings.unsure, top)),
            Block::Table(of_declined(survey, &findings.declined, top).into()),
        ],
    );
    page
}

fn figures(
    AuditResult { survey, totals, findings, estimate, .. }: &AuditResult<'_>,
) -> Vec<Figure> {
    let (all, waste) = (&totals.all, findings.sum());
    let basis = if all.unpriced_bytes > 0 {
        format!("{} has no known price", units::bytes(all.unpriced_bytes))
    } else if survey.has_assumed_price() {
        "at an assumed price".into()
    } else {
        "at the prices below".into()
    };
    let (pooled, of) = match estimate {
        Ok(own) => (
            units::bytes(own.pool_bytes),
            format!("estimated, for {} of it", units::bytes(own.bytes)),
        ),
        Err(reason) => ("unknown".into(), reason.to_string()),
    };
    let headline = |sum: &Sum| sum.known_per_month().map_or("unknown".into(), units::headline);
    let share = waste.per_month.share_of(all.per_month).map(units::percent);
    vec![
        Figure { label: "Costs a month", value: headline(all), remark: basis },
        Figure {
            label: "Avoidable",
            value: headline(&waste),
            remark: share.map_or("a month, estimated".into(), |share| {
                format!("a month, or {share}; estimated")
            }),
        },
        Figure {
            label: "Size",
            value: units::bytes(all.bytes),
            remark: format!("in {}", units::count(all.files, "file")),
        },
        Figure { label: "In a pool", value: pooled, remark: of },
    ]
}

fn bars(Breakdown { heading, rows }: Breakdown) -> Block {
    let bars = rows.into_iter().map(|(label, sum)| Bar {
        label: show_path(label.as_bytes()),
        values: vec![sum.bytes as f64],
        shown: format!("{} · {} a month", units::bytes(sum.bytes), monthly(&sum)),
        href: None,
    });
    Block::Bars(Bars { title: Some(heading), bars: bars.collect(), ..Bars::default() })
}
