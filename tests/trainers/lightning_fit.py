"""Lightning's `ModelCheckpoint`, which keeps the newest save and `last.ckpt`."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from network import Network
from task import OUT, SAVE_EVERY, STEPS, batch, report


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Network()

    def training_step(self, _):
        # Lightning does not save the state of the generator.
        torch.manual_seed(self.global_step)
        return self.network(torch.tensor(batch(self.global_step + 1)))["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


torch.manual_seed(0)
module = Module()
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=STEPS // SAVE_EVERY,
    callbacks=[ModelCheckpoint(OUT, save_last=True)],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
last = OUT / "last.ckpt"
epoch = torch.utils.data.DataLoader(range(SAVE_EVERY))
trainer.fit(module, epoch, ckpt_path=last if last.exists() else None)
report(module.parameters())
