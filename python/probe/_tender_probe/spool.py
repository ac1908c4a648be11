"""The small files by which the probe tells Tender what it sees."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

READING_BYTES = 256


def overwrite(path: str, text: str) -> None:
    """In one write, so that a kill leaves it whole."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, text.ljust(READING_BYTES).encode())
        finally:
            os.close(descriptor)
    except OSError:
        pass


def touch(path: str) -> None:
    """An empty file has no block. To free one, a save can wait 50 ms for the disk to discard it."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))


def path_of(argument: Any) -> str:
    """The whole path that an argument or an open file names, or else nothing."""
    path = argument if isinstance(argument, os.PathLike) else getattr(argument, "name", argument)
    is_path = isinstance(path, (str, os.PathLike)) and "://" not in str(path)
    return os.path.abspath(path) if is_path else ""
