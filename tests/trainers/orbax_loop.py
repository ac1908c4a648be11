"""JAX with Orbax's `CheckpointManager`, which saves in the background and keeps two."""

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from task import OUT, SAVE_EVERY, STEPS, WIDTH, batch, report


@jax.jit
def update(state, rows):
    def loss_of(weights):
        return jnp.square(jnp.tanh(rows @ weights) @ weights.T - rows).mean()

    gradient = jax.grad(loss_of)(state["params"])
    momentum = 0.9 * state["opt_state"] + gradient
    return {"params": state["params"] - 0.01 * momentum, "opt_state": momentum}


weights = jnp.cos(jnp.arange(WIDTH * 32.0)).reshape(WIDTH, 32) / 8
state = {"params": weights, "opt_state": jnp.zeros_like(weights)}
options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=True)
with ocp.CheckpointManager(OUT.absolute(), options=options) as manager:
    done = manager.latest_step() or 0
    if done:
        state = manager.restore(done, args=ocp.args.StandardRestore(state))
    for step in range(done + 1, STEPS + 1):
        state = update(state, jnp.array(batch(step)))
        if step % SAVE_EVERY == 0:
            manager.save(step, args=ocp.args.StandardSave(state))
report([state["params"]])
