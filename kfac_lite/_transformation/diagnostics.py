"""Reads what a person wants to know out of the optimizer's state."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite._tracing import modules
from kfac_lite._transformation.state import State, check_version
from kfac_lite.linalg._common import usual_promotion

RUNNING, CONVERGED, LIMITED_BY_ROUNDING, NON_FINITE_DATA = range(4)
_STATUSES = {
    "running": "Take more steps.",
    "converged": "This is a minimum of the batch's loss. If the fit is poor, start "
    "from other parameters or change the model.",
    "limited by rounding": "No step lowers the loss, although its gradient says that "
    "one should. Use float64, tighten the tolerances of any solver inside the loss, "
    "check that the gradient is that of `loss_fn`, and look for parameters that the "
    "data cannot tell apart.",
    "non-finite data": "The loss, its gradient or its curvature is NaN or infinite. "
    "Look for such values in the batch, and for a start outside the model's domain.",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Status:
    """How the last step of `gauss_newton` ended.

    It prints as its name, and compares with a name even under `jit`. The names are
    "running", "converged", "limited by rounding" and "non-finite data".
    """

    code: Array

    @property
    def name(self) -> str:
        return list(_STATUSES)[int(self.code)]

    @property
    def advice(self) -> str:
        """What to change, if anything."""
        return _STATUSES[self.name]

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Status):
            return self.code == other.code
        if other not in _STATUSES:
            raise ValueError(f"A status is one of {list(_STATUSES)}; got {other!r}.")
        return self.code == list(_STATUSES).index(str(other))

    def __ne__(self, other: object) -> Any:
        return jnp.logical_not(self == other)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        if isinstance(self.code, jax.core.Tracer) or jnp.ndim(self.code):
            return f"Status({self.code})"
        return f"<{self.name}: {self.advice}>"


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
            is 10 times the option's value, which each layer multiplies by its noise.
        blocks: By the path of the block's kernel, or of its only parameter.
        used_example_batch: Whether the newest statistics came from `example_batch`, and
            not from a `batch=`.
        rounded_steps: Steps of `gauss_newton` in which rounding set the damping, or
            made the factorisation fail. In float32, they mean that float64 would do
            better.
        noise: Under the default rule, the share of the gradient that is noise, from 0
            to 1, as a mean over the matrices. Otherwise None.
        loss, gradient_norm: For `gauss_newton`, the batch's loss after the last step,
            and the norm of the gradient that it was given. Otherwise None.
        status: For `gauss_newton`, how the last step ended. Otherwise None.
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
    noise: Array | None = None
    loss: Array | None = None
    gradient_norm: Array | None = None
    status: Status | None = None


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
    ours = [x for x in ours if jax.tree.leaves(x.moments)] or ours[:1]
    reports = [_report(x, spectra) for x in ours]
    merged: dict[str, Any] = {}
    for name, *column in zip(Diagnostics._fields, *reports):
        if name == "blocks":
            merged[name] = {k: x for each in column for k, x in each.items()}
        elif given := [x for x in column if x is not None]:
            merged[name] = jax.tree.map(lambda *x: jnp.stack(x).max(), *given)
    found = Diagnostics(**merged)
    known = not isinstance(found.rounded_steps, jax.core.Tracer)
    if known and found.rounded_steps and found.damping.dtype == jnp.float32:
        warnings.warn(
            f"Rounding in float32 has limited {found.rounded_steps} steps of "
            "`gauss_newton`. To go further, use float64: set "
            '`jax.config.update("jax_enable_x64", True)`, and make the parameters and '
            "the batch float64.",
            stacklevel=3,
        )
    return found


def _report(state: State, spectra: bool) -> Diagnostics:
    # `nnx.Optimizer` keeps each array in a `Variable`.
    state = jax.tree.map(
        lambda x: jnp.asarray(jax.tree.leaves(x)[0]),
        state,
        is_leaf=lambda x: modules.is_nnx(x, "Variable"),
    )
    if state.step.ndim:
        raise ValueError(
            f"`state` has a leading axis of {len(state.step)}, as under `pmap` or "
            "`vmap`. Pass `kfac_lite.parallel.first(state)`."
        )
    check_version(state.format_version, oldest=0)
    zero = jnp.zeros_like(state.step)
    unknown = {"rejected_steps": zero, "rounded_steps": zero, "blocks": {}}
    return Diagnostics(
        **unknown | {"used_example_batch": zero > 0} | state.report(spectra)
    )  # type: ignore[arg-type]
