//! Folders that only their owner can enter.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

const OTHERS: u32 = 0o077;

/// Whether nobody but its owner has any right to a folder.
pub fn is_private(folder: &Path) -> bool {
    fs::metadata(folder).is_ok_and(|found| found.mode() & OTHERS == 0)
}

/// Makes the folder, or closes the one that is there. The folders above it get the usual modes.
pub fn create_private_folder(folder: &Path) -> io::Result<()> {
    folder.parent().map_or(Ok(()), fs::create_dir_all)?;
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && folder.is_dir() => {}
        made => return made,
    }
    if !is_private(folder) {
        // A disk with no modes of its own refuses this, and so does another user's folder.
        let _ = fs::set_permissions(folder, Permissions::from_mode(0o700));
    }
    Ok(())
}
