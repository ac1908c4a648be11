"""A run's name, by itself, means the newest state that training can go on from."""

import subprocess
import sys
import time

import pytest
from support import forge, jobs
from support.jobs import (
    RUN,
    fetch,
    on_a_new_machine,
    plain_checkpoint,
    running,
    torch_file,
    trainer_checkpoint,
)
from support.replays import OPTIMIZER
from support.shapes import below, save_each
from support.trees import noise


@pytest.mark.parametrize("order", [["ckpt.pt", "best.pt"], ["best.pt", "ckpt.pt"]])
def test_the_best_model_never_takes_the_runs_name(tender, order):
    files = {name: torch_file({"step": 1, "optimizer": OPTIMIZER}, name) for name in order}
    with running(tender) as job:
        job.write(files)
        job.end()
    assert jobs.read(fetch(tender, RUN)) == {"ckpt.pt": files["ckpt.pt"]}


def test_a_checkpoint_that_is_copied_to_last_keeps_the_runs_name(tender):
    saves = [
        dict.fromkeys([f"epoch_{step}.pt", "last.pt"], plain_checkpoint(step)) for step in (1, 2)
    ]
    with running(tender) as job:
        save_each(job, saves)
        job.end()
    assert list(jobs.read(fetch(tender, RUN)).values()) == [plain_checkpoint(2)]


def test_the_name_follows_a_job_from_one_stage_to_the_next(tender, pool):
    stages = [("pretrain", 10), ("pretrain", 30), ("sft", 5), ("dpo", 5), ("dpo", 20)]
    saves = [
        below(f"{stage}/checkpoint-{step}", trainer_checkpoint(step)) for stage, step in stages
    ]
    with running(tender) as job:
        save_each(job, [*saves, {"best.pt": plain_checkpoint(7)}])
        said = job.die()
    assert "last durable step is 20" in said
    assert jobs.holds(fetch(tender, RUN), trainer_checkpoint(20))
    read = [sys.executable, forge.READER, pool, RUN, tender.folder / "read"]
    told = subprocess.run(read, check=True, capture_output=True, text=True).stderr
    assert f"restored {RUN}@2" in told and f"the run saved {RUN}/dpo" in told
    assert tender("status", RUN).stdout.splitlines()[1].split()[-2] == "20"
    for reference in (f"{RUN}@step=30", RUN):
        tender("tag", reference, "release")
    assert jobs.holds(fetch(tender, f"{RUN}@release"), trainer_checkpoint(20))
    tender("tag", RUN, "release", "--delete")
    tender("get", f"{RUN}@release", "got", status=1)
    found, said = on_a_new_machine(tender, "--from", f"{RUN}@step=30")
    assert found == saves[1]
    assert "last durable step is 30" in said


@pytest.mark.parametrize(
    ("late", "step"), [("crash_dump.pt", 25), ("critic_step20.pt", 20), ("probe/ckpt_5.pt", 5)]
)
def test_a_late_file_is_no_stage(tender, late, step):
    saves = [{f"ckpt_{step}.pt": plain_checkpoint(step)} for step in (10, 20)]
    with running(tender) as job:
        save_each(job, saves)
        time.sleep(jobs.PATIENCE_SECONDS)
        save_each(job, [{late: torch_file({"step": step, "optimizer": OPTIMIZER}, late)}])
        job.die()
    assert jobs.read(fetch(tender, RUN)) == saves[1]


def test_models_that_are_saved_in_turn_do_not_pass_the_name_about(tender):
    turns = [("policy", 1), ("value", 2), ("policy", 3), ("value", 4)]
    saves = [below(f"{role}/checkpoint-{step}", trainer_checkpoint(step)) for role, step in turns]
    with running(tender) as job:
        save_each(job, saves)
        job.die()
    assert jobs.holds(fetch(tender, RUN), trainer_checkpoint(3))


def test_a_tensorflow_checkpoint_is_its_index_and_its_data(tender):
    def save(step):
        names = ["data-00000-of-00002", "data-00001-of-00002", "index"]
        files = {f"ckpt-{step}.{name}": noise(3000, f"{name} {step}") for name in names}
        return files | {"checkpoint": b'model_checkpoint_path: "ckpt-%d"\n' % step}

    with running(tender, "--keep", "last=1") as job:
        save_each(job, [save(1), save(2), dict(list(save(3).items())[:2])])
        job.die()
    assert jobs.read(fetch(tender, RUN)) == dict(list(save(2).items())[:3])
    assert on_a_new_machine(tender)[0] == save(2)


def test_the_best_models_name_means_its_newest_save_though_that_is_a_copy(tender):
    saves = [
        {"ckpt_1.pt": plain_checkpoint(1), "best.pt": torch_file({"weight": 0}, "first")},
        {"ckpt_2.pt": plain_checkpoint(2), "best.pt": plain_checkpoint(2)},
        {"ckpt_3.pt": plain_checkpoint(3)},
    ]
    with running(tender, "--keep", "last=1") as job:
        save_each(job, saves)
        job.end()
    assert jobs.stored_steps(tender) == [3]
    assert jobs.read(fetch(tender, f"{RUN}/best")) == {"best.pt": plain_checkpoint(2)}


def test_the_name_means_last_pt_once_that_is_ahead_of_the_best_epochs(tender):
    saves = [{"epoch_1.pt": plain_checkpoint(1)}, {"last.pt": plain_checkpoint(2)}]
    with running(tender) as job:
        job.write(saves[0])
        jobs.wait_for_step(tender, 1)
        job.write(saves[1])
        jobs.wait_for_step(tender, 2, f"{RUN}/last")
        assert "last durable step is 2" in job.die()
    assert jobs.read(fetch(tender, RUN)) == saves[1]


@pytest.mark.parametrize("other", ["optimizer_latest.pt", "critic_latest.pt"])
def test_the_name_never_means_another_things_latest_file(tender, other):
    with running(tender) as job:
        job.write({"actor_1.pt": plain_checkpoint(1)})
        jobs.wait_for_step(tender, 1)
        job.write({other: plain_checkpoint(2)})
        job.end()
    assert list(jobs.read(fetch(tender, RUN))) == ["actor_1.pt"]
