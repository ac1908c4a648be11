//! CSV and similar listings, with a header, a manifest, or the columns of an S3 inventory.

use anyhow::{Context, Result, anyhow};
use csv::{ByteRecord, ReaderBuilder, Terminator};
use regex::bytes::Regex;
use tender_storage::Provider;

use super::columns::{Columns, Field};
use super::reading::ListingReader;
use crate::saved::{DELIMITERS, Text, cells_of};

/// The columns of an S3 inventory that may follow its sizes, each with what its cells are like.
const OPTIONAL: [(&str, &str); 4] = [
    ("LastModifiedDate", r"^\d.*:"),
    ("ETag", "^[0-9a-fA-F]{32}"),
    ("StorageClass", "^[A-Z_]{6,}$"),
    ("IntelligentTieringAccessTier", "^((IN)?FREQUENT|(DEEP_)?ARCHIVE(_INSTANT_ACCESS)?)$"),
];

pub(super) struct CsvLayout {
    columns: Columns,
    delimiter: u8,
    /// The column names. A row that repeats them is a header too, as where shards were joined.
    header: ByteRecord,
}

impl CsvLayout {
    pub(super) fn named(header: ByteRecord, delimiter: u8) -> Self {
        let mut columns = Columns::named(&header);
        columns.is_encoded =
            columns.provider == Some(Provider::S3) && columns.at(Field::Bucket).is_some();
        columns.style.has_decimal_comma = delimiter == b';';
        Self { columns, delimiter, header }
    }

    /// The layout, if the first of these lines is a header, or a row of an S3 inventory.
    pub(super) fn of(lines: &[Vec<u8>]) -> Option<Self> {
        DELIMITERS.into_iter().find_map(|delimiter| {
            // A table that is drawn with bars and spaces is one of the formats of lines.
            let first =
                lines.first().filter(|line| delimiter != b'|' || !line.starts_with(b"  "))?;
            let first = Some(cells_of(first, delimiter)).filter(|first| first.len() > 1)?;
            let table = Self::named(first.clone(), delimiter);
            if table.columns.at(Field::Path).is_some() && table.columns.used().count() > 1 {
                return Some(table);
            }
            let rows = lines.iter().map(|line| cells_of(line, delimiter));
            let rows = rows.filter(|row| row.len() == first.len() && row[0] == first[0]);
            Some(Self::named(inventorys_names(&first, rows)?.into(), delimiter))
        })
    }

    /// Reads the table, which starts after `above` lines.
    pub(super) fn read(
        &self,
        reading: &mut ListingReader<'_, '_>,
        text: Text,
        above: usize,
    ) -> Result<()> {
        self.columns.check()?;
        let terminator = text.terminator;
        let mut reader = ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(self.delimiter)
            .terminator(Terminator::Any(terminator))
            .from_reader(text.below(above, true)?);
        let (mut record, least) = (ByteRecord::new(), self.columns.used().max().unwrap_or(0) + 1);
        let path = self.columns.at(Field::Path).unwrap_or(0);
        let size = self.columns.at(Field::Size).unwrap_or(0);
        let is_spaced = self.header[path].starts_with(b" ");
        while reader.read_byte_record(&mut record)? {
            let cell = |at: usize| match record.get(at).unwrap_or_default() {
                last if at + 1 == record.len() => last.strip_suffix(b"\r").unwrap_or(last),
                cell => cell,
            };
            let cell =
                |at: usize| cell(at).strip_prefix(b" ").filter(|_| is_spaced).unwrap_or(cell(at));
            let is_header = [path, size].iter().all(|&at| {
                cell(at).trim_ascii().eq_ignore_ascii_case(self.header[at].trim_ascii())
            });
            if is_header || record.as_slice().trim_ascii().is_empty() {
                continue;
            }
            let taken = if record.len() >= least {
                self.columns.take(reading, cell)
            } else {
                let (has, all) = (record.len(), self.header.len());
                Err(anyhow!("it has {has} of {all} columns, so the file may be cut short"))
            };
            let start = record.position().map_or(0, |start| start.line().max(start.record() + 1));
            let line = above as u64 + start.max(reader.position().line() - 1);
            taken.with_context(|| format!("line {line}"))?;
        }
        Ok(())
    }
}

/// The column names of an S3 inventory, which has no header. A row starts with the bucket, the key,
/// three columns if there are versions, and the size.
fn inventorys_names(
    first: &ByteRecord,
    rows: impl Iterator<Item = ByteRecord>,
) -> Option<Vec<&'static str>> {
    let is_like =
        |cell: &[u8], pattern: &str| Regex::new(pattern).is_ok_and(|like| like.is_match(cell));
    let mut names = vec!["Bucket", "Key"];
    if first.len() < 3
        || !is_like(&first[0], "^[a-z0-9._-]*[a-z][a-z0-9._-]*$")
        || first[0].len() < 3
    {
        return None;
    }
    let rows = Vec::from_iter(rows);
    let column_is = |at: usize, pattern: &str| {
        let mut cells = rows.iter().filter_map(|row| row.get(at));
        cells.find(|cell| !cell.is_empty()).is_some_and(|cell| is_like(cell, pattern))
    };
    if [3, 4].iter().all(|at| column_is(*at, "(?i)^(true|false)$")) && !column_is(2, r"^\d+$") {
        names.extend(["VersionId", "IsLatest", "IsDeleteMarker"]);
    }
    if !column_is(names.len(), r"^\d[^:]*$") {
        return None;
    }
    names.push("Size");
    for at in names.len()..first.len() {
        let found =
            OPTIONAL.iter().find(|(name, like)| !names.contains(name) && column_is(at, like));
        names.push(found.map_or("", |(name, _)| name));
    }
    Some(names)
}
