"""Saves seeded mixes of tensors in `out`, which defers them, and in `plain`, and compares the two.

It needs only PyTorch and safetensors, so that it can be run under any version of them.
"""

import argparse
import filecmp
import os
import random
import string
from collections import OrderedDict
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from _tender_probe.draft import Draft

NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
FLAT = [getattr(torch, name) for name in [*NAMES.split(), "float8_e4m3fn", "float8_e5m2"]]
DTYPES = sorted({one for one in vars(torch).values() if isinstance(one, torch.dtype)}, key=str)
dice, deferred = random.Random(0), []


class Tagged(torch.Tensor):
    pass


def can_save(dtype):
    try:
        torch.save(dense([dtype]), os.devnull)
    except Exception:
        return False
    return "q" not in str(dtype)


def dense(dtypes):
    dtype, shape = (
        dice.choice(dtypes),
        dice.choice([(), (0,), (3, 0), (7,), (96, 100), (301, 7, 33)]),
    )
    count = torch.Size(shape).numel() * dtype.itemsize
    data = torch.randint(0, 2 if dtype == torch.bool else 256, (count + 16,), dtype=torch.uint8)
    return data[:count].clone().view(dtype).reshape(shape)


def unusual():
    base = torch.randn(200, 150)
    # PyTorch takes bytes that begin so for one of its own checksums.
    lookalike = torch.tensor([*b"PK\x07\x08", *range(1, 200)] * 200, dtype=torch.uint8)
    return dice.choice(
        [
            [base, base[5:9], base.t(), base[::3, 1::2]],
            base[100].expand(4, 150),
            torch.nn.Parameter(base),
            base.as_subclass(Tagged),
            base.relu().to_sparse(),
            torch.quantize_per_tensor(base, 0.1, 3, torch.qint8),
            base.untyped_storage(),
            torch.randn(2, 30, 20, 20).to(memory_format=torch.channels_last),
            torch.randn(9000, dtype=torch.complex64).conj(),
            [lookalike, lookalike[:12].clone()],
            bytes(range(256)) * 400,
        ]
    )


def word():
    return "".join(dice.choices(string.ascii_lowercase, k=dice.randint(4, 30)))


def compare(save, name):
    for folder in ("plain", "out"):
        save(dice.choice([str, Path])(f"{folder}/{name}"))
    names = [name]
    if os.path.isdir(f"out/{name}"):
        names = [f"{name}/{one}" for one in os.listdir(f"plain/{name}") if one != ".metadata"]
    for name in names:
        assert filecmp.cmp(f"plain/{name}", f"out/{name}", shallow=False), name
        assert os.stat(f"plain/{name}").st_mode == os.stat(f"out/{name}").st_mode, name


def trial(dtypes):
    mix = OrderedDict(
        (word(), unusual() if dice.random() < 0.4 else dense(dtypes)) for _ in range(9)
    )
    compare(lambda path: torch.save(mix, path), word() + dice.choice([".pt", "", ".a.b", "é.pt"]))
    flat = {word() + dice.choice(["", '"', "\n", "é"]): dense(FLAT) for _ in range(9)}
    flat["rows"] = torch.randn(300, 100)[50:]
    notes = dice.choice([None, {"format": "pt"}])
    compare(lambda path: safetensors.torch.save_file(flat, path, notes), word() + ".safetensors")
    state = {"step": 3, **{word(): dense(FLAT[1:-2]) for _ in range(9)}}
    compare(lambda path: dcp.save(state, checkpoint_id=path), word())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("trials", type=int)
    parser.add_argument("--huge", action="store_true", help="also a file of over 4 GiB")
    options, commit = parser.parse_args(), Draft.commit
    Draft.commit = lambda draft: (commit(draft), deferred.append(draft.path))
    torch.manual_seed(0)
    os.makedirs("plain")
    dtypes = [*filter(can_save, DTYPES)]
    for _ in range(options.trials):
        trial(dtypes)
    if hasattr(torch.serialization, "set_crc32_options"):
        torch.serialization.set_crc32_options(False)
        trial(dtypes)
        torch.serialization.set_crc32_options(True)
    if options.huge:
        huge = [torch.randn(9000), torch.arange((1 << 29) + 9), torch.randn(9000), torch.ones(1)]
        compare(lambda path: torch.save(huge, path), "huge.pt")
    print(sum("trial.bin" not in path for path in deferred))


if __name__ == "__main__":
    main()
