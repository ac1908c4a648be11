"""`tender export` and `tender.tensors` give the weights that the real frameworks saved."""

import fcntl
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tender as package
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from support import jobs
from support.command import Tender
from support.frameworks import PATIENCE, VARIABLES, script
from support.jobs import RUN, run
from support.trees import write

INDEX = "model.safetensors.index.json"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The folders that `trainers/export_saves.py` writes.
KINDS = [
    *("torch", "torch-tied", "lightning", "fsdp", "fsdp-tied", "dcp-columns"),
    *(f"zero{n}{how}" for n in (1, 2, 3) for how in ("", "-bf16", "-mixed", "-mixed-bf16")),
    "zero1-accumulated-bf16",
]


@pytest.fixture(scope="session")
def saves(tmp_path_factory):
    """The real tools' saves, made once for all of xdist's workers."""
    jobs.need_modules("transformers")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "export-saves"
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            variables = Tender(folder, **VARIABLES, DS_ACCELERATOR="cpu").variables
            command = script("export_saves.py", folder)
            subprocess.run(command, cwd=folder, env=variables, timeout=PATIENCE, check=True)
            (folder / "done").touch()
    return folder


@pytest.fixture
def tensors(tender, monkeypatch):
    """`tender.tensors`, in this process, with the command's pool and home."""
    for name in set(os.environ) - set(tender.variables):
        monkeypatch.delenv(name)
    for name, value in tender.variables.items():
        monkeypatch.setenv(name, value)
    return package.tensors


def real_save(saves, kind):
    if kind.startswith("zero"):
        jobs.need_modules("deepspeed")
    if kind == "lightning":
        jobs.need_modules("lightning")
    return saves / kind


def as_torch(state, folder):
    torch.save(state, folder / "ckpt.pt")


def as_dcp(state, folder):
    dcp.save(state, checkpoint_id=folder, no_dist=True)


def as_safetensors(state, folder):
    save_file(state, folder / "model.safetensors")


def put(tender, state, save=as_torch):
    (folder := tender.folder / "save").mkdir()
    save(state, folder)
    tender("put", folder, RUN)


def read_export(folder):
    """Checks that the shards are numbered in order, and that the index describes them."""
    index = json.loads((folder / INDEX).read_text())
    shards = {path.name: load_file(path) for path in sorted(folder.glob("*.safetensors"))}
    count = len(shards)
    assert list(shards) == [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    places = [(name, file) for file, shard in shards.items() for name in shard]
    assert sorted(index["weight_map"].items()) == sorted(places)
    weights = {name: shards[file][name] for name, file in places}
    assert index["metadata"]["total_size"] == size_of(weights)
    return weights


def export(tender, *options, to="exported"):
    tender("export", RUN, to, *options)
    return read_export(tender.folder / to)


def refusal(tender, *options):
    """Returns the message, having checked that no whole or partial export is left."""
    before = set(tender.folder.iterdir())
    said = tender("export", RUN, "exported", *options, status=1).stderr
    assert set(tender.folder.iterdir()) == before
    return said


def size_of(weights):
    return sum(tensor.nbytes for tensor in weights.values())


def bits(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


def assert_same(found, expected):
    """Bit for bit."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(found[name]), bits(tensor)), name


def layers(count=2, shape=(5, 3), seed=0):
    dice = torch.Generator().manual_seed(seed)
    return {f"layers.{n}.weight": torch.randn(shape, generator=dice) for n in range(count)}


def expected_of(save, found):
    """The reference, with the two choices that an export is free to make as `found` made them."""
    weights = torch.load(save / "reference.pt")["weights"]
    is_tied = json.loads((save / "config.json").read_text())["tie_word_embeddings"]
    if is_tied and "lm_head.weight" not in found:
        del weights["lm_head.weight"]
    # ZeRO stages 1 and 2 save a bf16 model whole, as well as its fp32 master weights.
    has_both = save.name.endswith("bf16") and not save.name.startswith("zero3")
    if has_both and found["model.embed_tokens.weight"].dtype == torch.bfloat16:
        weights |= {name: it.bfloat16() for name, it in weights.items() if ".extra_" not in name}
    return weights


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_save_exports_to_a_model_with_the_same_logits(tender, saves, kind):
    from transformers import AutoModelForCausalLM

    save = real_save(saves, kind)
    tender("put", save / "checkpoint", RUN)
    cast = ["--dtype", "bf16"] if kind.endswith("bf16") else []
    export(tender, "--config", save / "config.json", *cast)
    model, loading = AutoModelForCausalLM.from_pretrained(
        tender.folder / "exported", dtype=torch.float32, output_loading_info=True
    )
    reference = torch.load(save / "reference.pt")
    assert not loading["missing_keys"] and not loading["mismatched_keys"]
    # Llama has no buffers of its own, so the mixed models were given some.
    added = {name for name in reference["weights"] if ".extra_" in name}
    assert set(loading["unexpected_keys"]) == added
    with torch.no_grad():
        torch.testing.assert_close(model(reference["tokens"]).logits, reference["logits"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_save_gives_the_same_weights_in_files_and_in_memory(tender, tensors, saves, kind):
    save = real_save(saves, kind)
    tender("put", save / "checkpoint", RUN)
    exported = export(tender, "--config", save / "config.json")
    assert_same(exported, expected_of(save, exported))
    loaded = tensors(RUN)
    assert_same(loaded, expected_of(save, loaded))
    if not kind.endswith("bf16"):
        arrays = tensors(RUN, framework="numpy")
        assert_same({name: torch.from_numpy(array) for name, array in arrays.items()}, loaded)


@pytest.mark.parametrize("shard_size", ["5GB", "3MB"])
def test_a_saved_model_exports_with_its_own_config_and_tokenizer(tender, model, shard_size):
    from transformers import AutoModelForCausalLM

    source = tender.folder / "source"
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(source, max_shard_size=shard_size)
    write(source, {"tokenizer.json": '{"version": "1.0"}', "tokenizer_config.json": "{}"})
    tender("put", source, RUN)
    answer = tender.json("export", RUN, "exported")
    folder = tender.folder / "exported"
    weights = read_export(folder)
    assert_same(weights, load_file(model / "model.safetensors"))
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        found, saved = (json.loads((it / f"{name}.json").read_text()) for it in (folder, source))
        assert found == saved
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    assert (answer["ref"], answer["tensors"]) == (f"{RUN}@1", len(weights))
    assert sorted(answer["files"]) == sorted(sizes)
    assert size_of(weights) <= answer["bytes"] <= sum(sizes.values())


def model_type(tender):
    return json.loads((tender.folder / "exported/config.json").read_text())["model_type"]


@pytest.mark.parametrize("given", ["folder/config.json", "folder", "base@1"])
def test_the_config_is_given_as_a_file_a_folder_or_a_ref(tender, given):
    tender("put", write(tender.folder / "folder", {"config.json": '{"model_type": "a"}'}), "base")
    put(tender, layers())
    export(tender, "--config", given)
    assert model_type(tender) == "a"


@pytest.mark.parametrize(
    "places, chosen",
    [(["step-2", "."], "step-2"), (["."], "."), ([], "base")],
    ids=["checkpoint", "output", "data"],
)
def test_the_config_nearest_to_a_runs_checkpoint_is_found(tender, places, chosen):
    base = {"config.json": '{"model_type": "base"}', "model.safetensors": jobs.safetensors_file(0)}
    tender("put", write(tender.folder / "base", base), "base", "--kind", "model")
    made = tender.folder / "made"
    (made / "step-2").mkdir(parents=True)
    as_dcp({"model": layers(), "optimizer": {"step": 2}}, made / "step-2")
    write(made, {f"{place}/config.json": json.dumps({"model_type": place}) for place in places})
    job = jobs.python("import shutil; shutil.copytree('made', 'out', dirs_exist_ok=True)")
    tender(*run("--data", "base:read", "--stage"), *job)
    assert_same(export(tender), layers())
    assert model_type(tender) == chosen


@pytest.mark.parametrize("key", [None, "model", "state_dict", "module"])
@pytest.mark.parametrize("wrapper", ["", "module.", "_orig_mod.", "_orig_mod.module."])
def test_nesting_and_the_wrappers_of_ddp_and_compile_are_dropped(tender, key, wrapper):
    weights = {wrapper + name: tensor for name, tensor in layers().items()}
    put(tender, {key: weights, "step": 2, "rng": torch.get_rng_state()} if key else weights)
    assert_same(export(tender), layers())


def test_a_prefix_is_kept_unless_it_is_named(tender):
    weights = {f"student.{name}": tensor for name, tensor in layers().items()}
    put(tender, weights)
    assert_same(export(tender), weights)
    assert_same(export(tender, "--strip-prefix", "student.", to="stripped"), layers())


def test_only_selects_tensors_by_glob(tender, tensors):
    weights = layers(12)
    put(tender, {"model": weights})

    def numbered(*numbers):
        return {f"layers.{n}.weight": weights[f"layers.{n}.weight"] for n in numbers}

    assert_same(export(tender, "--only", "layers.1*", "--only", "*.3.*"), numbered(1, 3, 10, 11))
    assert_same(tensors(RUN, only=["layers.1*", "*.3.*"]), numbered(1, 3, 10, 11))
    assert_same(tensors(RUN, only="layers.1.*"), numbered(1))


def test_shards_keep_to_their_size_unless_one_tensor_is_larger(tender):
    weights = layers(7, (100, 1000)) | {"large": torch.randn(1500, 1000)}
    put(tender, weights)
    assert_same(export(tender, "--shard-size", "1MB"), weights)
    shards = [load_file(path) for path in (tender.folder / "exported").glob("*.safetensors")]
    assert len(shards) == 5
    assert all(size_of(shard) <= 10**6 or list(shard) == ["large"] for shard in shards)


def hard_floats():
    """Every 16-bit float, and fp32 at and around each point where a cast must break a tie."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    halves = {name: every.short().view(DTYPES[name]) for name in ("bf16", "fp16")}
    ties = ((every << 16) + 0x8000, halves["fp16"].float().view(torch.int32) + 0x1000)
    near = torch.cat([tie + step for tie in ties for step in (-1, 0, 1)]).view(torch.float32)
    subnormal_ties = torch.arange(-2050, 2050) * 2.0**-25
    wide = torch.cat([near, subnormal_ties, halves["bf16"].float()])
    return halves | {"fp32": wide, "fp64": wide.double()}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_cast_is_torchs_own_and_leaves_integers_alone(tender, dtype):
    floats = hard_floats()
    others = {"counts": torch.tensor([2**40 + 1, -1]), "mask": torch.tensor([True, False])}
    put(tender, floats | others)

    # The bits of a NaN depend on which instructions PyTorch casts with.
    def with_one_nan(weights):
        return {name: it.masked_fill(it.isnan(), torch.nan) for name, it in weights.items()}

    found = export(tender, "--dtype", dtype)
    assert_same({name: found.pop(name) for name in others}, others)
    expected = {name: tensor.to(DTYPES[dtype]) for name, tensor in floats.items()}
    assert_same(with_one_nan(found), with_one_nan(expected))


def odd_tensors():
    grid = torch.randn(6, 7, 5)
    integers = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    floats = (*DTYPES.values(), torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)
    return {
        "scalar": torch.tensor(1.5),
        "scalar_view": grid[2, 3, 4],
        "empty": torch.empty(0),
        "no_columns": torch.empty(3, 0),
        "mask": grid > 0,
        "whole": grid,
        "tied": grid,
        "at_an_offset": grid[2:4],
        "transposed": grid[1].T,
        "permuted": grid.permute(2, 0, 1),
        "stepped": grid[1::2, 2:, ::3],
        "expanded": grid[0, 0].expand(4, 5),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "large_transposed": torch.randn(1100, 1300).T,
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "naïve/name with spaces": torch.randn(3),
        **{str(dtype)[6:]: torch.arange(7, dtype=dtype) for dtype in integers},
        **{str(dtype)[6:]: torch.randn(7).to(dtype) for dtype in floats},
    }


@pytest.mark.parametrize("save", [as_torch, as_dcp, as_safetensors])
def test_odd_shapes_views_and_types_come_back_exactly(tender, tensors, save):
    weights = odd_tensors()
    if save is as_safetensors:
        weights = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    put(tender, weights if save is as_safetensors else {"model": weights}, save)
    assert_same(export(tender), weights)
    assert_same(tensors(RUN), weights)


def test_loaded_tensors_are_the_callers_to_change(tender, tensors):
    put(tender, layers(), as_safetensors)
    for tensor in tensors(RUN).values():
        tensor.zero_()
    for array in tensors(RUN, framework="numpy").values():
        array.fill(0)
    assert_same(tensors(RUN), layers())


def test_tensors_come_from_the_bucket_that_is_named(tender, tensors, minio, bucket):
    weights, pool = layers(3, (1000, 1000)), f"s3://{bucket}?endpoint={minio}"
    writer = Tender(tender.folder / "writer", TENDER_POOL=pool)
    writer("init")
    put(writer, weights, as_safetensors)
    assert_same(tensors(RUN, pool=pool), weights)
    with pytest.raises(package.NotFound):
        tensors(RUN)


def test_an_export_needs_no_python_and_numpy_arrays_need_no_torch(tender):
    put(tender, {"model": layers()})
    (alone := tender.folder / "bin").mkdir()
    (alone / "tender").symlink_to(shutil.which("tender"))
    tender("export", RUN, "exported", variables={"PATH": str(alone)})
    assert_same(read_export(tender.folder / "exported"), layers())
    code = "import sys; sys.modules['torch'] = None; import tender\n"
    code += f"assert len(tender.tensors({RUN!r}, framework='numpy')) == 2"
    variables = tender.variables | {"PYTHONPATH": str(Path(package.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", code], env=variables, cwd=tender.folder, check=True)


def adam_state(weights):
    state = {
        number: {"exp_avg": torch.randn_like(weight), "exp_avg_sq": torch.rand_like(weight)}
        for number, weight in enumerate(weights)
    }
    return {"state": state, "param_groups": [{"lr": 0.01, "params": list(state)}]}


def in_one_file(weights, folder):
    as_torch({"optimizer": adam_state(weights.values()), "model": weights}, folder)


def in_dcp(weights, folder):
    as_dcp({"app": {"model": weights, "optim": adam_state(weights.values())}}, folder)


def in_two_files(weights, folder):
    as_safetensors(weights, folder)
    torch.save(adam_state(weights.values()), folder / "optimizer.pt")


def in_zero_3(weights, folder):
    """As two ranks save weights of even sizes, with their moments in the same files."""
    write(folder, {"latest": "global_step2"})
    (folder / "global_step2").mkdir()
    model = {
        "module": {name: torch.empty(0) for name in weights},
        "param_shapes": [{name: weight.shape for name, weight in weights.items()}],
        "buffer_names": [],
        "shared_params": {},
        "dp_world_size": 2,
        "mp_world_size": 1,
    }
    for rank in range(2):
        flat = [torch.cat([weight.flatten().chunk(2)[rank] for weight in weights.values()])]
        zero = {"zero_stage": 3, "partition_count": 2, "optimizer_state_dict": adam_state(flat)}
        stem = folder / f"global_step2/zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, f"{stem}_model_states.pt")
        optimizer = {"optimizer_state_dict": zero | {"fp32_flat_groups": flat}}
        torch.save(optimizer, f"{stem}_optim_states.pt")


@pytest.mark.parametrize("save", [in_one_file, in_dcp, in_two_files, in_zero_3])
def test_optimizer_state_and_unwanted_tensors_are_not_fetched(tender, save):
    weights = layers(4, (1000, 1000))
    put(tender, weights, save)
    whole = tender.json("export", RUN, "whole")["fetched_bytes"]
    assert_same(read_export(tender.folder / "whole"), weights)
    # With its two moments, the checkpoint is three times the size of the weights.
    assert size_of(weights) <= whole < 1.5 * size_of(weights)
    assert tender.json("export", RUN, "part", "--only", "layers.0.*")["fetched_bytes"] < 0.7 * whole


class MakesFolder:
    """Loading its pickle makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_pickle_beside_the_weights_is_not_run(tender, tensors):
    trace = tender.folder / "ran"
    put(tender, {"args": MakesFolder(trace), "model": layers()})
    assert_same(export(tender), layers())
    assert_same(tensors(RUN), layers())
    assert not trace.exists()
    torch.load(tender.folder / "save/ckpt.pt", weights_only=False)
    assert trace.exists()


def test_code_in_place_of_dcps_metadata_is_refused_and_not_run(tender, tensors):
    trace = tender.folder / "ran"

    def save(state, folder):
        as_dcp(state, folder)
        write(folder, {".metadata": pickle.dumps(MakesFolder(trace))})

    put(tender, {"model": layers()}, save)
    assert ".metadata" in refusal(tender)
    with pytest.raises(package.Error, match=r"\.metadata"):
        tensors(RUN)
    assert not trace.exists()


@pytest.mark.parametrize(
    "harm", [os.remove, lambda path: os.truncate(path, 2000)], ids=["lost", "cut"]
)
@pytest.mark.parametrize(
    "kind, file, named",
    [
        ("fsdp", "__1_0.distcp", "__1_0.distcp"),
        ("zero3", "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt", "optim_states.pt"),
        ("zero3-mixed", "global_step2/zero_pp_rank_1_mp_rank_00_model_states.pt", "_states.pt"),
    ],
    ids=["dcp", "zero-3", "zero-3-frozen"],
)
def test_a_save_without_all_of_a_ranks_file_is_refused(tender, saves, kind, file, named, harm):
    folder = shutil.copytree(real_save(saves, kind) / "checkpoint", tender.folder / "save")
    harm(folder / file)
    tender("put", folder, RUN)
    assert named in refusal(tender)


def test_slices_of_a_tensor_parallel_model_are_not_taken_for_the_whole(tender, saves):
    folder = shutil.copytree(real_save(saves, "zero2") / "checkpoint", tender.folder / "save")
    for path in list(folder.glob("*/*.pt")):
        shutil.copy(path, path.with_name(path.name.replace("mp_rank_00", "mp_rank_01")))
    tender("put", folder, RUN)
    assert "mp_rank_0" in refusal(tender)


def test_a_missing_safetensors_shard_is_refused_by_name(tender):
    weights = layers()
    files = {name: f"model-0000{n + 1}-of-00002.safetensors" for n, name in enumerate(weights)}
    (first, present), (_, missing) = files.items()
    folder = write(tender.folder / "save", {INDEX: json.dumps({"weight_map": files})})
    save_file({first: weights[first]}, folder / present)
    tender("put", folder, RUN)
    assert missing in refusal(tender)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.to_sparse, lambda dense: torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8)],
    ids=["sparse", "quantized"],
)
def test_a_tensor_that_safetensors_cannot_hold_is_refused_by_name(tender, tensors, convert):
    put(tender, {"model": layers() | {"head.weight": convert(torch.eye(4))}})
    assert "head.weight" in refusal(tender)
    with pytest.raises(package.Error, match=r"head\.weight"):
        tensors(RUN)


def test_a_version_with_no_weights_is_refused(tender, tensors):
    tender("put", write(tender.folder / "save", {"train.jsonl": "{}\n"}), RUN)
    assert RUN in refusal(tender)
    with pytest.raises(package.Error, match=RUN):
        tensors(RUN)


def test_nested_dictionaries_are_one_model_and_rivals_must_be_chosen(tender):
    parts = {"encoder": layers(), "decoder": layers(seed=1)}
    whole = {f"{key}.{name}": it for key, part in parts.items() for name, it in part.items()}
    scale = {"logit_scale": torch.tensor(2.0)}
    put(tender, {"model": parts | scale, "ema": layers(seed=2), "mAP_0.5": torch.tensor(0.5)})
    assert '"ema", which are left out' in tender("export", RUN, "first").stderr
    assert_same(read_export(tender.folder / "first"), whole | scale)
    assert_same(export(tender, "--key", "ema"), layers(seed=2))

    as_torch(parts | {"rng": torch.get_rng_state()}, tender.folder / "save")
    tender("put", "save", RUN)
    said = tender("export", RUN, "second", status=1).stderr
    assert '"encoder", "decoder"' in said and "--key" in said


@pytest.mark.parametrize(
    "paths, options, outcome",
    [
        (["unet/model.safetensors", "vae/model.pt"], [], "2 sets of weights"),
        (["unet/model.safetensors", "vae/model.pt"], ["--from", "vae"], 1),
        (["stats/norm.safetensors", "weights.pt"], [], 1),
        (["model.safetensors", "model_1.safetensors"], [], 0),
        (["model.safetensors", "ema.pt"], ["--key", "model"], 1),
        (["model.safetensors"], ["--key", "ema"], "under keys"),
        (["pytorch_model-00001-of-00002.bin", "notes.pt"], ["--from", "."], "sets of weights"),
        (["pytorch_model-00001-of-00002.bin"], [], "index is missing"),
    ],
)
def test_no_file_is_taken_for_the_model_in_silence(tender, paths, options, outcome):
    for seed, path in enumerate(tender.folder / "save" / path for path in paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            save_file(layers(seed=seed), path)
        else:
            torch.save({"model": layers(seed=seed)}, path)
    tender("put", "save", RUN)
    if isinstance(outcome, str):
        assert outcome in refusal(tender, *options)
    else:
        said = tender("export", RUN, "exported", *options).stderr
        assert_same(read_export(tender.folder / "exported"), layers(seed=outcome))
        assert options or f"without {paths[1 - outcome]}" in said


def test_a_view_of_absurd_size_is_refused(tender):
    put(tender, {"a.weight": torch.ones(1).expand(2**25, 2**25)})
    assert "a.weight" in refusal(tender)


def test_tied_weights_stay_tied_in_memory(tender, tensors):
    shared = torch.randn(4, 4)
    put(tender, {"embed.weight": shared, "head.weight": shared, "other.weight": shared.clone()})
    addresses = [tensor.data_ptr() for tensor in tensors(RUN).values()]
    assert addresses[0] == addresses[1] != addresses[2]
    with pytest.raises(package.NotFound, match=r"such as embed\.weight"):
        tensors(RUN, only="lm_head.*")
