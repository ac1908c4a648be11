"""Data-parallel training that saves with `torch.distributed.checkpoint`."""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from network import Network
from task import OUT, SAVE_EVERY, STEPS, batch, newest, report
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--async-save", action="store_true")
options = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
# A save in the background must not share a group with the gradients.
savers = dist.new_group(backend="gloo")
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(Network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def state():
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, f"generator{rank}": torch.get_rng_state()}


last, done = newest("step-*")
if last:
    loaded = state()
    dcp.load(loaded, checkpoint_id=last)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    torch.set_rng_state(loaded[f"generator{rank}"])

saving = None
for step in range(done + 1, STEPS + 1):
    model(torch.tensor(batch(step, rank)))["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % SAVE_EVERY == 0:
        if saving:
            saving.result()
        save = dcp.async_save if options.async_save else dcp.save
        result = save(state(), checkpoint_id=OUT / f"step-{step}", process_group=savers)
        saving = result if options.async_save else None
if saving:
    saving.result()
if rank == 0:
    report(model.parameters())
dist.barrier()
dist.destroy_process_group()
