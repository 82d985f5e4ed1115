"""What the peers that treat kernels as matrices have in common."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite.linalg._sharing import share_calls


def stacked(
    init: Callable[[Array], Any],
    update: Callable[[Array, Any, Array], tuple[Array, Any]],
    finish: Callable[[Array, Any], tuple[Array, Any]] | None = None,
) -> optax.GradientTransformation:
    """Runs a rule once for all kernels of a shape, as ``(count, inputs, outputs)``.

    Args:
        init: Maps a stack of parameters to its state.
        update: Maps a stack of gradients, its state and the step's number, from 1, to
            the step and the new state.
        finish: If it is given, the step is orthogonalised, and this completes it.
    """

    def stacks(tree: Any) -> tuple[list[list[int]], list[Array]]:
        matrices = [x.reshape(-1, x.shape[-1]) for x in jax.tree.leaves(tree)]
        alike = collections.defaultdict(list)
        for i, x in enumerate(matrices):
            alike[x.shape].append(i)
        members = list(alike.values())
        joined = [jnp.stack([matrices[i] for i in each]) for each in members]
        # Fused into each of its readers, a long concatenation is slow to compile.
        return members, jax.lax.optimization_barrier(joined)

    def init_all(params: Any) -> Any:
        return jnp.zeros((), jnp.int32), [init(x) for x in stacks(params)[1]]

    def update_all(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count, (members, joined) = state[0] + 1, stacks(grads)
        done = [update(x, own, count) for x, own in zip(joined, state[1])]
        if finish:
            even = _orthogonalize_all([x for x, _ in done])
            done = [finish(x, own) for x, (_, own) in zip(even, done)]
        leaves, treedef = jax.tree.flatten(grads)
        for each, (steps, _) in zip(members, done):
            for i, step in zip(each, steps):
                leaves[i] = step.reshape(leaves[i].shape)
        return jax.tree.unflatten(treedef, leaves), (count, [own for _, own in done])

    return optax.GradientTransformation(init_all, update_all)


def _orthogonalize_all(stacks: list[Array]) -> list[Array]:
    """On an accelerator small stacks share their kernels, just as ours do."""
    if jax.default_backend() == "cpu":
        return [_orthogonalize(x) for x in stacks]
    return share_calls(_orthogonalize, stacks)


def _orthogonalize(x: Array) -> Array:
    """Muon's five Newton-Schulz steps (Jordan et al., 2024), in half precision."""
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    x = (x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-30)).astype(dtype)
    wide = x.shape[1] <= x.shape[2]
    for _ in range(5):
        gram = x @ x.mT if wide else x.mT @ x
        polynomial = -4.7750 * gram + 2.0315 * (gram @ gram)
        x = 3.4445 * x + (polynomial @ x if wide else x @ polynomial)
    return x.astype(jnp.float32)


def at_adams_size(x: Array) -> Array:
    """Rescales each matrix to a root mean square of 0.2."""
    return 0.2 * x * jax.lax.rsqrt(jnp.mean(x * x, (1, 2), keepdims=True) + 1e-30)


def beside_adam(
    tx: optax.GradientTransformation, mask: Callable[[Any], Any], adam_share: Any
) -> optax.GradientTransformation:
    """Gives `tx` the parameters in `mask`, and Adam the rest at its own rate."""
    adam = optax.chain(optax.scale_by_adam(0.9, 0.99), optax.scale(adam_share))
    return optax.partition({True: tx, False: adam}, mask)
