//! TensorFlow's checkpoints: `ckpt-5.index`, and the `ckpt-5.data-00000-of-00002` files that it indexes.

use crate::evidence::{Judged, torn};
use crate::names::shard_in;
use crate::{Candidate, Evidence, Form};

/// What a checkpoint's path has in place of its files' extensions.
const ANY_EXTENSION: &str = ".*";

/// The start of a file's path that the rest of its checkpoint shares.
pub(crate) fn prefix_of(path: &str) -> Option<&str> {
    let (prefix, extension) = path.rsplit_once('.')?;
    let is_data = extension.starts_with("data-") && shard_in(extension).is_some();
    (is_data || ["index", "meta"].contains(&extension)).then_some(prefix)
}

pub(crate) fn candidate_at(prefix: &str) -> Candidate {
    Candidate { path: format!("{prefix}{ANY_EXTENSION}"), form: Form::Files }
}

/// The prefix in a checkpoint's path or name, if it is TensorFlow's.
pub(crate) fn prefix_in(pattern: &str) -> Option<&str> {
    pattern.strip_suffix(ANY_EXTENSION)
}

/// Requires the `.index` file, which TensorFlow writes last.
pub(crate) fn need_index(evidence: &Evidence<'_>) -> Judged<()> {
    let has_data = evidence.has(|path| shard_in(path).is_some());
    if has_data && !evidence.has(|path| path.ends_with(".index")) {
        return torn("it has no .index file");
    }
    Ok(())
}
