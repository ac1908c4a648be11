//! How much memory an arena may take from the job. The kernel cannot reclaim it, so the writer must.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::arena::{Arena, Word};

/// The memory that an arena never takes, however much else is free.
const RESERVE_BYTES: u64 = 256 << 20;
/// The disk's assumed rate in bytes a second, until the disk has been timed: a little under a
/// cloud's cheapest.
const DISK_RATE_ASSUMED: u64 = 100_000_000;
/// The assumed rate, in bytes a second, of reading and summing a file that is still in memory.
const CACHE_RATE: u64 = 1_000_000_000;
/// No more is deferred than the disk takes in this part of the time after which the kernel breaks a lease.
const PATIENCE_DIVISOR: u64 = 3;
/// How often free memory is checked. A job can touch a few hundred megabytes in this time.
const LOOK_EVERY: Duration = Duration::from_millis(40);

/// The files of a control group that have its limits, its use, and the prefix of its totals.
type Names = (&'static [&'static str], &'static str, &'static str);
const V2: Names = (&["memory.max", "memory.high"], "memory.current", "");
const V1: Names = (&["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_");

/// Grows the arena between saves, and frees it when memory is short. It never returns.
///
/// Without `tender run`, nothing holds the save before an unwritten one, so no more are deferred.
pub(super) fn watch(arena: &Arena, queue: &OwnedFd) {
    let (memory, parent) = (MemoryLimits::under(Path::new("/")), rustix::process::getppid());
    // With 0, the kernel never breaks a lease.
    let patience = number_in(Path::new("/proc/sys/fs/lease-break-time"));
    let patience = patience.filter(|&seconds| seconds > 0).unwrap_or(45);
    let is_needed = || rustix::io::ioctl_fionread(queue) != Ok(0);
    loop {
        let (available, held) = (memory.available(), arena.bytes());
        let rate = match arena.get(Word::DiskRate) {
            0 => DISK_RATE_ASSUMED / arena.get(Word::Sharers).max(1),
            rate => rate,
        };
        let is_over = rustix::process::getppid() != parent || arena.get(Word::HasFailed) != 0;
        let in_time = if is_over { 0 } else { rate.saturating_mul(patience) / PATIENCE_DIVISOR };
        let most = allowance(available, held).min(in_time);
        arena.set(Word::Allowance, most);
        arena.set(Word::Readable, (available / 2).min(CACHE_RATE * patience / PATIENCE_DIVISOR));
        arena.set(Word::IsReady, 1);
        let wanted = arena.get(Word::Wanted).min(most);
        if is_short(available, held) || is_over && held > 0 {
            let _ = arena.free(is_needed);
        } else if held < wanted && arena.grow(wanted, is_needed).is_ok() {
            continue;
        }
        std::thread::sleep(LOOK_EVERY);
    }
}

struct MemoryLimits {
    root: PathBuf,
    /// This process's control group and those above it, where they have a limit.
    groups: Vec<(PathBuf, Names)>,
}

impl MemoryLimits {
    /// Reads the limits from the `proc` and `sys` folders under `root`.
    fn under(root: &Path) -> Self {
        let mut groups = Vec::new();
        for line in fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
            let (mount, names, own) = match Vec::from_iter(line.splitn(3, ':'))[..] {
                [_, "", own] => ("sys/fs/cgroup", V2, own),
                [_, kinds, own] if kinds.contains("memory") => ("sys/fs/cgroup/memory", V1, own),
                _ => continue,
            };
            // A container may see only its own group, at the mount's top.
            let above = Path::new(own.trim_start_matches('/')).ancestors();
            groups.extend(above.map(|group| (root.join(mount).join(group), names)));
        }
        groups.retain(|(group, names)| limit_of(group, *names).is_some());
        Self { root: root.into(), groups }
    }

    /// What could be allocated now, counting the page cache as free.
    fn available(&self) -> u64 {
        let text = |path: PathBuf| fs::read_to_string(path).unwrap_or_default();
        let of_group = |(group, names @ (_, used, prefix)): &(PathBuf, Names)| {
            let stat = text(group.join("memory.stat"));
            let cached = ["active_file", "inactive_file"]
                .map(|name| field(&stat, &format!("{prefix}{name}")));
            let used = number_in(&group.join(used))?.saturating_sub(cached.iter().sum());
            Some(limit_of(group, *names)?.saturating_sub(used))
        };
        let machine = field(&text(self.root.join("proc/meminfo")), "MemAvailable:") * 1024;
        self.groups.iter().filter_map(of_group).fold(machine, u64::min)
    }
}

/// The most that an arena of `held` bytes may grow to: as much as would be left free. So several
/// that grow at once stop each other.
fn allowance(available: u64, held: u64) -> u64 {
    (available + held).saturating_sub(RESERVE_BYTES) / 2
}

/// Whether memory is short, because the job has grown since the arena did.
fn is_short(available: u64, held: u64) -> bool {
    held > 0 && available < RESERVE_BYTES + held / 4 * 3
}

fn limit_of(group: &Path, (limits, ..): Names) -> Option<u64> {
    limits
        .iter()
        .filter_map(|name| number_in(&group.join(name)))
        .filter(|&bytes| bytes < 1 << 60)
        .min()
}

fn number_in(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn field(text: &str, name: &str) -> u64 {
    let mut words = text.split_whitespace().skip_while(|word| *word != name);
    words.nth(1).and_then(|number| number.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available(files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in
            [("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 50 kB\n")].iter().chain(files)
        {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        MemoryLimits::under(root.path()).available()
    }

    #[test]
    fn the_tightest_group_above_the_job_counts_and_its_page_cache_is_free() {
        assert_eq!(available(&[]), 50 * 1024);
        let slurm = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "9000\n"),
            ("sys/fs/cgroup/job/memory.current", "8000\n"),
            ("sys/fs/cgroup/job/memory.stat", "shmem 900\ninactive_file 300\nactive_file 200\n"),
        ];
        assert_eq!(available(&slurm), 1500);
        let docker = [
            ("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "8000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "active_file 1\ntotal_active_file 70\n"),
        ];
        assert_eq!(available(&docker), 1070);
    }

    #[test]
    fn ranks_that_grow_together_leave_room_and_are_not_then_short() {
        let (total, step, mut held) = (64 << 30, 64 << 20, [0; 8]);
        for _ in 0..1000 {
            let available = total - held.iter().sum::<u64>();
            for own in &mut held {
                *own += if *own + step <= allowance(available, *own) { step } else { 0 };
            }
        }
        let available = total - held.iter().sum::<u64>();
        assert!(held[0] > total / 10 && available > total / 10, "{held:?}");
        assert!(!is_short(available, held[0]) && is_short(available / 2, held[0]));
    }
}
