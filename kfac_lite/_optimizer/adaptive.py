"""`adaptive_kfac`: K-FAC that chooses its own rate, momentum and damping."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import _sharding, parallel
from kfac_lite._curvature.products import Linearisation
from kfac_lite._optimizer import options, preconditioners, refresh, steps
from kfac_lite._optimizer.binding import Binding, beside, wide_zeros
from kfac_lite._optimizer.options import Cadence, Method
from kfac_lite._optimizer.problem import Leaves, Problem, check_axes
from kfac_lite._optimizer.state import (
    FORMAT_VERSION,
    AdaptiveState,
    check_version,
    counter,
    key_data,
    placeholder,
)
from kfac_lite._tracing import interpreter, parameters
from kfac_lite._tracing.loss import LossFn, compiled_when_eager
from kfac_lite._tracing.parameters import Packed, PyTree
from kfac_lite.linalg._common import nonzero

# Damping is relative to the mean eigenvalue of the whole model's curvature.
_DAMPING_RANGE = (1e-8, 1e8)
# The exact model may need no damping, but its Kronecker approximation always does.
_LEAST_BLOCK_DAMPING = 1e-3
_DAMPING_DECAY = 0.95
_DAMPING_ON_REJECTION = 2.0
# The loss falls twice as far as predicted when damping is all that limits the step.
_OVERDAMPED, _DAMPING_WHEN_OVERDAMPED = 1.6, 0.5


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
) -> optax.GradientTransformationExtraArgs:
    r"""K-FAC with no learning rate, as in Martens and Grosse (2015).

    The update is the combination :math:`\delta` of the preconditioned gradient and
    the last update that minimises

    .. math:: \nabla L^T \delta + \tfrac12 \delta^T (F + \lambda I) \delta,

    with :math:`F` the batch's exact Gauss-Newton matrix. :math:`\lambda` falls while
    this model predicts the loss well and rises when it does not. A step that raises
    the batch's loss is rejected. So use large batches and a loss from
    `kfac_lite.losses`, put any penalty in `loss_fn`, and do not rescale the updates.

    Args:
        damping: Where :math:`\lambda` starts, relative to the mean eigenvalue of the
            whole model's curvature. The preconditioner uses the same, but at least
            0.001. The other arguments are as in `kfac`.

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
    if loss_fn is None:
        raise TypeError("`adaptive_kfac` needs a `loss_fn`. Without one, use `kfac`.")
    method = Method.of(
        loss_fn,
        example_batch,
        estimator=estimator,
        inverse="cholesky" if inverse == "auto" else inverse,
        step_rule="adaptive",
        max_factor_size=max_factor_size,
        has_aux=has_aux,
        axis_name=axis_name,
    )
    low, high = _DAMPING_RANGE
    options.check_number(
        "damping", damping, "in [1e-8, 1e8]", lambda x: low <= x <= high
    )
    options.check_seed(seed)
    cadence = Cadence(ema_decay, statistics_period, inverse_period).checked()
    binding = Binding(method, example_batch, example_params)

    def init(params: optax.Params) -> AdaptiveState:
        problem, replicate = binding.at_init(params), beside(params)
        dtype = problem.dtype if problem else jnp.float32
        return AdaptiveState(
            format_version=replicate(counter(FORMAT_VERSION)),
            step=replicate(counter()),
            skipped_steps=replicate(counter()),
            rejected_steps=replicate(counter()),
            key=replicate(key_data(seed)),
            last_damping=replicate(jnp.array(damping, dtype)),
            last_update=wide_zeros(params),
            estimates=replicate(refresh.initial(problem) if problem else placeholder()),
        )

    def update(
        updates: optax.Updates,
        state: Any,
        params: Any = None,
        *,
        batch: Any = None,
        full_params: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, AdaptiveState]:
        check_version(state.format_version)
        if not parameters.shapes(updates):
            return updates, state
        inputs = binding.at_update(updates, params, batch, full_params)
        return _update(method, cadence, updates, state, *inputs)

    return optax.GradientTransformationExtraArgs(init, update)


@compiled_when_eager("method")
def _update(
    method: Method,
    cadence: Cadence,
    grads: PyTree,
    state: AdaptiveState,
    whole: PyTree,
    batch: Packed,
) -> tuple[PyTree, AdaptiveState]:
    check_axes(method, (whole, batch))
    problem = Problem.of(method, grads, whole, batch)
    refresh.check_fit(problem, state.estimates)
    given, previous = problem.number(grads), problem.number(state.last_update)
    last = {i: previous[i] for i in problem.shapes}
    gradient = {i: jnp.asarray(given[i], x.dtype) for i, x in last.items()}
    ok = jnp.stack([jnp.isfinite(x).all() for x in gradient.values()]).all()
    ok &= state.format_version == FORMAT_VERSION

    refresher = refresh.Refresher(problem, cadence, gradient, state.step, state.key)
    block_damping = jnp.maximum(state.last_damping, _LEAST_BLOCK_DAMPING)
    estimates = refresher.refresh(state.estimates, block_damping, ok)
    scale = preconditioners.mean_eigenvalue(estimates.factors, problem)
    damping = state.last_damping * scale
    direction = _sharding.automatic(
        functools.partial(steps.natural, problem),
        *(gradient, estimates.preconditioners, block_damping * scale),
        like=gradient,
    )

    step, before, predicted = _minimise_model(problem, [direction, last], damping)
    change = _loss_after(problem, step) - before
    accepted = ok & (change <= 0) & jnp.isfinite(predicted)
    # Levenberg-Marquardt. A change that rounding could hide says nothing of the model.
    telling = ok & (-predicted > 8 * jnp.finfo(before.dtype).eps * jnp.abs(before))
    ratio = change / nonzero(predicted)
    factor = jnp.select(
        [~telling, ~accepted, ratio < 0.25, ratio > _OVERDAMPED, ratio > 0.75],
        [
            1,
            _DAMPING_ON_REJECTION,
            1 / _DAMPING_DECAY,
            _DAMPING_WHEN_OVERDAMPED,
            _DAMPING_DECAY,
        ],
        1,
    ).astype(damping.dtype)

    step = {i: jnp.where(accepted, x, 0) for i, x in step.items()}
    step = _sharding.shard_like(step, last)
    return problem.restore(step, grads), state._replace(
        step=state.step + ok,
        skipped_steps=state.skipped_steps + ~ok,
        rejected_steps=state.rejected_steps + (ok & ~accepted),
        last_damping=jnp.clip(state.last_damping * factor, *_DAMPING_RANGE),
        last_update=problem.restore(
            optax.tree.where(ok, step, last), state.last_update
        ),
        estimates=estimates,
    )


def _minimise_model(
    problem: Problem, directions: Sequence[Leaves], damping: Array
) -> tuple[Leaves, Array, Array]:
    """Returns the best step in a plane, the loss before it, and its predicted change.

    The slopes are those of the batch's own loss, which is also what judges the step.
    """
    assert problem.model is not None
    axes, inputs = problem.method.axes, problem.inputs(problem.batch)
    linear = Linearisation.of(problem.model, inputs, list(problem.shapes), axes)
    u, v = map(_unit, directions)
    slopes, images = [], []
    for direction in (u, v):
        tangent = {i: x.astype(inputs[i].dtype) for i, x in direction.items()}
        slope, image = linear.push(_sharding.vary(tangent, _sharding.checked(axes)))
        slopes.append(slope)
        images.append(image)

    def products(x: Any, y: Any) -> Array:
        return jnp.stack([_dot(x, x), _dot(x, y), _dot(y, y)]).astype(damping.dtype)

    loss, s, t = parallel.mean(jnp.stack([linear.loss, *slopes]), axes)
    a, b, c = parallel.sum(products(*images), axes) + damping * products(u, v)
    # Make v conjugate to u, and drop it if little is left of it.
    overlap = b / nonzero(a)
    left = c - overlap * b
    beta = jnp.where(left > 1e-4 * c, (overlap * s - t) / nonzero(left), 0)
    alpha = -s / nonzero(a) - beta * overlap
    step = {i: (alpha * u[i] + beta * v[i]).astype(u[i].dtype) for i in u}
    return step, loss, (alpha * s + beta * t) / 2


def _loss_after(problem: Problem, step: Leaves) -> Array:
    assert problem.model is not None
    inputs = [
        (x + step[i]).astype(x.dtype) if i in step else x
        for i, x in enumerate(problem.inputs(problem.batch))
    ]
    loss, _ = interpreter.run(problem.model, inputs, {}, {})
    return parallel.mean(loss, problem.method.axes)


def _dot(x: Any, y: Any) -> Array:
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(y))
    return jnp.asarray(sum(jnp.sum(a * b) for a, b in pairs))


def _unit(direction: Leaves) -> Leaves:
    """Scales the largest entry to 1, so that products stay in range."""
    largest = nonzero(jnp.stack([jnp.abs(x).max() for x in direction.values()]).max())
    return {i: x / largest.astype(x.dtype) for i, x in direction.items()}
