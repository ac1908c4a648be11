"""`tender mount`, against the plain folder that was stored."""

import errno
import fcntl
import mmap
import os
import random
import resource
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import proxy as faults
from support.damage import drop_parity
from support.feeds import MIB, entries, is_mounted, is_pack, mounted, need_fuse
from support.jobs import python, safetensors_file
from support.servers import wait_until
from support.trees import noise, snapshot, write


def varied(tender):
    """Its second version is partly shared with the first, and partly deltas."""
    files = {f"many/{index % 7}/{index}.jpg": noise(index % 9000, index) for index in range(3000)}
    text = b"".join(b'{"row": %d}\n' % row for row in range(900_000))
    files |= {
        "big.bin": noise(30 * MIB),
        "rows.jsonl": text,
        "a b/é.txt": "x",
        "a.b": "",
        "a-": "y",
    }
    source = write(
        tender.folder / "source", {**files, "w.safetensors": safetensors_file(0, noise(5 * MIB))}
    )
    (source / "link").symlink_to("many/1")
    (source / "empty").mkdir()
    (source / os.fsdecode(b"\xff")).write_text("not text")
    tender("put", source, "data")
    write(source, {"rows.jsonl": text.replace(b"77777", b"x"), "many/1/1.jpg": "new"})
    tender("put", source, "data")
    return source


def test_random_reads_match_a_plain_folder(tender):
    source = varied(tender)
    small = sorted(path.relative_to(source) for path in source.rglob("*.jpg"))

    def compare(seed):
        dice = random.Random(seed)
        for _ in range(150):
            name = dice.choice([dice.choice(small), "big.bin", "rows.jsonl", "w.safetensors"])
            offset = dice.randrange((source / name).stat().st_size + 10)
            length = dice.choice([1, 4096, 70_000, 3 * MIB])
            with open(source / name, "rb") as plain, open(mount / name, "rb") as shown:
                read = [os.pread(file.fileno(), length, offset) for file in (plain, shown)]
            assert read[0] == read[1], (name, offset, length)

    for size in ("10GB", "20MB", "0"):
        own = {"TENDER_CACHE": f"cache-{size}", "TENDER_CACHE_SIZE": size}
        with mounted(tender, "data", variables=own) as mount, ThreadPoolExecutor(6) as threads:
            list(threads.map(compare, range(6)))
            assert snapshot(mount) == snapshot(source)
            assert sorted(os.listdir(mount / "link")) == sorted(os.listdir(source / "many/1"))


def test_times_and_inodes_are_the_same_in_every_mount(tender):
    varied(tender)
    seen = []
    for folder in ("one", "two"):
        with mounted(tender, "data", folder=folder) as mount:
            found = {path.relative_to(mount): path.lstat() for path in mount.rglob("*")}
            seen.append({path: (facts.st_ino, facts.st_mtime_ns) for path, facts in found.items()})
    assert seen[0] == seen[1]
    assert len({inode for inode, _ in seen[0].values()}) == len(seen[0]) > 3000


def test_it_fetches_what_is_read_and_each_byte_once(counted, proxy):
    big = noise(96 * MIB)
    counted("put", write(counted.folder / "source", {"a": "small", "big.safetensors": big}), "data")
    proxy.reset()
    with mounted(counted, "data") as mount:
        assert (mount / "a").read_text() == "small"
        assert proxy.downloaded(is_pack) < 14 * MIB
        # In another process, since a page fault holds the GIL, and the proxy is in this one.
        touch = "print(mmap.mmap(os.open(sys.argv[1], 0), 0, prot=mmap.PROT_READ)[50 << 20])"
        touched = subprocess.check_output(
            python(f"import mmap, os, sys; {touch}", mount / "big.safetensors")
        )
        assert int(touched) == big[50 * MIB]
        wait_until(lambda: proxy.downloaded(is_pack) >= 96 * MIB, "the rest of the weights")
        assert (mount / "big.safetensors").read_bytes() == big
    assert proxy.downloaded(is_pack) < 96.1 * MIB


def test_small_files_in_any_order_take_few_requests(counted, proxy):
    files = {f"{index:04}": noise(9000, index) for index in range(4000)}
    counted("put", write(counted.folder / "source", files), "data")
    shuffled = random.Random(0).sample(sorted(files), len(files))
    for order, size in ((shuffled, "1GB"), (sorted(files), "0")):
        proxy.reset()
        own = {"TENDER_CACHE": f"cache-{size}", "TENDER_CACHE_SIZE": size}
        with mounted(counted, "data", variables=own) as mount:
            assert all((mount / name).read_bytes() == files[name] for name in order)
        assert len(proxy.answered(is_pack)) < 40


def test_without_a_cache_a_sample_fetches_only_itself(counted, proxy):
    files = {f"{index:02}": noise(3 * MIB, index) for index in range(24)}
    counted("put", write(counted.folder / "source", files), "data")
    proxy.reset()
    with mounted(counted, "data", variables={"TENDER_CACHE_SIZE": "0"}) as mount:
        assert all((mount / name).read_bytes() == files[name] for name in sorted(files)[::-3])
    assert proxy.downloaded(is_pack) < 1.3 * 8 * 3 * MIB


def test_shuffled_passes_over_twice_the_cache_hit_half_the_time(counted, proxy):
    files = {f"{index:03}": noise(MIB, index) for index in range(128)}
    counted("put", write(counted.folder / "source", files), "data")
    for turn in range(3):
        proxy.reset()
        with mounted(counted, "data", variables={"TENDER_CACHE_SIZE": "68MiB"}) as mount:
            for name in random.Random(turn).sample(sorted(files), len(files)):
                assert (mount / name).read_bytes() == files[name]
    assert 0.4 < proxy.downloaded(is_pack) / (128 * MIB) < 0.62


@pytest.mark.parametrize("size", [100, 12 * MIB], ids=["small", "large"])
def test_the_overlay_takes_what_loaders_write(tender, size):
    """With large files the kernel passes the overlay's through, where it may."""
    source = write(tender.folder / "source", {"train/shard": noise(size)})
    tender("put", source, "data")
    with mounted(tender, "data") as mount:
        train = mount / "train"
        with open(train / "shard.lock", "w") as lock, open(train / "shard.lock") as rival:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with pytest.raises(BlockingIOError):
                fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (train / "shard.lock").unlink()
        (train / "new.incomplete").mkdir()
        with open(train / "new.incomplete/index.npy", "w+b") as index:
            index.truncate(3 * MIB)
            with mmap.mmap(index.fileno(), 0) as mapped:
                mapped[:] = noise(3 * MIB, 1)
            (train / "new.incomplete").rename(train / "cache")
            index.seek(0, os.SEEK_END)
            index.write(b"end")
        with tempfile.TemporaryFile(dir=train) as nameless:
            nameless.write(b"kept")
            nameless.flush()
            nameless.seek(0)
            assert (nameless.read(), os.fstat(nameless.fileno()).st_size) == (b"kept", 4)
        write(train, {"labels.cache": "old", "labels.tmp": "new"})
        os.replace(train / "labels.tmp", train / "labels.cache")
        os.link(train / "labels.cache", train / "twin")
        (train / "twin").unlink()
        (train / "alias").symlink_to("shard")
        assert (train / "alias").read_bytes() == noise(size)
        assert (train / "shard").read_bytes() == noise(size)
    with mounted(tender, "data") as mount:
        assert sorted(os.listdir(train)) == ["alias", "cache", "labels.cache", "shard"]
        assert (train / "cache/index.npy").read_bytes() == noise(3 * MIB, 1) + b"end"
        assert (train / "labels.cache").read_text() == "new"
    with mounted(tender, "data", "--overlay", "elsewhere") as mount:
        write(mount, {"train/note": "x"})
        assert sorted(os.listdir(train)) == ["note", "shard"]
    assert (tender.folder / "elsewhere/train/note").read_text() == "x"


@pytest.mark.parametrize("size", [100, 12 * MIB], ids=["small", "large"])
def test_a_job_replaces_stored_files_and_the_next_mount_has_the_version(tender, size):
    names = ["removed", "renewed", "rewritten", "edited", "mapped", "replaced", "moved", "sub/a"]
    stored = {name: noise(size, name) for name in names}
    source = write(tender.folder / "source", stored)
    tender("put", source, "data")
    for _ in range(2):
        with mounted(tender, "data") as mount:
            assert snapshot(mount) == snapshot(source)
            with open(mount / "renewed", "rb") as before:
                (mount / "removed").unlink()
                (mount / "renewed").unlink()
                write(mount, {"renewed": "1", "rewritten": "2", "temporary": "3"})
                assert before.read() == stored["renewed"]
            with open(mount / "edited", "r+b") as file:
                file.write(b"4")
            with open(mount / "mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
                mapped[0:1] = b"5"
                mapped.flush()
            os.replace(mount / "temporary", mount / "replaced")
            os.replace(mount / "moved", mount / "edited.old")
            with pytest.raises(OSError, match="not empty"):
                (mount / "sub").rmdir()
            shutil.rmtree(mount / "sub")
            expected = {"renewed": b"1", "rewritten": b"2", "replaced": b"3"}
            expected["edited"] = b"4" + stored["edited"][1:]
            expected["mapped"] = b"5" + stored["mapped"][1:]
            expected["edited.old"] = stored["moved"]
            # Past the second for which the kernel believes the overlay's names.
            for pause in (0, 1.2):
                time.sleep(pause)
                assert {path.name: path.read_bytes() for path in mount.iterdir()} == expected
            (mount / "edited.old").unlink()


def test_a_stored_lock_file_is_taken_and_read_only_files_cost_no_descriptors(tender):
    from filelock import FileLock

    tender("put", write(tender.folder / "source", {"builder.lock": "", "a": "x"}), "data")
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))}
    with mounted(tender, "data", **few) as mount, FileLock(mount / "builder.lock"):
        for index in range(400):
            with open(os.open(mount / str(index), os.O_CREAT | os.O_WRONLY, 0o444), "w") as file:
                file.write("x")
        assert (mount / "a").read_text() == "x"


def test_with_the_pool_down_cached_files_are_read_and_others_fail(counted, proxy):
    files = {"a": noise(9 * MIB), "m": noise(90 * MIB, 1), "z": noise(MIB, 2)}
    counted("put", write(counted.folder / "source", files), "data")
    with mounted(counted, "data") as mount:
        (mount / "a").read_bytes()
    proxy.inject(faults.drop)
    with mounted(counted, "data", variables={"TENDER_RETRY_SECONDS": "0"}) as mount:
        assert (mount / "a").read_bytes() == files["a"]
        with pytest.raises(OSError) as failure:
            (mount / "z").read_bytes()
        assert failure.value.errno == errno.EIO
        proxy.reset()
        assert (mount / "z").read_bytes() == files["z"]
    assert "a read of data@1 failed" in (counted.folder / "mount.log").read_text()


def test_damage_in_the_cache_is_mended_and_in_the_pool_is_named(tender, pool):
    files = {"a": noise(5000), "b": noise(5000, 1)}
    tender("put", write(tender.folder / "source", files), "data")
    tender("warm", "data")

    def spoil(paths):
        for path in paths:
            path.write_bytes(path.read_bytes().replace(files["a"][:50], bytes(50)))

    spoil(entries(tender))
    with mounted(tender, "data") as mount:
        assert (mount / "a").read_bytes() == files["a"]
    drop_parity(pool)
    spoil([*entries(tender), *pool.rglob("*.pack")])
    with mounted(tender, "data") as mount:
        with pytest.raises(OSError, match="Input/output"):
            (mount / "a").read_bytes()
        assert (mount / "b").read_bytes() == files["b"]
    assert "data@1 is damaged: a (" in (tender.folder / "mount.log").read_text()


def test_a_mount_follows_its_data_through_a_tidy(tender):
    source = write(tender.folder / "source", {"a": noise(20 * MIB), "b": noise(3 * MIB, 1)})
    tender("put", source, "data")
    (source / "a").unlink()
    tender("put", source, "data")
    with mounted(tender, "data") as mount:
        tender("rm", "data@1", "--now")
        tender("tidy", "--apply")
        assert (mount / "b").read_bytes() == noise(3 * MIB, 1)


def test_a_rule_leaves_a_version_alone_while_it_is_mounted(tender):
    for seed in (0, 1):
        tender("put", write(tender.folder / "source", {"a": noise(MIB, seed)}), "data")
    settings = 'trash.keep_pruned = "0s"\n[[rule]]\nname = "data"\nkeep = "last=1"\n'
    write(tender.folder, {"settings.toml": settings})
    with mounted(tender, "data@1") as mount:
        tender("settings", "apply", "settings.toml")
        tender("tidy", "--apply")
        assert (mount / "a").read_bytes() == noise(MIB, 0)
    tender("tidy", "--apply")
    assert [row["ref"] for row in tender.json("ls", "data")] == ["data@2"]


def test_a_stale_mount_is_cleared_and_umount_ends_a_live_one(tender):
    need_fuse()
    tender("put", write(tender.folder / "source", {"a": "x"}), "data")
    folder = tender.folder / "a mount"
    with tender.start("mount", "data", folder) as killed:
        wait_until(lambda: is_mounted(folder), "the mount")
        assert "already" in tender("mount", "data", folder, status=1).stderr
        killed.kill()
    with mounted(tender, "data", folder=folder) as mount:
        assert (mount / "a").read_text() == "x"
        subprocess.run([*(["fusermount3", "-u"] if os.getuid() else ["umount"]), mount], check=True)
        wait_until(lambda: "unmounted" in (tender.folder / "mount.log").read_text(), "its end")
    assert "stale" in (tender.folder / "mount.log").read_text()
    assert "not empty" in tender("mount", "data", "source", status=1).stderr


def test_from_pretrained_loads_through_the_mount(tender, model):
    import torch
    from transformers import AutoModelForCausalLM

    tender("put", model, "model")
    plain = AutoModelForCausalLM.from_pretrained(model).state_dict()
    with mounted(tender, "model") as mount:
        loaded = AutoModelForCausalLM.from_pretrained(mount).state_dict()
        assert loaded.keys() == plain.keys()
        assert all(torch.equal(loaded[name], plain[name]) for name in plain)
