//! The pool: a journal, and the packs, tables and manifests that it names.
//!
//! `docs/reference/format.md` describes what is stored. Four rules keep it safe without a lock:
//!
//! 1. An entry is written only by someone who has folded all before it and checked its
//!    preconditions against exactly that state (`journal::preconditions`).
//! 2. An object is durable before an entry names it. It can be named only while its lease is open,
//!    and never again once dropped.
//! 3. A key is never used twice, and an object is deleted only when rule 2 says that nothing can
//!    name it any more.
//! 4. No byte reaches a caller before it matches its hash.
//!
//! This crate knows no price and no framework.

mod buckets;
mod cache;
mod chunk_set;
mod clock;
mod commands;
mod diff;
mod error;
mod examine;
mod feed;
mod freed;
mod hub_ids;
mod ids;
mod journal;
mod lease;
mod local;
mod manifest;
mod meta;
mod meter;
mod metering;
mod names;
mod notes;
mod opening;
mod options;
mod parity;
mod pool;
mod probe;
mod progress;
mod read;
mod reclaim;
mod suspects;
mod table;
mod table_cache;
#[cfg(feature = "testing")]
pub mod testing;
mod thaw;
mod tiers;
mod transfer;
mod verify;
mod versions;
mod want;
mod words;
mod write;

pub use buckets::{Buckets, first_entry_key};
pub use cache::{CachingReader, ChunkRequest, Traffic};
pub use chunk_set::{ChunkSet, Ordinals};
pub use diff::{Change, Difference};
pub use error::{DamagedFile, Error, PathContext, Precondition, Result};
pub use feed::{Feed, FeedFile, Feeds, Frames, TreeNode, Warmed, ZoneReply};
pub use freed::Freed;
pub use ids::{LeaseId, ObjectId, ShelfId};
pub use journal::records::*;
pub use journal::{
    Entry as JournalEntry, Held, History, JobInput, Metric, OUTPUT, Op, OpenLease, Renaming, Run,
    State, TIDY, metrics_hint, ranked, was_removed_as,
};
pub use lease::Lease;
pub use local::{
    CachedFolder, FolderSource, Links, LocalFile, ON_DEMAND_INODES, ON_DEMAND_MARK, Occupied,
    PartialCopy, Restore, Restored, STAGED_MARK, Scratch, Stamp, free_bytes, on_demand_target,
    remove_tree,
};
pub use manifest::{Content, Entry, FileContent, Mtime, Role, is_below, path_order, show_path};
pub use meter::Used;
pub use names::{Name, Ref, Selector, check_tag};
pub use options::{Environment, Limits, Options, System};
pub use pool::{Pool, Reader};
pub use probe::{PROBES, prove_put_if_absent};
pub use progress::Progress;
pub use read::StoredFile;
pub use reclaim::{PackUse, Protected, Rework, Route, TierSurvey};
pub use tender_codec::NonFinite;
pub use thaw::{ArchiveSearch, Archived};
pub use transfer::default_memory_bytes;
pub use verify::{DamagedVersion, Verification};
pub use versions::Agreement;
pub use words::first_few;
pub use write::{
    Deltas, Draft, Outlook, Part, Parts, Reduction, Rehearsal, RemoteSource, Source, SourceEntry,
    SourceEntryKind, SourceFile,
};
