"""A stored file, as a Python file that survives a fork and can be pickled."""

import errno
import io
import os
from typing import Any

from . import _native, _pools

_BUFFER_BYTES = 128 << 10


class _Raw(io.RawIOBase):
    def __init__(self, location: str, view: _native.View, path: str) -> None:
        self.location, self.ref, self.path = location, view.ref, path
        self.name = f"tender://{view.ref}/{path}"
        self.mode = "rb"
        self._opened = os.getpid(), view.open(os.fsencode(path))
        self.size = self._opened[1].size
        self._position = 0

    def _take(self, length: int) -> bytes:
        if self.closed:
            raise ValueError("read of closed file")
        if self._opened[0] != os.getpid():
            self._opened = os.getpid(), _view(self.location, self.ref).open(os.fsencode(self.path))
        data = self._opened[1].read(self._position, length)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self._take(len(target))
        target[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self.size)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        starts = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        if whence not in starts or starts[whence] + offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = starts[whence] + offset
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class File(io.BufferedReader):
    def __init__(self, location: str, view: _native.View, path: str) -> None:
        self._stored = _Raw(location, view, path)
        super().__init__(self._stored, max(1, min(_BUFFER_BYTES, self._stored.size)))
        self.size = self._stored.size

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return _reopen, (self._stored.location, self._stored.ref, self._stored.path, self.tell())


def _view(location: str, ref: str) -> _native.View:
    return _pools.handle(location, location).view(ref, 0)


def _reopen(location: str, ref: str, path: str, position: int) -> File:
    file = File(location, _view(location, ref), path)
    file.seek(position)
    return file
