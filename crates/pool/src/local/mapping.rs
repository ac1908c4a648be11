//! Whether a file's times can be trusted to show its next change.
//!
//! A write through a shared mapping, such as `np.memmap`, moves the times only when it faults. After
//! that the page stays writable, and can change unseen, until the kernel has written it to disk.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The kernel writes a changed page back within half a minute, unless it is tuned or overloaded.
const WRITTEN_BACK: Duration = Duration::from_secs(3600);

/// Call it before the file is read.
pub(super) fn will_show_changes(file: &File) -> bool {
    let is_old = file.metadata().is_ok_and(|found| {
        let changed = UNIX_EPOCH + Duration::from_secs(found.ctime().max(0) as u64);
        SystemTime::now().duration_since(changed).is_ok_and(|age| age > WRITTEN_BACK)
    });
    !is_in_memory(file) && (is_old || has_no_writer(file) || file.sync_data().is_ok())
}

/// Such a file is never written back, and a mapping that has read a page may write it without a fault.
#[cfg(target_os = "linux")]
fn is_in_memory(file: &File) -> bool {
    const TMPFS_RAMFS_HUGETLBFS: [u32; 3] = [0x0102_1994, 0x8584_58f6, 0x9584_58f6];
    rustix::fs::fstatfs(file)
        .is_ok_and(|disk| TMPFS_RAMFS_HUGETLBFS.contains(&(disk.f_type as u32)))
}

/// The kernel grants a read lease only if no process has the file open or mapped to write. Asking
/// saves waiting for the disk on a file that has just been saved.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn has_no_writer(file: &File) -> bool {
    use std::os::fd::AsRawFd;

    const F_SETSIG: libc::c_int = 10;
    // SAFETY: the descriptor is open for as long as `file` is borrowed, and both commands take an integer.
    let control =
        |command, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) == 0 };
    // A writer who opens the file meanwhile has the holder signalled, and SIGURG is ignored where SIGIO kills.
    control(F_SETSIG, libc::SIGURG)
        && control(libc::F_SETLEASE, libc::F_RDLCK)
        && control(libc::F_SETLEASE, libc::F_UNLCK)
}

#[cfg(not(target_os = "linux"))]
fn is_in_memory(_: &File) -> bool {
    false
}

#[cfg(not(target_os = "linux"))]
fn has_no_writer(_: &File) -> bool {
    false
}
