"""Runs whose checkpoints have metrics."""

import json

from support import jobs


def scored_checkpoint(step, history):
    """The Trainer's, with the rows of its log up to that step."""
    state = {"global_step": step, "log_history": [row for row in history if row["step"] <= step]}
    return jobs.trainer_checkpoint(step) | {"trainer_state.json": json.dumps(state).encode()}


def train(tender, name, losses, *options, out=None, status=0):
    """One attempt that saves at each step of `losses`, and evaluates where there is a loss."""
    history = [{"step": step, "eval_loss": loss} for step, loss in losses.items() if loss]
    with jobs.running(tender, *options, name=name, out=out or f"out-{name}") as job:
        for step in losses:
            job.write(scored_checkpoint(step, history), f"checkpoint-{step}")
            jobs.wait_for_step(tender, step, name)
        if status:
            job.do(f"import atexit; atexit.register(os._exit, {status})")
        return job.end(status)


def sweep(tender):
    train(tender, "sweep/a", {10: 0.9, 20: 0.5, 30: 0.6})
    train(tender, "sweep/b", {10: 0.8, 20: 0.7, 30: 0.4})
    train(tender, "sweep/c", {10: 0.95, 20: 0.85})


def ref_of(tender, ref):
    return tender.json("show", ref)["ref"]


def apply_rule(tender, *lines):
    rule = "\n".join(['[[rule]]\nname = "sweep/*"\nkind = "checkpoint"', *lines])
    tender("settings", "apply", "-", input=rule)
