"""Whatever dies while a save is unwritten, no file is read short or mixed."""

import contextlib
import os
import shlex
import sys

import psutil
import pytest
from support import jobs
from support.deferring import START, is_alive, is_leased, kill, kill_everything, paused, step_in
from support.jobs import RUN, python, run
from support.servers import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="saves are deferred on Linux")

# Each stops the job for good, at that point in its second save.
STAGES = {
    "copying": "Draft.commit = lambda *_: stop()",
    "marked": "Mailbox.post = lambda *_: stop()",
    "posted": "os.rename = lambda *_: stop()",
    "returned": "",
}


def resume(writer):
    """The kernel has done so if its parent has died, and it may have ended since."""
    with contextlib.suppress(psutil.NoSuchProcess):
        writer.resume()


def processes(job, writer):
    tender = psutil.Process(job.process.pid)
    return {"job": psutil.Process(job.pid), "tender": tender, "writer": writer}


@pytest.mark.parametrize("victims", ["job", "job tender"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_save_that_returned_is_finished_and_one_that_did_not_is_absent(tender, stage, victims):
    with paused(tender) as (job, writer):
        job.do(
            "from _tender_probe.draft import Draft; from _tender_probe.mailbox import Mailbox",
            "def stop(): print('done', flush=True); time.sleep(1000)",
            STAGES[stage],
            "save(2); stop()",
        )
        kill(*map(processes(job, writer).get, victims.split()))
        resume(writer)
        wait_until(lambda: not is_alive(writer), "the writer to end")
        job.process.wait(60)
    steps = [1, 2] if stage == "returned" else [1]
    tender("flush")
    assert jobs.stored_steps(tender) == steps
    assert sorted(map(step_in, job.out.glob("*.pt"))) == steps
    assert len([*job.out.iterdir()]) == len(steps)


@pytest.mark.parametrize("victims", ["tender", "writer", "tender writer"])
def test_the_job_trains_on_with_whole_saves(tender, victims):
    with paused(tender) as (job, writer):
        job.do("save(2)")
        modified = (job.out / "ckpt-2.pt").stat().st_mtime_ns
        assert is_leased(job.out / "ckpt-2.pt")
        kill(*map(processes(job, writer).get, victims.split()))
        if victims == "tender":
            resume(writer)
        job.do("check('ckpt-2.pt', 2); save(3); check('ckpt-3.pt', 3); save(4)")
        job.process.stdin.close()
        job.wait_until_gone()
        job.process.wait(60)
    assert sorted(map(step_in, job.out.glob("*.pt"))) == [1, 2, 3, 4]
    assert (job.out / "ckpt-2.pt").stat().st_mtime_ns == modified


FORMATS = {
    "torch": "save({0})",
    "safetensors": "safetensors.torch.save_file(state({0}), 'step-{0}.safetensors')",
    "dcp": "import torch.distributed.checkpoint as dcp\n"
    "dcp.save({{'optimizer': state({0})}}, checkpoint_id='step-{0}')",
}


@pytest.mark.parametrize("has_spool", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_after_everything_dies_the_save_before_is_resumed(tender, format, has_spool):
    with paused(tender, FORMATS[format].format(1)) as (job, writer):
        before = jobs.read(job.out)
        job.do(FORMATS[format].format(2), "os.system.__wrapped__('rm -r *-1*')")
        kill_everything(job, writer)
    if not has_spool:
        tender.variables["TENDER_SPOOL"] = str(tender.folder / "other")
    tender(*run(), "false", status=1)
    assert jobs.read(job.out) == before


def test_a_file_whose_pages_a_power_cut_lost_is_not_resumed(tender):
    import zlib

    with paused(tender) as (job, writer):
        job.do("save(2)")
        kill(psutil.Process(job.process.pid), psutil.Process(job.pid))
        resume(writer)
        wait_until(lambda: not is_alive(writer), "the writer to end")
    path = job.out / "ckpt-2.pt"
    found, crc = path.stat(), zlib.crc32(path.read_bytes())
    (marks,) = tender.home.rglob("unsynced")
    (marks / f"1-{found.st_ino}-{found.st_mtime_ns}-{crc}").touch()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(4096), 1 << 20)
    os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))
    assert "had not reached the disk" in tender(*run(), "false", status=1).stderr
    assert [path.name for path in job.out.iterdir()] == ["ckpt-1.pt"]


FULL_DISK = """
import errno, os
def fallocate(*_): raise OSError(errno.ENOSPC, "No space left on device")
os.chdir("out"); save(1, "a.pt")
os.posix_fallocate = fallocate
save(2, "b.pt"); check("b.pt", 2)
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
try:
    save(3, "c.pt")
except RuntimeError:
    print("raised", sorted(os.listdir()))
"""


def test_a_save_that_has_no_room_raises_at_the_call_as_a_plain_one_does(tender):
    jobs.need_modules("torch", "safetensors")
    ran = tender(*run(), *python(START + FULL_DISK))
    assert ran.stdout == "raised ['a.pt', 'b.pt', 'c.pt']\n"
    assert "the disk is nearly full" in ran.stderr


TRAINER = """
os.mkdir('checkpoint-{0}')
safetensors.torch.save_file(state({0}), 'checkpoint-{0}/model.safetensors')
save({0}, 'checkpoint-{0}/optimizer.pt')
pathlib.Path('checkpoint-{0}/trainer_state.json').write_text('{{"global_step": {0}}}')
"""
WITH_FOLDERS = FORMATS | {"trainer": TRAINER, "in place": "save({0}, 'last.pt')"}


def fail_writes(writer):
    writer.rlimit(psutil.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    writer.resume()


@pytest.mark.parametrize("format", WITH_FOLDERS)
def test_a_job_whose_last_save_the_disk_fails_has_failed_and_resumes_from_before(tender, format):
    with paused(tender, WITH_FOLDERS[format].format(1)) as (job, writer):
        before = jobs.read(job.out)
        job.do(WITH_FOLDERS[format].format(2))
        fail_writes(writer)
        job.process.stdin.close()
        assert job.process.wait(60) == 1
        assert "could not be written: File too large" in job.said()
    assert len(jobs.stored(tender)) == 1
    tender(*run(), "false", status=1)
    assert jobs.read(job.out) == before


def test_the_disks_error_is_raised_by_the_next_save_and_a_job_that_catches_it_goes_on(tender):
    with paused(tender) as (job, writer):
        job.do("save(2)")
        fail_writes(writer)
        job.wait_until_said("could not be written")
        job.do(
            "import errno, io; torch.save(1, io.BytesIO())",
            "try: save(3); number = None",
            "except OSError as error: number = error.errno",
            "assert number == errno.EFBIG",
            "save(4)",
        )
        assert "the disk has failed an earlier one" in job.end()
    assert jobs.stored_steps(tender) == [1, 4]


def test_no_command_after_a_failed_save_is_run(tender):
    code = """
import psutil, shutil, time
os.chdir("out"); save(1); time.sleep(1.5)
for one in psutil.Process().parent().parent().children():
    if one.name() == "save-writer":
        one.rlimit(psutil.RLIMIT_FSIZE, (1 << 20, 1 << 20))
save(2)
try:
    subprocess.run(["echo", "child"])
except OSError:
    print("refused")
"""
    jobs.need_modules("torch", "safetensors")
    script = shlex.join(python("import os" + START + code)) + " && echo next; true"
    assert tender(*run(), "sh", "-c", script, status=1).stdout == "refused\n"
    assert jobs.stored_steps(tender) == [1]


def test_a_job_whose_save_no_writer_is_left_to_write_has_failed(tender):
    with paused(tender) as (job, writer):
        job.do("save(2)")
        (marks,) = tender.home.rglob("unwritten")
        (marks / "0-0-0").touch()
        writer.resume()
        job.process.stdin.close()
        assert job.process.wait(60) == 1
        assert "one of its saves was not written" in job.said()


RANKS = """
import os
save(1, f"out/ckpt-1/rank{os.environ['RANK']}.pt")
print(any("tender-saves" in os.path.realpath(one) for one in os.scandir("/proc/self/fd")))
"""


def test_every_rank_of_a_node_is_served(tender):
    jobs.need_modules("torch", "safetensors")
    rank = shlex.join(python(START + RANKS))
    script = f"mkdir out/ckpt-1; RANK=0 {rank} & RANK=1 {rank}; wait"
    ran = tender(*run(), "sh", "-c", script)
    assert ran.stdout.count("True") == 2
    assert "waited for its disk" not in ran.stderr
    assert [*map(step_in, jobs.fetch(tender, RUN).rglob("*.pt"))] == [1, 1]


def test_a_fault_of_tenders_own_makes_any_save_a_plain_one(tender):
    with paused(tender) as (job, writer):
        writer.resume()
        (marks,) = tender.home.rglob("unwritten")
        marks.rmdir()
        job.do(*(code.format(2) for code in FORMATS.values()), "check('ckpt-2.pt', 2)")
        job.do(
            "own = {'optimizer': state(0)}; dcp.load(own, checkpoint_id='step-2')",
            "assert own['optimizer']['w'].eq(2).all()",
        )
        assert "does not know" not in job.end()
