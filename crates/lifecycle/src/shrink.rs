//! Working out what a version loses when it is stripped, or when its old files expire.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tender_layouts::{File, ReadAt, strip, unstrippable};
use tender_pool::{Content, Error, Pool, Reduction, Result, StoredFile, Version};
use tender_storage::ErrorKind;

use crate::judge::{Judge, RuleVerdict};

/// The most files in a checkpoint that is stripped, since its listing is held in memory.
const FILES_MAX: u64 = 100_000;

pub(crate) enum Shrunk<T> {
    To(T),
    /// There is nothing to take out.
    Same,
    /// The version is kept as it is, for this reason.
    Whole(String),
}

/// Gives a version's reduction to `then`. A version that cannot be read, there or here, is kept
/// whole.
pub(crate) fn shrink<T>(
    pool: &Pool,
    judge: &Judge<'_>,
    (version, verdict): (&Version, &RuleVerdict),
    then: impl FnOnce(&Reduction) -> Result<T>,
) -> Result<Shrunk<T>> {
    let reduction = match verdict {
        RuleVerdict::Strip(_) => stripping(pool, version),
        _ => trimming(pool, version, judge),
    };
    let shrunk = reduction.and_then(|reduction| match reduction {
        Shrunk::To(reduction) => then(&reduction).map(Shrunk::To),
        Shrunk::Same => Ok(Shrunk::Same),
        Shrunk::Whole(reason) => Ok(Shrunk::Whole(reason)),
    });
    match shrunk {
        // Another tidy got there first.
        Err(Error::Damaged(_)) if !pool.state().is_live(version) => Ok(Shrunk::Same),
        Err(Error::Damaged(cause)) => {
            Ok(Shrunk::Whole(format!("it is damaged ({cause}); run `tender verify --deep`")))
        }
        Err(error) if error.storage_kind() == Some(ErrorKind::Archived) => {
            Ok(Shrunk::Whole("it is in an archive".into()))
        }
        Err(error) if error.storage_kind() == Some(ErrorKind::Invalid) => {
            Ok(Shrunk::Whole(error.to_string()))
        }
        shrunk => shrunk,
    }
}

fn stripping(pool: &Pool, version: &Version) -> Result<Shrunk<Reduction>> {
    if let Some(reason) =
        version.checkpoint.as_ref().and_then(|record| unstrippable(&record.layout))
    {
        return Ok(Shrunk::Whole(reason.into()));
    }
    if version.files > FILES_MAX {
        return Ok(Shrunk::Whole(format!("it has over {FILES_MAX} files")));
    }
    let mut contents = BTreeMap::new();
    for entry in pool.entries(version) {
        let entry = entry?;
        if let (Ok(path), Content::File(file)) = (String::from_utf8(entry.path), entry.content) {
            contents.insert(path, file);
        }
    }
    let files = Vec::from_iter(contents.iter().map(|(path, file)| File {
        path: path.clone(),
        size: file.size,
        modified: None,
        survey: None,
    }));
    let open = |file: &File| {
        let content = contents.get(&file.path).ok_or(io::ErrorKind::NotFound)?;
        Ok(Box::new(pool.open_file(content).map_err(io::Error::other)?) as Box<dyn ReadAt>)
    };
    Ok(match strip(&files, &open).map_err(StoredFile::cause)? {
        Ok(stripping) => Shrunk::To(Reduction {
            dropped: stripping.dropped.into_iter().map(String::into_bytes).collect(),
            rewritten: stripping
                .rewritten
                .into_iter()
                .map(|(path, splices)| (path.into_bytes(), splices))
                .collect(),
            is_strip: true,
        }),
        Err(reason) => Shrunk::Whole(reason),
    })
}

/// The reduction that removes a version's expired files. A file is as old as its last change, but
/// no older than its run, and no younger than its version.
fn trimming(pool: &Pool, version: &Version, judge: &Judge<'_>) -> Result<Shrunk<Reduction>> {
    let (Judge { state, ages, .. }, mut reduction) = (judge, Reduction::default());
    let run = version.capture.as_ref().and_then(|capture| state.runs.get(&capture.run));
    let least = state
        .find(&version.name, version.number)
        .map(|held| ages.of(held.stored_in))
        .unwrap_or_default();
    let most = run.map_or(least, |run| ages.of(run.first_entry).max(least));
    let expiries = Vec::from_iter(
        judge.expiries(&version.name).into_iter().filter(|expiry| expiry.after <= most),
    );
    if !expiries.is_empty() {
        for entry in pool.entries(version) {
            let entry = entry?;
            let age =
                entry.modified.timestamp().map_or(least, |changed| ages.since(changed).max(least));
            let path = Path::new(OsStr::from_bytes(&entry.path));
            if entry.file().is_some()
                && expiries.iter().any(|expiry| expiry.after <= age && expiry.matches(path))
            {
                reduction.dropped.insert(entry.path);
            }
        }
    }
    Ok(if reduction.dropped.is_empty() { Shrunk::Same } else { Shrunk::To(reduction) })
}
