use anyhow::Result;
use serde_json::json;
use tender_pool::{Change, Difference, Error, Ref, show_path};

use crate::context::Context;
use crate::terminal::{Stream, units, with_path};

#[derive(clap::Args)]
pub(crate) struct Diff {
    #[arg(help = super::REF_HELP)]
    old: Ref,
    /// Another, of any name
    new: Ref,
}

impl Diff {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open()?;
        let (old, new) = (pool.state().resolve(&self.old)?, pool.state().resolve(&self.new)?);
        let (mut stream, mut written) = (Stream::new(context.json), Ok(()));
        let compared = pool.diff(&old, &new, |difference| {
            let Difference { change, path, sizes: [before, after] } = &difference;
            written = stream.row(
                || line(&difference),
                || {
                    with_path(
                        json!({"change": change, "old_bytes": before, "new_bytes": after}),
                        "path",
                        path,
                    )
                },
            );
            written.as_ref().copied().map_err(|_| Error::Cancelled)
        });
        written?;
        compared?;
        stream.finish()
    }
}

fn line(Difference { change, path, sizes }: &Difference) -> String {
    let word = match change {
        Change::Added => "added",
        Change::Removed => "removed",
        Change::Modified => "modified",
        Change::Mode => "mode",
    };
    let mut sizes: Vec<_> = sizes.iter().flatten().copied().map(units::bytes).collect();
    sizes.dedup();
    let sizes = if sizes.is_empty() { String::new() } else { format!(" ({})", sizes.join(" -> ")) };
    format!("{word:8}  {}{sizes}", show_path(path))
}
