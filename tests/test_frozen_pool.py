"""A pool that format 1 wrote opens whole, and can be worked in."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import forge, jobs
from support.command import Tender
from support.forge import reader
from support.frozen import FROZEN, digest, unpack
from support.pools import apply_settings

EXPECTED = json.loads((FROZEN / "pool-1.json").read_text())
FORMAT = (Path(__file__).parents[1] / "docs/reference/format.md").read_text()


@pytest.fixture
def pool(tmp_path):
    unpack("pool-1", tmp_path)
    # Where the standalone reader looks for a tier that has moved.
    (tmp_path / "pool/tender-tiers").symlink_to("../cold/tender-tiers")
    return tmp_path / "pool"


@pytest.fixture
def tender(pool, tmp_path):
    tender = Tender(tmp_path, TENDER_POOL=str(pool), TENDER_OWNER="owner")
    settings = tender("settings", "show").stdout.replace("/srv/pool-1", str(tmp_path))
    tender("settings", "apply", "--rehome", "-", input=settings)
    return tender


def assert_whole(tender, refs):
    assert {ref: digest(jobs.fetch(tender, ref)) for ref in refs} == {
        ref: EXPECTED["contents"][ref] for ref in refs
    }


def test_every_version_reads_back(tender):
    listed = [row for name in tender.json("ls") for row in tender.json("ls", name["name"])]
    keys = EXPECTED["versions"][0]
    assert [{key: row[key] for key in keys} for row in listed] == EXPECTED["versions"]
    assert [row["ref"] for row in tender.json("ls", "--trash")] == EXPECTED["trash"]
    tender("undelete", "bin@2")
    assert_whole(tender, EXPECTED["contents"])
    assert "hurt" in tender("get", "damaged", "got", "--skip-damaged", status=1).stderr
    assert jobs.holds(tender.folder / "got", {"sound": b"sound"})


def test_the_standalone_reader_agrees(pool, tmp_path):
    for at, ref in enumerate(sorted(set(EXPECTED["contents"]) - set(EXPECTED["trash"]))):
        subprocess.run([sys.executable, forge.READER, pool, ref, tmp_path / f"{at}"], check=True)
        assert digest(tmp_path / f"{at}") == EXPECTED["contents"][ref], ref


def test_its_run_is_billed_and_resumed_and_it_can_be_tidied(tender):
    bill = tender.json("cost", "sft")
    assert bill["compute"]["usd"] == pytest.approx(EXPECTED["compute_usd"])
    for cause, wait in EXPECTED["waits"].items():
        assert bill["waits"][cause].items() >= wait.items()
    assert "keeps 5 of 6" in tender("report", "sft", "-o", "-").stdout
    with jobs.running(tender, "--again") as job:
        job.load(4000)
        job.save(5000)
        job.end()
    tender("rm", "damaged@1", "--now")
    apply_settings(tender, re.sub(r"move = .*", 'keep = "all"', tender("settings", "show").stdout))
    tender("tidy", "--apply", "--empty-trash")
    tender("verify", "--deep")
    assert_whole(tender, [ref for ref in EXPECTED["contents"] if not re.match("sft|bin@2", ref)])


def test_it_uses_every_feature_of_the_format(pool):
    entries = (json.loads(path.read_text().splitlines()[0]) for path in forge.journal(pool))
    ops = [pair for entry in entries for op in entry["ops"] for pair in op.items()]
    table = FORMAT.partition("| Op | Fields |")[2].partition("\n\n")[0]
    # `pool-3` has these.
    assert {name for name, _ in ops} | {"note", "rename"} == set(
        re.findall(r"^\| `(\w+)`", table, re.MULTILINE)
    )

    versions = [fields for name, fields in ops if name == "commit"]
    assert len({version["kind"] for version in versions}) == 5
    assert {form for version in versions for form in version["needs"]} == {"inline", "object"}
    for field in ("tensors", "origin", "nonfinite", "adapts", "derived_from", "source", "shelves"):
        assert any(version[field] for version in versions), field
    saves = [version["checkpoint"] for version in versions if version["checkpoint"]]
    assert {save["form"] for save in saves} == {"folder", "file", "files"}
    for field in ("stripped", "companions", "metrics", "signposts"):
        assert any(save[field] for save in saves), field
    assert any(name == "add_shelf" and fields["id"].split("-")[1] != "0" for name, fields in ops)
    assert any(name == "revise_shelf" and fields["shelf"]["damaged"] for name, fields in ops)
    assert any((pool / "tender-tiers").glob("*/objects/*/*.pack"))
    assert len(list(pool.glob("summary/*/*"))) >= 2

    opened = reader.Pool(pool)
    assert opened.root_page(opened.resolve("paged")).byte() > 0
    names = ("team/odd names", "model@1", "model@2", "master", "rows")
    frames = [reader.Cursor(frame) for name in names for frame in forge.frames(pool, name)]
    heads = [(frame.byte(), frame.uint(), frame.take(32 * frame.uint()), frame) for frame in frames]
    assert {codec for codec, *_ in heads} == set(range(5))
    types = {tuple(body.take(2)) for codec, *_, body in heads if codec == reader.DIFFERENCE}
    assert types >= {(code, code) for code in reader.TYPES} | {(reader.FP32, reader.BF16)}
