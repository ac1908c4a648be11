"""`litgpt pretrain --resume auto`."""

import json
import sys

import litgpt.pretrain
import progress
from litgpt.__main__ import main
from litgpt.data import DataModule
from torch.utils.data import DataLoader

LENGTH, VOCABULARY = 16, 64
MODEL = {
    "name": "tiny",
    "block_size": LENGTH,
    "padded_vocab_size": VOCABULARY,
    "vocab_size": VOCABULARY,
    "n_layer": 1,
    "n_head": 2,
    "n_embd": 32,
}


class Tokens(DataModule):
    def connect(self, tokenizer=None, batch_size=1, max_seq_length=None):
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(progress.tokens(LENGTH + 1, VOCABULARY), batch_size=self.batch_size)

    def val_dataloader(self):
        return self.train_dataloader()


def with_progress(fit):
    """LitGPT has no callbacks, so its loop is wrapped. It resumes before that loop."""

    def wrapped(*, state, **options):
        progress.started(state["step_count"])
        optimizer = state["optimizer"].optimizer
        optimizer.register_step_post_hook(lambda *_: progress.stepped(state["step_count"] + 1))
        fit(state=state, **options)
        progress.finished(state["model"].state_dict())

    return wrapped


if __name__ == "__main__":
    steps = progress.EPOCHS * progress.STEPS_PER_EPOCH
    litgpt.pretrain.fit = with_progress(litgpt.pretrain.fit)
    sys.argv[1:] = [
        "pretrain",
        "tiny",
        f"--model_config={json.dumps(MODEL)}",
        f"--out_dir={progress.OUT}",
        "--resume=auto",
        "--data=litgpt_job.Tokens",
        "--precision=32-true",
        "--devices=1",
        "--logger_name=csv",
        f"--train.save_interval={progress.STEPS_PER_EPOCH}",
        f"--train.global_batch_size={progress.BATCH}",
        f"--train.micro_batch_size={progress.BATCH}",
        f"--train.max_tokens={steps * progress.BATCH * LENGTH}",
        "--train.lr_warmup_steps=2",
        "--eval.max_iters=1",
    ]
    main()
