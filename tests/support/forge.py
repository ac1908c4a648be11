"""Writing correctly hashed entries, tables and pages that Tender itself would not write."""

import importlib.util
import json
from pathlib import Path

from blake3 import blake3

READER = Path(__file__).parents[2] / "python" / "reader" / "restore.py"
_spec = importlib.util.spec_from_file_location("restore", READER)
reader = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(reader)


def slots(pool_folder, ref):
    """Those of a version's files."""
    pool = reader.Pool(pool_folder)
    entries = pool.entries(pool.root_page(pool.resolve(ref)))
    return [slot for entry in entries for slot in pool.slots(entry)]


def frames(pool_folder, ref):
    return list(map(reader.Pool(pool_folder).frame, slots(pool_folder, ref)))


def uint(*values):
    out = bytearray()
    for value in values:
        while value >= 0x80:
            out.append(value & 0x7F | 0x80)
            value >>= 7
        out.append(value)
    return bytes(out)


def counted(data):
    return uint(len(data)) + data


def journal(pool):
    return sorted(pool.glob("journal/*/*.entry"))


def write_mirrored(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.with_name(f"{path.name}.mirror").write_bytes(data)


def append(pool, *ops, read=(), write=(), **fields):
    """Adds an entry to the journal, and returns its number."""
    line, previous = journal(pool)[-1].read_text().splitlines()
    entry = json.loads(line)
    number = entry["number"] + 1
    entry |= {"number": number, "previous": previous, "ops": ops}
    line = json.dumps(entry | {"features": {"read": read, "write": write}} | fields).encode()
    path = pool / f"journal/{number // 1000:09}/{number:012}.entry"
    write_mirrored(path, b"%s\n%s\n" % (line, blake3(line).hexdigest().encode()))
    return number


class Forgery:
    """A version with one shelf of raw frames. Rows are made first, then pages, then the commit."""

    def __init__(self, pool):
        self.pool = pool
        self.lease = append(pool, {"open_lease": {"purpose": "forgery", "run": None}})
        self.chunks = []
        # For a chunk, the addresses that its slot gives as bases.
        self.bases = {}

    def shelve(self, chunk):
        """Returns its address."""
        self.chunks.append(chunk)
        return uint(self.lease, 0, 0, len(self.chunks) - 1)

    def folder(self, path):
        return counted(path) + uint(0o777, 0, 0, reader.FOLDER)

    def link(self, path, target):
        return counted(path) + uint(0o777, 0, 0, reader.LINK) + counted(target)

    def file(self, path, content=b"forged", digest_of=None):
        digest = blake3(bytes(32) + blake3(digest_of or content).digest()).digest(16)
        extent = self.shelve(content) + uint(1, len(content), 0)
        return counted(path) + uint(0o666, 0, 0, reader.FILE) + digest + uint(1) + extent

    def page(self, rows, level=0):
        """Returns the row that a branch has for it."""
        page = uint(level, len(rows)) + b"".join(rows)
        return counted(reader.Cursor(rows[0]).counted()) + self.shelve(page) + blake3(page).digest()

    def commit(self, name, rows, level=0, **fields):
        """The rows are those of the top page."""
        self.page(rows, level)
        shelf = self.write_shelf()
        address = {"shelf": shelf["id"], "ordinal": len(self.chunks) - 1}
        version = {
            "name": name,
            "number": 1,
            "kind": "dataset",
            "time": "2020-01-01T00:00:00Z",
            "lease": self.lease,
            "files": 0,
            "bytes": 0,
            "added_bytes": 0,
            "root": {"address": address, "hash": blake3(self.chunks[-1]).hexdigest()},
            "needs": {"inline": [[shelf["id"], 0, len(self.chunks)]]},
            "sketch": [],
        }
        close = {"close_lease": {"lease": self.lease}}
        append(self.pool, {"add_shelf": shelf}, {"commit": version | fields}, close)

    def write_shelf(self):
        pack, slots, count = b"TNDRPACK", b"", len(self.chunks)
        for chunk in self.chunks:
            frame = uint(reader.RAW, len(chunk), 0) + chunk
            slots += b"\x01" + blake3(chunk).digest() + uint(len(chunk), 0, len(pack), len(frame))
            bases = self.bases.get(chunk, [])
            slots += uint(len(bases)) + b"".join(bases) + uint(0)
            pack += frame
        packs = uint(1, self.lease, 0, 1) + counted(b"home") + uint(len(pack))
        table = b"TNDRTABL" + uint(self.lease, 0, 0) + b"\x00" + packs + uint(count) + slots
        write_mirrored(self.pool / f"objects/{self.lease}/0-2.meta", table)
        (self.pool / f"objects/{self.lease}/0-1.pack").write_bytes(pack)
        shelf_id, pack_id, table_id = (f"{self.lease}-0-{counter}" for counter in range(3))
        return {
            "id": shelf_id,
            "pages": False,
            "table": {"object": table_id, "hash": blake3(table).hexdigest(), "bytes": len(table)},
            "slots": count,
            "held": count,
            "damaged": 0,
            "packs": [{"tier": "home", "first": pack_id, "count": 1, "bytes": len(pack)}],
        }
