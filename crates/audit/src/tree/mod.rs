//! Every file of every source, in about 60 bytes each.
//!
//! Folders are in the order of their paths and files in the order of their folders, so what lies
//! below a folder is one range of each.

mod builder;

use std::borrow::Cow;
use std::ops::Range;

pub(crate) use builder::{Builder, FileRow, FolderRow};
use tender_layouts::Secrecy;
use tender_storage::ObjectState;

pub type FileId = u32;
pub type FolderId = u32;

const HAS_ALLOCATED: u8 = 1;
const HAS_DIGEST: u8 = 2;
const HAS_INODE: u8 = 4;
const IS_LINK: u8 = 8;
/// The flag for a hard link whose bytes are counted under another of its names.
const IS_REPEAT: u8 = 16;
/// The flags that each add eight bytes after the name, in this order.
const EXTRAS: [u8; 3] = [HAS_ALLOCATED, HAS_DIGEST, HAS_INODE];

#[derive(Debug, Clone, Copy)]
pub struct TreeFile {
    /// The file's length.
    pub size: u64,
    /// The offset of the file's name in the tree's text, with its length in the low 16 bits.
    name: u64,
    pub(crate) folder: FolderId,
    /// When the file was written, in seconds. Zero means unknown.
    pub modified: u32,
    pub(crate) used: u32,
    pub(crate) owner: u8,
    pub(crate) tier: u8,
    flags: u8,
    pub(crate) standing: ObjectState,
}

#[derive(Debug)]
pub(crate) struct TreeFolder {
    pub(crate) source: usize,
    /// The folder's path from its source's root. Empty, or ending in `/`.
    pub(crate) path: Box<[u8]>,
    pub(crate) parent: Option<FolderId>,
    /// Whether some of the folder could not be listed.
    pub(crate) is_unread: bool,
    /// The first folder that is not below this one.
    end: FolderId,
    first: FileId,
}

/// The hard links to one file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Inode {
    pub(crate) device: u64,
    pub(crate) number: u64,
    pub(crate) links: u32,
}

#[derive(Default)]
pub struct Tree {
    pub(crate) files: Vec<TreeFile>,
    pub(crate) folders: Vec<TreeFolder>,
    /// What each source's paths start with.
    pub(crate) roots: Vec<Vec<u8>>,
    pub(crate) owners: Vec<String>,
    /// Each tier's source, and its class as listed.
    pub(crate) tiers: Vec<(usize, String)>,
    /// What each symbolic link leads to, and the link: those to several files, and then the rest in order.
    targets: Vec<(Range<FileId>, FileId)>,
    inodes: Vec<Inode>,
    text: Vec<u8>,
}

impl TreeFile {
    pub fn is_link(&self) -> bool {
        self.flags & IS_LINK != 0
    }

    pub(crate) fn is_current(&self) -> bool {
        self.standing == ObjectState::Current
    }

    pub(crate) fn is_repeat(&self) -> bool {
        self.flags & IS_REPEAT != 0
    }

    fn name_in<'a>(&self, text: &'a [u8]) -> &'a [u8] {
        &text[(self.name >> 16) as usize..][..self.name as u16 as usize]
    }
}

impl Tree {
    pub fn file(&self, id: FileId) -> &TreeFile {
        &self.files[id as usize]
    }

    pub(crate) fn folder(&self, id: FolderId) -> &TreeFolder {
        &self.folders[id as usize]
    }

    pub fn name(&self, id: FileId) -> &[u8] {
        self.file(id).name_in(&self.text)
    }

    pub(crate) fn name_text(&self, id: FileId) -> Cow<'_, str> {
        lossy(self.name(id))
    }

    /// A folder's name. For a source's root, that is the last part of the source's own path.
    pub fn folder_name(&self, id: FolderId) -> Cow<'_, str> {
        let TreeFolder { source, path, .. } = self.folder(id);
        let path = if path.is_empty() { &self.roots[*source][..] } else { path };
        lossy(path.rsplit(|byte| *byte == b'/').nth(1).unwrap_or_default())
    }

    /// A folder's path from its source's root. Empty, or ending in `/`.
    pub fn folder_path(&self, id: FolderId) -> &[u8] {
        &self.folder(id).path
    }

    pub fn source_of(&self, id: FolderId) -> usize {
        self.folder(id).source
    }

    /// A file's path from `top`, a folder above it.
    pub fn path_from(&self, top: FolderId, id: FileId) -> Vec<u8> {
        let folder = &self.folder(self.file(id).folder).path;
        [&folder[self.folder(top).path.len()..], self.name(id)].concat()
    }

    /// What a file's path says about whether it holds secret keys.
    pub(crate) fn secrecy(&self, id: FileId) -> Secrecy {
        Secrecy::of_path(&lossy(&[self.folder_path(self.file(id).folder), self.name(id)].concat()))
    }

    /// A folder's path with its source's root. It ends in `/` unless it is empty.
    pub fn full_folder(&self, id: FolderId) -> Vec<u8> {
        let TreeFolder { source, path, .. } = self.folder(id);
        [&self.roots[*source], &path[..]].concat()
    }

    /// A folder's path with its source's root, and no `/` at its end.
    pub fn shown_folder(&self, id: FolderId) -> Vec<u8> {
        match &self.full_folder(id)[..] {
            b"" => b".".into(),
            [path @ .., b'/'] if !path.is_empty() => path.into(),
            path => path.into(),
        }
    }

    pub fn full_path(&self, id: FileId) -> Vec<u8> {
        [&self.full_folder(self.file(id).folder), self.name(id)].concat()
    }

    fn first_of(&self, id: FolderId) -> FileId {
        self.folders.get(id as usize).map_or(self.files.len() as FileId, |folder| folder.first)
    }

    pub(crate) fn own_range(&self, id: FolderId) -> Range<FileId> {
        self.first_of(id)..self.first_of(id + 1)
    }

    pub(crate) fn range_below(&self, id: FolderId) -> Range<FileId> {
        self.first_of(id)..self.first_of(self.folder(id).end)
    }

    /// The current files that are directly in a folder.
    pub(crate) fn own(&self, id: FolderId) -> impl Iterator<Item = FileId> + Clone {
        self.own_range(id).filter(|&file| self.file(file).is_current())
    }

    pub(crate) fn below(&self, id: FolderId) -> impl Iterator<Item = FileId> + Clone {
        self.range_below(id).filter(|&file| self.file(file).is_current())
    }

    /// A folder, and all the folders below it.
    pub(crate) fn subtree(&self, id: FolderId) -> Range<FolderId> {
        id..self.folder(id).end
    }

    pub(crate) fn children(&self, id: FolderId) -> impl Iterator<Item = FolderId> + Clone {
        let within = move |child: FolderId| (child < self.folder(id).end).then_some(child);
        std::iter::successors(within(id + 1), move |&child| within(self.folder(child).end))
    }

    pub(crate) fn all_folders(&self) -> Range<FolderId> {
        0..self.folders.len() as FolderId
    }

    pub(crate) fn find(&self, folder: FolderId, name: &[u8]) -> Option<FileId> {
        let Range { start, end } = self.own_range(folder);
        let files = &self.files[start as usize..end as usize];
        let key = (name, ObjectState::Current);
        let at = files.binary_search_by(|file| (file.name_in(&self.text), file.standing).cmp(&key));
        Some(start + at.ok()? as FileId)
    }

    pub(crate) fn find_folder(&self, source: usize, path: &[u8]) -> Option<FolderId> {
        let at = self
            .folders
            .binary_search_by(|folder| (folder.source, &folder.path[..]).cmp(&(source, path)));
        at.ok().map(|at| at as FolderId)
    }

    /// Finds a file by its path from its source's root.
    pub fn find_path(&self, source: usize, path: &[u8]) -> Option<FileId> {
        let name = path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        self.find(self.find_folder(source, &path[..name])?, &path[name..])
    }

    fn extra(&self, id: FileId, which: u8) -> Option<u64> {
        let file = self.file(id);
        if file.flags & which == 0 {
            return None;
        }
        let before = (file.flags & (which - 1)).count_ones() as usize;
        let start = (file.name >> 16) as usize + file.name as u16 as usize + 8 * before;
        self.text[start..].first_chunk().copied().map(u64::from_le_bytes)
    }

    /// A file's length, less its holes.
    pub(crate) fn allocated(&self, id: FileId) -> u64 {
        self.extra(id, HAS_ALLOCATED).unwrap_or(self.file(id).size)
    }

    /// The bytes that a file adds to the total: none for a hard link that is counted already.
    pub fn held(&self, id: FileId) -> u64 {
        if self.file(id).is_repeat() { 0 } else { self.allocated(id) }
    }

    /// A file's listed digest. Equal digests mean equal content, but equal content may have
    /// different digests.
    pub(crate) fn digest(&self, id: FileId) -> Option<u64> {
        self.extra(id, HAS_DIGEST)
    }

    /// A file's inode. `None` unless the file has several hard links.
    pub(crate) fn inode(&self, id: FileId) -> Option<Inode> {
        self.extra(id, HAS_INODE).map(|at| self.inodes[at as usize])
    }

    /// The symbolic links that lead to some of these files, which are in order, or to a folder above
    /// them. Each comes with all that it leads to.
    fn targets_among(&self, files: &[FileId]) -> impl Iterator<Item = &(Range<FileId>, FileId)> {
        let (wide, narrow) =
            self.targets.split_at(self.targets.partition_point(|(target, _)| target.len() > 1));
        let from = narrow.partition_point(|(target, _)| Some(&target.start) < files.first());
        let near =
            narrow[from..].iter().take_while(|(target, _)| Some(&target.start) <= files.last());
        wide.iter().chain(near).filter(|(target, link)| {
            let first = files.get(files.partition_point(|file| *file < target.start));
            first.is_some_and(|file| target.contains(file))
                && !target.contains(link)
                && files.binary_search(link).is_err()
        })
    }

    /// The symbolic links that would lose something with these files, which are in order.
    pub fn links_to(&self, files: &[FileId]) -> impl Iterator<Item = FileId> {
        self.targets_among(files).map(|(_, link)| *link)
    }

    /// Whether a link singles out some of these files. A link to a folder above `span` does not.
    pub(crate) fn is_linked_within(&self, files: &[FileId], span: Range<FileId>) -> bool {
        self.targets_among(files)
            .any(|(target, _)| span.start <= target.start && target.end <= span.end)
    }

    /// When the last of these files was written, in seconds. Zero is unknown.
    pub fn newest(&self, files: &[FileId]) -> u32 {
        let files = files.iter().map(|&file| self.file(file));
        files.filter(|file| !file.is_link()).map(|file| file.modified).max().unwrap_or(0)
    }
}

fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}
