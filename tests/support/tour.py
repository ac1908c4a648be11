"""Every command once, on a pool that gives each of them something to say."""

import csv
import os
import urllib.request
from pathlib import Path

from support import audits, jobs
from support.feeds import mounted, served
from support.plans import EXAMPLES
from support.pools import DAY, age, apply_settings, checkpoint, put, put_checkpoint
from support.trees import noise, write

PLAIN = {"PATH": os.environ["PATH"]}
MB = 1_000_000

JOB = """
import pathlib, time, tender
from support import jobs
from support.trees import write
with tender.waiting("data"):
    pathlib.Path("data/a").read_bytes()
with tender.waiting("checkpoint"):
    write(pathlib.Path("out/checkpoint-1"), jobs.trainer_checkpoint(1))
    time.sleep(0.2)
"""

COMMANDS = """
init
put files corpus
put files tokens --derived-from=corpus
get corpus got
ls
ls sft
files corpus
diff corpus@1 corpus@2
diff old@1 old@2 --details
tag corpus best
note sft --metric=acc=0.5 -m=first
ls sft --sort=acc
show sft
watch sft --once
export sft exported
rename old older
rename older old
copy corpus --to=other
warm corpus
rm tokens@1
undelete tokens
verify --deep
status
flush
settings show
settings apply settings.toml
settings prices
cost sft
cost sft sft*
cost sft --against=plan.toml
cost --by=month,run,project,owner,name,kind,tier,component
cost --compare
advise
report
audit lab
adopt lab
plan plan.toml
doctor
thaw corpus
tidy --apply
"""


def prepare(tender):
    folder = tender.folder
    tender("init")
    tender("init", "other")
    tiers = "[tier.home]\nusd_per_tb_month = 900000\n"
    tiers += f'[tier.cold]\nurl = "{folder}/cold"\nusd_per_tb_month = 1\n'
    apply_settings(tender, tiers)
    put(tender, "corpus", {"a": noise(MB, 1), "gone": "x"})
    for step in range(1, 8):
        put_checkpoint(tender, "old", step, MB // 10)
        put_checkpoint(tender, "ruled", 10 + step, MB // 10)
    age(folder / "pool", 100 * DAY)
    rules = '[[rule]]\nname = "ruled"\nkeep = "last=3"\nkeep_optimizer = "last=1"\n'
    rules += 'move = { to = "cold", after = "1d" }\n[budget]\nold = "1kB"\n'
    lab = EXAMPLES.joinpath("cluster.toml").read_text() + "\n[inference]\nreplicas = 2\n"
    write(folder, {"settings.toml": tiers + rules, "plan.toml": lab, "files/a": "b", "files/c": ""})
    (folder / "files/link").symlink_to("a")
    audits.trainer_run(folder / "lab/run", range(1, 9))
    write(folder / "lab/run/checkpoint-9", {"optimizer.pt": checkpoint(9)["optimizer.pt"][:99]})
    write(folder / "lab/data", {"train.jsonl": '{"text": "a"}\n' * 1000})


def results(tender):
    """Yields a label, with JSON or with a set of facts."""
    prepare(tender)
    root = Path(__file__).parents[2]
    variables = {"PYTHONPATH": f"{root}/tests{os.pathsep}{root}/python"}
    options = jobs.run("--json", "--data=corpus:data", "--stage", "--gpus=8xH100")
    ran = tender(*options, *jobs.python(JOB), variables=variables)
    yield "tender run", ran.stderr.splitlines()[-1]
    for line in COMMANDS.strip().splitlines():
        yield f"tender {line}", tender(*line.split(), "--json").stdout
    for line in ("cost", "cost sft", "cost --compare", "cost --format=focus", "advise"):
        sheet = tender(*line.split(), *["--format=csv"] * ("format" not in line)).stdout
        headings = next(csv.reader(sheet.splitlines()))
        yield f"tender {line}", {f"column {at} {name}" for at, name in enumerate(headings, 1)}
    yield "tender plan", {f"key {row['key']}" for row in tender.json("plan", "--keys")}

    with mounted(tender, "corpus", "--json"):
        pass
    yield "tender mount", "{" + (tender.folder / "mount.log").read_text().partition("{")[2]

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with served(tender) as url:
        paths = ["/", "/?run=sft", "/corpus/resolve/main/a", "/datasets/corpus/resolve/1/a"]
        yield "GET", {f"{path} {direct.open(url + path).status}" for path in paths}
        for path in ("/api/models/corpus", "/api/datasets/corpus/tree/main"):
            yield f"GET {path}", direct.open(url + path).read()
        lines = direct.open(f"{url}/metrics").read().decode().splitlines()
        yield "GET /metrics", {line.split()[2] for line in lines if line.startswith("# TYPE")}
