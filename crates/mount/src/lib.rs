//! Showing a version as a folder: by FUSE where that works, and otherwise as ordinary files.

mod files;
mod mount;
mod nodes;
mod on_demand;
mod overlay;
mod session;
mod stage;
mod table;

pub use mount::{Guest, Mount, MountPoint, Occupant};
pub use on_demand::{OnDemand, StandIn, clear_dead_links};
pub use session::{try_fuse, unmount_all_and};
pub use stage::{Staged, stage};
pub use table::MountTable;
