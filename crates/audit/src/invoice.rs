//! A provider's own charges for some buckets, from a FOCUS export or an AWS Cost and Usage Report.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tender_cost::{Decimal, Money, Period, Unit};

use crate::saved::{self, DELIMITERS, Text, cells_of, plain_name, quoted};
use crate::source::Dates;

/// What a charge is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Meter {
    Storage,
    Requests,
    Retrieval,
    Egress,
    EarlyDeletion,
    /// Discounts, credits, refunds and tax.
    Adjustments,
    Other,
}

/// For each meter, lower-case parts of a usage type or description. The first match counts.
const METERS: [(Meter, &[&str]); 6] = [
    (Meter::Other, &["tables - ", "queues", "files - ", "defender"]),
    (Meter::EarlyDeletion, &["earlydelete", "early delete"]),
    (Meter::Retrieval, &["retriev"]),
    (Meter::Requests, &["requests", "operations"]),
    (Meter::Egress, &["datatransfer", "data transfer", "-out-", "-in-", "download ", "egress"]),
    (
        Meter::Storage,
        &[
            "timedstorage",
            "storage used",
            "data stored",
            "standard storage",
            "line storage",
            "archive storage",
        ],
    ),
];
const ADJUSTMENTS: [&str; 5] = ["tax", "credit", "refund", "discount", "adjustment"];
const BUCKET_SERVICES: [&str; 5] =
    ["amazons3", "simple storage service", "cloud storage", "storage accounts", "blob"];

#[derive(Clone, Copy)]
enum Column {
    Month,
    Cost,
    Currency,
    Resource,
    Service,
    Usage,
    Category,
    Quantity,
    Unit,
    End,
}

/// The names that FOCUS and AWS give each field, in field order. A row's value is from the first
/// such column that it has.
const NAMES: [&str; 10] = [
    "billingperiodstart billbillingperiodstartdate chargeperiodstart lineitemusagestartdate",
    "billedcost lineitemnetunblendedcost lineitemunblendedcost",
    "billingcurrency lineitemcurrencycode",
    "resourceid lineitemresourceid resourcename",
    "servicename lineitemproductcode",
    "xusagetype lineitemusagetype chargedescription skumeter xskumetername lineitemlineitemdescription",
    "chargecategory lineitemlineitemtype",
    "consumedquantity lineitemusageamount pricingquantity",
    "consumedunit pricingunit",
    "chargeperiodend lineitemusageenddate",
];

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Charged {
    pub usd: Money,
    /// The storage billed, where its unit is a gigabyte-month. A provider's gigabyte is 2^30 bytes.
    pub gib_months: f64,
}

#[derive(Debug, Default)]
pub struct Invoice {
    /// The charges, by the start of the month and the meter.
    pub charges: BTreeMap<(i64, Meter), Charged>,
    /// The charges for the provider's object storage that name no bucket.
    pub unattributed: BTreeMap<(i64, Meter), Charged>,
    /// The charges for the other buckets that the invoice names.
    pub others: BTreeMap<String, Money>,
    /// The end of the last usage charge, in milliseconds, if the invoice gives it.
    pub until: Option<i64>,
}

struct InvoiceColumns([Vec<usize>; NAMES.len()]);

impl InvoiceColumns {
    fn named(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<Self> {
        let names = Vec::from_iter(names.into_iter().map(|name| plain_name(name.as_ref())));
        let place = |known| names.iter().position(|name| name == known);
        let columns = NAMES.map(|known| Vec::from_iter(known.split(' ').filter_map(place)));
        ensure!(
            [Column::Month, Column::Cost].iter().all(|own| !columns[*own as usize].is_empty()),
            "it is neither a FOCUS export, with BilledCost and BillingPeriodStart, nor an AWS Cost and Usage Report"
        );
        Ok(Self(columns))
    }
}

impl Invoice {
    /// Adds a file's charges. An Azure invoice names storage accounts, and not their containers.
    pub fn read(&mut self, path: &Path, buckets: &[String]) -> Result<()> {
        let (file, mut start) = (File::open(path)?, Vec::new());
        (&file).take(4).read_to_end(&mut start)?;
        if start == saved::parquet::MAGIC {
            let choose =
                |names: &[&str]| InvoiceColumns::named(names).map(|own| (own.0.concat(), own));
            return saved::parquet::read(file, choose, |columns, cells| {
                self.take(columns, |at| &cells[at], buckets, false)
            });
        }
        let text = Text::open(Box::new(std::io::Cursor::new(start).chain(file)), None)?;
        let lines = Vec::from_iter(text.first_lines().take(20));
        let header = |(above, line): (usize, &Vec<u8>)| {
            DELIMITERS.into_iter().find_map(|mark| {
                Some((above, mark, InvoiceColumns::named(&cells_of(line, mark)).ok()?))
            })
        };
        let Some((above, delimiter, columns)) = lines.iter().enumerate().find_map(header) else {
            return InvoiceColumns::named([""]).map(drop);
        };
        let mut reader = csv::ReaderBuilder::new()
            .flexible(true)
            .delimiter(delimiter)
            .from_reader(text.below(above, true)?);
        let (header, mut record) = (reader.byte_headers()?.clone(), csv::ByteRecord::new());
        let least = columns.0.iter().flatten().max().map_or(0, |last| last + 1);
        while reader.read_byte_record(&mut record)? {
            let line = above as u64 + record.position().map_or(0, csv::Position::line);
            if record != header && !record.as_slice().trim_ascii().is_empty() {
                ensure!(
                    record.len() >= least,
                    "line {line}: it lacks columns, so the file may be cut short"
                );
                let taken = self.take(&columns, |at| &record[at], buckets, delimiter == b';');
                taken.with_context(|| format!("line {line}"))?;
            }
        }
        Ok(())
    }

    fn take<'a>(
        &mut self,
        columns: &InvoiceColumns,
        cell: impl Fn(usize) -> &'a [u8],
        buckets: &[String],
        has_decimal_comma: bool,
    ) -> Result<()> {
        let get = |column: Column| {
            let mut cells = columns.0[column as usize].iter().map(|at| cell(*at).trim_ascii());
            cells.find(|cell| !cell.is_empty() && *cell != b"NULL").unwrap_or_default()
        };
        let lower = |column| String::from_utf8_lossy(get(column)).to_lowercase();
        let has = |text: &str, parts: &[&str]| parts.iter().any(|part| text.contains(part));
        let resource = lower(Column::Resource);
        let bucket = bucket_in(&resource);
        let is_own = buckets.iter().any(|own| own.eq_ignore_ascii_case(bucket));
        if !is_own && !has(&lower(Column::Service), &BUCKET_SERVICES) {
            return Ok(());
        }
        let currency = lower(Column::Currency);
        if !["", "usd"].contains(&&*currency) {
            bail!(
                "its charges are in {}, and Tender's prices are in US dollars",
                currency.to_uppercase()
            );
        }
        let number = |column| {
            let text = lower(column).replace('$', "");
            let text =
                if has_decimal_comma { text.replace(',', ".") } else { text.replace(',', "") };
            let number = text.parse::<f64>().ok().filter(|number| number.abs() < 1e13);
            number.or(text.is_empty().then_some(0.0))
        };
        let usd = number(Column::Cost).and_then(|usd| Decimal::try_from(usd).ok());
        let usd =
            Money::from(usd.ok_or_else(|| {
                anyhow!("its cost, {}, is not a number", quoted(get(Column::Cost)))
            })?);
        if !is_own && !bucket.is_empty() {
            *self.others.entry(bucket.into()).or_default() += usd;
            return Ok(());
        }
        let usage = lower(Column::Usage);
        let meter = if has(&lower(Column::Category), &ADJUSTMENTS) {
            Meter::Adjustments
        } else {
            METERS
                .iter()
                .find(|(_, parts)| has(&usage, parts))
                .map_or(Meter::Other, |(meter, _)| *meter)
        };
        let month = month_of(get(Column::Month))?;
        let mut dates = Dates::new(None);
        let end =
            dates.read(get(Column::End)).ok().flatten().filter(|_| dates.were_misread().is_ok());
        if meter != Meter::Adjustments {
            self.until = self.until.max(end.map(|seconds| seconds.saturating_mul(1000)));
        }
        let sums = if is_own { &mut self.charges } else { &mut self.unattributed };
        let sum = sums.entry((month, meter)).or_default();
        sum.usd += usd;
        if meter == Meter::Storage
            && has(&plain_name(get(Column::Unit)), &["gbmo", "gibmo", "gibibytemo"])
        {
            sum.gib_months += number(Column::Quantity).unwrap_or(0.0);
        }
        Ok(())
    }
}

/// The bucket's name, from a bare name, an ARN, or a resource's path at Google or Azure.
fn bucket_in(resource: &str) -> &str {
    let after = ["/buckets/", "/storageaccounts/", ":bucket/", ":::"]
        .iter()
        .find_map(|mark| resource.split_once(mark));
    after.map_or(resource, |(_, rest)| rest.split('/').next().unwrap_or(rest))
}

/// The start of a date's month. A billing period starts on the 1st, so both `01/11/2026` and
/// `11/1/2026` are November.
fn month_of(text: &[u8]) -> Result<i64> {
    let mut dates = Dates::new(None);
    let mut seconds = dates.read(text)?.ok_or_else(|| anyhow!("it has no date"))?;
    let start = |seconds: i64, unit| Period::around(seconds.saturating_mul(1000), unit).start();
    if dates.were_misread().is_err() && start(seconds, Unit::Day) != start(seconds, Unit::Month) {
        seconds = Dates::swap_day_and_month(seconds as u32).into();
    }
    Ok(start(seconds, Unit::Month))
}
