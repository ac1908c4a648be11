use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use serde_json::json;
use tender_pool::{Pool, Ref, Selector, State, Version};

use super::Usage;
use crate::context::Context;
use crate::terminal::{self, say, units};

#[derive(clap::Args)]
pub(crate) struct Rm {
    /// A version; or with --all a name, or the start of some names, ending in '/'
    #[arg(value_name = "REF", required = true)]
    references: Vec<String>,
    /// Skip the trash, or take a version out of it. This cannot be undone
    #[arg(long)]
    now: bool,
    /// Remove every version of a bare name
    #[arg(long)]
    all: bool,
    /// Remove no version, and erase the commands that these runs have recorded
    #[arg(long, conflicts_with_all = ["now", "all"])]
    commands: bool,
    /// Show what would be removed, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Rm {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        if self.commands {
            return self.erase_commands(context);
        }
        let (starts, typed): (Vec<_>, Vec<_>) =
            self.references.iter().map(|text| text.trim()).partition(|text| text.ends_with('/'));
        let references = typed.into_iter().map(str::parse).collect::<Result<Vec<Ref>, _>>();
        let mut references = references.map_err(|error| Usage(error.to_string()))?;
        let bare = references.iter().filter(|reference| reference.selector == Selector::Newest);
        let bare = bare.map(|bare| bare.name.as_str()).chain(starts.iter().copied()).next();
        if let Some(bare) = bare.filter(|_| !self.all) {
            let name = if bare.ends_with('/') { "NAME" } else { bare };
            let advice = format!("write {name}@NUMBER, or add --all to remove every version");
            return Err(Usage(format!("{bare} is a name, not one version; {advice}")).into());
        }
        let pool = context.open()?;
        let before = pool.state();
        for start in starts {
            let names = before.names_under(start).filter(|(_, own)| !own.versions.is_empty());
            let below = Vec::from_iter(
                names.map(|(name, _)| Ref { name: name.clone(), selector: Selector::Newest }),
            );
            anyhow::ensure!(
                !below.is_empty(),
                "no name starts with {start}; `tender ls` lists the names"
            );
            references.extend(below);
        }
        let mut versions = Vec::new();
        for reference in &references {
            versions.extend(self.select(&pool, reference)?);
        }
        let mut seen = BTreeSet::new();
        versions.retain(|version| seen.insert(version.to_string()));
        if !self.dry_run {
            pool.remove(&versions, self.now)?;
        }
        for version in &versions {
            let tags = before.tags_of(version).join(", ");
            (!tags.is_empty()).then(|| terminal::warn(&format!("{version} is tagged {tags}")));
        }
        let state = pool.state();
        let adapters = state
            .held()
            .filter(|held| held.trashed_in.is_none())
            .filter_map(|held| Some((held.version.adapts.as_ref()?, &held.version)));
        for (base, adapter) in BTreeMap::from_iter(adapters) {
            if let Some(base) = versions.iter().find(|version| version.id() == *base) {
                terminal::warn(&format!(
                    "{base} is the base model of {adapter}, which is of no use without it"
                ));
            }
        }
        note_names_below(&state, &references);
        if context.json {
            let refs: Vec<_> = versions.iter().map(ToString::to_string).collect();
            return terminal::json(
                &json!({"removed": refs, "in_trash": !self.now, "dry_run": self.dry_run}),
            );
        }
        versions.iter().try_for_each(|version| match self.now {
            _ if self.dry_run => say!("would remove {version}"),
            true => say!("removed {version}; `tender tidy --apply` frees its space"),
            false => {
                say!("moved {version} to the trash; `tender undelete {version}` brings it back")
            }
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

    fn select(&self, pool: &Pool, reference: &Ref) -> Result<Vec<Arc<Version>>> {
        let state = pool.state();
        if reference.selector == Selector::Newest {
            let held = state.history(&reference.name)?.in_order().into_iter();
            return Ok(held
                .filter(|held| self.now || held.trashed_in.is_none())
                .map(|held| held.version.clone())
                .collect());
        }
        let trashed =
            |error| pool.resolve_trashed(reference).ok().filter(|_| self.now).ok_or(error);
        Ok(vec![state.resolve(reference).or_else(trashed)?])
    }
}

/// A run's output and other series are names of their own, which its name does not remove.
fn note_names_below(state: &State, references: &[Ref]) {
    let bare = references.iter().filter(|reference| reference.selector == Selector::Newest);
    let whole = BTreeSet::from_iter(bare.map(|bare| bare.name.as_str()));
    for name in &whole {
        let start = format!("{name}/");
        let mut others = state.names_under(&start).filter(|(own, _)| !whole.contains(own.as_str()));
        if others.any(|(_, history)| history.live().next().is_some()) {
            terminal::note(&format!(
                "the names below {name} stay; `tender rm {start} --all` removes those"
            ));
        }
    }
}
