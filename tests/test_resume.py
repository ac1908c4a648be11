"""What the job finds in its output folder when `tender run` starts it again."""

import os
import shutil
import time

import pytest
from support import damage, jobs, servers, shapes
from support.command import need_program
from support.jobs import RUN, fetch, holds, running, stored_steps, train, trainer_checkpoint
from support.trees import noise, snapshot, write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def set_aside(out, path):
    [found] = out.with_name("out.tender-aside").glob(f"*/{path}")
    return found


def refusal(tender, name=RUN, **options):
    """Checks that the job is not started, and returns the reason."""
    done = tender(
        *jobs.run("--again", name=name), "touch", "started", status=jobs.NOT_STARTED, **options
    )
    assert not (tender.folder / "started").exists()
    return done.stderr


def test_a_new_machine_gets_the_newest_checkpoint_and_the_output(tender, out):
    write(out, {"log.txt": "so far"})
    train(tender, 10, 20)
    jobs.lose_machine(tender)
    assert f"resuming from {RUN}@2" in train(tender)
    assert sorted(os.listdir(out)) == ["checkpoint-20", "log.txt"]
    assert holds(out / "checkpoint-20", trainer_checkpoint(20))
    assert stored_steps(tender) == [10, 20]


def test_an_overwritten_file_that_was_cut_short_is_replaced_by_its_last_whole_save(tender, out):
    whole, cut = jobs.plain_checkpoint(1), jobs.plain_checkpoint(2)[:-40]
    with running(tender) as job:
        job.write({"ckpt.pt": whole})
        jobs.wait_for_step(tender, 1)
        job.write({"ckpt.pt": cut})
        job.die()
    train(tender)
    assert holds(out, {"ckpt.pt": whole})
    assert set_aside(out, "ckpt.pt").read_bytes() == cut


def test_checkpoints_that_are_in_place_are_left_alone(tender, out):
    train(tender, 10, 20)
    before = snapshot(out)
    train(tender)
    assert snapshot(out) == before
    assert stored_steps(tender) == [10, 20]


def test_another_runs_checkpoint_in_the_folder_is_named_as_such(tender):
    train(tender, 10, name="first")
    assert "checkpoint-10 in --out was saved by the run first" in train(tender, name="second")


@pytest.mark.parametrize(
    ("state", "is_named"),
    [
        ({"best_checkpoint": "/old/out/iter_1.pth"}, True),
        ({"message_hub": {"runtime_info": {"best_ckpt_top1": "/old/out/iter_1.pth"}}}, True),
        ({"callbacks": {"a": {"monitor": "loss", "best_model_path": "out/iter_1.pth"}}}, True),
        ({"callbacks": {"a": {"monitor": None, "best_model_path": "out/iter_1.pth"}}}, False),
        ({"resumed_from": "/old/out/iter_1.pth"}, False),
        ({"best_step": 1}, True),
        ({"top": [(0.9, "out/iter_1.pth")]}, True),
        ({"top": [{"path": "out/iter_1.pth", "accuracy": 0.9}]}, True),
        ({"top": {"out/iter_1.pth": 0.9}}, True),
        ({"history": [f"out/iter_{step}.pth" for step in range(20)]}, False),
    ],
)
def test_a_checkpoint_that_the_newest_names_is_restored(tender, state, is_named):
    with running(tender) as job:
        for step in (1, 2):
            own = {"step": step, "optimizer": {"param_groups": []}} | state
            job.write({f"iter_{step}.pth": jobs.torch_file(own, step)})
            jobs.wait_for_step(tender, step)
        job.die()
    assert ("iter_1.pth" in jobs.on_a_new_machine(tender)[0]) == is_named


def test_the_best_few_that_a_job_keeps_by_score_are_restored_through_two_restarts(tender):
    def attempt(*epochs):
        """Each epoch is a step, its loss if that is among the best two, and what it displaces."""
        with running(tender, "--keep", "last=2") as job:
            job.do("[path.read_bytes() for path in pathlib.Path().glob('*.pt')]")
            for step, loss, displaced in epochs:
                saved = jobs.plain_checkpoint(step)
                job.write({f"epoch{step}-loss{loss}.pt": saved} if loss else {})
                job.do(f"[path.unlink() for path in pathlib.Path().glob('epoch{displaced}-*')]")
                job.write({"last.pt": saved})
                time.sleep(shapes.TRAINING_SECONDS)
            job.end(None)

    attempt((1, 0.9, 0), (2, 0.1, 0), (3, 0.6, 1), (4, 0.5, 3), (5, None, 0))
    expected = {"epoch2-loss0.1.pt", "epoch4-loss0.5.pt", "last.pt"}
    assert set(jobs.on_a_new_machine(tender, "--again")[0]) == expected
    attempt((6, None, 0), (7, None, 0), (8, None, 0))
    assert set(jobs.on_a_new_machine(tender, "--again")[0]) == expected


@pytest.mark.parametrize("name", ["best_epoch{}.pt", "epoch{}-loss0.5.pt"])
@pytest.mark.parametrize(
    ("displaced", "kept"),
    [([0, 0, 0], [1, 2, 3]), ([0, 0, 0, 2], [1, 3, 4]), ([0, 1, 2], [3])],
    ids=["before a deletion", "best three", "best one"],
)
def test_the_best_files_on_a_jobs_disk_are_those_that_a_resume_restores(
    tender, name, displaced, kept
):
    with running(tender, "--keep", "last=1") as job:
        for step, old in enumerate(displaced, 1):
            job.write({name.format(step): jobs.torch_file({"step": step}, step)})
            job.do(f"pathlib.Path({name.format(old)!r}).unlink(missing_ok=True)")
            time.sleep(shapes.TRAINING_SECONDS)
            job.write({"last.pt": jobs.plain_checkpoint(step)})
            jobs.wait_for_step(tender, step)
        job.die()
    tender("tidy", "--apply")
    assert set(jobs.on_a_new_machine(tender)[0]) == {"last.pt", *map(name.format, kept)}


@pytest.mark.parametrize(("saves", "status"), [(3, 0), (9, 1)])
def test_a_rule_prunes_scored_files_once_the_job_is_seen_to_keep_them_all(tender, saves, status):
    with running(tender, "--keep", "last=1") as job:
        for step in range(1, saves + 1):
            job.write({f"epoch{step}-loss0.5.pt": jobs.plain_checkpoint(step)})
            jobs.wait_for_step(tender, step)
        job.die() if status else job.end()
    tender("tidy", "--apply")
    assert stored_steps(tender) == [saves]


def test_an_occasional_checkpoint_is_stored_after_a_resume_from_a_save_without_it(tender):
    def save(step, *names):
        state = {"step": step, "param_groups": []}
        return {name: jobs.torch_file(state, f"{name} {step}") for name in names}

    both = [save(step, f"epoch_{step}.pt", "last.pt") for step in (1, 2, 5)]
    with running(tender) as job:
        shapes.save_each(job, [*both[:2], save(3, "last.pt"), save(4, "last.pt")])
        job.end()
    jobs.lose_machine(tender)
    with running(tender, "--again") as job:
        job.do("pathlib.Path('last.pt').read_bytes()")
        shapes.save_each(job, both[2:])
        assert "never stored" not in job.die()
    assert jobs.on_a_new_machine(tender)[0] == both[2]


def test_a_best_model_is_restored_and_not_said_to_be_resumed_from(tender):
    with running(tender) as job:
        job.write({"best.pt": jobs.torch_file({"weight": 0}, 0)})
        job.write({"last.pt": jobs.plain_checkpoint(1)})
        job.end()
    said = jobs.on_a_new_machine(tender, "--again")[1]
    assert "restored best.pt from " in said and said.count("resuming from") == 1


def test_a_newer_whole_local_checkpoint_is_adopted(tender, out):
    train(tender, 10)
    write(out / "checkpoint-20", trainer_checkpoint(20))
    assert "resuming from checkpoint-20" in train(tender)
    assert holds(out / "checkpoint-20", trainer_checkpoint(20))
    assert stored_steps(tender) == [10, 20]
    assert holds(fetch(tender, RUN), trainer_checkpoint(20))


@pytest.mark.parametrize("earlier", [[10], []], ids=["a later save", "the first save"])
@pytest.mark.parametrize("cut", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_a_torn_checkpoint_is_moved_aside_with_all_its_bytes(tender, out, cut, earlier):
    train(tender, *earlier)
    files = trainer_checkpoint(20)
    torn = {name: files[name] for name in list(files)[: list(files).index(cut)]}
    torn[cut] = files[cut][:-10]
    write(out / "checkpoint-20", torn)
    said = train(tender)
    assert os.listdir(out) == [f"checkpoint-{step}" for step in earlier]
    assert holds(set_aside(out, "checkpoint-20"), torn)
    assert str(set_aside(out, "checkpoint-20").resolve()) in said
    assert stored_steps(tender) == earlier


def test_a_checkpoint_removed_from_the_pool_is_moved_aside_and_not_adopted(tender, out):
    train(tender, 10, 20)
    shutil.rmtree(out / "checkpoint-10")
    tender("rm", f"{RUN}@2")
    train(tender)
    assert os.listdir(out) == ["checkpoint-10"]
    assert holds(out / "checkpoint-10", trainer_checkpoint(10))
    assert holds(set_aside(out, "checkpoint-20"), trainer_checkpoint(20))
    assert stored_steps(tender) == [10]


def test_a_local_checkpoint_that_has_lost_its_optimizer_is_replaced(tender, out):
    train(tender, 10)
    (out / "checkpoint-10/optimizer.pt").unlink()
    train(tender)
    assert holds(out / "checkpoint-10", trainer_checkpoint(10))
    assert (set_aside(out, "checkpoint-10") / "model.safetensors").exists()


def test_restored_times_are_in_order_and_in_the_past(tender, out):
    """The saves were dated by a clock that ran a day fast, and then went back."""
    for step, hours in [(10, 25), (20, 24)]:
        folder = write(out / f"checkpoint-{step}", trainer_checkpoint(step, best=10))
        for path in [*folder.iterdir(), folder]:
            os.utime(path, (time.time() + hours * 3600,) * 2)
    train(tender)
    jobs.lose_machine(tender)
    train(tender)
    best, newest = ((out / f"checkpoint-{step}").stat().st_mtime for step in (10, 20))
    assert best < newest < time.time()


def test_a_damaged_resume_point_stops_the_job_until_it_is_removed(tender, out):
    train(tender, 10)
    pool = tender.folder / "pool"
    before = set(pool.rglob("*"))
    train(tender, 20)
    pack = max((path for path in set(pool.rglob("*")) - before if path.is_file()), key=size)
    pack.chmod(0o644)
    pack.write_bytes(bytes(size(pack)))
    jobs.lose_machine(tender)
    assert f"tender rm {RUN}@2" in refusal(tender)
    assert not list(out.glob("checkpoint-*"))

    tender("rm", f"{RUN}@2")
    train(tender)
    assert holds(out / "checkpoint-10", trainer_checkpoint(10))


def test_a_damaged_best_checkpoint_does_not_stop_the_job(tender, out):
    train(tender, 10)
    pack = max((tender.folder / "pool").rglob("*.pack"), key=size)
    train(tender, 20, best=10)
    # Both checkpoints share the small files, which come first.
    damage.rot(pack, pack.read_bytes().index(noise(4096, "optimizer 10")[:64]), bytes(64))
    pack.with_suffix(".parity").unlink()
    jobs.lose_machine(tender)
    assert f"{RUN}@1 is damaged, so the job resumes without checkpoint-10" in train(tender)
    assert os.listdir(out) == ["checkpoint-20"]


def test_what_a_fresh_start_discarded_is_not_restored_as_the_best(tender):
    def save(job, step, **state):
        state |= {"step": step, "optimizer": {"param_groups": []}}
        job.write({f"iter_{step}.pth": jobs.torch_file(state, step)})
        jobs.wait_for_step(tender, step)
        job.die()

    with running(tender) as job:
        save(job, 900)
    with running(tender, "--fresh") as job:
        save(job, 1, best_checkpoint="/pretrained/iter_900.pth")
    assert list(jobs.on_a_new_machine(tender)[0]) == ["iter_1.pth"]


def size(path):
    return path.stat().st_size


def test_an_unreachable_pool_stops_the_job_and_leaves_the_output_alone(tender, out):
    need_program("minio")
    write(out / "checkpoint-10", {"config.json": "{"})
    before = snapshot(out)
    with servers.minio(tender.folder / "minio") as endpoint:
        servers.s3_client(endpoint).create_bucket(Bucket="pool")
        tender.variables["TENDER_POOL"] = f"s3://pool?endpoint={endpoint}"
        tender("init")
    assert "s3://pool" in refusal(tender)
    assert snapshot(out) == before


def test_a_pool_folder_that_is_not_mounted_stops_the_job(tender):
    train(tender, 10)
    (tender.folder / "pool").rename(tender.folder / "unmounted")
    assert str(tender.folder / "pool") in refusal(tender)
    assert not (tender.folder / "pool").exists()


@pytest.mark.parametrize("name", [RUN, "another"])
def test_a_second_run_in_the_same_folder_is_refused(tender, out, name):
    files = trainer_checkpoint(10)
    marker = {"trainer_state.json": files.pop("trainer_state.json")}
    with running(tender) as job:
        job.write(files, "checkpoint-10")
        assert "already running" in refusal(tender, name)
        job.write(marker, "checkpoint-10")
        job.end()
    assert holds(fetch(tender, RUN), trainer_checkpoint(10))


def test_a_job_that_outlived_tender_is_not_joined_by_a_second(tender):
    with running(tender) as job:
        job.save(10)
        jobs.wait_for_step(tender, 10)
        job.process.kill()
        job.process.wait()
        assert f"process {job.pid}" in refusal(tender)


def test_files_of_different_ranks_are_all_restored(tender, out):
    ranks = {f"ckpt_rank{rank}.pt": jobs.torch_file({"step": 3}, rank) for rank in (0, 1)}
    with running(tender) as job:
        job.write(ranks)
        job.end()
    jobs.lose_machine(tender)
    tender(*jobs.run("--again"), "true")
    assert holds(out, ranks)
