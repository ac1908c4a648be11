"""Stripped checkpoints of the real frameworks load as models, with the same weights."""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import jobs
from support.jobs import NOT_STARTED, RUN, fetch, run, running, stored
from support.pools import (
    actions,
    apply_settings,
    checkpoint,
    put_checkpoint,
    refs,
    stored_bytes,
    tidy_as_predicted,
)
from support.trees import noise, snapshot, write
from test_frameworks import VARIABLES, rendezvous, script, torchrun, write_data

STRIP = '[[rule]]\nkeep_optimizer = "last=1"\n'
EXAMPLE = Path(__file__).parent.parent / "examples/train.py"


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def trained(seed):
    """With tensors of several chunks, tensors smaller than one, and a tied pair."""
    torch.manual_seed(seed)
    sizes = [(700, 900), (900, 8), (8, 300), (300, 300), (300, 300)]
    model = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))
    model[4].weight = model[3].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 700)).sum().backward()
    optimizer.step()
    return model, optimizer


def load_shards(folder, key):
    """Asks only for the weights, as a script that loads a model does."""
    items = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        name: torch.empty(item.size, dtype=item.properties.dtype)
        for name, item in items.items()
        if name.startswith(key)
    }
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state, set(items)


def test_a_trainer_run_strips_as_it_goes_and_each_loads_as_a_model(tender):
    jobs.need_modules("transformers", "accelerate")
    from transformers import AutoModelForCausalLM

    job = [sys.executable, EXAMPLE, "--steps", "120", "--save-every", "40"]
    said = tender(*run("--keep-optimizer", "last=1"), *job, variables=VARIABLES).stderr
    assert "without its optimizer state" in said
    rows = stored(tender)
    assert [(row["step"], row["stripped"], row["resumable"]) for row in rows] == [
        (40, True, False),
        (80, True, False),
        (120, False, True),
    ]
    assert rows[0]["bytes"] < 0.4 * rows[2]["bytes"]
    folders = [fetch(tender, "sft@step=80"), tender.folder / "out/checkpoint-80"]
    assert_equal(*(AutoModelForCausalLM.from_pretrained(one).state_dict() for one in folders))


def test_a_distributed_run_of_two_ranks_strips_to_what_dcp_loads(tender):
    write_data(tender.folder)
    job = torchrun(script("dcp_loop.py"))
    tender(*run("--keep-optimizer", "last=2"), *job, variables=VARIABLES | rendezvous())
    assert [row["stripped"] for row in stored(tender)] == [True, True, True, False, False]
    whole, all_items = load_shards(tender.folder / "out/step-6", "model.")
    weights, items = load_shards(fetch(tender, "sft@step=6"), "model.")
    assert_equal(weights, whole)
    assert items == {name for name in all_items if not name.startswith("optimizer.")} != all_items


def test_a_lightning_checkpoint_strips_to_one_that_loads_and_will_not_resume(tender):
    jobs.need_modules("lightning")
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self, width=300):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(width, width)

        def training_step(self, batch):
            self.log("score", 0.25)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit(path=None):
        watching = ModelCheckpoint(tender.folder / "saves", monitor="score", every_n_train_steps=1)
        quiet = {"logger": False, "callbacks": [watching], "enable_progress_bar": False}
        trainer, module = lightning.Trainer(accelerator="cpu", max_steps=1, **quiet), Module()
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(2, 300)), ckpt_path=path)
        return trainer, module

    trainer, module = fit()
    trainer.save_checkpoint(tender.folder / "model.ckpt")
    for _ in range(2):
        assert tender.json("put", "model.ckpt", RUN)["metrics"] == {"score": 0.25}
    apply_settings(tender, STRIP)
    tender("tidy", "--apply")
    stripped = fetch(tender, "sft@3") / "model.ckpt"
    assert_equal(Module.load_from_checkpoint(stripped).state_dict(), module.state_dict())
    with pytest.raises(KeyError, match="only the model"):
        fit(stripped)


def save_file(folder, model, optimizer):
    wrapped = {"optimizer": optimizer.state_dict(), "masters": [torch.ones(9000)]}
    state = {"model": model.state_dict(), "step": 7, "config": {"tags": ["a"]}}
    torch.save(state | {"optimizer": wrapped, "rng": torch.get_rng_state()}, folder / "ckpt.pt")


def save_shards(folder, model, optimizer):
    state = {"app": {"model": model.state_dict(), "adam": optimizer.state_dict()}, "step": 7}
    writer = dcp.FileSystemWriter(folder, thread_count=2)
    dcp.save(state, storage_writer=writer, no_dist=True)


def load_file(folder):
    with zipfile.ZipFile(folder / "ckpt.pt") as archive:
        assert archive.testzip() is None
    for mmap in (False, True):
        state = torch.load(folder / "ckpt.pt", mmap=mmap, weights_only=True)
        assert list(state) == ["model", "step", "config", "rng"]
        assert (state["step"], state["config"]) == (7, {"tags": ["a"]})
        assert state["model"]["3.weight"].data_ptr() == state["model"]["4.weight"].data_ptr()
        assert all(tensor.data_ptr() % 64 == 0 for tensor in state["model"].values())
    return state["model"]


def load_app(folder):
    weights, items = load_shards(folder, "app.model.")
    assert items == {*weights, "step"}
    return {name.removeprefix("app.model."): tensor for name, tensor in weights.items()}


@pytest.mark.parametrize("save, load", [(save_file, load_file), (save_shards, load_app)])
def test_a_container_is_cut_without_reading_its_weights(save, load, tender, pool):
    models = []
    for step in (1, 2):
        model, optimizer = trained(step)
        (folder := tender.folder / f"step-{step}").mkdir()
        save(folder, model, optimizer)
        tender("put", folder, RUN)
        models.append(model)
    apply_settings(tender, STRIP)
    before = stored_bytes(pool)
    assert actions(tidy_as_predicted(tender, pool)) == [("strip", "sft@1")]
    assert stored_bytes(pool) < 0.7 * before
    first = stored(tender)[0]
    assert (first["ref"], first["step"], first["origin"]) == ("sft@3", 1, "sft@1")
    assert first["added_bytes"] < first["bytes"] / 50
    got = fetch(tender, "sft@step=1")
    assert_equal(load(got), models[0].state_dict())
    tender("verify", "--deep")

    # Its tensors are still found by a later version, and it is still a checkpoint.
    again = tender.json("put", shutil.move(got, tender.folder / "step-9"), "again", "--step", "9")
    assert (again["layout"], again["resumable"]) == (first["layout"], False)
    assert again["added_bytes"] < first["bytes"] / 50


def test_weights_that_lie_beside_an_optimizers_keys_stay(tender):
    model, optimizer = trained(0)
    weights, moments = model.state_dict(), optimizer.state_dict()
    saved = {
        "G": {"model": weights, **moments},
        "D": {"state": {"model": weights}, "param_groups": []},
    }
    (tender.folder / "step-1").mkdir()
    torch.save(saved | moments, tender.folder / "step-1/ckpt.pt")
    for _ in range(2):
        tender("put", "step-1", RUN)
    apply_settings(tender, STRIP)
    tender("tidy", "--apply")
    left = torch.load(fetch(tender, "sft@3") / "ckpt.pt")
    assert (list(left), list(left["G"])) == (["G", "D"], ["model"])
    assert_equal(left["G"]["model"], weights)
    assert_equal(left["D"]["state"]["model"], weights)


def test_a_numbered_ref_never_changes_its_bytes(tender):
    sources = [put_checkpoint(tender, RUN, step) for step in (1, 2)]
    apply_settings(tender, STRIP)
    assert "sft@3 is sft@1 without its optimizer state" in tender("tidy", "--apply").stdout
    assert "in the trash" in tender("get", "sft@1", "got", status=1).stderr
    assert "is stripped" in tender("get", "sft@step=1", "got").stderr
    assert set(snapshot(sources[0])) - set(snapshot(tender.folder / "got")) == {b"optimizer.pt"}
    assert refs(tender, RUN) == ["sft@3", "sft@2"]
    assert "checkpoint (stripped)" in tender("ls", RUN).stdout

    tender("undelete", "sft@1")
    assert snapshot(fetch(tender, "sft@step=1")) == snapshot(sources[0])
    assert actions(tender.json("tidy", "--apply")["plan"]) == [("prune", "sft@1")]
    assert refs(tender, RUN) == ["sft@3", "sft@2"]


def test_a_stripped_checkpoint_is_never_offered_for_resume(tender):
    with running(tender, "--keep-optimizer", "last=1") as job:
        job.save(1)
        job.save(2)
        job.end()
    jobs.lose_machine(tender)
    said = tender(*run("--from", "sft@step=1"), "true", status=NOT_STARTED).stderr
    assert "stripped of its optimizer state" in said
    tender("rm", "sft@step=2")
    assert "only stripped" in tender(*run("--again"), "true", status=NOT_STARTED).stderr
    assert list((tender.folder / "out").iterdir()) == []


def test_a_checkpoint_that_cannot_be_told_apart_is_kept_whole_with_the_reason(tender):
    write(tender.folder, {"tender.toml": '[[layout]]\npattern = "state-{step}"\nmarker = "DONE"'})
    for step in (1, 2):
        files = {"all.raw": noise(50_000, step), "DONE": ""}
        tender("put", write(tender.folder / f"state-{step}", files), "own")
        files = {name: data for name, data in checkpoint(step).items() if name != "optimizer.pt"}
        files["model.safetensors"] = jobs.safetensors_file(step, b"\0" * 4)
        files["global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt"] = jobs.torch_file({}, 0)
        files["global_step1/zero_pp_rank_0_mp_rank_00_optim_states.pt"] = jobs.torch_file(
            {}, 0, 10**6
        )
        tender("put", write(tender.folder / f"checkpoint-{step}", files), "zero")
    assert "kept whole: own@1, because Tender cannot tell" in apply_settings(tender, STRIP)
    plan = tender.json("tidy", "--apply")["plan"]
    assert [row["ref"] for row in plan["kept_whole"]] == ["own@1", "zero@1"]
    assert "may be in the optimizer's files" in plan["kept_whole"][1]["reason"]
    assert refs(tender, "--trash") == []
