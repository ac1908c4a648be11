"""Trees and listings to audit, and ways to read what an audit says."""

import csv
import io
import os
import time
import urllib.parse
from datetime import datetime, timedelta, timezone

from support.jobs import trainer_checkpoint
from support.trees import write

DAY = 86_400
GB, GIB = 10**9, 2**30
FIND = r"%s\t%b\t%T@\t%A@\t%U\t%i:%n\t%p\0"


def files_in(root):
    return sorted(path for path in root.rglob("*") if path.is_file() and not path.is_symlink())


def size_of(*paths):
    return sum(f.stat().st_size for path in paths for f in files_in(path) or [path])


def age(path, days):
    then = time.time() - days * DAY
    for file in files_in(path) or [path]:
        os.utime(file, (then, then))


def trainer_run(folder, steps, best=None):
    """A day between saves, and the last a day ago."""
    for days, step in enumerate(reversed(steps), 1):
        age(write(folder / f"checkpoint-{step}", trainer_checkpoint(step, best)), days)
    return folder


def finding(report, kind):
    return next((one for one in report["findings"] if one["kind"] == kind), None)


def found(report, kind, root=""):
    """The bytes of each item of a finding, by its path from the root."""
    items = (finding(report, kind) or {"items": []})["items"]
    return {item["path"].removeprefix(f"{root}/"): item["bytes"] for item in items}


def kinds(report):
    return {row["kind"]: row["bytes"] for row in report["kinds"] if row["bytes"]}


def checkpoints(report, root=""):
    rows = report["checkpoints"]
    return {row["path"].removeprefix(f"{root}/"): (row["step"], row["whole"]) for row in rows}


def exported(path):
    return [os.fsdecode(name) for name in path.read_bytes().split(b"\0")[:-1]]


def ago(days):
    return (datetime.now(timezone.utc) - timedelta(days=days)).strftime("%Y-%m-%dT%H:%M:%S.000Z")


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def inventory(rows):
    """S3's, from rows of a key, a size, days of age and a class."""
    rows = [
        ("lab", urllib.parse.quote_plus(key, safe="/"), size, ago(days), storage_class)
        for key, size, days, storage_class in rows
    ]
    return as_csv(rows, quoting=csv.QUOTE_ALL)


def upload(s3, bucket, root, prefix=""):
    for file in files_in(root):
        s3.put_object(
            Bucket=bucket, Key=f"{prefix}{file.relative_to(root)}", Body=file.read_bytes()
        )
