"""Timing the job's waits, and telling when it trains."""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident
from io import BytesIO

from .blocking import Stopwatch, Workers
from .spool import overwrite, path_of, touch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .life import Life

DATA, CHECKPOINT, RESTORE = "data", "checkpoint", "restore"
# A load counts as a restore only if it reads from the output folder.
LOAD = "load"
# A loader's worker making a batch, and the part of the wait for data that is not decoding.
FETCH, STORAGE = "fetch", "storage"
# The stall that deferred saves have spared the job.
AVOIDED = "avoided"
# The keywords by which functions that save are told where to save.
DESTINATIONS = ("f", "filename", "filepath", "save_directory", "output_dir", "checkpoint_id")
OUTSIDE_MAX = 16
# A step is reported at most this often, in seconds.
STEP_EVERY = 0.2


def is_worker() -> bool:
    loader = sys.modules.get("torch.utils.data")
    return bool(loader and loader.get_worker_info())


class Meter:
    """One process's waits. Calls nest, so only the main thread's outermost ones count."""

    def __init__(self, spool: str, out: str) -> None:
        self.spool = spool
        self.out = os.path.join(out, "")
        self.life: Life | None = None
        self.reporter: str | None = None
        # Called at each save, at each load with its arguments, and at some steps.
        self.tend: Callable[..., None] = lambda *_: None
        # Called as a save to a file begins.
        self.raise_late_error: Callable[[], None] = lambda: None
        self.steps = 0
        self.reset()

    def reset(self) -> None:
        self.thread = get_ident()
        name = f"{os.getpid()}-{time.monotonic_ns()}"
        self.path = os.path.join(self.spool, "waits", name)
        self.mark = os.path.join(self.spool, "saving", name)
        self.seconds: dict[str, float] = {}
        self.first = self.last = self.written = self.start = 0.0
        self.busy = self.is_worker = False
        self.stepped = 0.0
        self.outside: set[str] = set()
        self.stopwatch, self.workers = Stopwatch(), Workers(self.spool)
        # The last loader that the wait under way has asked for a batch.
        self.loader: Any = None

    def wrap(self, function: Callable[..., Any], kind: str) -> Callable[..., Any]:
        from functools import wraps

        @wraps(function)
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if kind == CHECKPOINT:
                self.note_training()
                self.note_destination(*arguments[1:2], *map(keywords.get, DESTINATIONS))
                self.tend()
            elif kind in (LOAD, RESTORE):
                self.tend(*arguments[:2], *keywords.values())
            is_timed = self.begin(kind)
            if kind == DATA and self.busy and get_ident() == self.thread:
                self.loader = arguments[0] if arguments else None
            if not is_timed:
                return function(*arguments, **keywords)
            try:
                if kind == CHECKPOINT and not any(type(it) is BytesIO for it in arguments[1:2]):
                    self.raise_late_error()
                return function(*arguments, **keywords)
            except BaseException:
                # A script may turn this into a `SystemExit`, which nothing here can see.
                if kind == CHECKPOINT and self.life:
                    self.life.note(False)
                raise
            finally:
                self.end(kind, (*arguments[:2], *keywords.values()) if kind == LOAD else ())

        return timed

    def begin(self, kind: str) -> bool:
        """Returns whether this is a wait that counts, which `end` must then follow.

        `tender.waiting` calls these two, from a package that may be older or newer than this file.
        """
        if self.busy or get_ident() != self.thread:
            return False
        try:
            if not self.seconds and not self.is_worker:
                self.is_worker = is_worker()
            # A worker waits in the background, and the job's wait for it is counted.
            if self.is_worker != (kind == FETCH):
                return False
            if kind in (DATA, FETCH):
                # Another thread may be the one that decodes, but PyTorch's spin when they are idle.
                self.stopwatch.clock = (
                    time.thread_time if "torch" in sys.modules else time.process_time
                )
                self.start = self.stopwatch.begin()
            else:
                self.start = time.monotonic()
                if kind == CHECKPOINT:
                    self.signal(touch)
        except Exception:
            return False
        self.busy = True
        return True

    def end(self, kind: str, arguments: tuple[Any, ...] = ()) -> None:
        end = time.monotonic()
        self.busy = False
        try:
            if kind == CHECKPOINT:
                self.signal(os.unlink)
            if kind == FETCH:
                blocked = self.stopwatch.blocked(end)
                if blocked:
                    self.workers.tell(blocked)
            elif kind != LOAD:
                self.count(kind, end)
            elif any(self.is_in_out(argument) for argument in arguments):
                self.count(RESTORE, end)
        except Exception:
            pass
        self.loader = None

    def signal(self, change: Callable[[str], None]) -> None:
        """Tender pauses its storing while the mark is there."""
        try:
            change(self.mark)
        except OSError:
            pass

    def count(self, kind: str, end: float) -> None:
        seconds, is_first = self.seconds, kind not in self.seconds
        if not seconds:
            self.first = self.start
        seconds[kind] = seconds.get(kind, 0.0) + end - self.start
        self.last = end
        if kind == DATA:
            seconds[STORAGE] = seconds.get(STORAGE, 0.0) + self.storage_part(end)
        if is_first or kind != DATA or end - self.written > 0.25:
            self.write()

    def storage_part(self, end: float) -> float:
        blocked = self.stopwatch.blocked(end)
        if not blocked or not (
            getattr(self.loader, "_num_workers", 0) or getattr(self.loader, "num_workers", 0)
        ):
            return blocked
        # Starting the workers is not reading.
        workers = [worker.pid for worker in getattr(self.loader, "_workers", ())]
        return self.workers.blame(workers, end - self.start) if workers else 0.0

    def is_in_out(self, argument: Any) -> bool:
        """Also if it is reached by a link in the output folder."""
        path = path_of(argument)
        while path and path != os.path.dirname(path):
            if os.path.join(os.path.realpath(path), "").startswith(self.out):
                return True
            path = os.path.dirname(path)
        return False

    def note_destination(self, *arguments: Any) -> None:
        """Tells Tender of a save that it will not see."""
        try:
            for path in filter(None, map(path_of, arguments)):
                is_new = path not in self.outside and len(self.outside) < OUTSIDE_MAX
                if is_new and not path.startswith("/dev/null") and not self.is_in_out(path):
                    self.outside.add(path)
                    with open(os.path.join(self.spool, "outside"), "ab") as file:
                        file.write(os.fsencode(path) + b"\0")
        except Exception:
            pass

    def note_training(self) -> None:
        """Tells Tender which of a shell's processes is the trainer, or has started it."""
        if self.life:
            # It has gone on, so any exit that it began was caught.
            self.life.is_well = True
        try:
            if self.reporter:
                touch(os.path.join(self.spool, "trainers", self.reporter))
        except OSError:
            pass
        self.reporter = None

    def note_step(self, *_: Any) -> None:
        # A compiled optimizer step traces its hooks, and must find nothing to do in this one.
        compiler = sys.modules.get("torch.compiler")
        if getattr(compiler, "is_compiling", bool)():
            return
        now = time.monotonic()
        self.steps += 1
        if now - self.stepped > STEP_EVERY:
            self.note_training()
            self.tend()
            self.stepped = now
            path = os.path.join(self.spool, "stepped")
            try:
                touch(path)
                os.utime(path)
            except OSError:
                pass

    def write(self) -> None:
        if self.seconds:
            self.written = self.last
            fields = {"first": self.first, "last": self.last, **self.seconds}
            text = ",".join(f'"{name}":{value:.6f}' for name, value in fields.items())
            overwrite(self.path, "{" + text + "}")
