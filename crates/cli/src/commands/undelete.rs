use anyhow::Result;
use tender_pool::Ref;

use crate::context::Context;
use crate::terminal::{self, say};

#[derive(clap::Args)]
pub(crate) struct Undelete {
    /// A bare name means its newest version in the trash
    #[arg(value_name = "REF")]
    reference: Ref,
}

impl Undelete {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        let version = pool.resolve_trashed(&self.reference)?;
        let rule = pool
            .state()
            .find(&version.name, version.number)
            .and_then(|held| held.pruned_by.clone());
        pool.undelete(&version)?;
        if let Some(rule) = rule {
            terminal::note(&format!(
                "a rule pruned it ({rule}), and will again unless you `tender tag` it"
            ));
        }
        if context.json {
            terminal::json(&tender_client::version_json(&pool.state(), &version))
        } else {
            say!("{version} is back")
        }
    }
}
