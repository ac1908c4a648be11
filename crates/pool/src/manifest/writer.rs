//! Writing a manifest from entries in path order, holding one open page for each level.
//!
//! Where a page ends depends on a path's hash and not on its position, so a changed file changes
//! one page on each level, and the rest are chunks that the pool already has.

use tender_codec::Hash;

use super::page::{Child, PATH_BYTES_MAX, is_safe};
use super::{Entry, ManifestPage, path_order, show_path};
use crate::{Error, PageRef, Result};

const PAGE_BYTES: usize = 256 << 10;

pub(crate) struct ManifestWriter {
    mean_rows: u64,
    levels: Vec<OpenPage>,
    last_path: Option<Vec<u8>>,
}

#[derive(Default)]
struct OpenPage {
    first_path: Vec<u8>,
    rows: Vec<u8>,
    count: usize,
    /// The last row, on a branch.
    last_child: Option<PageRef>,
}

/// Stores a page as a chunk.
type StorePage<'a> = dyn FnMut(&[u8]) -> Result<PageRef> + 'a;

impl ManifestWriter {
    pub(crate) fn new(mean_rows: u64) -> Self {
        Self { mean_rows, levels: Vec::new(), last_path: None }
    }

    pub(crate) fn push(&mut self, entry: &Entry, store: &mut StorePage<'_>) -> Result<()> {
        let last = self.last_path.replace(entry.path.clone());
        if !is_safe(&entry.path) || last.is_some_and(|last| path_order(&last, &entry.path).is_ge())
        {
            let path = show_path(&entry.path);
            return Err(Error::Refused(format!(
                "{path}: a path is relative, unique, and at most {PATH_BYTES_MAX} bytes long"
            )));
        }
        entry.write(&mut self.add_row(0, &entry.path).rows);
        self.close_if_due(0, &entry.path, store)
    }

    /// Stores the open pages, and returns the root page.
    pub(crate) fn finish(mut self, store: &mut StorePage<'_>) -> Result<PageRef> {
        let mut level = 0;
        while let Some(page) = self.levels.get(level) {
            match page.last_child {
                Some(root) if page.count == 1 && level + 1 == self.levels.len() => return Ok(root),
                _ if page.count > 0 => self.close(level, store)?,
                _ => {}
            }
            level += 1;
        }
        Err(Error::Refused("a version needs at least its root folder".into()))
    }

    fn add_row(&mut self, level: usize, path: &[u8]) -> &mut OpenPage {
        if self.levels.len() == level {
            self.levels.push(OpenPage::default());
        }
        let page = &mut self.levels[level];
        if page.count == 0 {
            page.first_path = path.into();
        }
        page.count += 1;
        page
    }

    fn close_if_due(&mut self, level: usize, path: &[u8], store: &mut StorePage<'_>) -> Result<()> {
        let page = &self.levels[level];
        let draw = u64::from_le_bytes(Hash::of_parts(&[&[level as u8], path]).prefix());
        // Two rows at least, or the tree would not narrow.
        let due =
            page.count >= 2 && draw.is_multiple_of(self.mean_rows) || page.rows.len() >= PAGE_BYTES;
        if due { self.close(level, store) } else { Ok(()) }
    }

    fn close(&mut self, level: usize, store: &mut StorePage<'_>) -> Result<()> {
        let OpenPage { first_path, rows, count, .. } = std::mem::take(&mut self.levels[level]);
        let child =
            Child { first_path, page: store(&ManifestPage::encode(level as u8, count, &rows))? };
        let parent = self.add_row(level + 1, &child.first_path);
        child.write(&mut parent.rows);
        parent.last_child = Some(child.page);
        self.close_if_due(level + 1, &child.first_path, store)
    }
}
