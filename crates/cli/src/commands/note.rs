//! `tender note`: add scores or a message to a version.

use anyhow::Result;
use tender_client::version_json;
use tender_pool::Ref;

use crate::context::Context;
use crate::terminal::{self, say};

#[derive(clap::Args)]
pub(crate) struct Note {
    #[arg(value_name = "REF", help = super::REF_HELP)]
    reference: Ref,
    #[command(flatten)]
    note: NoteFlags,
}

#[derive(clap::Args)]
pub(super) struct NoteFlags {
    /// A score, such as accuracy=0.91; may be repeated. It replaces an earlier value
    #[arg(long = "metric", value_name = "NAME=VALUE", value_parser = metric)]
    pub(super) metrics: Vec<(String, f64)>,
    /// A message, which `tender show` prints
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) message: Option<String>,
}

fn metric(text: &str) -> Result<(String, f64), &'static str> {
    let (name, value) = text.rsplit_once('=').ok_or("write NAME=VALUE, such as accuracy=0.91")?;
    if name.contains('=') && name.contains([',', ' ', ';']) {
        return Err("repeat --metric for each score");
    }
    let value = value
        .trim()
        .parse()
        .map_err(|_| "its value must be a plain number, such as 0.91 or 3e-4")?;
    Ok((name.into(), value))
}

impl Note {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let (pool, NoteFlags { metrics, message }) = (context.open()?, self.note);
        let version = tender_client::note(&pool, &self.reference, message.as_deref(), &metrics)?;
        if context.json {
            terminal::json(&version_json(&pool.state(), &version))
        } else {
            say!("added the note to {version}")
        }
    }
}
