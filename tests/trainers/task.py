"""What the training scripts here share. They know nothing of Tender, and resume from `out`."""

import hashlib
import json
from pathlib import Path

OUT = Path("out")
STEPS, SAVE_EVERY = 15, 3
WIDTH = 8


def batch_file(step, rank=0):
    return Path(f"data/{step}-{rank}.json")


def batch(step, rank=0):
    """Rows of WIDTH numbers. Steps count from 1."""
    return json.loads(batch_file(step, rank).read_text())


def newest(pattern):
    """The path in OUT with the highest number for the pattern's `*`, and that number."""
    prefix = Path(pattern).name.removesuffix("*")
    numbered = {int(path.name.removeprefix(prefix)): path for path in OUT.glob(pattern)}
    number = max(numbered, default=0)
    return numbered.get(number), number


def report(weights):
    digest = hashlib.sha256(json.dumps([tensor.tolist() for tensor in weights]).encode())
    print(f"weights {digest.hexdigest()}\n", end="", flush=True)
