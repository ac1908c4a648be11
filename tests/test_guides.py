"""The guide to a sweep works as it is printed, with the real Trainer and PEFT."""

import re
import subprocess
import sys
from pathlib import Path

from support import hub_fake, jobs
from support.frameworks import PATIENCE, VARIABLES
from support.trees import write

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
WORDS = ["</s>", "the", "cat", "dog", "sat", "ran", "on", "a", "mat", "log"]
LINES = "the cat sat on a mat\nthe dog ran on a log\n"

CHECK = """
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(tender.path("base"))
examples = [tokenizer(line, return_tensors="pt").input_ids for line in open("test.txt")]
print(float(sum(model(tokens, labels=tokens).loss for tokens in examples) / len(examples)))
"""


def tiny_repository(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="</s>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return jobs.read(folder) | {"onnx/model.onnx": b"not wanted"}


def test_the_guide_to_a_sweep(tender):
    jobs.need_modules("transformers", "peft")
    blocks = BLOCK.findall((ROOT / "docs/guides/sweep.md").read_text())
    files = {text.split()[1]: text for language, text in blocks if language != "bash"}
    write(tender.folder, files | {"corpus/train.txt": LINES * 8, "corpus/test.txt": LINES})
    script = "".join(text for language, text in blocks if language == "bash")
    variables = tender.variables | VARIABLES | {"PYTHONPATH": str(ROOT / "python")}
    options = {"env": variables, "timeout": PATIENCE, "text": True}

    with hub_fake.Hub(tiny_repository(tender.folder / "hub")) as hub:
        variables |= {"HF_ENDPOINT": hub.endpoint, "HF_HUB_OFFLINE": "0"}
        script = re.sub(r"hf://\S+", "hf://org/repo", script)
        printed = subprocess.check_output(["bash", "-ec", script], cwd=tender.folder, **options)

    assert "model.onnx" not in tender("files", "base").stdout
    ranking = tender.json("ls", "sweep/", "--sort", "test_loss")
    best = tender.json("show", "sweep/@best=test_loss")
    assert ranking[0]["ref"] == best["ref"] and best["ref"] in printed
    assert (best["run"], best["step"], best["base_model"]) == ("sweep/lr-1e-2", 30, "base@1")
    assert best["command"] == ["python", "train.py", "1e-2", "out/1e-2"]
    assert best["inputs"] == [
        {"ref": "stories@1", "path": str(tender.folder / "data")},
        {"ref": "base@1", "path": str(tender.folder / "base")},
    ]
    assert tender.json("show", "stories")["used_by_runs"] == ["sweep/lr-1e-2", "sweep/lr-1e-4"]

    kept = jobs.stored(tender, "sweep/lr-1e-2")
    assert [(one["step"], one["stripped"]) for one in kept] == [(20, True), (30, True)]
    assert jobs.stored(tender, "sweep/lr-1e-4") == []
    pruned = tender.json("ls", "sweep/lr-1e-4", "--trash")
    assert {one["step"] for one in pruned if "test_loss" in one["metrics"]} == {10, 20, 30}
    assert "test_loss, by step" in (tender.folder / "sweep.html").read_text()

    # Another machine has neither the base model's folder nor the cache.
    elsewhere = write(tender.folder / "elsewhere", {"test.txt": LINES})
    variables |= {"HOME": str(elsewhere), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", files["load.py"] + CHECK]
    loss = float(subprocess.check_output(command, cwd=elsewhere, **options))
    assert abs(loss - best["metrics"]["test_loss"]) < 1e-5
