"""Versions that resemble one another: what they take, and what storing and restoring them costs."""

import os
import statistics
import sys
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from checkpoints import FULL, HERE, bytes_in
from rig import Measured, Rig, medians, report


@dataclass
class Series:
    """Folders or files that were put in order, under one name, in a new pool on MinIO."""

    pool: str
    sizes: list[int]
    # Counted by listing the bucket, so the journal and the mirrors are included.
    added: list[int]
    last_put: Measured

    def whole(self) -> float:
        return sum(self.added) / sum(self.sizes)

    def last(self) -> float:
        return self.added[-1] / self.sizes[-1]


def store(rig: Rig, paths: list[Path], choice: str, is_timed: bool = False) -> Series:
    pool, sizes, totals = rig.pool(), [], [0]
    for path in paths:
        flags = [] if choice == "auto" else ["--deltas", choice]
        put = rig.tender(
            pool, "put", path, "a", "--json", *flags, warm=is_timed and path == paths[-1]
        )
        sizes.append(put.json()["bytes"])
        totals.append(rig.stored_bytes(pool))
    return Series(pool, sizes, [b - a for a, b in pairwise(totals)], put)


def cold_get(rig: Rig, series: Series) -> Measured:
    rig.fresh("cold")
    return rig.tender(series.pool, "get", "a", rig.fresh("got"), cache="cold", warm=True)


def restores(rig: Rig, paths: list[Path], series: Series) -> str:
    """The newest version's, beside that of the same files stored by themselves."""

    def seconds(series: Series) -> float:
        return cold_get(rig, series).seconds

    plain = store(rig, paths[-1:], "off")
    times = medians({"plain": partial(seconds, plain), "delta": partial(seconds, series)}, 3)
    got = rig.scratch / "got"
    rig.run("diff", "--recursive", paths[-1], got if paths[-1].is_dir() else got / paths[-1].name)
    rig.empty(plain.pool)
    rig.empty(series.pool)
    return f"cold `get` {times['delta']:.2f} s, plain {times['plain']:.2f}"


def checkpoints_in(rig: Rig, folder: str) -> list[Path]:
    return sorted((rig.corpus / folder).iterdir(), key=lambda path: int(path.name.split("-")[1]))


def zipnn(rig: Rig, paths: list[Path]) -> list[int]:
    dtype = "float32" if paths[0].parent.name == "full" else "bfloat16"
    return list(rig.run(sys.executable, HERE / "zipnn_size.py", dtype, *paths).json())


def distant(rig: Rig) -> None:
    rig.warm_gib = 1
    for folder in ("tuned/bf16", "tuned/full", "new/bf16", "new/full"):
        paths = checkpoints_in(rig, folder)
        peer = zipnn(rig, paths)[-1]
        for choice in ("auto", "max"):
            series = store(rig, paths, choice)
            detail = f"ZipNN {peer / series.sizes[-1]:.3f}; {restores(rig, paths, series)}"
            report(f"`{folder}` 500 steps on, `{choice}`", series.last(), "", detail)


def close(rig: Rig) -> None:
    for folder, choice, target in (
        ("bf16", "auto", 0.29),
        ("full", "max", 0.76),
        ("frozen", "auto", 0.232),
    ):
        paths = checkpoints_in(rig, folder)
        series = store(rig, paths, choice)
        detail = f"ZipNN {sum(zipnn(rig, paths)) / sum(series.sizes):.3f}"
        detail += f"; the last {series.last():.3f}; {restores(rig, paths, series)}"
        report(f"All of `{folder}`, `{choice}`", series.whole(), f"≤ {target}", detail)

    for name, limit in (("train.jsonl", "≤ 0.02"), ("train.bin", "")):
        paths = [rig.corpus / "text" / version / name for version in ("v1", "v2")]
        series = store(rig, paths, "auto")
        detail = (
            f"restic {restic(rig, paths) / series.sizes[-1]:.3f}; {restores(rig, paths, series)}"
        )
        report(f"The revision of `{name}`", series.last(), limit, detail)

    master, mixed = rig.corpus / FULL / "model.safetensors", mixed_precision(rig)
    both, alone = store(rig, [mixed], "auto"), store(rig, [master], "auto")
    what = "bf16 and its fp32 master ÷ the master alone"
    report(what, both.added[0] / alone.added[0], "≤ 1.02", restores(rig, [mixed], both))


def mixed_precision(rig: Rig) -> Path:
    folder = rig.fresh("mixed")
    folder.mkdir()
    for name in ("full", "bf16"):
        os.link(checkpoints_in(rig, name)[-1] / "model.safetensors", folder / f"{name}.safetensors")
    return folder


def restic(rig: Rig, paths: list[Path]) -> int:
    """What the last adds."""
    repository = rig.fresh("restic")
    rig.run("restic", "--repo", repository, "init")
    for path in paths:
        before = bytes_in(repository)
        rig.run("restic", "--repo", repository, "backup", path)
    return bytes_in(repository) - before


def cost(rig: Rig) -> None:
    """Of the newest version, with deltas and without."""
    sets = {
        "`bf16`": checkpoints_in(rig, "bf16")[::2],
        "`tuned/bf16`": checkpoints_in(rig, "tuned/bf16"),
        "`full`": checkpoints_in(rig, "full")[::2],
        "`text`": [rig.corpus / "text" / version for version in ("v1", "v2")],
        "bf16 and its master": [mixed_precision(rig)],
    }
    for name, paths in sets.items():
        runs: dict[tuple[str, str], list[Measured]] = {}
        for choice in ("max", "off", "off", "max", "max", "off"):
            series = store(rig, paths if choice == "max" else paths[-1:], choice, is_timed=True)
            runs.setdefault(("put", choice), []).append(series.last_put)
            runs.setdefault(("get", choice), []).append(cold_get(rig, series))
            rig.empty(series.pool)
        cpu = {key: statistics.median(run.cpu_seconds for run in it) for key, it in runs.items()}
        peak = {key: max(run.peak_mib for run in it) for key, it in runs.items()}
        for verb in ("put", "get"):
            detail = f"{cpu[verb, 'max']:.2f} s against {cpu[verb, 'off']:.2f}"
            detail += f"; {peak[verb, 'max']:.0f} MiB against {peak[verb, 'off']:.0f}"
            what = f"CPU of a delta `{verb}` ÷ a plain one, {name}"
            report(what, cpu[verb, "max"] / cpu[verb, "off"], "≤ 3", detail)


def types(rig: Rig) -> None:
    """Each file alone in a folder pool, beside zstd at its default level."""
    folder = rig.fresh("types")
    peers = rig.run(sys.executable, HERE / "retype.py", rig.corpus, folder).json()
    for name, peer in peers.items():
        pool = rig.fresh("pool")
        rig.tender(str(pool), "init")
        size = rig.tender(str(pool), "put", folder / name, "a", "--json").json()["bytes"]
        report(f"Stored size, `{name}`", bytes_in(pool) / size, "", f"zstd {peer / size:.3f}")

    def seconds(*command: str | Path) -> float:
        rig.tender(str(rig.fresh("pool")), "init")
        return rig.run(*command, warm=True).seconds

    packed, pool = rig.scratch / "packed", rig.scratch / "pool"
    with packed.open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(2000))
    rivals = {
        "tender": partial(seconds, "tender", "--pool", pool, "put", packed, "a"),
        "dd": partial(seconds, "dd", f"if={packed}", f"of={pool / 'copy'}", "bs=4M", "conv=fsync"),
    }
    times = medians(rivals)
    detail = f"{times['tender']:.2f} s against {times['dd']:.2f}"
    report(
        "`put` of 2 GB of noise, time ÷ a synced copy's", times["tender"] / times["dd"], "", detail
    )
