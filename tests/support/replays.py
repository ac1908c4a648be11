"""Each framework's order of writes, for jobs that replay a save without running the framework."""

import io
import json
import pickle
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from types import SimpleNamespace

from support.jobs import safetensors_file, torch_file
from support.trees import noise

OPTIMIZER = {"state": {}, "param_groups": []}
TRACKER = "latest_checkpointed_iteration.txt"
RANKS = (0, 1)
# A write this small is all or nothing, so a kill leaves the file empty.
SMALL_BYTES = 64


@dataclass
class Checkpoint:
    """Paths start from the output folder. In `files` and `pointers`, a string is a link."""

    path: str
    step: int | None
    series: str
    files: dict
    pointers: dict


@dataclass
class Write:
    """One change to the disk, as a statement for the job, and the checkpoint that it completes."""

    what: str
    statement: str
    completes: Checkpoint | None = None


def files_at(path, disk):
    """Those of a file, a folder or a pattern."""
    return {
        name: content
        for name, content in disk.items()
        if fnmatchcase(name, path) or name.startswith(f"{path}/")
    }


@dataclass
class Script:
    """Records the writes that a training script makes below `root`."""

    root: str = ""
    step: int = 0
    disk: dict = field(default_factory=dict)
    writes: list = field(default_factory=list)

    def record(self, what, *statements):
        self.writes.append(Write(what, "\n".join(statements)))

    def mkdir(self, path):
        self.record(f"mkdir {path}", f"os.makedirs({self.root + path!r}, exist_ok=True)")

    def write(self, path, data):
        full = self.root + path
        stages = {"open": b""} if data and (len(data) <= SMALL_BYTES or not self.writes) else {}
        if len(data) > SMALL_BYTES:
            stages["half of"] = data[: len(data) // 2]
        for stage, content in {**stages, "all of": data}.items():
            self.record(
                f"{stage} {path}",
                f"pathlib.Path({full!r}).parent.mkdir(parents=True, exist_ok=True)",
                f"pathlib.Path({full!r}).write_bytes({content!r})",
            )
        self.disk[full] = data

    def seed(self, path):
        return f"{self.root} {path} {self.step}"

    def save(self, path, **value):
        self.write(path, torch_file(value, self.seed(path)))

    def json(self, path, **value):
        self.write(path, json.dumps(value).encode())

    def copy(self, old, new):
        self.write(new, self.disk[self.root + old])

    def rename(self, old, new):
        self.record(f"rename {old}", f"os.rename({self.root + old!r}, {self.root + new!r})")
        for name in files_at(self.root + old, self.disk):
            self.disk[self.root + new + name.removeprefix(self.root + old)] = self.disk.pop(name)

    def remove(self, path):
        """A file, or a folder's files one by one, if it is there."""
        found = files_at(self.root + path, self.disk)
        for name in found:
            self.record(f"remove {name.removeprefix(self.root)}", f"os.remove({name!r})")
            del self.disk[name]
        if found and self.root + path not in found:
            self.record(f"rmdir {path}", f"shutil.rmtree({self.root + path!r})")

    def link(self, old, new):
        self.remove(new)
        self.record(f"link {new}", f"os.link({self.root + old!r}, {self.root + new!r})")
        self.disk[self.root + new] = self.disk[self.root + old]

    def symlink(self, target, path):
        self.remove(path)
        self.record(f"symlink {path}", f"os.symlink({target!r}, {self.root + path!r})")
        self.disk[self.root + path] = target

    def whole(self, path, step, series="", pointers=None):
        """The last write has made this checkpoint whole."""
        path = self.root + path
        pointers = {self.root + name: target for name, target in (pointers or {}).items()}
        files = files_at(path, self.disk)
        self.writes[-1].completes = Checkpoint(path, step, self.root + series, files, pointers)


@dataclass(frozen=True)
class Replay:
    describe: Callable
    layout: str
    world: int = 1
    resumable: bool = True
    # Without one, nothing shows that a first save is unfinished.
    has_marker: bool = True
    # What an unfinished save may leave behind, since the framework never resumes from it.
    harmless: str = ""

    def saves(self, root=""):
        """The writes of the first save and of the second."""
        script, saves = Script(root), []
        for script.step in (100, 200):
            script.writes = []
            self.describe(script, script.step)
            saves.append(script.writes)
        return saves


REPLAYS = {}


def replay(layout, **options):
    def register(describe):
        REPLAYS[describe.__name__] = Replay(describe, layout, **options)
        return describe

    return register


def hdf5_file(seed):
    """A version 0 superblock, whose third address is the end of the file."""
    head, size = (
        b"\x89HDF\r\n\x1a\n" + bytes([0, 0, 0, 0, 0, 8, 8, 0, 4, 0, 16, 0, 0, 0, 0, 0]),
        8192,
    )
    head += struct.pack("<QqQq", 0, -1, size, -1)
    return head + noise(size - len(head), seed)


def keras_archive(seed):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("metadata.json"), '{"keras_version": "3.8.0"}')
        archive.writestr(zipfile.ZipInfo("config.json"), '{"class_name": "Sequential"}')
        archive.writestr(zipfile.ZipInfo("model.weights.h5"), hdf5_file(seed))
    return buffer.getvalue()


def save_shards(script, folder, keys=("model.weight", "optimizer.state.weight.exp_avg")):
    """DCP. A shard is one archive for each tensor, so half of one ends as a whole one does."""
    places = {}
    for rank in RANKS:
        name, shard = f"__{rank}_0.distcp", b""
        for key in keys:
            tensor = torch_file(None, script.seed(f"{folder} {key} {rank}"))
            places[key, rank] = SimpleNamespace(
                relative_path=name, offset=len(shard), length=len(tensor)
            )
            shard += tensor
        script.write(f"{folder}/{name}", shard)
    index = SimpleNamespace(state_dict_metadata=dict.fromkeys(keys), storage_data=places)
    script.write(f"{folder}/.metadata.tmp", pickle.dumps(index, protocol=4))
    script.remove(f"{folder}/.metadata")
    script.rename(f"{folder}/.metadata.tmp", f"{folder}/.metadata")


def save_megatron_shards(script, folder):
    script.save(f"{folder}/common.pt", iteration=script.step)
    save_shards(script, folder)
    script.json(f"{folder}/metadata.json", sharded_backend="torch_dist")


def save_accelerate_state(script, folder, ranks):
    script.save(f"{folder}/optimizer.bin", **OPTIMIZER)
    script.save(f"{folder}/scheduler.bin", last_epoch=script.step)
    for rank in ranks:
        script.save(f"{folder}/random_states_{rank}.pkl", step=0)


@replay("accelerate", world=2)
def diffusers(script, step):
    """Only the main process saves, and with a limit of one it deletes first."""
    folder = f"checkpoint-{step}"
    script.remove(f"checkpoint-{step - 100}")
    script.mkdir(folder)
    script.json(f"{folder}/unet/config.json", _class_name="UNet2DConditionModel")
    weights = f"{folder}/unet/diffusion_pytorch_model.safetensors"
    script.write(weights, safetensors_file(script.seed(weights)))
    save_accelerate_state(script, folder, [0])
    script.whole(folder, step)


@replay("accelerate", harmless="*/model.safetensors")
def accelerate_in_place(script, step, ranks=(0,)):
    """Weights alone in a folder are as likely to be an export, so they stay."""
    script.write("state/model.safetensors", safetensors_file(script.seed("model")))
    save_accelerate_state(script, "state", ranks)
    script.whole("state", None)


@replay("accelerate", world=2, has_marker=False)
def accelerate_ranks_in_place(script, step):
    accelerate_in_place(script, step, RANKS)


@replay("accelerate", world=2, has_marker=False)
def accelerate_ranks(script, step):
    script.write(f"step_{step}/model.safetensors", safetensors_file(script.seed("model")))
    save_accelerate_state(script, f"step_{step}", RANKS)
    script.whole(f"step_{step}", step)


def nemo_name(step):
    return f"checkpoints/gpt--val_loss={300 / (step + 1):.2f}-step={step}"


@replay("lightning", harmless="*-unfinished")
def nemo_file(script, step):
    content = torch_file({"global_step": step, "optimizer_states": [OPTIMIZER]}, script.seed(""))
    for series in ("", "-last"):
        stem = nemo_name(step) + series
        script.write(f"{stem}-unfinished", b"")
        script.write(f"{stem}.ckpt", content)
        script.remove(f"{stem}-unfinished")
        script.whole(f"{stem}.ckpt", step, series)
    script.remove(f"{nemo_name(step - 100)}-last.ckpt")


@replay("lightning", world=2, harmless="*-unfinished")
def nemo_folder(script, step):
    folder = f"{nemo_name(step)}-last"
    script.write(f"{folder}-unfinished", b"")
    save_megatron_shards(script, f"{folder}/weights")
    script.json(f"{folder}/context/io.json", root="TrainerContext")
    script.remove(f"{folder}-unfinished")
    script.whole(folder, step)


@replay("dcp", world=2)
def torchtitan(script, step):
    script.mkdir(f"checkpoint/step-{step}")
    save_shards(script, f"checkpoint/step-{step}")
    script.whole(f"checkpoint/step-{step}", step)
    script.remove(f"checkpoint/step-{step - 100}")


@replay("dcp", world=2)
def dcp_in_place(script, step):
    save_shards(script, "saved")
    script.whole("saved", None)


def save_deepspeed(script, step, models, late):
    """Rank 0 rewrites `latest` without waiting for the ranks that are late."""
    tag = f"global_step{step}"

    def save_optimizer(rank):
        name = f"{tag}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        script.save(name, optimizer_state_dict=OPTIMIZER)

    for model in models:
        counts = {"global_steps": step, "dp_world_size": 3, "mp_world_size": 1}
        script.save(f"{tag}/{model}_model_states.pt", module={}, optimizer=None, **counts)
    for rank in sorted({0, 1, 2} - set(late)):
        save_optimizer(rank)
    script.write("latest", tag.encode())
    for rank in late:
        save_optimizer(rank)
    script.whole(tag, step, pointers={"latest": tag.encode()})


@replay("deepspeed", world=3)
def deepspeed_zero_2(script, step):
    save_deepspeed(script, step, ["mp_rank_00"], late=[])


@replay("deepspeed")
def deepspeed_zero_2_with_late_ranks(script, step):
    """Nothing but the model's file says how many ranks there are."""
    save_deepspeed(script, step, ["mp_rank_00"], late=[1, 2])


@replay("deepspeed", world=3)
def deepspeed_zero_3_with_a_late_rank(script, step):
    models = [f"zero_pp_rank_{rank}_mp_rank_00" for rank in range(3)]
    save_deepspeed(script, step, models, late=[2])


def finish_megatron(script, folder):
    script.write(TRACKER, b"%d" % script.step)
    script.whole(folder, script.step, pointers={TRACKER: b"%d" % script.step})


@replay("megatron", world=2)
def megatron_distributed(script, step):
    save_megatron_shards(script, f"iter_{step:07}")
    finish_megatron(script, f"iter_{step:07}")


@replay("megatron", world=2)
def megatron_fsdp(script, step):
    """`fsdp_dtensor` and `torch_dcp` are bare DCP, with no `metadata.json`."""
    save_shards(script, f"iter_{step:07}")
    finish_megatron(script, f"iter_{step:07}")


@replay("megatron", world=2)
def megatron_legacy(script, step):
    for rank in RANKS:
        folder = f"iter_{step:07}/mp_rank_{rank:02}"
        script.save(f"{folder}/distrib_optim.pt", buckets_coalesced=True)
        script.save(f"{folder}/model_optim_rng.pt", iteration=step, optimizer=OPTIMIZER)
    finish_megatron(script, f"iter_{step:07}")


def save_olmo(script, step, is_async):
    folder = f"step{step}"
    for rank in RANKS:
        script.save(f"{folder}-tmp/train/rank{rank}.pt", global_step=step)
    if not is_async:
        save_shards(script, f"{folder}-tmp/model_and_optim")
    script.rename(f"{folder}-tmp", folder)
    if is_async:
        save_shards(script, f"{folder}/model_and_optim")
    script.json(f"{folder}/tmpk3x9q1ab", version="2.1.0")
    script.rename(f"{folder}/tmpk3x9q1ab", f"{folder}/.metadata.json")
    script.whole(folder, step)


@replay("olmo-core", world=2)
def olmo_core(script, step):
    save_olmo(script, step, is_async=False)
    script.remove(f"step{step - 100}/.metadata.json")
    script.remove(f"step{step - 100}")


@replay("olmo-core", world=2)
def olmo_core_async(script, step):
    save_olmo(script, step, is_async=True)


@replay("verl")
def verl(script, step):
    """Ray starts the ranks, so only the files' names say how many there are."""
    folder, tracker = f"global_step_{step}", b"%d" % step
    for rank in RANKS:
        for kind in ("model", "optim", "extra_state"):
            value = OPTIMIZER if kind == "optim" else {kind: {}}
            script.save(f"{folder}/actor/{kind}_world_size_2_rank_{rank}.pt", **value)
    script.json(f"{folder}/actor/fsdp_config.json", world_size=2)
    script.remove(f"global_step_{step - 100}/actor")
    script.save(f"{folder}/data.pt", _num_yielded=step)
    script.whole(folder, step, pointers={TRACKER: tracker})
    script.write(TRACKER, tracker)


def save_verl_sft(script, step, loaders):
    folder, tracker = f"global_step_{step}", b"%d" % step
    for rank in RANKS:
        for kind in ("model", "optim", "extra_state"):
            value = OPTIMIZER if kind == "optim" else {kind: {}}
            script.save(f"{folder}/{kind}_world_size_2_rank_{rank}.pt", **value)
    for loader in loaders:
        script.save(f"{folder}/{loader}", _num_yielded=step)
    script.whole(folder, step, pointers={TRACKER: tracker})
    script.write(TRACKER, tracker)


@replay("verl")
def verl_sft(script, step):
    save_verl_sft(script, step, ["data.pt"])


@replay("verl", has_marker=False)
def verl_sft_replicas(script, step):
    save_verl_sft(script, step, [f"data_{rank}.pt" for rank in RANKS])


def finish_composer(script, path, target):
    link = "checkpoints/latest-rank0.pt"
    script.whole(f"checkpoints/{path}", script.step, pointers={link: target})
    script.symlink(target, link)


@replay("composer", world=2)
def composer_file(script, step):
    state = {"model": {}, "optimizers": {"DecoupledAdamW": OPTIMIZER}}
    script.save(f"checkpoints/ep1-ba{step}-rank0.pt", state=state, rng=[])
    finish_composer(script, f"ep1-ba{step}-rank*.pt", f"ep1-ba{step}-rank0.pt")


@replay("composer", world=2)
def composer_sharded(script, step):
    keys = ("state.model.weight", "state.optimizers.DecoupledAdamW.state.weight.exp_avg")
    save_shards(script, f"checkpoints/ep1-ba{step}", keys)
    finish_composer(script, f"ep1-ba{step}", f"ep1-ba{step}")


@replay("keras")
def keras_file(script, step):
    script.write(f"model-{step}.keras", keras_archive(script.seed("")))
    script.whole(f"model-{step}.keras", step)


@replay("keras", resumable=False)
def keras_weights_in_place(script, step):
    script.write("best.weights.h5", hdf5_file(script.seed("")))
    script.whole("best.weights.h5", None)


@replay("keras")
def keras_backup(script, step):
    script.write("backup/latest.weights.h5", hdf5_file(script.seed("")))
    script.json("backup/training_metadata.json", epoch=step, batch=0)
    script.whole("backup", step)


@replay("keras", harmless="*.bkp")
def keras_double_backup(script, step):
    """Keras reads the copies only if the weights do not load."""
    for path in ("backup/latest.weights.h5", "backup/training_metadata.json"):
        if script.root + path in script.disk:
            script.copy(path, f"{path}.bkp")
    keras_backup(script, step)


@replay("ultralytics")
def ultralytics(script, step):
    script.save("train/weights/last.pt", epoch=step, model=None, ema={}, optimizer=OPTIMIZER)
    script.whole("train/weights/last.pt", step, "last")
    for series, name in (("best", "best.pt"), ("epoch", f"epoch{step}.pt")):
        script.copy("train/weights/last.pt", f"train/weights/{name}")
        script.whole(f"train/weights/{name}", step, series)


@replay("timm", harmless="*tmp.pth.tar")
def timm(script, step):
    script.save("tmp.pth.tar", epoch=step, state_dict={}, optimizer=OPTIMIZER)
    script.remove("last.pth.tar")
    script.rename("tmp.pth.tar", "last.pth.tar")
    script.whole("last.pth.tar", step, "last")
    script.remove(f"checkpoint-{step - 100}.pth.tar")
    for series, name in (("epoch", f"checkpoint-{step}"), ("best", "model_best")):
        script.link("last.pth.tar", f"{name}.pth.tar")
        script.whole(f"{name}.pth.tar", step, series)


@replay("torch-save", has_marker=False)
def step_folder(script, step):
    script.save(f"step_{step}/model.pt", weight=None)
    script.save(f"step_{step}/optimizer.pt", **OPTIMIZER)
    script.save(f"step_{step}/scheduler.pt", last_epoch=step)
    script.whole(f"step_{step}", step)


@replay("torch-save", world=3, has_marker=False)
def rank_files(script, step, stem="ckpt_step{step}"):
    stem = stem.format(step=step)
    for rank in range(3):
        script.save(f"{stem}_rank{rank}.pt", step=step, optimizer=OPTIMIZER)
    script.whole(f"{stem}_rank*.pt", step)


@replay("torch-save", world=3, has_marker=False)
def rank_files_in_place(script, step):
    rank_files(script, step, "ckpt")
