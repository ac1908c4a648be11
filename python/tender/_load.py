"""A version as a local folder, or as tensors in memory."""

import ctypes
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from . import _native, _pools
from ._api import Version, _texts
from ._pools import StrPath

# Tensors for an accelerator pass through this much of the host's memory at a time.
_BATCH_BYTES = 2 << 30


def path(
    ref: str | Version, *, only: str | Iterable[str] = (), pool: StrPath | None = None
) -> Path:
    """A folder in this machine's cache that has the version's files, for `from_pretrained`.

    It is fetched once, and stays while this process lives. `only` chooses files by glob.
    """
    return Path(_pools.handle(pool).path(str(ref), _texts(only)))


def tensors(
    ref: str | Version,
    *,
    only: str | Iterable[str] | None = None,
    framework: Literal["torch", "numpy"] = "torch",
    device: Any = "cpu",
    file: str | None = None,
    key: str | None = None,
    strip_prefix: str | None = None,
    pool: StrPath | None = None,
) -> dict[str, Any]:
    """A checkpoint's weights by name, straight from the pool into memory.

    `only` chooses tensors by glob, and only those are fetched. `file`, `key` and `strip_prefix`
    are the `--from`, `--key` and `--strip-prefix` of `tender export`.
    """
    if framework not in ("torch", "numpy"):
        raise ValueError(f"framework is 'torch' or 'numpy', not {framework!r}")
    is_on_host = str(device) == "cpu"
    if framework == "numpy" and not is_on_host:
        raise ValueError(f"a NumPy array cannot be on {device}")
    if framework == "torch":
        import torch

        # A wrong device fails before anything is fetched.
        torch.empty(0, device=device)
    loaded: dict[str, Any] = {}

    def take(name: str, dtype: str, shape: list[int], memory: _native.Memory) -> None:
        buffer = (ctypes.c_uint8 * memory.size).from_address(memory.address)
        vars(buffer)["owner"] = memory
        if framework == "numpy":
            loaded[name] = _array(buffer, dtype, name).reshape(shape)
        elif memory.size:
            flat = torch.frombuffer(buffer, dtype=getattr(torch, dtype))
            # A tensor of its own, and not a view, so that it can be made a parameter or saved.
            loaded[name] = flat.reshape(shape).detach().to(device)
        else:
            loaded[name] = torch.empty(shape, dtype=getattr(torch, dtype), device=device)

    choice = (file, key, strip_prefix, _texts(only or ()))
    batch_bytes = None if is_on_host else _BATCH_BYTES
    names = _pools.handle(pool).tensors(str(ref), choice, batch_bytes, take)
    return {name: loaded[tied_to] for name, tied_to in names}


def _array(buffer: Any, dtype: str, name: str) -> Any:
    import numpy

    if not dtype.startswith(("bfloat", "float8")):
        return numpy.frombuffer(buffer, dtype=dtype)
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError(f"{name} is {dtype}, which NumPy lacks; pip install ml_dtypes") from error
    return numpy.frombuffer(buffer, dtype=getattr(ml_dtypes, dtype))
