//! `tender rm`: move versions or runs to the trash.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::json;
use tender_client::Remove;

use crate::context::Context;
use crate::terminal::{self, say, units};

#[derive(clap::Args)]
pub(crate) struct Rm {
    /// A version; or with --all or --run a name, or the start of some names, ending in '/'
    #[arg(value_name = "REF", required = true)]
    references: Vec<String>,
    /// Skip the trash, or take a version out of it. This cannot be undone
    #[arg(long)]
    now: bool,
    /// Remove every version of a bare name
    #[arg(long)]
    all: bool,
    /// Remove these runs whole, with their output and their attempts, so that their names are free
    #[arg(long)]
    run: bool,
    /// Remove no version, and erase the commands that these runs have recorded
    #[arg(long, conflicts_with_all = ["now", "all", "run"])]
    commands: bool,
    /// Show what would be removed and what was made from it, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Rm {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        if self.commands {
            return self.erase_commands(context);
        }
        let Self { references, now, all, run, dry_run, .. } = self;
        let remove = Remove { references, all, run, now, dry_run };
        let removed = remove.execute(context, || context.open())?;
        if context.json {
            return terminal::json(&remove.json(&removed));
        }
        for version in &removed.versions {
            let made = removed
                .descendants
                .get(&version.to_string())
                .map(|all| tender_pool::first_few(super::REFS_SHOWN, all));
            match made {
                Some(made) if dry_run => say!("would remove {version}; made from it: {made}"),
                _ if dry_run => say!("would remove {version}"),
                _ if run => Ok(()),
                _ if now => say!("removed {version}; `tender tidy --apply` frees its space"),
                _ => {
                    say!("moved {version} to the trash; `tender undelete {version}` brings it back")
                }
            }?;
        }
        removed.runs.iter().try_for_each(|run| match (dry_run, now) {
            (true, _) => say!("would remove the run {run}"),
            (_, true) => say!("removed the run {run}; `tender tidy --apply` frees its space"),
            _ => say!("moved the run {run} to the trash; `tender undelete {run}/` brings it back"),
        })
    }

    fn erase_commands(&self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        let (state, mut erased) = (pool.state(), BTreeMap::new());
        for typed in self.references.iter().map(|text| text.trim()) {
            let is_meant =
                |name: &str| name == typed || typed.ends_with('/') && name.starts_with(typed);
            let runs =
                Vec::from_iter(state.runs.iter().filter(|(name, _)| is_meant(name.as_str())));
            anyhow::ensure!(
                !runs.is_empty(),
                "there is no run named {typed}; `tender status` lists the runs"
            );
            for (name, run) in runs {
                *erased.entry(name).or_insert(0) += pool.erase_commands(name, self.dry_run)?;
                if run.attempts.values().any(|attempt| !attempt.command.is_empty()) {
                    terminal::warn(&format!(
                        "an earlier Tender wrote commands of {name} in the journal, which cannot be edited; replace any secret in them"
                    ));
                }
            }
        }
        if pool.look_at_buckets().after_delete.contains_key(tender_pool::HOME_TIER) {
            terminal::warn(
                "the bucket keeps what is deleted; remove the older versions under commands/ too",
            );
        }
        if context.json {
            return terminal::json(&json!({"erased_commands": erased, "dry_run": self.dry_run}));
        }
        let verb = if self.dry_run { "would erase" } else { "erased" };
        erased.iter().try_for_each(|(run, count)| {
            say!("{verb} {} of {run}", units::count(*count, "command"))
        })
    }
}
