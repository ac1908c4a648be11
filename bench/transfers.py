"""Transfers through a link on which only many requests at once are fast."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from feeding import Far, far, write_weights
from rig import Rig, medians, report

# Slow enough that two cores are not the limit.
SLOW = {"latency": 0.040, "each": 3e6}
CLOUD = {"latency": 0.030, "each": 90e6}
# 805 MB.
TENSORS = 24
NAME = "model.safetensors"
# With parts of 5 MiB, its smallest. At 256 all of the file's parts are in flight at once.
S5CMD_CONNECTIONS = (64, 256)


class Transfers:
    """Each method is one timed transfer with an empty cache."""

    def __init__(self, place: Far, local: Path) -> None:
        self.place, self.rig, self.local = place, place.rig, local
        place.store(local, local)

    def tender(self, pool: str, *arguments: str | Path) -> float:
        self.rig.fresh("cache")
        url = pool.replace(self.rig.endpoint, self.place.endpoint)
        return self.rig.tender(url, *arguments, warm=True).seconds

    def put(self, source: str | Path | None = None, earlier: Path | None = None) -> float:
        pool = self.rig.pool()
        if earlier:
            self.rig.tender(pool, "put", earlier, "data", cache="writer")
        seconds = self.tender(pool, "put", source or self.local, "data")
        self.rig.empty(pool)
        return seconds

    def get(self, reference: str = "data@1", expected: Path | None = None) -> float:
        seconds = self.tender(self.place.near_pool, "get", reference, self.rig.fresh("got"))
        self.rig.run("cmp", (expected or self.local) / NAME, self.rig.scratch / "got" / NAME)
        return seconds

    def s5cmd(self, is_up: bool, connections: int) -> float:
        ends = [f"s3://{self.place.bucket}/{NAME}", str(self.rig.fresh("got") / NAME)]
        if is_up:
            ends = [str(self.local / NAME), ends[0]]
        command = [f"--endpoint-url={self.place.endpoint}", "cp", "-c", str(connections), "-p", "5"]
        return self.rig.run("s5cmd", *command, *ends, warm=True).seconds

    def compare(self, is_up: bool, works: dict[str, tuple[Callable[[], float], str]]) -> None:
        """With s5cmd at whichever setting is faster."""
        peers = {f"-c {count}": partial(self.s5cmd, is_up, count) for count in S5CMD_CONNECTIONS}
        times = medians({**{what: work for what, (work, _) in works.items()}, **peers}, 3)
        shown = ", ".join(f"{times[name]:.2f} with `{name}`" for name in peers)
        for what, (_, target) in works.items():
            ratio = times[what] / min(times[name] for name in peers)
            report(f"{what} ÷ s5cmd's time", ratio, target, f"{times[what]:.2f} s against {shown}")


def slow_link(rig: Rig) -> None:
    local = write_weights(rig.scratch / "model", TENSORS)
    later = write_weights(rig.scratch / "later", TENSORS, drift=1e-4)
    with far(rig, **SLOW) as place:
        own = Transfers(place, local)
        bucket = f"s3://{place.bucket}?endpoint={place.endpoint}"
        uploads: dict[str, tuple[Callable[[], float], str]] = {
            "`put`": (own.put, "≤ 1.0"),
            "`put` of a delta, with no base at hand": (partial(own.put, later, local), "≤ 1.25"),
            "`put` from a bucket": (partial(own.put, bucket), "≤ 1.25"),
        }
        own.compare(True, uploads)
        mounted = partial(place.cold, "tender", "in-order", NAME)
        own.compare(False, {"`get`": (own.get, "≤ 1.0"), "A cold mount": (mounted, "≤ 1.25")})
        place.store(later, None)
        own.compare(False, {"`get` of a delta": (partial(own.get, "data@2", later), "≤ 1.25")})
    shutil.rmtree(later)


def stragglers(rig: Rig) -> None:
    local = write_weights(rig.scratch / "model", TENSORS)
    with far(rig, **SLOW) as steady, far(rig, **SLOW, held=1 / 50) as uneven:
        links = {"held": Transfers(uneven, local), "steady": Transfers(steady, local)}
        for verb in ("put", "get"):
            times = medians({name: getattr(link, verb) for name, link in links.items()}, 7)
            what = f"`{verb}` with one request in 50 held for 10 s ÷ without"
            detail = f"{times['held']:.2f} s against {times['steady']:.2f}"
            report(what, times["held"] / times["steady"], "≤ 1.3", detail)


def requests(rig: Rig) -> None:
    local = write_weights(rig.scratch / "model", TENSORS)
    with far(rig, **CLOUD) as place:
        own, gigabytes = Transfers(place, local), (local / NAME).stat().st_size / 1e9

        def count(work: Callable[[], float]) -> float:
            before = place.counts()[1]
            work()
            return (place.counts()[1] - before) / gigabytes

        counts = medians({verb: partial(count, getattr(own, verb)) for verb in ("put", "get")}, 3)
        for verb, found in counts.items():
            report(f"Requests for each GB of a `{verb}`, at 30 ms and 90 MB/s", found, "")
