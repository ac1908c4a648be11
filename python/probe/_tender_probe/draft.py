"""One deferred file, from its first byte until the writer has it.

Its bytes go to the arena while that has room, and the excess goes straight to the file.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import signal
import sys
import time
from functools import lru_cache

from .mailbox import write_at
from .spool import touch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .mailbox import Mailbox

    # A member of one of PyTorch's archives: its name, its bytes or storage, and its size.
    Record = tuple[str, Any, int]

# The room in the arena is asked for again after this many bytes.
PIECE_BYTES = 64 << 20
# PyTorch itself puts a smaller record in the skeleton.
SMALL_BYTES = 32 << 10
# An archive of one tensor has no more records than this.
FEW_RECORDS = 8
# So much of a file's start names its format, and is written at once.
MAGIC_BYTES = 9
ZIP_END_BYTES = 22


class Draft:
    """Until `commit`, it has no name or a hidden one, and the file that it replaces is whole."""

    def __init__(self, mailbox: Mailbox, path: str, mode: int) -> None:
        self.mailbox, self.path, self.began = mailbox, path, time.monotonic_ns()
        self.hidden = os.path.join(os.path.dirname(path), f".tender-{os.urandom(6).hex()}.tmp")
        # By this link Tender removes the hidden file, if the job is killed while there is one.
        self.trace = os.path.join(mailbox.folder, "drafts", os.path.basename(self.hidden))
        os.symlink(self.hidden, self.trace)
        try:
            self.file = os.open(os.path.dirname(path), os.O_RDWR | os.O_TMPFILE, mode)
        except OSError:
            # Before Linux 6.10, a container's overlayfs has no files without names.
            self.file = os.open(self.hidden, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        self.size, self.magic = 0, b""
        # For each run of bytes in the arena: its offset in the file, its length and its place.
        self.pieces: list[list[int]] = []
        self.archive_ends: list[int] = []
        # Written last, so that the file does not parse before. By default, an archive's end.
        self.index: tuple[int, int] | None = None
        self.has_checksums, self.must_sync = True, False
        mailbox.take()

    def note_piece(self, count: int) -> None:
        start, last = self.mailbox.position - count, self.pieces[-1:]
        if last and last[0][0] + last[0][1] == self.size:
            last[0][1] += count
        else:
            self.pieces.append([self.size, count, start])
        self.size += count

    def append_header(self, data: Any) -> None:
        """For bytes that the writer may change or hold back, which must be in the arena."""
        self.magic += bytes(data[: MAGIC_BYTES - len(self.magic)])
        self.mailbox.add(data)
        self.note_piece(len(data))

    def append(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        if len(view) < SMALL_BYTES or len(view) <= self.mailbox.room():
            self.append_header(view)
        else:
            self.magic += bytes(view[: MAGIC_BYTES - len(self.magic)])
            self.size += write_at(self.file, view, self.size)

    def append_storage(self, storage: Any, start: int, count: int) -> None:
        end = start + count
        while start < end:
            count = min(end - start, PIECE_BYTES)
            room = self.mailbox.room()
            if room >= min(count, SMALL_BYTES):
                count = self.mailbox.add_storage(storage, start, min(count, room))
                self.note_piece(count)
            else:
                part = storage[start : start + count].cpu()
                view = (ctypes.c_char * count).from_address(part.data_ptr())
                self.size += write_at(self.file, view, self.size)
            start += count

    def append_archive(self, name: str, records: list[Record]) -> None:
        """PyTorch lays the archive out, with holes for the large records. `name` is its file's."""
        # A distributed checkpoint has an archive for each tensor, and those of one shape are alike.
        is_common = len(records) <= FEW_RECORDS and records[0][2] < SMALL_BYTES
        outline, holes = [], []
        for record, data, size in records:
            is_hole = size >= (1 if is_common and hasattr(data, "device") else SMALL_BYTES)
            outline.append((record, None if is_hole else on_host(data) if size else b"", size))
            if is_hole:
                holes.append((data, size))
        path = os.path.join(self.mailbox.folder, f"skeleton-{self.mailbox.id}", name)
        *gaps, end = (lay_out_again if is_common else lay_out)(path, tuple(outline))
        for gap, (data, size) in zip(gaps, holes):
            self.append_header(gap)
            if isinstance(data, bytes):
                self.append(data)
            else:
                self.append_storage(data, 0, size)
        self.append_header(end)
        torch = sys.modules["torch"]
        self.archive_ends.append(self.size)
        self.has_checksums = getattr(torch.serialization, "get_crc32_options", lambda: True)()

    def commit(self) -> None:
        """Gives the file its name, its size and its blocks. It raises if the disk is full."""
        if self.size:
            os.posix_fallocate(self.file, 0, self.size)
        os.pwrite(self.file, self.magic, 0)
        found = os.fstat(self.file)
        if not found.st_nlink:
            # Only with a folder's descriptor does Python follow the link.
            os.link(f"/proc/self/fd/{self.file}", self.hidden, src_dir_fd=self.file)
        order = {
            "path": ascii(self.path),
            "size": self.size,
            "pieces": self.pieces,
            "archive_ends": self.archive_ends,
            "index": self.index or (max(self.size - ZIP_END_BYTES, 0), self.size),
            "has_checksums": self.has_checksums,
            "must_sync": self.must_sync,
            "began": self.began,
            "modified": found.st_mtime_ns,
        }
        name = f"{self.mailbox.id}-{found.st_ino}-{found.st_mtime_ns}"
        mark, files = os.path.join(self.mailbox.folder, "unwritten", name), [self.file]
        try:
            touch(mark)
            # Freeing the old file takes as long as a save, and falls to whoever holds it last.
            if os.path.exists(self.path):
                files.append(os.open(self.path, os.O_PATH))
            self.mailbox.post(json.dumps(order).encode(), files, self.size)
        except BaseException:
            remove(mark)
            raise
        else:
            # The kernel has begun to count down for whoever found the hidden file.
            is_found = fcntl.fcntl(self.file, fcntl.F_GETLEASE) != fcntl.F_WRLCK
            if is_found or self.mailbox.would_outlast_lease(0):
                self.mailbox.wait()
            os.rename(self.hidden, self.path)
        finally:
            for old in files[1:]:
                os.close(old)

    def close(self) -> None:
        remove(self.hidden)
        remove(self.trace)
        os.close(self.file)
        self.mailbox.give_back()


def lay_out(path: str, outline: tuple[Record, ...]) -> list[bytes]:
    """An archive's bytes before, between and after its holes: the records that have no data."""
    torch, gaps, passed = sys.modules["torch"], [], 0
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with torch.serialization._open_zipfile_writer(path) as skeleton:
            for record, data, size in outline:
                if data is None:
                    skeleton.write_record_metadata(record, size)
                else:
                    skeleton.write_record(record, data, size)
        with open(path, "rb") as file:
            reader = torch._C.PyTorchFileReader(path)
            for record, data, size in outline:
                if data is None:
                    offset = reader.get_record_offset(record)
                    gaps.append(os.pread(file.fileno(), offset - passed, passed))
                    passed = offset + size
            file.seek(passed)
            return [*gaps, file.read()]
    finally:
        remove(path)


lay_out_again = lru_cache(maxsize=256)(lay_out)


def lease(file: int, kind: int) -> None:
    """With a write lease, whoever opens the file waits. By default the job would be sent SIGIO."""
    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(file, fcntl.F_SETLEASE, kind)
    fcntl.fcntl(file, fcntl.F_SETOWN, 0)


def on_host(data: Any) -> Any:
    return data if isinstance(data, (bytes, str)) or data.device.type == "cpu" else data.cpu()


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        pass
