"""What a job leaves on its disk reaches the pool, whatever is short, busy or in the way."""

import contextlib
import os
import shlex
import signal
import sqlite3
import time

from support import jobs
from support.jobs import RUN, fetch, plain_checkpoint, running, stored, stored_steps, torch_file
from support.namespaces import OWN_MOUNTS, inside
from support.servers import wait_until
from support.trees import write

OUTPUT = f"{RUN}/output"


def test_hundreds_of_numbered_results_are_all_stored(tender):
    results = {f"features_{n}.pt": torch_file({"rows": n}, n, size=64) for n in range(300)}
    with running(tender) as job:
        job.write(results)
        job.die()
    assert jobs.on_a_new_machine(tender)[0] == results


def test_a_checkpoint_with_no_room_for_a_copy_is_stored_from_where_it_lies(tender):
    content = torch_file({"step": 1, "optimizer": {"param_groups": []}}, 1, size=10 << 20)
    write(tender.folder, {"source": content})
    small = inside(tender, OWN_MOUNTS, "mkdir disk && mount -t tmpfs -o size=24m tmpfs disk")
    small(*jobs.run(out="disk/out"), "sh", "-c", "cp source disk/out/ckpt.pt; sleep 1")
    assert jobs.holds(fetch(tender, RUN), {"ckpt.pt": content})


def test_a_checkpoint_with_more_files_than_may_be_open_is_stored(tender):
    files = jobs.trainer_checkpoint(10)
    closing = {name: files.pop(name) for name in ("rng_state.pth", "trainer_state.json")}
    files |= {f"rng_state_{rank}.pth": closing["rng_state.pth"] for rank in range(300)}
    write(tender.folder / "source", files)
    state = closing["trainer_state.json"]
    save = f"cp -r source out/checkpoint-10; printf %s {shlex.quote(state.decode())} >$0"
    tight = inside(tender, OWN_MOUNTS, "mkdir out && mount -t tmpfs tmpfs out && ulimit -n 128")
    tight(*jobs.run(), "sh", "-c", save, "out/checkpoint-10/trainer_state.json")
    assert jobs.holds(fetch(tender, RUN), files | {"trainer_state.json": state})


def test_after_a_signal_the_newest_save_takes_the_link_from_an_older_upload(remote, link):
    with running(remote) as job:
        link.flowing.clear()
        job.write({"ckpt_10.pt": torch_file({"step": 10}, 10, size=1 << 20)})
        assert link.has_stalled.wait(60)
        for step in (20, 30):
            job.write({f"ckpt_{step}.pt": torch_file({"step": step}, step, size=1 << 20)})
            time.sleep(1.5)
        job.process.send_signal(signal.SIGTERM)
        job.wait_until_gone()
        time.sleep(1)
        link.flowing.set()
        said = job.end(None)
    assert said.index("(step 30") < said.index("(step 20")
    assert sorted(stored_steps(remote)) == [10, 20, 30]


def test_a_link_to_the_folder_that_the_job_saves_into_is_followed(tender):
    for folder in ("out", "scratch"):
        (tender.folder / folder).mkdir()
    (tender.folder / "out/checkpoints").symlink_to(tender.folder / "scratch")
    with running(tender) as job:
        for step in (1, 2):
            job.write({f"ckpt_{step}.pt": plain_checkpoint(step)}, "checkpoints")
            jobs.wait_for_step(tender, step)
        job.die()
    for file in (tender.folder / "scratch").iterdir():
        file.unlink()
    jobs.on_a_new_machine(tender)
    assert (tender.folder / "out/checkpoints/ckpt_2.pt").read_bytes() == plain_checkpoint(2)


def test_output_is_restored_around_the_files_that_a_launch_script_put_there(tender):
    with running(tender) as job:
        job.write({"best.onnx": b"model", "config.yaml": b"lr: 1"})
        job.die()
    jobs.lose_machine(tender)
    write(tender.folder / "out", {"config.yaml": "lr: 2"})
    tender(*jobs.run(), "true")
    both = {"best.onnx": b"model", "config.yaml": b"lr: 2"}
    assert jobs.holds(tender.folder / "out", both)
    assert jobs.holds(fetch(tender, OUTPUT), both)


LOGGER = """
import os, sqlite3, time
database = sqlite3.connect("out/mlflow.db")
database.execute("pragma journal_mode = " + os.environ["MODE"])
database.execute("create table metrics(value)")
while True:
    database.executemany("insert into metrics values (?)", [(os.urandom(300),)] * 100)
    database.commit()
    time.sleep(0.01)
"""


def test_a_live_database_is_copied_between_two_transactions(tender):
    for mode in ("delete", "wal"):
        command = [*jobs.run("--output-every", "1s", name=mode), *jobs.python(LOGGER)]
        with jobs.process_group(tender, *command, variables={"MODE": mode}):
            wait_until(lambda: len(stored(tender, f"{mode}/output")) >= 2, "two snapshots")  # noqa: B023
        copy = fetch(tender, f"{mode}/output") / "mlflow.db"
        with contextlib.closing(sqlite3.connect(copy)) as database:
            assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
            [[rows]] = database.execute("select count(*) from metrics")
        assert rows > 0
        assert rows % 100 == 0
        jobs.lose_machine(tender)


def test_a_busy_file_keeps_its_last_good_copy_in_a_snapshot(tender):
    def newest():
        return jobs.read(fetch(tender, OUTPUT)) if stored(tender, OUTPUT) else {}

    with running(tender, "--output-every", "1s") as job:
        job.write({"scores.json": b'{"accuracy": 0.5}'})
        wait_until(lambda: "scores.json" in newest(), "a snapshot")
        job.do("busy = open('scores.json', 'wb', 0)", "busy.write(b'{\"accur')")
        job.write({"train.log": b"step 2\n"})
        wait_until(lambda: "train.log" in newest(), "another snapshot")
        assert newest()["scores.json"] == b'{"accuracy": 0.5}'


def test_a_save_outside_the_output_folder_is_named_with_the_flag_to_use(tender):
    jobs.need_modules("torch")
    os.mkdir(tender.folder / "runs")
    saving = "import torch; torch.save({'step': 1, 'w': torch.ones(9)}, 'runs/ckpt.pt')"
    said = tender(*jobs.run(), *jobs.python(saving)).stderr
    assert "runs/ckpt.pt" in said
    assert "--out" in said
