//! What a job's writes mean. The crate has no I/O and no clock, so a simulation can drive it.
//!
//! A *piece* is a checkpoint, or another file in the output folder that may hold state. A *save* is
//! the pieces that a job wrote together. A *strand* is a line of checkpoints of which each
//! supersedes the one before.
//!
//! While a job runs, [`Tracker`] is shown each piece that changes. It says when to take hold of
//! one, and when the pieces that are held make a save. Afterwards [`History`] is given what was
//! stored, and says what a resume restores and what a rule may count together.
//!
//! Three things hold throughout:
//! 1. A save that was cut short is never a place to resume from.
//! 2. Nothing supersedes anything without evidence.
//! 3. What is learnt about a job is recorded with its checkpoints, so pruning some changes nothing
//!    about the rest.

mod loose;
mod numbering;
mod stored;
mod top_k;
mod watch;

pub use loose::{LooseCopy, SaveTimeline, UsualLooseFiles, WriteSpan};
pub use numbering::{Numbering, goes_back, is_next_launch, series_of, shape_of};
pub use stored::history::History;
pub use stored::member::{Binding, Member};
pub use stored::output::{StoredOutput, outputs_to_undo};
pub use stored::resume::{Resume, Skip, has_optimizer};
pub use stored::rules::Vote;
pub use top_k::{TopK, scored_series};
pub use watch::grouper::{Grouper, Piece};
pub use watch::job::{Ending, JobActivity, LONG_QUIET, QUIET};
pub use watch::patience::{Habit, cut_off, has_outlived, has_shrunk, patience};
pub use watch::pieces::{Again, Disk, JudgedBy};
pub use watch::save::{Ended, SaveEnd};
pub use watch::sighting::{SeenFile, Sighting};
pub use watch::tracker::{PieceState, Tracker};
