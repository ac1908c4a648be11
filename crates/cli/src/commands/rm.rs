use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use serde_json::json;
use tender_pool::{Pool, Ref, Selector, Version};

use super::Usage;
use crate::context::Context;
use crate::terminal::{self, say};

#[derive(clap::Args)]
pub(crate) struct Rm {
    #[arg(value_name = "REF", required = true)]
    references: Vec<Ref>,
    /// Skip the trash, or take a version out of it. This cannot be undone
    #[arg(long)]
    now: bool,
    /// Remove every version of a bare name
    #[arg(long)]
    all: bool,
}

impl Rm {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        if let Some(bare) = self
            .references
            .iter()
            .find(|reference| reference.selector == Selector::Newest && !self.all)
        {
            return Err(Usage(format!("{bare} is a name, not one version; write {bare}@NUMBER, or add --all to remove every version")).into());
        }
        let pool = context.open()?;
        let mut versions = Vec::new();
        for reference in &self.references {
            versions.extend(self.select(&pool, reference)?);
        }
        let mut seen = BTreeSet::new();
        versions.retain(|version| seen.insert(version.to_string()));
        pool.remove(&versions, self.now)?;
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
        if context.json {
            let refs: Vec<_> = versions.iter().map(ToString::to_string).collect();
            return terminal::json(&json!({"removed": refs, "in_trash": !self.now}));
        }
        versions.iter().try_for_each(|version| match self.now {
            true => say!("removed {version}; `tender tidy --apply` frees its space"),
            false => {
                say!("moved {version} to the trash; `tender undelete {version}` brings it back")
            }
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
