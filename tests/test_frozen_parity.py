"""A pool with parity and the other additions to format 1 opens whole, and repairs itself."""

import json
import subprocess
import sys

import pytest
from support import forge, jobs
from support.command import Tender
from support.damage import rot
from support.frozen import FROZEN, digest, unpack

EXPECTED = json.loads((FROZEN / "pool-2.json").read_text())


@pytest.fixture
def pool(tmp_path):
    return unpack("pool-2", tmp_path)


@pytest.fixture
def tender(pool, tmp_path):
    return Tender(tmp_path, TENDER_POOL=str(pool), TENDER_OWNER="owner")


def test_tender_and_the_standalone_reader_read_every_version(tender, pool, tmp_path):
    for at, (ref, expected) in enumerate(EXPECTED["contents"].items()):
        subprocess.run([sys.executable, forge.READER, pool, ref, tmp_path / f"{at}"], check=True)
        assert [digest(jobs.fetch(tender, ref)), digest(tmp_path / f"{at}")] == [expected] * 2, ref
    assert tender.json("status", "sft")[0]["command"] == EXPECTED["command"]
    assert tender.json("verify", "--deep")["repaired"] == []


def test_its_parity_repairs_a_lost_sector_in_each_pack(tender, pool):
    packs = [parity.with_suffix(".pack") for parity in sorted(pool.rglob("*.parity"))]
    sound = [pack.read_bytes() for pack in packs]
    assert min(map(len, sound)) < 4096 < 8 << 20 < max(map(len, sound))
    for pack, content in zip(packs, sound, strict=True):
        start = len(content) // 8192 * 4096
        rot(pack, start, bytes(min(4096, len(content) - start)))
    for ref, expected in EXPECTED["contents"].items():
        assert digest(jobs.fetch(tender, ref)) == expected, ref
    tender("verify")
    assert [pack.read_bytes() for pack in packs] == sound


def test_it_uses_each_addition(pool):
    entries = (json.loads(path.read_text().splitlines()[0]) for path in forge.journal(pool))
    ops = [pair for entry in entries for op in entry["ops"] for pair in op.items()]
    assert any(name == "meter" and fields.get("after_delete") for name, fields in ops)
    assert any(name == "settings" and fields["parity"] for name, fields in ops)
    assert "sft/other-nodes@1" in EXPECTED["contents"]
    assert all(any(pool.glob(f"{folder}/*")) for folder in ("commands", "suspects"))
