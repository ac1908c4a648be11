//! The `tender` command. Results go to stdout, and everything else to stderr.

mod commands;
mod context;
mod help;
mod terminal;

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tender_client::{Usage, locate};

/// The system's allocator gives each large buffer back to the kernel, and a `get` then spends a
/// fifth of its time in page faults.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Storage for ML training: one shared, versioned, compressed pool, and a bill for each run.
#[derive(Parser)]
#[command(name = "tender", version, max_term_width = 100)]
struct Arguments {
    #[command(subcommand)]
    command: commands::Command,
    /// A folder or bucket URL [default: TENDER_POOL, else tender.toml, else one in your data folder]
    #[arg(long, global = true, value_name = "URL", help_heading = "Global options")]
    pool: Option<OsString>,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,
}

fn command_line() -> clap::Command {
    help::arranged(Arguments::command())
}

fn main() -> ExitCode {
    if tender_run::serve_if_witness() || tender_run::serve_if_writer() {
        return ExitCode::SUCCESS;
    }
    if let Some(status) = tender_run::serve_if_stand_in() {
        return status;
    }
    tender_run::heed_signals_as_first_process();
    let Arguments { command, pool, json } =
        Arguments::from_arg_matches(&command_line().get_matches())
            .unwrap_or_else(|error| error.exit());
    let located = pool.as_deref().map(locate).transpose();
    match located.and_then(|_| command.execute(&context::Context::new(pool, json))) {
        Ok(code) => code,
        // The reader has what it wanted, as `head` does.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            terminal::fail(&error);
            let is_overspent = error.is::<commands::Overspent>();
            ExitCode::from(if error.is::<Usage>() {
                2
            } else if is_overspent {
                3
            } else {
                1
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_help_says_what_every_argument_is() {
        let mut commands = vec![super::Arguments::command()];
        while let Some(command) = commands.pop() {
            for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
                let help = argument.get_help().map(ToString::to_string).unwrap_or_default();
                assert!(help.starts_with(char::is_alphabetic), "{command} {}", argument.get_id());
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
