"""`tender run` around a block of this process.

The command does the work, in a process beside this one. It answers with the variables that it
would give a job, and is told the block's exit status as one byte.
"""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ._api import Version, cost, notebook
from ._errors import Error
from ._pools import StrPath

_PROBE = "_tender_probe"
_NOT_STORED = 75
_INTERRUPTED = 130

_STOPPING = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
# The command's flags that are keywords here.
_FLAG = re.compile(
    r"--(again|fresh|take-over|from|keep-optimizer|keep|gpus|gpu-price)(?: <\w+>|\b)"
)

_status_pipes: set[IO[bytes]] = set()
_wakeup = -1


def _in_child() -> None:
    """A forked worker's signals are not the job's, and its pipes would hide the job's death."""
    _stop_noting()
    while _status_pipes:
        _status_pipes.pop().close()


os.register_at_fork(after_in_child=_in_child)


@dataclass(frozen=True, kw_only=True)
class Run:
    """One attempt of a run."""

    name: str
    attempt: int
    out: Path
    resumed_from: str | None
    pool: StrPath | None

    def bill(self) -> dict[str, Any]:
        """As `tender cost NAME --json` gives it."""
        return cost(self.name, pool=self.pool)


@contextlib.contextmanager
def run(
    name: str,
    *,
    out: StrPath,
    data: Mapping[str | Version, StrPath] | None = None,
    stage: bool = True,
    keep: str | None = None,
    keep_optimizer: str | None = None,
    start_from: str | Version | None = None,
    fresh: bool = False,
    again: bool = False,
    take_over: bool = False,
    gpus: int | str | None = None,
    gpu_price: float | None = None,
    pool: StrPath | None = None,
) -> Iterator[Run]:
    """Restores `out`, stores what the block saves there, and prints the bill at its end.

    `data` maps refs to folders, which get their files. With `stage=False` they are mounted instead,
    and must not be read after the block. The other options are those of `tender run`.
    After an exception or a signal, the same call resumes the run.
    """

    def described(variables: Mapping[str, str]) -> Run:
        origin = variables.get("TENDER_PROBE_RESUMED_FROM") or None
        attempt = int(variables["TENDER_ATTEMPT"])
        return Run(name=name, attempt=attempt, out=Path(out), resumed_from=origin, pool=pool)

    # A rank that the block has started, or a script that the command wraps already.
    if os.environ.get("TENDER_RUN") == name.strip():
        yield described(os.environ)
        return
    if hasattr(sys, "_tender_meter"):
        raise Error(f"this process is already part of the run {os.environ.get('TENDER_RUN')}")
    if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise Error("several ranks share this machine; put `tender run` in front of their launcher")

    options = {
        **{"name": name, "out": out, "pool": pool, "from": start_from},
        **{"keep": keep, "keep-optimizer": keep_optimizer, "gpus": gpus, "gpu-price": gpu_price},
        **{"saves": "plain", "inside": os.getpid()},
    }
    if not isinstance(data, Mapping | None):
        raise TypeError('data maps refs to folders, as in data={"fineweb@3": "data/"}')
    flags = {"stage": stage and bool(data), "fresh": fresh, "again": again, "take-over": take_over}
    arguments = [f"--{key}={_text(value)}" for key, value in options.items() if value is not None]
    arguments += [f"--{key}" for key, is_set in flags.items() if is_set]
    arguments += [f"--data={ref}:{_text(path)}" for ref, path in (data or {}).items()]
    with _command(arguments) as variables, _environment(variables), _probe(variables):
        yield described(variables)


def _text(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


@contextlib.contextmanager
def _command(arguments: list[str]) -> Iterator[dict[str, str]]:
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    program = shutil.which("tender", path=os.pathsep.join(folders))
    if program is None:
        raise Error("the `tender` command is not on PATH; install the wheel, which has it")
    # In a session of its own, it goes on storing after Ctrl-C, or the death of this process.
    process = subprocess.Popen(
        [program, "run", *arguments, "--", sys.executable, *(notebook() or sys.orig_argv[1:])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdin and process.stdout and process.stderr
    errors: deque[str] = deque(maxlen=1)
    relay = threading.Thread(target=_relay, args=(process.stderr, errors), daemon=True)
    relay.start()
    _status_pipes.add(process.stdin)
    status, line, owner = 1, b"", os.getpid()
    signals: list[int] = []
    try:
        if line := process.stdout.readline():
            with _noting(signals):
                yield {key: os.fsdecode(bytes(value)) for key, value in json.loads(line).items()}
        status = 0
    except SystemExit as exit:
        # Lightning raises one of its own, with no status, at SIGTERM.
        status = int(exit.code not in (None, 0) or (type(exit) is not SystemExit and not signals))
        raise
    except KeyboardInterrupt:
        status = _INTERRUPTED
        signals.append(signal.SIGINT)
        raise
    finally:
        if os.getpid() == owner:
            if signals:
                # The command then knows that the job was stopped, whatever its status.
                process.terminate()
                time.sleep(0.1)
            _status_pipes.discard(process.stdin)
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(bytes([status]))
            process.wait()
            process.stdout.close()
            relay.join(timeout=5)
    if process.returncode == _NOT_STORED:
        raise Error("the block has ended, but not all that it saved is stored; run `tender flush`")
    if process.returncode or not line:
        raise Error(errors.pop() if errors else f"`tender run` exited with {process.returncode}")


@contextlib.contextmanager
def _noting(signals: list[int]) -> Iterator[None]:
    """Finds out which stopping signals the block's own handlers get, and leaves those alone."""
    global _wakeup
    reader, _wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    writer = _wakeup
    # Only the main thread can ask, and an event loop may have asked first.
    with contextlib.suppress(ValueError):
        if (other := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)
    try:
        yield
    finally:
        _stop_noting()
        with contextlib.suppress(BlockingIOError):
            signals += [number for number in os.read(reader, 1 << 16) if number in _STOPPING]
        os.close(reader)
        os.close(writer)


def _stop_noting() -> None:
    global _wakeup
    with contextlib.suppress(ValueError):
        if _wakeup != -1 and (other := signal.set_wakeup_fd(-1)) != _wakeup:
            signal.set_wakeup_fd(other)
    _wakeup = -1


def _relay(messages: IO[bytes], errors: deque[str]) -> None:
    """A notebook shows only what is written to `sys.stderr`. An error is raised instead."""
    with messages:
        for line in messages:
            message = _FLAG.sub(_as_keyword, line.decode(errors="replace"))
            if error := re.match(r"(?:tender: )?error: (.*)", message):
                errors.append(error[1])
            elif "--help" not in message:
                with contextlib.suppress(OSError, ValueError):
                    print(message, end="", file=sys.stderr, flush=True)


def _as_keyword(flag: re.Match[str]) -> str:
    name = flag[1].replace("-", "_").replace("from", "start_from")
    return f"{name}=True" if name in ("again", "fresh", "take_over") else f"{name}="


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {key: os.environ.get(key) for key in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value


@contextlib.contextmanager
def _probe(variables: Mapping[str, str]) -> Iterator[None]:
    """The probe is the command's own, from its spool. No fault of the probe's stops the block."""
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_probe)
        with contextlib.suppress(Exception):
            source = Path(variables["TENDER_PROBE_SPOOL"], "probe", _PROBE, "__init__.py")
            spec = importlib.util.spec_from_file_location(_PROBE, source)
            assert spec and spec.loader
            sys.modules[_PROBE] = probe = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(probe)
            stack.callback(probe.detach, probe.attach())
        yield


def _forget_probe() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == _PROBE]:
        del sys.modules[name]
