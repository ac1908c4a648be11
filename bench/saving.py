"""The whole saving: one training run stored in four ways, and a large one as planned."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkpoints import HERE
from jobs import mounted
from rig import Rig, report, slow_loopback
from support import servers

LAST, EVERY = 2, 48
# One job's stall can be twice the next one's.
JOBS = 3
# Eight accelerators at $2 an hour, and a year of S3 Standard.
USD_PER_SECOND, USD_PER_BYTE = 8 * 2 / 3600, 12 * 0.023 / 2**30
LARGE_RUN = "--model=30B --gpus=64xH100 --gpu-price=2 --duration=504h --every=1h"


@dataclass
class Save:
    step: int
    began: float
    ended: float
    durable: float = 0.0


@dataclass
class Way:
    saves: list[Save]
    restore: float
    kept: list[int]
    held: int
    peak: int

    @property
    def stall(self) -> float:
        return statistics.median(save.ended - save.began for save in self.saves)

    @property
    def durable(self) -> float:
        return statistics.median(save.durable - save.began for save in self.saves)

    @property
    def usd(self) -> float:
        return len(self.saves) * self.stall * USD_PER_SECOND + self.held * USD_PER_BYTE


def train(
    rig: Rig, start: str, out: Path, limit: int, *wrapper: str, is_async: bool = False
) -> Iterator[Save]:
    job = [sys.executable, str(HERE / "encoder.py"), str(rig.corpus), str(out), start, str(limit)]
    job += ["async"] * is_async
    with (
        (rig.scratch / "log").open("w") as log,
        subprocess.Popen(
            [*wrapper, *job], env=rig.variables(), stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        for word, *fields in filter(None, map(str.split, process.stdout or ())):
            if word == "saved":
                yield Save(int(fields[0]), float(fields[1]), float(fields[2]))
    if process.returncode:
        raise SystemExit((rig.scratch / "log").read_text())


def restore(rig: Rig, *command: str) -> float:
    def once() -> float:
        rig.fresh("cold")
        return rig.run(*command, f"{rig.fresh('got')}/", cache="cold", warm=True).seconds

    return statistics.median(once() for _ in range(3))


def straight(rig: Rig, start: str) -> Way:
    with mounted(rig, "s3fs") as folder:
        saves = list(train(rig, start, folder / "out", 0))
        for save in saves:
            save.durable = save.ended
        last = f"{folder}/out/checkpoint-{saves[-1].step}"
        seconds, held = restore(rig, "cp", "-r", last), rig.stored_bytes(f"s3://{folder.name}")
    rig.empty(f"s3://{folder.name}")
    return Way(saves, seconds, [save.step for save in saves], held, held)


def by_hand(rig: Rig, start: str, is_async: bool = False) -> Way:
    bucket, out, sizes = f"s3://{rig.bucket()}", rig.fresh("out"), [0]
    saves: list[Save] = []
    kept: list[int] = []

    def s5cmd(*arguments: str) -> None:
        subprocess.run(["s5cmd", "--log=error", *arguments], env=rig.variables(), check=True)

    def upload(save: Save) -> None:
        s5cmd("cp", f"{out}/checkpoint-{save.step}/", f"{bucket}/{save.step}/")
        save.durable = time.time()
        kept.append(save.step)
        sizes.append(len(kept))
        for step in [step for step in kept[:-LAST] if step % EVERY]:
            s5cmd("rm", f"{bucket}/{step}/*")
            kept.remove(step)

    with ThreadPoolExecutor(1) as background:
        uploads = []
        for save in train(rig, start, out, LAST, is_async=is_async):
            saves.append(save)
            uploads.append(background.submit(upload, save))
        for done in uploads:
            done.result()
    seconds, held = restore(rig, "s5cmd", "cp", f"{bucket}/{kept[-1]}/*"), rig.stored_bytes(bucket)
    rig.empty(bucket)
    return Way(saves, seconds, kept, held, held * max(sizes) // len(kept))


def asynchronously(rig: Rig, start: str) -> Way:
    return by_hand(rig, start, is_async=True)


def commit_times(rig: Rig, pool: str) -> dict[int, float]:
    """By step, when the store had the journal's entry."""
    s3, bucket, times = servers.s3_client(rig.endpoint), pool[5:].partition("?")[0], {}
    for entry in s3.list_objects_v2(Bucket=bucket, Prefix="journal/")["Contents"]:
        line = s3.get_object(Bucket=bucket, Key=entry["Key"])["Body"].read().splitlines()[0]
        for op in json.loads(line)["ops"]:
            if "commit" in op and entry["Key"].endswith(".mirror"):
                times[op["commit"]["step"]] = entry["LastModified"].timestamp()
    return times


def with_tender(rig: Rig, start: str) -> Way:
    pool, out = rig.pool(), rig.fresh("out")
    tender = ["tender", "--pool", pool]
    wrapper = ["run", "--name=a", f"--out={out}", f"--keep=last={LAST},every={EVERY}", "--"]
    saves, stored = list(train(rig, start, out, LAST, *tender, *wrapper)), commit_times(rig, pool)
    for save in saves:
        save.durable = stored[save.step]
    peak = rig.stored_bytes(pool)
    rig.tender(pool, "tidy", "--apply", "--empty-trash")
    seconds, held = restore(rig, *tender, "get", "a"), rig.stored_bytes(pool)
    rig.run("diff", "--recursive", out / f"checkpoint-{saves[-1].step}", rig.scratch / "got")
    kept = [version["step"] for version in rig.tender(pool, "ls", "a", "--json").json()]
    rig.empty(pool)
    return Way(saves, seconds, kept, held, peak)


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def whole(rig: Rig) -> None:
    rig.warm_gib = 1
    slow_loopback()
    for start, title in (("published", "A fine-tune"), ("scratch", "From scratch")):
        jobs = {straight: [straight(rig, start)], by_hand: [], asynchronously: [], with_tender: []}
        for turn in range(JOBS):
            for way in (by_hand, asynchronously, with_tender)[:: -1 if turn % 2 else 1]:
                jobs[way].append(way(rig, start))
            assert jobs[by_hand][-1].kept == jobs[with_tender][-1].kept, jobs
        for field, what, target, unit, size in (
            ("stall", "stall", "≤ 0.3", "s", 1),
            ("durable", "time to durable", "≤ 0.9", "s", 1),
            ("restore", "cold restore", "≤ 0.9", "s", 1),
            ("held", "bytes held", "≤ 0.9", "GB", 1e9),
            ("peak", "peak with the default trash", "", "GB", 1e9),
            ("usd", "dollars", "", "$", 1),
        ):
            first, hand, changed, own = (
                [getattr(it, field) / size for it in way] for way in jobs.values()
            )
            detail = f"straight {first[0]:.3g} {unit}, by hand {spread(hand)}, "
            detail += f"with `async_save` {spread(changed)}, Tender {spread(own)}"
            ratio = statistics.median(own) / statistics.median(hand)
            report(f"{title}: {what} ÷ by hand", ratio, target, detail)
    project(rig, jobs[with_tender][0].held / jobs[by_hand][0].held)


def project(rig: Rig, stored_as: float) -> None:
    def plan(*flags: str) -> Any:
        inputs = [*LARGE_RUN.split(), "--set=checkpoint.steps=500", *flags]
        return rig.run("tender", "plan", *inputs, "--json").json()

    plans = [
        plan("--keep=all"),
        plan("--set=checkpoint.background=true"),
        plan("--tender", f"--set=pool.checkpoints_stored_as={stored_as:.4f}"),
    ]
    rows = []
    for one in plans:
        saves, budget = one["checkpoint"], one["budget"]
        link = next(it for it in one["bandwidth"]["links"] if it["link"] == "storage_network")
        rows.append(
            {
                "stall, s": saves["stall_seconds"],
                "time to durable, s": saves["write_seconds"],
                "restore, s": saves["stored_bytes"] / link["available_bytes_per_second"],
                "TB held": saves["kept"] * saves["stored_bytes"] / 1e12,
                "peak TB": one["capacity"]["peak_bytes"] / 1e12,
                "dollars": budget["storage_usd"]
                + budget["checkpoint_usd"]
                + budget["retention_usd"],
            }
        )
    for what in rows[0]:
        first, hand, own = (row[what] for row in rows)
        detail = f"straight {first:,.1f}, by hand {hand:,.1f}, Tender {own:,.1f}"
        report(f"Projected for 30B: {what} ÷ by hand", own / hand, "", detail)
