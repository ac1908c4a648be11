//! Putting the probe in the job's Python, and adding up what it reports.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use tender_pool::{PathContext, Result, Waits};

use super::processes::Process;
use crate::json::read_json;

macro_rules! sources {
    ($($path:literal),*) => {
        [$(($path, include_str!(concat!("../../../../python/probe/", $path)))),*]
    };
}

const SOURCES: [(&str, &str); 11] = sources!(
    "sitecustomize.py",
    "_tender_probe/__init__.py",
    "_tender_probe/blocking.py",
    "_tender_probe/deferring.py",
    "_tender_probe/draft.py",
    "_tender_probe/formats.py",
    "_tender_probe/hooks.py",
    "_tender_probe/life.py",
    "_tender_probe/mailbox.py",
    "_tender_probe/meter.py",
    "_tender_probe/spool.py"
);

/// What the job's Python processes write in the spool.
#[derive(Clone)]
pub(crate) struct Probe {
    pub(crate) spool: PathBuf,
    pub(crate) nodes: u32,
}

/// One process's waits so far, in seconds, with when the first began and the last ended.
#[derive(Debug, Default, Deserialize)]
struct ProcessWaits {
    first: f64,
    last: f64,
    data: Option<f64>,
    storage: Option<f64>,
    checkpoint: Option<f64>,
    restore: Option<f64>,
    avoided: Option<f64>,
}

impl Probe {
    /// Writes the probe into the spool, and returns the variables that load it.
    pub(crate) fn install(&self, out: &Path) -> Result<Vec<(&'static str, OsString)>> {
        let folders = ["probe/_tender_probe", "waits", "saving", "trainers", "workers", "ranks"];
        for folder in folders.map(|name| self.spool.join(name)) {
            fs::create_dir_all(&folder).at(&folder)?;
        }
        let code = self.spool.join("probe");
        SOURCES.iter().try_for_each(|(path, text)| fs::write(code.join(path), text)).at(&code)?;
        let mut path = code.into_os_string();
        if let Some(rest) = std::env::var_os("PYTHONPATH").filter(|rest| !rest.is_empty()) {
            path.extend([":".into(), rest]);
        }
        Ok(vec![
            ("PYTHONPATH", path),
            ("TENDER_PROBE_SPOOL", self.spool.clone().into()),
            ("TENDER_PROBE_OUT", out.into()),
            // An outer `tender run` may have set this variable.
            ("TENDER_PROBE_SAVES", OsString::new()),
        ])
    }

    /// The processes that have begun a save and not ended it.
    fn savers(&self) -> impl Iterator<Item = u32> {
        let marks = fs::read_dir(self.spool.join("saving")).into_iter().flatten().flatten();
        marks.filter_map(|mark| mark.file_name().to_str()?.split_once('-')?.0.parse().ok())
    }

    pub(crate) fn is_saving(&self) -> bool {
        self.savers().any(|id| Process::of(id).is_some())
    }

    /// Whether a process of the job is inside a save, or died in one.
    pub(crate) fn has_unfinished_save(&self) -> bool {
        self.savers().next().is_some()
    }

    /// The ids of a shell's Python processes that have stepped or saved, or have started one that did.
    fn trainers(&self) -> Vec<i128> {
        let marks = fs::read_dir(self.spool.join("trainers")).into_iter().flatten().flatten();
        marks.filter_map(|mark| mark.file_name().to_str()?.parse().ok()).collect()
    }

    /// When each trainer that has ended well was running, in nanoseconds. If no process is known to
    /// be a trainer, any of the shell's Python processes may be.
    fn successes(&self) -> Vec<RangeInclusive<i128>> {
        let (trainers, lives) = (self.trainers(), self.spool.join("successes"));
        let span = |life: &str| {
            let numbers = Vec::from_iter(life.split(' ').filter_map(|number| number.parse().ok()));
            let [id, began, ended] = numbers[..] else { return None };
            (trainers.is_empty() || trainers.contains(&id)).then_some(began..=ended)
        };
        fs::read_to_string(lives).unwrap_or_default().lines().filter_map(span).collect()
    }

    /// Whether a trainer that was running at this time has ended well.
    pub(crate) fn has_succeeded_after(&self, time: i128) -> bool {
        self.successes().iter().any(|life| life.contains(&time))
    }

    /// Whether any Python program under a shell was running at this time.
    pub(crate) fn saw_python_at(&self, time: i128) -> bool {
        let lives = fs::read_to_string(self.spool.join("lives")).unwrap_or_default();
        let mut running = BTreeSet::new();
        for life in lives.lines() {
            let numbers = life.split(' ').filter_map(|number| number.parse::<i128>().ok());
            match Vec::from_iter(numbers)[..] {
                [id, began] if began <= time => running.insert((id, began)),
                [id, began, ended] if ended < time => running.remove(&(id, began)),
                _ => continue,
            };
        }
        !running.is_empty()
    }

    /// Whether a shell has run trainers, and none has ended well.
    pub(crate) fn has_lost_its_trainer(&self) -> bool {
        !self.trainers().is_empty() && self.successes().is_empty()
    }

    /// Whether torchrun has started ranks here, and each has ended well.
    pub(crate) fn have_ranks_ended_well(&self) -> bool {
        let read =
            |name| fs::read_to_string(self.spool.join("ranks").join(name)).unwrap_or_default();
        let begun = read("lives").lines().filter(|life| life.split(' ').count() == 2).count();
        begun > 0 && read("successes").lines().count() >= begun
    }

    /// How long ago the job last took an optimizer step, to within a fraction of a second.
    pub(crate) fn since_step(&self) -> Option<Duration> {
        Some(
            fs::metadata(self.spool.join("stepped"))
                .ok()?
                .modified()
                .ok()?
                .elapsed()
                .unwrap_or_default(),
        )
    }

    /// The paths outside the output folder that the job has saved to, oldest first.
    pub(crate) fn saved_outside(&self) -> Vec<PathBuf> {
        let text = fs::read_to_string(self.spool.join("outside")).unwrap_or_default();
        text.split_terminator('\0').map(Into::into).collect()
    }

    /// The `WORLD_SIZE` of the last process that started with one.
    pub(crate) fn world_size(&self) -> Option<u32> {
        fs::read_to_string(self.spool.join("world")).ok()?.trim().parse().ok()
    }

    /// The minimum number of ranks that the job has.
    pub(crate) fn least_world(&self) -> usize {
        self.world_size().unwrap_or(1).max(self.nodes) as usize
    }

    /// Whether the job has loaded anything from its output folder.
    pub(crate) fn has_restored(&self) -> bool {
        self.readings().iter().any(|reading| reading.restore.is_some())
    }

    /// Whether a save has been timed.
    pub(crate) fn has_saved(&self) -> bool {
        self.readings().iter().any(|reading| reading.checkpoint.is_some())
    }

    fn readings(&self) -> Vec<ProcessWaits> {
        let files = fs::read_dir(self.spool.join("waits")).into_iter().flatten().flatten();
        let mut readings: Vec<ProcessWaits> =
            files.filter_map(|file| read_json(&file.path())).collect();
        readings.sort_by(|a, b| a.first.total_cmp(&b.first));
        readings
    }

    /// The time from the first wait to the last: the least that the job ran for.
    pub(crate) fn span_micros(&self) -> Option<u64> {
        let readings = self.readings();
        let last = readings.iter().map(|reading| reading.last).reduce(f64::max)?;
        Some(((last - readings.first()?.first) * 1e6) as u64)
    }

    /// The job's waits. `restore_micros` is Tender's own part of the restore. Saves that the probe
    /// did not see are unknown, and zero only if there were none.
    pub(crate) fn waits(&self, restore_micros: u64, has_saved: bool) -> Waits {
        let readings = self.readings();
        let micros = |of| total(&readings, of).map(|seconds| (seconds * 1e6) as u64);
        Waits {
            data_micros: micros(|reading| reading.data),
            data_storage_micros: micros(|reading| reading.storage),
            drain_micros: None,
            avoided_micros: micros(|reading| reading.avoided),
            checkpoint_micros: micros(|reading| reading.checkpoint)
                .or((!has_saved && !readings.is_empty()).then_some(0)),
            restore_micros: Some(restore_micros + micros(|reading| reading.restore).unwrap_or(0)),
        }
    }
}

/// The total of one kind of wait. Processes that overlap are ranks, where one that waits holds them
/// all, so the longest wait counts. Those that follow one another add up.
fn total(readings: &[ProcessWaits], of: fn(&ProcessWaits) -> Option<f64>) -> Option<f64> {
    let (mut finished, mut longest, mut end) = (0.0, None, f64::MIN);
    for (reading, seconds) in readings.iter().filter_map(|reading| Some((reading, of(reading)?))) {
        if reading.first > end {
            finished += longest.take().unwrap_or(0.0);
        }
        longest = Some(seconds.max(longest.unwrap_or(0.0)));
        end = end.max(reading.last);
    }
    longest.map(|longest| finished + longest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_not_summed_and_stages_are() {
        let reading =
            |first, last, data| ProcessWaits { first, last, data, ..ProcessWaits::default() };
        let readings = [
            reading(0.0, 10.0, Some(2.0)),
            reading(1.0, 9.0, Some(3.0)),
            reading(2.0, 30.0, None),
            reading(11.0, 20.0, Some(4.0)),
        ];
        assert_eq!(total(&readings, |reading| reading.data), Some(7.0));
        assert_eq!(total(&readings, |reading| reading.restore), None);
    }
}
