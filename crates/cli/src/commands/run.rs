//! `tender run`: run a training job, resume it and store its checkpoints.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rust_decimal::Decimal;
use tender_policy::{Invalid, Keep, parse_duration, parse_usd};
use tender_pool::{Name, Pool, Progress, Ref, Version};
use tender_run::{Accelerators, Data, Ended, Launch, Node, Observer, Start};

use super::settings::DeltasFlag;
use super::{cost, ls};
use crate::context::Context;
use crate::terminal::{self, Bar};

/// The `sysexits.h` status for an unavailable service. `NOT_STORED` is that for a temporary
/// failure.
const NOT_STARTED: u8 = 69;
const NOT_STORED: u8 = 75;

#[derive(clap::Args)]
#[command(
    after_help = "Exits with the job's status; with 69 if the job could not safely start; and with 75 if it succeeded but something is not stored yet."
)]
pub(crate) struct Run {
    /// The run. Launching the same name again resumes it
    #[arg(long, value_name = "RUN")]
    name: Name,
    /// The folder that the job writes its checkpoints to, and resumes from
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Show the job a version as a folder: mounted where FUSE works, and otherwise staged. POOL#REF:PATH reads it from another pool. May be repeated
    #[arg(long, value_name = "REF:PATH")]
    data: Vec<Data>,
    /// Stage --data as ordinary files, even where FUSE works
    #[arg(long, requires = "data")]
    stage: bool,
    /// Which checkpoints to keep, from last=N, log, every=STEPS, hourly, daily, weekly, monthly, best=N:METRIC:min|max and within=AGE, joined by commas [default: all, unless the settings have a rule]
    #[arg(long, value_name = "RULE", value_parser = Keep::of_versions)]
    keep: Vec<Keep>,
    /// Which of them keep their optimizer state; the others are stripped to their weights. With until_finished, none does once the run has finished [default: all]
    #[arg(long, value_name = "RULE")]
    keep_optimizer: Vec<Keep>,
    /// Start from this checkpoint: an earlier one of this run to roll back, or another run's to fork
    #[arg(long, value_name = "REF")]
    from: Option<Ref>,
    /// Start over. The checkpoints so far stay in the pool, and logs in --out stay there
    #[arg(long)]
    fresh: bool,
    /// Go on with a run that has finished
    #[arg(long)]
    again: bool,
    /// Take a run that is someone else's, or that another job is still running
    #[arg(long)]
    take_over: bool,
    /// This node's number, from 0, and the count of nodes [default: from Slurm, torchrun or SkyPilot, else 0/1]
    #[arg(long, value_name = "I/N")]
    node: Option<Node>,
    /// How long to wait for the other nodes to start
    #[arg(long, value_name = "DURATION", value_parser = time, default_value = "15min")]
    join_timeout: Duration,
    /// Give every node the whole checkpoint as ordinary files, and not only the shards that its ranks read
    #[arg(long)]
    restore_all: bool,
    /// Be gone this long after a signal, killing the job if it has not ended [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = time)]
    grace: Option<Duration>,
    /// How often logs and other output are stored while the job runs; 0 for only at its end
    #[arg(long, value_name = "DURATION", value_parser = time, default_value = "10min")]
    output_every: Duration,
    /// How many GPUs the job holds, on all its nodes: 64, or 64xH100 [default: those that it can see]
    #[arg(long, value_name = "N[xMODEL]", value_parser = gpus)]
    gpus: Option<(u32, Option<String>)>,
    /// Their model, such as H100, by which they are priced [default: as the driver says]
    #[arg(long, value_name = "MODEL")]
    gpu_type: Option<String>,
    /// Dollars for one GPU for one hour [default: from the settings, else the price book]
    #[arg(long, value_name = "USD", value_parser = parse_usd)]
    gpu_price: Option<Decimal>,
    /// The most room that copies of unstored saves may take on this machine [default: half of the free space]
    #[arg(long, value_name = "SIZE", value_parser = tender_policy::parse_bytes)]
    spool_cap: Option<u64>,
    /// deferred lets the job go on once its tensors are copied, and Tender writes the file; with plain the job writes it
    #[arg(long, value_enum, ignore_case = true, default_value = "deferred")]
    saves: SaveMode,
    #[command(flatten)]
    deltas: DeltasFlag,
    /// For `tender.run` in Python: the process that is the job
    #[arg(long, hide = true)]
    inside: Option<u32>,
    /// The job
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum SaveMode {
    Deferred,
    Plain,
}

/// Parses a duration. A bare number is seconds, as it is to Slurm and Kubernetes.
fn time(text: &str) -> Result<Duration, Invalid> {
    let is_bare = text.trim().parse::<f64>().is_ok();
    parse_duration(&format!("{}{}", text.trim(), if is_bare { "s" } else { "" }))
        .map(|time| time.unsigned_abs())
}

fn gpus(text: &str) -> Result<(u32, Option<String>), &'static str> {
    let (count, model) = tender_plan::count_and_model(text.trim()).unzip();
    let count =
        count.unwrap_or(text).trim().parse().or(Err("write a count, such as 8 or 8xH100"))?;
    Ok((count, model.map(|model| model.trim().into())))
}

fn status_of(ended: &Ended) -> u8 {
    if ended.code == 0 && !ended.is_stored { NOT_STORED } else { ended.code }
}

/// Tells the user on stderr, since stdout is the job's.
pub(super) struct Console;

impl Observer for Console {
    fn note(&self, message: &str) {
        terminal::note(message);
    }

    fn warn(&self, message: &str) {
        terminal::warn(message);
    }

    fn stored(&self, version: &Version) {
        terminal::note(&ls::stored_line(version));
    }

    fn overrun(&self, overrun: &tender_lifecycle::Overrun) {
        terminal::warn(&tender_client::over_budget(overrun));
    }

    fn show(&self, label: &str, progress: Arc<Progress>) -> Box<dyn Send> {
        Box::new(Bar::of(label, progress))
    }

    fn leave(&self, ended: &Ended) -> ! {
        std::process::exit(status_of(ended).into())
    }
}

impl Run {
    pub(super) fn execute(self, context: &Context) -> ExitCode {
        let name = self.name.clone();
        let node =
            self.node.unwrap_or_else(|| Node::from_variables(|name| std::env::var(name).ok()));
        let has_deadline = self.grace.is_some();
        let (pool, ended) = match self.launch(context, node) {
            Ok(ran) => ran,
            Err(error) => {
                terminal::fail(&error.context("the job was not started"));
                return NOT_STARTED.into();
            }
        };
        // A bill reads the journal, and the grace has no time for that.
        if ended.is_stored && node.index == 0 && !(has_deadline && ended.was_preempted) {
            match cost::after_run(&pool, &name, context.json) {
                Ok(bill) => terminal::aside(&format!("\n{bill}")),
                Err(error) => {
                    terminal::warn(&format!("no bill: {error:#}; try `tender cost {name}`"))
                }
            }
            pool.record_rest();
        }
        status_of(&ended).into()
    }

    fn launch(self, context: &Context, node: Node) -> Result<(Pool, Ended)> {
        let (layouts, spools, pool) = (context.layouts()?, context.spools()?, context.open()?);
        let launch = Launch {
            name: self.name,
            out: self.out,
            data: self.data,
            stage: self.stage,
            restores_all: self.restore_all,
            command: self.command,
            inside: self.inside,
            defers_saves: self.saves == SaveMode::Deferred,
            layouts,
            deltas: self.deltas.in_force(&pool),
            keep: Keep::union(&self.keep).map(|rule| rule.to_string()),
            keep_optimizer: Keep::union(&self.keep_optimizer).map(|rule| rule.to_string()),
            start: Start {
                from: self.from,
                fresh: self.fresh,
                again: self.again,
                take_over: self.take_over,
            },
            node,
            join_timeout: self.join_timeout,
            grace: self.grace,
            output_every: self.output_every,
            accelerators: Accelerators {
                count: self.gpus.as_ref().map(|(count, _)| *count),
                model: self.gpu_type.or(self.gpus.and_then(|(_, model)| model)),
                price: self.gpu_price.map(|price| price.to_string()),
            }
            .completed(node),
            spools,
            spool_cap: self.spool_cap,
        };

        let ended = tender_run::run(&pool, &launch, &Console)?;
        Ok((pool, ended))
    }
}
