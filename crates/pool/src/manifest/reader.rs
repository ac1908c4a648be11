//! Reading a manifest, a few pages at a time.

use std::collections::VecDeque;

use super::page::Child;
use super::{Content, Entry, ManifestPage, is_below, path_order, show_path};
use crate::error::catch_damage;
use crate::want::Want;
use crate::{Error, PageRef, Reader, Result, Version};

/// Leaves lie side by side in their pack, so this many come in one request.
const LEAVES_AT_ONCE: usize = 32;
const LEAF_BYTES_AT_ONCE: usize = 8 << 20;
const HELD_PAGE_BYTES_MAX: usize = 512 << 10;

impl Reader {
    /// Every entry, in path order. No path can lead outside the version's root.
    ///
    /// A damaged page yields [`Error::Damaged`] in its place, and the entries after it follow.
    pub fn entries(&self, version: &Version) -> impl Iterator<Item = Result<Entry>> + '_ {
        self.entries_under(version.root)
    }

    pub(crate) fn entries_under(&self, page: PageRef) -> impl Iterator<Item = Result<Entry>> + '_ {
        let root = Unread { child: Child { first_path: Vec::new(), page }, level: None };
        Entries { pool: self, unread: VecDeque::from([root]), ready: VecDeque::new(), last: None }
    }

    /// The entry at exactly this path. It takes one read on each level of the manifest.
    pub fn lookup(&self, version: &Version, path: &[u8]) -> Result<Option<Entry>> {
        let mut next =
            Unread { child: Child { first_path: Vec::new(), page: version.root }, level: None };
        loop {
            match self
                .pages(&[next])?
                .into_iter()
                .next()
                .ok_or(Error::Internal("a page was not read"))??
            {
                ManifestPage::Leaf(entries) => {
                    return Ok(entries.into_iter().find(|entry| entry.path == path));
                }
                ManifestPage::Branch(level, children) => {
                    let holder = children
                        .into_iter()
                        .rfind(|child| path_order(&child.first_path, path).is_le());
                    let Some(child) = holder else { return Ok(None) };
                    next = Unread { child, level: Some(level - 1) };
                }
            }
        }
    }

    /// Reads pages, giving one result for each, in order.
    fn pages(&self, unread: &[Unread]) -> Result<Vec<Result<ManifestPage>>> {
        let mut pages: Vec<_> = unread.iter().map(|_| Err(String::new())).collect();
        let (mut wants, held) = (Vec::new(), self.cache_view().map(|view| &view.pages));
        for (index, PageRef { address, hash }) in
            unread.iter().map(|unread| unread.child.page).enumerate()
        {
            if let Some(bytes) = held.and_then(|held| held.lock().get(&hash).cloned()) {
                pages[index] =
                    ManifestPage::decode_at(&bytes, &unread[index].child, unread[index].level);
                continue;
            }
            match catch_damage(self.slot(address))? {
                Ok(slot) if slot.hash == hash => wants.push(Want { address, slot, tag: index }),
                Ok(_) => {
                    pages[index] = Err(format!("{address} is not the page that was committed"))
                }
                Err(cause) => pages[index] = Err(cause),
            }
        }
        self.read_chunks(wants, &mut |want, chunk| {
            let Unread { child, level } = &unread[want.tag];
            if let Some((held, bytes)) =
                held.zip(chunk.as_ref().ok().filter(|bytes| bytes.len() <= HELD_PAGE_BYTES_MAX))
            {
                held.lock().put(want.slot.hash, bytes.to_vec());
            }
            pages[want.tag] = chunk.and_then(|chunk| ManifestPage::decode_at(chunk, child, *level));
            Ok(())
        })?;
        let name = |unread: &Unread, cause| {
            Error::Damaged(format!(
                "the list of files from '{}' on is unreadable: {cause}",
                show_path(&unread.child.first_path)
            ))
        };
        Ok(pages
            .into_iter()
            .zip(unread)
            .map(|(page, unread)| page.map_err(|cause| name(unread, cause)))
            .collect())
    }
}

struct Unread {
    child: Child,
    /// The page's level in the tree. Unknown for the root.
    level: Option<u8>,
}

struct Entries<'a> {
    pool: &'a Reader,
    unread: VecDeque<Unread>,
    ready: VecDeque<Result<Entry>>,
    /// The last path, and whether it was a folder's.
    last: Option<(Vec<u8>, bool)>,
}

impl Entries<'_> {
    fn read_more(&mut self) -> Result<()> {
        let mut bytes = 0;
        let fits = |unread: &&Unread| {
            bytes += self.pool.slot(unread.child.page.address).map_or(0, |slot| slot.size as usize);
            bytes <= LEAF_BYTES_AT_ONCE
        };
        let leaves = self
            .unread
            .iter()
            .take(LEAVES_AT_ONCE)
            .take_while(|unread| unread.level == Some(0))
            .take_while(fits)
            .count();
        let batch: Vec<_> = self.unread.drain(..leaves.max(1)).collect();
        for page in self.pool.pages(&batch)? {
            match page {
                Ok(ManifestPage::Leaf(entries)) => self.ready.extend(entries.into_iter().map(Ok)),
                Ok(ManifestPage::Branch(level, children)) => {
                    children.into_iter().rev().for_each(|child| {
                        self.unread.push_front(Unread { child, level: Some(level - 1) })
                    });
                }
                Err(damage) => self.ready.push_back(Err(damage)),
            }
        }
        Ok(())
    }

    /// Checks that an entry is in its right place. In path order, anything below a link or a file
    /// would come straight after it.
    fn check(&mut self, entry: Entry) -> Result<Entry> {
        let misplaced = |(last, is_folder): &(Vec<u8>, bool)| {
            path_order(last, &entry.path).is_ge() || !is_folder && is_below(&entry.path, last)
        };
        if self.last.as_ref().is_some_and(misplaced) {
            self.unread.clear();
            self.ready.clear();
            return Err(Error::Damaged(format!(
                "'{}' is out of order, or lies below a link",
                show_path(&entry.path)
            )));
        }
        self.last = Some((entry.path.clone(), entry.content == Content::Folder));
        Ok(entry)
    }
}

impl Iterator for Entries<'_> {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() && !self.unread.is_empty() {
            if let Err(error) = self.read_more() {
                self.unread.clear();
                return Some(Err(error));
            }
        }
        Some(self.ready.pop_front()?.and_then(|entry| self.check(entry)))
    }
}
