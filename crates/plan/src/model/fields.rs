//! Reading sizes from a `config.json`, or from one of the configs nested in it.
//!
//! Sizes are floats, which are exact far beyond any model and cannot overflow.

use serde_json::{Map, Value};
use tender_policy::Invalid;

pub(super) type JsonObject = Map<String, Value>;
pub(super) type Count = Result<f64, Invalid>;
/// A key, and its value when the config leaves it out. A switch is 1 or 0.
pub(super) type Setting = (&'static str, u32);

pub(super) const EXPERTS: &str = "num_experts";
pub(super) const CHOSEN: &str = "num_experts_per_tok";

/// Our name for a key, and its other names. `top_k` is not here, because it is for sampling.
#[rustfmt::skip]
const SPELLINGS: [(&str, &[&str]); 6] = [
    ("hidden_size", &["n_embd"]),
    ("num_hidden_layers", &["n_layer"]),
    ("num_attention_heads", &["n_head"]),
    ("layer_types", &["layers_block_type"]),
    (EXPERTS, &["num_local_experts", "n_routed_experts", "num_routed_experts", "moe_num_experts", "n_experts"]),
    (CHOSEN, &[
        "experts_per_token", "num_experts_per_token", "num_selected_experts", "n_activated_experts",
        "top_k_experts", "moe_top_k", "moe_topk", "moe_k", "moe_router_topk",
    ]),
];

pub(super) fn parse(text: &str) -> Result<JsonObject, Invalid> {
    // Python writes `Infinity` and `NaN`, and JSON has no such words.
    let text = text.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
    serde_json::from_str(&text)
        .map_err(|error| Invalid(format!("it is not a config.json: {error}")))
}

/// A key's value, under any of its names. It is null only if no name has another value.
pub(super) fn stated<'a>(object: &'a JsonObject, key: &str) -> Option<&'a Value> {
    let others = SPELLINGS.iter().filter(|(name, _)| *name == key).flat_map(|(_, others)| *others);
    let values = object.get(key).into_iter().chain(others.filter_map(|name| object.get(*name)));
    values.min_by_key(|value| value.is_null())
}

pub(super) struct Fields<'a> {
    object: &'a JsonObject,
    /// The keys that the model's class reads. It ignores any other.
    settings: Vec<Setting>,
}

impl<'a> Fields<'a> {
    pub(super) fn new(object: &'a JsonObject, settings: Vec<Setting>) -> Self {
        Self { object, settings }
    }

    pub(super) fn reads(&self, key: &str) -> bool {
        self.settings.iter().any(|(name, _)| *name == key)
    }

    /// A key's number. Zero if the key is null, or if the model's class does not read it.
    pub(super) fn number(&self, key: &str) -> Count {
        match self.settings.iter().find(|(name, _)| *name == key) {
            Some((_, default)) => self.number_or(key, *default),
            None => Ok(0.0),
        }
    }

    pub(super) fn number_or(&self, key: &str, default: u32) -> Count {
        match stated(self.object, key) {
            None => Ok(f64::from(default)),
            Some(Value::Null | Value::Bool(false)) => Ok(0.0),
            Some(Value::Bool(true)) => Ok(1.0),
            Some(value) => value
                .as_f64()
                .filter(|number| (0.0..1e10).contains(number) && number.fract() == 0.0)
                .ok_or_else(|| Invalid(format!("its {key} is {value}, which is no size"))),
        }
    }

    /// A number that must be over zero.
    pub(super) fn size(&self, key: &str) -> Count {
        positive(key, self.number(key)?)
    }

    /// Several numbers that must be over zero, each with its default.
    pub(super) fn sizes<const N: usize>(&self, keys: [Setting; N]) -> Result<[f64; N], Invalid> {
        let mut sizes = [0.0; N];
        for (size, (key, default)) in sizes.iter_mut().zip(keys) {
            *size = positive(key, self.number_or(key, default)?)?;
        }
        Ok(sizes)
    }

    pub(super) fn list(&self, key: &str) -> Option<&'a Vec<Value>> {
        stated(self.object, key)?.as_array()
    }

    /// One layer's entry in a list of words.
    pub(super) fn word_for(&self, key: &str, layer: usize) -> Option<&'a str> {
        self.list(key)?.get(layer)?.as_str()
    }
}

fn positive(key: &str, number: f64) -> Count {
    if number > 0.0 { Ok(number) } else { Err(Invalid(format!("it gives no {key}"))) }
}
