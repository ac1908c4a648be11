//! Counting parameters from a Hugging Face `config.json`, as `transformers` builds the model.
//!
//! Counts are floats, which are exact far beyond any model and cannot overflow.

use serde_json::{Map, Value};
use tender_policy::Invalid;

use super::Shape;

const ARCHITECTURES: [&str; 18] = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi3",
    "olmo2",
    "olmoe",
    "gpt2",
    "gpt_neox",
    "gpt_oss",
    "deepseek_v2",
    "deepseek_v3",
];
const LAYERS_MAX: f64 = 10_000.0;

type Count = Result<f64, Invalid>;

struct Config<'a> {
    fields: &'a Map<String, Value>,
    kind: &'a str,
}

impl Shape {
    pub fn of_config(text: &str) -> Result<Self, Invalid> {
        // Python writes these, and JSON has no such words.
        let text =
            text.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
        let fields: Map<String, Value> = serde_json::from_str(&text)
            .map_err(|error| Invalid(format!("it is not a config.json: {error}")))?;
        let instead = "give a count such as 7B, or the model's safetensors files";
        let kind = fields.get("model_type").and_then(Value::as_str);
        let kind = kind.ok_or_else(|| Invalid(format!("it has no model_type; {instead}")))?;
        let class = fields.get("architectures").and_then(|all| all[0].as_str());
        let other = class
            .filter(|class| !class.ends_with("ForCausalLM") && !class.ends_with("LMHeadModel"));
        if !ARCHITECTURES.contains(&kind) || other.is_some() {
            let (name, known) = (
                other.filter(|_| ARCHITECTURES.contains(&kind)).unwrap_or(kind),
                ARCHITECTURES.join(", "),
            );
            return Err(Invalid(format!(
                "the architecture {name:?} is unknown, so {instead}. Known language models: {known}"
            )));
        }
        Config { fields: &fields, kind }.shape()
    }
}

impl Config<'_> {
    fn is(&self, kinds: &[&str]) -> bool {
        kinds.contains(&self.kind)
    }

    fn optional(&self, key: &str) -> Result<Option<f64>, Invalid> {
        let Some(value) = self.fields.get(key).filter(|value| !value.is_null()) else {
            return Ok(None);
        };
        let number =
            value.as_f64().filter(|number| (0.0..1e10).contains(number) && number.fract() == 0.0);
        number.map(Some).ok_or_else(|| Invalid(format!("its {key} is {value}, which is no size")))
    }

    /// By any of its names.
    fn size(&self, keys: &[&str]) -> Count {
        let found = keys.iter().find_map(|key| self.optional(key).transpose()).transpose()?;
        found.filter(|size| *size > 0.0).ok_or_else(|| Invalid(format!("it gives no {}", keys[0])))
    }

    /// A key that is absent has its class's default, and one that is null has none.
    fn or_default(&self, key: &str, default: Option<f64>) -> Result<Option<f64>, Invalid> {
        if self.fields.contains_key(key) { self.optional(key) } else { Ok(default) }
    }

    /// 1 or 0.
    fn has(&self, key: &str, default: bool) -> f64 {
        f64::from(self.fields.get(key).and_then(Value::as_bool).unwrap_or(default))
    }

    fn shape(&self) -> Result<Shape, Invalid> {
        let (hidden, vocabulary) =
            (self.size(&["hidden_size", "n_embd"])?, self.size(&["vocab_size"])?);
        let layers = self.size(&["num_hidden_layers", "n_layer"])?;
        if layers > LAYERS_MAX {
            return Err(Invalid(format!("it has over {LAYERS_MAX} layers")));
        }
        let is_tied =
            self.has("tie_word_embeddings", self.is(&["gemma", "gemma2", "gemma3_text", "gpt2"]));
        let norm = if self.is(&["gpt2", "gpt_neox"]) { 2.0 * hidden } else { hidden };
        let norms = if self.is(&["gemma2", "gemma3_text"]) { 4.0 } else { 2.0 };
        let positions = if self.is(&["gpt2"]) { self.size(&["n_positions"])? } else { 0.0 };
        let (attention, cached) = match self.kind.starts_with("deepseek") {
            true => self.latent_attention(hidden)?,
            false => self.attention(hidden)?,
        };
        let mut total = (vocabulary * (2.0 - is_tied) + positions) * hidden
            + norm
            + layers * (attention + norms * norm);
        let mut resting = 0.0;
        for layer in 0..layers as u64 {
            let (all, unused) = self.feed_forward(hidden, layer)?;
            (total, resting) = (total + all, resting + unused);
        }
        let dtype = ["dtype", "torch_dtype"].iter().find_map(|key| self.fields.get(*key)?.as_str());
        Ok(Shape {
            parameters: total as u64,
            active_parameters: Some((total - resting) as u64),
            kv_bytes_per_token: Some((2.0 * layers * cached) as u64),
            vocabulary: Some(vocabulary as u64),
            precision: dtype.and_then(|dtype| match dtype {
                "float32" => Some("fp32"),
                "float16" => Some("fp16"),
                "bfloat16" => Some("bf16"),
                _ => None,
            }),
            bytes: None,
        })
    }

    /// One layer's parameters, and the values that it caches for a token.
    fn attention(&self, hidden: f64) -> Result<(f64, f64), Invalid> {
        let heads = self.size(&["num_attention_heads", "n_head"])?;
        let (default_groups, default_width) = match self.kind {
            "mistral" | "mixtral" => (Some(8.0), None),
            "qwen2" => (Some(32.0), None),
            "qwen3" => (Some(32.0), Some(128.0)),
            "qwen2_moe" => (Some(16.0), None),
            "qwen3_moe" => (Some(4.0), None),
            "gemma" => (Some(16.0), Some(256.0)),
            "gemma2" | "gemma3_text" => (Some(4.0), Some(256.0)),
            "gpt_oss" => (Some(8.0), Some(64.0)),
            _ => (None, None),
        };
        let is_old = self.is(&["gpt2", "gpt_neox"]);
        let groups = self
            .or_default("num_key_value_heads", default_groups)?
            .filter(|_| !is_old)
            .unwrap_or(heads);
        let width = self
            .or_default("head_dim", default_width)?
            .filter(|_| !is_old)
            .unwrap_or((hidden / heads).floor());
        let (queries, keys) = (heads * width, groups * width);
        let biases = match self.kind {
            "mistral" | "mixtral" | "phi3" => 0.0,
            "qwen2" => queries + 2.0 * keys,
            "qwen2_moe" => self.has("qkv_bias", true) * (queries + 2.0 * keys),
            _ => {
                self.has("attention_bias", is_old || self.is(&["gpt_oss"]))
                    * (queries + 2.0 * keys + hidden)
            }
        };
        let norms_and_sinks = match self.kind {
            "qwen3" | "qwen3_moe" | "gemma3_text" => 2.0 * width,
            "olmo2" | "olmoe" => queries + keys,
            "gpt_oss" => heads,
            _ => 0.0,
        };
        Ok((2.0 * hidden * (queries + keys) + biases + norms_and_sinks, 2.0 * keys))
    }

    fn latent_attention(&self, hidden: f64) -> Result<(f64, f64), Invalid> {
        let [heads, latent, plain, rotary, values] = [
            "num_attention_heads",
            "kv_lora_rank",
            "qk_nope_head_dim",
            "qk_rope_head_dim",
            "v_head_dim",
        ]
        .map(|key| self.size(&[key]));
        let (heads, latent, plain, rotary, values) = (heads?, latent?, plain?, rotary?, values?);
        let bias = self.has("attention_bias", false);
        let queries = match self.or_default("q_lora_rank", Some(1536.0))? {
            Some(rank) => rank * (hidden + bias + 1.0 + heads * (plain + rotary)),
            None => hidden * heads * (plain + rotary),
        };
        let keys = (hidden + bias) * (latent + rotary) + latent * (1.0 + heads * (plain + values));
        Ok((queries + keys + hidden * (heads * values + bias), latent + rotary))
    }

    /// One layer's parameters, and how many of them rest on each token.
    fn feed_forward(&self, hidden: f64, layer: u64) -> Result<(f64, f64), Invalid> {
        let gated = |inner: f64, bias: f64| 3.0 * hidden * inner + bias * (2.0 * inner + hidden);
        let mlp_bias =
            if self.is(&["llama", "deepseek_v2"]) { self.has("mlp_bias", false) } else { 0.0 };
        let is_sparse = match self.kind {
            "mixtral" | "olmoe" | "gpt_oss" => true,
            "qwen2_moe" | "qwen3_moe" => {
                let dense = self.fields.get("mlp_only_layers").and_then(Value::as_array);
                let step = self.optional("decoder_sparse_step")?.unwrap_or(1.0) as u64;
                (layer + 1).is_multiple_of(step)
                    && dense.is_none_or(|dense| !dense.contains(&layer.into()))
            }
            "deepseek_v2" | "deepseek_v3" => {
                let default = if self.is(&["deepseek_v3"]) { 3.0 } else { 0.0 };
                layer as f64 >= self.optional("first_k_dense_replace")?.unwrap_or(default)
            }
            _ => false,
        };
        if !is_sparse {
            let inner = match self.kind {
                "gpt2" => self.optional("n_inner")?.unwrap_or(4.0 * hidden),
                _ => self.size(&["intermediate_size"])?,
            };
            let is_gated = !self.is(&["gpt2", "gpt_neox"]);
            return Ok((
                if is_gated {
                    gated(inner, mlp_bias)
                } else {
                    2.0 * hidden * inner + inner + hidden
                },
                0.0,
            ));
        }
        let experts = self.size(&["num_local_experts", "num_experts", "n_routed_experts"])?;
        let chosen = self.size(&["num_experts_per_tok", "experts_per_token"])?.min(experts);
        let is_full_width = self.is(&["mixtral", "olmoe", "gpt_oss"]);
        let inner = self.size(&[if is_full_width {
            "intermediate_size"
        } else {
            "moe_intermediate_size"
        }])?;
        let bias = f64::from(self.is(&["gpt_oss"]));
        let shared = match self.kind {
            "qwen2_moe" => gated(self.size(&["shared_expert_intermediate_size"])?, 0.0) + hidden,
            "deepseek_v2" | "deepseek_v3" => {
                gated(inner * self.size(&["n_shared_experts"])?, mlp_bias)
            }
            _ => 0.0,
        };
        let expert = gated(inner, bias);
        Ok((experts * (expert + hidden + bias) + shared, (experts - chosen) * expert))
    }
}
