//! Adding tags and notes to a version.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tender_pool::{Pool, Ref, Selector, Version};

use crate::Usage;

pub fn tag(pool: &Pool, reference: &Ref, tag: &str) -> Result<Arc<Version>> {
    Ok(pool.tag(reference, tag.trim())?)
}

/// Removes a tag. A bare name loses it from whichever version has it; any other ref must have the
/// tag.
pub fn untag(pool: &Pool, reference: &Ref, tag: &str) -> Result<()> {
    if reference.selector == Selector::Newest {
        return Ok(pool.untag(&reference.name, tag)?);
    }
    let state = pool.state();
    let version = state.resolve(reference)?;
    ensure!(
        state.tags_of(&version).contains(&tag),
        "{reference} has no tag {tag:?}; `tender ls {}` shows its tags",
        version.name
    );
    Ok(pool.untag(&version.name, tag)?)
}

pub fn note(
    pool: &Pool,
    reference: &Ref,
    message: Option<&str>,
    metrics: &[(String, f64)],
) -> Result<Arc<Version>> {
    let note = pool
        .new_note(message, metrics)?
        .ok_or_else(|| Usage("a note needs a metric or a message".into()))?;
    let version = pool.note(reference, &note)?;
    if !pool.state().is_live(&version) {
        pool.warn(&format!(
            "{version} is in the trash; `tender undelete {version}` brings it back"
        ));
    }
    Ok(version)
}
