//! A PEFT adapter saved on its own: the card, the weights, then `adapter_config.json`. Each named
//! adapter has a folder with the last two.

use super::{Layout, trainer};
use crate::evidence::{Judged, Stop};
use crate::names::{join, name_of, parent_of};
use crate::{Certainty, Evidence, Facts};

pub(super) const LAYOUT: Layout = Layout {
    name: "peft",
    tells: |_, name| is_weights(name),
    recognises: |evidence| evidence.has(|path| is_weights(name_of(path))),
    judge,
};

pub const ADAPTER_CONFIG: &str = "adapter_config.json";

/// The path or Hub name of the model that an adapter was trained on.
pub fn base_model_in(config: &[u8]) -> Option<String> {
    let config: serde_json::Value = serde_json::from_slice(config).ok()?;
    config["base_model_name_or_path"].as_str().filter(|name| !name.is_empty()).map(Into::into)
}

fn is_weights(name: &str) -> bool {
    ["adapter_model.safetensors", "adapter_model.bin"].contains(&name)
}

fn judge(evidence: &Evidence<'_>) -> Judged {
    // The Trainer's save begins with the same files as an adapter's.
    if trainer::is_named(evidence.name())
        && !evidence.has(|path| !trainer::is_exported(name_of(path)))
    {
        return trainer::judge_start(evidence).and(Err(Stop::Unrecognised));
    }
    for weights in evidence.files.iter().filter(|file| is_weights(name_of(&file.path))) {
        let marker = evidence.need(&join(parent_of(&weights.path), ADAPTER_CONFIG))?;
        evidence.need_before(marker, |path| path == weights.path)?;
        evidence.json::<serde::de::IgnoredAny>(marker)?;
    }
    let saved = evidence.need_intact()?;
    let resumable = saved.iter().any(|saved| saved.has_optimizer);
    Ok(Facts {
        // A training loop saves its optimizer beside the adapter, before or after.
        certainty: if resumable { Certainty::Marked } else { Certainty::Unmarked },
        step: evidence.step().or(saved.iter().find_map(|saved| saved.step)),
        resumable,
        ..Facts::default()
    })
}

/// An adapter's config, naming another place for its base model. `None` if it is no such config.
pub fn with_base_model(config: &[u8], place: &str) -> Option<Vec<u8>> {
    let mut config: serde_json::Map<_, _> = serde_json::from_slice(config).ok()?;
    config.insert("base_model_name_or_path".into(), place.into())?;
    // The revision belonged to the old base model.
    config.entry("revision").and_modify(|revision| *revision = serde_json::Value::Null);
    serde_json::to_vec_pretty(&config).ok()
}
