//! Charts of amounts: bars, stacked columns and stacked areas.

use maud::{Markup, html};

use super::{Axis, Hyperlink, Scale, colour, legend, percent};

/// More labels than this do not fit under a chart on a phone.
const LABELS_MAX: usize = 4;

pub struct ChartSeries {
    pub name: String,
    pub values: Vec<f64>,
}

/// A bar chart, in which each bar is split into the same parts.
#[derive(Default)]
pub struct Bars {
    pub title: Option<&'static str>,
    pub parts: Vec<&'static str>,
    pub bars: Vec<Bar>,
}

#[derive(Default)]
pub struct Bar {
    pub label: String,
    pub href: Option<String>,
    pub values: Vec<f64>,
    pub shown: String,
}

pub struct ColumnChart {
    pub labels: Vec<String>,
    pub series: Vec<ChartSeries>,
    pub scale: Scale,
    pub show: fn(f64) -> String,
}

/// A chart of stacked areas. Each value holds from its time until the next.
pub struct Areas {
    pub times: Vec<f64>,
    pub along: Axis,
    pub series: Vec<ChartSeries>,
    pub scale: Scale,
    pub projected_from: Option<f64>,
}

fn keys(series: &[ChartSeries]) -> Markup {
    legend(series.iter().enumerate().map(|(at, series)| (series.name.as_str(), colour(at))))
}

/// The sum of the first `count` series, at one place.
fn stacked(series: &[ChartSeries], count: usize, place: usize) -> f64 {
    series
        .iter()
        .take(count)
        .filter_map(|series| series.values.get(place))
        .map(|value| value.max(0.0))
        .sum()
}

fn side(series: &[ChartSeries], places: usize, scale: Scale) -> Axis {
    Axis::covering((0..places).map(|at| stacked(series, usize::MAX, at)).fold(0.0, f64::max), scale)
}

impl Bars {
    pub(super) fn render(&self) -> Markup {
        let most = self.bars.iter().map(|bar| bar.values.iter().sum()).fold(0.0, f64::max);
        html! {
            figure {
                @if let Some(title) = self.title { figcaption { (title) } }
                div.bars {
                    @for bar in &self.bars {
                        div.label {
                            @match bar.href.clone() {
                                Some(href) => (Hyperlink { text: bar.label.clone(), href }.render()),
                                None => bdi { (bar.label) },
                            }
                        }
                        div.right { (bar.shown) }
                        div.bar {
                            @for (at, value) in bar.values.iter().enumerate().filter(|(_, value)| **value > 0.0) {
                                i class=(colour(at)) style={ "width:" (percent(*value, most)) "%" } {}
                            }
                        }
                    }
                }
                @if !self.parts.is_empty() { (legend(self.parts.iter().copied().zip((0..).map(colour)))) }
            }
        }
    }
}

impl ColumnChart {
    pub(super) fn render(&self) -> Markup {
        let (side, count) = (side(&self.series, self.labels.len(), self.scale), self.labels.len());
        let every = count.div_ceil(LABELS_MAX);
        html! {
            figure {
                div.plot role="img" aria-label="Stacked columns. The table below has their figures." {
                    (side.grid())
                    div.columns {
                        @for (place, label) in self.labels.iter().enumerate() {
                            div {
                                @for (at, series) in self.series.iter().enumerate() {
                                    @let value = series.values.get(place).copied().unwrap_or(0.0);
                                    i class=(colour(at)) style={ "height:" (percent(value, side.end)) "%" }
                                        title={ (label) ", " (series.name) ": " ((self.show)(value)) } {}
                                }
                                span.wide[(count - 1 - place) % every != 0].crowded[count > 2 * LABELS_MAX && (count - 1 - place) % every != 0] { (label) }
                            }
                        }
                    }
                }
                (keys(&self.series))
            }
        }
    }
}

impl Areas {
    pub(super) fn render(&self) -> Markup {
        let side = side(&self.series, self.times.len(), self.scale);
        let path = |count: usize| {
            let step = |(place, time): (usize, &f64)| {
                let height = percent(stacked(&self.series, count, place), side.end);
                format!("H{}V{:.3}", percent(*time, self.along.end), 100.0 - height)
            };
            format!("M0 100{}H100V100Z", String::from_iter(self.times.iter().enumerate().map(step)))
        };
        html! {
            figure {
                div.plot role="img" aria-label="Stacked areas over time. The table below has their figures." {
                    (side.grid())
                    svg viewBox="0 0 100 100" preserveAspectRatio="none" {
                        @for at in (0..self.series.len()).rev() { path class=(colour(at)) d=(path(at + 1)) {} }
                    }
                    @if let Some(from) = self.projected_from {
                        div.projected style={ "left:" (percent(from, self.along.end)) "%" } { span { "Projected" } }
                    }
                    (self.along.along())
                }
                (keys(&self.series))
            }
        }
    }
}
