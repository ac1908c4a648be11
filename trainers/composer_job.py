"""Composer's Trainer, with `autoresume`."""

import progress
import torch
from composer import Callback, Trainer
from composer.models import ComposerClassifier


class Progress(Callback):
    def fit_start(self, state, logger):
        progress.started(int(state.timestamp.batch))

    def batch_end(self, state, logger):
        progress.stepped(int(state.timestamp.batch))


model = ComposerClassifier(progress.network(), num_classes=2)
Trainer(
    model=model,
    train_dataloader=progress.batches(),
    optimizers=torch.optim.AdamW(model.parameters()),
    max_duration=f"{progress.EPOCHS}ep",
    device="cpu",
    seed=1,
    run_name="tiny",
    save_folder=progress.OUT,
    save_interval="1ep",
    autoresume=True,
    callbacks=[Progress()],
    progress_bar=False,
).fit()
progress.finished(model.state_dict())
