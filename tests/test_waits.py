"""Only storage's part of the wait for data is charged, and the other waits are timed too."""

import json
import os

import pytest
from support import jobs
from support.jobs import RUN, python, run, running, wait_for_step
from support.pools import apply_settings, put
from support.trees import write

# Enough that starting the workers, which can take 0.2 s, is a small part of the reads.
BATCHES = 50
# Each case is a job of its own inside one process, so that PyTorch is imported once: a fork under
# the probe reports as a new process does. It gives the seconds of reading, decoding and computing
# in a batch, and the workers.
LOADER = f"""
import json, os, pathlib, sys, time, traceback
from torch.utils.data import DataLoader, Dataset

class Samples(Dataset):
    def __len__(self):
        return {BATCHES}
    def __getitem__(self, index):
        time.sleep(read)
        end = time.thread_time() + decode
        while time.thread_time() < end:
            pass
        return index

def train():
    waited, batches = 0, None
    loader = DataLoader(Samples(), num_workers=workers, **(workers and FORK or {{}}))
    for _ in range({BATCHES} + 1):
        start = time.monotonic()
        batches = batches or iter(loader)
        next(batches, None)
        waited += time.monotonic() - start
        time.sleep(compute)
    return waited

FORK = {{"multiprocessing_context": "fork"}}
readings, results = pathlib.Path(os.environ["TENDER_PROBE_SPOOL"], "waits"), {{}}
for name, (read, decode, compute, workers) in json.loads(sys.argv[1]).items():
    if not (child := os.fork()):
        print(json.dumps([name, train()]), flush=True)
        sys.exit()
    os.waitpid(child, 0)
    [reading] = readings.glob(f"{{child}}-*")
    print(reading.read_text(), flush=True)
"""
CASES = {
    "hidden": (0.04, 0, 0.05, 2),
    "exposed": (0.05, 0, 0, 0),
    "exposed in workers": (0.1, 0, 0, 2),
    "decoding": (0, 0.04, 0, 0),
    "decoding in workers": (0, 0.04, 0, 2),
    "both": (0.04, 0.02, 0, 0),
}


def test_storage_is_charged_for_exposed_reads_and_not_for_hidden_ones_or_decoding(tender):
    jobs.need_modules("torch")
    lines = list(
        map(json.loads, tender(*run(), *python(LOADER, json.dumps(CASES))).stdout.splitlines())
    )
    timed, probed = dict(lines[::2]), dict(zip(CASES, lines[1::2], strict=True))
    # The job's own clock also counts the probe's work.
    for name, seconds in timed.items():
        assert probed[name]["data"] == pytest.approx(seconds, rel=0.05, abs=0.04), name
    storage = {name: reading["storage"] for name, reading in probed.items()}
    # The first batch has nothing to hide behind.
    assert storage["hidden"] < 0.15 * BATCHES * 0.04
    for name in ("decoding", "decoding in workers"):
        assert storage[name] < 0.15 * timed[name], name
    for name, delay in [("exposed", 0.05), ("exposed in workers", 0.05), ("both", 0.04)]:
        assert storage[name] == pytest.approx(BATCHES * delay, rel=0.15), name
    data = tender.json("cost", RUN)["waits"]["data"]
    assert data["seconds"] == pytest.approx(sum(timed.values()), rel=0.05)
    assert data["storage_seconds"] == pytest.approx(sum(storage.values()), abs=0.001)


HAND_WRITTEN = """
import time, tender

@tender.waiting("checkpoint")
def save():
    with tender.waiting("data"):
        time.sleep(0.2)

for _ in range(3):
    with tender.waiting("data"):
        time.sleep(0.1)
        end = time.process_time() + 0.1
        while time.process_time() < end:
            pass
save()
"""


def test_a_hand_written_loop_marks_its_own_waits(tender):
    import tender as package

    variables = {"PYTHONPATH": os.path.dirname(package.__path__[0])}
    tender(*run("--gpu-price", "3600"), *python(HAND_WRITTEN), variables=variables)
    bill = tender.json("cost", RUN)
    data, saving = bill["waits"]["data"], bill["waits"]["checkpoint"]["seconds"]
    assert data["seconds"] >= 0.6 and saving >= 0.2
    assert 0.27 <= data["storage_seconds"] <= data["seconds"] - 0.29
    others = sum(wait["seconds"] for name, wait in bill["waits"].items() if name != "data")
    assert bill["metrics"]["tender/idle_accelerators_usd"] == pytest.approx(
        data["storage_seconds"] + others
    )
    with package.waiting("data"):
        pass
    with pytest.raises(ValueError, match="write one of data, checkpoint, restore"):
        package.waiting("network")


def test_work_after_the_last_checkpoint_is_lost_to_a_restart_and_not_to_a_rollback(tender):
    put(tender, "data", {"a": b"rows"})
    options = ("--data", "data:data", "--stage")

    def attempt(step, *more):
        with running(tender, *options, *more) as job:
            step > 1 and job.load(step - 1)
            job.do("time.sleep(0.3)")
            job.write(jobs.trainer_checkpoint(step), f"checkpoint-{step}")
            wait_for_step(tender, step)
            job.do("time.sleep(0.5)")
            assert ("redoing lost steps" in job.die()) == (step > 1)
        return tender.json("cost", RUN)

    first = attempt(1)
    assert first["waits"]["lost_progress"]["seconds"] == 0
    assert first["waits"]["staging"]["seconds"] > 0 and first["waits"]["drain"]["seconds"] > 0
    lost = attempt(2)["waits"]["lost_progress"]
    assert 0.5 <= lost["seconds"] <= first["compute"]["seconds"] - 0.3
    assert lost["basis"] == "measured"
    tender(*run(*options, "--from", f"{RUN}@1"), "true")
    assert tender.json("cost", RUN)["waits"]["lost_progress"] == lost


def test_accelerators_are_found_and_priced_unless_told(tender):
    listing = "".join(f"NVIDIA H100 80GB HBM3, GPU-{index}f\n" for index in range(8))
    driver = write(tender.folder / "bin", {"nvidia-smi": f"#!/bin/sh\nprintf '{listing}'"})
    (driver / "nvidia-smi").chmod(0o755)
    variables = {"PATH": f"{driver}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}

    def compute(name, *options):
        tender(*run(*options, name=name), "true", variables=variables)
        return priced(name)

    def priced(name):
        found = tender.json("cost", name)["compute"]
        return found["accelerators"], found["usd_per_hour"], found["listed_by"], found["basis"]

    assert compute("found") == (4, 3.99, "lambda", "estimated")
    assert compute("told", "--gpus", "64", "--gpu-price", "$2") == (64, 2, None, "measured")
    assert compute("odd", "--gpu-type", "Gaudi3") == (4, None, None, "unknown")
    assert "Gaudi3 has no price" in tender("cost", "odd").stdout
    apply_settings(tender, '[compute]\nprovider = "aws"\nusd_per_hour = { gaudi3 = 1.5 }')
    assert [priced("found")[1:3], priced("odd")[1:3]] == [(6.88, "aws"), (1.5, None)]
    said = tender("settings", "apply", "-", input='compute.provider = "awss"', status=1).stderr
    assert "did you mean `aws`" in said
