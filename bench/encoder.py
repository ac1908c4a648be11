"""The real Hugging Face Trainer on a small encoder: `encoder.py CORPUS OUT START LIMIT [async]`.

START is `published` or `scratch`, and LIMIT how many checkpoints stay in OUT, or 0 for all.
With `async`, it is changed to save with PyTorch's `async_save`.
Once a save is written it prints the step, and the times at which the call began and ended.
"""

import shutil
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
    TrainingArguments,
    set_seed,
)

SAVES, STEPS_BETWEEN, WINDOW_TOKENS = 6, 16, 64


class Timed(Trainer):
    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        warm_memory(1 << 30)
        began = time.time()
        super()._save_checkpoint(*arguments, **keywords)
        print("saved", self.state.global_step, began, time.time(), flush=True)


class Asynchronous(Trainer):
    pending: Any = None

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        import torch.distributed.checkpoint as dcp

        warm_memory(1 << 30)
        step, out, began = self.state.global_step, self.args.output_dir, time.time()
        if self.pending:
            self.pending.result()
        # Tied weights are saved once, as the Trainer does it.
        weights = {name: held.detach() for name, held in self.model.named_parameters()}
        parts = {"model": weights, "optimizer": self.optimizer}
        self.pending = dcp.async_save(parts, checkpoint_id=f"{out}/checkpoint-{step}")
        old = step - STEPS_BETWEEN * (self.args.save_total_limit or SAVES)
        shutil.rmtree(f"{out}/checkpoint-{old}", ignore_errors=True)
        ended = time.time()
        self.pending.add_done_callback(lambda _: print("saved", step, began, ended, flush=True))


def main(corpus: Path, out: str, is_new: bool, limit: int, is_async: bool) -> None:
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
    trainer = (Asynchronous if is_async else Timed)(
        model,
        arguments,
        train_dataset=[{"input_ids": window} for window in windows],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3),
    )
    trainer.train()
    if isinstance(trainer, Asynchronous):
        trainer.pending.result()


if __name__ == "__main__":
    corpus, out, start, limit, *flags = sys.argv[1:]
    main(Path(corpus), out, start == "scratch", int(limit), "async" in flags)
