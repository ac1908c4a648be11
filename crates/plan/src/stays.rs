//! The checkpoints of an imagined run, and how long each is kept.

/// A save of the imagined run. Times are from the run's start, and an infinite time never comes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PlannedSave {
    pub(crate) number: f64,
    pub(crate) copies: f64,
    pub(crate) at: f64,
    pub(crate) stripped: f64,
    pub(crate) pruned: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Stays {
    pub(crate) saves: Vec<PlannedSave>,
    pub(crate) end: f64,
}

impl Stays {
    pub(crate) fn kept(&self) -> impl Iterator<Item = &PlannedSave> {
        self.saves.iter().filter(|save| save.pruned > self.end)
    }
}
