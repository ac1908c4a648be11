"""`tender.path`, a `get` that replaces an earlier version, and Hub clients through `serve`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import jobs
from support.feeds import MIB, served
from support.scripts import python
from support.trees import noise, snapshot, write


def printed(tender, code, **variables):
    return python(tender, code, **variables).stdout.strip()


def path(tender, *arguments, **variables):
    code = f"import tender; print(tender.path({', '.join(arguments)}))"
    return Path(printed(tender, code, **variables))


def test_a_path_is_fetched_once_and_mended_if_it_is_changed(counted, proxy):
    files = {"big": noise(4 * MIB), "sub/small.txt": b"small"}
    counted("put", write(counted.folder / "source", files), "set")
    folder = path(counted, "'set'")
    assert jobs.holds(folder, files)
    (folder / "sub/small.txt").write_text("changed")
    proxy.reset()
    assert path(counted, "'set@1'") == folder and jobs.holds(folder, files)
    assert proxy.downloaded() < MIB
    assert jobs.holds(path(counted, "'set'", "only='sub'"), {"sub/small.txt": b"small"})


def test_many_ranks_share_one_fetch(counted, proxy):
    files = {"big": noise(8 * MIB)}
    counted("put", write(counted.folder / "source", files), "set")
    proxy.reset()
    code = "import multiprocessing, tender\n"
    code += "print(*set(multiprocessing.Pool(4).map(tender.path, ['set'] * 4, 1)))"
    assert jobs.holds(Path(printed(counted, code)), files)
    assert proxy.downloaded() < 9 * MIB


def test_the_oldest_folder_that_nobody_uses_makes_room(tender):
    for number in range(4):
        tender("put", write(tender.folder / "source", {"big": noise(MIB, number)}), "set")
    size = {"TENDER_CACHE_SIZE": "2.5MiB"}
    folders = [path(tender, f"'set@{number}'", **size) for number in (1, 2, 1, 3)]
    assert [folder.exists() for folder in folders] == [True, False, True, True]
    code = "import tender; paths = [tender.path(f'set@{n}') for n in (1, 2, 3, 4)]\n"
    assert printed(tender, code + "print(all(path.exists() for path in paths))", **size) == "True"


@pytest.mark.parametrize("deltas", ["off", "max"])
def test_replacing_an_earlier_version_fetches_only_what_changed(counted, proxy, deltas):
    dice = torch.Generator().manual_seed(0)
    weights = {f"layer{n}": torch.randn(MIB // 2, generator=dice) for n in range(8)}
    source, served_from = counted.folder / "source", counted.folder / "served"
    write(source, {"config.json": "{}", "tokenizer.json": noise(100_000), "old": "old"})
    save_file(weights, source / "model.safetensors")
    counted("put", source, "net")
    counted("get", "net", served_from)

    # A longer header moves every tensor, and the file has another name.
    weights["layer3"] = weights["layer3"].clone()
    weights["layer3"][::1000] += 1
    for name in ("model.safetensors", "old"):
        (source / name).unlink()
    save_file(weights, source / "model-next.safetensors", {"step": "x" * 100})
    counted("put", source, "net", "--deltas", deltas)
    counted("rm", "net@1", "--now")
    with open(served_from / "model.safetensors", "r+b") as file:
        file.seek(-100, 2)
        file.write(b"damage")
    proxy.reset()
    counted("get", "net", served_from, "--replace", variables={"TENDER_CACHE": "empty"})
    assert snapshot(served_from) == snapshot(source)
    # One chunk was damaged, and two have changed.
    assert 0.8 * MIB < proxy.downloaded() < (1.1 if deltas == "max" else 3) * MIB


NAMES = {
    "fineweb": "tender/fineweb",
    "sweep/a": "sweep/a",
    "sweep/a/output": "sweep/a.output",
    "模型 v2": None,
    "x/a.b/c": None,
    "x/a/b.c": None,
    "lr--1/" + "long" * 30: None,
}


def test_a_hub_client_can_ask_for_every_name(tender):
    jobs.need_modules("huggingface_hub")
    for score, name in enumerate(NAMES):
        source = write(tender.folder / "source", {"name.txt": name})
        tender("put", source, name, "--metric", f"acc={score}")
    ids = {name: tender.json("show", name)["hub_id"] for name in NAMES}
    assert all(ids[name] == known for name, known in NAMES.items() if known)
    code = f"""
import json, pathlib
from huggingface_hub import snapshot_download
def text(id, **options):
    return pathlib.Path(snapshot_download(id, **options), "name.txt").read_text()
found = [text(id, repo_type=kind) for id in {list(ids.values())} for kind in ("model", "dataset")]
print(json.dumps([*found, text("tender/sweep", revision="best=acc:min")]))
"""
    with served(tender) as url:
        found = json.loads(printed(tender, code, HF_ENDPOINT=url, HF_HUB_OFFLINE="0"))
    assert found == [*(name for name in NAMES for _ in range(2)), "sweep/a"]


def test_an_adapter_finds_the_version_of_its_base_model_through_serve(tender, model):
    jobs.need_modules("peft")
    import peft
    import transformers

    tender("put", model, "base")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    adapted = peft.get_peft_model(transformers.GPT2LMHeadModel.from_pretrained(model), lora).eval()
    adapted.save_pretrained(tender.folder / "adapter")
    config = tender.folder / "adapter/adapter_config.json"
    config.write_text(config.read_text().replace(str(model), "/on/another/machine/base"))
    tender("put", "adapter", "sweep/a")
    tender("put", write(tender.folder / "newer", {"config.json": "{}"}), "base")
    code = """
import torch, peft, transformers
for kind in (transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
    model = kind.from_pretrained("sweep/a", revision="1").eval()
    print(float(model(torch.tensor([[1, 2]])).logits.sum()))
"""
    with served(tender) as url:
        sums = printed(tender, code, HF_ENDPOINT=url, HF_HUB_OFFLINE="0").split()
    expected = adapted(torch.tensor([[1, 2]])).logits.sum().item()
    assert [float(one) for one in sums] == pytest.approx([expected] * 2, rel=1e-4)
