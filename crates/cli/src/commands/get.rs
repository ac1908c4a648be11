//! `tender get`: write a version to a folder or a bucket.

use std::ffi::OsString;

use anyhow::{Result, bail};
use serde_json::json;
use tender_client::locate;
use tender_policy::Pattern;
use tender_pool::{Ref, Selector};

use crate::context::Context;
use crate::terminal::{self, Bar, say, units};

const FELLOWS_SHOWN: usize = 6;

#[derive(clap::Args)]
pub(crate) struct Get {
    #[arg(value_name = "REF", help = super::REF_HELP)]
    reference: Ref,
    /// A folder, or a bucket URL
    #[arg(value_name = "DEST")]
    destination: OsString,
    /// Only the files and folders that match, such as '*.safetensors'; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<Pattern>,
    /// Delete whatever else is in DEST, once the version has arrived
    #[arg(long)]
    replace: bool,
    /// Deliver the sound files of a damaged version, and name the others
    #[arg(long)]
    skip_damaged: bool,
}

impl Get {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let (pool, destination) = (context.open_to_read()?, locate(&self.destination)?);
        let version = pool.state().resolve(&self.reference)?;
        let bar = Bar::new(&format!("getting {version}"));
        let Self { only, replace, skip_damaged, .. } = self;
        let get =
            tender_client::Get { destination: destination.clone(), only, replace, skip_damaged };
        let restored = get.execute(&pool, &version, &bar.progress)?;
        drop(bar);
        if version.is_stripped() {
            terminal::note(&format!(
                "{version} is stripped: it loads as a model, and has no optimizer state to resume with"
            ));
        }
        let state = pool.state();
        let is_bare = self.reference.selector == Selector::Newest;
        if let Some(later) = state.incomplete_after(&version).filter(|_| is_bare) {
            terminal::note(&format!("{later} is newer, but its save is incomplete"));
        }
        if let Some(earlier) = state.whole_before_result(&version) {
            terminal::note(&format!(
                "{version} has less than the saves before it; if the job crashed, get {earlier}"
            ));
        }
        let fellows =
            Vec::from_iter(state.saved_with(&version).into_iter().map(ToString::to_string));
        if !fellows.is_empty() && version.checkpoint.is_some() {
            let more = if fellows.len() > FELLOWS_SHOWN { " and more" } else { "" };
            terminal::note(&format!(
                "{version} was saved with {}{more}",
                fellows[..fellows.len().min(FELLOWS_SHOWN)].join(", ")
            ));
        }
        // A final model that `torch.save` wrote is a checkpoint, and so is not in the output.
        let output_of =
            version.name.as_str().strip_suffix("/output").and_then(|run| run.parse().ok());
        if let Some(note) = output_of.and_then(|run| tender_client::other_series(&state, &run)) {
            terminal::note(&note);
        }
        if context.json {
            terminal::json(&json!({
                "ref": version.to_string(),
                "destination": destination.to_string(),
                "files": restored.files,
                "bytes": restored.bytes,
                "damaged": restored.damaged,
            "kept": restored.kept,
            }))?;
        } else if restored.damaged.is_empty() {
            say!(
                "got {version}: {}, {}",
                units::count(restored.files, "file"),
                units::bytes(restored.bytes)
            )?;
        }
        for file in &restored.damaged {
            let left = if restored.kept.contains(&file.path) {
                "; the copy that was there already is kept, and may not be this version's"
            } else if file.is_manifest() && replace {
                "; nothing that was there already is deleted"
            } else {
                ""
            };
            terminal::warn(&format!("{} is damaged: {}{left}", file.path, file.cause));
        }
        if !restored.damaged.is_empty() {
            let damaged = units::count(restored.damaged.len(), "damaged file");
            match restored.kept.len() {
                0 => bail!("{destination} has the rest of {version}, without {damaged}"),
                kept => bail!(
                    "{destination} has the rest of {version}. Of {damaged}, it keeps its earlier copy of {kept}"
                ),
            }
        }
        Ok(())
    }
}
