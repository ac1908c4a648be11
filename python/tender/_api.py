import builtins
import io
import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import IO, Any, BinaryIO, Literal, TextIO, overload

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

    def __str__(self) -> str:
        return self.ref


def _version(text: str) -> Version:
    row = json.loads(text)
    time = datetime.fromisoformat(row["time"][:19]).replace(tzinfo=timezone.utc)
    plain = {key: row[key] for key in ("ref", "kind", "step", "files", "bytes", "resumable")}
    return Version(**plain, time=time, tags=tuple(row["tags"]))


def _texts(given: str | Version | Iterable[str | Version]) -> builtins.list[str]:
    return [str(one) for one in ([given] if isinstance(given, str | Version) else given)]


def put(
    source: StrPath,
    name: str,
    *,
    kind: Kind | None = None,
    step: int | None = None,
    derived_from: str | Version | Iterable[str | Version] = (),
    pool: StrPath | None = None,
) -> Version:
    """Stores a folder, a file, a bucket URL or `hf://ORG/REPO` as the next version of `name`."""
    return _version(_pools.handle(pool).put(source, name, (kind, step, _texts(derived_from))))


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


def list(name: str | None = None, *, pool: StrPath | None = None) -> builtins.list[Version]:
    """The versions of `name`, oldest first. With no name, or a start of names that ends in `/`,
    the newest version of each.
    """
    return [_version(text) for text in _pools.handle(pool).versions(name)]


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
