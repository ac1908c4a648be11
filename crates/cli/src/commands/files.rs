//! `tender files`: list the files of a version.

use anyhow::Result;
use serde_json::{Value, json};
use tender_pool::{Content, Entry, Ref, show_path};

use crate::context::Context;
use crate::terminal::{StreamPrinter, units, with_path};

#[derive(clap::Args)]
pub(crate) struct Files {
    #[arg(value_name = "REF", help = super::REF_HELP)]
    reference: Ref,
}

impl Files {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let pool = context.open_to_read()?;
        let version = pool.state().resolve(&self.reference)?;
        let (mut stream, mut failure) = (StreamPrinter::new(context.json), None);
        for entry in pool.reading(&version).entries(&version) {
            match entry {
                Ok(entry) if entry.path.is_empty() => {}
                Ok(entry) => stream.row(|| line(&entry), || to_json(&entry))?,
                // What follows a damaged page is still listed.
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        stream.finish()?;
        failure.map_or(Ok(()), |error| Err(anyhow::Error::new(error).context(version.to_string())))
    }
}

fn line(entry: &Entry) -> String {
    let path = show_path(&entry.path);
    match &entry.content {
        Content::File(file) => format!("{:>8}  {path}", units::bytes(file.size)),
        Content::Folder => format!("{:8}  {path}/", ""),
        Content::Link(target) => format!("{:8}  {path} -> {}", "", show_path(target)),
    }
}

fn to_json(entry: &Entry) -> Value {
    let common = |kind, bytes: u64| {
        let object = json!({"type": kind, "bytes": bytes, "mode": entry.mode, "modified": entry.modified.timestamp()});
        with_path(object, "path", &entry.path)
    };
    match &entry.content {
        Content::File(file) => common("file", file.size),
        Content::Folder => common("folder", 0),
        Content::Link(target) => with_path(common("link", 0), "target", target),
    }
}
