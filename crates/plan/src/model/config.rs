//! Counting parameters from a Hugging Face `config.json`: finding its family, and adding up its parts.

use serde_json::Value;
use tender_policy::Invalid;

use super::families::{FAMILIES, TIE, WITH_VISION};
use super::fields::{self, EXPERTS, Fields, JsonObject};
use super::language::LanguageModel;
use super::{ModelSize, experts};

impl ModelSize {
    pub fn of_config(text: &str) -> Result<Self, Invalid> {
        let config = fields::parse(text)?;
        let Some(kind) = word(&config, "model_type") else {
            return Err(Invalid(format!("it has no model_type; {}", alternatives(&config))));
        };
        let with_vision = WITH_VISION.iter().find(|(name, ..)| *name == kind);
        // Older Qwen-VL configs have the language model's keys at the top.
        let nested = with_vision.and_then(|_| config.get("text_config")?.as_object());
        let language = nested.unwrap_or(&config);
        let name = match (with_vision, word(language, "model_type")) {
            (Some(_), Some(own)) if !own.starts_with(kind) => own,
            (Some((_, usual, _)), _) => *usual,
            (None, _) => kind,
        };
        let Some(family) = FAMILIES.iter().find(|family| family.name == name) else {
            return Err(unknown(name, &config));
        };
        let class = config.get("architectures").and_then(|all| all[0].as_str());
        let is_text_only = class
            .is_some_and(|class| class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel"));
        let is_whole = with_vision.is_some()
            && class.is_some_and(|class| class.ends_with("ForConditionalGeneration"));
        if let Some(class) = class.filter(|_| !is_text_only && !is_whole) {
            return Err(unknown(class, &config));
        }
        let fields = Fields::new(language, family.settings());
        if !fields.reads(EXPERTS) && experts::are_in(language) {
            return Err(unknown(&format!("{name} with experts"), &config));
        }
        // Only nested configs are saved without their main sizes. Any other is cut short.
        if nested.is_none() && fields::stated(language, "hidden_size").is_none() {
            return Err(Invalid("it gives no hidden_size".into()));
        }
        let is_tied = [&config, language].into_iter().find_map(|part| part.get(TIE)?.as_bool());
        let model = LanguageModel::new(fields, family.features)?;
        let counts = model.count(is_tied)?;
        let vision = match with_vision {
            Some((_, _, tower)) if !is_text_only => tower.count(&config, model.hidden)?,
            _ => 0.0,
        };
        let total = counts.total + vision;
        Ok(Self {
            parameters: total as u64,
            active_parameters: Some((total - counts.skipped) as u64),
            kv_bytes_per_token: Some((2.0 * counts.cached) as u64),
            vocabulary: Some(model.vocabulary as u64),
            precision: precision(&config).or_else(|| precision(language)),
            bytes: None,
        })
    }
}

fn word<'a>(object: &'a JsonObject, key: &str) -> Option<&'a str> {
    object.get(key).and_then(Value::as_str)
}

fn precision(config: &JsonObject) -> Option<&'static str> {
    match word(config, "dtype").or_else(|| word(config, "torch_dtype"))? {
        "float32" => Some("fp32"),
        "float16" => Some("fp16"),
        "bfloat16" => Some("bf16"),
        _ => None,
    }
}

fn alternatives(config: &JsonObject) -> &'static str {
    if experts::are_in(config) {
        "give the folder with its safetensors files, or, since it has experts, both counts, as in --model 80B --set model.active_parameters=3B"
    } else {
        "give a count such as 7B, or the model's safetensors files"
    }
}

fn unknown(name: &str, config: &JsonObject) -> Invalid {
    let mut known = Vec::from_iter(FAMILIES.iter().map(|family| family.name));
    // These families are only ever nested in another config.
    known.retain(|name| !name.contains("_vl_"));
    known.extend(WITH_VISION.iter().map(|(name, ..)| *name));
    known.sort_unstable();
    Invalid(format!(
        "the architecture {name:?} is unknown, so {}. Known models: {}",
        alternatives(config),
        known.join(", ")
    ))
}
