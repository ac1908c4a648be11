"""Whether a process ended well."""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable


class Exit:
    """Stands in for a function such as `sys.exit`. Like that, it pickles, and binds to no class."""

    def __init__(self, module: ModuleType, name: str, note: Callable[[bool], None]) -> None:
        self.__wrapped__, self.note = getattr(module, name), note
        self.__module__, self.__name__ = module.__name__, name
        setattr(module, name, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        status = [*arguments, *keywords.values(), None][0]
        self.note(status is None or (isinstance(status, int) and status == 0))
        return self.__wrapped__(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self.__name__


class Life:
    """Tells Tender when a process ran and whether it ended well, which a shell may hide."""

    def __init__(self, spool: str) -> None:
        import atexit
        import builtins

        self.spool = spool
        self.process, self.began, self.is_well = os.getpid(), time.time_ns(), True
        self.thread = get_ident()
        Exit(sys, "exit", self.note)
        if hasattr(builtins, "exit"):
            Exit(builtins, "exit", self.note)
        Exit(os, "_exit", self.report)
        # A trainer may hand over to another program once it is done. A launcher does so before.
        mark = os.path.join(spool, "trainers", str(self.process))
        for name in ("execv", "execve"):
            Exit(os, name, lambda _: self.report(os.path.exists(mark)))
        atexit.register(self.end)
        self.append("lives", f"{self.process} {self.began}")

    def note(self, is_well: bool) -> None:
        if get_ident() == self.thread:
            self.is_well = is_well

    def end(self) -> None:
        # Python sets this for an uncaught exception, and test runners for those that they catch.
        last = getattr(sys, "last_traceback", None)
        self.report(self.is_well and (last is None or last.tb_frame.f_back is not None))

    def report(self, is_well: bool) -> None:
        if os.getpid() == self.process:
            for name in ("lives", "successes") if is_well else ("lives",):
                self.append(name, f"{self.process} {self.began} {time.time_ns()}")

    def append(self, name: str, line: str) -> None:
        try:
            with open(os.path.join(self.spool, name), "ab", buffering=0) as file:
                file.write(f"{line}\n".encode())
        except Exception:
            pass
