//! The active parameters of a family that we do not know.
//!
//! The tensors' names and shapes say which weights are routed experts, and the config says what
//! share of them a token is sent to. If the two disagree, the answer is unknown.

use serde_json::Value;

use super::fields::{CHOSEN, EXPERTS, JsonObject, stated};

pub(super) struct Weight {
    /// The tensor's name, in lower case.
    pub(super) name: String,
    pub(super) shape: Vec<u64>,
}

impl Weight {
    pub(super) fn parameters(&self) -> u64 {
        self.shape.iter().copied().fold(1, u64::saturating_mul)
    }

    fn mentions(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.name.contains(*word))
    }
}

/// The parameters that work on each token. `None` if there are signs of experts, and the count
/// cannot be worked out.
pub(super) fn active(total: u64, weights: &[Weight], config: Option<&JsonObject>) -> Option<u64> {
    let is_named = weights.iter().any(|weight| weight.mentions(&["expert", "moe", "router"]));
    if !is_named && !config.is_some_and(are_in) {
        return Some(total);
    }
    let (experts, chosen) = routing(config?)?;
    let skipped = routed(weights, experts)? / experts * experts.checked_sub(chosen)?;
    total.checked_sub(skipped)
}

/// Whether a config, or one nested in it, shows signs of experts.
pub(super) fn are_in(config: &JsonObject) -> bool {
    with_nested(config).into_iter().any(|object| match stated(object, EXPERTS) {
        // The dense members of a family keep its other keys.
        Some(count) => !count.is_null() && whole(count).is_none_or(|count| count > 1),
        None => object.iter().any(|(key, value)| {
            (key.contains("expert") || key.contains("moe"))
                && whole(value).is_some_and(|number| number > 1)
        }),
    })
}

/// A config and all that are nested in it. The JSON parser limits their depth.
fn with_nested(config: &JsonObject) -> Vec<&JsonObject> {
    let mut all = vec![config];
    all.extend(config.values().filter_map(Value::as_object).flat_map(with_nested));
    all
}

/// A number, or a list that gives every layer the same one.
fn whole(value: &Value) -> Option<u64> {
    let Some(list) = value.as_array() else { return value.as_u64() };
    list.first().filter(|first| list.iter().all(|other| other == *first))?.as_u64()
}

/// How many experts a layer has, and how many work on a token, if the whole model has one answer.
fn routing(config: &JsonObject) -> Option<(u64, u64)> {
    let mut found = None;
    for object in with_nested(config) {
        let Some(count) = stated(object, EXPERTS).filter(|count| !count.is_null()) else {
            continue;
        };
        let experts = whole(count)?;
        if experts > 1 {
            let chosen = whole(stated(object, CHOSEN)?).filter(|chosen| *chosen > 0)?;
            if *found.get_or_insert((experts, chosen)) != (experts, chosen) {
                return None;
            }
        }
    }
    found
}

/// The parameters of all routed experts, if the tensors hold that many of them in a layer.
fn routed(weights: &[Weight], experts: u64) -> Option<u64> {
    let (mut parameters, mut last_index) = (0u64, None::<u64>);
    // Shared experts and routers work on every token.
    for weight in weights.iter().filter(|weight| !weight.mentions(&["share", "router"])) {
        let mut parts = weight.name.split('.');
        let is_expert = parts.any(|part| part.ends_with("experts"));
        let index = parts.find_map(|part| part.trim_start_matches("expert_").parse::<u64>().ok());
        let is_routed = match weight.shape.as_slice() {
            // A tensor for each expert: `mlp.experts.7.up_proj.weight`.
            _ if index.is_some() => true,
            // One tensor for all the experts, which DBRX flattens to two dimensions.
            [rows, _] if is_expert && rows.is_multiple_of(experts) => true,
            [first, _, _] if *first == experts => !weight.mentions(&["conv"]),
            [_, _, ..] if is_expert => return None,
            _ => false,
        };
        if is_routed {
            parameters = parameters.saturating_add(weight.parameters());
            last_index = last_index.max(index);
        }
    }
    if parameters == 0 || last_index.is_some_and(|last| last != experts - 1) {
        return None;
    }
    Some(parameters)
}
