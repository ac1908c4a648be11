"""Lightning keeps its best two checkpoints, and tests the best. It crashes unless it resumed."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from task import OUT

LOSSES = [0.9, 0.1, 0.5, 0.6, 0.3, 0.2]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, rows):
        return self.layer(rows).square().mean()

    def validation_step(self, _):
        self.log("val_loss", LOSSES[self.current_epoch])

    def test_step(self, _):
        pass

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


best = ModelCheckpoint(OUT, monitor="val_loss", save_top_k=2, save_last=True)
callbacks, last = [best], OUT / "last.ckpt"
if sys.argv[1] != "one folder":
    is_light = sys.argv[1] == "weights apart"
    best = ModelCheckpoint(
        OUT / "top", monitor="val_loss", save_top_k=2, save_weights_only=is_light
    )
    callbacks, last = [best, ModelCheckpoint(OUT / "new", save_last=True)], OUT / "new/last.ckpt"
has_resumed = last.exists()
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=len(LOSSES) if has_resumed else 4,
    callbacks=callbacks,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
loader = torch.utils.data.DataLoader(torch.ones(4, 4), 4)
trainer.fit(Module(), loader, loader, ckpt_path=last if has_resumed else None)
if not has_resumed:
    raise SystemExit(1)
trainer.test(dataloaders=loader, ckpt_path="best", verbose=False)
