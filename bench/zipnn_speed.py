"""ZipNN on one thread: `zipnn_speed.py FILE ROUNDS DTYPE` prints the seconds of each round."""

import json
import sys
import time
from pathlib import Path

from zipnn import ZipNN


def main(path: str, rounds: str, dtype: str) -> None:
    file = Path(path).read_bytes()
    # It takes whole elements only, so the safetensors header is left out.
    tensors = file[8 + int.from_bytes(file[:8], "little") :]
    coder = ZipNN(input_format="byte", bytearray_dtype=dtype, threads=1)
    seconds: dict[str, list[float]] = {"encode": [], "decode": []}
    for _ in range(int(rounds)):
        # It overwrites its input.
        copy = bytearray(tensors)
        start = time.perf_counter()
        coded = coder.compress(copy)
        middle = time.perf_counter()
        decoded = coder.decompress(coded)
        seconds["decode"].append(time.perf_counter() - middle)
        seconds["encode"].append(middle - start)
        assert bytes(decoded) == tensors
        del coded, decoded
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
