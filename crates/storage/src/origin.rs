//! Plain files that are kept elsewhere, to be stored in a pool.

use std::ops::Range;

use jiff::Timestamp;

use crate::{Bytes, Error, ErrorKind, Pace, Result};

#[derive(Debug, Clone)]
pub struct OriginFile {
    pub path: String,
    pub size: u64,
    pub modified: Timestamp,
    /// The file's ETag, or its hash.
    pub tag: Option<String>,
}

pub trait Origin: Send + Sync {
    fn files(&self) -> Result<Vec<OriginFile>>;

    /// Exactly these bytes of the file as it was listed, or an error. The range is not empty.
    fn read(&self, file: &OriginFile, range: Range<u64>) -> Result<Bytes>;

    /// The pace for reads from this origin.
    fn pace(&self) -> Pace;

    /// How messages name a path in this origin.
    fn describe(&self, path: &str) -> String;
}

pub(crate) fn changed(name: String) -> Error {
    let cause = "it changed while it was being read; try again when nothing is writing to it";
    Error::new(ErrorKind::Other, name, cause)
}
