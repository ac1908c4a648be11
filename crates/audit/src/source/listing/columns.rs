//! What the columns of a table, the fields of a JSON object or the groups of a pattern mean.

use std::borrow::Cow;

use anyhow::{Result, ensure};
use bstr::ByteSlice;
use percent_encoding::percent_decode;
use tender_storage::{ObjectState, Provider};

use super::folders::{FOLDER_BYTES_MAX, is_total};
use super::reading::{Counts, ListingReader};
use super::values::{SizeStyle, number, size, unit_bytes};
use crate::saved::{plain_name, quoted};
use crate::tree::{FileRow, Inode};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Path,
    Size,
    Bucket,
    Modified,
    /// The modification time as `ls` prints it, in a language that may not be English.
    LsDate,
    Used,
    Class,
    AccessTier,
    Digest,
    Owner,
    IsLatest,
    Version,
    /// When the object stopped being current.
    Superseded,
    SoftDeleted,
    IsDeleteMarker,
    IsFolder,
    /// The type of entry: a word such as `directory`, or a mode such as `drwxr-xr-x`.
    Kind,
    Blocks,
    Kibibytes,
    Inode,
    Links,
    /// The folder, for a row whose name is not a whole path.
    Folder,
    Unit,
    Host,
}

/// The column names for each [`Field`], in order, as [`plain_name`] gives them. The first name
/// present counts.
const NAMES: [&str; 24] = [
    "key path fullname fullpath filepath objectname name filename file folder directory prefix",
    "size contentlength bytes length",
    "bucket",
    // Google's `updated` also moves when an object's class does.
    "lastmodifieddate lastmodified modtime mtime modified lastwritetimeutc lastwritetime datemodified timecreated creationtime updated",
    "lsdate",
    "lastaccesstimeutc lastaccesstime lastaccessedon atime",
    "storageclass accesstier blobtier tier",
    "intelligenttieringaccesstier",
    "md5hash contentmd5 md5 etag",
    "objectowner owner displayname user",
    "islatest iscurrentversion",
    "versionid",
    "timedeleted noncurrenttime snapshot",
    "softdeletetime deleted",
    "isdeletemarker",
    "isdir isdirectory isfolder hdiisfolder psiscontainer",
    "type mode filetype attributes",
    "blocks",
    "kibibytes",
    "inode",
    "links",
    "directoryname directory folder",
    "unit units",
    "host hostname node server machine computername pscomputername",
];
const TELLING: [(Provider, &str); 3] = [
    (Provider::S3, "key"),
    (Provider::Azure, "contentlength blobtype"),
    (Provider::Google, "timecreated generation md5hash bucket"),
];

#[derive(Debug, Clone, Default)]
pub(super) struct Columns {
    at: [Option<usize>; NAMES.len()],
    pub(super) provider: Option<Provider>,
    /// The unit of the sizes, from a heading such as `Size (GB)`.
    unit: Option<u64>,
    /// Whether a row that ends in `/`, or is the start of another, is an object all the same.
    pub(super) has_keys: bool,
    /// Whether PowerShell wrote the listing. It gives a folder no size, and may put `\` in a path.
    is_powershell: bool,
    /// Whether keys are URL-encoded, as S3 writes them in a CSV inventory.
    pub(super) is_encoded: bool,
    pub(super) style: SizeStyle,
}

impl Columns {
    pub(super) fn named(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let names = Vec::from_iter(names.into_iter().map(|name| plain_name(name.as_ref())));
        let first = |known: &str| {
            known.split(' ').find_map(|known| names.iter().position(|name| name == known))
        };
        let provider =
            TELLING.iter().find(|(_, known)| first(known).is_some()).map(|(own, _)| *own);
        let mut columns = Self { at: NAMES.map(first), provider, ..Self::default() };
        let with_unit = |(at, name): (usize, &String)| {
            let mut ends = "kb mb gb tb kib mib gib tib bytes sizeb size".split(' ');
            Some((at, unit_bytes(ends.find(|end| name.ends_with(end))?)))
        };
        if columns.at(Field::Size).is_none()
            && let Some((at, unit)) = names.iter().enumerate().find_map(with_unit)
        {
            (columns.at[Field::Size as usize], columns.unit) = (Some(at), unit);
        }
        if columns.at(Field::Path) != first("name filename file") {
            columns.at[Field::Folder as usize] = None;
        }
        columns.is_powershell = first("fullname").is_some();
        columns.has_keys =
            provider.is_some() && first("bucket storageclass etag blobtype").is_some();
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
        let remedy = if self.is_powershell {
            "give Get-ChildItem -File"
        } else {
            "add Size, or Content-Length, to the report's fields"
        };
        ensure!(self.at(Field::Size).is_some(), "it has no column of sizes; {remedy}");
        Ok(())
    }

    /// Takes one row. `cell` gives the row's cell in a column.
    pub(super) fn take<'a>(
        &self,
        reading: &mut ListingReader<'_, '_>,
        cell: impl Fn(usize) -> &'a [u8],
    ) -> Result<()> {
        let mut cells = [&[][..]; NAMES.len()];
        for (text, at) in cells.iter_mut().zip(self.at) {
            *text = at.map_or(*text, |at| cell(at).trim_ascii());
        }
        let get = |field: Field| cells[field as usize];
        let is_among = |text: &[u8], words: &[&str]| {
            words.iter().any(|word| text.eq_ignore_ascii_case(word.as_bytes()))
        };
        let is_false = |field| is_among(get(field), &["false", "0", "null"]);
        let is_set = |field| !get(field).is_empty() && !is_false(field);
        reading.counts.rows += 1;
        reading.counts.has_keys |= self.has_keys;
        reading.provider = reading.provider.or(self.provider);
        let mut listed = self.path(self.at(Field::Path).map_or(&[][..], &cell));
        if !get(Field::Folder).is_empty() {
            listed = [&self.path(get(Field::Folder)), &b"/"[..], &listed].concat().into();
        }
        if !get(Field::Host).is_empty() {
            listed = [get(Field::Host), b":", &listed].concat().into();
        }
        let with_unit = self.at(Field::Unit).map(|_| [get(Field::Size), get(Field::Unit)].concat());
        let (kind, amount) = (get(Field::Kind), with_unit.as_deref().unwrap_or(get(Field::Size)));
        reading.counts.unit = self.unit.or(reading.intake.hints.size_unit).or(reading.counts.unit);
        let unit = reading.counts.unit;
        let is_mode = kind.len() > 4 && kind[1..].contains(&b'-') || kind.ends_with(b"rwx");
        let letter = kind.first().copied().filter(|_| is_mode || kind.len() == 1);
        let link = (letter == Some(b'l')).then(|| listed.split_once_str(" -> ")).flatten();
        let (path, link) = link.map_or((&listed[..], None), |(path, link)| (path, Some(link)));
        let is_folder = is_set(Field::IsFolder)
            || path.ends_with(b"/") && !self.has_keys
            || is_among(kind, &["dir", "directory", "folder", "prefix"])
            || self.is_powershell && amount.is_empty();
        // A folder whose size may be the sum of its contents is weighed against them at the end.
        let may_be_sum = || {
            let size = size(amount, unit, self.style);
            reading.counts.may_be_du
                || !self.has_keys && size.is_ok_and(|(size, _)| size > FOLDER_BYTES_MAX)
        };
        if is_set(Field::IsDeleteMarker) || matches!(letter, Some(b'p' | b's')) {
            return Ok(());
        } else if letter == Some(b'd') || is_folder && !may_be_sum() {
            if !matches!(path, b"." | b"./" | [.., b'/', b'.'] | [.., b'/', b'.', b'.']) {
                reading.note_folder(path);
            }
            return Ok(());
        } else if amount == b"-1" {
            reading.remarks.insert("some files have no size in it, and are left out");
            return Ok(());
        }
        // s5cmd leaves out a size of 0.
        let amount = if kind == b"file" && self.at(Field::Size).is_none() { b"0" } else { amount };
        let (size, is_rounded) = size(amount, unit, self.style)?;
        ensure!(
            self.style.is_decimal || !reading.counts.may_be_du || !amount.ends_with(b"k"),
            "its size, {}, shows that du was given --si; give --size-unit kB",
            quoted(amount)
        );
        reading.counts.has_rounded_sizes |= is_rounded;
        let Counts { files, bytes, may_be_du, .. } = reading.counts;
        let is_sum = files > 0
            && size.abs_diff(bytes) <= unit.map_or(0, |unit| unit - 1).saturating_mul(files);
        if (is_sum || !self.has_keys) && is_total(path.trim_ascii(), is_sum, may_be_du) {
            return Ok(());
        }
        ensure!(!path.is_empty(), "it has no name");
        let path = if may_be_du { path.trim_ascii() } else { path };
        let path =
            path.strip_suffix(b"/").filter(|rest| is_folder && !rest.is_empty()).unwrap_or(path);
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
        let is_versioned = self.at(Field::IsLatest).is_some() && is_set(Field::Version);
        let is_older = is_false(Field::IsLatest) || is_versioned && !is_set(Field::IsLatest);
        let standing = match (is_set(Field::SoftDeleted), is_older || is_set(Field::Superseded)) {
            (true, _) => ObjectState::SoftDeleted,
            (false, true) => ObjectState::Noncurrent,
            (false, false) => ObjectState::Current,
        };
        let class = match get(Field::AccessTier) {
            [] => Cow::Borrowed(get(Field::Class)),
            tier => [get(Field::Class), b"/", tier].concat().into(),
        };
        let count = |field| number(get(field));
        let inode = |(number, links): (u64, u64)| Inode { device: 0, number, links: links as u32 };
        let ls_date = reading.dates.read(get(Field::LsDate)).unwrap_or(None);
        let row = FileRow {
            size,
            blocks: count(Field::Blocks)
                .or(count(Field::Kibibytes).map(|own| own.saturating_mul(2))),
            modified: reading.dates.read(get(Field::Modified))?.or(ls_date),
            used: reading.dates.read(get(Field::Used))?,
            owner: get(Field::Owner),
            class: &class,
            standing,
            digest: get(Field::Digest),
            inode: count(Field::Inode).zip(count(Field::Links)).map(inode),
            link,
        };
        reading.push(path.strip_prefix(b"./").filter(|_| !self.has_keys).unwrap_or(path), &row)
    }

    fn path<'a>(&self, cell: &'a [u8]) -> Cow<'a, [u8]> {
        let is_of_windows = self.is_powershell && !cell.contains(&b'/')
            || matches!(cell, [_, b':', b'\\', ..] | [b'\\', b'\\', ..]);
        // A key with a space or an accent in it has been decoded already.
        if self.is_encoded
            && cell.find_byteset("%+").is_some()
            && cell.iter().all(u8::is_ascii_graphic)
        {
            percent_decode(&cell.replace("+", " ")).collect()
        } else if is_of_windows {
            cell.replace("\\", "/").into()
        } else {
            cell.into()
        }
    }
}
