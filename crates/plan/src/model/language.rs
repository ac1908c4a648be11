//! Counting a language model's parameters, layer by layer.

use serde_json::Value;
use tender_policy::Invalid;

use super::families::{
    DENSE_FIRST, EXPERT_WIDTH, Feature, GATED_SHARED_WIDTH, SHARED_EXPERTS, SHARED_WIDTH, TIE,
};
use super::fields::{CHOSEN, Count, EXPERTS, Fields};

const LAYERS_MAX: f64 = 10_000.0;

#[derive(Default)]
pub(super) struct Counts {
    pub(super) total: f64,
    /// The parameters of the experts that a token is not sent to.
    pub(super) skipped: f64,
    /// The values that are cached for a token.
    pub(super) cached: f64,
}

pub(super) struct LanguageModel<'a> {
    fields: Fields<'a>,
    features: &'static [Feature],
    pub(super) hidden: f64,
    pub(super) vocabulary: f64,
}

impl<'a> LanguageModel<'a> {
    pub(super) fn new(fields: Fields<'a>, features: &'static [Feature]) -> Result<Self, Invalid> {
        let (hidden, vocabulary) = (fields.size("hidden_size")?, fields.size("vocab_size")?);
        Ok(Self { fields, features, hidden, vocabulary })
    }

    fn has(&self, feature: Feature) -> bool {
        self.features.contains(&feature)
    }

    /// `is_tied` is whether the config says that the output layer is the embedding.
    pub(super) fn count(&self, is_tied: Option<bool>) -> Result<Counts, Invalid> {
        let (fields, hidden) = (&self.fields, self.hidden);
        let layers = fields.size("num_hidden_layers")?;
        if layers > LAYERS_MAX {
            return Err(Invalid(format!("it has over {LAYERS_MAX} layers")));
        }
        let tables = if is_tied.unwrap_or(fields.number(TIE)? > 0.0) { 1.0 } else { 2.0 };
        let embeddings = (tables * self.vocabulary + fields.number("n_positions")?) * hidden;
        let norm = if self.has(Feature::Classic) { 2.0 * hidden } else { hidden };
        let norms = 1.0 + layers * if self.has(Feature::FourNorms) { 4.0 } else { 2.0 };
        let mut counts = Counts { total: embeddings + norms * norm, ..Counts::default() };
        for layer in 0..layers as usize {
            for half in [self.mixer(layer)?, self.feed_forward(layer)?] {
                counts.total += half.total;
                counts.skipped += half.skipped;
                counts.cached += half.cached;
            }
        }
        Ok(counts)
    }

    /// A layer's attention, or what it has in place of it.
    fn mixer(&self, layer: usize) -> Result<Counts, Invalid> {
        let is_recurrent = match self.fields.word_for("layer_types", layer) {
            Some(kind) => ["linear_attention", "mamba"].contains(&kind),
            None => {
                let step = self.fields.number("full_attention_interval")? as usize;
                !(layer + 1).is_multiple_of(step)
            }
        };
        let (total, cached) = if is_recurrent && self.has(Feature::DeltaNet) {
            (self.delta_net()?, 0.0)
        } else if is_recurrent && self.has(Feature::Mamba) {
            (self.mamba()?, 0.0)
        } else if self.fields.reads("q_lora_rank") {
            self.latent_attention()?
        } else {
            self.attention()?
        };
        Ok(Counts { total, cached, skipped: 0.0 })
    }

    /// An attention layer's parameters, and the values that it caches for a token.
    fn attention(&self) -> Result<(f64, f64), Invalid> {
        let (fields, hidden) = (&self.fields, self.hidden);
        let heads = fields.size("num_attention_heads")?;
        let size_or = |key: &str, usual: f64| -> Count {
            let size = fields.number(key)?;
            Ok(if size == 0.0 || self.has(Feature::Classic) { usual } else { size })
        };
        let width = size_or("head_dim", (hidden / heads).floor())?;
        let (queries, keys) = (heads * width, size_or("num_key_value_heads", heads)? * width);
        let gates = if self.has(Feature::GatedQueries) { queries } else { 0.0 };
        let bias = fields.number("attention_bias")?;
        let input_bias = bias + fields.number("qkv_bias")?;
        let output_bias = if self.has(Feature::NoOutputBias) { 0.0 } else { bias };
        let mut total = (hidden + input_bias) * (queries + gates + 2.0 * keys)
            + (queries + output_bias) * hidden;
        if self.has(Feature::HeadNorms) || fields.number("use_qk_norm")? > 0.0 {
            total += 2.0 * width;
        }
        if self.has(Feature::FullNorms) {
            total += queries + keys;
        }
        if self.has(Feature::Sinks) {
            total += heads;
        }
        Ok((total, 2.0 * keys))
    }

    /// DeepSeek's attention: its parameters, and the values that it caches for a token.
    fn latent_attention(&self) -> Result<(f64, f64), Invalid> {
        let (fields, hidden) = (&self.fields, self.hidden);
        let heads = fields.size("num_attention_heads")?;
        let (plain, values) = (fields.size("qk_nope_head_dim")?, fields.size("v_head_dim")?);
        let [latent, rotary] = fields.sizes([("kv_lora_rank", 512), ("qk_rope_head_dim", 64)])?;
        let (bias, rank) = (fields.number("attention_bias")?, fields.number("q_lora_rank")?);
        let queries = if rank > 0.0 {
            rank * (hidden + bias + 1.0 + heads * (plain + rotary))
        } else {
            hidden * heads * (plain + rotary)
        };
        let keys = (hidden + bias) * (latent + rotary) + latent * (1.0 + heads * (plain + values));
        Ok((queries + keys + hidden * (heads * values + bias), latent + rotary))
    }

    fn delta_net(&self) -> Count {
        let [key_heads, key_width, value_heads, value_width, kernel] = self.fields.sizes([
            ("linear_num_key_heads", 16),
            ("linear_key_head_dim", 128),
            ("linear_num_value_heads", 32),
            ("linear_value_head_dim", 128),
            ("linear_conv_kernel_dim", 4),
        ])?;
        let (keys, values) = (key_heads * key_width, value_heads * value_width);
        let projections = self.hidden * (2.0 * keys + 3.0 * values + 2.0 * value_heads);
        let convolution = kernel * (2.0 * keys + values);
        // Each head has a decay and a time step, and all of them share one norm.
        Ok(projections + convolution + 2.0 * value_heads + value_width)
    }

    fn mamba(&self) -> Count {
        let (fields, hidden) = (&self.fields, self.hidden);
        let [expansion, heads, groups, state, kernel] = fields.sizes([
            ("mamba_expand", 2),
            ("mamba_n_heads", 128),
            ("mamba_n_groups", 1),
            ("mamba_d_state", 256),
            ("mamba_d_conv", 4),
        ])?;
        let (inner, bias) = (expansion * hidden, fields.number_or("mamba_proj_bias", 0)?);
        let channels = inner + 2.0 * groups * state;
        let projections = (hidden + bias) * (inner + channels + heads) + (inner + bias) * hidden;
        let convolution = channels * (kernel + fields.number_or("mamba_conv_bias", 1)?);
        // Each head has a decay, a time step and a skip, and there is one norm.
        Ok(projections + convolution + 3.0 * heads + inner)
    }

    fn feed_forward(&self, layer: usize) -> Result<Counts, Invalid> {
        let (fields, hidden) = (&self.fields, self.hidden);
        if !self.is_sparse(layer)? {
            return Ok(Counts { total: self.dense()?, ..Counts::default() });
        }
        let experts = fields.size(EXPERTS)?;
        let chosen = fields.size(CHOSEN)?.min(experts);
        let width = self.width(EXPERT_WIDTH)?;
        let bias = if self.has(Feature::ExpertBiases) { 1.0 } else { 0.0 };
        let (expert, router) = (self.gated(width, bias), experts * (hidden + bias));
        let shared_width = width * fields.number(SHARED_EXPERTS)?
            + fields.number(SHARED_WIDTH)?
            + fields.number(GATED_SHARED_WIDTH)?;
        let shared_gate = if fields.reads(GATED_SHARED_WIDTH) { hidden } else { 0.0 };
        let shared = self.gated(shared_width, fields.number("mlp_bias")?) + shared_gate;
        let total = experts * expert + router + shared;
        Ok(Counts { total, skipped: (experts - chosen) * expert, cached: 0.0 })
    }

    /// Whether a layer has experts. Each family has its own way to say.
    fn is_sparse(&self, layer: usize) -> Result<bool, Invalid> {
        let (fields, number) = (&self.fields, Value::from(layer));
        let is_listed = |key: &str| fields.list(key).map(|layers| layers.contains(&number));
        if fields.number(EXPERTS)? == 0.0 || is_listed("mlp_only_layers") == Some(true) {
            return Ok(false);
        }
        if let Some(is_sparse) = is_listed("moe_layers") {
            return Ok(is_sparse);
        }
        if let Some(kind) = fields.word_for("mlp_layer_types", layer) {
            return Ok(kind == "sparse");
        }
        for key in ["decoder_sparse_step", "interleave_moe_layer_step"] {
            if fields.reads(key) {
                return Ok((layer + 1).is_multiple_of(fields.size(key)? as usize));
            }
        }
        Ok(layer as f64 >= fields.number(DENSE_FIRST)?)
    }

    /// A feed-forward with no experts.
    fn dense(&self) -> Count {
        let (fields, hidden) = (&self.fields, self.hidden);
        if self.has(Feature::Classic) {
            let width = if fields.reads("n_inner") {
                Some(fields.number("n_inner")?).filter(|width| *width > 0.0).unwrap_or(4.0 * hidden)
            } else {
                fields.size("intermediate_size")?
            };
            return Ok(2.0 * hidden * width + width + hidden);
        }
        // A Granite with no experts has only its shared one.
        let key = if fields.reads(SHARED_WIDTH) { SHARED_WIDTH } else { "intermediate_size_mlp" };
        Ok(self.gated(self.width(key)?, fields.number("mlp_bias")?))
    }

    /// A feed-forward's width, which is `intermediate_size` in a family that lacks the key.
    fn width(&self, key: &str) -> Count {
        self.fields.size(if self.fields.reads(key) { key } else { "intermediate_size" })
    }

    fn gated(&self, width: f64, bias: f64) -> f64 {
        3.0 * self.hidden * width + bias * (2.0 * width + self.hidden)
    }
}
