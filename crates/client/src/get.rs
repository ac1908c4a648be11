//! Writing a version to a folder or a bucket.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use globset::{Glob, GlobSet};
use tender_pool::{Name, Occupied, Pool, Progress, Restore, Restored, Version};
use tender_storage::Location;

pub struct Get {
    pub destination: Location,
    /// With none, everything.
    pub only: Vec<Glob>,
    pub replace: bool,
    pub skip_damaged: bool,
}

pub fn glob(text: &str) -> Result<Glob, globset::Error> {
    Glob::new(text.trim_start_matches("./").trim_end_matches('/'))
}

/// The run whose job this process is part of.
pub fn calling_run() -> Option<Name> {
    std::env::var("TENDER_RUN").ok()?.parse().ok()
}

impl Get {
    pub fn execute(&self, pool: &Pool, version: &Version, progress: &Progress) -> Result<Restored> {
        let (pool, destination, globs) =
            (pool.reading(version), &self.destination, GlobSet::new(&self.only)?);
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
        Ok(match (destination, pool.location()) {
            (Location::Folder(folder), _) => pool.get(version, folder, &restore, progress),
            (Location::Bucket(to), Location::Bucket(own)) if to.overlaps(own) => {
                bail!("{destination} overlaps the pool; choose another destination")
            }
            _ => pool.export(version, &*tender_storage::open(destination)?, &restore, progress),
        }?)
    }
}
