"""A save returns once its tensors are copied, and the job cannot tell."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from support import jobs
from support.deferring import (
    BETWEEN_SAVES,
    is_leased,
    kill_everything,
    paused,
    started,
    step_in,
    writer_of,
)
from support.jobs import RUN, python, run
from support.servers import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="saves are deferred on Linux")

EVERY_TENSOR = Path(__file__).parent / "trainers/every_tensor.py"
PLAINLY = "waited for its disk"
SMALL_TOO = {"TENDER_PROBE_LEAST_BYTES": "0"}
LITTLE_ROOM = """
import runpy, sys, torch
from _tender_probe.mailbox import Mailbox
Mailbox.room = lambda self: max(150_000 - self.position, 0)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("launcher", [[sys.executable], python(LITTLE_ROOM)], ids=["all", "excess"])
def test_every_kind_of_tensor_is_saved_byte_for_byte_as_it_would_have_been(tender, launcher):
    jobs.need_modules("torch", "safetensors")
    ran = tender(*run(), *launcher, EVERY_TENSOR, "14", variables=SMALL_TOO)
    # A stalled machine can make one seem too soon after another.
    assert int(ran.stdout) >= 36, ran.stderr


def test_a_save_returns_before_it_is_written_with_the_values_of_that_moment(tender):
    with paused(tender) as (job, writer):
        job.do("own = {**state(2), 'step': 2}", "torch.save(own, 'ckpt-2.pt')", "own['w'] += 5")
        path = job.out / "ckpt-2.pt"
        assert is_leased(path)
        size, modified = path.stat().st_size, path.stat().st_mtime_ns
        assert jobs.stored_steps(tender) == [1]
        writer.resume()
        jobs.wait_for_step(tender, 2)
        assert (step_in(path), path.stat().st_size, path.stat().st_mtime_ns) == (2, size, modified)
        assert PLAINLY not in job.end()
    assert step_in(jobs.fetch(tender, RUN) / "ckpt-2.pt") == 2
    assert tender.json("cost", RUN)["waits"]["checkpoint"]["avoided_seconds"] is not None


READERS = {
    "the job": "check('ckpt-2.pt', 2); shutil.copy('ckpt-2.pt', '../copy')",
    "a thread": "import threading; one = threading.Thread(target=shutil.copy,"
    " args=('ckpt-2.pt', '../copy')); one.start(); one.join()",
    "cp": "assert os.system('cp ckpt-2.pt ../copy') == 0",
    "tar": "subprocess.run('tar c ckpt-2.pt | tar xO > ../copy', shell=True, check=True)",
}


def test_whoever_opens_the_file_waits_and_gets_all_of_it(tender):
    with paused(tender) as (job, writer):
        for reader, code in READERS.items():
            writer.suspend()
            job.do("save(2)")
            assert is_leased(job.out / "ckpt-2.pt"), reader
            threading.Timer(0.3, writer.resume).start()
            job.do(code)
            assert step_in(tender.folder / "copy") == 2, reader
            os.unlink(tender.folder / "copy")
            job.do("os.unlink('ckpt-2.pt')")
            time.sleep(BETWEEN_SAVES)
        writer.suspend()
        job.do("save(3)")
        with subprocess.Popen(["cp", job.out / "ckpt-3.pt", tender.folder / "copy"]) as other:
            time.sleep(0.3)
            assert other.poll() is None
            writer.resume()
        assert step_in(tender.folder / "copy") == 3
        job.end()


def test_names_sizes_modes_and_times_change_at_once(tender):
    with paused(tender) as (job, writer):
        job.do(
            "save(2, 'a.tmp'); save(3, 'gone.pt'); save(4, 'dated.pt')",
            "os.rename('a.tmp', 'ckpt-2.pt'); os.link('ckpt-2.pt', 'best.pt')",
            "os.unlink('gone.pt'); os.chmod('best.pt', 0o440); os.utime('dated.pt', (5, 5))",
            "time.sleep(0.02); open('after.txt', 'w').close()",
            "assert os.path.getsize('best.pt') > 12_000_000",
        )
        assert is_leased(job.out / "best.pt")
        writer.resume()
        job.end()
    by_time = sorted(job.out.iterdir(), key=lambda path: (path.stat().st_mtime_ns, path.name))
    names = ["dated.pt", "ckpt-1.pt", "best.pt", "ckpt-2.pt", "after.txt"]
    assert [path.name for path in by_time] == names
    assert [*map(step_in, by_time[:4])] == [4, 1, 2, 2]
    assert by_time[2].stat().st_mode & 0o777 == 0o440


def test_a_file_that_is_written_over_keeps_its_mode_and_its_links(tender):
    with paused(tender, "save(1, 'last.pt'); os.chmod('last.pt', 0o640)") as (job, writer):
        job.do(
            "os.link('last.pt', os.environ['TENDER_PROBE_SPOOL'] + '/captures/held.pt')",
            "save(2, 'last.pt')",
        )
        assert is_leased(job.out / "last.pt")
        writer.resume()
        jobs.wait_for_step(tender, 2)
        job.do("os.link('last.pt', '../twin.pt'); save(3, 'last.pt')")
        assert "writes over a link" in job.end()
    assert step_in(tender.folder / "twin.pt") == 3
    assert (job.out / "last.pt").stat().st_mode & 0o777 == 0o640


def test_a_job_that_writes_over_its_checkpoint_without_reading_it_has_not_resumed(tender):
    with started(tender) as job:
        job.do("save(1, 'last.pt')")
        wait_until(lambda: jobs.stored(tender), "the save")
        job.process.terminate()
        job.process.wait(60)
    with started(tender) as job:
        job.do("save(2, 'last.pt')")
        said = job.end()
    assert "THE JOB DID NOT RESUME" in said
    assert PLAINLY not in said


TWO_FILES = """
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
def both(step):
    open("progress.json", "w").write(json.dumps({"step": step}))
    save(step, "model.pt"); save(step, "optim.pt")
def train(seconds):
    for _ in range(int(seconds * 20)):
        optimizer.step(); time.sleep(0.05)
"""


def test_the_files_of_one_save_are_stored_together_though_the_job_has_gone_on(tender):
    with paused(tender, TWO_FILES + "both(1); train(2)") as (job, writer):
        job.do("both(2); train(2.5)")
        assert is_leased(job.out / "optim.pt")
        kill_everything(job, writer)
    found, _ = jobs.on_a_new_machine(tender)
    assert [step_in(job.out / name) for name in ("model.pt", "optim.pt")] == [1, 1]
    assert found["progress.json"] == b'{"step": 1}'


def test_a_first_save_is_not_stored_while_its_last_file_is_unwritten(tender):
    with started(tender) as job:
        job.do(TWO_FILES, "torch.save(state(1), 'model.pt'); open('model.pt').close()")
        writer = writer_of(job)
        writer.suspend()
        job.do("torch.save(state(1), 'optim.pt'); train(3)")
        assert is_leased(job.out / "optim.pt")
        assert not tender.json("ls")
        writer.resume()
        job.end()
    assert {"model.pt", "optim.pt"} <= set(jobs.on_a_new_machine(tender, "--again")[0])


def test_a_signal_handler_that_saves_in_the_middle_of_a_save_saves_its_tensors(tender):
    with started(tender) as job:
        job.do(
            "from _tender_probe.formats import Recorder; write = Recorder.write_record",
            "def trace(frame, event, _):",
            "    if frame.f_code is write.__code__ and frame.f_locals['name'] == 'byteorder':",
            "        sys.settrace(None); save(2, 'signalled.pt')",
            "sys.settrace(trace); save(1, 'a.pt'); check('a.pt', 1); check('signalled.pt', 2)",
        )
        job.end()


def test_a_job_that_saves_faster_than_its_disk_still_has_saves_stored(tender):
    with started(tender) as job:
        job.do(
            "for step in range(1, 40):",
            "    save(step); time.sleep(0.05)",
            "    if step > 1: os.unlink(f'ckpt-{step - 1}.pt')",
        )
        wait_until(lambda: len(jobs.stored(tender)) > 5, "saves")
        assert job.end().count("save less often") == 1
    assert jobs.stored_steps(tender)[-1] == 39


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("torch.save(state(0), open(f'{name}.pt', 'wb'))", "give it the path"),
        (
            "os.wait() if os.fork() else (torch.save(kept, f'{name}.pt'), os._exit(0))",
            "forked process",
        ),
        (
            "from _tender_probe import draft\n"
            "draft.on_host = lambda data: data.upper() if data == 'little' else data\n"
            "save(0, f'{name}.pt')",
            "does not know this version of PyTorch",
        ),
    ],
    ids=["stream", "fork", "unknown"],
)
def test_a_save_that_cannot_be_deferred_is_plain_and_the_cause_is_said_once(tender, code, reason):
    with started(tender) as job:
        for name in "ab":
            job.do(f"name, kept = {name!r}, state(0)", code, "check(f'{name}.pt', 0)")
        assert job.end().count(reason) == 1


def test_the_errors_of_a_save_are_its_own(tender):
    with started(tender) as job:
        job.do(
            "def raised(save, *arguments):",
            "    try: save(*arguments)",
            "    except Exception as error: return type(error)",
            "w = state(0)['w']",
            "for save, value, name in [",
            "    (torch.save, [w, lambda: 0], 'a.pt'), (torch.save, w, 'absent/a.pt'),",
            "    (torch.save, [w, w.view(torch.int32)], 'b.pt'),",
            "    (safetensors.torch.save_file, {'a': w, 'b': w}, 'c'),",
            "    (safetensors.torch.save_file, {'a': w[::2]}, 'd'),",
            "    (safetensors.torch.save_file, {1: w}, 'e'),",
            "]:",
            "    assert raised(save, value, name) is raised(save, value, f'../{name}') is not None",
            "    assert os.path.exists(name) == os.path.exists(f'../{name}'), name",
            "assert not [name for name in os.listdir() if name.startswith('.')]",
        )
        job.end()


def test_saves_plain_turns_it_off(tender):
    with started(tender, "--saves", "plain") as job:
        job.do("save(1)", "assert '_tender_probe.draft' not in sys.modules")
        assert PLAINLY not in job.end()


def test_a_job_cannot_tell_by_open_files_odd_paths_signals_or_its_children(tender):
    tender.variables["TENDER_SPOOL"] = str(tender.folder / "josé")
    with paused(tender) as (job, writer):
        writer.resume()
        job.do(
            "import pickle, signal, tempfile, zipfile",
            "assert zipfile.ZipFile('ckpt-1.pt').namelist()[0] == 'ckpt-1/data.pkl'",
            "assert pickle.loads(pickle.dumps(os.system)) is os.system",
            "with tempfile.NamedTemporaryFile(dir='.') as file:",
            "    save(2, file.name); check(file, 2)",
            "os.makedirs('runs/a'); os.symlink('runs/a', 'latest')",
            "save(3, 'latest/../best.pt'); check('runs/best.pt', 3)",
            "signal.signal(signal.SIGALRM, lambda *_: None)",
        )
        tar = "os._exit(os.system('tar cf ../copy.tar x.pt') != 0)"
        for code in (
            "signal.setitimer(signal.ITIMER_REAL, 0.1); torch.save(1, 'x.pt')",
            f"assert (os.wait()[1] if os.fork() else {tar}) == 0",
        ):
            time.sleep(1 + BETWEEN_SAVES)
            writer.suspend()
            job.do("save(4, 'x.pt')")
            assert is_leased(job.out / "x.pt")
            threading.Timer(0.5, writer.resume).start()
            job.do(code)
        job.end()


def test_from_the_second_save_on_no_tensor_is_written_by_the_job(tender):
    with paused(tender) as (job, writer):
        before = psutil.Process(job.pid).io_counters().write_chars
        job.do("save(2)")
        assert psutil.Process(job.pid).io_counters().write_chars - before < 100_000
        writer.resume()
        job.end()
    assert step_in(job.out / "ckpt-2.pt") == 2


def test_an_error_from_the_jobs_signal_handler_reaches_the_job(tender):
    with started(tender) as job:
        job.do(
            "import signal; from _tender_probe.draft import Draft",
            "def stop(*_): raise RuntimeError('preempted')",
            "signal.signal(signal.SIGTERM, stop); save(1, 'a.pt')",
            "Draft.commit = lambda _: signal.raise_signal(signal.SIGTERM)",
            "try: save(2, pathlib.Path('b.pt')); said = None",
            "except RuntimeError as error: said = str(error)",
            "assert said == 'preempted'",
        )
        job.end()


def test_a_save_too_large_to_finish_within_its_lease_is_a_plain_one(tender):
    with paused(tender) as (job, writer):
        job.do(
            "from _tender_probe import mailbox",
            "sys._tender_meter.tend.__self__.mailbox.set(mailbox.READABLE, 1_000_000)",
            "torch.save(torch.zeros(9_000_000), 'large.pt')",
        )
        assert not is_leased(job.out / "large.pt")
        writer.resume()
        assert "far larger than the memory" in job.end()
