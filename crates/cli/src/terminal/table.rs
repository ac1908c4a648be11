//! Rows in aligned columns.

use std::fmt;

use tender_pool::show_path;
use unicode_width::UnicodeWidthStr;

pub(crate) struct TextTable {
    right: Vec<bool>,
    rows: Vec<Vec<String>>,
}

impl TextTable {
    /// Starts a table. A heading that starts with `>` has its column aligned to the right.
    pub(crate) fn new<'a>(headings: impl IntoIterator<Item = &'a str>) -> Self {
        let column = |heading: &str| {
            (
                heading.starts_with('>'),
                show_path(heading.strip_prefix('>').unwrap_or(heading).as_bytes()),
            )
        };
        let (right, headings) = headings.into_iter().map(column).unzip();
        Self { right, rows: vec![headings] }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rows.len() == 1
    }

    /// Adds a row. Any cells missing at its end are empty.
    pub(crate) fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let cells = cells.into_iter().map(|cell| show_path(cell.as_bytes()));
        self.rows
            .push(cells.chain(std::iter::repeat(String::new())).take(self.right.len()).collect());
    }
}

impl From<TextTable> for tender_web::page::HtmlTable {
    fn from(TextTable { right, rows }: TextTable) -> Self {
        Self { right, rows }
    }
}

impl fmt::Display for TextTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width =
            |column: usize| self.rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
        let widths = Vec::from_iter((0..self.right.len()).map(width));
        self.rows.iter().try_for_each(|row| {
            let cells = (0..widths.len()).map(|column| {
                let (cell, gap) = (&row[column], " ".repeat(widths[column] - row[column].width()));
                if self.right[column] { gap + cell } else { format!("{cell}{gap}") }
            });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())
        })
    }
}
