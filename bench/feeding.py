"""Mounts and the zone's server, with MinIO 20 ms away."""

import contextlib
import json
import os
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy
from rig import MIB, Rig, medians, report, warm_memory
from scale import forget, write_files

MOUNTS = ("tender", "rclone", "s3fs")
LINK_BYTES_PER_SECOND = 125e6
DOWNLOAD = "import huggingface_hub as h, sys; h.snapshot_download('data', local_dir=sys.argv[1])"


class Far:
    """A folder, in a pool and as plain objects, behind the relay."""

    def __init__(self, rig: Rig, relay: "subprocess.Popen[str]") -> None:
        assert relay.stdin and relay.stdout
        self.rig, self.ask, self.answers = rig, relay.stdin, relay.stdout
        self.endpoint = f"http://127.0.0.1:{int(self.answers.readline())}"
        self.near_pool, self.bucket = rig.pool(), rig.bucket()
        self.pool = self.near_pool.replace(rig.endpoint, self.endpoint)

    def store(self, folder: Path, plain: Path | None) -> int:
        """Returns its stored size."""
        if plain:
            self.rig.run("s5cmd", "--log=error", "cp", f"{plain}/", f"s3://{self.bucket}/")
        stored = self.rig.tender(self.near_pool, "put", folder, "data", "--json", cache="writer")
        return int(stored.json()["added_bytes"])

    def counts(self) -> list[int]:
        """The bytes of the replies so far, and the number of requests."""
        print(file=self.ask, flush=True)
        return [int(count) for count in self.answers.readline().split()]

    def sent(self) -> int:
        return self.counts()[0]

    @contextlib.contextmanager
    def mounted(self, tool: str, cold: bool = True) -> Iterator[Path]:
        folder, cache = self.rig.scratch / "mount", self.rig.scratch / "cache"
        if cold:
            self.rig.fresh(cache.name)
        folder.mkdir(exist_ok=True)
        remote = f":s3,provider=Minio,env_auth,endpoint='{self.endpoint}':{self.bucket}"
        commands: dict[str, list[str | Path]] = {
            "tender": ["tender", "--pool", self.pool, "mount", "data", folder],
            "rclone": [
                "rclone",
                "mount",
                remote,
                folder,
                "--vfs-cache-mode=full",
                f"--cache-dir={cache}",
            ],
            "s3fs": [
                "s3fs",
                self.bucket,
                folder,
                "-f",
                f"-ourl={self.endpoint},use_path_request_style,use_cache={cache}",
            ],
        }
        variables = self.rig.variables()
        variables.pop("AWS_CA_BUNDLE", None)
        quiet = subprocess.DEVNULL
        with subprocess.Popen(commands[tool], env=variables, stdout=quiet, stderr=quiet) as process:
            try:
                while not os.path.ismount(folder):
                    if process.poll() is not None:
                        raise SystemExit(f"{tool} did not mount")
                    time.sleep(0.002)
                yield folder
            finally:
                process.terminate()

    def load(self, how: str, path: Path, *more: str) -> float:
        loader = Path(__file__).with_name("loader.py")
        return float(self.rig.run(sys.executable, loader, how, path, *more, warm=True).stdout)

    def cold(self, tool: str, how: str, path: str = "", *more: str) -> float:
        with self.mounted(tool) as folder:
            return self.load(how, folder / path, *more)

    def warm(self, what: str, how: str, local: Path, path: str, target: str) -> None:
        with self.mounted("tender") as folder:
            rivals = {
                name: partial(self.load, how, place / path)
                for name, place in (("mount", folder), ("local", local))
            }
            medians(rivals, 1)
            compare(f"A later epoch of {what} ÷ local disk", medians(rivals), target)

    def remounted(self, how: str, local: Path, path: str) -> None:
        def first_pass(place: Callable[[], contextlib.AbstractContextManager[Path]]) -> float:
            forget(local)
            forget(self.rig.scratch / "cache")
            with place() as folder:
                return self.load(how, folder / path)

        firsts: dict[str, Callable[[], float]] = {
            "mount": partial(first_pass, partial(self.mounted, "tender", cold=False)),
            "local": lambda: first_pass(lambda: contextlib.nullcontext(local)),
        }
        compare("The same in a new mount, with neither in memory", medians(firsts, 3), "")


def compare(what: str, times: dict[str, float], target: str) -> None:
    """The first over the second."""
    own, peer, *_ = times.values()
    report(
        what,
        own / peer,
        target,
        ", ".join(f"{name} {value:.2f} s" for name, value in times.items()),
    )


@contextlib.contextmanager
def far(rig: Rig, **link: float) -> Iterator[Far]:
    """`link` has the relay's options."""
    relay = Path(__file__).with_name("far.py")
    command = [sys.executable, str(relay), rig.endpoint.rpartition(":")[2]]
    command += [f"--{name}={value}" for name, value in link.items()]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield Far(rig, process)


def write_weights(folder: Path, tensors: int, drift: float = 0) -> Path:
    """Tensors of 32 MiB, normally distributed, as bf16. With `drift`, the same after training."""
    size, dice, steps = 32 * MIB, numpy.random.default_rng(0), numpy.random.default_rng(1)
    described = {
        f"w{n}": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [n * size, (n + 1) * size]}
        for n in range(tensors)
    }
    header = json.dumps(described).encode()
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for _ in range(tensors):
            values = dice.standard_normal(size // 2, dtype=numpy.float32) * numpy.float32(0.02)
            if drift:
                values += steps.standard_normal(size // 2, dtype=numpy.float32) * drift
            file.write((values.view(numpy.uint32) >> 16).astype(numpy.uint16).tobytes())
    return folder


def large_file(rig: Rig) -> None:
    local, name = write_weights(rig.scratch / "model", 48), "model.safetensors"
    with far(rig) as place:
        stored, fetched = place.store(local, local), []

        def download() -> float:
            copy = ("cp", f"s3://{place.bucket}/{name}", rig.fresh("got") / name)
            return rig.run("s5cmd", f"--endpoint-url={place.endpoint}", *copy, warm=True).seconds

        def own(how: str) -> float:
            before, seconds = place.sent(), place.cold("tender", how, name)
            fetched.append((place.sent() - before) / stored)
            return seconds

        for how in ("in-order", "mapped"):
            peers = {tool: partial(place.cold, tool, how, name) for tool in MOUNTS[1:]}
            times = medians({"mount": partial(own, how), "s5cmd": download, **peers}, 3)
            compare(f"Cold, 1.6 GB, {how} ÷ s5cmd's download", times, "≤ 1.25")
        report("Bytes fetched ÷ stored, at most", max(fetched), "≤ 1.01")
        place.warm("that file", "in-order", local, name, "≤ 1.25")
        place.remounted("in-order", local, name)


def small_files(rig: Rig) -> None:
    local, sample, count = rig.fresh("files"), rig.fresh("sample"), 100_000
    write_files(local, count, nested=True)
    write_files(sample, count // 100, nested=True)
    targets = (rig.scratch / "got" / str(number) for number in range(100))
    with far(rig) as place:
        place.store(local, sample)

        def get() -> float:
            return rig.tender(
                place.pool, "get", "data", next(targets), cache="none", warm=True
            ).seconds

        times = medians({"mount": partial(place.cold, "tender", "epoch"), "`get`": get}, 3)
        compare("Cold, a shuffled epoch of 100,000 files ÷ `get`", times, "≤ 2")
        peers = {tool: 100 * place.cold(tool, "epoch") for tool in MOUNTS[1:]}
        rivals = {"rclone": peers["rclone"], "mount": times["mount"], "s3fs": peers["s3fs"]}
        compare("`rclone mount`'s time for it ÷ the mount's", rivals, "≥ 10")
        place.warm("those files", "epoch", local, "", "≤ 2")
        place.remounted("epoch", local, "")
        place.warm("them, opened with `buffering=0`", "unbuffered", local, "", "")


def million_files(rig: Rig) -> None:
    local, times = rig.fresh("files"), []
    middle = write_files(local, 1_000_000, nested=True, sizes=(200, 1200))
    with far(rig) as place:
        place.store(local, None)
        for _ in range(5):
            rig.fresh("cache")
            warm_memory()
            start = time.perf_counter()
            with place.mounted("tender") as folder:
                assert (folder / middle.relative_to(local)).read_bytes() == middle.read_bytes()
                times.append(time.perf_counter() - start)
    what = "1,000,000 files, seconds from `mount` to the first read"
    report(what, statistics.median(times), "≤ 1", f"at most {max(times):.2f}")


def accelerator(rig: Rig) -> None:
    local = rig.fresh("shards")
    local.mkdir()
    for shard in range(12):
        (local / f"{shard:02}.tar").write_bytes(os.urandom(256 * MIB))
    with far(rig, total=LINK_BYTES_PER_SECOND) as place:
        place.store(local, local)
        rate = str(LINK_BYTES_PER_SECOND / 2)
        own, *others = (place.cold(tool, "train", "", rate) for tool in MOUNTS)
    detail = ", ".join(f"{tool} {busy:.1f}" for tool, busy in zip(MOUNTS[1:], others, strict=True))
    report("A simulated accelerator in its first epoch, % busy", own, "≥ 97", detail)


def serving(rig: Rig) -> None:
    local, variables = write_weights(rig.scratch / "model", 16), rig.variables("zone")
    with far(rig) as place:
        stored, before = place.store(local, None), place.sent()
        command = ["tender", "--pool", place.pool, "serve", "--listen=127.0.0.1:0", "--json"]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as server:
            assert server.stdout
            url = json.loads(server.stdout.readline())["url"]
            commands = (
                [sys.executable, "-c", DOWNLOAD],
                ["tender", "--pool", place.pool, "get", "data"],
            )
            own = {**rig.variables(), "HF_ENDPOINT": url, "TENDER_ZONE": url}
            quiet = subprocess.DEVNULL
            clients = [
                subprocess.Popen(
                    [*commands[n % 2], rig.scratch / f"got-{n}"],
                    env=own,
                    stdout=quiet,
                    stderr=quiet,
                )
                for n in range(8)
            ]
            statuses = [client.wait() for client in clients]
            server.terminate()
        assert statuses == [0] * 8, statuses
        what = "Eight clients through `serve`, bytes out of the bucket ÷ stored"
        report(what, (place.sent() - before) / stored, "≤ 1.05")
