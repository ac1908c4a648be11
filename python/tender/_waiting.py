"""Telling the probe of a wait that it cannot see by itself."""

import sys
from contextlib import ContextDecorator
from typing import Any, Literal

KINDS = ("data", "checkpoint", "restore")


class waiting(ContextDecorator):
    """Counts a block or a function as a wait of the job's. Outside `tender run` it does nothing.

    Only the main thread's waits count, and one inside another counts once.
    """

    def __init__(self, on: Literal["data", "checkpoint", "restore"]) -> None:
        if on not in KINDS:
            raise ValueError(f"{on!r} is not a wait; write one of {', '.join(KINDS)}")
        self._on = on
        self._meter: Any = getattr(sys, "_tender_meter", None)
        self._counted: list[bool] = []

    def _recreate_cm(self) -> "waiting":
        """A decorated function may be called from several threads."""
        return waiting(self._on)

    def __enter__(self) -> None:
        self._counted.append(self._meter is not None and self._meter.begin(self._on))

    def __exit__(self, *_: object) -> None:
        if self._counted.pop():
            self._meter.end(self._on)
