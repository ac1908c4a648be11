"""The memory that `tender export` takes: for a large checkpoint, and for one of many ranks."""

import io
import pickle
from pathlib import Path

import torch
from rig import Rig, report
from safetensors import safe_open
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

RANKS, TENSORS, COLUMNS = 416, 300, 2048


def write_large(folder: Path) -> dict[str, torch.Tensor]:
    """4.3 GB of fp32, of which one tensor is half."""
    weights = {f"layers.{n}.weight": torch.randn(8192, 8192) for n in range(8)}
    weights["embed.weight"] = torch.randn(65536, 8192)
    torch.save({"model": weights, "step": 1}, folder / "ckpt.pt")
    return weights


def write_wide(folder: Path) -> dict[str, torch.Tensor]:
    """As FSDP saves a model with one row on each rank. Adam's state is only in the index."""
    weights = {f"layers.{n}.weight": torch.randn(RANKS, COLUMNS) for n in range(TENSORS)}
    keys = {f"model.{name}": ("model", name) for name in weights} | {
        f"optim.state.{name}.{slot}": ("optim", "state", name, slot)
        for name in weights
        for slot in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    }
    properties, shape = dcp.TensorProperties(torch.float32), torch.Size([RANKS, COLUMNS])
    items = {fqn: dcp.TensorStorageMetadata(properties, shape, []) for fqn in keys}
    places = {}
    for rank in range(RANKS):
        with open(folder / f"__{rank}_0.distcp", "wb") as file:
            for fqn, (group, name, *_) in keys.items():
                piece, offsets = io.BytesIO(), torch.Size([rank, 0])
                if group == "model":
                    torch.save(weights[name][rank : rank + 1].clone(), piece)
                place = _StorageInfo(Path(file.name).name, file.tell(), piece.tell())
                places[dcp.MetadataIndex(fqn, offsets, rank)] = place
                items[fqn].chunks.append(
                    dcp.ChunkStorageMetadata(offsets, torch.Size([1, COLUMNS]))
                )
                file.write(piece.getvalue())
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(items, keys, places)))
    return weights


def memory(rig: Rig) -> None:
    cases = {
        "4.3 GB from `torch.save`": write_large,
        f"DCP of {RANKS} ranks and {4 * RANKS * TENSORS:,} pieces": write_wide,
    }
    for label, write in cases.items():
        pool, source, target = rig.pool(), rig.fresh("source"), rig.fresh("exported")
        source.mkdir()
        weights = write(source)
        rig.tender(pool, "put", source, "net")
        rig.fresh("source")
        done = rig.tender(pool, "export", "net", target, "--dtype", "bf16", cache="cold")
        with safe_open(target / "model-00001-of-00001.safetensors", "pt") as found:
            if any(not found.get_tensor(name).equal(it.bfloat16()) for name, it in weights.items()):
                raise SystemExit(f"the export of {label} is wrong")
        report(f"`export` of {label}, peak MiB", done.peak_mib, "≤ 1024", f"{done.seconds:.1f} s")
        rig.empty(pool)
