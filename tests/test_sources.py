"""`put` from a bucket and from the Hub, and what a version was made from."""

import pytest
from support import proxy as faults
from support import servers
from support.feeds import MIB
from support.hub_fake import COMMIT, Hub
from support.jobs import fetch, holds, safetensors_file
from support.trees import noise, write

FILES = {
    "config.json": b"{}",
    "a b/é#1.txt": b"odd name",
    "a.b": b"",
    "a/deep/rows.bin": noise(21 * MIB, 1),
    "model.safetensors": safetensors_file(0, noise(30 * MIB)),
}
SIZE = sum(map(len, FILES.values()))


def pull(tender, hub, url="hf://org/repo", status=0, **variables):
    own = {"HF_ENDPOINT": hub.endpoint, "HF_TOKEN": "", "HF_HOME": "", **variables}
    return tender("put", url, "pulled", variables=own, status=status)


def upload(minio, bucket, files):
    for name, content in files.items():
        servers.s3_client(minio).put_object(Bucket=bucket, Key=name, Body=content)


def test_a_prefix_is_stored_and_only_changes_are_read_again(tender, minio, proxy, bucket):
    upload(minio, bucket, {f"set/{name}": content for name, content in FILES.items()})
    upload(minio, bucket, {"set/": b"", "set/a/": b"", "set-2/other": b"x"})
    url = f"s3://{bucket}/set?endpoint={proxy.endpoint}"
    assert tender.json("put", url, "data")["source"] == url
    assert holds(fetch(tender, "data"), FILES)
    assert proxy.downloaded() < 1.1 * SIZE
    upload(minio, bucket, {"set/config.json": b"[]"})
    proxy.reset()
    tender("put", url, "data")
    assert holds(fetch(tender, "data"), {**FILES, "config.json": b"[]"})
    assert proxy.downloaded() < 0.1 * SIZE


def test_one_object_is_stored_and_none_is_an_error(tender, minio, bucket):
    upload(minio, bucket, {"set/one.txt": b"one"})
    tender("put", f"s3://{bucket}/set/one.txt?endpoint={minio}", "one")
    assert holds(fetch(tender, "one"), {"one.txt": b"one"})
    said = tender("put", f"s3://{bucket}/typo?endpoint={minio}", "none", status=1).stderr
    assert "no objects are there" in said


def test_an_object_that_is_replaced_meanwhile_is_not_stored(tender, minio, proxy, bucket):
    upload(minio, bucket, {"set/big": noise(20 * MIB)})
    replace = faults.hold(lambda: upload(minio, bucket, {"set/big": noise(20 * MIB, 1)}))
    proxy.inject(replace, lambda request: request.headers["Range"], times=1, skip=3)
    said = tender("put", f"s3://{bucket}/set?endpoint={proxy.endpoint}", "data", status=1).stderr
    assert "set/big: it changed while it was being read" in said


def test_a_model_is_pulled_once_at_one_commit(tender):
    with Hub(FILES, token="secret") as hub:
        pull(tender, hub, HF_TOKEN="secret")
        [version] = tender.json("ls", "pulled")
        assert (version["kind"], version["source"]) == ("model", f"hf://org/repo@{COMMIT}")
        assert holds(fetch(tender, "pulled"), FILES)
        assert hub.store.tokens == {None}
        assert hub.store.sent < 1.1 * SIZE
        assert sum("model.safetensors" in path for path in hub.paths) == 1
        hub.store.sent = 0
        write(tender.home, {".cache/huggingface/token": "secret\n"})
        pull(tender, hub, "hf://org/repo@refs/pr/1")
        assert hub.store.sent < 0.1 * SIZE


@pytest.mark.parametrize("url", ["hf://datasets/org/repo", "hf://org/repo"])
def test_a_dataset_is_pulled_past_a_rate_limit_and_expiring_links(tender, url):
    with Hub(FILES, kind="datasets") as hub:
        hub.limited, hub.store.lifetime = 1, 6
        assert "waiting 1 s for the Hub's rate limit" in pull(tender, hub, url).stderr
    assert tender.json("ls", "pulled")[0]["kind"] == "dataset"
    assert holds(fetch(tender, "pulled"), FILES)


def test_what_the_hub_refuses_is_explained(tender):
    with Hub({"../outside": b"x"}, token="secret") as hub:
        assert (
            "or it is private; check its name, and set HF_TOKEN"
            in pull(tender, hub, status=1).stderr
        )
        for url, cause in (
            ("hf://org/repo@v9", "no such revision"),
            ("hf://org/repo", "its name cannot be a file's"),
        ):
            assert cause in pull(tender, hub, url, status=1, HF_TOKEN="secret").stderr
        for url in ("hf://org/repo/file.txt", f"{hub.endpoint}/org/repo"):
            assert "write hf://ORG/REPO" in pull(tender, hub, url, status=2).stderr
    assert "still fails" in pull(tender, hub, status=1, TENDER_RETRY_SECONDS="0").stderr


def test_a_derived_version_records_what_it_was_made_from(tender):
    source = write(tender.folder / "source", {"a": "x"})
    for name in ("raw", "raw", "tokenizer"):
        tender("put", source, name)
    made = tender.json(
        "put", source, "tokens", "--derived-from", "raw", "--derived-from", "tokenizer"
    )
    assert (made["kind"], made["derived_from"]) == ("derived", ["raw@2", "tokenizer@1"])
    assert "raw@9" in tender("put", source, "tokens", "--derived-from", "raw@9", status=1).stderr
