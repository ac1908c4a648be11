"""One open handle for each pool in each process."""

import atexit
import os
import threading

from . import _native

StrPath = str | os.PathLike[str]

_open: dict[str, _native.Pool] = {}
_lock = threading.Lock()


def locate(pool: StrPath | None) -> str:
    return _native.locate_pool(pool)


def handle(pool: StrPath | None, location: str | None = None) -> _native.Pool:
    """`location` is where `pool` was found to be, if that is known."""
    location = location or locate(pool)
    with _lock:
        if location not in _open:
            # Only a pool that was not named is made on first use.
            is_default = pool is None and locate(None) == location
            _open[location] = _native.Pool(None if is_default else location)
        return _open[location]


def _before_fork() -> None:
    for pool in tuple(_open.values()):
        pool.settle()


@atexit.register
def _before_exit() -> None:
    for pool in tuple(_open.values()):
        pool.finish_billing()


def _in_child() -> None:
    """The parent's handles need threads that the child does not have."""
    global _lock
    _lock = threading.Lock()
    _open.clear()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
