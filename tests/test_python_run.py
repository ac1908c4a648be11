"""`with tender.run(...)`, and the rest of the package beside the command."""

import json
import signal
import sys

from support import jobs
from support.scores import sweep
from support.scripts import python
from support.servers import wait_until
from support.trees import noise, write

NOTEBOOK = """
import os, sys, tender, torch

model, save = torch.nn.Linear(4, 4), torch.save
optimizer = torch.optim.AdamW(model.parameters())
with tender.run("nb", out="out", data={"set": "data"}, keep="last=2", gpus="2xH100") as run:
    done = max((int(path.stem[5:]) for path in run.out.glob("step-*.pt")), default=0)
    print(run.attempt, run.resumed_from, done, open("data/rows").read(), flush=True)
    if done:
        model.load_state_dict(torch.load(f"out/step-{done}.pt")["model"])
    for step, batch in zip(range(done + 1, 5), torch.utils.data.DataLoader(torch.ones(9, 4))):
        model(batch).sum().backward()
        optimizer.step()
        if step == 3 and "die" in sys.argv:
            os.kill(os.getpid(), 9)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"out/step-{step}.pt")
    print(tender.put("out/step-4.pt", "final").ref)
assert open("data/rows").read() == "rows"
assert torch.save is save and "TENDER_RUN" not in os.environ
print(run.bill()["attempts"])
"""


def test_a_block_is_captured_resumed_and_billed_like_a_job(tender):
    tender("put", write(tender.folder / "source", {"rows": "rows"}), "set")
    assert python(tender, NOTEBOOK, "die", status=-signal.SIGKILL).stdout == "1 None 0 rows\n"
    wait_until(lambda: "preempted" in tender("status", "nb").stdout, "the attempt to end")
    wait_until(lambda: not any(tender.home.rglob("spool/*/*")), "the command to end")
    assert jobs.stored_steps(tender, "nb") == [1, 2]

    jobs.lose_machine(tender)
    done = python(tender, NOTEBOOK)
    assert done.stdout == "2 nb@2 2 rows\nfinal@1\n2\n" and "Bill for nb" in done.stderr
    assert jobs.stored_steps(tender, "nb") == [3, 4]
    for ref in ("nb", "final"):
        shown = tender.json("show", ref)
        assert shown["command"] == [sys.executable, str(tender.folder / "job.py")]
        assert [one["ref"] for one in shown["inputs"]] == ["set@1"]
    bill = tender.json("cost", "nb")
    assert bill["compute"]["accelerators"] == 2
    assert all(bill["waits"][on]["seconds"] > 0 for on in ("data", "checkpoint"))


def test_blocks_follow_each_other_and_an_exception_fails_only_its_attempt(tender):
    code = """
import pathlib, tender
def attempt(name, fault=None):
    try:
        with tender.run(name, out=f"out-{name}") as run:
            pathlib.Path(run.out, "log").write_text(name)
            with tender.run(name, out=run.out) as same:
                assert same == run
            if fault:
                raise fault
        print("attempt", run.attempt)
    except BaseException as error:
        print(type(error).__name__, "again=True" in str(error))

for case in [("a", KeyError()), ("a", KeyboardInterrupt()), ("a",), ("a",), ("b",)]:
    attempt(*case)
"""
    assert python(tender, code).stdout.splitlines() == [
        *("KeyError False", "KeyboardInterrupt False", "attempt 3", "Error True", "attempt 1")
    ]
    assert tender("cat", "b/output", "log").stdout == "b"


def test_a_block_that_stops_for_a_signal_has_not_finished(tender):
    code = """
import os, signal, sys, tender
for handler in (lambda *_: None, lambda *_: sys.exit()):
    with tender.run("a", out="out"):
        signal.signal(signal.SIGTERM, handler)
        os.kill(os.getpid(), signal.SIGTERM)
"""
    python(tender, code)
    [run] = tender.json("status", "a")
    assert (run["attempt"], run["state"]) == (2, "preempted")


def test_a_file_that_the_block_still_has_open_is_not_taken_for_a_checkpoint(tender):
    code = f"""
import time, tender
with tender.run("a", out="out"), open("out/step-1.ckpt", "wb", buffering=0) as file:
    file.write(b"first half")
    time.sleep({jobs.PATIENCE_SECONDS + 1})
    print(len(tender.list("a")))
    file.write(b", second half")
"""
    assert python(tender, code).stdout == "0\n"
    assert tender("cat", "a").stdout == "first half, second half"


def test_the_package_agrees_with_the_command(tender):
    sweep(tender)
    code = """
import json, fsspec, tender
best = "sweep/@best=eval_loss"
noted = tender.note(best, {"val/acc": 0.5}, message="good")
assert noted.metrics == {"eval_loss": 0.4, "val/acc": 0.5}
assert tender.tag(best, "chosen").tags == ("chosen",)
assert tender.tag("sweep/a@1", "gone") and tender.tag("sweep/a", "gone", delete=True) is None
for ref in (best, "sweep/@best=val/acc:max"):
    assert json.load(fsspec.open(f"tender://{ref}/trainer_state.json").open())["global_step"] == 30

for version in tender.watch("sweep/b"):
    if version.step == 20:
        break
assert [version.step for version in tender.watch("sweep/b", once=True)] == [20, 30]
assert list(tender.watch("sweep/b", until_done=True)) == []

assert tender.remove("sweep/c", run=True)["runs"] == ["sweep/c"]
ranked = [version.ref for version in tender.list("sweep/", sort="eval_loss")]
removed = tender.remove("sweep/a", all=True, dry_run=True)
print(json.dumps([tender.show(best), removed, ranked, tender.cost("sweep/a")]))
"""
    shown, removed, ranked, bill = json.loads(python(tender, code).stdout)
    assert shown == tender.json("show", "sweep/b@chosen")
    assert removed == tender.json("rm", "sweep/a", "--all", "--dry-run")
    assert ranked == ["sweep/b@3", "sweep/a@2"]
    own = tender.json("cost", "sweep/a")
    assert (bill.keys(), bill["waits"]) == (own.keys(), own["waits"])


def test_a_put_from_python_warns_of_a_budget(tender):
    tender("settings", "apply", "-", input='[budget]\n"team/" = "1kB"')
    write(tender.folder / "source", {"big": noise(100_000)})
    said = python(tender, "import tender; tender.put('source', 'team/set')").stderr
    assert "over their budget of 1.00 kB" in said
