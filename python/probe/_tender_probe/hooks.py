"""Wrapping the frameworks' functions as they are imported."""

from __future__ import annotations

import os
import sys

from .meter import CHECKPOINT, DATA, FETCH, LOAD, RESTORE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

    from .deferring import Deferrer
    from .meter import Meter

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
    "torch.distributed.checkpoint.filesystem": {},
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
# For each module, the function in `formats` that lets its saves be deferred.
DEFERRED = {
    "torch": "hook_torch",
    "safetensors.torch": "hook_safetensors",
    "lightning.fabric.plugins.io.torch_io": "hook_lightning",
    "lightning_fabric.plugins.io.torch_io": "hook_lightning",
    "torch.distributed.checkpoint.filesystem": "hook_dcp",
}


class Hooker:
    """An import finder that wraps a module's functions once the module has run."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.sought: set[str] = set()
        self.deferrer: Deferrer | None = None
        self.undoings: list[Callable[[], None]] = []
        self.saves = os.environ.get("TENDER_PROBE_SAVES", "")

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

    def defer_saves(self, module: ModuleType) -> None:
        try:
            from . import deferring, formats

            self.deferrer = self.deferrer or deferring.Deferrer(self.meter, self.saves)
            getattr(formats, DEFERRED[module.__name__])(self.deferrer, module)
        except Exception:
            pass

    def replace(self, owner: Any, name: str, original: Any, timed: Any) -> None:
        def undo() -> None:
            # Another library may have wrapped it since.
            if vars(owner).get(name) is timed:
                setattr(owner, name, original)

        setattr(owner, name, timed)
        self.undoings.append(undo)

    def hook(self, module: ModuleType) -> None:
        if self.saves and module.__name__ in DEFERRED:
            self.defer_saves(module)
        if module.__name__ == OPTIMIZERS and hasattr(module, "register_optimizer_step_post_hook"):
            handle = module.register_optimizer_step_post_hook(self.meter.note_step)
            self.undoings.append(lambda: handle.remove())
        for path, kind in HOOKS[module.__name__].items():
            try:
                owner_name, _, name = path.rpartition(".")
                owner = getattr(module, owner_name) if owner_name else module
                original = vars(owner)[name]
                timed = self.meter.wrap(original, kind)
                self.replace(owner, name, original, timed)
                # Pickle finds a function by the module that defined it, and must find this one.
                home = sys.modules.get(original.__module__)
                if getattr(home, name, None) is original:
                    self.replace(home, name, original, timed)
            except Exception:
                pass
