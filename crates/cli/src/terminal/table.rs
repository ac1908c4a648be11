//! Rows in aligned columns.

use std::fmt;

use tender_pool::show_path;
use unicode_width::UnicodeWidthStr;

pub(crate) struct Table<const N: usize> {
    right: [bool; N],
    rows: Vec<[String; N]>,
}

impl<const N: usize> Table<N> {
    /// A heading that starts with `>` has its column aligned to the right.
    pub(crate) fn new(headings: [&str; N]) -> Self {
        Self {
            right: headings.map(|heading| heading.starts_with('>')),
            rows: vec![headings.map(|heading| heading.trim_start_matches('>').into())],
        }
    }

    pub(crate) fn row(&mut self, cells: [String; N]) {
        self.rows.push(cells.map(|cell| show_path(cell.as_bytes())));
    }
}

impl<const N: usize> fmt::Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths: [usize; N] = std::array::from_fn(|column| {
            self.rows.iter().map(|row| row[column].width()).max().unwrap_or(0)
        });
        self.rows.iter().try_for_each(|row| {
            let cells = (0..N).map(|column| {
                let (cell, gap) = (&row[column], " ".repeat(widths[column] - row[column].width()));
                if self.right[column] { gap + cell } else { format!("{cell}{gap}") }
            });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())
        })
    }
}
