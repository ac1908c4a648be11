//! A file for each command.

mod adopt;
mod advise;
mod audit;
mod cat;
mod completions;
mod copy;
mod cost;
mod diff;
mod doctor;
mod estate;
mod export;
mod files;
mod flush;
mod get;
mod init;
mod ls;
mod mount;
mod note;
mod plan;
mod prices;
mod put;
mod rename;
mod report;
mod rm;
mod run;
mod serve;
mod settings;
mod show;
mod status;
mod tag;
mod thaw;
mod tidy;
mod undelete;
mod verify;
mod warm;
mod watch;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use tender_client::Usage;
use tender_pool::PathContext;

use crate::context::Context;

const REF_HELP: &str = "A version: NAME for the newest, NAME@3, NAME@step=500, NAME@TAG, NAME@best=METRIC or PREFIX/@best=METRIC";

/// A budget check that has failed. It has an exit status of its own.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Overspent(String);

/// How to print rows.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Sheets {
    Table,
    Json,
    Csv,
}

/// A name, with or without a `/` after it.
fn name_or_prefix(text: &str) -> tender_pool::Result<tender_pool::Name> {
    text.trim().trim_end_matches('/').parse()
}

/// How many refs a line of `show` or `rm` names.
const REFS_SHOWN: usize = 8;

fn is_same_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// Replaces a file only if it begins as the new text does, and so is an earlier one of its kind.
fn write_own(file: &Path, text: &str) -> Result<()> {
    let mark = text.get(..24).unwrap_or(text);
    let is_foreign = file.is_file()
        && tender_client::read_text(file)
            .map_or(true, |old| !old.is_empty() && !old.starts_with(mark));
    anyhow::ensure!(
        !is_foreign,
        "{} holds something else; remove it, or name another file",
        file.display()
    );
    Ok(std::fs::write(file, text).at(file)?)
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Run a training job: resume it, store its checkpoints, and print its bill
    Run(Box<run::Run>),
    /// Show each run's state, and the saves on this machine that are not stored yet
    Status(status::Status),
    /// Store what an ended or killed run left on this machine
    Flush(flush::Flush),
    /// Show what a run, several runs or the whole pool has cost
    Cost(cost::Cost),
    /// List what would cost less, with the rule or command for each
    Advise(advise::Advise),
    /// Write an HTML page on the pool, a team, a run, a sweep, an audit or a plan
    Report(Box<report::Report>),
    /// Show what a folder, a bucket or a listing costs, and what of it is waste
    Audit(Box<audit::Audit>),
    /// Show what several pools, buckets and folders cost together, by place and by team
    Estate(Box<estate::Estate>),
    /// Bring the runs, models and datasets of a folder or a bucket into the pool
    Adopt(adopt::Adopt),
    /// Work out what a run will need and cost, before it starts
    Plan(Box<plan::Plan>),
    /// Measure this machine, check its pool, and say what to fix
    Doctor(doctor::Doctor),
    /// Make a pool in a folder or a bucket
    Init(init::Init),
    /// Store a folder, a file, a bucket's objects or a Hugging Face repo under a name
    Put(put::Put),
    /// Write a version to a folder or a bucket, as plain files
    Get(get::Get),
    /// Write a checkpoint's weights as safetensors, with their config
    Export(export::Export),
    /// Show a version as a folder, fetching what is read
    Mount(mount::Mount),
    /// Fill this machine's cache with a version
    Warm(warm::Warm),
    /// Serve the pool to other machines and Hugging Face clients, with live reports
    Serve(serve::Serve),
    /// List runs and datasets, or one's versions, or rank checkpoints by a metric
    Ls(ls::Ls),
    /// Show a version's metrics and messages, what made it, and what was made from it
    Show(show::Show),
    /// Print each new checkpoint once, or run a command for it
    Watch(watch::Watch),
    /// List the files of a version
    Files(files::Files),
    /// Write one file of a version to stdout
    Cat(cat::Cat),
    /// List the files, metrics, config keys and tensors that differ between two versions
    Diff(diff::Diff),
    /// Give a version a tag, which protects it from rules, or remove one
    Tag(tag::Tag),
    /// Add scores or a message to a version
    Note(note::Note),
    /// Give a run, or any other name, a new name
    Rename(rename::Rename),
    /// Copy a version to another pool
    Copy(copy::Copy),
    /// Move versions or runs to the trash
    Rm(rm::Rm),
    /// Bring versions or runs back from the trash
    Undelete(undelete::Undelete),
    /// Check that what is stored can be read, repair what can be, and name the rest
    Verify(verify::Verify),
    /// Show or change the pool's rules, prices, teams and budgets
    #[command(subcommand)]
    Settings(settings::Settings),
    /// Apply the rules on what to keep, and free the space that nothing needs
    Tidy(tidy::Tidy),
    /// Make an archived version readable
    Thaw(thaw::Thaw),
    /// Print completions for a shell
    Completions(completions::Completions),
}

impl Command {
    pub(crate) fn execute(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Cat(_) | Self::Completions(_) if context.json => {
                Err(Usage("this command has no JSON form".into()).into())
            }
            Self::Run(command) => return Ok(command.execute(context)),
            Self::Status(command) => command.execute(context),
            Self::Flush(command) => command.execute(context),
            Self::Cost(command) => command.execute(context),
            Self::Advise(command) => command.execute(context),
            Self::Report(command) => command.execute(context),
            Self::Audit(command) => command.execute(context),
            Self::Estate(command) => command.execute(context),
            Self::Adopt(command) => command.execute(context),
            Self::Plan(command) => command.execute(context),
            Self::Doctor(command) => command.execute(context),
            Self::Init(command) => command.execute(context),
            Self::Put(command) => command.execute(context),
            Self::Get(command) => command.execute(context),
            Self::Export(command) => command.execute(context),
            Self::Mount(command) => command.execute(context),
            Self::Warm(command) => command.execute(context),
            Self::Serve(command) => command.execute(context),
            Self::Ls(command) => command.execute(context),
            Self::Show(command) => command.execute(context),
            Self::Watch(command) => command.execute(context),
            Self::Note(command) => command.execute(context),
            Self::Rename(command) => command.execute(context),
            Self::Files(command) => command.execute(context),
            Self::Cat(command) => command.execute(context),
            Self::Diff(command) => command.execute(context),
            Self::Tag(command) => command.execute(context),
            Self::Copy(command) => command.execute(context),
            Self::Rm(command) => command.execute(context),
            Self::Undelete(command) => command.execute(context),
            Self::Verify(command) => command.execute(context),
            Self::Settings(command) => command.execute(context),
            Self::Tidy(command) => command.execute(context),
            Self::Thaw(command) => command.execute(context),
            Self::Completions(command) => command.execute(),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
