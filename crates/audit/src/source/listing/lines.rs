//! Listings with a file on each line, and its path last: `aws s3 ls`, `find` and `lfs find`.

use std::io::BufRead;

use anyhow::{Context, Result, anyhow, bail};
use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{Timestamp, ToSpan};
use tender_storage::Provider;

use super::columns::{number, on_line, size, time};
use super::text::Text;
use super::{Reading, quoted};
use crate::tree::{Inode, Row};

pub(super) const FIND: &str = r"find DIR -type f -printf '%s\t%b\t%T@\t%A@\t%U\t%i:%n\t%p\0'";
/// Size, blocks, two times, owner, project and inode.
const FIELDS_MAX: usize = 7;
const TIME_BYTES: usize = "2026-11-03 14:07:09".len();
const FOOTERS: [&[u8]; 3] = [b"Total Objects:", b"Total Size:", b"TOTAL:"];

#[derive(Debug, Clone, Copy)]
pub(super) enum Shape {
    Aws,
    /// `-printf`, with this many fields before the path.
    Printed {
        fields: usize,
        separator: u8,
    },
    /// `find -ls`.
    Long,
}

impl Shape {
    pub(super) fn of(line: &[u8]) -> Option<Self> {
        let start = line.trim_ascii();
        if start.starts_with(b"PRE ") || aws_time(line).is_some() {
            return Some(Self::Aws);
        }
        let mut rest = start;
        if let [Some(_), Some(_), Some([b'-' | b'd' | b'l', b'r' | b'-', ..])] =
            [(); 3].map(|()| word(&mut rest, b' '))
        {
            return Some(Self::Long);
        }
        let (separator, mut rest) = (if start.contains(&b'\t') { b'\t' } else { b' ' }, start);
        let is_field = |(at, field): &(usize, &[u8])| match at {
            0 if separator == b'\t' => size(field).is_ok(),
            0 => field.iter().all(|byte| b"0123456789.".contains(byte)) && !field.is_empty(),
            _ if separator == b'\t' => !field.contains(&b'/'),
            _ => field.iter().all(|byte| b"0123456789.:-TZ".contains(byte)),
        };
        let fields =
            std::iter::from_fn(|| word(&mut rest, separator)).enumerate().take_while(is_field);
        let fields = fields.take(FIELDS_MAX).count();
        // A title may start with a year.
        let is_row = separator == b'\t'
            || start
                .iter()
                .rev()
                .take_while(|byte| **byte != b' ')
                .any(|byte| b"/.".contains(byte));
        (fields > 0 && is_row).then_some(Self::Printed { fields, separator })
    }

    /// `above` lines come before it.
    pub(super) fn read(
        self,
        reading: &mut Reading<'_, '_>,
        text: Text,
        above: usize,
    ) -> Result<()> {
        let terminator = text.terminator;
        // One name may end in a space. If all do, an editor has put it there.
        let ends = text.first_lines().skip(above).take(4).filter_map(|line| line.last().copied());
        let ends = Vec::from_iter(ends.map(|end| end.is_ascii_whitespace()));
        let is_padded = terminator != 0 && ends.len() > 1 && !ends.contains(&false);
        let (mut reader, mut buffer, mut at) = (text.below(above, true)?, Vec::new(), above as u64);
        let (now, mut previous) = (Timestamp::now(), Vec::new());
        while reader.read_until(terminator, &mut buffer)? > 0 {
            at += 1;
            let line = buffer.strip_suffix(&[terminator]).unwrap_or(&buffer);
            let line = line.strip_suffix(b"\r").filter(|_| terminator != 0).unwrap_or(line);
            let line = if is_padded { line.trim_ascii_end() } else { line };
            let start = line.trim_ascii_start();
            if !start.is_empty() && !FOOTERS.iter().any(|footer| start.starts_with(footer)) {
                reading.rows += 1;
                let taken = match self {
                    _ if terminator == 0 && !buffer.ends_with(&[0]) => {
                        Err(anyhow!("it has no end, so the file is cut short"))
                    }
                    Self::Printed { fields: 1, separator: b'\t' } if is_above(start, &previous) => {
                        Err(anyhow!(
                            "this looks like the output of du, which has folders and no unit; list the files with {FIND}"
                        ))
                    }
                    Self::Aws => take_aws(reading, line),
                    Self::Printed { fields, separator } => {
                        take_printed(reading, start, fields, separator)
                    }
                    Self::Long => take_long(reading, start, now),
                };
                on_line(taken, at)?;
                start.clone_into(&mut previous);
            }
            buffer.clear();
        }
        if let Self::Printed { .. } = self {
            reading.intake.builder.drop_listed_folders();
        }
        Ok(())
    }
}

/// Takes what comes before the next separator. Spaces may be several.
fn word<'a>(rest: &mut &'a [u8], separator: u8) -> Option<&'a [u8]> {
    let end = rest.iter().position(|byte| *byte == separator)?;
    let (word, after) = (&rest[..end], &rest[end + 1..]);
    *rest = if separator == b' ' { after.trim_ascii_start() } else { after };
    Some(word)
}

/// Whether a line names the folder that holds what the line before it names.
fn is_above(mut line: &[u8], mut previous: &[u8]) -> bool {
    word(&mut line, b'\t').and(word(&mut previous, b'\t')).is_some()
        && previous
            .strip_prefix(line.strip_suffix(b"/").unwrap_or(line))
            .is_some_and(|rest| rest.starts_with(b"/"))
}

fn unlike(line: &[u8]) -> anyhow::Error {
    anyhow!(
        "{} is not like the lines above it; if a name has a line break in it, list the files as JSON, or with {FIND}",
        quoted(line)
    )
}

fn aws_time(line: &[u8]) -> Option<i64> {
    let text = line.get(..TIME_BYTES).filter(|text| text[4] == b'-' && text[10] == b' ')?;
    time(text).ok()?.filter(|_| line.get(TIME_BYTES) == Some(&b' '))
}

fn take_aws(reading: &mut Reading<'_, '_>, line: &[u8]) -> Result<()> {
    const UNITS: [&[u8]; 6] = [b"Bytes ", b"KiB ", b"MiB ", b"GiB ", b"TiB ", b"PiB "];
    if line.trim_ascii_start().starts_with(b"PRE ") {
        bail!("it is a folder without its contents; list them with `aws s3 ls --recursive`");
    }
    reading.provider = Some(Provider::S3);
    let modified = Some(aws_time(line).ok_or_else(|| unlike(line))?);
    let rest = line[TIME_BYTES..].trim_ascii_start();
    let end = rest.iter().position(|byte| *byte == b' ').ok_or_else(|| unlike(line))?;
    let (amount, key) = (&rest[..end], &rest[end + 1..]);
    // A plain size ends in the 30th column, or later. With a unit, it is the unit that does.
    let has_unit = line.len() - key.len() <= TIME_BYTES + 11;
    let unit = UNITS.iter().position(|unit| key.starts_with(unit)).filter(|_| has_unit);
    let (size, key) = match (unit, key.strip_prefix(b"Byte ").filter(|_| has_unit)) {
        (Some(power), _) => {
            reading.remarks.insert("its sizes are rounded; list again without --human-readable");
            let amount: f64 = str::from_utf8(amount)?.parse().with_context(|| quoted(amount))?;
            ((amount * 1024f64.powi(power as i32)) as u64, &key[UNITS[power].len()..])
        }
        (None, one) => (size(amount)?, one.unwrap_or(key)),
    };
    reading.push(key, &Row { size, modified, ..Row::default() })
}

fn take_printed(
    reading: &mut Reading<'_, '_>,
    line: &[u8],
    count: usize,
    separator: u8,
) -> Result<()> {
    let (mut path, mut fields) = (line, [&[][..]; FIELDS_MAX]);
    for field in &mut fields[..count] {
        *field = word(&mut path, separator).ok_or_else(|| unlike(line))?;
    }
    let (blocks, modified) = if count == 2 { (&[][..], fields[1]) } else { (fields[1], fields[2]) };
    let explain = || format!("Tender reads the fields of {FIND}, or the first few and the path");
    let inode = |field: &&[u8]| {
        let (own, links) = field.split_at(field.iter().position(|byte| *byte == b':')?);
        Some(Inode {
            device: 0,
            number: number(own)?,
            links: number(&links[1..])?.try_into().ok()?,
        })
    };
    let whole = |field: &[u8]| size(field).with_context(explain);
    let row = Row {
        size: whole(fields[0])?,
        blocks: (!blocks.is_empty()).then(|| whole(blocks)).transpose()?,
        modified: time(modified)?,
        used: time(fields[3])?,
        owner: fields[4],
        inode: fields[5..].iter().find_map(inode),
        ..Row::default()
    };
    if !fields[5..].iter().any(|field| field.contains(&b':')) && !path.starts_with(b"gs://") {
        reading
            .remarks
            .insert("it does not show which files are hard links, so each name counts in full");
    }
    push_local(reading, path, &row)
}

fn take_long(reading: &mut Reading<'_, '_>, line: &[u8], now: Timestamp) -> Result<()> {
    let mut rest = line;
    let fields = [(); 10].map(|()| word(&mut rest, b' ').unwrap_or_default());
    let [inode, kibibytes, mode, links, owner, _, length, month, day, clock] = fields;
    let (Some(inode), Some(kibibytes), Some(links)) =
        (number(inode), number(kibibytes), number(links))
    else {
        return Err(unlike(line));
    };
    let arrow = rest.windows(4).position(|four| four == b" -> ");
    let (path, link) = match (mode.first(), arrow) {
        (Some(b'l'), Some(arrow)) => (&rest[..arrow], Some(unescaped(&rest[arrow + 4..]))),
        (Some(b'-'), _) if !rest.is_empty() => (rest, None),
        (Some(b'-'), _) => return Err(unlike(line)),
        _ => return Ok(()),
    };
    let [month, day, clock] = [month, day, clock].map(String::from_utf8_lossy);
    // The year is left out for the last six months.
    let today = Offset::UTC.to_datetime(now);
    let text = if clock.contains(':') {
        format!("{month} {day} {} {clock}", today.year())
    } else {
        format!("{month} {day} {clock} 00:00")
    };
    let modified = DateTime::strptime("%b %d %Y %H:%M", text).ok().map(|time| {
        match time > today.saturating_add(1.day()) && clock.contains(':') {
            true => time.saturating_sub(1.year()),
            false => time,
        }
    });
    let row = Row {
        size: size(length)?,
        blocks: Some(kibibytes.saturating_mul(2)),
        modified: modified.and_then(|time| Some(Offset::UTC.to_timestamp(time).ok()?.as_second())),
        owner,
        inode: Some(Inode { device: 0, number: inode, links: links as u32 }),
        link: link.as_deref(),
        ..Row::default()
    };
    push_local(reading, &unescaped(path), &row)
}

fn push_local(reading: &mut Reading<'_, '_>, path: &[u8], row: &Row<'_>) -> Result<()> {
    match path.strip_prefix(b"./").unwrap_or(path) {
        b"" | b"." => Ok(()),
        [.., b'/'] => Ok(()),
        path => reading.push(path, row),
    }
}

/// `find -ls` writes odd bytes as C does.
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
