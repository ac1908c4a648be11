"""A delta pays for its base: under a rule, a pool is at most 2% larger than with deltas off."""

import pytest
import torch
from safetensors.torch import save_file
from support.command import Tender
from support.pools import apply_settings, stored_bytes, tidy_as_predicted
from test_deltas import weights

SHAPES = {"embed": (512, 512), "a": (256, 256)}
# Each is a distance from the first save. `None` is a save that resembles none before it.
TRAININGS = {
    "steady": [0, 4, 8, 12, 16, 20, 24, 28],
    "diverging": [0, 4, 8, None, None, None, None, None],
    "nearly still": [0.01 * n for n in range(8)],
}


def save(folder, number, distance):
    tensors = weights(distance or 0, seed=0 if distance is not None else number, shapes=SHAPES)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    moments = {0: {"exp_avg": tensors["a"].float() * (1 + 1e-4 * number)}}
    torch.save({"state": moments, "param_groups": []}, folder / "optimizer.pt")
    return folder


def sizes(tmp_path, rule, training):
    """With deltas and without, after each save."""
    folders = [save(tmp_path / f"step-{500 * n}", n, far) for n, far in enumerate(training, 1)]
    for deltas in ("max", "off"):
        tender = Tender(tmp_path, TENDER_POOL=str(tmp_path / deltas))
        tender("init")
        settings = f'deltas = "{deltas}"\ntrash.keep = "0"\n[[rule]]\nname = "sft"\n{rule}'
        apply_settings(tender, settings)
        held = []
        for folder in folders:
            tender("put", folder, "sft")
            tender("tidy", "--apply")
            held.append(stored_bytes(tmp_path / deltas))
        yield held


@pytest.mark.parametrize(
    "rule, training, at_most",
    [
        ('keep = "last=1"', "steady", 1.02),
        ('keep = "last=3"', "steady", 1.02),
        ('keep = "last=3"', "diverging", 1.02),
        ('keep = "last=3"', "nearly still", 0.75),
        ('keep = "last=2,log"', "steady", 0.75),
        ('keep = "last=2,every=1500"', "diverging", 1.02),
        ('keep_optimizer = "last=1"', "steady", 0.6),
    ],
)
def test_a_pool_is_never_larger_for_its_deltas(rule, training, at_most, tmp_path):
    ratios = [a / b for a, b in zip(*sizes(tmp_path, rule, TRAININGS[training]), strict=True)]
    assert max(ratios) <= 1.02
    assert ratios[-1] <= at_most


def test_tidy_names_a_base_that_a_later_rule_cannot_free(tender, pool, tmp_path):
    for number in range(1, 5):
        tender("put", save(tmp_path / f"step-{number}", number, 4 * number), "sft")
    added = tender.json("ls", "sft")[0]["added_bytes"]
    apply_settings(tender, '[[rule]]\nname = "sft"\nkeep = "last=2"')
    assert "of sft@1 cannot be freed: it is the base of sft@3, sft@4" in tender("tidy").stdout
    [base] = tidy_as_predicted(tender, pool)["held_bases"]
    assert 0.7 * added < base["bytes"] <= added
    tender("verify", "--deep")
