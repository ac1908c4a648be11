"""A version that resembles another takes about what changed, and outlives that other."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from support import forge, jobs, servers
from support import proxy as faults
from support.command import Tender
from support.damage import drop_parity
from support.forge import Forgery, reader
from support.trees import noise, snapshot, write

FLOATS = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "int32", "int64"]
SHAPES = {"embed": (1301, 512), "a": (256, 256), "b": (256, 256), "c": (256, 256), "norm": (511,)}


def weights(step=0, dtype=torch.bfloat16, seed=0, shapes=SHAPES):
    """They drift in one direction, as a fine-tune's do."""
    dice = torch.Generator().manual_seed(seed)

    def tensor(shape):
        start, drift = (torch.randn(shape, generator=dice) for _ in range(2))
        return (0.02 * start + 2e-5 * step * drift).to(dtype)

    return {name: tensor(shape) for name, shape in shapes.items()}


def rows(seed=0, edited=0):
    dice, edits = random.Random(seed), random.Random(edited)
    words = [dice.randbytes(3).hex() for _ in range(900)]
    lines = [json.dumps({"text": " ".join(dice.choices(words, k=80))}) for _ in range(7000)]
    for _ in range(100 if edited else 0):
        at = edits.randrange(len(lines))
        lines[at : at + 1] = edits.choice([[], [lines[at].replace(" ", "  ", 2)], [lines[at]] * 2])
    return "\n".join(lines)


class Shelf:
    """Stores numbered folders under one name."""

    def __init__(self, tender):
        self.tender, self.pool, self.folders = tender, tender.folder / "pool", {}

    def folder(self, **files):
        folder = self.tender.folder / f"source-{len(list(self.tender.folder.glob('source-*')))}"
        folder.mkdir()
        for name, content in files.items():
            if isinstance(content, dict):
                save_file(content, folder / f"{name}.safetensors")
            else:
                write(folder, {name: content})
        return folder

    def put(self, folder, *options, name="m"):
        """Returns the share of its size that it added."""
        stored = self.tender.json("put", folder, name, *options)
        self.folders[stored["ref"]] = folder
        return stored["added_bytes"] / stored["bytes"]

    def add(self, *options, name="m", **files):
        return self.put(self.folder(**files), *options, name=name)

    def check(self, *refs, tender=None):
        for ref in refs or self.folders:
            (tender or self.tender)("get", ref, self.tender.folder / "got", "--replace")
            assert snapshot(self.tender.folder / "got") == snapshot(self.folders[ref])

    def size(self):
        return sum(path.stat().st_size for path in self.pool.glob("objects/*/*"))

    def remove(self, ref):
        self.tender("rm", ref, "--now")
        assert "warning" not in self.tender("tidy", "--apply").stderr
        self.folders.pop(ref)

    def spoil(self, ref):
        """Flips a bit in its largest frame."""
        drop_parity(self.pool)
        slot = max(forge.slots(self.pool, ref), key=lambda slot: slot.length)
        path = self.pool / reader.object_key(slot.pack, "pack")
        data = bytearray(path.read_bytes())
        data[slot.offset + slot.length // 2] ^= 1
        path.write_bytes(data)


@pytest.fixture
def shelf(tender):
    return Shelf(tender)


@pytest.fixture
def far(tmp_path, proxy, bucket):
    """The same, in a bucket."""
    tender = Tender(tmp_path, TENDER_POOL=f"s3://{bucket}?endpoint={proxy.endpoint}")
    tender("init")
    return Shelf(tender)


def is_pack(request):
    return ".pack" in request.path


def test_later_versions_are_deltas_of_depth_one(shelf):
    first, *later = [shelf.add(model=weights(step)) for step in range(4)]
    assert first > 0.65 and max(later) < 0.25
    bases = [
        {base for slot in forge.slots(shelf.pool, f"m@{n}") for base in slot.bases} for n in (2, 4)
    ]
    assert bases[0] == bases[1] != set()
    shelf.check()


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS])
def test_every_type_comes_back_exactly_from_both_readers(shelf, tmp_path, dtype):
    """Random bits hold NaNs with payloads and denormals. The header leaves the data unaligned."""
    dtype = getattr(torch, dtype)
    names = {
        "float8_e4m3fn": "F8_E4M3",
        "float8_e5m2": "F8_E5M2",
        "bfloat16": "BF16",
        "uint8": "U8",
    }
    name = str(dtype).removeprefix("torch.")
    name = names.get(name, name[0].upper() + str(8 * dtype.itemsize))
    data = bytearray(noise(20_011 * dtype.itemsize))
    header = json.dumps({"w": {"dtype": name, "shape": [20_011], "data_offsets": [0, len(data)]}})
    header = header.encode() + b" " * (len(header) % 2 + 1)
    edges = torch.tensor([float("inf"), -float("inf"), float("nan"), -0.0, 1e-40]).to(dtype)
    shares = []
    for _ in range(2):
        file = len(header).to_bytes(8, "little") + header + data
        shares.append(shelf.add("--deltas=max", weights=file))
        data[:: 7 * dtype.itemsize] = bytes(byte ^ 1 for byte in data[:: 7 * dtype.itemsize])
        data[: 5 * dtype.itemsize] = edges.view(torch.uint8).numpy().tobytes()
    assert shares[1] < shares[0] / 2
    assert reader.DIFFERENCE in [frame[0] for frame in forge.frames(shelf.pool, "m")]
    shelf.check()
    subprocess.run([sys.executable, forge.READER, shelf.pool, "m", tmp_path / "read"], check=True)
    assert snapshot(tmp_path / "read") == snapshot(shelf.folders["m@2"])


def test_the_standalone_reader_follows_patches_and_roundings(shelf, tmp_path):
    shapes = {"w": (40_001,)}
    for edition in range(2):
        files = {"text": rows(edited=edition)}
        for seed, dtype in enumerate([torch.bfloat16, torch.float16]):
            master = weights(edition, torch.float32, seed, shapes)
            master["w"][:4] = torch.tensor([float("nan"), float("inf"), 1e-7, -0.0])
            files |= {f"master{seed}": master, f"half{seed}": {"w": master["w"].to(dtype)}}
        shelf.add(**files)
    frames = forge.frames(shelf.pool, "m")
    assert [frame[0] for frame in frames].count(reader.DIFFERENCE) >= 3
    assert reader.PATCH in [frame[0] for frame in frames]
    subprocess.run([sys.executable, forge.READER, shelf.pool, "m", tmp_path / "read"], check=True)
    assert snapshot(tmp_path / "read") == snapshot(shelf.folders["m@2"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_finds_its_base_in_another_container_order_and_sharding(shelf):
    shelf.add(model=weights(0))
    pickled, sharded = shelf.folder(), shelf.folder()
    torch.save({f"module.{k}": v for k, v in reversed(weights(1).items())}, pickled / "m.pt")
    writer = dcp.FileSystemWriter(sharded, thread_count=3)
    dcp.save({"model": weights(2)}, storage_writer=writer, no_dist=True)
    split = shelf.folder(**{name: {name: tensor} for name, tensor in weights(3).items()})
    assert max(shelf.put(folder) for folder in (pickled, sharded, split)) < 0.25
    shelf.check()


def test_a_named_base_serves_another_name_and_another_precision(shelf):
    shelf.add(model=weights(0), name="published")
    assert shelf.add("--base=published", model=weights(1), name="tuned") < 0.2
    assert shelf.add("--base=published", model=weights(1, torch.float32), name="wide") < 0.55
    shelf.check()


def test_each_tensor_decides_for_itself(shelf):
    shelf.add(model=weights(0))
    shelf.add("--deltas=max", model=weights(1) | {"embed": weights(seed=9)["embed"]})
    large = [slot for slot in forge.slots(shelf.pool, "m") if slot.size > 100_000]
    assert sorted(bool(slot.bases) for slot in large) == [False] * 2 + [True] * 3


@pytest.mark.parametrize(
    "dtype,choice,is_delta",
    [
        (torch.float32, "auto", False),
        (torch.float32, "max", True),
        (torch.bfloat16, "auto", True),
        (torch.bfloat16, "off", False),
    ],
)
def test_auto_keeps_a_cold_read_within_the_plain_size(far, proxy, dtype, choice, is_delta):
    plain, later = (far.add(f"--deltas={choice}", model=weights(n, dtype)) for n in range(2))
    assert (later < 0.8 * plain) == is_delta
    proxy.reset()
    got = far.tender.json("get", "m", "cold")
    assert (proxy.downloaded(is_pack) > got["bytes"]) == (choice == "max")


def test_auto_spends_what_some_tensors_spare_a_cold_read_on_others(shelf):
    shapes = {str(n): (256, 256) for n in range(20)}
    for step in (0, 30):
        shelf.add(model=weights(step, shapes=shapes))
    plain, later = (
        [slot for slot in forge.slots(shelf.pool, ref) if slot.size > 100_000]
        for ref in ("m@1", "m@2")
    )
    pairs = zip(later, plain, strict=True)
    cold = [(slot.length + base.length * len(slot.bases)) / slot.size for slot, base in pairs]
    assert sum(share > 1 for share in cold) > 10 and sum(cold) <= len(cold)


def test_a_base_that_has_drifted_too_far_is_replaced(shelf):
    shares = [shelf.add(model=weights(step)) for step in (0, 1, 200, 201)]
    assert [share > 0.6 for share in shares] == [True, False, True, False]


def test_the_settings_choose_unless_the_flag_does(shelf, tmp_path):
    (tmp_path / "s.toml").write_text('deltas = "off"\n')
    assert shelf.tender.json("settings", "apply", "s.toml")["deltas"] == "off"
    shelf.add(model=weights(0))
    assert shelf.add(model=weights(1)) > 0.6
    assert shelf.add("--deltas", "auto", model=weights(2)) < 0.2
    # Nor is a delta shared.
    assert shelf.put(shelf.folders["m@3"]) > 0.6
    (tmp_path / "s.toml").write_text("deltas = true\n")
    assert "auto, max or off" in shelf.tender("settings", "apply", "s.toml", status=1).stderr
    assert "auto, max or off" in shelf.tender("put", ".", "m", "--deltas=on", status=2).stderr


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("master_file", ["a_master", "z_master"])
def test_a_rounding_costs_nothing_and_does_not_keep_its_master(shelf, dtype, master_file):
    master, rounded = weights(0, torch.float32), weights(0, dtype)
    alone = shelf.add(name="alone", model=master) * 4
    shelf.remove("alone@1")
    assert shelf.add(model=rounded, **{master_file: master}) * 6 <= 1.02 * alone
    shelf.check()
    both = shelf.size()
    assert shelf.add(model=rounded) < 0.01
    shelf.remove("m@1")
    assert shelf.size() < 0.55 * both
    shelf.check()


def test_fp32_that_is_only_widened_costs_nothing(shelf):
    narrow = weights()
    assert shelf.add(model=narrow, wide={k: v.float() for k, v in narrow.items()}) * 3 < 0.68


def test_later_mixed_precision_versions_share_the_first_rounding(shelf):
    first, later = (
        shelf.add(model=weights(step), master=weights(step, torch.float32)) for step in range(2)
    )
    assert later < 0.8 * first
    shelf.remove("m@1")
    shelf.check()


def test_scattered_edits_cost_about_what_changed(shelf):
    first, *later = [shelf.add(train=rows(edited=edition)) for edition in range(3)]
    assert first > 0.2 and max(later) < 0.01
    shelf.remove("m@1")
    shelf.check()


@pytest.mark.parametrize("suffix", ["bin", "npy"])
def test_tokens_that_have_shifted_cost_about_what_changed(shelf, suffix):
    tokens = np.random.default_rng(0).zipf(1.3, 3_000_000).astype("<u2")
    shares = []
    for edition in (tokens, np.delete(tokens, range(5, len(tokens), 20_000))):
        folder = shelf.folder()
        np.save(folder / "t.npy", edition) if suffix == "npy" else edition.tofile(folder / "t.bin")
        shares.append(shelf.put(folder, "--deltas=max"))
    assert shares[1] < 0.02 < shares[0]
    shelf.check()


def test_nothing_is_coded_against_what_is_in_the_trash(shelf):
    shelf.add(model=weights(0), train=rows())
    shelf.tender("rm", "m@1")
    shelf.add(model=weights(1), train=rows(edited=1))
    assert not any(slot.bases for slot in forge.slots(shelf.pool, "m"))


def test_a_removed_base_stays_only_while_a_delta_needs_it(shelf):
    for step in range(3):
        shelf.add(model=weights(step), optimizer=weights(dtype=torch.float32, seed=step + 1))
    whole = shelf.size()
    shelf.remove("m@1")
    shelf.remove("m@2")
    assert shelf.size() < 0.5 * whole
    shelf.check()
    shelf.tender("verify", "--deep")
    shelf.remove("m@3")
    assert shelf.size() == 0


def test_deltas_survive_the_compaction_of_their_own_pack(shelf):
    shelf.add(model=weights(0))
    shelf.add(model=weights(1), junk=noise(2_000_000))
    assert shelf.add(model=weights(1)) < 0.01
    whole = shelf.size()
    shelf.remove("m@2")
    shelf.remove("m@1")
    assert shelf.size() < whole - 2_000_000
    shelf.check()


@pytest.mark.parametrize("checked", ["m@1", "m@2"])
def test_a_damaged_base_is_named_in_its_dependants_and_either_can_be_healed(shelf, checked):
    for step in range(2):
        shelf.add(model=weights(step))
    shelf.spoil("m@1")
    assert "model.safetensors" in shelf.tender("get", "m@2", "got", status=1).stderr
    shelf.tender("verify", checked, "--deep", status=1)
    found = shelf.tender.json("verify", status=1)
    assert [damaged["ref"] for damaged in found["damaged"]] == ["m@1", "m@2"]
    shelf.put(shelf.folders["m@2"])
    shelf.check("m@2", "m@3")
    shelf.put(shelf.folders["m@1"])
    shelf.tender("verify", "--deep")
    shelf.check()


def test_a_chain_of_bases_is_damage(shelf):
    forgery = Forgery(shelf.pool)
    file = forgery.file(b"file", b"forged")
    forgery.bases[b"forged"] = [forge.uint(forgery.lease, 0, 0, 0)]
    forgery.commit("loop", [forgery.folder(b""), file])
    assert "itself a delta" in shelf.tender("get", "loop", "got", status=1).stderr


def test_a_copy_keeps_the_deltas_whose_bases_it_has(shelf, tmp_path):
    shelf.add(model=weights(0), train=rows())
    shelf.add(model=weights(1), train=rows(edited=1))
    shelf.add(name="mixed", a=weights(0, torch.float32, seed=1), b=weights(0, seed=1))
    for target, refs in {"both": ["m@1", "m@2", "mixed@1"], "one": ["m@2"]}.items():
        other = Tender(tmp_path, TENDER_POOL=str(tmp_path / target))
        other("init")
        for ref in refs:
            copied = shelf.tender.json("copy", ref, "--to", tmp_path / target)
            [original] = shelf.tender.json("ls", ref)
            is_as_small = copied["added_bytes"] < 1.05 * original["added_bytes"]
            assert is_as_small == (target == "both")
            shelf.folders[copied["ref"]] = shelf.folders[ref]
            shelf.check(copied["ref"], tender=other)
        assert other.json("put", shelf.folder(model=weights(2)), "m")["added_bytes"] < 400_000
        other("verify", "--deep")


def test_a_base_comes_from_this_machine_where_it_can(far, proxy):
    def downloaded(step):
        proxy.reset()
        assert far.add(model=weights(step)) < 0.3
        return proxy.downloaded(is_pack) > 100_000

    far.add(model=weights(0))
    assert not downloaded(1)
    # The copy has changed, and what is downloaded is then kept.
    save_file(weights(seed=5), far.folders.pop("m@1") / "model.safetensors")
    assert downloaded(2) and not downloaded(3)
    shutil.rmtree(far.tender.home)
    far.tender("get", "m@1", "restored")
    assert not downloaded(4)
    far.check()


def test_a_base_that_would_save_little_is_not_downloaded(far, proxy):
    far.add(model=weights(0, torch.float32))
    assert far.add("--deltas=max", model=weights(40, torch.float32)) < 0.75
    far.add(name="n", model=weights(0, torch.float32, seed=1))
    shutil.rmtree(far.folders.pop("n@1"))
    proxy.reset()
    assert far.add("--deltas=max", name="n", model=weights(40, torch.float32, seed=1)) > 0.8
    assert proxy.downloaded(is_pack) < 100_000


def test_a_base_that_cannot_be_downloaded_does_not_fail_the_put(far, proxy):
    far.add(model=weights(0))
    shutil.rmtree(far.folders.pop("m@1"))
    proxy.reset()
    proxy.inject(faults.refuse(403, "AccessDenied"), lambda r: is_pack(r) and r.method == "GET")
    assert far.add("--reread", model=weights(1)) > 0.6


def test_nothing_is_coded_against_a_base_that_has_rotted_in_a_folder(shelf):
    shelf.add(model=weights(0))
    shelf.spoil("m@1")
    shelf.folders["m@2"] = shelf.folder(model=weights(1))
    assert "verify --deep" in shelf.tender("put", shelf.folders["m@2"], "m").stderr
    shelf.check("m@2")


def test_nothing_is_coded_against_a_pack_that_a_bucket_has_lost(far, minio, bucket):
    far.add(model=weights(0, shapes={"w": (900_000,)}))
    client = servers.s3_client(minio)
    largest = max(client.list_objects_v2(Bucket=bucket)["Contents"], key=lambda it: it["Size"])
    client.delete_object(Bucket=bucket, Key=largest["Key"])
    far.folders["m@2"] = far.folder(model=weights(1, shapes={"renamed": (900_000,)}))
    assert "verify --deep" in far.tender("put", far.folders["m@2"], "m").stderr
    far.check("m@2")


def test_a_copy_does_without_a_base_that_has_rotted_in_the_target(shelf, tmp_path):
    (tmp_path / "other").mkdir()
    other = Shelf(Tender(tmp_path / "other", TENDER_POOL=str(tmp_path / "other/pool")))
    other.tender("init")
    for step in range(2):
        shelf.add(model=weights(step))
    shelf.tender("copy", "m@1", "--to", other.pool)
    other.spoil("m@1")
    shelf.tender("copy", "m@2", "--to", other.pool)
    shelf.check("m@2", tender=other.tender)


def test_an_interrupted_put_keeps_its_roundings_and_their_masters(far, proxy):
    shapes = {"w": (20_000_000,)}
    folder = far.folder(master=weights(0, torch.float32, 0, shapes), model=weights(shapes=shapes))
    is_table = lambda request: request.method == "PUT" and ".meta" in request.path  # noqa: E731
    proxy.inject(faults.refuse(403, "AccessDenied"), is_table)
    far.tender("put", folder, "m", status=1)
    assert proxy.uploaded(is_pack) > 60_000_000
    proxy.reset()
    assert far.put(folder) < 0.57
    assert proxy.uploaded(is_pack) < 100_000
    far.check()


@pytest.mark.parametrize("options,is_delta", [([], True), (["--deltas", "off"], False)])
def test_a_run_stores_deltas_and_a_fork_starts_from_its_origin(shelf, options, is_delta):
    def save(job, step, name):
        pickled = shelf.folder() / "file"
        torch.save({"model": weights(step), "optimizer": {"state": {}}, "step": step}, pickled)
        job.write({f"ckpt_{step}.pt": pickled.read_bytes()})
        jobs.wait_for_step(shelf.tender, step, name)
        return shelf.tender.json("ls", name)[-1]["added_bytes"] < 500_000

    with jobs.running(shelf.tender, *options, name="first") as job:
        assert [save(job, step, "first") for step in (1, 2)] == [False, is_delta]
        job.end()
    with jobs.running(shelf.tender, *options, "--from=first", name="fork", out="other") as job:
        assert save(job, 3, "fork") == is_delta
        job.end()
    shelf.tender("verify", "--deep")


def test_ls_says_what_removing_each_version_would_free(shelf):
    for step in range(3):
        shelf.add(model=weights(step), own=noise(1_000_000 * (step + 1), step))
    assert "FREES" in shelf.tender("ls", "m").stdout
    for ref in ("m@1", "m@3", "m@2"):
        [listed], before = shelf.tender.json("ls", ref), shelf.size()
        shelf.remove(ref)
        assert listed["frees"]["basis"] == "measured"
        assert listed["frees"]["bytes"] == pytest.approx(before - shelf.size(), rel=0.01)


def test_ls_estimates_what_would_take_many_reads_to_measure(shelf):
    for number in range(20):
        shelf.add(
            **{str(n): noise(50_000, n) for n in (number, number + 1)},
            own=noise(9000, -number - 99),
        )
    quick, exact = (shelf.tender.json("ls", "m", *flags) for flags in ([], ["--exact"]))
    assert {row["frees"]["basis"] for row in quick} == {"measured", "estimated"}
    assert {row["frees"]["basis"] for row in exact} == {"measured"}
    assert all(9000 <= row["frees"]["bytes"] < 11_000 for row in exact[1:-1])
    listed = shelf.tender("ls", "m")
    assert "~" in listed.stdout and "--exact" in listed.stderr
