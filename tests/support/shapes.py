"""The shapes that a job's saves come in, and a job that writes them."""

import pickle
import time

from support.jobs import safetensors_file, torch_file
from support.replays import OPTIMIZER
from support.trees import noise

# Longer than the pause after which a job that the probe cannot see has finished a save.
TRAINING_SECONDS = 2.5


def below(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def put(job, files):
    """Writes files in order. A string is a link."""
    for name, data in files.items():
        statements = [f"path = pathlib.Path({name!r})", "os.makedirs(path.parent, exist_ok=True)"]
        if isinstance(data, str):
            statements += ["path.unlink(missing_ok=True)", f"path.symlink_to({data!r})"]
        else:
            statements.append(f"path.write_bytes({data!r})")
        job.do(*statements)


def save_each(job, saves):
    for files in saves:
        put(job, files)
        time.sleep(TRAINING_SECONDS)


def weights_and_optimizer(step):
    return {
        f"net/pass.{step:03}.pt": torch_file({"model": {}, "epoch": step}, step),
        f"net/pass.{step:03}.opt.pt": torch_file({"optimizer": OPTIMIZER}, -step),
    }


def files_side_by_side(step):
    return {
        "model.pt": torch_file({"weight": None}, step),
        "optimizer.pt": torch_file(OPTIMIZER, -step),
    }


def actor_and_critic(step):
    files = {}
    for role in ("policy", "value"):
        tag = f"{role}/global_step{step}"
        counts = {"global_steps": step, "dp_world_size": 1, "mp_world_size": 1}
        files[f"{tag}/mp_rank_00_model_states.pt"] = torch_file({"module": {}, **counts}, tag)
        shard = torch_file({"optimizer_state_dict": OPTIMIZER}, f"optimizer {tag}")
        files[f"{tag}/zero_pp_rank_0_mp_rank_00_optim_states.pt"] = shard
        files[f"{role}/latest"] = b"global_step%d" % step
    return files


def export_and_recipe_state(step):
    return {
        f"epoch_{step}/model-00001-of-00001.safetensors": safetensors_file(step),
        f"epoch_{step}/config.json": b'{"model_type": "llama"}',
        "recipe_state/recipe_state.pt": torch_file({"optimizer": OPTIMIZER}, step),
    }


def safetensors_only(step):
    folder = f"checkpoints/{step:06}"
    return {
        f"{folder}/pretrained_model/model.safetensors": safetensors_file(step),
        f"{folder}/training_state/training_step.json": b'{"step": %d}' % step,
        f"{folder}/training_state/optimizer_state.safetensors": safetensors_file(-step),
        "checkpoints/last": f"{step:06}",
    }


def pickles(step):
    return {
        name: pickle.dumps([noise(100, f"{name} {step} {row}") for row in range(200)])
        for name in ("agent.pkl", "buffer.pkl")
    }


def unknown_format(step):
    return {f"snapshot_{step}/{name}": noise(20_000, f"{name} {step}") for name in ("a.q", "b.q")}


def parts_named_like_results(step):
    return {
        "temp_0.07/eval_net.pth": torch_file({"weight": None}, step),
        "temp_0.07/embeddings.pt": torch_file({"weight": None}, f"embeddings {step}"),
        "temp_0.07/obs_stats.pkl": pickle.dumps(noise(4096, step)),
        "temp_0.07/optimizer.pt": torch_file(OPTIMIZER, -step),
    }


def counter_first(step):
    return {"epoch.txt": b"%d" % step, **files_side_by_side(step)}


SHAPES = [
    parts_named_like_results,
    counter_first,
    weights_and_optimizer,
    files_side_by_side,
    actor_and_critic,
    export_and_recipe_state,
    safetensors_only,
    pickles,
    unknown_format,
]


def assert_resumes_from(found, whole, torn):
    assert {name: found.get(name) for name in whole} == whole
    assert not [name for name in torn if name not in whole and name in found]
