//! What made a version, and what was made from it.

use std::collections::BTreeSet;

use super::{Held, State};
use crate::{Attempt, AttemptId, Name, Version, VersionId};

/// A version that a job read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JobInput<'a> {
    pub version: &'a VersionId,
    /// Where `--data` showed the version. `None` if the job asked for it by itself.
    pub path: Option<&'a str>,
}

impl State {
    /// The attempt whose job wrote a version. `None` for what was there before any attempt.
    pub fn maker_of(&self, version: &Version) -> Option<&Attempt> {
        if let Some(attempt) = &version.put_by {
            return self.attempt(attempt);
        }
        let capture = version.capture.as_ref()?;
        let mut attempts =
            self.runs.get(&capture.run)?.attempts.range(..=capture.attempt).map(|(_, own)| own);
        // An attempt also stores what it finds in the output folder, which it did not write.
        let unwatched = version
            .checkpoint
            .as_ref()
            .filter(|record| record.was_found || record.numbering.is_none());
        let written = unwatched.and_then(|record| record.written);
        attempts.rfind(|attempt| written.is_none_or(|written| attempt.started <= written))
    }

    /// What an attempt was given, and what it had asked for before an entry.
    pub fn inputs_of<'a>(&'a self, attempt: &'a Attempt, before: u64) -> Vec<JobInput<'a>> {
        let given = attempt.inputs.iter();
        let mut inputs = Vec::from_iter(
            given.map(|input| JobInput { version: &input.version, path: Some(&input.path) }),
        );
        let reads = self.runs.get(&attempt.run).and_then(|run| run.reads.get(&attempt.number));
        for (version, entry) in reads.into_iter().flatten() {
            let is_own = version.name.is_within(&attempt.run);
            if *entry < before && !is_own && inputs.iter().all(|input| input.version != version) {
                inputs.push(JobInput { version, path: None });
            }
        }
        inputs
    }

    /// The attempt that wrote what an attempt is about to resume from.
    pub(super) fn parent_of(&self, attempt: &Attempt) -> Option<&Attempt> {
        match attempt.origin().and_then(|id| self.find(&id.name, id.number)) {
            Some(held) => self.maker_of(&held.version),
            // The pool does not have the checkpoint, and the lineage tells who wrote it.
            None => {
                let earlier = self.runs.get(&attempt.run)?.attempts.range(..attempt.number);
                earlier.map(|(_, own)| own).rfind(|own| own.lineage == attempt.lineage)
            }
        }
    }

    /// The attempts that trained what an attempt resumed from, newest first, through forks.
    pub fn ancestors_of(&self, attempt: &Attempt) -> Vec<&Attempt> {
        let parent =
            |child: &Attempt| self.attempt(self.runs.get(&child.run)?.parents.get(&child.number)?);
        // Only a damaged journal has a cycle.
        let mut seen = BTreeSet::new();
        std::iter::successors(parent(attempt), |child| parent(child))
            .take_while(|&own| seen.insert((&own.run, own.number)))
            .collect()
    }

    fn attempt(&self, id: &AttemptId) -> Option<&Attempt> {
        self.runs.get(&id.run)?.attempts.get(&id.number)
    }

    /// Whether a version's run has rolled back to before it, or started afresh.
    pub fn is_abandoned(&self, version: &Version) -> bool {
        let Some((capture, record)) = version.capture.as_ref().zip(version.checkpoint.as_ref())
        else {
            return false;
        };
        let Some(attempts) = self.runs.get(&capture.run).map(|run| &run.attempts) else {
            return false;
        };
        let mut lineage = attempts.values().next_back().map_or(0, |last| last.lineage);
        while record.lineage < lineage {
            let origin = attempts.get(&lineage).and_then(Attempt::origin);
            let Some(origin) = origin.filter(|origin| origin.name.is_within(&capture.run)) else {
                return true;
            };
            let held = self.find(&origin.name, origin.number).map(|held| &held.version);
            let began = held.or_else(|| self.left_of(&(&origin).into()));
            let before = began.and_then(|began| Some(began.checkpoint.as_ref()?.lineage));
            let before = before.or_else(|| Some(attempts.range(..lineage).next_back()?.1.lineage));
            lineage = before.unwrap_or(0).min(lineage - 1);
            if lineage <= record.lineage {
                let is_later = match began {
                    Some(began) if began.name != version.name => version.step > began.step,
                    _ => version.place() > began.map_or(origin.number, |began| began.place()),
                };
                return lineage < record.lineage || is_later;
            }
        }
        false
    }

    /// For each of some versions, the live versions that name it as their source or their base model,
    /// and the other runs that read it or began from it.
    pub fn made_from(&self, versions: &[&Version]) -> Vec<(Vec<&Held>, BTreeSet<&Name>)> {
        let mut made = vec![(Vec::new(), BTreeSet::new()); versions.len()];
        // What a rule has left of a version stands for it.
        let ids = versions.iter().enumerate().flat_map(|(at, version)| {
            [version.number, version.place()].map(|number| ((&version.name, number), at))
        });
        let ids = std::collections::BTreeMap::from_iter(ids);
        let place_of = |id: &VersionId| ids.get(&(&id.name, id.number)).copied();
        for held in self.held().filter(|held| held.trashed_in.is_none()) {
            let parents = held.version.adapts.iter().chain(&held.version.derived_from);
            for at in BTreeSet::from_iter(parents.filter_map(place_of)) {
                made[at].0.push(held);
            }
        }
        for (name, run) in self.runs.iter().filter(|(_, run)| !run.is_removed) {
            for attempt in run.attempts.values() {
                let forked = attempt.origin().filter(|origin| !origin.name.is_within(name));
                let inputs =
                    self.inputs_of(attempt, u64::MAX).into_iter().map(|input| input.version);
                for at in inputs.chain(&forked).filter_map(place_of) {
                    made[at].1.insert(name);
                }
            }
        }
        made
    }
}
