"""A pool with teams, a contract's prices, two nodes and a save of several members opens whole."""

import json
import subprocess
import sys

from support import forge, jobs
from support.command import Tender
from support.frozen import FROZEN, digest, unpack

EXPECTED = json.loads((FROZEN / "pool-4.json").read_text())


def test_its_versions_settings_and_inputs_are_kept_and_its_save_is_restored_whole(tmp_path):
    pool = unpack("pool-4", tmp_path)
    tender = Tender(tmp_path, TENDER_POOL=str(pool))
    for at, (ref, expected) in enumerate(EXPECTED["contents"].items()):
        subprocess.run([sys.executable, forge.READER, pool, ref, tmp_path / f"{at}"], check=True)
        assert [digest(jobs.fetch(tender, ref)), digest(tmp_path / f"{at}")] == [expected] * 2, ref
    assert tender("settings", "show").stdout == EXPECTED["settings"]
    assert {row["team"] for row in tender.json("cost", "--by", "team")["rows"]} == {None, "vision"}
    assert tender.json("show", "vision/rl")["inputs"] == EXPECTED["inputs"]
    assert EXPECTED["inputs"][0]["ref"] in tender("show", "vision/rl").stdout

    listing = ["find", "out", "-not", "-type", "d"]
    found = tender(*jobs.run("--again", "--take-over", name="vision/rl"), *listing).stdout.split()
    names = ["actor/ckpt_1.pt", "critic/ckpt_1.pt", "latest", "state.json"]
    assert sorted(found) == [f"out/{name}" for name in names]
    tender("verify", "--deep")
