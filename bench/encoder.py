"""The real Hugging Face Trainer on a small encoder: `encoder.py CORPUS OUT START LIMIT`.

START is `published` or `scratch`, and LIMIT how many checkpoints stay in OUT, or 0 for all.
After each save it prints the step, and the times at which the save began and ended.
"""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from rig import warm_memory
from transformers import (
    AutoConfig,
    AutoTokenizer,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

SAVES, STEPS_BETWEEN, WINDOW_TOKENS = 6, 16, 64


class Stopwatch(TrainerCallback):
    start = 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:
            warm_memory(1 << 30)
            self.start = time.time()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        print("saved", state.global_step, self.start, time.time(), flush=True)


def main(corpus: Path, out: str, is_new: bool, limit: int) -> None:
    set_seed(0)
    # One core stands for the accelerator, and the other for the host.
    torch.set_num_threads(1)
    published, steps = corpus / "base/encoder", SAVES * STEPS_BETWEEN
    tokenizer: Any = AutoTokenizer.from_pretrained(published)
    with (corpus / "text/v1/train.jsonl").open() as file:
        tokens = tokenizer(file.read(10 * steps * WINDOW_TOKENS), verbose=False)["input_ids"]
    windows = torch.tensor(tokens[: steps * WINDOW_TOKENS]).view(steps, WINDOW_TOKENS)
    model = (
        BertForMaskedLM(AutoConfig.from_pretrained(published))
        if is_new
        else BertForMaskedLM.from_pretrained(published)
    )
    arguments = TrainingArguments(
        out,
        max_steps=steps,
        save_steps=STEPS_BETWEEN,
        save_total_limit=limit or None,
        per_device_train_batch_size=1,
        learning_rate=3e-4 if is_new else 2e-5,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=STEPS_BETWEEN,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": window} for window in windows],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3),
        callbacks=[Stopwatch()],
    ).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "scratch", int(sys.argv[4]))
