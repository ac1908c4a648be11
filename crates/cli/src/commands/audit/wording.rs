//! What an audit's kinds and findings are called, and what to do about each.

use tender_audit::{FileKind, Waste, What};

pub(super) const EXPORTED: [Waste; 4] =
    [Waste::Torn, Waste::OldCheckpoints, Waste::OldOptimizer, Waste::Caches];

pub(super) struct Wording {
    /// The finding's key in JSON, and for `--export-only`.
    pub(super) key: &'static str,
    pub(super) title: &'static str,
    pub(super) effort: &'static str,
    pub(super) remedy: &'static str,
}

pub(super) fn of(waste: Waste) -> Wording {
    const DELETE: &str = "Delete the paths that --export lists.";
    const EXPIRE: &str = "Apply the rules that --lifecycle writes.";
    let (key, title, effort, remedy) = match waste {
        Waste::Torn => ("torn", "Torn saves, which never finished", "minutes", DELETE),
        Waste::OldCheckpoints => {
            ("old_checkpoints", "Checkpoints beyond the keep rule", "minutes", DELETE)
        }
        Waste::OldOptimizer => (
            "old_optimizer",
            "Old optimizer state",
            "minutes",
            "Delete the paths that --export lists. Where it shares files with the weights, `tender adopt` the run and give it a keep_optimizer rule.",
        ),
        Waste::Caches => ("caches", "Caches that can be made again", "minutes", DELETE),
        Waste::HubCaches => (
            "hub_caches",
            "Hub caches",
            "hours",
            "Delete those that no job needs, with --export FILE --export-only hub_caches. `tender put hf://ORG/REPO` keeps one copy for a team.",
        ),
        Waste::Duplicates => (
            "duplicates",
            "Duplicate models and datasets",
            "hours",
            "Point their users at the copy that stays, then delete with --confirm --export FILE --export-only duplicates.",
        ),
        Waste::Artifacts => (
            "artifact_sprawl",
            "Old evaluation output and logs",
            "minutes",
            "Delete what nobody will look at again, with --export FILE --export-only artifact_sprawl. In a pool, a rule with expire does it.",
        ),
        Waste::Noncurrent => {
            ("noncurrent_versions", "Old versions that the bucket keeps", "minutes", EXPIRE)
        }
        Waste::SoftDeleted => (
            "soft_deleted",
            "Soft-deleted objects",
            "minutes",
            "Shorten the bucket's soft delete, or save checkpoints to a bucket that has none.",
        ),
        Waste::Unfinished => ("unfinished_uploads", "Unfinished uploads", "minutes", EXPIRE),
        Waste::SmallObjects => (
            "small_objects",
            "Small objects in a class with a minimum size",
            "hours",
            "Pack them into larger objects, as `tender put` does.",
        ),
        Waste::Cold => (
            "cold_data",
            "Cold data on a fast tier",
            "hours",
            "Move the files that --export-cold lists, unless someone is about to read them: each read there has a fee.",
        ),
    };
    Wording { key, title, effort, remedy }
}

pub(super) fn deletable(text: &str) -> Result<Waste, String> {
    let all = EXPORTED.into_iter().chain([Waste::HubCaches, Waste::Duplicates, Waste::Artifacts]);
    let key = text.trim().to_lowercase().replace('-', "_");
    let found = all.clone().find(|waste| of(*waste).key == key);
    found.ok_or_else(|| {
        format!("write one of {}", Vec::from_iter(all.map(|waste| of(waste).key)).join(", "))
    })
}

/// A file kind's key in JSON, and its label.
pub(super) fn of_kind(kind: FileKind) -> (&'static str, &'static str) {
    match kind {
        FileKind::Dataset => ("dataset", "datasets"),
        FileKind::Derived => ("derived", "derived copies"),
        FileKind::Weights => ("checkpoint_weights", "checkpoints: weights"),
        FileKind::Optimizer => ("checkpoint_optimizer", "checkpoints: optimizer"),
        FileKind::Checkpoint => ("checkpoint_other", "checkpoints: unsplit or other"),
        FileKind::Model => ("model", "models"),
        FileKind::HubCache => ("hub_cache", "Hub caches"),
        FileKind::Cache => ("cache", "other caches"),
        FileKind::Logs => ("logs", "logs"),
        FileKind::Artifact => ("artifact", "evaluation output and samples"),
        FileKind::Pool => ("pool", "Tender pools"),
        FileKind::Other => ("other", "other"),
        FileKind::Noncurrent => ("noncurrent_versions", "noncurrent versions"),
        FileKind::SoftDeleted => ("soft_deleted", "soft-deleted objects"),
        FileKind::Unfinished => ("unfinished_uploads", "unfinished uploads"),
    }
}

/// The JSON key of an item's kind. `None` for what is listed as a run or a checkpoint.
pub(super) fn of_item(what: &What) -> Option<&'static str> {
    let kind = match what {
        What::Checkpoint(_) | What::Output => return None,
        What::Model => FileKind::Model,
        What::Dataset => FileKind::Dataset,
        What::Derived => FileKind::Derived,
        What::Artifacts => FileKind::Artifact,
        What::HubCache => FileKind::HubCache,
        What::Cache(_) => FileKind::Cache,
        What::Pool => FileKind::Pool,
        What::Other => FileKind::Other,
    };
    Some(of_kind(kind).0)
}
