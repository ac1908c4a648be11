"""The job runs as it would without Tender, and the rest of its output is stored as RUN/output."""

import fcntl
import os
import pty
import select
import signal
import subprocess
import termios
from contextlib import suppress
from pathlib import Path

import pytest
from support import jobs
from support.command import Tender, need, need_program
from support.jobs import RUN, fetch, holds, python, run, running
from support.servers import wait_until
from support.trees import noise, write


def test_stdin_and_stdout_are_the_jobs_alone(tender):
    data = noise(1 << 20)
    done = tender(*run(), "sh", "-c", "cat; echo complaint >&2", input=data, text=False)
    assert done.stdout == data
    assert b"\ncomplaint\n" in done.stderr
    assert b"Bill for" in done.stderr


def test_a_job_that_saves_elsewhere_is_told_so(tender):
    assert "wrote nothing to --out" in tender(*run(), "touch", "model.pt").stderr
    assert "wrote nothing" not in tender(*run(name="other"), "touch", "out/log").stderr


def test_a_run_and_a_dataset_do_not_take_each_others_names(tender, tmp_path):
    data = write(tmp_path / "data", {"rows": "text"})
    tender("put", data, "rows")
    refused = tender(*run(name="rows"), "touch", "started", status=69)
    assert "rows is the name of a dataset" in refused.stderr
    assert not (tmp_path / "started").exists()
    jobs.train(tender, 10)
    assert f"{RUN} is a run" in tender("put", data, RUN, status=1).stderr
    assert jobs.stored_steps(tender) == [10]


def test_flush_names_a_run_that_does_not_exist(tender):
    assert "no run named absent" in tender("flush", "absent", status=1).stderr


def test_arguments_reach_the_job_as_they_were_given(tender):
    arguments = ["--json", "--pool", "two words", "", "--", "$HOME", "--help"]
    done = tender(*run(), "printf", "[%s]", *arguments)
    assert done.stdout == "".join(f"[{argument}]" for argument in arguments)


@pytest.mark.parametrize(
    ("script", "status", "state"),
    [("exit 0", 0, "succeeded"), ("exit 3", 3, "failed"), ("kill -KILL $$", 137, "preempted")],
)
def test_the_jobs_exit_status_is_passed_on(tender, script, status, state):
    tender(*run(), "sh", "-c", script, status=status)
    assert tender.json("status", RUN)[0]["state"] == state


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_signal_reaches_the_job_and_its_last_save_is_stored(tender, name):
    with running(tender) as job:
        job.do(
            "import signal",
            f"signal.signal(signal.{name}, lambda *_: pathlib.Path('signalled').touch())",
        )
        job.process.send_signal(signal.Signals[name])
        wait_until((tender.folder / "out/signalled").exists, name)
        job.save(10)
        job.end()
    assert jobs.stored_steps(tender) == [10]


AT_A_TERMINAL = """
import os, signal, sys
caught = []
signal.signal(signal.SIGINT, lambda *_: (caught.append(1), os.write(1, b"interrupted\\n")))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("terminal", [os.isatty(fd) for fd in range(3)], os.tcgetpgrp(0) == os.getpgrp(), flush=True)
print("read", input(), flush=True)
signal.sigwait([signal.SIGUSR1])
print("count", len(caught), flush=True)
"""


def read_until(terminal, text):
    seen = bytearray()

    def has_come():
        while text not in seen and select.select([terminal], [], [], 0)[0]:
            seen.extend(os.read(terminal, 1))
        return text in seen

    wait_until(has_come, text)
    return bytes(seen)


def test_the_job_has_the_terminal_and_gets_ctrl_c_once(tender):
    terminal, device = pty.openpty()
    options = dict.fromkeys(["stdin", "stdout", "stderr"], device)
    options["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    with jobs.process_group(tender, *run(), *python(AT_A_TERMINAL), **options) as process:
        read_until(terminal, b"terminal [True, True, True] True")
        # With Tender paused, a second SIGINT from it could not merge with the keyboard's.
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: jobs.state_of(process.pid) == "T", "Tender to stop")
        os.write(terminal, b"\x03")
        read_until(terminal, b"interrupted")
        process.send_signal(signal.SIGCONT)
        os.write(terminal, b"typed\n")
        read_until(terminal, b"read typed")
        # Tender passes this on after whatever it does about the interrupt.
        process.send_signal(signal.SIGUSR1)
        read_until(terminal, b"count ")
        assert read_until(terminal, b"\n").strip() == b"1"
        read_until(terminal, b"To do:")
        assert process.wait(120) == 0
    os.close(terminal)
    os.close(device)


def test_a_closed_stderr_fails_neither_the_job_nor_the_store(tender):
    write(tender.folder / "out/checkpoint-10", jobs.trainer_checkpoint(10))
    with jobs.process_group(tender, *run(), "true", stderr=subprocess.PIPE) as process:
        process.stderr.close()
        assert process.wait(120) == 0
    assert jobs.stored_steps(tender) == [10]


def test_a_missing_command_is_named_and_does_not_block_the_next_launch(tender):
    done = tender(*run(), "no-such-trainer", status=jobs.NOT_STARTED)
    assert "no-such-trainer could not be started" in done.stderr
    assert "--" in tender(*run(), status=2).stderr
    tender(*run(), "true")


def test_the_output_skips_secrets_and_tools_own_folders_and_names_them(tmp_path):
    project = tmp_path / "project"
    tender = Tender(tmp_path, TENDER_POOL=f"{project}/store", TENDER_CACHE=f"{project}/copies")
    tender("init")
    kept = {"log.txt": b"loss", "plots/loss.svg": b"<svg/>", "environment.md": b"notes"}
    skipped = {
        ".git": ".git/HEAD",
        ".env": ".env",
        "plots/.env.local": "plots/.env.local",
        "py311": "py311/pyvenv.cfg",
        "mamba": "mamba/conda-meta/history",
        "copies": "copies/chunk",
    }
    write(project, {**kept, **dict.fromkeys(skipped.values(), "private")})
    write(project, {"py311/lib/model.pt": jobs.plain_checkpoint(1)})
    said = tender(*run(out="project"), "true").stderr
    assert holds(fetch(tender, f"{RUN}/output"), kept)
    named = said.split(f"{RUN}/output skips ")[1].splitlines()[0]
    assert set(named.split(", ")) == {*skipped, "store"}
    assert jobs.stored(tender) == []


def test_an_output_folder_inside_the_pool_is_refused(tender):
    done = tender(*run(out="pool/out"), "true", status=jobs.NOT_STARTED)
    assert "inside the pool" in done.stderr


def test_a_pool_on_the_outputs_disk_is_warned_of(tender):
    assert "losing this machine loses both" in tender(*run(), "true").stderr


def test_the_job_is_told_its_run_and_attempt(tender):
    for attempt in (1, 2):
        done = tender(*run("--again"), "printenv", "TENDER_RUN", "TENDER_ATTEMPT")
        assert done.stdout.split() == [RUN, str(attempt)]


def test_an_attempt_records_its_owner_commit_and_command(tender):
    def git(*arguments):
        command = ["git", "-c", "user.name=Ada", "-c", "user.email=ada@example.com", *arguments]
        return subprocess.check_output(command, cwd=tender.folder, env=tender.variables, text=True)

    need_program("git")
    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message", "Begin")
    commit = git("rev-parse", "HEAD").strip()
    tender(*run(), "true", "--lr", "0.1", "--hub_token", "private", variables={"USER": "ada"})
    [status] = tender.json("status", RUN)
    assert (status["owner"], status["git_commit"]) == ("ada", commit)
    assert status["command"] == ["true", "--lr", "0.1", "--hub_token", "***"]
    assert commit in tender("status", RUN).stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["--api-key", "hush-1234"],
        ["--password=hush-1234"],
        ["logger.wandb.api_key=hush-1234"],
        ["--data", "s3://ada:hush-1234@bucket/data"],
        ["--config", '{"token": "hush-1234"}'],
        ["HF_TOKEN=hush-1234 python train.py"],
        ["--login", "hush-from-a-variable"],
        ["hf_hushhushhushhushhushhush"],
        ["PGPASSWORD=hush-1234"],
        ["--accesstoken", "hush-1234"],
        ["db.password=two hush-words"],
    ],
    ids=" ".join,
)
def test_no_secret_and_no_variable_reaches_the_pool(tender, arguments):
    variables = {"SERVICE_TOKEN": "hush-from-a-variable", "COLOUR": "hush-not-even-a-secret"}
    write(tender.folder / "out", {"ckpt.pt": jobs.plain_checkpoint(1)})
    said = tender(*run(), "true", "in-the-clear", *arguments, variables=variables).stderr
    files = (path for path in (tender.folder / "pool").rglob("*") if path.is_file())
    pool = b"".join(path.read_bytes() for path in files)
    assert b"in-the-clear" in pool
    assert "hush" not in said + tender("status", RUN).stdout
    assert b"hush" not in pool


@pytest.mark.parametrize("program", ["docker", "sbatch", "ssh", "trainer"])
def test_a_program_that_takes_the_job_out_of_sight_is_warned_of(tender, program):
    stand_in = write(tender.folder / "bin", {program: "#!/bin/sh\necho stand-in\n"}) / program
    stand_in.chmod(0o755)
    for command in ([stand_in], ["env", "A=1", stand_in], ["sh", "-c", f"exec {stand_in}"]):
        done = tender(*run("--again"), *command)
        assert done.stdout == "stand-in\n"
        assert (f"{program} runs the job out of" in done.stderr) == (program != "trainer")


def priorities_and_names(pid):
    """Of each thread. One that ends between the listing and the look is left out."""
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(ProcessLookupError, FileNotFoundError):
            yield os.getpriority(os.PRIO_PROCESS, int(task.name)), (task / "comm").read_text()


def test_storing_has_a_lower_priority_than_the_job(remote, link):
    need(os.path.exists("/proc/self/task"), "/proc")
    own = os.getpriority(os.PRIO_PROCESS, 0)
    if own == 19:
        pytest.skip("there is no lower priority than the tests' own")
    with running(remote) as job:
        link.flowing.clear()
        job.save(10)
        assert link.has_stalled.wait(60)
        assert os.getpriority(os.PRIO_PROCESS, job.pid) == own
        threads = list(priorities_and_names(job.process.pid))
        link.flowing.set()
        job.end()
    # The main thread, the watcher and those that wait for events must be prompt.
    prompt = [name for nice, name in threads if nice <= own and not name.startswith("notify")]
    assert len(prompt) <= 2 < len(threads), threads
