"""Tender's probe: times a job's waits on data, saves and restores, and tells when it trains.

`tender run` puts this file first on PYTHONPATH. It starts no thread, loads no native code,
imports no framework, and lets no fault of its own reach the job. It runs in Python 3.8 and later.
"""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

DATA, CHECKPOINT, RESTORE = "data", "checkpoint", "restore"
# A load counts as a restore only if it reads from the output folder.
LOAD = "load"
# A loader's worker making a batch, and the part of the wait for data that is not decoding.
FETCH, STORAGE = "fetch", "storage"
# An optimizer step shows that the save before it has ended.
OPTIMIZERS = "torch.optim.optimizer"

# For each module, the functions in it that make the job wait.
HOOKS: dict[str, dict[str, str]] = {
    OPTIMIZERS: {},
    "torch": {"save": CHECKPOINT, "load": LOAD},
    "torch.utils.data.dataloader": {
        "DataLoader.__iter__": DATA,
        "_BaseDataLoaderIter.__next__": DATA,
    },
    "torch.utils.data._utils.fetch": {
        "_MapDatasetFetcher.fetch": FETCH,
        "_IterableDatasetFetcher.fetch": FETCH,
    },
    "safetensors.torch": {"save_file": CHECKPOINT, "save_model": CHECKPOINT, "load_file": LOAD},
    "transformers.trainer": {
        "Trainer._save_checkpoint": CHECKPOINT,
        "Trainer.save_model": CHECKPOINT,
        "Trainer._load_from_checkpoint": RESTORE,
        "Trainer._load_optimizer_and_scheduler": RESTORE,
        "Trainer._load_rng_state": RESTORE,
        "Trainer._load_best_model": RESTORE,
    },
    "transformers.modeling_utils": {"PreTrainedModel.save_pretrained": CHECKPOINT},
    "accelerate.accelerator": {
        "Accelerator.save_state": CHECKPOINT,
        "Accelerator.load_state": RESTORE,
    },
    "peft.peft_model": {"PeftModel.save_pretrained": CHECKPOINT},
    "peft.utils.save_and_load": {"load_peft_weights": LOAD},
    "lightning.fabric.plugins.io.torch_io": {"TorchCheckpointIO.load_checkpoint": LOAD},
    "lightning_fabric.plugins.io.torch_io": {"TorchCheckpointIO.load_checkpoint": LOAD},
    "lightning.pytorch.trainer.trainer": {"Trainer.save_checkpoint": CHECKPOINT},
    "pytorch_lightning.trainer.trainer": {"Trainer.save_checkpoint": CHECKPOINT},
    "torch.distributed.checkpoint.state_dict_saver": {"save": CHECKPOINT, "async_save": CHECKPOINT},
    "torch.distributed.checkpoint.state_dict_loader": {"load": RESTORE},
    "orbax.checkpoint.checkpoint_manager": {
        "CheckpointManager.save": CHECKPOINT,
        "CheckpointManager.wait_until_finished": CHECKPOINT,
        "CheckpointManager.restore": RESTORE,
    },
    "orbax.checkpoint._src.checkpointers.checkpointer": {
        "Checkpointer.save": CHECKPOINT,
        "Checkpointer.restore": LOAD,
    },
    "orbax.checkpoint._src.checkpointers.async_checkpointer": {
        "AsyncCheckpointer.save": CHECKPOINT,
        "AsyncCheckpointer.wait_until_finished": CHECKPOINT,
    },
}
READING_BYTES = 256
# Set only under a shell: `any`, or the id of the process that reports for those below it.
REPORTER = "TENDER_PROBE_REPORTER"
# The keywords by which those functions are told where to save.
DESTINATIONS = ("f", "filename", "filepath", "save_directory", "output_dir", "checkpoint_id")
OUTSIDE_MAX = 16
# A step is reported at most this often, in seconds.
STEP_EVERY = 0.2
# A shorter wait, in seconds, is not worth asking the kernel or the workers about.
SHORT = 0.0001


class Stopwatch:
    """Finds the time that a thread was blocked: neither computing nor queued for a core."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        self.clock = time.thread_time
        self.start = self.computed = 0.0
        self.schedule = b""

    def read_schedule(self) -> bytes:
        try:
            if self.descriptor is None:
                self.descriptor = -1
                self.descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
            return os.pread(self.descriptor, 64, 0) if self.descriptor >= 0 else b""
        except OSError:
            return b""

    def begin(self) -> float:
        self.schedule = self.read_schedule()
        self.computed = self.clock()
        self.start = time.monotonic()
        return self.start

    def blocked(self, end: float) -> float:
        seconds = end - self.start
        if seconds > SHORT:
            seconds -= self.clock() - self.computed
        if seconds <= SHORT:
            return 0.0
        before, after = self.schedule.split(), self.read_schedule().split()
        queued = (int(after[1]) - int(before[1])) / 1e9 if len(before) == len(after) == 3 else 0
        return max(seconds - queued, 0.0)


class Workers:
    """What each of a loader's workers tells the job: how long it was blocked in all, and last."""

    def __init__(self, spool: str) -> None:
        self.folder = os.path.join(spool, "workers")
        self.own = 0.0
        self.seen: dict[int, float] = {}
        self.credit = 0.0

    def tell(self, blocked: float) -> None:
        self.own += blocked
        overwrite(os.path.join(self.folder, str(os.getpid())), f"{self.own} {blocked}")

    def ask(self, worker: int) -> tuple[float, float]:
        try:
            with open(os.path.join(self.folder, str(worker)), "rb", buffering=0) as file:
                total, last = map(float, file.read(READING_BYTES).split())
        except (OSError, ValueError):
            return 0.0, 0.0
        return total, last

    def blame(self, workers: list[int], waited: float) -> float:
        """The part of a wait that instant reads would have saved.

        Workers read side by side, so each second that one is blocked delays the job by a share of
        one. Reads that prefetch has hidden leave no more credit than one batch's.
        """
        if workers[0] not in self.seen:
            self.forget_ended()
            self.credit = float("inf")
        longest = 0.0
        for worker in workers:
            total, last = self.ask(worker)
            self.credit += max(total - self.seen.get(worker, 0.0), 0.0) / len(workers)
            self.seen[worker], longest = total, max(longest, last)
        self.credit = min(self.credit, longest)
        blamed = min(self.credit, waited)
        self.credit -= blamed
        return blamed

    def forget_ended(self) -> None:
        for worker in list(self.seen):
            try:
                os.kill(worker, 0)
            except OSError:
                del self.seen[worker]
                try:
                    os.unlink(os.path.join(self.folder, str(worker)))
                except OSError:
                    pass


def overwrite(path: str, text: str) -> None:
    """In one write, so that a kill leaves it whole."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, text.ljust(READING_BYTES).encode())
        finally:
            os.close(descriptor)
    except OSError:
        pass


def touch(path: str) -> None:
    """An empty file has no block. To free one, a save can wait 50 ms for the disk to discard it."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))


def path_of(argument: Any) -> str:
    """The whole path that an argument or an open file names, or else nothing."""
    path = argument if isinstance(argument, os.PathLike) else getattr(argument, "name", argument)
    is_path = isinstance(path, (str, os.PathLike)) and "://" not in str(path)
    return os.path.abspath(path) if is_path else ""


def is_worker() -> bool:
    loader = sys.modules.get("torch.utils.data")
    return bool(loader and loader.get_worker_info())


class Meter:
    """One process's waits. Calls nest, so only the main thread's outermost ones count."""

    def __init__(self, spool: str, out: str) -> None:
        self.spool = spool
        self.out = os.path.join(out, "")
        self.life: Life | None = None
        self.reporter: str | None = None
        self.reset()

    def reset(self) -> None:
        self.thread = get_ident()
        name = f"{os.getpid()}-{time.monotonic_ns()}"
        self.path = os.path.join(self.spool, "waits", name)
        self.mark = os.path.join(self.spool, "saving", name)
        self.seconds: dict[str, float] = {}
        self.first = self.last = self.written = self.start = 0.0
        self.busy = self.is_worker = False
        self.stepped = 0.0
        self.outside: set[str] = set()
        self.stopwatch, self.workers = Stopwatch(), Workers(self.spool)
        # The last loader that the wait under way has asked for a batch.
        self.loader: Any = None

    def wrap(self, function: Callable[..., Any], kind: str) -> Callable[..., Any]:
        from functools import wraps

        @wraps(function)
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if kind == CHECKPOINT:
                self.note_training()
                self.note_destination(*arguments[1:2], *map(keywords.get, DESTINATIONS))
            is_timed = self.begin(kind)
            if kind == DATA and self.busy and get_ident() == self.thread:
                self.loader = arguments[0] if arguments else None
            if not is_timed:
                return function(*arguments, **keywords)
            try:
                return function(*arguments, **keywords)
            except BaseException:
                # A script may turn this into a `SystemExit`, which nothing here can see.
                if kind == CHECKPOINT and self.life:
                    self.life.note(False)
                raise
            finally:
                self.end(kind, (*arguments[:2], *keywords.values()) if kind == LOAD else ())

        return timed

    def begin(self, kind: str) -> bool:
        """Returns whether this is a wait that counts, which `end` must then follow.

        `tender.waiting` calls these two, from a package that may be older or newer than this file.
        """
        if self.busy or get_ident() != self.thread:
            return False
        try:
            if not self.seconds and not self.is_worker:
                self.is_worker = is_worker()
            # A worker waits in the background, and the job's wait for it is counted.
            if self.is_worker != (kind == FETCH):
                return False
            if kind in (DATA, FETCH):
                # Another thread may be the one that decodes, but PyTorch's spin when they are idle.
                self.stopwatch.clock = (
                    time.thread_time if "torch" in sys.modules else time.process_time
                )
                self.start = self.stopwatch.begin()
            else:
                self.start = time.monotonic()
                if kind == CHECKPOINT:
                    self.signal(touch)
        except Exception:
            return False
        self.busy = True
        return True

    def end(self, kind: str, arguments: tuple[Any, ...] = ()) -> None:
        end = time.monotonic()
        self.busy = False
        try:
            if kind == CHECKPOINT:
                self.signal(os.unlink)
            if kind == FETCH:
                blocked = self.stopwatch.blocked(end)
                if blocked:
                    self.workers.tell(blocked)
            elif kind != LOAD:
                self.count(kind, end)
            elif any(self.is_in_out(argument) for argument in arguments):
                self.count(RESTORE, end)
        except Exception:
            pass
        self.loader = None

    def signal(self, change: Callable[[str], None]) -> None:
        """Tender pauses its storing while the mark is there."""
        try:
            change(self.mark)
        except OSError:
            pass

    def count(self, kind: str, end: float) -> None:
        seconds, is_first = self.seconds, kind not in self.seconds
        if not seconds:
            self.first = self.start
        seconds[kind] = seconds.get(kind, 0.0) + end - self.start
        self.last = end
        if kind == DATA:
            seconds[STORAGE] = seconds.get(STORAGE, 0.0) + self.storage_part(end)
        if is_first or kind != DATA or end - self.written > 0.25:
            self.write()

    def storage_part(self, end: float) -> float:
        blocked = self.stopwatch.blocked(end)
        if not blocked or not (
            getattr(self.loader, "_num_workers", 0) or getattr(self.loader, "num_workers", 0)
        ):
            return blocked
        # Starting the workers is not reading.
        workers = [worker.pid for worker in getattr(self.loader, "_workers", ())]
        return self.workers.blame(workers, end - self.start) if workers else 0.0

    def is_in_out(self, argument: Any) -> bool:
        """Also if it is reached by a link in the output folder."""
        path = path_of(argument)
        while path and path != os.path.dirname(path):
            if os.path.join(os.path.realpath(path), "").startswith(self.out):
                return True
            path = os.path.dirname(path)
        return False

    def note_destination(self, *arguments: Any) -> None:
        """Tells Tender of a save that it will not see."""
        try:
            for path in filter(None, map(path_of, arguments)):
                is_new = path not in self.outside and len(self.outside) < OUTSIDE_MAX
                if is_new and not path.startswith("/dev/null") and not self.is_in_out(path):
                    self.outside.add(path)
                    with open(os.path.join(self.spool, "outside"), "ab") as file:
                        file.write(os.fsencode(path) + b"\0")
        except Exception:
            pass

    def note_training(self) -> None:
        """Tells Tender which of a shell's processes is the trainer, or has started it."""
        if self.life:
            # It has gone on, so any exit that it began was caught.
            self.life.is_well = True
        try:
            if self.reporter:
                touch(os.path.join(self.spool, "trainers", self.reporter))
        except OSError:
            pass
        self.reporter = None

    def note_step(self, *_: Any) -> None:
        # A compiled optimizer step traces its hooks, and must find nothing to do in this one.
        compiler = sys.modules.get("torch.compiler")
        if getattr(compiler, "is_compiling", bool)():
            return
        now = time.monotonic()
        if now - self.stepped > STEP_EVERY:
            self.note_training()
            self.stepped = now
            path = os.path.join(self.spool, "stepped")
            try:
                touch(path)
                os.utime(path)
            except OSError:
                pass

    def write(self) -> None:
        if self.seconds:
            self.written = self.last
            fields = {"first": self.first, "last": self.last, **self.seconds}
            text = ",".join(f'"{name}":{value:.6f}' for name, value in fields.items())
            overwrite(self.path, "{" + text + "}")


class Hooker:
    """An import finder that wraps a module's functions once the module has run."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.sought: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Another finder may ask all the others too. Python's lock on a name keeps threads apart.
        if name not in HOOKS or name in self.sought:
            return None
        self.sought.add(name)
        try:
            for finder in sys.meta_path:
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    self.follow(spec.loader, name)
                    return spec
            return None
        finally:
            self.sought.discard(name)

    def follow(self, loader: Any, name: str) -> None:
        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self.hook(module)

        try:
            execute = loader.exec_module
            loader.exec_module = exec_module
        except Exception:
            pass

    def hook(self, module: ModuleType) -> None:
        if module.__name__ == OPTIMIZERS and hasattr(module, "register_optimizer_step_post_hook"):
            module.register_optimizer_step_post_hook(self.meter.note_step)
        for path, kind in HOOKS[module.__name__].items():
            try:
                owner_name, _, name = path.rpartition(".")
                owner = getattr(module, owner_name) if owner_name else module
                original = vars(owner)[name]
                timed = self.meter.wrap(original, kind)
                setattr(owner, name, timed)
                # Pickle finds a function by the module that defined it, and must find this one.
                home = sys.modules.get(original.__module__)
                if getattr(home, name, None) is original:
                    setattr(home, name, timed)
            except Exception:
                pass


class Exit:
    """Stands in for a function such as `sys.exit`. Like that, it pickles, and binds to no class."""

    def __init__(self, module: ModuleType, name: str, note: Callable[[bool], None]) -> None:
        self.__wrapped__, self.note = getattr(module, name), note
        self.__module__, self.__name__ = module.__name__, name
        setattr(module, name, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        status = [*arguments, *keywords.values(), None][0]
        self.note(status is None or (isinstance(status, int) and status == 0))
        return self.__wrapped__(*arguments, **keywords)

    def __reduce__(self) -> str:
        return self.__name__


class Life:
    """Tells Tender when a process ran and whether it ended well, which a shell may hide."""

    def __init__(self, spool: str) -> None:
        import atexit
        import builtins

        self.spool = spool
        self.process, self.began, self.is_well = os.getpid(), time.time_ns(), True
        self.thread = get_ident()
        Exit(sys, "exit", self.note)
        if hasattr(builtins, "exit"):
            Exit(builtins, "exit", self.note)
        Exit(os, "_exit", self.report)
        # A trainer may hand over to another program once it is done. A launcher does so before.
        mark = os.path.join(spool, "trainers", str(self.process))
        for name in ("execv", "execve"):
            Exit(os, name, lambda _: self.report(os.path.exists(mark)))
        atexit.register(self.end)
        self.append("lives", f"{self.process} {self.began}")

    def note(self, is_well: bool) -> None:
        if get_ident() == self.thread:
            self.is_well = is_well

    def end(self) -> None:
        # Python sets this for an uncaught exception, and test runners for those that they catch.
        last = getattr(sys, "last_traceback", None)
        self.report(self.is_well and (last is None or last.tb_frame.f_back is not None))

    def report(self, is_well: bool) -> None:
        if os.getpid() == self.process:
            for name in ("lives", "successes") if is_well else ("lives",):
                self.append(name, f"{self.process} {self.began} {time.time_ns()}")

    def append(self, name: str, line: str) -> None:
        try:
            with open(os.path.join(self.spool, name), "ab", buffering=0) as file:
                file.write(f"{line}\n".encode())
        except Exception:
            pass


def start() -> None:
    import atexit

    meter = Meter(os.environ["TENDER_PROBE_SPOOL"], os.environ["TENDER_PROBE_OUT"])
    os.register_at_fork(after_in_child=meter.reset)
    atexit.register(meter.write)
    sys.meta_path.insert(0, Hooker(meter))
    vars(sys)["_tender_meter"] = meter
    # Only a process that a shell has started reports, also after an `exec`.
    if os.environ.get(REPORTER) in ("any", str(os.getpid())):
        os.environ[REPORTER] = str(os.getpid())
        meter.life = Life(meter.spool)
    meter.reporter = os.environ.get(REPORTER)
    if os.environ.get("WORLD_SIZE"):
        # Tender then knows how many ranks' files make a checkpoint whole.
        overwrite(os.path.join(meter.spool, "world"), os.environ["WORLD_SIZE"])


def run_hidden_sitecustomize() -> None:
    """Runs the `sitecustomize` that this one stands in front of, as Python would have."""
    from importlib.machinery import PathFinder

    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = PathFinder.find_spec("sitecustomize", sys.path)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    # In a run inside a run, the inner probe comes first, and the variables are its own.
    if not hasattr(sys, "_tender_meter"):
        start()
except Exception:
    pass
run_hidden_sitecustomize()
