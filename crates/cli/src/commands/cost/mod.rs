//! `tender cost`: show what runs or the whole pool have cost.

mod after_run;
mod against;
pub(super) mod bills;
pub(super) mod budgets;
mod comparison;
mod focus;
mod invoice;
mod statement;

use std::collections::BTreeSet;
use std::path::PathBuf;

pub(super) use after_run::after_run;
use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tender_client::bills::{number, prices_json, unread_usd};
use tender_cost::{Basis, GroupBy, Millis, Money, Period, Unit};
use tender_lifecycle::Books;

use super::{Usage, prices};
use crate::context::Context;
use crate::terminal::{self, Cell};

/// The most runs shown side by side, since each needs its own forecast.
const SIDE_BY_SIDE_MAX: usize = 200;

#[derive(clap::Args)]
pub(crate) struct Cost {
    /// One run for its bill, or several side by side. 'sweep/' and 'sweep-*' stand for the runs and data whose names start so [default: the whole pool]
    #[arg(value_name = "RUN")]
    runs: Vec<String>,
    /// Sum by these, joined by commas [default: run]
    #[arg(long, value_name = "KEY", value_delimiter = ',', value_parser = keys(), ignore_case = true)]
    by: Vec<GroupBy>,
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
    /// Only what this team of the settings pays
    #[arg(long, conflicts_with_all = ["runs", "against"])]
    team: Option<String>,
    /// Show the month's budgets, and exit 3 if one is exceeded
    #[arg(long, value_enum, value_name = "WHEN", num_args = 0..=1, default_missing_value = "forecast", conflicts_with_all = ["runs", "by", "since", "until", "compare", "against", "format"])]
    check: Option<budgets::Check>,
    /// Set the pool's figures beside a FOCUS export or an AWS Cost and Usage Report, in one file or several
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["runs", "by", "team", "compare", "against", "check"])]
    invoice: Vec<PathBuf>,
    /// What the invoice calls a bucket of the pool, or its Azure storage account; may be repeated [default: from the pool's URL]
    #[arg(long, value_name = "NAME", requires = "invoice")]
    bucket: Vec<String>,
    /// focus is CSV in the FinOps Foundation's FOCUS 1.4 format
    #[arg(long, value_enum, ignore_case = true, conflicts_with = "json", default_value = "table")]
    format: CostFormat,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum CostFormat {
    Table,
    Json,
    Csv,
    Focus,
}

fn keys() -> impl TypedValueParser<Value = GroupBy> {
    PossibleValuesParser::new(GroupBy::ALL.map(GroupBy::as_str)).try_map(|name| {
        GroupBy::ALL
            .into_iter()
            .find(|key| key.as_str().eq_ignore_ascii_case(&name))
            .ok_or("not a key")
    })
}

impl Cost {
    pub(super) fn execute(mut self, context: &Context) -> Result<()> {
        let format = if context.json { CostFormat::Json } else { self.format };
        let span = self.period.or(self.since).map_or(Millis::MIN, Period::start)
            ..self.period.or(self.until).map_or(Millis::MAX, Period::end);
        let mut seen = BTreeSet::new();
        self.by.retain(|key| seen.insert(key.as_str()));
        let faults = [
            (span.is_empty(), "--since is after --until"),
            (
                format == CostFormat::Focus && (self.compare || !self.by.is_empty()),
                "FOCUS has its own rows; leave out --by and --compare",
            ),
            (
                self.compare && self.by.iter().any(|key| matches!(key, GroupBy::Time(_))),
                "--compare takes its times from --period; leave them out of --by",
            ),
            (self.against.is_some() && self.runs.len() != 1, "--against needs one RUN"),
            (self.against.is_some() && format == CostFormat::Focus, "--against has no FOCUS form"),
            (
                !self.invoice.is_empty() && format == CostFormat::Focus,
                "--invoice has no FOCUS form",
            ),
        ];
        if let Some((_, fault)) = faults.iter().find(|(applies, _)| *applies) {
            return Err(Usage(fault.to_string()).into());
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
        } else if !self.invoice.is_empty() {
            return terminal::print(&invoice::render(
                &books,
                &self.invoice,
                &self.bucket,
                span,
                format,
            )?);
        }
        let (runs, payers) = self.chosen(&books)?;
        if let Some(check) = self.check {
            return budgets::check(
                &books,
                (self.period, self.team.as_deref()),
                check,
                context.json,
            );
        }
        let (payers, is_whole) =
            (payers.as_ref(), span == (Millis::MIN..Millis::MAX) && self.by.is_empty());
        let keys = |default: &[GroupBy]| {
            if self.by.is_empty() { default.to_vec() } else { self.by.clone() }
        };
        if format == CostFormat::Focus {
            return focus::print(
                &books,
                &pool,
                &books.accounts().statement(span, &focus::KEYS, payers),
            );
        }
        terminal::print(&if self.compare {
            let period =
                self.period.unwrap_or(Period::around(books.now.as_millisecond(), Unit::Quarter));
            let comparison = books.accounts().comparison(
                period,
                &keys(&[GroupBy::Project, GroupBy::Component]),
                payers,
            );
            comparison::render(period, &comparison, format)?
        } else if runs.is_empty() || !is_whole {
            let by =
                if runs.is_empty() && !self.runs.is_empty() { GroupBy::Name } else { GroupBy::Run };
            let statement = books.accounts().statement(span, &keys(&[by]), payers);
            let has_budgets = self.runs.is_empty() && format != CostFormat::Csv;
            let budgets = if has_budgets {
                budgets::of(&books, self.period, self.team.as_deref())
            } else {
                Vec::new()
            };
            statement::render(&books, &statement, &budgets, format)?
        } else if runs.len() > SIDE_BY_SIDE_MAX {
            let cause = format!(
                "{} runs are too many to set side by side; add --by run for their totals",
                runs.len()
            );
            return Err(Usage(cause).into());
        } else {
            // A pattern gives a list, however many match.
            let is_one = matches!(&self.runs[..], [one] if books.ledger.run(one.trim()).is_some());
            let unread = payers.map_or(Money::ZERO, |payers| unread_usd(&books, payers));
            bills::render(&books, &runs, (!is_one).then_some(unread), format)?
        })
    }

    /// The runs that were named, and the accounts whose charges count, if not all do.
    fn chosen(&self, books: &Books<'_>) -> Result<(Vec<u32>, Option<BTreeSet<u32>>)> {
        if let Some(team) = &self.team {
            return Ok((Vec::new(), Some(books.accounts_of_team(team)?)));
        }
        let (mut runs, mut seen, mut payers) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for typed in &self.runs {
            let own = books.accounts_of(typed);
            match books.runs(typed) {
                Ok(named) => runs.extend(named.into_iter().filter(|run| seen.insert(*run))),
                Err(error) if own.is_empty() => return Err(error.into()),
                Err(_) => {}
            }
            payers.extend(own);
        }
        Ok((runs, (!self.runs.is_empty()).then_some(payers)))
    }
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
