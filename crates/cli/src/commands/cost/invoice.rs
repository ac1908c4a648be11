//! A provider's invoice beside the pool's own figures, and what explains the difference.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde_json::json;
use tender_audit::{Charged, Invoice, Meter};
use tender_cost::{Component, GroupBy, Millis, Money, Period, Unit};
use tender_lifecycle::Books;
use tender_pool::show_path;
use tender_storage::{Location, Provider};

use super::{CostFormat, amount};
use crate::terminal::{Cell, Sheet, TextTable, pretty, units};

const GIB: f64 = (1u64 << 30) as f64;
/// A difference under this share of a line, or under a cent, needs no explaining.
const NOISE: f64 = 0.01;

struct InvoiceLine {
    month: Period,
    meter: Meter,
    ours: Charged,
    billed: Charged,
}

/// A meter's key in JSON, and its label.
fn names(meter: Meter) -> (&'static str, &'static str) {
    match meter {
        Meter::Storage => ("storage", "Storage"),
        Meter::Requests => ("requests", "Requests"),
        Meter::Retrieval => ("retrieval", "Retrieval"),
        Meter::Egress => ("egress", "Data transfer"),
        Meter::EarlyDeletion => ("early_deletion", "Early deletion"),
        Meter::Adjustments => ("adjustments", "Credits and tax"),
        Meter::Other => ("other", "Other"),
    }
}

/// The meter that a component is billed under. `None` for what no store's invoice has.
fn meter_of(component: &str) -> Option<Meter> {
    use Component::*;
    let known = [
        (Requests, Some(Meter::Requests)),
        (Retrieval, Some(Meter::Retrieval)),
        (Egress, Some(Meter::Egress)),
        (EarlyDeletion, Some(Meter::EarlyDeletion)),
        (Staff, None),
        (ProvisionedThroughput, None),
    ];
    known
        .iter()
        .find(|(own, _)| own.as_str() == component)
        .map_or(Some(Meter::Storage), |(_, meter)| *meter)
}

impl InvoiceLine {
    fn difference(&self) -> Money {
        self.billed.usd - self.ours.usd
    }

    fn is_notable(&self, difference: Money) -> bool {
        difference.cents() != 0
            && difference.as_f64().abs() > NOISE * self.billed.usd.max(self.ours.usd).as_f64()
    }

    /// The parts of a difference in storage that its size and its price make.
    fn by_size_and_price(&self) -> Option<(Money, Money)> {
        let (ours, billed) = (self.ours, self.billed);
        let by_size = ours.usd.times(billed.gib_months / ours.gib_months - 1.0);
        (ours.gib_months > 0.0 && billed.gib_months > 0.0)
            .then(|| (by_size, self.difference() - by_size))
    }

    fn causes(&self) -> Vec<String> {
        const MORE_HELD: &str = "other prefixes, noncurrent versions or unfinished uploads, which `tender audit` of the bucket shows";
        let is_more = self.difference() > Money::ZERO;
        if !self.is_notable(self.difference()) {
            return Vec::new();
        } else if let Some((by_size, by_price)) = self.by_size_and_price() {
            let [ours, billed] =
                [self.ours, self.billed].map(|own| units::bytes((own.gib_months * GIB) as u64));
            let why = if by_size > Money::ZERO {
                MORE_HELD
            } else {
                "the file may lack some days or some of the pool's buckets"
            };
            let size = format!(
                "{} is size: the invoice is for {billed}-months and the pool held {ours}-months; {why}",
                units::money(by_size)
            );
            let [ours, billed] =
                [self.ours, self.billed].map(|own| own.usd.as_f64() / own.gib_months);
            let price = format!(
                "{} is price: the invoice charges ${billed:.4} for a GiB-month and Tender assumes ${ours:.4}; put yours in a [price.NAME] table of the settings",
                units::money(by_price)
            );
            let parts = [(by_size, size), (by_price, price)].into_iter();
            return parts.filter(|(usd, _)| self.is_notable(*usd)).map(|(_, text)| text).collect();
        }
        vec![match self.meter {
            Meter::Adjustments => "Tender's figures have no credits, refunds or tax".into(),
            Meter::Other => "these are charges that Tender does not cause, such as inventories and monitoring".into(),
            _ if !is_more => "Tender's price may be above yours, a free allowance may cover it, or the file may lack some days".into(),
            Meter::Storage => format!("the bucket may hold {MORE_HELD}"),
            Meter::Requests | Meter::Retrieval => "Tender does not count other programs' requests, small reads, `tender serve`, or readers without write access".into(),
            Meter::Egress => "something read the bucket from another region or cloud; if jobs did, set provider in [compute]".into(),
            Meter::EarlyDeletion => "something other than Tender, such as a lifecycle rule, deleted or moved young objects".into(),
        }]
    }
}

/// The pool's buckets as an invoice names them, and the tiers that are in them. With `named` and no
/// tier in a bucket, every tier is taken to be in the named buckets.
fn buckets_of(books: &Books<'_>, named: &[String]) -> Result<(Vec<String>, BTreeSet<String>)> {
    let places = Vec::from_iter(books.terms.places(books.pool));
    let bucket = |place: &Location| match place {
        Location::Bucket(url) if url.provider == Provider::Azure => {
            std::env::var("AZURE_STORAGE_ACCOUNT").ok()
        }
        Location::Bucket(url) => Some(url.bucket.clone()),
        Location::Folder(_) => None,
    };
    let own = BTreeSet::from_iter(places.iter().filter_map(|(_, place)| bucket(place)));
    if own.is_empty() && named.is_empty() {
        bail!(
            "say which bucket of the invoice holds the pool, or which Azure storage account, with --bucket NAME"
        );
    }
    let has_bucket = places.iter().any(|(_, place)| place.folder().is_none());
    let tiers = places.iter().filter(|(_, place)| !has_bucket || place.folder().is_none());
    let tiers = tiers.map(|(tier, _)| tier.to_string()).collect();
    Ok((if named.is_empty() { own.into_iter().collect() } else { named.into() }, tiers))
}

fn lines(
    books: &Books<'_>,
    tiers: &BTreeSet<String>,
    charges: &BTreeMap<(Millis, Meter), Charged>,
    until: Millis,
) -> Vec<InvoiceLine> {
    let mut all = BTreeMap::from_iter(
        charges.iter().map(|(key, billed)| (*key, (Charged::default(), *billed))),
    );
    let accounts = books.accounts();
    for start in BTreeSet::from_iter(charges.keys().map(|(start, _)| *start)) {
        let end = Period::around(start, Unit::Month).end();
        for row in accounts
            .statement(start..end.min(until), &[GroupBy::Tier, GroupBy::Component], None)
            .rows
        {
            let is_billed = row.labels[0].as_ref().is_some_and(|tier| tiers.contains(tier));
            if let Some(meter) = row.labels[1].as_deref().and_then(meter_of).filter(|_| is_billed) {
                let (ours, _) = all.entry((start, meter)).or_default();
                ours.usd += row.usd;
                ours.gib_months += row.byte_millis as f64 / GIB / (end - start) as f64;
            }
        }
    }
    let line = |((start, meter), (ours, billed))| InvoiceLine {
        month: Period::around(start, Unit::Month),
        meter,
        ours,
        billed,
    };
    all.into_iter()
        .map(line)
        .filter(|line| line.ours.usd != Money::ZERO || line.billed.usd != Money::ZERO)
        .collect()
}

pub(super) fn render(
    books: &Books<'_>,
    files: &[PathBuf],
    named: &[String],
    span: std::ops::Range<Millis>,
    format: CostFormat,
) -> Result<String> {
    let ((buckets, tiers), mut invoice) = (buckets_of(books, named)?, Invoice::default());
    for file in files {
        invoice.read(file, &buckets).with_context(|| file.display().to_string())?;
    }
    let Invoice { mut charges, mut unattributed, others, until } = invoice;
    let mut notes = Vec::new();
    if charges.is_empty() && others.is_empty() && !unattributed.is_empty() {
        notes.push("The invoice names no buckets, so these are the whole account's charges. Export it with resource ids.".to_owned());
        charges = std::mem::take(&mut unattributed);
    }
    if charges.is_empty() {
        let others = Vec::from_iter(others.into_keys().take(8)).join(", ");
        let hint = if others.is_empty() {
            "it has none for any bucket".into()
        } else {
            format!("it has {others}; choose with --bucket")
        };
        bail!("the invoice has no charges for {}; {hint}", buckets.join(", "));
    }
    let is_asked =
        |start: Millis| span.start < Period::around(start, Unit::Month).end() && start < span.end;
    [&mut charges, &mut unattributed]
        .into_iter()
        .for_each(|own| own.retain(|(start, _), _| is_asked(*start)));
    let lines = lines(books, &tiers, &charges, until.unwrap_or(Millis::MAX));
    let unattributed = unattributed.values().map(|own| own.usd).sum::<Money>();
    if unattributed.cents() != 0 {
        notes.push(format!("Another {} of the invoice's storage charges, credits and tax names no bucket, and is left out.", units::money(unattributed)));
    }
    let (first, day) = (books.accounts().first, |time| Period::around(time, Unit::Day));
    if lines.iter().any(|line| line.month.start() < first) {
        notes.push(format!(
            "The pool's records begin on {}. What the bucket held before that is not in them.",
            day(first)
        ));
    }
    if let Some(until) = until.filter(|until| lines.iter().any(|line| *until < line.month.end())) {
        notes.push(format!("The invoice ends on {}, so Tender's figures do too.", day(until - 1)));
    }
    let total = |of: fn(&InvoiceLine) -> Money| lines.iter().map(of).sum::<Money>();
    let totals = [
        total(|line| line.ours.usd),
        total(|line| line.billed.usd),
        total(InvoiceLine::difference),
    ];
    match format {
        CostFormat::Json => {
            let row = |line: &InvoiceLine| {
                let parts = line.by_size_and_price();
                json!({
                    "month": line.month.to_string(),
                    "component": names(line.meter).0,
                    "tender_usd": line.ours.usd.as_f64(),
                    "invoice_usd": line.billed.usd.as_f64(),
                    "difference_usd": line.difference().as_f64(),
                    "by_size_usd": parts.map(|(size, _)| size.as_f64()),
                    "by_price_usd": parts.map(|(_, price)| price.as_f64()),
                    "causes": line.causes(),
                })
            };
            let [ours, billed, difference] = totals.map(Money::as_f64);
            pretty(&json!({
                "buckets": buckets,
                "tender_usd": ours,
                "invoice_usd": billed,
                "difference_usd": difference,
                "unattributed_usd": unattributed.as_f64(),
                "rows": Vec::from_iter(lines.iter().map(row)),
                "notes": notes,
            }))
        }
        CostFormat::Table => {
            let (mut table, mut remarks) = (
                TextTable::new(["MONTH", "FOR", ">TENDER", ">INVOICE", ">DIFFERENCE"]),
                Vec::new(),
            );
            for line in &lines {
                let (month, label) = (line.month.to_string(), names(line.meter).1);
                remarks.extend(
                    line.causes()
                        .iter()
                        .map(|cause| format!("{month}, {}: {cause}.", label.to_lowercase())),
                );
                let amounts = [line.ours.usd, line.billed.usd, line.difference()].map(units::money);
                table.row([month, label.into()].into_iter().chain(amounts));
            }
            table.row(
                ["Total".into(), buckets.join(", ")].into_iter().chain(totals.map(units::money)),
            );
            if remarks.is_empty() {
                remarks.push("Each line agrees to within 1%.".into());
            }
            let remarks =
                remarks.iter().chain(&notes).map(|line| show_path(line.as_bytes()) + "\n");
            Ok(format!("{table}\n{}", String::from_iter(remarks)))
        }
        _ => {
            let mut sheet = Sheet::new([
                "month",
                "component",
                "tender_usd",
                "invoice_usd",
                "difference_usd",
                "causes",
            ])?;
            for line in &lines {
                let causes = line.causes().join("; ");
                let labels = [Cell::of(Some(line.month)), Cell::of(Some(names(line.meter).0))];
                let amounts = [line.ours.usd, line.billed.usd, line.difference()].map(amount);
                sheet.row(labels.into_iter().chain(amounts).chain([Cell::Name(&causes)]))?;
            }
            sheet.finish()
        }
    }
}
