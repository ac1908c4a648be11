"""Filling a pool, looking at it, and making it older."""

import os
import tempfile
import time
from pathlib import Path

import pytest

from support import jobs
from support.trees import noise, snapshot, write

DAY = 24 * 3600


def put(tender, name, files, *options):
    source = write(Path(tempfile.mkdtemp(dir=tender.folder, prefix="source-")), files)
    tender("put", source, name, *options)
    return source


def checkpoint(step, size=0):
    """The Trainer's files, with optimizer state of about this size and weights of half that."""
    files = jobs.trainer_checkpoint(step)
    if size:
        files["model.safetensors"] = jobs.safetensors_file(step, noise(size // 2, step))
        files["optimizer.pt"] = jobs.torch_file({"param_groups": []}, f"optimizer {step}", size)
    return files


def put_checkpoint(tender, name, step, size=0):
    source = Path(tempfile.mkdtemp(dir=tender.folder)) / f"checkpoint-{step}"
    tender("put", write(source, checkpoint(step, size)), name)
    return source


def assert_reads_back(tender, ref, source):
    tender("get", ref, "got", "--replace")
    assert snapshot(tender.folder / "got") == snapshot(source)


def refs(tender, *arguments):
    return [row["ref"] for row in tender.json("ls", *arguments)]


def stored_bytes(folder):
    """Of a pool, or of the tiers in a folder."""
    return sum(path.stat().st_size for path in folder.glob("**/objects/*/*"))


def age(pool, seconds):
    """Ages are reckoned from the store's timestamps."""
    for path in pool.rglob("*"):
        os.utime(path, (time.time(), path.stat().st_mtime - seconds))


def apply_settings(tender, text):
    return tender("settings", "apply", "-", input=text).stdout


def actions(plan, key="actions"):
    return [(action["action"], *action["refs"]) for action in plan[key]]


def tidy_as_predicted(tender, *places):
    """Tidies, then empties the trash. Each must free what the first plan said, to within 1%."""
    size = sum(map(stored_bytes, places))
    plan = tender.json("tidy", "--apply")["plan"]
    now = size - sum(map(stored_bytes, places))
    tender("tidy", "--apply", "--empty-trash")
    in_all = size - sum(map(stored_bytes, places))
    assert plan["freed_bytes"] == pytest.approx(now, abs=in_all / 100)
    assert plan["freed_bytes"] + plan["freed_later_bytes"] == pytest.approx(in_all, rel=0.01)
    return plan
