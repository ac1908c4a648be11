"""The time and memory of an audit, and its estimate beside what `adopt` stores."""

import gzip
import json
import os
from collections.abc import Iterator
from functools import partial

from feeding import compare, far
from rig import Rig, medians, report

ROWS, SHARDS, OBJECTS = 10_000_000, 10, 50_000
FIELDS = "Bucket, Key, Size, LastModifiedDate, ETag, StorageClass"
TRAINER = {
    "config.json": 700,
    "model.safetensors": 14 * 10**9,
    "optimizer.pt": 56 * 10**9,
    "rng_state.pth": 14_000,
    "scheduler.pt": 1_000,
    "trainer_state.json": 9_000,
}


def estate(count: int) -> Iterator[tuple[str, int]]:
    """Paths and sizes: a few checkpoints and shards in each thousand, and otherwise images."""
    for index in range(count):
        thousand, at = divmod(index, 1000)
        if at < len(TRAINER):
            name, size = list(TRAINER.items())[at]
            yield f"runs/run-{thousand // 20}/checkpoint-{500 * (thousand % 20 + 1)}/{name}", size
        elif at < 100:
            yield f"data/text-{thousand // 100}/shard-{index:08}.parquet", 10**8 + index
        else:
            folder = f"data/images-{thousand // 1000}/train/n{thousand:08}"
            yield f"{folder}/n{thousand:08}_{at:05}.JPEG", 40_000 + index * 7919 % 200_000


def folder(rig: Rig) -> None:
    root = rig.fresh("estate")
    for path, size in estate(1_000_000):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        # They are holes, so that they fit.
        with open(root / path, "wb") as file:
            file.truncate(min(size, 10**8))
    runs = {
        "du": partial(rig.run, "du", "-s", root),
        "audit": partial(rig.run, "tender", "audit", root),
    }
    peak = runs["audit"]().peak_mib
    times = medians({name: partial(lambda run: run().seconds, run) for name, run in runs.items()})
    detail = f"{times['audit']:.2f} s against {times['du']:.2f} s, {peak:.0f} MiB"
    report("Audit of 1,000,000 files ÷ `du`", times["audit"] / times["du"], "≤ 1", detail)


def inventory(rig: Rig) -> None:
    root, rows = rig.fresh("inventory"), estate(ROWS)
    root.mkdir()
    for shard in range(SHARDS):
        with gzip.open(root / f"{shard}.csv.gz", "wt", compresslevel=1) as file:
            for _ in range(ROWS // SHARDS):
                path, size = next(rows)
                when, tag = f"2026-{size % 9 + 1:02}-03T14:07:09.000Z", os.urandom(16).hex()
                file.write(f'"lab","{path}","{size}","{when}","{tag}","STANDARD"\n')
    files = [{"key": f"{shard}.csv.gz"} for shard in range(SHARDS)]
    manifest = root / "manifest.json"
    manifest.write_text(json.dumps({"fileFormat": "CSV", "fileSchema": FIELDS, "files": files}))
    done = rig.run("tender", "audit", manifest, "--json")
    assert done.json()["files"] == ROWS
    unpack = rig.run("gzip", "--test", *root.glob("*.gz"))
    detail = f"{done.seconds / unpack.seconds:.1f} \N{MULTIPLICATION SIGN} `gzip --test`"
    report("Seconds to audit an inventory of 10,000,000 rows", done.seconds, "≤ 30", detail)
    report("Its peak, MiB", done.peak_mib, "≤ 1024")


def bucket(rig: Rig) -> None:
    root = rig.fresh("objects")
    for index in range(OBJECTS):
        path = root / f"user-{index % 4}/set-{index % 20}/{index}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x")
    with far(rig) as place:
        rig.run("s5cmd", "--log=error", "cp", f"{root}/", f"s3://{place.bucket}/")
        url = f"s3://{place.bucket}"
        audit = ["tender", "audit", f"{url}?endpoint={place.endpoint}"]
        peer = ["s5cmd", f"--endpoint-url={place.endpoint}", "du", f"{url}/*"]
        rivals = {"audit": lambda: rig.run(*audit).seconds, "s5cmd": lambda: rig.run(*peer).seconds}
        compare(f"Audit of {OBJECTS:,} objects ÷ `s5cmd du`", medians(rivals, 3), "")


def estimate(rig: Rig) -> None:
    pool = rig.fresh("pool")
    audit = rig.run("tender", "audit", rig.corpus, "--json")
    rig.tender(str(pool), "init")
    rig.tender(str(pool), "adopt", rig.corpus)
    stored = sum(path.stat().st_size for path in pool.rglob("*") if path.is_file())
    said, low, high, source = (
        audit.json()["pool_estimate"][f"{key}bytes"] / 1e9
        for key in ("", "low_", "high_", "source_")
    )
    detail = f"{said:.2f} GB ({low:.2f} to {high:.2f}) against {stored / 1e9:.2f}, of {source:.2f}"
    detail += f"; {audit.seconds:.1f} s, {audit.json()['read_bytes'] / 1e9:.2f} GB read"
    report("Error of the pool estimate, %", abs(said * 1e9 / stored - 1) * 100, "≤ 5", detail)
