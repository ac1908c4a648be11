"""Keep rules, in the settings and on a run: what goes, what survives, and what that frees."""

import json
import os
import struct
import time

import pytest
from support import cluster, jobs
from support import proxy as faults
from support.command import Tender
from support.jobs import RUN, running, stored, stored_steps, wait_for_step
from support.pools import (
    DAY,
    actions,
    age,
    apply_settings,
    assert_reads_back,
    checkpoint,
    put,
    put_checkpoint,
    refs,
    stored_bytes,
    tidy_as_predicted,
)
from support.servers import wait_until
from support.trees import noise, write

NO_TRASH = '[trash]\nkeep_pruned = "0"\n'


def rule(keep, **more):
    keys = {"kind": "checkpoint", "keep": keep, **more}
    return "[[rule]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def train(tender, steps, *options, name=RUN, best=None):
    with running(tender, "--again", *options, name=name, out=f"out-{name}") as job:
        for step in steps:
            job.save(step, best)
        return job.end()


def test_without_a_rule_everything_is_kept(tender, pool):
    train(tender, [1, 2, 3])
    age(pool, 1000 * DAY)
    assert tender("tidy", "--apply").stdout == "nothing to tidy\n"
    assert stored_steps(tender) == [1, 2, 3]


def test_a_run_prunes_as_it_goes_and_what_it_prunes_stays_a_day(tender, pool):
    with running(tender, "--keep", "last=2,log") as job:
        for step in [500, 1000, 1500, 2500, 3000, 3500]:
            job.save(step)
        job.wait_until_said("pruned")
        wait_until(lambda: stored_steps(tender) == [1000, 2500, 3000, 3500], "the pruning")
        job.end()
    trash = tender.json("ls", RUN, "--trash")
    assert [(row["step"], row["pruned_by"]) for row in trash] == [
        (500, "keep last=2,log"),
        (1500, "keep last=2,log"),
    ]
    kept = next(
        line for line in tender.json("cost", RUN)["lines"] if "checkpoint" in line["component"]
    )
    assert kept["quantity"] == stored_bytes(pool)

    age(pool, 0.9 * DAY)
    assert tender.json("tidy", "--apply")["plan"]["expire"] == []
    age(pool, 0.2 * DAY)
    assert actions(tender.json("tidy", "--apply")["plan"]) == [("expire", "sft@1", "sft@3")]


def test_a_run_reclaims_its_own_space_and_no_one_elses(tender, pool):
    apply_settings(tender, '[trash]\nkeep = "0"\n' + rule("last=1", name="other"))
    for step in (1, 2):
        put_checkpoint(tender, "other", step)
    put(tender, "removed", {"a": noise(1000)})
    tender("rm", "removed@1")
    before = stored_bytes(pool)
    with running(tender, "--keep", "last=1") as job:
        for step in range(1, 5):
            job.write(checkpoint(step, 100_000), f"checkpoint-{step}")
            wait_for_step(tender, step)
        wait_until(lambda: stored_bytes(pool) - before < 170_000, "the space")
        job.end()
    assert (refs(tender, "--trash"), stored_steps(tender, "other")) == (["removed@1"], [1, 2])
    tender("verify", "--deep")


def test_many_nodes_prune_and_strip_their_joined_checkpoints(tender):
    with cluster.Cluster(tender) as machines:
        nodes = machines.launch("ab", "--keep", "last=2", "--keep-optimizer", "last=1")
        for step in (10, 20, 30):
            cluster.trainer(step).write(nodes)
            wait_for_step(tender, step)
        cluster.end(nodes)
        stripped = cluster.trainer(20).files
        del stripped["optimizer.pt"]
        assert machines.versions() == [stripped, cluster.trainer(30).files]
    assert [row["nonfinite"]["nans"] for row in stored(tender)] == [0, 0]


def test_a_pruned_run_resumes_with_the_best_checkpoint_that_the_trainer_names(tender):
    apply_settings(tender, NO_TRASH)
    with running(tender, "--keep", "last=1") as job:
        for step in [10, 20, 30, 40]:
            job.save(step, best=min(step, 20))
        job.end()
    jobs.lose_machine(tender)
    with running(tender, "--again") as job:
        assert sorted(os.listdir(tender.folder / "out")) == ["checkpoint-20", "checkpoint-40"]
        job.load(40)
        job.save(50)
        assert "this one ends that rule" in job.end()
    assert stored_steps(tender) == [20, 40, 50]


def test_rules_add_up_and_match_by_name_and_kind(tender):
    for name in ["team/a", "team/b", "solo"]:
        for step in [1000, 1500, 1700, 1800]:
            put_checkpoint(tender, name, step)
    for edition in "123":
        put(tender, "team/data", {"a": edition})
    said = apply_settings(tender, rule("last=1", name="team") + rule("log,last=2", name="*/b"))
    assert [line.split()[:2] for line in said.splitlines()[1:3]] == [
        ["prune", "team/a@1-3"],
        ["prune", "team/b@2"],
    ]
    assert refs(tender, "--trash") == []
    tender("tidy", "--apply")
    assert refs(tender, "--trash") == ["team/a@1", "team/a@2", "team/a@3", "team/b@2"]


def test_a_runs_rule_adds_to_the_teams(tender):
    apply_settings(tender, rule("every=20"))
    train(tender, [10, 20, 30, 35, 38], "--keep", "last=2")
    assert stored_steps(tender) == [20, 35, 38]
    assert "rule:    --keep last=2\n" in tender("status", RUN).stdout


def test_each_lineage_and_each_series_keeps_its_own(tender):
    train(tender, [10, 20, 30])
    with running(tender, "--from", "sft@step=10", "--keep", "last=1", out="out-sft") as job:
        job.load(10)
        for step in [15, 25]:
            job.save(step)
            job.write({f"ema_{step}.pt": jobs.plain_checkpoint(step)})
        job.end()
    assert [(row["lineage"], row["step"]) for row in stored(tender)] == [(1, 30), (2, 25)]
    assert stored_steps(tender, "sft/ema") == [25]


def test_an_age_is_the_stores_and_never_takes_the_newest(tender, pool):
    apply_settings(tender, rule("within=7 days", kind="derived"))
    for edition in "123":
        put(tender, "tokens", {"a": edition}, "--kind", "derived")
        age(pool, 3 * DAY)
    assert actions(tender.json("tidy", "--apply")["plan"]) == [("prune", "tokens@1")]
    age(pool, 100 * DAY)
    tender("tidy", "--apply")
    assert refs(tender, "tokens") == ["tokens@3"]


def test_the_best_are_chosen_by_a_metric_that_the_framework_logged(tender):
    with running(tender, "--keep", "best=2:eval_loss") as job:
        for step, loss in enumerate([0.9, 0.3, 0.8, 0.2, 0.7, 0.6], 1):
            state = {"global_step": step, "log_history": [{"eval_loss": loss}]}
            files = checkpoint(step) | {"trainer_state.json": json.dumps(state).encode()}
            job.write(files, f"checkpoint-{step}")
        job.end()
    assert stored_steps(tender) == [2, 4, 6]
    said = train(tender, [1, 2, 3], "--keep", "best=1:score:max", name="typo")
    assert "keeps every version until one has that metric" in said
    assert stored_steps(tender, "typo") == [1, 2, 3]


def test_a_diverged_run_keeps_its_last_finite_checkpoint(tender):
    with running(tender, "--keep", "last=2", "--keep-optimizer", "last=1") as job:
        for step in range(1, 7):
            files = checkpoint(step)
            if step > 2:
                weights = files["model.safetensors"]
                files["model.safetensors"] = weights[:-4] + struct.pack("<f", float("nan"))
            job.write(files, f"checkpoint-{step}")
        assert "its weights have 1 NaN or infinite value" in job.end()
    kept = [(row["step"], row["nonfinite"]["nans"], row["resumable"]) for row in stored(tender)]
    assert kept == [(2, 0, True), (5, 1, False), (6, 1, True)]


def test_files_that_are_not_read_again_do_not_keep_an_old_count_of_nans(tender):
    source = write(tender.folder / "model", {"config.json": "{}"})
    os.utime(source / "config.json", (0, 0))
    time.sleep(2.1)
    for value in ["1", "nan", "1", "-inf"]:
        weights = jobs.safetensors_file(value)[:-4] + struct.pack("<f", float(value))
        tender("put", write(source, {"model.safetensors": weights}), "m", "--kind", "model")
    counts = [tuple(row["nonfinite"].values()) for row in stored(tender, "m")]
    assert counts == [(0, 0), (1, 0), (0, 0), (0, 1)]


def test_the_best_that_a_put_checkpoint_names_is_kept(tender):
    for step in (1, 2, 3):
        folder = write(tender.folder / f"checkpoint-{step}", jobs.trainer_checkpoint(step, best=1))
        tender("put", folder, RUN)
    apply_settings(tender, rule("last=1"))
    assert actions(tender.json("tidy")["plan"]) == [("prune", "sft@2")]


def test_an_origin_is_held_while_a_fork_restores_it(tmp_path, proxy, bucket):
    tender = Tender(tmp_path, TENDER_POOL=f"s3://{bucket}?endpoint={proxy.endpoint}")
    tender("init")
    train(tender, [10, 20], name="base")
    apply_settings(tender, rule("last=1"))
    plans = []
    proxy.inject(
        faults.hold(lambda: plans.append(tender.json("tidy", "--apply")["plan"])),
        lambda request: request.method == "GET" and request.path.endswith(".pack"),
        times=1,
    )
    tender(*jobs.run("--from", "base@1"), "false", status=1)
    assert ([actions(plan) for plan in plans], refs(tender, "--trash")) == ([[]], [])


def test_a_tag_saves_a_version_even_after_it_was_pruned(tender):
    sources = [put_checkpoint(tender, "sft", step) for step in (1, 2, 3)]
    tender("tag", "sft@1", "paper")
    apply_settings(tender, rule("last=1", keep_optimizer="last=1"))
    assert actions(tender.json("tidy", "--apply")["plan"]) == [("prune", "sft@2")]
    assert "tender tag" in tender("undelete", "sft@2").stderr
    tender("tag", "sft@2", "rescued")
    assert tender("tidy", "--apply").stdout == "nothing to tidy\n"
    assert_reads_back(tender, "sft@paper", sources[0])


def test_what_an_open_run_reads_or_began_from_survives_until_it_ends(tender):
    train(tender, [10, 20, 30], name="base")
    for edition in "123":
        put(tender, "data", {"a": edition})
    with running(tender, "--from", "base@step=10") as job:
        job.do("assert os.system('tender get data@2 ../data >&2') == 0")
        job.load(10)
        job.save(11)
        wait_for_step(tender, 11)
        apply_settings(tender, rule("last=1", kind=["checkpoint", "dataset"]))
        tender("tidy", "--apply")
        assert refs(tender, "--trash") == ["base@2", "data@1"]
        job.end()
    assert actions(tender.json("tidy")["plan"]) == [("prune", "base@1"), ("prune", "data@2")]


def test_a_fork_that_has_saved_nothing_yet_keeps_its_origin(tender):
    train(tender, [10, 20], name="base")
    with running(tender, "--from", "base@step=10") as job:
        job.die()
    apply_settings(tender, NO_TRASH + rule("last=1"))
    assert tender("tidy", "--apply").stdout == "nothing to tidy\n"


@pytest.mark.parametrize("named_by", ["folder", "name", "flag"])
def test_the_base_model_of_a_kept_adapter_survives(named_by, tender):
    def put_model(seed):
        put(tender, "org/llama", {"model.safetensors": jobs.safetensors_file(seed)}, "--kind=model")

    put_model(1)
    put_model(2)
    tender("get", "org/llama@2", "downloaded")
    base = {"folder": "downloaded", "name": "/models/llama", "flag": "elsewhere"}[named_by]
    adapter = {
        "adapter_model.safetensors": jobs.safetensors_file("adapter"),
        "adapter_config.json": json.dumps({"base_model_name_or_path": base}).encode(),
    }
    if named_by == "flag":
        put(tender, "lora", adapter, "--base", "org/llama@2")
    else:
        with running(tender, name="lora") as job:
            job.write(adapter, "step-5")
            job.end()
    tender("init", "other")
    assert "copy that first" in tender("copy", "lora", "--to", "other").stderr
    tender("copy", "org/llama", "--to", "other", "--as", "llama")
    assert tender.json("copy", "lora", "--to", "other")["adapts"] == "llama@1"
    put_model(3)
    apply_settings(tender, rule("last=1", kind="model"))
    assert actions(tender.json("tidy", "--apply")["plan"]) == [("prune", "org/llama@1")]
    assert "base model of lora@1" in tender("rm", "org/llama@2").stderr
    tender("undelete", "org/llama@2")
    tender("rm", "lora", "--all")
    assert actions(tender.json("tidy")["plan"]) == [("prune", "org/llama@2")]


@pytest.mark.parametrize("options, snapshots", [([], 3), (["--keep", "last=1"], 1)])
def test_under_a_rule_snapshots_of_the_output_give_way_to_the_last(options, snapshots, tender):
    with running(tender, "--output-every", "0.2", *options) as job:
        for number in (1, 2):
            job.write({"train.log": b"a line\n" * number})
            wait_until(
                lambda n=number: f"sft/output@{n}" in str(stored(tender, "sft/output")), "it"
            )
        job.end()
    assert len(stored(tender, "sft/output")) == snapshots
    assert tender("cat", "sft/output", "train.log").stdout == "a line\n" * 2


def test_old_paths_expire_from_a_runs_output(tender, pool):
    files = {"eval/old.jsonl": noise(400_000), "a/debug.log": noise(90_000, 1), "README": b"kept"}
    with running(tender) as job:
        job.write({"old.jsonl": files["eval/old.jsonl"], "new.jsonl": b"{}"}, "eval")
        job.write({"debug.log": files["a/debug.log"]}, "a")
        job.write({"README": files["README"]})
        job.do("os.utime('eval/old.jsonl', (0, 0))", "os.utime('a/debug.log', (0, 0))")
        job.end()
    settings = '[[rule]]\nname = "sft"\nexpire = {{ paths = ["eval/", "*.log"], after = "{}" }}'
    assert "would prune nothing" in apply_settings(tender, settings.format("14d"))
    # The run began 15 days ago, and stored its output just now.
    for path in pool.glob("journal/*/*2.entry*"):
        os.utime(path, (0, time.time() - 15 * DAY))
    assert actions(tidy_as_predicted(tender, pool)) == [("trim", "sft/output@1")]
    assert refs(tender, "sft/output") == ["sft/output@2"]
    left = jobs.fetch(tender, "sft/output")
    assert jobs.holds(left, {"README": b"kept", "eval/new.jsonl": b"{}"})
    assert stored_bytes(pool) < 5000
    assert "a rule has left sft/output@2" in tender("get", "sft/output@1", "x", status=1).stderr
    age(pool, 15 * DAY)
    tender("tidy", "--apply")
    assert jobs.holds(jobs.fetch(tender, "sft/output"), {"README": b"kept"})


@pytest.mark.parametrize("trash", ["", NO_TRASH])
def test_the_plan_predicts_the_bytes_freed_among_shared_and_small_files(trash, tender, pool):
    files = {f"{n:04}.jpg": noise(700 + n % 900, n) for n in range(3000)}
    for edition in range(4):
        # Each edition replaces a different third of the files of the last.
        files |= {name: noise(900, f"{edition}{name}") for name in list(files)[edition::3]}
        source = put(tender, "images", files)
    apply_settings(tender, trash + rule("last=1", kind="dataset"))
    plan = tidy_as_predicted(tender, pool)
    [action] = plan["actions"]
    assert action["rule"] == "keep last=1"
    assert action["freed_bytes"] + action["freed_later_bytes"] > 2_000_000
    assert (action["freed_bytes"] > 0) == bool(trash)
    assert_reads_back(tender, "images", source)


def test_a_saving_is_the_bytes_freed_at_the_tiers_price(tender):
    for step in (1, 2, 3):
        put_checkpoint(tender, "sft", step, 2_000_000)
    apply_settings(tender, '[tier.home]\nusd_per_tb_month = "$50"\n' + rule("last=1"))
    plan = tender.json("tidy")["plan"]
    assert plan["saving_usd_per_month"] == pytest.approx(plan["freed_later_bytes"] * 50e-12)
    said = tender("tidy").stdout
    freed = plan["freed_later_bytes"] / 1e6
    assert freed == pytest.approx(5.965, abs=0.01)
    assert f"prune sft@1-2 keep last=1 {freed:.2f} MB later $0.00 $0.0003" in " ".join(said.split())
    assert "priced as $50 per TB-month" in said


def test_a_budget_warns_and_never_refuses(tender):
    apply_settings(tender, '[budget]\n"team/" = "0.1 MB"\n"other/" = "500 GiB"')
    source = write(tender.folder / "small", {"a": noise(60_000)})
    assert "budget" not in tender("put", source, "team/a").stderr
    with running(tender, name="team/sft") as job:
        job.write(checkpoint(1, 100_000), "checkpoint-1")
        assert job.end().count('"team/" take about') == 1
    assert "over their budget of 100 kB" in tender("put", source, "team/b").stderr
    assert "budget" not in tender("put", source, "other/a").stderr
    assert [row["prefix"] for row in tender.json("tidy")["over_budget"]] == ["team/"]
    assert stored_steps(tender, "team/sft") == [1]


def test_a_bad_rule_stops_the_launch(tender):
    said = tender(*jobs.run("--keep", "lsat=5"), "touch", "ran", status=2).stderr
    assert "did you mean `last`?" in said
    assert not (tender.folder / "ran").exists()


def test_a_checkpoint_is_superseded_by_twins_at_its_path(tender):
    with running(tender, "--keep", "last=2") as job:
        for step in (1, 2, 3):
            saved = jobs.plain_checkpoint(step)
            # Lightning's first `last.ckpt` differs from the checkpoint beside it.
            last = jobs.torch_file({"step": 1, "param_groups": []}, "odd") if step == 1 else saved
            job.write({f"step={step}.ckpt": saved, "last.ckpt": last})
            wait_for_step(tender, step)
            if step == 2:
                job.wait_until_said("last.ckpt is the same as")
                assert stored_steps(tender) == [1, 1, 2]
        job.end()
    assert stored_steps(tender) == [2, 3]


@pytest.mark.parametrize(("extension", "kept"), [("ckpt", [1, 3]), ("pt", [1, 2, 3])])
def test_best_prunes_unscored_checkpoints_only_beside_lightnings_scored_ones(
    tender, extension, kept
):
    with running(tender, "--keep", "last=1,best=1:val_loss") as job:
        saves = [("best", {"val_loss": 0.5}), ("last", {}), ("last", {})]
        for step, (stem, scores) in enumerate(saves, 1):
            state = {"global_step": step, "param_groups": []} | scores
            job.write({f"{stem}.{extension}": jobs.torch_file(state, step)})
            wait_for_step(tender, step)
        assert ("keeps every version" in job.end()) == (extension == "pt")
    assert [(one["path"], one["step"]) for one in stored(tender)] == [
        (f"{'best' if step == 1 else 'last'}.{extension}", step) for step in kept
    ]


def test_the_rule_that_a_run_is_told_of_keeps_its_best(tender):
    with running(tender) as job:
        for step in range(1, 7):
            state = {"step": step, "val_loss": step / 10, "param_groups": []}
            job.write({f"ckpt_{step}.pt": jobs.torch_file(state, step)})
            wait_for_step(tender, step)
        assert "launch with --keep last=5,log,best=3:val_loss\n" in job.end()


@pytest.mark.parametrize("is_killed_at_once", [False, True])
def test_a_pruned_checkpoint_comes_back_when_the_job_names_it_its_best(tender, is_killed_at_once):
    with running(tender, "--keep", "last=1") as job:
        for step in (10, 20):
            job.save(step)
            wait_for_step(tender, step)
        job.wait_until_said(f"pruned {RUN}@1")
        job.write(jobs.trainer_checkpoint(30, best=10), "checkpoint-30")
        if not is_killed_at_once:
            job.wait_until_said(f"took {RUN}@1 back from the trash")
        job.die()
    folders = {path.partition("/")[0] for path in jobs.on_a_new_machine(tender)[0]}
    assert folders == {"checkpoint-10", "checkpoint-30"}
