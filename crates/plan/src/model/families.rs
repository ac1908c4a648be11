//! The known families: how each differs from Llama, and its class's defaults in `transformers`.
//!
//! To add one, add a row here and a case to `tests/test_plan_models.py`.

use self::Feature::{
    Classic, DeltaNet, ExpertBiases, FourNorms, FullNorms, GatedQueries, HeadNorms, Mamba,
    NoOutputBias, Sinks,
};
use super::fields::{CHOSEN, EXPERTS, Setting};
use super::vision::Tower;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Feature {
    /// As in GPT-2: norms have biases, the feed-forward has no gate, and heads are not grouped.
    Classic,
    /// A layer has a norm after each of its halves, as well as before.
    FourNorms,
    /// Queries and keys have norms, as wide as one head.
    HeadNorms,
    /// Queries and keys have norms, as wide as all of the heads.
    FullNorms,
    /// The query projection also makes a gate for the output.
    GatedQueries,
    /// `attention_bias` does not apply to the output projection.
    NoOutputBias,
    /// Each head has one learned attention sink.
    Sinks,
    /// The experts and the router have biases.
    ExpertBiases,
    /// Some layers have a gated delta network in place of attention.
    DeltaNet,
    /// Some layers have Mamba-2 in place of attention.
    Mamba,
}

#[derive(Clone, Copy)]
pub(super) struct Family {
    /// The family's `model_type`.
    pub(super) name: &'static str,
    /// The defaults of [`SIZES`]. A zero is worked out from the others.
    sizes: [u32; 7],
    pub(super) features: &'static [Feature],
    /// The other keys that the family reads.
    others: &'static [Setting],
}

impl Family {
    pub(super) fn settings(&self) -> Vec<Setting> {
        SIZES.into_iter().zip(self.sizes).chain(self.others.iter().copied()).collect()
    }
}

const fn family(
    name: &'static str,
    sizes: [u32; 7],
    features: &'static [Feature],
    others: &'static [Setting],
) -> Family {
    Family { name, sizes, features, others }
}

const SIZES: [&str; 7] = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
];

pub(super) const TIE: &str = "tie_word_embeddings";
pub(super) const EXPERT_WIDTH: &str = "moe_intermediate_size";
pub(super) const SHARED_EXPERTS: &str = "n_shared_experts";
pub(super) const GATED_SHARED_WIDTH: &str = "shared_expert_intermediate_size";
pub(super) const SHARED_WIDTH: &str = "shared_intermediate_size";
pub(super) const DENSE_FIRST: &str = "first_k_dense_replace";

const TIED: Setting = (TIE, 1);
const BIAS_OFF: Setting = ("attention_bias", 0);
const BIAS_ON: Setting = ("attention_bias", 1);
const QKV_BIAS_ON: Setting = ("qkv_bias", 1);
const MLP_BIAS_OFF: Setting = ("mlp_bias", 0);
const SPARSE_STEP: Setting = ("decoder_sparse_step", 1);
const ATTENTION_STEP: Setting = ("full_attention_interval", 4);

#[rustfmt::skip]
pub(super) const FAMILIES: &[Family] = &[
    family("llama", [32000, 4096, 11008, 32, 32, 0, 0], &[], &[BIAS_OFF, MLP_BIAS_OFF]),
    family("llama4_text", [202048, 5120, 8192, 48, 40, 8, 128], &[],
        &[BIAS_OFF, (EXPERTS, 16), (CHOSEN, 1), (SHARED_EXPERTS, 1), ("intermediate_size_mlp", 16384), ("interleave_moe_layer_step", 1)]),
    family("mistral", [32000, 4096, 14336, 32, 32, 8, 0], &[], &[]),
    family("ministral", [32000, 4096, 14336, 32, 32, 8, 0], &[], &[]),
    family("ministral3", [131072, 4096, 14336, 34, 32, 8, 128], &[], &[]),
    family("mixtral", [32000, 4096, 14336, 32, 32, 8, 0], &[], &[(EXPERTS, 8), (CHOSEN, 2)]),
    family("qwen2", [151936, 4096, 22016, 32, 32, 32, 0], &[], &[QKV_BIAS_ON]),
    family("qwen2_moe", [151936, 2048, 5632, 24, 16, 16, 0], &[],
        &[QKV_BIAS_ON, (EXPERTS, 60), (CHOSEN, 4), (EXPERT_WIDTH, 1408), (GATED_SHARED_WIDTH, 5632), SPARSE_STEP]),
    family("qwen2_vl_text", [152064, 8192, 29568, 80, 64, 8, 0], &[], &[QKV_BIAS_ON]),
    family("qwen3", [151936, 4096, 22016, 32, 32, 32, 128], &[HeadNorms], &[BIAS_OFF]),
    family("qwen3_moe", [151936, 2048, 6144, 24, 32, 4, 0], &[HeadNorms],
        &[BIAS_OFF, (EXPERTS, 128), (CHOSEN, 8), (EXPERT_WIDTH, 768), SPARSE_STEP]),
    family("qwen3_vl_moe_text", [151936, 2048, 5632, 24, 16, 16, 0], &[HeadNorms],
        &[BIAS_OFF, (EXPERTS, 60), (CHOSEN, 4), (EXPERT_WIDTH, 1408), SPARSE_STEP]),
    family("qwen3_next", [151936, 2048, 5632, 48, 16, 2, 256], &[HeadNorms, GatedQueries, DeltaNet],
        &[BIAS_OFF, ATTENTION_STEP, (EXPERTS, 512), (CHOSEN, 10), (EXPERT_WIDTH, 512), (GATED_SHARED_WIDTH, 512), SPARSE_STEP]),
    family("qwen3_5_text", [248320, 4096, 12288, 32, 16, 4, 256], &[HeadNorms, GatedQueries, DeltaNet], &[BIAS_OFF, ATTENTION_STEP]),
    family("qwen3_5_moe_text", [248320, 2048, 0, 40, 16, 2, 256], &[HeadNorms, GatedQueries, DeltaNet],
        &[BIAS_OFF, ATTENTION_STEP, (EXPERTS, 256), (CHOSEN, 8), (EXPERT_WIDTH, 512), (GATED_SHARED_WIDTH, 512)]),
    family("gemma", [256000, 3072, 24576, 28, 16, 16, 256], &[], &[TIED, BIAS_OFF]),
    family("gemma2", [256000, 2304, 9216, 26, 8, 4, 256], &[FourNorms], &[TIED, BIAS_OFF]),
    family("gemma3_text", [262208, 2304, 9216, 26, 8, 4, 256], &[FourNorms, HeadNorms], &[TIED, BIAS_OFF]),
    family("phi3", [32064, 3072, 8192, 32, 32, 0, 0], &[], &[]),
    family("olmo2", [50304, 4096, 11008, 32, 32, 0, 0], &[FullNorms], &[BIAS_OFF]),
    family("olmo3", [50304, 4096, 11008, 32, 32, 0, 0], &[FullNorms], &[BIAS_OFF]),
    family("olmoe", [50304, 2048, 2048, 16, 16, 0, 0], &[FullNorms], &[BIAS_OFF, (EXPERTS, 64), (CHOSEN, 8)]),
    family("smollm3", [128256, 2048, 11008, 36, 16, 4, 0], &[], &[TIED, BIAS_OFF, MLP_BIAS_OFF]),
    family("granite", [32000, 4096, 11008, 32, 32, 0, 0], &[], &[BIAS_OFF, MLP_BIAS_OFF]),
    family("granitemoe", [32000, 4096, 11008, 32, 32, 0, 0], &[], &[BIAS_OFF, (EXPERTS, 8), (CHOSEN, 2)]),
    family("granitemoeshared", [32000, 4096, 11008, 32, 32, 0, 0], &[], &[BIAS_OFF, (EXPERTS, 8), (CHOSEN, 2), (SHARED_WIDTH, 0)]),
    family("granitemoehybrid", [32000, 4096, 11008, 32, 32, 0, 0], &[Mamba], &[BIAS_OFF, (EXPERTS, 8), (CHOSEN, 2), (SHARED_WIDTH, 1024)]),
    family("glm", [151552, 4096, 13696, 40, 32, 2, 128], &[NoOutputBias], &[BIAS_ON]),
    family("glm4", [151552, 4096, 13696, 40, 32, 2, 128], &[NoOutputBias, FourNorms], &[BIAS_ON]),
    family("glm4_moe", [151552, 4096, 10944, 46, 96, 8, 0], &[NoOutputBias],
        &[BIAS_OFF, ("use_qk_norm", 0), (EXPERTS, 128), (CHOSEN, 8), (EXPERT_WIDTH, 1408), (SHARED_EXPERTS, 1), (DENSE_FIRST, 1)]),
    family("glm4_moe_lite", [154880, 2048, 10240, 47, 20, 20, 0], &[],
        &[BIAS_OFF, (EXPERTS, 64), (CHOSEN, 4), (EXPERT_WIDTH, 1536), (SHARED_EXPERTS, 1), (DENSE_FIRST, 1),
            ("q_lora_rank", 768), ("qk_nope_head_dim", 192), ("v_head_dim", 256)]),
    family("gpt2", [50257, 768, 0, 12, 12, 0, 0], &[Classic], &[TIED, BIAS_ON, ("n_positions", 1024), ("n_inner", 0)]),
    family("gpt_neox", [50432, 6144, 24576, 44, 64, 0, 0], &[Classic], &[BIAS_ON]),
    family("gpt_oss", [201088, 2880, 2880, 36, 64, 8, 64], &[Sinks, ExpertBiases], &[BIAS_ON, (EXPERTS, 128), (CHOSEN, 4)]),
    family("deepseek_v2", [102400, 4096, 11008, 32, 32, 0, 0], &[],
        &[BIAS_OFF, MLP_BIAS_OFF, (EXPERTS, 64), (CHOSEN, 0), (EXPERT_WIDTH, 1407), (SHARED_EXPERTS, 2), (DENSE_FIRST, 0),
            ("q_lora_rank", 1536), ("qk_nope_head_dim", 128), ("v_head_dim", 128)]),
    family("deepseek_v3", [129280, 7168, 18432, 61, 128, 128, 0], &[],
        &[BIAS_OFF, (EXPERTS, 256), (CHOSEN, 8), (EXPERT_WIDTH, 2048), (SHARED_EXPERTS, 1), (DENSE_FIRST, 3),
            ("q_lora_rank", 1536), ("qk_nope_head_dim", 128), ("v_head_dim", 128)]),
];

/// A vision-language model's `model_type`, the family of its `text_config`, and its vision tower.
pub(super) const WITH_VISION: &[(&str, &str, Tower)] = &[
    ("gemma3", "gemma3_text", Tower::Siglip),
    ("llama4", "llama4_text", Tower::Llama4),
    ("mistral3", "mistral", Tower::Pixtral),
    ("qwen2_vl", "qwen2_vl_text", Tower::Qwen2),
    ("qwen2_5_vl", "qwen2_vl_text", Tower::Qwen25),
    ("qwen3_vl", "qwen3", Tower::Qwen3),
    ("qwen3_vl_moe", "qwen3_vl_moe_text", Tower::Qwen3),
    ("qwen3_5", "qwen3_5_text", Tower::Qwen35),
    ("qwen3_5_moe", "qwen3_5_moe_text", Tower::Qwen35),
];
