"""The tutorial and the guides work as they are printed. `test_slurm.py` runs the Slurm recipe."""

import json
import re
import shutil
import subprocess
import sys
import urllib.parse

import pytest
from support import audits, hub_fake, jobs, servers
from support.command import Tender, need_program
from support.feeds import ask
from support.frameworks import PATIENCE
from support.pages import ROOT, Page
from support.trees import write

HUB_MODEL = {"hf://HuggingFaceTB/SmolLM2-135M": "hf://org/repo"}
WORDS = ["</s>", "the", "cat", "dog", "sat", "ran", "on", "a", "mat", "log"]
LINES = "the cat sat on a mat\nthe dog ran on a log\n"

SCORE = """
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(tender.path("base"))
examples = [tokenizer(line, return_tensors="pt").input_ids for line in open("test.txt")]
print(float(sum(model(tokens, labels=tokens).loss for tokens in examples) / len(examples)))
"""


def tiny_repository(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="</s>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return jobs.read(folder) | {"onnx/model.onnx": b"not wanted"}


@pytest.fixture
def hub(tender):
    """A Hub that has a tiny Llama."""
    jobs.need_modules("transformers", "peft")
    with hub_fake.Hub(tiny_repository(tender.folder / "hub")) as hub:
        tender.variables["HF_ENDPOINT"] = hub.endpoint
        yield hub


@pytest.fixture
def newcomer(tmp_path, minio):
    """Tender with no pool yet, on a machine whose S3 is MinIO."""
    return Tender(tmp_path, AWS_ENDPOINT_URL=minio, USER="ada")


def shape(text):
    """Output without its figures and its alignment, which differ from run to run."""
    return " ".join(re.sub(r"<?\$?\d[\d.]*( [kM]?B\b)?", "#", text).split())


def assert_shows(printed, example):
    for line in example.splitlines():
        assert line == "..." or shape(line) in shape(printed), printed


def test_the_tutorial(tmp_path):
    jobs.need_modules("transformers", "accelerate")
    tender = Tender(tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    page = Page(tender, "tutorial.md", {"--save-every 200": "--save-every 20"})
    start, delete, resume, ls, get, cost = page.blocks("bash")
    with page.terminal(start) as terminal:
        terminal.wait_for("tender: stored first@")
        terminal.press_ctrl_c()
    last = jobs.stored_steps(tender, "first")[-1]
    page.bash(delete)
    resumed = page.bash(resume.replace("--steps 1000", f"--steps {last + 40}")).stderr

    assert f"(checkpoint-{last}, step {last})" in resumed and "DID NOT RESUME" not in resumed
    assert jobs.stored_steps(tender, "first") == [*range(20, last + 41, 20)]
    assert len(list(tmp_path.glob("out/checkpoint-*"))) == 2
    printed = (
        [terminal.shown()] * 2 + [resumed] + [page.bash(one).stdout for one in (ls, get, cost)]
    )
    for text, example in zip(printed, page.blocks("text"), strict=True):
        assert_shows(text, example)
    model, weights = tmp_path / "model", "model.safetensors"
    assert (model / weights).read_bytes() == (tmp_path / "out" / weights).read_bytes()
    (load,) = page.blocks("python")
    assert load.endswith(f"# {page.python(load).stdout}")


def test_the_guide_to_a_spot_instance(newcomer, bucket):
    jobs.need_modules("torch")
    page = Page(newcomer, "guides/spot.md", {"s3://team": f"s3://{bucket}"})
    init, start = page.blocks("bash")
    page.bash(init)
    step = 0
    for _ in range(2):
        with page.terminal(start) as terminal:
            terminal.wait_for(f"starting from step {step}\n")
            terminal.wait_for("tender: stored spot-1@")
            terminal.process.terminate()
            terminal.process.wait(PATIENCE)
        last_save = (newcomer.folder / "out/last.pt").read_bytes()
        jobs.lose_machine(newcomer)
        pool = ("--pool", f"s3://{bucket}/pool")
        assert newcomer(*pool, "cat", "spot-1", text=False).stdout == last_save
        before, step = step, newcomer.json(*pool, "show", "spot-1")["step"]
        assert step > before and f"the last durable step is {step}," in terminal.shown()


def test_the_guide_to_the_trainer(tender, hub):
    page = Page(tender, "guides/trainer.md", HUB_MODEL)
    write(tender.folder, {"train.txt": LINES * 8})
    printed = page.bash(*page.blocks("bash")).stdout

    kept = jobs.stored(tender, "sft-1")
    assert [(one["step"], one["stripped"]) for one in kept] == [(30, True), (40, False)]
    best = tender.json("show", "sft-1@best=eval_loss")
    assert best["base_model"] == "smol@1" and best["ref"] in printed.splitlines()[-2]

    jobs.lose_machine(tender)
    shutil.rmtree(tender.folder / "base", ignore_errors=True)
    (load,) = page.blocks("python")
    final = load.replace("sft-1@best=eval_loss", "sft-1/output").replace("merged", "final")
    page.python(load, final)
    base, merged, final = (
        (tender.folder / name / "model.safetensors").read_bytes()
        for name in ("hub", "merged", "final")
    )
    assert len(base) == len(merged) and base != merged == final


def test_the_guide_to_a_sweep(tender, hub):
    page = Page(tender, "guides/sweep.md", HUB_MODEL)
    write(tender.folder, {"corpus/train.txt": LINES * 8, "corpus/test.txt": LINES})
    *steps, cost = page.blocks("bash")
    printed = page.bash(*steps).stdout

    assert "model.onnx" not in tender("files", "base").stdout
    ranking = tender.json("ls", "sweep/", "--sort", "test_loss")
    best = tender.json("show", "sweep/@best=test_loss")
    assert ranking[0]["ref"] == best["ref"] and best["ref"] in printed
    assert (best["run"], best["step"], best["base_model"]) == ("sweep/lr-1e-2", 30, "base@1")
    assert best["command"] == ["python", "train.py", "1e-2", "out/1e-2"]
    assert best["inputs"] == [
        {"ref": "stories@1", "path": str(tender.folder / "data")},
        {"ref": "base@1", "path": str(tender.folder / "base")},
    ]
    assert tender.json("show", "stories")["used_by_runs"] == ["sweep/lr-1e-2", "sweep/lr-1e-4"]

    kept = jobs.stored(tender, "sweep/lr-1e-2")
    assert [(one["step"], one["stripped"]) for one in kept] == [(20, True), (30, True)]
    assert jobs.stored(tender, "sweep/lr-1e-4") == []
    pruned = tender.json("ls", "sweep/lr-1e-4", "--trash")
    assert {one["step"] for one in pruned if "test_loss" in one["metrics"]} == {10, 20, 30}
    assert "test_loss, by step" in (tender.folder / "sweep.html").read_text()
    bill = page.bash(cost).stdout
    assert "sweep/lr-1e-2" in bill and "sweep/lr-1e-4" in bill
    assert tender.json("cost", "sweep/")["total_usd"] > 0

    # Another machine has neither the base model's folder nor the cache.
    elsewhere = write(tender.folder / "elsewhere", {"test.txt": LINES})
    options = {"env": tender.variables | {"HOME": str(elsewhere)}, "timeout": PATIENCE}
    command = [sys.executable, "-c", page.files["load.py"] + SCORE]
    loss = float(subprocess.check_output(command, cwd=elsewhere, **options))
    assert abs(loss - best["metrics"]["test_loss"]) < 1e-5


# Runs the cells as a kernel does, in one namespace, and interrupts the first try after a save.
KERNEL = """
import shutil
exec({define!r})
whole_loop = train

def train(path):
    def interrupt(*_):
        if path.exists():
            hook.remove()
            raise KeyboardInterrupt
    hook = torch.nn.modules.module.register_module_forward_hook(interrupt)
    whole_loop(path)

try:
    exec({train!r})
except KeyboardInterrupt:
    shutil.rmtree("out")
train = whole_loop
exec({train!r})
exec({look!r})
assert torch.equal(model.weight, torch.load("out/last.pt")["model"]["weight"])
try:
    exec({train!r})
except tender.Error as error:
    print(error)
"""


def test_the_guide_to_a_notebook(tender):
    jobs.need_modules("torch")
    page = Page(tender, "guides/notebook.md")
    define, train, look = page.blocks("python")
    done = page.python(KERNEL.format(define=define, train=train, look=look))
    first, second, *_, newest, total, refusal = done.stdout.splitlines()
    assert (first, second) == ("resumed from None", "resumed from notebook-1@1")
    assert newest.endswith(" 3000") and float(total) > 0
    assert "again=True" in refusal and "Bill for notebook-1" in done.stderr


def test_the_guide_to_tensorboard(tender):
    jobs.need_modules("torch")
    need_program("tensorboard")
    page = Page(tender, "guides/tensorboard.md")
    train, one_run, sweep, download = page.blocks("bash")
    page.bash(train)
    tender(*jobs.run(name="sweep/a", out="other"), "cp", "-r", "out/logs", "other")
    jobs.lose_machine(tender)
    # The tests import the package from the checkout, so this stands for the wheel's metadata.
    project = (ROOT / "pyproject.toml").read_text()
    entry = re.search(r'"fsspec.specs"]\n(.*)', project)[1].replace('"', "")
    metadata = {"METADATA": "Name: tender-ml\n", "entry_points.txt": f"[fsspec.specs]\n{entry}\n"}
    site = write(tender.folder / "site/tender_ml-0.dist-info", metadata).parent
    tender.variables["PYTHONPATH"] += f":{site}"

    for script, run in ((one_run, "logs"), (sweep, "a/output/logs"), (download, "logs")):
        port = servers.free_port()
        with page.terminal(f"{script.strip()} --host 127.0.0.1 --port {port}") as terminal:
            terminal.wait_for("Press CTRL+C")
            assert losses(f"http://127.0.0.1:{port}", run) == pytest.approx(
                [1 / step for step in range(1, 101)]
            )


def losses(url, run):
    """The curve that TensorBoard draws, once it has read all of it."""

    def whole():
        query = urllib.parse.urlencode({"run": run, "tag": "loss"})
        status, body, _ = ask(url, f"/data/plugin/scalars/scalars?{query}")
        points = json.loads(body) if status == 200 else []
        return len(points) == 100 and [value for _, _, value in points]

    return servers.wait_until(whole, f"the curve of {run}")


SAME_MODEL = """
import torch
def check(model, dtype=torch.float32):
    trained = AutoModelForCausalLM.from_pretrained("trained", dtype=dtype)
    assert model.dtype == dtype and torch.equal(model.lm_head.weight, trained.lm_head.weight)
check(model)
"""


def test_the_guide_to_serving(tender):
    jobs.need_modules("transformers")
    address = f"127.0.0.1:{servers.free_port()}"
    page = Page(tender, "guides/serving.md", {"cache-1:7420": address})
    tiny_repository(tender.folder / "trained")
    model = jobs.read(tender.folder / "trained")
    write(tender.folder / "saved", model)
    write(tender.folder / "saved/checkpoint-500", jobs.trainer_checkpoint(500) | model)
    tender(*jobs.run(name="sft-1"), "cp", "-r", "saved/.", "out")
    export, serve, client = page.blocks("bash")
    by_path, by_hub = page.blocks("python")

    page.bash(export)
    assert (tender.folder / "model/tokenizer.json").exists()
    assert tender.json("show", "sft-1")["hub_id"] == "tender/sft-1"
    checks = [
        by_hub + SAME_MODEL,
        'for name in ("tender/sft-1", "sft-1/output"):',
        "    check(AutoModelForCausalLM.from_pretrained(name))",
        'check(AutoModelForCausalLM.from_pretrained("model"), torch.bfloat16)',
        by_path + "check(model)",
        'import os; assert "optimizer.pt" not in os.listdir(folder)',
    ]
    write(tender.folder, {"client.py": "\n".join(checks)})
    tender.variables["HF_HUB_OFFLINE"] = "0"
    with page.terminal(f"{serve.strip()} --listen {address}") as terminal:
        terminal.wait_for(address)
        page.bash(client, "python client.py")
        assert ask(f"http://{address}", "/api/models/tender/sft-1")[0] == 401


def test_the_guide_to_an_existing_bill(newcomer, bucket):
    scratch = newcomer.folder / "scratch"
    changes = {" /scratch": f" {scratch}", "s3://lab/pool": f"s3://{bucket}/pool"}
    page = Page(newcomer, "guides/existing-bill.md", changes)
    audit, export, delete, adopt, rules = page.blocks("bash")
    steps = range(100, 900, 100)
    run = audits.trainer_run(scratch / "runs/sft", steps, best=100)
    before = jobs.read(scratch)
    assert_shows(page.bash(audit).stdout, *page.blocks("text"))
    assert f"{run}/checkpoint-200" in page.bash(export).stdout
    assert jobs.read(scratch) == before

    page.bash(delete)
    assert sorted(path.name[-3:] for path in run.iterdir()) == ["100", "600", "700", "800"]
    assert not (run / "checkpoint-600/optimizer.pt").exists()

    shutil.rmtree(scratch)
    audits.trainer_run(run, steps)
    page.bash(adopt)
    assert audits.files_in(scratch) == []
    assert jobs.stored_steps(newcomer, "runs/sft") == [*steps]
    page.bash(rules)
    kept = [(one["step"], one["stripped"]) for one in jobs.stored(newcomer, "runs/sft")]
    assert kept == [(600, True), (700, True), (800, False)]
    newcomer(*jobs.run(name="runs/sft"), "true")
    assert jobs.holds(newcomer.folder / "out/checkpoint-800", jobs.trainer_checkpoint(800))


def test_the_guide_to_a_teams_bucket(newcomer, minio, bucket):
    changes = {"s3://team": f"s3://{bucket}", ":::team": f":::{bucket}"}
    page = Page(newcomer, "guides/team-bucket.md", changes)
    (job,) = page.blocks("json")
    cleaning = '"s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"'
    cleaner = job.replace('"s3:PutObject"', cleaning)
    cleaner = cleaner.replace('"s3:ListBucket"', '"s3:ListBucket", "s3:ListBucketMultipartUploads"')
    policies = {"job": job, "reader": job.replace(', "s3:PutObject"', ""), "cleaner": cleaner}
    profiles = f"[admin]\naws_access_key_id={servers.KEY}\naws_secret_access_key={servers.SECRET}\n"
    for name, policy in policies.items():
        keys = servers.temporary_keys(servers.client("sts", minio), Policy=policy)
        profiles += (
            f"[{name}]\naws_access_key_id={keys['AccessKeyId']}\n"
            f"aws_secret_access_key={keys['SecretAccessKey']}\n"
            f"aws_session_token={keys['SessionToken']}\n"
        )
    write(newcomer.home, {".aws/credentials": profiles})
    del newcomer.variables["AWS_ACCESS_KEY_ID"], newcomer.variables["AWS_SECRET_ACCESS_KEY"]
    audits.trainer_run(newcomer.folder / "saved", [1, 2, 3])
    train = "import shutil; shutil.copytree('saved', 'out', dirs_exist_ok=True)"
    write(newcomer.folder, {"train.py": train})

    def as_role(role, *arguments, **options):
        return newcomer(*arguments, variables={"AWS_PROFILE": role}, **options)

    def packs():
        objects = servers.s3_client(minio).list_objects_v2(Bucket=bucket)["Contents"]
        return {one["Key"] for one in objects if one["Key"].endswith(".pack")}

    init, use, tidy, cost = page.blocks("bash")
    page.bash(init, use, tidy)
    assert jobs.holds(newcomer.folder / "checkpoint", jobs.trainer_checkpoint(3))
    assert re.search(r"^nlp +ada ", page.bash(cost).stdout, re.MULTILINE)
    refused = as_role("reader", "put", "saved", "copy", status=1).stderr
    assert "not allowed to write: Access Denied" in refused

    stored = packs()
    as_role("job", "rm", "nlp/sft-1", "--all", "--now")
    refused = as_role("job", "tidy", "--apply", status=1).stderr
    assert "not allowed to delete: Access Denied" in refused
    assert stored <= packs()
    page.bash(tidy)
    assert stored - packs()


def test_the_guide_to_a_plain_loop(tender):
    jobs.need_modules("torch")
    page = Page(tender, "guides/pytorch.md")
    page.bash(*page.blocks("bash"))
    assert [one["step"] for one in jobs.stored(tender, "mine")] == [100, 200, 300]
    assert list(jobs.read(jobs.fetch(tender, "mine/model"))) == ["model.pt"]
    page.python(*page.blocks("python"), "assert best['weight'].shape == (64, 64)")
    for command in (["ls", "mine"], ["get", "mine/output", "got"]):
        assert "has also stored mine/model;" in tender(*command).stderr
    assert "`tender ls mine/` lists" in tender("get", "mine/final", "no", status=1).stderr
    assert [row["name"] for row in tender.json("ls", "", "--sort", "loss")] == ["mine"]
