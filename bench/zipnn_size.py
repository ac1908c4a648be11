"""`zipnn_size.py DTYPE FOLDER...` prints the bytes that ZipNN stores for each folder.

Each file is a delta against the same file in the folder before, where that is smaller.
"""

import json
import sys
from pathlib import Path

from zipnn import ZipNN


def aligned(path: Path) -> bytes:
    """It takes whole elements only, so a safetensors header is left out."""
    file = path.read_bytes()
    start = 8 + int.from_bytes(file[:8], "little") if path.suffix == ".safetensors" else 0
    return file[start:] + bytes(-(len(file) - start) % 4)


def size(path: Path, before: Path | None, dtype: str) -> int:
    data = aligned(path)
    # It overwrites its input.
    sizes = [len(ZipNN(input_format="byte", bytearray_dtype=dtype).compress(bytearray(data)))]
    if before and len(base := aligned(before / path.name)) == len(data):
        coder = ZipNN(input_format="byte", bytearray_dtype=dtype, delta_compressed_type="byte")
        sizes.append(len(coder.compress(data, delta_second_data=base)))
    return min(sizes)


def main(dtype: str, *names: str) -> None:
    folders = [Path(name) for name in names]
    pairs = zip(folders, [None, *folders], strict=False)
    print(json.dumps([sum(size(path, old, dtype) for path in new.iterdir()) for new, old in pairs]))


if __name__ == "__main__":
    main(*sys.argv[1:])
