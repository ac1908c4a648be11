"""Starting the scripts in `trainers`, which use the real frameworks."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

from trainers.task import STEPS, WIDTH, batch_file

from support.command import Tender
from support.servers import free_port

PATIENCE = 600
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    # Their checkpoints are tiny, and are to be deferred as large ones are.
    "TENDER_PROBE_LEAST_BYTES": "0",
    "JAX_PLATFORMS": "cpu",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def script(name, *arguments):
    return [sys.executable, Path(__file__).parent.parent / "trainers" / name, *arguments]


def torchrun(command, ranks=2):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    return [*launcher, *command[1:]]


def rendezvous():
    """Given as variables, so that the command is the same for every attempt."""
    return {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}


def rows(step, rank=0):
    generator = random.Random(f"{step} {rank}")
    return json.dumps([[generator.random() for _ in range(WIDTH)] for _ in range(4)])


def write_data(folder, after=0):
    """Leaves out the batches up to a step, so that a job which starts before it fails."""
    (folder / "data").mkdir(exist_ok=True)
    for old in list((folder / "data").iterdir()):
        old.unlink()
    for step in range(after + 1, STEPS + 1):
        for rank in range(2):
            (folder / batch_file(step, rank)).write_text(rows(step, rank))


def weights_in(printed):
    (digest,) = re.findall(r"^weights (\w+)$", printed, re.MULTILINE)
    return digest


def uninterrupted(folder, command):
    """The weights that the command ends with, without Tender."""
    variables = Tender(folder, **VARIABLES, **rendezvous()).variables
    write_data(folder)
    options = {"cwd": folder, "env": variables, "timeout": PATIENCE}
    return weights_in(subprocess.check_output(command, text=True, **options))
