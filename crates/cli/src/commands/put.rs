//! `tender put`: store a folder, a file, a bucket's objects or a Hugging Face repo.

use std::ffi::OsString;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tender_policy::Pattern;
use tender_pool::{Kind, Name, Ref};

use super::ls;
use super::note::NoteFlags;
use super::settings::DeltasFlag;
use crate::context::Context;
use crate::terminal::Bar;

#[derive(clap::Args)]
pub(crate) struct Put {
    /// A folder, a file, a bucket URL, or hf://ORG/REPO[@REVISION]
    #[arg(value_name = "PATH")]
    source: OsString,
    /// What to keep it under. It may hold '/'
    name: Name,
    /// What it is, for rules and bills [default: checkpoint or model for one that Tender recognises, derived with --derived-from, what the Hub calls it, else the last version's, else dataset]
    #[arg(long, value_parser = kinds())]
    kind: Option<Kind>,
    /// The training step that it is from
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// A version to share data with and take differences from [default: the newest of that name]
    #[arg(long, value_name = "REF")]
    base: Option<Ref>,
    /// A version that this one was made from; may be repeated
    #[arg(long, value_name = "REF")]
    derived_from: Vec<Ref>,
    #[command(flatten)]
    deltas: DeltasFlag,
    /// Store what symbolic links lead to, instead of the links
    #[arg(long)]
    follow_links: bool,
    /// Read every file, even those that look unchanged since the last put
    #[arg(long)]
    reread: bool,
    /// From a bucket or the Hub, only the files and folders that match, such as '*.safetensors'; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<Pattern>,
    #[command(flatten)]
    note: NoteFlags,
}

fn kinds() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(Kind::ALL.map(Kind::as_str)).try_map(|name| name.parse::<Kind>())
}

impl Put {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let Self {
            source,
            name,
            kind,
            step,
            base,
            derived_from,
            deltas,
            follow_links,
            reread,
            only,
            note,
        } = self;
        let (bar, deltas) = (Bar::new(&format!("storing {name}")), deltas.deltas);
        let put = tender_client::Put {
            source,
            name,
            kind,
            step,
            base,
            derived_from,
            deltas,
            follow_links,
            reread,
            only,
            metrics: note.metrics,
            message: note.message,
        };
        let (pool, version) = put.execute(context, || context.open(), &bar.progress)?;
        drop(bar);
        ls::report_stored(context, &pool, &version)
    }
}
