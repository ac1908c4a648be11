"""What every part of the benchmark uses: a server, scratch space, a stopwatch and the report."""

import contextlib
import json
import mmap
import os
import shutil
import statistics
import subprocess
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support import servers

ROUNDS = 5
MIB = 1 << 20
FOREIGN = ("AWS_", "TENDER_", "XDG_", "RESTIC_")


@dataclass
class Measured:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    stdout: str

    def json(self) -> Any:
        return json.loads(self.stdout)


@dataclass
class Rig:
    corpus: Path
    scratch: Path
    endpoint: str
    # What is touched before a timed command. A part that moves little data needs less.
    warm_gib: int = 3

    def variables(self, cache: str = "cache") -> dict[str, str]:
        variables = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN)}
        own = {
            "HOME": str(self.scratch),
            "TENDER_CACHE": str(self.scratch / cache),
            "S3_ENDPOINT_URL": self.endpoint,
            "RESTIC_PASSWORD": "benchmark",
        }
        return {**variables, **servers.S3_VARIABLES, **own}

    def run(self, *command: str | Path, cache: str = "cache", warm: bool = False) -> Measured:
        """Dirty pages are flushed first, so that no command pays for the one before."""
        variables = self.variables(cache)
        peak = self.scratch / "peak"
        os.sync()
        if warm:
            warm_memory(self.warm_gib << 30)
        start = time.perf_counter()
        timed = ["time", "--format=%U %S %M", f"--output={peak}", *command]
        done = subprocess.run(timed, env=variables, capture_output=True, errors="replace")
        seconds = time.perf_counter() - start
        if done.returncode:
            raise SystemExit(f"{command} failed: {done.stderr}")
        user, system, kib = map(float, peak.read_text().split())
        return Measured(seconds, user + system, kib / 1024, done.stdout)

    def tender(self, pool: str, *arguments: str | Path, **options: Any) -> Measured:
        return self.run("tender", "--pool", pool, *arguments, **options)

    def bucket(self) -> str:
        name = f"bench-{uuid.uuid4().hex[:12]}"
        servers.s3_client(self.endpoint).create_bucket(Bucket=name)
        return name

    def pool(self) -> str:
        url = f"s3://{self.bucket()}?endpoint={self.endpoint}"
        self.tender(url, "init")
        return url

    def stored_bytes(self, bucket_url: str) -> int:
        listed = self.run("s5cmd", "--json", "du", bucket_url.partition("?")[0] + "/*")
        return int(listed.json()["size"])

    def empty(self, bucket_url: str) -> None:
        self.run("s5cmd", "rm", bucket_url.partition("?")[0] + "/*")

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        return self.scratch / name


def warm_memory(size: int = 3 << 30) -> None:
    """Touches and frees memory, so that the next pages that the kernel hands out are ready.

    In a virtual machine, the first touch of a page that the host has taken back can triple the
    time of whichever program happens to get it. Small pages come from the gaps between huge ones,
    which the page cache prefers, so both kinds are touched.
    """
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        pass
    # A kernel without huge pages refuses the advice.
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory, contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, size, 2 << 20):
            memory[offset] = 1


def slow_loopback() -> None:
    """To 1 Gbit/s. Only for a part that runs in a network namespace of its own."""
    shaping = "tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 50ms"
    subprocess.run(shaping.split(), check=True)


def example(name: str) -> Path:
    return Path(shutil.which("tender") or "").parent / "examples" / name


def medians(rivals: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """The rivals take turns, and a different one goes first in each round."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(rounds):
        for name in list(rivals)[:: -1 if turn % 2 else 1]:
            times[name].append(rivals[name]())
    return {name: statistics.median(found) for name, found in times.items()}


def report(what: str, value: float, target: str, detail: str = "") -> None:
    """Prints a row. A target is `≤ N`, `≥ N` or empty."""
    sign, limit = target.split()[:2] or ("≥", "0")
    is_met = value <= float(limit) if sign == "≤" else value >= float(limit)
    shown = f"{value:.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"
    print(f"| {what} | {shown} | {target}{'' if is_met else ', MISSED'} | {detail} |", flush=True)
