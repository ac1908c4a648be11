"""What Tender costs a job: processor time while idle and while storing, and the Trainer's stall."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from checkpoints import FULL, HERE
from rig import Rig, medians, report, slow_loopback
from support import servers

# It reads the processor time of its parent, which is Tender.
IDLER = """
import os, sys, time
def used():
    fields = open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
time.sleep(5)
before, seconds = used(), float(sys.argv[1])
time.sleep(seconds)
print((used() - before) / seconds)
"""
IDLE_SECONDS = 130

# Prints the share of each core that it got, with a process spinning on every one.
SPINNER = """
import os, shutil, sys, time
shutil.copyfile(sys.argv[1], sys.argv[2])
cores, start = len(os.sched_getaffinity(0)), time.monotonic()
for _ in range(cores):
    if not os.fork():
        while time.monotonic() < start + 8:
            pass
        os._exit(0)
used = [os.wait3(0)[2] for _ in range(cores)]
print(sum(use.ru_utime + use.ru_stime for use in used) / cores / (time.monotonic() - start))
"""


def idle(rig: Rig) -> None:
    out = rig.fresh("out")
    for index in range(100_000):
        folder = out / ("flat" if index % 2 else f"samples/{index // 10_000}/{index // 100 % 100}")
        if index % 100 < 2:
            folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.png").touch()
    job = [sys.executable, "-c", IDLER, str(IDLE_SECONDS)]
    share = float(rig.tender(rig.pool(), "run", "--name", "a", "--out", out, "--", *job).stdout)
    report("Idle with 100,000 files in `--out`, % of a core", share * 100, "≤ 1")


def yielding(rig: Rig) -> None:
    def share(is_wrapped: bool) -> float:
        out = rig.fresh("out")
        out.mkdir()
        saved = rig.corpus / FULL / "optimizer.pt"
        job: list[str | Path] = [sys.executable, "-c", SPINNER, saved, out / "ckpt_1.pt"]
        wrapper: list[str | Path] = ["run", "--name", "a", "--out", out, "--"]
        done = rig.tender(rig.pool(), *wrapper, *job) if is_wrapped else rig.run(*job)
        return float(done.stdout)

    shares = medians({"with": partial(share, True), "without": partial(share, False)}, 3)
    detail = f"{shares['with']:.0%} of every core against {shares['without']:.0%}"
    what = "The job's processor time while Tender stores ÷ without Tender"
    report(what, shares["with"] / shares["without"], "≥ 0.9", detail)


@contextlib.contextmanager
def mounted(rig: Rig, tool: str) -> Iterator[Path]:
    """A new bucket, as a folder."""
    bucket = rig.bucket()
    folder = rig.scratch / bucket
    folder.mkdir()
    remote = f":s3,provider=Minio,env_auth=true,endpoint='{rig.endpoint}':{bucket}"
    options = f"url={rig.endpoint},use_path_request_style,tmpdir={rig.scratch}"
    command = {
        "s3fs": ["s3fs", bucket, str(folder), "-f", "-o", options],
        "rclone": ["rclone", "mount", remote, str(folder), "--vfs-cache-mode=writes"],
    }[tool]
    keys = {"AWSACCESSKEYID": servers.KEY, "AWSSECRETACCESSKEY": servers.SECRET}
    with servers.serving(command, rig.variables() | keys):
        servers.wait_until(partial(os.path.ismount, folder), f"{tool} to mount")
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def trainer(rig: Rig) -> None:
    def seconds(tool: str) -> float:
        job: list[str | Path] = [sys.executable, HERE / "trainer.py"]
        out = rig.fresh("out")
        if tool == "no tool":
            done = rig.run(*job, out)
        elif tool == "tender":
            done = rig.tender(rig.pool(), "run", "--name", "a", "--out", out, "--", *job, out)
        else:
            with mounted(rig, tool) as folder:
                done = rig.run(*job, folder / "out")
        return float(done.stdout.splitlines()[-1])

    slow_loopback()
    times = {tool: seconds(tool) for tool in ("no tool", "tender", "rclone", "s3fs")}
    detail = ", ".join(f"{tool} {seconds:.2f} s" for tool, seconds in times.items())
    what = "The Trainer's save at 1 Gbit/s ÷ one straight to the bucket"
    report(what, times["tender"] / times["s3fs"], "≤ 0.2", detail)
