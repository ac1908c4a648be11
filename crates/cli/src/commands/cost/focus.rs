//! Charges in FOCUS 1.4's Cost and Usage dataset.
//!
//! Idle GPUs and forecasts are left out: with them the file would sum to more than the invoices.

use std::ops::Range;

use anyhow::Result;
use serde::Serializer;
use tender_cost::{GroupBy, Millis, Period, Row, Statement, Unit};
use tender_lifecycle::Books;
use tender_pool::Pool;

use super::statement::time;
use super::{amount, word};
use crate::terminal::{self, Cell, Sheet};

pub(super) const KEYS: [GroupBy; 8] = [
    GroupBy::Time(Unit::Month),
    GroupBy::Run,
    GroupBy::Project,
    GroupBy::Owner,
    GroupBy::Name,
    GroupBy::Kind,
    GroupBy::Tier,
    GroupBy::Component,
];
const GIB: f64 = (1u64 << 30) as f64;

/// What the rows of one span share.
struct Times {
    month: Period,
    /// The start and end of the month, and then of the span.
    edges: [String; 4],
}

impl Times {
    fn of(span: &Range<Millis>) -> Self {
        let month = Period::around(span.start, Unit::Month);
        // Round to whole seconds, so that a span never ends where it starts.
        let [start, end] = [span.start, span.end + 999].map(|at| at.div_euclid(1000) * 1000);
        let moment = |at| time(at).strftime("%FT%TZ").to_string();
        Self { month, edges: [month.start(), month.end(), start, end].map(moment) }
    }
}

/// Prints the charges a month at a time, since a year can be a hundred megabytes.
pub(super) fn print(books: &Books<'_>, pool: &Pool, statement: &Statement) -> Result<()> {
    let (state, name, blank) = (pool.state(), pool.location().describe(""), Row::default());
    let account = (&*state.pool, &*name);
    let headings =
        cells(books, account, &Times::of(&blank.span), &blank).map(|(heading, _)| heading);
    terminal::print(&Sheet::new(headings)?.finish()?)?;
    for rows in statement.rows.chunk_by(|a, b| a.span == b.span) {
        let (times, mut sheet) = (Times::of(&rows[0].span), Sheet::continued());
        // A price of nothing is worth a row only for what takes space.
        for row in rows.iter().filter(|row| row.usd != Default::default() || row.byte_millis > 0) {
            sheet.row(cells(books, account, &times, row).into_iter().map(|(_, cell)| cell))?;
        }
        terminal::print(&sheet.finish()?)?;
    }
    Ok(())
}

fn cells<'a>(
    books: &'a Books<'_>,
    (id, pool): (&'a str, &'a str),
    Times { month, edges }: &'a Times,
    row: &'a Row,
) -> [(&'static str, Cell<'a>); 32] {
    let [_, run, project, owner, name, kind, tier, component] =
        std::array::from_fn(|at| row.labels.get(at).and_then(Option::as_deref));
    let component = component.unwrap_or_default();
    let price = &books.prices.tier(tier.unwrap_or_default(), row.span.end - 1);
    let provider = price
        .price
        .provider
        .as_deref()
        .filter(|_| !price.is_assumed && tier == Some(&price.tier))
        .unwrap_or("self-hosted");
    let (quantity, unit) = match component {
        "requests" => (row.requests as f64, "Requests"),
        "retrieval" => (row.read_bytes as f64 / GIB, "GiB"),
        "egress" => (row.egress_bytes as f64 / GIB, "GiB"),
        _ if row.byte_millis > 0 => {
            (row.byte_millis as f64 / GIB / (month.end() - month.start()) as f64, "GiB-Months")
        }
        _ => (1.0, "Units"),
    };
    let tags = [("run", run), ("project", project), ("owner", owner), ("kind", kind)];
    let plain = |text: &'a str| Cell::Plain(text.into());
    let (usd, quantity) = (amount(row.usd), Cell::of(Some(quantity)));
    [
        ("BilledCost", usd.clone()),
        ("EffectiveCost", usd.clone()),
        ("ListCost", usd.clone()),
        ("ContractedCost", usd),
        ("BillingAccountId", Cell::Name(id)),
        ("BillingAccountName", Cell::Name(pool)),
        ("BillingCurrency", plain("USD")),
        ("BillingPeriodStart", plain(&edges[0])),
        ("BillingPeriodEnd", plain(&edges[1])),
        ("ChargePeriodStart", plain(&edges[2])),
        ("ChargePeriodEnd", plain(&edges[3])),
        ("ChargeCategory", plain("Usage")),
        ("ChargeClass", Cell::Empty),
        ("ChargeDescription", Cell::Plain(component.replace('_', " ").into())),
        ("ChargeFrequency", plain("Usage-Based")),
        ("PricingQuantity", quantity.clone()),
        ("PricingUnit", plain(unit)),
        ("ConsumedQuantity", quantity),
        ("ConsumedUnit", plain(unit)),
        ("ServiceCategory", plain("Storage")),
        ("ServiceName", plain("Tender pool")),
        ("ServiceProviderName", Cell::Name(provider)),
        ("HostProviderName", Cell::Name(provider)),
        ("InvoiceIssuerName", Cell::Name(provider)),
        ("ResourceId", Cell::named(name)),
        ("ResourceName", Cell::named(name)),
        ("ResourceType", Cell::of(name.and(kind))),
        ("Tags", object(tags)),
        ("x_Run", Cell::named(run)),
        ("x_Tier", Cell::named(tier)),
        ("x_Component", plain(component)),
        ("x_Basis", plain(word(row.basis))),
    ]
}

/// A JSON object of the fields that have a value.
fn object(fields: [(&str, Option<&str>); 4]) -> Cell<'static> {
    let fields = fields.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let mut text = Vec::with_capacity(128);
    let written = serde_json::Serializer::new(&mut text).collect_map(fields);
    let text = written.ok().and(String::from_utf8(text).ok()).filter(|text| text != "{}");
    text.map_or(Cell::Empty, |text| Cell::Plain(text.into()))
}
