"""Train with a Tender pool, and find and load what is in it. fsspec can also open `tender://` URLs.

Each function takes `pool`, a folder or a bucket URL. By default it is the command's: `TENDER_POOL`,
else `tender.toml`, else one in your data folder.
"""

import fsspec

from ._api import Kind, Version, cost, get, list, note, open, put, remove, show, tag, watch
from ._errors import Error, NotFound
from ._filesystem import TenderFileSystem
from ._load import path, tensors
from ._run import Run, run
from ._waiting import waiting

__all__ = [
    "Error",
    "Kind",
    "NotFound",
    "Run",
    "TenderFileSystem",
    "Version",
    "cost",
    "get",
    "list",
    "note",
    "open",
    "path",
    "put",
    "remove",
    "run",
    "show",
    "tag",
    "tensors",
    "waiting",
    "watch",
]

fsspec.register_implementation("tender", TenderFileSystem, clobber=True)
