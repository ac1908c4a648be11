//! `tender status`: show each run's state, and the saves that are not stored yet.

use anyhow::{Result, bail};
use jiff::Timestamp;
use serde::Serialize;
use tender_client::budgets::overspend;
use tender_lifecycle::Books;
use tender_policy::Settings;
use tender_pool::{Name, Outcome, Ref, Run, Selector, State, show_path};
use tender_run::Spooled;

use crate::context::Context;
use crate::terminal::{self, TextTable, units};

#[derive(clap::Args)]
pub(crate) struct Status {
    /// A run, or the start of some names, ending in '/' [default: every run]
    run: Option<String>,
}

#[derive(Serialize)]
struct StatusRow<'a> {
    run: &'a Name,
    state: &'static str,
    attempt: u32,
    owner: &'a str,
    started: Timestamp,
    /// The job's command, with secrets masked. Empty if it has been erased.
    command: Vec<String>,
    git_commit: Option<&'a str>,
    nodes: u32,
    keep: Option<&'a str>,
    keep_optimizer: Option<&'a str>,
    resumed_from: Option<&'a str>,
    inputs: Vec<InputRow<'a>>,
    /// The version that the run's name means. `step` is its step.
    checkpoint: Option<String>,
    step: Option<u64>,
    /// Whether `checkpoint` has NaN weights. If so, `last_finite` is the last one before it with
    /// none.
    diverged: bool,
    last_finite: Option<String>,
    /// The saves captured on this machine and not stored yet.
    waiting: Vec<&'a String>,
    waiting_bytes: u64,
}

#[derive(Serialize)]
struct InputRow<'a> {
    r#ref: String,
    path: &'a str,
    /// The bytes read, as of the attempt's last report.
    read_bytes: Option<u64>,
}

impl Status {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let location = context.location()?.to_string();
        let typed = self.run.as_deref().map(str::trim);
        let is_wanted = |name: &Name| {
            typed.is_none_or(|run| {
                run == name.as_str() || run.ends_with('/') && name.as_str().starts_with(run)
            })
        };
        let mut spools = tender_run::spooled(&context.spools()?);
        spools.retain(|spool| spool.pool == location && is_wanted(&spool.run));
        let pool = context.open().inspect_err(|_| {
            for spool in spools.iter().filter(|spool| !spool.waiting.is_empty()) {
                terminal::note(&format!(
                    "{} has {} waiting on this machine",
                    spool.run,
                    spool.waiting.join(", ")
                ));
            }
        })?;
        let state = pool.state();
        let runs = state.runs.iter().filter(|(name, run)| is_wanted(name) && !run.is_removed);
        let mut rows: Vec<_> =
            runs.filter_map(|(name, run)| row(&state, name, run, &spools)).collect();
        if let Some(run) = self.run.as_ref().filter(|_| rows.is_empty()) {
            bail!("there is no run named {run}; `tender status` lists the runs");
        }
        let shown = rows.iter_mut().filter(|row| context.json || typed == Some(row.run.as_str()));
        let read_command = |row: &mut StatusRow<'_>| {
            pool.command_of(&state.runs[row.run].attempts[&row.attempt])
                .map(|command| row.command = command)
        };
        pool.for_each(shown, read_command, Ok)?;
        if Settings::parse(&state.settings).is_ok_and(|settings| settings.has_dollar_budget()) {
            let books = Books::open(&pool)?;
            books
                .budgets(books.this_month())
                .iter()
                .filter_map(overspend)
                .for_each(|text| terminal::warn(&text));
        }
        if context.json {
            return terminal::json(&rows);
        }
        let mut table = TextTable::new([
            "RUN",
            "STATE",
            ">ATTEMPT",
            "OWNER",
            "STARTED",
            "CHECKPOINT",
            ">STEP",
            "WAITING HERE",
        ]);
        for row in &rows {
            table.row([
                row.run.to_string(),
                row.state.into(),
                row.attempt.to_string(),
                row.owner.into(),
                units::time(row.started),
                row.checkpoint.clone().unwrap_or("-".into())
                    + if row.diverged { " (NaN)" } else { "" },
                row.step.map_or("-".into(), |step| step.to_string()),
                match row.waiting.len() {
                    0 => "-".into(),
                    count => format!(
                        "{}, {}",
                        units::count(count, "checkpoint"),
                        units::bytes(row.waiting_bytes)
                    ),
                },
            ]);
        }
        let details = rows.iter().filter(|row| typed == Some(row.run.as_str())).map(|row| {
            let command = if row.command.is_empty() { "erased".into() } else { show_path(row.command.join(" ").as_bytes()) };
            let commit = show_path(row.git_commit.unwrap_or("unknown").as_bytes());
            let flags = [("--keep", row.keep), ("--keep-optimizer", row.keep_optimizer)];
            let rules = flags.map(|(flag, rule)| {
                rule.map(|rule| format!("rule:    {flag} {}\n", show_path(rule.as_bytes())))
            });
            let inputs = row.inputs.iter().map(|InputRow { r#ref, path, read_bytes }| {
                let read = read_bytes.map_or("an unknown amount".into(), units::bytes);
                format!("data:    {ref} at {}; {read} read\n", show_path(path.as_bytes()))
            });
            let finite = row.last_finite.iter().map(|finite| format!("NaN:     the newest checkpoint has NaN weights; a relaunch goes back to {finite}\n"));
            format!(
                "\ncommand: {command}\ncommit:  {commit}\nnodes:   {}\n{}",
                row.nodes,
                String::from_iter(inputs.chain(rules.into_iter().flatten()).chain(finite))
            )
        });
        terminal::print(&format!("{table}{}", String::from_iter(details)))
    }
}

fn row<'a>(
    state: &'a State,
    name: &'a Name,
    run: &'a Run,
    spools: &'a [Spooled],
) -> Option<StatusRow<'a>> {
    let attempt = run.attempts.values().next_back()?;
    let spools = || spools.iter().filter(move |spool| spool.run == *name);
    let has_lease = state.leases.values().any(|lease| lease.run.as_ref() == Some(name));
    let local = spools().find(|spool| spool.attempt == attempt.number);
    let newest = state.resolve(&Ref { name: name.clone(), selector: Selector::Newest }).ok();
    let reads = run.reports.get(&attempt.number).map_or(&[][..], |report| &report.reads);
    let own = attempt.inputs.iter().map(|input| (input.version.to_string(), input));
    let foreign = attempt.foreign_inputs.iter();
    let foreign = foreign.map(|other| (other.reference(), &other.input));
    let inputs = own.chain(foreign).enumerate().map(|(index, (r#ref, input))| InputRow {
        r#ref,
        path: &input.path,
        read_bytes: reads.get(index).and_then(|read| read.bytes),
    });
    Some(StatusRow {
        inputs: inputs.collect(),
        run: name,
        state: match (run.reports.get(&attempt.number).and_then(|report| report.outcome), local) {
            (Some(Outcome::Succeeded), _) => "succeeded",
            (Some(Outcome::Failed), _) => "failed",
            (Some(Outcome::Preempted), _) => "preempted",
            (None, Some(spool)) if spool.running => "running",
            (None, Some(_)) => "unflushed",
            // From another machine, a job that died looks like one that is between checkpoints.
            (None, None) if has_lease => "open",
            (None, None) => "lost",
        },
        attempt: attempt.number,
        owner: &attempt.owner,
        started: attempt.started,
        command: Vec::new(),
        git_commit: attempt.git_commit.as_deref(),
        nodes: attempt.nodes,
        keep: attempt.keep.as_deref(),
        keep_optimizer: attempt.keep_optimizer.as_deref(),
        resumed_from: attempt.resumed_from.as_deref(),
        checkpoint: newest.as_ref().map(ToString::to_string),
        diverged: newest.as_ref().is_some_and(|version| version.nans() > 0),
        last_finite: newest
            .as_ref()
            .and_then(|version| state.last_finite_before(version))
            .map(ToString::to_string),
        step: newest.and_then(|version| version.step),
        waiting: spools().flat_map(|spool| &spool.waiting).collect(),
        waiting_bytes: spools().map(|spool| spool.bytes).sum(),
    })
}
