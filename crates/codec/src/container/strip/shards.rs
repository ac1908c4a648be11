//! A PyTorch distributed checkpoint: its index loses the optimizer's items, and its shards close up.

use std::collections::{BTreeMap, BTreeSet};

use super::{Recipe, Splice};
use crate::pickle::{Editable, Id};

/// Parts of an item's name that only an optimizer's state has.
const TELLING: [&str; 4] = ["param_groups", "exp_avg", "exp_avg_sq", "momentum_buffer"];
const NAME_BYTES_MAX: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub struct StrippedIndex {
    /// The new `.metadata`.
    pub index: Vec<u8>,
    /// Each shard that the old one named. One with no pieces goes.
    pub shards: BTreeMap<String, Vec<Splice>>,
    pub dropped_items: usize,
}

impl StrippedIndex {
    /// `None` if it is not an index that Tender can read.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let mut index = Editable::parse(bytes)?;
        let table = |name| index.attribute(index.root(), name);
        let (items, places, plans) =
            (table("state_dict_metadata")?, table("storage_data")?, table("planner_data"));
        let name_of = |id: Id| index.text(id).filter(|name| name.len() <= NAME_BYTES_MAX);
        let names =
            index.pairs(items).iter().map(|[key, _]| name_of(*key)).collect::<Option<Vec<_>>>()?;
        let optimizers: BTreeSet<_> = names.iter().flat_map(|name| optimizer_roots(name)).collect();
        let goes = |name: &str| {
            let ends = name.match_indices('.').map(|(end, _)| end).chain([name.len()]);
            ends.into_iter().any(|end| optimizers.contains(&name[..end]))
        };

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
            match goes(name_of(index.attribute(key, "fqn")?)?) {
                true => dropped.push((places, key)),
                false => kept.push((start..start.checked_add(length)?, offset?)),
            }
        }
        let dropped_items = names.iter().filter(|name| goes(name)).count();

        dropped.into_iter().for_each(|(mapping, key)| index.drop_entry(mapping, key));
        let mut recipes = BTreeMap::new();
        for (shard, mut kept) in shards {
            kept.sort_by_key(|(range, _)| range.start);
            kept.is_sorted_by(|a, b| a.0.end <= b.0.start).then_some(())?;
            let mut recipe = Recipe::default();
            kept.into_iter()
                .for_each(|(range, offset)| index.set_number(offset, recipe.keep(range)));
            recipes.insert(shard.into(), recipe.splices);
        }
        Some(Self { index: index.write()?.bytes, shards: recipes, dropped_items })
    }
}

/// The starts of the names of an optimizer's items, if this name shows that there is one: all that
/// is under a key such as `optimizer`, or else the `state` and `param_groups` that stand together.
fn optimizer_roots(name: &str) -> Vec<String> {
    let parts: Vec<_> = name.split('.').collect();
    let Some(telling) = parts.iter().position(|part| TELLING.contains(part)) else {
        return Vec::new();
    };
    let is_named = |part: &&str| {
        let word = part.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
        ["optim", "optimizer", "optimizers"].contains(&word)
    };
    match parts[..telling].iter().position(is_named) {
        Some(at) => vec![parts[..=at].join(".")],
        None if parts[telling] == "param_groups" => ["state", "param_groups"]
            .map(|last| [&parts[..telling], &[last]].concat().join("."))
            .into(),
        None => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_optimizer_is_known_by_what_it_holds_and_not_by_its_name_alone() {
        for (name, roots) in [
            ("app.optim.state.fc.weight.exp_avg", &["app.optim"][..]),
            ("optimizer_0.param_groups.0.lr", &["optimizer_0"]),
            ("adam.param_groups.0.lr", &["adam.state", "adam.param_groups"]),
            ("optimizer.fc.weight", &[]),
            ("model.norm.exp_avg", &[]),
        ] {
            assert_eq!(optimizer_roots(name), roots, "{name}");
        }
    }
}
