"""Telling the time that a loader waits for storage from the time that it decodes."""

from __future__ import annotations

import os
import time

from .spool import READING_BYTES, overwrite

# A shorter wait, in seconds, is not worth asking the kernel or the workers about.
SHORT = 0.0001


class Stopwatch:
    """Finds the time that a thread was blocked: neither computing nor queued for a core."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        self.clock = time.thread_time
        self.start = self.computed = 0.0
        self.schedule = b""

    def read_schedule(self) -> bytes:
        try:
            if self.descriptor is None:
                self.descriptor = -1
                self.descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            return os.pread(self.descriptor, 64, 0) if self.descriptor >= 0 else b""
        except OSError:
            return b""

    def begin(self) -> float:
        self.schedule = self.read_schedule()
        self.computed = self.clock()
        self.start = time.monotonic()
        return self.start

    def blocked(self, end: float) -> float:
        seconds = end - self.start
        if seconds > SHORT:
            seconds -= self.clock() - self.computed
        if seconds <= SHORT:
            return 0.0
        before, after = self.schedule.split(), self.read_schedule().split()
        queued = (int(after[1]) - int(before[1])) / 1e9 if len(before) == len(after) == 3 else 0
        return max(seconds - queued, 0.0)


class Workers:
    """What each of a loader's workers tells the job: how long it was blocked in all, and last."""

    def __init__(self, spool: str) -> None:
        self.folder = os.path.join(spool, "workers")
        self.own = 0.0
        self.seen: dict[int, float] = {}
        self.credit = 0.0

    def tell(self, blocked: float) -> None:
        self.own += blocked
        overwrite(os.path.join(self.folder, str(os.getpid())), f"{self.own} {blocked}")

    def ask(self, worker: int) -> tuple[float, float]:
        try:
            with open(os.path.join(self.folder, str(worker)), "rb", buffering=0) as file:
                total, last = map(float, file.read(READING_BYTES).split())
        except (OSError, ValueError):
            return 0.0, 0.0
        return total, last

    def blame(self, workers: list[int], waited: float) -> float:
        """The part of a wait that instant reads would have saved.

        Workers read side by side, so each second that one is blocked delays the job by a share of
        one. Reads that prefetch has hidden leave no more credit than one batch's.
        """
        if workers[0] not in self.seen:
            self.forget_ended()
            self.credit = float("inf")
        longest = 0.0
        for worker in workers:
            total, last = self.ask(worker)
            self.credit += max(total - self.seen.get(worker, 0.0), 0.0) / len(workers)
            self.seen[worker], longest = total, max(longest, last)
        self.credit = min(self.credit, longest)
        blamed = min(self.credit, waited)
        self.credit -= blamed
        return blamed

    def forget_ended(self) -> None:
        for worker in list(self.seen):
            try:
                os.kill(worker, 0)
            except OSError:
                del self.seen[worker]
                try:
                    os.unlink(os.path.join(self.folder, str(worker)))
                except OSError:
                    pass
