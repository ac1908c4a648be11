//! Charts of events along a line: a run's attempts, and its checkpoints.

use maud::{Markup, html};

use super::{Axis, Hyperlink, Scale, legend, percent};

pub struct Timeline {
    /// The kinds of segment, each with the index of its colour.
    pub kinds: Vec<(&'static str, usize)>,
    pub tracks: Vec<Track>,
}

pub struct Track {
    pub label: String,
    /// How far along the axis the track begins, in seconds.
    pub from: f64,
    /// The track's segments, end to end.
    pub segments: Vec<Segment>,
    /// Seconds after `from`, each with what happened then.
    pub events: Vec<(f64, String)>,
}

#[derive(Clone, Copy)]
pub struct Segment {
    /// An index into the timeline's kinds.
    pub kind: usize,
    pub seconds: f64,
}

pub struct StripChart {
    pub strips: Vec<Strip>,
}

/// A row of evenly spaced marks.
pub struct Strip {
    pub label: String,
    pub href: Option<String>,
    pub remark: String,
    pub marks: Vec<Mark>,
    pub ends: [String; 2],
}

pub struct Mark {
    pub shape: MarkShape,
    pub title: String,
}

/// The kinds of mark, told apart by height as well as by colour. The later one wins where marks are
/// merged.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MarkShape {
    Gone,
    Due,
    Weights,
    Whole,
    Diverged,
}

impl MarkShape {
    const ALL: [Self; 5] = [Self::Whole, Self::Weights, Self::Diverged, Self::Due, Self::Gone];

    pub fn name(self) -> &'static str {
        ["removed", "due to be pruned", "weights kept", "kept whole", "kept, with NaN weights"]
            [self as usize]
    }

    fn class(self) -> &'static str {
        ["gone", "due c1", "weights c2", "whole c0", "whole c3"][self as usize]
    }
}

impl Timeline {
    pub(super) fn render(&self) -> Markup {
        let length =
            |track: &Track| track.segments.iter().map(|segment| segment.seconds).sum::<f64>();
        let end = self.tracks.iter().map(|track| track.from + length(track)).fold(0.0, f64::max);
        let (axis, colour) =
            (Axis::up_to(end, Scale::Seconds), |kind: usize| super::colour(self.kinds[kind].1));
        let segments = || self.tracks.iter().flat_map(|track| &track.segments);
        let used = (0..self.kinds.len()).filter(|kind| {
            segments().any(|segment| segment.kind == *kind && segment.seconds > 0.0)
        });
        let keys = used.map(|kind| (self.kinds[kind].0, colour(kind)));
        html! {
            figure {
                @for track in &self.tracks {
                    p.label { (track.label) }
                    div.track {
                        div style={ "margin-left:" (percent(track.from, end)) "%;width:" (percent(length(track), end)) "%" } {
                            @for segment in track.segments.iter().filter(|segment| segment.seconds > 0.0) {
                                i class=(colour(segment.kind)) title=(self.kinds[segment.kind].0)
                                    style={ "width:" (percent(segment.seconds, length(track))) "%" } {}
                            }
                            @for (at, title) in &track.events {
                                b title=(title) style={ "left:" (percent(*at, length(track))) "%" } {}
                            }
                        }
                    }
                }
                div.under { (axis.along()) }
                (legend(keys.chain([("A checkpoint", "event".into())])))
            }
        }
    }
}

impl StripChart {
    /// The most marks in one strip. More would be thinner than a phone's pixel.
    const MAX: usize = 150;

    pub(super) fn render(&self) -> Markup {
        let marks = || self.strips.iter().flat_map(|strip| &strip.marks);
        let used =
            MarkShape::ALL.into_iter().filter(|shape| marks().any(|mark| mark.shape == *shape));
        html! {
            figure {
                @for strip in &self.strips {
                    div.strip {
                        p.label {
                            @match strip.href.clone() {
                                Some(href) => (Hyperlink { text: strip.label.clone(), href }.render()),
                                None => bdi { (strip.label) },
                            }
                            span.quiet { " " (strip.remark) }
                        }
                        div.marks style={ "max-width:" (2 * strip.marks.len().max(6)) "em" } {
                            div {
                                @let merged = strip.marks.chunks(strip.marks.len().div_ceil(Self::MAX).max(1));
                                @for mark in merged.filter_map(|marks| marks.iter().max_by_key(|mark| mark.shape)) {
                                    i class=(mark.shape.class()) title={ (mark.title) ": " (mark.shape.name()) } {}
                                }
                            }
                            p.quiet { @for end in &strip.ends { span { (end) } } }
                        }
                    }
                }
                (legend(used.map(|shape| (shape.name(), shape.class().into()))))
            }
        }
    }
}
