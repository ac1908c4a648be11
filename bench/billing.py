"""The time to bill a year of runs or to plan one, and what the probe adds to a batch."""

import json
import statistics
import sys
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from functools import partial
from pathlib import Path
from typing import Any

from blake3 import blake3
from rig import ROUNDS, Rig, medians, report

RUNS, SAVES, KEPT, DATASETS = 10_000, 10, 3, 50
GB = 10**9
HASH = "0" * 64
Record = dict[str, Any]

BATCHES = """
import sys, time, tender
from torch.utils.data import DataLoader
count, start = 200_000, time.perf_counter()
if sys.argv[1] == "waiting":
    for _ in range(count):
        with tender.waiting("data"):
            pass
else:
    for _ in DataLoader(range(count), batch_size=None):
        pass
print((time.perf_counter() - start) / count * 1e6)
"""


class Journal:
    """Real entries that name packs which do not exist."""

    def __init__(self, pool: Path) -> None:
        line, self.previous = next(pool.glob("journal/*/*.entry")).read_text().splitlines()
        self.pool, self.last, self.objects = pool, json.loads(line), 0

    def append(self, time: datetime, run: str | None, *ops: Record) -> int:
        number: int = self.last["number"] + 1
        used = {"reads": 40, "writes": 60, "lists": 2, "read_bytes": GB, "written_bytes": GB}
        self.last |= {"number": number, "previous": self.previous, "time": time.isoformat()}
        line = json.dumps(self.last | {"run": run, "used": {"home": used}, "ops": ops}).encode()
        self.previous = blake3(line).hexdigest()
        path = self.pool / f"journal/{number // 1000:09}/{number:012}.entry"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"%s\n%s\n" % (line, self.previous.encode()))
        return number

    def version(self, lease: int, size: int, **fields: Any) -> tuple[list[Record], list[str]]:
        """Returns its ops, and its two shelves: one of data and one of manifest pages."""
        ops, shelves = [], []
        for pages, length in ((False, size), (True, 900)):
            self.objects += 100
            shelf, table, pack = (f"{lease}-0-{self.objects + at}" for at in range(3))
            record = {"id": shelf, "pages": pages, "slots": 9, "held": 9, "damaged": 0}
            record["table"] = {"object": table, "hash": HASH, "bytes": 50_000}
            record["packs"] = [{"tier": "home", "first": pack, "count": 50, "bytes": length}]
            ops.append({"add_shelf": record})
            shelves.append(shelf)
        fields |= {"time": self.last["time"], "lease": lease, "files": 8, "sketch": [*range(16)]}
        fields["root"] = {"address": {"shelf": shelves[1], "ordinal": 0}, "hash": HASH}
        fields["needs"] = {"inline": [[shelf, 0, 9] for shelf in shelves]}
        return [*ops, {"commit": fields | {"bytes": 2 * size, "added_bytes": size}}], shelves

    def run(self, index: int, start: datetime) -> None:
        """It reads a dataset, saves and prunes as it goes, and leaves some output."""
        name, data = (
            f"team-{index % 40}/run-{index}",
            {"name": f"data-{index % DATASETS}", "number": 1},
        )
        attempt = {"run": name, "number": 1, "owner": f"user-{index % 200}", "lineage": 1}
        attempt |= {"started": start.isoformat(), "asked_fresh": False, "command": [], "out": "/"}
        attempt |= {"nodes": 1, "folders": 1, "accelerators": 8, "accelerator_type": "H100"}
        attempt |= {"keep": f"last={KEPT}", "inputs": [{"version": data, "asked": "", "path": "/"}]}
        opening = {"open_lease": {"purpose": "run", "run": name}}
        lease, held = self.append(start, name, {"start_attempt": attempt}, opening), []
        for save in range(1, SAVES + 2):
            time, is_output = start + timedelta(minutes=4 * save), save > SAVES
            record = {"layout": "plain", "resumable": True, "path": f"{save}", "form": "folder"}
            record |= {
                "series": "#",
                "lineage": 1,
                "companions": [],
                "signposts": [],
                "metrics": {},
            }
            own: Record = {"name": name, "number": save, "kind": "checkpoint", "checkpoint": record}
            if is_output:
                own = {"name": f"{name}/output", "number": 1, "kind": "artifact"}
            capture = {"run": name, "attempt": 1, "number": save}
            ops, shelves = self.version(lease, GB, capture=capture, **own)
            told = {
                "run": name,
                "attempt": 1,
                "time": time.isoformat(),
                "job_micros": save * 240_000_000,
            }
            told["waits"] = dict.fromkeys(
                ["data_micros", "data_storage_micros", "checkpoint_micros"], save * 900_000
            )
            told["reads"] = [{"bytes": save * GB, "staging_micros": 0}]
            ops.append({"report": told | {"outcome": "succeeded" if is_output else None}})
            self.append(time, name, *ops, *[{"close_lease": {"lease": lease}}] * is_output)
            held.append(shelves)
            if KEPT < save <= SAVES:
                releases = [{"release_shelf": {"shelf": shelf}} for shelf in held.pop(0)]
                self.append(
                    time, name, {"remove": {"name": name, "number": save - KEPT}}, *releases
                )


def starts() -> Iterator[datetime]:
    now = datetime.now(timezone.utc)
    return (now - timedelta(days=365) * (1 - index / RUNS) for index in range(RUNS))


def year(rig: Rig) -> None:
    folder = rig.fresh("pool")
    rig.tender(str(folder), "init")
    first, journal = next(starts()), Journal(folder)
    # The entry that `init` wrote is of today, and no later one could be dated before it.
    next(folder.glob("journal/*/*.mirror")).unlink()
    journal.last["number"], journal.previous = 0, HASH
    journal.append(first, None)
    lease = journal.append(first, None, {"open_lease": {"purpose": "put", "run": None}})
    for index in range(DATASETS):
        ops, _ = journal.version(lease, 1000 * GB, name=f"data-{index}", number=1, kind="dataset")
        journal.append(first, None, *ops)
    for index, start in enumerate(starts()):
        journal.run(index, start)
    tender = partial(rig.tender, str(folder))
    tender("tag", "data-0", "first")
    cold, entries = tender("cost", "--json"), journal.last["number"]
    assert len(cold.json()["rows"]) == RUNS + 1
    report(
        "A year of 10,000 runs, seconds to bill with no kept fold",
        cold.seconds,
        "",
        f"{entries:,} entries",
    )
    for arguments in (
        [],
        ["--by=month,project"],
        ["--by=day"],
        ["--compare"],
        ["team-7/run-7"],
        ["--format=focus"],
    ):
        runs = [tender("cost", *arguments) for _ in range(ROUNDS)]
        seconds, peak = (
            statistics.median(run.seconds for run in runs),
            max(run.peak_mib for run in runs),
        )
        report(f"Seconds for `{' '.join(['cost', *arguments])}`", seconds, "≤ 2", f"{peak:.0f} MiB")
    report("Seconds for `advise`", tender("advise").seconds, "")
    report("Seconds for `report`", tender("report", "--output=-").seconds, "")


def probe(rig: Rig) -> None:
    pool = str(rig.fresh("pool"))
    rig.tender(pool, "init")
    wrapped = [
        "tender",
        "--pool",
        pool,
        "run",
        "--name=probe",
        "--again",
        "--out",
        str(rig.fresh("out")),
        "--",
    ]

    def each(before: list[str], how: str) -> float:
        return float(rig.run(*before, sys.executable, "-c", BATCHES, how).stdout)

    for how, label in (("loader", "a DataLoader's batch"), ("waiting", "`tender.waiting`")):
        times = medians({"with": partial(each, wrapped, how), "without": partial(each, [], how)})
        detail = f"{times['with']:.1f} against {times['without']:.1f}"
        report(
            f"µs that the probe adds to {label}", times["with"] - times["without"], "≤ 20", detail
        )


def plan(rig: Rig) -> None:
    examples = sorted(Path(__file__).parents[1].glob("examples/plans/*.toml"))
    quick = ["--model=70B", "--tokens=1.5T", "--gpus=64xH100"]
    plans = {"flags": quick, "a million saves": [*quick, "--every=20s"]}
    plans |= {example.name: [str(example)] for example in examples}
    for label, arguments in plans.items():
        times = [rig.run("tender", "plan", *arguments).seconds for _ in range(ROUNDS)]
        report(f"Milliseconds for a plan: {label}", 1000 * statistics.median(times), "≤ 100")
