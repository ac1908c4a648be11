//! Writing a version to a folder or a bucket.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail};
use tender_policy::Pattern;
use tender_pool::{Occupied, Pool, Progress, Restore, Restored, Version};
use tender_storage::Location;

use crate::cautions::warn_of_weights;
use crate::reading;

pub struct Get {
    pub destination: Location,
    /// Patterns for the files to write. Empty means everything.
    pub only: Vec<Pattern>,
    pub replace: bool,
    pub skip_damaged: bool,
}

impl Get {
    pub fn execute(&self, pool: &Pool, version: &Version, progress: &Progress) -> Result<Restored> {
        let restored =
            reading(pool, version, self.only.is_empty(), || self.write(pool, version, progress))?;
        warn_of_weights(pool, version);
        Ok(restored)
    }

    fn write(&self, pool: &Pool, version: &Version, progress: &Progress) -> Result<Restored> {
        let (pool, destination) = (pool.reading(version), &self.destination);
        let matches =
            |path: &[u8]| Pattern::any_matches(&self.only, OsStr::from_bytes(path).as_ref());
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
            _ => pool.export(version, &tender_storage::open(destination)?, &restore, progress),
        }?)
    }
}
