"""A job that computes and saves: `saver.py CHECKPOINT OUT STYLE` prints the seconds of a save."""

import json
import shutil
import statistics
import sys
import time
from pathlib import Path

import torch
from rig import warm_memory
from safetensors.torch import load_file, save_file

SAVES = 4
# Short enough that Tender is still storing one checkpoint when the next is saved.
COMPUTE_SECONDS = 1


def main(checkpoint: Path, out: Path, style: str) -> None:
    weights = {
        name: held.clone() for name, held in load_file(checkpoint / "model.safetensors").items()
    }
    optimizer = torch.load(checkpoint / "optimizer.pt")
    moments = [held for state in optimizer["state"].values() for held in state.values()]
    out.mkdir(exist_ok=True)
    seconds, matrix = [], torch.rand(512, 512)
    for step in range(SAVES + 1):
        for held in (*weights.values(), *moments):
            held *= 1.001
        until = time.monotonic() + COMPUTE_SECONDS
        while time.monotonic() < until:
            matrix @ matrix
        warm_memory()
        folder, start = out / f"checkpoint-{step}", time.perf_counter()
        if style == "one-file":
            torch.save({"step": step, "model": weights, "optimizer": optimizer}, out / "ckpt.pt")
        else:
            folder.mkdir()
            save_file(weights, folder / "model.safetensors")
            torch.save(optimizer, folder / "optimizer.pt")
            (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
            shutil.rmtree(out / f"checkpoint-{step - 2}", ignore_errors=True)
        seconds.append(time.perf_counter() - start)
    (out / "done").touch()
    # During the first save Tender has nothing to do.
    print(statistics.mean(seconds[1:]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
