//! `tender undelete`: bring versions or runs back from the trash.

use anyhow::Result;
use tender_client::version_json;

use crate::context::Context;
use crate::terminal::{self, say};

#[derive(clap::Args)]
pub(crate) struct Undelete {
    /// A version; a name, for its newest version in the trash; or a run or the start of some names, ending in '/'
    #[arg(value_name = "REF")]
    reference: String,
}

impl Undelete {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        let versions = tender_client::undelete(context, &pool, &self.reference)?;
        if !context.json {
            return versions.iter().try_for_each(|version| say!("{version} is back"));
        }
        let state = pool.state();
        let rows = Vec::from_iter(versions.iter().map(|version| version_json(&state, version)));
        match &rows[..] {
            [one] if !self.reference.trim().ends_with('/') => terminal::json(one),
            all => terminal::json(&all),
        }
    }
}
