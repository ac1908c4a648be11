mod against;
pub(super) mod bills;
mod comparison;
mod focus;
mod statement;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tender_client::bills::{number, prices_json};
use tender_cost::{Basis, Key, Millis, Money, Period, Unit};
use tender_lifecycle::Books;
use tender_pool::{Name, Pool};

use super::{Usage, prices};
use crate::context::Context;
use crate::terminal::{self, Cell};

/// Each has its own forecast.
const SIDE_BY_SIDE_MAX: usize = 200;

#[derive(clap::Args)]
pub(crate) struct Cost {
    /// One run for its bill, or several side by side. 'sweep/' and 'sweep-*' stand for the runs whose names start so [default: the whole pool]
    #[arg(value_name = "RUN")]
    runs: Vec<String>,
    /// Sum by these, joined by commas [default: run]
    #[arg(long, value_name = "KEY", value_delimiter = ',', value_parser = keys(), ignore_case = true)]
    by: Vec<Key>,
    /// Only a year, a quarter, a month or a day, in UTC: 2026, 2026-Q4, 2026-11 or 2026-11-03
    #[arg(long, conflicts_with_all = ["since", "until"])]
    period: Option<Period>,
    /// From the start of this period
    #[arg(long, value_name = "PERIOD")]
    since: Option<Period>,
    /// To the end of this period
    #[arg(long, value_name = "PERIOD")]
    until: Option<Period>,
    /// Set --period beside the one before, with what moved the total [default period: this quarter]
    #[arg(long, conflicts_with_all = ["since", "until"])]
    compare: bool,
    /// Set one run beside a plan: a plan file, or what `tender plan --json` printed
    #[arg(long, value_name = "PLAN", conflicts_with_all = ["by", "period", "since", "until", "compare"])]
    against: Option<PathBuf>,
    /// focus is CSV in the FinOps Foundation's FOCUS 1.4 format
    #[arg(long, value_enum, ignore_case = true, conflicts_with = "json", default_value = "table")]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
    Focus,
}

fn keys() -> impl TypedValueParser<Value = Key> {
    PossibleValuesParser::new(Key::ALL.map(Key::as_str)).try_map(|name| {
        Key::ALL.into_iter().find(|key| key.as_str().eq_ignore_ascii_case(&name)).ok_or("not a key")
    })
}

impl Cost {
    pub(super) fn execute(mut self, context: &Context) -> Result<()> {
        let format = if context.json { Format::Json } else { self.format };
        let span = self.period.or(self.since).map_or(Millis::MIN, Period::start)
            ..self.period.or(self.until).map_or(Millis::MAX, Period::end);
        let mut seen = BTreeSet::new();
        self.by.retain(|key| seen.insert(key.as_str()));
        let fault = match () {
            _ if span.is_empty() => "--since is after --until",
            _ if format == Format::Focus && (self.compare || !self.by.is_empty()) => {
                "FOCUS has its own rows; leave out --by and --compare"
            }
            _ if self.compare && self.by.iter().any(|key| matches!(key, Key::Time(_))) => {
                "--compare takes its times from --period; leave them out of --by"
            }
            _ if self.against.is_some() && self.runs.len() != 1 => "--against needs one RUN",
            _ if self.against.is_some() && format == Format::Focus => "--against has no FOCUS form",
            _ => "",
        };
        if !fault.is_empty() {
            return Err(Usage(fault.into()).into());
        }
        let pool = context.open()?;
        let books = Books::open(&pool)?;
        if let Some(plan) = &self.against {
            return terminal::print(&against::render(
                &books,
                &self.runs[0],
                plan,
                context,
                format,
            )?);
        }
        let (mut runs, mut chosen) = (Vec::new(), BTreeSet::new());
        for typed in &self.runs {
            runs.extend(books.runs(typed)?.into_iter().filter(|run| chosen.insert(*run)));
        }
        let chosen = Some(&chosen).filter(|chosen| !chosen.is_empty());
        let is_whole = span == (Millis::MIN..Millis::MAX) && self.by.is_empty();
        let keys =
            |default: &[Key]| if self.by.is_empty() { default.to_vec() } else { self.by.clone() };
        terminal::print(&match format {
            Format::Focus => {
                let statement = books.accounts().statement(span, &focus::KEYS, chosen);
                return focus::print(&books, &pool, &statement);
            }
            _ if self.compare => {
                let period = self
                    .period
                    .unwrap_or(Period::around(books.now.as_millisecond(), Unit::Quarter));
                let comparison = books.accounts().comparison(
                    period,
                    &keys(&[Key::Project, Key::Component]),
                    chosen,
                );
                comparison::render(period, &comparison, format)?
            }
            _ if runs.is_empty() || !is_whole => statement::render(
                &books,
                &books.accounts().statement(span, &keys(&[Key::Run]), chosen),
                format,
            )?,
            _ if runs.len() > SIDE_BY_SIDE_MAX => {
                let cause = format!(
                    "{} runs are too many to set side by side; add --by run for their totals",
                    runs.len()
                );
                return Err(Usage(cause).into());
            }
            // A pattern gives a list, however many match.
            _ => bills::render(
                &books,
                &runs,
                matches!(&self.runs[..], [one] if books.ledger.run(one.trim()).is_some()),
                format,
            )?,
        })
    }
}

pub(super) fn after_run(pool: &Pool, run: &Name, as_json: bool) -> Result<String> {
    let books = Books::open(pool)?;
    let format = if as_json { Format::Json } else { Format::Table };
    let bill = bills::render(&books, &books.runs(run.as_str())?, true, format)?;
    // On one line, so that it can be told from what the job wrote there.
    Ok(if as_json { format!("{}\n", bill.parse::<serde_json::Value>()?) } else { bill })
}

pub(super) fn word(basis: Basis) -> &'static str {
    ["measured", "estimated", "unknown"][basis as usize]
}

fn amount(usd: impl Into<Option<Money>>) -> Cell<'static> {
    Cell::of(usd.into().map(Money::as_decimal))
}

pub(super) fn footnotes(books: &Books<'_>, tiers: &BTreeSet<String>) -> String {
    prices::footnotes(tiers.iter().map(|tier| books.prices.tier(tier, books.now.as_millisecond())))
}
