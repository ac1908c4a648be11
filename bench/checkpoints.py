"""Real checkpoints: their stored size, the codec's speed, transfers, and the job's stall."""

import os
import statistics
import sys
from functools import partial
from pathlib import Path

from rig import ROUNDS, Rig, example, medians, report, slow_loopback
from support import proxy, servers

HERE = Path(__file__).parent
FULL = "full/checkpoint-45"


def size(rig: Rig) -> None:
    """Counts every byte that a put adds to a folder pool, the journal and mirrors included."""

    def share(*versions: tuple[str, str]) -> float:
        pool = rig.fresh("pool")
        rig.tender(str(pool), "init")
        for path, name in versions:
            before = bytes_in(pool)
            stored = rig.tender(str(pool), "put", rig.corpus / path, name, "--json").json()
        return (bytes_in(pool) - before) / int(stored["bytes"])

    report("Stored size, bf16", share(("base/bf16", "a")), "≤ 0.672")
    report("Stored size, `full`", share((FULL, "a")), "≤ 0.835")
    report("Stored size, JSONL", share(("text/v1/train.jsonl", "a")), "≤ 0.23")
    frozen = share(("frozen/checkpoint-15", "a"), ("frozen/checkpoint-30", "a"))
    report("Stored size, a later `frozen` version", frozen, "≤ 0.075")
    dcp = share((FULL, "a"), ("dcp/checkpoint-45", "b"))
    report("Stored size, `dcp` after `full`", dcp, "≤ 0.01", "under another name, with no `--base`")
    rig.fresh("pool")


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def codec(rig: Rig) -> None:
    """Both coders have the file in memory, and are pinned to one core."""
    pinned = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    for dtype, folder in (("bfloat16", "base/bf16"), ("float32", FULL)):
        arguments = (rig.corpus / folder / "model.safetensors", str(ROUNDS))
        commands: dict[str, list[str | Path]] = {
            "own": [example("speed"), *arguments],
            "peer": [sys.executable, HERE / "zipnn_speed.py", *arguments, dtype],
        }
        turns = [
            {
                name: rig.run(*pinned, *command, warm=True).json()
                for name, command in commands.items()
            }
            for _ in range(3)
        ]
        for way in ("encode", "decode"):
            times = ([time for turn in turns for time in turn[name][way]] for name in commands)
            ours, theirs = (turns[0]["own"]["bytes"] / statistics.median(it) / 1e9 for it in times)
            detail = f"{ours:.2f} GB/s against {theirs:.2f}"
            report(f"Codec speed ÷ ZipNN's, {way} {dtype}", ours / theirs, "≥ 1.75", detail)


def put(rig: Rig) -> None:
    def with_tender() -> float:
        pool = rig.pool()
        seconds = rig.tender(pool, "put", rig.corpus / FULL, "a").seconds
        rig.empty(pool)
        return seconds

    def with_s5cmd() -> float:
        bucket = f"s3://{rig.bucket()}"
        seconds = rig.run("s5cmd", "cp", f"{rig.corpus / FULL}/", f"{bucket}/").seconds
        rig.empty(bucket)
        return seconds

    compare("`put`", medians({"tender": with_tender, "s5cmd": with_s5cmd}), "≤ 0.9")


def get(rig: Rig, shaped: bool = False) -> None:
    pool, bucket = rig.pool(), f"s3://{rig.bucket()}"
    rig.tender(pool, "put", rig.corpus / FULL, "a")
    rig.run("s5cmd", "cp", f"{rig.corpus / FULL}/", f"{bucket}/")
    if shaped:
        slow_loopback()
    commands = {
        "s5cmd": ["s5cmd", "cp", f"{bucket}/*"],
        "tender": ["tender", "--pool", pool, "get", "a"],
    }

    def seconds(command: list[str]) -> float:
        got = rig.run(*command, f"{rig.fresh('got')}/", warm=True)
        busy.setdefault(command[0], []).append(got.cpu_seconds)
        return got.seconds

    busy: dict[str, list[float]] = {}
    rivals = {name: partial(seconds, command) for name, command in commands.items()}
    times = medians(rivals, 3 if shaped else 3 * ROUNDS)
    rig.run("diff", "--recursive", rig.corpus / FULL, rig.scratch / "got")
    compare(*(("`get` at 1 Gbit/s", times, "≤ 0.9") if shaped else ("`get`", times, "≤ 1.25")))
    if not shaped:
        gigabytes = bytes_in(rig.corpus / FULL) / 1e9
        own, peer = (statistics.median(busy[name]) / gigabytes for name in ("tender", "s5cmd"))
        report("Its CPU-seconds for each GB", own, "", f"s5cmd {peer:.2f}")
    rig.fresh("got")
    rig.empty(pool)
    rig.empty(bucket)


def compare(what: str, times: dict[str, float], target: str) -> None:
    detail = f"{times['tender']:.2f} s against {times['s5cmd']:.2f}"
    report(f"{what} of `full`, time ÷ s5cmd's", times["tender"] / times["s5cmd"], target, detail)


def stall(rig: Rig) -> None:
    """The job times its own plain saves. The slow pool takes no pack until the job has ended."""

    def saves(style: str, pool_is: str) -> float:
        out = rig.fresh("out")
        job: list[str | Path] = [sys.executable, HERE / "saver.py", rig.corpus / FULL, out, style]
        if pool_is == "absent":
            return float(rig.run(*job).stdout)
        pool = rig.pool()
        with proxy.Proxy(rig.endpoint) as relay:
            release = partial(servers.wait_until, (out / "done").exists, "the job to end", 600)
            relay.inject(proxy.hold(release), lambda request: ".pack" in request.path)
            url = pool.replace(rig.endpoint, relay.endpoint) if pool_is == "slow" else pool
            run = ["run", "--name=a", f"--out={out}", "--saves=plain", "--"]
            seconds = float(rig.tender(url, *run, *job).stdout)
        rig.empty(pool)
        return seconds

    for style in ("folders", "one-file"):
        times = medians(
            {pool: partial(saves, style, pool) for pool in ("absent", "fast", "slow")}, 3
        )
        for pool in ("fast", "slow"):
            detail = f"{times[pool]:.2f} s against {times['absent']:.2f}"
            what = f"A save ÷ the same without Tender, {style}, {pool} pool"
            report(what, times[pool] / times["absent"], "≤ 1.1", detail)
    rig.fresh("out")


def memory(rig: Rig) -> None:
    for path in (FULL, "."):
        pool = rig.pool()
        stored = rig.tender(pool, "put", rig.corpus / path, "a", "--json")
        got = rig.tender(pool, "get", "a", rig.fresh("got"))
        what = f"Peak MiB, {stored.json()['bytes'] / 1e9:.1f} GB"
        detail = f"`put` {stored.peak_mib:.0f}, `get` {got.peak_mib:.0f}"
        report(what, max(stored.peak_mib, got.peak_mib), "≤ 512", detail)
        rig.fresh("got")
        rig.empty(pool)
