//! A store in a folder, local or on a shared file system.
//!
//! An object is written under `tmp/`, synced, and then given its name: by `rename`, or by `link`
//! when it must not replace anything, since that is atomic on NFS and Lustre too. Modes are left to
//! the umask and groups to the setgid bit.
//!
//! A file system may be unmounted under an open store, and mounted again. What went to the mount point
//! in between would then be hidden, so a write looks for the store's landmark before it begins, and again
//! before it names its object. The name cannot be given on another file system than the bytes are on.

use std::fs::{self, File};
use std::io::{self, BufReader, IoSlice, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use crate::link::bandwidth::{Limited, block_for_turn};
use crate::{Asked, Error, ErrorKind, Location, Object, Requests, Result, Stat, Store, Unfinished};

const TEMPORARY: &str = "tmp";
const TEMPORARY_SUFFIX: &str = ".unfinished";
const READ_BYTES: usize = 256 << 10;

pub(crate) struct FolderStore {
    root: PathBuf,
    location: Location,
    requests: Mutex<Requests>,
    /// See [`Store::recognise_by`].
    landmark: OnceLock<PathBuf>,
}

impl FolderStore {
    pub(crate) fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            location: Location::Folder(root.into()),
            requests: Mutex::default(),
            landmark: OnceLock::new(),
        }
    }

    fn check_mounted(&self) -> Result<()> {
        if self.landmark.get().is_some_and(|path| matches!(path.try_exists(), Ok(false))) {
            let cause = "the folder is gone, or is not mounted";
            return Err(Error::new(ErrorKind::Unreachable, &self.location, cause));
        }
        Ok(())
    }

    /// The error for a failure at `path`. An object is not taken for lost while its whole store is
    /// away.
    fn error_at(&self, path: &Path, error: &io::Error) -> Error {
        self.check_mounted().err().unwrap_or_else(|| Error::from_io(path.display(), error))
    }

    fn at<T>(&self, key: &str, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        let path = self.root.join(key);
        action(&path).map_err(|error| self.error_at(&path, &error))
    }

    fn read<T>(&self, key: &str, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
        self.requests.lock().reads += 1;
        let path = self.root.join(key);
        action(&path).map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::IO | Errno::BADMSG | Errno::STALE | Errno::LOOP | Errno::ISDIR) => {
                Error::new(ErrorKind::Unreadable, path.display(), error)
            }
            _ => self.error_at(&path, &error),
        })
    }

    fn write(
        &self,
        key: &str,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
        name: impl Fn(&Path, &Path) -> io::Result<()>,
    ) -> Result<()> {
        self.requests.lock().writes += 1;
        let temporary = self
            .root
            .join(TEMPORARY)
            .join(format!("{:032x}{TEMPORARY_SUFFIX}", rand::random::<u128>()));
        self.check_mounted()?;
        let filled = self.at(key, |_| {
            let mut file = making_parents(&temporary, &|| File::create_new(&temporary))?;
            fill(&mut file)?;
            let length = file.stream_position()?;
            self.requests.lock().written_bytes += length;
            file.sync_all()
        });
        let written = filled.and_then(|()| self.check_mounted()).and_then(|()| {
            self.at(key, |path| {
                making_parents(path, &|| name(&temporary, path))?;
                sync_parent(path)
            })
        });
        // The temporary file is already gone after a rename. If this fails, the file is swept as
        // unfinished.
        let _ = fs::remove_file(&temporary);
        written
    }

    fn walk(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> io::Result<()> {
        let Some(entries) = unless_gone(fs::read_dir(self.root.join(prefix)))? else {
            return Ok(());
        };
        for entry in entries {
            let entry = entry?;
            let Ok(name) = entry.file_name().into_string() else { continue };
            let key = format!("{prefix}{name}");
            if entry.file_type()?.is_dir() {
                let folder = key + "/";
                if folder.as_str() > after || after.starts_with(&folder) {
                    self.walk(&folder, after, visit)?;
                }
            } else if key.as_str() > after
                && let Some(metadata) = unless_gone(entry.metadata())?
            {
                let modified = Timestamp::try_from(metadata.modified()?).unwrap_or_default();
                visit(Object { key, size: metadata.len(), modified });
            }
        }
        Ok(())
    }
}

impl Store for FolderStore {
    fn location(&self) -> &Location {
        &self.location
    }

    fn get(&self, key: &str) -> Result<Bytes> {
        self.get_range(key, 0..u64::MAX)
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        // On NFS, a file that another client replaces goes stale under its reader.
        self.read(key, |path| match read_range(path, &range) {
            Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => {
                read_range(path, &range)
            }
            read => read,
        })
        .inspect(|bytes| self.requests.lock().read_bytes += bytes.len() as u64)
        .inspect(|bytes| block_for_turn(bytes.len()))
    }

    fn ask_for_range<'a>(&'a self, key: &str, range: Range<u64>) -> Asked<'a> {
        let key = key.to_owned();
        Box::new(move || {
            let file = self.read(&key, |path| open_range(path, &range))?;
            self.requests.lock().read_bytes += file.limit();
            Ok(Box::new(BufReader::with_capacity(READ_BYTES, Limited(file))))
        })
    }

    fn stat(&self, key: &str) -> Result<Stat> {
        // Opening a file makes NFS ask its server, where `stat` may answer from a cache.
        let found = self.read(key, |path| File::open(path)?.metadata())?;
        let written = found.modified().ok().and_then(|time| time.try_into().ok());
        Ok(Stat { size: found.len(), written, is_archived: false })
    }

    fn put(&self, key: &str, parts: Vec<Bytes>) -> Result<()> {
        self.write(key, |file| write_parts(file, &parts), |from, to| fs::rename(from, to))
    }

    fn create(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.write(key, |file| file.write_all(&bytes), name_if_free)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.at(key, |path| {
            unless_gone(fs::remove_file(path))?;
            // Stops, harmlessly, at the first folder that still holds something.
            let mut above = path.ancestors().skip(1).take_while(|above| {
                above.parent().is_some_and(|parent| parent != self.root) && *above != self.root
            });
            let _ = above.try_for_each(fs::remove_dir);
            Ok(())
        })?;
        self.check_mounted()
    }

    fn list(&self, prefix: &str, after: &str, visit: &mut dyn FnMut(Object)) -> Result<()> {
        self.requests.lock().lists += 1;
        let mut finished = |object: Object| {
            if !object.key.ends_with(TEMPORARY_SUFFIX) {
                visit(object);
            }
        };
        self.at(prefix, |_| self.walk(prefix, after, &mut finished))?;
        self.check_mounted()
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        let mut found = Vec::new();
        let mut keep = |Object { key, modified, .. }| {
            found.push(Unfinished { key, id: String::new(), started: modified })
        };
        self.at(TEMPORARY, |_| self.walk(&format!("{TEMPORARY}/"), "", &mut keep))?;
        found.retain(|upload| upload.key.ends_with(TEMPORARY_SUFFIX));
        Ok(found)
    }

    fn abandon(&self, upload: &Unfinished) -> Result<()> {
        self.at(&upload.key, |path| unless_gone(fs::remove_file(path)).map(drop))
    }

    fn recognise_by(&self, key: &str) {
        self.landmark.get_or_init(|| self.root.join(key));
    }

    fn requests(&self) -> Requests {
        *self.requests.lock()
    }
}

fn open_range(path: &Path, range: &Range<u64>) -> io::Result<io::Take<File>> {
    let mut file = File::open(path)?;
    let length = range.end.min(file.metadata()?.len()).saturating_sub(range.start);
    file.seek(SeekFrom::Start(range.start)).map(|_| file.take(length))
}

fn read_range(path: &Path, range: &Range<u64>) -> io::Result<Bytes> {
    let (mut file, mut bytes) = (open_range(path, range)?, Vec::new());
    bytes.try_reserve_exact(file.limit() as usize)?;
    file.read_to_end(&mut bytes).map(|_| bytes.into())
}

fn write_parts(file: &mut File, parts: &[Bytes]) -> io::Result<()> {
    let mut slices: Vec<_> =
        parts.iter().filter(|part| !part.is_empty()).map(|part| IoSlice::new(part)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match file.write_vectored(rest) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => {
                block_for_turn(written);
                IoSlice::advance_slices(&mut rest, written);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn name_if_free(from: &Path, to: &Path) -> io::Result<()> {
    match fs::hard_link(from, to) {
        // The file system has no hard links.
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::Unsupported | io::ErrorKind::PermissionDenied
            ) =>
        {
            match rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
                Err(rustix::io::Errno::INVAL) => Err(io::ErrorKind::Unsupported.into()),
                renamed => Ok(renamed?),
            }
        }
        linked => linked,
    }
}

/// Runs `action`, making the folders above `path` if they are missing or a delete has just removed them.
fn making_parents<T>(path: &Path, action: &dyn Fn() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..4 {
        if let Some(done) = unless_gone(action())? {
            return Ok(done);
        }
        let Some(parent) = path.parent() else { break };
        making_parents(parent, &|| match fs::create_dir(parent) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => sync_parent(parent),
        })?;
    }
    action()
}

fn sync_parent(path: &Path) -> io::Result<()> {
    match path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all()) {
        // Some network file systems cannot sync a folder, and commit its changes at once anyway.
        Err(error)
            if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) =>
        {
            Ok(())
        }
        synced => synced,
    }
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
