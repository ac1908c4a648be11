"""`tender run` around a block of this process.

The command does the work, in a process beside this one. It answers with the variables that it
would give a job, and is told the block's exit status as one byte.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ._api import Version, cost
from ._errors import Error
from ._pools import StrPath

_PROBE = "_tender_probe"
_NOT_STORED = 75
_INTERRUPTED = 130

# A forked worker must not keep these open, or the command would not see this process die.
_status_pipes: set[IO[bytes]] = set()


def _close_status_pipes() -> None:
    while _status_pipes:
        _status_pipes.pop().close()


os.register_at_fork(after_in_child=_close_status_pipes)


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
    stage: bool = False,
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

    `data` maps refs to the folders that show them. The other options are those of `tender run`.
    An exception ends the attempt as failed, so that the same call resumes it.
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
    flags = {"stage": stage, "fresh": fresh, "again": again, "take-over": take_over}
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
        [program, "run", *arguments, "--", sys.executable, *sys.orig_argv[1:]],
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
    try:
        if line := process.stdout.readline():
            yield {key: os.fsdecode(bytes(value)) for key, value in json.loads(line).items()}
        status = 0
    except SystemExit as exit:
        status = int(exit.code not in (None, 0))
        raise
    except KeyboardInterrupt:
        status = _INTERRUPTED
        if not line:
            process.terminate()
        raise
    finally:
        if os.getpid() == owner:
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


def _relay(messages: IO[bytes], errors: deque[str]) -> None:
    """A notebook shows only what is written to `sys.stderr`."""
    with messages:
        for message in (line.decode(errors="replace") for line in messages):
            _, is_error, cause = message.partition("error: ")
            if is_error:
                errors.append(cause.strip())
            with contextlib.suppress(OSError, ValueError):
                print(message, end="", file=sys.stderr, flush=True)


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
