//! How long a request may be silent, and how long one that fails is tried again.

use std::time::Duration;

use backon::ExponentialBuilder;
use object_store::{BackoffConfig, RetryConfig};

use crate::bucket::variable;

const RETRY_SECONDS: u64 = 20;
const SILENCE_SECONDS: u64 = 30;

fn seconds(name: &str, default: u64) -> Duration {
    Duration::from_secs(
        variable(name).and_then(|value| value.parse::<u32>().ok()).map_or(default, u64::from),
    )
}

fn retry_patience() -> Duration {
    seconds("TENDER_RETRY_SECONDS", RETRY_SECONDS)
}

pub(crate) fn silence() -> Duration {
    seconds("TENDER_TIMEOUT_SECONDS", SILENCE_SECONDS).max(Duration::from_secs(1))
}

/// How requests are retried. Throttling, server errors, time-outs and cut bodies are retried, with
/// jittered backoff.
pub(crate) fn retry() -> RetryConfig {
    let patience = retry_patience();
    let max_backoff = (patience / 5).clamp(Duration::from_millis(200), Duration::from_secs(10));
    RetryConfig {
        backoff: BackoffConfig { init_backoff: Duration::from_millis(50), max_backoff, base: 3.0 },
        // Quick failures use up this count in about `patience`. The deadline leaves room to retry a time-out.
        max_retries: 4 + (patience.as_secs_f64() / max_backoff.as_secs_f64() * 1.5) as usize,
        retry_timeout: patience + silence() * 2,
    }
}

/// The pauses of [`retry`], for requests that do not go through `object_store`.
pub(crate) fn backoff() -> ExponentialBuilder {
    let RetryConfig { backoff, max_retries, .. } = retry();
    ExponentialBuilder::new()
        .with_min_delay(backoff.init_backoff)
        .with_max_delay(backoff.max_backoff)
        .with_factor(backoff.base as f32)
        .with_max_times(max_retries)
}
