"""What the peers that treat kernels as matrices have in common."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.peers._sharing import share_calls


def stacked(
    as_matrices: Callable[[Any], Any],
    init: Callable[[Array], Any],
    update: Callable[[Array, Any, Array], tuple[Array, Any]],
    finish: Callable[[Array, Any], tuple[Array, Any]] | None = None,
) -> optax.GradientTransformation:
    """Runs a rule once for all kernels of a shape, as ``(count, inputs, outputs)``.

    Args:
        as_matrices: Reshapes each leaf of a tree to such a stack.
        init: Maps a stack of parameters to its state.
        update: Maps a stack of gradients, its state and the step's number, from 1, to
            the step and the new state.
        finish: If it is given, the step is orthogonalised, and this completes it.
    """

    def stacks(tree: Any) -> tuple[list[list[int]], list[Array]]:
        matrices = jax.tree.leaves(as_matrices(tree))
        alike = collections.defaultdict(list)
        for i, x in enumerate(matrices):
            alike[x.shape, x.dtype].append(i)
        members = list(alike.values())
        joined = [jnp.concatenate([matrices[i] for i in each]) for each in members]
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
            for i, step in zip(each, jnp.split(steps, len(each))):
                leaves[i] = step.reshape(leaves[i].shape)
        return jax.tree.unflatten(treedef, leaves), (count, [own for _, own in done])

    return optax.GradientTransformation(init_all, update_all)


def _orthogonalize_all(stacks: list[Array]) -> list[Array]:
    """On an accelerator small stacks share their kernels, just as ours do."""
    if jax.default_backend() == "cpu" or any(map(jnp.iscomplexobj, stacks)):
        return [_orthogonalize(x) for x in stacks]
    return share_calls(_orthogonalize, stacks)


def _orthogonalize(x: Array) -> Array:
    """Muon's five Newton-Schulz steps (Jordan et al., 2024), in half precision."""
    full = x.dtype
    dtype = full if jax.default_backend() == "cpu" or full.kind == "c" else "bfloat16"
    x = (x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-30)).astype(dtype)
    wide = x.shape[1] <= x.shape[2]
    for _ in range(5):
        gram = x @ x.mT.conj() if wide else x.mT.conj() @ x
        polynomial = -4.7750 * gram + 2.0315 * (gram @ gram)
        x = 3.4445 * x + (polynomial @ x if wide else x @ polynomial)
    return x.astype(full)


def at_adams_size(x: Array) -> Array:
    """Rescales each matrix to a root mean square of 0.2."""
    return 0.2 * x * jax.lax.rsqrt(_mean_square(x) + 1e-30)


def squares(x: Array) -> Array:
    return (x * x.conj()).real


def _mean_square(stack: Array) -> Array:
    return squares(stack).mean((1, 2), keepdims=True)


def cap_norms(
    as_matrices: Callable[[Any], Any], mask: Callable[[Any], Any], cap: Any
) -> optax.GradientTransformation:
    """Rescales each matrix that a step would take past `cap` times its first norm.

    This is the idea of Hyperball (arXiv 2606.16899). A matrix that starts at zero
    counts as having the usual size of an initialisation.
    """

    def init(params: Any) -> Any:
        def first(w: Array) -> Array:
            size = _mean_square(w)
            return jnp.where(size > 0, size, 1 / w.shape[1])

        return jax.tree.map(first, as_matrices(params))

    def update(steps: Any, firsts: Any, params: Any) -> tuple[Any, Any]:
        def one(w: Array, moved: Array, first: Array) -> Array:
            scale = jnp.minimum(cap * jnp.sqrt(first / _mean_square(moved)), 1)
            return (scale * moved).reshape(w.shape) - w

        moved = as_matrices(optax.apply_updates(params, steps))
        return jax.tree.map(one, params, moved, firsts), firsts

    return optax.masked(optax.GradientTransformation(init, update), mask)


def beside_adam(
    tx: optax.GradientTransformation, mask: Callable[[Any], Any], adam_share: Any
) -> optax.GradientTransformation:
    """Gives `tx` the parameters in `mask`, and Adam the rest at its own rate."""
    adam = optax.chain(optax.scale_by_adam(0.9, 0.99), optax.scale(adam_share))
    return optax.partition({True: tx, False: adam}, mask)
