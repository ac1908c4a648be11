//! Finding a feed's entries, reading only the manifest pages on the way to them.

use std::num::NonZeroUsize;
use std::ops::Deref;
use std::sync::Arc;

use lru::LruCache;
use tender_codec::Hash;

use super::Feed;
use crate::manifest::{Child, ManifestPage, follow_links, is_below, path_order};
use crate::{Entry, Error, Result};

/// How many manifest pages are held: enough for sixteen million files, at 150 bytes each.
const PAGES_HELD: NonZeroUsize = NonZeroUsize::new(16 << 10).expect("not zero");

pub(super) struct Pages(LruCache<Hash, Arc<ManifestPage>>);

impl Default for Pages {
    fn default() -> Self {
        Self(LruCache::new(PAGES_HELD))
    }
}

/// An entry, in the page that holds it.
#[derive(Clone)]
pub struct TreeNode {
    leaf: Arc<ManifestPage>,
    index: usize,
}

impl Deref for TreeNode {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.leaf.entries()[self.index]
    }
}

type Test<'a> = &'a dyn Fn(&[u8]) -> bool;

impl Feed {
    /// The entry at exactly this path. The root's is empty.
    pub fn lookup(&self, path: &[u8]) -> Result<Option<TreeNode>> {
        let order = |other: &[u8]| path_order(other, path);
        let found = self.seek(&|first| order(first).is_le(), &|own| order(own).is_lt(), 1)?;
        Ok(found.filter(|node| node.path == path))
    }

    /// The entry that a path leads to, through any links that stay in the version.
    pub fn find(&self, path: &[u8]) -> Result<TreeNode> {
        follow_links(self.version(), path, |path| self.lookup(path))
    }

    /// What is directly in a folder, in order.
    pub fn children(&self, folder: &[u8]) -> Result<Vec<TreeNode>> {
        let past = |is_passed: Test<'_>| self.seek(is_passed, is_passed, 2);
        let mut children = Vec::<TreeNode>::new();
        let mut next = past(&|path| path_order(path, folder).is_le())?;
        while let Some(node) = next.filter(|node| is_below(&node.path, folder)) {
            if children.last().is_some_and(|last| path_order(&last.path, &node.path).is_ge()) {
                let disorder = Err(Error::Damaged("its files are out of order".into()));
                return self.reader().naming(self.version(), b"", disorder);
            }
            let is_passed =
                |path: &[u8]| path_order(path, &node.path).is_le() || is_below(path, &node.path);
            next = match node.leaf.entries().get(node.index + 1) {
                Some(entry) if !is_passed(&entry.path) => {
                    Some(TreeNode { index: node.index + 1, ..node.clone() })
                }
                _ => past(&is_passed)?,
            };
            children.push(node);
        }
        children.retain(|node| !node.path[folder.len() + 1..].contains(&b'/'));
        Ok(children)
    }

    /// The first entry whose path fails `has_passed`. It is looked for in `tries` children of each
    /// branch, from the last child whose first path meets `has_begun`.
    fn seek(
        &self,
        has_begun: Test<'_>,
        has_passed: Test<'_>,
        tries: usize,
    ) -> Result<Option<TreeNode>> {
        let root = Child { first_path: Vec::new(), page: self.version().root };
        let found = self.seek_under(&root, None, (has_begun, has_passed, tries));
        self.reader().naming(self.version(), b"", found)
    }

    fn seek_under(
        &self,
        child: &Child,
        level: Option<u8>,
        search @ (has_begun, has_passed, tries): (Test<'_>, Test<'_>, usize),
    ) -> Result<Option<TreeNode>> {
        let page = self.page(child, level)?;
        let ManifestPage::Branch(level, children) = &*page else {
            let index = page.entries().partition_point(|entry| has_passed(&entry.path));
            return Ok((index < page.entries().len()).then_some(TreeNode { leaf: page, index }));
        };
        let first = children.partition_point(|child| has_begun(&child.first_path));
        let candidates = children[first.saturating_sub(1)..].iter().take(tries);
        candidates
            .filter_map(|child| self.seek_under(child, Some(level - 1), search).transpose())
            .next()
            .transpose()
    }

    fn page(&self, child: &Child, level: Option<u8>) -> Result<Arc<ManifestPage>> {
        let known = self.0.pages.lock().0.get(&child.page.hash).cloned();
        if let Some(page) = known.filter(|page| page.is_at(child, level)) {
            return Ok(page);
        }
        let (address, hash) = (child.page.address, child.page.hash);
        let cell = self.reader().cell_of(address)?;
        if cell.slot(address.ordinal)?.hash != hash {
            return Err(Error::Damaged(format!("{address} is not the page that was committed")));
        }
        let got = self.0.loader.chunk(&cell, address.ordinal, usize::MAX, false)?;
        let page =
            Arc::new(ManifestPage::decode_at(&got.bytes, child, level).map_err(Error::Damaged)?);
        self.0.pages.lock().0.put(hash, page.clone());
        Ok(page)
    }
}
