//! A piece's files as they are at one look.

use tender_layouts::{Candidate, is_by_product, is_temporary};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SeenFile {
    /// The file's path from the piece's root.
    pub path: String,
    pub size: u64,
    pub inode: u64,
    /// The modification time in nanoseconds.
    pub modified: i128,
}

#[derive(Debug, Clone)]
pub struct Sighting {
    pub candidate: Candidate,
    /// Whether the piece is a file or a link that is not named like a checkpoint.
    pub is_loose: bool,
    /// The piece's files, in path order.
    pub files: Vec<SeenFile>,
    /// When any of the piece's folders last gained or lost an entry.
    pub folder_modified: Option<i128>,
    /// A value that changes whenever the pointers and marks beside the piece do.
    pub beside: u64,
    /// Whether the watcher had been away, so that whole saves may have come and gone.
    pub is_late: bool,
}

impl SeenFile {
    pub(crate) fn is_state(&self) -> bool {
        !is_by_product(&self.path) && !is_temporary(&self.path)
    }

    pub(crate) fn is_among(&self, files: &[Self]) -> bool {
        let found = files.binary_search_by(|other| other.path.cmp(&self.path));
        found.is_ok_and(|at| files[at] == *self)
    }
}

impl Sighting {
    /// When the piece was last written, or else made.
    pub fn time(&self) -> i128 {
        let state = self.files.iter().filter(|file| file.is_state());
        let latest = state.map(|file| file.modified).max();
        let latest = latest.or(self.files.iter().map(|file| file.modified).max());
        latest.or(self.folder_modified).unwrap_or_default()
    }

    /// Whether the folder may be losing its files one by one, because it changed after its last
    /// write.
    pub(crate) fn may_be_going(&self) -> bool {
        self.folder_modified > self.files.iter().map(|file| file.modified).max()
    }

    /// Whether the piece gained a file after `held` was listed, and only then began to write over
    /// those.
    pub(crate) fn has_finished_and_replaced(&self, held: &[SeenFile]) -> bool {
        let new = self.since(Some(held)).filter(|file| file.is_state());
        let (replaced, added): (Vec<_>, Vec<_>) =
            new.partition(|file| held.iter().any(|old| old.path == file.path));
        let first = |files: &[&SeenFile]| files.iter().map(|file| file.modified).min();
        first(&added).zip(first(&replaced)).is_some_and(|(added, replaced)| added < replaced)
    }

    /// The piece's files that `before` does not have as they are now.
    pub(crate) fn since<'a>(
        &'a self,
        before: Option<&'a [SeenFile]>,
    ) -> impl Iterator<Item = &'a SeenFile> {
        self.files.iter().filter(move |file| before.is_none_or(|before| !file.is_among(before)))
    }
}
