"""On nodes with disks of their own, a resume has one whole save, whatever files it is made of."""

import json
import time

import pytest
from support import cluster as saves
from support import jobs
from support.cluster import die, end
from support.damage import pack_of
from support.jobs import RUN, torch_file
from support.pools import apply_settings, put
from support.trees import noise

# Far enough apart for time to tell one save from the next.
PAUSE_SECONDS = 1.5


def progress(step, node):
    return {"state.json": json.dumps({"step": step, "node": node}).encode()}


def save(nodes, step, is_state_first=False, cut_after=None, pause=PAUSE_SECONDS):
    """Node 0 writes the checkpoint, and every node a loose file."""
    writes = [(nodes[0], {"ckpt.pt": saves.state(step, 0)})]
    writes += [(node, progress(step, index)) for index, node in enumerate(nodes)]
    for node, files in (writes[::-1] if is_state_first else writes)[:cut_after]:
        node.write(files)
    time.sleep(pause)


def assert_at(nodes, step):
    for index, node in enumerate(nodes):
        assert jobs.read(node.out) == {"ckpt.pt": saves.state(step, 0)} | progress(step, index)


@pytest.mark.parametrize("machines", ["ab", "cd"])
@pytest.mark.parametrize("is_state_first", [False, True])
def test_loose_files_go_back_with_a_save_that_was_cut_short(cluster, is_state_first, machines):
    nodes = cluster.launch("ab")
    for step in (10, 20):
        save(nodes, step, is_state_first)
        jobs.wait_for_step(cluster.tender, step)
    writes = [(nodes[1], progress(30, 1)), (nodes[0], progress(30, 0))]
    if not is_state_first:
        writes[0] = (nodes[0], {"ckpt.pt": saves.state(30, 0)})
    for node, files in writes:
        node.write(files)
    die(nodes)
    nodes = cluster.launch(machines)
    assert_at(nodes, 20)
    end(nodes)


def test_loose_files_outlive_their_machines_and_go_with_their_checkpoints(cluster, tender):
    apply_settings(tender, 'trash.keep_pruned = "0"')
    nodes = cluster.launch("ab", "--keep", "last=1")
    for step in (10, 20):
        save(nodes, step)
        jobs.wait_for_step(tender, step, f"{RUN}/other-nodes")
    for node in nodes:
        node.kill()
    nodes = cluster.launch("cd", "--keep", "last=1")
    assert_at(nodes, 20)
    end(nodes)
    tender("tidy", "--apply")
    assert set(jobs.stored_steps(tender, f"{RUN}/other-nodes")) == {20}
    tender("verify", "--deep")


def test_a_loose_file_that_comes_only_once_holds_up_no_checkpoint(cluster):
    nodes = cluster.launch("ab")
    save(nodes, 10)
    save(nodes, 20, cut_after=1)
    jobs.wait_for_step(cluster.tender, 20)
    end(nodes)


def test_files_with_no_step_are_resumed_from_one_save(cluster):
    def files(step):
        optimizer = torch_file({"param_groups": []}, f"optimizer {step}")
        return {"model.pt": torch_file({}, step), "optimizer.pt": optimizer}

    nodes = cluster.launch("ab")
    for step in (10, 20):
        nodes[0].write(files(step))
        time.sleep(PAUSE_SECONDS)
    for machines in ("cd", "ef"):
        nodes[0].write({"model.pt": files(machines)["model.pt"]})
        die(nodes)
        nodes = cluster.launch(machines)
        assert all(jobs.read(node.out) == files(20) for node in nodes)
    end(nodes)


def test_a_numbered_file_that_is_written_once_stays_and_a_lost_ranks_shard_goes(cluster):
    once = {"vocab_32k.json": b"{}"}
    first, second = (saves.dcp(step, 3, "ckpt") for step in (1, 2))
    first.shares[0] = once | first.shares[0]
    nodes = cluster.launch("abc")
    cluster.commit(nodes, first)
    time.sleep(1)
    second.write(nodes)
    end(nodes)
    nodes, third = cluster.launch("de", "--again"), saves.dcp_in_place(3)
    third.write(nodes)
    end(nodes)
    for later in (second, third):
        later.shares[0] |= once
    cluster.check(first, second, third)


def test_the_first_save_of_a_relaunch_needs_all_that_the_last_had(cluster):
    nodes = cluster.launch("ab")
    save(nodes, 10)
    jobs.wait_for_step(cluster.tender, 10, f"{RUN}/other-nodes")
    die(nodes)
    nodes = cluster.launch("cd")
    save(nodes, 20, cut_after=1, pause=0)
    die(nodes)
    nodes = cluster.launch("ef")
    assert_at(nodes, 10)
    end(nodes)


def test_a_checkpoint_and_its_loose_files_are_stored_in_one_step(cluster):
    nodes = cluster.launch("ab")
    save(nodes, 10)
    save(nodes, 20, pause=0)
    nodes[0].wait_until_said("(step 20)")
    for node in nodes:
        node.kill()
    nodes = cluster.launch("cd")
    assert_at(nodes, 20)
    end(nodes)


def test_loose_files_are_not_committed_with_a_pack_that_has_gone(cluster, tender, pool):
    """The pack is lost after a node has sent the file, and before the checkpoint comes."""
    table = {"table.bin": noise(3 << 20)}
    put(tender, "data", table)
    nodes = cluster.launch("ab", "--output-every", "0")
    nodes[1].do(f"shutil.copy({str(jobs.fetch(tender, 'data') / 'table.bin')!r}, '.')")
    cluster.wait_for_note("shares/*")
    pack_of(pool, table["table.bin"]).unlink()
    save(nodes, 20, cut_after=1)
    nodes[0].wait_until_said("ckpt.pt is stored, and will not be resumed from")
    assert jobs.read(jobs.fetch(tender, f"{RUN}@step=20")) == {"ckpt.pt": saves.state(20, 0)}
    assert not jobs.stored(tender, f"{RUN}/other-nodes")
    die(nodes)


def test_what_the_job_removed_or_the_user_edited_stays_so(cluster):
    nodes = cluster.launch("ab")
    nodes[0].write({"ckpt.pt": saves.state(10, 0), "STOP": b"1", "config.yaml": b"lr: 1"})
    jobs.wait_for_step(cluster.tender, 10, f"{RUN}/other-nodes")
    nodes[0].do("os.remove('STOP')")
    die(nodes)
    (nodes[0].out / "config.yaml").write_text("lr: 0.1")
    nodes = cluster.launch("ab")
    assert jobs.read(nodes[0].out) == {"ckpt.pt": saves.state(10, 0), "config.yaml": b"lr: 0.1"}
    end(nodes)


def test_the_best_few_that_a_job_keeps_by_score_outlive_their_machines(cluster):
    def attempt(machines, *epochs):
        """Each epoch is a step, its loss if that is among the best two, and what it displaces."""
        nodes = cluster.launch(machines)
        found = set(jobs.read(nodes[0].out))
        nodes[0].do("[path.read_bytes() for path in pathlib.Path().glob('*.pt')]")
        for step, loss, displaced in epochs:
            if loss:
                nodes[0].write({f"epoch{step}-loss{loss}.pt": saves.state(step, 1)})
                jobs.wait_for_step(cluster.tender, step)
            nodes[0].do(f"[path.unlink() for path in pathlib.Path().glob('epoch{displaced}-*')]")
            nodes[0].write({"last.pt": saves.state(step, 0)})
            jobs.wait_for_step(cluster.tender, step, f"{RUN}/last")
        die(nodes)
        return found

    attempt("ab", (1, 0.9, 0), (2, 0.1, 0), (3, 0.6, 1), (4, 0.5, 3))
    expected = {"epoch2-loss0.1.pt", "epoch4-loss0.5.pt", "last.pt"}
    assert attempt("cd", (5, None, 0), (6, None, 0)) == expected
    assert attempt("ef") == expected
    assert (cluster.tender.folder / "e/out/last.pt").read_bytes() == saves.state(6, 0)


@pytest.mark.parametrize(
    "pointing",
    [
        "os.symlink('ckpt_10.pt', 'best.pt')",
        "pathlib.Path('state.json').write_text('{\"best_checkpoint\": \"ckpt_10.pt\"}')",
    ],
    ids=["link", "text"],
)
def test_the_checkpoint_that_a_job_calls_its_best_outlives_its_machine(cluster, pointing):
    nodes = cluster.launch("ab")
    for step in (10, 20, 30):
        cluster.commit(nodes, saves.rank_0_file(step))
        nodes[0].do(pointing if step == 10 else "pass")
        nodes[0].do(f"pathlib.Path('latest.txt').write_text('ckpt_{step}.pt')")
        time.sleep(PAUSE_SECONDS)
    die(nodes)
    nodes = cluster.launch("cd")
    assert {path.name for path in nodes[0].out.glob("ckpt_*")} == {"ckpt_10.pt", "ckpt_30.pt"}
    assert len({"best.pt", "state.json"} & set(jobs.read(nodes[0].out))) == 1
    end(nodes)
