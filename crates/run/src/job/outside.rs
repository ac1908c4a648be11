//! Telling the user when the job saves somewhere that Tender does not look.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::probe::Probe;
use crate::observer::Observer;

/// How long to wait before warning of a save. Some frameworks save in a temporary folder and then
/// move that to where it belongs.
const STAGING: Duration = Duration::from_millis(500);
/// How long to wait before warning of a save in a folder that is named as a temporary one.
const LONG_STAGING: Duration = Duration::from_secs(600);

pub(crate) struct OutsideSaves<'a> {
    probe: &'a Probe,
    out: &'a Path,
    observer: &'a dyn Observer,
    /// When each outside save was first heard of, until it has been dealt with.
    heard: BTreeMap<PathBuf, Option<Instant>>,
    has_warned: bool,
}

impl<'a> OutsideSaves<'a> {
    pub(crate) fn new(probe: &'a Probe, out: &'a Path, observer: &'a dyn Observer) -> Self {
        Self { probe, out, observer, heard: BTreeMap::new(), has_warned: false }
    }

    /// Warns, once only, of a save outside the output folder. With `is_last`, the job has ended.
    pub(crate) fn check(&mut self, is_last: bool) {
        if self.has_warned {
            return;
        }
        for path in self.probe.saved_outside() {
            let is_temporary =
                path.ancestors().take_while(|above| !self.out.starts_with(above)).any(|above| {
                    above.parent().is_some_and(|parent| parent != Path::new("/"))
                        && above
                            .file_name()
                            .is_some_and(|name| name.to_string_lossy().starts_with("tmp"))
                });
            let heard = self.heard.entry(path.clone()).or_insert(Some(Instant::now()));
            let is_due = |since: &mut Instant| {
                is_last || since.elapsed() >= if is_temporary { LONG_STAGING } else { STAGING }
            };
            if heard.take_if(is_due).is_some() && path.exists() {
                let folder = if path.is_dir() { &path } else { path.parent().unwrap_or(&path) };
                // A checkpoint's own folder changes with each save.
                let is_step = |folder: &&Path| {
                    tender_layouts::Layouts::default().is_saved_folder(&folder.to_string_lossy())
                };
                let folder =
                    folder.ancestors().find(is_step).and_then(Path::parent).unwrap_or(folder);
                self.observer.warn(&format!(
                    "the job saved {}, which is outside --out {} and is not stored; to keep such saves, launch with --out {} (and --again, if the run has finished)",
                    path.display(),
                    self.out.display(),
                    folder.display()
                ));
                self.has_warned = true;
                return;
            }
        }
    }
}
