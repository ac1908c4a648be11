"""A job that saves 0.86 GB of weights and AdamW state: `stalled.py KIND OUT`.

It computes on one core, which stands for the accelerator. Its last line has the step, start and end
of each save, and its wall time from the first step until its last file can be read.
"""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import torch
from rig import warm_memory

SAVES, LAYERS, WIDTH = 5, 68, 1024
# Work between saves that takes about as long as storing one.
PRODUCTS = 120

saves: list[list[float]] = []
clock = {"start": 0.0, "warming": 0.0}


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, rows: torch.Tensor, labels: Any = None) -> dict[str, torch.Tensor]:
        clock["start"] = clock["start"] or time.time()
        square = torch.ones(WIDTH, WIDTH)
        for _ in range(PRODUCTS):
            square @ square
        return {"loss": sum(layer(rows).square().mean() for layer in self.layers)}


def begin(step: int) -> None:
    start = time.time()
    warm_memory(1 << 30)
    clock["warming"] += time.time() - start
    saves.append([step, time.time()])


def end() -> None:
    saves[-1].append(time.time())


def loop(kind: str, out: Path) -> None:
    import torch.distributed.checkpoint as dcp

    network, pending = Network(), None
    optimizer = torch.optim.AdamW(network.parameters())
    for step in range(1, SAVES + 1):
        optimizer.zero_grad()
        network(torch.randn(4, WIDTH))["loss"].backward()
        optimizer.step()
        state = {"step": step, "model": network.state_dict(), "optimizer": optimizer.state_dict()}
        begin(step)
        if kind == "loop":
            torch.save(state, out / f"ckpt-{step}.pt")
        elif kind == "dcp":
            dcp.save(state, checkpoint_id=out / f"ckpt-{step}")
        else:
            if pending:
                pending.result()
            pending = dcp.async_save(state, checkpoint_id=out / f"ckpt-{step}")
        end()
        (out / f"ckpt-{step - 2}.pt").unlink(missing_ok=True)
        shutil.rmtree(out / f"ckpt-{step - 2}", ignore_errors=True)
    if pending:
        pending.result()


def trainer(out: Path) -> None:
    from transformers import Trainer, TrainingArguments

    class Timed(Trainer):
        def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
            begin(self.state.global_step)
            super()._save_checkpoint(*arguments, **keywords)
            end()

    arguments = TrainingArguments(
        str(out),
        max_steps=SAVES,
        save_steps=1,
        save_total_limit=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    rows = [{"rows": row, "labels": 0} for row in torch.randn(64, WIDTH)]
    Timed(Network(), arguments, train_dataset=rows).train()


def lightning(out: Path) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = Network()

        def training_step(self, rows: torch.Tensor) -> Any:
            return self.network(rows)["loss"]

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    class Timed(lightning.Trainer):
        def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
            begin(self.global_step)
            super().save_checkpoint(*arguments, **keywords)
            end()

    saving = lightning.pytorch.callbacks.ModelCheckpoint(out, every_n_train_steps=1)
    fitting = Timed(max_steps=SAVES, callbacks=[saving], logger=False, enable_progress_bar=False)
    fitting.fit(Module(), torch.utils.data.DataLoader(torch.randn(64, WIDTH), batch_size=4))


def main(kind: str, out: Path) -> None:
    torch.set_num_threads(1)
    out.mkdir(exist_ok=True)
    if kind == "trainer":
        trainer(out)
    elif kind == "lightning":
        lightning(out)
    else:
        loop(kind, out)
    for path in filter(Path.is_file, out.rglob("*")):
        path.open("rb").close()
    print(json.dumps({"saves": saves, "wall": time.time() - clock["start"] - clock["warming"]}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
