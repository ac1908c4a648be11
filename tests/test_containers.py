"""Tensor files as the real libraries write them, and as they are when something went wrong."""

import io
import json
import os
import pickle
import pickletools
import struct
import zipfile

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support import forge
from support.trees import snapshot, write

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def weights(dtype=torch.float32):
    """The first is more than one chunk in fp32."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"embed": (640, 512), "up": (257, 129), "down": (96, 256), "bias": (7,)}
    return {
        name: (0.02 * torch.randn(shape, generator=generator)).to(dtype)
        for name, shape in shapes.items()
    }


def save_safetensors(tensors, folder):
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_torch(tensors, folder):
    torch.save({"model": tensors, "step": 3}, folder / "model.pt")


def save_dcp(tensors, folder):
    dcp.save({"model": tensors}, storage_writer=dcp.FileSystemWriter(folder), no_dist=True)


def save_npy(tensors, folder):
    for name, tensor in tensors.items():
        np.save(folder / f"{name}.npy", tensor.numpy())


def save_npz(tensors, folder):
    np.savez(folder / "model.npz", **{name: tensor.numpy() for name, tensor in tensors.items()})


def save_gguf(tensors, folder):
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_token_list(["a", "b", "c"])
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bfloat16:
            raw = tensor.view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


SAVERS = {
    "safetensors": save_safetensors,
    "torch": save_torch,
    "dcp": save_dcp,
    "npy": save_npy,
    "npz": save_npz,
    "gguf": save_gguf,
}
# zstd alone leaves about .93, .78 and .92 of these.
SHARES = {torch.float32: 0.85, torch.bfloat16: 0.69, torch.float16: 0.87}


def saved(container, tensors, folder):
    folder.mkdir()
    SAVERS[container](tensors, folder)
    return folder


def largest(folder):
    return max(folder.iterdir(), key=lambda path: path.stat().st_size).read_bytes()


@pytest.fixture
def store(tender, tmp_path):
    """Stores a folder under its own name, and checks that it comes back identical."""

    def round_trip(folder):
        version = tender.json("put", folder, folder.name)
        tender("get", folder.name, tmp_path / f"{folder.name}.out")
        assert snapshot(tmp_path / f"{folder.name}.out") == snapshot(folder)
        return version

    return round_trip


def has_floats(pool, ref):
    """Any numbers may be split into planes. Only those known to be fp32 or bf16 are rotated."""
    frames = map(forge.reader.Cursor, forge.frames(pool, ref))
    planes = (frame for frame in frames if frame.byte() == forge.reader.PLANES)
    return any((frame.uint(), frame.uint(), *frame.take(2))[-1] for frame in planes)


@pytest.fixture
def finds_floats(store, tmp_path):
    """Stores a file whose floats are new to the pool, and says whether any were coded as floats."""

    def probe(content):
        store(write(tmp_path / "probe", {"file": content}))
        return has_floats(tmp_path / "pool", "probe")

    return probe


@pytest.mark.parametrize(
    ("container", "dtype"),
    [
        (container, dtype)
        for container in SAVERS
        for dtype in SHARES
        if not (container.startswith("np") and dtype == torch.bfloat16)
    ],
    ids=str,
)
def test_float_tensors_shrink_and_come_back_identical(store, tmp_path, container, dtype):
    version = store(saved(container, weights(dtype), tmp_path / "model"))
    assert version["added_bytes"] < SHARES[dtype] * version["bytes"]


@pytest.mark.parametrize("first", SAVERS)
def test_the_same_tensors_in_another_container_add_almost_nothing(store, tmp_path, first):
    store(saved(first, weights(), tmp_path / first))
    for container in sorted(SAVERS.keys() - {first}):
        version = store(saved(container, weights(), tmp_path / container))
        assert version["added_bytes"] < 0.01 * version["bytes"], container


def test_unusual_tensors_and_archives_come_back_identical(store, tmp_path):
    folder = tmp_path / "odd"
    folder.mkdir()
    base = weights()["up"]
    every_bit_pattern = torch.arange(-(2**15), 2**15).to(torch.int16)
    tensors = {
        "bf16": every_bit_pattern.clone().view(torch.bfloat16),
        "fp32": every_bit_pattern.flip(0).view(torch.float32),
        "fp8": base.to(torch.float8_e5m2),
        "mask": base > 0,
        "tokens": torch.arange(5000),
        "empty": torch.zeros(0, 3),
        "scalar": torch.tensor(1.5),
    }
    save_safetensors(tensors, folder)
    save_torch(tensors | {"tied": base, "view": base[3:, ::2], "complex": base.cfloat()}, folder)
    torch.save(base, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    np.savez_compressed(folder / "deflated.npz", base=base.numpy())
    np.save(folder / "big-endian.npy", np.asfortranarray(base.numpy().astype(">f4")))
    np.save(folder / "records.npy", np.zeros(3000, [("id", "<i8"), ("score", "<f4")]))
    assert store(folder)["files"] == 6


@pytest.mark.parametrize("container", SAVERS)
def test_a_truncated_container_is_plain_bytes(store, tmp_path, container):
    whole = largest(saved(container, weights(), tmp_path / "whole"))
    # The longest loses more than the padding that may end a file.
    lengths = [1, 8, 9, 30, 100, 5000, len(whole) // 2, len(whole) - 40]
    store(write(tmp_path / "cut", {str(length): whole[:length] for length in lengths}))
    assert not has_floats(tmp_path / "pool", "cut")


FLOATS = weights()["down"].numpy().tobytes()
COUNT = len(FLOATS) // 4


def safetensors_file(*spans, header_bytes=0, claimed=None):
    tensors = {f"t{n}": {"dtype": "F32", "data_offsets": span} for n, span in enumerate(spans)}
    header = json.dumps(tensors).encode().ljust(header_bytes)
    return struct.pack("<Q", claimed or len(header)) + header + FLOATS


def npy_file(shape=COUNT, header_bytes=0):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({shape},), }}".encode()
    header = header.ljust(header_bytes)
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header + FLOATS


def gguf_file(shape=(COUNT,), offset=0, tensors=1, depth=1, items=1, alignment=32):
    def text(value):
        return struct.pack("<Q", len(value)) + value

    nested = struct.pack("<IQ", 9, 1) * (depth - 1) + struct.pack("<IQB", 0, items, 0)
    header = b"GGUF" + struct.pack("<IQQ", 3, tensors, 2)
    header += text(b"general.alignment") + struct.pack("<II", 4, alignment)
    header += text(b"nested") + struct.pack("<I", 9) + nested
    header += text(b"t") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)
    return header + bytes(-len(header) % 32) + FLOATS


def torch_file(edit_pickle=lambda data: data):
    original, edited = io.BytesIO(), io.BytesIO()
    torch.save(weights()["down"], original)
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(edited, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, edit_pickle(data) if name.endswith("data.pkl") else data)
    return edited.getvalue()


def torch_file_with(anchor, offset, value):
    """With a four-byte field overwritten, at an offset from the last occurrence of the anchor."""
    data = bytearray(torch_file())
    struct.pack_into("<I", data, data.rindex(anchor) + offset, value)
    return bytes(data)


def npz_file(listings):
    """Its directory lists its one member this many times."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("floats.npy", npy_file())
        archive.filelist *= listings
    return out.getvalue()


ALL = (0, len(FLOATS))
HONEST = {
    "safetensors": lambda: safetensors_file(ALL),
    "npy": npy_file,
    "npz": lambda: npz_file(1),
    "gguf": gguf_file,
    "torch": torch_file,
}
LIES = {
    "safetensors header past the end": lambda: safetensors_file(ALL, claimed=10**7),
    "safetensors header of 2^64-1": lambda: safetensors_file(ALL, claimed=2**64 - 1),
    "safetensors tensor past the end": lambda: safetensors_file((0, 2**64 - 1)),
    "safetensors tensors overlap": lambda: safetensors_file(ALL, (4096, 16384)),
    "safetensors tensor backwards": lambda: safetensors_file(ALL, (16384, 4096)),
    "safetensors offset negative": lambda: safetensors_file((-4, len(FLOATS))),
    "npy shape too large": lambda: npy_file(COUNT + 1),
    "npy shape overflows": lambda: npy_file(f"{2**62}, 4"),
    "gguf shape too large": lambda: gguf_file((COUNT + 1,)),
    "gguf shape overflows": lambda: gguf_file((2**63, 2)),
    "gguf offset overflows": lambda: gguf_file(offset=2**64 - 1),
    "gguf too many tensors": lambda: gguf_file(tensors=2**63),
    "gguf endless array": lambda: gguf_file(items=2**64 - 1),
    "gguf alignment of zero": lambda: gguf_file(alignment=0),
    "zip directory too large": lambda: torch_file_with(b"PK\x05\x06", 12, 2**32 - 1),
    "zip directory misplaced": lambda: torch_file_with(b"PK\x05\x06", 16, 1),
    "zip member too large": lambda: torch_file_with(b"archive/data/0", 24 - 46, 2**31),
    "zip members overlap": lambda: npz_file(1000),
    "pickle cut short": lambda: torch_file(lambda data: data[:-1]),
    "pickle of open marks": lambda: torch_file(lambda _: b"(" * 100_000 + b"."),
}


@pytest.mark.parametrize("container", HONEST)
def test_the_headers_that_the_lies_start_from_are_understood(finds_floats, container):
    assert finds_floats(HONEST[container]())


@pytest.mark.parametrize("lie", LIES)
def test_a_lying_header_is_plain_bytes(finds_floats, lie):
    assert not finds_floats(LIES[lie]())


def torch_file_of_opcodes(count):
    def padded(data):
        protocol = data[:2]
        return protocol * (count - len(list(pickletools.genops(data)))) + data

    return torch_file(padded)


def safetensors_file_of_tensors(count):
    empty = b"".join(b'"%x":{"dtype":"U8","data_offsets":[0,0]},' % n for n in range(count - 1))
    header = b'{%s"last":{"dtype":"F32","data_offsets":[0,%d]}}' % (empty, len(FLOATS))
    return struct.pack("<Q", len(header)) + header + FLOATS


LIMITS = {
    "tensors": (1_000_000, safetensors_file_of_tensors),
    "safetensors header": (100_000_000, lambda n: safetensors_file(ALL, header_bytes=n)),
    "npy header": (1 << 20, lambda n: npy_file(header_bytes=n)),
    "gguf nesting": (8, lambda n: gguf_file(depth=n)),
    "gguf dimensions": (8, lambda n: gguf_file((COUNT, *[1] * (n - 1)))),
    "pickle opcodes": (2_500_000, torch_file_of_opcodes),
}


@pytest.mark.parametrize("excess", [0, 1])
@pytest.mark.parametrize("limit", LIMITS)
def test_a_header_is_parsed_up_to_its_stated_limit_and_no_further(finds_floats, limit, excess):
    most, make = LIMITS[limit]
    assert finds_floats(make(most + excess)) == (not excess)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_is_executed(tender, store, tmp_path):
    sprung, folder = tmp_path / "sprung", saved("dcp", weights(), tmp_path / "traps")
    state = {"model": weights(), "optimizer": {"param_groups": []}, "extra": Trap(sprung)}
    torch.save(state, folder / "checkpoint.pt")
    torch.save(state, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    np.save(folder / "objects.npy", np.array([Trap(sprung)]), allow_pickle=True)
    (folder / ".metadata").write_bytes(pickle.dumps(Trap(sprung)))
    store(folder)
    assert tender.json("put", folder / "checkpoint.pt", "alone")["resumable"]
    tender("verify", "--deep")
    assert not sprung.exists()
    torch.load(tmp_path / "traps.out/checkpoint.pt", weights_only=False)
    assert sprung.exists()
