//! Telling a straggler from a request that is as slow as the others.

use std::collections::VecDeque;
use std::time::Duration;

use super::{LARGE_BYTES, Load, Way};

const REMEMBERED: usize = 64;
/// Fewer requests than this show nothing of what is usual.
const SAMPLES_MIN: usize = 4;
/// The wait before the first request is late. That request also has a name to look up, and perhaps
/// a server to wake.
const FIRST_WAIT: Duration = Duration::from_secs(3);
/// The least wait before a request is late: time enough for a new connection, on a machine that is
/// busy.
const WAIT_MIN: Duration = Duration::from_secs(1);
/// The least wait before a request is late in a large transfer, whose end would wait for the
/// straggler.
const WAIT_IN_TRANSFER_MIN: Duration = Duration::from_millis(400);
/// A request may take this many times as long as the slower of the others.
const TOLERANCE: f64 = 3.0;
/// When a transfer's end waits for a request, that request may take this many times as long as
/// quicker ones.
const DRAINING_TOLERANCE: f64 = 1.25;
/// A body that is smaller than this takes no time to speak of.
const SMALL_BYTES: u64 = 256 << 10;
/// A store that is slow for everyone must not be given twice the work: one request in this many is repeated, and a few more.
const REQUESTS_PER_REPEAT: u64 = 10;
const SPARE_REPEATS: u64 = 4;
/// How often an extra repeat is allowed at a transfer's end, when only stragglers are left.
const SPARE_REPEAT_EVERY: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(super) struct Lateness {
    /// Seconds to the start of an answer.
    answers: Recent,
    /// Seconds for each byte of large requests, by [`Way`].
    transfers: [Recent; 2],
    /// The debt that repeats have run up, in requests. Each new request pays off one.
    debt: u64,
    last_repeat: Duration,
}

#[derive(Debug, Default)]
struct Recent {
    values: VecDeque<f64>,
    /// The value that nine in ten recent samples stay within.
    high: Option<f64>,
    median: Option<f64>,
    low: Option<f64>,
}

impl Recent {
    fn push(&mut self, value: f64) {
        self.values.truncate(REMEMBERED - 1);
        self.values.push_front(value);
        let mut values = Vec::from(self.values.clone());
        values.sort_unstable_by(f64::total_cmp);
        let tenth = |tenths: usize| {
            Some(values[(values.len() - 1) * tenths / 10]).filter(|_| values.len() >= SAMPLES_MIN)
        };
        (self.low, self.median, self.high) = (tenth(1), tenth(5), tenth(9));
    }
}

impl Lateness {
    pub(super) fn note_answer(&mut self, waited: Duration) {
        self.debt = self.debt.saturating_sub(1);
        self.answers.push(waited.as_secs_f64());
    }

    pub(super) fn note_transfer(&mut self, way: Way, bytes: u64, took: Duration) {
        if bytes >= LARGE_BYTES {
            self.debt = self.debt.saturating_sub((way == Way::Up).into());
            self.transfers[way as usize].push(took.as_secs_f64() / bytes as f64);
        }
    }

    /// The load to judge a request by. Any number of requests for names and notes may be in flight,
    /// and no window counts them.
    pub(super) fn load_for(&self, bytes: u64, counted: Load) -> Load {
        match counted {
            _ if !self.has_transferred() => Load::Busy,
            Load::Idle if bytes < SMALL_BYTES => Load::Draining,
            load => load,
        }
    }

    fn has_transferred(&self) -> bool {
        self.transfers.iter().any(|recent| recent.median.is_some())
    }

    pub(super) fn is_unanswered(&self, way: Way, bytes: u64, waited: Duration, load: Load) -> bool {
        let usual = |recent: &Recent| match load {
            Load::Busy => recent.high,
            Load::Draining => recent.median,
            Load::Idle => recent.low,
        };
        let per_byte = usual(&self.transfers[way as usize]);
        let is_in_transfer = per_byte.is_some() && bytes >= SMALL_BYTES;
        let least = if self.has_transferred() { WAIT_IN_TRANSFER_MIN } else { WAIT_MIN };
        let answer = usual(&self.answers).unwrap_or(0.0);
        let tolerance = if load == Load::Busy { TOLERANCE } else { DRAINING_TOLERANCE };
        let allowed = match (way, per_byte) {
            (Way::Up, Some(per_byte)) if is_in_transfer => tolerance * per_byte * bytes as f64,
            (Way::Up, None) if bytes >= SMALL_BYTES => return false,
            (Way::Down, _) if is_in_transfer => tolerance * answer,
            _ => TOLERANCE * answer,
        };
        let least = if self.answers.values.is_empty() { FIRST_WAIT } else { least };
        waited > least && waited.as_secs_f64() > allowed
    }

    /// How far a reply has fallen behind. Bytes pay off the time that was spent waiting, at a
    /// fraction of the usual speed. None is paid ahead.
    pub(super) fn arrears(&self, before: Duration, waited: Duration, bytes: usize) -> Duration {
        let Some(per_byte) = self.transfers[Way::Down as usize].high else { return Duration::ZERO };
        (before + waited)
            .saturating_sub(Duration::from_secs_f64(TOLERANCE * per_byte * bytes as f64))
    }

    pub(super) fn is_behind(&self, arrears: Duration) -> bool {
        /// A proxy may pass a reply on in pieces as large as this.
        const PIECE_BYTES: f64 = (1 << 20) as f64;
        self.transfers[Way::Down as usize].high.is_some_and(|per_byte| {
            let usual = self.answers.high.unwrap_or(0.0).max(per_byte * PIECE_BYTES / 2.0);
            arrears > WAIT_MIN && arrears.as_secs_f64() > TOLERANCE * usual
        })
    }

    pub(super) fn allow_repeat(&mut self, now: Duration, load: Load) -> bool {
        if self.debt < SPARE_REPEATS * REQUESTS_PER_REPEAT {
            self.debt += REQUESTS_PER_REPEAT;
        } else if load == Load::Busy
            || load == Load::Draining && now < self.last_repeat + SPARE_REPEAT_EVERY
        {
            return false;
        }
        self.last_repeat = now;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1_000_000;

    fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// A link of 40 ms and 3 MB/s, where one answer in fifty took 10 s.
    fn slow_link() -> Lateness {
        let mut lateness = Lateness::default();
        for turn in 0..50 {
            lateness.note_answer(millis(if turn == 20 { 10_000 } else { 40 }));
            lateness.note_transfer(Way::Up, 3 * MB, millis(1000));
            lateness.note_transfer(Way::Down, 3 * MB, millis(1000));
        }
        lateness
    }

    #[test]
    fn a_request_is_late_only_beside_others_of_its_size() {
        let late = |way, bytes, waited| {
            slow_link().is_unanswered(way, bytes, millis(waited), Load::Draining)
        };
        assert!(!late(Way::Up, 3 * MB, 1100) && late(Way::Up, 3 * MB, 1400));
        assert!(!late(Way::Up, 20 * MB, 7000));
        assert!(!late(Way::Down, 20 * MB, 300) && late(Way::Down, 20 * MB, 500));
        assert!(!late(Way::Down, 100, 300) && late(Way::Down, 100, 500));
        assert!(!Lateness::default().is_unanswered(
            Way::Up,
            3 * MB,
            millis(100_000),
            Load::Draining
        ));
        assert!(!slow_link().is_unanswered(Way::Up, 3 * MB, millis(2900), Load::Busy));
    }

    #[test]
    fn on_an_idle_link_a_request_is_late_beside_those_that_were_not_crowded() {
        let mut lateness = slow_link();
        (0..50).for_each(|_| lateness.note_transfer(Way::Up, 3 * MB, millis(2500)));
        let late = |load| lateness.is_unanswered(Way::Up, 3 * MB, millis(1400), load);
        assert!(late(Load::Idle) && !late(Load::Draining));
    }

    #[test]
    fn a_reply_that_trickles_falls_behind_and_one_at_half_speed_never_does() {
        let is_ever_behind = |bytes_each_tenth: usize| {
            let (lateness, mut arrears) = (slow_link(), Duration::ZERO);
            (0..100).any(|_| {
                arrears = lateness.arrears(arrears, millis(100), bytes_each_tenth);
                lateness.is_behind(arrears)
            })
        };
        assert!(is_ever_behind(0) && is_ever_behind(20_000));
        assert!(!is_ever_behind(150_000));
    }

    #[test]
    fn a_store_that_is_late_for_everyone_gets_a_tenth_more_requests_at_most() {
        let mut lateness = Lateness::default();
        let repeats = (0..1000).filter(|_| {
            lateness.note_answer(millis(40));
            lateness.allow_repeat(millis(0), Load::Busy)
        });
        assert!((100..=104).contains(&repeats.count()));
        assert!(
            !lateness.allow_repeat(millis(1000), Load::Busy)
                && lateness.allow_repeat(millis(1000), Load::Draining)
        );
    }
}
