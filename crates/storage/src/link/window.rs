//! How many requests to keep in flight one way, and of what size.
//!
//! The count climbs a hill. After each round of requests it takes a step, and keeps it if throughput
//! followed. The size is what one connection moves in a moment, so that no request sets the finish.

use std::time::Duration;

use super::{LARGE_BYTES, Load, Pace, Way};

/// How long a request should take. At 90 MB/s this is more than a pack.
const REQUEST_SECONDS: f64 = 0.6;
const BYTES_MIN: usize = 1 << 20;
const BYTES_MAX: usize = 20 << 20;
/// Until a connection's speed is known, requests are of this size. A slow one takes half a second over it.
const TRIAL_BYTES: usize = LARGE_BYTES as usize;
/// Connections are slow if a request should be smaller than this.
const SLOW_BYTES: usize = 5 << 20;
/// At 90 MB/s, after 100 ms, a trial has ended by now. If none has, connections are slow, and many are opened.
const TRIAL_TIME: Duration = Duration::from_millis(150);
/// A cloud store takes twice this to answer.
const NEAR: Duration = Duration::from_millis(15);
const NEAR_BYTES: usize = 8 << 20;
const SLOW_REQUESTS: usize = 64;
/// A transfer has this much in flight before it has shown that more is faster.
const FIRST_BYTES: usize = 160 << 20;
/// What a request counts for beside its bytes, so that the count also grows for small ones.
const OVERHEAD_BYTES: u64 = 64 << 10;
/// A step down is kept if this much of the throughput is left.
const KEPT_MIN: f64 = 0.93;
const PAUSE: Duration = Duration::from_millis(250);
const ROUND_MIN: usize = 8;
/// After a step has failed each way, the count stands for this many rounds.
const ROUNDS_OF_REST: u32 = 8;
/// Connections that are each slower than this are taken to be sharing a full link.
const BYTES_PER_SECOND_MIN: f64 = 500e3;
/// The requests that were in flight together are refused together, and count as one refusal.
const BACK_OFF_EVERY: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Window {
    way: Way,
    requests: usize,
    /// The usual minimum of the count. Only a store's throttling takes it lower.
    least: usize,
    most: usize,
    in_flight: usize,
    /// When the last new request for data began.
    last_asked: Duration,
    /// The seconds so far, each divided among the requests that were in flight, and when that was worked out.
    shared_seconds: f64,
    updated: Duration,
    speed: Speed,
    is_near: bool,
    round: Round,
    step: Trial,
    /// What a step multiplies or divides the count by. It is smaller once the top has been passed.
    factor: f64,
    /// About the count that last proved too low, which is not tried again while connections keep their speed.
    too_few: usize,
    backed_off: Option<Duration>,
}

/// The speed of one connection.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Speed {
    Unknown,
    OnTrialSince(Duration),
    /// The store answers so soon that it is in the same building, and needs no trial.
    High,
    /// No trial ended in its time.
    Low,
    /// The best speed of late, in bytes a second.
    Known(f64),
}

/// What the round under way is to show. A step has the count and the throughput from before it.
#[derive(Debug, Clone, Copy)]
enum Trial {
    None,
    Up(usize, f64),
    Down(usize, f64),
    Rest(u32),
}

/// The requests that began and ended since the count last changed.
#[derive(Debug, Default)]
struct Round {
    number: u64,
    count: usize,
    work: f64,
    seconds: f64,
    shared_seconds: f64,
    /// The bytes of the round's large requests.
    large_bytes: f64,
    large_seconds: f64,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Begun {
    time: Duration,
    shared_seconds: f64,
    round: u64,
}

impl Window {
    pub(super) fn new(way: Way, most: usize) -> Self {
        let least = most.min(if way == Way::Up { 8 } else { 16 });
        Self {
            way,
            requests: least,
            least,
            most,
            in_flight: 0,
            last_asked: Duration::ZERO,
            shared_seconds: 0.0,
            updated: Duration::ZERO,
            speed: Speed::Unknown,
            is_near: false,
            round: Round::default(),
            step: Trial::None,
            factor: 2.0,
            too_few: 0,
            backed_off: None,
        }
    }

    pub(super) fn pace(&mut self, now: Duration) -> Pace {
        if matches!(self.speed, Speed::OnTrialSince(since) if now.saturating_sub(since) >= TRIAL_TIME)
        {
            self.speed = Speed::Low;
            self.open_many();
        }
        let (requests, quick) = (self.requests, self.quick_bytes());
        if !matches!(self.speed, Speed::Known(_) | Speed::High) {
            // A trial has so few requests that a link of 1 Gbit/s carries them all in the trial's
            // time.
            let is_on_trial = matches!(self.speed, Speed::OnTrialSince(_));
            let requests =
                if is_on_trial { requests.min(self.least.div_ceil(2)) } else { requests };
            let is_slow = self.speed == Speed::Low;
            return Pace { requests, bytes_min: quick, bytes_max: quick, is_slow };
        }
        // A small pack costs requests for as long as it is kept, and a small read costs one.
        let most_at_end = if self.way == Way::Up { BYTES_MAX } else { 4 << 20 };
        // If few requests fill the link, small ones would gain nothing.
        let unhurried =
            if requests <= self.least * 3 / 2 { BYTES_MAX } else { FIRST_BYTES / requests };
        // A near store answers too soon for larger ones to gain anything, and they take memory.
        let most = if self.is_near { (FIRST_BYTES / requests).max(NEAR_BYTES) } else { BYTES_MAX };
        let bytes_max = quick.max(unhurried).clamp(TRIAL_BYTES, BYTES_MAX).min(most);
        let bytes_min = (quick / 2).clamp(BYTES_MIN, most_at_end).min(most);
        Pace { requests, bytes_min, bytes_max, is_slow: quick < SLOW_BYTES }
    }

    /// Opens many connections, once they have proved to be slow. Their rounds are long, so the next
    /// step is a large one too.
    fn open_many(&mut self) {
        if self.backed_off.is_none() {
            self.factor = 4.0;
            self.set(self.requests.max(SLOW_REQUESTS), Trial::None);
        }
    }

    fn quick_bytes(&self) -> usize {
        match self.speed {
            Speed::Known(speed) => (speed * REQUEST_SECONDS) as usize,
            Speed::High => 2 * BYTES_MAX,
            _ => TRIAL_BYTES,
        }
    }

    pub(super) fn note_answer(&mut self, waited: Duration) {
        if self.speed == Speed::Unknown && waited < NEAR {
            // A near store's rounds are short, and a step that is not needed costs memory.
            (self.speed, self.is_near, self.factor) = (Speed::High, true, 1.25);
        }
    }

    pub(super) fn load(&self, now: Duration) -> Load {
        if now < self.last_asked + PAUSE || self.in_flight > self.requests / 3 {
            Load::Busy
        } else if self.in_flight > self.requests.div_ceil(12) {
            Load::Draining
        } else {
            Load::Idle
        }
    }

    pub(super) fn begin(&mut self, now: Duration, bytes: u64, is_repeat: bool) -> Begun {
        if !is_repeat && bytes >= OVERHEAD_BYTES {
            self.last_asked = now;
        }
        self.advance(now);
        self.in_flight += 1;
        if self.speed == Speed::Unknown && bytes >= LARGE_BYTES {
            self.speed = Speed::OnTrialSince(now);
        }
        Begun { time: now, shared_seconds: self.shared_seconds, round: self.round.number }
    }

    /// Ends a request, and returns how long it took. `moved` is `None` if it failed or was given
    /// up.
    pub(super) fn end(&mut self, now: Duration, begun: Begun, moved: Option<u64>) -> Duration {
        self.advance(now);
        self.in_flight -= 1;
        let took = now.saturating_sub(begun.time).max(Duration::from_micros(1));
        let (Some(bytes), seconds) = (moved, took.as_secs_f64()) else { return took };
        if bytes >= LARGE_BYTES {
            self.note_speed(bytes as f64 / seconds);
        }
        let round = &mut self.round;
        if begun.round == round.number {
            round.count += 1;
            round.work += (bytes + OVERHEAD_BYTES) as f64;
            round.seconds += seconds;
            round.shared_seconds += self.shared_seconds - begun.shared_seconds;
            if bytes >= LARGE_BYTES {
                round.large_bytes += bytes as f64;
                round.large_seconds += seconds;
            }
            if round.count >= ROUND_MIN.max(self.requests / 4) {
                self.end_round();
            }
        }
        took
    }

    pub(super) fn back_off(&mut self, now: Duration) {
        if self.backed_off.is_none_or(|then| now.saturating_sub(then) >= BACK_OFF_EVERY) {
            (self.backed_off, self.factor) = (Some(now), 1.25);
            // One refusal among a few requests is no sign that there are too many.
            let used = self.requests.min(self.in_flight.max(self.least));
            self.set((used / 2).max(1), Trial::Rest(1));
        }
    }

    fn advance(&mut self, now: Duration) {
        let passed = now.saturating_sub(self.updated);
        self.shared_seconds += passed.as_secs_f64() / self.in_flight.max(1) as f64;
        self.updated += passed;
    }

    /// Records one connection's speed. Larger requests come in smaller numbers, so that the bytes
    /// in flight grow only by steps.
    fn note_speed(&mut self, speed: f64) {
        if matches!(self.speed, Speed::Known(best) if best >= speed) {
            return;
        }
        let size = |window: &Self| window.quick_bytes().clamp(TRIAL_BYTES, BYTES_MAX);
        let (before, is_news) = (size(self), !matches!(self.speed, Speed::Known(_) | Speed::Low));
        self.speed = Speed::Known(speed);
        if is_news && self.quick_bytes() < SLOW_BYTES {
            return self.open_many();
        }
        let fewer = (FIRST_BYTES.max(self.requests * before) / size(self)).max(self.least);
        if fewer < self.requests * 2 / 3 {
            self.factor = self.factor.min(2.0);
            self.set(fewer, Trial::None);
        }
    }

    fn set(&mut self, requests: usize, step: Trial) {
        (self.requests, self.step) = (requests.min(self.most), step);
        self.round = Round { number: self.round.number + 1, ..Round::default() };
    }

    fn end_round(&mut self) {
        let Round { work, seconds, shared_seconds, large_bytes, large_seconds, .. } = self.round;
        let (requests, throughput) = (self.requests, work / shared_seconds);
        let mut is_crowded = false;
        if let (Speed::Known(best), true) = (self.speed, large_seconds > 0.0) {
            let each = large_bytes / large_seconds;
            is_crowded = each < best / 2.0 || each < BYTES_PER_SECOND_MIN;
            self.speed = Speed::Known(each.max(best * 0.9));
        }
        // If the callers did not use what they had, the round shows nothing about the link.
        if seconds / shared_seconds < 0.5 * requests as f64 {
            return self.set(requests, Trial::None);
        }
        let gain_needed = |from: usize, to: usize| (to as f64 / from as f64).sqrt();
        match self.step {
            Trial::Rest(rounds @ 1..) => self.set(requests, Trial::Rest(rounds - 1)),
            Trial::Up(before, then) if throughput < then * gain_needed(before, requests) => {
                self.factor = 1.25;
                // The count has passed the top. A little more speed is still worth the requests.
                if throughput > then * gain_needed(before, requests).powf(0.3) {
                    self.set(requests, Trial::Rest(1));
                } else if self.too_few < before / 2 {
                    self.step_down(before, then);
                } else {
                    self.set(before, Trial::Rest(ROUNDS_OF_REST));
                }
            }
            Trial::Down(before, then) if throughput < then * KEPT_MIN => {
                (self.factor, self.too_few) = (1.25, before * 2 / 3);
                self.set(before, Trial::Rest(ROUNDS_OF_REST));
            }
            Trial::Down(..) => self.step_down(requests, throughput),
            _ if is_crowded && requests >= self.least => self.step_down(requests, throughput),
            _ if requests == self.most => self.set(requests, Trial::None),
            step => {
                // Two good steps in a row show that the top is some way off.
                if matches!(step, Trial::Up(..)) && self.backed_off.is_none() {
                    self.factor = (self.factor * 1.25).min(2.0);
                }
                let more = (requests as f64 * self.factor).ceil() as usize;
                self.factor = self.factor.min(2.0);
                self.set(more, Trial::Up(requests, throughput));
            }
        }
    }

    fn step_down(&mut self, from: usize, throughput: f64) {
        self.factor = 1.25;
        if from <= self.least {
            self.set(from, Trial::Rest(ROUNDS_OF_REST));
        } else {
            self.set((from / 2).max(self.least), Trial::Down(from, throughput));
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// A simulated network. Speeds are in MB/s.
    #[derive(Debug, Clone, Copy)]
    struct Network {
        latency_ms: u64,
        each: f64,
        total: f64,
        /// The store refuses any request past this many.
        accepted: usize,
    }

    #[derive(Debug, Default)]
    struct Outcome {
        seconds: f64,
        requests: usize,
        refused: usize,
        /// The most bytes that uploads held at once. A download is decoded as it arrives.
        peak_bytes: usize,
    }

    /// Simulates a transfer in steps of a millisecond. Connections differ by a fifth in speed, and
    /// share the total equally.
    fn transfer(way: Way, network: Network, gigabytes: f64, seed: u64) -> Outcome {
        let (mut window, mut random) = (Window::new(way, 256), SmallRng::seed_from_u64(seed));
        let (mut left, mut outcome) = ((gigabytes * 1e9) as usize, Outcome::default());
        let mut flying = Vec::<(Begun, usize, f64, f64)>::new();
        for tick in 0.. {
            let now = Duration::from_millis(tick);
            while left > 0 && flying.len() < window.pace(now).requests {
                if flying.len() >= network.accepted {
                    outcome.refused += usize::from(tick % network.latency_ms == 0);
                    window.back_off(now);
                    break;
                }
                let bytes = window.pace(now).request_bytes(left as u64).min(left);
                let speed = network.each * random.random_range(0.8..1.2);
                flying.push((window.begin(now, bytes as u64, false), bytes, bytes as f64, speed));
                (left, outcome.requests) = (left - bytes, outcome.requests + 1);
            }
            if flying.is_empty() {
                return Outcome { seconds: now.as_secs_f64(), ..outcome };
            }
            if way == Way::Up {
                outcome.peak_bytes = outcome.peak_bytes.max(flying.iter().map(|own| own.1).sum());
            }
            let is_moving =
                |begun: &Begun| (now - begun.time).as_millis() >= network.latency_ms.into();
            let share =
                network.total / flying.iter().filter(|own| is_moving(&own.0)).count() as f64;
            flying.retain_mut(|(begun, bytes, unsent, speed)| {
                *unsent -= if is_moving(begun) { speed.min(share) * 1e3 } else { 0.0 };
                if *unsent <= 0.0 {
                    window.end(now, *begun, Some(*bytes as u64));
                }
                *unsent > 0.0
            });
        }
        unreachable!()
    }

    fn outcomes(network: Network, gigabytes: f64) -> impl Iterator<Item = Outcome> {
        let trials = (0..4).flat_map(|seed| [(Way::Up, seed), (Way::Down, seed)]);
        trials.map(move |(way, seed)| transfer(way, network, gigabytes, seed))
    }

    fn network(latency_ms: u64, each: f64, total: f64) -> Network {
        Network { latency_ms, each, total, accepted: usize::MAX }
    }

    #[test]
    fn a_long_transfer_fills_any_link() {
        let links =
            [(30, 90.0, 12_000.0), (100, 90.0, 3000.0), (30, 90.0, 125.0), (40, 3.0, 400.0)];
        for (latency_ms, each, total) in links {
            for outcome in outcomes(network(latency_ms, each, total), total * 30.0 / 1e3) {
                assert!(outcome.seconds < 30.0 * 1.2, "{each} of {total} MB/s: {outcome:?}");
            }
        }
    }

    #[test]
    fn a_short_transfer_on_slow_connections_opens_many_at_once() {
        for outcome in outcomes(network(40, 3.0, 1000.0), 0.54) {
            assert!(outcome.seconds < 3.2, "{outcome:?}");
        }
    }

    #[test]
    fn a_slow_trial_counts_though_nobody_asked_for_the_pace_meanwhile() {
        let mut window = Window::new(Way::Up, 256);
        let begun = window.begin(Duration::ZERO, 2 << 20, false);
        window.end(Duration::from_millis(700), begun, Some(2 << 20));
        let pace = window.pace(Duration::from_secs(1));
        assert!(pace.requests == SLOW_REQUESTS && pace.bytes_max < 3 << 20, "{pace:?}");
    }

    #[test]
    fn a_full_link_gets_large_requests_and_little_memory() {
        for total in [12.0, 125.0, 500.0] {
            for outcome in outcomes(network(30, 90.0, total), 5.0) {
                // 5 GB is 238 full packs.
                let limit = if total < 100.0 { 500 } else { 360 };
                assert!(outcome.requests < limit, "{total} MB/s: {outcome:?}");
                assert!(outcome.peak_bytes < 700 << 20, "{total} MB/s: {outcome:?}");
            }
        }
    }

    #[test]
    fn a_store_that_throttles_is_kept_near_its_limit() {
        for outcome in outcomes(Network { accepted: 6, ..network(30, 90.0, 12_000.0) }, 10.0) {
            let best = 10_000.0 / (6.0 * 80.0);
            assert!(outcome.seconds < best * 1.7 && outcome.refused < 40, "{outcome:?}");
        }
    }
}
