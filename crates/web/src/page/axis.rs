//! Round numbers along a chart's side.

use maud::{Markup, html};

use super::percent;

const STEPS: f64 = 4.0;

#[derive(Clone, Copy)]
pub enum Scale {
    Dollars,
    Bytes,
    Seconds,
    Count,
}

/// A chart's axis, starting from zero.
pub struct Axis {
    pub end: f64,
    pub ticks: Vec<(f64, String)>,
}

impl Axis {
    /// An axis that ends at `end`, which may be past its last tick.
    pub fn up_to(end: f64, scale: Scale) -> Self {
        let end = if end.is_finite() && end > 0.0 { end } else { 1.0 };
        let (step, show) = scale.step(end);
        let ticks = (0..).map(|at| f64::from(at) * step).take_while(|at| *at <= end * (1.0 + 1e-9));
        Self { end, ticks: ticks.map(|at| (at, show(at))).collect() }
    }

    /// An axis that ends at the first tick that covers `most`.
    pub(super) fn covering(most: f64, scale: Scale) -> Self {
        let step = scale.step(if most > 0.0 { most } else { 1.0 }).0;
        Self::up_to((most / step).ceil() * step, scale)
    }

    /// An axis for values that need not be near zero. It begins at the value that is returned with
    /// it.
    pub(super) fn between(least: f64, most: f64) -> (f64, Self) {
        let span = [most - least, least.abs() / 10.0].into_iter().find(|span| span.is_normal());
        let step = round_step(span.unwrap_or(1.0) / STEPS);
        let (first, last) = ((least / step).floor(), (most / step).ceil());
        let (count, decimals) = ((last - first).clamp(1.0, 2.0 * STEPS), decimals_of(step));
        let label = |value: f64| {
            if decimals > 6 || value.abs() >= 1e8 {
                format!("{value:.2e}")
            } else {
                format!("{value:.decimals$}")
            }
        };
        let ticks =
            (0..=count as u32).map(f64::from).map(|at| (at * step, label((first + at) * step)));
        (first * step, Self { end: count * step, ticks: ticks.collect() })
    }

    pub(super) fn along(&self) -> Markup {
        html! {
            div.along {
                @for (at, label) in &self.ticks {
                    @let at = percent(*at, self.end);
                    span style={ "left:" (at) "%;translate:-" (at) "%" } { (label) }
                }
            }
        }
    }

    pub(super) fn grid(&self) -> Markup {
        html! {
            @for (at, label) in &self.ticks {
                div.rule style={ "bottom:" (percent(*at, self.end)) "%" } { span { (label) } }
            }
        }
    }
}

/// The least of 1, 2 and 5 times a power of ten that is no less than `rough`.
fn round_step(rough: f64) -> f64 {
    let power = 10f64.powf(rough.log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|times| times * power);
    steps.find(|step| *step >= rough).unwrap_or(10.0 * power)
}

fn decimals_of(step: f64) -> usize {
    (-step.log10() - 1e-9).ceil().max(0.0) as usize
}

impl Scale {
    /// The distance between ticks, and how to write one.
    fn step(self, end: f64) -> (f64, impl Fn(f64) -> String) {
        let (before, units): (_, &[(f64, &str)]) = match self {
            Self::Dollars => ("$", &[(1.0, ""), (1e3, "k"), (1e6, "M"), (1e9, "B")]),
            Self::Count => ("", &[(1.0, ""), (1e3, "k"), (1e6, "M"), (1e9, "B")]),
            Self::Bytes => (
                "",
                &[
                    (1.0, " B"),
                    (1e3, " kB"),
                    (1e6, " MB"),
                    (1e9, " GB"),
                    (1e12, " TB"),
                    (1e15, " PB"),
                ],
            ),
            Self::Seconds => ("", &[(1.0, " s"), (60.0, " min"), (3600.0, " h"), (86_400.0, " d")]),
        };
        let &(size, unit) = units.iter().rfind(|(size, _)| end >= 2.0 * size).unwrap_or(&units[0]);
        let least = if matches!(self, Self::Count | Self::Bytes) { 1.0 / size } else { 1e-12 };
        let rough = (end / size / STEPS / 1.25).max(least);
        let step = round_step(rough);
        let decimals = decimals_of(step);
        // Cents are written with two digits.
        let decimals = if (before, unit, decimals) == ("$", "", 1) { 2 } else { decimals };
        (step * size, move |at: f64| {
            if at > 0.0 {
                format!("{before}{:.decimals$}{unit}", at / size)
            } else {
                format!("{before}0")
            }
        })
    }
}

#[test]
fn ticks_are_round_and_cover_the_data() {
    for (most, scale, expected) in [
        (7300.0, Scale::Dollars, "$0, $2k, $4k, $6k, $8k"),
        (0.37, Scale::Dollars, "$0, $0.10, $0.20, $0.30, $0.40"),
        (1.3e12, Scale::Bytes, "0, 500 GB, 1000 GB, 1500 GB"),
        (3.0 * 3600.0, Scale::Seconds, "0, 1 h, 2 h, 3 h"),
        (0.0, Scale::Count, "0, 1"),
        (f64::INFINITY, Scale::Count, "0, 1"),
    ] {
        let labels = Axis::covering(most, scale).ticks.into_iter().map(|(_, label)| label);
        assert_eq!(Vec::from_iter(labels).join(", "), expected);
    }
}
