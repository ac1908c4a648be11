//! What is waste, and what removing or moving it would save.
//!
//! Findings claim files in turn, the surest first, so no byte is counted twice.

mod artifacts;
mod checkpoints;
mod claims;
mod cold;
mod duplicates;
mod export;
mod likeness;
mod small;
mod spared;
mod unseen;

use anyhow::Result;
use claims::Claims;
pub use cold::Declined;
use jiff::SignedDuration;
pub use spared::SETTLED;
use tender_cost::{Money, Price};
use tender_policy::Keep;

use crate::{FileId, Sum, Survey, What};

pub struct Rules {
    pub keep: Keep,
    pub keep_optimizer: Keep,
    /// Whether a checkpoint may be deleted even if its run, which may name it as the best, cannot
    /// be read.
    pub ignore_best: bool,
    pub keep_artifacts: SignedDuration,
    pub cold_after: SignedDuration,
    /// The price of the tier that cold data would move to, in place of the provider's next class.
    pub cold_price: Option<Price>,
    /// A move that takes longer to repay its fees is declined.
    pub pay_back_within: SignedDuration,
    /// How long deleted objects are kept, for a source that does not list them.
    pub soft_delete: Option<SignedDuration>,
    /// Whether suspected duplicates are read in full.
    pub confirm: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Waste {
    Torn,
    OldCheckpoints,
    OldOptimizer,
    Caches,
    HubCaches,
    Duplicates,
    Artifacts,
    Noncurrent,
    SoftDeleted,
    Unfinished,
    SmallObjects,
    Cold,
}

/// One checkpoint, copy or folder of a finding.
#[derive(Debug, Default)]
pub struct FindingEntry {
    pub path: Vec<u8>,
    /// What would be freed or moved, and what that would save.
    pub sum: Sum,
    /// Paid once, to get the saving.
    pub fees: Money,
    pub reason: String,
    /// Whether the entry is inferred or suspected, rather than seen.
    pub is_estimated: bool,
    /// The path of the copy that is kept instead.
    pub copy_of: Option<Vec<u8>>,
    /// The files to delete. Empty unless deleting is the whole fix, and is safe now.
    pub to_delete: Vec<FileId>,
}

#[derive(Debug)]
pub struct Finding {
    pub waste: Waste,
    pub sum: Sum,
    pub fees: Money,
    /// The finding's entries, most expensive first.
    pub entries: Vec<FindingEntry>,
}

#[derive(Debug, Default)]
pub struct Findings {
    /// The findings, most expensive first.
    pub found: Vec<Finding>,
    /// The moves that would not pay, largest first.
    pub declined: Vec<Declined>,
    /// What a rule would delete, and may not be safe to. No saving counts it.
    pub unsure: Vec<FindingEntry>,
    /// The cold files.
    to_move: Vec<std::ops::Range<FileId>>,
    /// By tier, what soft delete is inferred to hold.
    pub unlisted: Vec<(usize, Sum)>,
    pub notes: Vec<String>,
    by_source: std::collections::BTreeMap<usize, Money>,
}

impl Findings {
    /// The monthly saving in one source.
    pub fn saving_in(&self, source: usize) -> Money {
        self.by_source.get(&source).copied().unwrap_or_default()
    }

    pub fn sum(&self) -> Sum {
        self.found.iter().map(|finding| finding.sum).sum()
    }
}

impl Survey {
    pub fn findings(&self, rules: &Rules) -> Result<Findings> {
        self.threads.install(|| {
            let mut claims = Claims::new(self, rules);
            claims.claim_checkpoints();
            for item in &self.items {
                let (waste, reason) = match item.what {
                    What::Cache(maker) => (Waste::Caches, format!("{maker} makes it again")),
                    What::HubCache => (
                        Waste::HubCaches,
                        "it can be downloaded again, while the Hub has it".into(),
                    ),
                    _ => continue,
                };
                if !item.is_linked(&self.tree) {
                    let entry = claims.delete(item.path(&self.tree), &item.files, reason);
                    claims.add(waste, entry);
                }
            }
            claims.claim_duplicates();
            claims.claim_unseen();
            claims.claim_artifacts();
            claims.claim_small();
            claims.claim_cold()?;
            Ok(claims.finish())
        })
    }
}
