//! A report as one HTML page, with no script and nothing to fetch.
//!
//! Every string given here is text, and is escaped. A chart's shapes stretch to the page's width
//! and its words are HTML beside them, so that they keep their size on a phone.

mod axis;
mod charts;
mod lines;
mod strips;

pub use axis::{Axis, Scale};
pub use charts::{Areas, Bar, Bars, ChartSeries, ColumnChart};
pub use lines::{Lines, PlotLine, Point};
use maud::{DOCTYPE, Markup, PreEscaped, html};
pub use strips::{Mark, MarkShape, Segment, Strip, StripChart, Timeline, Track};

/// What the page may load: only its own style.
pub(crate) const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";
const COLOURS: usize = 8;

#[derive(Default)]
pub struct Page {
    /// What sort of report this is, and what it is about.
    pub kind: &'static str,
    pub subject: String,
    pub dateline: String,
    pub up: Option<Hyperlink>,
    pub figures: Vec<Figure>,
    pub summary: Vec<String>,
    pub warnings: Vec<String>,
    pub sections: Vec<Section>,
    pub notes: Vec<String>,
}

#[derive(Clone)]
pub struct Hyperlink {
    pub text: String,
    pub href: String,
}

/// A headline number in a report.
pub struct Figure {
    pub label: &'static str,
    pub value: String,
    /// Where the figure came from.
    pub remark: String,
}

pub struct Section {
    pub title: &'static str,
    pub blocks: Vec<Block>,
}

pub enum Block {
    Text(Vec<String>),
    Table(HtmlTable),
    /// A table that is shut until it is asked for.
    Folded(&'static str, HtmlTable),
    Actions(Vec<Action>),
    Bars(Bars),
    Columns(ColumnChart),
    Areas(Areas),
    Lines(Lines),
    Timeline(Timeline),
    Marks(StripChart),
}

/// A table whose first row is the headings.
pub struct HtmlTable {
    pub right: Vec<bool>,
    pub rows: Vec<Vec<String>>,
}

#[derive(Default)]
pub struct Action {
    pub title: String,
    pub worth: String,
    pub sentences: Vec<String>,
    /// Blocks of code, each of which can be pasted somewhere.
    pub code: Vec<String>,
}

impl Page {
    /// Leaves out a section with nothing in it.
    pub fn add(&mut self, title: &'static str, blocks: impl IntoIterator<Item = Block>) {
        let blocks = Vec::from_iter(blocks.into_iter().filter(|block| !block.is_empty()));
        self.sections.extend((!blocks.is_empty()).then_some(Section { title, blocks }));
    }

    pub fn to_html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content=(POLICY);
                    title { (self.subject) " · " (self.kind) }
                    link rel="icon" href="data:,";
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body { main { (self.answer()) (self.rest()) } }
            }
        };
        page.into_string() + "\n"
    }

    fn answer(&self) -> Markup {
        html! {
            header {
                p.kind { "Tender · " (self.kind) @if let Some(up) = &self.up { " · " (up.render()) } }
                h1 { bdi { (self.subject) } }
                p.quiet { (self.dateline) }
            }
            dl.figures {
                @for figure in &self.figures {
                    div { dt { (figure.label) } dd.value { (figure.value) } dd.quiet { (figure.remark) } }
                }
            }
            @for warning in &self.warnings { p.warning { (warning) } }
            @for line in &self.summary { p.summary { (prose(line)) } }
        }
    }

    fn rest(&self) -> Markup {
        html! {
            @for section in &self.sections {
                section { h2 { (section.title) } @for block in &section.blocks { (block.render()) } }
            }
            footer { @for note in &self.notes { p { (note) } } }
        }
    }
}

impl Hyperlink {
    fn render(&self) -> Markup {
        html! { a href=(self.href) { (self.text) } }
    }
}

impl Block {
    fn is_empty(&self) -> bool {
        match self {
            Self::Text(sentences) => sentences.is_empty(),
            Self::Table(table) | Self::Folded(_, table) => table.rows.len() < 2,
            Self::Actions(actions) => actions.is_empty(),
            Self::Bars(bars) => bars.bars.is_empty(),
            Self::Columns(columns) => columns.series.is_empty(),
            Self::Areas(areas) => areas.series.is_empty(),
            Self::Lines(lines) => lines.lines.is_empty(),
            Self::Timeline(timeline) => timeline.tracks.is_empty(),
            Self::Marks(marks) => marks.strips.is_empty(),
        }
    }

    fn render(&self) -> Markup {
        match self {
            Self::Text(sentences) => html! { p.quiet { (prose(&sentences.join(" "))) } },
            Self::Table(table) => table.render(),
            Self::Folded(title, table) => {
                html! { details { summary { (title) } (table.render()) } }
            }
            Self::Actions(actions) => {
                html! { ol.actions { @for action in actions { (action.render()) } } }
            }
            Self::Bars(bars) => bars.render(),
            Self::Columns(columns) => columns.render(),
            Self::Areas(areas) => areas.render(),
            Self::Lines(lines) => lines.render(),
            Self::Timeline(timeline) => timeline.render(),
            Self::Marks(marks) => marks.render(),
        }
    }
}

impl HtmlTable {
    fn render(&self) -> Markup {
        let Some((headings, rows)) = self.rows.split_first() else { return html! {} };
        let cells = |row: &'_ [String]| Vec::from_iter(row.iter().cloned().zip(&self.right));
        html! {
            div.scroll tabindex="0" {
                table {
                    thead { tr { @for (text, &right) in cells(headings) { th.right[right] scope="col" { (text) } } } }
                    tbody {
                        @for row in rows {
                            tr.total[row.first().is_some_and(|first| first == "Total")] {
                                @for (text, &right) in cells(row) {
                                    @let indent = text.len() - text.trim_start_matches(' ').len();
                                    td.right[right] style=[(indent > 0).then(|| format!("padding-left:{indent}ch"))] { (text) }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

impl Action {
    fn render(&self) -> Markup {
        html! {
            li {
                h3 { span { (self.title) } span.worth { (self.worth) } }
                p { (prose(&self.sentences.join(" "))) }
                @for block in self.code.iter().filter(|block| !block.is_empty()) { pre { (block.trim_end()) } }
            }
        }
    }
}

/// Sets a quoted command as code. Any other backquote may be part of a name, and stays.
fn prose(text: &str) -> Markup {
    let quoted = text
        .split_once("`tender ")
        .and_then(|(before, rest)| Some((before, rest.split_once('`')?)));
    match quoted {
        Some((before, (command, after))) => {
            html! { (before) code { "tender " (command) } (prose(after)) }
        }
        None => html! { (text) },
    }
}

fn colour(place: usize) -> String {
    format!("c{}", place % COLOURS)
}

fn legend<'a>(keys: impl IntoIterator<Item = (&'a str, String)>) -> Markup {
    html! { ul.legend { @for (name, class) in keys { li { i class=(class) {} (name) } } } }
}

/// `part` as a percentage of `whole`, for CSS or SVG. The result is a number whatever is given.
fn percent(part: f64, whole: f64) -> f64 {
    let share = if whole > 0.0 && part > 0.0 { (part / whole).min(1.0) } else { 0.0 };
    (share * 1e5).round() / 1e3
}
