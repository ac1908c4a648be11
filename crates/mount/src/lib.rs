//! Showing a version as a folder: by FUSE where that works, and otherwise as ordinary files.

mod files;
mod mount;
mod nodes;
mod overlay;
mod stage;
mod table;

pub use mount::{Guest, Mount, Occupant, Site, try_fuse, unmount_all_and};
pub use stage::{Staged, stage};
