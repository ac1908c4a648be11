"""What the figures were measured on: the machine, and the versions of Tender and its peers."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

VERSION_COMMANDS = (
    "tender --version",
    "minio --version",
    "s5cmd version",
    "restic version",
    "rclone version",
    "s3fs --version",
)
PACKAGES = ("torch", "transformers", "lightning", "zipnn", "runai-model-streamer")


def describe() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    name = cpu.partition("model name\t: ")[2].partition("\n")[0]
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    lines = [
        f"{len(os.sched_getaffinity(0))} cores of {name}, "
        f"{'with' if 'avx512f' in cpu else 'without'} AVX-512, "
        f"{gibibytes:.0f} GiB, Linux {platform.release()}"
    ]
    for command in VERSION_COMMANDS:
        printed = subprocess.check_output(command.split(), text=True)
        lines.append(f"`{command}`: {printed.splitlines()[0]}")
    lines += (f"{package} {metadata.version(package)}" for package in PACKAGES)
    return "\n".join(f"- {line}" for line in lines)
