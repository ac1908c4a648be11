"""Ultralytics trains a YOLO detector, with `resume=True` if there is a save."""

import itertools
import json
from pathlib import Path

import progress
from PIL import Image, ImageDraw
from ultralytics import YOLO
from ultralytics.utils import SETTINGS, USER_CONFIG_DIR

OUT, DATA = Path(progress.OUT).resolve(), Path("squares").resolve()
SIZE, SIDE, BATCH = 64, 24, 2


def write_data():
    for kind in ("images", "labels"):
        (DATA / kind).mkdir(parents=True, exist_ok=True)
    for index in range(progress.STEPS_PER_EPOCH * BATCH):
        left, top = 4 * index, 32 - 3 * index
        image = Image.new("RGB", (SIZE, SIZE))
        ImageDraw.Draw(image).rectangle((left, top, left + SIDE, top + SIDE), "white")
        image.save(DATA / f"images/{index}.png")
        box = (left + SIDE / 2, top + SIDE / 2, SIDE, SIDE)
        (DATA / f"labels/{index}.txt").write_text("0 " + " ".join(str(n / SIZE) for n in box))
    description = {"path": str(DATA), "train": "images", "val": "images", "names": ["square"]}
    (DATA / "data.yaml").write_text(json.dumps(description))


def follow(trainer):
    first = trainer.start_epoch * progress.STEPS_PER_EPOCH
    progress.started(first)
    steps = itertools.count(first + 1)
    trainer.add_callback("on_train_batch_end", lambda _: progress.stepped(next(steps)))


SETTINGS.update(sync=False)
# It downloads this font if there is no such file, although nothing is drawn.
(USER_CONFIG_DIR / "Arial.ttf").touch()
write_data()

if (last := OUT / "train/weights/last.pt").exists():
    model, options = YOLO(last), {"resume": True}
else:
    model = YOLO("yolo11n.yaml")
    options = {
        "data": str(DATA / "data.yaml"),
        "project": str(OUT),
        "name": "train",
        "exist_ok": True,
        "epochs": progress.EPOCHS,
        "imgsz": SIZE,
        "batch": BATCH,
        "nbs": BATCH,
        "workers": 0,
        "device": "cpu",
        "pretrained": False,
        "amp": False,
        "plots": False,
    }
model.add_callback("on_train_start", follow)
model.add_callback("on_train_end", lambda trainer: progress.finished(trainer.model.state_dict()))
model.train(**options)
