"""A PyTorch job whose saves are deferred, and whose writer a test can pause or kill."""

import contextlib
import io
import os
import re
import sys
import time
from pathlib import Path

import psutil

from support import jobs
from support.servers import wait_until

# A save that comes sooner after the one before is a plain one.
BETWEEN_SAVES = 0.4

START = """
import subprocess, torch, safetensors.torch
def state(step):
    return {"w": torch.full((3_000_000,), float(step)), "b": torch.arange(50_000) + step}
def save(step, path=None):
    optimizer = {"state": {}, "param_groups": []}
    torch.save({**state(step), "step": step, "optimizer": optimizer}, path or f"ckpt-{step}.pt")
def check(path, step):
    found = torch.load(path)
    assert all(torch.equal(found[name], tensor) for name, tensor in state(step).items())
"""


def step_in(path):
    """Of a file that `save` wrote, which must be whole."""
    import zipfile

    import torch

    data = path.read_bytes()
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    found = torch.load(io.BytesIO(data))
    assert found["w"].eq(found["step"]).all()
    return found["step"]


class Writer(psutil.Process):
    def suspend(self):
        """Never while it has the arena locked: the job's next save would wait for ever."""
        while True:
            super().suspend()
            while self.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                time.sleep(0.001)
            locks = Path("/proc/locks").read_text()
            if not re.search(rf"^\d+: POSIX +\w+ +WRITE +{self.pid} ", locks, re.MULTILINE):
                return
            self.resume()
            time.sleep(0.01)


def writer_of(job):
    def writers():
        children = psutil.Process(job.process.pid).children()
        return [one for one in children if one.name() == "save-writer" and is_alive(one)]

    wait_until(writers, "a writer")
    return Writer(writers()[0].pid)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def kill(*processes):
    for process in processes:
        process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), "the kills")


def kill_everything(job, writer):
    """The kernel would wake a paused writer whose parent died first."""
    others = [psutil.Process(job.process.pid), psutil.Process(job.pid)]
    for process in others:
        process.suspend()
    wait_until(lambda: all(one.status() == psutil.STATUS_STOPPED for one in others), "the pause")
    kill(writer)
    kill(*others)


def is_leased(path):
    with open("/proc/locks") as locks:
        return any("LEASE" in line and f":{path.stat().st_ino} " in line for line in locks)


@contextlib.contextmanager
def started(tender, *options):
    jobs.need_modules("torch", "safetensors")
    with jobs.running(tender, *options, launcher=[sys.executable]) as job:
        job.do(START)
        yield job


@contextlib.contextmanager
def paused(tender, first="save(1)"):
    """Yields a job whose first save is stored, and its writer, which stands still."""
    with started(tender) as job:
        job.do(first)
        wait_until(lambda: jobs.stored(tender), "the first save")
        writer = writer_of(job)
        wait_until(lambda: os.stat(f"/proc/{writer.pid}/fd/1").st_blocks > 24_000, "its memory")
        time.sleep(BETWEEN_SAVES)
        writer.suspend()
        try:
            yield job, writer
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                writer.kill()
