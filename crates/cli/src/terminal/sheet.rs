//! Rows as CSV, which a spreadsheet opens with names still text.

use std::borrow::Cow;

use anyhow::Result;

#[derive(Clone)]
pub(crate) enum Cell<'a> {
    /// A name that a user chose.
    Name(&'a str),
    /// A number, a date or one of Tender's words.
    Plain(Cow<'a, str>),
    /// Unknown, or without meaning here.
    Empty,
}

impl<'a> Cell<'a> {
    pub(crate) fn named(name: Option<&'a str>) -> Self {
        name.map_or(Self::Empty, Self::Name)
    }

    pub(crate) fn of(value: Option<impl ToString>) -> Self {
        value.map_or(Self::Empty, |value| Self::Plain(value.to_string().into()))
    }
}

pub(crate) struct Sheet(csv::Writer<Vec<u8>>);

impl Sheet {
    pub(crate) fn new<'a>(headings: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut sheet = Self::continued();
        sheet.0.write_record(headings)?;
        Ok(sheet)
    }

    /// More rows for a sheet that has been printed.
    pub(crate) fn continued() -> Self {
        Self(csv::Writer::from_writer(Vec::new()))
    }

    pub(crate) fn row<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> Result<()> {
        for cell in cells {
            match cell {
                Cell::Name(name) if is_taken_for_more(name) => {
                    self.0.write_field(format!("'{name}"))
                }
                Cell::Name(name) => self.0.write_field(name),
                Cell::Plain(text) => self.0.write_field(&*text),
                Cell::Empty => self.0.write_field(""),
            }?;
        }
        Ok(self.0.write_record(None::<&str>)?)
    }

    pub(crate) fn finish(self) -> Result<String> {
        Ok(String::from_utf8(self.0.into_inner()?)?)
    }
}

/// Whether a spreadsheet would take a name for a formula, a number, a date or a truth value. A name
/// that starts with the escape mark counts too, so that marking can be undone.
fn is_taken_for_more(name: &str) -> bool {
    const MONTHS: &str =
        "january february march april may june july august september october november december";
    let text = name.trim_start();
    let is_of_a_number = |word: &str| {
        let word = word.to_lowercase();
        ["e", "am", "pm"].contains(&word.as_str())
            || word.len() >= 3 && MONTHS.split(' ').any(|month| month.starts_with(&word))
    };
    let mut words = text.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty());
    name.starts_with(['\t', '\r'])
        || text.starts_with(['=', '+', '-', '@', '\'', '#', '＝', '＋', '－', '＠'])
        || ["true", "false"].iter().any(|truth| text.eq_ignore_ascii_case(truth))
        || text.contains(|c: char| c.is_ascii_digit())
            && words.next().is_none_or(|word| words.next().is_none() && is_of_a_number(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_spreadsheet_would_change_is_marked() {
        for name in [
            "=1+1",
            " @x",
            "-lr",
            "1e5",
            "3e-4",
            "007",
            "2026-11-03",
            "1/2",
            "mar-1",
            "Sept2",
            "TRUE",
            "'a",
        ] {
            assert!(is_taken_for_more(name), "{name}");
        }
        for name in ["sft-1", "7b", "team/1e5", "march", "v1.2", "ada"] {
            assert!(!is_taken_for_more(name), "{name}");
        }
    }
}
