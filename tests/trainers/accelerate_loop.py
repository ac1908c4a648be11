"""Accelerate's `save_state`, with automatic names and a limit."""

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from network import Network
from task import OUT, SAVE_EVERY, STEPS, batch, newest, report

set_seed(0)
project = ProjectConfiguration(str(OUT), automatic_checkpoint_naming=True, total_limit=2)
accelerator = Accelerator(cpu=True, project_config=project)
model = Network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)

last, number = newest("checkpoints/checkpoint_*")
if last:
    accelerator.load_state()
    project.iteration = number + 1

for step in range(project.iteration * SAVE_EVERY + 1, STEPS + 1):
    accelerator.backward(model(torch.tensor(batch(step)))["loss"])
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if step % SAVE_EVERY == 0:
        accelerator.save_state()
report(model.parameters())
