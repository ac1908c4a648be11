"""The format's page is enough to read a pool, and both readers refuse what it says to refuse."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from support import forge
from support.damage import drop_parity
from support.forge import Forgery, reader
from support.trees import noise, snapshot, write


@pytest.fixture
def pool(tender, tmp_path):
    return tmp_path / "pool"


@pytest.fixture
def restore(pool):
    def run(ref, destination, status=0):
        command = [sys.executable, forge.READER, pool, ref, destination]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture(params=["tender", "reader"])
def get(request, tender, restore):
    """Each of the two ways to restore a version."""
    if request.param == "reader":
        return restore
    return lambda ref, destination, status=0: tender("get", ref, destination, status=status)


@pytest.fixture
def stored(tender, tmp_path):
    """A folder that is stored as `data@1`."""
    source = write(tmp_path / "source", {"a": "first", "b/c": noise(3000)})
    tender("put", source, "data")
    return source


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_the_reader_decodes_every_plain_codec_and_shape_of_planes(tender, pool, restore, tmp_path):
    source = write(tmp_path / "source", {"raw": noise(5000), "text": "a line\n" * 900_000})
    values = torch.randn(300_001, generator=torch.Generator().manual_seed(0))
    types = [torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64]
    tensors = {str(dtype): values.to(dtype) for dtype in types} | {"zeros": torch.zeros(5000)}
    save_file(tensors, source / "model.safetensors")
    tender("put", source, "data", "--deltas=off")

    frames = [reader.Cursor(frame) for frame in forge.frames(pool, "data")]
    heads = [(frame.byte(), frame.uint(), frame.uint(), tuple(frame.take(2))) for frame in frames]
    assert {codec for codec, *_ in heads} == {reader.RAW, reader.ZSTD, reader.PLANES}
    shapes = {shape for codec, _, _, shape in heads if codec == reader.PLANES}
    assert shapes == {(1, 0), (2, 0), (2, 1), (4, 1), (8, 0)}
    restore("data", tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(source)


def test_the_reader_restores_odd_names_links_modes_and_times(tender, restore, tmp_path):
    names = [os.fsdecode(b"caf\xe9"), "模型/a b", "line\nbreak", "a/b", "a.b", "a-b", "x" * 255]
    source = write(tmp_path / "source", {name: os.fsencode(name) for name in names} | {"none": ""})
    (source / "empty").mkdir()
    (source / "inward").symlink_to("a/b")
    (source / "dangling").symlink_to("../nowhere")
    (source / "a.b").chmod(0o751)
    (source / "a").chmod(0o555)
    os.utime(source / "a-b", ns=(0, -1_234_567_891))
    tender("put", source, "team/odd names")
    restore("team/odd names", tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(source)


def test_the_reader_walks_a_manifest_of_three_levels(tender, pool, restore, tmp_path):
    # Long paths fill a page with about 80 rows.
    deep = tmp_path.joinpath("source", *["d" * 250] * 13)
    deep.mkdir(parents=True)
    for number in range(7000):
        (deep / str(number)).write_text("" if number % 100 else str(number))
    tender("put", tmp_path / "source", "data")
    opened = reader.Pool(pool)
    assert opened.root_page(opened.resolve("data")).byte() >= 2
    restore("data", tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "source")


def test_the_reader_follows_chunks_that_compaction_moved(tender, pool, restore, tmp_path):
    source = write(tmp_path / "source", {f"{n:03}": noise(2000, n) for n in range(200)})
    tender("put", source, "data")
    for path in sorted(source.iterdir())[::2]:
        path.unlink()
    tender("put", source, "data")
    tender("rm", "data@1", "--now")
    assert tender.json("tidy", "--apply")["done"]["compacted_shelves"] > 0
    assert "object" in reader.Pool(pool).resolve("data")["needs"]
    restore("data", tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(source)


def test_refs_select_by_number_step_and_tag_and_pass_over_the_trash(tender, get, tmp_path):
    for number, step in enumerate([10, 20, 10, 30, 40], 1):
        source = write(tmp_path / "source", {"number": str(number)})
        tender("put", source, "run", "--step", str(step))
    for command in [
        "tag run@1 best",
        "tag run@2 best",
        "tag run@1 old",
        "tag run old --delete",
        "rm run@2 run@4",
        "undelete run@2",
        "rm run@5 --now",
    ]:
        tender(*command.split())
    expected = {"run": "3", "run@1": "1", "run@step=10": "3", "run@step=20": "2", "run@best": "2"}
    for ref, number in expected.items():
        get(ref, tmp_path / ref)
        assert (tmp_path / ref / "number").read_text() == number, ref
    for ref in ["run@4", "run@5", "run@step=30", "run@old", "other"]:
        get(ref, tmp_path / ref, status=1)
        assert not (tmp_path / ref).exists()


def test_the_newest_captured_version_is_the_last_captured_not_the_last_stored(pool, get, tmp_path):
    for number, (attempt, capture) in enumerate([(1, 9), (2, 10), (2, 2), (1, 11)], 1):
        forgery = Forgery(pool)
        rows = [forgery.folder(b""), forgery.file(b"number", b"%d" % number)]
        capture = {"run": "run", "attempt": attempt, "number": capture}
        forgery.commit("run", rows, number=number, capture=capture)
    get("run", tmp_path / "out")
    assert (tmp_path / "out" / "number").read_text() == "2"


@pytest.mark.parametrize("harm", [os.unlink, lambda path: flip(path, 20)], ids=["lost", "flipped"])
def test_mirrors_stand_in_for_entries_tables_and_pages(pool, stored, get, tmp_path, harm):
    shutil.rmtree(pool / "summary")
    mirrored = [mirror.with_suffix("") for mirror in pool.rglob("*.mirror")]
    assert {path.suffix for path in mirrored} == {".entry", ".meta", ".pack"}
    for path in mirrored:
        harm(path)
    get("data", tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(stored)


def test_a_flipped_bit_fails_naming_the_file_and_leaves_none_of_it(pool, stored, get, tmp_path):
    drop_parity(pool)
    flip(max(pool.glob("objects/*/*.pack"), key=lambda pack: pack.stat().st_size), 1000)
    assert "b/c" in get("data", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out/b/c").exists()


def test_chunks_that_do_not_give_a_files_digest_are_refused(pool, get, tmp_path):
    forgery = Forgery(pool)
    forgery.commit("data", [forgery.folder(b""), forgery.file(b"swapped", digest_of=b"honest")])
    assert "swapped" in get("data", tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out/swapped").exists()


def test_the_reader_leaves_an_occupied_destination_alone(stored, restore, tmp_path):
    before = snapshot(write(tmp_path / "out", {"mine": "kept"}))
    assert "not empty" in restore("data", tmp_path / "out", status=1).stderr
    assert snapshot(tmp_path / "out") == before


NEWER = {
    "format 2": lambda pool: forge.append(pool, format=2),
    "sealed-frames": lambda pool: forge.append(pool, read=["sealed-frames"]),
    "transmute": lambda pool: forge.append(pool, {"transmute": {"name": "data"}}),
}


@pytest.mark.parametrize("novelty", NEWER)
def test_a_newer_pool_is_refused_with_the_reason(tender, pool, stored, restore, tmp_path, novelty):
    NEWER[novelty](pool)
    before = snapshot(pool)
    for command in ["ls", "get data out", "put source data", "tidy --apply", "verify", "init"]:
        [line] = tender(*command.split(), status=1).stderr.splitlines()
        assert novelty in line and "upgrade Tender" in line
    assert novelty in restore("data", tmp_path / "out", status=1).stderr
    assert snapshot(pool) == before
    assert not (tmp_path / "out").exists()


def test_an_unknown_write_feature_allows_reads(pool, stored, get, tmp_path):
    tag = {"tag": {"name": "data", "tag": "later", "number": 1}}
    forge.append(pool, {"replicate": {"to": "elsewhere"}}, tag, write=["replicas"])
    get("data@later", tmp_path / "out")
    assert snapshot(tmp_path / "out") == snapshot(stored)


def test_an_unknown_write_feature_refuses_writes_from_then_on(tender, pool, stored):
    write(pool, {"objects/2/0-99.meta": "named by the op that is not understood"})
    forge.append(pool, {"replicate": {"list": "2-0-99"}}, write=["replicas"])
    forge.append(pool)
    before = snapshot(pool)
    for command in ["put source data", "tag data best", "rm data@1", "tidy --apply"]:
        [line] = tender(*command.split(), status=1).stderr.splitlines()
        assert "replicas" in line and "upgrade Tender" in line
    assert snapshot(pool) == before


def test_verify_keeps_the_summary_of_a_client_that_knows_more_ops(tender, pool, stored, tmp_path):
    # The summary holds the effect of an entry whose op this client then does not know.
    tender("tag", "data", "held")
    last = forge.journal(pool)[-1]
    last.unlink()
    forge.append(pool, {"hold": {"name": "data", "number": 1}}, write=["holds"])
    before = snapshot(pool / "summary")
    tender("verify", status=None)
    assert snapshot(pool / "summary") == before


def test_unknown_fields_are_ignored(tender, pool, get, tmp_path):
    forgery = Forgery(pool)
    forgery.commit("data", [forgery.folder(b""), forgery.file(b"a")], licence={"id": "MIT"})
    tag = {"tag": {"name": "data", "tag": "best", "number": 1, "why": ["lowest loss"]}}
    forge.append(pool, tag, signature="0123")
    get("data@best", tmp_path / "out")
    assert (tmp_path / "out/a").read_bytes() == b"forged"
    assert tender.json("put", tmp_path / "out", "data")["ref"] == "data@2"


def test_a_manifest_forged_within_the_rules_is_restored(pool, get, tmp_path):
    f = Forgery(pool)
    leaves = [[f.folder(b""), f.folder(b"a")], [f.file(b"a/b"), f.link(b"c", b"a/b")]]
    f.commit("data", [f.page(rows) for rows in leaves], level=1)
    get("data", tmp_path / "out")
    assert (tmp_path / "out/c").read_bytes() == b"forged"


# The leaves that follow the root folder's, given the path of a folder that must not be touched.
ESCAPES = {
    "parent": lambda f, _: [[f.file(b"../outside/new")]],
    "parent of the staging folder": lambda f, _: [[f.file(b"../../outside/new")]],
    "parent in the middle": lambda f, _: [[f.folder(b"a"), f.file(b"a/../../../outside/new")]],
    "parent as a folder": lambda f, _: [[f.folder(b"..")]],
    "absolute": lambda f, out: [[f.file(out + b"/new")]],
    "zero byte": lambda f, _: [[f.file(b"..\0/outside/new")]],
    "file below a link": lambda f, out: [[f.link(b"a", out), f.file(b"a/new")]],
    "folder below a link": lambda f, out: [[f.link(b"a", out), f.folder(b"a/inner")]],
    "link below a link": lambda f, out: [[f.link(b"a", out), f.link(b"a/new", b"x")]],
    "below a link on another page": lambda f, out: [[f.link(b"a", out)], [f.file(b"a/new")]],
    "below a link, out of order": lambda f, out: [
        [f.link(b"a", out), f.file(b"b"), f.file(b"a/new")]
    ],
    "link, then file": lambda f, out: [[f.link(b"a", out + b"/kept"), f.file(b"a")]],
    "link, then folder": lambda f, out: [[f.link(b"a", out), f.folder(b"a"), f.file(b"a/new")]],
    "folder, then link": lambda f, out: [[f.folder(b"a"), f.link(b"a", out)]],
    "file twice": lambda f, _: [[f.file(b"a", b"one"), f.file(b"a", b"two")]],
    "link as the root": lambda f, out: [[f.link(b"", out), f.file(b"new")]],
}


@pytest.fixture
def outside(tmp_path):
    return write(tmp_path / "yard/outside", {"kept": "precious", "inner/kept": "precious"})


def around(destination):
    """Everything in the destination's folder but itself."""
    own = os.fsencode(destination.name)
    found = snapshot(destination.parent)
    return {path: facts for path, facts in found.items() if path.split(b"/")[0] != own}


@pytest.mark.parametrize("escape", ESCAPES)
def test_a_forged_manifest_writes_nothing_outside_dest(tender, pool, restore, outside, escape):
    f = Forgery(pool)
    leaves = [[f.folder(b"")], *ESCAPES[escape](f, os.fsencode(outside))]
    f.commit("forged", [f.page(rows) for rows in leaves], level=1)
    destination = outside.with_name("out")
    before = around(destination)
    for flags in [[], ["--skip-damaged"], ["--replace", "--skip-damaged"]]:
        assert "damaged" in tender("get", "forged", destination, *flags, status=1).stderr
        assert around(destination) == before
    shutil.rmtree(destination)
    restore("forged", destination, status=1)
    assert around(destination) == before


def test_a_link_left_by_one_version_is_not_followed_by_the_next(tender, pool, outside):
    f = Forgery(pool)
    f.commit("link", [f.folder(b""), f.link(b"a", os.fsencode(outside))])
    f = Forgery(pool)
    f.commit("folder", [f.folder(b""), f.folder(b"a"), f.file(b"a/kept")])
    destination = outside.with_name("out")
    before = around(destination)
    tender("get", "link", destination)
    tender("get", "folder", destination, status=1)
    tender("get", "folder", destination, "--replace")
    assert (destination / "a/kept").read_bytes() == b"forged"
    assert around(destination) == before


def test_a_version_cannot_plant_a_link_in_the_staging_folder(tender, pool, outside):
    f = Forgery(pool)
    marker = f.link(b".tender-partial/getting", os.fsencode(outside / "kept"))
    f.commit("forged", [f.folder(b""), f.folder(b".tender-partial"), marker])
    destination = outside.with_name("out")
    before = around(destination)
    for _ in range(2):
        tender("get", "forged", destination, status=None)
    assert around(destination) == before
