"""The real Hugging Face Trainer on a GPT-2 of 38 million parameters: `trainer.py OUT` prints the
mean seconds of a save, which is 460 MB."""

import statistics
import sys
import time
from typing import Any

import torch
from rig import warm_memory
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

SAVES = 3
STEPS_BETWEEN = 4


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.start = 0.0
        self.seconds: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:
            warm_memory(1 << 30)
            self.start = time.perf_counter()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def main(out: str) -> None:
    config = GPT2Config(vocab_size=256, n_positions=128, n_embd=512, n_layer=12, n_head=8)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (64, 128))]
    arguments = TrainingArguments(
        out,
        max_steps=SAVES * STEPS_BETWEEN,
        save_steps=STEPS_BETWEEN,
        save_total_limit=2,
        per_device_train_batch_size=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    stopwatch = Stopwatch()
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[stopwatch]).train()
    print(statistics.mean(stopwatch.seconds))


if __name__ == "__main__":
    main(sys.argv[1])
