"""Tender's probe: times a job's waits on data, saves and restores.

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

# For each module, the functions in it that make the job wait.
HOOKS = {
    "torch": {"save": CHECKPOINT, "load": LOAD},
    "torch.utils.data.dataloader": {
        "DataLoader.__iter__": DATA,
        "_BaseDataLoaderIter.__next__": DATA,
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
    "accelerate.accelerator": {
        "Accelerator.save_state": CHECKPOINT,
        "Accelerator.load_state": RESTORE,
    },
    "peft.peft_model": {"PeftModel.save_pretrained": CHECKPOINT},
    "lightning.pytorch.trainer.trainer": {"Trainer.save_checkpoint": CHECKPOINT},
    "pytorch_lightning.trainer.trainer": {"Trainer.save_checkpoint": CHECKPOINT},
    "torch.distributed.checkpoint.state_dict_saver": {"save": CHECKPOINT, "async_save": CHECKPOINT},
    "torch.distributed.checkpoint.state_dict_loader": {"load": RESTORE},
}
READING_BYTES = 256


class Meter:
    """One process's waits. Calls nest, so only the main thread's outermost ones count."""

    def __init__(self, spool: str, out: str) -> None:
        self.spool = spool
        self.out = os.path.join(out, "")
        self.reset()

    def reset(self) -> None:
        self.thread = get_ident()
        name = f"{os.getpid()}-{time.monotonic_ns()}"
        self.path = os.path.join(self.spool, "waits", name)
        self.mark = os.path.join(self.spool, "saving", name)
        self.seconds: dict[str, float] = {}
        self.first = self.last = self.written = 0.0
        self.busy = False

    def wrap(self, function: Callable[..., Any], kind: str) -> Callable[..., Any]:
        from functools import wraps

        @wraps(function)
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if self.busy or get_ident() != self.thread:
                return function(*arguments, **keywords)
            self.busy = True
            start = time.monotonic()
            if kind == CHECKPOINT:
                self.signal(os.mkdir)
            try:
                return function(*arguments, **keywords)
            finally:
                self.busy = False
                if kind == CHECKPOINT:
                    self.signal(os.rmdir)
                try:
                    self.count(kind, start, [*arguments[:1], *keywords.values()])
                except Exception:
                    pass

        return timed

    def signal(self, change: Callable[[str], None]) -> None:
        """Tender pauses its storing while the mark is there."""
        try:
            change(self.mark)
        except OSError:
            pass

    def count(self, kind: str, start: float, arguments: list[Any]) -> None:
        end = time.monotonic()
        if kind == LOAD:
            if not any(self.is_in_out(argument) for argument in arguments):
                return
            kind = RESTORE
        if not self.seconds:
            loader = sys.modules.get("torch.utils.data")
            if loader and loader.get_worker_info():
                # A loader's worker waits in the background, and the job's wait for it is counted.
                self.thread = 0
                return
            self.first = start
        is_first = kind not in self.seconds
        self.seconds[kind] = self.seconds.get(kind, 0.0) + end - start
        self.last = end
        if is_first or kind != DATA or end - self.written > 0.25:
            self.write()

    def is_in_out(self, argument: Any) -> bool:
        path = (
            argument if isinstance(argument, os.PathLike) else getattr(argument, "name", argument)
        )
        return isinstance(path, (str, os.PathLike)) and os.path.realpath(path).startswith(self.out)

    def write(self) -> None:
        """Overwrites this process's reading in one write, so that a kill leaves it whole."""
        if not self.seconds:
            return
        self.written = self.last
        fields = {"first": self.first, "last": self.last, **self.seconds}
        text = "{" + ",".join(f'"{name}":{value:.6f}' for name, value in fields.items()) + "}"
        try:
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.write(descriptor, text.ljust(READING_BYTES).encode())
            finally:
                os.close(descriptor)
        except OSError:
            pass


class Hooker:
    """An import finder that wraps a module's functions once the module has run."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in HOOKS:
            return None
        for finder in sys.meta_path:
            if not isinstance(finder, Hooker) and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    self.follow(spec.loader, name)
                    return spec
        return None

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


def start() -> None:
    import atexit

    meter = Meter(os.environ["TENDER_PROBE_SPOOL"], os.environ["TENDER_PROBE_OUT"])
    os.register_at_fork(after_in_child=meter.reset)
    atexit.register(meter.write)
    sys.meta_path.insert(0, Hooker(meter))
    if os.environ.get("WORLD_SIZE"):
        # Tender then knows how many ranks' files make a checkpoint whole.
        descriptor = os.open(os.path.join(meter.spool, "world"), os.O_WRONLY | os.O_CREAT, 0o666)
        os.write(descriptor, os.environ["WORLD_SIZE"].ljust(READING_BYTES).encode())
        os.close(descriptor)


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
    start()
except Exception:
    pass
run_hidden_sitecustomize()
