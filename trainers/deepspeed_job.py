"""DeepSpeed with ZeRO stage 2 on two ranks, and the engine's own saves and loads."""

import deepspeed
import progress
import torch

# Gloo does the same work, and needs no compiler.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")

model = progress.network()
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters()),
    config={
        "train_micro_batch_size_per_gpu": progress.BATCH,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    },
)
engine.load_checkpoint(progress.OUT)
leads = engine.global_rank == 0
if leads:
    progress.started(engine.global_steps)

for _ in range(engine.global_steps // progress.STEPS_PER_EPOCH, progress.EPOCHS):
    for points, labels in progress.batches(seed=engine.global_rank):
        engine.backward(torch.nn.functional.cross_entropy(engine(points), labels))
        engine.step()
        if leads:
            progress.stepped(engine.global_steps)
    engine.save_checkpoint(progress.OUT)

if leads:
    progress.finished(model.state_dict())
deepspeed.comm.destroy_process_group()
