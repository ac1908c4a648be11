"""What a deferred save stalls a job for, beside a plain one and PyTorch's asynchronous save."""

import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from checkpoints import HERE
from rig import Rig, report
from saving import commit_times

JOBS = 3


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
    def compare(what: str, field: str, own: list[Timed], other: list[Timed], target: str) -> None:
        mine, theirs = (statistics.median(getattr(it, field) for it in way) for way in (own, other))
        report(what, mine / theirs, target, f"{mine:.3f} s against {theirs:.3f}")

    for kind, target in (("loop", 0.25), ("trainer", 0.3), ("lightning", 0.3), ("dcp", 0.3)):
        ways = {"deferred": (kind, "deferred"), "alone": (kind, None)}
        if kind == "loop":
            ways |= {"plain": (kind, "plain"), "async": ("async", None)}
        times: dict[str, list[Timed]] = {name: [] for name in ways}
        for turn in range(JOBS):
            for name in list(ways)[:: -1 if turn % 2 else 1]:
                times[name].append(job(rig, *ways[name]))
        own, alone = times["deferred"], times["alone"]
        compare(f"{kind}: stall ÷ without Tender", "stall", own, alone, f"≤ {target}")
        compare(f"{kind}: the first save ÷ without Tender", "first", own, alone, "≤ 1.0")
        compare(f"{kind}: the job's wall time ÷ without Tender", "wall", own, alone, "≤ 1.0")
        if kind == "loop":
            compare("Stall ÷ `dcp.async_save`'s", "stall", own, times["async"], "≤ 1.0")
            compare("Time to durable ÷ `--saves plain`", "durable", own, times["plain"], "≤ 0.9")
    rig.fresh("out")
