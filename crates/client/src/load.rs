//! Loading a version in this process: as a folder in the cache, or as tensors.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use tender_layouts::{ADAPTER_CONFIG, with_base_model};
use tender_policy::Pattern;
use tender_pool::{CachedFolder, PathContext, Pool, Progress, Restore, Version, remove_tree};
use tender_weights::{Weights, WeightsChoice};

use crate::cautions::warn_of_weights;
use crate::thaw::{reading, reading_unbilled};

/// Which of a checkpoint's tensors are wanted. See [`WeightsChoice`].
#[derive(Default)]
pub struct Tensors {
    pub from: Option<String>,
    pub key: Option<String>,
    pub strip_prefix: Option<String>,
    /// Patterns for the tensors' names. Empty means all.
    pub only: Vec<Pattern>,
}

impl Tensors {
    /// Finds the tensors, and has `read` fetch them. [`Pool::record_use`] then puts that on the
    /// bill.
    pub fn with<T>(
        &self,
        pool: &Pool,
        version: &Version,
        read: impl FnOnce(&Weights) -> Result<T>,
    ) -> Result<T> {
        let matches = |name: &str| Pattern::any_matches(&self.only, name.as_ref());
        let choice = WeightsChoice {
            from: self.from.as_deref(),
            key: self.key.as_deref(),
            strip_prefix: self.strip_prefix.as_deref(),
            only: if self.only.is_empty() { None } else { Some(&matches) },
        };
        reading_unbilled(pool, version, false, || {
            let weights = Weights::of(&pool.reading(version), version, &choice)?;
            warn_of_weights(pool, version);
            read(&weights)
        })
    }
}

/// A version as folders in the cache. The last is the version's own, and needs the others. An
/// adapter's config names its base model by a path on the machine that trained it, so the adapter's
/// folder gets a config that names the base model's folder here.
pub fn path(
    pool: &Pool,
    version: &Version,
    only: &[Pattern],
    progress: &Progress,
) -> Result<Vec<CachedFolder>> {
    let own = plain(pool, version, only, progress)?;
    let state = pool.state();
    let base = version.adapts.clone().and_then(|base| state.held_now(base));
    let Some((base, config)) = base.zip(fs::read(own.path.join(ADAPTER_CONFIG)).ok()) else {
        return Ok(vec![own]);
    };
    let base = plain(pool, &base.version, &[], progress)?;
    let Some(config) = base.path.to_str().and_then(|place| with_base_model(&config, place)) else {
        return Ok(vec![own]);
    };
    let is_whole = |folder: &Path| {
        let is_linked = |entry: fs::DirEntry| folder.join(entry.file_name()).exists();
        let has_config = fs::read(folder.join(ADAPTER_CONFIG)).is_ok_and(|found| found == config);
        Ok(has_config && fs::read_dir(&own.path).at(&own.path)?.flatten().all(is_linked))
    };
    let link = |folder: &Path| {
        remove_tree(folder).and_then(|()| fs::create_dir(folder))?;
        for entry in
            fs::read_dir(&own.path)?.flatten().filter(|entry| entry.file_name() != ADAPTER_CONFIG)
        {
            std::os::unix::fs::symlink(entry.path(), folder.join(entry.file_name()))?;
        }
        fs::write(folder.join(ADAPTER_CONFIG), &config)
    };
    let label = format!("adapter of {}", own.path.display());
    let linked =
        pool.cached_folder(version, &label, progress, is_whole, |folder| link(folder).at(folder))?;
    Ok(vec![base, own, linked])
}

fn plain(
    pool: &Pool,
    version: &Version,
    only: &[Pattern],
    progress: &Progress,
) -> Result<CachedFolder> {
    let matches = |path: &[u8]| Pattern::any_matches(only, OsStr::from_bytes(path).as_ref());
    let restore =
        Restore { only: if only.is_empty() { None } else { Some(&matches) }, ..Restore::default() };
    let label = Vec::from_iter(only.iter().map(ToString::to_string)).join("\n");
    let folder = reading(pool, version, false, || {
        // The list of its files is kept in the cache, so that the folder can be checked with the pool out of reach.
        let listing = pool.caching(version)?;
        let is_whole = |folder: &Path| listing.looks_copied_in(version, folder, &restore);
        let fill = |folder: &Path| {
            pool.reading(version).get_into_cache(version, folder, &restore, progress)
        };
        Ok(pool.cached_folder(version, &label, progress, is_whole, fill)?)
    })?;
    warn_of_weights(pool, version);
    Ok(folder)
}
