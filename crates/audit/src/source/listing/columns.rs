//! What the columns of a table, or the fields of a JSON object, mean.

use std::borrow::Cow;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::fmt::{rfc2822, temporal};
use jiff::tz::Offset;
use percent_encoding::percent_decode;
use tender_storage::{Provider, Standing};

use super::{Reading, quoted};
use crate::tree::Row;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Path,
    Size,
    Bucket,
    Modified,
    Used,
    Class,
    AccessTier,
    Digest,
    Owner,
    IsLatest,
    Version,
    /// When it stopped being current.
    Superseded,
    SoftDeleted,
    /// It is a folder or a delete marker.
    IsNoFile,
}

/// In lower case and letters and digits only, as S3, Google, Azure and rclone spell them. The first that is there counts.
const NAMES: [(Field, &[&str]); 14] = [
    (Field::Path, &["key", "path", "fullname", "name", "filename", "file"]),
    (Field::Size, &["size", "contentlength", "bytes", "sizebytes", "length"]),
    (Field::Bucket, &["bucket"]),
    // Google's `updated` also moves when an object's class does.
    (
        Field::Modified,
        &[
            "lastmodifieddate",
            "lastmodified",
            "modtime",
            "mtime",
            "modified",
            "timecreated",
            "creationtime",
            "updated",
        ],
    ),
    (Field::Used, &["lastaccesstime", "lastaccessedon", "atime"]),
    (Field::Class, &["storageclass", "accesstier", "blobtier", "tier"]),
    (Field::AccessTier, &["intelligenttieringaccesstier"]),
    (Field::Digest, &["md5hash", "contentmd5", "md5", "etag"]),
    (Field::Owner, &["objectowner", "owner", "displayname", "user"]),
    (Field::IsLatest, &["islatest", "iscurrentversion"]),
    (Field::Version, &["versionid"]),
    (Field::Superseded, &["timedeleted", "noncurrenttime", "snapshot"]),
    (Field::SoftDeleted, &["softdeletetime", "deleted"]),
    (Field::IsNoFile, &["isdeletemarker", "isdir", "hdiisfolder"]),
];
const TELLING: [(Provider, &[&str]); 3] = [
    (Provider::S3, &["key"]),
    (Provider::Azure, &["contentlength", "blobtype"]),
    (Provider::Google, &["timecreated", "generation", "md5hash", "bucket"]),
];

#[derive(Debug, Clone, Default)]
pub(super) struct Columns {
    at: [Option<usize>; NAMES.len()],
    pub(super) provider: Option<Provider>,
    /// S3 writes the keys of a CSV inventory as in a URL.
    pub(super) is_encoded: bool,
}

impl Columns {
    pub(super) fn named(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let plain = |name: &[u8]| {
            Vec::from_iter(
                name.iter().filter(|byte| byte.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase),
            )
        };
        let names = Vec::from_iter(names.into_iter().map(|name| plain(name.as_ref())));
        let first = |known: &[&str]| {
            known.iter().find_map(|known| names.iter().position(|name| name == known.as_bytes()))
        };
        let mut columns = Self::default();
        NAMES.iter().for_each(|(field, known)| columns.at[*field as usize] = first(known));
        columns.provider =
            TELLING.iter().find(|(_, known)| first(known).is_some()).map(|(provider, _)| *provider);
        columns
    }

    pub(super) fn at(&self, field: Field) -> Option<usize> {
        self.at[field as usize]
    }

    pub(super) fn used(&self) -> impl Iterator<Item = usize> {
        self.at.into_iter().flatten()
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.at(Field::Path).is_some(),
            "it has no column of names, such as Key, Name or Path"
        );
        ensure!(
            self.at(Field::Size).is_some(),
            "it has no column of sizes; add Size, or Content-Length, to the report's fields"
        );
        Ok(())
    }

    /// Takes one row, whose cell in a column is `cell` of it.
    pub(super) fn take<'a>(
        &self,
        reading: &mut Reading<'_, '_>,
        cell: impl Fn(usize) -> &'a [u8],
    ) -> Result<()> {
        let get = |field| self.at(field).map_or(&[][..], |at| cell(at).trim_ascii());
        let is_false = |field| {
            [&b"false"[..], b"0", b"null"].iter().any(|no| get(field).eq_ignore_ascii_case(no))
        };
        let is_set = |field| !get(field).is_empty() && !is_false(field);
        reading.rows += 1;
        reading.provider = reading.provider.or(self.provider);
        if is_set(Field::IsNoFile) {
            return Ok(());
        }
        let path = self.at(Field::Path).map_or(&[][..], &cell);
        let is_sum = [&b""[..], b"total", b"grand total", b"sum"]
            .iter()
            .any(|word| path.trim_ascii().eq_ignore_ascii_case(word));
        if is_sum
            && reading.files > 0
            && size(get(Field::Size)).is_ok_and(|size| size == reading.bytes)
        {
            return Ok(());
        }
        ensure!(!path.is_empty(), "it has no name");
        let bucket = get(Field::Bucket);
        if reading.bucket != bucket {
            ensure!(
                reading.bucket.is_empty(),
                "it is in the bucket {}, and the rows above are in {}; give each bucket a file of its own",
                quoted(bucket),
                quoted(&reading.bucket)
            );
            reading.bucket = bucket.into();
        }
        if get(Field::Size) == b"-1" {
            reading.remarks.insert("some files have no size in it, and are left out");
            return Ok(());
        }
        let is_older = is_false(Field::IsLatest)
            || is_set(Field::Superseded)
            || self.at(Field::IsLatest).is_some()
                && !is_set(Field::IsLatest)
                && is_set(Field::Version);
        let class = match get(Field::AccessTier) {
            [] => Cow::Borrowed(get(Field::Class)),
            tier => [get(Field::Class), b"/", tier].concat().into(),
        };
        let row = Row {
            size: size(get(Field::Size))?,
            modified: time(get(Field::Modified))?,
            used: time(get(Field::Used))?,
            owner: get(Field::Owner),
            class: &class,
            standing: match () {
                _ if is_set(Field::SoftDeleted) => Standing::SoftDeleted,
                _ if is_older => Standing::Noncurrent,
                _ => Standing::Current,
            },
            digest: get(Field::Digest),
            ..Row::default()
        };
        reading.push(&if self.is_encoded { decoded(path) } else { path.into() }, &row)
    }
}

/// A key with a space or an accent in it has been decoded already.
fn decoded(key: &[u8]) -> Cow<'_, [u8]> {
    if !key.iter().any(|byte| matches!(byte, b'%' | b'+')) || !key.iter().all(u8::is_ascii_graphic)
    {
        return key.into();
    }
    let spaced = Vec::from_iter(key.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }));
    percent_decode(&spaced).collect()
}

pub(super) fn number(text: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| {
        sum.checked_mul(10)?.checked_add(digit.is_ascii_digit().then(|| digit - b'0')?.into())
    };
    text.iter().try_fold(0, add).filter(|_| !text.is_empty())
}

/// A whole number, which a spreadsheet may have given thousands' separators or a `.0`.
pub(super) fn size(text: &[u8]) -> Result<u64> {
    if let Some(size) = number(text).or_else(|| number(text.strip_suffix(b".0")?)) {
        return Ok(size);
    }
    let typed = String::from_utf8_lossy(text);
    let groups = Vec::from_iter(typed.split([',', '.', ' ', '\'', '\u{a0}', '\u{202f}']));
    match number(groups.concat().as_bytes()) {
        Some(size)
            if (1..=3).contains(&groups[0].len())
                && groups[1..].iter().all(|group| group.len() == 3) =>
        {
            Ok(size)
        }
        _ if text.is_empty() => bail!("it has no size"),
        _ if typed.to_lowercase().contains("e+") => {
            bail!(
                "a spreadsheet has rounded its size to {}; use the file as it was first written",
                quoted(text)
            )
        }
        _ => bail!("its size, {}, is not a whole number of bytes", quoted(text)),
    }
}

/// In seconds: from ISO 8601, which is UTC unless it says otherwise, RFC 1123, or seconds or milliseconds since 1970.
pub(super) fn time(text: &[u8]) -> Result<Option<i64>> {
    static ISO: temporal::DateTimeParser = temporal::DateTimeParser::new();
    if text.is_empty() {
        return Ok(None);
    }
    let whole = text
        .strip_prefix(b"-")
        .unwrap_or(text)
        .split(|byte| *byte == b'.')
        .next()
        .unwrap_or_default();
    if let Some(count) = number(whole).filter(|_| {
        text.rsplitn(2, |byte| *byte == b'.')
            .all(|part| number(part.strip_prefix(b"-").unwrap_or(part)).is_some())
    }) {
        let seconds = if count > u32::MAX.into() { count / 1000 } else { count };
        return Ok(seconds.try_into().ok().filter(|_| text[0] != b'-'));
    }
    let text = text.strip_suffix(b" UTC").unwrap_or(text);
    let time = (ISO.parse_timestamp(text))
        .or_else(|_| Offset::UTC.to_timestamp(ISO.parse_datetime(text)?))
        .or_else(|_| rfc2822::DateTimeParser::new().parse_timestamp(text));
    time.map(|time| Some(time.as_second()))
        .map_err(|_| anyhow!("its time, {}, is not like 2026-11-03T14:07:09Z", quoted(text)))
}

pub(super) fn on_line<T>(result: Result<T>, line: u64) -> Result<T> {
    result.with_context(|| format!("line {line}"))
}
