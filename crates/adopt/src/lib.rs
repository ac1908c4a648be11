//! Storing what an audit found in a pool, and removing the originals.
//!
//! Each version records where it came from. That is all the state there is, so an adoption that
//! was interrupted goes on from what the pool has, on any machine.

mod adopted;
mod originals;
mod plan;
mod remove;
mod store;
#[cfg(test)]
mod tests;

use adopted::Adopted;
use anyhow::{Result, bail};
pub use plan::{AdoptChoice, Planned};
pub use remove::Removal;
use tender_audit::{SourceKind, Survey};
use tender_layouts::Layouts;
use tender_pool::Pool;
use tender_storage::Location;

pub struct Adoption<'a> {
    pool: &'a Pool,
    /// The survey of the one source being adopted.
    survey: &'a Survey,
    layouts: &'a Layouts,
    location: &'a Location,
}

impl<'a> Adoption<'a> {
    pub fn new(pool: &'a Pool, survey: &'a Survey, layouts: &'a Layouts) -> Result<Self> {
        let source = &survey.sources[0];
        let Some(location) =
            source.location.as_ref().filter(|_| source.format != SourceKind::Listing)
        else {
            bail!(
                "{} is a listing, which holds no data; give the folder or bucket itself",
                source.label()
            );
        };
        let is_inside = match (location, pool.location()) {
            (Location::Folder(own), Location::Folder(pool)) => {
                pool.canonicalize().is_ok_and(|pool| own.starts_with(pool))
            }
            (Location::Bucket(own), Location::Bucket(pool)) => {
                own.endpoint == pool.endpoint
                    && own.overlaps(pool)
                    && own.prefix.starts_with(&pool.prefix)
            }
            _ => false,
        };
        if is_inside {
            bail!("{} is in the pool itself; choose another source", source.label());
        }
        Ok(Self { pool, survey, layouts, location })
    }
}
