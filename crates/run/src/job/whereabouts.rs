//! Whether a job runs beside Tender, as the same user and with the same mounts, or somewhere else,
//! such as in a container.
//!
//! A link to one of Tender's mounts is broken anywhere else, and many trainers take a broken link
//! for an absent file and go on without it. A command does not show what it will start. So Tender
//! looks at the job while it saves, and the checkpoint records what was seen for the next launch.
//! [`crate::resume::link_guard`] covers a job that has changed since.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tender_codec::Hash;

use super::processes::{Process, descendants, name_of, user_of};
use super::witness::is_witness;

pub(crate) const CONTAINER_CLIENTS: [&str; 3] = ["docker", "podman", "nerdctl"];
const REMOTE_CLIENTS: [&str; 6] = ["sbatch", "srun", "ssh", "kubectl", "qsub", "bsub"];
/// A look reads all of `/proc`, so looks are this far apart unless a save needs one.
const LOOK_EVERY: Duration = Duration::from_secs(10);

/// Whether a program starts work outside its own process tree.
fn starts_work_elsewhere(program: &str) -> bool {
    CONTAINER_CLIENTS.contains(&program) || REMOTE_CLIENTS.contains(&program)
}

/// What has been seen of the job's processes while it saved.
pub(crate) struct Whereabouts {
    has_saved_here: bool,
    has_gone_elsewhere: bool,
    last_look: Instant,
    /// What the job had written at the last two looks between saves, the older first.
    written_before: [u64; 2],
}

impl Default for Whereabouts {
    fn default() -> Self {
        let (has_saved_here, has_gone_elsewhere, written_before) = Default::default();
        Self { has_saved_here, has_gone_elsewhere, last_look: Instant::now(), written_before }
    }
}

impl Whereabouts {
    /// Notes how much the job has written so far. Call it often. What the job writes long before a
    /// save, such as a download, is no sign of who saves.
    pub(crate) fn look_between_saves(&mut self) {
        if !self.has_saved_here && self.last_look.elapsed() >= LOOK_EVERY {
            self.written_before = [self.written_before[1], bytes_written(&job())];
            self.last_look = Instant::now();
        }
    }

    /// Looks at where the job runs. Call it while a save of at least `bytes` is on the disk.
    /// `is_saver_seen` tells whether one of Tender's descendants is known to be saving.
    pub(crate) fn look(&mut self, bytes: u64, is_saver_seen: impl FnOnce() -> bool) {
        if self.has_gone_elsewhere || self.has_saved_here && self.last_look.elapsed() < LOOK_EVERY {
            return;
        }
        let job = job();
        self.has_gone_elsewhere = job.iter().copied().any(is_elsewhere);
        // A container that a daemon has started is no descendant, so the bytes are written by none
        // of these processes.
        let written = bytes_written(&job).saturating_sub(self.written_before[0]);
        self.has_saved_here |= !job.is_empty() && (written >= bytes || is_saver_seen());
        self.last_look = Instant::now();
    }

    pub(crate) fn is_here(&self) -> bool {
        self.has_saved_here && !self.has_gone_elsewhere
    }

    pub(crate) fn is_elsewhere(&self) -> bool {
        self.has_gone_elsewhere
    }
}

/// The ids of the job's processes.
pub(crate) fn job() -> Vec<u32> {
    descendants().into_iter().map(|process| process.id).filter(|&id| !is_witness(id)).collect()
}

/// A process's mount namespace and effective user.
fn view_of(process: &str) -> Option<(PathBuf, u32)> {
    Some((fs::read_link(format!("/proc/{process}/ns/mnt")).ok()?, user_of(process)?))
}

fn is_elsewhere(id: u32) -> bool {
    // Another user's namespace cannot be read. Neither can that of a process which is exiting, and has no command line.
    let has_another_view = view_of(&id.to_string()) != view_of("self")
        && fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|line| !line.is_empty())
        && Process::of(id).is_some();
    starts_work_elsewhere(&name_of(id)) || has_another_view
}

/// The bytes written by these processes, and by their threads and children that have ended.
fn bytes_written(processes: &[u32]) -> u64 {
    let of_one = |id: &u32| {
        let counts = fs::read_to_string(format!("/proc/{id}/io")).ok()?;
        counts.lines().find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok())
    };
    processes.iter().filter_map(of_one).sum()
}

/// An id that is equal for processes that can use each other's FUSE mounts: those of one user, in
/// one machine's one mount namespace.
pub(crate) fn mount_view() -> u64 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let (namespace, user) = view_of("self").unwrap_or_default();
    let user = user.to_string();
    let parts = [&boot, namespace.as_os_str().as_bytes(), user.as_bytes()];
    u64::from_le_bytes(Hash::of_parts(&parts).prefix())
}

/// The program that takes the job where Tender cannot see it, if the command starts with one.
pub(crate) fn remote_launcher(command: &[OsString]) -> Option<&str> {
    program_of(command).filter(|program| starts_work_elsewhere(program))
}

/// An id that is equal for commands that start the same program. It is a hash, since any word of a
/// command may be a secret.
pub(crate) fn program_id(command: &[OsString]) -> u32 {
    let program = program_of(command).unwrap_or_default();
    u32::from_le_bytes(Hash::of_parts(&[program.as_bytes()]).prefix())
}

/// The first program in a command that does not only start another.
fn program_of(command: &[OsString]) -> Option<&str> {
    const WRAPPERS: [&str; 9] =
        ["sudo", "env", "exec", "nice", "nohup", "time", "timeout", "sh", "bash"];
    let words =
        command.iter().filter_map(|argument| argument.to_str()).flat_map(str::split_whitespace);
    let is_option = |word: &&str| {
        word.contains('=') || word.starts_with(|c: char| c == '-' || c.is_ascii_digit())
    };
    let mut programs = words
        .filter(|word| !is_option(word))
        .filter_map(|word| Path::new(word).file_name()?.to_str());
    programs.find(|program| !WRAPPERS.contains(program))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_launcher_is_found_behind_wrappers() {
        for (command, expected) in [
            ("sudo|-E|/usr/bin/docker|run", Some("docker")),
            ("sh|-c|A=1 ssh host", Some("ssh")),
            ("python|ssh", None),
        ] {
            assert_eq!(
                remote_launcher(&Vec::from_iter(command.split('|').map(OsString::from))),
                expected
            );
        }
    }
}
