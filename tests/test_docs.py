"""The examples in the docs work, and their links lead somewhere."""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from support import audits, hub_fake, jobs, servers
from support.certificates import Authority
from support.command import Tender
from support.feeds import mounted, served
from support.pools import put_checkpoint
from support.trees import write

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

TRAIN = """
import pathlib, sys
from support import jobs
from support.trees import write
out = sys.argv[-1] if "--out" in sys.argv else "out"
write(pathlib.Path(out, "checkpoint-1"), jobs.trainer_checkpoint(1))
pathlib.Path(out, "train.log").write_text("done")
"""


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(page.read_text()) if language in languages]


def commands(page):
    """Those of Tender. A job of many nodes is in `test_nodes.py`."""
    lines = (line for text in blocks(page, "", "sh") for line in text.splitlines())
    own = (re.match(r"(?:\$ |\w+=\w+ )?(tender .*)", line) for line in lines)
    return [line[1] for line in own if line and "--node" not in line[1]]


def having(examples):
    """The tutorial and the guides are run whole, in `test_guides.py`."""
    pages = (page for page in PAGES if page.parent.name != "guides" and page.stem != "tutorial")
    return pytest.mark.parametrize("page", [*filter(examples, pages)], ids=lambda page: page.name)


@pytest.fixture
def world(tmp_path, minio):
    """What the examples speak of. Yields Tender, and what turns their places into those here."""
    paths = f"{ROOT}/tests:{ROOT}/python"
    tender = Tender(tmp_path, PYTHONPATH=paths, AWS_ENDPOINT_URL=minio, HF_HUB_OFFLINE="0")
    s3, buckets = servers.s3_client(minio), {name: uuid.uuid4().hex for name in ("team", "lab")}
    for bucket in buckets.values():
        s3.create_bucket(Bucket=bucket)
    s3.put_object(Bucket=buckets["team"], Key="corpus/a.jsonl", Body=b"{}")
    for folder in ("scratch", "fsx"):
        audits.trainer_run(tmp_path / folder / "run", [1, 2])
    audits.upload(s3, buckets["lab"], tmp_path / "fsx", "runs/")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "examples/plans/node.toml", tmp_path / "lab.toml")
    write(tmp_path, {"train.py": TRAIN, "corpus/a.jsonl": "{}"})
    (tmp_path / "mnt/smr").mkdir(parents=True)

    def here(text):
        text = re.sub(r"(?<=[ \"])/(scratch|fsx|lustre|mnt)\b", rf"{tmp_path}/\1", text)
        text = re.sub(r"s3://(team|lab)\b", lambda name: f"s3://{buckets[name[1]]}", text)
        return text.replace("https://minio.example.com", minio)

    return tender, here


@having(commands)
def test_commands(page, world):
    tender, here = world
    lines = commands(page)
    if not any("--name sft-1 --out" in line for line in lines[:3]):
        for name in ("sweep/a", "sft-1"):
            tender(*jobs.run("--gpus=8xH100", name=name), sys.executable, "train.py")
            shutil.rmtree(tender.folder / "out")
    if page.name == "tiers.md":
        for step in range(2, 13):
            put_checkpoint(tender, "sft-1", step)
    if page.name in ("budgets.md", "report.md"):
        tender(
            "settings", "apply", "-", input=blocks(ROOT / "docs/reference/budgets.md", "toml")[0]
        )
        for place in (" s3://team/pool", " /mnt/pool"):
            tender("init", here(place).strip())
        invoice = "BillingPeriodStart,BilledCost,ResourceId\n2026-12-01,5,team\n"
        write(tender.folder, {"focus.csv": invoice})
    if page.name == "pool.md":
        write(tender.folder, {"data/a": "a"})
    if page.name == "data.md":
        for command in (["init"], ["put", "corpus", "fineweb"]):
            tender("--pool", here("s3://lab/shared"), *command)
    if page.name == "serve.md":
        files = Authority(tender.folder / "ca").issue(tender.folder, "127.0.0.1")
        for file, name in zip(files, ("cert.pem", "key.pem"), strict=True):
            file.rename(tender.folder / name)
        tender.variables["TENDER_ZONE_TOKEN"] = "secret"
    with contextlib.ExitStack() as stack:
        if "hf://" in "".join(lines):
            hub = stack.enter_context(hub_fake.Hub({"model.safetensors": b"weights"}))
            tender.variables["HF_ENDPOINT"] = hub.endpoint
        for line in lines:
            line = re.sub(r"hf://\S+", "hf://org/repo", here(line))
            _, *words = shlex.split(line, comments=True)
            if words[0] == "mount":
                stack.enter_context(mounted(tender, words[1], *words[3:], folder=words[2]))
            elif words[0] == "serve" and "--token-for" not in words:
                stack.enter_context(served(tender, *words[1:]))
            else:
                assert "warning: the job wrote nothing" not in tender(*words).stderr


@having(lambda page: blocks(page, "toml"))
def test_settings(page, world):
    tender, here = world
    for text in blocks(page, "toml"):
        if "[[layout]]" in text:
            write(tender.folder, {"tender.toml": text, "own/saves/state-3/model-0.npz": "x"})
            write(tender.folder, {"own/saves/state-3/DONE": ""})
            assert [one["step"] for one in tender.json("audit", "own")["checkpoints"]] == [3]
        else:
            tender("settings", "apply", "--dry-run", "-", input=here(text))


def test_python(world):
    jobs.need_modules("pandas", "datasets")
    import pandas

    tender, _ = world
    (tender.folder / "data/train").mkdir(parents=True)
    pandas.DataFrame({"text": ["a"]}).to_parquet(tender.folder / "data/train/part-0.parquet")
    first, notebook, second = blocks(ROOT / "docs/reference/python.md", "python")
    more = (
        'tender.put("data/", "fineweb")\n' * 2
        + "import datasets, fsspec, pandas, pyarrow.parquet\n"
        + f"train = lambda out: (out / 'log').write_text('trained')\n{notebook}"
    )
    (waiting, _) = blocks(ROOT / "docs/reference/cost.md", "python")
    code = f"{first}{more}{second}batches = iter([1])\n{waiting}assert header == b'PAR1'"
    # PyArrow's threads abort a process that exits before they have let go of its Python files.
    code += "\nimport time; time.sleep(1)"
    variables = tender.variables | {"HF_ENDPOINT": f"http://127.0.0.1:{servers.free_port()}"}
    variables["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    subprocess.run(jobs.python(code), cwd=tender.folder, env=variables, check=True)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
