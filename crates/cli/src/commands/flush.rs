//! `tender flush`: store what an ended or killed run left on this machine.

use anyhow::{Result, bail};
use serde_json::json;
use tender_pool::Name;

use super::run::Console;
use crate::context::Context;
use crate::terminal::{self, say, units};

#[derive(clap::Args)]
pub(crate) struct Flush {
    /// One run [default: every run of this pool]
    run: Option<Name>,
}

impl Flush {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let (pool, spools) = (context.open()?, context.spools()?);
        let finished = tender_run::flush(&pool, &spools, self.run.as_ref(), &Console)?;
        let mut left = tender_run::spooled(&spools);
        if let Some(run) =
            self.run.as_ref().filter(|run| finished == 0 && !pool.state().runs.contains_key(*run))
        {
            let is_here = left.iter().any(|spool| spool.run == *run);
            anyhow::ensure!(is_here, "there is no run named {run}; `tender status` lists the runs");
        }
        left.retain(|spool| {
            !spool.waiting.is_empty() && self.run.as_ref().is_none_or(|run| spool.run == *run)
        });
        let (here, elsewhere): (Vec<_>, Vec<_>) =
            left.into_iter().partition(|spool| spool.pool == pool.location().to_string());
        for spool in elsewhere {
            terminal::note(&format!(
                "{} also has checkpoints here, for another pool; run `tender flush --pool '{}'`",
                spool.run, spool.pool
            ));
        }
        match finished {
            _ if context.json => terminal::json(&json!({"flushed": finished, "waiting": here})),
            0 if here.is_empty() => say!("nothing is waiting"),
            _ => say!("flushed {}", units::count(finished, "attempt")),
        }?;
        if let Some(spool) = here.first() {
            bail!(
                "{} still has {} waiting; `tender status` shows its progress",
                spool.run,
                units::count(spool.waiting.len(), "checkpoint")
            );
        }
        Ok(())
    }
}
