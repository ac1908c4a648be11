use std::ffi::OsString;

use anyhow::Result;
use tender_client::locate;
use tender_lifecycle::outlook;
use tender_pool::{Deltas, Draft, Name, Pool, Ref};

use super::ls;
use super::settings::DeltasFlag;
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
        let name = self.name.unwrap_or(self.reference.name);
        // Frames are sent as they are, so none can be weighed against what its base will cost there.
        let is_ruled = outlook(
            &target,
            &Draft::new(name.clone(), version.kind),
            None,
            version.checkpoint.as_ref(),
        )
        .is_some();
        let deltas = if is_ruled { Deltas::Off } else { DeltasFlag::default().in_force(&target) };
        let bar = Bar::new(&format!("copying {version}"));
        let copy = || Ok(pool.copy(&version, &target, name, deltas, &bar.progress)?);
        let copied = super::thaw::reading(&pool, &version, false, copy)?;
        drop(bar);
        ls::report_stored(context, &target, &copied)
    }
}
