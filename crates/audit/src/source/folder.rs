//! Walking a folder on many threads, since on a network file system each look is a round trip.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use rayon::Scope;
use rustix::fd::OwnedFd;
use rustix::fs::{AtFlags, CWD, FileType, OFlags, RawDir, Stat, fstat, readlinkat, statat};
use rustix::io::Errno;

use super::Intake;
use crate::reach::open_quietly;
use crate::tree::{Builder, FileRow, Inode};

/// The buffer for reading a folder. It holds about a thousand names, so that even one large folder
/// is shared among the threads.
const LISTING_BYTES: usize = 32 << 10;
const FAULTS_SHOWN: usize = 10;

struct Walk<'a> {
    root: &'a [u8],
    advance: &'a (dyn Fn(u64) + Sync),
    found: Mutex<WalkResults<'a>>,
}

struct WalkResults<'a> {
    builder: &'a mut Builder,
    /// The folders seen so far, since a bind mount can lead back to a folder above it.
    visited: HashSet<(u64, u64)>,
    users: HashMap<u32, String>,
    faults: Vec<(Vec<u8>, io::Error)>,
    failure: Result<()>,
}

/// Lists everything below `root`, which ends in `/`.
pub(super) fn walk(root: &[u8], intake: &mut Intake<'_>) -> Result<()> {
    open_quietly(CWD, root, OFlags::DIRECTORY)?;
    let (visited, users, faults) = Default::default();
    let found = WalkResults { builder: intake.builder, visited, users, faults, failure: Ok(()) };
    let walk = Walk { root, advance: intake.advance, found: Mutex::new(found) };
    rayon::scope(|scope| walk.visit(Vec::new(), scope));
    let WalkResults { mut faults, failure, .. } = walk.found.into_inner();
    faults.sort_by(|a, b| a.0.cmp(&b.0));
    intake.notes.extend(faults.iter().take(FAULTS_SHOWN).map(|(path, error)| {
        let path = [root, path].concat();
        format!(
            "{} could not be read, and its size is unknown: {error}",
            String::from_utf8_lossy(&path)
        )
    }));
    let more = faults.len().saturating_sub(FAULTS_SHOWN);
    intake.notes.extend((more > 0).then(|| format!("{more} more folders could not be read")));
    failure
}

impl Walk<'_> {
    fn visit<'s>(&'s self, path: Vec<u8>, scope: &Scope<'s>) {
        match self.list(&path, scope) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => self.blame(&path, error),
            _ => {}
        }
    }

    fn blame(&self, folder: &[u8], error: io::Error) {
        let found = &mut *self.found.lock();
        found.builder.mark_unread(folder);
        if found.faults.last().is_none_or(|(last, _)| last != folder) {
            found.faults.push((folder.into(), error));
        }
    }

    fn list<'s>(&'s self, path: &[u8], scope: &Scope<'s>) -> io::Result<()> {
        let full = [self.root, path].concat();
        // With a slash at its end, a path is followed even if it has become a link.
        let full = full.strip_suffix(b"/").filter(|full| !full.is_empty()).unwrap_or(&full);
        let folder = Arc::new(open_quietly(CWD, full, OFlags::DIRECTORY)?.0);
        let own = fstat(&folder)?;
        {
            let found = &mut *self.found.lock();
            if !found.visited.insert((own.st_dev, own.st_ino)) {
                return Ok(());
            }
            found.builder.folder(path);
        }
        let mut buffer = [MaybeUninit::uninit(); LISTING_BYTES];
        let (mut entries, mut names) = (RawDir::new(&folder, &mut buffer), Vec::new());
        let mut listed = Ok(());
        while let Some(entry) = entries.next() {
            match entry {
                Ok(entry) if matches!(entry.file_name().to_bytes(), b"." | b"..") => {}
                Ok(entry) if entry.file_type() == FileType::Directory => {
                    self.descend(path, entry.file_name(), scope)
                }
                Ok(entry) => names.extend_from_slice(entry.file_name().to_bytes_with_nul()),
                Err(error) => {
                    listed = Err(error.into());
                    break;
                }
            }
            if names.len() >= LISTING_BYTES {
                let (folder, path, names) =
                    (folder.clone(), path.to_vec(), std::mem::take(&mut names));
                scope.spawn(move |scope| self.look_at(&folder, &path, &names, scope));
            }
        }
        self.look_at(&folder, path, &names, scope);
        listed
    }

    fn descend<'s>(&'s self, path: &[u8], name: &CStr, scope: &Scope<'s>) {
        let path = [path, name.to_bytes(), b"/"].concat();
        scope.spawn(move |scope| self.visit(path, scope));
    }

    /// Looks up each of `names` in a folder. Each name ends in a zero byte.
    fn look_at<'s>(&'s self, folder: &OwnedFd, path: &[u8], names: &[u8], scope: &Scope<'s>) {
        let mut files = Vec::<(&CStr, Stat, Option<Vec<u8>>)>::new();
        for name in names.split_inclusive(|byte| *byte == 0).flat_map(CStr::from_bytes_with_nul) {
            match statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) => match FileType::from_raw_mode(stat.st_mode) {
                    FileType::RegularFile => files.push((name, stat, None)),
                    FileType::Symlink => {
                        let target = readlinkat(folder, name, Vec::new()).unwrap_or_default();
                        files.push((name, stat, Some(target.into_bytes())));
                    }
                    FileType::Directory => self.descend(path, name, scope),
                    _ => {}
                },
                Err(Errno::NOENT) => {}
                Err(error) => self.blame(path, error.into()),
            }
        }
        (self.advance)(
            files.iter().map(|(_, stat, _)| stat.st_size as u64).fold(0, u64::saturating_add),
        );
        let WalkResults { builder, users, failure, .. } = &mut *self.found.lock();
        let folder = builder.folder(path);
        for (name, stat, link) in &files {
            let owner = users.entry(stat.st_uid).or_insert_with(|| user_name(stat.st_uid));
            let row = FileRow {
                size: stat.st_size as u64,
                blocks: Some(stat.st_blocks as u64),
                modified: Some(stat.st_mtime),
                used: link.is_none().then_some(stat.st_atime),
                owner: owner.as_bytes(),
                inode: Some(Inode {
                    device: stat.st_dev,
                    number: stat.st_ino,
                    links: stat.st_nlink as u32,
                }),
                link: link.as_deref(),
                ..FileRow::default()
            };
            if failure.is_ok() {
                *failure = builder.push_in(folder, name.to_bytes(), &row);
            }
        }
    }
}

fn user_name(id: u32) -> String {
    uzers::get_user_by_uid(id).map_or(id.to_string(), |user| user.name().to_string_lossy().into())
}
