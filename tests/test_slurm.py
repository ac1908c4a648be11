"""The Slurm recipe in the docs, as it is written there, on a real Slurm and around torchrun."""

import re
from pathlib import Path

import pytest
from support import jobs, slurm
from support.command import need_program
from support.trees import write

PAGE = Path(__file__).parents[1] / "docs/guides/slurm.md"
RUN = "pretrain"

# Each attempt resumes, saves the next step, and then does what the plan has for it.
TRAIN = """
import os, pathlib, signal, sys, time
import torch, torch.distributed as dist

signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
dist.init_process_group("gloo")
rank, out = dist.get_rank(), pathlib.Path(os.environ["OUT"])
plan = os.environ["PLAN"].split("+")[int(os.environ.get("SLURM_RESTART_COUNT", 0))]

step = max((int(path.name[5:]) for path in out.glob("step-*")), default=0)
state = torch.load(out / f"step-{step}/rank{rank}.pt") if step else {"model": {"w": torch.zeros(4)}}
os.write(1, f"rank {rank} starts from {state['model']['w'][0]:.0f}\\n".encode())

def train_and_save():
    global step
    step, gradient = step + 1, torch.ones(4)
    dist.all_reduce(gradient)
    state["model"]["w"] += gradient / dist.get_world_size()
    (out / f"step-{step}").mkdir()
    saved = state | {"step": step, "optimizer": {"param_groups": []}}
    torch.save(saved, out / f"step-{step}/rank{rank}.pt")
    dist.barrier()

train_and_save()
if plan in ("wait", "slow"):
    while not signals:
        time.sleep(0.1)
    # torchrun waits 30 s by default.
    time.sleep(32 if plan == "slow" else 1)
    train_and_save()
dist.destroy_process_group()
sys.exit(3 if plan == "fail" else 0)
"""


def recipe(pool, disk):
    """Only its sizes and places are changed."""
    (text,) = re.findall(r"^```bash\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    for there, here in {
        "--nodes=4": f"--nodes={slurm.NODES}",
        "--nnodes 4": f"--nnodes {slurm.NODES}",
        "--nproc-per-node 8": "--nproc-per-node 1",
        " --gpus-per-node=8": "",
        " --gpus 32": "",
        "s3://team/pool": pool,
        "/scratch/$USER": str(disk),
    }.items():
        assert there in text
        text = text.replace(there, here)
    return text


class Batch:
    """The recipe, submitted."""

    def __init__(self, tender, cluster, *plan):
        self.tender = tender
        self.cluster = cluster
        write(tender.folder, {"train.py": TRAIN})
        script = recipe(tender.variables["TENDER_POOL"], cluster.disk)
        variables = f"--export=ALL,OUT={cluster.disk / RUN},PLAN={'+'.join(plan)}"
        self.id = cluster.submit(script, tender.folder, variables)

    def log(self):
        path = self.tender.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def starts(self):
        """The step that each attempt resumed from, on which its ranks must agree."""
        first, second = (re.findall(rf"rank {n} starts from (\d+)", self.log()) for n in (0, 1))
        assert first == second
        return [*map(int, first)]

    def field(self, name):
        return self.cluster.show(self.id)[name]

    def has_ended(self):
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def wait_until(self, condition, what):
        """Gives up as soon as the job has ended for good."""
        slurm.wait_for(lambda: condition() or self.has_ended(), what)
        assert condition(), f"the job ended before {what}"

    def wait_for_step(self, step):
        self.wait_until(lambda: f"(step {step})" in self.log(), f"step {step} was stored")

    def end(self):
        """Returns its state, and how often it was requeued."""
        self.wait_until(self.has_ended, "its end")
        return self.field("JobState"), int(self.field("Restarts"))


@pytest.fixture
def cluster(tender):
    jobs.need_modules("torch")
    need_program("torchrun")
    with slurm.cluster(tender.variables) as cluster:
        yield cluster
    for log in tender.folder.glob("slurm-*.out"):
        print(log.read_text())


def state(tender):
    return tender.json("status", RUN)[0]["state"]


def test_a_job_goes_on_after_a_requeue_and_after_preemption(tender, cluster):
    job = Batch(tender, cluster, "wait", "wait", "finish")
    job.wait_for_step(1)
    cluster("scontrol", "requeue", job.id)
    job.wait_for_step(3)
    cluster.submit("#!/bin/sh\n", tender.folder, "--partition=urgent")
    assert job.end() == ("COMPLETED", 2)
    assert job.starts() == [0, 2, 4]
    assert jobs.stored_steps(tender, RUN) == [1, 2, 3, 4, 5]
    assert state(tender) == "succeeded"


def test_a_job_goes_on_after_its_time_limit_from_a_slow_last_save(tender, cluster):
    job = Batch(tender, cluster, "slow", "finish")
    job.wait_for_step(1)
    # Slurm looks every 30 s, and warns a job whose warning would be due before the next look.
    cluster("scontrol", "update", f"JobId={job.id}", "EndTime=now+150")
    job.wait_until(lambda: job.field("Restarts") == "1", "it was requeued")
    cluster("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert job.end() == ("COMPLETED", 1)
    assert job.starts() == [0, 2]
    assert jobs.stored_steps(tender, RUN) == [1, 2, 3]


def test_a_cancelled_job_stores_its_last_save_and_is_not_requeued(tender, cluster):
    job = Batch(tender, cluster, "wait", "finish")
    job.wait_for_step(1)
    cluster("scancel", job.id)
    assert job.end() == ("CANCELLED", 0)
    assert jobs.stored_steps(tender, RUN) == [1, 2]
    assert "the last durable step is 2" in job.log()
    assert state(tender) == "preempted"


def test_a_job_that_fails_is_not_requeued(tender, cluster):
    job = Batch(tender, cluster, "fail", "finish")
    assert job.end() == ("FAILED", 0)
    assert job.starts() == [0]
    assert state(tender) == "failed"
