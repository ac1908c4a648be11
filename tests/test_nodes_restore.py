"""Nodes with a folder each restore only what their ranks read."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from support import cluster as saves
from support import jobs
from support import proxy as faults
from support.cluster import Cluster, Save, die, end
from support.feeds import MIB, counter, is_mounted, is_pack, need_fuse, served
from support.jobs import RUN, need_modules, torch_file
from support.namespaces import OWN_MOUNTS, inside
from support.servers import free_port, wait_until
from support.trees import noise, write

MODEL = "mp_rank_00_model_states.pt"
PUPPET = [sys.executable, "-S", "-c", jobs.PUPPET]
TRAINERS = Path(__file__).parent / "trainers"


@pytest.fixture
def remote(counted):
    """A cluster whose pool is behind the proxy."""
    need_fuse()
    with Cluster(counted) as cluster:
        yield cluster


def without_fuse(cluster):
    """The variables of a node that has none."""
    hidden = inside(cluster.tender, OWN_MOUNTS, "mount --bind /dev/null /dev/fuse")
    return {"PATH": hidden.variables["PATH"]}


def large(save, size=MIB):
    """The same save, with more in each file of tensors."""
    for share in save.shares:
        for name in share.keys() - {MODEL, ".metadata"}:
            value = {} if name.startswith("model_") else {"optimizer": {"param_groups": []}}
            share[name] = torch_file(value, share[name].hex(), size)
    return save


def zero(step, count, model_size=4096):
    save = large(saves.deepspeed(step, count), MIB // 2)
    counts = {"global_steps": step, "dp_world_size": count, "mp_world_size": 1}
    save.shares[0][MODEL] = torch_file(counts, step, model_size)
    return save


def store(cluster, save, names, **more):
    nodes = cluster.launch(names, **more)
    cluster.commit(nodes, save)
    end(nodes)


def reads_its_own(node, save, rank):
    wanted = {**save.shares[rank], MODEL: save.files[MODEL]}
    return all((node.out / save.folder / name).read_bytes() == wanted[name] for name in wanted)


def links_in(folder):
    return [path for path in folder.rglob("*") if path.is_symlink()]


@pytest.mark.parametrize("has_fuse", [True, False])
def test_16_nodes_restore_one_checkpoint_and_what_every_rank_needs(remote, proxy, has_fuse):
    save = zero(10, 16, MIB // 4)
    store(remote, save, [f"old-{n}" for n in range(16)])
    proxy.reset()
    variables = None if has_fuse else without_fuse(remote)
    nodes = remote.launch([f"new-{n}" for n in range(16)], "--again", variables=variables)
    assert all(reads_its_own(node, save, rank) for rank, node in enumerate(nodes))
    # DeepSpeed looks for every shard.
    assert all((node.out / save.folder / name).is_file() for node in nodes for name in save.files)
    zero(20, 16).write(nodes)
    end(nodes)
    whole = sum(map(len, save.files.values()))
    assert proxy.downloaded(is_pack) < 1.1 * whole + 15 * len(save.files[MODEL])
    remote.check(save, zero(20, 16))


@pytest.mark.parametrize("names", ["ba", "cab"])
@pytest.mark.parametrize("layout", [saves.dcp, saves.per_rank, saves.two_per_rank])
def test_any_node_can_read_any_shard_and_fetches_none_unasked(remote, proxy, layout, names):
    save = large(layout(10))
    store(remote, save, "ab")
    proxy.reset()
    nodes = remote.launch(names, "--again")
    assert proxy.downloaded(is_pack) < MIB / 4
    [mount] = {path.readlink().parent for path in links_in(nodes[0].out)}
    assert all(save.is_in(node.out) for node in nodes)
    later = large(layout(20, len(names)))
    later.write(nodes)
    nodes[0].write({"train.log": b"done"})
    assert "skipped" not in "".join(end(nodes))
    remote.check(save, later)
    assert not mount.exists() and not any(links_in(node.out) for node in nodes)
    assert not links_in(jobs.fetch(remote.tender, f"{RUN}/output"))


@pytest.mark.parametrize("layout", [saves.dcp_in_place, saves.per_rank_in_place])
def test_a_save_over_shards_that_were_never_fetched_is_stored(remote, proxy, layout):
    first, second = large(layout(10)), large(layout(20))
    store(remote, first, "ab")
    nodes = remote.launch("cd", "--again")
    for node, share in zip(nodes, first.shares, strict=True):
        node.do(f"open({os.path.join(first.folder, min(share))!r}, 'rb').read(1)")
    remote.commit(nodes, second)
    end(nodes)
    remote.check(first, second)
    for node, share in zip(nodes, second.shares, strict=True):
        assert share.items() <= jobs.read(node.out / second.folder).items()


def test_a_shard_that_is_moved_and_appended_to_keeps_its_bytes(remote):
    save = large(saves.dcp(10))
    store(remote, save, "ab")
    node, _ = remote.launch("cd", "--again")
    node.do("os.rename('step-10', 'moved')", "open('moved/__1_0.distcp', 'ab').write(b'more')")
    shard = node.out / "moved/__1_0.distcp"
    assert not shard.is_symlink() and shard.read_bytes() == save.files[shard.name] + b"more"


def test_a_deleted_checkpoint_gives_back_the_space_of_what_was_read(remote):
    save = large(saves.dcp(10), 8 * MIB)
    store(remote, save, "ab")
    node, _ = remote.launch("cd", "--again")
    assert save.is_in(node.out)

    def held():
        files = Path(f"/proc/{node.process.pid}/fd").glob("*")
        [scratch] = (fd for fd in files if os.path.realpath(fd).startswith(f"{node.out}/#"))
        return scratch.stat().st_blocks * 512

    assert held() > 16 * MIB
    node.do("shutil.rmtree('step-10')")
    wait_until(lambda: held() < MIB, "the space to be freed")


def test_a_read_outlasts_an_outage(remote, proxy):
    save = large(saves.dcp(10))
    store(remote, save, "ab")
    node, _ = remote.launch("cd", "--again")
    outage = proxy.inject(faults.drop, is_pack, times=30)
    assert save.is_in(node.out) and outage.hits == 30


@pytest.mark.parametrize("folder", [".", "scratch"])
def test_a_relaunch_clears_what_a_killed_tender_left(remote, folder):
    save = Save(folder, large(saves.per_rank(10)).shares)
    for name in "abcd":
        machine = remote.machine(name).folder
        for path in ("out", "elsewhere"):
            (machine / path).mkdir()
        (machine / "out/scratch").symlink_to(machine / "elsewhere")
    store(remote, save, "ab")
    nodes = remote.launch("cd", "--again")
    mounts = {(node.out / folder / min(save.files)).readlink().parent for node in nodes}
    assert len(mounts) == 2 and all(map(is_mounted, mounts))
    for node in nodes:
        node.kill()
    nodes = remote.launch("cd")
    assert all(save.is_in(node.out) for node in nodes) and not any(map(is_mounted, mounts))
    end(nodes)
    remote.check(save)


def test_a_shard_that_is_moved_into_the_output_is_kept(remote):
    save = large(saves.described(10))
    write(remote.tender.folder, {"tender.toml": saves.LAYOUT})
    store(remote, save, "ab")
    nodes = remote.launch("cd", "--again")
    nodes[0].do("os.mkdir('result')", "shutil.move('state-10/w-1.raw', 'result/w.dat')")
    end(nodes)
    for folder in (nodes[0].out, jobs.fetch(remote.tender, f"{RUN}/output")):
        assert jobs.read(folder / "result") == {"w.dat": save.files["w-1.raw"]}


def test_a_shard_that_is_opened_to_write_and_only_read_is_no_new_save(remote):
    first, second = (large(saves.per_rank(step)) for step in (10, 20))
    store(remote, first, "ab")
    nodes = remote.launch("cd", "--again")
    for node, share in zip(nodes, first.shares, strict=True):
        node.do(f"open({min(share)!r}, 'r+b').read()")
    remote.commit(nodes, second)
    assert "DID NOT RESUME" not in "".join(end(nodes))
    remote.check(first, second)


def test_nodes_get_ordinary_files_where_a_link_may_not_do(remote):
    save = large(saves.dcp(10, 4))
    store(remote, save, "abcd")

    def links(names, *options, status=0, **more):
        nodes = remote.launch(names, "--again", *options, **more)
        count = len(links_in(nodes[0].out))
        assert all(save.is_in(node.out) for node in nodes)
        for node in nodes:
            print(f'"sys.exit({status})"', file=node.process.stdin, flush=True)
        end(nodes, status)
        return count

    assert links("ef", "--restore-all") == 0
    assert links("gh", command=[*OWN_MOUNTS.split(), *PUPPET]) == 0
    contained = {"PATH": inside(remote.tender, OWN_MOUNTS).variables["PATH"]}
    assert links("ijkl", outs="xxyy", variables=contained) == 0
    assert links("ijkl", outs="vvww", status=1) == 4
    assert links("mn") == 0


def from_python(*command):
    """A launcher that gives no sign of what it starts."""
    return jobs.python("import subprocess, sys; subprocess.run(sys.argv[1:])", *command)


CONTAINED = from_python(*OWN_MOUNTS.split(), *PUPPET)


def test_a_job_that_saved_from_a_container_gets_ordinary_files(remote):
    inside(remote.tender, OWN_MOUNTS)
    save = large(saves.dcp(10))
    store(remote, save, "ab", command=CONTAINED)
    nodes = remote.launch("cd", "--again", command=CONTAINED)
    assert all(save.is_in(node.out) and not links_in(node.out) for node in nodes)
    assert "such as in a container" in end(nodes)[0]


def test_a_job_whose_files_a_daemon_wrote_gets_ordinary_files(remote):
    save, nodes = large(saves.dcp(10)), remote.launch("ab")
    for node, share in reversed(list(zip(nodes, save.shares, strict=True))):
        write(node.machine.folder / "new" / save.folder, share)
        (node.machine.folder / "new" / save.folder).rename(node.out / save.folder)
    wait_until(remote.refs, "the checkpoint")
    end(nodes)
    nodes = remote.launch("cd", "--again")
    assert all(save.is_in(node.out) and not links_in(node.out) for node in nodes)


def test_a_job_whose_helper_wrote_the_files_and_ended_gets_links(remote):
    save, nodes = large(saves.dcp(10)), remote.launch("ab")
    for node, share in reversed(list(zip(nodes, save.shares, strict=True))):
        source = write(node.machine.folder / "new", share)
        node.do(f"os.system('cp -r {source} ../copy && mv ../copy {save.folder}')")
    wait_until(remote.refs, "the checkpoint")
    end(nodes)
    assert links_in(remote.launch("cd", "--again")[0].out)


def hiding_mounts(tender):
    """A puppet that cannot see the temporary folder, where Tender's mounts are."""
    inside(tender, OWN_MOUNTS)
    (tender.folder / "tmp").mkdir()
    hide = 'mount -t tmpfs none "$TMPDIR" && exec "$@"'
    return [*OWN_MOUNTS.split(), "sh", "-c", hide, "sh", *PUPPET], {
        "TMPDIR": str(tender.folder / "tmp")
    }


def test_a_job_that_has_moved_into_a_container_waits_for_real_shards(remote, proxy):
    (contained, variables), save = hiding_mounts(remote.tender), large(saves.dcp(10))
    store(remote, save, "ab", command=from_python(*PUPPET))
    proxy.inject(faults.hold(lambda: time.sleep(0.5)), is_pack, times=100)
    nodes = remote.launch("cd", "--again", command=from_python(*contained), variables=variables)
    for node in nodes:
        # As a trainer imports its framework.
        node.do("time.sleep(0.5)", "shutil.copytree('step-10', '../loaded/step-10')")
        assert save.is_in(node.machine.folder / "loaded")
    later = large(saves.dcp(20))
    remote.commit(nodes, later)
    said = end(nodes)[0]
    assert "waits while 2 shards are fetched" in said and "DID NOT RESUME" not in said
    remote.check(save, later)


def test_a_container_that_a_daemon_starts_for_the_job_finds_real_shards(remote):
    inside(remote.tender, OWN_MOUNTS)
    save = large(saves.dcp(10))
    store(remote, save, "ab")
    node, other = remote.launch("cd", "--again")
    assert links_in(node.out)
    image = remote.tender.folder / "image"
    image.mkdir()
    script = f"""set -e; mount -t tmpfs none {image}; cd {image}
        mkdir out; mount --bind {node.out} out
        for shared in /bin /lib /lib64 /usr {sys.base_prefix}; do
            [ ! -d $shared ] || {{ mkdir -p .$shared; mount --rbind $shared .$shared; }}
        done; exec chroot . "$@" """
    load = "import shutil, time; time.sleep(1)\n"
    load += "shutil.copytree('/out/step-10', '/out/.loaded/step-10')"
    python = [f"{sys.base_prefix}/bin/python3", "-S", "-c", load]
    subprocess.run([*OWN_MOUNTS.split(), "sh", "-c", script, "sh", *python], check=True)
    assert save.is_in(node.out / ".loaded") and links_in(other.out)


def test_a_small_helper_that_cannot_see_the_mount_costs_no_download(remote):
    contained, variables = hiding_mounts(remote.tender)
    store(remote, large(saves.dcp(10)), "ab")
    node, other = remote.launch("cd", "--again", variables=variables)
    node.do(f"os.system({shlex.join([*contained[: -len(PUPPET)], 'sleep', '0.5'])!r})")
    assert links_in(node.out)
    end([node, other])


def alarmed(remote, proxy, save):
    """Two nodes that have resumed. The first is paused for its shards, which wait for the event."""
    store(remote, save, "ab")
    nodes, arrive = remote.launch("cd", "--again"), threading.Event()
    proxy.inject(faults.hold(lambda: arrive.wait(30)), is_pack)
    docker = shutil.copy(shutil.which("sleep"), remote.tender.folder / "docker")
    nodes[0].do("import signal, subprocess; signal.signal(signal.SIGUSR1, lambda *_: None)")
    print(
        json.dumps(f"subprocess.run([{str(docker)!r}, '1'])"),
        file=nodes[0].process.stdin,
        flush=True,
    )
    wait_until(lambda: is_paused(nodes[0]) and not links_in(nodes[0].out), "the job to be paused")
    return nodes, arrive


def is_paused(node):
    return psutil.Process(node.pid).status() == psutil.STATUS_STOPPED


def test_a_signal_lets_a_paused_job_go_on_and_its_shards_still_arrive(remote, proxy):
    save = large(saves.dcp_in_place(10))
    nodes, arrive = alarmed(remote, proxy, save)
    nodes[0].process.send_signal(signal.SIGUSR1)
    assert nodes[0].process.stdout.readline() == "done\n"
    arrive.set()
    wait_until(lambda: save.is_in(nodes[0].out), "the shards")
    later = [large(saves.dcp_in_place(step)) for step in (20, 30)]
    for own in later:
        remote.commit(nodes, own)
    remote.check(save, *later)


def test_a_paused_job_goes_on_if_tender_is_killed(remote, proxy):
    (node, _), arrive = alarmed(remote, proxy, large(saves.dcp(10)))
    node.process.kill()
    arrive.set()
    wait_until(lambda: not psutil.pid_exists(node.pid) or not is_paused(node), "the job to go on")


def test_without_fuse_a_node_gets_all_unless_its_ranks_are_known_and_have_not_failed(remote):
    save, variables = zero(10, 4), without_fuse(remote)
    store(remote, save, "abcd")
    script = ["sh", "-c", 'exec "$@"', "sh", *PUPPET]
    for names, command in (("efgh", script), ("ijk", None)):
        nodes = remote.launch(names, "--again", variables=variables, command=command)
        assert all(save.is_in(node.out) for node in nodes)
        said = end(nodes)[0]
    assert "since FUSE does not work here" in said
    for names, is_whole in (("lmno", False), ("pqrs", True)):
        nodes = remote.launch(names, "--again", variables=variables)
        assert [save.is_in(node.out) for node in nodes] == [is_whole] * 4
        die(nodes)


def test_a_node_fetches_only_its_own_copy_of_a_path_that_all_save_to(remote, proxy):
    shares = [{"model.pt": torch_file({"step": 10}, 0)} for _ in range(3)]
    for n, share in enumerate(shares):
        share["optimizer.pt"] = torch_file({"optimizer": {"param_groups": []}}, n, MIB)
    store(remote, Save("step_10", shares), "abc")
    proxy.reset()
    nodes = remote.launch("def", "--again")
    assert all(
        jobs.holds(node.out / "step_10", own) for node, own in zip(nodes, shares, strict=True)
    )
    assert proxy.downloaded(is_pack) < 3.3 * MIB


def test_nodes_fetch_what_they_share_through_the_zone_and_the_rest_past_it(remote, proxy):
    save = zero(10, 4, 4 * MIB)
    save.shares[0].update({f"model-{n}.raw": noise(MIB, n) for n in range(2)})
    store(remote, save, "abcd")
    with served(remote.tender) as url:
        proxy.reset()
        nodes = remote.launch("efgh", "--again", variables={"TENDER_ZONE": url})
        for rank, node in enumerate(nodes):
            assert reads_its_own(node, save, rank)
            for name in ("model-0.raw", "model-1.raw"):
                assert (node.out / save.folder / name).read_bytes() == save.files[name]
        assert proxy.downloaded(is_pack) < 1.1 * sum(map(len, save.files.values()))
        assert counter(url, 'read_bytes_total{from="pool"}') < 6.1 * MIB


def test_a_node_reads_only_its_own_tables_to_save_and_still_shares_what_is_unchanged(remote, proxy):
    count, frozen = 12, [noise(MIB // 4, n) for n in range(12)]
    first, second = (saves.two_per_rank(step, count) for step in (10, 20))
    for save in (first, second):
        for rank, share in enumerate(save.shares):
            share[f"frozen_rank{rank}.dat"] = frozen[rank]
    nodes = remote.launch([f"node-{n}" for n in range(count)])
    remote.commit(nodes, first)
    proxy.reset()
    remote.commit(nodes, second)
    tables = proxy.answered(lambda request: request.method == "GET" and ".meta" in request.path)
    assert len(tables) < 10 * count
    assert proxy.uploaded() < count * MIB / 8


def train(cluster, names, script, steps, variables=None):
    """Each node is one rank. Returns what each printed."""
    nodes, port = [], free_port()
    for rank, name in enumerate(names):
        place = {"RANK": rank, "WORLD_SIZE": len(names), "LOCAL_RANK": 0, "MASTER_PORT": port}
        own = {key: str(value) for key, value in place.items()} | {"MASTER_ADDR": "127.0.0.1"}
        command = [sys.executable, TRAINERS / script, str(steps)]
        nodes.append(
            cluster.start(name, "--again", variables=own | (variables or {}), command=command)
        )
    printed = [node.process.stdout.read().splitlines() for node in nodes]
    end(nodes)
    return [
        dict(line.split("=") for line in lines if line.startswith("state_")) for lines in printed
    ]


@pytest.mark.parametrize(
    ("script", "has_fuse", "names"),
    [
        ("sharded_dcp.py", True, "cd"),
        ("sharded_dcp.py", True, "cde"),
        ("zero_loop.py", False, "cd"),
    ],
)
def test_a_real_sharded_job_resumes_with_its_optimizer_state(
    remote, proxy, script, has_fuse, names
):
    need_modules("torch", "deepspeed")
    before = train(remote, "ab", script, 2)
    [stored] = jobs.stored(remote.tender)
    proxy.reset()
    after = train(remote, names, script, 2, None if has_fuse else without_fuse(remote))
    assert after[0]["state_loaded"] == before[0]["state_saved"]
    if len(names) == 2:
        assert after[1]["state_loaded"] == before[1]["state_saved"]
        assert proxy.downloaded(is_pack) < 1.4 * stored["added_bytes"]
