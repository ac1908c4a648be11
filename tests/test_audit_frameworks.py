"""An audit of what the real frameworks wrote, with waste planted in it, and then its adoption."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import jobs, servers
from support.audits import FIND, age, checkpoints, exported, files_in, found, kinds, size_of, upload
from support.command import Tender
from support.frameworks import VARIABLES, script, torchrun, uninterrupted, weights_in, write_data
from support.trees import noise, snapshot, write

EXAMPLE = Path(__file__).parent.parent / "examples/train.py"
SCRIPTS = {
    "accelerate": script("accelerate_loop.py"),
    "dcp": torchrun(script("dcp_loop.py")),
    "lightning": script("lightning_fit.py"),
    "orbax": script("orbax_loop.py"),
    "peft": script("peft_trainer.py"),
    "plain": script("plain_loop.py"),
}
RULES = ["--keep", "last=2", "--keep-optimizer", "last=1"]


def train(tmp_path, lab):
    """Returns the weights that each script ends with."""
    weights, work = {}, tmp_path / "work"
    work.mkdir()
    (lab / "runs").mkdir(parents=True)
    for name, command in SCRIPTS.items():
        weights[name] = uninterrupted(work, command)
        (work / "out").rename(lab / "runs" / name)
    command = [sys.executable, EXAMPLE, "--steps", "10", "--save-every", "2"]
    subprocess.run(command, cwd=work, env=Tender(work, **VARIABLES).variables, check=True)
    (work / "out").rename(lab / "runs/sft")
    return weights


def plant(lab, model):
    """Returns the waste that a folder's audit is to find."""
    sft, torn = lab / "runs/sft", lab / "runs/sft/checkpoint-12"
    shutil.copytree(sft / "checkpoint-10", torn)
    (torn / "trainer_state.json").unlink()
    os.truncate(torn / "optimizer.pt", 5000)
    shutil.copytree(model, lab / "models/gpt2")
    shutil.copytree(model, lab / "alice/gpt2-copy")
    rows = {f"part-{index}.jsonl": noise(50_000 + index, index).hex() for index in range(4)}
    write(lab / "datasets/wiki", rows)
    write(lab / "bob/wiki-again", rows)
    write(lab, {"bob/train.py": "print()", "bob/__pycache__/train.pyc": noise(9000)})
    age(lab, 2)
    age(lab / "models", 3)
    age(lab / "datasets", 3)
    planted = {
        "torn": ["runs/sft/checkpoint-12"],
        "old_checkpoints": [f"runs/dcp/step-{step}" for step in (3, 6, 9)],
        "duplicates": ["alice/gpt2-copy", "bob/wiki-again"],
        "caches": ["bob/__pycache__"],
    }
    return {kind: {path: size_of(lab / path) for path in paths} for kind, paths in planted.items()}


def test_waste_is_found_and_what_is_left_resumes(tender, tmp_path, model, minio, bucket):
    jobs.need_modules("torch", "transformers", "peft", "accelerate", "lightning", "jax", "orbax")
    lab = tmp_path / "lab"
    weights, waste = train(tmp_path, lab), plant(lab, model)
    before = snapshot(lab)
    report = tender.json("audit", lab, *RULES)
    assert snapshot(lab) == before
    assert report["total_bytes"] == size_of(lab) == sum(kinds(report).values())
    for kind, expected in waste.items():
        assert found(report, kind, lab) == expected, kind
    optimizer = size_of(lab / "runs/sft/checkpoint-8/optimizer.pt")
    assert found(report, "old_optimizer", lab)["runs/sft/checkpoint-8"] == optimizer
    judged = checkpoints(report, lab)
    assert [path for path, (_, whole) in judged.items() if not whole] == ["runs/sft/checkpoint-12"]
    runs = {Path(row["path"]).name for row in report["runs"]}
    assert runs == {Path(row["run"]).name for row in report["checkpoints"] if row["resumable"]}
    assert runs == {*SCRIPTS, "sft"}

    check_elsewhere(tender, lab, report, minio, bucket)

    # The harshest rule, carried out, leaves each run a checkpoint to go on from.
    harsh = ["--keep", "last=1", "--keep-optimizer", "last=1", "--export", "gone"]
    tender("audit", lab, *harsh)
    for path in exported(tmp_path / "gone"):
        (os.rmdir if path.endswith("/") else os.remove)(path)
    left = tender.json("audit", lab, *RULES)["checkpoints"]
    assert all(row["resumable"] for row in left)
    assert {Path(row["run"]).name for row in left} == runs
    assert len(left) == len(runs) + 1  # Lightning has `last.ckpt` too.

    tender("adopt", lab, "--remove")
    assert [path.name for path in files_in(lab)] == ["train.py"]
    for name in ("peft", "orbax"):
        write_data(tmp_path, after=12)
        launch = jobs.run(name=f"runs/{name}", out="out")
        done = tender(*launch, *SCRIPTS[name], variables=VARIABLES)
        assert weights_in(done.stdout) == weights[name]
        shutil.rmtree(tmp_path / "out")


def totals(report):
    return {one["kind"]: one["bytes"] for one in report["findings"]}


def check_elsewhere(tender, lab, report, minio, bucket):
    """The same tree on MinIO, and listings of both."""
    s3 = servers.s3_client(minio)
    upload(s3, bucket, lab, "lab/")
    remote, root = (
        tender.json("audit", f"s3://{bucket}/lab?endpoint={minio}", *RULES),
        f"s3://{bucket}/lab",
    )
    assert kinds(remote) == kinds(report)
    assert checkpoints(remote, root) == checkpoints(report, lab)
    assert totals(remote) == totals(report)

    objects = s3.list_objects_v2(Bucket=bucket)["Contents"]
    lines = (f"{row['LastModified']:%F %T} {row['Size']:>10} {row['Key']}\n" for row in objects)
    listings = {
        "s3api.json": (json.dumps({"Contents": objects}, default=str, indent=4), "lab"),
        "ls.txt": ("".join(lines), "lab"),
        "find": (subprocess.check_output(["find", lab, "-type", "f", "-printf", FIND]), lab),
    }
    for name, (text, root) in listings.items():
        listed = tender.json("audit", write(tender.folder, {name: text}) / name, *RULES)
        assert listed["total_bytes"] == report["total_bytes"]
        judged = checkpoints(listed, root)
        assert judged.keys() == checkpoints(report, lab).keys(), name
        assert {path for path, (_, whole) in judged.items() if whole is False} == {
            "runs/sft/checkpoint-12"
        }
        for kind in ("torn", "old_checkpoints", "caches"):
            assert found(listed, kind, root) == found(report, kind, lab), (name, kind)
        assert len(found(listed, "duplicates")) == (2 if name == "s3api.json" else 1)
