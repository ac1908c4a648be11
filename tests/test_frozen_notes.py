"""A pool with notes, a renamed run and a removed one opens whole."""

import json
import subprocess
import sys

from support import forge, jobs
from support.command import Tender
from support.frozen import FROZEN, digest, unpack

EXPECTED = json.loads((FROZEN / "pool-3.json").read_text())


def test_both_readers_follow_its_renamings_and_its_notes_are_kept(tmp_path):
    pool = unpack("pool-3", tmp_path)
    tender = Tender(tmp_path, TENDER_POOL=str(pool))
    assert [one["ref"] for one in tender.json("undelete", "sweep/gone/")] == ["sweep/gone@1"]
    for at, (ref, expected) in enumerate(EXPECTED["contents"].items()):
        subprocess.run([sys.executable, forge.READER, pool, ref, tmp_path / f"{at}"], check=True)
        assert [digest(jobs.fetch(tender, ref)), digest(tmp_path / f"{at}")] == [expected] * 2, ref
    assert tender.json("show", "sweep/@best=acc").items() >= EXPECTED["best"].items()
    assert tender.json("cost", "sweep/a")["attempts"] == 1
    tender("verify", "--deep")
