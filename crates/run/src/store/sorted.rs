//! Which paths in the output folder are checkpoints, and so no part of `RUN/output`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tender_checkpoints::{Belief, Listing, Scanner, Site, Stored};
use tender_layouts::{Facts, Form, Verdict, is_by_product};
use tender_pool::{Mtime, ON_DEMAND_INODES, on_demand_target};

use super::settled::{FileState, OutputView};

/// The candidates in the output folder, by what becomes of them.
#[derive(Default)]
pub(super) struct Sorted {
    /// Paths that are no part of the output.
    pub(super) checkpoints: BTreeSet<Vec<u8>>,
    pub(super) torn: Vec<String>,
    /// The files of keys inside checkpoints.
    pub(super) secrets: Vec<String>,
    /// The paths that are stored as output, though they are named like checkpoints.
    pub(super) unrecognised: Vec<String>,
}

impl Sorted {
    /// Sorts the folder while the job runs. Nothing is opened, and whatever might be a checkpoint
    /// is left out.
    pub(super) fn while_running(site: &Site, view: &OutputView) -> Self {
        let mut sorted = Self::default();
        for candidate in Scanner::new(site).scan("", |_| {}).into_values() {
            let Ok(listing) = Listing::of(site, &candidate) else { continue };
            let is_live = view.files.get(&candidate.path) == Some(&FileState::Live);
            if !is_live && listing.files().any(|file| !is_by_product(&file.path.to_string_lossy()))
            {
                sorted
                    .checkpoints
                    .extend(listing.members(&candidate).into_iter().map(String::into_bytes));
            }
        }
        sorted
    }

    /// Sorts the folder once the job has ended. A job that has succeeded is in no save, so what
    /// looks torn then is of some layout that Tender does not know.
    pub(super) fn at_the_end(site: &Site, stored: &Stored, is_whole_job: bool) -> Self {
        let mut sorted = Self::default();
        for (path, candidate) in
            Scanner::everything(site, stored.kept.iter().map(|kept| &kept.record.series))
        {
            let Ok(listing) = Listing::of(site, &candidate) else { continue };
            let series = candidate.series();
            let is_new_series = stored.in_series(&series).next().is_none();
            let there = stored.in_series(&series).rfind(|kept| kept.record.path == path);
            let written = listing.written().and_then(Mtime::timestamp);
            let is_stored = there
                .is_some_and(|kept| !candidate.is_overwritten() || kept.record.written == written);
            let is_only_logs = candidate.form == Form::Folder
                && listing.files().next().is_some()
                && listing.files().all(|file| is_by_product(&file.path.to_string_lossy()));
            // Judging a restored checkpoint would fetch a piece of every node's shard.
            let verdict = if listing.files().any(|file| ON_DEMAND_INODES.contains(&file.inode)) {
                Ok(Verdict::Whole(Facts::default()))
            } else {
                listing.judge(site, &candidate, &listing.root, Belief::Siblings)
            };
            match verdict.unwrap_or(Verdict::Unrecognised) {
                _ if is_only_logs => continue,
                Verdict::Whole(_) => {}
                _ if is_stored => {}
                Verdict::Unrecognised if is_new_series || is_whole_job => {
                    sorted.unrecognised.extend((candidate.form == Form::Folder).then_some(path));
                    continue;
                }
                Verdict::Torn(reason) if is_whole_job && is_new_series => {
                    sorted.unrecognised.push(format!("{path} ({reason})"));
                    continue;
                }
                _ => sorted.torn.push(path),
            }
            let shown =
                |secret: &PathBuf| Path::new(candidate.root()).join(secret).display().to_string();
            sorted.secrets.extend(listing.secrets.iter().map(shown));
            sorted
                .checkpoints
                .extend(listing.members(&candidate).into_iter().map(String::into_bytes));
        }
        sorted
    }

    /// Whether a path belongs in the output. `on_excluded` is told of each secret and each tool's
    /// folder.
    pub(super) fn keeps(
        &self,
        site: &Site,
        path: &[u8],
        metadata: &Metadata,
        on_excluded: impl Fn(),
    ) -> bool {
        let local = site.out.join(OsStr::from_bytes(path));
        if metadata.is_symlink() && on_demand_target(&local).is_some() {
            return false;
        }
        let is_excluded = site.excludes(&local, metadata.is_dir());
        is_excluded.then(on_excluded);
        !is_excluded && !self.checkpoints.contains(path)
    }
}
