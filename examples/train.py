"""Trains a small byte-level GPT-2 on Python's standard library, on a CPU, with no download.

An ordinary Hugging Face Trainer script: run it again and it resumes from its output folder.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from torch.utils.data import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils.logging import disable_progress_bar

CONTEXT = 64


class SourceCode(Dataset[dict[str, torch.Tensor]]):
    """The standard library's top-level modules, in pieces of CONTEXT bytes."""

    def __init__(self) -> None:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        self.text = b"".join(module.read_bytes() for module in modules)

    def __len__(self) -> int:
        return len(self.text) // CONTEXT

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        tokens = torch.tensor(list(self.text[index * CONTEXT : (index + 1) * CONTEXT]))
        return {"input_ids": tokens, "labels": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="out", help="the folder for checkpoints and the model")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    options = parser.parse_args()

    disable_progress_bar()
    set_seed(0)
    # The order of a floating-point sum depends on the number of threads.
    torch.set_num_threads(1)
    config = GPT2Config(
        vocab_size=256,
        n_positions=CONTEXT,
        n_embd=96,
        n_layer=2,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
        tie_word_embeddings=False,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    arguments = TrainingArguments(
        output_dir=options.out,
        max_steps=options.steps,
        per_device_train_batch_size=8,
        learning_rate=2e-3,
        logging_steps=options.save_every,
        save_steps=options.save_every,
        save_total_limit=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(model=model, args=arguments, train_dataset=SourceCode())
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.out))
    trainer.save_model()


if __name__ == "__main__":
    main()
