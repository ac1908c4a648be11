"""What a deferred save stalls a job for, beside a plain one and PyTorch's asynchronous save."""

import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from checkpoints import HERE
from rig import Rig, report
from saving import commit_times


@dataclass
class Timed:
    first: float
    stall: float
    durable: float
    wall: float


def job(rig: Rig, kind: str, saves: str | None) -> Timed:
    """With `saves` as `--saves`, or else without Tender."""
    out = rig.fresh("out")
    command: list[str | Path] = [sys.executable, HERE / "stalled.py", kind, out]
    durable = {}
    if saves:
        pool = rig.pool()
        done = rig.tender(pool, "run", "--name=a", f"--out={out}", "--saves", saves, "--", *command)
        durable = commit_times(rig, pool)
        rig.empty(pool)
    else:
        done = rig.run(*command)
    times = json.loads(done.stdout.splitlines()[-1])
    first, *later = (ended - began for _, began, ended in times["saves"])
    delays = [durable.get(step, began) - began for step, began, _ in times["saves"][1:]]
    return Timed(first, statistics.median(later), statistics.median(delays), times["wall"])


def stalls(rig: Rig) -> None:
    def compare(what: str, own: float, other: float, target: str) -> None:
        report(what, own / other, target, f"{own:.3f} s against {other:.3f}")

    targets = {"loop": "≤ 0.25", "trainer": "≤ 0.3", "lightning": "≤ 0.3", "dcp": ""}
    for kind, target in targets.items():
        own, alone = job(rig, kind, "deferred"), job(rig, kind, None)
        compare(f"{kind}: stall ÷ without Tender", own.stall, alone.stall, target)
        compare(f"{kind}: the first save ÷ without Tender", own.first, alone.first, "≤ 1.0")
        compare(f"{kind}: the job's wall time ÷ without Tender", own.wall, alone.wall, "≤ 1.0")
        if kind == "loop":
            plain, asynchronous = job(rig, kind, "plain"), job(rig, "async", None)
            compare("Stall ÷ `dcp.async_save`'s", own.stall, asynchronous.stall, "≤ 1.0")
            compare("Time to durable ÷ `--saves plain`", own.durable, plain.durable, "≤ 0.9")
    rig.fresh("out")
