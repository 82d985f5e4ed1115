"""DeepMind's kfac-jax as a contestant.

Its step is inlined into the same single program as everyone else's, so it pays for no
second dispatch.

Options are `adaptive` (rate, momentum and damping), `damping`, `momentum`, and any
keyword of `kfac_jax.Optimizer`. It runs on the jobs without weight decay or clipping.
"""

import functools
import importlib.util
import math
import types
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.jobs.job import Job


def installed() -> bool:
    return importlib.util.find_spec("kfac_jax") is not None


def _phases(options: Mapping[str, Any]) -> list[int]:
    """For each step of the cycle, the first step that runs the same program."""
    curvature = options.get("curvature_update_period", 1)
    adaptive = options.get("adaptive")
    damping = options.get("damping_adaptation_interval", 5) if adaptive else 1
    cycle = range(math.lcm(curvature, damping))
    work = [(step % curvature == 0, (step + 1) % damping == 0) for step in cycle]
    return [work.index(kind) for kind in work]


def build(
    job: Job, rate: optax.Schedule, weight_decay: Any, options: Mapping[str, Any]
) -> tuple[Any, Any]:
    import kfac_jax

    if job.weight_decay or job.clip:
        raise ValueError("kfac-jax has neither decoupled weight decay nor clipping.")

    defaults = {"damping": 1e-3, "momentum": 0.9, "norm_constraint": 1e-3}
    defaults = {"damping": 1.0} if options.get("adaptive") else defaults
    keywords = {"l2_reg": 0.0, "num_burnin_steps": 0, **defaults, **options}
    damping = keywords.pop("damping")
    if keywords.pop("adaptive", False):
        keywords.update(
            use_adaptive_learning_rate=True,
            use_adaptive_momentum=True,
            use_adaptive_damping=True,
            initial_damping=damping,
        )
    else:
        momentum = keywords.pop("momentum")
        keywords.update(
            learning_rate_schedule=rate,
            momentum_schedule=lambda step: momentum,
            damping_schedule=lambda step: damping,
        )
    loss_fn = functools.partial(job.loss, _registered_losses(kfac_jax))
    optimizer = kfac_jax.Optimizer(jax.value_and_grad(loss_fn), **keywords)

    def init(params: Any) -> Any:
        batch = optax.tree.zeros_like(job.example_batch)
        return optimizer.init(params, jax.random.key(0), batch)

    def step(params: Any, state: Any, batch: Any, key: jax.Array) -> Any:
        def run(phase: int) -> Any:
            own = optimizer.step(params, state, key, batch=batch, global_step_int=phase)
            return own[:2]

        init(params)  # It finds the layers here. The unused state is compiled away.
        kinds, cycle = np.unique(_phases(options), return_inverse=True)
        kind = jnp.take(cycle, state.step_counter % len(cycle))
        return jax.lax.switch(kind, [functools.partial(run, int(x)) for x in kinds])

    return init, step


def _registered_losses(kfac_jax: Any) -> Any:
    """Optax's losses, each telling kfac-jax about its likelihood."""

    def sigmoid(logits: jax.Array, labels: jax.Array) -> Any:
        kfac_jax.register_sigmoid_cross_entropy_loss(logits, labels)
        return optax.losses.sigmoid_binary_cross_entropy(logits, labels)

    def softmax(logits: jax.Array, labels: jax.Array) -> Any:
        # kfac-jax divides by the batch size only; the jobs also average over time.
        kfac_jax.register_softmax_cross_entropy_loss(
            logits.reshape(-1, logits.shape[-1]),
            labels.reshape(-1),
            weight=len(labels) / labels.size,
        )
        return optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels)

    return types.SimpleNamespace(
        sigmoid_binary_cross_entropy=sigmoid,
        softmax_cross_entropy_with_integer_labels=softmax,
    )
