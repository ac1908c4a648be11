//! Which tensors differ between two checkpoints.

use std::collections::HashMap;

use tender_codec::Hash;
use tender_pool::{Progress, Result};

use crate::weight::Side;
use crate::{Weight, Weights};

/// A tensor that one of two checkpoints lacks, or that has other bytes, another type or another
/// shape.
pub struct TensorChange<'a> {
    pub name: &'a str,
    pub sides: [Option<&'a Weight>; 2],
}

/// Compares two checkpoints' tensors. Where the chunks' hashes settle it, no tensor is fetched.
/// That is so for all but small tensors, unless the two are saved in different ways.
pub fn compare<'a>(
    old: &'a Weights,
    new: &'a Weights,
    progress: &Progress,
) -> Result<Vec<TensorChange<'a>>> {
    let mut before =
        HashMap::<_, _>::from_iter(old.tensors.iter().map(|weight| (weight.name.as_str(), weight)));
    let (mut all, mut unsettled) = (Vec::new(), [Vec::new(), Vec::new()]);
    for after in &new.tensors {
        let own = before.remove(after.name.as_str());
        let alike = own.filter(|own| (own.dtype, &own.shape) == (after.dtype, &after.shape));
        let differs = alike.map_or(Some(true), |own| differs_by_hashes(own, after));
        if differs.is_none() {
            unsettled[0].extend(own);
            unsettled[1].push(after);
        }
        all.push((TensorChange { name: &after.name, sides: [own, Some(after)] }, differs));
    }
    progress.start(
        unsettled.iter().flatten().map(|weight| weight.bytes()).fold(0, u64::saturating_add),
    );
    let (ours, theirs) =
        (digests(old, &unsettled[0], progress)?, digests(new, &unsettled[1], progress)?);
    let mut read = ours.into_iter().zip(theirs).map(|(a, b)| a != b);
    let changed =
        all.into_iter().filter(|(_, differs)| differs.or_else(|| read.next()) == Some(true));
    let removed = old.tensors.iter().filter(|weight| before.contains_key(weight.name.as_str()));
    let removed =
        removed.map(|weight| TensorChange { name: &weight.name, sides: [Some(weight), None] });
    Ok(changed.map(|(change, _)| change).chain(removed).collect())
}

/// Whether two tensors differ, by their chunks' hashes. `None` unless both are cut alike into parts
/// that are whole chunks.
fn differs_by_hashes(old: &Weight, new: &Weight) -> Option<bool> {
    fn cut(weight: &Weight) -> Option<Vec<(&[Side], Vec<Hash>)>> {
        let parts = weight.parts.iter().map(|part| {
            let span = part.span(weight.dtype.bytes);
            let is_dense = span.end - span.start == part.elements() * weight.dtype.bytes;
            Some((&part.sides[..], part.file.stored.hashes_of(&span).filter(|_| is_dense)?))
        });
        parts.collect()
    }
    let (old, new) = (cut(old)?, cut(new)?);
    let is_alike = old.len() == new.len()
        && old.iter().zip(&new).all(|(a, b)| a.0 == b.0 && a.1.len() == b.1.len());
    is_alike.then(|| old != new)
}

fn digests(
    weights: &Weights,
    tensors: &[&Weight],
    progress: &Progress,
) -> Result<Vec<blake3::Hash>> {
    let (mut digests, mut hasher) = (Vec::new(), blake3::Hasher::new());
    weights.stream(tensors, progress, |at, bytes| {
        if at > digests.len() {
            digests.push(std::mem::take(&mut hasher).finalize());
        }
        hasher.update(bytes);
        Ok(())
    })?;
    digests.extend(tensors.last().map(|_| hasher.finalize()));
    Ok(digests)
}
