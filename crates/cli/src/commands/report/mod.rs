//! `tender report`: write an HTML page on a pool, a run, a sweep, an audit or a plan.

mod checkpoints;
mod history;
mod metrics;
mod pool;
mod run;
mod subject;
mod sweep;
mod timeline;

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::json;
use subject::{Subject, TOP};
use tender_cost::Period;
use tender_lifecycle::Books;
use tender_policy::Goal;
use tender_pool::{Error, PathContext, Pool};
use tender_web::page::Page;

use super::advise::{Advised, unread_for};
use super::{Usage, audit, estate, plan};
use crate::context::Context;
use crate::terminal::{self, say};

#[derive(clap::Args)]
#[command(disable_help_subcommand = true)]
pub(crate) struct Report {
    #[command(subcommand)]
    other: Option<Other>,
    /// One run, or PREFIX/ to compare several; if it is named audit, estate or plan, put -- before it [default: the whole pool]
    run: Option<String>,
    /// What to plot and rank by: METRIC, METRIC:min or METRIC:max [default: a score from a note, else an evaluation, else the loss]
    #[arg(long, requires = "run")]
    metric: Option<String>,
    /// Only what this team of the settings pays
    #[arg(long, conflicts_with = "run")]
    team: Option<String>,
    /// Only a year, a quarter, a month or a day, in UTC: 2026, 2026-Q4, 2026-11 or 2026-11-03
    #[arg(long, conflicts_with = "run")]
    period: Option<Period>,
    /// Where to write the page; - is standard output
    #[arg(long, short, value_name = "FILE", global = true, default_value = "report.html")]
    output: PathBuf,
}

#[derive(clap::Subcommand)]
enum Other {
    /// A page on storage that is no pool, as `tender audit` sees it
    Audit(Box<audit::AuditOptions>),
    /// A page on several pools, buckets and folders, as `tender estate` sees them
    Estate(Box<estate::Places>),
    /// A page on a run to come, as `tender plan` sees it
    Plan(Box<plan::Scenario>),
}

impl Report {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let (output, is_piped) = (&self.output, self.output.as_os_str() == "-");
        let fault = match &self.other {
            Some(_) if self.run.is_some() => {
                "give a RUN, or audit, estate or plan, and not two of them"
            }
            Some(_) if self.team.is_some() || self.period.is_some() => {
                "--team and --period are for a pool's page"
            }
            Some(Other::Estate(places)) if places.scope.has_source(output) => {
                "--output is being audited"
            }
            Some(Other::Audit(scope)) if scope.has_source(output) => "--output is being audited",
            Some(Other::Plan(scenario)) if scenario.has_file(output) => "--output is the plan file",
            _ if is_piped && context.json => "--json and --output - both need standard output",
            _ => "",
        };
        if !fault.is_empty() {
            return Err(Usage(fault.into()).into());
        }
        // Check the output before an audit, which may take minutes.
        if output.is_dir() {
            bail!("{} is a folder; give --output a file's name", output.display());
        }
        if let Some(folder) = output.parent().filter(|folder| *folder != "") {
            folder.metadata().at(folder)?;
        }
        let page = match &self.other {
            Some(Other::Audit(scope)) => scope.page(context)?,
            Some(Other::Plan(scenario)) => scenario.page(context)?,
            Some(Other::Estate(places)) => places.page(context)?,
            None => {
                let Self { run, metric, team, period, .. } = &self;
                let choice = ReportSubject {
                    run: run.as_deref(),
                    metric: metric.as_deref(),
                    team: team.as_deref(),
                    period: *period,
                };
                of_pool(&context.open()?, choice, false)?
            }
        };
        let html = page.to_html();
        if is_piped {
            return terminal::print(&html);
        }
        std::fs::write(output, &html).at(output)?;
        let path = output.as_os_str().as_encoded_bytes();
        if context.json {
            terminal::json(&terminal::with_path(json!({"bytes": html.len()}), "path", path))
        } else {
            say!("wrote {}", tender_pool::show_path(path))
        }
    }
}

pub(super) fn live(pool: &Pool, run: Option<&str>) -> tender_pool::Result<Page> {
    of_pool(pool, ReportSubject { run, ..ReportSubject::default() }, true)
}

/// What of a pool a page is about.
#[derive(Default)]
struct ReportSubject<'a> {
    run: Option<&'a str>,
    metric: Option<&'a str>,
    team: Option<&'a str>,
    period: Option<Period>,
}

fn of_pool(
    pool: &Pool,
    ReportSubject { run, metric, team, period }: ReportSubject<'_>,
    is_live: bool,
) -> tender_pool::Result<Page> {
    let books = Books::open(pool)?;
    let goal = metric.map(str::parse::<Goal>);
    if let Some(typed) = run.filter(|typed| books.ledger.run(typed.trim()).is_none()) {
        let goal = goal.transpose().map_err(|cause| Error::Refused(cause.0))?;
        return sweep::page(&books, typed, &books.runs(typed)?, goal.as_ref(), is_live);
    }
    // One run is only plotted, so its metric needs no direction.
    let goal = goal.and_then(Result::ok);
    let metric = goal.as_ref().map(|goal| goal.metric.as_str()).or(metric);
    let run = run.map(|name| books.only_run(name)).transpose()?;
    let of_team = team.map(|team| books.accounts_of_team(team)).transpose()?;
    let payers = run.map(|run| books.accounts_of_runs(&[run])).or(of_team);
    let advised = Advised::of(&books, unread_for(), payers.as_ref())?;
    let subject = Subject { advised, books, run, team, period, payers, is_live };
    match run {
        Some(run) => run::page(&subject, run, metric),
        None => pool::page(&subject),
    }
}
