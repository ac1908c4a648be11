//! The versions of a run's output.

use std::sync::Arc;

use tender_layouts::is_auxiliary;
use tender_pool::{Name, OUTPUT, State, Version};

/// The live versions of `RUN/output`, oldest first.
pub struct Outputs(pub Vec<Arc<Version>>);

/// How many of the weights that were saved in an output are NaN. An array may be a history of scores.
pub(crate) fn nans_in(output: &Version) -> Option<u64> {
    let files = &output.output_of.as_ref()?.files;
    let has_array = files.iter().any(|file| file.ends_with(".npy") || file.ends_with(".npz"));
    let has_weights = files.iter().any(|file| !is_auxiliary(file));
    output.nonfinite.filter(|_| has_weights && !has_array).map(|count| count.nans)
}

impl Outputs {
    /// The outputs of a run's attempts from `first` on.
    pub fn of(state: &State, run: &Name, first: u32) -> Self {
        let history = run.join(OUTPUT).ok().and_then(|name| state.names.get(&name));
        let is_wanted = |output: &&Arc<Version>| {
            output.capture.as_ref().is_none_or(|capture| capture.attempt >= first)
        };
        Self(
            history
                .into_iter()
                .flat_map(|history| history.live())
                .filter(is_wanted)
                .cloned()
                .collect(),
        )
    }
}
