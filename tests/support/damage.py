"""Harming a pool that is a folder."""

import os


def pack_of(pool, content):
    """Noise is stored as it is, so a file's bytes can be found in its pack."""
    [pack] = [path for path in pool.rglob("*.pack") if content[5000:5064] in path.read_bytes()]
    return pack


def rot(path, offset, new=None):
    """Flips a bit, or writes these bytes. As on a failing disk, the file's time stays."""
    before = path.stat()
    with open(path, "r+b") as file:
        old = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), new or bytes([old[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def drop_parity(pool):
    """After this, any damage to a pack is beyond repair."""
    for parity in list(pool.rglob("*.parity")):
        parity.unlink()
