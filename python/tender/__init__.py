"""Store and read versions in a Tender pool. Importing this also lets fsspec open `tender://` URLs.

Each function takes `pool`, a folder or a bucket URL. By default it is the command's: `TENDER_POOL`,
else `tender.toml`, else one in your data folder.
"""

import fsspec

from ._api import Kind, Version, get, list, open, put
from ._errors import Error, NotFound
from ._filesystem import TenderFileSystem
from ._waiting import waiting

__all__ = [
    "Error",
    "Kind",
    "NotFound",
    "TenderFileSystem",
    "Version",
    "get",
    "list",
    "open",
    "put",
    "waiting",
]

fsspec.register_implementation("tender", TenderFileSystem, clobber=True)
