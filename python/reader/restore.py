"""Restores a version from a pool in a folder, without Tender. It follows docs/reference/format.md.

Usage: python restore.py POOL_FOLDER REF DEST

DEST must be new or empty. Needs `pip install blake3 zstandard`.
"""

import json
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import zstandard
from blake3 import blake3

Record = dict[str, Any]

CHUNK_BYTES_MAX = 64 << 20
GAP_MAX = 10_000
RAW, ZSTD, PLANES, DIFFERENCE, PATCH = range(5)
ZEROS, LITERAL, CODED, SPARSE = range(4)
FOLDER, FILE, LINK = range(3)
FP16, BF16, FP32 = 2, 3, 4
# By a type's code: its width, and the shift and mask of its exponent.
TYPES = {1: (1, 3, 15), FP16: (2, 10, 31), BF16: (2, 7, 255), FP32: (4, 23, 255), 5: (8, 52, 255)}
TYPES |= {6: (1, 0, 0), 7: (2, 0, 0), 8: (4, 0, 0), 9: (8, 0, 0)}
# Known ops that do not bear on what a ref means or where its bytes are.
IGNORED_OPS = {"open_lease", "close_lease", "read", "twin", "meter", "thaw", "note"}


class Refusal(Exception):
    pass


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Refusal(fault)


def hash_of(data: bytes) -> bytes:
    return bytes(blake3(data).digest())


class Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def take(self, length: int) -> bytes:
        self.position += length
        require(self.position <= len(self.data), "a table, frame or page is cut short")
        return self.data[self.position - length : self.position]

    def rest(self) -> bytes:
        return self.take(len(self.data) - self.position)

    def byte(self) -> int:
        return self.take(1)[0]

    def uint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise Refusal("a number is wider than 64 bits")

    def signed(self) -> int:
        value = self.uint()
        return (value >> 1) ^ -(value & 1)

    def counted(self) -> bytes:
        return self.take(self.uint())

    def id(self) -> str:
        return f"{self.uint()}-{self.uint()}-{self.uint()}"

    def address(self) -> tuple[str, int]:
        return self.id(), self.uint()


class Slot(NamedTuple):
    hash: bytes
    size: int
    pack: str
    tier: str
    offset: int
    length: int
    bases: list[tuple[str, int]]


class Entry(NamedTuple):
    path: bytes
    mode: int
    nanoseconds: int
    kind: int
    target: bytes
    digest: bytes
    # A shelf, the first ordinal, a count of chunks, and their size.
    extents: list[tuple[str, int, int, int]]


def unzstd(frame: bytes, size: int, prefix: bytes = b"") -> bytes:
    require(zstandard.frame_content_size(frame) in (size, -1), "a zstd frame has the wrong size")
    earlier = zstandard.ZstdCompressionDict(prefix, zstandard.DICT_TYPE_RAWCONTENT)
    decompressor = zstandard.ZstdDecompressor(earlier if prefix else None)
    return bytes(decompressor.decompress(frame, max_output_size=size))


def join_planes(body: Cursor, size: int) -> bytes:
    width, rotation = body.byte(), body.byte()
    require(width and rotation <= (width in (2, 4)), "a frame has planes of an unknown shape")
    count = size // width
    planes = [body.counted() for _ in range(width)]
    planes = [plane if len(plane) == count else unzstd(plane, count) for plane in planes]
    chunk = bytearray(count * width)
    for index, plane in enumerate(planes):
        if rotation:
            # Each byte moves down a bit and takes the low bit of the next, a plane at a time.
            ones = int.from_bytes(b"\x01" * count, "little")
            own, above = (int.from_bytes(p, "little") for p in (plane, planes[(index + 1) % width]))
            plane = ((own >> 1) & (ones * 0x7F) | (above & ones) << 7).to_bytes(count, "little")
        chunk[index::width] = plane
    return bytes(chunk) + body.rest()


def read_stream(body: Cursor, length: int, depth: int = 0) -> bytes:
    form = body.byte()
    if form == ZEROS:
        return bytes(length)
    if form == LITERAL:
        return body.take(length)
    if form == CODED:
        return unzstd(body.counted(), length)
    require(form == SPARSE and depth < 3, "a frame has a stream of an unknown form")
    marks = read_stream(body, (length + 7) // 8, depth + 1)
    places = [at for at in range(8 * len(marks)) if marks[at // 8] >> at % 8 & 1]
    stream = bytearray(8 * len(marks))
    for place, value in zip(places, read_stream(body, len(places), 3), strict=True):
        stream[place] = value
    return bytes(stream[:length])


def widen(code: int, bits: int) -> int:
    """The bits of the fp32 that a 16-bit float is."""
    if code == BF16:
        return bits << 16
    if bits >> 10 & 31 == 31:
        return bits >> 15 << 31 | 0xFF << 23 | (bits & 0x3FF) << 13
    value = struct.unpack("<e", bits.to_bytes(2, "little"))
    return int.from_bytes(struct.pack("<f", *value), "little")


def add_differences(body: Cursor, size: int, base: Cursor) -> bytes:
    code, base_code, offset = body.byte(), body.byte(), body.uint()
    require(code == base_code or (code, base_code) in ((FP32, FP16), (FP32, BF16)), "wrong types")
    (width, shift, mask), (lowest, highest) = TYPES[code], body.take(2)
    base.take(offset)
    olds = [int.from_bytes(base.take(TYPES[base_code][0]), "little") for _ in range(size // width)]
    olds = olds if code == base_code else [widen(base_code, bits) for bits in olds]
    groups: dict[int, list[int]] = {}
    for index, old in enumerate(olds):
        groups.setdefault(min(max(old >> shift & mask, lowest), highest), []).append(index)
    zigzags = [0] * len(olds)
    for plane in range(width):
        for _, members in sorted(groups.items()):
            for index, byte in zip(members, read_stream(body, len(members)), strict=True):
                zigzags[index] |= byte << 8 * plane
    news = (old + (z >> 1 ^ -(z & 1)) for old, z in zip(olds, zigzags, strict=True))
    return b"".join((new % 256**width).to_bytes(width, "little") for new in news) + body.rest()


def decode_frame(frame: bytes, bases: list[bytes]) -> bytes:
    body = Cursor(frame)
    codec, size = body.byte(), body.uint()
    require(codec <= PATCH, f"a frame uses the unknown codec {codec}")
    require(size <= CHUNK_BYTES_MAX, "a frame is too large")
    hashes = [body.take(32) for _ in range(body.uint())]
    require(hashes == [hash_of(base) for base in bases], "a frame has other bases than its slot")
    if codec == PLANES:
        return join_planes(body, size)
    if codec == DIFFERENCE:
        return add_differences(body, size, Cursor(bases[0]))
    return body.rest() if codec == RAW else unzstd(body.rest(), size, b"".join(bases))


def decode_table(data: bytes, shelf: str) -> list[Slot | None]:
    table = Cursor(data)
    require(table.take(8) == b"TNDRTABL" and table.id() == shelf, f"no table of shelf {shelf}")
    table.byte()  # Whether its packs have mirrors. `Pool.chunk` looks for one anyway.
    packs = [(table.id(), table.counted().decode(), table.uint())[:2] for _ in range(table.uint())]
    slots: list[Slot | None] = []
    for _ in range(table.uint()):
        if table.byte() == 0:
            slots.append(None)
            continue
        chunk_hash, size, pack = table.take(32), table.uint(), packs[table.uint()]
        offset, length = table.uint(), table.uint()
        bases = [table.address() for _ in range(table.uint())]
        table.take(4 * table.uint())  # Marks, which only a writer uses.
        slots.append(Slot(chunk_hash, size, *pack, offset, length, bases))
    return slots


def decode_entry(page: Cursor) -> Entry:
    path, mode, nanoseconds = page.counted(), page.uint(), page.signed() * 10**9 + page.uint()
    kind = page.byte()
    require(kind <= LINK, f"{path!r} is of an unknown type")
    target = page.counted() if kind == LINK else b""
    digest, extents = b"", []
    if kind == FILE:
        digest = page.take(16)
        for _ in range(page.uint()):
            extents.append((*page.address(), page.uint(), page.uint()))
            page.byte()
    return Entry(path, mode, nanoseconds, kind, target, digest, extents)


class Pool:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.shelves: dict[str, Record] = {}
        self.versions: dict[tuple[str, int], Record] = {}
        self.trash: set[tuple[str, int]] = set()
        self.captures: set[tuple[str, int, int]] = set()
        # By run, its last attempt and whether that has succeeded.
        self.finished: dict[str, tuple[int, bool]] = {}
        self.tags: dict[tuple[str, str], int | None] = {}
        self.tables: dict[str, list[Slot | None]] = {}
        self.tiers: dict[str, Record] = {}
        for entry in self.journal():
            for op in entry["ops"]:
                [(name, fields)] = op.items()
                known = self.fold(name, fields)
                may_skip = set(entry["features"]["write"]) - {"notes"}
                require(known or may_skip, f"the op {name!r} is unknown")

    def copies(self, key: str) -> Iterator[bytes]:
        for name in (key, f"{key}.mirror"):
            try:
                yield (self.root / name).read_bytes()
            except OSError:
                continue

    def read_entry(self, number: int) -> tuple[Record, str] | None:
        """The entry and its hash, from whichever copy is sound."""
        for data in self.copies(f"journal/{number // 1000:09}/{number:012}.entry"):
            line = data[:-66]
            line_hash = hash_of(line).hex()
            if data[-66:] == f"\n{line_hash}\n".encode():
                entry = json.loads(line)
                require(entry["format"] == 1, f"this pool is in the newer format {entry['format']}")
                unknown = [name for name in entry["features"]["read"] if name != "renames"]
                require(not unknown, f"reading this pool needs the features {unknown}")
                if entry["number"] == number:
                    return entry, line_hash
        return None

    def journal(self) -> Iterator[Record]:
        keys = self.root.glob(f"journal/*/{'[0-9]' * 12}.entry*")
        last, pool, previous = 0, None, "0" * 64
        for number in sorted(int(key.name[:12]) for key in keys):
            last = number if number - last <= GAP_MAX else last
        require(last, f"{self.root} holds no pool")
        for number in range(1, last + 1):
            found = self.read_entry(number)
            if not found or found[0]["previous"] != previous:
                print(f"warning: the journal is broken at entry {number}", file=sys.stderr)
            if found and pool in (None, found[0]["pool"]):
                entry, previous = found
                pool = entry["pool"]
                yield entry

    def fold(self, op: str, fields: Record) -> bool:
        """Returns whether the op is known."""
        if op in ("add_shelf", "revise_shelf"):
            shelf = fields["shelf"] if op == "revise_shelf" else fields
            self.shelves[shelf["id"]] = shelf
        elif op == "release_shelf":
            self.shelves.pop(fields["shelf"], None)
        elif op == "commit":
            self.versions[fields["name"], fields["number"]] = fields
            if capture := fields.get("capture"):
                self.captures.add((capture["run"], capture["attempt"], capture["number"]))
        elif op == "start_attempt":
            self.finished[fields["run"]] = (fields["number"], False)
        elif op == "report":
            if self.finished.get(fields["run"], (0, False))[0] == fields["attempt"]:
                succeeded = fields.get("outcome") == "succeeded"
                self.finished[fields["run"]] = (fields["attempt"], succeeded)
        elif op == "tag":
            self.tags[fields["name"], fields["tag"]] = fields.get("number")
        elif op == "settings":
            self.tiers = fields.get("tiers", {})
        elif op in ("trash", "prune"):
            self.trash.add((fields["name"], fields["number"]))
        elif op == "undelete":
            self.trash.discard((fields["name"], fields["number"]))
        elif op in ("expire", "remove"):
            gone = fields["name"], fields["number"]
            self.versions.pop(gone, None)
            self.tags = {key: at for key, at in self.tags.items() if (key[0], at) != gone}
        elif op == "rename":
            self.rename(fields)
        else:
            return op in IGNORED_OPS
        return True

    def rename(self, fields: Record) -> None:
        old, shifts = fields["from"], fields["shifts"]

        def new(name: str) -> str:
            return (
                str(fields["to"]) + name[len(old) :] if f"{name}/".startswith(f"{old}/") else name
            )

        def moved(name: str, number: int) -> tuple[str, int]:
            return new(name), number + shifts.get(name, 0)

        if fields["is_removal"]:
            self.trash |= {key for key in self.versions if moved(*key) != key}
        for version in self.versions.values():
            if version.get("origin"):
                version["origin"] = moved(version["name"], version["origin"])[1]
            if capture := version.get("capture"):
                capture["run"] = new(capture["run"])
            version["name"], version["number"] = moved(version["name"], version["number"])
        self.versions = {moved(*key): version for key, version in self.versions.items()}
        self.trash = {moved(*key) for key in self.trash}
        self.captures = {(new(run), attempt, number) for run, attempt, number in self.captures}
        self.finished = {new(run): last for run, last in self.finished.items()}
        tags = self.tags.items()
        self.tags = {(new(name), tag): moved(name, at)[1] for (name, tag), at in tags if at}

    def can_stand(self, version: Record) -> bool:
        """Whether all of its save has been committed, or it is a finished run's result."""
        save = (version.get("checkpoint") or {}).get("save") or version.get("output_of")
        capture = version.get("capture")
        if not (save and capture):
            return True
        if save.get("is_result") and self.finished.get(capture["run"], (0, False))[1]:
            return True
        return (capture["run"], capture["attempt"], save["closing"]) in self.captures

    def for_bare_name(self, newest_first: list[Record]) -> list[Record]:
        """Until a run succeeds, its name means the last checkpoint that it can resume from."""
        newest = newest_first[0] if newest_first else {}
        capture, record = newest.get("capture"), newest.get("checkpoint")
        whole = list(filter(self.can_stand, newest_first))
        if not (capture and record and whole):
            return newest_first
        if self.finished.get(capture["run"], (0, True))[1] or not whole[0].get("capture"):
            return whole

        def can_resume(version: Record) -> bool:
            own = version.get("checkpoint") or {}
            return own.get("lineage") == record["lineage"] and bool(own["resumable"])

        return list(filter(can_resume, whole)) or whole

    def later_series(self, version: Record) -> list[str]:
        """The names below this version's that have checkpoints which its run saved later."""

        def order(own: Record) -> tuple[int, int]:
            save = own["checkpoint"].get("save") or {}
            return own["capture"]["attempt"], save.get("id", own["capture"]["number"])

        live = [own for key, own in self.versions.items() if key not in self.trash]
        saved = [own for own in live if own.get("capture") and own.get("checkpoint")]
        if version not in saved:
            return []
        below = [own for own in saved if own["capture"]["run"] == version["name"] != own["name"]]
        return sorted({own["name"] for own in below if order(own) > order(version)})

    def resolve(self, ref: str) -> Record:
        name, _, selector = ref.partition("@")
        by_number = [self.versions[key] for key in sorted(self.versions) if key[0] == name]
        by_number.sort(key=lambda v: (v.get("origin") or v["number"], -v["number"]))
        captured = [version for version in by_number if version.get("capture")]
        captured.sort(key=lambda v: [v["capture"][key] for key in ("run", "attempt", "number")])
        ordered = [captured.pop() if place.get("capture") else place for place in by_number[::-1]]
        if not selector:
            live = [own for own in ordered if (name, own["number"]) not in self.trash]
            ordered = self.for_bare_name(live)
        for version in ordered:
            number = version["number"]
            selectors = ("", str(number), f"step={version.get('step')}")
            matches = selector in selectors or self.tags.get((name, selector)) == number
            if matches and (name, number) not in self.trash:
                return version
        raise Refusal(f"{ref} does not exist, or is in the trash")

    def slot(self, shelf: str, ordinal: int) -> Slot:
        if shelf not in self.tables:
            require(shelf in self.shelves, f"shelf {shelf} is not held")
            pointer = self.shelves[shelf]["table"]
            key = object_key(pointer["object"], "meta")
            sound = [data for data in self.copies(key) if hash_of(data).hex() == pointer["hash"]]
            require(sound, f"{key} and its mirror are missing or damaged")
            self.tables[shelf] = decode_table(sound[0], shelf)
        slots = self.tables[shelf]
        if ordinal >= len(slots) or (slot := slots[ordinal]) is None:
            raise Refusal(f"chunk {ordinal} of shelf {shelf} is not held")
        return slot

    def folder_of(self, tier: str) -> Path:
        """A tier that is a bucket, or is not mounted, is looked for inside the pool's folder."""
        if tier == "home":
            return self.root
        below = Path("tender-tiers", f"{tier}-{self.tiers[tier]['id']}")
        place = Path(self.tiers[tier]["url"]) / below
        return place if place.is_dir() else self.root / below

    def frame(self, slot: Slot, suffix: str = "pack") -> bytes:
        require(slot.length <= 2 * CHUNK_BYTES_MAX, "a frame is too large")
        with open(self.folder_of(slot.tier) / object_key(slot.pack, suffix), "rb") as pack:
            pack.seek(slot.offset)
            return pack.read(slot.length)

    def chunk(self, slot: Slot) -> bytes:
        base_slots = [self.slot(*address) for address in slot.bases]
        require(not any(base.bases for base in base_slots), "a base is itself a delta")
        bases = [self.chunk(base) for base in base_slots]
        causes: list[object] = []
        for suffix in ("pack", "pack.mirror"):
            try:
                chunk = decode_frame(self.frame(slot, suffix), bases)
                require((len(chunk), hash_of(chunk)) == (slot.size, slot.hash), "wrong hash")
                return chunk
            except (Refusal, OSError, zstandard.ZstdError) as error:
                causes.append(error)
        raise Refusal(f"a chunk in {object_key(slot.pack, 'pack')} is unreadable: {causes[0]}")

    def page(self, address: tuple[str, int], page_hash: bytes) -> Cursor:
        slot = self.slot(*address)
        require(slot.hash == page_hash, "a manifest page is not the one that was committed")
        return Cursor(self.chunk(slot))

    def root_page(self, version: Record) -> Cursor:
        address, page_hash = version["root"]["address"], bytes.fromhex(version["root"]["hash"])
        return self.page((address["shelf"], address["ordinal"]), page_hash)

    def entries(self, page: Cursor, levels: range = range(41)) -> Iterator[Entry]:
        level, rows = page.byte(), page.uint()
        require(level in levels and rows, "a manifest page is empty, or on the wrong level")
        for _ in range(rows):
            if level == 0:
                yield decode_entry(page)
            else:
                page.counted()
                child = self.page(page.address(), page.take(32))
                yield from self.entries(child, range(level - 1, level))

    def slots(self, file: Entry) -> Iterator[Slot]:
        for shelf, first, count, _ in file.extents:
            yield from (self.slot(shelf, ordinal) for ordinal in range(first, first + count))


def object_key(object_id: str, suffix: str) -> str:
    lease, writer, counter = map(int, object_id.split("-"))
    return f"objects/{lease}/{writer}-{counter}.{suffix}"


def write_file(pool: Pool, entry: Entry, local: bytes) -> None:
    with open(local, "xb") as file:
        try:
            digest = bytes(32)
            for slot in pool.slots(entry):
                file.write(pool.chunk(slot))
                digest = hash_of(digest + slot.hash)
            committed = (entry.digest, sum(extent[3] for extent in entry.extents))
            require((digest[:16], file.tell()) == committed, "these are not its chunks")
        except (Refusal, OSError) as error:
            os.unlink(local)
            raise Refusal(f"{os.fsdecode(entry.path)}: {error}") from error
    os.chmod(local, entry.mode & 0o1777)


def restore(pool: Pool, version: Record, destination: bytes) -> None:
    """Creates each path anew inside a folder that it has made, so no link is ever followed."""
    entries = pool.entries(pool.root_page(version))
    root = next(entries)
    require((root.path, root.kind) == (b"", FOLDER), "the manifest has no root folder")
    os.makedirs(destination, exist_ok=True)
    require(not os.listdir(destination), f"{os.fsdecode(destination)} is not empty")
    folders = {b"": root}
    for entry in entries:
        safe = not {b"", b".", b".."} & set(entry.path.split(b"/"))
        require(safe and os.path.dirname(entry.path) in folders, f"{entry.path!r} is unsafe")
        local = os.path.join(destination, entry.path)
        if entry.kind == FOLDER:
            os.mkdir(local)
            folders[entry.path] = entry
            continue
        if entry.kind == LINK:
            os.symlink(entry.target, local)
        else:
            write_file(pool, entry, local)
        os.utime(local, ns=(entry.nanoseconds,) * 2, follow_symlinks=False)
    for folder in reversed(folders.values()):
        local = os.path.join(destination, folder.path)
        os.utime(local, ns=(folder.nanoseconds,) * 2)
        os.chmod(local, folder.mode & 0o7777)


def main() -> None:
    if len(sys.argv) != 4:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    try:
        pool = Pool(Path(sys.argv[1]))
        version = pool.resolve(sys.argv[2])
        restore(pool, version, os.fsencode(sys.argv[3]))
        print(f"restored {version['name']}@{version['number']}", file=sys.stderr)
        for name in pool.later_series(version):
            print(f"note: the run saved {name} later; give that name for it", file=sys.stderr)
    except (Refusal, OSError, ValueError, LookupError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
