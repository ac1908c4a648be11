"""The node cache, through `warm`, `get` and `cat`."""

import os
import shutil
import subprocess

import pytest
from support import proxy as faults
from support.feeds import MIB, cache_of, entries, is_pack
from support.namespaces import OWN_MOUNTS, inside
from support.servers import wait_until
from support.trees import noise, snapshot, write


def store(tender, name="data", mib=24, seed=0):
    files = {f"small/{index}": noise(3000, seed * 1000 + index + 1) for index in range(200)}
    source = write(tender.folder / f"source-{name}", {"big": noise(mib * MIB, seed), **files})
    tender("put", source, name)
    return source


def cached_bytes(tender):
    return sum(entry.stat().st_size for entry in entries(tender))


def test_a_warm_version_is_read_without_the_pools_data(counted, proxy):
    source = store(counted)
    warmed = counted.json("warm", "data")
    assert (warmed["cached_bytes"], warmed["uncached_bytes"]) == (24 * MIB + 600_000, 0)
    proxy.reset()
    counted("get", "data", "got")
    assert snapshot(counted.folder / "got") == snapshot(source)
    assert counted.json("warm", "data")["fetched_bytes"] == 0
    assert proxy.answered(is_pack) == []


def test_get_adds_nothing_to_the_cache(tender):
    store(tender)
    tender("get", "data", "got")
    assert entries(tender) == []


def test_many_processes_fetch_each_chunk_once(counted, proxy):
    store(counted, mib=48)
    proxy.reset()
    warming = [counted.start("warm", "data", stdout=subprocess.DEVNULL) for _ in range(6)]
    assert [process.wait() for process in warming] == [0] * 6
    assert proxy.downloaded(is_pack) < (48 * MIB + 600_000) * 1.01


@pytest.mark.parametrize("harm", ["flip", "truncate", "empty", "remove"])
def test_a_damaged_entry_is_fetched_again(tender, harm):
    source = store(tender)
    tender("warm", "data")
    for entry in entries(tender):
        content = bytearray(entry.read_bytes())
        content[len(content) // 3] ^= 1
        left = {"flip": content, "truncate": content[:-100], "empty": b""}
        entry.unlink() if harm == "remove" else entry.write_bytes(left[harm])
    tender("get", "data", "got")
    assert snapshot(tender.folder / "got") == snapshot(source)
    assert tender.json("warm", "data")["fetched_bytes"] > 0
    assert tender.json("warm", "data")["fetched_bytes"] == 0


def test_passes_over_twice_the_cache_hit_half_the_time(tender):
    store(tender, mib=128)
    small = {"TENDER_CACHE_SIZE": "68MiB"}
    first = tender.json("warm", "data", variables=small)
    assert 0.42 < first["cached_bytes"] / (128 * MIB) < 0.54
    again = tender("warm", "data", "--json", variables=small)
    assert '"fetched_bytes": 0' in again.stdout
    assert "no room for the other" in again.stderr
    assert cached_bytes(tender) <= 68 * MIB


def test_an_older_version_makes_way_for_another(tender):
    store(tender, "old", seed=1)
    store(tender, "new", seed=2)
    small = {"TENDER_CACHE_SIZE": "30MiB"}
    stranger = write(cache_of(tender), {"chunks/00/notes.txt": "mine"}) / "chunks/00/notes.txt"
    for name in ("old", "new"):
        assert tender.json("warm", name, variables=small)["uncached_bytes"] == 0
        assert cached_bytes(tender) <= 30 * MIB
    assert stranger.exists()


def test_a_killed_warm_leaves_nothing_wrong(counted, proxy):
    source = store(counted, mib=48)
    stalled = proxy.inject(faults.stall_reply, is_pack, skip=3)
    with counted.start("warm", "data") as process:
        wait_until(lambda: stalled.hits >= 2, "a stalled reply")
        process.kill()
    proxy.reset()
    assert counted.json("warm", "data")["uncached_bytes"] == 0
    counted("get", "data", "got")
    assert snapshot(counted.folder / "got") == snapshot(source)


def test_cached_data_is_read_with_the_bucket_down(counted, proxy):
    source = store(counted)
    store(counted, "other", seed=1)
    counted("warm", "data")
    proxy.inject(faults.drop)
    quick = {"TENDER_RETRY_SECONDS": "0"}
    assert "out of reach" in counted("get", "data", "got", variables=quick).stderr
    assert snapshot(counted.folder / "got") == snapshot(source)
    assert "no answer" in counted("cat", "other:big", variables=quick, status=1).stderr
    assert "no answer" in counted("put", source, "data", variables=quick, status=1).stderr


def test_cached_data_is_read_with_the_pools_folder_unmounted(tender, pool):
    source = store(tender)
    store(tender, "other", seed=1)
    tender("warm", "data")
    shutil.move(pool, tender.folder / "away")
    assert tender("cat", "data:big", text=False).stdout == (source / "big").read_bytes()
    assert "is not mounted" in tender("cat", "other:big", status=1).stderr


def test_verify_looks_at_the_pool_and_not_at_the_cache(tender, pool):
    store(tender)
    tender("warm", "data")
    max(pool.rglob("*.pack"), key=os.path.getsize).unlink()
    assert "big" in tender("verify", "--deep", status=1).stdout


def test_a_full_or_unusable_cache_fails_no_read(tender):
    source = store(tender)
    (tender.folder / "tiny").mkdir()
    on_tiny = inside(tender, OWN_MOUNTS, "mount -t tmpfs -o size=12m none tiny")
    job = ["--name", "r", "--out", "out", "--data", "data:staged", "--stage", "--", "true"]
    on_tiny("run", *job, variables={"TENDER_CACHE": "tiny"})
    assert snapshot(tender.folder / "staged") == snapshot(source)
    unusable = {"TENDER_CACHE": "/dev/null/cache"}
    assert "cannot be written" in tender("warm", "data", variables=unusable, status=1).stderr


def test_a_bad_cache_size_is_named(tender):
    said = tender("ls", variables={"TENDER_CACHE_SIZE": "lots"}, status=1).stderr
    assert "TENDER_CACHE_SIZE" in said
