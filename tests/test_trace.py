"""What made a version, what was made from it, how two differ, and renaming and removing runs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file
from support import jobs
from support.command import Tender
from support.jobs import stored, stored_steps
from support.scores import apply_rule, ref_of, train
from support.trees import snapshot, write

READER = Path(__file__).parents[1] / "python/reader/restore.py"


def put_data(tender, *names):
    for name in names:
        tender("put", write(tender.folder / f"source-{name}", {"rows": name}), name)


def reading(ref):
    return ("--data", f"{ref}:data", "--stage")


def test_each_checkpoint_has_the_inputs_of_the_attempt_that_made_it(tender):
    put_data(tender, "first", "second")
    train(tender, "a", {10: 0.9}, *reading("first"), status=1)
    said = train(tender, "a", {20: 0.5}, *reading("second"))
    assert "the last attempt read first@1, and this one reads second@1, at data" in said
    path = str(tender.folder / "data")
    early, late = tender.json("show", "a@1"), tender.json("show", "a@2")
    assert (early["attempt"], early["inputs"]) == (1, [{"ref": "first@1", "path": path}])
    assert (late["attempt"], late["inputs"]) == (2, [{"ref": "second@1", "path": path}])
    assert (early["parent"], early["earlier_inputs"]) == (None, [])
    assert (late["parent"], [one["ref"] for one in late["earlier_inputs"]]) == ("a@1", ["first@1"])
    train(tender, "fork", {30: 0.4}, "--from", "a@2")
    forked = tender.json("show", "fork")
    assert [one["ref"] for one in forked["earlier_inputs"]] == ["second@1", "first@1"]
    assert tender.json("show", "a@2")["used_by_runs"] == ["fork"]
    assert f"second@1 at {path}" in tender("show", "a@2").stdout


@pytest.mark.parametrize("name", ["a", "fork"])
def test_earlier_inputs_outlast_the_checkpoint_that_was_resumed_from(tender, name):
    put_data(tender, "first", "unused", "second")
    train(tender, "a", {10: 0.9, 20: 0.8}, *reading("first"), status=1)
    train(tender, "a", {}, *reading("unused"), status=1)
    train(tender, name, {30: 0.5}, "--from", "a@1", *reading("second"), status=1)
    tender("rm", "a@1", "--now")
    tender("rename", "a", "old")
    shown = tender.json("show", "old" if name == "a" else name)
    assert [(one["ref"], one["run"]) for one in shown["earlier_inputs"]] == [("first@1", "old")]


def test_an_attempt_that_saved_nothing_adds_no_inputs(tender):
    put_data(tender, "first", "unused")
    train(tender, "a", {10: 0.9}, *reading("first"), status=1)
    train(tender, "a", {}, *reading("unused"), status=1)
    train(tender, "a", {20: 0.5})
    tender("rm", "a@1", "--now")
    assert [one["ref"] for one in tender.json("show", "a")["earlier_inputs"]] == ["first@1"]


def test_a_checkpoint_from_before_any_attempt_claims_no_inputs(tender):
    put_data(tender, "set")
    write(tender.folder / "out-a/checkpoint-5", jobs.trainer_checkpoint(5))
    train(tender, "a", {10: 0.9}, *reading("set"))
    assert [len(tender.json("show", f"a@step={step}")["inputs"]) for step in (5, 10)] == [0, 1]


def test_a_put_inside_a_run_inherits_its_inputs_and_what_it_has_read(tender):
    put_data(tender, "set", "extra", "later")
    script = "tender get extra got && tender put got merged && tender get later got-too"
    tender(*jobs.run(*reading("set")), "sh", "-c", script)
    shown = tender.json("show", "merged")
    assert (shown["run"], shown["command"]) == (jobs.RUN, ["sh", "-c", script])
    assert [(one["ref"], bool(one["path"])) for one in shown["inputs"]] == [
        *[("set@1", True), ("extra@1", False)]
    ]
    tender("put", "got", "tokens", "--derived-from", "set")
    assert "made from it: sft, tokens@1" in tender("rm", "set@1", "--dry-run").stdout
    answer = tender.json("rm", "set@1", "tokens@1", "--dry-run")
    assert answer["descendants"] == {"set@1": ["sft"]}


@pytest.mark.parametrize(
    "change, is_dirty",
    [({}, False), ({"notes.txt": "x"}, False), ({"a.txt": "2"}, True), ({"new.py": ""}, True)],
)
def test_a_commit_is_marked_if_the_code_differs_from_it(tender, change, is_dirty):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *words], cwd=tender.folder, text=True)

    write(tender.folder, {"a.txt": "1"})
    for words in (["init", "-q"], ["add", "a.txt"], ["commit", "-qm", "first"]):
        git(*words)
    write(tender.folder, change)
    tender(*jobs.run(), "sh", "-c", "echo 1 > out/log", "new.py")
    shown = tender.json("show", "sft/output")
    assert (shown["git_commit"], shown["git_dirty"]) == (git("rev-parse", "HEAD").strip(), is_dirty)
    assert ("dirty" in tender("show", "sft/output").stdout.partition("commit")[2][:70]) == is_dirty


class Arguments:
    def __init__(self, **values):
        vars(self).update(values)


@pytest.mark.parametrize("kind, side", [("model", 40), ("checkpoint", 400)])
def test_diff_names_metrics_config_keys_and_tensors(tender, kind, side):
    large, small = torch.randn(side, side), torch.randn(3)
    same = {"same.large": large, "same.small": small}
    old = same | {"large": large + 1, "small": small + 1, "cast": small + 2, "gone": small + 3}
    new = same | {"large": large + 2, "small": small - 1, "cast": small.half(), "new": small + 3}
    for number, (weights, rate) in enumerate([(old, 0.1), (new, 0.2)], 1):
        config = json.dumps({"model_type": "a", "rope": {"theta": number}})
        folder = write(tender.folder / f"m{number}", {"config.json": config})
        save_file(weights, folder / "model.safetensors")
        arguments = Arguments(learning_rate=rate, bf16=True, hub_token=f"secret-{number}")
        torch.save(arguments, folder / "training_args.bin")
        tender(
            "put",
            folder,
            "net",
            "--kind",
            kind,
            "--metric",
            f"acc=0.{number}",
            "--metric",
            "same=1",
        )
    details = tender.json("diff", "net@1", "net@2", "--details")
    assert details["metrics"] == [{"name": "acc", "old": 0.1, "new": 0.2}]
    assert details["config"] == [
        {"path": "config.json", "name": "rope.theta", "old": 1, "new": 2},
        {"path": "training_args.bin", "name": "learning_rate", "old": 0.1, "new": 0.2},
    ]
    assert {one["name"] for one in details["tensors"]} == {"large", "small", "cast", "gone", "new"}
    assert details["files"] == tender.json("diff", "net@1", "net@2")
    text = tender("diff", "net@1", "net@2").stdout
    assert "cast (float32 [3] -> float16 [3])" in text and "5 differ, and 2 are the same" in text

    # The same values are the same, however they are laid out.
    columns = {name: it.T.contiguous().T if it.ndim == 2 else it for name, it in new.items()}
    torch.save({"model": columns, "step": 1}, tender.folder / "ckpt.pt")
    tender("put", "ckpt.pt", "other")
    assert tender.json("diff", "net@2", "other", "--details")["tensors"] == []


WEIGHTS = jobs.safetensors_file(0)


@pytest.mark.parametrize(
    "files, kind",
    [
        ({"config.json": "{}", "model.safetensors": WEIGHTS}, "model"),
        ({"adapter_config.json": "{}", "adapter_model.safetensors": WEIGHTS}, "model"),
        ({"model_index.json": "{}", "unet/diffusion_pytorch_model.safetensors": WEIGHTS}, "model"),
        (jobs.trainer_checkpoint(3), "checkpoint"),
        (
            {"model.pt": jobs.torch_file({}, 0), "optimizer.pt": jobs.torch_file({}, 1)},
            "checkpoint",
        ),
        ({"net.safetensors": save({"fc.weight": torch.ones(2)})}, "model"),
        ({"embeddings.safetensors": WEIGHTS}, "dataset"),
        ({"config.json": "{}", "train.jsonl": "{}"}, "dataset"),
        ({"config.json": "{}", "0001.safetensors": WEIGHTS}, "dataset"),
        ({"train.bin": "tokens", "val.bin": "tokens"}, "dataset"),
    ],
)
def test_put_tells_a_model_and_a_checkpoint_from_a_dataset(tender, files, kind):
    assert tender.json("put", write(tender.folder / "folder", files), "it")["kind"] == kind


def test_a_torn_save_that_is_put_pushes_out_no_whole_checkpoint(tender):
    for step in (10, 20, 30):
        torn = {"optimizer.pt": b"PK\x03\x04"} if step == 30 else {}
        folder = write(tender.folder / f"checkpoint-{step}", jobs.trainer_checkpoint(step) | torn)
        said = tender("put", folder, "sweep/a").stderr
    apply_rule(tender, 'keep = "last=2"')
    tender("tidy", "--apply")
    assert stored_steps(tender, "sweep/a") == [10, 20, None]
    assert "looks like an unfinished checkpoint" in said and "optimizer.pt" in said
    assert "unfinished checkpoint" in tender("put", folder, "asked", "--step", "30").stderr
    assert stored_steps(tender, "asked") == [30]


def test_a_renamed_run_keeps_its_checkpoints_history_and_bill_and_resumes(tender, pool):
    put_data(tender, "set")
    train(tender, "try", {10: 0.9, 20: 0.5}, *reading("set"), status=1)
    tender("tag", "try@1", "early")
    tender("note", "try@1", "-m", "kept")
    tender("put", "source-set", "child", "--derived-from", "try@2")
    files = snapshot(jobs.fetch(tender, "try"))
    before, bill = tender.json("show", "try@1"), tender.json("cost", "try")

    tender("rename", "try", "sweep/final")
    tender("rename", "set", "corpus")
    assert "renamed to sweep/final" in tender("get", "try", "got", status=1).stderr
    after = tender.json("show", "sweep/final@early")
    assert [after[key] == before[key] for key in ("messages", "command", "metrics")] == [True] * 3
    assert (after["ref"], after["inputs"][0]["ref"]) == ("sweep/final@1", "corpus@1")
    assert tender.json("show", "child")["parent"] == "sweep/final@2"
    assert (
        tender.json("cost", "sweep/final")["plain_files"]["bytes"] == bill["plain_files"]["bytes"]
    )
    subprocess.run(
        [sys.executable, READER, pool, "sweep/final", tender.folder / "read"], check=True
    )
    assert snapshot(tender.folder / "read") == files

    train(tender, "sweep/final", {30: 0.4}, *reading("corpus"), out="elsewhere")
    newest = tender.json("show", "sweep/final")
    assert (newest["ref"], newest["attempt"], newest["parent"]) == (
        "sweep/final@3",
        2,
        "sweep/final@2",
    )
    assert tender.json("rm", "sweep/final", "--commands")["erased_commands"] == {"sweep/final": 2}
    tender("verify", "--deep")


def test_a_machine_knows_its_copies_of_a_version_that_has_been_renamed(tender):
    put_data(tender, "set", "base")
    tender(*jobs.run(*reading("set")), "true")
    tender("get", "base", "local")
    tender("rename", "set", "corpus")
    tender("rename", "base", "llama")
    tender("put", write(tender.folder / "next", {"rows": "more"}), "corpus")
    later = jobs.run(*reading("corpus"), name="later")
    assert tender(*later, "cat", "data/rows").stdout == "more"
    config = json.dumps({"base_model_name_or_path": "local"})
    files = {"adapter_config.json": config, "adapter_model.safetensors": WEIGHTS}
    tender("put", write(tender.folder / "lora", files), "lora")
    assert tender.json("show", "lora")["base_model"] == "llama@1"


def test_a_ref_never_comes_to_mean_other_files(tender):
    put_data(tender, "a", "a", "b")
    tender("rm", "a", "--all", "--now")
    tender("rename", "b", "a")
    assert ref_of(tender, "a") == "a@3"
    tender("rename", "a", "c")
    tender("rename", "c", "a")
    assert ref_of(tender, "a") == "a@3"
    put_data(tender, "b")
    assert ref_of(tender, "b") == "b@2"


def test_a_rename_that_would_mix_or_break_runs_is_refused(tender):
    put_data(tender, "set")
    tender(*jobs.run(name="done", out="out-done"), "sh", "-c", "echo 1 > out-done/log")
    with jobs.running(tender) as job:
        assert "sft is running" in tender("rename", "sft", "new", status=1).stderr
        assert "sft is running" in tender("rm", "sft", "--run", status=1).stderr
        job.end()
    for old, new, said in [
        ("set", "done", "in use"),
        ("done", "done/again", "overlap"),
        ("done/output", "logs", "part of the run done"),
        ("missing", "new", "nothing is stored"),
        ("done", "x" * 250, "too long"),
    ]:
        assert said in tender("rename", old, new, status=1).stderr


def test_a_run_that_is_removed_whole_frees_its_name_and_can_come_back(tender):
    train(tender, "sweep/a", {10: 0.9, 20: 0.5})
    assert tender.json("rm", "sweep/a", "--run", "--dry-run")["runs"] == ["sweep/a"]
    tender("rm", "sweep/a", "--run")
    assert tender.json("ls") == [] and "sweep/a" not in tender("status").stdout
    assert "undelete sweep/a/" in tender("get", "sweep/a", "got", status=1).stderr
    tender("undelete", "sweep/a/")
    assert [one["ref"] for one in stored(tender, "sweep/a")] == ["sweep/a@1", "sweep/a@2"]

    tender("rm", "sweep/", "--run")
    train(tender, "sweep/a", {5: 0.7}, out="new")
    assert sorted(path.name for path in (tender.folder / "new").iterdir()) == ["checkpoint-5"]
    assert (stored_steps(tender, "sweep/a"), tender.json("cost", "sweep/a")["attempts"]) == ([5], 1)
    assert "in use again" in tender("undelete", "sweep/a/", status=1).stderr
    tender("tidy", "sweep/a", "--apply", "--empty-trash")
    assert tender.json("ls", "--trash") == []
    assert jobs.holds(jobs.fetch(tender, "sweep/a"), jobs.read(tender.folder / "new/checkpoint-5"))


def test_a_removed_run_stays_removed_when_its_sweep_is_renamed(tender):
    train(tender, "sweep/a", {10: 0.9, 20: 0.5})
    tender("rm", "sweep/a@1")
    tender("rm", "sweep/a", "--run")
    tender("rename", "sweep", "old")
    assert "old/a" not in tender("status").stdout
    assert [one["ref"] for one in tender.json("undelete", "old/a/")] == ["old/a@2"]


@pytest.mark.parametrize("is_removed", [False, True])
def test_what_a_dead_machine_had_not_stored_follows_its_run(tender, pool, is_removed):
    with jobs.running(tender) as job:
        job.save(10)
        jobs.wait_for_step(tender, 10)
        pool.rename(tender.folder / "away")
        job.save(20)
        jobs.wait_for_spool(tender, "checkpoint-20")
        job.crash()
    (tender.folder / "away").rename(pool)
    tender("tidy", "--apply", "--abandoned-after", "0s")
    tender(*(["rm", "sft", "--run"] if is_removed else ["rename", "sft", "moved"]))
    train(Tender(tender.folder / "other", TENDER_POOL=str(pool)), "sft", {5: 0.5}, status=1)
    tender("flush")
    assert (stored_steps(tender), [one["ref"] for one in tender.json("ls")][-1]) == ([5], "sft@2")
    if is_removed:
        assert [one["step"] for one in tender.json("ls", "--trash")] == [10, 20]
    else:
        assert [(one["step"], one["complete"]) for one in stored(tender, "moved")] == [
            *[(10, True), (20, True)]
        ]
