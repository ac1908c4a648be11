"""Many files, many versions and many bytes."""

import os
import random
import statistics
from collections import Counter
from pathlib import Path

from rig import MIB, ROUNDS, Measured, Rig, example, medians, report
from support import proxy


def write_files(
    folder: Path, count: int, nested: bool, sizes: tuple[int, int] = (2_000, 12_000)
) -> Path:
    """Files that do not compress, as images do not. Returns one from the middle."""
    dice = random.Random(0)
    for index in range(count):
        path = (
            folder / (f"{index // 10_000}/{index // 100 % 100}" if nested else "") / f"{index}.jpg"
        )
        if index % 100 == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(dice.randbytes(dice.randint(*sizes)))
        if index == count // 2:
            middle = path
    return middle


def forget(folder: Path) -> None:
    """Drops the files' data from the page cache."""
    os.sync()
    for parent, _, names in os.walk(folder):
        for name in names:
            descriptor = os.open(os.path.join(parent, name), os.O_RDONLY)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)


def relayed(rig: Rig, pool: str, *arguments: str | Path, cache: str = "cache") -> tuple[int, int]:
    """The requests that a command makes and the bytes that it uploads, as a proxy sees them."""
    with proxy.Proxy(rig.endpoint) as relay:
        rig.tender(pool.replace(rig.endpoint, relay.endpoint), *arguments, cache=cache)
        return len(relay.requests), relay.uploaded()


def small_files(rig: Rig) -> None:
    files = rig.fresh("files")
    middle = write_files(files, 100_000, nested=True)
    places: dict[str, str] = {}

    def tender_put() -> float:
        places["tender"] = rig.pool()
        return rig.tender(places["tender"], "put", files, "a").seconds

    def restic(*arguments: str | Path) -> float:
        return rig.run("restic", "--quiet", "--repo", places["restic"], *arguments).seconds

    def restic_put() -> float:
        places["restic"] = f"s3:{rig.endpoint}/{rig.bucket()}"
        restic("init")
        return restic("backup", files)

    # Nothing is deleted between rounds, since ext4 is slow to reuse an inode that was just freed.
    targets = (rig.scratch / "got" / str(number) for number in range(100))
    puts = medians({"tender": tender_put, "restic": restic_put}, 3)
    rivals = {
        "tender": lambda: rig.tender(places["tender"], "get", "a", next(targets)).seconds,
        "restic": lambda: restic("restore", f"latest:{files}", "--target", next(targets)),
    }
    for what, times, target in (("put", puts, "≥ 3"), ("get", medians(rivals, 3), "≥ 2")):
        detail = f"{times['tender']:.2f} s against {times['restic']:.2f}"
        report(
            f"100,000 files, `{what}` speed ÷ restic's",
            times["restic"] / times["tender"],
            target,
            detail,
        )
    rig.run("diff", "--recursive", files, rig.scratch / "got" / "0")

    with proxy.Proxy(rig.endpoint) as relay:
        pool = rig.pool().replace(rig.endpoint, relay.endpoint)
        for arguments in (("put", files, "a"), ("get", "a", next(targets))):
            relay.reset()
            rig.tender(pool, *arguments)
            report(f"100,000 files, requests of `{arguments[0]}`", len(relay.requests), "≤ 199")
        middle.write_bytes(os.urandom(7_000))
        relay.reset()
        again = rig.tender(pool, "put", files, "a")
        report(
            "The same with one file changed, MB uploaded",
            relay.uploaded() / 1e6,
            "≤ 1",
            f"{again.seconds:.2f} s",
        )
    rig.fresh("got")
    rig.fresh("files")


def million_files(rig: Rig) -> None:
    """Only the smaller set fits in the page cache, so both are read from the disk and synced."""
    for shape in ("nested", "flat"):
        measured: dict[str, list[Measured]] = {"put": [], "get": []}
        # A short run is the noisier, so it is the median of three.
        for count, rounds in ((100_000, 3), (1_000_000, 1)):
            files, puts, gets = rig.scratch / "files" / f"{shape}-{count}", [], []
            middle = write_files(files, count, shape == "nested").relative_to(files)
            for turn in range(rounds):
                pool = rig.pool()
                forget(files)
                puts.append(rig.tender(pool, "put", files, "a"))
                synced = 'tender --pool "$0" get a "$1" && sync'
                gets.append(rig.run("sh", "-c", synced, pool, f"{files}-got-{turn}"))
                requests, _ = relayed(rig, pool, "cat", "a", middle, cache="cold")
                rig.empty(pool)
            for what, runs in (("put", puts), ("get", gets)):
                measured[what].append(sorted(runs, key=lambda run: run.seconds)[rounds // 2])
        for what, (few, many) in measured.items():
            label = f"1,000,000 files, {shape}, `{what}`"
            detail = f"{many.seconds:.1f} s against {few.seconds:.2f}"
            report(f"{label} time ÷ that of 100,000", many.seconds / few.seconds, "≤ 12", detail)
            report(f"{label} peak MiB", many.peak_mib, "≤ 512")
        report(f"1,000,000 files, {shape}, requests of `cat`", requests, "≤ 10")
    rig.fresh("files")


def many_versions(rig: Rig) -> None:
    pool, small = rig.pool(), rig.scratch / "small"
    rig.run(example("scale"), "versions", pool)
    for arguments in (
        ("ls", "sweep/run-7"),
        ("ls", "sweep/", "--sort", "loss"),
        ("put", small, "new"),
    ):
        times, counts = [], []
        for _ in range(ROUNDS):
            small.write_bytes(os.urandom(10_000))
            times.append(rig.tender(pool, *arguments, cache=rig.fresh("cold").name).seconds)
            small.write_bytes(os.urandom(10_000))
            counts.append(relayed(rig, pool, *arguments, cache=rig.fresh("cold").name)[0])
        command = "ls --sort" if "--sort" in arguments else arguments[0]
        label = f"100,000 versions in 1,000 runs, `{command}`"
        report(f"{label}, most requests", max(counts), "≤ 25")
        report(f"{label}, seconds", statistics.median(times), "≤ 1", f"at most {max(times):.2f}")


def planning(rig: Rig) -> None:
    pool, settings = rig.pool(), rig.scratch / "settings.toml"
    rig.run(example("scale"), "versions", pool)
    tier = f'[tier.cool]\nurl = "{rig.pool()}"\nprice = "s3-standard-ia"\n'
    rule = '[[rule]]\nkind = "checkpoint"\nmove = { to = "cool", after = "0" }\n'
    for label, keep in (("pruning", 'keep = "last=5,log,best=2:loss,daily"'), ("moving", "")):
        settings.write_text(f'tier.home.price = "s3-standard"\n{tier}{rule}{keep}')
        rig.tender(pool, "settings", "apply", settings)
        runs = [rig.tender(pool, "tidy", "--json") for _ in range(ROUNDS)]
        actions = runs[0].json()["plan"]["actions"]
        counts = Counter(action["action"] for action in actions for _ in action["refs"])
        detail = f"{dict(counts)}, {max(run.peak_mib for run in runs):.0f} MiB"
        seconds = statistics.median(run.seconds for run in runs)
        report(f"100,000 versions, seconds to plan a `tidy`, {label}", seconds, "≤ 5", detail)


def petabyte(rig: Rig) -> None:
    pool = rig.fresh("pool")
    held = rig.run(example("scale"), "petabyte", pool).json()["bytes_held"]
    for action in ("ls", "put", "cat"):
        read = rig.run(example("scale"), action, pool).json()["bytes_read"]
        report(f"{held / 1e15:.2f} PB, MiB read by `{action}`", read / MIB, "≤ 64")
    tidy = rig.run(example("scale"), "tidy", pool)
    detail = f"{tidy.json()['objects_listed']:,} objects, {tidy.seconds:.0f} s"
    report(f"{held / 1e15:.2f} PB, peak MiB of `tidy`", tidy.peak_mib, "≤ 512", detail)
    rig.fresh("pool")
