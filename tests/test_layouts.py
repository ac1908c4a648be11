"""Layouts that users describe, and what is recorded and restored with a checkpoint."""

import json
import os
import signal
import time

import pytest
from support import jobs
from support.jobs import RUN, fetch, holds, running, stored, stored_steps, torch_file
from support.trees import noise, write

FOLDERS = """
[[layout]]
pattern = "saves/state-{step}"
marker = "DONE"
weights = "model-*.msgpack"
name = "ours"
"""
FILES = """
[[layout]]
pattern = "agent-{step}.msgpack"
marker = "{name}.done"
"""
UNMARKED = """
[[layout]]
pattern = "round{step}"
weights = ["actor.*", "critic"]
"""


def describe(tender, text):
    (tender.folder / "tender.toml").write_text(text)


def state(step):
    return {
        "model-0.msgpack": noise(4096, step),
        "adam.msgpack": noise(4096, step + 1),
        "DONE": b"",
    }


def column(tender, *keys):
    return [tuple(version[key] for key in keys) for version in stored(tender)]


def launch_again(tender):
    """Returns the output folder as the job finds it."""
    tender(*jobs.run("--again"), "false", status=1)
    return tender.folder / "out"


def launch_on_a_new_machine(tender):
    jobs.lose_machine(tender)
    return launch_again(tender)


def test_a_described_folder_is_whole_only_with_its_marker(tender):
    describe(tender, FOLDERS)
    with running(tender) as job:
        job.write(state(10), "saves/state-10")
        job.write(state(20), "saves/state-20")
        job.do("os.mkdir('saves/state-30')")
        job.write({k: v for k, v in state(30).items() if k != "DONE"}, "saves/state-30")
        assert "saves/state-30" in job.die()
    assert column(tender, "step", "layout", "resumable") == [(10, "ours", True), (20, "ours", True)]
    assert sorted(os.listdir(launch_again(tender) / "saves")) == ["state-10", "state-20"]
    out = launch_on_a_new_machine(tender)
    assert os.listdir(out / "saves") == ["state-20"]
    assert holds(out / "saves/state-20", state(20))


@pytest.mark.parametrize(("is_rotating", "steps"), [(False, [10, 20]), (True, [20])])
def test_a_last_rename_is_not_taken_for_a_rotation_that_a_kill_stopped(tender, is_rotating, steps):
    describe(tender, FOLDERS)
    with running(tender) as job:
        with job.unwatched():
            for step in (10, 20):
                folder = f"saves/state-{step}"
                job.write(state(step), folder)
                job.do(f"os.rename('{folder}/DONE', '{folder}/.tmp')")
                time.sleep(0.02)
                job.do(f"os.rename('{folder}/.tmp', '{folder}/DONE')")
                time.sleep(0.02)
            job.write({"model-0.msgpack": noise(4096)}, "saves/state-30")
            time.sleep(0.02)
            if is_rotating:
                job.do("os.remove('saves/state-10/adam.msgpack')")
            os.kill(job.pid, signal.SIGKILL)
            job.wait_until_gone()
        job.end(128 + signal.SIGKILL)
    assert stored_steps(tender) == steps


@pytest.mark.parametrize(
    ("late", "steps"), [("adam.msgpack", []), ("eval.log", [10])], ids=["state", "a log"]
)
def test_only_logs_may_be_newer_than_a_marker(tender, late, steps):
    describe(tender, FOLDERS)
    with running(tender) as job:
        with job.unwatched():
            job.write(state(10), "saves/state-10")
            job.write({late: b"late"}, "saves/state-10")
            job.do("written = os.stat('saves/state-10/DONE').st_mtime_ns")
            job.do(f"os.utime('saves/state-10/{late}', ns=(written + 1, written + 1))")
        job.end()
    assert stored_steps(tender) == steps


def test_a_described_folder_needs_weights_and_is_resumable_with_more(tender):
    describe(tender, FOLDERS)
    with running(tender) as job:
        job.write({"model-0.msgpack": b"weights", "log.csv": b"1", "DONE": b""}, "saves/state-10")
        job.write({"adam.msgpack": b"moments", "DONE": b""}, "saves/state-20")
        job.end()
    assert column(tender, "step", "resumable") == [(10, False)]


def test_a_json_marker_must_parse(tender):
    describe(tender, FOLDERS.replace("DONE", "meta.json"))
    with running(tender) as job:
        job.write({"model-0.msgpack": b"10", "meta.json": b'{"loss": NaN}'}, "saves/state-10")
        job.write({"model-0.msgpack": b"20", "meta.json": b'{"loss": '}, "saves/state-20")
        job.end()
    assert stored_steps(tender) == [10]


def test_a_described_file_comes_back_with_the_marker_beside_it(tender):
    describe(tender, FILES)
    whole = {"agent-0010.msgpack": noise(4096), "agent-0010.msgpack.done": b"ok\n"}
    with running(tender) as job:
        job.write(whole)
        job.write({"agent-0020.msgpack": noise(100)})
        job.die()
    assert column(tender, "step", "layout") == [(10, "agent-{step}.msgpack")]
    assert holds(launch_again(tender), whole)
    assert holds(launch_on_a_new_machine(tender), whole)


def test_without_a_marker_a_save_must_have_the_tensor_files_of_the_one_before(tender):
    describe(tender, UNMARKED)
    files = {name: jobs.safetensors_file(name) for name in ("actor.safetensors", "v.safetensors")}
    with running(tender) as job:
        with job.unwatched():
            job.write(files, "ppo/round1")
        jobs.wait_for_step(tender, 1)
        job.write({"actor.safetensors": jobs.safetensors_file(2)}, "ppo/round2")
        assert "v.safetensors" in job.die()
    assert column(tender, "step", "resumable") == [(1, True)]
    assert os.listdir(launch_again(tender) / "ppo") == ["round1"]
    assert holds(launch_on_a_new_machine(tender) / "ppo/round1", files)


def test_a_described_layout_comes_before_a_built_in_one(tender):
    describe(tender, '[[layout]]\npattern = "checkpoint-{step}"\nmarker = "DONE"\nname = "ours"')
    with running(tender) as job:
        job.write({**jobs.trainer_checkpoint(10), "DONE": b""}, "checkpoint-10")
        job.save(20)
        job.end()
    assert column(tender, "step", "layout") == [(10, "ours")]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ('pattern = ""', "inside --out"),
        ('pattern = "/data/state-{step}"', "inside --out"),
        ('pattern = "../state-{step}"', "inside --out"),
        ("pattern = 'saves\\state-{step}'", "`/` between"),
        (f'pattern = "{"s" * 1025}"', "1024 bytes"),
        ('pattern = "state-[0-9"', "is not a pattern"),
        ('pattern = "state-{epoch}"', "{epoch}"),
        ('marker = "DONE"', "pattern"),
        ('pattern = "state-*"\nmarkers = "DONE"', "markers"),
        ('pattern = "state-*"\nweights = 3', "a list of them"),
    ],
    ids=lambda value: value[:32],
)
def test_a_wrong_description_is_explained_and_the_job_is_not_started(tender, lines, words):
    describe(tender, f"[[layout]]\n{lines}\n")
    done = tender(*jobs.run(), "touch", "started", status=None)
    assert done.returncode != 0
    assert "tender.toml" in done.stderr and words in done.stderr
    assert not (tender.folder / "started").exists()


def test_a_twin_is_restored_alone_once_the_checkpoint_that_it_copied_has_a_successor(tender):
    first, second = jobs.plain_checkpoint(10), jobs.plain_checkpoint(20)
    with running(tender) as job:
        job.write({"ckpt_10.pt": first, "best.pt": first, "ckpt_20.pt": second})
        job.end()
    versions = [row for name in tender.json("ls") for row in stored(tender, name["name"])]
    paths = [sorted([row["path"], *row["twins"]]) for row in versions if row.get("path")]
    assert sorted(paths) == [["best.pt", "ckpt_10.pt"], ["ckpt_20.pt"]]
    assert holds(launch_on_a_new_machine(tender), {"best.pt": first, "ckpt_20.pt": second})


def test_metrics_come_from_the_name_and_the_floats_in_the_dictionary(tender):
    saved = {"global_step": 70, "accuracy": 0.75, "grad": float("nan"), "config": {"lr": 0.1}}
    with running(tender) as job:
        job.write({"val_loss=0.41-step=70.ckpt": torch_file(saved, 0)})
        job.end()
    assert column(tender, "step", "metrics") == [(70, {"accuracy": 0.75, "val_loss": 0.41})]


def test_the_trainers_metrics_are_the_last_that_it_logged(tender):
    history = [{"loss": 2.5, "step": 5}, {"loss": 1.5, "step": 10}, {"eval_loss": 1.75, "step": 10}]
    progress = json.dumps({"global_step": 10, "log_history": history}).encode()
    with running(tender) as job:
        job.write({**jobs.trainer_checkpoint(10), "trainer_state.json": progress}, "checkpoint-10")
        job.end()
    assert column(tender, "metrics") == [({"loss": 1.5, "eval_loss": 1.75},)]


def test_a_run_resumes_from_before_a_save_of_weights_only(tender):
    with running(tender) as job:
        job.write({"ckpt_10.pt": jobs.plain_checkpoint(10)})
        job.write({"ckpt_20.pt": torch_file({"step": 20, "model": {}}, 20)})
        job.end()
    assert column(tender, "step", "resumable") == [(10, True), (20, False)]
    assert holds(launch_on_a_new_machine(tender), {"ckpt_10.pt": jobs.plain_checkpoint(10)})


@pytest.mark.parametrize("is_link", [True, False], ids=["a link", "a text file"])
def test_a_scripts_own_pointer_leads_to_the_resume_point(tender, is_link):
    def target(pointer):
        return os.readlink(pointer) if is_link else pointer.read_text().strip()

    def point(job, name):
        link, text = f"os.symlink({name!r}, 'new')", f"pathlib.Path('new').write_text({name!r})"
        job.do(link if is_link else text, "os.rename('new', 'latest')")

    with running(tender) as job:
        for step in (10, 20):
            job.write({f"ckpt_{step}.pt": jobs.plain_checkpoint(step)})
            point(job, f"ckpt_{step}.pt")
        jobs.wait_for_step(tender, 20)
        job.write({"ckpt_30.pt": jobs.plain_checkpoint(30)[:1000]})
        point(job, "ckpt_30.pt")
        job.die()
    assert target(launch_again(tender) / "latest") == "ckpt_20.pt"
    assert target(launch_on_a_new_machine(tender) / "latest") == "ckpt_20.pt"


def test_what_is_not_named_for_a_step_is_stored_as_output_with_a_warning(tender):
    with running(tender) as job:
        job.write({"agent.msgpack": noise(4096)}, "agents")
        said = job.end()
    assert "stored as output" in said and "tender.toml" in said
    assert stored(tender) == []
    for ref in (f"{RUN}/output", RUN):
        assert holds(fetch(tender, ref), {"agents/agent.msgpack": noise(4096)})


def test_a_folder_named_for_a_step_is_a_checkpoint_whatever_is_in_it(tender):
    with running(tender) as job:
        job.write({"agent.msgpack": noise(4096)}, "checkpoint-10")
        job.end()
    assert column(tender, "step", "layout") == [(10, "files")]
    assert holds(launch_on_a_new_machine(tender) / "checkpoint-10", {"agent.msgpack": noise(4096)})


def test_put_recognises_a_whole_checkpoint(tender):
    describe(tender, FOLDERS.replace("saves/", ""))
    torn = {**jobs.trainer_checkpoint(30), "optimizer.pt": b"PK\x03\x04"}
    folders = {
        "checkpoint-10": (jobs.trainer_checkpoint(10), ("checkpoint", 10, "hf-trainer", True)),
        "state-20": (state(20), ("checkpoint", 20, "ours", True)),
        "checkpoint-30": (torn, ("dataset", None, None, False)),
    }
    for name, (files, expected) in folders.items():
        write(tender.folder / name, files)
        tender("put", name, name)
        [version] = stored(tender, name)
        assert tuple(map(version.get, ("kind", "step", "layout", "resumable"))) == expected
        assert holds(fetch(tender, name), files)
