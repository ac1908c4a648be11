"""`tender://NAME@3/PATH`, for fsspec."""

import contextlib
import os
import re
from datetime import datetime, timezone
from typing import Any, NoReturn

from fsspec import AbstractFileSystem

from . import _api, _native, _pools
from ._errors import Error, NotFound
from ._file import File

# For this many seconds, a ref with no number may still mean the version before.
_STALENESS = 1.0
# A metric with a `/` in it is told from the path by its direction.
_BEST = re.compile(r"([^@]+@best=(?:[^:]+:(?:min|max)|[^/]+))(?:/(.*))?")


def _info(name: str, facts: tuple[int | None, float, int] = (None, 0, 0)) -> dict[str, Any]:
    size, modified, digest = facts
    if size is None:
        return {"name": name, "type": "directory", "size": 0}
    # Callers key their caches on the ETag.
    return {"name": name, "type": "file", "size": size, "mtime": modified, "ETag": f"{digest:032x}"}


class TenderFileSystem(AbstractFileSystem):
    """A pool, read-only. A path is a ref, then a path in that version."""

    protocol = "tender"
    # The default pool can change between two calls.
    cachable = False

    def __init__(self, pool: _pools.StrPath | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._asked, self._location = pool, _pools.locate(pool)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        stripped = super()._strip_protocol(path)
        return stripped.lstrip("/") if isinstance(stripped, str) else stripped

    def _find(self, path: str) -> tuple[_native.View, str] | None:
        """`None` if no name starts the path."""
        pool = _pools.handle(self._asked, self._location)
        if best := _BEST.fullmatch(path):
            return pool.view(best[1], _STALENESS), best[2] or ""
        name = pool.name_in(path, float("inf") if "@" in path else _STALENESS) if path else None
        if name is None:
            return None
        selector, _, inside = path[len(name) :].partition("/")
        return pool.view(name + selector, _STALENESS), inside

    def _names_in(self, folder: str) -> list[str]:
        """Names with a `/` in them make folders."""
        start = f"{folder}/" if folder else ""
        names = (newest.ref.partition("@")[0] for newest in _api.list(pool=self._location))
        found = {name[len(start) :].split("/")[0] for name in names if name.startswith(start)}
        if folder and not found:
            raise NotFound(f"nothing is stored as {folder}; `tender ls` lists the names")
        return [start + part for part in sorted(found)]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        if found := self._find(path):
            return _info(path, found[0].facts(os.fsencode(found[1])))
        self._names_in(path)
        return _info(path)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        if found := self._find(path):
            try:
                children = found[0].children(os.fsencode(found[1]))
                rows = [_info(f"{path}/{os.fsdecode(name)}", facts) for name, facts in children]
            except NotADirectoryError:
                rows = [self.info(path)]
        else:
            rows = [_info(name) for name in self._names_in(path)]
        return rows if detail else [row["name"] for row in rows]

    def exists(self, path: str, **_: Any) -> bool:
        """A pool that cannot be read is an error, and not an absence."""
        try:
            return bool(self.info(path))
        except NotFound:
            return False

    def glob(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        """The matches have the version's number, since `datasets` caches by URL alone."""
        path = self._strip_protocol(path)
        with contextlib.suppress(NotFound):
            if found := self._find(path):
                path = f"{found[0].ref}/{found[1]}"
        return super().glob(path, maxdepth, **options)

    def _refuse(self, path: str, *_: Any, **__: Any) -> NoReturn:
        raise Error(f"tender://{path} can only be read; tender.put stores a new version")

    mkdir = makedirs = rmdir = rm_file = cp_file = _refuse

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path).get("mtime", 0), timezone.utc)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> File:
        if mode != "rb":
            self._refuse(path)
        if found := self._find(path):
            return File(self._location, *found)
        self._names_in(path)
        raise IsADirectoryError(f"tender://{path} is a folder")
