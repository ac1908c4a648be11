//! What is known of the job at one look at its output folder.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How long a job must write nothing, to show that nothing more is coming.
pub const QUIET: Duration = Duration::from_secs(1);
/// How long a job must write nothing when there is a reason to expect more.
pub const LONG_QUIET: Duration = Duration::from_secs(5);

/// What the way a job ended says about its last save.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ending {
    Succeeded,
    /// The job was signalled, and exited with 0, or all of its ranks did.
    Stopped,
    Died,
}

/// What is known of the job at one look. Its times are on the watcher's clock. Files have their
/// own, which are compared only with each other.
#[derive(Debug, Clone, Copy, Default)]
pub struct JobActivity {
    pub now: Duration,
    /// Whether this look is at the whole folder, and not only where events pointed.
    pub is_full_look: bool,
    /// When the probe last saw an optimizer step.
    pub stepped: Option<Duration>,
    /// Whether the probe sees the job inside a save, or saw it die in one.
    pub is_saving: bool,
    /// The minimum number of ranks that the job has.
    pub world: usize,
    pub ending: Option<Ending>,
    /// Whether a signal ended the job, so that it did not choose when to stop.
    pub was_killed: bool,
    /// Whether a shell's status of 0 may hide a crash, as that of `python train.py | tee log` does.
    pub may_hide_crash: bool,
    /// Whether the probe saw a program that was running at the last write, and did not end well.
    pub has_lost_program: bool,
}

impl JobActivity {
    pub(crate) fn since(&self, time: Duration) -> Duration {
        self.now.saturating_sub(time)
    }

    pub(crate) fn has_stepped_since(&self, time: Duration) -> bool {
        self.stepped.is_some_and(|stepped| stepped > time)
    }

    /// Whether the job has trained on since `time`. A background thread may save while the job
    /// trains, so a step counts only once all is quiet.
    pub(crate) fn has_gone_on_since(&self, time: Duration) -> bool {
        self.has_stepped_since(time) && self.since(time) >= QUIET && !self.is_saving
    }

    pub(crate) fn has_succeeded(&self) -> bool {
        self.ending == Some(Ending::Succeeded)
    }
}

/// A span of the watcher's time, to be compared with the nanoseconds between two files' times.
pub(crate) fn nanos(duration: Duration) -> i128 {
    duration.as_nanos() as i128
}
