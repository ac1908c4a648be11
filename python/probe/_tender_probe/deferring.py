"""Which saves are deferred, and when the job must wait for one. Any doubt makes a save plain."""

from __future__ import annotations

import atexit
import ctypes
import errno
import fcntl
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from _thread import get_ident
from functools import wraps

from .draft import Draft, lease
from .mailbox import ALLOWANCE, BUSY, FINISHED_AT, HAS_FAILED, UNRAISED, Mailbox
from .meter import AVOIDED, CHECKPOINT
from .spool import path_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .meter import Meter

# A smaller file is written in a few milliseconds. Tests lower this.
LEAST_BYTES = int(os.environ.get("TENDER_PROBE_LEAST_BYTES", 4 << 20))
# Files that are further apart than this, in seconds, are of two saves.
SAVE_GAP = 1.0
# A save must have been whole for this many seconds before the next, for Tender to take hold of it.
WHOLE_FOR = 0.25
# Another process's file is waited for as long as the kernel would wait, in seconds.
OTHERS_PATIENCE = 45


class PlainSave(Exception):
    """This save is not deferred. Any argument tells the user why."""


class Format:
    """One library's way to save. It is used once a trial has matched the library's own file."""

    def __init__(
        self, name: str, plainly: Callable[[Any, str], None], drafting: Callable[[Any, Draft], None]
    ) -> None:
        self.name, self.plainly, self.drafting = name, plainly, drafting
        self.is_sound: bool | None = None
        # The mode that the library asks for, and whether a file that it replaces keeps its own.
        self.mode, self.keeps_mode = 0o666, True

    def try_out(self, mailbox: Mailbox) -> None:
        torch, folder = sys.modules["torch"], tempfile.mkdtemp(dir=mailbox.folder)
        try:
            numbers = torch.arange(20_000, device="cpu")
            sample = {"b": numbers.float(), "a": numbers, "\xe9": numbers[:3].short()}
            path = os.path.join(folder, "trial.bin")
            self.plainly(sample, path)
            is_private = mode_of(path) == 0o600 and mode_of(create(folder)) != 0o600
            self.mode = 0o600 if is_private else 0o666
            os.chmod(path, 0o641)
            self.plainly(sample, path)
            self.keeps_mode, expected = mode_of(path) == 0o641, content_of(path)
            os.unlink(path)
            draft = Draft(mailbox, path, self.mode)
            try:
                self.drafting(sample, draft)
                draft.commit()
            finally:
                draft.close()
            mailbox.wait()
            self.is_sound = content_of(path) == expected
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class Deferrer:
    """`setting` is the device that the output folder is on, or else why no save can be deferred."""

    def __init__(self, meter: Meter, setting: str) -> None:
        self.meter, self.folder = meter, os.path.join(meter.spool, "deferred")
        self.device = int(setting) if setting.isdigit() else None
        self.refusal = None if setting.isdigit() else setting
        self.mailbox: Mailbox | None = None
        # Set while the probe itself is saving. A signal's handler may save meanwhile.
        self.is_active = False
        # The save under way: its files' names without their numbers, and its call, step and time.
        self.names: set[str] = set()
        self.last = (0.0, 0, 0.0)
        self.is_plain = False
        # The seconds that deferring has cost the job.
        self.spent = self.began = 0.0
        self.said: set[str] = set()
        self.given_up: set[str] = set()
        os.register_at_fork(after_in_child=self.leave)
        if not self.refusal:
            # `tar` and others open files in a way that fails on a lease, where it would wait.
            for owner, name in ((subprocess.Popen, "__init__"), (os, "system")):
                setattr(owner, name, self.after_waiting(getattr(owner, name)))
            os.system.__module__ = "os"

    def leave(self) -> None:
        """PyTorch's threads do not survive a fork, and a copy could wait for them for ever."""
        self.refusal = "a forked process makes it; a spawned one would do"
        if self.mailbox:
            self.mailbox.close()
        self.mailbox = None

    def place_of(self, destination: Any) -> str:
        """The whole path of a save into the output folder by the main thread, or else nothing."""
        try:
            is_own = not self.is_active and get_ident() == self.meter.thread
            # After a link, `..` leads elsewhere than it seems to.
            is_own = is_own and ".." not in str(destination).lstrip("./").split("/")
            return path_of(destination) if is_own and self.meter.is_in_out(destination) else ""
        except Exception:
            return ""

    def save(self, path: str, size: int, format: Format, fill: Callable[[Draft], None]) -> bool:
        """Returns false if the caller must save plainly, which raises whatever is wrong."""
        draft = self.begin(path, format) if size >= LEAST_BYTES else None
        if not draft:
            self.wait_for_file(path)
            return False
        try:
            if draft.mailbox.would_outlast_lease(size):
                draft.mailbox.want(size)
                raise PlainSave("it is far larger than the memory that can be spared")
            fill(draft)
            self.commit(draft)
            return True
        except Exception as error:
            self.explain(error)
        finally:
            self.end(draft)
        self.wait(until_synced=True)
        return False

    def begin(self, path: str, format: Format) -> Draft | None:
        """`end` must follow a draft."""
        draft, self.is_active, self.began = None, True, time.monotonic()
        try:
            mailbox = self.admit(path, format)
            old = self.replaced_at(path)
            draft = Draft(mailbox, path, 0o600 if old and format.keeps_mode else format.mode)
            try:
                lease(draft.file, fcntl.F_WRLCK)
            except OSError as error:
                raise PlainSave(f"the file system gives no leases ({error.strerror})") from None
            if old and format.keeps_mode:
                os.fchown(draft.file, -1, old.st_gid)
                os.fchmod(draft.file, stat.S_IMODE(old.st_mode))
            return draft
        except BaseException as error:
            self.end(draft)
            if not isinstance(error, Exception):
                raise
            self.explain(error)
        # An earlier file must not be lacking when the job has rotated its saves.
        self.wait(until_synced=self.is_short_of_room(path, 0))
        return None

    def commit(self, draft: Draft) -> None:
        draft.commit()
        # The writer holds on to files that the job deletes, and the job may need their room.
        if self.is_short_of_room(draft.path, draft.size):
            self.wait(until_synced=True)

    def end(self, draft: Draft | None) -> None:
        self.is_active = False
        if draft:
            draft.close()
        self.last = (*self.last[:2], time.monotonic())
        self.spent += time.monotonic() - self.began

    def admit(self, path: str, format: Format) -> Mailbox:
        if self.refusal:
            raise PlainSave(self.refusal)
        if os.stat(os.path.dirname(path)).st_dev != self.device:
            raise PlainSave("it is on another file system than --out")
        mailbox = self.mailbox or self.connect()
        if not mailbox.is_intact() or not mailbox.has_writer():
            raise PlainSave("the process that writes saves is gone")
        if mailbox.get(HAS_FAILED):
            raise PlainSave("the disk has failed an earlier one")
        if self.is_too_soon(path, mailbox):
            raise PlainSave("it came before the one before it was written; save less often")
        if mailbox.get(ALLOWANCE) < LEAST_BYTES:
            raise PlainSave("there is no memory to spare")
        if format.is_sound is None:
            try:
                format.try_out(mailbox)
            except Exception as error:
                if isinstance(error, OSError) or is_from_signal(error):
                    raise
                format.is_sound = False
        if not format.is_sound:
            raise PlainSave(f"Tender does not know this version of {format.name}")
        return mailbox

    def connect(self) -> Mailbox:
        self.refusal = "the job cannot reach Tender's spool"
        self.mailbox, self.refusal = Mailbox(self.folder), None
        self.meter.tend, self.meter.raise_late_error = self.tend, self.raise_late_error
        atexit.register(self.exit)
        return self.mailbox

    def exit(self) -> None:
        self.refusal = "it was made as the job exited"
        self.wait()
        if self.late_error():
            # No handler of Python's can change its status, so one of the C library's does, last.
            library = ctypes.CDLL(None)
            library["__cxa_atexit"](library["_exit"], ctypes.c_void_p(1), None)

    def after_waiting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def patient(*arguments: Any, **keywords: Any) -> Any:
            self.wait_for_all()
            # The child might copy the short file, and then delete the rest.
            error = self.late_error()
            if error and get_ident() == self.meter.thread:
                raise error
            return function(*arguments, **keywords)

        return patient

    def unwritten(self) -> set[str]:
        """The marks of every process of the job."""
        try:
            return set(os.listdir(os.path.join(self.folder, "unwritten"))) - self.given_up
        except OSError:
            return set()

    def wait_for_all(self) -> None:
        self.wait()
        marks, deadline = self.unwritten(), time.monotonic() + OTHERS_PATIENCE
        while marks and not self.is_active and time.monotonic() < deadline:
            time.sleep(0.005)
            marks &= self.unwritten()
        if not self.is_active:
            self.given_up |= marks

    def wait_for_file(self, path: str) -> None:
        """Before a plain save over it. A signal would fail a library's own wait on the lease."""
        marks = self.unwritten()
        try:
            is_unwritten = marks and any(f"-{os.stat(path).st_ino}-" in mark for mark in marks)
        except OSError:
            return
        if is_unwritten:
            self.wait_for_all()

    def is_too_soon(self, path: str, mailbox: Mailbox) -> bool:
        """One save at a time is unwritten. Otherwise a job could rotate away all that are whole."""
        name, now = re.sub(r"\d+", "", path), time.monotonic()
        (call, steps, then), meter = self.last, self.meter
        has_gone_on = meter.steps != steps or name in self.names or now - then > SAVE_GAP
        if self.names and has_gone_on and not (meter.busy and meter.start == call):
            self.names.clear()
            self.is_plain = mailbox.is_busy() or now - mailbox.get(FINISHED_AT) / 1e9 < WHOLE_FOR
        self.names.add(name)
        self.last = (meter.start, meter.steps, now)
        return self.is_plain

    def replaced_at(self, path: str) -> os.stat_result | None:
        """A draft replaces a file that a plain save may write over. Nothing may show which."""
        if not os.path.lexists(path):
            return None
        old = os.lstat(path)
        if not stat.S_ISREG(old.st_mode) or (old.st_nlink > 1 and not self.are_links_tenders(old)):
            raise PlainSave("it writes over a link; remove the old file first")
        is_own = old.st_uid == os.geteuid() and os.access(path, os.W_OK)
        if not is_own or set(os.listxattr(path)) - {"security.selinux"}:
            raise PlainSave(
                "it writes over a file with its own owner or attributes; remove that first"
            )
        self.wait_for_file(path)
        if is_open_to_write(path):
            raise PlainSave("it writes over a file that is open; close that first")
        if self.is_short_of_room(path, old.st_size):
            raise PlainSave("the disk is nearly full")
        return old

    def are_links_tenders(self, file: os.stat_result) -> bool:
        """The spool holds a save by a link until it is stored."""
        count = 1
        for folder, _, names in os.walk(os.path.join(self.meter.spool, "captures")):
            for name in names:
                try:
                    count += os.path.samestat(file, os.lstat(os.path.join(folder, name)))
                except OSError:
                    pass
        return count >= file.st_nlink

    def is_short_of_room(self, path: str, size: int) -> bool:
        try:
            return shutil.disk_usage(os.path.dirname(path)).free < 2 * size + (64 << 20)
        except OSError:
            return False

    def wait(self, until_synced: bool = False) -> None:
        mailbox, meter, start = self.mailbox, self.meter, time.monotonic()
        if not mailbox:
            return
        was_busy = mailbox.is_busy()
        mailbox.wait(until_synced)
        if was_busy and get_ident() == meter.thread:
            self.spent += time.monotonic() - start
            if not meter.busy:
                meter.start = start
                meter.count(CHECKPOINT, time.monotonic())
        self.tend()

    def tend(self, *loaded: Any) -> None:
        """A load waits here and not on the lease, since only here is a dead writer replaced."""
        try:
            if self.mailbox and self.mailbox.is_intact():
                if self.mailbox.is_busy() and any(map(self.meter.is_in_out, loaded)):
                    self.wait()
                self.mailbox.rescue()
                if self.meter.seconds:
                    self.meter.seconds[AVOIDED] = max(self.mailbox.get(BUSY) / 1e9 - self.spent, 0)
        except Exception as error:
            if is_from_signal(error):
                raise

    def late_error(self) -> OSError | None:
        """What the disk said to the writer, which a plain save would have raised at its call."""
        number = self.mailbox.get(UNRAISED) if self.mailbox and self.mailbox.is_intact() else 0
        return OSError(number, f"{os.strerror(number)}, in an earlier save") if number else None

    def raise_late_error(self) -> None:
        error = self.late_error()
        if error and self.mailbox:
            self.mailbox.set(UNRAISED, 0)
            raise error

    def explain(self, error: Exception) -> None:
        """Tender says each reason once. An error of the job's own is raised by the plain save."""
        if is_from_signal(error):
            raise error
        if isinstance(error, PlainSave):
            reason = str(error)
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            reason = "the disk is nearly full"
        elif isinstance(error, FileNotFoundError):
            return
        else:
            reason = f"deferring it failed ({type(error).__name__}: {error})"
        line = " ".join(reason.split())[:300]
        try:
            if line and line not in self.said:
                self.said.add(line)
                with open(os.path.join(self.folder, "reasons"), "ab", buffering=0) as file:
                    file.write(os.fsencode(line) + b"\n")
        except (OSError, ValueError):
            pass

    def explain_if_large(self, path: str, reason: str) -> None:
        """After a plain save."""
        if path and os.path.isfile(path) and os.path.getsize(path) >= LEAST_BYTES:
            self.explain(PlainSave(self.refusal or reason))


def is_from_signal(error: BaseException) -> bool:
    """Whether the job's handler raised it. Python gives a handler the frame that it interrupts."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        interrupted, trace = trace.tb_frame, trace.tb_next
        for value in trace.tb_frame.f_locals.values():
            if any(one is interrupted for one in (value if type(value) is tuple else [value])):
                return True
    return False


def is_open_to_write(path: str) -> bool:
    # As a plain save does. Tender would take a first open to read for the job's having resumed.
    os.close(os.open(path, os.O_WRONLY))
    with open(path, "rb", buffering=0) as file:
        try:
            lease(file.fileno(), fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def mode_of(path: str) -> int:
    return stat.S_IMODE(os.stat(path).st_mode)


def create(folder: str) -> str:
    path = os.path.join(folder, "empty")
    open(path, "w").close()
    return path


def content_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
