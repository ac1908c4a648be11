"""An acknowledged version reads back, whatever had happened to the packs that it shares."""

import mmap
import os
import shutil
import subprocess
import sys
import time

import pytest
from support import jobs, servers
from support.command import Tender, need
from support.damage import drop_parity, pack_of, rot
from support.namespaces import OWN_MOUNTS
from support.pools import apply_settings, assert_reads_back, put, refs, stored_bytes
from support.trees import noise, snapshot, write

SECTOR = 4096
SHARED = noise(3 << 20)


def lose_sector(path):
    rot(path, 5 * SECTOR, bytes(SECTOR))


def flip(path):
    rot(path, path.stat().st_size // 2)


def ruin(path):
    """Past what parity repairs."""
    rot(path, SECTOR, bytes(50 * SECTOR))


def rot_without_parity(path):
    path.with_suffix(".parity").unlink()
    flip(path)


def scribble(path):
    """A program has written over it, which moves its time."""
    time.sleep(0.02)
    with open(path, "r+b") as file:
        file.write(bytes(50 * SECTOR))


def cut(path):
    os.truncate(path, 100_000)


@pytest.mark.parametrize("harm", [flip, lose_sector])
def test_parity_repairs_a_read_and_verify_writes_the_pack_again(tender, pool, harm):
    source = put(tender, "data", {"a": SHARED})
    pack = pack_of(pool, SHARED)
    sound = pack.read_bytes()
    harm(pack)
    assert "parity" in tender("get", "data", "got").stderr
    assert snapshot(tender.folder / "got") == snapshot(source)
    assert tender.json("verify")["repaired"] == [str(pack.relative_to(pool))]
    assert pack.read_bytes() == sound
    assert tender("get", "data", "again").stderr == ""
    assert list(pool.glob("suspects/*")) == []


def test_verify_finds_rot_that_nobody_has_read_and_mends_parity_too(tender, pool):
    put(tender, "data", {"a": SHARED})
    pack = pack_of(pool, SHARED)
    parity = pack.with_suffix(".parity")
    for path, harm, depth in [
        (pack, flip, ["--deep"]),
        (parity, flip, ["--deep"]),
        (parity, os.unlink, []),
    ]:
        sound = path.read_bytes()
        harm(path)
        assert tender.json("verify", *depth)["repaired"] == [str(path.relative_to(pool))]
        assert path.read_bytes() == sound


def test_parity_is_at_most_a_two_hundredth_and_is_billed(tender, pool):
    put(tender, "data", {"a": noise(45 << 20)})
    parity = sum(path.stat().st_size for path in pool.rglob("*.parity"))
    assert 0 < parity <= stored_bytes(pool) / 200
    assert tender.json("ls", "data")[0]["added_bytes"] == stored_bytes(pool)


@pytest.mark.parametrize("harm", [os.unlink, cut, scribble, rot_without_parity])
@pytest.mark.parametrize("name", ["data", "other"])
def test_a_put_stores_again_what_is_lost_and_heals_the_older_version(tender, pool, harm, name):
    source = put(tender, "data", {"a": SHARED})
    harm(pack_of(pool, SHARED))
    assert "an earlier version is damaged" in tender("put", source, name).stderr
    assert_reads_back(tender, name, source)
    assert_reads_back(tender, "data@1", source)
    assert tender.json("ls", name)[-1]["added_bytes"] > 0
    tender("verify", "--deep")


@pytest.mark.parametrize("can_write", [True, False])
def test_damage_that_a_reader_has_found_is_not_shared(tender, pool, can_write):
    source = put(tender, "data", {"a": SHARED})
    ruin(pack_of(pool, SHARED))
    if not can_write:
        (pool / "tmp").rmdir()
        (pool / "tmp").write_text("no object can be written")
    tender("cat", "data", "a", text=False, status=1)
    if can_write:
        shutil.rmtree(tender.home / ".cache")
    else:
        (pool / "tmp").unlink()
    tender("put", source, "other")
    assert_reads_back(tender, "other", source)
    assert_reads_back(tender, "data", source)


def test_a_run_goes_on_storing_whole_checkpoints_after_its_shelves_are_purged(tender, pool):
    frozen = {"frozen.safetensors": jobs.safetensors_file(0, jobs.finite(noise(200_000)))}
    with jobs.running(tender) as job:
        job.write({**frozen, **jobs.trainer_checkpoint(1)}, "checkpoint-1")
        jobs.wait_for_step(tender, 1)
        for path in list(pool.glob("objects/*/*-*")):
            path.unlink()
        job.write({**frozen, **jobs.trainer_checkpoint(2)}, "checkpoint-2")
        job.end()
    assert jobs.holds(jobs.fetch(tender, jobs.RUN), {**frozen, **jobs.trainer_checkpoint(2)})


def test_a_copy_of_a_checkpoint_whose_pack_is_lost_is_stored_again(tender, pool):
    content = jobs.torch_file({"step": 10, "optimizer": {"param_groups": []}}, 1, 100_000)
    with jobs.running(tender) as job:
        job.write({"ckpt_10.pt": content})
        jobs.wait_for_step(tender, 10)
        pack_of(pool, content).unlink()
        job.write({"last.pt": content})
        job.end()
    assert tender("cat", jobs.RUN, text=False).stdout == content


def test_a_manifest_that_has_rotted_with_its_mirror_is_not_shared(tender, pool):
    source = put(tender, "data", {"a": SHARED})
    [mirror] = pool.rglob("*.pack.mirror")
    flip(mirror)
    flip(mirror.with_suffix(""))
    tender("put", source, "other")
    assert_reads_back(tender, "other", source)


def test_a_rule_keeps_the_last_sound_checkpoint_beside_a_damaged_one(tender, pool):
    for step in (1, 2, 3):
        put(tender, "model", {"a": noise(100_000, step)})
    pack_of(pool, noise(100_000, 3)).unlink()
    tender("verify", "--deep", status=1)
    apply_settings(tender, '[[rule]]\nname = "model"\nkeep = "last=1"')
    tender("tidy", "--apply")
    assert refs(tender, "model") == ["model@2", "model@3"]
    put(tender, "model", {"a": noise(100_000, 4)})
    tender("tidy", "--apply")
    assert refs(tender, "model") == ["model@4"]


def test_adopt_does_not_call_a_damaged_version_stored(tender, pool, tmp_path):
    lab = write(tmp_path / "lab", {"data/wiki/train.parquet": SHARED})
    for path in lab.rglob("*"):
        os.utime(path, (0, 1e9))
    tender("adopt", lab)
    pack_of(pool, SHARED).unlink()
    tender("verify", "--deep", status=1)
    done = tender("adopt", lab, status=1)
    assert "which is damaged" in done.stdout + done.stderr
    tender("put", lab / "data/wiki", "any")
    assert "already stored" in tender("adopt", lab).stdout


def test_tidy_adds_parity_to_older_packs_unless_they_are_damaged(tmp_path, minio, bucket):
    """A pool that is copied out of a bucket has none."""
    tender = Tender(tmp_path, TENDER_POOL=f"s3://{bucket}?endpoint={minio}")
    tender("init")
    source = put(tender, "data", {"a": SHARED})
    put(tender, "bad", {"a": noise(50_000, 1)})
    s3, pool = servers.s3_client(minio), tmp_path / "pool"
    keys = [row["Key"] for row in s3.list_objects_v2(Bucket=bucket)["Contents"]]
    write(pool, {key: s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys})
    tender.variables["TENDER_POOL"] = str(pool)
    flip(pack_of(pool, noise(50_000, 1)))
    assert "add parity to 2 packs" in tender("tidy").stdout
    assert "without parity" in tender("tidy", "--apply").stderr
    assert tender("tidy").stdout == "nothing to tidy\n"
    assert list(pool.rglob("*.parity")) == [pack_of(pool, SHARED).with_suffix(".parity")]
    flip(pack_of(pool, SHARED))
    assert_reads_back(tender, "data", source)


def test_a_bucket_gets_parity_when_asked(counted, minio, bucket):
    apply_settings(counted, "[tier.home]\nparity = true\n")
    source = put(counted, "data", {"a": SHARED})
    s3 = servers.s3_client(minio)
    key = max(s3.list_objects_v2(Bucket=bucket)["Contents"], key=lambda row: row["Size"])["Key"]
    sound = s3.get_object(Bucket=bucket, Key=key)["Body"].read()
    s3.put_object(Bucket=bucket, Key=key, Body=sound[:SECTOR] + bytes(SECTOR) + sound[2 * SECTOR :])
    assert_reads_back(counted, "data", source)
    assert counted.json("verify")["repaired"] == [key]


def test_the_check_costs_a_request_for_each_shared_pack_and_no_download(counted, proxy):
    source = put(counted, "data", {f"{n}": noise(45_000, n) for n in range(1000)})
    write(source, {"new": "x"})
    proxy.reset()
    counted("put", source, "data")
    asked = proxy.answered(lambda request: request.method == "HEAD")
    assert 3 <= len(asked) <= 6
    assert proxy.downloaded() < 200_000


def test_a_file_that_is_changed_through_a_mapping_is_read_again(tender, tmp_path):
    source = write(tmp_path / "source", {"tokens.bin": bytes(1 << 20)})
    with open(source / "tokens.bin", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for letter in (b"A", b"B", b"C"):
            mapped[:] = letter * len(mapped)
            time.sleep(0.05)
            tender("put", source, "data")
            assert tender("cat", "data", text=False).stdout == mapped[:]


def test_so_is_one_on_a_containers_own_disk_whose_descriptor_is_closed(tender):
    code = """
import ctypes, os, subprocess, time
file = os.open("disk/tokens.bin", os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 4096)
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
address = libc.mmap(None, ctypes.c_size_t(4096), 3, 1, file, ctypes.c_long(0))
os.close(file)
for letter in b"AB":
    ctypes.memset(address, letter, 4096)
    time.sleep(0.05)
    subprocess.run(["tender", "put", "disk", "data"], check=True)
"""
    script = (
        "mkdir lower upper work disk && mount -t overlay"
        ' -o lowerdir=lower,upperdir=upper,workdir=work overlay disk || exit 77; exec "$0" -c "$1"'
    )
    command = [*OWN_MOUNTS.split(), "sh", "-c", script, sys.executable, code]
    done = subprocess.run(command, cwd=tender.folder, env=tender.variables)
    need(done.returncode != 77, "overlayfs in a user namespace")
    assert tender("cat", "data@2").stdout == "B" * 4096


def test_skip_damaged_keeps_a_local_copy_of_what_it_cannot_deliver(tender, pool):
    source = put(tender, "data", {"sub/a": SHARED, "b": "b"})
    ruin(pack_of(pool, SHARED))
    # A copy that is the same makes the pool's unnecessary.
    tender("get", "data", source, "--replace")
    before = snapshot(write(source, {"sub/a": "older"}), metadata=False)
    write(source, {"stray": "x", "b": "edited"})
    done = tender("get", "data", source, "--replace", "--skip-damaged", status=1)
    assert snapshot(source, metadata=False) == before
    assert "the copy that was there already is kept" in done.stderr
    assert "without" not in done.stderr


def test_skip_damaged_says_that_a_bucket_keeps_its_older_object(tender, pool, minio, bucket):
    put(tender, "data", {"a": SHARED, "b": "b"})
    ruin(pack_of(pool, SHARED))
    s3, url = servers.s3_client(minio), f"s3://{bucket}?endpoint={minio}"
    s3.put_object(Bucket=bucket, Key="a", Body=b"older")
    said = tender.json("get", "data", url, "--replace", "--skip-damaged", status=1)
    assert said["kept"] == ["a"]
    assert s3.get_object(Bucket=bucket, Key="a")["Body"].read() == b"older"


def test_skip_damaged_deletes_nothing_when_the_manifest_is_lost(tender, pool):
    source = put(tender, "data", {"a": SHARED})
    drop_parity(pool)
    for mirror in list(pool.rglob("*.pack.mirror")):
        mirror.unlink()
        mirror.with_suffix("").unlink()
    tender("get", "data", source, "--replace", "--skip-damaged", status=1)
    assert (source / "a").read_bytes() == SHARED


def test_a_sparse_file_comes_back_sparse(tender, tmp_path):
    source = write(tmp_path / "source", {"short": bytes(5000), "tiny": bytes(10)})
    with open(source / "holes", "wb") as file:
        for at in range(1, 60, 7):
            os.pwrite(file.fileno(), noise(10_000, at), at << 20)
        file.truncate(64 << 20)
    tender("put", source, "data")
    assert_reads_back(tender, "data", source)
    assert (tender.folder / "got/holes").stat().st_blocks * 512 < 1 << 20


def test_a_snapshot_in_a_hub_cache_is_stored_with_its_weights(tender, tmp_path):
    repository = write(tmp_path / "models--org--m", {"blobs/1f": SHARED, "snapshots/abc/a": "x"})
    (repository / "snapshots/abc/model.bin").symlink_to("../../blobs/1f")
    tender("put", repository / "snapshots/abc", "model")
    assert jobs.holds(jobs.fetch(tender, "model"), {"a": b"x", "model.bin": SHARED})
    tender("put", repository, "cache")
    assert (jobs.fetch(tender, "cache") / "snapshots/abc/model.bin").is_symlink()
