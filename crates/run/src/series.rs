//! A run's stored checkpoints, and the name that each series of them is kept under.

use std::collections::BTreeMap;
use std::sync::Arc;

use tender_pool::{Checkpoint, Name, Result, State, Version};

use crate::output::OUTPUT;

/// One stored checkpoint.
#[derive(Clone)]
pub(crate) struct Kept {
    pub(crate) version: Arc<Version>,
    pub(crate) record: Checkpoint,
    pub(crate) is_trashed: bool,
}

pub(crate) struct Stored {
    run: Name,
    /// By series, each oldest first.
    pub(crate) series: BTreeMap<String, Vec<Kept>>,
    names: BTreeMap<String, Name>,
}

impl Stored {
    pub(crate) fn of(state: &State, run: &Name) -> Self {
        let mut stored = Self { run: run.clone(), series: BTreeMap::new(), names: BTreeMap::new() };
        for (name, history) in
            state.names.range(run.clone()..).filter(|(name, _)| name.is_within(run))
        {
            for held in history.in_order() {
                let version = held.version.clone();
                let is_own = name == run
                    || version.capture.as_ref().is_some_and(|capture| capture.run == *run);
                if let Some(record) = version.checkpoint.clone().filter(|_| is_own) {
                    stored.names.entry(record.series.clone()).or_insert_with(|| name.clone());
                    let series = stored.series.entry(record.series.clone()).or_default();
                    series.push(Kept { version, record, is_trashed: held.trashed_in.is_some() });
                }
            }
        }
        stored
    }

    pub(crate) fn has_series(&self, series: &str) -> bool {
        self.series.contains_key(series)
    }

    /// The first series has the run's name, and each later one a name below it.
    pub(crate) fn name_for(&mut self, series: &str) -> Result<Name> {
        if let Some(name) = self.names.get(series) {
            return Ok(name.clone());
        }
        let is_free = |name: &Name| !self.names.values().any(|taken| taken == name);
        let mut name = self.run.clone();
        for clash in 1.. {
            if is_free(&name) && name != self.run.join(OUTPUT)? {
                break;
            }
            name = self.run.join(&label(series, clash))?;
        }
        self.names.insert(series.into(), name.clone());
        Ok(name)
    }
}

/// `ema/weights_#.pt` is `ema-weights`.
fn label(series: &str, clash: u32) -> String {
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
    use super::*;

    #[test]
    fn each_series_keeps_a_name_of_its_own() {
        let mut stored = Stored::of(&State::default(), &"run".parse().unwrap());
        let series = [
            "checkpoint-#",
            "ema/weights_#.pt",
            "output.pt",
            "best.pt",
            "best.pth",
            "#.pt",
            "checkpoint-#",
        ];
        let names = series.map(|series| stored.name_for(series).unwrap().to_string());
        assert_eq!(
            names,
            [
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
}
