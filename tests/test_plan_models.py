"""A plan's parameter counts, against what `transformers` builds."""

import json
import re

import pytest
from support.command import Tender
from support.jobs import need_modules

SMALL = {
    "vocab_size": 311,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
BIASED = {"attention_bias": True, "tie_word_embeddings": True, "head_dim": 16}
SPARSE = {"moe_intermediate_size": 20, "num_experts": 7, "num_experts_per_tok": 3}
LATENT = {
    "num_key_value_heads": 6,
    "moe_intermediate_size": 20,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 2,
    "kv_lora_rank": 12,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
}
# Each is also built with its class's defaults, which are those of a published model.
ODD = {
    "llama": BIASED | {"mlp_bias": True},
    "mistral": {"head_dim": 16},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen2": {"tie_word_embeddings": True},
    "qwen2_moe": SPARSE | {"shared_expert_intermediate_size": 30, "decoder_sparse_step": 2},
    "qwen3": BIASED,
    "qwen3_moe": SPARSE | BIASED | {"mlp_only_layers": [0, 3]},
    "gemma": BIASED | {"tie_word_embeddings": False},
    "gemma2": BIASED,
    "gemma3_text": BIASED,
    "phi3": {},
    "olmo2": {"attention_bias": True},
    "olmoe": {"num_experts": 7, "num_experts_per_tok": 3, "attention_bias": True},
    "gpt2": {"n_inner": 100, "n_positions": 33},
    "gpt_neox": {"attention_bias": False},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16},
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 18, "attention_bias": True, "n_group": 2},
}


@pytest.fixture
def tender(tmp_path):
    return Tender(tmp_path)


def model_of(tender, path):
    return tender.json("plan", "--model", path)["model"]


@pytest.mark.parametrize("size", ["small", "published"])
@pytest.mark.parametrize("kind", ODD)
def test_counts_equal_those_of_transformers(tender, kind, size):
    need_modules("transformers")
    import torch
    import transformers

    fields = SMALL | ODD[kind] if size == "small" else {}
    if (kind, size) == ("deepseek_v2", "published"):
        fields = {"num_experts_per_tok": 6}
    config = transformers.AutoConfig.for_model(kind, **fields)
    config.save_pretrained(tender.folder)
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config)
    total = built.num_parameters()
    routed = sum(p.numel() for name, p in built.named_parameters() if ".experts." in name)
    names = ("n_routed_experts", "num_local_experts", "num_experts")
    experts = next(filter(None, (getattr(config, name, None) for name in names)), 1)
    active = total - routed + routed * getattr(config, "num_experts_per_tok", 1) // experts
    counted = model_of(tender, "config.json")
    assert (counted["parameters"], counted["active_parameters"]) == (total, active)


def test_every_known_architecture_is_compared(tender):
    (tender.folder / "config.json").write_text('{"model_type": "mamba"}')
    said = tender("plan", "--model", "config.json", status=1).stderr
    assert '"mamba" is unknown' in said
    assert set(re.findall(r"\w+", said.rpartition(":")[2])) == set(ODD)


@pytest.mark.parametrize(
    ("kind", "values"),
    [("llama", 2 * 2 * 16), ("gpt2", 2 * 48), ("deepseek_v3", 12 + 4)],
    ids=["grouped", "dense", "latent"],
)
def test_the_kv_cache(tender, kind, values):
    config = {"model_type": kind} | SMALL | ODD[kind]
    (tender.folder / "config.json").write_text(json.dumps(config))
    assert model_of(tender, "config.json")["kv_bytes_per_token"] == 5 * values * 2


def test_counts_from_safetensors_headers(tender, model):
    import transformers

    built = transformers.AutoModelForCausalLM.from_pretrained(model)
    built.save_pretrained(tender.folder / "shards", max_shard_size="4MB")
    (tender.folder / "shards" / "config.json").unlink()
    assert len(list((tender.folder / "shards").glob("*.safetensors"))) > 1
    for path in (model, model / "model.safetensors", "shards"):
        counted = model_of(tender, path)
        assert counted["parameters"] == built.num_parameters()
        assert (counted["precision"], counted["bytes"]) == ("fp32", 4 * counted["parameters"])
    assert counted["kv_bytes_per_token"] is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_another_editor(tender, encoding):
    text = json.dumps({"model_type": "llama"} | SMALL, indent=2)
    (tender.folder / "clean.json").write_text(text)
    (tender.folder / "saved.json").write_text(text, encoding=encoding, newline="\r\n")
    assert model_of(tender, "saved.json") == model_of(tender, "clean.json")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("config.json", "", "not a config.json"),
        ("config.json", '{"hidden_size": 8}', "no model_type"),
        ("config.json", '{"model_type": "llama"}', "no hidden_size"),
        ("config.json", '{"model_type": "llama", "hidden_size": -8}', "hidden_size is -8"),
        ("config.json", '{"model_type": "llama", "architectures": ["Reward"]}', '"Reward"'),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_bad_model_file_is_named(tender, name, text, cause):
    (tender.folder / name).write_text(text)
    said = tender("plan", "--model", name, status=1).stderr
    assert name in said
    assert cause in said
