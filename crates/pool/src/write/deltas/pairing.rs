//! Finding each tensor's counterpart among others, by length, type and sample.
//!
//! Names are not used. The same tensor has another in each wrapper (`module.`, `_orig_mod.`) and
//! container, and in an optimizer's state it has none.

use std::collections::HashMap;

use tender_codec::worth::{CLEAR_COST, SAME_PLACE_BONUS};

use super::catalogue::ListedTensor;

/// Tensors mostly come in the same order, so once the comparisons run out a search looks only this far.
const NEARBY: usize = 64;
const COMPARISONS_MIN: usize = 1 << 20;
const COMPARISONS_EACH: usize = 256;

#[derive(Debug, Clone, Copy)]
pub(super) struct Pair {
    /// The counterpart's index among the other tensors.
    pub(super) other: usize,
    /// See [`tender_codec::TensorSample::cost_against`].
    pub(super) cost: f32,
}

/// For each tensor, the cheapest of the others that `allowed` accepts. Both lists are in catalogue order.
pub(super) fn pair(
    tensors: &[ListedTensor],
    others: &[ListedTensor],
    allowed: impl Fn(&ListedTensor, &ListedTensor) -> bool,
) -> Vec<Option<Pair>> {
    // By count of elements: the others, and where the next search starts.
    let mut rivals = HashMap::<u64, (Vec<usize>, usize)>::new();
    others
        .iter()
        .enumerate()
        .for_each(|(index, other)| rivals.entry(other.count()).or_default().0.push(index));
    let mut comparisons = COMPARISONS_MIN + COMPARISONS_EACH * tensors.len();
    let search = |tensor: &ListedTensor| {
        let (rivals, next) = rivals.get_mut(&tensor.count())?;
        let same_place =
            rivals.binary_search_by(|&rival| others[rival].position().cmp(&tensor.position())).ok();
        let first = same_place.unwrap_or(*next);
        let mut best: Option<(f32, usize, Pair)> = None;
        for place in (first..)
            .take(rivals.len().min(comparisons.max(NEARBY)))
            .map(|place| place % rivals.len())
        {
            comparisons = comparisons.saturating_sub(1);
            let other = &others[rivals[place]];
            let cost = allowed(tensor, other).then(|| tensor.sample.cost_against(&other.sample));
            let Some(cost) = cost.flatten() else { continue };
            let score = if same_place == Some(place) { cost - SAME_PLACE_BONUS } else { cost };
            if best.is_none_or(|(best, ..)| score < best) {
                best = Some((score, place, Pair { other: rivals[place], cost }));
            }
            if score <= CLEAR_COST {
                break;
            }
        }
        best.inspect(|(_, place, _)| *next = place + 1).map(|(.., pair)| pair)
    };
    tensors.iter().map(search).collect()
}
