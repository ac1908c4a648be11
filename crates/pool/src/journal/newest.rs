//! What a bare name means when a job stored its versions: the newest that training can go on from.

use std::sync::Arc;

use tender_layouts::{Rank, is_latest_of, name_of, rank_of};

use super::State;
use super::state::{History, Run};
use crate::{Capture, Name, Outcome, Version};

/// The name, below a run's, of everything that it wrote other than checkpoints.
pub const OUTPUT: &str = "output";

impl State {
    /// Whether all that was saved with a version has been committed too.
    pub fn is_closed(&self, version: &Version) -> bool {
        version.capture.as_ref().zip(version.save()).is_none_or(|(capture, save)| {
            self.has_committed(&Capture { number: save.closing, ..capture.clone() })
        })
    }

    /// Whether a version is part of a finished run's last save, which had less than the saves
    /// before it.
    pub fn is_unusual_result(&self, version: &Version) -> bool {
        version.save().is_some_and(|save| save.is_result)
            && version.capture.as_ref().is_some_and(|capture| self.has_succeeded(&capture.run))
    }

    /// Whether a run's last attempt succeeded.
    pub fn has_succeeded(&self, run: &Name) -> bool {
        let last = |run: &Run| run.reports.get(run.attempts.keys().next_back()?)?.outcome;
        self.runs.get(run).and_then(last) == Some(Outcome::Succeeded)
    }

    /// Whether a bare name may mean this version.
    fn can_stand(&self, version: &Version) -> bool {
        self.is_closed(version) || self.is_unusual_result(version)
    }

    /// If a version holds an unusual result (see `is_unusual_result`), the last whole save before
    /// it.
    pub fn whole_before_result(&self, version: &Version) -> Option<&Arc<Version>> {
        let is_save = |own: &&Arc<Version>| own.place() <= version.place() && own.save().is_some();
        let mut saves = self.names.get(&version.name)?.live().filter(is_save);
        saves.next_back().filter(|last| self.is_unusual_result(last))?;
        saves.rfind(|other| self.is_closed(other))
    }

    /// If a version has NaN weights, the last before it under its name that has none.
    pub fn last_finite_before(&self, version: &Version) -> Option<&Arc<Version>> {
        let earlier = self
            .names
            .get(&version.name)?
            .live()
            .take_while(|other| other.number != version.number);
        let is_finite = |other: &&Arc<Version>| {
            other.nonfinite.is_some_and(|count| count.nans == 0) && self.is_closed(other)
        };
        earlier.filter(is_finite).last().filter(|_| version.nans() > 0)
    }

    /// The other versions that were saved together with one.
    pub fn saved_with(&self, version: &Version) -> Vec<&Arc<Version>> {
        let Some((capture, save)) = version.capture.as_ref().zip(version.save()) else {
            return Vec::new();
        };
        let is_fellow = |other: &&Arc<Version>| {
            other.name != version.name
                && other.save().is_some_and(|own| own.id == save.id)
                && other
                    .capture
                    .as_ref()
                    .is_some_and(|own| (&own.run, own.attempt) == (&capture.run, capture.attempt))
        };
        self.names_within(&capture.run)
            .flat_map(|(_, history)| history.live())
            .filter(is_fellow)
            .collect()
    }

    /// The name that has a tag. A run's name also stands for its stages and its output.
    pub(crate) fn holder_of_tag<'a>(&'a self, name: &'a Name, tag: &str) -> &'a Name {
        let series = self.names_within(name).filter(|_| self.runs.contains_key(name));
        let tagged = series.filter_map(|(_, history)| history.versions.get(history.tags.get(tag)?));
        let tagged = tagged.map(|held| &held.version).filter(|version| version.belongs_to(name));
        tagged
            .max_by_key(|version| (version.name == *name, version.time))
            .map_or(name, |own| &own.name)
    }

    /// The last save under the same name, if it is later than this version and incomplete.
    pub fn incomplete_after(&self, version: &Version) -> Option<&Arc<Version>> {
        let last = self.names.get(&version.name)?.live().rfind(|other| other.save().is_some())?;
        Some(last).filter(|last| last.place() > version.place() && !self.is_closed(last))
    }

    /// The checkpoint that a bare name means. `None` unless a job stored the name's newest version,
    /// or the name is a run's and has none.
    pub fn newest_state(&self, name: &Name) -> Option<&Arc<Version>> {
        let Some(mut newest) = self.newest_in_series(name) else { return self.saved_output(name) };
        if self.runs.contains_key(name) {
            while let Some(later) = self.stage_after(newest) {
                newest = later;
            }
            newest = self.last_ahead_of(newest).unwrap_or(newest);
        }
        Some(newest)
    }

    /// A `last.pt` beside this checkpoint that has got further. A job that saves a numbered file
    /// only when its score improves may have given that series the run's name.
    fn last_ahead_of(&self, version: &Version) -> Option<&Arc<Version>> {
        let (capture, record) = version.capture.as_ref().zip(version.checkpoint.as_ref())?;
        let is_ahead = |other: &&Arc<Version>| {
            other.capture.as_ref().is_some_and(|own| own.run == capture.run && own > capture)
                && version.step.is_some_and(|step| other.step > Some(step))
                && other.checkpoint.as_ref().is_some_and(|own| {
                    (own.resumable || own.stripped)
                        && is_latest_of(&own.path, &record.path)
                        && own.lineage == record.lineage
                })
        };
        let series =
            self.names_within(&capture.run).filter_map(|(name, _)| self.newest_in_series(name));
        series.filter(is_ahead).max_by_key(|other| other.step)
    }

    /// The newest checkpoint of a series that the job began only after this save, as `finetune/`
    /// follows `pretrain/`. Series that are saved in turn, such as an actor's and a critic's, are no stages.
    fn stage_after(&self, version: &Version) -> Option<&Arc<Version>> {
        let (run, record) = (&version.capture.as_ref()?.run, version.checkpoint.as_ref()?);
        let save_of = |other: &Version| {
            let capture = other.capture.as_ref().filter(|capture| capture.run == *run)?;
            Some((capture.attempt, other.save().map_or(capture.number, |save| save.id)))
        };
        let stage = |name: &Name, history: &History| {
            let versions = history.versions.values().map(|held| &held.version);
            // What came before a rollback or a fresh start does not count.
            let first = versions
                .filter(|other| save_of(other) >= Some((record.lineage, 0)))
                .min_by_key(|other| save_of(other))?;
            let newest = self.newest_in_series(name)?;
            let own = first.checkpoint.as_ref()?;
            let is_later = save_of(version) < save_of(first)
                && save_of(first) <= save_of(newest)
                && [first, newest].iter().any(|own| own.step.is_none() || own.step != version.step);
            // A file that is written once, under a name of its own, is a dump or a copy.
            let is_series = name_of(&own.series) == name_of(&record.series)
                || (newest.number > 1 || own.series.contains('#')) && first.nans() == 0;
            // A series in a folder below is a side task, such as a linear probe.
            let is_beside = own.path.matches('/').count() <= record.path.matches('/').count();
            let is_resumable = rank_of(&own.path, own.resumable || own.stripped) == Rank::Resumable;
            (is_later && is_series && is_beside && is_resumable).then_some((save_of(first), newest))
        };
        let stages = self.names_under(run.as_str()).filter_map(|(name, own)| stage(name, own));
        stages.min_by_key(|(began, _)| *began).map(|(_, newest)| newest)
    }

    fn newest_in_series(&self, name: &Name) -> Option<&Arc<Version>> {
        let live = Vec::from_iter(self.names.get(name)?.live());
        let last = live.last()?;
        let (run, _) = self.runs.get_key_value(&last.capture.as_ref()?.run)?;
        let lineage = last.checkpoint.as_ref()?.lineage;
        let mut closed = live.iter().rev().copied().filter(|version| self.can_stand(version));
        let newest = closed.clone().next()?;
        // A finished run's last save is its result, even if that has only weights.
        if self.has_succeeded(run) || newest.capture.is_none() {
            return Some(newest);
        }
        let resumable = closed.find(|version| {
            version.checkpoint.as_ref().is_some_and(|own| own.resumable && own.lineage == lineage)
        });
        resumable.or(Some(newest))
    }

    /// The output that holds a run's state, when its saves have no checkpoint that could stand for
    /// it.
    fn saved_output(&self, run: &Name) -> Option<&Arc<Version>> {
        if self.history(run).is_ok() || !self.runs.contains_key(run) {
            return None;
        }
        let outputs = Vec::from_iter(self.names.get(&run.join(OUTPUT).ok()?)?.live());
        let last_save = outputs.iter().rposition(|output| output.output_of.is_some())?;
        if self.can_stand(outputs[last_save]) {
            return outputs.last().copied();
        }
        outputs[..last_save].iter().copied().rfind(|output| self.is_closed(output))
    }
}
