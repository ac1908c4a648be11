"""Where an attempt starts: rollbacks, forks, fresh starts, requeues, owners and rivals."""

import os

import pytest
from support import jobs
from support.command import Tender, need
from support.jobs import RUN, fetch, holds, running, stored, stored_steps, train, trainer_checkpoint
from support.trees import snapshot, write

ROLLBACK = ("--from", f"{RUN}@step=300")
DID_NOT_RESUME = "THE JOB DID NOT RESUME"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def other(tender, tmp_path):
    """A second machine on the same pool."""
    return Tender(tmp_path / "other", TENDER_POOL=tender.variables["TENDER_POOL"])


@pytest.fixture
def file_events():
    need(os.path.exists("/proc/sys/fs/inotify"), "inotify")


def different(step, best=None):
    """The same step, with other weights."""
    weights = jobs.safetensors_file(f"different {step}")
    return {**trainer_checkpoint(step, best), "model.safetensors": weights}


def local_steps(tender):
    folders = (tender.folder / "out").glob("checkpoint-*")
    return sorted(int(folder.name.split("-")[1]) for folder in folders)


def launch(tender, *options, name=RUN, status=3, **variables):
    """An attempt whose job fails at once. Returns Tender's messages."""
    command = [*jobs.run(*options, name=name), "sh", "-c", "exit 3"]
    return tender(*command, status=status, variables=variables).stderr


def assert_resumes(tender, step, files, *options, name=RUN):
    """The next job finds these files, and nothing later."""
    said = launch(tender, *options, name=name)
    assert local_steps(tender)[-1:] == [step], said
    assert holds(tender.folder / f"out/checkpoint-{step}", files), said


def branch(tender, *options, name=RUN, loads=300, saves=400):
    """An attempt that stores one different checkpoint, and is killed."""
    with running(tender, *options, name=name) as job:
        assert local_steps(tender)[-1:] == ([loads] if loads else []), job.said()
        if loads:
            job.load(loads)
        job.write(different(saves), f"checkpoint-{saves}")
        job.wait_until_said("stored ")
        job.crash()


@pytest.mark.parametrize("disk", ["the same", "a wiped one", "the old machine's"])
def test_after_a_rollback_the_job_gets_the_new_step_and_both_remain(tender, other, disk):
    steps = list(range(100, 800, 100))
    train(tender, *steps)
    branch(other if disk == "the old machine's" else tender, *ROLLBACK)
    if disk == "a wiped one":
        jobs.lose_machine(tender)
    assert_resumes(tender, 400, different(400))

    assert stored_steps(tender) == [*steps, 400]
    old, new = (version["ref"] for version in stored(tender) if version["step"] == 400)
    assert holds(fetch(tender, old), trainer_checkpoint(400))
    assert holds(fetch(tender, new), different(400))
    assert holds(fetch(tender, f"{RUN}@step=400"), different(400))
    assert holds(fetch(tender, RUN), different(400))
    if disk != "a wiped one":
        for step in steps[3:]:
            [moved] = tender.folder.glob(f"out.tender-aside/*/checkpoint-{step}")
            assert holds(moved, trainer_checkpoint(step))


@pytest.mark.parametrize("disk", ["the same", "a wiped one", "the old machine's"])
def test_a_rollback_killed_before_its_first_save_still_holds(tender, other, disk):
    train(tender, 300, 400)
    with running(other if disk == "the old machine's" else tender, *ROLLBACK) as job:
        job.crash()
    if disk == "a wiped one":
        jobs.lose_machine(tender)
    assert_resumes(tender, 300, trainer_checkpoint(300))
    assert stored_steps(tender) == [300, 400]


def test_a_rollback_can_be_undone(tender):
    train(tender, 300, 400)
    branch(tender, *ROLLBACK)
    assert_resumes(tender, 400, trainer_checkpoint(400), "--from", f"{RUN}@2")
    assert_resumes(tender, 400, trainer_checkpoint(400))


def test_the_best_checkpoint_is_that_of_the_present_lineage(tender, other, out):
    train(tender, 300, 400)
    with running(other, *ROLLBACK) as job:
        job.load(300)
        for step in (400, 500):
            job.write(different(step, best=400), f"checkpoint-{step}")
        job.die()
    assert_resumes(tender, 500, different(500, best=400))
    assert holds(out / "checkpoint-400", different(400, best=400))


def test_a_rollback_to_nothing_is_refused_and_moves_nothing(tender, out):
    train(tender, 400)
    before = snapshot(out)
    assert "300" in launch(tender, *ROLLBACK, status=jobs.NOT_STARTED)
    assert snapshot(out) == before


def test_a_fork_starts_from_another_run_and_then_resumes_itself(tender):
    train(tender, 300, 400)
    jobs.lose_machine(tender)
    branch(tender, *ROLLBACK, name="fork")
    for options in (ROLLBACK, ()):
        jobs.lose_machine(tender)
        assert_resumes(tender, 400, different(400), *options, name="fork")
    assert_resumes(tender, 300, trainer_checkpoint(300), *ROLLBACK, "--fresh", name="fork")
    assert stored_steps(tender, "fork") == [400]
    assert stored_steps(tender) == [300, 400]
    assert holds(fetch(tender, RUN), trainer_checkpoint(400))


def test_a_fork_that_has_saved_nothing_keeps_its_origin_when_the_parent_goes_on(tender, other):
    train(tender, 300)
    launch(other, "--from", RUN, name="fork")
    train(tender, 400)
    jobs.lose_machine(other)
    assert_resumes(other, 300, trainer_checkpoint(300), "--from", RUN, name="fork")


def test_a_fork_relaunched_on_its_parents_disk_does_not_adopt_the_parents_steps(tender, other):
    train(tender, 300, 400, 500)
    branch(other, *ROLLBACK, name="fork")
    assert_resumes(tender, 400, different(400), *ROLLBACK, name="fork")
    assert stored_steps(tender, "fork") == [400]


def test_a_fresh_start_moves_checkpoints_aside_and_is_what_resumes(tender, other):
    train(tender, 300, 400)
    launch(other, "--again")
    branch(tender, "--fresh", loads=None, saves=100)
    [moved] = tender.folder.glob("out.tender-aside/*/checkpoint-400")
    assert holds(moved, trainer_checkpoint(400))
    for machine in (tender, other):
        assert_resumes(machine, 100, different(100))
    assert stored_steps(tender) == [300, 400, 100]


def test_a_fresh_start_killed_before_its_first_save_starts_from_nothing_again(tender, out):
    write(out, {"log.txt": "the old lineage's"})
    train(tender, 300)
    with running(tender, "--fresh") as job:
        job.crash()
    jobs.lose_machine(tender)
    launch(tender)
    assert os.listdir(out) == []


def test_a_finished_run_needs_again(tender, out):
    train(tender, 300)
    jobs.lose_machine(tender)
    assert "--again" in launch(tender, status=jobs.NOT_STARTED)
    assert tender.json("status", RUN)[0]["attempt"] == 1
    assert_resumes(tender, 300, trainer_checkpoint(300), "--again")
    # That attempt failed, so the run is unfinished again.
    launch(tender)


@pytest.mark.parametrize("options", [ROLLBACK, ("--fresh",)], ids=["from", "fresh"])
@pytest.mark.parametrize(
    ("first", "second", "is_requeue"),
    [
        ({"SLURM_JOB_ID": "7"}, {"SLURM_RESTART_COUNT": "1"}, True),
        ({"SLURM_JOB_ID": "7"}, {}, False),
        ({"TENDER_JOB": "nightly"}, {}, True),
        ({"TENDER_JOB": "nightly"}, {"TENDER_JOB": "weekly"}, False),
        ({"SKYPILOT_TASK_ID": "sky-7"}, {}, True),
    ],
    ids=["Slurm requeue", "same allocation", "same job", "another job", "SkyPilot recovery"],
)
def test_from_and_fresh_are_obeyed_once_for_each_job(tender, options, first, second, is_requeue):
    start = 300 if options == ROLLBACK else None
    train(tender, 300, 500)
    tender.variables |= first
    branch(tender, *options, loads=start)
    jobs.lose_machine(tender)
    launch(tender, *options, **second)
    assert local_steps(tender) == ([400] if is_requeue else [start] if start else [])


def test_fresh_is_obeyed_the_first_time_that_a_job_asks_for_it(tender):
    tender.variables["TENDER_JOB"] = "nightly"
    train(tender, 300)
    launch(tender, "--fresh")
    assert local_steps(tender) == []


def test_someone_elses_run_needs_take_over(tender, other):
    tender.variables["TENDER_OWNER"], other.variables["TENDER_OWNER"] = "ada", "bob"
    branch(tender, loads=None)
    for options in ((), ("--fresh",), ("--again",)):
        said = launch(other, *options, status=jobs.NOT_STARTED)
        assert "ada" in said and "--take-over" in said
    assert_resumes(other, 400, different(400), "--take-over")
    assert tender.json("status", RUN)[0]["owner"] == "bob"
    launch(other)
    assert "bob" in launch(tender, status=jobs.NOT_STARTED)


@pytest.mark.parametrize("options", [(), ROLLBACK], ids=["a relaunch", "a rollback"])
def test_a_superseded_attempt_cannot_displace_its_successor(tender, other, options):
    with running(tender) as old:
        old.save(300)
        jobs.wait_for_step(tender, 300)
        branch(other, *options)
        for step in (400, 500):
            old.save(step)
        assert "superseded" in old.end()
    assert stored_steps(tender) == [300, 400, 500, 400]
    assert holds(fetch(tender, RUN), different(400))
    jobs.lose_machine(other)
    for machine in (other, tender):
        assert_resumes(machine, 400, different(400))


def test_a_rollback_is_not_undone_by_what_a_superseded_job_left_unstored(tender, other):
    with running(tender) as old:
        old.save(300)
        jobs.wait_for_step(tender, 300)
        branch(other, *ROLLBACK)
        old.process.kill()
        old.process.wait()
        old.save(800)
        old.end(status=None)
        old.wait_until_gone()
    assert_resumes(tender, 400, different(400))


def test_a_changed_path_command_or_world_size_is_warned_of(tender):
    def changes(out="out", rate="0.1", gpus="8", world="2"):
        command = [*jobs.run("--again", "--gpus", gpus, out=out), *jobs.python("", "--lr", rate)]
        said = tender(*command, variables={"WORLD_SIZE": world}).stderr
        return [line for line in said.splitlines() if "has changed" in line]

    write(tender.folder / "out", {"ckpt.pt": jobs.plain_checkpoint(1)})
    assert changes() == changes() == []
    now = {}
    for change, words in [
        ({"out": "moved"}, ["output path", "/out to ", "/moved"]),
        ({"rate": "0.2"}, ["command", "--lr 0.1", "--lr 0.2"]),
        ({"gpus": "4"}, ["world size", "8 GPU", "4 GPU"]),
        ({"world": "1"}, ["world size", "from 2 to 1"]),
    ]:
        now |= change
        [warning] = changes(**now)
        assert all(word in warning for word in words), warning


WEIGHTS = "checkpoint-300/model.safetensors"


@pytest.mark.parametrize(
    ("code", "resumes"),
    [
        (f"open({WEIGHTS!r}, 'rb').read()", True),
        (f"import mmap; f = open({WEIGHTS!r}); m = mmap.mmap(f.fileno(), 0, prot=1)", True),
        (f"os.system('cat {WEIGHTS} > /dev/null')", True),
        (f"os.listdir('checkpoint-300'); os.stat({WEIGHTS!r})", False),
    ],
    ids=["read", "mapped", "read by a child", "only listed"],
)
@pytest.mark.parametrize("saves", [True, False], ids=["saves", "finishes"])
def test_a_job_that_never_opens_its_checkpoint_is_told(tender, file_events, code, resumes, saves):
    train(tender, 300)
    jobs.lose_machine(tender)
    with running(tender, "--again") as job:
        job.do(code)
        if saves:
            job.save(400)
            jobs.wait_for_step(tender, 400)
        said = job.end()
    assert said.count(DID_NOT_RESUME) == (not resumes)
    assert (f"--from {RUN}@1" in said) == (not resumes)


@pytest.mark.parametrize("resumes", [True, False], ids=["loaded", "ignored"])
@pytest.mark.parametrize("path", ["ckpt.pt", "ckpt.tmp"], ids=["in place", "by rename"])
def test_overwriting_a_checkpoint_is_not_taken_for_loading_it(tender, file_events, path, resumes):
    write(tender.folder / "out", {"ckpt.pt": jobs.plain_checkpoint(5)})
    launch(tender)
    with running(tender) as job:
        job.do("open('ckpt.pt', 'rb').read()" if resumes else "pass")
        job.write({path: jobs.plain_checkpoint(6)})
        job.do(f"os.rename({path!r}, 'ckpt.pt')")
        assert (DID_NOT_RESUME in job.end()) == (not resumes)
    assert stored_steps(tender) == [5, 6]


@pytest.mark.parametrize("resumes", [True, False], ids=["loaded", "ignored"])
def test_a_save_over_the_restored_folder_is_not_mixed_with_it(tender, file_events, resumes):
    again = {**different(300), "optimizer.pt": jobs.torch_file({"param_groups": []}, "again")}
    train(tender, 300)
    with running(tender, "--again") as job:
        if resumes:
            job.load(300)
        for tick, (name, data) in enumerate(again.items()):
            job.write({name: data}, "checkpoint-300")
            job.write({"tick.pt": jobs.plain_checkpoint(tick)})
            jobs.wait_for_step(tender, tick, f"{RUN}/tick")
            if name != "trainer_state.json":
                assert stored_steps(tender) == [300], name
        said = job.end()
    assert holds(fetch(tender, RUN), again)
    assert (DID_NOT_RESUME in said) == (not resumes)


def test_a_job_that_fails_early_or_had_nothing_to_load_is_not_told(tender):
    assert DID_NOT_RESUME not in train(tender, 300)
    assert DID_NOT_RESUME not in launch(tender, "--again")
    with running(tender, "--fresh") as job:
        job.save(100)
        assert DID_NOT_RESUME not in job.end()


def test_a_job_that_did_not_resume_begins_a_lineage_that_from_undoes(tender, file_events):
    train(tender, 300)
    assert f"--from {RUN}@1" in train(tender, 100)
    assert_resumes(tender, 100, trainer_checkpoint(100), "--again")
    assert_resumes(tender, 300, trainer_checkpoint(300), "--from", f"{RUN}@1")
