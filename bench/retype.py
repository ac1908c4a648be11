"""`retype.py CORPUS FOLDER` writes weights and tokens as other types, and prints zstd's sizes."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
import torch
import zstandard
from safetensors.torch import load_file, save_file


def scaled(weight: torch.Tensor, largest: int) -> torch.Tensor:
    return weight / weight.abs().amax(1, keepdim=True) * largest


CASTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "fp16": lambda weight: weight.half(),
    "fp8": lambda weight: scaled(weight, 448).to(torch.float8_e4m3fn),
    "int8": lambda weight: scaled(weight, 127).round().to(torch.int8),
}


def save_quantised(weights: dict[str, torch.Tensor], kind: str, path: Path) -> None:
    writer, code = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    for name, weight in weights.items():
        writer.add_tensor(name, gguf.quantize(weight.numpy(), code), raw_dtype=code)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(corpus: Path, out: Path) -> None:
    out.mkdir()
    loaded = load_file(corpus / "full/checkpoint-45/model.safetensors")
    weights = {name: weight for name, weight in loaded.items() if weight.dim() == 2}
    for kind, cast in CASTS.items():
        save_file({name: cast(it) for name, it in weights.items()}, out / f"{kind}.safetensors")
    for kind in ("Q8_0", "Q4_0"):
        save_quantised(weights, kind, out / f"{kind}.gguf")
    tokens = np.fromfile(corpus / "text/v1/train.bin", "<u2")
    tokens.tofile(out / "tokens-u16.bin")
    tokens.astype("<u4").tofile(out / "tokens-u32.bin")
    np.save(out / "tokens-i64.npy", tokens.astype("<i8"))
    files = sorted(out.iterdir())
    print(json.dumps({path.name: len(zstandard.compress(path.read_bytes())) for path in files}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
