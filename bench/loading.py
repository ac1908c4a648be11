"""From a cold bucket to tensors in memory, beside Run:ai's Model Streamer at its best settings."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from feeding import far
from rig import MIB, Rig, medians, report, slow_loopback
from support import servers

MODEL = "base/bf16/model.safetensors"
CAPPED = {"latency": 0.030, "each": 10e6}
# Values to try for each `RUNAI_STREAMER_` variable, besides its default. Smaller chunks help only
# once there are connections for them, so the order matters.
SWEEP = {
    # The number of S3 clients. The default is 8.
    "CONCURRENCY": (1, 4, 32),
    # A client opens connections in proportion to this. The default is 10.
    "S3_TARGET_GBPS": (1, 100),
    "S3_MAX_CONNECTIONS": (64,),
    "S3_MAX_INFLIGHT_MIB": (512,),
    # The default is 8 MiB, and the least is 5.
    "CHUNK_BYTESIZE": (5 * MIB, 16 * MIB),
    # The S3 client splits each chunk into requests of this size.
    "S3_CLIENT_PART_SIZE": (MIB, 2 * MIB, 5 * MIB),
}

Settings = Mapping[str, int]


@dataclass
class Loads:
    """Each method is one timed load through `endpoint`, in a new process with an empty cache."""

    rig: Rig
    pool: str
    bucket: str
    endpoint: str

    def load(self, how: str, source: str, *variables: str) -> float:
        self.rig.fresh("cache")
        script = Path(__file__).with_name("load_model.py")
        command = ["env", *variables, sys.executable, str(script), how, source]
        return float(self.rig.run(*command, self.rig.corpus / MODEL, warm=True).stdout)

    def tender(self, how: str) -> float:
        return self.load(how, self.pool.replace(self.rig.endpoint, self.endpoint))

    def streamer(self, settings: Settings) -> float:
        chosen = {**settings, "S3_USE_VIRTUAL_ADDRESSING": 0}
        variables = [f"RUNAI_STREAMER_{name}={value}" for name, value in chosen.items()]
        url = f"s3://{self.bucket}/{MODEL}"
        return self.load("streamer", url, f"AWS_ENDPOINT_URL={self.endpoint}", *variables)

    def best_settings(self) -> Settings:
        """Varies one setting at a time, and keeps each change that is faster."""
        best: Settings = {}
        least = self.streamer(best)
        for name, values in SWEEP.items():
            for value in values:
                tried = {**best, name: value}
                if (seconds := self.streamer(tried)) < least:
                    best, least = tried, seconds
        return best

    def compare(self, link: str, target: str) -> None:
        """The streamer is timed again after the sweep, so that a lucky run is not its figure."""
        best = self.best_settings()
        rivals: dict[str, Callable[[], float]] = {
            "tensors": partial(self.tender, "tensors"),
            "get": partial(self.tender, "get"),
            "tuned": partial(self.streamer, best),
            "default": partial(self.streamer, {}),
        }
        times = medians(rivals)
        own, peer = times["tensors"], min(times["tuned"], times["default"])
        shown = " ".join(f"`{name}={value}`" for name, value in best.items()) or "no change"
        detail = (
            f"{own:.2f} s against {times['tuned']:.2f} with {shown}, "
            f"and {times['default']:.2f} with its defaults"
        )
        report(f"`tender.tensors` {link} ÷ Run:ai's time", own / peer, target, detail)
        detail = f"{own:.2f} s against {times['get']:.2f}"
        report("The same ÷ `tender get` and `load_file`", own / times["get"], "", detail)


def cold(rig: Rig) -> None:
    rig.warm_gib = 2
    pool, bucket, model = rig.pool(), rig.bucket(), rig.corpus / MODEL
    rig.tender(pool, "put", model.parent, "model", cache="writer")
    servers.s3_client(rig.endpoint).upload_file(str(model), bucket, MODEL)
    with far(rig, **CAPPED) as place:
        capped = Loads(rig, pool, bucket, place.endpoint)
        capped.compare("at 30 ms and 10 MB/s for each connection", "≤ 1.0")
    # This comes last, since the loopback stays slow.
    slow_loopback()
    Loads(rig, pool, bucket, rig.endpoint).compare("at 1 Gbit/s", "≤ 0.8")
