//! Which files are open for writing, as `/proc` tells it. Without `/proc`, no file counts as open.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The entries of a folder that are named by a number, as processes and descriptors are.
pub fn numbered_entries(folder: impl AsRef<Path>) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Whether any process that this user may look into has one of these files open or mapped to write.
pub fn is_anyone_writing(root: &Path, inodes: &BTreeSet<u64>) -> bool {
    !written_by(numbered_entries("/proc"), &[root.into()]).is_disjoint(inodes)
}

/// The inodes of the files under `roots` that these processes have open or mapped to write.
pub fn written_by(processes: impl Iterator<Item = u32>, roots: &[PathBuf]) -> BTreeSet<u64> {
    let is_inside = |path: &Path| roots.iter().any(|root| path.starts_with(root));
    let mut inodes = BTreeSet::new();
    for id in processes {
        for descriptor in numbered_entries(format!("/proc/{id}/fd")) {
            let link = format!("/proc/{id}/fd/{descriptor}");
            // The link's own mode is the descriptor's. Only files under a root are touched, since a dead mount would hang.
            if fs::symlink_metadata(&link).is_ok_and(|link| link.mode() & 0o200 != 0)
                && fs::read_link(&link).is_ok_and(|target| is_inside(&target))
            {
                inodes.extend(fs::metadata(&link).map(|file| file.ino()));
            }
        }
        let maps = fs::read(format!("/proc/{id}/maps")).unwrap_or_default();
        let mapped = |line: &str| {
            let mut fields = line.splitn(6, ' ');
            fields.nth(1).filter(|access| access.contains('w') && access.ends_with('s'))?;
            let inode = fields.nth(2)?.parse::<u64>().ok();
            inode
                .filter(|_| fields.next().is_some_and(|path| is_inside(path.trim_start().as_ref())))
        };
        inodes.extend(String::from_utf8_lossy(&maps).lines().filter_map(mapped));
    }
    inodes
}
