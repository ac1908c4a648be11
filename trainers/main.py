"""Checks that real trainers resume through Tender exactly as they do from a disk that was kept.

Each is launched three times. The first launch is killed between saves, and its disk is taken away.
The second resumes from the pool. The third, the control, resumes without Tender from a copy of what
the first left. Those two must start from the same step and end with the same weights.
"""

import argparse
import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = HERE.parent / ".tools/trainers"
SECONDS_BEFORE_KILL = 7
SECONDS_FOR_LAUNCH = 600
PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Trainer:
    environment: str
    script: str
    launcher: tuple[str, ...] = ()


TWO_RANKS = ("-m", "deepspeed.launcher.runner", "--num_gpus=2", "--master_addr=127.0.0.1")
TRAINERS = {
    "composer": Trainer("older", "composer_job.py"),
    "deepspeed": Trainer("common", "deepspeed_job.py", TWO_RANKS),
    "keras": Trainer("common", "keras_job.py"),
    "litgpt": Trainer("litgpt", "litgpt_job.py"),
    "mmengine": Trainer("common", "mmengine_job.py"),
    "ray": Trainer("common", "ray_job.py"),
    "stable-baselines3": Trainer("common", "stable_baselines3_job.py"),
    "timm": Trainer("common", "timm_job.py"),
    "torchtune": Trainer("older", "torchtune_job.py"),
    "ultralytics": Trainer("common", "ultralytics_job.py"),
}

# Jobs inherit only PATH and these, so none sees the caller's credentials or settings.
VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "KERAS_BACKEND": "torch",
    "LANG": "C.UTF-8",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    # At 0, Ray takes loopback as its address instead of looking for a route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TORCH_COMPILE_DISABLE": "1",
    # MMEngine's checkpoints hold objects of its own.
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
    "USER": "trainers",
    "WANDB_MODE": "disabled",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Result:
    step: int
    digest: str


def kill_descendants(first: subprocess.Popen[bytes]) -> None:
    """Kills all that this process started, beginning with `first`, and waits until it is gone."""
    while processes := psutil.Process().children(recursive=True):
        first.kill()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        first.wait()
        psutil.wait_procs(processes, timeout=1)


class Check:
    """One trainer's launches, in a folder of their own."""

    def __init__(self, name: str, folder: Path, with_tender: bool) -> None:
        self.name = name
        self.folder = folder
        self.with_tender = with_tender
        self.out = folder / "out"
        trainer = TRAINERS[name]
        programs = ENVIRONMENTS / trainer.environment / "bin"
        self.job = [str(programs / "python"), *trainer.launcher, str(HERE / trainer.script)]
        self.variables = {
            **VARIABLES,
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "TENDER_POOL": str(folder / "pool"),
            "TENDER_SPOOL": str(folder / "spool"),
            "TENDER_CACHE": str(folder / "cache"),
        }

    def run(self) -> Result:
        self.folder.mkdir()
        self.clear_machine()
        command = self.job
        if self.with_tender:
            self.run_to_end("init", ["tender", "init", self.variables["TENDER_POOL"]])
            options = ["--name", self.name, "--out", "out", "--keep", "last=2"]
            command = ["tender", "run", *options, "--", *self.job]

        self.kill_part_way(command)
        self.copy("out", "out-killed")
        if self.with_tender:
            shutil.rmtree(self.out)
            self.clear_machine()
        resumed = self.resume("resumed", command)

        self.out.rename(self.folder / "out-resumed")
        self.clear_machine()
        self.copy("out-killed", "out")
        control = self.resume("control", self.job)

        if control.step == 0:
            raise Failure("the control did not resume")
        if resumed.step != control.step:
            raise Failure(f"resumed from step {resumed.step}, the control from {control.step}")
        if resumed.digest != control.digest:
            raise Failure(f"resumed from step {resumed.step}, but ended with other weights")
        return resumed

    def clear_machine(self) -> None:
        for name in ("spool", "cache", "home", "tmp"):
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.folder / name)
        for name in ("home", "tmp"):
            (self.folder / name).mkdir()

    def copy(self, source: str, target: str) -> None:
        subprocess.run(["cp", "-a", source, target], cwd=self.folder, check=True)

    @contextlib.contextmanager
    def launch(
        self, stage: str, command: list[str], pause: bool = False
    ) -> Iterator[subprocess.Popen[bytes]]:
        report = self.folder / f"{stage}.report"
        report.touch()
        own = {"TRAINERS_REPORT": str(report), "TRAINERS_PAUSE": str(int(pause))}
        with open(self.folder / f"{stage}.log", "wb") as log:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env={**self.variables, **own},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            kill_descendants(process)

    def reported(self, stage: str, word: str) -> list[str]:
        """What the job said after this word, as progress.py wrote it."""
        lines = (self.folder / f"{stage}.report").read_text().splitlines()
        return [line.removeprefix(f"{word} ") for line in lines if line.startswith(f"{word} ")]

    def kill_part_way(self, command: list[str]) -> None:
        deadline = time.monotonic() + SECONDS_FOR_LAUNCH
        with self.launch("killed", command, pause=True) as process:
            while process.poll() is None and not self.reported("killed", "paused"):
                if time.monotonic() > deadline:
                    raise Failure(f"killed.log: no pause in {SECONDS_FOR_LAUNCH} s")
                time.sleep(0.1)
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(SECONDS_BEFORE_KILL)
                raise Failure(f"killed.log: exit status {status} before it was killed")

    def run_to_end(self, stage: str, command: list[str]) -> None:
        with self.launch(stage, command) as process:
            try:
                status = process.wait(SECONDS_FOR_LAUNCH)
            except subprocess.TimeoutExpired:
                raise Failure(f"{stage}.log: no end in {SECONDS_FOR_LAUNCH} s") from None
        if status != 0:
            raise Failure(f"{stage}.log: exit status {status}")

    def resume(self, stage: str, command: list[str]) -> Result:
        self.run_to_end(stage, command)
        steps, digests = self.reported(stage, "started"), self.reported(stage, "finished")
        if len(steps) != 1 or len(digests) != 1:
            raise Failure(f"{stage}.report: not one start and one finish")
        return Result(int(steps[0]), digests[0])


def passes(name: str, folder: Path, with_tender: bool) -> bool:
    start = time.monotonic()
    try:
        result = Check(name, folder, with_tender).run()
        verdict, detail = "ok", f"resumed from step {result.step}, weights {result.digest[:12]}"
    except (Failure, OSError, subprocess.CalledProcessError) as failure:
        verdict, detail = "FAILED", str(failure)
    print(f"{name:<18} {verdict:<6} {time.monotonic() - start:4.0f} s  {detail}", flush=True)
    return verdict == "ok"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/trainers", description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TRAINERS))
    parser.add_argument("--keep-files", action="store_true", help="keep the logs and the folders")
    parser.add_argument(
        "--without-tender",
        action="store_true",
        help="use no Tender and keep the disk, to show that each job resumes the same way twice",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in TRAINERS]:
        parser.error(f"no trainer is named {unknown[0]}; there are {', '.join(TRAINERS)}")
    if not arguments.without_tender and not shutil.which("tender"):
        parser.error("there is no `tender` on PATH")
    return arguments


def has_only_loopback() -> bool:
    addresses = psutil.net_if_addrs()
    return all(
        name == "lo" or address.family not in (socket.AF_INET, socket.AF_INET6)
        for name in addresses
        for address in addresses[name]
    )


def main() -> int:
    arguments = parse_arguments()
    if not has_only_loopback():
        sys.exit("Run scripts/trainers, which keeps the trainers off the network.")
    # Orphans then become this process's children, so that `kill_descendants` finds them.
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        sys.exit("Cannot adopt the jobs' orphans.")

    names = list(dict.fromkeys(arguments.names or TRAINERS))
    # Short, since Ray puts its sockets under it.
    folder = Path(tempfile.mkdtemp(prefix="trainers-"))
    try:
        passed = sum(passes(name, folder / name, not arguments.without_tender) for name in names)
    finally:
        if arguments.keep_files:
            print(f"The files are in {folder}")
        else:
            shutil.rmtree(folder)
    print(f"{passed} of {len(names)} passed")
    return 0 if passed == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
