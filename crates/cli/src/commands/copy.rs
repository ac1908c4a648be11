//! `tender copy`: copy a version to another pool.

use std::ffi::OsString;

use anyhow::Result;
use tender_client::locate;
use tender_pool::{Name, Pool, Ref, Selector};

use super::ls;
use crate::context::Context;
use crate::terminal::Bar;

#[derive(clap::Args)]
pub(crate) struct Copy {
    #[arg(value_name = "REF", help = super::REF_HELP)]
    reference: Ref,
    /// The other pool
    #[arg(long, value_name = "POOL")]
    to: OsString,
    /// Its name there [default: the same]
    #[arg(long = "as", value_name = "NAME")]
    name: Option<Name>,
}

impl Copy {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        let version = pool.state().resolve(&self.reference)?;
        let target = Pool::open(tender_storage::open(&locate(&self.to)?)?, context.options()?)?;
        let is_of_many = matches!(self.reference.selector, Selector::BestBelow(_));
        let name = self.name.unwrap_or(if is_of_many {
            version.name.clone()
        } else {
            self.reference.name
        });
        let bar = Bar::new(&format!("copying {version}"));
        let copied = tender_client::copy(&pool, &version, &target, name, &bar.progress)?;
        drop(bar);
        ls::report_stored(context, &target, &copied)
    }
}
