"""What was private stays private: on this machine, and in a pool that a team shares."""

import http.client
import os
import pickle
import shutil
import stat

import pytest
from support import jobs
from support.command import Tender, need
from support.feeds import served
from support.pools import put
from support.trees import write

NOBODY = 65534
KEYS = [
    ".netrc",
    ".git-credentials",
    ".ssh/config",
    ".aws/credentials",
    "tls/server.key",
    "prod.env",
    ".cache/huggingface/token",
]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def in_pool(pool):
    return b"".join(path.read_bytes() for path in pool.rglob("*") if path.is_file())


def test_the_default_pool_and_cache_are_closed_even_if_they_were_open(tmp_path):
    tender = Tender(tmp_path)
    put(tender, "data", {"a": "private"})
    folders = [tender.home / ".local/share/tender/pool", tender.home / ".cache/tender"]
    assert list(map(mode, folders)) == [0o700, 0o700]
    for folder in folders:
        folder.chmod(0o755)
    tender("warm", "data")
    assert list(map(mode, folders)) == [0o700, 0o700]


@pytest.mark.parametrize(
    ("before", "umask", "after", "inside"),
    [
        (None, 0o022, 0o700, ""),
        (0o755, 0o022, 0o700, ""),
        (0o775, 0o002, 0o700, ""),
        (0o1777, 0o022, 0o1777, f"tender-{os.geteuid()}"),
        (0o2775, 0o002, 0o2775, ""),
        (0o777, 0o000, 0o777, ""),
    ],
    ids=["new", "own", "own group", "like tmp", "a group's", "everyone's"],
)
def test_a_named_cache_is_shared_only_on_purpose(tender, before, umask, after, inside):
    need(os.geteuid() == os.getegid(), "a user with a group of their own")
    cache = tender.folder / "cache"
    if before:
        cache.mkdir()
        cache.chmod(before)
    put(tender, "data", {"a": "private"})
    tender("warm", "data", variables={"TENDER_CACHE": str(cache)}, umask=umask)
    assert mode(cache) == after
    assert (cache / inside / "chunks").is_dir()
    assert not inside or mode(cache / inside) == 0o700


def test_the_spool_and_what_is_moved_aside_are_closed(tender):
    with jobs.running(tender) as job:
        job.save(1)
        jobs.wait_for_step(tender, 1)
        [spool] = (tender.home / ".local/state/tender/spool").iterdir()
        assert mode(spool) == 0o700
        job.write({"model.safetensors": jobs.safetensors_file(2)[:100]}, "checkpoint-2")
        job.die()
    tender(*jobs.run(), "true")
    assert mode(tender.folder / "out.tender-aside") == 0o700


@pytest.mark.parametrize("how", [[], ["--replace"]])
def test_get_opens_no_folder_that_is_there(tender, how):
    put(tender, "data", {"sub/a": "private"})
    (tender.folder / "mine/sub").mkdir(parents=True, mode=0o700)
    (tender.folder / "mine").chmod(0o700)
    write(tender.folder / "open", {"sub/a": "x"})
    tender("put", "open", "data")
    tender("get", "data", "mine", *how)
    assert mode(tender.folder / "mine") == 0o700
    assert mode(tender.folder / "mine/sub") == 0o700


def test_run_and_adopt_skip_the_same_key_files_and_name_them(tender, tmp_path):
    own = {"train.log": "log", "tokenizer.json": "{}"}
    write(tmp_path / "out", dict.fromkeys(KEYS, "dummy secret") | own)
    said = tender(*jobs.run(), "true").stderr
    files = {row["path"] for row in tender.json("files", f"{jobs.RUN}/output")}
    assert (files >= set(own), files & set(KEYS)) == (True, set())
    assert "skips" in said
    assert ".aws" in said

    lab = write(tmp_path / "lab/run", dict.fromkeys(KEYS, "dummy secret") | own)
    write(lab / "checkpoint-1", jobs.trainer_checkpoint(1) | {"hf_token.txt": "dummy secret"})
    for path in lab.rglob("*"):
        os.utime(path, (0, 1e9))
    said = tender("adopt", lab.parent).stderr
    assert [key for key in [*KEYS, "hf_token.txt"] if key not in said] == []
    adopted = {
        file["path"] for row in tender.json("ls") for file in tender.json("files", row["ref"])
    }
    assert ("train.log" in adopted, adopted & {*KEYS, "hf_token.txt"}) == (True, set())


def test_key_files_inside_a_checkpoint_are_skipped_and_stay_through_a_resume(tender):
    keys = dict.fromkeys([".netrc", ".aws/credentials", "code/.env"], b"dummy secret")
    with jobs.running(tender) as job:
        job.write(keys | jobs.trainer_checkpoint(1), "checkpoint-1")
        said = job.end()
    assert "checkpoint-1/.netrc" in said
    for row in tender.json("ls"):
        assert not {file["path"] for file in tender.json("files", row["ref"])} & {*keys, ".aws"}
    assert jobs.holds(jobs.fetch(tender, jobs.RUN), jobs.trainer_checkpoint(1))
    tender(*jobs.run("--again"), "true")
    assert jobs.holds(tender.folder / "out/checkpoint-1", keys | jobs.trainer_checkpoint(1))


STATE_NAMED_LIKE_KEYS = {
    "dropout.key": b"\0\0\0\0\x2a\0\0\0",
    "key.json": b"[0, 42]",
    "token": b"81920\n",
    "vec.env": pickle.dumps({"episode": 3}),
}
KEYS_NAMED_LIKE_STATE = {"node.key": b"-----BEGIN DUMMY KEY-----\n", "prod.env": b"PW=dummy\n"}


@pytest.mark.parametrize("folder", ["checkpoint-1", "."])
def test_state_that_is_named_like_a_key_comes_back_on_a_new_disk(tender, pool, folder):
    with jobs.running(tender) as job:
        job.write(STATE_NAMED_LIKE_KEYS | KEYS_NAMED_LIKE_STATE, folder)
        job.write(jobs.trainer_checkpoint(1), "checkpoint-1")
        job.end()
    shutil.rmtree(tender.folder / "out")
    tender(*jobs.run("--again"), "true")
    restored = jobs.read(tender.folder / "out" / folder)
    assert {name: restored.get(name) for name in STATE_NAMED_LIKE_KEYS} == STATE_NAMED_LIKE_KEYS
    assert not restored.keys() & KEYS_NAMED_LIKE_STATE.keys()


def test_adopt_keeps_state_that_is_named_like_a_key(tender, tmp_path):
    own = jobs.trainer_checkpoint(1) | STATE_NAMED_LIKE_KEYS
    write(tmp_path / "lab/run/checkpoint-1", KEYS_NAMED_LIKE_STATE | own)
    for path in (tmp_path / "lab").rglob("*"):
        os.utime(path, (0, 1e9))
    tender("adopt", tmp_path / "lab")
    assert {file["path"] for file in tender.json("files", "run")} == own.keys()


def test_a_command_is_masked_is_not_in_the_journal_and_can_be_erased(tender, pool):
    tender(*jobs.run(), "true", "--db-pwd", "dummyPW1", "--motto", "unmaskable")
    [run] = tender.json("status")
    assert run["command"] == ["true", "--db-pwd", "***", "--motto", "unmaskable"]
    assert b"dummyPW1" not in in_pool(pool)
    assert "would erase 1 command" in tender("rm", "--commands", jobs.RUN, "--dry-run").stdout
    assert b"unmaskable" in in_pool(pool / "commands")
    tender("rm", "--commands", jobs.RUN)
    assert b"unmaskable" not in in_pool(pool)
    assert "command: erased" in tender("status", jobs.RUN).stdout


@pytest.mark.parametrize(("options", "others"), [([], 403), (["--all-users"], 200)])
def test_serve_without_a_token_answers_its_own_user(tender, options, others):
    need(os.geteuid() == 0, "a root account to run the tests")
    put(tender, "data", {"a": "private"})

    def status(url, user):
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        os.seteuid(user)
        try:
            connection.connect()
        finally:
            os.seteuid(0)
        connection.request("GET", "/data/resolve/main/a")
        return connection.getresponse().status

    with served(tender, *options) as url:
        assert (status(url, 0), status(url, NOBODY)) == (200, others)
