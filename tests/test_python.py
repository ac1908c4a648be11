"""The Python package, and `tender://` in the libraries that use fsspec."""

import os
import pickle
import threading

import fsspec
import pytest
import tender as package
from support import proxy as faults
from support.feeds import MIB, is_pack
from support.jobs import holds, need_modules
from support.scripts import python
from support.servers import free_port
from support.trees import noise, write

FILES = {"big": noise(20 * MIB), "sub/é.txt": "one\ntwo é\n".encode(), "sub/b@1.bin": b"b"}


@pytest.fixture
def here(monkeypatch):
    """Gives this process a Tender's variables."""

    def adopt(tender):
        for name in set(os.environ) - set(tender.variables):
            monkeypatch.delenv(name)
        for name, value in tender.variables.items():
            monkeypatch.setenv(name, value)
        return write(tender.folder / "source", FILES)

    return adopt


def test_put_list_get_and_open(tender, here):
    source = here(tender)
    first = package.put(source, "team/set")
    assert (first.ref, first.kind, first.files, first.step) == ("team/set@1", "dataset", 3, None)
    tender("put", write(tender.folder / "next", {"n": "new"}), "team/set")
    assert [str(version) for version in package.list("team/set")] == ["team/set@1", "team/set@2"]
    made = package.put(source / "sub", "tokens", derived_from=first)
    assert tender.json("ls", "tokens")[0]["derived_from"] == ["team/set@1"]
    assert package.list() == [package.list("team/set")[-1], made]
    assert package.get(first, tender.folder / "got", only="*.txt") == first
    assert holds(tender.folder / "got", {"sub/é.txt": FILES["sub/é.txt"]})
    assert list(package.open(first, "sub/é.txt", "r")) == ["one\n", "two é\n"]
    assert package.open("team/set", "n").read() == b"new"
    with package.open(first, "big") as file:
        file.seek(-9 * MIB, os.SEEK_END)
        assert file.read(10) == FILES["big"][11 * MIB :][:10]
        assert (
            pickle.loads(pickle.dumps(file)).read() == file.read() == FILES["big"][11 * MIB + 10 :]
        )


def test_errors_are_pythons_own_kinds(tender, here):
    package.put(here(tender), "set")
    for call, kind, cause in (
        (lambda: package.open("set", "nothing"), FileNotFoundError, "set@1 has no 'nothing'"),
        (lambda: package.put(tender.folder / "typo", "a"), FileNotFoundError, "typo"),
        (lambda: fsspec.filesystem("tender", pool="/typo").exists("a"), package.Error, "no pool"),
        (lambda: package.list("other"), package.NotFound, "nothing is stored as other"),
        (lambda: package.open("set", "sub"), IsADirectoryError, "is a folder"),
        (lambda: package.open("set", "big", "w"), ValueError, "only be read"),
        (lambda: package.put(tender.folder / "source", "a", kind="x"), package.Error, "not a kind"),
        (lambda: package.list(pool=tender.folder / "typo"), package.Error, "no pool is there"),
        (lambda: fsspec.open("tender://set/new", "wb").open(), package.Error, "only be read"),
    ):
        with pytest.raises(kind, match=cause):
            call()


def test_the_file_system_lists_globs_and_reads(tender, here):
    source = here(tender)
    (source / "sub/loop").symlink_to("..")
    (source / "alias").symlink_to("sub/b@1.bin")
    (source / "sub-latest").symlink_to("sub")
    package.put(source, "team/set")
    tender("tag", "team/set", "v1")
    files = fsspec.filesystem("tender")
    assert (files.ls("", detail=False), files.ls("team", detail=False)) == (["team"], ["team/set"])
    names = [*FILES, "alias", "sub-latest/é.txt", "sub-latest/b@1.bin"]
    assert files.find("team/set@1") == sorted(f"team/set@1/{name}" for name in names)
    assert files.glob("tender://team/set@v1/sub/*.txt") == ["team/set@1/sub/é.txt"]
    assert files.cat("team/set/sub/b@1.bin") == files.cat("team/set/alias") == b"b"
    assert files.cat_file("team/set@1/big", 5, 9) == FILES["big"][5:9]
    assert files.size("team/set/big") == 20 * MIB
    assert not any(files.exists(path) for path in ("team/se", "team/set@2", "team/set/x"))


def test_a_read_that_waits_for_the_pool_lets_other_threads_run(counted, proxy, here):
    package.put(here(counted), "set")
    # The proxy is a thread of this process too, so with the GIL held nothing would be answered.
    asked, allowed, read = threading.Event(), threading.Event(), []
    proxy.inject(faults.hold(lambda: (asked.set(), allowed.wait())), is_pack)
    reader = threading.Thread(target=lambda: read.append(package.open("set", "big").read()))
    reader.start()
    assert asked.wait(30)
    allowed.set()
    reader.join()
    assert read == [FILES["big"]]


TABLES = """
import datasets, fsspec, pandas, pyarrow.dataset, pyarrow.parquet, tender
files = fsspec.filesystem("tender")
assert pandas.read_parquet("tender://rows@1/part-0.parquet").n.tolist() == list(range(1000))
assert pandas.read_csv("tender://rows/rows.csv").n.sum() == 3
assert pyarrow.parquet.read_table("rows@1/part-1.parquet", filesystem=files)["n"][0].as_py() == 1000
for streaming in (False, True):
    options = {"data_files": "tender://rows@1/*.parquet", "split": "train", "streaming": streaming}
    rows = datasets.load_dataset("parquet", **options)
    assert [row["n"] for row in rows] == list(range(2000))
for n in (1, 2):
    open("a.csv", "w").write(f"n\\n{n}\\n")
    tender.put("a.csv", "fresh")
    newest = datasets.load_dataset("csv", data_files="tender://fresh/a.csv", split="train")
    assert newest[0]["n"] == n
import torch
loader = torch.utils.data.DataLoader(rows, 100, num_workers=2, multiprocessing_context="fork")
assert sorted(n for batch in loader for n in batch["n"].tolist()) == list(range(2000))
"""


def test_pandas_pyarrow_and_datasets_read_urls(counted):
    need_modules("datasets", "pandas", "torch")
    import pandas

    source = write(counted.folder / "source", {"rows.csv": "n\n1\n2\n"})
    for part in range(2):
        rows = pandas.DataFrame({"n": range(part * 1000, part * 1000 + 1000)})
        rows.to_parquet(source / f"part-{part}.parquet")
    counted("put", source, "rows")
    # `datasets` refuses every URL in its offline mode, so it is only kept from reporting its use.
    quiet = {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    python(counted, TABLES, timeout=200, HF_HUB_OFFLINE="0", HF_HOME=str(counted.home), **quiet)


FORKING = """
import fsspec, random, tender, torch
big = random.Random(0).randbytes(20 << 20)
class Samples(torch.utils.data.Dataset):
    # Opened and read before the fork, with read-ahead under way.
    shared = tender.open("set", "big")
    shared.read(3 << 20)
    def __len__(self):
        return 200
    def __getitem__(self, index):
        self.shared.seek(index * 100_000)
        with fsspec.open(f"tender://set@1/{index}.bin") as file:
            is_right = file.read() == str(index).encode()
        return is_right, self.shared.read(9) == big[index * 100_000 :][:9]
options = {"shuffle": True, "num_workers": 3, "multiprocessing_context": "fork", "timeout": 60}
loader = torch.utils.data.DataLoader(Samples(), **options)
for epoch in range(3):
    assert sum(all(sample) for sample in loader) == 200
assert Samples.shared.read() == big[3 << 20 :]
"""


def test_forked_loader_workers_read_through_fsspec(counted):
    need_modules("torch")
    files = {f"{index}.bin": str(index) for index in range(200)}
    counted("put", write(counted.folder / "source", {**files, "big": FILES["big"]}), "set")
    python(counted, FORKING, timeout=200)
