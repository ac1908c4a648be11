"""What an audit makes of a folder: its totals, its findings, and the paths that it exports."""

import json
import os
import shutil
import subprocess

import pytest
from support.audits import (
    age,
    checkpoints,
    exported,
    files_in,
    finding,
    found,
    kinds,
    size_of,
    trainer_run,
)
from support.command import Tender
from support.jobs import holds, plain_checkpoint, safetensors_file, torch_file
from support.namespaces import inside
from support.replays import REPLAYS
from support.trees import noise, snapshot, write

HARSH = ["--keep", "last=1", "--keep-optimizer", "last=1"]


@pytest.fixture
def tender(tmp_path):
    """With no pool."""
    return Tender(tmp_path)


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "lab").mkdir()
    return tmp_path / "lab"


def model_files(seed):
    return {"config.json": "{}", "model.safetensors": safetensors_file(0, noise(400_000, seed))}


def test_bytes_are_sorted_by_kind_run_and_age(tender, lab):
    run = trainer_run(lab / "runs/sft", [10])
    parts = {
        "dataset": {f"data/c4/raw/{index}.jsonl": noise(50_000, index) for index in range(3)},
        "derived": {"data/c4/tokenized/train.arrow": noise(90_000)},
        "model": {f"models/m/{name}": content for name, content in model_files(1).items()},
        "hub_cache": {"hub/models--org--m/blobs/abc": noise(7000)},
        "cache": {"code/__pycache__/a.pyc": noise(300)},
        "logs": {"runs/sft/events.out.tfevents.1": noise(800), "slurm-7.out": "done"},
        "other": {"code/train.py": "print()"},
    }
    for files in parts.values():
        write(lab, files)
    age(lab / "models", 400)
    report = tender.json("audit", lab, "--price", "$1000/TB")
    weights, optimizer = (
        size_of(run / "checkpoint-10" / name) for name in ("model.safetensors", "optimizer.pt")
    )
    assert kinds(report) == {
        **{kind: sum(map(len, files.values())) for kind, files in parts.items()},
        "checkpoint_weights": weights,
        "checkpoint_optimizer": optimizer,
        "checkpoint_other": size_of(run / "checkpoint-10") - weights - optimizer,
    }
    assert report["usd_per_month"] == pytest.approx(size_of(lab) / 1e9)
    assert [(row["path"], row["bytes"]) for row in report["runs"]] == [(str(run), size_of(run))]
    assert [row["bytes"] for row in report["ages"] if row["from_days"] == 365] == [
        size_of(lab / "models")
    ]
    assert [row["bytes"] for row in report["owners"]] == [size_of(lab)]
    assert not list(tender.home.iterdir())


def test_links_and_holes_are_counted_once(tender, lab):
    write(lab, {"a/file": noise(100_000), "sparse": noise(8192)})
    os.link(lab / "a/file", lab / "hard")
    os.truncate(lab / "sparse", 10**10)
    (lab / "soft").symlink_to("a/file")
    (lab / "a/loop").symlink_to("..")
    (lab / "self").symlink_to("self")
    os.mkfifo(lab / "pipe.pt")
    assert (
        tender.json("audit", lab)["total_bytes"]
        == 100_000 + (lab / "sparse").stat().st_blocks * 512
    )


def test_a_hard_link_elsewhere_means_that_nothing_is_freed(tender, lab):
    run = trainer_run(lab / "run", [1, 2])
    weights = run / "checkpoint-1/model.safetensors"
    os.link(weights, tender.folder / "outside")
    report = tender.json("audit", lab, *HARSH)
    assert finding(report, "old_checkpoints")["bytes"] == size_of(run / "checkpoint-1") - size_of(
        weights
    )


def test_an_unreadable_folder_is_reported(tender, lab):
    run = trainer_run(lab / "run", [1, 2])
    write(run, {"checkpoint-1/inner/file": "x"})
    (run / "checkpoint-1/trainer_state.json").unlink()
    (run / "checkpoint-1/inner").chmod(0)
    report = inside(tender, "unshare --user").json("audit", lab)
    (run / "checkpoint-1/inner").chmod(0o700)
    assert any(
        "inner/ could not be read, and its size is unknown" in note for note in report["notes"]
    )
    assert checkpoints(report, run)["checkpoint-1"] == (1, None)


def test_files_that_vanish_do_not_stop_it(tender, lab):
    churn = "while :; do cp -r seed run; rm -r run; done"
    trainer_run(lab / "seed", range(1, 30))
    with subprocess.Popen(["sh", "-c", churn], cwd=lab) as process:
        try:
            for _ in range(5):
                assert tender.json("audit", lab)["total_bytes"] >= size_of(lab / "seed")
        finally:
            process.kill()


@pytest.mark.parametrize("name", REPLAYS)
def test_no_state_of_a_save_loses_the_last_whole_checkpoint(tender, lab, name, monkeypatch):
    """Each framework's second save is stopped at every write, in a folder of its own."""
    first, second = REPLAYS[name].saves()
    wholes = {}
    for count in range(len(second) + 1):
        out = lab / f"run-{count}"
        out.mkdir()
        writes = first + second[:count]
        script = "import os, pathlib, shutil\n" + "\n".join(one.statement for one in writes)
        with monkeypatch.context() as patch:
            patch.chdir(out)
            exec(script, {})
        for done in (one.completes for one in writes if one.completes):
            if holds(out, done.files):
                wholes[out, done.series] = [out / path for path in done.files]
    age(lab, 1)
    report = tender.json("audit", lab, *HARSH, "--export", "gone")
    gone = set(exported(tender.folder / "gone"))
    for key, files in wholes.items():
        assert not gone & set(map(str, files)), key
    finished = [row for row in report["checkpoints"] if row["path"].startswith(f"{out}/")]
    assert all(row["whole"] for row in finished if row["step"] != 100) and finished[-1]["whole"]


def test_the_rule_spares_the_best_the_linked_and_the_only_resumable(tender, lab):
    run = trainer_run(lab / "run", [1, 2, 3, 4, 5, 6], best=2)
    (run / "release").symlink_to("checkpoint-3")
    for step in (5, 6):
        for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
            (run / f"checkpoint-{step}" / name).unlink()
    report = tender.json("audit", lab, *HARSH)
    assert found(report, "old_checkpoints", run).keys() == {"checkpoint-1", "checkpoint-5"}
    assert not finding(report, "old_optimizer")


def test_runs_that_share_a_folder_are_pruned_apart(tender, lab):
    names = [f"lr{rate}_step{step}.pt" for rate in (1, 2) for step in (10, 20)]
    write(lab, {name: plain_checkpoint(int(name[-5:-3])) for name in names})
    report = tender.json("audit", lab, *HARSH)
    assert found(report, "old_checkpoints", lab).keys() == {"lr1_step10.pt", "lr2_step10.pt"}


def test_a_run_that_started_again_keeps_its_latest_save(tender, lab):
    run = trainer_run(lab / "run", [10, 20, 30])
    age(run / "checkpoint-10", 0)
    assert found(tender.json("audit", lab, *HARSH), "old_checkpoints", run).keys() == {
        "checkpoint-20"
    }


def test_a_torn_save_is_not_exported_if_it_is_new_or_alone(tender, lab):
    for run, steps in (("busy", [1, 2]), ("alone", [2]), ("dead", [1, 2])):
        (trainer_run(lab / run, steps) / "checkpoint-2/trainer_state.json").unlink()
    age(lab / "busy/checkpoint-2", 0)
    report = tender.json("audit", lab, "--export", "gone")
    assert found(report, "torn", lab).keys() == {"busy/checkpoint-2", "dead/checkpoint-2"}
    assert all("/dead/checkpoint-2/" in path for path in exported(tender.folder / "gone"))
    assert any("alone/checkpoint-2 is torn" in note for note in report["notes"])


def test_numbered_tensors_are_data_and_no_checkpoints(tender, lab):
    write(
        lab / "model_features", {f"{index:05}.pt": torch_file(None, index) for index in range(40)}
    )
    write(lab / "shards", {f"train_{index}.bin": noise(9000, index) for index in range(10)})
    report = tender.json("audit", lab, *HARSH)
    assert (report["checkpoints"], report["findings"]) == ([], [])
    assert kinds(report) == {"derived": size_of(lab)}


def test_a_copy_is_suspected_from_samples_and_confirmed_by_hash(tender, lab):
    for days, (name, seed) in enumerate(
        {"almost": 1, "copy": 1, "tuned": 2, "first": 1}.items(), 1
    ):
        age(write(lab / name, model_files(seed)), days)
    with open(lab / "almost/model.safetensors", "r+b") as file:
        file.seek(5000)
        file.write(b"different")
    options = ["--price=23/TB", "--export", "gone", "--export-only", "duplicates"]
    suspected = finding(tender.json("audit", lab, *options), "duplicates")
    assert (len(suspected["items"]), suspected["basis"]) == (2, "estimated")
    assert exported(tender.folder / "gone") == []
    confirmed = finding(tender.json("audit", lab, "--confirm", *options), "duplicates")
    (item,) = confirmed["items"]
    assert (item["path"], item["copy_of"]) == (str(lab / "copy"), str(lab / "first"))
    assert (confirmed["bytes"], confirmed["basis"]) == (size_of(lab / "copy"), "measured")
    assert len(exported(tender.folder / "gone")) == 3


def test_the_copy_on_the_cheaper_source_stays(tender, tmp_path):
    fast, slow = (write(tmp_path / name / "m", model_files(1)).parent for name in ("fast", "slow"))
    age(fast, 5)
    report = tender.json("audit", fast, slow, "--price", "10/TB", "--price", "fast=140/TB")
    assert finding(report, "duplicates")["usd_per_month"] == pytest.approx(size_of(fast) * 140e-12)
    assert report["usd_per_month"] == pytest.approx(size_of(fast) * 150e-12)


def test_no_byte_is_claimed_twice(tender, lab):
    trainer_run(lab / "run", range(1, 9))
    shutil.copytree(write(lab / "a/m", model_files(1)), lab / "b/m")
    shutil.copy(lab / "a/m/model.safetensors", lab / "loose.safetensors")
    age(lab, 400)
    report = tender.json("audit", lab, "--price", "100/GB", "--keep", "last=4")
    sizes = {one["kind"]: one["bytes"] for one in report["findings"]}
    assert sizes.keys() == {"old_checkpoints", "old_optimizer", "duplicates", "cold_data"}
    assert sum(sizes.values()) == size_of(lab) - size_of(lab / "a/m/config.json")
    assert sizes["duplicates"] == size_of(lab / "b", lab / "loose.safetensors")
    saved = [one["usd_per_month"] for one in report["findings"]]
    assert saved == sorted(saved, reverse=True)


def test_a_recent_read_keeps_data_warm_and_an_audit_is_no_read(tender, lab):
    for name, seed in (("read", 1), ("unread", 2)):
        age(write(lab / name, model_files(seed)), 200)
    weights = lab / "read/model.safetensors"
    os.utime(weights, (weights.stat().st_ctime, weights.stat().st_mtime))
    for _ in range(2):
        assert found(tender.json("audit", lab, "--price", "1000/TB"), "cold_data", lab).keys() == {
            "unread"
        }


def test_exported_paths_are_safe_for_any_name(tender, lab):
    names = ["-rf", "a b\nc", "$(touch x)'\"*", os.fsdecode(b"caf\xe9"), "\x1b[2Jred"]
    for name in names:
        trainer_run(lab / name, [1, 2])
    kept = {
        path: content
        for path, content in snapshot(lab, False).items()
        if b"checkpoint-1" not in path
    }
    assert "\x1b" not in tender("audit", lab, *HARSH, "--export", "gone", "--top", "9").stdout
    tender("audit", lab, *HARSH, "--export", "gone.json")
    rows = json.loads((tender.folder / "gone.json").read_text())
    paths = [
        os.fsdecode(bytes.fromhex(row["path_hex"])) if "path_hex" in row else row["path"]
        for row in rows
    ]
    assert paths == exported(tender.folder / "gone")
    subprocess.run("xargs -0 rm -d -- < gone", shell=True, cwd=tender.folder, check=True)
    assert snapshot(lab, False) == kept


def test_a_pool_is_left_to_itself(tender, lab):
    tender("init", lab / "pool")
    tender("--pool", lab / "pool", "put", write(tender.folder / "m", model_files(1)), "m")
    age(lab, 400)
    report = tender.json("audit", lab, "--price", "1000/TB")
    assert (kinds(report), report["findings"]) == ({"pool": size_of(lab)}, [])


def test_the_estimate_is_near_what_adopt_stores_and_keeps_to_its_cap(tender, lab):
    floats = bytearray(noise(6_000_000))
    floats[3::4] = bytes(0x3C + byte % 2 for byte in floats[3::4])
    for name in ("a", "b", "tuned"):
        # A near copy under another name shares no tensor, so the pool does not find it.
        if name == "tuned":
            floats[::4] = noise(len(floats) // 4, name)
        write(
            lab / name,
            {"config.json": "{}", "model.safetensors": safetensors_file(0, bytes(floats))},
        )
    write(lab / "text", {"rows.jsonl": noise(2_000_000).hex()})
    estimate = tender.json("audit", lab)["pool_estimate"]
    tender("--pool", "pool", "init")
    tender("--pool", "pool", "adopt", lab)
    stored = size_of(tender.folder / "pool")
    assert estimate["low_bytes"] <= stored <= estimate["high_bytes"]
    assert estimate["bytes"] == pytest.approx(stored, rel=0.05)
    assert tender.json("audit", lab, "--read", "30MB")["read_bytes"] <= 30e6
    unread = tender.json("audit", lab, "--read", "0")
    assert (unread["read_bytes"], unread["pool_estimate"]["bytes"]) == (0, None)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["missing"], 1, "No such file"),
        (["lab", "lab/."], 1, "counted twice"),
        (["lab", "--price", "23"], 2, "23/TB"),
        (["lab", "--price", "s3-standrd"], 2, "s3-standard"),
        (["lab", "--price", "other=23/TB"], 2, "none of the sources"),
        (["lab", "--keep", "5"], 2, "last=5"),
        (["lab", "--export", "gone", "--export-only", "cold_data"], 2, "write one of"),
        (["lab", "--export", "nowhere/gone"], 1, "nowhere"),
        (["lab", "--lifecycle", "rules.json"], 2, "bucket's URL"),
        (["lab", "--unread-for", "6m"], 2, "minutes or months"),
    ],
)
def test_a_mistake_is_named(tender, lab, arguments, status, message):
    assert message in tender("audit", *arguments, status=status).stderr
    assert not files_in(lab)
