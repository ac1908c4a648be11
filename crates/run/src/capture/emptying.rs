//! Telling a file that is empty from one that the job is opening to write over.
//!
//! While `open` frees a file's blocks, the file has no bytes and its old time, and the job has no
//! descriptor for it yet. That looks like a finished save, and is neither the old one nor the new.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use tender_checkpoints::{ListedFile, Listing};
use tender_layouts::is_by_product;
use tender_saves::QUIET;

/// The longest wait for a file's blocks to be freed. Freeing takes a fraction of a second for each
/// GiB.
const FREEING_MAX: Duration = Duration::from_secs(60);

/// A candidate's files that had bytes and now have none.
#[derive(Default)]
pub(super) struct Emptying(Option<(Vec<PathBuf>, Instant)>);

impl Emptying {
    /// Whether it is too early to believe `listing`. `before` is the last one that was believed.
    pub(super) fn goes_on(&mut self, before: &Listing, listing: &Listing, now: Instant) -> bool {
        let emptied = |file: &ListedFile| {
            let old = before.find(&file.path).filter(|old| old.inode == file.inode)?;
            // A time that has moved may be that of a save which went unseen.
            let wait = if old.stamp.modified == file.stamp.modified { FREEING_MAX } else { QUIET };
            (old.stamp.size > 0).then(|| (file.path.clone(), wait))
        };
        let is_empty = |file: &&ListedFile| {
            file.stamp.size == 0 && !is_by_product(&file.path.to_string_lossy())
        };
        let (paths, waits): (Vec<_>, Vec<_>) =
            listing.files().filter(is_empty).filter_map(emptied).unzip();
        let since = self.0.take().filter(|(same, _)| *same == paths).map_or(now, |(_, at)| at);
        self.0 = waits.iter().any(|wait| now < since + *wait).then_some((paths, since));
        self.0.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tender_checkpoints::FileShape;
    use tender_pool::{Mtime, Stamp};

    /// Each file's name, size and time.
    type Files<'a> = &'a [(&'a str, u64, i64)];

    fn listing(files: Files) -> Listing {
        let listed = |&(path, size, seconds): &(&str, u64, i64)| ListedFile {
            path: path.into(),
            shape: FileShape::File,
            inode: 1,
            stamp: Stamp { size, modified: Mtime { seconds, nanos: 0 } },
        };
        let items = files.iter().map(listed).collect();
        Listing { root: PathBuf::new(), items, siblings: Vec::new(), secrets: Vec::new() }
    }

    /// Whether each look, at its second, is put off.
    fn put_off<const N: usize>(looks: [(u64, Files); N]) -> [bool; N] {
        let before = listing(&[("a", 9, 1), ("b", 9, 1), ("marker", 0, 1), ("run.log", 9, 1)]);
        let (mut emptying, start) = (Emptying::default(), Instant::now());
        looks.map(|(second, files)| {
            emptying.goes_on(&before, &listing(files), start + Duration::from_secs(second))
        })
    }

    #[test]
    fn a_file_that_never_had_bytes_is_believed_at_once() {
        assert_eq!(put_off([(0, &[("a", 5, 2), ("marker", 0, 2), ("new", 0, 2)])]), [false]);
    }

    #[test]
    fn an_emptied_log_holds_nothing_up() {
        assert_eq!(put_off([(0, &[("run.log", 0, 1)])]), [false]);
    }

    #[test]
    fn an_emptied_file_with_its_old_time_is_doubted_for_a_minute() {
        let files = &[("a", 0, 1)][..];
        assert_eq!(put_off([(0, files), (59, files), (60, files)]), [true, true, false]);
    }

    #[test]
    fn a_file_that_the_job_leaves_empty_is_believed_after_a_second() {
        assert_eq!(put_off([(0, &[("a", 0, 2)]), (1, &[("a", 0, 3)])]), [true, false]);
    }

    #[test]
    fn each_file_has_its_own_wait() {
        let (first, second) = (&[("a", 0, 1), ("b", 9, 1)][..], &[("a", 9, 2), ("b", 0, 2)][..]);
        assert_eq!(put_off([(0, first), (5, second), (6, second)]), [true, true, false]);
    }
}
