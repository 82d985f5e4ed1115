"""Device memory: an estimate from shapes, and what the device measured."""

from typing import Any

import jax

from examples._trainer import Trainer
from kfac_lite import tree


def estimate(trainer: Trainer, devices: int) -> str:
    """Adds up one device's arrays, without compiling or allocating anything.

    Activations are all that the backward pass asks to keep, of which the compiler
    fuses some away. The optimizer's own temporaries are not counted.
    """

    def kept_for_backward(params: Any, batch: Any) -> Any:
        return jax.vjp(lambda p: trainer.task.loss_fn(p, batch), params)[1]

    state = jax.eval_shape(trainer.init)
    batch = jax.tree.map(lambda x: x[: len(x) // devices], trainer.example_batch)
    kept = jax.eval_shape(kept_for_backward, state.params, batch)
    parts = {
        "parameters, gradients and updates": 3 * tree.nbytes(state.params),
        "optimizer": tree.nbytes(state.opt_state),
        "activations": tree.nbytes(kept),
        "data": tree.nbytes(trainer.task.data),
    }
    details = ", ".join(f"{name} {size / 2**20:,.1f}" for name, size in parts.items())
    return f"estimated memory {sum(parts.values()) / 2**20:,.1f} MiB ({details})"


def peak(device: Any) -> str | None:
    """The most that the process has had in use on `device`, if the device says."""
    size = (device.memory_stats() or {}).get("peak_bytes_in_use")
    return f"measured peak memory so far {size / 2**20:,.1f} MiB" if size else None
