"""A run whose weights have become NaN goes back to its last finite save."""

import io
import pickle
import zipfile
from functools import partial

import pytest
from support import jobs
from support.jobs import (
    RUN,
    on_a_new_machine,
    running,
    trainer_checkpoint,
)
from support.shapes import (
    below,
    put,
    save_each,
)

NAN = float("nan")


def test_a_diverged_run_goes_back_to_its_last_finite_save(tender):
    def save(step):
        files = trainer_checkpoint(step)
        if step > 20:
            files["model.safetensors"] = files["model.safetensors"][:-8] + b"\0\0\xc0\x7f" * 2
        return below(f"checkpoint-{step}", files)

    with running(tender, "--keep", "last=2") as job:
        for step in (10, 20, 30, 40, 50):
            put(job, save(step))
            jobs.wait_for_step(tender, step)
        job.die()
    for command in (["ls", RUN], ["status", RUN], ["report", RUN, "-o", "-"]):
        assert "NaN" in tender(*command).stdout, command
    assert "NaN" in tender("get", f"{RUN}@step=50", "got").stderr
    found, said = on_a_new_machine(tender)
    assert found == save(20)
    assert "the run diverged" in said
    assert on_a_new_machine(tender, "--from", f"{RUN}@step=50")[0] == save(50)


def test_a_diverged_run_goes_back_though_its_weights_are_in_a_zip_of_files(tender):
    jobs.need_modules("torch")
    import torch

    def save(value):
        weights, archive = io.BytesIO(), io.BytesIO()
        torch.save({"w": torch.full((8,), value)}, weights)
        with zipfile.ZipFile(archive, "w") as zipped:
            zipped.writestr("policy.pth", weights.getvalue())
            zipped.writestr("notes.pth", "no archive")
        return archive.getvalue()

    saves = [{"ppo_100_steps.zip": save(1.0)}, {"ppo_200_steps.zip": save(NAN)}]
    with running(tender) as job:
        save_each(job, saves)
        job.die()
    assert on_a_new_machine(tender)[0] == saves[0]


def older_torch(weights):
    import torch

    file = io.BytesIO()
    state = {"epoch": 1, "mask": torch.ones(3).bool(), "w": torch.tensor(weights).bfloat16()}
    torch.save(state, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


def pickled_torch(weights):
    import torch

    return pickle.dumps({"w": torch.nn.Parameter(torch.tensor(weights))})


def pickled_jax(weights):
    import jax.numpy as jnp

    return pickle.dumps({"params": [jnp.array(weights, jnp.bfloat16)]})


def pickled_numpy(weights, kind="f4", protocol=4):
    import numpy as np

    return pickle.dumps(
        [np.ones((70, 70), kind), np.tile(weights, (50, 25)).astype(kind)], protocol
    )


FORMATS = {
    "older torch": older_torch,
    "torch": pickled_torch,
    "jax": pickled_jax,
    "numpy": pickled_numpy,
    "numpy 5": partial(pickled_numpy, kind="f8", protocol=5),
}


@pytest.mark.parametrize(
    ("kind", "name"), [*((kind, "ckpt_{}.pkl") for kind in FORMATS), ("numpy", "agent.pkl")]
)
def test_a_diverged_run_goes_back_though_its_weights_are_pickled(tender, kind, name):
    jobs.need_modules("torch", "jax")
    values = [1.0, NAN]
    saves = [{name.format(at): FORMATS[kind]([[value, value]])} for at, value in enumerate(values)]
    with running(tender, "--keep", "last=1") as job:
        save_each(job, saves)
        job.die()
    assert on_a_new_machine(tender)[0] == saves[0]


def test_each_trial_of_a_sweep_diverges_by_itself(tender):
    jobs.need_modules("numpy")
    trials = [("seed_1", 1.0), ("seed_1", NAN), ("seed_2", 2.0), ("seed_2", 3.0)]
    saves = [{f"{trial}/agent.pkl": pickled_numpy([[value] * 2])} for trial, value in trials]
    with running(tender, "--keep", "last=1") as job:
        save_each(job, saves)
        job.die()
    assert on_a_new_machine(tender)[0] == saves[0] | saves[3]


@pytest.mark.parametrize("kind", ["f4", "f8"])
@pytest.mark.parametrize("scores", [[1.0, NAN], [[1.0, 2.0], [1.0, NAN]], [[NAN, 1.0], [NAN, NAN]]])
def test_a_nan_in_a_pickled_history_of_scores_is_no_divergence(tender, scores, kind):
    jobs.need_modules("numpy")
    import numpy as np

    def save(history):
        history = np.array(history, kind)
        state = {"w": np.full((40, 40), len(history), kind), "history": history}
        state["classes"] = np.full((2, 2), history.flat[-1])
        return {"agent.pkl": pickle.dumps(state), "history.pkl": pickle.dumps(history)}

    with running(tender) as job:
        save_each(job, [save(scores[:1]), save(scores)])
        job.die()
    assert on_a_new_machine(tender)[0] == save(scores)


class Model:
    def __init__(self, **arrays):
        vars(self).update(arrays)


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize(
    ("state", "has_diverged"),
    [
        (lambda full, table: {"E": table, "A": full((16, 64)), "V": full((64, 4))}, True),
        (lambda full, table: [table, full((16, 64)), full((64, 4))], True),
        (lambda full, table: {"table": table, "head": {"kernel": full((16, 2))}}, True),
        (lambda full, table: Model(table=table, coefs_=[full((16, 2))]), True),
        (lambda full, table: {"model": table, "confusion": full((900, 900))}, False),
        (lambda full, table: Model(metrics={"a": full((90, 9)), "b": full((90, 9))}), False),
        (lambda full, table: {"model": table, "per_class": full((100, 5))}, False),
    ],
)
def test_small_layers_beside_a_large_embedding_are_told_from_scores(
    tender, state, has_diverged, protocol
):
    jobs.need_modules("numpy")
    import numpy as np

    def save(step, value):
        own = state(partial(np.full, fill_value=value, dtype="f4"), np.ones((20_000, 16), "f4"))
        return {f"ckpt_{step}.pkl": pickle.dumps(own, protocol)}

    saves = [save(1, 1.0), save(2, NAN)]
    with running(tender) as job:
        save_each(job, saves)
        job.die()
    assert on_a_new_machine(tender)[0] == saves[0 if has_diverged else 1]
