use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use globset::{Glob, GlobSet};
use serde_json::json;
use tender_pool::{Occupied, Ref, Restore};
use tender_storage::Location;

use crate::context::{Context, locate};
use crate::terminal::{self, Bar, say, units};

#[derive(clap::Args)]
pub(crate) struct Get {
    #[arg(value_name = "REF")]
    reference: Ref,
    /// A folder, or a bucket URL
    #[arg(value_name = "DEST")]
    destination: OsString,
    /// Only the files and folders that match, such as '*.safetensors'; may be repeated
    #[arg(long, value_name = "GLOB", value_parser = glob)]
    only: Vec<Glob>,
    /// Delete whatever else is in DEST, once the version has arrived
    #[arg(long)]
    replace: bool,
    /// Deliver the sound files of a damaged version, and name the others
    #[arg(long)]
    skip_damaged: bool,
}

fn glob(text: &str) -> Result<Glob, globset::Error> {
    Glob::new(text.trim_start_matches("./").trim_end_matches('/'))
}

impl Get {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        let (pool, destination) = (context.open()?, locate(&self.destination)?);
        let version = pool.state().resolve(&self.reference)?;
        let globs = GlobSet::new(&self.only)?;
        let matches = |path: &[u8]| {
            Path::new(OsStr::from_bytes(path))
                .ancestors()
                .any(|part| part != "" && globs.is_match(part))
        };
        let restore = Restore {
            only: if self.only.is_empty() { None } else { Some(&matches) },
            occupied: if self.replace { Occupied::Replace } else { Occupied::Refuse },
            skip_damaged: self.skip_damaged,
        };
        let bar = Bar::new(&format!("getting {version}"));
        let get = || {
            Ok(match (&destination, pool.location()) {
                (Location::Folder(folder), _) => {
                    pool.get(&version, folder, &restore, &bar.progress)
                }
                (Location::Bucket(to), Location::Bucket(own)) if to.overlaps(own) => {
                    bail!("{destination} overlaps the pool; choose another destination")
                }
                _ => pool.export(
                    &version,
                    &*tender_storage::open(&destination)?,
                    &restore,
                    &bar.progress,
                ),
            }?)
        };
        let restored = super::thaw::reading(&pool, &version, self.only.is_empty(), get)?;
        drop(bar);
        if version.is_stripped() {
            terminal::note(&format!(
                "{version} is stripped: it loads as a model, and has no optimizer state to resume with"
            ));
        }
        if context.json {
            terminal::json(&json!({
                "ref": version.to_string(),
                "destination": destination.to_string(),
                "files": restored.files,
                "bytes": restored.bytes,
                "damaged": restored.damaged,
            }))?;
        } else if restored.damaged.is_empty() {
            say!(
                "got {version}: {}, {}",
                units::count(restored.files, "file"),
                units::bytes(restored.bytes)
            )?;
        }
        restored
            .damaged
            .iter()
            .for_each(|file| terminal::warn(&format!("{} is damaged: {}", file.path, file.cause)));
        if !restored.damaged.is_empty() {
            bail!(
                "{destination} has the rest of {version}, without {}",
                units::count(restored.damaged.len(), "damaged file")
            );
        }
        Ok(())
    }
}
