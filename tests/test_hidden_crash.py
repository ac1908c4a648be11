"""A shell may exit with 0 though its trainer has crashed, as in `python train.py | tee log`."""

import json
import os
import signal
import sys
from functools import partial

import pytest
from support import jobs
from support.cluster import end, started
from support.jobs import (
    RUN,
    fetch,
    on_a_new_machine,
    plain_checkpoint,
    running,
)
from support.shapes import (
    SHAPES,
    assert_resumes_from,
    files_side_by_side,
    pickles,
    put,
    save_each,
    unknown_format,
)
from support.trees import noise

PIPELINE = ["sh", "-c", '"$@" | cat', "sh", sys.executable]


def crash_after(tender, saves, launcher=PIPELINE, crash="os.kill(os.getpid(), 9)"):
    with running(tender, "--keep", "last=1", launcher=launcher) as job:
        save_each(job, saves[:-1])
        put(job, saves[-1])
        print(json.dumps(crash), file=job.process.stdin, flush=True)
        return job.end(0)


def assert_goes_on_from(tender, whole, torn):
    tender(*jobs.run("--again"), "false", status=1)
    assert_resumes_from(jobs.read(tender.folder / "out"), whole, torn)
    assert_resumes_from(on_a_new_machine(tender)[0], whole, torn)


@pytest.mark.parametrize("shape", SHAPES)
def test_half_a_save_does_not_replace_the_whole_one(tender, shape):
    third = list(shape(3).items())
    torn = dict(third[: len(third) // 2])
    crash_after(tender, [shape(1), shape(2), torn])
    assert_goes_on_from(tender, shape(2), torn)


def one_pickle(step):
    return {"agent.pkl": pickles(step)["agent.pkl"]}


@pytest.mark.parametrize("shape", [files_side_by_side, pickles, one_pickle, unknown_format])
def test_half_a_last_file_does_not_replace_the_whole_one(tender, shape):
    torn = shape(3)
    last = list(torn)[-1]
    torn[last] = torn[last][:3001]
    crash_after(tender, [shape(1), shape(2), torn])
    assert_goes_on_from(tender, shape(2), torn)


SHRINKING = [{f"ckpt_{step}.msgpack": noise(20_000 // (step // 3 + 1), step)} for step in (1, 2, 3)]
# The probe is not in a Python that is started with -S, which so stands for any other program.
NOT_PYTHON = [*PIPELINE, "-S"]


@pytest.mark.parametrize("crash", ["raise MemoryError", "sys.exit(3)", "exit(3)"])
def test_the_last_whole_save_stands_however_the_trainer_ended(tender, crash):
    saves = SHRINKING
    said = crash_after(tender, saves, crash=crash)
    assert "ckpt_3.msgpack looks cut short" in said
    assert jobs.read(fetch(tender, RUN)) == saves[1]
    assert "incomplete" in tender("get", RUN, "got").stderr
    assert jobs.read(fetch(tender, f"{RUN}@step=3")) == saves[2]


def test_a_file_that_stops_before_its_end_shows_a_crash_with_no_probe(tender):
    saves = [{"ckpt.pt": plain_checkpoint(step)} for step in (1, 2, 3)]
    saves[2] = {"ckpt.pt": saves[2]["ckpt.pt"][:-100]}
    crash_after(tender, saves, NOT_PYTHON)
    assert jobs.read(fetch(tender, RUN)) == saves[1]


AFTER_PYTHON = ["sh", "-c", '"$1" -c "1 / 0" 2>&-; "$1" -c pass; "$@"', "sh", sys.executable, "-S"]


@pytest.mark.parametrize("launcher", [NOT_PYTHON, AFTER_PYTHON], ids=["alone", "after Python"])
@pytest.mark.parametrize(
    "saves",
    [
        SHRINKING,
        [{"checkpoint.bin": files.popitem()[1]} for files in map(dict, SHRINKING)],
        [{"agent.dat": files.popitem()[1]} for files in map(dict, SHRINKING)],
        [files_side_by_side(1), files_side_by_side(2), {"model.pt": plain_checkpoint(3)}],
    ],
    ids=["numbered", "in place", "no telling name", "lacks a file"],
)
def test_a_smaller_last_save_is_the_result_when_nothing_shows_a_crash(tender, saves, launcher):
    assert "unlike those before it" in crash_after(tender, saves, launcher, "sys.exit()")
    assert jobs.read(fetch(tender, RUN)).items() >= saves[2].items()
    assert "less than the saves before" in tender("get", RUN, "got").stderr
    assert_goes_on_from(tender, saves[1], saves[2])


def test_a_script_is_known_for_a_shell_by_its_first_line(tender):
    script = tender.folder / "launch"
    script.write_text('#!/usr/bin/env bash\n"$@"\necho finished >&2\n')
    script.chmod(0o755)
    saves = [files_side_by_side(1), files_side_by_side(2), {"model.pt": plain_checkpoint(3)}]
    assert "may have crashed" in crash_after(tender, saves, [script, sys.executable])


HELPED = """
"$1" -c 'import no_such_module' 2>&-
"$1" -c 'import time; time.sleep(600)' &
"$@"
kill -9 $!
"""


@pytest.mark.parametrize(
    ("launcher", "ending"),
    [
        (PIPELINE, "sys.exit()"),
        (PIPELINE, "os._exit(0)"),
        (["sh", "-c", HELPED, "sh", sys.executable], "sys.exit(0)"),
        ([sys.executable, "-S"], "sys.exit()"),
    ],
)
def test_a_final_model_without_its_optimizer_is_the_result_of_a_job_that_ended_well(
    tender, launcher, ending
):
    final = {"model.pt": files_side_by_side(3)["model.pt"]}
    saves = [files_side_by_side(1), files_side_by_side(2), final]
    assert "crashed" not in crash_after(tender, saves, launcher, ending)
    assert jobs.read(fetch(tender, RUN)) == final


def test_an_export_that_follows_a_crash_does_not_vouch_for_the_trainer(tender):
    export = """"$@"; "$1" -c 'open("out/exported.bin", "wb").write(bytes(9000))'"""
    saves = [files_side_by_side(1), files_side_by_side(2), {"model.pt": plain_checkpoint(3)}]
    crash_after(tender, saves, ["sh", "-c", export, "sh", sys.executable])
    assert_goes_on_from(tender, saves[1], saves[2])


def test_the_probes_stand_in_for_exit_can_be_used_as_the_real_one_is(tender):
    code = """
import os, pickle, sys
assert pickle.loads(pickle.dumps([sys.exit, os._exit])) == [sys.exit, os._exit]
class Trainer:
    stop = sys.exit
Trainer().stop(7)
"""
    tender(*jobs.run(), "sh", "-c", '"$@"', "sh", *jobs.python(code), status=7)


STEP = "import torch; torch.optim.SGD([torch.ones(1)]).step()"


@pytest.mark.parametrize(
    ("code", "state"),
    [
        (f"{STEP}; import os; os.kill(os.getpid(), 9)", "failed"),
        (f"{STEP}\ntry: torch.save(1, 'no/folder')\nexcept: raise SystemExit('full')", "failed"),
        (STEP, "succeeded"),
        (f"{STEP}; import os; os.execlp('true', 'true')", "succeeded"),
        (f"try: exit(2)\nexcept SystemExit: {STEP}", "succeeded"),
        (f"import subprocess as s, sys; s.Popen([sys.executable, '-c', {STEP!r}])", "succeeded"),
        (f"import os, sys; os.execl(sys.executable, sys.executable, '-c', {STEP!r})", "succeeded"),
    ],
    ids=[
        "killed",
        "gave up in a save",
        "finished",
        "hands over",
        "caught an exit",
        "outlives its launcher",
        "replaced by exec",
    ],
)
def test_a_trainer_that_the_probe_saw_die_has_not_finished_its_run(tender, code, state):
    jobs.need_modules("torch")
    tender(*jobs.run(), *PIPELINE, "-c", code)
    assert tender.json("status", RUN)[0]["state"] == state
    tender(*jobs.run(), "true", status=0 if state == "failed" else jobs.NOT_STARTED)


@pytest.mark.parametrize(
    ("script", "state"),
    [
        ('"$1" -c "$2"; "$1" -c "$2; 1 / 0" || true', "succeeded"),
        ('"$1" -c "$2; 1 / 0" | "$1" -c "import sys; sys.stdin.read()"', "failed"),
    ],
    ids=["an optional step fails", "a filter ends well"],
)
def test_only_the_trainers_ending_counts(tender, script, state):
    jobs.need_modules("torch")
    tender(*jobs.run(), "sh", "-c", script, "sh", sys.executable, STEP)
    assert tender.json("status", RUN)[0]["state"] == state


def test_nodes_with_their_own_disks_go_back_to_the_last_whole_save(cluster):
    jobs.need_modules("torch")
    start = partial(cluster.start, command=[*PIPELINE, "-c", f"{STEP}\n{jobs.PUPPET}"])
    nodes = started([start(name, "--node", f"{at}/2") for at, name in enumerate("ab")])
    torn = {"model.pt": files_side_by_side(3)["model.pt"]}
    save_each(nodes[0], [files_side_by_side(1), files_side_by_side(2), torn])
    for node in nodes:
        os.kill(node.pid, signal.SIGKILL)
    end(nodes)
    nodes = cluster.launch("cd")
    assert all(jobs.read(node.out) == files_side_by_side(2) for node in nodes)
    end(nodes)
