use anyhow::Result;
use tender_pool::Ref;

use super::ls;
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
        pool.undelete(&version)?;
        if context.json {
            terminal::json(&ls::to_json(&pool.state(), &version))
        } else {
            say!("{version} is back")
        }
    }
}
