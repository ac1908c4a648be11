"""The real frameworks are killed, lose their disk, resume, and end with the right weights.

A test paces a job through its data. The file of a batch that follows a save is a named pipe, so the
job waits there until that save is stored.
"""

import contextlib
import os
import re
import signal

import pytest
from support import jobs
from support.command import Tender
from support.frameworks import (
    PATIENCE,
    VARIABLES,
    rendezvous,
    rows,
    script,
    torchrun,
    uninterrupted,
    weights_in,
    write_data,
)
from support.jobs import RUN, run, stored
from support.servers import wait_until
from trainers.task import SAVE_EVERY, STEPS, batch_file

SAVES = list(range(SAVE_EVERY, STEPS + 1, SAVE_EVERY))
BEFORE, AFTER = SAVES[:3], SAVES[3:]


class Attempt:
    """One launch on each of these machines, in the order of their node numbers.

    `saves` are the steps that it is to save. `count` says how many saves a list of versions holds.
    """

    def __init__(self, machines, command, saves, count=len):
        self.machines = machines
        self.command = command
        self.saves = saves
        self.count = count
        self.processes = []

    def __enter__(self):
        for machine in self.machines:
            write_data(machine.folder, after=self.saves[0] - SAVE_EVERY)
        for save in self.saves:
            if save < STEPS:
                self.gate(save).unlink()
                os.mkfifo(self.gate(save))
        variables = {**VARIABLES, **rendezvous(), "PET_NNODES": str(len(self.machines))}
        for index, machine in enumerate(self.machines):
            node = ["--node", f"{index}/{len(self.machines)}"] if len(self.machines) > 1 else []
            with open(machine.folder / "log", "w") as log:
                options = {"stdout": log, "stderr": log, "start_new_session": True}
                options["variables"] = {**variables, "PET_NODE_RANK": str(index)}
                self.processes.append(machine.start(*run(*node), *self.command, **options))
        return self

    def __exit__(self, *_):
        """Kills all that is left, Tender first. torchrun's ranks have sessions of their own."""
        import psutil

        alive = [psutil.Process(p.pid) for p in self.processes if p.poll() is None]
        descendants = [child for tender in alive for child in tender.children(recursive=True)]
        for process in alive + descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        for process in self.processes:
            process.wait()
        for process in descendants:
            wait_until(lambda pid=process.pid: jobs.state_of(pid) in ("", "Z"), "the job to end")
        print(self.log())

    def gate(self, save):
        # The second batch after it, since the Trainer reads one ahead.
        return self.machines[0].folder / batch_file(save + 2)

    def log(self):
        return "".join((machine.folder / "log").read_text() for machine in self.machines)

    def open_gate(self, save):
        """The writing end of the pipe, or nothing if the job has not come to it."""
        assert all(process.poll() is None for process in self.processes), self.log()
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(self.gate(save), os.O_WRONLY | os.O_NONBLOCK), "w")

    def wait_until_stored(self, save):
        tender, earlier = self.machines[0], SAVES.index(save)
        wait_until(lambda: self.count(stored(tender)) > earlier, f"step {save} to be stored")

    def go_past(self, save):
        with wait_until(lambda: self.open_gate(save), f"step {save}", PATIENCE) as pipe:
            self.wait_until_stored(save)
            pipe.write(rows(save + 2))

    def go_to_last_save(self):
        for save in self.saves[:-1]:
            self.go_past(save)

    def finish(self):
        self.go_to_last_save()
        assert not any(process.wait(PATIENCE) for process in self.processes), self.log()


def kill_part_way(machines, command, count=len):
    """Returns all that the attempt printed."""
    with Attempt(machines, command, BEFORE, count) as attempt:
        attempt.go_to_last_save()
        attempt.wait_until_stored(BEFORE[-1])
    return attempt.log()


def resume(machines, command, count=len):
    """Returns all that the attempt printed."""
    point = stored(machines[0])[-1]["ref"]
    with Attempt(machines, command, AFTER, count) as attempt:
        attempt.finish()
    assert f"resuming from {point} " in attempt.log()
    return attempt.log()


def complaints(log):
    pattern = r"^.*DID NOT RESUME.*|tender: (?:warning|error).*|tender: .*\bskip.*"
    # The pool is a folder beside the job's, which Tender rightly warns of.
    return [line for line in re.findall(pattern, log, re.MULTILINE) if "same disk" not in line]


def check_versions(tender, layout, steps=SAVES):
    fields = ("attempt", "layout", "step", "resumable")
    attempts = [1] * len(BEFORE) + [2] * len(AFTER)
    assert [tuple(version[field] for field in fields) for version in stored(tender)] == [
        (attempt, layout, step, True) for attempt, step in zip(attempts, steps, strict=True)
    ]


def check_survival(tender, command, weights=None, count=len):
    first = kill_part_way([tender], command, count)
    jobs.lose_machine(tender)
    second = resume([tender], command, count)
    assert weights_in(second) == (weights or uninterrupted(tender.folder / "alone", command))
    assert complaints(first + second) == []
    assert tender.json("cost", RUN)["waits"]["checkpoint"]["seconds"] > 0


def check_newest_is_whole(tender):
    saved = tender.folder / "out" / stored(tender)[-1]["path"]
    files = {str(p.relative_to(saved)): p.read_bytes() for p in saved.rglob("*") if p.is_file()}
    assert jobs.holds(jobs.fetch(tender, RUN), files)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_plain_save_over_one_file(tender):
    jobs.need_modules("torch", "psutil")
    check_survival(tender, script("plain_loop.py"))
    check_versions(tender, "torch-save")


def test_accelerate_with_automatic_names_and_a_limit(tender):
    jobs.need_modules("torch", "accelerate", "psutil")
    check_survival(tender, script("accelerate_loop.py"))
    check_versions(tender, "accelerate", steps=[None] * len(SAVES))
    check_newest_is_whole(tender)
    assert names_in(tender.folder / "out/checkpoints") == ["checkpoint_3", "checkpoint_4"]


def test_lora_under_the_trainer(tender):
    jobs.need_modules("torch", "transformers", "peft", "psutil")
    check_survival(tender, script("peft_trainer.py"))
    check_versions(tender, "hf-trainer")
    check_newest_is_whole(tender)
    adapter = (tender.folder / "out/adapter_model.safetensors").read_bytes()
    for name in (RUN, f"{RUN}/output"):
        assert tender("cat", name, "adapter_model.safetensors", text=False).stdout == adapter


def test_lora_with_an_optimizer_saved_after_the_adapter(tender):
    jobs.need_modules("torch", "peft", "psutil")
    check_survival(tender, script("peft_loop.py"))
    check_versions(tender, "peft")
    check_newest_is_whole(tender)


def test_lightning_resumes_from_a_last_ckpt_that_is_a_twin(tender):
    jobs.need_modules("torch", "lightning", "psutil")

    def count(versions):
        return sum(1 + len(version["twins"]) for version in versions) // 2

    check_survival(tender, script("lightning_fit.py"), count=count)
    versions = stored(tender)
    assert all(version["layout"] == "lightning" and version["resumable"] for version in versions)
    # The first `last.ckpt` is no twin: it holds its own path, which the save before it lacks.
    assert [version["step"] for version in versions] == [SAVES[0], *SAVES]
    assert [{version["path"], *version["twins"]} for version in versions[2:]] == [
        {f"epoch={epoch}-step={step}.ckpt", "last.ckpt"} for epoch, step in enumerate(SAVES)
    ][1:]
    assert names_in(tender.folder / "out") == ["epoch=4-step=15.ckpt", "last.ckpt"]


@pytest.mark.parametrize("shape", ["one folder", "weights apart"])
def test_lightning_finds_its_best_checkpoint_on_a_new_machine(tender, shape):
    jobs.need_modules("torch", "lightning")
    command = [*run("--keep", "last=1"), *script("lightning_best.py", shape)]
    tender(*command, status=1, variables=VARIABLES)
    jobs.lose_machine(tender)
    tender(*command, variables=VARIABLES)
    assert list((tender.folder / "out").rglob("epoch=1-step=2.ckpt"))


def test_lightning_checkpoints_have_only_their_own_scores(tender):
    """The fourth epoch is not among the best two, so the callback repeats the third's score."""
    jobs.need_modules("torch", "lightning")
    tender(*run(), *script("lightning_best.py", "best apart"), status=1, variables=VARIABLES)
    names = [row["name"] for row in tender.json("ls") if row["kind"] == "checkpoint"]
    versions = [version for name in names for version in stored(tender, name)]
    scores = {(one["step"], round(one["metrics"].get("val_loss", 0), 2)) for one in versions}
    assert {(2, 0.1), (3, 0.5), (4, 0)} <= scores <= {(1, 0.9), (2, 0.1), (3, 0.5), (4, 0)}


def test_orbax_saving_in_the_background(tender):
    jobs.need_modules("jax", "orbax", "psutil")
    check_survival(tender, script("orbax_loop.py"))
    check_versions(tender, "orbax")
    check_newest_is_whole(tender)
    assert names_in(tender.folder / "out") == ["12", "15"]


@pytest.fixture(scope="module")
def dcp_weights(tmp_path_factory):
    """They depend neither on how the ranks save nor on where they run."""
    jobs.need_modules("torch", "psutil")
    return uninterrupted(tmp_path_factory.mktemp("dcp"), torchrun(script("dcp_loop.py")))


@pytest.mark.parametrize("options", [[], ["--async-save"]], ids=["sync", "async"])
def test_dcp_under_torchrun(tender, dcp_weights, options):
    check_survival(tender, torchrun(script("dcp_loop.py", *options)), dcp_weights)
    check_versions(tender, "dcp")
    check_newest_is_whole(tender)


def test_dcp_on_two_nodes_that_come_back_in_the_other_order(tender, dcp_weights):
    pool = tender.variables["TENDER_POOL"]
    machines = [Tender(tender.folder / name, TENDER_POOL=pool) for name in ("a", "b")]
    command = torchrun(script("dcp_loop.py"), ranks=1)
    first = kill_part_way(machines, command)
    point = f"out/step-{BEFORE[-1]}"
    shares = [names_in(machine.folder / point) for machine in machines]
    assert shares == [[".metadata", "__0_0.distcp"], ["__1_0.distcp"]]

    for machine in machines:
        jobs.lose_machine(machine)
    second = resume(machines[::-1], command)
    assert weights_in(second) == dcp_weights
    check_versions(tender, "dcp")
    whole = [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert [names_in(machine.folder / point) for machine in machines] == [whole, whole]
    assert names_in(jobs.fetch(tender, RUN)) == whole
    # On one machine, the nodes' folders cannot have the same path.
    assert [line for line in complaints(first + second) if "output path" not in line] == []
