//! `tender watch`: print each new checkpoint once, or run a command for it.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use jiff::SignedDuration;
use tender_client::version_json;
use tender_policy::parse_age;
use tender_pool::Version;

use crate::context::Context;
use crate::terminal::{self, units};

#[derive(clap::Args)]
pub(crate) struct Watch {
    /// A run or any other name; or the start of some names, ending in '/'
    name: String,
    /// Deal with what is stored now, and exit
    #[arg(long)]
    once: bool,
    /// Exit once the runs have ended and their checkpoints are dealt with
    #[arg(long, conflicts_with = "once")]
    until_done: bool,
    /// The first time, pass over what is stored already
    #[arg(long)]
    new_only: bool,
    /// What to remember its place under [default: the command]
    #[arg(long, value_name = "TEXT")]
    id: Option<String>,
    /// How often to look
    #[arg(long, value_name = "DURATION", value_parser = parse_age, default_value = "5s")]
    every: SignedDuration,
    /// Run this for each checkpoint. {} and the variable TENDER_REF are its ref
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Watch {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let words = Vec::from_iter(self.command.iter().map(|word| word.as_encoded_bytes()));
        let id = self.id.clone().map_or_else(|| words.join(&0), String::into_bytes);
        let mut watch =
            tender_client::Watch::open(context, context.open()?, &self.name, &id, self.new_only)?;
        let (pool, mut failures) = (watch.pool().clone(), 0);
        loop {
            let Some(version) = watch.poll(self.once)? else {
                if self.once || self.until_done && watch.have_runs_ended() {
                    break;
                }
                std::thread::sleep(self.every.max(SignedDuration::from_millis(100)).unsigned_abs());
                continue;
            };
            if self.command.is_empty() {
                let line = if context.json {
                    version_json(&pool.state(), &version).to_string()
                } else {
                    version.to_string()
                };
                // A reader that has gone ends the watch, and has not had this checkpoint.
                writeln!(io::stdout(), "{line}")?;
            } else {
                watch.hold(&version);
                if !self.run(&version, &pool.location().to_string())? {
                    failures += 1;
                    continue;
                }
            }
            watch.finish()?;
        }
        ensure!(failures == 0, "the command failed for {}", units::count(failures, "checkpoint"));
        Ok(())
    }

    /// Runs the command for a version, and returns whether it succeeded. A ref is put only in a
    /// word of its own, so that no shell reads it.
    fn run(&self, version: &Version, pool: &str) -> Result<bool> {
        let fill = |pair: &[OsString]| {
            let is_key = |start: &str| {
                start.ends_with('=')
                    && start.chars().all(|c| c.is_alphanumeric() || "-_.+=".contains(c))
            };
            let is_script =
                pair[0].to_str().is_some_and(|flag| flag.starts_with('-') && flag.ends_with('c'));
            match pair[1].to_str().and_then(|word| word.strip_suffix("{}")) {
                Some(start) if start.is_empty() || is_key(start) && !is_script => {
                    format!("{start}{version}").into()
                }
                _ => pair[1].clone(),
            }
        };
        let status = Command::new(&self.command[0])
            .args(self.command.windows(2).map(fill))
            .env("TENDER_REF", version.to_string())
            .env("TENDER_POOL", pool)
            .status()
            .with_context(|| format!("{} cannot be run", self.command[0].display()))?;
        if !status.success() {
            terminal::warn(&format!(
                "the command failed for {version} ({status}); the next `tender watch` tries it again"
            ));
        }
        Ok(status.success())
    }
}
