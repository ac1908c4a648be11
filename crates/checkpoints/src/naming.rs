//! The names that a run's checkpoints are stored under: the run's own, and one below it for each other series.

use std::collections::BTreeMap;

use tender_layouts::{Rank, family, rank_of};
use tender_pool::{Checkpoint, Name, OUTPUT, Result};
use tender_saves::is_next_launch;

use crate::stored::Stored;

pub struct Naming {
    run: Name,
    /// The name that each family of series is stored under.
    names: BTreeMap<String, Name>,
    holder: Option<Holder>,
}

/// The series that has the run's own name.
struct Holder {
    family: String,
    path: String,
    rank: Rank,
    attempt: u32,
}

impl Naming {
    pub fn of(stored: &Stored) -> Self {
        let mut naming = Self { run: stored.run.clone(), names: BTreeMap::new(), holder: None };
        for kept in stored.kept.iter().filter(|kept| !kept.is_twin()) {
            let attempt = kept.capture.as_ref().map_or(0, |capture| capture.attempt);
            naming.note(&kept.record, attempt, kept.version.name.clone());
        }
        naming
    }

    fn note(&mut self, record: &Checkpoint, attempt: u32, name: Name) {
        let family = family(&record.layout, &record.series);
        if name == self.run {
            let own = rank_of(&record.path, record.resumable || record.stripped);
            let earlier = self.holder.as_ref().filter(|holder| holder.family == family);
            let rank = earlier.map_or(own, |holder| holder.rank.max(own));
            self.holder =
                Some(Holder { family: family.clone(), path: record.path.clone(), rank, attempt });
        }
        self.names.insert(family, name);
    }

    /// The name to store a checkpoint under. The run's name goes to the series with the best claim,
    /// and to a new launch's folder of that series.
    pub fn name_for(&mut self, record: &Checkpoint, attempt: u32) -> Result<Name> {
        let (family, rank) =
            (family(&record.layout, &record.series), rank_of(&record.path, record.resumable));
        let known = self.names.get(&family).cloned();
        let has_run = match &self.holder {
            None => rank > Rank::Auxiliary,
            Some(holder) if holder.family == family || rank > holder.rank => true,
            Some(holder) => {
                rank == holder.rank
                    && is_next_launch(&holder.path, &record.path)
                    && (holder.attempt < attempt || known.as_ref() == Some(&self.run))
            }
        };
        let mut name =
            if has_run { Some(self.run.clone()) } else { known.filter(|name| *name != self.run) };
        let (mut clash, output) = (0, self.run.join(OUTPUT)?);
        let name = loop {
            if let Some(name) = name {
                break name;
            }
            clash += 1;
            name = Some(self.run.join(&series_label(&family, clash))?)
                .filter(|name| *name != output && !self.names.values().any(|taken| taken == name));
        };
        self.note(record, attempt, name.clone());
        Ok(name)
    }
}

/// A series' label below the run's name: `ema-weights` for `ema/weights_#.pt`.
pub fn series_label(series: &str, clash: u32) -> String {
    let stem = series
        .rsplit_once('.')
        .filter(|(_, end)| !end.contains('/'))
        .map_or(series, |(stem, _)| stem);
    let words: Vec<_> =
        stem.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let label = words.join("-");
    let label = if label.is_empty() { "series" } else { &label[..label.floor_char_boundary(48)] };
    if clash == 1 { label.into() } else { format!("{label}-{clash}") }
}

#[cfg(test)]
mod tests {
    use tender_layouts::{Candidate, Facts, Form};
    use tender_pool::State;

    use super::*;
    use crate::record_of;

    /// The names that these saves get. Each is a path, whether it is resumable, and its attempt.
    fn names(saves: &[(&str, bool, u32)]) -> Vec<String> {
        let mut naming = Naming::of(&Stored::of(&State::default(), &"run".parse().unwrap()));
        let name = |&(path, resumable, attempt): &(&str, bool, u32)| {
            let form = if path.ends_with(|c: char| c.is_ascii_digit()) {
                Form::Folder
            } else {
                Form::File
            };
            let record = record_of(
                &Candidate { path: path.into(), form },
                Facts { resumable, ..Facts::default() },
                None,
            );
            naming.name_for(&record, attempt).unwrap().to_string()
        };
        saves.iter().map(name).collect()
    }

    #[test]
    fn each_series_keeps_a_name_of_its_own() {
        let paths = [
            "t/rng_state.pth",
            "checkpoint-1",
            "ema/weights_1.pt",
            "output.pt",
            "best.pt",
            "best.pth",
            "1.pt",
            "checkpoint-2",
        ];
        assert_eq!(
            names(&paths.map(|path| (path, true, 1))),
            [
                "run/t-rng-state",
                "run",
                "run/ema-weights",
                "run/output-2",
                "run/best",
                "run/best-2",
                "run/series",
                "run"
            ]
        );
    }

    #[test]
    fn a_best_model_has_the_runs_name_only_until_a_checkpoint_comes() {
        let saves = ["best.pt", "ckpt.pt", "best.pt", "ckpt.pt"].map(|path| (path, true, 1));
        assert_eq!(names(&saves), ["run", "run", "run/best", "run"]);
    }

    #[test]
    fn a_new_launchs_folder_continues_the_name_and_a_trials_does_not() {
        let launches = [("v0-0301/step-1", true, 1), ("v1-0302/step-2", true, 2)];
        assert_eq!(names(&launches), ["run", "run"]);
        let trials = [("seed-0/step-1", true, 1), ("seed-1/step-1", true, 2)];
        assert_eq!(names(&trials), ["run", "run/seed-1-step"]);
    }
}
