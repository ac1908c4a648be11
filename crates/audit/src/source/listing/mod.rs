//! Inventory reports and saved listings: JSON, tables with a header, and the lines of [`formats`].

mod columns;
mod delimited;
mod folders;
mod formats;
mod json;
mod lines;
mod manifest;
mod reading;
mod values;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, bail};
use columns::Columns;
use manifest::{Manifest, Shelf};
use parquet::file::reader::ChunkReader;
use reading::ListingReader;
use tender_policy::Encoding;
use tender_storage::{Bytes, Census, Provider};
pub use values::DateOrder;
pub(crate) use values::Dates;

use super::Intake;
use crate::saved::{self, DELIMITERS, Text, quoted};

/// How far down a header is looked for, and how many lines show a listing's format.
const TITLE_LINES_MAX: usize = 20;
const SAMPLE_LINES: usize = 200;

/// What the user says of listings, where they do not show it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Hints {
    /// The bytes in one unit of a size that is a bare number.
    pub size_unit: Option<u64>,
    pub date_order: Option<DateOrder>,
    pub encoding: Option<&'static Encoding>,
}

/// Reads a listing from a file, or from standard input if there is no path. Returns the objects'
/// provider, if the listing shows it.
pub(super) fn read_file(
    path: Option<&Path>,
    label: &str,
    intake: &mut Intake<'_>,
) -> Result<Option<Provider>> {
    ListingReader::of(label, intake, |reading| {
        let manifest = match path {
            Some(path) => reading.read_opened(File::open(path)?, None),
            None => reading.read_text(Box::new(io::stdin()), None),
        }?;
        let folder = path.and_then(Path::parent).unwrap_or(Path::new("."));
        manifest.map_or(Ok(()), |manifest| manifest.read(reading, &Shelf::Folder(folder)))
    })
}

pub(super) fn read_object(
    (census, key): (&Census, &str),
    bytes: Bytes,
    label: &str,
    intake: &mut Intake<'_>,
) -> Result<Option<Provider>> {
    ListingReader::of(label, intake, |reading| {
        let manifest = reading.read_bytes(bytes, None)?;
        manifest.map_or(Ok(()), |manifest| manifest.read(reading, &Shelf::Bucket(census, key)))
    })
}

/// Each of these methods returns the manifest, if that is what it has read.
impl ListingReader<'_, '_> {
    fn read_opened(&mut self, file: File, known: Option<&Manifest>) -> Result<Option<Manifest>> {
        let mut start = Vec::new();
        (&file).take(4).read_to_end(&mut start)?;
        if start == saved::parquet::MAGIC && file.metadata()?.is_file() {
            return self.read_parquet(file);
        }
        self.read_text(Box::new(io::Cursor::new(start).chain(file)), known)
    }

    fn read_bytes(&mut self, bytes: Bytes, known: Option<&Manifest>) -> Result<Option<Manifest>> {
        if bytes.starts_with(saved::parquet::MAGIC) {
            return self.read_parquet(bytes);
        }
        self.read_text(Box::new(io::Cursor::new(bytes)), known)
    }

    fn read_parquet(&mut self, file: impl ChunkReader + 'static) -> Result<Option<Manifest>> {
        let choose = |names: &[&str]| {
            let columns = Columns::named(names);
            columns.check().map(|()| (columns.used().collect(), columns))
        };
        saved::parquet::read(file, choose, |columns, cells| columns.take(self, |at| &cells[at]))?;
        Ok(None)
    }

    fn read_text(
        &mut self,
        bytes: Box<dyn Read + Send>,
        known: Option<&Manifest>,
    ) -> Result<Option<Manifest>> {
        let text = Text::open(bytes, self.intake.hints.encoding)?;
        if let Some(table) = known.and_then(|manifest| manifest.table.as_ref()) {
            return table.read(self, text, 0).map(|()| None);
        }
        let lines = Vec::from_iter(text.first_lines().take(SAMPLE_LINES));
        for (above, line) in lines.iter().enumerate().take(TITLE_LINES_MAX) {
            if json::may_start(line) {
                return json::read(self, text, above);
            } else if let Some(table) = delimited::CsvLayout::of(&lines[above..]) {
                check_title(&lines[..above], line)?;
                self.counts.unit = lines[..above].iter().find_map(|title| values::unit_in(title));
                return table.read(self, text, above).map(|()| None);
            }
        }
        if let Some((reader, above)) = lines::LineReader::for_sample(&lines) {
            check_title(&lines[..above], &lines[above])?;
            return reader.read(self, text, above).map(|()| None);
        }
        match lines.iter().map(|line| line.trim_ascii()).find(|line| !line.is_empty()) {
            None if known.is_some() => Ok(None),
            None => bail!("it is empty"),
            _ if text.terminator == 0 && lines.iter().all(|line| line.len() < 4) => {
                bail!("it looks like UTF-16 with no byte order mark; give --encoding utf-16le")
            }
            Some(line) if line.starts_with(b"/") || line.starts_with(b".") => {
                bail!("it has paths and no sizes; list the files with {}", formats::FIND)
            }
            Some(line) => bail!(
                "it is neither a folder nor a listing that Tender knows, with a name and a size for each file; a table needs headings such as Path and Size, or Size (GB); it begins {}",
                quoted(line)
            ),
        }
    }
}

/// Checks that no title line looks like a row, so that an unreadable row cannot pass for a title.
fn check_title(title: &[Vec<u8>], first: &[u8]) -> Result<()> {
    let cells = |line: &[u8], delimiter: u8| {
        line.split(|byte| *byte == delimiter).filter(|cell| !cell.trim_ascii().is_empty()).count()
    };
    let has_digit = |line: &[u8]| line.iter().any(u8::is_ascii_digit);
    let is_row = |line: &Vec<u8>| {
        let is_alike = |delimiter| {
            let least = if delimiter == b'\t' { 2 } else { 3 };
            cells(first, delimiter) >= least && cells(line, delimiter) >= cells(first, delimiter)
        };
        has_digit(line) && has_digit(first) && DELIMITERS.into_iter().any(is_alike)
    };
    match title.iter().position(is_row) {
        Some(at) => bail!("line {}: {} is not like the rows below it", at + 1, quoted(&title[at])),
        None => Ok(()),
    }
}
