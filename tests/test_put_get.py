"""Putting and getting from the command line, on a pool in a folder."""

import contextlib
import fcntl
import os
import pty
import shlex
import shutil
import struct
import subprocess
import tempfile
import termios
import threading
import time
from pathlib import Path

import pytest
from support import proxy as faults
from support.command import Tender, need, need_program
from support.feeds import need_fuse
from support.pools import stored_bytes
from support.servers import wait_until
from support.trees import noise, snapshot, write

FILES = {"model.bin": noise(200_000), "config.json": "{}", "logs/a.txt": "a", "logs/b.json": "b"}
ALICE, BOB, OUTSIDER, TEAM = 61001, 61002, 61003, 61000


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", FILES)


def error_line(done):
    [line] = done.stderr.splitlines()
    assert line.startswith("tender: error: ")
    return line


def names(tender, *arguments, **options):
    return [row["name"] for row in tender.json("ls", *arguments, **options)]


def test_links_empty_folders_modes_times_and_odd_names_survive(tender, source, tmp_path):
    odd = os.fsdecode(b"caf\xe9/\xff\xfe")
    write(source, {odd: "not UTF-8", "new\nline": "x", "-rf": "", "locked/inside": "y"})
    (source / "empty/emptier").mkdir(parents=True)
    links = {"near": "logs/a.txt", "folder": "logs", "dangling": "/no/such", "to-odd": odd}
    for name, target in links.items():
        (source / name).symlink_to(target)
    for name, mode in {"model.bin": 0o400, "-rf": 0o751, "locked": 0o555, "empty": 0o700}.items():
        (source / name).chmod(mode)
    for number, path in enumerate(source.rglob("*")):
        os.utime(path, ns=(0, (number - 2) * 10**17 + 123_456_789), follow_symlinks=False)
    tender("put", source, "data")
    tender("get", "data", "deep/er/got")
    assert snapshot(tmp_path / "deep/er/got") == snapshot(source)
    assert tender("cat", "data", odd).stdout == "not UTF-8"
    assert tender("cat", "data", "near").stdout == "a"
    assert os.fsencode(odd).hex() in [row.get("path_hex") for row in tender.json("files", "data")]


def test_one_file_becomes_a_version_that_holds_just_it(tender, source, tmp_path):
    tender("put", "source/model.bin", "model")
    assert tender("cat", "model", text=False).stdout == FILES["model.bin"]
    tender("get", "model", "got")
    assert snapshot(tmp_path / "got") == {b"model.bin": snapshot(source)[b"model.bin"]}


@pytest.mark.parametrize("occupant", ["mine.txt", "config.json", "logs/mine.txt"])
def test_get_refuses_a_folder_that_holds_other_things_until_told_to_replace(
    occupant, tender, source, tmp_path
):
    tender("put", source, "data")
    got = write(tmp_path / "got", {occupant: "[]"})
    before = snapshot(got)
    line = error_line(tender("get", "data", got, status=1))
    assert occupant in line
    assert "--replace" in line
    assert snapshot(got) == before
    tender("get", "data", got, "--replace")
    assert snapshot(got) == snapshot(source)


def test_get_never_replaces_the_folder_that_holds_the_pool(tender, source):
    tender("put", source, "data")
    assert "holds the pool" in error_line(tender("get", "data", ".", "--replace", status=1))
    assert names(tender) == ["data"]


def test_only_gets_what_matches_and_the_rest_can_follow(tender, source, tmp_path):
    tender("put", source, "data")
    tender("get", "data", "got", "--only", "*.json")
    assert set(snapshot(tmp_path / "got")) == {b"config.json", b"logs", b"logs/b.json"}
    tender("get", "data", "got", "--only", "logs/", "--only", "model.*")
    assert snapshot(tmp_path / "got") == snapshot(source)
    assert "nothing in data@1" in error_line(tender("get", "data", "x", "--only", "y", status=1))
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("typed", ["logs", "/logs", "./logs/", " logs "])
def test_only_takes_a_pattern_as_a_rule_does(tender, source, tmp_path, typed):
    tender("put", source, "data")
    tender("get", "data", "got", "--only", typed)
    assert [path.name for path in (tmp_path / "got").iterdir()] == ["logs"]


def test_a_pattern_past_the_limit_is_refused(tender, source):
    for command in (("get", "data", "got"), ("adopt", source)):
        assert "1 to 1024 bytes" in tender(*command, "--only", "*a" * 30_000, status=2).stderr


def test_a_ref_picks_by_number_step_or_tag(tender, tmp_path):
    for text, step in [("one", "500"), ("two", "500"), ("three", "900")]:
        tender("put", write(tmp_path / text, {"f": text}), "team/run", "--step", step)
    tender("tag", "team/run@2", "best")
    tender("tag", "team/run@1", "best")
    for ref, text in {"": "three", "@2": "two", "@step=500": "two", "@best": "one"}.items():
        assert tender("cat", f"team/run{ref}").stdout == text
    tender("tag", "team/run", "best", "--delete")
    for ref in ["team/run@4", "team/run@step=1", "team/run@best", "team/walk"]:
        assert ref.partition("@")[0] in error_line(tender("cat", ref, status=1))


def test_ls_json_has_the_promised_fields_oldest_first(tender, source):
    tender("put", source, "data")
    tender("put", "source/model.bin", "data", "--kind", "model", "--step", "3")
    promised = ["ref", "kind", "step", "bytes", "resumable"]
    assert [[row[field] for field in promised] for row in tender.json("ls", "data")] == [
        ["data@1", "model", None, 200_004, False],
        ["data@2", "model", 3, 200_000, False],
    ]


def test_diff_names_what_changed_and_ignores_times(tender, source):
    tender("put", source, "data")
    write(source, {"config.json": "[]", "new.txt": "new", "model.bin": FILES["model.bin"]})
    (source / "logs/a.txt").unlink()
    (source / "logs/b.json").chmod(0o700)
    tender("put", source, "data")
    changes = {row["path"]: row["change"] for row in tender.json("diff", "data@1", "data@2")}
    expected = {"config.json": "modified", "logs/a.txt": "removed", "logs/b.json": "mode"}
    assert changes == {**expected, "new.txt": "added"}
    assert tender("diff", "data@2", "data@2").stdout == ""


def bytes_read(tender, *arguments):
    """As the kernel counts them for the process."""
    with tender.start(*arguments, stdout=subprocess.DEVNULL) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        counts = Path(f"/proc/{process.pid}/io").read_text().split()
    assert process.returncode == 0
    return int(counts[counts.index("rchar:") + 1])


def test_a_repeated_put_reads_only_what_changed(tender, tmp_path):
    need(os.path.exists("/proc/self/io"), "I/O accounting")
    source = write(tmp_path / "source", {f"shard-{n}": noise(1_000_000, n) for n in range(8)})
    # A file written within a clock tick of a put is read again by the next.
    time.sleep(0.1)
    tender("put", source, "data")
    before = (source / "shard-3").stat()
    write(source, {"shard-3": noise(1_000_000, 99)})
    os.utime(source / "shard-3", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert 1_000_000 <= bytes_read(tender, "put", source, "data") < 3_000_000
    tender("get", "data", "got")
    assert snapshot(tmp_path / "got") == snapshot(source)
    assert bytes_read(tender, "put", source, "data", "--reread") >= 8_000_000


def test_the_pool_is_the_flag_then_the_variable_then_the_nearest_file(source, tmp_path):
    tender = Tender(tmp_path)
    for pool in ["flag", "variable", "outer", "inner"]:
        tender("init", pool)
        tender("put", source, pool, "--pool", pool)
    write(tmp_path, {"tender.toml": 'pool = "outer"', "a/b/tender.toml": 'pool = "../../inner"'})
    (tmp_path / "a/b/c").mkdir()
    variables = {"TENDER_POOL": "variable"}
    assert names(tender, "--pool", "flag", variables=variables) == ["flag"]
    assert names(tender, variables=variables) == ["variable"]
    for folder, pool in {".": "outer", "a": "outer", "a/b": "inner", "a/b/c": "inner"}.items():
        assert names(tender, cwd=tmp_path / folder) == [pool]


def test_a_malformed_url_is_a_wrong_command_line_wherever_it_is_typed(tender, source):
    tender("put", source, "data")
    for arguments in (
        ["ls", "--pool", "s4://team"],
        ["run", "--pool", "s4://team", "--name", "a", "--out", "out", "--", "true"],
        ["init", "s4://team"],
        ["put", "s4://team", "data"],
        ["get", "data", "s4://team"],
        ["copy", "data", "--to", "s4://team"],
        ["audit", "s4://team"],
        ["adopt", "s4://team"],
    ):
        assert "unknown scheme" in tender(*arguments, status=2).stderr
    said = tender("ls", variables={"TENDER_POOL": "s4://team"}, status=1).stderr
    assert "TENDER_POOL: 's4://team': unknown scheme" in said


def test_the_default_pool_is_made_on_first_use(source, tmp_path):
    tender = Tender(tmp_path)
    default = tender.home / ".local/share/tender/pool"
    assert str(default) in tender("put", source, "data").stderr
    assert names(tender, "--pool", default) == ["data"]


@pytest.mark.parametrize(
    "status, command",
    [
        (1, "get absent got"),
        (1, "put no-such-folder data"),
        (1, "cat data no-such-file"),
        (1, "ls --pool no-such-pool"),
        (2, "frobnicate"),
        (2, "put source"),
        (2, "put source bad@name"),
        (2, "put source data --kind weights"),
        (2, "get data@step=x got"),
        (2, "rm data"),
    ],
)
def test_a_failure_exits_1_and_a_misuse_2_with_nothing_on_stdout(status, command, tender, source):
    assert tender("put", source, "data").stderr == ""
    done = tender(*command.split(), status=status)
    assert done.stdout == ""
    assert "error: " in done.stderr
    assert len(tender.json("ls", "data")) == 1


@pytest.mark.parametrize("command", ["cat data model.bin", "files data", "ls --json", "verify"])
def test_a_closed_pipe_ends_the_output_quietly(command, tender, source):
    tender("put", source, "data")
    reader, writer = os.pipe()
    os.close(reader)
    process = tender.start(*command.split(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert process.communicate(timeout=60) == (None, b"")
    assert process.returncode == 0


def test_long_work_shows_a_bar_on_a_terminal(minio, bucket, source, tmp_path):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    os.set_blocking(screen, False)
    shown, seen = bytearray(), threading.Event()

    def bar_is_shown():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(screen, 4096))
        return b"storing data" in shown and b"/200.00 kB" in shown

    with faults.Proxy(minio) as proxy, open(screen), open(terminal):
        pool = f"s3://{bucket}?endpoint={proxy.endpoint}"
        tender = Tender(tmp_path, TENDER_POOL=pool, TERM="xterm")
        tender("init")
        proxy.inject(faults.hold(seen.wait), lambda request: request.path.endswith(".pack"))
        with tender.start("put", source, "data", stdout=subprocess.PIPE, stderr=terminal) as put:
            try:
                wait_until(bar_is_shown, "the bar")
            finally:
                seen.set()
            assert put.stdout.read().startswith(b"stored data@1")


@pytest.fixture
def small_disk(tmp_path):
    """A `tender` that sees 4 MiB at `small`, and the path at which the test sees them."""
    need_program("unshare")
    need_program("nsenter")
    small = tmp_path / "small"
    small.mkdir()
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && echo mounted && read -r _'
    is_root = os.geteuid() == 0
    command = ["unshare", "-m" if is_root else "-rm", "sh", "-c", script, small]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        need(holder.stdout.readline(), "support for mount namespaces")
        enter = ["nsenter", "-t", str(holder.pid), "-m"]
        enter += [] if is_root else ["-U", "--preserve-credentials"]
        enter += ["env", "-C", str(tmp_path), shutil.which("tender")]
        programs = write(tmp_path / "bin", {"tender": f'#!/bin/sh\nexec {shlex.join(enter)} "$@"'})
        (programs / "tender").chmod(0o755)
        tender = Tender(tmp_path, PATH=f"{programs}:{os.environ['PATH']}")
        yield tender, Path(f"/proc/{holder.pid}/root{small}")


def test_init_saves_again_only_the_pool_that_is_saved(tmp_path):
    tender = Tender(tmp_path)
    tender("init", "one", "--save")
    saved = (tmp_path / "tender.toml").read_text()
    tender("init", "one", "--save")
    assert "tender.toml exists already" in tender("init", "two", "--save", status=1).stderr
    assert (tmp_path / "tender.toml").read_text() == saved


def test_a_full_pool_is_one_line_and_loses_nothing(small_disk, source, tmp_path):
    tender, _ = small_disk
    tender("init", "small/pool", "--save")
    tender("put", source, "data")
    write(tmp_path / "large", {"a": noise(6_000_000, 1)})
    line = error_line(tender("put", "large", "data", status=1))
    assert "small/pool" in line
    assert "free some space" in line
    assert tender.json("put", "source/config.json", "data")["ref"] == "data@2"
    tender("verify", "--deep")
    tender("get", "data@1", "got")
    assert snapshot(tmp_path / "got") == snapshot(source)


def fill(folder):
    with open(folder / "filler", "ab", buffering=0) as file, pytest.raises(OSError, match="space"):
        while True:
            file.write(bytes(4096))


def test_a_pool_on_a_full_disk_can_be_made_smaller(small_disk, tmp_path):
    tender, small = small_disk
    tender("init", "small/pool", "--save")
    kept = write(tmp_path / "kept", {"a": noise(600_000)})
    tender("put", write(tmp_path / "both", {"a": noise(600_000), "b": noise(600_000, 1)}), "data")
    tender("put", kept, "data")
    tender("put", write(tmp_path / "other", {"c": noise(1_000_000, 2)}), "other")
    fill(small)
    for ref in ("other@1", "data@1"):
        tender("rm", ref, "--now")
    tender("tidy", "--apply")
    assert stored_bytes(small / "pool") < 650_000
    assert tender.json("verify", "--deep")["repaired"] == [], "the mirrors are back already"
    tender("get", "data", "got")
    assert snapshot(tmp_path / "got") == snapshot(kept)


def test_a_full_destination_is_one_line_and_keeps_what_was_there(small_disk, tmp_path):
    tender, small = small_disk
    tender("init", "pool", "--save")
    tender("put", write(tmp_path / "large", {"a": noise(6_000_000)}), "data")
    write(small / "old", {"mine": "kept"})
    before = snapshot(small, metadata=False)
    for destination in ["small/new", "small/old"]:
        line = error_line(tender("get", "data", destination, "--replace", status=1))
        assert "/small/" in line
        assert "free some space" in line
        assert snapshot(small, metadata=False) == before


@pytest.fixture
def as_user():
    """Runs `tender` as a user with umask 002, in a folder whose `pool` is the team's and setgid."""
    need(os.geteuid() == 0, "a root account to run the tests")
    # Other users may enter neither pytest's folders nor, perhaps, the one that holds the build.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)
        shutil.copy(shutil.which("tender"), folder)
        (folder / "pool").mkdir()
        os.chown(folder / "pool", 0, TEAM)
        (folder / "pool").chmod(0o2775)

        def run(user, *arguments, **options):
            tender = Tender(folder / str(user), TENDER_POOL=f"{folder}/pool", PATH=name)
            os.chown(tender.home, user, user)
            groups = [] if user == OUTSIDER else [TEAM]
            identity = {"user": user, "group": user, "extra_groups": groups, "umask": 0o002}
            return tender(*arguments, cwd=folder, **identity, **options)

        write(folder / "source", FILES)
        subprocess.run(["chmod", "-R", "a+rX", folder / "source"], check=True)
        run(ALICE, "init")
        run(ALICE, "put", "source", "data")
        yield run, folder


def test_two_users_share_a_setgid_pool(as_user):
    run, folder = as_user
    run(BOB, "put", "source/model.bin", "data")
    made = [path.stat() for path in (folder / "pool").rglob("*")]
    assert {facts.st_uid for facts in made} == {ALICE, BOB}
    assert {(facts.st_gid, facts.st_mode & 0o7777) for facts in made} == {
        (TEAM, 0o664),
        (TEAM, 0o2775),
    }
    assert run(ALICE, "cat", "data@2", text=False).stdout == FILES["model.bin"]
    run(BOB, "rm", "data", "--all", "--now")
    run(BOB, "tidy", "--apply")
    assert list((folder / "pool/objects").rglob("*.*")) == []


def test_a_mount_is_undone_though_the_path_has_no_fusermount(as_user):
    need_fuse()
    need_program("fusermount3")
    _, folder = as_user
    # A container's FUSE device is often root's alone, so the test has its own, as a host has it.
    script = f"""
        mkdir dev && mount -t tmpfs tmpfs dev && mknod -m 666 dev/fuse c 10 229
        mount --bind dev/fuse /dev/fuse
        setpriv --reuid nobody --regid {TEAM} --clear-groups \\
            env -i PATH={folder} HOME={folder}/nobody TENDER_POOL={folder}/pool \\
            tender run --name r --out out --data data:in -- /bin/cat /proc/mounts > during
        cat /proc/mounts > after
    """
    subprocess.run(["unshare", "--mount", "sh", "-ec", script], cwd=folder, check=True)
    assert f"{folder}/in fuse" in (folder / "during").read_text()
    assert f"{folder}/in " not in (folder / "after").read_text()


def test_reading_needs_no_write_access(as_user):
    run, folder = as_user
    before = snapshot(folder / "pool")
    for command in ["ls", "files data", "verify --deep", "tidy", "settings show", "get data got"]:
        assert run(OUTSIDER, *command.split()).stderr == ""
    assert snapshot(folder / "got") == snapshot(folder / "source")
    assert "check your permissions" in error_line(run(OUTSIDER, "put", "source", "x", status=1))
    assert snapshot(folder / "pool") == before
