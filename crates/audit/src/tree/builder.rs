//! Building a [`Tree`] from rows in any order.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rayon::slice::ParallelSliceMut;
use tender_storage::ObjectState;

use super::{
    EXTRAS, FileId, FolderId, HAS_INODE, IS_LINK, IS_REPEAT, Inode, Tree, TreeFile, TreeFolder,
};

const PATH_BYTES_MAX: usize = 8192;
/// The largest file size accepted: more than any store takes in one object, and small enough that
/// sums do not overflow.
const SIZE_MAX: u64 = 1 << 50;
const TOTAL_MAX: u64 = 1 << 62;
/// A file this small may lie in its inode, and have no block.
const INLINE_BYTES_MAX: u64 = 4096;
const OTHER_OWNERS: &str = "others";

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct FileRow<'a> {
    pub(crate) size: u64,
    /// The file's allocated blocks, of 512 bytes each.
    pub(crate) blocks: Option<u64>,
    pub(crate) modified: Option<i64>,
    pub(crate) used: Option<i64>,
    pub(crate) owner: &'a [u8],
    pub(crate) class: &'a [u8],
    pub(crate) standing: ObjectState,
    /// An MD5 or an ETag, as listed.
    pub(crate) digest: &'a [u8],
    pub(crate) inode: Option<Inode>,
    pub(crate) link: Option<&'a [u8]>,
}

/// A row that turned out to be a folder.
pub(crate) struct FolderRow {
    /// The folder's path, which is empty or ends in `/`.
    pub(crate) path: Box<[u8]>,
    pub(crate) size: u64,
    /// The sum of the nearest rows below it.
    pub(crate) contents: u64,
    /// The largest of the rows in `contents`.
    pub(crate) largest: u64,
}

/// A symbolic link's folder, name and target.
type Symlink = (FolderId, Box<[u8]>, Box<[u8]>);

/// Builds a [`Tree`], one source at a time.
#[derive(Default)]
pub(crate) struct Builder {
    tree: Tree,
    folders: HashMap<Box<[u8]>, FolderId>,
    last_folder: Option<FolderId>,
    owners: HashMap<Box<[u8]>, u8>,
    last_owner: u8,
    links: Vec<Symlink>,
    total: u64,
    /// Where the present source's files start.
    first: usize,
}

impl Builder {
    pub(crate) fn begin(&mut self, root: Vec<u8>) {
        self.tree.roots.push(root);
        self.first = self.tree.files.len();
        (self.folders, self.last_folder) = Default::default();
        self.folder(b"");
    }

    pub(crate) fn root(&mut self) -> Option<&mut Vec<u8>> {
        self.tree.roots.last_mut()
    }

    /// Finds or adds the folder at `path`, which is empty or ends in `/`.
    pub(crate) fn folder(&mut self, path: &[u8]) -> FolderId {
        if let Some(last) = self.last_folder.filter(|&last| *self.tree.folder(last).path == *path) {
            return last;
        }
        let ends = (0..=path.len()).rev().filter(|&end| end == 0 || path[end - 1] == b'/');
        let (mut missing, mut parent) = (Vec::new(), None);
        for above in ends.map(|end| &path[..end]) {
            parent = self.folders.get(above).copied();
            match parent {
                Some(_) => break,
                None => missing.push(above),
            }
        }
        for path in missing.into_iter().rev() {
            let (id, source) = (self.tree.folders.len() as FolderId, self.tree.roots.len() - 1);
            let folder = TreeFolder {
                source,
                path: path.into(),
                parent,
                is_unread: false,
                end: 0,
                first: 0,
            };
            self.tree.folders.push(folder);
            self.folders.insert(path.into(), id);
            parent = Some(id);
        }
        self.last_folder = parent;
        parent.unwrap_or_default()
    }

    pub(crate) fn mark_unread(&mut self, path: &[u8]) {
        let folder = self.folder(path);
        self.tree.folders[folder as usize].is_unread = true;
    }

    /// Adds a file. An empty object whose key ends in `/` only marks a folder, and is left out.
    pub(crate) fn push(&mut self, path: &[u8], row: &FileRow<'_>) -> Result<()> {
        ensure!(path.len() <= PATH_BYTES_MAX, "a path is longer than {PATH_BYTES_MAX} bytes");
        let name = path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        let folder = self.folder(&path[..name]);
        if name == path.len() && row.size == 0 {
            Ok(())
        } else {
            self.push_in(folder, &path[name..], row)
        }
    }

    pub(crate) fn push_in(
        &mut self,
        folder: FolderId,
        name: &[u8],
        row: &FileRow<'_>,
    ) -> Result<()> {
        let size = if row.link.is_some() { 0 } else { row.size };
        let allocated = row.blocks.map(|blocks| blocks.saturating_mul(512));
        let allocated = allocated.filter(|&allocated| allocated < size && size > INLINE_BYTES_MAX);
        ensure!(
            allocated.unwrap_or(size) <= SIZE_MAX,
            "a size of {size} bytes is more than any store takes"
        );
        self.total += allocated.unwrap_or(size);
        ensure!(self.total <= TOTAL_MAX, "the sizes add up to more than {TOTAL_MAX} bytes");
        ensure!(
            self.tree.files.len() < i32::MAX as usize,
            "there are more than {} files",
            i32::MAX
        );
        let (owner, tier) = (self.owner(row.owner), self.tier(row.class)?);
        let Tree { files, text, inodes, .. } = &mut self.tree;
        let inode = row.inode.filter(|inode| inode.links > 1).map(|inode| {
            inodes.push(inode);
            inodes.len() as u64 - 1
        });
        make_room(files, 1);
        make_room(text, name.len() + 8 * EXTRAS.len());
        let (start, mut flags) = (text.len() as u64, 0);
        text.extend_from_slice(name);
        for (flag, extra) in EXTRAS.into_iter().zip([allocated, digest_of(row.digest), inode]) {
            if let Some(extra) = extra {
                flags |= flag;
                text.extend_from_slice(&extra.to_le_bytes());
            }
        }
        if let Some(target) = row.link {
            flags |= IS_LINK;
            self.links.push((folder, name.into(), target.into()));
        }
        let seconds =
            |time: Option<i64>| time.map_or(0, |time| time.clamp(0, u32::MAX.into()) as u32);
        files.push(TreeFile {
            size: size.min(SIZE_MAX),
            name: start << 16 | name.len() as u64,
            folder,
            modified: seconds(row.modified),
            used: seconds(row.used),
            owner,
            tier,
            flags,
            standing: row.standing,
        });
        Ok(())
    }

    fn owner(&mut self, name: &[u8]) -> u8 {
        let owners = &mut self.tree.owners;
        if owners.get(usize::from(self.last_owner)).is_none_or(|last| last.as_bytes() != name) {
            self.last_owner = match self.owners.get(name) {
                Some(&known) => known,
                None if owners.len() > u8::MAX.into() => u8::MAX,
                None => {
                    let id = owners.len() as u8;
                    owners.push(if id == u8::MAX {
                        OTHER_OWNERS.into()
                    } else {
                        String::from_utf8_lossy(name).into()
                    });
                    self.owners.insert(name.into(), id);
                    id
                }
            };
        }
        self.last_owner
    }

    fn tier(&mut self, class: &[u8]) -> Result<u8> {
        let (source, tiers) = (self.tree.roots.len() - 1, &mut self.tree.tiers);
        let class = super::lossy(class);
        let is_it = |(own, name): &(usize, String)| *own == source && *name == class;
        match tiers.iter().rposition(is_it) {
            Some(known) => Ok(known as u8),
            None if tiers.len() > u8::MAX.into() => {
                bail!("there are more than 256 sources and storage classes")
            }
            None => {
                tiers.push((source, class.into()));
                Ok((tiers.len() - 1) as u8)
            }
        }
    }

    /// The finished tree, and how many rows repeated an earlier one.
    pub(crate) fn finish(self) -> Result<(Tree, usize)> {
        let Self { mut tree, links, folders, .. } = self;
        drop(folders);
        let mut folders =
            Vec::from_iter(std::mem::take(&mut tree.folders).into_iter().zip(0usize..));
        folders
            .par_sort_unstable_by(|(a, _), (b, _)| (a.source, &a.path).cmp(&(b.source, &b.path)));
        let mut rank = vec![0; folders.len()];
        folders.iter().zip(0..).for_each(|((_, old), new)| rank[*old] = new);
        tree.folders = Vec::from_iter(folders.into_iter().zip(1..).map(|((folder, _), end)| {
            TreeFolder { parent: folder.parent.map(|parent| rank[parent as usize]), end, ..folder }
        }));
        for id in tree.all_folders().rev() {
            if let TreeFolder { parent: Some(parent), end, .. } = *tree.folder(id) {
                let parent = &mut tree.folders[parent as usize];
                parent.end = parent.end.max(end);
            }
        }
        tree.files.iter_mut().for_each(|file| file.folder = rank[file.folder as usize]);
        let text = &tree.text;
        // Among a file's rows the newest comes first.
        tree.files.par_sort_unstable_by(|a, b| {
            let rest = || {
                (a.name_in(text), a.standing, b.modified).cmp(&(
                    b.name_in(text),
                    b.standing,
                    a.modified,
                ))
            };
            a.folder.cmp(&b.folder).then_with(rest)
        });
        let (listed, mut disputed) = (tree.files.len(), None);
        tree.files.dedup_by(|a, b| {
            let is_repeat = a.folder == b.folder
                && a.is_current()
                && b.is_current()
                && a.name_in(text) == b.name_in(text);
            if is_repeat && a.modified == b.modified && a.size != b.size {
                disputed = Some((a.folder, a.name_in(text)));
            }
            is_repeat
        });
        if let Some((folder, name)) = disputed {
            bail!(
                "{:?} is listed twice with different sizes, and neither row is newer; if the rows are of different machines or disks, give each its own listing",
                super::lossy(&[&tree.full_folder(folder), name].concat())
            );
        }
        let repeats = listed - tree.files.len();
        tree.index();
        let mut seen = HashSet::new();
        for id in 0..tree.files.len() as FileId {
            if tree.file(id).flags & HAS_INODE != 0 && !seen.insert(tree.inode(id)) {
                tree.files[id as usize].flags |= IS_REPEAT;
            }
        }
        let lead = |(folder, name, target): (FolderId, Box<[u8]>, Box<[u8]>)| {
            let folder = rank[folder as usize];
            Some((tree.target_of(folder, &target)?, tree.find(folder, &name)?))
        };
        tree.targets = links.into_iter().filter_map(lead).collect();
        tree.targets.sort_by_key(|(target, _)| (target.len() == 1, target.start));
        Ok((tree, repeats))
    }

    /// The present source's files so far: each one's folder, name and size.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (&[u8], &[u8], u64)> {
        let Tree { files, text, .. } = &self.tree;
        files[self.first..]
            .iter()
            .map(|file| (self.tree.folder_path(file.folder), file.name_in(text), file.size))
    }

    /// Applies `change` to each known time in the present source.
    pub(crate) fn change_times(&mut self, change: fn(u32) -> u32) {
        let times = self.tree.files[self.first..]
            .iter_mut()
            .flat_map(|file| [&mut file.modified, &mut file.used]);
        times.filter(|time| **time != 0).for_each(|time| *time = change(*time));
    }

    /// Drops what is below these folders, which are given with their sources' roots.
    pub(crate) fn leave_out(&mut self, folders: &[Vec<u8>]) {
        if !folders.is_empty() {
            let is_below = |path: Vec<u8>| folders.iter().any(|folder| path.starts_with(folder));
            let is_out = Vec::from_iter(
                self.tree.all_folders().map(|id| is_below(self.tree.full_folder(id))),
            );
            self.tree.files.retain(|file| !is_out[file.folder as usize]);
        }
    }

    /// Removes the present source's rows that have others below them, since a listing may not tell
    /// folders from files. `top` is the row for `.` or `/`, if there was one.
    pub(crate) fn take_folder_rows(&mut self, top: Option<(&[u8], u64)>) -> Vec<FolderRow> {
        let top = top.map(|(path, size)| (self.folder(path) as usize, size));
        let Tree { files, text, folders, .. } = &mut self.tree;
        let by_name: foldhash::HashMap<(FolderId, &[u8]), usize> = (self.folders.iter())
            .filter_map(|(path, &id)| {
                let parent = folders[id as usize].parent?;
                let name = &path[folders[parent as usize].path.len()..path.len() - 1];
                Some(((parent, name), id as usize))
            })
            .collect();
        let (mut sizes, mut below) = (vec![None; folders.len()], vec![(0, 0); folders.len()]);
        let add = |(sum, largest): &mut (u64, u64), (more, one): (u64, u64)| {
            (*sum, *largest) = (sum.saturating_add(more), one.max(*largest));
        };
        files.retain(|file| {
            add(&mut below[file.folder as usize], (file.size, file.size));
            let folder = by_name.get(&(file.folder, file.name_in(text)));
            folder.map(|id| sizes[*id] = Some(file.size)).is_none()
        });
        top.into_iter().for_each(|(id, size)| sizes[id] = Some(size));
        let mut rows = Vec::new();
        // A folder is made after the one above it.
        for (id, folder) in folders.iter().enumerate().rev() {
            let (contents, largest) = below[id];
            if let Some(size) = sizes[id] {
                rows.push(FolderRow { path: folder.path.clone(), size, contents, largest });
            } else if let Some(parent) = folder.parent {
                add(&mut below[parent as usize], (contents, largest));
            }
        }
        rows
    }
}

impl Tree {
    fn index(&mut self) {
        let mut at = 0;
        for (folder, id) in self.folders.iter_mut().zip(0..) {
            folder.first = at as FileId;
            at += self.files[at..].iter().take_while(|file| file.folder == id).count();
        }
    }

    /// The files that a link in a folder leads to, if they are in the tree.
    fn target_of(&self, folder: FolderId, target: &[u8]) -> Option<std::ops::Range<FileId>> {
        let typed =
            Path::new(OsStr::from_bytes(&self.full_folder(folder))).join(OsStr::from_bytes(target));
        let mut plain = PathBuf::new();
        for part in typed.components() {
            match part {
                Component::ParentDir => _ = plain.pop(),
                Component::CurDir => {}
                part => plain.push(part),
            }
        }
        let find = |path: &Path| {
            let path = [path.as_os_str().as_bytes(), b"/"].concat();
            self.roots.iter().enumerate().find_map(|(source, root)| {
                let path = path.strip_prefix(&root[..])?;
                if let Some(folder) = self.find_folder(source, path) {
                    return Some(self.range_below(folder));
                }
                let file = self.find_path(source, path.strip_suffix(b"/")?)?;
                Some(file..file + 1)
            })
        };
        // The path may itself go through a link, as `/home` often does.
        let resolved =
            || find(&Some(&typed).filter(|typed| typed.is_absolute())?.canonicalize().ok()?);
        find(&plain).or_else(resolved).filter(|files| !files.is_empty())
    }
}

/// Grows a full list eightfold. Room that is never written takes no memory, while each move holds
/// the data twice.
fn make_room<T>(list: &mut Vec<T>, more: usize) {
    if list.capacity() - list.len() < more {
        _ = list.try_reserve(more + 7 * list.len());
    }
}

/// A digest of a listed hash, if that is made from the content: an MD5 in hexadecimal or base 64,
/// or S3's hash of its parts' MD5s. Google's and Azure's ETags are neither.
fn digest_of(listed: &[u8]) -> Option<u64> {
    let listed =
        listed.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(listed);
    let (md5, parts) = match listed.len() {
        24 => (u128::from_be_bytes(BASE64_STANDARD.decode(listed).ok()?.try_into().ok()?), &[][..]),
        _ => {
            let (digits, parts) = listed.split_at_checked(32)?;
            (u128::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?, parts)
        }
    };
    let mut hasher = DefaultHasher::new();
    (md5, parts).hash(&mut hasher);
    (md5 != 0 && parts.first().is_none_or(|dash| *dash == b'-')).then(|| hasher.finish())
}
