"""Writes starting inputs for the fuzzers to fuzz/corpus/, from real libraries and a real pool."""

import io
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import zstandard
from reader.restore import PATCH, Pool
from safetensors.torch import save_file


def write_containers(folder: Path) -> None:
    folder.mkdir(parents=True)
    tensors = {"a": torch.randn(1100), "b": torch.randn(2, 1030).bfloat16(), "c": torch.arange(3)}
    save_file(tensors, folder / "large.safetensors")
    small = {name: held.flatten()[:8].clone() for name, held in tensors.items()}
    save_file(small, folder / "small.safetensors")
    torch.save({"step": 3, "model": small, "optimizer": {"param_groups": []}}, folder / "ckpt.pt")
    torch.save(torch.ones(4, dtype=torch.float8_e4m3fn), folder / "fp8.pt")
    (folder / "two.distcp").write_bytes((folder / "fp8.pt").read_bytes() * 2)
    dcp.save(small, checkpoint_id=folder, no_dist=True)
    np.save(folder / "one.npy", np.ones((2, 3), "f4"))
    np.savez(folder / "two.npz", a=np.ones(3), b=np.arange(3))
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_array("words", ["a", "b"])
    writer.add_tensor("weight", np.ones((2, 8), "f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        zipped.writestr("a/data.pkl", b"\x80\x02}.")
    (folder / "bare.pt").write_bytes(archive.getvalue())


def deltas(scratch: Path) -> Iterator[bytes]:
    """Frames whose base is the pack fuzzer's, under the hash that it gives that."""
    base = (0x3C00 + torch.arange(8192) * 37 % 1024).to(torch.int16)
    sparse, dense = (base + (torch.rand(8192) < share).to(torch.int16) for share in (0.002, 0.6))
    editions = [bits.view(torch.bfloat16) for bits in (base, sparse, dense)]
    tender = ["tender", "--pool", str(scratch / "deltas")]
    subprocess.run([*tender, "init"], check=True)
    for tensor in [*editions, editions[0].float()]:
        save_file({"w": tensor}, scratch / "w")
        subprocess.run([*tender, "put", scratch / "w", "a", "--deltas=max"], check=True)
    pool = Pool(scratch / "deltas")
    for name, shelf in pool.shelves.items():
        for slot in (pool.slot(name, ordinal) for ordinal in range(shelf["slots"])):
            if slot.bases:
                yield pool.frame(slot).replace(pool.slot(*slot.bases[0]).hash, bytes(32))
    old, new = base.numpy().tobytes(), sparse.numpy().tobytes()
    prefix = zstandard.ZstdCompressionDict(old, zstandard.DICT_TYPE_RAWCONTENT)
    header = bytes([PATCH, 0x80, 0x80, 1, 1]) + bytes(32)
    yield header + zstandard.ZstdCompressor(dict_data=prefix).compress(new)


def seeds(scratch: Path) -> Iterator[tuple[str, bytes]]:
    files = scratch / "files"
    write_containers(files)
    yield from (("container", path.read_bytes()) for path in files.iterdir())
    (files / "link").symlink_to("ckpt.pt")
    commands = ["init", "put files a", "tag a t", "put files a", "rm a@1", "undelete a@1", "rm a@2"]
    commands += ["run --name r --out files -- true", "tidy --apply --empty-trash"]
    commands += ["note a --metric loss=1 -m text", "rename a b", "rm r --run"]
    for command in commands:
        subprocess.run(["tender", "--pool", "pool", *command.split()], cwd=scratch, check=True)

    pool = Pool(scratch / "pool")
    lines = [path.read_bytes().splitlines()[0] for path in sorted(pool.root.rglob("*.entry"))]
    yield from (("journal", b"\n".join(lines[: last + 1])) for last in range(len(lines)))
    [head] = pool.root.glob("summary/*/head")
    yield "journal", zstandard.decompress(head.read_bytes()[32:])
    yield from (("pack", path.read_bytes()) for path in pool.root.rglob("*.meta"))
    yield from (("pack", frame) for frame in deltas(scratch))
    for name, shelf in pool.shelves.items():
        for slot in (pool.slot(name, ordinal) for ordinal in range(shelf["slots"])):
            yield ("manifest", pool.chunk(slot)) if shelf["pages"] else ("pack", pool.frame(slot))


def main(corpus: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for number, (fuzzer, seed) in enumerate(seeds(Path(scratch))):
            (corpus / fuzzer).mkdir(parents=True, exist_ok=True)
            (corpus / fuzzer / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main(Path(sys.argv[0]).with_name("corpus"))
