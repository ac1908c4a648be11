//! Several pools, each at its own prices, beside audited buckets and folders.

mod show;

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context as _, Result};
use tender_audit::{GivenSource, SourceKind};
use tender_cost::{Basis, GroupBy, Money, Period, Spending};
use tender_lifecycle::Books;
use tender_policy::{HOME, Settings};
use tender_pool::{Error, Pool};
use tender_storage::Location;

use super::advise::{Advised, unread_for};
use super::audit::AuditOptions;
use super::{Sheets, Usage};
use crate::context::Context;
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct Estate {
    #[command(flatten)]
    places: Places,
    /// How to print it
    #[arg(long, value_enum, ignore_case = true, conflicts_with = "json", default_value = "table")]
    format: Sheets,
}

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Places {
    #[command(flatten)]
    pub(super) scope: AuditOptions,
    /// The year, quarter, month or day for which pools show what they spent [default: this month]
    #[arg(long)]
    period: Option<Period>,
}

/// One pool, bucket, folder or listing.
struct Holding {
    place: String,
    kind: &'static str,
    bytes: u64,
    /// The cost of a month from now on. `None` means unknown. `avoidable` is for that month too.
    per_month: Option<Money>,
    avoidable: Money,
    /// What was spent in the period. Only a pool has records of that.
    spent: Option<Money>,
    basis: Basis,
    /// What each team's part of the place costs a month. The key `None` has what belongs to no
    /// team.
    teams: BTreeMap<Option<String>, Money>,
}

struct Statement {
    period: Period,
    holdings: Vec<Holding>,
    notes: Vec<String>,
}

impl Estate {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let statement = self.places.statement(context)?;
        terminal::print(&match if context.json { Sheets::Json } else { self.format } {
            Sheets::Table => show::text(&statement),
            Sheets::Json => terminal::pretty(&show::json(&statement))?,
            Sheets::Csv => show::csv(&statement)?,
        })
    }
}

impl Places {
    pub(super) fn page(&self, context: &Context) -> Result<tender_web::page::Page> {
        Ok(show::page(&self.statement(context)?))
    }

    fn statement(&self, context: &Context) -> Result<Statement> {
        let now = jiff::Timestamp::now().as_millisecond();
        let period = self.period.unwrap_or(Period::around(now, tender_cost::Unit::Month));
        let mut statement = Statement { period, holdings: Vec::new(), notes: Vec::new() };
        let own = context.settings_if_any();
        let (mut others, mut pooled, mut settings, mut seen) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for place in self.scope.places(&tender_cost::Book::of(&own)?)? {
            let Some(pool) = open(&place, context)? else {
                others.push(place);
                continue;
            };
            let label = pool.location().describe("");
            if seen.contains(&pool.identity()) {
                return Err(Usage(format!("{label} is given twice")).into());
            }
            seen.push(pool.identity());
            let books = Books::open(&pool).context(label)?;
            statement.add_pool(&books)?;
            pooled.extend(
                books.terms.places(&pool).map(|(tier, place)| folder_of(place, tier == HOME)),
            );
            settings.push(books.terms.settings);
        }
        // Prices and teams for the rest are those of the pool in use, or else of the first that is given.
        if !own.text.is_empty() || settings.is_empty() {
            settings.insert(0, own);
        }
        if !others.is_empty() {
            self.add_audited(&mut statement, others, pooled, &settings, context)?;
        }
        Ok(statement)
    }

    fn add_audited(
        &self,
        statement: &mut Statement,
        places: Vec<GivenSource>,
        pooled: Vec<Vec<u8>>,
        settings: &[Settings],
        context: &Context,
    ) -> Result<()> {
        let (survey, findings) =
            self.scope.audit(places, tender_cost::Book::of(&settings[0])?, pooled, context)?;
        let team_of = |path: &str, owner: &str| {
            settings.iter().find_map(|own| own.teams.of(path, owner)).map(String::from)
        };
        let sums = survey.sums_by(team_of);
        for (at, source) in survey.sources.iter().enumerate() {
            let own = || sums.iter().filter(|((source, _), _)| *source == at);
            let sum: tender_audit::Sum = own().map(|(_, sum)| *sum).sum();
            let is_assumed = survey.tiers.iter().any(|tier| tier.source == at && tier.is_assumed);
            statement.holdings.push(Holding {
                place: source.label(),
                kind: match source.format {
                    SourceKind::Folder => "folder",
                    SourceKind::Bucket => "bucket",
                    SourceKind::Listing => "listing",
                },
                bytes: sum.bytes,
                per_month: sum.known_per_month(),
                avoidable: findings.saving_in(at),
                spent: None,
                basis: if is_assumed || sum.unpriced_bytes > 0 {
                    Basis::Estimated
                } else {
                    Basis::Measured
                },
                teams: own().map(|((_, team), sum)| (team.clone(), sum.per_month)).collect(),
            });
        }
        statement.notes.extend(survey.notes.iter().chain(&survey.price_notes).cloned());
        Ok(())
    }
}

impl Statement {
    fn add_pool(&mut self, books: &Books<'_>) -> Result<()> {
        let (accounts, place) = (books.accounts(), books.pool.location().describe(""));
        let (place, by_team) = (place.trim_end_matches('/'), accounts.spending(self.period));
        let mut all = Spending::default();
        by_team.values().for_each(|own| all += *own);
        let whole = accounts.statement(i64::MIN..i64::MAX, &[GroupBy::Tier], None);
        let advised = Advised::of(books, unread_for(), None)?;
        self.holdings.push(Holding {
            place: place.into(),
            kind: "pool",
            bytes: accounts.held().iter().map(|held| held.bytes).sum(),
            per_month: Some(all.per_month),
            avoidable: advised.saving.times(1.0 / 12.0),
            spent: Some(all.spent),
            basis: whole.total.basis,
            teams: by_team.into_iter().map(|(team, own)| (team, own.per_month)).collect(),
        });
        let prices = super::cost::footnotes(books, &whole.tiers);
        let budgets = books.budgets(books.this_month());
        let notes = prices
            .lines()
            .map(String::from)
            .chain(budgets.iter().filter_map(tender_client::budgets::overspend));
        self.notes.extend(notes.map(|note| format!("{place}: {}", note.trim_end_matches('.'))));
        Ok(())
    }
}

/// Opens the pool at a place. `None` if there is no pool at exactly that place.
fn open(place: &GivenSource, context: &Context) -> Result<Option<Pool>> {
    let Some(location) =
        place.location.as_ref().filter(|own| own.folder().is_none_or(|folder| folder.is_dir()))
    else {
        return Ok(None);
    };
    match Pool::open(tender_storage::open(location)?, context.options_to_look()?) {
        Err(Error::NoPool(_)) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

/// The folder that a pool's tier takes up in a place that is also audited, as the audit spells its
/// path.
fn folder_of(place: &Location, is_home: bool) -> Vec<u8> {
    let below = if is_home { "" } else { "objects/" };
    match place.folder().and_then(|folder| folder.canonicalize().ok()) {
        Some(folder) => folder.join(below).into_os_string().into_vec(),
        None => place.describe(below).into(),
    }
}
