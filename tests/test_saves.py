"""What a job writes in one burst is stored, pruned and restored as one, whatever it is called."""

import json
import signal
import time

import pytest
from support import jobs
from support.jobs import (
    RUN,
    fetch,
    on_a_new_machine,
    plain_checkpoint,
    running,
    safetensors_file,
    stored,
    stored_steps,
    torch_file,
    trainer_checkpoint,
)
from support.replays import OPTIMIZER, TRACKER, Script, save_megatron_shards, save_shards
from support.servers import wait_until
from support.shapes import (
    SHAPES,
    TRAINING_SECONDS,
    assert_resumes_from,
    below,
    files_side_by_side,
    pickles,
    put,
    save_each,
)
from support.trees import noise, write


@pytest.mark.parametrize("shape", SHAPES)
def test_a_save_that_was_cut_short_gives_way_to_the_whole_one_before(tender, shape):
    third = list(shape(3).items())
    torn = dict(third[: len(third) // 2])
    with running(tender, "--keep", "last=1") as job:
        save_each(job, [shape(1), shape(2), torn])
        job.process.send_signal(signal.SIGTERM)
        job.wait_until_gone()
        job.end(None)
    tender(*jobs.run(), "false", status=1)
    assert_resumes_from(jobs.read(tender.folder / "out"), shape(2), torn)
    assert_resumes_from(on_a_new_machine(tender)[0], shape(2), torn)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_save_outlives_a_power_cut_that_comes_before_any_snapshot(tender, shape):
    with running(tender) as job:
        save_each(job, [shape(1), shape(2)])
        time.sleep(TRAINING_SECONDS)
        job.crash()
    assert_resumes_from(on_a_new_machine(tender)[0], shape(2), {})


def test_a_pickle_that_a_kill_tore_is_not_resumed_from(tender):
    def save(step):
        return below(f"step_{step}", files_side_by_side(step) | pickles(step))

    torn = save(3)
    torn["step_3/buffer.pkl"] = torn["step_3/buffer.pkl"][:7000]
    with running(tender) as job:
        save_each(job, [save(1), save(2)])
        put(job, torn)
        job.die()
    assert on_a_new_machine(tender)[0] == save(2)


def test_a_torn_file_in_the_output_does_not_replace_the_whole_one(tender):
    whole = {"state.pkl": pickles(1)["agent.pkl"]}
    with running(tender) as job:
        save_each(job, [whole])
        put(job, {"state.pkl": pickles(2)["agent.pkl"][:7000]})
        job.die()
    assert on_a_new_machine(tender)[0] == whole


@pytest.mark.parametrize("name", ["state.msgpack", "net/{}.params"])
def test_a_file_in_an_unknown_format_that_a_power_cut_tore_is_not_adopted(tender, name):
    first, second, third = ({name.format(step): noise(6000, step)} for step in (1, 2, 3))
    with running(tender) as job:
        save_each(job, [first, second])
        wait_until(lambda: len(stored(tender, f"{RUN}/output")) == 2, "two saves")
        with job.unwatched():
            put(job, {path: data[:3000] for path, data in third.items()})
            job.crash()
    tender(*jobs.run(), "false", status=1)
    assert jobs.read(tender.folder / "out") == first | second


def test_a_copy_that_only_some_saves_have_is_not_waited_for(tender):
    saves = [{"latest.pt": plain_checkpoint(step)} for step in (1, 2, 3)]
    saves[1]["epoch_2.pt"] = torch_file({"step": 2, "optimizer": OPTIMIZER}, "copy")
    with running(tender) as job:
        save_each(job, saves)
        jobs.wait_for_step(tender, 3)
        job.crash()
    assert on_a_new_machine(tender)[0] == saves[1] | saves[2]


def test_quick_saves_over_one_folder_are_never_mixed(tender):
    saves = [files_side_by_side(step) for step in range(1, 13)]
    with running(tender) as job:
        for files in saves:
            job.write({"model.pt": files["model.pt"]}, "last.ckpt")
            time.sleep(0.35)
            job.write({"optimizer.pt": files["optimizer.pt"]}, "last.ckpt")
        job.end()
    versions = [jobs.read(fetch(tender, version["ref"])) for version in stored(tender)]
    assert versions[-1] == saves[-1]
    assert all(files in saves for files in versions)


@pytest.mark.parametrize(
    "path",
    [
        "2026-05-04/09-30-00/{}/checkpoint.pt",
        "trial_{}/ckpt.pt",
        "model_{}.pt",
        "checkpoint_{}.pt",
        "epochs_{}0/model.pt",
    ],
)
def test_things_that_differ_by_a_number_alone_supersede_nothing(tender, path):
    value = {"epoch": 5, "optimizer": OPTIMIZER}
    saves = [{path.format(number): torch_file(value, number)} for number in range(3)]
    with running(tender, "--keep", "last=1") as job:
        save_each(job, saves)
        job.die()
    assert on_a_new_machine(tender, "--keep", "last=1")[0] == saves[0] | saves[1] | saves[2]


def test_folds_that_are_named_like_checkpoints_are_all_kept(tender):
    saves = [
        {
            f"checkpoint_{fold}.pt": torch_file(
                {"epoch": epoch, "optimizer": OPTIMIZER}, f"{fold} {epoch}"
            )
        }
        for fold in range(2)
        for epoch in (1, 2)
    ]
    with running(tender, "--keep", "last=1") as job:
        save_each(job, saves)
        job.die()
    assert on_a_new_machine(tender, "--keep", "last=1")[0] == saves[1] | saves[3]


def test_a_step_that_starts_again_with_each_epoch_does_not_stop_a_rule(tender):
    value = {"iteration": 391, "optimizer": OPTIMIZER}
    saves = [{f"checkpoint_{n}.pt": torch_file({"epoch": n, **value}, n)} for n in (1, 2)]
    with running(tender, "--keep", "last=1") as job:
        save_each(job, saves)
        job.die()
    assert len(stored(tender)) == 1


def test_launches_in_folders_with_other_words_are_not_pruned_for_each_other(tender):
    saves = {
        f"{folder}/ckpt.pt": plain_checkpoint(step)
        for folder, step in {"cnn_20260301": 1, "vit_20260302": 2}.items()
    }
    for path, data in saves.items():
        with running(tender, "--keep", "last=1") as job:
            save_each(job, [{path: data}])
            job.die()
    assert on_a_new_machine(tender, "--keep", "last=1")[0] == saves


def test_a_save_does_not_wait_for_what_an_evaluation_puts_out(tender):
    with running(tender) as job:
        for step in (1, 2):
            dump = {"val_embeddings.pt": torch_file({"rows": None}, f"rows {step}")}
            save_each(job, [{"ckpt.pt": plain_checkpoint(step)}, dump])
        save_each(job, [{"ckpt.pt": plain_checkpoint(3)}])
        job.die()
    assert on_a_new_machine(tender)[0]["ckpt.pt"] == plain_checkpoint(3)


def test_a_rule_that_lacks_evidence_names_the_layout_that_settles_it(tender):
    def attempt(name):
        with running(tender, "--keep", "last=1", name=name, out=name) as job:
            save_each(job, [{f"net_{n}.pt": torch_file({"model": {}}, n)} for n in range(1, 4)])
            return job.end()

    assert attempt("unsure").count('[[layout]] pattern = "net_{step}.pt"') == 1
    assert len(stored(tender, "unsure")) == 3
    write(tender.folder, {"tender.toml": '[[layout]]\npattern = "net_{step}.pt"\n'})
    assert "[[layout]]" not in attempt("sure")
    assert stored_steps(tender, "sure") == [3]


@pytest.mark.parametrize(
    "pointer", [{"ckpt_best.pth": "ckpt_10.pth"}, {"info.json": b'{"best": "out/ckpt_10.pth"}'}]
)
def test_what_a_pointer_leads_to_is_kept_and_restored(tender, pointer):
    saves = [{f"ckpt_{step}.pth": plain_checkpoint(step)} for step in (10, 20, 30)]
    saves[0] |= pointer
    with running(tender, "--keep", "last=1") as job:
        save_each(job, saves)
        job.die()
    assert stored_steps(tender) == [10, 30]
    assert on_a_new_machine(tender, "--keep", "last=1")[0] == saves[0] | saves[2]


def test_steps_that_go_backwards_do_not_prune_the_progress_before(tender):
    for steps in ([80_000, 90_000], [1, 2, 3]):
        with running(tender, "--keep", "last=2") as job:
            job.do("[path.read_bytes() for path in pathlib.Path().iterdir()]")
            for step in steps:
                job.write({f"ckpt_{step}.pt": plain_checkpoint(step)})
                jobs.wait_for_step(tender, step)
            said = job.die()
    assert "went back from step 90000 to step 1" in said
    assert 90_000 in stored_steps(tender)


def test_a_machine_that_an_earlier_attempt_left_gets_the_whole_of_the_newest_save(tender):
    def files(step):
        return {
            "model.pt": plain_checkpoint(step),
            "meta.json": b"%d" % step,
            "loss.csv": b"1\n" * step,
        }

    out, left = tender.folder / "out", tender.folder / "left"
    for step in (1, 2):
        with running(tender) as job:
            job.do("[path.read_bytes() for path in pathlib.Path().iterdir()]")
            save_each(job, [files(step)])
            job.die()
        if step == 1:
            out.rename(left)
    jobs.lose_machine(tender)
    left.rename(out)
    tender(*jobs.run(), "false", status=1)
    assert jobs.read(out) == files(2)
    assert on_a_new_machine(tender)[0] == files(2)


@pytest.mark.parametrize(
    "folders",
    [
        ["v0-20260504-093000", "v1-20260505-071500"],
        ["version_0", "version_1"],
        ["Mar31_10-00-00_node1", "Apr01_09-00-00_gpu7"],
        ["ab3kx9zq", "q7w2mmtp"],
    ],
)
def test_a_new_folder_for_each_launch_continues_the_run(tender, folders):
    for folder, steps in zip(folders, [(10, 20), (30, 40)], strict=True):
        with running(tender) as job:
            job.do("[path.read_bytes() for path in pathlib.Path().glob('*/*/*')]")
            for step in steps:
                job.write(trainer_checkpoint(step), f"{folder}/checkpoint-{step}")
            job.process.send_signal(signal.SIGTERM)
            job.wait_until_gone()
            said = job.end(None)
        assert f"last durable step is {steps[-1]}" in said
        assert jobs.holds(fetch(tender, RUN), trainer_checkpoint(steps[-1]))
        assert tender("status", RUN).stdout.splitlines()[1].split()[-2:] == [str(steps[-1]), "-"]
        jobs.lose_machine(tender)


def test_an_unrelated_job_cannot_take_the_name_of_one_that_is_alive(tender):
    other = [*jobs.run("--keep", "last=1", out="elsewhere"), "false"]
    with running(tender) as job:
        for step in (10, 20):
            job.save(step)
        jobs.wait_for_step(tender, 20)
        assert "still running as another job" in tender(*other, status=jobs.NOT_STARTED).stderr
        assert stored_steps(tender) == [10, 20]
        job.crash()
    assert "resuming from" in tender(*other, status=1).stderr


def test_models_that_the_trainer_exports_as_checkpoints_are_stored(tender):
    def export(step):
        names = ("config.json", "model.safetensors", "training_args.bin")
        return below(f"checkpoint-{step}", {name: trainer_checkpoint(step)[name] for name in names})

    with running(tender) as job:
        save_each(job, [export(10), export(20)])
        job.die()
    assert "moved" not in tender(*jobs.run(), "false", status=1).stderr
    assert_resumes_from(on_a_new_machine(tender)[0], export(20), {})


def test_a_layout_that_calls_every_finished_save_torn_is_overruled(tender):
    def save(step):
        files = trainer_checkpoint(step)
        del files["trainer_state.json"]
        return below(f"checkpoint-{step}", files)

    with running(tender) as job:
        save_each(job, [save(step) for step in (10, 20, 30)])
        jobs.wait_for_step(tender, 30)
        job.die()
    assert_resumes_from(on_a_new_machine(tender)[0], save(30), {})


def test_a_sharded_trainer_save_waits_for_its_state(tender):
    script = Script("checkpoint-10/")
    for folder in ("pytorch_model_fsdp_0", "optimizer_0"):
        save_shards(script, folder)
    closing = list(trainer_checkpoint(10).items())[-3:]
    with running(tender) as job:
        put(job, script.disk)
        time.sleep(TRAINING_SECONDS)
        assert stored(tender) == []
        job.write(dict(closing), "checkpoint-10")
        job.die()
    [version] = stored(tender)
    assert "trainer_state.json" in tender("files", version["ref"]).stdout


def test_megatron_bridges_train_state_is_part_of_the_save(tender):
    def save(step):
        script = Script(step=step)
        save_megatron_shards(script, f"iter_{step:07}")
        script.save(f"iter_{step:07}/train_state.pt", step=step)
        script.copy(f"iter_{step:07}/train_state.pt", "latest_train_state.pt")
        return script.disk | {TRACKER: b"%d" % step}

    with running(tender) as job:
        save_each(job, [save(100), save(200)])
        job.die()
    assert [row["name"] for row in tender.json("ls") if row["kind"] == "checkpoint"] == [RUN]
    assert on_a_new_machine(tender)[0] == save(200)


def test_rays_list_of_checkpoints_comes_back_with_the_newest(tender):
    def save(step):
        folder = f"checkpoint_2026-05-04_09-30-{step:02}.000000"
        listed = {"checkpoint_results": [{"checkpoint_dir_name": folder}]}
        return {
            f"{folder}/state.pt": torch_file({"optimizer": OPTIMIZER}, step),
            "checkpoint_manager_snapshot.json": json.dumps(listed).encode(),
        }

    with running(tender) as job:
        save_each(job, [save(10), save(20)])
        wait_until(lambda: len(stored(tender)) == 2, "the second save")
        job.crash()
    assert_resumes_from(on_a_new_machine(tender)[0], save(20), {})


def test_restored_files_keep_their_order_by_ctime(tender):
    saves = [{f"lora/style_{step:09}.safetensors": safetensors_file(step)} for step in range(8)]
    with running(tender) as job:
        for step, files in enumerate(saves):
            put(job, files | {"lora/optimizer.pt": torch_file(OPTIMIZER, step)})
            time.sleep(0.3)
        time.sleep(TRAINING_SECONDS)
        job.die()
    on_a_new_machine(tender)
    files = sorted((tender.folder / "out/lora").glob("*.safetensors"))
    assert files[-1].name == "style_000000007.safetensors"
    for clock in ("st_ctime_ns", "st_mtime_ns"):
        times = [getattr(file.stat(), clock) for file in files]
        assert times == sorted(set(times)), clock
