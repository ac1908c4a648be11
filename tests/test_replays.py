"""Each framework's saves, stopped after every write: only whole ones are stored or resumed from."""

import contextlib
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from support import jobs
from support.jobs import RUN, read
from support.replays import REPLAYS, Script, files_at
from support.servers import wait_until

CLOCK = "clock"


def cases(names):
    return pytest.mark.parametrize("replay", [REPLAYS[name] for name in names], ids=names)


every_replay = cases(list(REPLAYS))
marked_replays = cases([name for name in REPLAYS if REPLAYS[name].has_marker])


@contextlib.contextmanager
def replaying(tender, replay):
    """A job with the probe in it, which reports the number of ranks."""
    with jobs.running(tender) as job:
        job.do(f"os.environ['WORLD_SIZE'] = '{replay.world}'", "import sitecustomize")
        yield job


def make(job, writes):
    job.do(*(write.statement for write in writes))


def completed(writes):
    return [write.completes for write in writes if write.completes]


class Pool:
    """The run's stored checkpoints, each fetched once."""

    def __init__(self, tender):
        self.tender = tender
        self.fetched = {}

    def versions(self):
        names = [row["name"] for row in self.tender.json("ls") if row["kind"] == "checkpoint"]
        names = [name for name in names if CLOCK not in name]
        versions = [version for name in names for version in jobs.stored(self.tender, name)]
        return [version for version in versions if CLOCK not in version["path"]]

    def files(self, version, path):
        """As they would be restored to its own path, or to a twin's."""
        if version["ref"] not in self.fetched:
            folder = jobs.fetch(self.tender, version["ref"])
            self.fetched[version["ref"]] = read(folder)
            shutil.rmtree(folder)
        files = self.fetched[version["ref"]]
        if list(files) == [Path(version["path"]).name]:
            return dict.fromkeys([path], *files.values())
        root = Path(path).parent if "*" in path else Path(path)
        return {str(root / name): content for name, content in files.items()}

    def compare(self, replay, checkpoints):
        """The paths that are stored and should not be, and those that should be and are not."""
        expected = [
            (whole.path, whole.step, replay.layout, replay.resumable, whole.files)
            for whole in checkpoints
        ]
        found = [
            (path, row["step"], row["layout"], row["resumable"], self.files(row, path))
            for row in self.versions()
            for path in [row["path"], *row["twins"]]
        ]
        extra = [row[:-1] for row in found if row not in expected]
        return extra, [row[:-1] for row in expected if row not in found]

    def wait_for(self, replay, checkpoints):
        def is_stored():
            extra, missing = self.compare(replay, checkpoints)
            assert not extra, f"stored, but not whole: {extra}; expected {missing}"
            return not missing

        wait_until(is_stored, f"{[whole.path for whole in checkpoints]} to be stored")


def faults_on_disk(replay, disk, checkpoints):
    """What would keep the framework from resuming from the newest of these checkpoints."""
    faults, explained = [], {}
    for whole in checkpoints:
        explained |= whole.files
    for whole in {whole.series: whole for whole in checkpoints}.values():
        if any(disk.get(name) != content for name, content in whole.files.items()):
            faults.append(f"{whole.path} is not as it was saved")
        if f"{whole.path.removesuffix('.ckpt')}-unfinished" in disk:
            faults.append(f"{whole.path} is marked as unfinished")
        explained |= whole.pointers
        faults += [f"{name} is missing" for name in whole.pointers if name not in disk]
    strays = [name for name, content in disk.items() if explained.get(name) != content]
    return faults + [f"{name} is left" for name in strays if not fnmatchcase(name, replay.harmless)]


def launch_again(tender):
    """Returns what the job finds."""
    tender(*jobs.run(), "false", status=1)
    return {name: data for name, data in read(tender.folder / "out").items() if CLOCK not in name}


def let_tender_look(job):
    """Saves are examined and stored in order, so once this one is, all before it have been."""
    job.write({f"{CLOCK}.pt": jobs.plain_checkpoint(1)})
    job.wait_until_said("(step 1)")


@every_replay
def test_whole_saves_are_stored_and_come_back_on_a_new_machine(tender, replay):
    pool, checkpoints = Pool(tender), []
    with replaying(tender, replay) as job:
        for writes in replay.saves():
            pool.wait_for(replay, checkpoints)
            is_ambiguous = not replay.has_marker and not checkpoints
            with job.unwatched() if is_ambiguous else contextlib.nullcontext():
                for write in writes:
                    make(job, [write])
            checkpoints += completed(writes)
        job.die()
    assert pool.compare(replay, checkpoints) == ([], [])
    assert len(pool.versions()) == 2, "twins are one version"
    jobs.lose_machine(tender)
    assert faults_on_disk(replay, launch_again(tender), checkpoints) == []


class Sweep:
    """Trainings side by side in one output folder, each of which stops after another write."""

    def __init__(self, tender, replay, save):
        self.tender, self.replay, self.pool = tender, replay, Pool(tender)
        self.earlier, self.stopped = {}, {}
        for cut in range(1, len(replay.saves()[save]) + 1):
            root = f"seed-{cut}/"
            saves = replay.saves(root)
            self.earlier[root] = saves[0] if save else []
            self.stopped[root] = saves[save][:cut]

    def make_earlier_saves(self, job):
        writes = [write for writes in self.earlier.values() for write in writes]
        with job.unwatched():
            make(job, writes)
        # A twin may be announced instead of stored, and each makes one line.
        wait_until(
            lambda: (
                job.said().count(f"stored {RUN}") + job.said().count("is the same as")
                >= len(completed(writes))
            ),
            "the first saves to be stored",
        )

    def make_stopped_saves(self, job):
        for writes in self.stopped.values():
            make(job, writes)

    def completed(self, root):
        return completed(self.earlier[root] + self.stopped[root])

    def checkpoints(self):
        return [whole for root in self.stopped for whole in self.completed(root)]

    def faults_on_launch(self):
        """By the write that was the last."""
        disk, faults = launch_again(self.tender), {}
        extra, missing = self.pool.compare(self.replay, self.checkpoints())
        for root, writes in self.stopped.items():
            found = [f"{row} is stored" for row in extra if row[0].startswith(root)]
            found += [f"{row} is not stored" for row in missing if row[0].startswith(root)]
            own = files_at(root.rstrip("/"), disk)
            if found := found + faults_on_disk(self.replay, own, self.completed(root)):
                faults[f"{root} after {writes[-1].what}"] = found
        return faults

    def check_launch(self):
        faults = self.faults_on_launch()
        assert not faults, "\n".join(f"{stop}: {found}" for stop, found in faults.items())


def watch_kill_and_resume(sweep):
    with replaying(sweep.tender, sweep.replay) as job:
        sweep.make_earlier_saves(job)
        sweep.make_stopped_saves(job)
        let_tender_look(job)
        sweep.pool.wait_for(sweep.replay, sweep.checkpoints())
        job.die()
    sweep.check_launch()
    jobs.lose_machine(sweep.tender)
    sweep.check_launch()


@marked_replays
def test_a_first_save_stopped_after_any_write_is_neither_stored_nor_left(tender, replay):
    watch_kill_and_resume(Sweep(tender, replay, save=0))


@every_replay
def test_a_later_save_stopped_after_any_write_gives_way_to_the_one_before(tender, replay):
    watch_kill_and_resume(Sweep(tender, replay, save=1))


@every_replay
def test_a_save_that_tender_never_saw_is_adopted_only_if_it_is_whole(tender, replay):
    sweep = Sweep(tender, replay, save=1)
    with replaying(tender, replay) as job:
        sweep.make_earlier_saves(job)
        with job.unwatched():
            sweep.make_stopped_saves(job)
            job.crash()
    sweep.check_launch()


def test_megatrons_tokenizer_is_stored_though_it_follows_the_tracker(tender):
    replay = REPLAYS["megatron_distributed"]
    first, _ = replay.saves()
    [whole] = completed(first)
    with replaying(tender, replay) as job:
        make(job, first)
        jobs.wait_for_step(tender, 100)
        job.write({"tokenizer.json": b"{}"}, f"{whole.path}/tokenizer")
        job.die()
    jobs.lose_machine(tender)
    tokenizer = {f"{whole.path}/tokenizer/tokenizer.json": b"{}"}
    assert launch_again(tender) == whole.files | tokenizer | whole.pointers


def test_ultralytics_resumes_from_before_its_optimizer_was_stripped(tender):
    replay = REPLAYS["ultralytics"]
    first, _ = replay.saves()
    stripping = Script()
    stripping.save("train/weights/last.pt", epoch=-1, model={}, ema=None, optimizer=None)
    with replaying(tender, replay) as job:
        make(job, first)
        Pool(tender).wait_for(replay, completed(first))
        make(job, stripping.writes)
        job.die()
    assert [version["resumable"] for version in jobs.stored(tender)] == [True, False]
    assert faults_on_disk(replay, launch_again(tender), completed(first)) == []
