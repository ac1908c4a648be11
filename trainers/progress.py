"""What the jobs share: their length, a small task, and how they report to main.py."""

import hashlib
import os
import time

import torch

OUT = "out"
EPOCHS = 6
STEPS_PER_EPOCH = 4
BATCH = 8
FEATURES = 16
SAVES_BEFORE_PAUSE = 3


def report(line):
    """Goes to a file as well, since some launchers repeat or drop what their workers print."""
    print(line, flush=True)
    with open(os.environ["TRAINERS_REPORT"], "a") as file:
        file.write(f"{line}\n")


def started(step):
    """`step` is the trainer's own count, after it has resumed."""
    report(f"started {step}")


def stepped(step, steps_per_save=STEPS_PER_EPOCH):
    """Waits half-way between saves: for a second, or with TRAINERS_PAUSE=1 once until killed."""
    saves, since = divmod(step, steps_per_save)
    if since != steps_per_save // 2:
        return
    if saves == SAVES_BEFORE_PAUSE and os.environ.get("TRAINERS_PAUSE") == "1":
        report(f"paused {step}")
        time.sleep(600)
    time.sleep(1)


def finished(weights):
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        # Two runs that both diverged would have the same digest.
        if not tensor.isfinite().all():
            raise ValueError(f"{name} is not finite")
        digest.update(name.encode())
        digest.update(tensor.detach().contiguous().numpy().tobytes())
    report(f"finished {digest.hexdigest()}")


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(FEATURES, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2)]
    return torch.nn.Sequential(*layers)


def examples(shape=(FEATURES,), seed=0):
    """An epoch of points, each labelled with the sign of its sum."""
    generator = torch.Generator().manual_seed(seed)
    points = torch.randn(STEPS_PER_EPOCH * BATCH, *shape, generator=generator)
    return torch.utils.data.TensorDataset(points, (points.flatten(1).sum(1) > 0).long())


def batches(shape=(FEATURES,), seed=0):
    return torch.utils.data.DataLoader(examples(shape, seed), batch_size=BATCH)


def tokens(length, vocabulary):
    """An epoch of rows of tokens, none of them 0."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, vocabulary, (STEPS_PER_EPOCH * BATCH, length), generator=generator)
