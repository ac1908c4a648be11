"""MMEngine's Runner, with its `CheckpointHook` and `resume=True`."""

import progress
import torch
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner


class Classifier(BaseModel):
    def __init__(self):
        super().__init__()
        self.network = progress.network()

    def forward(self, points, labels, mode):
        return {"loss": torch.nn.functional.cross_entropy(self.network(points), labels)}


class Progress(Hook):
    def before_train(self, runner):
        progress.started(runner.iter)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        progress.stepped(runner.iter + 1)


model = Runner(
    model=Classifier(),
    work_dir=progress.OUT,
    train_dataloader=progress.batches(),
    optim_wrapper={"optimizer": {"type": "AdamW", "lr": 1e-3}},
    param_scheduler={"type": "ExponentialLR", "gamma": 0.9},
    train_cfg={"by_epoch": True, "max_epochs": progress.EPOCHS},
    default_hooks={"checkpoint": {"type": "CheckpointHook", "interval": 1, "max_keep_ckpts": 2}},
    custom_hooks=[Progress()],
    randomness={"seed": 0},
    resume=True,
).train()
progress.finished(model.state_dict())
