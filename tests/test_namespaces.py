"""`tender run` as in a container: as the first process, with no privilege, and on bind mounts."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from support import jobs
from support.command import Tender
from support.jobs import RUN, fetch, holds, run, running, stored_steps, trainer_checkpoint
from support.namespaces import FIRST_PROCESS, OWN_MOUNTS, inside
from support.trees import write


def first_process(unshare):
    """Its id outside the namespace. The ids that a job inside reports mean nothing here."""
    [child] = Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children").read_text().split()
    return int(child)


ORPHANS = """
import subprocess
listed = subprocess.check_output(["sh", "-c", "for _ in 1 2 3; do sleep 0.1 & echo $!; done"])
deadline = time.monotonic() + 30
while any(os.path.exists(f"/proc/{int(orphan)}") for orphan in listed.split()):
    assert time.monotonic() < deadline, "an orphan was not reaped"
    time.sleep(0.02)
"""


def test_the_first_process_reaps_orphans_and_stores_checkpoints(tender):
    with running(inside(tender, FIRST_PROCESS)) as job:
        job.do("assert os.getppid() == 1")
        job.do(ORPHANS)
        job.save(10)
        job.end()
    assert holds(fetch(tender, RUN), trainer_checkpoint(10))


def test_the_first_process_passes_term_on_and_the_next_container_resumes(tender):
    contained = inside(tender, FIRST_PROCESS)
    with running(contained) as job:
        job.save(10)
        os.kill(first_process(job.process), signal.SIGTERM)
        assert job.process.wait(60) == 128 + signal.SIGTERM
        assert "preempted; the last durable step is 10" in job.said()
    jobs.lose_machine(tender)
    contained(*run(), "test", "-d", "out/checkpoint-10")


def test_a_killed_container_leaves_its_spool_to_the_next(remote, link):
    contained = inside(remote, FIRST_PROCESS)
    with running(contained) as job:
        link.flowing.clear()
        job.save(10)
        assert link.has_stalled.wait(60)
        job.delete(10)
        os.kill(first_process(job.process), signal.SIGKILL)
        job.end(status=None)
    link.flowing.set()
    contained(*run(), "test", "-d", "out/checkpoint-10")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_ends_the_first_process_while_it_waits_for_the_pool(remote, link, name):
    contained = inside(remote, FIRST_PROCESS)
    contained.variables["TENDER_RETRY_SECONDS"] = "600"
    link.flowing.clear()
    with jobs.process_group(contained, *run(), "touch", "started") as process:
        assert link.has_stalled.wait(60)
        os.kill(first_process(process), signal.Signals[name])
        assert process.wait(10) == 128 + signal.Signals[name]
    assert not (remote.folder / "started").exists()


@pytest.mark.parametrize(("mounted", "links"), [("work", 2), ("work/out", 1)])
def test_checkpoints_are_held_across_a_bind_mount(remote, link, mounted, links):
    volume = remote.folder / "volume"
    for folder in (volume, remote.folder / mounted):
        folder.mkdir(parents=True)
    contained = inside(remote, OWN_MOUNTS, f"mount --bind volume {mounted}")
    with running(contained, out="work/out") as job:
        link.flowing.clear()
        job.save(10)
        assert link.has_stalled.wait(60)
        job.do(f"assert os.stat('checkpoint-10/model.safetensors').st_nlink == {links}")
        job.delete(10)
        link.flowing.set()
        job.end()
    assert holds(fetch(remote, RUN), trainer_checkpoint(10))
    assert holds(volume, {})


def test_in_a_mounted_output_folder_a_torn_save_is_moved_aside_inside_it(tender):
    jobs.train(tender, 10)
    jobs.lose_machine(tender)
    torn = dict(list(trainer_checkpoint(20).items())[:-1])
    volume = write(tender.folder / "volume/checkpoint-20", torn).parent
    contained = inside(tender, OWN_MOUNTS, "mkdir -p out && mount --bind volume out")
    for _ in range(2):
        contained(*run("--again"), "true")
        assert sorted(os.listdir(volume)) == [".tender-aside", "checkpoint-10"]
    [moved] = volume.glob(".tender-aside/*/checkpoint-20")
    assert holds(moved, torn)
    assert holds(volume / "checkpoint-10", trainer_checkpoint(10))
    assert not (tender.folder / "out.tender-aside").exists()
    assert jobs.stored(tender, f"{RUN}/output") == []


def test_a_user_with_no_name_and_no_privilege_stores_and_resumes():
    """It can write only to three folders, and not to the one above them."""
    user = os.getuid() or 54321
    identity = {} if os.getuid() else {"user": user, "group": user, "extra_groups": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "bin").mkdir()
        shutil.copy(shutil.which("tender"), folder / "bin")
        tender = Tender(folder, TENDER_POOL=f"{folder}/pool", PATH=f"{folder}/bin:{os.defpath}")
        for variable in ("USER", "LOGNAME"):
            tender.variables.pop(variable, None)
        write(folder / "home/save", trainer_checkpoint(10))
        for own in ("pool", "out", "home", "home/save"):
            (folder / own).mkdir(exist_ok=True)
            os.chown(folder / own, user, -1)
        folder.chmod(0o555)

        tender("init", **identity)
        save = "mv home/save out/checkpoint-10 && mkdir out/checkpoint-20 && exit 3"
        tender(*run(), "sh", "-c", save, status=3, **identity)
        shutil.rmtree(folder / "out/checkpoint-10")
        tender(*run(), "test", "!", "-e", "out/checkpoint-20", **identity)
        assert holds(folder / "out/checkpoint-10", trainer_checkpoint(10))
        assert (folder / "out/checkpoint-10/config.json").stat().st_uid == user
        assert stored_steps(tender) == [10]
