use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use rust_decimal::Decimal;
use tender_pool::{Name, Pool, Progress, Version};
use tender_run::{Ended, Launch, Observer};

use super::{cost, ls};
use crate::context::Context;
use crate::terminal::{self, Bar};

/// From `sysexits.h`: a service is unavailable, and a failure is temporary.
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
    /// How many accelerators the job holds [default: 1, if a price is given]
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Dollars for one accelerator for one hour
    #[arg(long, value_name = "USD", value_parser = price)]
    gpu_price: Option<Decimal>,
    /// The most that unstored checkpoints may take on this machine [default: half of the free space]
    #[arg(long, value_name = "SIZE", value_parser = tender_policy::parse_bytes)]
    spool_cap: Option<u64>,
    /// The job
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn price(text: &str) -> Result<Decimal, &'static str> {
    let price = text.trim().trim_start_matches('$').parse().ok();
    price
        .filter(|price| (Decimal::ZERO..Decimal::from(1_000_000)).contains(price))
        .ok_or("write dollars an hour, such as 2.50")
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

    fn show(&self, label: &str, progress: Arc<Progress>) -> Box<dyn Send> {
        Box::new(Bar::of(label, progress))
    }
}

impl Run {
    pub(super) fn execute(self, context: &Context) -> ExitCode {
        let name = self.name.clone();
        let (pool, ended) = match self.launch(context) {
            Ok(ran) => ran,
            Err(error) => {
                terminal::fail(&error.context("the job was not started"));
                return NOT_STARTED.into();
            }
        };
        if ended.is_stored {
            match cost::render(&pool, &name, context.json) {
                Ok(bill) => terminal::aside(&format!("\n{bill}")),
                Err(error) => {
                    terminal::warn(&format!("no bill: {error:#}; try `tender cost {name}`"))
                }
            }
        }
        ExitCode::from(if ended.code == 0 && !ended.is_stored { NOT_STORED } else { ended.code })
    }

    fn launch(self, context: &Context) -> Result<(Pool, Ended)> {
        let launch = Launch {
            name: self.name,
            out: self.out,
            command: self.command,
            accelerators: self.gpus.or(self.gpu_price.map(|_| 1)),
            accelerator_price: self
                .gpu_price
                .or(self.gpus.filter(|&gpus| gpus == 0).map(Decimal::from))
                .map(|price| price.to_string()),
            spools: context.spools()?,
            spool_cap: self.spool_cap,
        };
        let pool = context.open()?;
        let ended = tender_run::run(&pool, &launch, &Console)?;
        Ok((pool, ended))
    }
}
