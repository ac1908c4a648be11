//! Restoring the run's output: whatever the folder lacks, or has only from an earlier attempt.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tender_checkpoints::OTHER_NODES;
use tender_pool::{
    Content, Entry, Occupied, PathContext, Restore, Result, Stamp, Version, remove_tree,
};
use tender_saves::series_of;

use super::fetch::{Fetcher, STAGING, cannot_restore};
use super::plan::ResumePlan;

use crate::store::sqlite::SIDECARS;

fn path_of(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

impl Fetcher<'_> {
    /// Restores the run's output or, with `only`, just those paths. Returns what it has restored.
    pub(super) fn restore_output(
        &self,
        plan: &ResumePlan,
        only: Option<&BTreeSet<&String>>,
        time: &str,
    ) -> Result<Vec<PathBuf>> {
        let (out, choice) = (&self.site.out, &plan.output);
        let saved = choice
            .saves
            .iter()
            .filter_map(|output| output.output_of.as_ref())
            .flat_map(|save| &save.files);
        let saved = BTreeSet::from_iter(saved.map(|file| series_of(file)));
        let points =
            plan.points.values().flat_map(|point| point.companions.iter().chain([&point.kept]));
        let points = Vec::from_iter(points.map(|kept| Path::new(&kept.record.path)));
        let mut restored = Vec::new();
        for version in choice.sources() {
            let entries = self
                .pool
                .entries(version)
                .skip(1)
                .collect::<Result<Vec<_>>>()
                .map_err(|error| cannot_restore(version, error))?;
            // In the folder that it was stored from, what is missing has been deleted on purpose.
            let is_its_own = self.has_written_here(version, &entries);
            if only.is_none() && !is_its_own {
                self.move_outdated(plan, version, &entries, time)?;
            }
            let is_wanted = |Entry { path, content, .. }: &&Entry| {
                let (text, local) =
                    (String::from_utf8_lossy(path).into_owned(), out.join(path_of(path)));
                let database = SIDECARS.iter().find_map(|end| path.strip_suffix(end.as_bytes()));
                // A stored link must not decide where checkpoints are written.
                let leads_to_point = matches!(content, Content::Link(_))
                    && points.iter().any(|point| point.starts_with(path_of(path)));
                choice.source_of(&text) == Some(version)
                    && only.map_or(!is_its_own || saved.contains(&series_of(&text)), |only| {
                        only.contains(&text)
                    })
                    && !path_of(path).starts_with(OTHER_NODES)
                    && !leads_to_point
                    && !plan.has(&text)
                    && database.is_none_or(|database| !out.join(path_of(database)).exists())
                    && fs::symlink_metadata(local)
                        .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
            };
            let mut by_link = BTreeMap::<_, BTreeSet<_>>::new();
            for entry in entries.iter().filter(is_wanted) {
                let link = std::str::from_utf8(&entry.path)
                    .ok()
                    .and_then(|path| self.site.link_above(path));
                by_link.entry(link).or_default().insert(&entry.path[..]);
            }
            for (link, paths) in by_link {
                self.restore_paths(version, link.as_deref(), &paths)?;
                restored.extend(paths.into_iter().map(|path| out.join(path_of(path))));
            }
        }
        Ok(restored)
    }

    /// Moves aside local files that are older than the stored ones. A job that is requeued on a
    /// machine which it has used before finds files that it has since written again elsewhere. What
    /// was there before the run began, or has been copied in since, is the user's.
    fn move_outdated(
        &self,
        plan: &ResumePlan,
        version: &Arc<Version>,
        entries: &[Entry],
        time: &str,
    ) -> Result<()> {
        for entry in entries.iter().filter(|entry| entry.file().is_some()) {
            let Ok(path) = str::from_utf8(&entry.path) else { continue };
            let Ok(found) = fs::symlink_metadata(self.site.out.join(path)) else { continue };
            let written = Stamp::of(&found).modified;
            let is_outdated = found.is_file()
                && plan.run_began.is_some_and(|began| written.timestamp() >= Some(began))
                && written.seconds < entry.modified.seconds
                && found.ctime() < version.time.as_second()
                && plan.output.source_of(path) == Some(version)
                && !plan.has(path);
            if is_outdated {
                // A database's journal must not be played into a later copy.
                let sidecars = SIDECARS.map(|end| format!("{path}{end}"));
                let beside = sidecars.iter().filter(|path| self.site.out.join(path).exists());
                for path in beside.map(String::as_str).chain([path]) {
                    self.move_aside(path, "the stored one is newer", time)?;
                }
            }
        }
        Ok(())
    }

    /// Whether some file in the folder is the very one that the version's attempt wrote.
    fn has_written_here(&self, version: &Version, entries: &[Entry]) -> bool {
        let state = self.pool.state();
        let attempt = version
            .capture
            .as_ref()
            .and_then(|capture| state.runs.get(&capture.run)?.attempts.get(&capture.attempt));
        let Some(attempt) = attempt else { return false };
        entries.iter().filter(|entry| entry.file().is_some()).any(|entry| {
            fs::symlink_metadata(self.site.out.join(path_of(&entry.path))).is_ok_and(|found| {
                // No copy can set a file's change time.
                let changed = jiff::Timestamp::new(found.ctime(), found.ctime_nsec() as i32)
                    .unwrap_or_default();
                Stamp::of(&found).modified == entry.modified
                    && (attempt.started..=version.time).contains(&changed)
            })
        })
    }

    /// Restores these paths of a version. With `link`, they are all below that link to another
    /// folder.
    fn restore_paths(
        &self,
        version: &Version,
        link: Option<&Path>,
        paths: &BTreeSet<&[u8]>,
    ) -> Result<()> {
        let restore = Restore {
            only: Some(&|path| paths.contains(path)),
            occupied: Occupied::Merge,
            ..Restore::default()
        };
        let Some(link) = link else { return self.get(version, &self.site.out, restore) };
        self.open_link(link)?;
        let staging = &link.join(STAGING);
        self.get(version, staging, restore)?;
        for path in paths.iter().map(|path| path_of(path)) {
            let (from, to) = (staging.join(path), self.site.out.join(path));
            let is_folder = fs::symlink_metadata(&from).is_ok_and(|found| found.is_dir());
            if is_folder { fs::create_dir_all(&to) } else { fs::rename(from, &to) }.at(&to)?;
        }
        remove_tree(staging).at(staging)
    }
}
