"""Ray Train v2 on two workers. A run with the same name and storage path resumes."""

import os
import tempfile
from pathlib import Path

import progress
import ray
import ray.train
import ray.train.torch
import torch


def train():
    model = progress.network()
    optimizer = torch.optim.AdamW(model.parameters())
    step = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            model.load_state_dict(torch.load(Path(folder, "model.pt")))
            optimizer.load_state_dict(torch.load(Path(folder, "optimizer.pt")))
            step = torch.load(Path(folder, "extra_state.pt"))["step"]
    rank = ray.train.get_context().get_world_rank()
    if rank == 0:
        progress.started(step)

    parallel = ray.train.torch.prepare_model(model)
    for _ in range(step // progress.STEPS_PER_EPOCH, progress.EPOCHS):
        for points, labels in progress.batches(seed=rank):
            loss = torch.nn.functional.cross_entropy(parallel(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if rank == 0:
                progress.stepped(step)
        # Ray leaves a checkpoint's files to the job. It places, lists and rotates the folders.
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if rank == 0:
                torch.save(model.state_dict(), Path(folder, "model.pt"))
                torch.save(optimizer.state_dict(), Path(folder, "optimizer.pt"))
                torch.save({"step": step}, Path(folder, "extra_state.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"loss": loss.item()}, checkpoint=checkpoint)
    if rank == 0:
        progress.finished(model.state_dict())


# Even with usage statistics off, Ray asks three clouds' metadata addresses where it is, unless it
# finds a cluster's settings in this file. The home folder is the one that main.py made.
if "TRAINERS_REPORT" not in os.environ:
    raise SystemExit("Run scripts/trainers ray")
(Path.home() / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

# It also asks about TPUs, on a machine that has any.
ray.init(
    address="local",
    num_cpus=2,
    num_gpus=0,
    resources={"TPU": 0},
    object_store_memory=100 << 20,
    include_dashboard=False,
)
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(
        name="tiny",
        storage_path=os.path.abspath(progress.OUT),
        checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
    ),
).fit()
ray.shutdown()
