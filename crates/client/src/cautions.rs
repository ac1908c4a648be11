//! Warnings for someone who fetches weights that are stored whole, but may be the wrong ones.

use tender_layouts::{Holds, holds};
use tender_pool::{Outcome, Pool, State, Version};

pub(crate) fn warn_of_weights(pool: &Pool, version: &Version) {
    let state = pool.state();
    let warnings =
        [nans(&state, version), abandoned(&state, version), unfinished(pool, &state, version)];
    for warning in warnings.into_iter().flatten() {
        pool.warn(&warning);
    }
}

fn nans(state: &State, version: &Version) -> Option<String> {
    if version.nans() == 0 {
        return None;
    }
    let finite = state
        .last_finite_before(version)
        .map(|finite| format!("; {finite} is the last that is finite"));
    Some(format!("{version} has NaN weights{}", finite.unwrap_or_default()))
}

fn abandoned(state: &State, version: &Version) -> Option<String> {
    let run = &version.capture.as_ref()?.run;
    state.is_abandoned(version).then(|| {
        format!("{version} is abandoned: {run} has since started afresh, or rolled back past it")
    })
}

/// A script that leaves its loop on SIGTERM goes on to save its "final" model. That model has no
/// step, so only the attempt's outcome shows that training was cut short.
fn unfinished(pool: &Pool, state: &State, version: &Version) -> Option<String> {
    let capture = version.capture.as_ref().filter(|own| !state.has_succeeded(&own.run))?;
    let report = state.runs.get(&capture.run)?.reports.get(&capture.attempt);
    let ending = match report.and_then(|report| report.outcome) {
        Some(Outcome::Succeeded) => return None,
        Some(Outcome::Failed) => "failed",
        Some(Outcome::Preempted) => "was stopped by a signal",
        None => "has not finished",
    };
    let has_final_model = match &version.checkpoint {
        Some(checkpoint) => !checkpoint.resumable && version.step.is_none(),
        None => pool
            .reading(version)
            .entries(version)
            .flatten()
            .any(|entry| holds(&String::from_utf8_lossy(&entry.path)) == Holds::Weights),
    };
    has_final_model.then(|| {
        format!(
            "the weights in {version} may be only partly trained: attempt {} of {} {ending}",
            capture.attempt, capture.run
        )
    })
}
