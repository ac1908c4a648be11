//! Writing entries into a folder: requests, decoding and writing overlap, in whatever order is cheapest.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, OFlags, Timespec, Timestamps};

use super::compare::holds;
use super::join;
use super::staging::is_staging;
use crate::error::catch_damage;
use crate::read::{Want, streamed_bytes};
use crate::transfer::batches;
use crate::{Content, Entry, Error, Mtime, PathContext, Progress, Reader, Result};

/// Chunks are sorted by pack within a window of this many packs' worth.
const WINDOW_PACKS: usize = 16;
const BLOCK_BYTES: usize = 4096;

/// A pool is shared, and one user's file must not come back setuid for another.
const FILE_MODE_BITS: u32 = 0o1777;

/// The cause of the damage, for each path that has some. The empty path means the manifest.
pub(super) type DamageByPath = BTreeMap<Vec<u8>, String>;

pub(super) struct Unpacker<'a> {
    pub(super) pool: &'a Reader,
    pub(super) root: &'a Path,
    /// Whether files may be here already, wholly or in part.
    pub(super) resumed: bool,
    pub(super) progress: &'a Progress,
}

/// A file being written. Whoever writes its last byte gives it its mode and time.
struct Target {
    path: Vec<u8>,
    local: PathBuf,
    mode: u32,
    modified: Mtime,
    size: u64,
    /// Locked for each write. The kernel lets one thread at a time write a file, and would have the others spin.
    bytes_left: Mutex<u64>,
    /// A large file stays open until its last piece is written. Small ones are too many for that.
    kept: Option<OnceLock<Arc<File>>>,
}

type Piece = Want<(Arc<Target>, u64)>;
type Pieces<'a> = Box<dyn Iterator<Item = Result<Piece>> + 'a>;

impl Unpacker<'_> {
    /// Folders are left writable and private, for the caller to finish. Links are made last, so that nothing is written through one.
    pub(super) fn unpack(
        &self,
        entries: impl Iterator<Item = Result<Entry>>,
    ) -> Result<DamageByPath> {
        let (mut unplanned, mut damage, mut links) =
            (DamageByPath::new(), DamageByPath::new(), Vec::new());
        let mut last_folder = PathBuf::new();
        create_folders(self.root)?;
        let pieces = entries.flat_map(|entry| {
            let path = entry.as_ref().map(|entry| entry.path.clone()).unwrap_or_default();
            match catch_damage(
                entry.and_then(|entry| self.begin(entry, &mut last_folder, &mut links)),
            ) {
                Ok(Ok(pieces)) => pieces,
                Ok(Err(cause)) => {
                    unplanned.entry(path).or_insert(cause);
                    Box::new(std::iter::empty())
                }
                Err(error) => Box::new([Err(error)].into_iter()),
            }
        });
        let size = |piece: &Piece| piece.slot.size as usize;
        // Requests are of stored bytes, which are about three quarters of these.
        let left = Cell::new(self.progress.position().1);
        let request_bytes = || self.pool.read_pace().request_bytes(left.get() / 4 * 3);
        let windows = batches(pieces, WINDOW_PACKS * self.pool.options().limits.pack_bytes, size);
        let jobs = windows.flat_map(|window| {
            let (window, failure) =
                window.map_or_else(|error| (Vec::new(), Some(Err(error))), |window| (window, None));
            let jobs = self.pool.plan_requests(window, request_bytes).inspect(|job| {
                left.set(left.get().saturating_sub(job.iter().map(size).sum::<usize>() as u64))
            });
            jobs.map(Ok).chain(failure)
        });
        self.pool.transfers().in_any_order().run_weighed(
            jobs,
            |pieces| streamed_bytes(pieces),
            |pieces| self.write(pieces),
            |damaged| {
                damage.extend(damaged);
                Ok(())
            },
        )?;
        damage.append(&mut unplanned);
        for (local, target, modified) in links {
            match std::os::unix::fs::symlink(&target, &local) {
                Err(_) if fs::read_link(&local).is_ok_and(|found| found == target) => {}
                made => made.at(&local)?,
            }
            set_modified(&local, modified).at(&local)?;
        }
        Ok(damage)
    }

    fn begin(
        &self,
        entry: Entry,
        last_folder: &mut PathBuf,
        links: &mut Vec<(PathBuf, PathBuf, Mtime)>,
    ) -> Result<Pieces<'_>> {
        if is_staging(&entry.path) {
            return Err(Error::Damaged("its name is reserved for a `get` under way".into()));
        }
        let local = join(self.root, &entry.path);
        let folder = local.parent().filter(|_| entry.content != Content::Folder).unwrap_or(&local);
        if folder.as_os_str() != last_folder.as_os_str() {
            create_folders(folder)?;
            *last_folder = folder.into();
        }
        let file = match entry.content {
            Content::File(file) => file,
            Content::Folder => return Ok(Box::new(std::iter::empty())),
            Content::Link(target) => {
                links.push((local, join(Path::new(""), &target), entry.modified));
                return Ok(Box::new(std::iter::empty()));
            }
        };
        let chunks = self.pool.chunks_of(&file)?;
        if self.resumed && fs::symlink_metadata(&local).is_ok_and(|metadata| metadata.is_file()) {
            fs::set_permissions(&local, Permissions::from_mode(0o600)).at(&local)?;
        }
        let is_large = file.size > self.pool.options().limits.read_bytes as u64;
        let target = Arc::new(Target {
            kept: is_large.then(OnceLock::new),
            path: entry.path,
            local,
            mode: entry.mode,
            modified: entry.modified,
            size: file.size,
            bytes_left: file.size.into(),
        });
        // Reserving the blocks at once makes each write cheaper. Not every file system can.
        #[cfg(target_os = "linux")]
        if is_large && self.is_dense(&file)? {
            let _ = target.open_anew().map(|local| {
                rustix::fs::fallocate(local, rustix::fs::FallocateFlags::KEEP_SIZE, 0, file.size)
            });
        }
        if file.size == 0 {
            target.open().and_then(|file| target.finish(&file)).at(&target.local)?;
        }
        Ok(Box::new(chunks.map(move |want| {
            want.map(|Want { address, slot, tag }| Want {
                address,
                slot,
                tag: (target.clone(), tag.0),
            })
        })))
    }

    /// Whether no large chunk of a file shrank enough to be mostly zeros.
    #[cfg(target_os = "linux")]
    fn is_dense(&self, file: &crate::FileContent) -> Result<bool> {
        for want in self.pool.chunks_of(file)? {
            let slot = want?.slot;
            if slot.size >= 256 << 10 && slot.place.length < slot.size / 5 * 3 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn write(&self, pieces: Vec<Piece>) -> Result<DamageByPath> {
        let (mut missing, mut buffer) = (Vec::with_capacity(pieces.len()), Vec::new());
        for piece in pieces {
            let (target, offset) = &piece.tag;
            let existing = self.resumed.then(|| target.open().ok()).flatten();
            match existing.filter(|file| holds(file, *offset, &piece.slot, &mut buffer)) {
                Some(file) => self.add(target, &file, piece.slot.size, || Ok(()))?,
                None => missing.push(piece),
            }
        }
        let mut damage = DamageByPath::new();
        self.pool.read_chunks(
            missing,
            &mut |Want { slot, tag: (target, offset), .. }, fetched| match fetched {
                Ok(chunk) => {
                    let file = target.open().at(&target.local)?;
                    self.add(&target, &file, slot.size, || {
                        write_sparse(&file, chunk, offset, self.resumed)
                    })
                }
                Err(cause) => {
                    damage.insert(target.path.clone(), cause);
                    Ok(())
                }
            },
        )?;
        Ok(damage)
    }

    fn add(
        &self,
        target: &Target,
        file: &File,
        size: u32,
        write: impl FnOnce() -> io::Result<()>,
    ) -> Result<()> {
        let mut bytes_left = target.bytes_left.lock();
        write().at(&target.local)?;
        *bytes_left = bytes_left.saturating_sub(size.into());
        if *bytes_left == 0 {
            target.finish(file).at(&target.local)?;
        }
        drop(bytes_left);
        self.progress.advance(size.into())
    }
}

impl Target {
    fn open(&self) -> io::Result<Arc<File>> {
        if let Some(file) = self.kept.as_ref().and_then(OnceLock::get) {
            return Ok(file.clone());
        }
        let file = Arc::new(self.open_anew()?);
        Ok(self.kept.as_ref().map_or(file.clone(), |kept| kept.get_or_init(|| file).clone()))
    }

    fn open_anew(&self) -> io::Result<File> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .custom_flags(OFlags::NOFOLLOW.bits() as i32);
        options.open(&self.local)
    }

    fn finish(&self, file: &File) -> io::Result<()> {
        // It may end in a hole.
        if self.size >= BLOCK_BYTES as u64 && file.metadata()?.len() != self.size {
            file.set_len(self.size)?;
        }
        file.set_permissions(Permissions::from_mode(self.mode & FILE_MODE_BITS))?;
        Ok(rustix::fs::futimens(file, &timestamps(self.modified))?)
    }
}

/// Leaves a hole for each whole block of zeros. With `may_be_written`, the file may have other bytes there.
fn write_sparse(file: &File, chunk: &[u8], offset: u64, may_be_written: bool) -> io::Result<()> {
    const ZEROS: [u8; BLOCK_BYTES] = [0; BLOCK_BYTES];
    let is_blank = |at: usize, length: usize| {
        let mut there = ZEROS;
        !may_be_written
            || file.read_at(&mut there[..length], offset + at as u64).is_ok() && there == ZEROS
    };
    let (mut unwritten, mut at) = (0, 0);
    while at < chunk.len() {
        // Chunks are not cut at blocks, so a block of zeros may lie in two of them.
        let length = (BLOCK_BYTES - (offset as usize + at) % BLOCK_BYTES).min(chunk.len() - at);
        let is_hole = chunk[at..at + length] == ZEROS[..length]
            && offset as usize + chunk.len() >= BLOCK_BYTES;
        if is_hole && is_blank(at, length) {
            file.write_all_at(&chunk[unwritten..at], offset + unwritten as u64)?;
            unwritten = at + length;
        }
        at += length;
    }
    file.write_all_at(&chunk[unwritten..], offset + unwritten as u64)
}

fn create_folders(folder: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).at(folder)
}

/// Of the link itself, if it is one.
pub(super) fn set_modified(path: &Path, modified: Mtime) -> io::Result<()> {
    Ok(rustix::fs::utimensat(CWD, path, &timestamps(modified), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn timestamps(modified: Mtime) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_OMIT },
        last_modification: Timespec { tv_sec: modified.seconds, tv_nsec: modified.nanos.into() },
    }
}
