"""Storing existing runs in a pool, and removing the originals."""

import os
import shutil
import signal
from datetime import datetime

import pytest
from support import jobs, servers
from support.audits import age, files_in, size_of, trainer_run, upload
from support.command import Tender
from support.damage import drop_parity
from support.jobs import fetch, plain_checkpoint, python, safetensors_file, stored_steps
from support.proxy import hang
from support.servers import wait_until
from support.trees import noise, snapshot, write


@pytest.fixture
def lab(tmp_path):
    lab = tmp_path / "lab"
    trainer_run(lab / "runs/sft", [5, 10, 100])
    files = {
        "runs/sft/train.log": "loss 0.1\n",
        "models/base/config.json": "{}",
        "models/base/model.safetensors": safetensors_file("base"),
        "data/wiki/rows.jsonl": noise(100_000),
        "code/train.py": "print()",
    }
    return write(lab, files)


def results(report, key="items"):
    return {row["path"].partition("/lab/")[2]: row["result"] for row in report[key]}


def names(root):
    return [str(path.relative_to(root)) for path in files_in(root)]


def test_runs_are_stored_with_their_steps_and_dates(tender, lab):
    before = snapshot(lab)
    planned = tender.json("adopt", lab, "--dry-run", "--remove")
    assert set(results(planned).values()) == {"would_store"}
    assert results(planned, "removals") == dict.fromkeys(results(planned), "would_remove")
    assert tender.json("ls") == []
    report = tender.json("adopt", lab)
    refs = {row["ref"]: row["kind"] for row in report["items"]}
    assert refs == {
        **{f"runs/sft@{number}": "checkpoint" for number in (1, 2, 3)},
        "runs/sft/output@1": "artifact",
        "models/base@1": "model",
        "data/wiki@1": "dataset",
    }
    assert report["other_bytes"] == size_of(lab / "code")
    for row, step in zip(tender.json("ls", "runs/sft"), (5, 10, 100), strict=True):
        original = lab / f"runs/sft/checkpoint-{step}"
        assert (row["step"], row["resumable"]) == (step, True)
        written = int((original / "optimizer.pt").stat().st_mtime)
        assert datetime.fromisoformat(row["time"]).timestamp() == written
        assert snapshot(fetch(tender, row["ref"])) == snapshot(original)
    assert snapshot(lab) == before
    assert set(results(tender.json("adopt", lab)).values()) == {"already_stored"}


def test_a_run_goes_on_from_what_was_adopted(tender, tmp_path):
    run = trainer_run(tmp_path / "old/sft", [5, 10, 20], best=5)
    tender("adopt", run, "--remove")
    done = tender(*jobs.run(name="sft"), *python("import os; print(sorted(os.listdir('out')))"))
    assert done.stdout.startswith("['checkpoint-20', 'checkpoint-5']")


def test_each_series_has_a_name_and_a_torn_save_has_none(tender, lab):
    write(lab / "plain", {f"ckpt_step{step}.pt": plain_checkpoint(step) for step in (1, 2)})
    write(
        lab / "plain", {"best.pt": plain_checkpoint(1), "ckpt_step3.pt": plain_checkpoint(3)[:900]}
    )
    report = tender.json("adopt", lab, "--only", "plain", "--prefix", "old", "--remove")
    assert results(report)["plain/ckpt_step3.pt"] == "skipped"
    assert [row["name"] for row in tender.json("ls")] == ["old/plain", "old/plain/best"]
    assert stored_steps(tender, "old/plain") == [1, 2]
    assert names(lab / "plain") == ["ckpt_step3.pt"]


@pytest.mark.parametrize("keep", ["all", "last=1"])
def test_adopted_series_are_kept_and_resumed_as_whole_saves(tender, tmp_path, keep):
    files = {
        f"{net}_epoch{epoch}.pt": jobs.torch_file({"optimizer": {"param_groups": []}}, net * epoch)
        for net, epochs in {"G": (1, 2, 3), "D": (1, 2)}.items()
        for epoch in epochs
    }
    age(write(tmp_path / "old/gan", files), 1)
    tender("adopt", tmp_path / "old", "--remove")
    write(tender.folder, {"settings.toml": f'[[rule]]\nname = "gan"\nkeep = "{keep}"\n'})
    tender("settings", "apply", "settings.toml")
    tender("tidy", "--apply")
    tender(*jobs.run(name="gan"), "true")
    wanted = {name: data for name, data in files.items() if "2" in name}
    assert jobs.read(tender.folder / "out") == wanted


def test_a_name_that_holds_other_data_is_refused(tender, lab):
    tender("put", lab / "code", "runs/sft")
    report = tender.json("adopt", lab, "--remove", status=1)
    assert "--prefix" in next(row["reason"] for row in report["items"] if row["step"])
    assert len(tender.json("ls", "runs/sft")) == 1
    assert (lab / "runs/sft/checkpoint-5/optimizer.pt").exists()


def test_a_pruned_checkpoint_does_not_come_back_as_the_newest(tender, lab):
    tender("adopt", lab)
    tender("rm", "runs/sft@1", "--now")
    trainer_run(lab / "runs/sft", [200])
    assert results(tender.json("adopt", lab))["runs/sft/checkpoint-5"] == "skipped"
    assert stored_steps(tender, "runs/sft") == [10, 100, 200]


def test_it_goes_on_after_a_kill(counted, proxy, lab):
    rule = proxy.inject(
        hang, lambda request: request.method == "PUT" and ".entry" in request.path, skip=7
    )
    with counted.start("adopt", lab, "--remove") as process:
        wait_until(lambda: rule.hits, "a fourth version")
        process.send_signal(signal.SIGKILL)
    proxy.reset()
    report = counted.json("adopt", lab, "--remove")
    assert set(results(report).values()) == {"already_stored", "stored"}
    assert stored_steps(counted, "runs/sft") == [5, 10, 100]
    assert names(lab) == ["code/train.py"]


def test_a_removal_that_was_cut_off_is_finished(tender, lab):
    tender("adopt", lab)
    shutil.rmtree(lab / "runs/sft/checkpoint-5")
    (lab / "runs/sft/checkpoint-10/trainer_state.json").unlink()
    tender("adopt", lab, "--remove")
    assert [path.name for path in lab.iterdir()] == ["code"]
    assert stored_steps(tender, "runs/sft") == [5, 10, 100]


def test_nothing_is_removed_into_the_default_pool(tmp_path, lab):
    tender, before = Tender(tmp_path), snapshot(lab)
    assert "--pool" in tender("adopt", lab, "--remove", status=2).stderr
    assert snapshot(lab) == before
    assert not list(tender.home.iterdir())


def add_a_note(lab):
    write(lab, {"runs/sft/checkpoint-5/notes.txt": "new"})


def rewrite_in_secret(lab):
    weights = lab / "runs/sft/checkpoint-5/model.safetensors"
    facts = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + b"else")
    os.utime(weights, ns=(facts.st_atime_ns, facts.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (rewrite_in_secret, "model.safetensors has changed"),
        (add_a_note, "notes.txt is not in"),
        (
            lambda lab: (lab / "code/release").symlink_to(lab / "runs/sft/checkpoint-5"),
            "is a link to it",
        ),
        (lambda lab: open(lab / "runs/sft/checkpoint-5/optimizer.pt", "ab"), "open to write"),  # noqa: SIM115
    ],
)
def test_an_original_in_doubt_is_kept_whole(tender, lab, change, reason):
    tender("adopt", lab)
    held, before = change(lab), snapshot(lab / "runs/sft/checkpoint-5")
    report = tender.json("adopt", lab, "--remove", status=1)
    (kept,) = (row for row in report["removals"] if row["result"] != "removed")
    assert reason in kept["reason"]
    assert snapshot(lab / "runs/sft/checkpoint-5") == before
    assert not (lab / "runs/sft/checkpoint-10").exists()
    getattr(held, "close", lambda: None)()


def test_an_original_stays_if_the_pool_cannot_give_it_back(tender, pool, lab):
    tender("adopt", lab, "--only", "data")
    tender("warm", "data/wiki")
    pack = max(files_in(pool), key=lambda path: path.stat().st_size)
    drop_parity(pool)
    with open(pack, "r+b") as file:
        file.seek(50_000)
        file.write(b"rot")
    assert "damaged" in tender("adopt", lab, "--only", "data", "--remove", status=1).stdout
    assert names(lab / "data") == ["wiki/rows.jsonl"]


def test_the_pool_may_be_inside_the_source_and_not_around_it(tmp_path, lab):
    tender = Tender(tmp_path, TENDER_POOL=str(lab / "runs/sft/pool"))
    tender("init")
    for _ in range(2):
        tender("adopt", lab, "--remove")
    tender("verify", "--deep")
    assert "pool itself" in tender("adopt", lab / "runs/sft/pool/journal", status=1).stderr


def test_a_bucket_is_adopted_and_emptied(tender, lab, minio, bucket):
    s3 = servers.s3_client(minio)
    trainer_run(lab / "runs/café 100%+ #1?", [1])
    upload(s3, bucket, lab, "lab/")
    tender("adopt", f"s3://{bucket}/lab?endpoint={minio}", "--remove")
    assert [row["Key"] for row in s3.list_objects_v2(Bucket=bucket)["Contents"]] == [
        "lab/code/train.py"
    ]
    original = lab / "runs/sft/checkpoint-100"
    assert snapshot(fetch(tender, "runs/sft"), False) == snapshot(original, False)
    assert stored_steps(tender, "runs/café 100%+ #1?") == [1]


def test_code_and_keys_are_neither_stored_nor_removed(tender, lab):
    own = ["project/pyproject.toml", "project/NOTES.md", "project/src/a.py", "runs/sft/train.py"]
    own += ["runs/sft/.env", "runs/sft/.aws/config", "models/base/.env", "data/wiki/key.pem"]
    write(lab, {**dict.fromkeys(own, "x"), "project/checkpoints/step_5.pt": plain_checkpoint(5)})
    tender("adopt", lab, "--remove")
    assert set(names(lab)) == {*own, "code/train.py"}
    assert not (lab / "project/checkpoints").exists()
    assert names(fetch(tender, "runs/sft/output")) == ["train.log"]


def test_a_link_to_a_folder_above_keeps_an_original(tender, lab):
    (lab / "code/data").symlink_to("../data")
    assert "is a link to it" in tender("adopt", lab, "--remove", status=1).stdout
    assert names(lab / "data") == ["wiki/rows.jsonl"]


def test_a_restart_is_pointed_out(tender, lab):
    assert "written after" not in tender("adopt", lab, "--dry-run").stderr
    age(lab / "runs/sft/checkpoint-5", 0)
    assert "checkpoint-5 was written after" in tender("adopt", lab).stderr


def test_a_dry_run_makes_no_default_pool(tmp_path, lab):
    tender = Tender(tmp_path)
    tender("adopt", lab, "--dry-run")
    tender("settings", "prices")
    assert not list(tender.home.iterdir())
