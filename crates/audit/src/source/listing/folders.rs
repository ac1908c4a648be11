//! Rows that are folders, in a listing that does not say which those are.
//!
//! `du` gives a folder the sum of its contents, and `find` its own few bytes. `du` also counts in
//! blocks unless it is told otherwise, so its sizes are taken for bytes only where the rows show that.

use crate::tree::{Builder, FolderRow};

/// A folder's own size in bytes, on most file systems.
const PAGE: u64 = 4096;
/// The most that a folder takes for itself. Anything beyond this and its listed contents is
/// unlisted files.
pub(super) const FOLDER_BYTES_MAX: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Folders {
    listed: Vec<FolderRow>,
    /// The bytes in the rows that are named like files. `other_bytes` has the other rows that are
    /// not folders.
    file_bytes: u64,
    other_bytes: u64,
    /// Whether some size is not a multiple of 4, which rules out blocks of 4 KiB.
    has_odd_size: bool,
    has_two_parents: bool,
    has_two_depths: bool,
}

impl Folders {
    /// Takes the folder rows out of the builder. `top` is the row for `.` or `/`, if there was one.
    pub(super) fn take(builder: &mut Builder, top: Option<(&[u8], u64)>) -> Self {
        let mut found = Self { listed: builder.take_folder_rows(top), ..Self::default() };
        let depth = |folder: &[u8]| depth_of(folder) + usize::from(!folder.is_empty());
        let first = builder.rows().next().map_or(&[][..], |(folder, ..)| folder);
        for (folder, name, size) in builder.rows() {
            let is_file = matches!(name.iter().rposition(|byte| !byte.is_ascii_alphanumeric()),
                Some(dot @ 1..) if matches!(name[dot..], [b'.', b'a'..=b'z' | b'A'..=b'Z', ..]));
            let sum = if is_file { &mut found.file_bytes } else { &mut found.other_bytes };
            *sum = sum.saturating_add(size);
            found.has_odd_size |= !size.is_multiple_of(4);
            found.has_two_parents |= folder != first;
            found.has_two_depths = found.has_two_depths || depth(folder) != depth(first);
        }
        found
    }

    /// Whether each folder is at least about the sum of its rows.
    pub(super) fn has_sums(&self) -> bool {
        self.listed.iter().all(|row| row.size >= row.contents - row.contents / 6)
    }

    /// Whether the folders grow with their rows, in any unit, and so are not their own few bytes.
    /// A coarse unit rounds each row up, so a folder is sure to reach only its largest row.
    pub(super) fn grow_with_rows(&self) -> bool {
        let is_own_size =
            |row: &FolderRow| row.size <= FOLDER_BYTES_MAX && row.size.is_multiple_of(PAGE);
        self.listed.iter().all(|row| row.size >= row.largest)
            && !self.listed.iter().all(is_own_size)
    }

    /// Whether the folders show that the sizes count blocks: KiB, or a coarser unit.
    pub(super) fn are_in_blocks(&self) -> bool {
        let has_overhead = |bytes| self.overheads().any(|rest| rest == Some(bytes));
        let is_rounded_up = self.overheads().any(|rest| rest.is_none());
        let is_tiny = self.listed.iter().all(|row| row.size <= FOLDER_BYTES_MAX);
        // `du -S` lists only folders, and leaves out of each the ones inside it.
        let is_separate =
            |row: &FolderRow| row.size < row.largest && !row.size.is_multiple_of(PAGE);
        let are_separate = self.other_bytes > self.file_bytes
            && self.listed.iter().all(|row| row.size.is_multiple_of(4))
            && self.listed.iter().any(is_separate);
        !has_overhead(PAGE)
            && (!self.has_odd_size && (has_overhead(PAGE / 1024) || are_separate)
                || self.grow_with_rows() && (is_rounded_up || is_tiny))
    }

    /// What each folder has beyond its rows, unless it has less.
    fn overheads(&self) -> impl Iterator<Item = Option<u64>> {
        self.listed.iter().map(|row| row.size.checked_sub(row.contents))
    }

    pub(super) fn has_rows(&self) -> bool {
        !self.listed.is_empty()
    }

    /// For each folder, what its listed contents do not account for.
    pub(super) fn unlisted(&self, is_rounded: bool) -> impl Iterator<Item = (&[u8], u64)> {
        let listed = if self.has_sums() { &self.listed[..] } else { &[] };
        listed.iter().filter_map(move |row| {
            let noise = if is_rounded { row.size / 10 } else { 0 };
            let rest = row.size.saturating_sub(row.contents);
            (rest > FOLDER_BYTES_MAX.max(noise)).then_some((&*row.path, rest))
        })
    }

    pub(super) fn lack_files(&self) -> bool {
        self.other_bytes > self.file_bytes
            && self.has_sums()
            && (self.has_rows() || !self.has_two_depths)
    }

    pub(super) fn are_in_bytes(&self) -> bool {
        if self.has_rows() {
            self.overheads().any(|rest| rest.is_none_or(|rest| rest == PAGE))
                || self.overheads().all(|rest| rest == Some(0))
                    && self.has_odd_size
                    && !self.lack_files()
        } else if self.other_bytes > self.file_bytes {
            self.has_two_depths && self.has_odd_size
        } else {
            self.has_two_parents || self.has_odd_size
        }
    }
}

/// Whether a row's name is that of a total. `is_sum` if its size is the sum of the rows above it.
pub(super) fn is_total(name: &[u8], is_sum: bool, may_be_du: bool) -> bool {
    const WORDS: &str = "total totals subtotal average insgesamt gesamt ergebnis gesamtergebnis totale totaal totalt razem toplam celkem итого 合計 总计 总用量 합계";
    if name.iter().any(|byte| b"/._-".contains(byte)) {
        return false;
    }
    let lower = String::from_utf8_lossy(name).to_lowercase();
    let has_word = lower.split([' ', ':']).any(|word| WORDS.split(' ').any(|known| word == known));
    // A file may be called `total`.
    has_word && (is_sum || may_be_du || name != b"total")
        || is_sum && ["", "sum", "summe", "all", "overall"].contains(&&*lower)
}

pub(super) fn depth_of(path: &[u8]) -> usize {
    path.strip_suffix(b"/").unwrap_or(path).iter().filter(|byte| **byte == b'/').count()
}
