"""Signals, descendants and the grace: what reaches the job, what is stored, and what is said."""

import contextlib
import os
import re
import signal
import threading
from pathlib import Path

import pytest
from support import jobs, proxy
from support.command import Tender, need
from support.jobs import RUN, fetch, holds, running, stored, stored_steps, trainer_checkpoint
from support.servers import wait_until
from support.trees import noise

PASSED_ON = ["SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2"]
KILLED = 128 + signal.SIGKILL

# Python merges signals that come close together, but writes a byte here for each.
CATCH = """
import signal
caught, sink = os.pipe()
os.set_blocking(sink, False)
signal.set_wakeup_fd(sink)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda *_: None)

def expect(number):
    import select
    assert select.select([caught], [], [], 60)[0], "no signal came"
    came = os.read(caught, 1)[0]
    assert came == number, f"signal {came} came in place of {number}"
"""


@pytest.fixture(autouse=True)
def proc():
    need(os.path.exists("/proc/self/task"), "/proc")


def preempt(job, number=signal.SIGTERM):
    """Returns once the signal has gone through Tender to a job that runs `CATCH`."""
    job.process.send_signal(number)
    job.do(f"expect({int(number)})")


def outlive(job, setsid=False):
    """The first process exits with 0, and its child takes its orders from then on."""
    job.do("if os.fork(): os._exit(0)", "os.setsid()" if setsid else "pass")
    job.wait_until_gone()


def wait_for_witness(job):
    def is_there():
        children = Path(f"/proc/{job.process.pid}/task/{job.process.pid}/children").read_text()
        lines = (Path(f"/proc/{child}/cmdline").read_bytes() for child in children.split())
        try:
            return any(line.startswith(b"signal-witness") for line in lines)
        except (ProcessLookupError, FileNotFoundError):  # Another child has just ended.
            return False

    wait_until(is_there, "the witness")


def state(tender):
    return tender.json("status", RUN)[0]["state"]


@pytest.mark.parametrize("name", PASSED_ON)
@pytest.mark.parametrize("target", ["Tender", "the group", "the group, with Tender behind"])
def test_a_signal_reaches_the_job_exactly_once(tender, name, target):
    number = signal.Signals[name]
    with running(tender) as job:
        job.do(CATCH)
        wait_for_witness(job)
        # With Tender paused, the kernel cannot merge a second signal with the first.
        with job.unwatched() if "behind" in target else contextlib.nullcontext():
            (os.kill if target == "Tender" else os.killpg)(job.process.pid, number)
            job.do(f"expect({int(number)})")
        job.save(10)
        jobs.wait_for_step(tender, 10)
        # A second would have come before this one.
        preempt(job, signal.SIGUSR1 if name == "SIGUSR2" else signal.SIGUSR2)
        job.end()
    assert state(tender) == "preempted"


def test_a_signal_for_tender_goes_to_the_first_process_only(tender):
    with running(tender) as job:
        job.do(CATCH, "import subprocess", "worker = subprocess.Popen(['sleep', '100'])")
        preempt(job)
        preempt(job, signal.SIGUSR1)
        job.do("worker.kill()", "assert worker.wait() == -signal.SIGKILL")
        job.end()


@pytest.mark.parametrize("setsid", [False, True], ids=["in the group", "in a new session"])
def test_descendants_are_waited_for_and_their_saves_stored(tender, setsid):
    with running(tender) as job:
        outlive(job, setsid)
        job.save(10)
        jobs.wait_for_step(tender, 10)
        assert job.process.poll() is None
        job.save(20)
        job.end()
    assert stored_steps(tender) == [10, 20]
    assert state(tender) == "succeeded"


DAEMON = """
import os, time
for _ in range(3):
    if os.fork():
        os._exit(0)
time.sleep(0.1)
os.write(2, b"the daemon has finished")
"""


def test_a_job_that_daemonises_is_never_lost_sight_of(tender):
    """Each process ends as the next begins, which races Tender's look at them."""
    for _ in range(10):
        said = tender(*jobs.run("--again"), *jobs.python(DAEMON)).stderr
        assert said.index("the daemon has finished") < said.index("Bill for")


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to Tender", "to the group"])
def test_a_signal_reaches_a_descendant_in_a_new_session_once_it_is_alone(tender, send):
    with running(tender) as job:
        outlive(job, setsid=True)
        job.do(CATCH)
        job.save(10)
        jobs.wait_for_step(tender, 10)
        send(job.process.pid, signal.SIGTERM)
        job.do("expect(signal.SIGTERM)")
        job.save(20)
        assert "the last durable step is 20" in job.end()


def test_the_user_is_told_when_a_signal_has_ended_only_the_shell_above_a_trainer(tender):
    """As under `sh -c 'prepare; python train.py; report'`, where the shell passes nothing on."""
    with running(tender) as job:
        job.do("if os.fork(): os.wait(); os._exit(0)")
        job.do(CATCH)
        job.process.terminate()
        wait_until(lambda: "the signal ended only their parent" in job.said(), "the advice")
        job.process.terminate()
        job.do("expect(signal.SIGTERM)")
        job.save(10)
        assert "the last durable step is 10" in job.end(128 + signal.SIGTERM)


def test_a_signalled_job_that_exits_with_0_is_preempted_and_resumes(tender):
    with running(tender) as job:
        job.do(CATCH)
        job.save(10)
        preempt(job)
        job.save(20)
        said = job.end()
    assert f"attempt 1 was preempted; the last durable step is 20, in {RUN}@" in said
    assert state(tender) == "preempted"
    jobs.lose_machine(tender)
    tender(*jobs.run(), "test", "-d", "out/checkpoint-20")


@pytest.mark.parametrize("options", [(), ("--grace", "60")], ids=["no grace", "a grace"])
def test_the_last_line_names_the_last_whole_step(tender, options):
    with running(tender, *options) as job:
        job.save(10)
        job.write(dict(list(trainer_checkpoint(20).items())[:-1]), "checkpoint-20")
        job.process.terminate()
        job.wait_until_gone()
        said = job.end(128 + signal.SIGTERM)
    notes = [line for line in said.splitlines() if line.startswith("tender: ")]
    assert notes[-1].endswith(f"the last durable step is 10, in {RUN}@1")
    assert stored_steps(tender) == [10]


def test_a_job_preempted_before_its_first_save_is_told_that_nothing_is_durable(tender):
    with running(tender) as job:
        job.do(CATCH)
        preempt(job)
        assert "no checkpoint is durable" in job.end()


def test_after_a_signal_the_newest_checkpoint_is_stored_first(remote, link):
    with running(remote) as job:
        job.do(CATCH)
        link.flowing.clear()
        job.save(10)
        assert link.has_stalled.wait(60)
        job.save(20)
        preempt(job)
        job.save(30)
        wait_until(lambda: len(list(remote.home.rglob("capture.json"))) == 3, "three captures")
        link.flowing.set()
        said = job.end()
    order = [int(step) for step in re.findall(r"stored \S+ \(step (\d+)\)", said)]
    # The first was on its way already, and may have been too far on to stop.
    assert order in ([30, 20, 10], [10, 30, 20])
    assert stored_steps(remote) == [10, 20, 30]
    assert "the last durable step is 30" in said
    assert holds(fetch(remote, RUN), trainer_checkpoint(30))


@pytest.mark.parametrize("is_descendant", [False, True], ids=["the job", "a descendant"])
def test_what_ignores_the_signal_is_killed_within_the_grace(tender, is_descendant):
    with running(tender, "--grace", "2") as job:
        if is_descendant:
            outlive(job, setsid=True)
        job.do(CATCH, "pathlib.Path('pid.txt').write_text(str(os.getpid()))")
        job.save(10)
        jobs.wait_for_step(tender, 10)
        preempt(job)
        status = job.process.wait(15)
        assert jobs.state_of((tender.folder / "out/pid.txt").read_text()) in ("", "Z")
        said = job.said()
    assert "the job is killed" in said
    assert "the last durable step is 10" in said
    assert status == KILLED


TOUCHER = """
import threading
def touch():
    while True:
        os.utime("step_10/model.pt")
        time.sleep(0.02)
threading.Thread(target=touch, daemon=True).start()
"""


def test_a_save_that_the_grace_cut_short_is_not_committed(tender):
    """The launcher has left with 0, and a worker is in a first save that has no marker."""
    with running(tender, "--grace", "2") as job:
        outlive(job)
        job.do(CATCH)
        with job.unwatched():
            job.write({"model.pt": jobs.torch_file({"w": 0}, 0)}, "step_10")
            # It goes on writing until it is killed, so the save is never quiet.
            job.do(TOUCHER)
        preempt(job)
        job.process.wait(15)
    tender("flush")
    assert stored(tender) == []


@pytest.mark.parametrize("finisher", ["flush", "run"])
def test_a_hung_pool_does_not_outlast_the_grace_and_the_spool_is_finished_later(
    remote, link, finisher
):
    remote.variables["TENDER_RETRY_SECONDS"] = "600"
    with running(remote, "--grace", "2") as job:
        job.do(CATCH)
        job.save(10)
        job.wait_until_said("(step 10)")
        link.flowing.clear()
        job.save(20)
        job.write({"log.txt": b"so far"})
        wait_until(lambda: jobs.is_in_spool(remote, "checkpoint-20"), "the capture")
        assert link.has_stalled.wait(60)
        job.delete(20)
        preempt(job)
        job.process.stdin.close()
        assert job.process.wait(15) == jobs.NOT_STORED
        said = job.said()
    assert "not stored yet: checkpoint-20" in said
    assert "the last durable step is 10" in said.splitlines()[-1]

    link.flowing.set()
    if finisher == "flush":
        remote("flush")
        assert state(remote) == "preempted"
    else:
        remote(*jobs.run(), "test", "-d", "out/checkpoint-20")
    assert stored_steps(remote) == [10, 20]
    assert holds(fetch(remote, RUN), trainer_checkpoint(20))
    assert holds(fetch(remote, f"{RUN}/output"), {"log.txt": b"so far"})
    assert "nothing is waiting" in remote("flush").stdout


def test_a_signal_after_the_job_has_ended_starts_the_grace(remote, link):
    remote.variables["TENDER_RETRY_SECONDS"] = "600"
    with running(remote, "--grace", "1") as job:
        link.flowing.clear()
        job.save(10)
        job.process.stdin.close()
        job.wait_until_gone()
        assert link.has_stalled.wait(60)
        job.process.terminate()
        assert job.process.wait(15) == jobs.NOT_STORED
    link.flowing.set()
    remote("flush")
    assert stored_steps(remote) == [10]


def test_ctrl_c_after_the_job_has_ended_leaves_a_hung_pool(remote, link):
    remote.variables["TENDER_RETRY_SECONDS"] = "600"
    with running(remote) as job:
        link.flowing.clear()
        job.save(10)
        job.process.stdin.close()
        job.wait_until_gone()
        assert link.has_stalled.wait(60)

        def has_left():
            job.process.send_signal(signal.SIGINT)
            return job.process.poll() is not None

        wait_until(has_left, "Tender to leave", seconds=10)
        assert "tender flush" in job.end(jobs.NOT_STORED)
    link.flowing.set()
    remote("flush")
    assert stored_steps(remote) == [10]


@pytest.mark.parametrize("others", [{}, {"ema.pt": 1}], ids=["alone", "before another series"])
def test_a_newest_checkpoint_that_is_spoilt_before_it_is_stored_is_named(remote, link, others):
    with running(remote) as job:
        link.flowing.clear()
        job.save(10)
        assert link.has_stalled.wait(60)
        job.save(20)
        wait_until(lambda: len(list(remote.home.rglob("capture.json"))) == 2, "two captures")
        job.write({"model.safetensors": b"spoilt"}, "checkpoint-20")
        link.flowing.set()
        job.wait_until_said("wrote over it")
        job.write({name: jobs.plain_checkpoint(step) for name, step in others.items()})
        # Not 75, since `flush` could do nothing about it.
        said = job.end()
    assert "never stored: checkpoint-20" in said
    assert stored_steps(remote) == [10]


LOGGER = """
import itertools, threading
def log():
    with open("train.log", "a", buffering=1) as file:
        for line in itertools.count():
            print(line, file=file)
            time.sleep(0.001)
threading.Thread(target=log, daemon=True).start()
"""


def wait_for_outputs(tender, count):
    name = f"{RUN}/output"
    wait_until(lambda: len(stored(tender, name)) >= count, f"{count} outputs", seconds=10)


def test_a_growing_log_is_stored_as_it_grows_and_outlives_the_machine(tender):
    with running(tender, "--output-every", "0.2") as job:
        job.write(dict(list(trainer_checkpoint(10).items())[:2]), "checkpoint-10")
        job.write({".env": b"private"})
        job.do(LOGGER)
        wait_for_outputs(tender, 2)
        job.crash()
    whole = (tender.folder / "out/train.log").read_bytes()
    *_, earlier, last = (
        tender("cat", version["ref"], "train.log", text=False).stdout
        for version in stored(tender, f"{RUN}/output")
    )
    assert whole.startswith(last) and last.startswith(earlier) and len(last) > len(earlier)
    jobs.lose_machine(tender)
    tender(*jobs.run(), "true")
    assert holds(tender.folder / "out", {"train.log": last})


def test_output_is_still_stored_after_a_signal_that_the_job_outlives(tender):
    with running(tender, "--output-every", "0.2") as job:
        job.do(CATCH)
        preempt(job, signal.SIGUSR1)
        job.do(LOGGER)
        wait_for_outputs(tender, 1)
        job.end()


def test_output_that_was_written_before_the_first_look_is_stored(tender):
    (tender.folder / "out").mkdir()
    (tender.folder / "out/config.yaml").write_text("rate: 0.1")
    with running(tender, "--output-every", "0.2") as job:
        wait_for_outputs(tender, 1)
        job.end()


def test_with_no_period_the_output_is_stored_only_at_the_end(tender):
    with running(tender, "--output-every", "0") as job:
        job.do(LOGGER)
        job.save(10)
        jobs.wait_for_step(tender, 10)
        assert stored(tender, f"{RUN}/output") == []
        job.end()
    assert len(stored(tender, f"{RUN}/output")) == 1


def test_output_that_is_stuck_on_its_way_does_not_delay_a_checkpoint(tmp_path, minio, bucket):
    released, plot = threading.Event(), noise(300_000)
    with proxy.Proxy(minio) as network:
        tender = Tender(tmp_path, TENDER_POOL=f"s3://{bucket}?endpoint={network.endpoint}")
        tender("init")
        stuck = network.inject(proxy.hold(released.wait), lambda sent: sent.uploaded >= len(plot))
        try:
            with running(tender, "--output-every", "0.2") as job:
                job.write({"plot.png": plot})
                job.do(LOGGER)
                wait_until(lambda: stuck.hits, "the output to be sent")
                job.save(10)
                jobs.wait_for_step(tender, 10)
                assert stored(tender, f"{RUN}/output") == []
                released.set()
                job.end()
        finally:
            released.set()
        assert (fetch(tender, f"{RUN}/output") / "plot.png").read_bytes() == plot


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("output", {"config.json": b"{}", "model.safetensors": jobs.safetensors_file(1)}),
        ("model", {"model.pt": jobs.torch_file({"weight": 0}, 1)}),
    ],
)
def test_a_final_model_from_a_stopped_attempt_comes_with_a_warning(tender, name, model):
    def warnings(ref):
        return tender("get", ref, "got", "--replace").stderr

    with running(tender) as job:
        job.do("import signal", "signal.signal(signal.SIGTERM, lambda *_: print('stop', flush=1))")
        job.save(10)
        jobs.wait_for_step(tender, 10)
        job.process.send_signal(signal.SIGTERM)
        assert job.next_line() == "stop\n"
        job.write(model)
        job.end()
    doubt = f"may be only partly trained: attempt 1 of {RUN} was stopped by a signal"
    assert doubt in warnings(f"{RUN}/{name}")
    assert "partly" not in warnings(RUN)

    with running(tender) as job:
        job.load(10)
        job.write(model)
        job.end()
    assert "partly" not in warnings(f"{RUN}/{name}")


def test_the_logs_of_a_stopped_attempt_come_with_no_warning(tender):
    with running(tender) as job:
        job.write({"train.log": b"step 1"})
        job.die()
    assert tender("get", f"{RUN}/output", "got").stderr == ""
