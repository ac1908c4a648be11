//! CSV and its kin, with a header, a manifest, or the columns of an S3 inventory.

use anyhow::{Result, anyhow};
use csv::{ByteRecord, ReaderBuilder, Terminator};
use tender_storage::Provider;

use super::Reading;
use super::columns::{Columns, Field, number, on_line, time};
use super::text::Text;

pub(super) const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];

pub(super) struct Table {
    columns: Columns,
    delimiter: u8,
    /// Its names. A row that repeats them is a header too, as where shards were joined.
    header: ByteRecord,
}

impl Table {
    pub(super) fn named(header: ByteRecord, delimiter: u8) -> Self {
        let mut columns = Columns::named(&header);
        columns.is_encoded =
            columns.provider == Some(Provider::S3) && columns.at(Field::Bucket).is_some();
        Self { columns, delimiter, header }
    }

    /// If the first of these lines is a header, or a row of an S3 inventory.
    pub(super) fn of(lines: &[Vec<u8>]) -> Option<Self> {
        DELIMITERS.into_iter().find_map(|delimiter| {
            let split = |line: &Vec<u8>| {
                let mut reader = ReaderBuilder::new()
                    .has_headers(false)
                    .delimiter(delimiter)
                    .from_reader(&line[..]);
                reader.byte_records().next()?.ok()
            };
            let first = split(lines.first()?).filter(|first| first.len() > 1)?;
            let table = Self::named(first.clone(), delimiter);
            if table.columns.at(Field::Path).is_some() && table.columns.used().count() > 1 {
                return Some(table);
            }
            let rows = lines
                .iter()
                .filter_map(split)
                .filter(|row| row.len() == first.len() && row[0] == first[0]);
            Some(Self::named(inventorys_names(&Vec::from_iter(rows))?.into(), delimiter))
        })
    }

    /// `above` lines come before it.
    pub(super) fn read(
        &self,
        reading: &mut Reading<'_, '_>,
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
            let taken = match record.len() >= least {
                true => self.columns.take(reading, cell),
                false => Err(anyhow!(
                    "it has {} of {} columns, so the file may be cut short",
                    record.len(),
                    self.header.len()
                )),
            };
            let start = record.position().map_or(0, |start| start.line().max(start.record() + 1));
            on_line(taken, above as u64 + start.max(reader.position().line() - 1))?;
        }
        Ok(())
    }
}

/// S3 writes no header. Its columns come in one order, and those that may be left out differ in their look.
fn inventorys_names(rows: &[ByteRecord]) -> Option<Vec<&'static str>> {
    let first = rows.first()?;
    let all = |at: usize, is_it: &dyn Fn(&[u8]) -> bool| {
        let mut cells =
            rows.iter().filter_map(|row| row.get(at)).filter(|cell| !cell.is_empty()).peekable();
        cells.peek().is_some() && cells.next().is_some_and(is_it)
    };
    let is_bucket = |name: &[u8]| {
        name.len() >= 3
            && name.iter().any(u8::is_ascii_lowercase)
            && name
                .iter()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_'))
    };
    let is_flag =
        |cell: &[u8]| cell.eq_ignore_ascii_case(b"true") || cell.eq_ignore_ascii_case(b"false");
    let mut names = vec!["Bucket", "Key"];
    if all(3, &is_flag) && all(4, &is_flag) && !all(2, &|cell| number(cell).is_some()) {
        names.extend(["VersionId", "IsLatest", "IsDeleteMarker"]);
    }
    let is_size = |cell: &[u8]| cell[0].is_ascii_digit() && !cell.contains(&b':');
    (is_bucket(&first[0]) && all(names.len(), &is_size)).then_some(())?;
    names.push("Size");
    let is_capitals = |cell: &[u8]| {
        cell.iter().all(|byte| byte.is_ascii_uppercase() || *byte == b'_') && !is_flag(cell)
    };
    let is_tier = |cell: &[u8]| {
        [&b"FREQUENT"[..], b"INFREQUENT", b"ARCHIVE", b"ARCHIVE_INSTANT_ACCESS", b"DEEP_ARCHIVE"]
            .contains(&cell)
    };
    type Looks<'a> = &'a dyn Fn(&[u8]) -> bool;
    let looks: [(&str, Looks); 4] = [
        ("LastModifiedDate", &|cell| {
            cell.contains(&b':') && (time(cell).is_ok() || cell[0].is_ascii_digit())
        }),
        ("ETag", &|cell| cell.len() >= 32 && cell[..32].iter().all(u8::is_ascii_hexdigit)),
        ("StorageClass", &is_capitals),
        ("IntelligentTieringAccessTier", &is_tier),
    ];
    for at in names.len()..first.len() {
        let found = looks.iter().find(|(name, is_it)| !names.contains(name) && all(at, is_it));
        names.push(found.map_or("", |(name, _)| name));
    }
    Some(names)
}
