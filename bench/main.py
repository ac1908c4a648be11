"""The benchmark: Tender and its peers in one run, printed as a Markdown table."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import auditing
import billing
import checkpoints
import clusters
import deferring
import deltas
import exporting
import feeding
import jobs
import loading
import machine
import saving
import scale
import transfers
from rig import Rig
from support import servers

WITH_CORPUS: dict[str, Callable[[Rig], None]] = {
    "size": checkpoints.size,
    "distant": deltas.distant,
    "deltas": deltas.close,
    "delta-cost": deltas.cost,
    "types": deltas.types,
    "codec": checkpoints.codec,
    "put": checkpoints.put,
    "get": checkpoints.get,
    "link": partial(checkpoints.get, shaped=True),
    "stall": checkpoints.stall,
    "memory": checkpoints.memory,
    "yielding": jobs.yielding,
    "saving": saving.whole,
    "loading": loading.cold,
    "estimate": auditing.estimate,
}
PARTS = WITH_CORPUS | {
    "slow-link": transfers.slow_link,
    "stragglers": transfers.stragglers,
    "requests": transfers.requests,
    "deferring": deferring.stalls,
    "export": exporting.memory,
    "idle": jobs.idle,
    "trainer": jobs.trainer,
    "small-files": scale.small_files,
    "million-files": scale.million_files,
    "mount-large": feeding.large_file,
    "mount-small": feeding.small_files,
    "mount-million": feeding.million_files,
    "accelerator": feeding.accelerator,
    "serve": feeding.serving,
    "zone": clusters.zone,
    "nodes": clusters.nodes,
    "many-versions": scale.many_versions,
    "planning": scale.planning,
    "petabyte": scale.petabyte,
    "bill": billing.year,
    "probe": billing.probe,
    "plan": billing.plan,
    "audit-folder": auditing.folder,
    "audit-inventory": auditing.inventory,
    "audit-bucket": auditing.bucket,
}
# These slow down the loopback, or mount, in namespaces of their own.
APART = ("link", "trainer", "saving", "loading")
PROGRAMS = ("minio", "s5cmd", "restic", "rclone", "s3fs", "time", "taskset", "unshare", "ip", "tc")


def run_part(part: str, corpus: Path, scratch: Path) -> None:
    """Each part has a new server, and leaves nothing behind."""
    if part in APART:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # A real pool's server does not take cores from the job.
    niceness = 19 if part in ("stall", "deferring", "yielding", "trainer", "saving") else 0
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        servers.minio(folder, niceness) as endpoint,
    ):
        PARTS[part](Rig(corpus, Path(folder), endpoint))


def start_part(part: str, corpus: Path, scratch: Path) -> bool:
    """Runs it in a process of its own, and returns whether it finished."""
    command = [sys.executable, __file__, part, "--in-process"]
    if part in APART:
        command = ["unshare", "--map-root-user", "--net", "--mount", *command]
    start = time.monotonic()
    status = subprocess.run([*command, f"--corpus={corpus}", f"--scratch={scratch}"]).returncode
    outcome = "FAILED after" if status else "took"
    print(f"{part} {outcome} {time.monotonic() - start:.0f} s", file=sys.stderr)
    return status == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--corpus", type=Path, default=".tools/corpus", help="made if absent")
    parser.add_argument("--scratch", type=Path, default=".tools", help="needs 50 GB free")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    parts, corpus, scratch = (
        options.parts or PARTS,
        options.corpus.resolve(),
        options.scratch.resolve(),
    )
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part named {', '.join(unknown)}")
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        parser.error(f"install {', '.join(missing)} first")
    if options.in_process:
        run_part(options.parts[0], corpus, scratch)
        return
    if not corpus.exists() and set(parts) & set(WITH_CORPUS):
        subprocess.run([sys.executable, Path(__file__).with_name("corpus.py"), corpus], check=True)
    print(machine.describe())
    print("\n| Measure | Result | Target | Detail |\n|---|---|---|---|", flush=True)
    if failed := [part for part in parts if not start_part(part, corpus, scratch)]:
        sys.exit(f"these parts failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
