//! What journal entries say about shelves, versions and runs. The field names are the format.

mod runs;
mod shelves;
mod versions;

pub use runs::*;
pub use shelves::*;
pub use versions::*;
