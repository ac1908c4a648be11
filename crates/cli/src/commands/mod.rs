//! A file for each command.

mod cat;
mod copy;
mod cost;
mod diff;
mod files;
mod flush;
mod get;
mod init;
mod ls;
mod mount;
mod prices;
mod put;
mod rm;
mod run;
mod serve;
mod settings;
mod status;
mod tag;
mod thaw;
mod tidy;
mod undelete;
mod verify;
mod warm;

use std::process::ExitCode;

use anyhow::Result;

use crate::context::Context;

/// A mistake in the command line that the parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(String);

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Run a training job: resume it, store its checkpoints, and print its bill
    Run(run::Run),
    /// Show runs, and the checkpoints that wait on this machine
    Status(status::Status),
    /// Store what an ended or killed run left on this machine
    Flush(flush::Flush),
    /// Show what a run has cost
    Cost(cost::Cost),
    /// Make a pool in a folder or a bucket
    Init(init::Init),
    /// Store a folder, a file, a bucket's objects or a Hub repository as the next version of a name
    Put(put::Put),
    /// Write a version to a folder or a bucket, as plain files
    Get(get::Get),
    /// Show a version as a folder, fetching what is read
    Mount(mount::Mount),
    /// Fill this machine's cache with a version
    Warm(warm::Warm),
    /// Be a cache for other machines' Tenders and Hub clients
    Serve(serve::Serve),
    /// List the names, or the versions of one
    Ls(ls::Ls),
    /// List the files of a version
    Files(files::Files),
    /// Write one file of a version to stdout
    Cat(cat::Cat),
    /// List what differs between two versions
    Diff(diff::Diff),
    /// Give a version a tag, or remove one
    Tag(tag::Tag),
    /// Copy a version to another pool
    Copy(copy::Copy),
    /// Move versions to the trash
    Rm(rm::Rm),
    /// Bring a version back from the trash
    Undelete(undelete::Undelete),
    /// Check that what is stored can be read, and name what cannot
    Verify(verify::Verify),
    /// Show or change what the team has agreed on
    #[command(subcommand)]
    Settings(settings::Settings),
    /// Apply the rules, and free the space that nothing needs
    Tidy(tidy::Tidy),
    /// Make an archived version readable
    Thaw(thaw::Thaw),
}

impl Command {
    pub(crate) fn execute(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Run(command) => return Ok(command.execute(context)),
            Self::Status(command) => command.execute(context),
            Self::Flush(command) => command.execute(context),
            Self::Cost(command) => command.execute(context),
            Self::Init(command) => command.execute(context),
            Self::Put(command) => command.execute(context),
            Self::Get(command) => command.execute(context),
            Self::Mount(command) => command.execute(context),
            Self::Warm(command) => command.execute(context),
            Self::Serve(command) => command.execute(context),
            Self::Ls(command) => command.execute(context),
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
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
