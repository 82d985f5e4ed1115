"""`adaptive_kfac`: K-FAC that chooses its own rate, momentum and damping."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._blocks import kronecker
from kfac_lite._optimizer import options
from kfac_lite._optimizer.exact.control import Objective, unfrozen
from kfac_lite._optimizer.exact.memory import with_last_step
from kfac_lite._optimizer.exact.quadratic import Quadratic
from kfac_lite._optimizer.inputs import Inputs
from kfac_lite._optimizer.options import Numbers, Options
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.refresh.stages import Refresh
from kfac_lite._optimizer.refresh.statistics import Statistics
from kfac_lite._optimizer.shell import Optimizer
from kfac_lite._optimizer.stacks.devices import Devices
from kfac_lite._optimizer.stacks.groups import Leaves
from kfac_lite._optimizer.stacks.matrices import Matrices
from kfac_lite._optimizer.state.fields import Estimates, ExactState
from kfac_lite._optimizer.step import effective, length
from kfac_lite._optimizer.step.precondition import Preconditioners
from kfac_lite._tracing.loss import Call, LossFn
from kfac_lite.linalg._common import nonzero

# Damping is relative to the mean eigenvalue of the whole model's curvature. These are
# by the bits of the type in use: its least value, and the least that the blocks get.
# The exact model may need no damping, but its Kronecker approximation always does.
_LEAST_DAMPING = {32: 1e-8, 64: 1e-16}
_LEAST_BLOCK_DAMPING = {32: 1e-3, 64: 1e-12}
_MOST_DAMPING = 1e8
_DAMPING = options.Range("above 0 and at most 1e8", lambda x: 0 < x <= _MOST_DAMPING)
# What a well predicted step multiplies the damping by.
_DAMPING_DECAY = 0.95


def adaptive_kfac(
    loss_fn: LossFn,
    example_batch: Any,
    *,
    damping: float = 100.0,
    estimator: str = "auto",
    inverse: str = "cholesky",
    ema_decay: float = 0.9,
    statistics_period: int = 4,
    inverse_period: int = 16,
    max_factor_size: int | None = None,
    has_aux: bool = False,
    axis_name: Hashable | None = None,
    example_params: optax.Params | None = None,
    seed: int = 0,
    cg_iterations: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""K-FAC with no learning rate, as in Martens and Grosse (2015).

    The update is the combination $\delta$ of the preconditioned gradient and
    the last update that minimises

    $$\nabla L^T \delta + \tfrac12 \delta^T (F + \lambda I) \delta,$$

    with $F$ the batch's exact Gauss-Newton matrix. $\lambda$ falls while
    this model predicts the loss well and rises when it does not. A step that raises
    the batch's loss is rejected. So use large batches and a loss from
    `kfac_lite.losses`, and do not rescale the updates.

    It minimises the function whose gradients it is given. If that is not `loss_fn`,
    the curvature that `loss_fn` lacks is estimated along the last step and added to
    $\lambda$. That is safe but slower, so put any penalty in `loss_fn`. A
    gradient that was only rescaled, as by clipping, counts as that of `loss_fn`.

    Args:
        damping: Where $\lambda$ starts, relative to the mean eigenvalue of the
            whole model's curvature. The preconditioner uses the same, but at least
            1e-3 in float32 and 1e-12 in float64.
        cg_iterations: How many conjugate-gradient iterations on $F$ refine the
            preconditioned gradient. Each costs about as much as a gradient. None means
            1, which leaves it as it is. The other arguments are as in `kfac`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax
        >>> from kfac_lite import losses
        >>> def loss_fn(w, x):
        ...     return losses.l2_loss(x @ w, jnp.ones((2, 2))).mean()
        >>> w, x = jnp.zeros((2, 2)), jnp.eye(2)
        >>> tx = adaptive_kfac(loss_fn, x)
        >>> state = tx.init(w)
        >>> for _ in range(20):
        ...     updates, state = tx.update(jax.grad(loss_fn)(w, x), state, w, batch=x)
        ...     w = optax.apply_updates(w, updates)
        >>> bool(loss_fn(w, x) < 1e-6)
        True
    """
    _DAMPING.check(damping=damping)
    if cg_iterations is not None:
        options.COUNT.check(cg_iterations=cg_iterations)
    periods = statistics_period, inverse_period
    numbers = Numbers(damping, ema_decay, *periods, seed, cg_iterations=cg_iterations)
    axes = options.axes_of(axis_name)
    static = Options("adaptive", axes, estimator, inverse, True, max_factor_size)
    given = Inputs(static, loss_fn, example_batch, has_aux, example_params)
    return Optimizer(
        static.resolved(damping), numbers.checked(), given, ExactState, _step
    ).transformation()


@with_last_step
def _step(
    plan: Plan,
    call: Call,
    numbers: Numbers,
    state: ExactState,
    gradient: Leaves,
    last: Leaves,
) -> tuple[Leaves, Leaves, ExactState]:
    finite = jnp.stack([jnp.isfinite(x).all() for x in gradient.values()]).all()
    ok = finite & state.readable
    refresh = functools.partial(_refresh, plan, Statistics(plan, call))
    state = _sharding.automatic(refresh, numbers, state, gradient, call, ok, like=state)
    slopes = effective.slopes(plan, call)

    def precondition(x: Leaves) -> Leaves:
        natural = functools.partial(_natural_gradient, plan)
        found = _sharding.automatic(
            natural, state, unfrozen(x, gradient), gradient, slopes, like=gradient
        )
        return unfrozen(found, gradient)

    model = Quadratic(plan, call)
    objective = Objective.of(model, gradient, last, state)
    damping = state.damping * _mean_eigenvalue(plan, state.estimates)
    damping += objective.excess_curvature
    if numbers.cg_iterations is None:
        direction = precondition(objective.gradient)
    else:
        iterations = jnp.int32(numbers.cg_iterations)
        direction = model.solve(objective.gradient, damping, precondition, iterations)
    plane = [direction, unfrozen(last, gradient)]
    step, predicted = model.minimise(objective.gradient, damping, plane)

    change = objective.change(step)
    factor = objective.damping_factor(change, predicted, _DAMPING_DECAY)
    relative = state.damping * jnp.where(ok & jnp.isfinite(predicted), factor, 1)
    relative = relative.clip(_LEAST_DAMPING[jnp.finfo(plan.dtype).bits], _MOST_DAMPING)
    state = state.with_damping(relative.astype(plan.dtype)).counted(ok)
    return objective.conclude(
        state, step, last, ok, (change <= 0) & jnp.isfinite(predicted)
    )


def _refresh(
    plan: Plan,
    statistics: Statistics,
    numbers: Numbers,
    state: ExactState,
    gradient: Leaves,
    call: Call,
    ok: Array,
) -> ExactState:
    devices = Devices.of(plan.options.axes, (state, gradient, call), state.sharded)
    refresh = Refresh(plan, devices, numbers, state, statistics, call, ok)
    estimates = refresh.gather(gradient)
    estimates, cache = refresh.invert(estimates, _block_damping(plan, state, estimates))
    return state._replace(estimates=estimates, cache=cache)


def _natural_gradient(
    plan: Plan, state: ExactState, x: Leaves, gradient: Leaves, slopes: dict[str, Array]
) -> Leaves:
    devices = Devices.of(plan.options.axes, (state, x), state.sharded)
    matrices = Matrices(plan.groups, plan.shapes, devices, half_precision=False)
    damping = _block_damping(plan, state, state.estimates)
    around = effective.reciprocals(matrices, slopes, gradient, state.damping)
    inverses = Preconditioners.of(plan, state.estimates, state.cache, damping)
    directions = inverses.apply(matrices, matrices.take(x), around)
    lengths = length.over_curvature(plan, inverses.curvatures, damping)
    return matrices.put(matrices.map(jnp.multiply, directions, lengths))


def _block_damping(plan: Plan, state: ExactState, estimates: Estimates) -> Array:
    least = _LEAST_BLOCK_DAMPING[jnp.finfo(plan.dtype).bits]
    return jnp.maximum(state.damping, least) * _mean_eigenvalue(plan, estimates)


def _mean_eigenvalue(plan: Plan, estimates: Estimates) -> Array:
    """Returns that of the whole model's curvature, or 1 if it has none."""
    total, parts = sum(block.size for block in plan.treatments), []
    for block in plan.treatments:
        traces = kronecker.traces(estimates.factors[block.name])
        means = (traces[factor.name] / factor.size for factor in block.factors)
        parts.append(math.prod(means) * (math.prod(block.dims) / total))
    return nonzero(jnp.concatenate(parts, dtype=plan.dtype).sum())
