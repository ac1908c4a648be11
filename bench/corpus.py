"""Make the benchmark's corpus: about 10 GB of published weights and real checkpoints.

    base/    bf16 and fp32 weights, and a small encoder, as published
    full/    three checkpoints of a fine-tune: fp32 weights and AdamW state
    bf16/    the weights of those three, as bf16
    dcp/     the last of them again, saved by torch.distributed.checkpoint
    frozen/  three bf16 exports of a fine-tune that trains the last four blocks only
    text/    a JSONL dataset with its tokens, and a revision with 2% of the rows changed
    tuned/   a small encoder's fine-tune, saved 500 steps apart, as `full` and as `bf16`
    new/     the same encoder trained from scratch, likewise

The text is this interpreter's standard library, so the bytes repeat only for one
Python version, PyTorch build and CPU.
"""

import json
import random
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BertForMaskedLM

PUBLISHED = {"bf16": "HuggingFaceTB/SmolLM2-135M-Instruct", "fp32": "distilbert/distilgpt2"}
SAVED_STEPS = (15, 30, 45)
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DISTANT_STEPS = (500, 1000)
WINDOW_TOKENS = 128
ROW_LINES = 40

Rows = list[dict[str, str]]


def library_rows() -> Rows:
    library = Path(sysconfig.get_path("stdlib"))
    rows: Rows = []
    for name in sorted(path.relative_to(library) for path in library.rglob("*.py")):
        if "site-packages" in name.parts or "test" in name.parts or "sysconfigdata" in name.name:
            continue
        lines = (library / name).read_text("utf-8", "replace").splitlines(keepends=True)
        rows += (
            {"id": f"{name}:{first}", "text": "".join(lines[first : first + ROW_LINES])}
            for first in range(0, len(lines), ROW_LINES)
        )
    return rows


def revision_of(rows: Rows) -> Rows:
    """One row in fifty gains a neighbour, is edited or is dropped."""
    dice = random.Random(0)
    revised: Rows = []
    for row in rows:
        fate = dice.choice("+~-") if dice.random() < 0.02 else "="
        if fate in "=+":
            revised.append(row)
        if fate == "+":
            backwards = dice.choice(rows)["text"].splitlines(keepends=True)[::-1]
            revised.append({"id": row["id"] + "+", "text": "".join(backwards)})
        if fate == "~":
            revised.append({"id": row["id"], "text": row["text"].replace(" ", "  ", 1)})
    return revised


def save_text(rows: Rows, folder: Path) -> torch.Tensor:
    """Returns the tokens."""
    tokenizer: Any = AutoTokenizer.from_pretrained(PUBLISHED["bf16"])
    tokens: list[int] = []
    for ids in tokenizer([row["text"] for row in rows], verbose=False)["input_ids"]:
        tokens += [*ids, tokenizer.eos_token_id]
    with made(folder / "train.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    np.array(tokens, dtype="<u2").tofile(folder / "train.bin")
    return torch.tensor(tokens)


class FineTune:
    def __init__(self, trained_blocks: int | None = None) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(
            PUBLISHED["bf16"], dtype=torch.float32
        )
        if trained_blocks is not None:
            self.model.requires_grad_(False)
            self.model.model.layers[-trained_blocks:].requires_grad_(True)
        trained = [weight for weight in self.model.train().parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=2e-5, weight_decay=0.0, fused=True)

    def saves(self, tokens: torch.Tensor) -> Iterator[str]:
        """Trains, and pauses with a checkpoint's name at each step that is saved."""
        dice = random.Random(1)
        for step in range(1, SAVED_STEPS[-1] + 1):
            first = dice.randrange(len(tokens) - WINDOW_TOKENS)
            window = tokens[None, first : first + WINDOW_TOKENS]
            self.model(input_ids=window, labels=window, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            if step in SAVED_STEPS:
                yield f"checkpoint-{step}"


def export(model: Any, dtype: torch.dtype, folder: Path) -> None:
    weights = {name: held.detach().to(dtype) for name, held in model.named_parameters()}
    save_file(weights, made(folder / "model.safetensors"), metadata={"format": "pt"})


def save_both(model: Any, optimizer: torch.optim.Optimizer, out: Path, name: str) -> None:
    export(model, torch.float32, out / "full" / name)
    torch.save(optimizer.state_dict(), out / "full" / name / "optimizer.pt")
    export(model, torch.bfloat16, out / "bf16" / name)


def save_encoder(folder: Path) -> None:
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(ENCODER, name), made(folder / name))


def train_encoder(rows: Rows, is_new: bool, out: Path) -> None:
    """It learns to fill in masked tokens, at a constant rate after a short warm-up."""
    tokenizer: Any = AutoTokenizer.from_pretrained(ENCODER)
    texts = tokenizer([row["text"] for row in rows], verbose=False)["input_ids"]
    tokens = torch.tensor([token for text in texts for token in text])
    model: Any = (
        BertForMaskedLM(AutoConfig.from_pretrained(ENCODER))
        if is_new
        else BertForMaskedLM.from_pretrained(ENCODER)
    )
    rate, dice = 3e-4 if is_new else 2e-5, random.Random(1)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate, fused=True)
    for step in range(1, DISTANT_STEPS[-1] + 1):
        optimizer.param_groups[0]["lr"] = rate * min(1, step / 50)
        first = dice.randrange(len(tokens) - WINDOW_TOKENS)
        window, hidden = (
            tokens[first : first + WINDOW_TOKENS],
            dice.sample(range(WINDOW_TOKENS), 19),
        )
        masked = window.index_fill(0, torch.tensor(hidden), tokenizer.mask_token_id)
        guesses = model.cls(model.bert(masked[None]).last_hidden_state[0, hidden])
        torch.nn.functional.cross_entropy(guesses, window[hidden]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in DISTANT_STEPS:
            save_both(model, optimizer, out, f"checkpoint-{step}")


def made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    print(path, file=sys.stderr)
    return path


def make(corpus: Path) -> None:
    """The corpus appears under its name only when it is complete."""
    out = corpus.with_name(corpus.name + ".partial")
    shutil.rmtree(out, ignore_errors=True)
    torch.manual_seed(0)
    for dtype, model in PUBLISHED.items():
        weights = hf_hub_download(model, "model.safetensors")
        shutil.copyfile(weights, made(out / "base" / dtype / "model.safetensors"))
    save_encoder(out / "base" / "encoder")
    rows = library_rows()
    tokens = save_text(rows, out / "text" / "v1")
    save_text(revision_of(rows), out / "text" / "v2")

    full = FineTune()
    for name in full.saves(tokens):
        save_both(full.model, full.optimizer, out, name)
    state = dict(
        zip(("model", "optimizer"), get_state_dict(full.model, full.optimizer), strict=True)
    )
    dcp.save(state, checkpoint_id=out / "dcp" / name, no_dist=True)

    frozen = FineTune(trained_blocks=4)
    for name in frozen.saves(tokens):
        export(frozen.model, torch.bfloat16, out / "frozen" / name)
    train_encoder(rows, False, out / "tuned")
    train_encoder(rows, True, out / "new")
    out.rename(corpus)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python bench/corpus.py FOLDER")
    make(Path(sys.argv[1]))
