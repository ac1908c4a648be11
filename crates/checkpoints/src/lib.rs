//! Checkpoints on a disk and in the pool, read for the crates that decide what they mean.
//!
//! `scan` finds them in a folder and `listing` shows one to its layout. `stored` turns a run's
//! versions into the history that `tender-saves` judges. Nothing here writes to the pool.

mod adapter;
mod describe;
mod listing;
mod naming;
mod node_files;
mod output_choice;
mod outputs;
mod pointers;
mod records;
mod scan;
pub mod signposts;
mod site;
mod stored;
mod writers;

pub use adapter::{adapter_in, base_of};
pub use describe::{Described, describe, role_of};
pub use listing::{Belief, FileShape, ListedFile, Listing, nanos_of, opener};
pub use naming::{Naming, series_label};
pub use node_files::{
    LooseFiles, OTHER_NODES, has_its_checkpoint, has_nodes_own_copies, loose_folder_of,
    node_files_of, run_of_node_files,
};
pub use output_choice::OutputChoice;
pub use outputs::Outputs;
pub use pointers::Pointers;
pub use records::{candidate_of, numbering_record, record_of};
pub use scan::{Candidates, Scanner};
pub use site::{Claim, KEEPER_MARK, Site};
pub use stored::{Kept, Stored, adopting_run, began_afresh, era_of};
pub use writers::{is_anyone_writing, numbered_entries, written_by};
