"""Nodes that save to one path again and again: each version is the shares of a single save."""

import signal
import time

import pytest
from support import cluster as saves
from support import jobs
from support.cluster import die, end
from support.servers import wait_until

IN_PLACE = pytest.mark.parametrize("layout", [saves.dcp_in_place, saves.per_rank_in_place])


def without_a_step(seed):
    """Only their times tell the files of one such save from another's."""
    state = {"optimizer": {"param_groups": []}}
    shares = [{f"ckpt_rank{rank}.pt": jobs.torch_file(state, f"{seed} {rank}")} for rank in (0, 1)]
    return saves.Save(".", shares)


@IN_PLACE
def test_each_save_to_one_path_is_a_version_until_a_node_dies_in_one(cluster, layout):
    nodes = cluster.launch("ab")
    cluster.commit(nodes, layout(1))
    cluster.commit(nodes, layout(2))
    layout(3).write(nodes, 0)
    die(nodes)
    assert all(layout(2).is_in(node.out) for node in cluster.launch("ab"))
    cluster.check(layout(1), layout(2))


@IN_PLACE
def test_a_node_that_missed_a_save_to_one_path_joins_the_next(cluster, layout):
    nodes = cluster.launch("ab")
    with nodes[1].unwatched():
        layout(1).write(nodes)
        cluster.wait_for_note("shares/0-*")
        layout(2).write(nodes)
    end(nodes)
    cluster.check(layout(2))


@IN_PLACE
def test_a_node_that_saw_only_the_second_save_is_not_joined_with_the_first(cluster, layout):
    nodes = cluster.launch("ab")
    with nodes[1].unwatched():
        layout(1).write(nodes)
        cluster.wait_for_note("shares/0-*")
        # Node 0 dies before its part of the second.
        layout(2).write(nodes, 1)
    die(nodes)
    cluster.check()


@IN_PLACE
def test_a_second_save_is_not_joined_with_a_paused_nodes_first(cluster, layout):
    nodes = cluster.launch("ab")
    with nodes[0].unwatched():
        layout(1).write(nodes)
        cluster.wait_for_note("shares/1-*")
        with nodes[1].unwatched():
            layout(2).write(nodes)
            nodes[0].process.send_signal(signal.SIGCONT)
            # Node 0 has judged its share by the time that it commits a later file.
            nodes[0].write({"ema.pt": saves.state(2, "ema")})
            wait_until(lambda: "stored" in nodes[0].said(), "a commit")
    end(nodes, None)
    versions = [files for files in cluster.versions() if "ema.pt" not in files]
    assert [files == layout(2).files for files in versions] in ([], [True])


def test_a_node_that_wakes_in_a_save_does_not_send_files_of_two(cluster):
    first, second, third = (saves.two_per_rank(step, folder="checkpoint-0") for step in (1, 2, 3))
    nodes = cluster.launch("ab")
    cluster.commit(nodes, first)
    with nodes[1].unwatched():
        second.write(nodes)
        del third.shares[1]["optimizer_rank1.pt"]
        third.write(nodes, 1)
        time.sleep(jobs.AWAY_SECONDS)
    die(nodes)
    cluster.check(first)


@IN_PLACE
def test_a_save_is_not_dated_by_the_file_that_it_is_emptying(cluster, layout):
    nodes = cluster.launch("ab")
    cluster.commit(nodes, layout(1))
    time.sleep(jobs.LOOK_SECONDS)
    with nodes[1].unwatched():
        nodes[1].begin_emptying(layout(1).shares[1], layout(1).folder)
    time.sleep(jobs.LOOK_SECONDS)
    layout(2).write(nodes)
    end(nodes)
    cluster.check(layout(1), layout(2))


def test_a_save_is_not_dated_by_a_missed_one_that_it_is_emptying(cluster):
    first, second, third = map(without_a_step, (1, 2, 3))
    nodes = cluster.launch("ab")
    cluster.commit(nodes, first)
    with nodes[1].unwatched():
        second.write(nodes)
        nodes[1].begin_emptying(second.shares[1])
        time.sleep(jobs.AWAY_SECONDS)
    time.sleep(jobs.AWAY_SECONDS)
    third.write(nodes, 1)
    end(nodes, None)
    cluster.check(first)


@pytest.mark.parametrize("layout", [saves.dcp_in_place, saves.dcp])
def test_a_node_that_dies_before_it_fills_a_file_leaves_the_save_before(cluster, layout):
    first, second = map(layout, (1, 2))
    first.shares[1]["sampler.state"] = b"at 1"
    nodes = cluster.launch("ab")
    cluster.commit(nodes, first)
    second.write(nodes)
    nodes[1].do(f"sampler = open('{second.folder}/sampler.state', 'w')")
    time.sleep(jobs.PATIENCE_SECONDS)
    nodes[1].do("sampler.close()")
    time.sleep(jobs.LOOK_SECONDS)
    die(nodes)
    cluster.check(first)


def test_a_file_that_a_node_leaves_empty_is_stored_so_while_the_job_goes_on(cluster):
    first, second = map(saves.dcp_in_place, (1, 2))
    first.shares[1]["sampler.state"], second.shares[1]["sampler.state"] = b"at 1", b""
    nodes = cluster.launch("ab")
    cluster.commit(nodes, first)
    cluster.commit(nodes, second)
    die(nodes)
    cluster.check(first, second)


@pytest.mark.parametrize("earlier", [[], [saves.dcp_in_place(0)]], ids=["first", "later"])
def test_a_saves_last_file_that_is_seen_beside_the_next_save_is_not_part_of_it(cluster, earlier):
    first, second = map(saves.dcp_in_place, (1, 2))
    nodes, shard = cluster.launch("ab"), "__0_0.distcp"
    for save in earlier:
        cluster.commit(nodes, save)
        wait_until(lambda: not cluster.notes("shares/*"), "its shares to be withdrawn")
    first.write(nodes, 1)
    nodes[0].write({shard: first.files[shard]}, first.folder)
    cluster.wait_for_note("shares/0-*")
    cluster.wait_for_note("shares/1-*")
    with nodes[0].unwatched():
        nodes[0].write({".metadata": first.files[".metadata"]}, first.folder)
        second.write(nodes, 1)
        nodes[0].write({shard: second.files[shard]}, second.folder)
    time.sleep(jobs.LOOK_SECONDS)
    nodes[0].write({".metadata": second.files[".metadata"]}, second.folder)
    end(nodes)
    cluster.check(*earlier, second)
