"""`tune run full_finetune_single_device`, with `resume_from_checkpoint` if there is a save."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import progress
import torch
from safetensors.torch import load_file, save_file
from torchtune._cli.tune import main
from torchtune.models.convert_weights import tune_to_hf
from torchtune.models.llama2 import llama2

OUT, BASE = Path(progress.OUT), Path("base")
HEADS, WIDTH, LENGTH, VOCABULARY = 2, 32, 16, 64


def model():
    return llama2(VOCABULARY, 1, HEADS, HEADS, WIDTH, LENGTH, intermediate_dim=2 * WIDTH)


def tokenizer():
    return SimpleNamespace(pad_id=0)


def dataset(_tokenizer):
    return [{"tokens": row, "labels": row} for row in progress.tokens(LENGTH, VOCABULARY).tolist()]


class Progress:
    """The recipe's metric logger."""

    has_started = False

    def log_dict(self, payload, step):
        if not self.has_started:
            self.has_started = True
            progress.started(step - 1)
        progress.stepped(step)

    def log_config(self, config):
        pass

    def close(self):
        pass


def write_base_model():
    torch.manual_seed(0)
    BASE.mkdir(exist_ok=True)
    weights = tune_to_hf(model().state_dict(), HEADS, HEADS, WIDTH)
    save_file(weights, BASE / "model.safetensors")
    shape = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "hidden_size": WIDTH}
    (BASE / "config.json").write_text(json.dumps({"model_type": "llama", **shape}))


def newest_weights():
    saves = OUT.glob("epoch_*/*.safetensors")
    return max(saves, key=lambda path: int(path.parent.name.split("_")[1]), default=None)


if __name__ == "__main__":
    write_base_model()
    sys.argv[1:] = [
        "run",
        "full_finetune_single_device",
        "--config",
        str(Path(__file__).with_name("torchtune.yaml")),
        f"output_dir={OUT}",
        f"checkpointer.checkpoint_dir={BASE}",
        f"epochs={progress.EPOCHS}",
        f"batch_size={progress.BATCH}",
    ]
    if weights := newest_weights():
        files = f"checkpointer.checkpoint_files=[{weights.relative_to(OUT)}]"
        sys.argv += ["resume_from_checkpoint=True", files]
    try:
        main()
    except SystemExit as end:
        if end.code:
            raise
    progress.finished(load_file(newest_weights()))
