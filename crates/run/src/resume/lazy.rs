//! The shards of a restored checkpoint that are fetched only as the job reads them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use tender_checkpoints::{Scanner, Site};
use tender_layouts::is_of_one_rank;
use tender_mount::OnDemand;
use tender_pool::{Entry, PathContext, Pool, Result, Version};

use crate::observer::Observer;

/// Shards that are fetched on demand. They can be read for as long as this lives.
pub(crate) struct Lazy {
    pub(crate) files: OnDemand,
    /// The pool, reopened with connections of its own, so that no read waits behind an upload.
    pool: Pool,
    /// The threads that serve the shards. The job waits for them, so they keep its priority.
    pub(crate) threads: BTreeSet<u32>,
}

impl Lazy {
    /// Mounts the file system that serves shards. The error is why that cannot be done here.
    pub(super) fn mount(pool: &Pool, site: &Site) -> std::result::Result<Self, String> {
        let pool = crate::job::unmount_at_signals().and_then(|()| pool.reopen());
        let pool = pool.map_err(|error| error.to_string())?;
        let files = OnDemand::mount(&site.out)
            .map_err(|error| format!("FUSE does not work here: {error}"))?;
        Ok(Self { files, pool, threads: BTreeSet::new() })
    }

    pub(super) fn link<'e>(
        &self,
        version: &Arc<Version>,
        shards: impl Iterator<Item = (&'e str, &'e Entry)>,
        folder: &Path,
    ) -> Result<()> {
        let through_zone = self.pool.reading(version);
        for (path, entry) in shards {
            let place = folder.join(path);
            // As when a checkpoint that is a set of files is restored, a file already at the path
            // is replaced.
            if fs::symlink_metadata(&place).is_ok() {
                fs::remove_file(&place).at(&place)?;
            }
            let streaming = if is_of_one_rank(path) { &self.pool } else { &through_zone };
            self.files.link((version, entry), (&through_zone, streaming), &place)?;
        }
        Ok(())
    }

    /// Fetches the shards that the job has moved or copied out of its checkpoints, and so made part of its output.
    pub(crate) fn keep_in_output(&self, site: &Site, observer: &dyn Observer) {
        let checkpoints = Scanner::new(site).scan("", |_| {});
        let is_output = |link: &Path| {
            let path = link.strip_prefix(&site.out).ok().and_then(Path::to_str);
            path.is_some_and(|path| !checkpoints.values().any(|own| own.contains(path)))
        };
        if let Err(error) = self.files.make_real_where(is_output) {
            observer.warn(&format!(
                "the output lacks restored shards that the job moved into it: {error}"
            ));
        }
    }
}

/// Removes the links that a killed Tender has left to shards.
pub(crate) fn clear_dead_links(site: &Site) {
    let mut scanner = Scanner::new(site);
    scanner.scan("", |_| {});
    tender_mount::clear_dead_links([&site.out].into_iter().chain(scanner.linked_folders()));
}
