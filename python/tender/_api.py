import builtins
import io
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import IO, Any, BinaryIO, Literal, SupportsFloat, TextIO, overload

from . import _pools
from ._file import File
from ._pools import StrPath

Kind = Literal["dataset", "derived", "checkpoint", "model", "artifact"]


@dataclass(frozen=True, kw_only=True)
class Version:
    """An immutable tree of files. `str()` gives its ref, and it is taken wherever a ref is."""

    ref: str
    kind: Kind
    step: int | None
    files: int
    bytes: int
    resumable: bool
    time: datetime
    tags: tuple[str, ...]
    metrics: dict[str, float] = field(default_factory=dict, compare=False)
    # For each metric that was measured before this version's step, the step of that.
    metric_steps: dict[str, int] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        return self.ref


def _version(text: str) -> Version:
    row = json.loads(text)
    stored = datetime.fromisoformat(row["time"][:19]).replace(tzinfo=timezone.utc)
    keys = ("ref", "kind", "step", "files", "bytes", "resumable", "metrics", "metric_steps")
    return Version(**{key: row[key] for key in keys}, time=stored, tags=tuple(row["tags"]))


def _scores(metrics: Mapping[str, SupportsFloat] | None) -> builtins.list[tuple[str, float]]:
    if not isinstance(metrics, Mapping | None):
        raise TypeError('metrics are a dictionary, as in {"accuracy": 0.9}; text goes in message=')
    return [(name, float(value)) for name, value in (metrics or {}).items()]


def notebook() -> builtins.list[str]:
    """The notebook that this process is the kernel of, if Jupyter has said."""
    path = os.environ.get("JPY_SESSION_NAME")
    return [path] if path and "ipykernel" in sys.modules else []


def _texts(given: str | Version | Iterable[str | Version]) -> builtins.list[str]:
    return [str(one) for one in ([given] if isinstance(given, str | Version) else given)]


def put(
    source: StrPath,
    name: str,
    *,
    kind: Kind | None = None,
    step: int | None = None,
    derived_from: str | Version | Iterable[str | Version] = (),
    metrics: Mapping[str, SupportsFloat] | None = None,
    message: str | None = None,
    only: str | Iterable[str] = (),
    pool: StrPath | None = None,
) -> Version:
    """Stores a folder, a file, a bucket URL or `hf://ORG/REPO` as the next version of `name`."""
    details = (kind, step, _texts(derived_from), _texts(only))
    return _version(_pools.handle(pool).put(source, name, details, (message, _scores(metrics))))


def get(
    ref: str | Version,
    destination: StrPath,
    *,
    only: str | Iterable[str] = (),
    replace: bool = False,
    pool: StrPath | None = None,
) -> Version:
    """Writes a version to a folder or a bucket URL, as plain files.

    `only` chooses files by glob. `replace` deletes whatever else is in the folder.
    """
    return _version(_pools.handle(pool).get(str(ref), destination, _texts(only), replace))


def list(
    name: str | None = None, *, sort: str | None = None, pool: StrPath | None = None
) -> builtins.list[Version]:
    """The versions of `name`, oldest first. With no name, or a start of names that ends in `/`,
    the newest version of each.

    With `sort`, such as `"eval_loss"` or `"score:max"`, the best comes first, and of several names
    it is the best version of each.
    """
    return [_version(text) for text in _pools.handle(pool).versions(name or "", sort)]


def show(ref: str | Version, *, pool: StrPath | None = None) -> dict[str, Any]:
    """What made a version and what was made from it, as `tender show --json` gives it."""
    return dict(json.loads(_pools.handle(pool).show(str(ref))))


def tag(
    ref: str | Version, tag: str, *, delete: bool = False, pool: StrPath | None = None
) -> Version | None:
    """Points a tag at a version, which no rule will then prune. `delete` removes the tag."""
    tagged = _pools.handle(pool).tag(str(ref), tag, delete)
    return _version(tagged) if tagged else None


def note(
    ref: str | Version,
    metrics: Mapping[str, SupportsFloat] | None = None,
    *,
    message: str | None = None,
    pool: StrPath | None = None,
) -> Version:
    """Adds scores or a message to a version."""
    return _version(_pools.handle(pool).note(str(ref), (message, _scores(metrics))))


def remove(
    refs: str | Version | Iterable[str | Version],
    *,
    all: bool = False,
    run: bool = False,
    now: bool = False,
    dry_run: bool = False,
    pool: StrPath | None = None,
) -> dict[str, Any]:
    """Moves versions, or whole runs, to the trash. It returns what `tender rm --json` prints."""
    return dict(json.loads(_pools.handle(pool).remove(_texts(refs), (all, run, now, dry_run))))


def cost(run: str, *, pool: StrPath | None = None) -> dict[str, Any]:
    """A run's bill, or with `"sweep/"` those of several, as `tender cost --json` gives them."""
    return dict(json.loads(_pools.handle(pool).cost(run)))


def watch(
    name: str,
    *,
    id: str | None = None,
    once: bool = False,
    until_done: bool = False,
    new_only: bool = False,
    every: float = 5.0,
    pool: StrPath | None = None,
) -> Iterator[Version]:
    """Yields each checkpoint of a run, or of `"sweep/"`, once, and waits for more.

    A checkpoint counts as done when the loop asks for the next. A later watch with the same `id`,
    which is by default this script or notebook, carries on from there.
    `once` ends with what is stored now, and `until_done` with the runs.
    """
    own = "python " + os.path.abspath([*notebook(), *sys.argv, ""][0])
    watched = _pools.handle(pool).watch(name, own if id is None else id, new_only)
    try:
        while True:
            if found := watched.poll(once):
                yield _version(found)
                watched.finish()
            elif once or (until_done and watched.is_done()):
                return
            else:
                time.sleep(every)
    finally:
        watched.release()


@overload
def open(
    ref: str | Version, path: str, mode: Literal["rb"] = "rb", *, pool: StrPath | None = None
) -> BinaryIO: ...


@overload
def open(
    ref: str | Version,
    path: str,
    mode: Literal["r", "rt"],
    *,
    encoding: str = "utf-8",
    pool: StrPath | None = None,
) -> TextIO: ...


def open(
    ref: str | Version,
    path: str,
    mode: str = "rb",
    *,
    encoding: str = "utf-8",
    pool: StrPath | None = None,
) -> IO[Any]:
    """Opens one file of a version for reading. Only what is read is fetched."""
    if mode not in ("rb", "r", "rt"):
        raise ValueError(f"a version can only be read, so the mode is 'rb' or 'r', not {mode!r}")
    location = _pools.locate(pool)
    file = File(location, _pools.handle(pool, location).view(str(ref), 0), str(path).lstrip("/"))
    return file if mode == "rb" else io.TextIOWrapper(file, encoding=encoding)
