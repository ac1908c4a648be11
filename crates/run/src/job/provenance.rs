//! The git commit that a run came from.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::{Command, Stdio};

fn git(arguments: &[&OsStr]) -> Option<String> {
    let mut git = Command::new("git");
    let output =
        git.arg("--no-optional-locks").args(arguments).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

/// The commit of the repository that holds the current folder.
pub(crate) fn git_commit() -> Option<String> {
    git(&["rev-parse", "--verify", "--quiet", "HEAD"].map(OsStr::new))
}

/// Whether a tracked file has changed, or the command names a file that was never added. Other
/// new files do not count, since a job's own output is among them.
pub(crate) fn is_dirty(command: &[OsString]) -> Option<bool> {
    const FILES_MAX: usize = 8;
    let changed = git(&["status", "--porcelain", "--untracked-files=no"].map(OsStr::new))?;
    let is_new = |file: &OsString| {
        let asked = ["--literal-pathspecs", "ls-files", "--others", "--exclude-standard", "--"]
            .map(OsStr::new);
        git(&[&asked[..], &[file]].concat()).is_some_and(|listed| !listed.is_empty())
    };
    let files = command.iter().filter(|word| Path::new(word).is_file());
    Some(!changed.is_empty() || files.take(FILES_MAX).any(is_new))
}
