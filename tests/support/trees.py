"""Making folders, and comparing them."""

import hashlib
import os
import random
import stat


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def snapshot(root, metadata=True):
    """For each path below the root its content or target, with its mode and time."""
    found = {}
    for folder, folders, files in os.walk(os.fsencode(root)):
        for path in (os.path.join(folder, name) for name in folders + files):
            facts = os.lstat(path)
            content = os.readlink(path) if stat.S_ISLNK(facts.st_mode) else None
            if stat.S_ISREG(facts.st_mode):
                with open(path, "rb") as file:
                    content = hashlib.sha256(file.read()).hexdigest()
            name = os.path.relpath(path, os.fsencode(root))
            found[name] = (content, facts.st_mode, facts.st_mtime_ns) if metadata else content
    return found
