"""`adaptive_kfac`: K-FAC that chooses its own rate, momentum and damping."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._blocks import kronecker
from kfac_lite._curvature.objective import Objective, unfrozen
from kfac_lite._curvature.quadratic import Quadratic
from kfac_lite._kfac import effective, named, precondition
from kfac_lite._kfac import plan as planning
from kfac_lite._kfac.devices import Devices
from kfac_lite._kfac.factors import Refresh
from kfac_lite._kfac.inverses import Damping
from kfac_lite._kfac.matrices import Matrices
from kfac_lite._kfac.options import Hyperparameters, Options
from kfac_lite._kfac.plan import Plan
from kfac_lite._kfac.state import Estimates, FactorState
from kfac_lite._kfac.statistics import Statistics
from kfac_lite._tracing.loss import Call, LossFn
from kfac_lite._tracing.parameters import Leaves, PyTree
from kfac_lite._transformation import options
from kfac_lite._transformation.arguments import Arguments
from kfac_lite._transformation.example import never_injected
from kfac_lite._transformation.state import register, saturating_add, spell
from kfac_lite._transformation.transformation import Source, transformation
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
_DAMPING_ON_REJECTION = 2.0
# The loss falls twice as far as predicted when damping is all that limits the step.
_OVERDAMPED, _DAMPING_WHEN_OVERDAMPED = 1.6, 0.5


@never_injected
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
    hyper = Hyperparameters(
        damping, ema_decay, *periods, seed, cg_iterations=cg_iterations
    )
    static = Options(
        "adaptive",
        named.RULES["natural"],
        options.hashable(axis_name),
        estimator,
        "cholesky" if inverse == "auto" else inverse,
        True,
        max_factor_size,
    )
    given = Arguments(
        loss_fn, example_batch, has_aux, example_params, spell("adaptive")
    )
    return transformation(_Adaptive(static), hyper.checked(), given)


@register
@dataclasses.dataclass(frozen=True)
class AdaptiveState(FactorState):
    """The state of `adaptive_kfac`. `Objective` explains the excess."""

    MOMENTS = "last_update"

    last_update: Any
    excess_slope: Array
    excess_curvature: Array
    rejected_steps: Array

    @classmethod
    def shapes(cls, plan: Plan, params: PyTree) -> dict[str, Any]:
        number = jax.ShapeDtypeStruct((), plan.dtype)
        return super().shapes(plan, params) | {
            "excess_slope": number,
            "excess_curvature": number,
            "rejected_steps": jax.ShapeDtypeStruct((), jnp.int32),
        }

    def report(self, spectra: bool) -> dict[str, Any]:
        return super().report(spectra) | {"rejected_steps": self.rejected_steps}


@dataclasses.dataclass(frozen=True)
class _Adaptive:
    options: Options
    name = "adaptive"
    state_type = AdaptiveState

    @property
    def axis_name(self) -> Any:
        return self.options.axis_name

    def init(self, hyper: Any, params: PyTree, call: Call | None) -> AdaptiveState:
        plan = planning.make(self.options, params, call)
        plan.warn_of_fallbacks()
        return AdaptiveState.fresh(plan, params, hyper)

    def update(
        self,
        hyper: Hyperparameters,
        grads: PyTree,
        state: AdaptiveState,
        weights: Any,
        call: Call,
        source: Source,
    ) -> tuple[PyTree, AdaptiveState]:
        if source == "empty":
            return optax.tree.zeros_like(grads), state.counted(jnp.array(False))
        plan = planning.make(self.options, grads, call)
        state.check_fits(AdaptiveState.shapes(plan, state.last_update), grads)
        last = plan.leaves(state.last_update)
        gradient = _sharding.cast_like(plan.leaves(grads), last)
        step, last, state = _step(
            plan, call, hyper, state.started(hyper), gradient, last
        )
        state = state._replace(last_update=plan.tree(last, state.last_update))
        return plan.tree(_sharding.cast_like(step, plan.leaves(grads)), grads), state


def _step(
    plan: Plan,
    call: Call,
    hyper: Hyperparameters,
    state: AdaptiveState,
    gradient: Leaves,
    last: Leaves,
) -> tuple[Leaves, Leaves, AdaptiveState]:
    """Returns the step to take, the one to remember, and the state after it."""
    assert plan.model is not None
    finite = jnp.stack([jnp.isfinite(x).all() for x in gradient.values()]).all()
    ok = finite & state.readable
    refresh = functools.partial(_refresh, plan, Statistics(plan, call))
    state = _sharding.automatic(refresh, hyper, state, gradient, call, ok, like=state)
    slopes = effective.slopes(plan, call)

    def preconditioned(x: Leaves) -> Leaves:
        natural = functools.partial(_natural_gradient, plan)
        found = _sharding.automatic(
            natural, state, unfrozen(x, gradient), gradient, slopes, like=gradient
        )
        return unfrozen(found, gradient)

    model = Quadratic(plan.model, call, plan.shapes, plan.options.axes)
    memory = last, state.excess_slope, state.excess_curvature
    objective = Objective.of(
        model, gradient, unfrozen(model.gradient(gradient), gradient), *memory
    )
    damping = state.damping * _mean_eigenvalue(plan, state.estimates)
    damping += objective.excess_curvature
    if hyper.cg_iterations is None:
        direction = preconditioned(objective.gradient)
    else:
        iterations = jnp.int32(hyper.cg_iterations)
        direction = model.solve(objective.gradient, damping, preconditioned, iterations)
    plane = [direction, unfrozen(last, gradient)]
    step, predicted = model.minimise(objective.gradient, damping, plane)

    change = objective.change(step, model.after(step)[0])
    factor = _damping_factor(objective, change, predicted)
    relative = state.damping * jnp.where(ok & jnp.isfinite(predicted), factor, 1)
    relative = relative.clip(_LEAST_DAMPING[jnp.finfo(plan.dtype).bits], _MOST_DAMPING)
    accepted = (change <= 0) & jnp.isfinite(predicted)
    step = {i: jnp.where(ok & accepted, x, 0) for i, x in step.items()}
    step = _sharding.shard_like(step, last)
    state = state.with_damping(relative).counted(ok)
    return (
        step,
        optax.tree.where(ok, step, last),
        state._replace(
            rejected_steps=saturating_add(state.rejected_steps, ok & ~accepted),
            **optax.tree.where(
                ok,
                objective.memory(step),
                {x: state.fields[x] for x in Objective.MEMORY},
            ),
        ),
    )


def _damping_factor(objective: Objective, change: Array, predicted: Array) -> Array:
    """Returns what to multiply the damping by, as in Levenberg-Marquardt."""
    ratio = change / nonzero(predicted)
    cases = [
        (objective.is_hidden(predicted), 1),
        (~(change <= 0), _DAMPING_ON_REJECTION),
        (ratio < 0.25, 1 / _DAMPING_DECAY),
        (ratio > _OVERDAMPED, _DAMPING_WHEN_OVERDAMPED),
        (ratio > 0.75, _DAMPING_DECAY),
    ]
    return jnp.select([x for x, _ in cases], [x for _, x in cases], 1)


def _refresh(
    plan: Plan,
    statistics: Statistics,
    hyper: Hyperparameters,
    state: AdaptiveState,
    gradient: Leaves,
    call: Call,
    ok: Array,
) -> AdaptiveState:
    devices = Devices.of(plan.options.axes, (state, gradient, call), state.sharded)
    refresh = Refresh(Matrices(plan, devices), hyper, statistics, call)
    return refresh(state, gradient, _factor_damping(refresh.matrices, state), ok)


def _natural_gradient(
    plan: Plan,
    state: AdaptiveState,
    x: Leaves,
    gradient: Leaves,
    slopes: dict[str, Array],
) -> Leaves:
    matrices = Matrices(plan, Devices.of(plan.options.axes, (state, x), state.sharded))
    reciprocals = effective.reciprocals(plan, slopes, gradient, state.damping)
    momenta = [y * jnp.conj(e) for y, e in zip(matrices.view(x), reciprocals)]
    found, curvatures = precondition.directions(
        matrices, state, _factor_damping(matrices, state), momenta
    )
    damping = _block_damping(plan, state, state.estimates)
    found = matrices.scale(
        found, named.over_curvature(plan.options, curvatures, damping)
    )
    return matrices.put([y * e for y, e in zip(found, reciprocals)])


def _factor_damping(matrices: Matrices, state: AdaptiveState) -> Damping:
    damping = functools.partial(_block_damping, matrices.plan, state)
    return named.factor_damping(matrices, damping)


def _block_damping(plan: Plan, state: AdaptiveState, estimates: Estimates) -> Array:
    least = _LEAST_BLOCK_DAMPING[jnp.finfo(plan.dtype).bits]
    return jnp.maximum(state.damping, least) * _mean_eigenvalue(plan, estimates)


def _mean_eigenvalue(plan: Plan, estimates: Estimates) -> Array:
    """Returns that of the whole model's curvature, or 1 if it has none."""
    total, parts = sum(block.size for block in plan.directions), []
    for block in plan.directions:
        traces = kronecker.traces(estimates.factors[block.name])
        means = (traces[factor.name] / factor.size for factor in block.factors)
        parts.append(math.prod(means) * (math.prod(block.dims) / total))
    return nonzero(jnp.concatenate(parts, dtype=plan.dtype).sum())
