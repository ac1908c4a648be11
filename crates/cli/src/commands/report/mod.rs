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
use tender_lifecycle::Books;
use tender_policy::{Goal, parse_age};
use tender_pool::{Error, PathContext, Pool};
use tender_web::page::Page;

use super::advise::{Advised, UNREAD_FOR};
use super::{Usage, audit, plan};
use crate::context::Context;
use crate::terminal::{self, say};

#[derive(clap::Args)]
#[command(disable_help_subcommand = true)]
pub(crate) struct Report {
    #[command(subcommand)]
    other: Option<Other>,
    /// One run, or PREFIX/ to compare several; if it is named audit or plan, put -- before it [default: the whole pool]
    run: Option<String>,
    /// What to plot and rank by: METRIC, METRIC:min or METRIC:max [default: a score from a note, else an evaluation, else the loss]
    #[arg(long, requires = "run")]
    metric: Option<String>,
    /// Where to write the page; - is standard output
    #[arg(long, short, value_name = "FILE", global = true, default_value = "report.html")]
    output: PathBuf,
}

#[derive(clap::Subcommand)]
enum Other {
    /// A page on storage that is no pool, as `tender audit` sees it
    Audit(Box<audit::Scope>),
    /// A page on a run to come, as `tender plan` sees it
    Plan(Box<plan::Scenario>),
}

impl Report {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let (output, is_piped) = (&self.output, self.output.as_os_str() == "-");
        let fault = match &self.other {
            Some(_) if self.run.is_some() => "give a RUN, or audit, or plan, and not two of them",
            Some(Other::Audit(scope)) if scope.has_source(output) => "--output is being audited",
            Some(Other::Plan(scenario)) if scenario.has_file(output) => "--output is the plan file",
            _ if is_piped && context.json => "--json and --output - both need standard output",
            _ => "",
        };
        if !fault.is_empty() {
            return Err(Usage(fault.into()).into());
        }
        // Before an audit, which may take minutes.
        if output.is_dir() {
            bail!("{} is a folder; give --output a file's name", output.display());
        }
        if let Some(folder) = output.parent().filter(|folder| *folder != "") {
            folder.metadata().at(folder)?;
        }
        let page = match &self.other {
            Some(Other::Audit(scope)) => scope.page(context)?,
            Some(Other::Plan(scenario)) => scenario.page(context)?,
            None => of_pool(&context.open()?, self.run.as_deref(), self.metric.as_deref(), false)?,
        };
        let html = page.to_html();
        if is_piped {
            return terminal::print(&html);
        }
        std::fs::write(output, &html).at(output)?;
        let path = output.as_os_str().as_encoded_bytes();
        match context.json {
            true => {
                terminal::json(&terminal::with_path(json!({"bytes": html.len()}), "path", path))
            }
            false => say!("wrote {}", tender_pool::show_path(path)),
        }
    }
}

pub(super) fn live(pool: &Pool, run: Option<&str>) -> tender_pool::Result<Page> {
    of_pool(pool, run, None, true)
}

fn of_pool(
    pool: &Pool,
    run: Option<&str>,
    metric: Option<&str>,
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
    let unread_for = parse_age(UNREAD_FOR).map_err(|cause| Error::Refused(cause.0))?;
    let subject = Subject { advised: Advised::of(&books, unread_for, run)?, books, run, is_live };
    match run {
        Some(run) => run::page(&subject, run, metric),
        None => pool::page(&subject),
    }
}
