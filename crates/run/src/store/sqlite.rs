//! A consistent copy of a SQLite database that the job is using, such as MLflow's or Optuna's.
//!
//! A reader's lock can make the job's own commit fail, so the files are first copied without one.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OpenFlags};

/// What SQLite keeps beside a database. The last holds nothing that the others do not.
pub(crate) const SIDECARS: [&str; 3] = ["-journal", "-wal", "-shm"];
const TRIES: u32 = 8;
/// The largest database that is copied under a lock. That much keeps a writer waiting for far less
/// than the five seconds that Python's `sqlite3` allows.
const LOCKED_BYTES_MAX: u64 = 128 << 20;

pub(super) fn beside(database: &Path, end: &str) -> PathBuf {
    OsString::from_iter([database.as_os_str(), end.as_ref()]).into()
}

/// Makes `to` the database as it was at one moment, in one file.
pub(super) fn copy(from: &Path, to: &Path) -> io::Result<()> {
    for _ in 0..TRIES {
        if copy_without_lock(from, to)? {
            // Opening the copy rolls its journal back, or its log forward.
            let copy = Connection::open(to).map_err(io::Error::other)?;
            copy.query_row("pragma wal_checkpoint(truncate)", [], |_| Ok(()))
                .map_err(io::Error::other)?;
            return copy.close().map_err(|(_, error)| io::Error::other(error));
        }
    }
    // With a write-ahead log, a reader holds up nobody.
    if fs::metadata(from)?.len() > LOCKED_BYTES_MAX && !beside(from, "-wal").exists() {
        return Err(io::ErrorKind::ResourceBusy.into());
    }
    SIDECARS.iter().chain(&[""]).for_each(|end| _ = fs::remove_file(beside(to, end)));
    let backup = || {
        let (source, mut copy) = (
            Connection::open_with_flags(from, OpenFlags::SQLITE_OPEN_READ_ONLY)?,
            Connection::open(to)?,
        );
        rusqlite::backup::Backup::new(&source, &mut copy)?.step(-1)
    };
    match backup().map_err(io::Error::other)? {
        rusqlite::backup::StepResult::Done => Ok(()),
        _ => Err(io::ErrorKind::ResourceBusy.into()),
    }
}

/// Copies a database and its journal. If the database reads the same before and after its journal
/// is copied, the two are of one moment.
fn copy_without_lock(from: &Path, to: &Path) -> io::Result<bool> {
    fs::copy(from, to)?;
    for end in &SIDECARS[..2] {
        let _ = fs::remove_file(beside(to, end));
        match fs::copy(beside(from, end), beside(to, end)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    let (mut now, mut copied) = (File::open(from)?, File::open(to)?);
    let (mut a, mut b) = (Vec::new(), Vec::new());
    loop {
        for (file, block) in [(&mut now, &mut a), (&mut copied, &mut b)] {
            block.clear();
            file.take(1 << 20).read_to_end(block)?;
        }
        if a != b || a.is_empty() {
            return Ok(a == b);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_has_what_was_committed_and_nothing_of_an_open_transaction() {
        for mode in ["delete", "wal"] {
            let folder = tempfile::tempdir().unwrap();
            let (from, to) = (folder.path().join("live.db"), folder.path().join("copy.db"));
            let live = Connection::open(&from).unwrap();
            let rows = "with recursive n(i) as (values(1) union all select i + 1 from n where i < 500) select randomblob(999) from n";
            // A cache this small spills the open transaction into the database's own file.
            let script = format!(
                "pragma journal_mode = {mode}; pragma cache_size = 1; create table t(v); insert into t {rows}; begin; delete from t; insert into t values (1)"
            );
            live.execute_batch(&script).unwrap();
            copy(&from, &to).unwrap();
            assert!(SIDECARS.iter().all(|end| !beside(&to, end).exists()), "{mode}");
            let count =
                Connection::open(&to)
                    .unwrap()
                    .query_row("select count(*) from t", [], |row| row.get(0));
            assert_eq!(count, Ok(500), "{mode}");
        }
    }
}
