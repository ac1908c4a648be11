//! Inventory reports and saved listings, told apart by their content.

mod columns;
mod delimited;
mod json;
mod lines;
mod manifest;
mod parquet;
mod text;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use tender_storage::{Bytes, Census, Provider};

use super::Intake;
use crate::tree::Row;
use manifest::{Manifest, Shelf};
use text::Text;

const PARQUET: &[u8] = b"PAR1";
/// How far down a header or the first row is looked for.
const TITLE_LINES_MAX: usize = 20;
const ROWS_PER_REPORT: u64 = 1 << 16;

/// One listing as it is read, which may be in several files.
struct Reading<'a, 'b> {
    intake: &'a mut Intake<'b>,
    provider: Option<Provider>,
    bucket: Vec<u8>,
    /// Those that were no files included.
    rows: u64,
    files: u64,
    bytes: u64,
    unreported_bytes: u64,
    remarks: BTreeSet<&'static str>,
}

/// From standard input, without a path. Returns whose objects they are, if it shows.
pub(super) fn read_file(
    path: Option<&Path>,
    label: &str,
    intake: &mut Intake<'_>,
) -> Result<Option<Provider>> {
    Reading::of(label, intake, |reading| {
        let manifest = match path {
            Some(path) => reading.read_opened(File::open(path)?, None),
            None => reading.read_text(Box::new(io::stdin()), None),
        }?;
        let folder = path.and_then(Path::parent).unwrap_or(Path::new("."));
        manifest.map_or(Ok(()), |manifest| manifest.read(reading, &Shelf::Folder(folder)))
    })
}

pub(super) fn read_object(
    census: &Census,
    key: &str,
    bytes: Bytes,
    label: &str,
    intake: &mut Intake<'_>,
) -> Result<Option<Provider>> {
    Reading::of(label, intake, |reading| {
        let manifest = reading.read_bytes(bytes, None)?;
        manifest.map_or(Ok(()), |manifest| manifest.read(reading, &Shelf::Bucket(census, key)))
    })
}

impl Reading<'_, '_> {
    fn of(
        label: &str,
        intake: &mut Intake<'_>,
        read: impl FnOnce(&mut Reading<'_, '_>) -> Result<()>,
    ) -> Result<Option<Provider>> {
        intake.builder.begin(Vec::new());
        let mut reading = Reading {
            intake,
            provider: None,
            bucket: Vec::new(),
            rows: 0,
            files: 0,
            bytes: 0,
            unreported_bytes: 0,
            remarks: BTreeSet::new(),
        };
        read(&mut reading).with_context(|| label.to_owned())?;
        let Reading { intake, provider, bucket, files, mut remarks, .. } = reading;
        let scheme = match provider {
            Some(Provider::Google) => "gs://",
            _ => "s3://",
        };
        if let Some(root) = intake.builder.root().filter(|_| !bucket.is_empty()) {
            *root = [scheme.as_bytes(), &bucket, b"/"].concat();
        }
        remarks.extend(
            provider
                .map(|_| "a listing does not show unfinished uploads, so the bill may be higher"),
        );
        remarks.extend(
            (files == 0).then_some("it lists nothing; check the path that it was made from"),
        );
        intake.notes.extend(remarks.into_iter().map(|remark| format!("{label}: {remark}")));
        Ok(provider)
    }

    fn read_opened(
        &mut self,
        mut file: File,
        known: Option<&Manifest>,
    ) -> Result<Option<Manifest>> {
        let mut start = Vec::new();
        file.by_ref().take(PARQUET.len() as u64).read_to_end(&mut start)?;
        match start == PARQUET && file.metadata()?.is_file() {
            true => parquet::read(self, file).map(|()| None),
            false => self.read_text(Box::new(io::Cursor::new(start).chain(file)), known),
        }
    }

    fn read_bytes(&mut self, bytes: Bytes, known: Option<&Manifest>) -> Result<Option<Manifest>> {
        match bytes.starts_with(PARQUET) {
            true => parquet::read(self, bytes).map(|()| None),
            false => self.read_text(Box::new(io::Cursor::new(bytes)), known),
        }
    }

    /// Returns the manifest, if that is what it is.
    fn read_text(
        &mut self,
        bytes: Box<dyn Read>,
        known: Option<&Manifest>,
    ) -> Result<Option<Manifest>> {
        let text = Text::open(bytes)?;
        if let Some(table) = known.map(Manifest::table).transpose()?.flatten() {
            return table.read(self, text, 0).map(|()| None);
        }
        let lines = Vec::from_iter(text.first_lines().take(TITLE_LINES_MAX));
        for (above, line) in lines.iter().enumerate() {
            if json::may_start(line) {
                return json::read(self, text, above);
            } else if let Some(table) = delimited::Table::of(&lines[above..]) {
                check_title(&lines[..above], line)?;
                return table.read(self, text, above).map(|()| None);
            } else if let Some(shape) = lines::Shape::of(line) {
                check_title(&lines[..above], line)?;
                return shape.read(self, text, above).map(|()| None);
            }
        }
        let first = lines.iter().map(|line| line.trim_ascii()).find(|line| !line.is_empty());
        match first {
            None if known.is_some() => Ok(None),
            None => bail!("it is empty"),
            Some([b'/', ..] | [b'.', ..]) => {
                bail!("it has paths and no sizes; list the files with {}", lines::FIND)
            }
            Some(line) => bail!(
                "it is neither a folder nor a listing that Tender knows, with a name and a size for each file; it begins {}",
                quoted(line)
            ),
        }
    }

    fn push(&mut self, path: &[u8], row: &Row<'_>) -> Result<()> {
        self.files += 1;
        self.bytes = self.bytes.saturating_add(row.size);
        self.unreported_bytes = self.unreported_bytes.saturating_add(row.size);
        if self.rows.is_multiple_of(ROWS_PER_REPORT) {
            (self.intake.advance)(std::mem::take(&mut self.unreported_bytes));
        }
        self.intake.builder.push(path, row)
    }
}

/// A row that cannot be read must not pass for a title.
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
        has_digit(line) && has_digit(first) && delimited::DELIMITERS.into_iter().any(is_alike)
    };
    match title.iter().position(is_row) {
        Some(at) => bail!("line {}: {} is not like the rows below it", at + 1, quoted(&title[at])),
        None => Ok(()),
    }
}

/// The start of some text, for a message.
fn quoted(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&text[..text.len().min(80)]))
}
