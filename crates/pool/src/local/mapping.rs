//! Whether a file's times can be trusted to show its next change.
//!
//! A write through a shared mapping, such as `np.memmap`, moves the times only when it faults. After
//! that the page stays writable, and can change unseen, until the kernel has written it to disk.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// How long until a changed page is taken to be on disk. The kernel writes a changed page back
/// within half a minute, unless it is tuned or overloaded.
const WRITTEN_BACK: Duration = Duration::from_secs(3600);
/// The most small files that are synced, since in a container each costs a wait for the disk. Past
/// this many, a small file is cheaper to read again.
const SMALL_SYNCS_MAX: u32 = 256;
const SMALL_BYTES: u64 = 1 << 20;
/// The magic numbers of tmpfs, ramfs and hugetlbfs. What is on them is never written back, and a
/// mapping that has read a page may write it without a fault.
const IN_MEMORY: [u32; 3] = [0x0102_1994, 0x8584_58f6, 0x9584_58f6];
/// The magic numbers of overlayfs and FUSE. There a mapping may hold the file underneath, which a
/// lease does not see.
const LAYERED: [u32; 2] = [0x794c_7630, 0x6573_5546];

/// Whether the file's times will show its next change. Call this before the file is read.
pub(super) fn will_show_changes(file: &File) -> bool {
    static SMALL_SYNCS: AtomicU32 = AtomicU32::new(0);
    let (Ok(found), Ok(disk)) = (file.metadata(), rustix::fs::fstatfs(file)) else { return false };
    let (disk, changed) =
        (disk.f_type as u32, UNIX_EPOCH + Duration::from_secs(found.ctime().max(0) as u64));
    if IN_MEMORY.contains(&disk) {
        return false;
    }
    if SystemTime::now().duration_since(changed).is_ok_and(|age| age > WRITTEN_BACK) {
        return true;
    }
    if LAYERED.contains(&disk) {
        let is_worth_a_sync = found.len() >= SMALL_BYTES
            || SMALL_SYNCS.fetch_add(1, Ordering::Relaxed) < SMALL_SYNCS_MAX;
        return is_worth_a_sync && file.sync_data().is_ok();
    }
    has_no_writer(file) || file.sync_data().is_ok()
}

/// Whether no process has the file open or mapped to write: only then does the kernel grant a read
/// lease. Asking saves waiting for the disk on a file that has just been saved.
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
fn has_no_writer(_: &File) -> bool {
    false
}
