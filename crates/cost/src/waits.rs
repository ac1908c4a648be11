//! How long a run's accelerators waited, on what, and what that time costs.

use std::time::Duration;

use crate::{AttemptUsage, Basis, RunUsage};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The part of the wait for batches that was not decoding.
    Data,
    Checkpoint,
    Restore,
    Staging,
    Drain,
    LostProgress,
}

impl Cause {
    pub const ALL: [Self; 6] = [
        Self::Data,
        Self::Checkpoint,
        Self::Restore,
        Self::Staging,
        Self::Drain,
        Self::LostProgress,
    ];

    pub fn as_str(self) -> &'static str {
        ["data", "checkpoint", "restore", "staging", "drain", "lost_progress"][self as usize]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Wait {
    /// How long the wait was. `None` when the basis is unknown.
    pub time: Option<Duration>,
    pub basis: Basis,
}

impl Wait {
    fn new(time: Option<Duration>, basis: Basis) -> Self {
        Self { time, basis: if time.is_some() { basis } else { Basis::Unknown } }
    }

    /// The sum of two waits. It is an estimate if only one is known.
    fn and(self, other: Self) -> Self {
        let time = self.time.into_iter().chain(other.time).reduce(Duration::saturating_add);
        Self::new(time, self.basis.max(other.basis).min(Basis::Estimated))
    }

    pub fn seconds(self) -> Option<f64> {
        self.time.map(|time| time.as_secs_f64())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Waits {
    /// The wait for batches, including decoding.
    pub batches: Wait,
    /// The wait that deferred saves avoided.
    pub avoided: Wait,
    by_cause: [Wait; 6],
}

impl Waits {
    pub fn of_attempt(run: &RunUsage, at: usize) -> Self {
        let attempt = &run.attempts[at];
        let basis =
            if attempt.has_succeeded.is_some() { Basis::Measured } else { Basis::Estimated };
        let seen = |time| Wait::new(time, basis);
        let was_redone = attempt.has_succeeded != Some(true)
            && run.attempts.get(at + 1).is_some_and(|next| next.is_restart);
        Self {
            batches: seen(attempt.data_wait),
            avoided: Wait::new(attempt.avoided_wait, Basis::Estimated),
            by_cause: [
                seen(attempt.data_storage_wait),
                seen(attempt.checkpoint_wait),
                seen(attempt.restore_wait),
                seen(Some(attempt.staging)),
                seen(attempt.drain),
                if was_redone {
                    lost(attempt)
                } else {
                    Wait::new(Some(Duration::ZERO), Basis::Measured)
                },
            ],
        }
    }

    pub(crate) fn of(run: &RunUsage) -> Self {
        let and = |a: Self, b: Self| Self {
            batches: a.batches.and(b.batches),
            avoided: a.avoided.and(b.avoided),
            by_cause: std::array::from_fn(|at| a.by_cause[at].and(b.by_cause[at])),
        };
        let unknown = Wait::new(None, Basis::Unknown);
        (0..run.attempts.len()).map(|at| Self::of_attempt(run, at)).reduce(and).unwrap_or(Self {
            batches: unknown,
            avoided: unknown,
            by_cause: [unknown; 6],
        })
    }

    pub fn on(&self, cause: Cause) -> Wait {
        self.by_cause[cause as usize]
    }

    /// Whether the probe saw into the job.
    pub fn are_seen(&self) -> bool {
        [Cause::Data, Cause::Checkpoint].iter().any(|cause| self.on(*cause).time.is_some())
    }

    /// The sum of the known waits. Tender times its own restore and drain, which alone say nothing of the job.
    pub fn charged(&self) -> Option<Duration> {
        let is_felt = [Cause::Staging, Cause::LostProgress]
            .iter()
            .any(|cause| self.on(*cause).time > Some(Duration::ZERO));
        self.by_cause
            .iter()
            .filter_map(|wait| wait.time)
            .reduce(Duration::saturating_add)
            .filter(|_| self.are_seen() || is_felt)
    }
}

/// The work after an attempt's last stored checkpoint, less the waits in that time, which are
/// counted already.
fn lost(attempt: &AttemptUsage) -> Wait {
    let (saves, job) = (attempt.saves, attempt.job_or_least());
    let since = job - saves.last;
    let (time, basis) = match attempt.has_succeeded {
        Some(_) => (Some(since), Basis::Measured),
        // The attempt died unseen: on average, halfway to its next save.
        None => (
            saves.last.checked_div(saves.count.saturating_mul(2)).max(attempt.job.map(|_| since)),
            Basis::Estimated,
        ),
    };
    let waited = attempt
        .data_storage_wait
        .unwrap_or_default()
        .div_duration_f64(job.max(Duration::from_micros(1)));
    // With no save stored, its own restore and any stalled save fall in that time too.
    let own_restore = attempt.restore_wait.unwrap_or_default().saturating_sub(attempt.lead);
    let stalled = own_restore.saturating_add(attempt.checkpoint_wait.unwrap_or_default());
    let stalled = if saves.count == 0 { stalled } else { Duration::ZERO };
    Wait::new(time.map(|time| time.mul_f64((1.0 - waited).max(0.0)).saturating_sub(stalled)), basis)
}
