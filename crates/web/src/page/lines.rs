//! Lines of a metric over training steps, with a dot on each checkpoint that is kept.

use maud::{Markup, html};

use super::{Axis, Scale, colour, legend, percent};

/// A line with more points is thinned, since a chart is only so wide.
const POINTS_MAX: usize = 400;

pub struct Lines {
    pub title: String,
    /// The chart's lines. The first is drawn on top.
    pub lines: Vec<PlotLine>,
}

pub struct PlotLine {
    pub name: String,
    pub points: Vec<Point>,
}

pub struct Point {
    pub step: f64,
    pub value: f64,
    /// What the point's dot says, if it has one.
    pub dot: Option<String>,
}

/// The range of values to show. A few spikes would flatten the rest, so they run off the chart's
/// edge.
fn extent(mut values: Vec<f64>) -> [f64; 2] {
    values.sort_by(f64::total_cmp);
    let Some((&least, &most)) = values.first().zip(values.last()) else { return [0.0; 2] };
    let [low, high] =
        [values.len() / 10, values.len() - 1 - values.len() / 10].map(|at| values[at]);
    let room = Some(2.0 * (high - low)).filter(|room| *room > 0.0).unwrap_or(f64::INFINITY);
    [least.max(low - room), most.min(high + room)]
}

impl Lines {
    pub(super) fn render(&self) -> Markup {
        let points = || self.lines.iter().flat_map(|line| &line.points);
        let along = Axis::up_to(points().map(|point| point.step).fold(0.0, f64::max), Scale::Count);
        let [least, most] = extent(points().map(|point| point.value).collect());
        let (start, side) = Axis::between(least, most);
        let place = |point: &Point| {
            (percent(point.step, along.end), percent(point.value - start, side.end))
        };
        let path = |line: &PlotLine| {
            let every = line.points.len().div_ceil(POINTS_MAX).max(1);
            let shown = line
                .points
                .iter()
                .rev()
                .enumerate()
                .filter(|(at, point)| at % every == 0 || point.dot.is_some());
            let places =
                shown.map(|(_, point)| place(point)).map(|(x, y)| format!("{x} {:.3}", 100.0 - y));
            format!("M{}", Vec::from_iter(places).join("L"))
        };
        html! {
            figure {
                figcaption { bdi { (self.title) } }
                div.plot role="img" aria-label="Lines over training steps. Each dot is a checkpoint that is kept." {
                    (side.grid())
                    svg.lines viewBox="0 0 100 100" preserveAspectRatio="none" {
                        @for (at, line) in self.lines.iter().enumerate().rev() { path class=(colour(at)) d=(path(line)) {} }
                    }
                    @for (at, line) in self.lines.iter().enumerate().rev() {
                        @for point in line.points.iter().rev().filter(|point| point.dot.is_some()).take(POINTS_MAX) {
                            @let (x, y) = place(point);
                            i class={ "dot " (colour(at)) } style={ "left:" (x) "%;bottom:" (y) "%" } title=[&point.dot] {}
                        }
                    }
                    (along.along())
                }
                @if self.lines.len() > 1 {
                    (legend(self.lines.iter().enumerate().map(|(at, line)| (line.name.as_str(), colour(at)))))
                }
            }
        }
    }
}

#[test]
fn a_spike_does_not_set_the_scale() {
    let values = |last| (0..19).map(f64::from).chain([last]).collect();
    assert_eq!([19.0, 4000.0].map(|last| extent(values(last))), [[0.0, 19.0], [0.0, 47.0]]);
}
