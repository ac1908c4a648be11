"""What Tender 0.1 left on a machine when it was killed is stored, and its run resumes.

The archive has step 10 in the pool, steps 20 and 30 in the spool, and steps 10 and 30 in `out`.
"""

import json
import os
import subprocess

import pytest
from support import jobs
from support.command import Tender
from support.frozen import FROZEN


@pytest.fixture
def tender(tmp_path):
    # Python's `tarfile` would round the times, which the spool checks to the nanosecond.
    subprocess.run(["tar", "-xf", FROZEN / "spool-1.tar.xz", "-C", tmp_path], check=True)
    [record] = tmp_path.glob("spool/*/run.json")
    places = {"location": str(tmp_path / "pool"), "out": list(os.fsencode(tmp_path / "out"))}
    record.write_text(json.dumps(json.loads(record.read_text()) | places))
    folders = {"TENDER_POOL": str(tmp_path / "pool"), "TENDER_SPOOL": str(tmp_path / "spool")}
    return Tender(tmp_path, TENDER_OWNER="owner", **folders)


def assert_stored(tender, steps):
    assert jobs.stored_steps(tender) == steps
    for step in steps:
        folder = jobs.fetch(tender, f"{jobs.RUN}@step={step}")
        assert jobs.holds(folder, jobs.trainer_checkpoint(step))


def test_flush_stores_what_waits(tender):
    tender("flush")
    assert_stored(tender, [10, 20, 30])
    assert tender("cat", f"{jobs.RUN}/output", "train.log").stdout == "step 20\n"
    found, _ = jobs.on_a_new_machine(tender)
    assert {path.split("/")[0] for path in found} == {"checkpoint-30", "train.log"}


def test_a_launch_resumes_and_its_rule_counts_the_old_checkpoints(tender):
    with jobs.running(tender, "--keep", "last=2") as job:
        job.load(30)
        job.save(40)
        assert "DID NOT RESUME" not in job.end()
    assert_stored(tender, [30, 40])
