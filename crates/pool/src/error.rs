//! What can go wrong in a pool. Each message names the thing, the cause and the next step.

use std::io;
use std::path::Path;

use serde::Serialize;
use tender_storage::ErrorKind;

use crate::first_few;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Storage(#[from] tender_storage::Error),
    #[error("{0}: no pool is there; check the location, or make one with `tender init`")]
    NoPool(String),
    #[error("{0}; upgrade Tender to use it")]
    Newer(String),
    #[error(
        "journal entry {0} and its mirror are both lost, so the pool is read-only; put either back from a backup, or `tender copy` what you need to a new pool"
    )]
    JournalBroken(u64),
    /// Stored bytes are missing or wrong.
    #[error("{0}")]
    Damaged(String),
    #[error(
        "{version} is damaged: {}; run `tender verify --deep`, then `put` the same data again to heal it",
        list(files)
    )]
    DamagedFiles { version: String, files: Vec<DamagedFile> },
    /// No such name, version, tag or file.
    #[error("{0}")]
    Missing(String),
    /// What was asked for is not allowed.
    #[error("{0}")]
    Refused(String),
    #[error("the pool changed meanwhile: {0}; try again")]
    Conflict(Precondition),
    #[error("{0}: it changed while it was being read; try again when nothing is writing to it")]
    Changed(String),
    #[error("parity could not be computed: {0}")]
    Parity(#[from] reed_solomon_simd::Error),
    #[error("a chunk could not be coded: {0}")]
    Codec(#[from] tender_codec::FrameError),
    #[error("{0}; this is a fault in Tender, so please report it")]
    Internal(&'static str),
    /// Someone asked for that.
    #[error("stopped before it was finished")]
    Cancelled,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct DamagedFile {
    pub path: String,
    pub cause: String,
}

impl Error {
    /// The error that a failed read carries, or else the I/O error as one about `name`.
    pub fn of_read(name: impl std::fmt::Display, error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|other| {
            other
                .downcast()
                .unwrap_or_else(|other| tender_storage::Error::from_io(name, &other))
                .into()
        })
    }

    pub fn storage_kind(&self) -> Option<ErrorKind> {
        match self {
            Self::Storage(error) => Some(error.kind),
            _ => None,
        }
    }
}

fn list(files: &[DamagedFile]) -> String {
    first_few(3, files.iter().map(|file| format!("{} ({})", file.path, file.cause)))
}

/// Names the local file that an I/O error is about.
pub trait PathContext<T> {
    fn at(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<io::Error>> PathContext<T> for std::result::Result<T, E> {
    fn at(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| {
            tender_storage::Error::from_io(path.as_ref().display(), &error.into()).into()
        })
    }
}

/// Separates damage, as the inner error, from the errors that should stop the work.
pub(crate) fn catch_damage<T>(result: Result<T>) -> Result<std::result::Result<T, String>> {
    match result {
        Err(Error::Damaged(cause)) => Ok(Err(cause)),
        other => other.map(Ok),
    }
}

/// Gives `None` for data that is damaged or archived, which a writer can do without.
pub(crate) fn if_readable<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Damaged(_)) => Ok(None),
        Err(error) if error.storage_kind() == Some(ErrorKind::Archived) => Ok(None),
        other => other.map(Some),
    }
}

/// Gives `None` for an object that does not exist, or that its disk has lost.
pub(crate) fn if_present<T>(result: tender_storage::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Unreadable) => Ok(None),
        other => Ok(Some(other?)),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Precondition {
    /// Prevents this: a writer pauses; a tidy closes its lease and deletes its packs; the writer
    /// names them.
    #[error("the lease was closed")]
    LeaseOpen,
    /// Prevents this: a pack is committed, removed, and about to be deleted; a `put` that resumes
    /// finds it and names it again.
    #[error("a pack was already named by another shelf")]
    NamedOnce,
    /// Prevents this: a writer finds a chunk already stored; its last user is removed and a tidy
    /// drops it, or archives it; the writer commits.
    #[error("a chunk that the version shares was dropped, archived or found damaged")]
    NeedsHeld,
    /// Prevents this: a lifecycle rule deletes a pack, or a disk loses it; a writer shares its
    /// chunks, and commits. The writer asks the store about this one, since the journal cannot
    /// know.
    #[error("a pack that the version shares is lost")]
    SharedIsThere,
    /// Prevents this: a commit lands and its reply is lost; the capture is stored again.
    #[error("this capture is already stored")]
    CaptureIsNew,
    /// Prevents this: a tidy finds a version due; someone undeletes it; the tidy expires it.
    #[error("the version is no longer in the trash")]
    StillInTrash,
    /// Prevents this: a tidy finds a chunk unused; a writer commits a version that shares it; the
    /// tidy drops it.
    #[error("a version needs a chunk that was to be dropped")]
    Unneeded,
    /// Prevents this: two tidies read one table; the first replaces a pack and deletes it; the
    /// second's table still names it.
    #[error("the shelf was revised by someone else")]
    TableUnchanged,
    /// Prevents this: a tidy finds that a rule lets a version go; someone tags it, or removes its
    /// successor; the tidy prunes it.
    #[error("the rule no longer selects the version")]
    StillSelected,
    /// Prevents this: a tidy finds a chunk cold; a writer commits a version that shares it; the
    /// tidy archives it.
    #[error("a chunk that was to be moved has been used since")]
    StillCold,
}
