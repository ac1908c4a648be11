"""`load_model.py HOW SOURCE EXPECTED` loads a model into memory, and prints how long that took.

Imports come before the stopwatch starts, and the comparison with the file EXPECTED after it stops.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

Weights = dict[str, torch.Tensor]


def timed(load: Callable[[], Weights]) -> tuple[float, Weights]:
    start = time.perf_counter()
    weights = load()
    return time.perf_counter() - start, weights


def with_tensors(pool: str) -> tuple[float, Weights]:
    import tender

    return timed(lambda: tender.tensors("model", pool=pool))


def with_get(pool: str) -> tuple[float, Weights]:
    def load() -> Weights:
        subprocess.run(["tender", "--pool", pool, "get", "model", folder], check=True, stdout=2)
        # `load_file` maps the file, so its tensors are not yet the process's own memory.
        mapped = load_file(Path(folder) / "model.safetensors")
        return {name: tensor.clone() for name, tensor in mapped.items()}

    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:
        return timed(load)


def with_streamer(url: str) -> tuple[float, Weights]:
    import runai_model_streamer_s3  # noqa: F401
    from runai_model_streamer import SafetensorsStreamer

    start = time.perf_counter()
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(url, owned=True)
        weights = dict(streamer.get_tensors())
        # The tensors are the caller's by now, so the streamer's shutdown is not counted.
        return time.perf_counter() - start, weights


LOADERS = {"tensors": with_tensors, "get": with_get, "streamer": with_streamer}


def main(how: str, source: str, expected_file: str) -> None:
    seconds, found = LOADERS[how](source)
    expected = load_file(expected_file)
    if found.keys() != expected.keys():
        sys.exit(f"{how} differs in these names: {sorted(found.keys() ^ expected.keys())}")
    for name, tensor in expected.items():
        if found[name].dtype != tensor.dtype or not torch.equal(found[name], tensor):
            sys.exit(f"{how} loaded {name} wrongly")
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
