"""What looks like waste and is not: an export must never name it."""

import shutil
import subprocess

import pytest
from support.audits import FIND, age, checkpoints, exported, found, trainer_run
from support.command import Tender
from support.jobs import plain_checkpoint, safetensors_file, torch_file
from support.trees import noise, write

ALL = "torn,old_checkpoints,old_optimizer,caches,duplicates"
HARSH = ["--keep", "last=1", "--keep-optimizer", "last=1", "--confirm", "--export-only", ALL]


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "lab").mkdir()
    return tmp_path / "lab"


@pytest.fixture
def going(tmp_path, lab):
    """The files that the harshest audit exports, from the lab."""

    def going(*sources):
        Tender(tmp_path)("audit", *(sources or [lab]), *HARSH, "--export", "gone")
        paths = exported(tmp_path / "gone")
        return {path.removeprefix(f"{lab}/") for path in paths if not path.endswith("/")}

    return going


def folders(paths):
    return {path.split("/")[0] for path in paths}


def weights(name):
    return safetensors_file(name) if name.endswith("safetensors") else torch_file({"w": 0}, name)


@pytest.mark.parametrize(
    "pattern",
    [
        "hidden_states_{}00.pt",
        "model_layer_{}0.pt",
        "data_{}.ckpt",
        "episode_1/step_{}.pt",
        "acts/step_{}00/layer0.safetensors",
        "model_{}.pt",
        "checkpoint_0{}.pth",
        "best_model_170000{}000.pt",
    ],
)
def test_numbered_weights_are_no_lineage(lab, going, pattern):
    age(write(lab, {pattern.format(n): weights(pattern.format(n)) for n in range(1, 5)}), 2)
    assert going() == set()


@pytest.mark.parametrize("pattern", ["epoch_{}.pt", "model_{}00.pt", "step_{}00/model.safetensors"])
def test_weights_that_count_progress_are_one(lab, going, pattern):
    age(write(lab, {pattern.format(n): weights(pattern.format(n)) for n in range(1, 4)}), 2)
    assert going() == {pattern.format(1), pattern.format(2)}


@pytest.mark.parametrize(
    "names",
    [
        ["torch_extensions/ops.py", "torch_extensions/ops.cu"],
        ["torchinductor_tests/test_a.py"],
        ["torchinductor_runs/ab/model.pt"],
        ["huggingface/datasets/uv.lock", "huggingface/datasets/src/load.py"],
        [".cache/huggingface/datasets/mine/rows.jsonl"],
        ["saved/dataset_info.json", "saved/state.json", "saved/cache-1a.arrow"],
    ],
)
def test_a_cache_is_known_by_more_than_its_name(lab, going, names):
    cached = [
        "torch_extensions_of/torch_extensions/py311/op/build.ninja",
        "tmp/torchinductor_ann/ab/cabc.py",
        ".cache/huggingface/datasets/json/default-1/0.0.0/f4e8/dataset_info.json",
    ]
    write(lab, {name: noise(100, name) for name in names + cached})
    assert going() == set(cached)


@pytest.mark.parametrize(
    ("pattern", "scores"),
    [
        ("epoch={}-val_acc={}.ckpt", [0.7, 0.9, 0.8]),
        ("model_epoch{}_loss{}.pt", [0.5, 0.01, 0.2]),
        ("epoch={0}-train_loss=0.{0}-val_loss={1}.ckpt", [0.5, 0.1, 0.2]),
    ],
)
def test_the_best_by_its_name_stays(lab, going, pattern, scores):
    names = [pattern.format(epoch, score) for epoch, score in zip((3, 2, 4), scores, strict=True)]
    write(lab, {name: plain_checkpoint(step) for step, name in enumerate(names, 1)})
    assert going() == {names[0]}


def test_a_number_beside_the_epoch_tells_runs_apart(lab, going):
    names = [f"ckpt_{rate}_epoch{epoch}.pt" for rate in ("0.1", "0.01") for epoch in (1, 2)]
    write(lab, {name: plain_checkpoint(int(name[-4])) for name in names})
    assert going() == set(names[::2])


def test_a_trainers_run_is_not_exported_unless_its_best_is_known(tmp_path, lab, going):
    trainer_run(lab, [1, 2, 3, 4], best=1)
    listing = subprocess.check_output(["find", lab, "-type", "f", "-printf", FIND])
    assert folders(going()) == {"checkpoint-2", "checkpoint-3"}
    assert going(write(tmp_path, {"listing": listing}) / "listing") == set()
    assert going(lab, "--read", "0") == set()


def test_what_was_added_to_a_checkpoint_keeps_it(tmp_path, lab, going):
    trainer_run(lab, [1, 2, 3, 4, 5])
    added = {
        "checkpoint-1/merged/model.gguf": "GGUF",
        "checkpoint-2/eval/preds.npy": "",
        "checkpoint-3/.ipynb_checkpoints/a": "x",
    }
    age(write(lab, added), 2)
    (lab / "release").symlink_to("checkpoint-3")
    assert folders(going()) == {"checkpoint-4"}
    assert checkpoints(Tender(tmp_path).json("audit", lab), lab)["checkpoint-2"] == (2, None)


def test_weights_that_lack_a_shard_displace_none(lab, going):
    names = [f"step_{step}/model-0000{n}-of-00002.safetensors" for step in (10, 20) for n in (1, 2)]
    age(write(lab, {name: safetensors_file(name) for name in names[:3]}), 2)
    assert folders(going()) == {"step_20"}


def test_a_shard_is_no_copy_by_itself(lab, going):
    for model in "ab":
        shards = {1: noise(100_000), 2: noise(100_001, model)}
        write(lab / model, {f"m-0000{n}-of-00002.gguf": shards[n] for n in shards})
    assert going() == set()
    shutil.copytree(lab / "a", lab / "c")
    assert folders(going()) == {"c"}


def test_two_listings_of_one_place_hold_no_copies(tmp_path, going):
    def listing(root):
        rows = [f"{root}wiki/{n}.jsonl,{2_000_000 + n},{n:032x}" for n in range(1, 4)]
        return "\n".join(["Key,Size,ETag", *rows])

    write(tmp_path, {"a.csv": listing("d/"), "b.csv": listing("d/"), "c.csv": listing("")})
    assert not found(Tender(tmp_path).json("audit", "a.csv", "b.csv"), "duplicates")
    assert going("a.csv", "c.csv") == set()
