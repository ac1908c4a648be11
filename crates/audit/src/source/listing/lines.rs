//! Reading a listing that has a file on each line.

use std::borrow::Cow;
use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use regex::bytes::{CaptureLocations, Regex};

use super::columns::{Columns, Field};
use super::folders::depth_of;
use super::formats::{DU, FIND, FIND_LS, FORMATS, LineFormat, NO_ROW, PREFIX, SPACED, WORDS};
use super::reading::ListingReader;
use crate::saved::{Text, quoted};

pub(super) struct LineReader {
    format: LineFormat,
    row: Regex,
    /// The groups that hold the path: as it is, and as a cell of CSV.
    paths: [Option<usize>; 2],
    heading: Option<Regex>,
    prefix: Regex,
    no_row: Regex,
}

/// What one line leaves for the next.
struct LineState {
    groups: CaptureLocations,
    /// The folder that the last heading named.
    folder: Vec<u8>,
    was_heading: bool,
}

/// Compiles a pattern to match at the start of a line, and to accept any bytes in a name.
fn compiled(pattern: &str) -> Option<Regex> {
    let pattern =
        WORDS.iter().fold(pattern.to_owned(), |text, (word, full)| text.replace(word, full));
    Regex::new(&format!("(?s-u)^(?:{pattern})")).ok()
}

impl LineReader {
    /// The reader that best fits these lines, and the number of lines above the listing.
    pub(super) fn for_sample(lines: &[Vec<u8>]) -> Option<(Self, usize)> {
        let title = compiled(r"20\d\d [^/.]*$")?;
        let is_row = |row: &Regex, line: &[u8]| row.is_match(line) && !title.is_match(line);
        let rows = FORMATS.iter().rev().filter_map(|format| Some((*format, compiled(format.row)?)));
        let (format, row) =
            rows.max_by_key(|(_, row)| lines.iter().filter(|line| is_row(row, line)).count())?;
        let (heading, prefix) = (format.heading.and_then(compiled), compiled(PREFIX)?);
        let first = lines.iter().position(|line| is_row(&row, line) || prefix.is_match(line))?;
        let is_heading = |line: &Vec<u8>| heading.as_ref().is_some_and(|own| own.is_match(line));
        let above = lines[..first].iter().rposition(is_heading).unwrap_or(first);
        let paths =
            ["path", "csvpath"].map(|name| row.capture_names().position(|own| own == Some(name)));
        Some((Self { format, row, paths, heading, prefix, no_row: compiled(NO_ROW)? }, above))
    }

    /// Reads the listing, which starts after `above` lines.
    pub(super) fn read(
        &self,
        reading: &mut ListingReader<'_, '_>,
        text: Text,
        above: usize,
    ) -> Result<()> {
        // The whole match has no name, and its place stands for the path.
        let names = self.row.capture_names().map(|name| name.unwrap_or("path"));
        let mut columns = Columns::named(names);
        (columns.provider, columns.has_keys) =
            (self.format.provider, self.format.provider.is_some());
        reading.counts.may_be_du = self.format.name == DU;
        reading.counts.is_spaced = self.format.name == SPACED;
        // With `--si`, `du` and `ls` write `k` for `K`.
        let has_small_k = |line: Vec<u8>| {
            let size = self.row.captures(&line).and_then(|found| found.name("size"));
            size.is_some_and(|size| size.as_bytes().ends_with(b"k"))
        };
        columns.style.is_decimal =
            reading.intake.hints.size_unit.is_some_and(|unit| unit % 1000 == 0)
                || !columns.has_keys && text.first_lines().any(has_small_k);
        reading.counts.is_decimal = columns.style.is_decimal;
        let terminator = text.terminator;
        // One name may end in a space. If all do, an editor has put it there.
        let ends = text.first_lines().skip(above).take(4).filter_map(|line| line.last().copied());
        let ends = Vec::from_iter(ends.map(|end| end.is_ascii_whitespace()));
        let is_padded = terminator != 0 && ends.len() > 1 && !ends.contains(&false);
        let (mut reader, mut buffer, mut at) = (text.below(above, true)?, Vec::new(), above);
        let groups = self.row.capture_locations();
        let mut place = LineState { groups, folder: Vec::new(), was_heading: false };
        while reader.read_until(terminator, &mut buffer)? > 0 {
            at += 1;
            ensure!(
                terminator != 0 || buffer.ends_with(&[0]),
                "line {at}: it has no end, so the file is cut short"
            );
            let line = buffer.strip_suffix(&[terminator]).unwrap_or(&buffer);
            let line = line.strip_suffix(b"\r").filter(|_| terminator != 0).unwrap_or(line);
            let line = if is_padded { line.trim_ascii_end() } else { line };
            self.take(reading, &columns, line, &mut place).with_context(|| format!("line {at}"))?;
            buffer.clear();
        }
        if self.format.name.contains("find -printf") && !reading.counts.has_links {
            reading
                .remarks
                .insert("it does not show which files are hard links, so each name counts in full");
        }
        Ok(())
    }

    fn take(
        &self,
        reading: &mut ListingReader<'_, '_>,
        columns: &Columns,
        line: &[u8],
        LineState { groups, folder, was_heading }: &mut LineState,
    ) -> Result<()> {
        let is_after_heading = std::mem::take(was_heading);
        let Some(found) = self.row.captures_read(groups, line) else {
            let named = self.heading.as_ref().and_then(|own| own.captures(line)?.get(1));
            // PowerShell wraps a long heading.
            let is_more = named.is_none() && is_after_heading && !self.no_row.is_match(line);
            if let Some(part) =
                named.map(|part| part.as_bytes()).or(is_more.then(|| line.trim_ascii()))
            {
                folder.truncate(if is_more { folder.len() - 1 } else { 0 });
                folder.extend(part.strip_suffix(b"/").unwrap_or(part).iter().chain(b"/"));
                folder.iter_mut().filter(|byte| **byte == b'\\').for_each(|byte| *byte = b'/');
                reading.counts.depth = reading.counts.depth.max(depth_of(folder) + 1);
                *was_heading = true;
            } else if let Some(found) = self.prefix.captures(line) {
                reading.note_folder(&found[1]);
            } else if !self.no_row.is_match(line) {
                bail!(
                    "{} is not like the output of {}, as the other lines are; if a name has a line break in it, list the files as JSON, or with {FIND}",
                    quoted(line),
                    self.format.name
                );
            }
            return Ok(());
        };
        let group = |at: usize| groups.get(at).map_or(&[][..], |(start, end)| &line[start..end]);
        let is_link = columns.at(Field::Kind).is_some_and(|at| group(at).starts_with(b"l"));
        let mut path = match self.paths.map(|at| at.map(group)) {
            [_, Some(cell)] => crate::saved::cells_of(cell, b',').as_slice().to_vec().into(),
            [path, _] => Cow::Borrowed(path.unwrap_or(&line[found.end()..])),
        };
        if self.format.name == FIND_LS {
            path = unescaped(&path).into();
        } else if !folder.is_empty() && (is_link || !path.starts_with(b"/")) {
            path = [&folder[..], &path].concat().into();
        }
        columns.take(reading, |at| if at == 0 { &path } else { group(at) })
    }
}

/// Undoes the C escapes that `find -ls` writes for odd bytes.
fn unescaped(mut text: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        let (byte, length) = match *text {
            [] => return bytes,
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), 4)
            }
            [b'\\', letter, ..] => {
                let control = b"btnvfr".iter().position(|known| *known == letter);
                (control.map_or(letter, |at| 8 + at as u8), 2)
            }
            [byte, ..] => (byte, 1),
        };
        bytes.push(byte);
        text = &text[length..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_compiles() {
        let patterns =
            FORMATS.iter().flat_map(|format| format.heading.into_iter().chain([format.row]));
        for pattern in patterns.chain([PREFIX, NO_ROW]) {
            assert!(compiled(pattern).is_some(), "{pattern}");
        }
    }
}
