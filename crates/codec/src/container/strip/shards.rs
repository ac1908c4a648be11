//! A PyTorch distributed checkpoint: its index loses the optimizer's items, and its shards close up.

use std::collections::{BTreeMap, BTreeSet};

use super::{Recipe, Splice};
use crate::pickle::{Editable, Id};

/// Parts of an item's name that only an optimizer's state has.
const TELLING: [&str; 4] = [GROUPS, "exp_avg", "exp_avg_sq", "momentum_buffer"];
/// What PyTorch's optimizers keep for each parameter.
const SLOTS: [&str; 11] = [
    "step",
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "exp_inf",
    "momentum_buffer",
    "square_avg",
    "acc_delta",
    "row_var",
    "col_var",
    "variance",
];
const GROUPS: &str = "param_groups";
const NAME_BYTES_MAX: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub struct StrippedIndex {
    /// The new `.metadata`.
    pub index: Vec<u8>,
    /// Each shard that the old index named, with its pieces. A shard with none is dropped.
    pub shards: BTreeMap<String, Vec<Splice>>,
    pub dropped_items: usize,
}

impl StrippedIndex {
    /// Strips an index of optimizer state. `None` if it is not an index that Tender can read.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let mut index = Editable::parse(bytes)?;
        let table = |name| index.attribute(index.root(), name);
        let (items, places, plans) =
            (table("state_dict_metadata")?, table("storage_data")?, table("planner_data"));
        let name_of = |id: Id| index.text(id).filter(|name| name.len() <= NAME_BYTES_MAX);
        let names =
            index.pairs(items).iter().map(|[key, _]| name_of(*key)).collect::<Option<Vec<_>>>()?;
        let roots: BTreeSet<_> = names.iter().filter_map(|name| optimizer_root(name)).collect();
        let goes = |name: &str| is_optimizers(name, &roots);

        let (mut dropped, mut shards) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for mapping in [items].into_iter().chain(plans) {
            let going =
                index.pairs(mapping).iter().filter(|[key, _]| name_of(*key).is_some_and(goes));
            dropped.extend(going.map(|[key, _]| (mapping, *key)));
        }
        for &[key, place] in index.pairs(places) {
            let kept =
                shards.entry(name_of(index.attribute(place, "relative_path")?)?).or_default();
            let [offset, length] = ["offset", "length"].map(|name| index.attribute(place, name));
            let (start, length) =
                (index.pickle.get(&offset?).count()?, index.pickle.get(&length?).count()?);
            if goes(name_of(index.attribute(key, "fqn")?)?) {
                dropped.push((places, key))
            } else {
                kept.push((start..start.checked_add(length)?, offset?))
            }
        }
        let dropped_items = names.iter().filter(|name| goes(name)).count();

        dropped.into_iter().for_each(|(mapping, key)| index.drop_entry(mapping, key));
        let mut recipes = BTreeMap::new();
        for (shard, mut kept) in shards {
            kept.sort_by_key(|(range, _)| range.start);
            if !kept.is_sorted_by(|a, b| a.0.end <= b.0.start) {
                return None;
            }
            let mut recipe = Recipe::default();
            kept.into_iter()
                .for_each(|(range, offset)| index.set_number(offset, recipe.keep(range)));
            recipes.insert(shard.into(), recipe.splices);
        }
        Some(Self { index: index.write()?.bytes, shards: recipes, dropped_items })
    }
}

/// Where an optimizer is, if this item's name shows that there is one: a key such as `optimizer`,
/// or else its `param_groups`.
fn optimizer_root(name: &str) -> Option<String> {
    let parts: Vec<_> = name.split('.').collect();
    let telling = parts.iter().position(|part| TELLING.contains(part))?;
    let is_named = |part: &&str| {
        let word = part.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
        ["optim", "optimizer", "optimizers"].contains(&word)
    };
    let last = parts[..telling]
        .iter()
        .position(is_named)
        .or((parts[telling] == GROUPS).then_some(telling))?;
    Some(parts[..=last].join("."))
}

/// Whether an item is optimizer state. All under a root is, and of the `state` beside a root's
/// groups, only what is named as a slot.
fn is_optimizers(name: &str, roots: &BTreeSet<String>) -> bool {
    let is_slot = name.rsplit('.').next().is_some_and(|last| SLOTS.contains(&last));
    name.match_indices('.').map(|(end, _)| end).chain([name.len()]).any(|end| {
        let beside = name[..end].strip_suffix("state").filter(|_| is_slot);
        roots.contains(&name[..end])
            || beside.is_some_and(|parent| roots.contains(&format!("{parent}{GROUPS}")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_optimizer_is_known_by_what_it_holds_and_not_by_its_name_alone() {
        let going = [
            "app.optim.state.fc.weight.exp_avg",
            "app.optim.scale",
            "optimizer_0.param_groups.0.lr",
            "param_groups.0.lr",
            "state.0.step",
        ];
        let staying = [
            "optimizer.fc.weight",
            "model.norm.exp_avg",
            "state.model.fc.weight",
            "other.state.step",
        ];
        let roots = going.iter().chain(&staying).filter_map(|name| optimizer_root(name)).collect();
        assert_eq!(going.map(|name| is_optimizers(name, &roots)), [true; 5]);
        assert_eq!(staying.map(|name| is_optimizers(name, &roots)), [false; 4]);
    }
}
