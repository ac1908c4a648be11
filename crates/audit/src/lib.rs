//! Surveying storage that is no pool. Nothing here changes what it looks at.
//!
//! `source` lists each place into one [`Tree`], `tiers` prices it, and `sort` divides it into
//! [`FileGroup`]s: checkpoints, models, datasets and caches. From that [`Survey`] come the [`Totals`],
//! the [`Findings`], and the [`Estimate`] of what a pool would hold.

mod estimate;
mod findings;
mod invoice;
mod reach;
mod saved;
mod sort;
mod source;
mod tiers;
mod totals;
mod tree;

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
pub use estimate::Estimate;
pub use findings::{Declined, Finding, FindingEntry, Findings, Rules, SETTLED, Waste};
pub use invoice::{Charged, Invoice, Meter};
use jiff::Timestamp;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use reach::Allowance;
pub use sort::{Checkpoint, FileGroup, FileKind, What};
pub use source::{AuditedSource, DateOrder, GivenSource, Hints, SourceKind};
use tender_cost::{Book, Price};
use tender_layouts::Layouts;
use tender_policy::show_bytes;
pub use tiers::PricedClass;
pub use totals::{AGES, Sum, Totals};
pub use tree::{FileId, FolderId, Tree, TreeFile};

/// The fewest threads that an audit uses. Most of them wait for a disk or a bucket.
const THREADS_MIN: usize = 16;

pub struct Options {
    pub layouts: Layouts,
    pub book: Book,
    pub hints: Hints,
    /// Folders that are accounted for elsewhere, each with its source's root and ending in `/`.
    pub left_out: Vec<Vec<u8>>,
    /// Prices by storage class, to use in place of the list prices.
    pub class_prices: Vec<(String, Price)>,
    /// The most bytes to read from files, for headers and samples.
    pub read_bytes: u64,
    /// Whether to read an object even if that moves it to a more expensive tier.
    pub may_warm: bool,
    pub now: Timestamp,
}

pub struct Survey {
    pub tree: Tree,
    pub sources: Vec<AuditedSource>,
    pub tiers: Vec<PricedClass>,
    /// The items, with each current file in exactly one. Models and datasets come first, oldest
    /// first, and then each run: its lineages in the order of their steps, and its output.
    pub items: Vec<FileGroup>,
    /// The files that hold secret keys, and so belong to nothing that is adopted.
    pub secrets: BTreeSet<FileId>,
    /// Notes on what could not be seen.
    pub notes: Vec<String>,
    /// The note that the files take much less room than their sizes, which qualifies the total.
    pub holes: Option<String>,
    /// Notes on what has no price, or an assumed one.
    pub price_notes: Vec<String>,
    pub now: Timestamp,
    book: Book,
    /// The kind of each file.
    kinds: Vec<FileKind>,
    allowance: Allowance,
    may_warm: bool,
    has_left_traces: AtomicBool,
    threads: ThreadPool,
}

impl Survey {
    /// Lists, prices and sorts the sources. `advance` is told of the bytes as they are listed.
    pub fn of(
        places: Vec<GivenSource>,
        options: &Options,
        advance: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = ThreadPoolBuilder::new().num_threads(cores.max(THREADS_MIN)).build()?;
        let (mut builder, mut notes, mut sources) =
            (tree::Builder::default(), Vec::new(), Vec::new());
        for place in places {
            let mut intake = source::Intake {
                builder: &mut builder,
                notes: &mut notes,
                hints: options.hints,
                advance,
            };
            let source = threads.install(|| AuditedSource::read(place, &sources, &mut intake))?;
            sources.push(source);
        }
        builder.leave_out(&options.left_out);
        let (tree, repeats) = threads.install(|| builder.finish())?;
        notes.extend(
            (repeats > 0)
                .then(|| format!("some rows ({repeats}) have the path of another row, and only the newest of each is counted")),
        );
        let holes = holes_in(&tree);
        notes.extend(holes.clone());
        let (tiers, price_notes) = tiers::of(&tree, &sources, options)?;
        let (items, kinds, allowance) = (Vec::new(), Vec::new(), Allowance::of(options.read_bytes));
        let mut survey = Self {
            tree,
            sources,
            tiers,
            items,
            secrets: BTreeSet::new(),
            notes,
            holes,
            price_notes,
            now: options.now,
            book: options.book.clone(),
            kinds,
            allowance,
            may_warm: options.may_warm,
            has_left_traces: AtomicBool::new(false),
            threads,
        };
        let headers = survey.allowance.share(0.75);
        let holds_keys =
            |id: &FileId| survey.tree.secrecy(*id).holds_keys(|| survey.open(*id, &headers));
        let files = (0..survey.tree.files.len() as FileId).into_par_iter();
        survey.secrets = survey.threads.install(|| files.filter(holds_keys).collect());
        (survey.items, survey.kinds) =
            survey.threads.install(|| sort::sort(&survey, &options.layouts, &headers));
        survey.notes.extend(headers.ran_out().then(|| {
            "the cap on reading was reached, so some checkpoints are unknown; raise --read".into()
        }));
        Ok(survey)
    }

    /// The bytes read from files so far.
    pub fn bytes_read(&self) -> u64 {
        self.allowance.spent()
    }
}

/// A note, if the files take much less room than their sizes say.
fn holes_in(tree: &Tree) -> Option<String> {
    let ids = (0..tree.files.len() as FileId).filter(|&id| !tree.file(id).is_repeat());
    let add = |(sizes, taken): (u64, u64), id| {
        (sizes.saturating_add(tree.file(id).size), taken + tree.held(id))
    };
    let (sizes, taken) = ids.fold((0, 0), add);
    (taken < sizes - sizes / 10).then(|| {
        format!(
            "the files' sizes sum to {}, and they take {} on disk, which is what is counted; they are sparse, compressed, or released to another tier",
            show_bytes(sizes),
            show_bytes(taken)
        )
    })
}

#[cfg(test)]
mod tests;
