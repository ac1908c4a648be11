"""Metrics, notes, `@best`, rules that use scores, and `watch`."""

import io
import json
import re
import subprocess
import sys
import time

import pytest
from support import jobs
from support.command import Tender
from support.jobs import stored, stored_steps
from support.scores import apply_rule, ref_of, scored_checkpoint, sweep, train
from support.trees import write


def test_a_sweep_is_ranked_by_the_best_checkpoint_of_each_run(tender):
    sweep(tender)
    jobs.train(tender, 5, name="sweep/unscored")
    ranked = tender.json("ls", "sweep/", "--sort", "eval_loss")
    assert [(row["ref"], row["metrics"].get("eval_loss")) for row in ranked] == [
        *[("sweep/b@3", 0.4), ("sweep/a@2", 0.5), ("sweep/c@2", 0.85), ("sweep/unscored@1", None)]
    ]
    assert tender.json("ls", "sweep/", "--sort", "eval_loss:max")[0]["ref"] == "sweep/c@1"
    own = tender.json("ls", "sweep/a", "--sort", "eval_loss")
    assert [row["step"] for row in own] == [20, 30, 10]
    heading, first, *_ = tender("ls", "sweep/a").stdout.splitlines()
    assert heading.split()[3] == "eval_loss" and first.split()[3] == "0.9000"
    assert "`eval_loss`?" in tender("ls", "sweep/", "--sort", "evl_loss", status=1).stderr
    assert "score:min or score:max" in tender("ls", "sweep/", "--sort", "score", status=2).stderr

    page = tender("report", "sweep/", "-o", "-").stdout
    assert page.index(">0.4000<") < page.index(">0.5000<") < page.index(">0.8500<")
    tender("rm", "sweep/a@1", "--now")
    page = tender("report", "sweep/a", "-o", "-").stdout
    assert page.count('class="dot') == 2 and 'title="sweep/a@2, step 20: 0.5000"' in page
    # The line still goes through the checkpoint that is gone.
    assert page.partition('class="lines"')[2].partition("</svg>")[0].count("L") == 2


def test_a_run_with_several_series_has_one_row_in_its_sweeps_ranking(tender):
    for name, loss in (("a", 0.1), ("b", 0.3)):
        with jobs.running(tender, name=f"sweep/{name}", out=name) as job:
            for file, step, own in (("best.pt", 1, loss), ("last.pt", 2, loss + 0.1)):
                state = {"step": step, "val_loss": own, "param_groups": []}
                job.write({file: jobs.torch_file(state, name + file)})
            job.end()
    ranked = tender.json("ls", "sweep/", "--sort", "val_loss")
    assert [row["metrics"]["val_loss"] for row in ranked] == [0.1, 0.3]


def reported(tender, *options):
    """The headline of a sweep's page, and each run's best value, step and version."""
    page = tender("report", "sweep/", *options, "-o", "-").stdout
    rows = re.findall(r"<tr.*?</tr>", page.partition("<tbody>")[2].partition("</table>")[0])
    table = [tuple(re.findall(r">([^<>]+)</td>", row)[:4]) for row in rows]
    return re.search(r", in (sweep/[^<]*)<", page)[1], table


def test_the_report_names_the_checkpoint_that_best_means(tender):
    sweep(tender)
    tender("rm", "sweep/b@3")
    best, rows = reported(tender)
    assert rows[:2] == [("b", "0.4000", "30", "not kept"), ("a", "0.5000", "20", "@2")]
    assert best == ref_of(tender, "sweep/@best=eval_loss") == "sweep/a@2"


def test_the_report_ranks_a_run_by_all_its_series(tender):
    import torch

    for name, loss in (("sweep/a", 0.5), ("sweep/b", 0.25)):
        with jobs.running(tender, name=name, out=f"out-{name}") as job:
            for path, scores in (("ckpt_10.pt", {}), ("best.pt", {"val_loss": loss})):
                state = {"model": {"fc.weight": torch.randn(4)}, "optimizer": {}, "step": 10}
                torch.save(state | scores, saved := io.BytesIO())
                job.write({path: saved.getvalue()})
            job.end()
    best, rows = reported(tender, "--metric", "val_loss")
    assert best == ref_of(tender, "sweep/@best=val_loss") == "sweep/b/best@1"
    assert rows == [("b", "0.2500", "10", "best@1"), ("a", "0.5000", "10", "best@1")]


def test_the_report_ranks_no_run_by_nan_weights_that_are_gone(tender):
    history = [{"step": 10, "eval_loss": 0.5}, {"step": 20, "eval_loss": 0.1}]
    diverged = {"model.safetensors": jobs.safetensors_file(0)[:-4096] + b"\xff" * 4096}
    with jobs.running(tender, name="sweep/a") as job:
        for step, change in ((10, {}), (20, diverged)):
            job.write(scored_checkpoint(step, history) | change, f"checkpoint-{step}")
            jobs.wait_for_step(tender, step, "sweep/a")
        job.end()
    tender("rm", "sweep/a@2", "--now")
    assert reported(tender)[1] == [("a", "0.5000", "10", "@1")]


def test_the_report_ranks_no_run_by_checkpoints_that_were_not_its_own(tender):
    folder = write(tender.folder / "checkpoint-5", jobs.trainer_checkpoint(5))
    for name in ("sweep/a/teacher", "sweep/b"):
        tender("put", folder, name, "--metric", "eval_loss=0.1")
        tender("rm", name, "--all", "--now")
    train(tender, "sweep/a", {10: 0.9})
    train(tender, "elsewhere", {10: 0.5})
    tender("rename", "elsewhere", "sweep/b")
    assert reported(tender)[1] == [("b", "0.5000", "10", "@2"), ("a", "0.9000", "10", "@1")]


def test_best_is_a_ref_for_every_command(tender):
    sweep(tender)
    assert ref_of(tender, "sweep/a@best=eval_loss") == "sweep/a@2"
    assert ref_of(tender, "sweep/a@best=eval_loss:max") == "sweep/a@1"
    best = "sweep/@best=eval_loss:min"
    assert tender.json("get", best, "got")["ref"] == "sweep/b@3"
    assert json.loads(tender("cat", f"{best}:trainer_state.json").stdout)["global_step"] == 30
    tender(*jobs.run("--data", f"{best}:model", "--stage", name="next"), "true")
    assert tender.json("show", best)["used_by_runs"] == ["next"]
    assert tender("tag", best, "chosen").stdout == "sweep/b@chosen is sweep/b@3\n"
    tender("rm", "sweep/c@1")
    assert "not in the trash" in tender("undelete", best, status=1).stderr
    tender("rm", best)
    assert ref_of(tender, best) == "sweep/a@2"
    assert "sweep/@best=eval_loss" in tender("show", "sweep@best=eval_loss", status=1).stderr


def test_a_checkpoint_with_nan_weights_is_never_the_best(tender):
    for step, data, loss in ((1, None, "0.5"), (2, b"\xff" * 4096, "0.1")):
        header = jobs.safetensors_file(step)[:-4096]
        files = {"model.safetensors": header + (data or bytes(4096))}
        folder = write(tender.folder / f"m{step}", files)
        tender("put", folder, "net", "--step", str(step), "--metric", f"loss={loss}")
    assert ref_of(tender, "net@best=loss") == "net@1"
    assert "(NaN)" in tender("ls", "net").stdout.splitlines()[2]


def test_a_value_from_an_earlier_step_says_so_and_counts_once(tender):
    train(tender, "sweep/a", {10: 0.3, 20: None, 30: 0.5, 40: 0.9})
    assert [one["metric_steps"] for one in stored(tender, "sweep/a")] == [
        *({}, {"eval_loss": 10}, {}, {})
    ]
    assert "0.3000 (step 10)" in tender("ls", "sweep/a").stdout.splitlines()[2]
    assert ref_of(tender, "sweep/a@best=eval_loss") == "sweep/a@1"
    apply_rule(tender, 'keep = "best=2:eval_loss"')
    tender("tidy", "--apply")
    assert stored_steps(tender, "sweep/a") == [10, 30, 40]


def test_scalar_tensors_and_numpy_floats_are_metrics_and_weights_are_not(tender):
    import numpy
    import torch

    weights = {"scale": torch.tensor(2.0), "fc.weight": torch.ones(2)}
    scores = {"val_loss": torch.tensor(0.25), "auc": numpy.float64(0.75), "rows": torch.ones(2)}
    table = {"f1": torch.tensor([0.5], dtype=torch.bfloat16), "bad": torch.tensor(torch.nan)}
    torch.save({"model": weights, "step": 3, "metrics": table} | scores, tender.folder / "ckpt.pt")
    torch.save(weights, tender.folder / "step-3.pt")
    found = tender.json("put", "ckpt.pt", "whole")["metrics"]
    assert found == {"val_loss": 0.25, "auc": 0.75, "f1": 0.5}
    assert tender.json("put", "step-3.pt", "bare")["metrics"] == {}


def test_what_a_rollback_left_behind_is_marked(tender):
    train(tender, "a", {10: 0.9, 20: 0.8, 30: 0.7})
    train(tender, "a", {25: 0.6, 35: 0.5}, "--from", "a@step=20")
    abandoned = lambda: [one["step"] for one in stored(tender, "a") if one["abandoned"]]  # noqa: E731
    assert abandoned() == [30]
    assert tender("ls", "a").stdout.count("(abandoned)") == 1
    train(tender, "a", {40: 0.4}, "--from", "a@step=30")
    assert abandoned() == [25, 35]
    train(tender, "a", {5: 0.4}, "--fresh")
    assert abandoned() == [10, 20, 30, 25, 35, 40]


def test_notes_replace_scores_add_messages_and_outlast_a_strip_and_a_copy(tender):
    train(tender, "sweep/a", {10: 0.9, 20: 0.5})
    tender("note", "sweep/a@1", "--metric", "eval_loss=0.2", "--metric", "acc=3e-1", "-m", "-first")
    tender("note", "sweep/a@1", "--metric", "acc=0.7", "-m", "two\nlines")
    apply_rule(tender, 'keep_optimizer = "last=1"')
    tender("tidy", "--apply", "--empty-trash")
    # The evaluator still knows it by its first number.
    assert tender.json("note", "sweep/a@1", "--metric", "late=1")["ref"] == "sweep/a@3"
    tender("tag", "sweep/a@3", "chosen")
    other = Tender(tender.folder / "other", TENDER_POOL=str(tender.folder / "other/pool"))
    other("init")
    tender("copy", "sweep/@best=eval_loss", "--to", other.variables["TENDER_POOL"])
    for where in (tender, other):
        shown = where.json("show", "sweep/a@chosen")
        assert shown["metrics"] == {"eval_loss": 0.2, "acc": 0.7, "late": 1}
        assert [message["text"] for message in shown["messages"]] == ["-first", "two\nlines"]


def test_what_a_fresh_start_left_behind_is_not_the_best(tender):
    train(tender, "sweep/a", {10: 0.1, 20: 0.2})
    train(tender, "sweep/b", {10: 0.6})
    tender(*jobs.run("--fresh", name="sweep/a", out="empty"), "false", status=1)
    assert ref_of(tender, "sweep/@best=eval_loss") == "sweep/b@1"
    assert reported(tender)[1][1] == ("a", "0.1000", "10", "@1 (abandoned)")
    assert "sweep/a@1 is abandoned" in tender("get", "sweep/a@best=eval_loss", "got").stderr

    train(tender, "sweep/a", {30: 0.5, 40: 0.7}, out="empty")
    ranked = tender.json("ls", "sweep/a", "--sort", "eval_loss")
    assert [row["step"] for row in ranked] == [30, 40, 10, 20]
    assert ref_of(tender, "sweep/@best=eval_loss") == reported(tender)[0] == "sweep/a@3"
    apply_rule(tender, 'keep_across = "best=1:eval_loss"')
    tender("tidy", "--apply")
    assert stored_steps(tender, "sweep/a") == [10, 30]
    tender("rm", "sweep/a@1", "--now")
    assert reported(tender)[1][0] == ("a", "0.5000", "30", "@3")


@pytest.mark.parametrize(
    "words, status, said",
    [
        ([], 2, "a metric or a message"),
        (["--metric", "acc"], 2, "NAME=VALUE"),
        (["--metric", "acc=0,9"], 2, "plain number"),
        (["--metric", "acc=nan"], 1, "finite"),
        (["--metric", "a=1,b=2"], 2, "--metric for each"),
        (["--metric", "=1"], 1, "name"),
        (["-m", "x" * 5000], 1, "4096 bytes"),
    ],
)
def test_a_bad_note_is_refused(tender, words, status, said):
    tender("put", write(tender.folder / "data", {"a": "a"}), "set")
    assert said in tender("note", "set", *words, status=status).stderr
    assert tender.json("show", "set")["metrics"] == {}


def test_a_rule_keeps_the_best_of_a_sweep_and_what_an_unfinished_run_needs(tender):
    sweep(tender)
    train(tender, "sweep/died", {10: 2.0, 20: 3.0}, status=1)
    train(tender, "other", {10: 0.1, 20: 0.2})
    tender("tag", "sweep/c@1", "baseline")
    apply_rule(tender, 'keep_across = "best=2:eval_loss"', 'keep_optimizer = "until_finished"')
    tender("tidy", "--apply")
    kept = {
        name: [(one["step"], one["resumable"]) for one in stored(tender, name)]
        for name in ("sweep/a", "sweep/b", "sweep/c", "sweep/died", "other")
    }
    assert kept == {
        "sweep/a": [(20, False)],
        "sweep/b": [(30, False)],
        "sweep/c": [(10, True)],
        "sweep/died": [(20, True)],
        "other": [(10, True), (20, True)],
    }
    assert tender("tidy").stdout == "nothing to tidy\n"
    # A run whose best has been pruned is still ranked by it.
    assert ">0.8500<" in tender("report", "sweep/", "-o", "-").stdout


def test_a_run_drops_its_optimizer_state_as_it_finishes_and_not_before(tender):
    rule = ("--keep-optimizer", "until_finished")
    train(tender, "a", {10: 0.9, 20: 0.5}, *rule, status=1)
    assert [one["resumable"] for one in stored(tender, "a")] == [True, True]
    train(tender, "a", {30: 0.4}, *rule)
    assert [one["stripped"] for one in stored(tender, "a")] == [True] * 3


def test_a_checkpoint_waits_for_its_evaluator(tender):
    jobs.train(tender, 10, 20, 30, 40, 50, name="sweep/a")
    apply_rule(tender, 'keep = "best=1:acc"')
    for step, score in ((10, 0.5), (20, 0.7)):
        tender("note", f"sweep/a@step={step}", "--metric", f"acc={score}")
    tender("tidy", "--apply")
    assert stored_steps(tender, "sweep/a") == [20, 30, 40, 50]
    tender("note", "sweep/a@step=30", "--metric", "acc=0.9")
    apply_rule(tender, 'keep = "best=1:acc"', 'wait_for_scores = "0"')
    tender("tidy", "--apply")
    assert stored_steps(tender, "sweep/a") == [30, 50]


def test_tidy_and_undelete_take_a_prefix(tender):
    for name in ("sweep/a", "sweep/b", "sweep/bb"):
        train(tender, name, {10: 0.9, 20: 0.5})
    tender("rm", "sweep/a@1")
    apply_rule(tender, 'keep = "last=1"')
    tender("tidy", "sweep/b", "--apply", "--empty-trash")
    assert [stored_steps(tender, f"sweep/{run}") for run in ("b", "bb")] == [[20], [10, 20]]
    assert [one["ref"] for one in tender.json("ls", "--trash")] == ["sweep/a@1"]
    tender("verify", "--deep")
    tender("tidy", "sweep/", "--apply")
    assert [one["ref"] for one in tender.json("undelete", "sweep/")] == ["sweep/a@1"]
    assert [one["ref"] for one in tender.json("undelete", "sweep/")] == ["sweep/bb@1"]
    assert "nothing is stored" in tender("tidy", "swep/", status=1).stderr


def test_watch_gives_each_checkpoint_once_and_carries_on(tender):
    assert tender("watch", "sweep/", "--once").stdout == ""
    train(tender, "sweep/a", {10: 0.9, 20: 0.5}, status=1)
    tender("put", write(tender.folder / "data", {"a": "a"}), "sweep/data")
    assert tender("watch", "sweep/", "--once").stdout == "sweep/a@1\nsweep/a@2\n"
    assert tender("watch", "sweep", "--once").stdout == "sweep/a@1\nsweep/a@2\n"
    assert tender("watch", "sweep/a", "--once", "--new-only").stdout == ""
    apply_rule(tender, 'keep_optimizer = "last=1"')
    train(tender, "sweep/a", {30: 0.4})
    assert stored(tender, "sweep/a")[0]["stripped"]
    newest = ref_of(tender, "sweep/a@step=30")
    for name in ("sweep/", "sweep/a"):
        assert tender("watch", name, "--once").stdout == f"{newest}\n"
        assert tender("watch", name, "--once").stdout == ""


def test_watch_runs_a_command_as_checkpoints_come_and_retries_a_failure(tender):
    code = "import os, sys; print(sys.argv[1], os.environ['TENDER_REF'], flush=True)\n"
    code += "sys.exit(sys.argv[1].endswith('@1') and not os.path.exists('fixed'))"
    command = ["--every", "0.1s", "--", sys.executable, "-c", code, "--ref={}"]
    name, streams = "a; b", {"stdout": subprocess.PIPE, "text": True}
    with (
        jobs.running(tender, name=name) as job,
        jobs.process_group(tender, "watch", name, "--until-done", *command, **streams) as watch,
    ):
        for number in (1, 2):
            job.write(scored_checkpoint(number, []), f"checkpoint-{number}")
            assert watch.stdout.readline() == f"--ref={name}@{number} {name}@{number}\n"
        job.end()
        assert watch.wait(60) == 1
    write(tender.folder, {"fixed": ""})
    assert tender("watch", name, "--once", *command).stdout == f"--ref={name}@1 {name}@1\n"


def test_a_sweep_counts_saves_and_keeps_each_winner_whole(tender):
    for name, loss in (("a", 0.1), ("b", 0.3), ("c", 0.4)):
        with jobs.running(tender, name=f"sweep/{name}", out=name) as job:
            for step, value in ((1, loss), (2, 0.9)):
                scored = {"step": step, "val_loss": value}
                files = {
                    f"generator_step{step}.pt": jobs.torch_file(scored, f"{name} g {step}"),
                    f"critic_step{step}.pt": jobs.torch_file(scored, f"{name} c {step}"),
                    f"optimizer_step{step}.pt": jobs.torch_file({"param_groups": []}, step),
                }
                job.write(files)
                jobs.wait_for_step(tender, step, f"sweep/{name}")
            job.end()
    assert "optimizer" not in tender("watch", "sweep/", "--once").stdout
    assert ref_of(tender, "sweep/@best=val_loss") == "sweep/a@1"
    apply_rule(tender, 'keep_across = "best=2:val_loss"')
    tender("tidy", "--apply")
    kept = [row for row in tender.json("ls", "sweep/") if row["kind"] == "checkpoint"]
    assert [row["name"][:7] for row in kept] == ["sweep/a"] * 3 + ["sweep/b"] * 3
    assert all(row["ref"].endswith("@1") for row in kept)


def test_a_repeated_evaluation_is_no_score_for_a_checkpoint_that_awaits_one(tender):
    train(tender, "sweep/a", {10: 0.9, 20: None})
    train(tender, "sweep/b", {10: 0.1})
    apply_rule(tender, 'keep_across = "best=1:eval_loss"', 'wait_for_scores = "1d"')
    tender("tidy", "--apply")
    assert stored_steps(tender, "sweep/a") == [20]


def test_until_finished_is_only_for_optimizer_state(tender):
    said = tender(*jobs.run("--keep", "last=3,until_finished"), "true", status=2).stderr
    assert "--keep-optimizer" in said


def test_a_whole_checkpoint_can_be_the_best_though_its_save_lacks_a_file(tender):
    def save(step, loss):
        state = {"step": step, "val_loss": loss, "optimizer": {"param_groups": []}}
        job.write({f"step-{step}.ckpt": jobs.torch_file(state, step)})
        job.write({"critic.pt": jobs.plain_checkpoint(step)})

    with jobs.running(tender, name="sweep/a") as job:
        for step in (1, 2):
            save(step, 0.9)
            jobs.wait_for_step(tender, step, "sweep/a")
        # The job writes over `critic.pt` before Tender has seen it.
        with job.unwatched():
            save(3, 0.1)
            time.sleep(jobs.AWAY_SECONDS)
            save(4, 0.5)
        job.end()
    best = tender.json("show", "sweep/@best=val_loss")
    assert (best["step"], best["complete"]) == (3, False)
    assert best["ref"] in tender("watch", "sweep/a", "--once").stdout.split()
    apply_rule(tender, 'keep_across = "best=1:val_loss"')
    tender("tidy", "--apply")
    assert stored_steps(tender, "sweep/a") == [3]


def test_a_scored_file_keeps_its_score_though_an_unscored_one_has_its_bytes(tender):
    with jobs.running(tender) as job:
        job.write({"last.ckpt": jobs.plain_checkpoint(1)})
        jobs.wait_for_step(tender, 1)
        job.write({"epoch=0-val_loss=0.50.ckpt": jobs.plain_checkpoint(1)})
        job.end()
    assert tender.json("show", f"{jobs.RUN}@best=val_loss")["metrics"]["val_loss"] == 0.5
