"""How each library's save becomes a draft. Each `hook_` is called once its module has run."""

from __future__ import annotations

import contextlib
import io
import json
import os
import pathlib
import struct
import sys
from functools import wraps
from types import SimpleNamespace

from .deferring import Format, PlainSave
from .draft import on_host

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import ModuleType
    from typing import Any, Callable

    from .deferring import Deferrer
    from .draft import Draft, Record

# The devices whose storages are plain bytes.
DEVICES = ("cpu", "cuda")
# What PyTorch names an archive that it writes to a stream.
STREAM_NAME = "archive"
# The writer refuses an archive with many more members.
RECORDS_MAX = 500_000


class Sink(io.RawIOBase):
    """A stream for `torch.save`, which hands it an archive's records and not its bytes."""

    def __init__(self, take: Callable[[list[Record]], None]) -> None:
        self.take = take


class Unmoved:
    """A storage that says it is on the host, so that `torch.save` does not copy it there."""

    device = SimpleNamespace(type="cpu")

    def __init__(self, storage: Any) -> None:
        self.storage = storage

    def __getattr__(self, name: str) -> Any:
        return getattr(self.storage, name)


class Recorder:
    """Stands in for PyTorch's writer of archives, and copies nothing."""

    def __init__(self, finish: Callable[[list[Record], bool], None]) -> None:
        self.finish = finish
        self.records: list[Record] = []

    def __enter__(self) -> Recorder:
        return self

    def write_record(self, name: str, data: Any, size: int) -> None:
        # The pickle comes first. PyTorch's `skip_data` would also empty a signal handler's save.
        if not self.records:
            storages = sys._getframe(1).f_locals.get("serialized_storages") or {}
            storages.update({key: Unmoved(storage) for key, storage in storages.items()})
        self.records.append((name, data.storage if type(data) is Unmoved else data, size))

    def __exit__(self, error: Any, *_: Any) -> None:
        self.finish(self.records, error is None)


def size_of(records: list[Record]) -> int:
    return sum(size for _, _, size in records)


def records_of(value: Any) -> list[Record]:
    records: list[Record] = []
    sys.modules["torch"].save(value, Sink(records.extend))
    return records


def add_archive(draft: Draft, name: str, records: list[Record]) -> None:
    devices = {data.device.type for _, data, _ in records if hasattr(data, "device")}
    if devices - set(DEVICES) or len(records) > RECORDS_MAX:
        raise PlainSave("it has tensors that are neither in memory nor on a CUDA device")
    draft.append_archive(name, records)


def can_record() -> bool:
    return hasattr(sys.modules["torch.serialization"], "skip_data")


def torch_format() -> Format:
    return Format(
        "PyTorch",
        lambda sample, path: sys.modules["torch"].save(sample, path),
        lambda sample, draft: add_archive(draft, os.path.basename(draft.path), records_of(sample)),
    )


def hook_torch(deferrer: Deferrer, torch: ModuleType) -> None:
    module, format = torch.serialization, torch_format()
    open_plainly = module._open_zipfile_writer

    def finish(destination: Any, path: str, records: list[Record], is_whole: bool) -> None:
        # PyTorch opens a path that is not ASCII as a stream.
        name = os.path.basename(path) if str(destination).isascii() else STREAM_NAME
        size = size_of(records) if is_whole else -1
        if not deferrer.save(path, size, format, lambda draft: add_archive(draft, name, records)):
            with open_plainly(destination) as archive:
                for record, data, size in records:
                    archive.write_record(record, on_host(data), size)

    @contextlib.contextmanager
    def open_and_explain(destination: Any, path: str, reason: str) -> Iterator[Any]:
        deferrer.wait_for_file(path)
        with open_plainly(destination) as archive:
            yield archive
        deferrer.explain_if_large(path, reason)

    @wraps(open_plainly)
    def open_archive(destination: Any, *others: Any, **keywords: Any) -> Any:
        is_wrapper = type(destination).__name__ == "NoCloseWriter"
        sink = getattr(destination, "raw", None) if is_wrapper else destination
        if isinstance(sink, Sink):
            return Recorder(lambda records, is_whole: sink.take(records) if is_whole else None)
        is_save = sys._getframe(1).f_globals is vars(module) and not others and not keywords
        path = deferrer.place_of(destination) if is_save else ""
        if not path or (can_record() and module._serialization_tls.skip_data):
            return open_plainly(destination, *others, **keywords)
        if not can_record():
            return open_and_explain(destination, path, "deferring needs PyTorch 2.5 or later")
        if not isinstance(destination, (str, pathlib.PurePath)):
            reason = "`torch.save` was given an open file; give it the path"
            return open_and_explain(destination, path, reason)
        if deferrer.refusal or format.is_sound is False:
            reason = "Tender does not know this version of PyTorch"
            return open_and_explain(destination, path, reason)
        return Recorder(lambda records, is_whole: finish(destination, path, records, is_whole))

    save_as_of_old = module._legacy_save

    @wraps(save_as_of_old)
    def save_and_explain(value: Any, file: Any, *others: Any, **keywords: Any) -> None:
        save_as_of_old(value, file, *others, **keywords)
        reason = (
            "`torch.save` was told to use its old format; remove `_use_new_zipfile_serialization`"
        )
        deferrer.explain_if_large(deferrer.place_of(file), reason)

    module._open_zipfile_writer, module._legacy_save = open_archive, save_and_explain


def hook_safetensors(deferrer: Deferrer, module: ModuleType) -> None:
    torch, save_plainly = sys.modules["torch"], module.save_file
    # The last header, and what it was made for. Making one takes 50 µs for each tensor.
    last: list[Any] = [None, None]

    def is_usual(tensor: Any) -> bool:
        is_dense = (
            type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        )
        return is_dense and tensor.device.type in DEVICES and tensor.is_contiguous()

    def header_of(tensors: dict[str, Any], metadata: Any) -> tuple[bytes, list[str]]:
        """The library's own header for tensors of one element, with the true sizes put in."""
        ones = {
            name: torch.empty(1, dtype=tensor.dtype, device="cpu")
            for name, tensor in tensors.items()
        }
        small = module.save(ones, metadata)
        header, offset = json.loads(small[8 : 8 + struct.unpack_from("<Q", small)[0]]), 0
        names = [name for name in header if name != "__metadata__"]
        if len(names) != len(tensors) or any(header[name]["shape"] != [1] for name in names):
            raise PlainSave("it has a type of tensor that Tender does not know")
        for name in names:
            end = offset + tensors[name].nbytes
            header[name].update(shape=list(tensors[name].shape), data_offsets=[offset, end])
            offset = end
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        return struct.pack("<Q", len(text)) + text, names

    def fill(tensors: dict[str, Any], draft: Draft, metadata: Any = None) -> None:
        if any(len(names) > 1 for names in module._find_shared_tensors(tensors)):
            raise PlainSave
        key = ([(name, one.dtype, one.shape) for name, one in tensors.items()], repr(metadata))
        if last[0] != key:
            last[:] = key, header_of(tensors, metadata)
        header, names = last[1]
        draft.append_header(header)
        draft.index = (len(draft.magic), len(header))
        for tensor in map(tensors.__getitem__, names):
            start = tensor.storage_offset() * tensor.element_size()
            draft.append_storage(tensor.untyped_storage(), start, tensor.nbytes)

    format = Format("safetensors", save_plainly, fill)

    @wraps(save_plainly)
    def save_file(*arguments: Any, **keywords: Any) -> Any:
        names = ("tensors", "filename", "metadata")
        given = {**dict(zip(names, arguments)), **keywords}
        tensors, filename, metadata = map(given.get, names)
        is_known = len(given) == len(arguments) + len(keywords) and set(given) <= set(names)
        path = deferrer.place_of(filename) if isinstance(filename, (str, os.PathLike)) else ""
        if path and is_known and isinstance(tensors, dict) and all(map(is_usual, tensors.values())):
            size = sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
            if deferrer.save(path, size, format, lambda draft: fill(tensors, draft, metadata)):
                return None
            return save_plainly(*arguments, **keywords)
        result = save_plainly(*arguments, **keywords)
        deferrer.explain_if_large(path, "it has a type of tensor that Tender does not know")
        return result

    vars(module)["save_file"] = save_file


def hook_lightning(deferrer: Deferrer, module: ModuleType) -> None:
    """Lightning saves to memory, and then writes that to a file."""
    save_plainly = module._atomic_save
    format = Format(
        "Lightning",
        save_plainly,
        lambda sample, draft: add_archive(draft, STREAM_NAME, records_of(sample)),
    )

    @wraps(save_plainly)
    def save(*arguments: Any, **keywords: Any) -> Any:
        is_known = len(arguments) == 2 and not keywords and can_record()
        path = deferrer.place_of(arguments[1]) if is_known else ""
        if path and not deferrer.refusal and format.is_sound is not False:
            records = records_of(arguments[0])
            size = size_of(records)
            if deferrer.save(
                path, size, format, lambda draft: add_archive(draft, STREAM_NAME, records)
            ):
                return None
            path = ""
        result = save_plainly(*arguments, **keywords)
        deferrer.explain_if_large(path, "Tender does not know this version of Lightning")
        return result

    vars(module)["_atomic_save"] = save


class ShardStream(Sink):
    """One file of a distributed checkpoint, which is archives and bytes end to end."""

    def __init__(self, draft: Draft) -> None:
        super().__init__(self.take_archive)
        self.draft = draft

    def take_archive(self, records: list[Record]) -> None:
        on_hosts = [(name, on_host(data), size) for name, data, size in records]
        self.draft.append_archive(STREAM_NAME, on_hosts)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        before = self.draft.size
        self.draft.append(data)
        return self.draft.size - before

    def tell(self) -> int:
        return self.draft.size

    def fileno(self) -> int:
        """PyTorch asks for it in order to sync the file, which the writer then does."""
        self.draft.must_sync = True
        return self.draft.file


def hook_dcp(deferrer: Deferrer, module: ModuleType) -> None:
    open_plainly, write_plainly = (
        module.FileSystem.create_stream,
        module._FileSystemWriter.write_data,
    )
    format = torch_format()
    # The drafts of the save under way, or `None` if it is a plain one.
    drafts: list[Draft] | None = None

    @wraps(write_plainly)
    def write_data(self: Any, *arguments: Any, **keywords: Any) -> Any:
        """After any error the files are written again plainly, which raises the job's own."""
        nonlocal drafts
        if not deferrer.place_of(getattr(self, "path", None)):
            return write_plainly(self, *arguments, **keywords)
        if getattr(self, "thread_count", None) == 1 and can_record():
            drafts = []
            try:
                return write_plainly(self, *arguments, **keywords)
            except Exception as error:
                if not drafts:
                    raise
                deferrer.explain(error)
            finally:
                drafts = None
            deferrer.wait(until_synced=True)
        else:
            deferrer.explain(PlainSave("deferring DCP needs PyTorch 2.5, and `thread_count=1`"))
        return write_plainly(self, *arguments, **keywords)

    @wraps(open_plainly)
    @contextlib.contextmanager
    def create_stream(self: Any, path: Any, mode: str) -> Iterator[Any]:
        is_shard = drafts is not None and mode == "wb" and str(path).endswith(".distcp")
        place = deferrer.place_of(path) if is_shard else ""
        draft = deferrer.begin(place, format) if place else None
        if not draft or drafts is None:
            with open_plainly(self, path, mode) as stream:
                yield stream
            return
        drafts.append(draft)
        try:
            yield ShardStream(draft)
            deferrer.commit(draft)
        finally:
            deferrer.end(draft)

    module.FileSystem.create_stream, module._FileSystemWriter.write_data = create_stream, write_data
