"""Reads what a person wants to know out of the optimizer's state."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks import kronecker
from kfac_lite._optimizer.state import pytree, versions
from kfac_lite._optimizer.state.fields import State
from kfac_lite.linalg._common import usual_promotion


class BlockDiagnostics(NamedTuple):
    """One block. Arrays have a leading axis over its groups, experts or stacked layers.

    Attributes:
        traces: Those of its factors, by name.
        age: The steps since the newest statistics in its preconditioner were gathered.
        eigenvalues: Those of its factors, ascending, if `spectra` was asked for. A
            factor that is split into blocks adds zeros, to fill its last block.
    """

    traces: dict[str, Array]
    age: Array
    eigenvalues: dict[str, Array] | None


class Diagnostics(NamedTuple):
    """What `diagnostics` found.

    Attributes:
        step: The steps taken, without those skipped.
        skipped_steps: Steps with a non-finite gradient.
        skipped_statistics: Gatherings in which some block's were not finite.
        failed_factorizations: Times that a block kept its old preconditioner.
        rejected_steps: Steps of `adaptive_kfac` or `gauss_newton` that would have
            raised the loss.
        damping: The damping last in use. Under the default rule with a `loss_fn`, that
            is 10 times the option's value. A small example batch raises it further.
        blocks: By the path of the block's kernel, or of its only parameter.
        used_example_batch: Whether the newest statistics came from `example_batch`, and
            not from a `batch=`.
        rounded_steps: Steps of `gauss_newton` in which rounding set the damping, or
            made the factorisation fail. In float32, they mean that float64 would do
            better.
    """

    step: Array
    skipped_steps: Array
    skipped_statistics: Array
    failed_factorizations: Array
    rejected_steps: Array
    damping: Array
    blocks: dict[str, BlockDiagnostics]
    used_example_batch: Array
    rounded_steps: Array


@usual_promotion
def diagnostics(state: Any, *, spectra: bool = False) -> Diagnostics:
    """Reports on the K-FAC state inside any wrapper or train state. Works under `jit`.

    Where `optax.partition` holds several, their blocks are merged and each other
    figure is the largest. Outside `jit`, it warns if `gauss_newton` needs float64.

    Args:
        state: Anything that holds the state of one of this package's optimizers.
        spectra: Whether to compute the factors' eigenvalues, which is slow.

    Examples:
        >>> import jax.numpy as jnp
        >>> from kfac_lite import kfac
        >>> tx, w = kfac(1e-2), jnp.ones((2, 2))
        >>> _, state = tx.update(w * jnp.nan, tx.init(w))
        >>> int(diagnostics(state).skipped_steps)
        1
    """

    def is_ours(x: Any) -> bool:
        return isinstance(x, State)

    ours = [x for x in jax.tree.leaves(state, is_leaf=is_ours) if is_ours(x)]
    if not ours:
        raise ValueError(
            f"`state` ({type(state).__name__}) holds no K-FAC state. Pass what the "
            "optimizer's `init` or `update` returned, or something that contains it."
        )
    # An optimizer that was given no parameters never takes a step.
    ours = [x for x in ours if jax.tree.leaves(pytree.moments(x))] or ours[:1]
    reports = [_report(x, spectra) for x in ours]
    figures = (x._replace(blocks={}) for x in reports)
    found = jax.tree.map(lambda *column: jnp.stack(column).max(), *figures)
    known = not isinstance(found.rounded_steps, jax.core.Tracer)
    if known and found.rounded_steps and found.damping.dtype == jnp.float32:
        warnings.warn(
            f"Rounding in float32 has limited {found.rounded_steps} steps of "
            "`gauss_newton`. To go further, use float64: set "
            '`jax.config.update("jax_enable_x64", True)`, and make the parameters and '
            "the batch float64.",
            stacklevel=3,
        )
    return found._replace(
        blocks={k: x for each in reports for k, x in each.blocks.items()}
    )


def _report(state: State, spectra: bool) -> Diagnostics:
    step = _array(state.step)
    if step.ndim:
        raise ValueError(
            f"`state` has a leading axis of {len(step)}, as under `pmap` or `vmap`. "
            "Pass `kfac_lite.parallel.first(state)`."
        )
    versions.check_version(_array(state.format_version), oldest=0)
    zero, estimates = jnp.zeros_like(step), state.estimates
    blocks = {}
    ages = step - _array(estimates.inverted_from)
    for age, (name, factors) in zip(ages, sorted(estimates.factors.items())):
        arrays = {part: _array(x) for part, x in factors.items()}
        blocks[name] = _block(arrays, age, spectra)
    for name, root in getattr(state, "second_moment", {}).items():
        traces = {"diagonal": jnp.square(_array(root)).sum()[None]}
        blocks[name] = BlockDiagnostics(traces, zero, {} if spectra else None)
    return Diagnostics(
        step,
        _array(state.skipped_steps),
        _array(estimates.skipped_statistics),
        _array(estimates.failed_factorizations),
        _array(getattr(state, "rejected_steps", zero)),
        _array(state.damping),
        blocks,
        (_array(estimates.example_rows) > 0).any(-1),
        _array(getattr(state, "rounded_steps", zero)),
    )


def _block(factors: dict[str, Array], age: Array, spectra: bool) -> BlockDiagnostics:
    def eigenvalues(x: Array) -> Array:
        values = x.real if x.ndim == 2 else linalg.eigh(x)[0]
        return jnp.sort(values.reshape(len(x), -1))

    found = jax.tree.map(eigenvalues, kronecker.with_bias(factors)) if spectra else None
    return BlockDiagnostics(kronecker.traces(factors), age, found)


def _array(field: Any) -> Array:
    """Unwraps a field, which `nnx.Optimizer` keeps in a `Variable`."""
    return jnp.asarray(jax.tree.leaves(field)[0])
