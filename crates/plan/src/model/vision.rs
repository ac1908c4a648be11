//! Counting a vision tower's parameters, with those of its projector into the language model.

use serde_json::Value;
use tender_policy::Invalid;

use super::fields::{Count, Fields, JsonObject};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tower {
    Siglip,
    Llama4,
    Pixtral,
    Qwen2,
    Qwen25,
    Qwen3,
    Qwen35,
}

impl Tower {
    /// Counts the tower's parameters, from the whole config, and the language model's hidden size.
    pub(super) fn count(self, config: &JsonObject, text: f64) -> Count {
        let Some(vision) = config.get("vision_config").and_then(Value::as_object) else {
            return Err(Invalid("it gives no vision_config".into()));
        };
        let vision = Fields::new(vision, Vec::new());
        match self {
            Self::Siglip => siglip(&vision, text),
            Self::Llama4 => llama4(&vision, text),
            Self::Pixtral => pixtral(&vision, &Fields::new(config, Vec::new()), text),
            Self::Qwen2 => qwen2(&vision),
            Self::Qwen25 => qwen2_5(&vision),
            Self::Qwen3 => {
                let taps = vision.list("deepstack_visual_indexes").map_or(3, Vec::len);
                qwen3(&vision, taps as f64)
            }
            Self::Qwen35 => qwen3(&vision, 0.0),
        }
    }
}

/// A linear layer with a bias.
fn linear(inputs: f64, outputs: f64) -> f64 {
    (inputs + 1.0) * outputs
}

/// A vision transformer's layer: attention, a feed-forward and two norms, all with biases.
fn block(hidden: f64, inner: f64) -> f64 {
    4.0 * linear(hidden, hidden) + linear(hidden, inner) + linear(inner, hidden) + 4.0 * hidden
}

fn siglip(vision: &Fields<'_>, text: f64) -> Count {
    let [hidden, inner, layers, channels, image, patch] = vision.sizes([
        ("hidden_size", 768),
        ("intermediate_size", 3072),
        ("num_hidden_layers", 12),
        ("num_channels", 3),
        ("image_size", 224),
        ("patch_size", 16),
    ])?;
    let positions = (image / patch).floor().powi(2);
    let embeddings = linear(channels * patch * patch, hidden) + positions * hidden;
    // The pooling head is a block with a learned query in place of one of its norms.
    let head = vision.number_or("vision_use_head", 1)? * (block(hidden, inner) - hidden);
    let projector = hidden + hidden * text;
    Ok(embeddings + layers * block(hidden, inner) + 2.0 * hidden + head + projector)
}

fn llama4(vision: &Fields<'_>, text: f64) -> Count {
    let [hidden, inner, layers, channels, image, patch, first, second, output] = vision.sizes([
        ("hidden_size", 768),
        ("intermediate_size", 5632),
        ("num_hidden_layers", 34),
        ("num_channels", 3),
        ("image_size", 448),
        ("patch_size", 14),
        ("projector_input_dim", 4096),
        ("projector_output_dim", 4096),
        ("vision_output_dim", 7680),
    ])?;
    // The class token has an embedding and a position of its own.
    let embeddings = (channels * patch * patch + (image / patch).floor().powi(2) + 2.0) * hidden;
    let projector = inner * first + second * second + output * text;
    Ok(embeddings + layers * block(hidden, inner) + 4.0 * hidden + projector)
}

fn pixtral(vision: &Fields<'_>, outer: &Fields<'_>, text: f64) -> Count {
    let [hidden, inner, layers, channels, patch] = vision.sizes([
        ("hidden_size", 1024),
        ("intermediate_size", 4096),
        ("num_hidden_layers", 24),
        ("num_channels", 3),
        ("patch_size", 16),
    ])?;
    let [merge] = outer.sizes([("spatial_merge_size", 2)])?;
    let bias = outer.number_or("multimodal_projector_bias", 0)?;
    let taps = outer.list("vision_feature_layer").map_or(1, Vec::len) as f64;
    let layer = hidden * (4.0 * hidden + 3.0 * inner + 2.0);
    let merger = hidden + (hidden * merge).powi(2);
    let projector = (taps * hidden + text + 2.0 * bias) * text;
    Ok((channels * patch * patch + 1.0) * hidden + layers * layer + merger + projector)
}

/// What Qwen's towers share: the patch embedding's weights, and the merger without its norm.
/// The last is the width of the patches that are merged into one token.
fn qwen_ends(
    vision: &Fields<'_>,
    hidden: f64,
    output: f64,
    usual_patch: u32,
) -> Result<[f64; 3], Invalid> {
    let [channels, frames, patch, merge] = vision.sizes([
        ("in_channels", 3),
        ("temporal_patch_size", 2),
        ("patch_size", usual_patch),
        ("spatial_merge_size", 2),
    ])?;
    let merged = hidden * merge * merge;
    let merger = linear(merged, merged) + linear(merged, output);
    Ok([channels * frames * patch * patch * hidden, merger, merged])
}

fn qwen2(vision: &Fields<'_>) -> Count {
    let [hidden, ratio, layers, output] = vision.sizes([
        ("embed_dim", 1280),
        ("mlp_ratio", 4),
        ("depth", 32),
        ("hidden_size", 3584),
    ])?;
    let [embedding, merger, _] = qwen_ends(vision, hidden, output, 14)?;
    Ok(embedding + layers * block(hidden, ratio * hidden) + 2.0 * hidden + merger)
}

fn qwen2_5(vision: &Fields<'_>) -> Count {
    let [hidden, inner, layers, output] = vision.sizes([
        ("hidden_size", 3584),
        ("intermediate_size", 3420),
        ("depth", 32),
        ("out_hidden_size", 3584),
    ])?;
    let [embedding, merger, _] = qwen_ends(vision, hidden, output, 14)?;
    // This tower's feed-forward has a gate, and its norms have no biases.
    let layer = block(hidden, inner) + linear(hidden, inner) - 2.0 * hidden;
    Ok(embedding + layers * layer + hidden + merger)
}

/// The parameters of Qwen3's tower. `taps` is how many of its middle layers have their own merger.
fn qwen3(vision: &Fields<'_>, taps: f64) -> Count {
    let [hidden, inner, layers, output, positions] = vision.sizes([
        ("hidden_size", 1152),
        ("intermediate_size", 4304),
        ("depth", 27),
        ("out_hidden_size", 3584),
        ("num_position_embeddings", 2304),
    ])?;
    let [embedding, merger, merged] = qwen_ends(vision, hidden, output, 16)?;
    let mergers = 2.0 * hidden + merger + taps * (2.0 * merged + merger);
    Ok(embedding + (1.0 + positions) * hidden + layers * block(hidden, inner) + mergers)
}
