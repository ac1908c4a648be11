"""timm's `CheckpointSaver` and `resume_checkpoint`. Its training script is not in its package."""

from pathlib import Path

import progress
import timm
import timm.optim
import timm.utils
import torch

OUT = Path(progress.OUT)
OUT.mkdir(exist_ok=True)

timm.utils.random_seed(0)
model = timm.create_model("test_resnet", num_classes=2)
optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=1e-3)
saver = timm.utils.CheckpointSaver(
    model, optimizer, checkpoint_dir=OUT, recovery_dir=OUT, decreasing=True, max_history=2
)
first = 0
if (last := OUT / "last.pth.tar").exists():
    first = timm.models.resume_checkpoint(model, str(last), optimizer)
    saver.load_state_dict_from_checkpoint(str(last))
step = first * progress.STEPS_PER_EPOCH
progress.started(step)

for epoch in range(first, progress.EPOCHS):
    for images, labels in progress.batches((3, 32, 32)):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        progress.stepped(step)
    timm.utils.update_summary(
        epoch, {"loss": loss.item()}, {}, OUT / "summary.csv", write_header=epoch == 0
    )
    saver.save_checkpoint(epoch, metric=loss.item())
progress.finished(model.state_dict())
