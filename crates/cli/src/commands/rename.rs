//! `tender rename`: give a run, or any other name, a new name.

use anyhow::Result;
use serde_json::json;
use tender_pool::Name;

use crate::context::Context;
use crate::terminal::{self, say};

#[derive(clap::Args)]
pub(crate) struct Rename {
    /// A run or any other name. The names below it move too
    #[arg(value_parser = super::name_or_prefix)]
    old: Name,
    /// A name that is not in use
    #[arg(value_parser = super::name_or_prefix)]
    new: Name,
}

impl Rename {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let (pool, Self { old, new }) = (context.open()?, self);
        let renaming = pool.rename(|state| state.renaming(&old, &new))?;
        if context.json {
            return terminal::json(
                &json!({"old": old, "new": new, "added_to_numbers": renaming.shifts}),
            );
        }
        for (name, shift) in &renaming.shifts {
            if let Some(now) = renaming.name(name) {
                terminal::note(&format!(
                    "{now} had versions before, so {name}@1 is now {now}@{}",
                    shift + 1
                ));
            }
        }
        say!("renamed {old} to {new}")
    }
}
