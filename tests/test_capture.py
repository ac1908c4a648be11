"""What `tender run` stores is whole, and nothing that the pool does holds up the job."""

import hashlib
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest
from support import jobs
from support.command import need
from support.jobs import RUN, fetch, holds, running, stored, stored_steps, trainer_checkpoint
from support.servers import wait_until


def assert_whole(tender, steps):
    """Exactly these steps are stored, each with all its files."""
    assert stored_steps(tender) == steps
    for step in steps:
        assert holds(fetch(tender, f"{RUN}@step={step}"), trainer_checkpoint(step))


def test_a_checkpoint_deleted_while_it_is_being_stored_is_stored_whole(remote, link):
    with running(remote) as job:
        link.flowing.clear()
        job.save(10)
        assert link.has_stalled.wait(60)
        job.delete(10)
        assert "stored" not in job.said()
        link.flowing.set()
        job.end()
    assert not (remote.folder / "out/checkpoint-10").exists()
    assert_whole(remote, [10])


OVERWRITER = """
import hashlib, os, time, torch
step = 0
while not os.path.exists("stop"):
    step += 1
    weights = {f"layer{layer}": torch.full((100_000,), step + layer / 8) for layer in range(8)}
    torch.save({"step": step, "model": weights}, "out/ckpt.pt")
    with open("out/ckpt.pt", "rb") as saved:
        print(hashlib.sha256(saved.read()).hexdigest(), flush=True)
    time.sleep(0.2)
"""


def test_each_stored_version_of_an_overwritten_file_is_one_whole_save(tender, tmp_path):
    jobs.need_modules("torch")
    with (
        (tmp_path / "saves").open("w") as log,
        jobs.process_group(tender, *jobs.run(), *jobs.python(OVERWRITER), stdout=log) as process,
    ):
        wait_until(lambda: len(stored(tender)) >= 8, "eight versions", seconds=300)
        (tmp_path / "stop").touch()
        assert process.wait(120) == 0
    saves = (tmp_path / "saves").read_text().split()
    for version in stored(tender):
        content = tender("cat", version["ref"], "ckpt.pt", text=False).stdout
        assert hashlib.sha256(content).hexdigest() == saves[version["step"] - 1]
    steps = stored_steps(tender)
    assert steps == sorted(set(steps))
    assert steps[-1] == len(saves)


def unfinished_saves(step):
    """The Trainer's folder before each of its writes, and half-way through each."""
    written = {}
    for name, data in trainer_checkpoint(step).items():
        yield dict(written)
        yield {**written, name: data[: len(data) // 2]}
        written[name] = data


def let_tender_look(tender, job, tick):
    """Saves are examined in order, so once this one is stored, all before it have been.

    A best model comes only sometimes, so it does not wait for the rest of a save.
    """
    job.write({"best.pt": jobs.plain_checkpoint(tick)})
    jobs.wait_for_step(tender, tick, f"{RUN}/best")


def test_a_save_is_not_committed_before_its_last_write(tender):
    with running(tender) as job:
        job.save(10)
        jobs.wait_for_step(tender, 10)
        for tick, files in enumerate(unfinished_saves(20)):
            job.write(files, "checkpoint-20")
            let_tender_look(tender, job, tick)
            assert stored_steps(tender) == [10], list(files)
        job.save(20)
        job.end()
    assert_whole(tender, [10, 20])


@pytest.mark.parametrize("earlier", [[10], []], ids=["a later save", "the first save"])
def test_a_job_killed_after_any_write_stores_nothing_of_that_save(tender, earlier):
    for cut, files in enumerate(unfinished_saves(20)):
        name, out = f"cut-{cut}", f"out-{cut}"
        with running(tender, name=name, out=out) as job:
            job.write({"log.txt": b"training"})
            for step in earlier:
                job.save(step)
            job.write(files, "checkpoint-20")
            said = job.die()
        assert stored_steps(tender, name) == earlier, list(files)
        assert "checkpoint-20" in said
        output = {"log.txt": b"training"}
        # Whole weights alone may be another script's export, so they are kept.
        if "no known layout" in said:
            assert not earlier and files["model.safetensors"] and "training_args.bin" not in files
            output |= {f"checkpoint-20/{path}": content for path, content in files.items()}
        assert holds(fetch(tender, f"{name}/output"), output), list(files)
        tender(*jobs.run(name=name, out=out), "test", "!", "-e", f"{out}/checkpoint-20")


def test_a_checkpoint_waits_for_a_file_that_is_still_open_for_writing(tender):
    need(os.path.exists("/proc/self/fd"), "/proc")
    with running(tender) as job:
        job.save(10)
        jobs.wait_for_step(tender, 10)
        job.do("os.mkdir('checkpoint-20')", "extra = open('checkpoint-20/extra', 'wb', 0)")
        job.save(20)
        for tick in range(3):
            job.do("extra.write(b'.')")
            let_tender_look(tender, job, tick)
        assert stored_steps(tender) == [10]
        job.do("extra.close()")
        job.end()
    assert stored_steps(tender) == [10, 20]
    assert holds(fetch(tender, RUN), {**trainer_checkpoint(20), "extra": b"..."})


def test_what_is_left_of_a_stored_checkpoint_in_mid_delete_is_not_committed(tender):
    with running(tender) as job:
        job.save(10)
        jobs.wait_for_step(tender, 10)
        for tick, name in enumerate(["config.json", "optimizer.pt", "rng_state.pth"]):
            job.do(f"os.remove('checkpoint-10/{name}')")
            let_tender_look(tender, job, tick)
        job.die()
    assert_whole(tender, [10])


def test_a_checkpoint_first_seen_in_mid_delete_is_not_committed(tender):
    with running(tender) as job:
        with job.unwatched():
            job.save(10)
            job.save(20)
            job.do("time.sleep(0.05)", "os.remove('checkpoint-10/config.json')")
        job.die()
    assert_whole(tender, [20])


def test_a_folder_written_over_unseen_is_not_stored_with_files_of_two_saves(tender):
    def files(step):
        return {"model.pt": jobs.torch_file({}, step), "optimizer.pt": jobs.plain_checkpoint(step)}

    with running(tender) as job:
        job.write(files(1), "checkpoint-0")
        wait_until(lambda: stored(tender), "the first save")
        with job.unwatched():
            job.write(files(2), "checkpoint-0")
            job.write({"model.pt": files(3)["model.pt"]}, "checkpoint-0")
            time.sleep(jobs.AWAY_SECONDS)
        job.die()
    assert len(stored(tender)) == 1 and holds(fetch(tender, RUN), files(1))


def with_a_sampler(step):
    """Nothing in the sampler's file shows where it ends."""
    return {"model.pt": jobs.plain_checkpoint(step), "sampler.state": b"at %d" % step}


def test_a_file_that_the_job_is_still_emptying_is_not_stored_empty(tender):
    with running(tender) as job:
        job.write(with_a_sampler(1), "checkpoint-0")
        wait_until(lambda: stored(tender), "the first save")
        with job.unwatched():
            job.write({"model.pt": jobs.plain_checkpoint(2)}, "checkpoint-0")
            job.begin_emptying(["sampler.state"], "checkpoint-0")
        time.sleep(jobs.AWAY_SECONDS + jobs.LOOK_SECONDS)
        job.write({"sampler.state": b"at 2"}, "checkpoint-0")
        job.end()
    versions = [fetch(tender, version["ref"]) for version in stored(tender)]
    assert [(folder / "sampler.state").read_bytes() for folder in versions] == [b"at 1", b"at 2"]


@pytest.mark.parametrize("folder", ["checkpoint-1", "checkpoint-2"], ids=["in place", "new"])
def test_a_job_that_dies_before_it_fills_a_file_resumes_from_the_save_before(tender, folder):
    with running(tender) as job:
        job.write(with_a_sampler(1), "checkpoint-1")
        wait_until(lambda: stored(tender), "the first save")
        job.write({"model.pt": jobs.plain_checkpoint(2)}, folder)
        job.do(f"sampler = open('{folder}/sampler.state', 'w')")
        time.sleep(jobs.PATIENCE_SECONDS)
        # As an exception does, on its way out.
        job.do("sampler.close()")
        time.sleep(jobs.LOOK_SECONDS)
        assert f"skipped {folder}: its sampler.state is empty" in job.die()
    with running(tender) as job:
        job.end()
    assert [path.name for path in (tender.folder / "out").iterdir()] == ["checkpoint-1"]
    assert holds(tender.folder / "out/checkpoint-1", with_a_sampler(1))
    assert len(stored(tender)) == 1


def test_a_file_that_a_save_leaves_empty_is_stored_so_while_the_job_goes_on(tender):
    second = {**with_a_sampler(2), "sampler.state": b""}
    with running(tender) as job:
        job.write(with_a_sampler(1), "checkpoint-0")
        wait_until(lambda: stored(tender), "the first save")
        job.write(second, "checkpoint-0")
        wait_until(lambda: len(stored(tender)) == 2, "the second save")
        job.die()
    assert holds(fetch(tender, RUN), second)


def test_weights_that_a_callback_saves_again_are_stored(tender):
    again = {"model.safetensors": jobs.safetensors_file("again")}
    with running(tender) as job:
        with job.unwatched():
            job.save(10)
            job.do("time.sleep(0.05)")
            job.write(again, "checkpoint-10")
        job.end()
    assert holds(fetch(tender, RUN), {**trainer_checkpoint(10), **again})


def test_saves_into_new_folders_keep_their_order(tender):
    with running(tender) as job:
        for epoch in range(1, 21):
            job.write({"ckpt.pt": jobs.plain_checkpoint(epoch)}, f"epoch_{epoch}")
            job.do("time.sleep(0.02)")
        job.end()
    assert stored_steps(tender) == list(range(1, 21))


def test_a_second_series_is_stored_and_restored_under_its_own_name(tender):
    ema = {"weights_10.pt": jobs.torch_file({"w": 0}, "ema")}
    with running(tender) as job:
        job.save(10)
        jobs.wait_for_step(tender, 10)
        job.write(ema, "ema")
        job.end()
    assert_whole(tender, [10])
    [version] = stored(tender, f"{RUN}/ema-weights")
    assert (version["step"], version["resumable"]) == (10, False)
    jobs.lose_machine(tender)
    jobs.train(tender)
    assert holds(tender.folder / "out/ema", ema)


@pytest.fixture
def other_disk(tmp_path):
    memory = Path("/dev/shm")
    if not memory.is_dir() or memory.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system at /dev/shm")
    with tempfile.TemporaryDirectory(dir=memory) as folder:
        yield Path(folder)


def test_a_checkpoint_is_held_when_the_spool_is_on_another_file_system(remote, link, other_disk):
    with running(remote, out=other_disk / "out") as job:
        link.flowing.clear()
        job.save(10)
        assert link.has_stalled.wait(60)
        assert (other_disk / "out/checkpoint-10/model.safetensors").stat().st_nlink == 2
        job.delete(10)
        link.flowing.set()
        job.end()
    assert_whole(remote, [10])
    assert [path.name for path in other_disk.rglob("*")] == ["out"]


def test_with_the_pool_down_the_job_goes_on_and_flush_stores_what_waited(remote, link):
    with running(remote) as job:
        link.is_cut = True
        job.save(10)
        jobs.wait_for_spool(remote, "checkpoint-10")
        job.save(20)
        job.delete(10)
        job.write({"log.txt": b"finished"})
        assert "tender flush" in job.end(jobs.NOT_STORED)
    remote("flush", status=1)

    link.is_cut = False
    [status] = remote.json("status")
    assert status["waiting"] == ["checkpoint-10", "checkpoint-20"]
    assert "2 checkpoints" in remote("status").stdout
    remote("flush")
    assert_whole(remote, [10, 20])
    assert holds(fetch(remote, f"{RUN}/output"), {"log.txt": b"finished"})
    [status] = remote.json("status")
    assert (status["state"], status["step"], status["waiting"]) == ("succeeded", 20, [])
    assert "nothing is waiting" in remote("flush").stdout


def test_storing_goes_on_when_the_pool_comes_back(remote, link):
    with running(remote) as job:
        link.is_cut = True
        job.save(10)
        wait_until(lambda: "keeps trying" in job.said(), "the store to fail")
        link.is_cut = False
        jobs.wait_for_step(remote, 10)
        job.end()
    assert_whole(remote, [10])


def test_a_full_spool_skips_and_names_only_what_the_job_has_deleted(remote, link):
    with running(remote, "--spool-cap", "1kB") as job:
        link.flowing.clear()
        job.save(10)
        assert link.has_stalled.wait(60)
        for step in (20, 30):
            job.save(step)
            wait_until(partial(jobs.is_in_spool, remote, f"checkpoint-{step}"), "the capture")
        job.delete(20)
        job.save(40)
        job.wait_until_said("skipped checkpoint-20")
        link.flowing.set()
        said = job.end()
    assert "never stored: checkpoint-20\n" in said
    assert_whole(remote, [10, 30, 40])


def test_flush_stores_what_tender_held_when_it_was_killed(remote, link):
    with running(remote) as job:
        link.is_cut = True
        job.save(10)
        jobs.wait_for_spool(remote, "checkpoint-10")
        job.process.kill()
        job.delete(10)
        job.end(status=None)
        job.wait_until_gone()
    link.is_cut = False
    assert remote.json("status")[0]["state"] == "unflushed"
    remote("flush")
    assert_whole(remote, [10])


def test_flush_stores_what_the_job_saved_after_tender_was_killed(tender):
    with running(tender) as job:
        job.save(10)
        jobs.wait_for_step(tender, 10)
        job.process.kill()
        job.process.wait()
        job.save(20)
        job.end(status=None)
        job.wait_until_gone()
    tender("flush")
    assert_whole(tender, [10, 20])
