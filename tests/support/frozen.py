"""What releases have stored and offered. Nothing in `frozen` is ever rewritten, only added to."""

import hashlib
import json
import os
import tarfile
from pathlib import Path

FROZEN = Path(__file__).parents[1] / "frozen"


def unpack(name, folder):
    """Returns the frozen pool's place in the folder."""
    with tarfile.open(FROZEN / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "pool"


def contents(root):
    """Each path's type, and a file's bytes, mode and time."""

    def describe(path):
        if path.is_symlink():
            return ["link", os.readlink(path)]
        if path.is_dir():
            return ["folder"]
        status = path.stat()
        return [hashlib.sha256(path.read_bytes()).hexdigest(), status.st_mode, status.st_mtime_ns]

    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


def digest(root):
    return hashlib.sha256(json.dumps(contents(root), sort_keys=True).encode()).hexdigest()
