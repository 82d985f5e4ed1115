"""One step of `gauss_newton`: with its own damping and length, or SPRING's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._curvature.objective import Objective
from kfac_lite._curvature.quadratic import Quadratic, dot, unit
from kfac_lite._gauss_newton import metric, pace, rows
from kfac_lite._gauss_newton.rows import Rows
from kfac_lite._gauss_newton.search import Found, search
from kfac_lite._gauss_newton.state import GaussNewtonState, Outcome
from kfac_lite._gauss_newton.system import System
from kfac_lite._tracing.parameters import Leaves
from kfac_lite._transformation import diagnostics
from kfac_lite._transformation.state import saturating_add
from kfac_lite.linalg._common import abs_square, nonzero, safe_sqrt

# A network's next direction is the one nearest to this much of the last. After a long
# step it is less, since little of the last direction is then left to take.
MOMENTUM, _MOMENTUM_PER_REMAINDER = 0.9, 1.3


class Hyperparameters(NamedTuple):
    """A `damping` of 0 is to be chosen on the first step."""

    learning_rate: Any
    damping: Any
    momentum: Any
    norm_constraint: Any


class Batch(NamedTuple):
    """What a step knows of the loss.

    Attributes:
        penalties: The diagonal curvature of unmarked priors, if there are any.
        checksum: As in `Pace`.
        dispersion: Twice the loss that the noise in the labels is expected to cause,
            for the likelihoods that fix it. It does not fall as they are fitted.
    """

    model: Quadratic
    rows: Rows
    penalties: Leaves
    checksum: Array
    dispersion: Any


def spring(
    batch: Batch, hyper: Hyperparameters, state: GaussNewtonState, gradient: Leaves
) -> tuple[Leaves, GaussNewtonState]:
    """Here and below, the state's `last_update` and `metric` are by position."""
    model, dtype = batch.model, batch.rows.dtype
    moves = _moves(gradient, model.gradient(gradient))
    system = System(batch.rows, optax.tree.cast(moves, dtype))
    damping = jnp.asarray(hyper.damping, dtype)
    last = optax.tree.scale(
        0 if hyper.momentum is None else hyper.momentum, state.last_update
    )
    direction = system.solve(system.factor(damping), damping, gradient, last)
    ok = _is_finite(gradient) & state.readable
    usable = ok & jnp.isfinite(system.trace)
    failed = usable & ~_is_finite(direction)
    direction = jax.lax.cond(
        failed,
        lambda: system.solve_singular(damping, gradient, last),
        lambda: direction,
    )
    direction = _sharding.cast_like(direction, gradient)

    rate, square = hyper.learning_rate, dot(direction, direction)
    if hyper.norm_constraint is not None:
        rate = jnp.minimum(
            rate, hyper.norm_constraint**0.5 / nonzero(safe_sqrt(square))
        )
    usable &= jnp.isfinite(square)
    step = {
        i: jnp.where(usable, -rate * x, 0).astype(x.dtype) for i, x in direction.items()
    }
    status = jnp.where(usable, diagnostics.RUNNING, diagnostics.NON_FINITE_DATA)
    return step, _concluded(
        state.with_damping(damping),
        ok,
        usable,
        Outcome(model.loss, _norm(gradient), status),
        {"last_update": direction},
        failed_factorizations=failed,
        rounded_steps=failed | (usable & (damping <= system.least)),
    )


def levenberg_marquardt(
    batch: Batch, state: GaussNewtonState, gradient: Leaves
) -> tuple[Leaves, GaussNewtonState]:
    """Chooses the metric and the damping, and searches for a step."""
    model, source, last = batch.model, batch.rows, state.last_update
    loss, dtype = model.loss.astype(source.dtype), source.dtype
    own = model.gradient(gradient)
    moves = _moves(gradient, own)
    own = {i: jnp.where(moves[i], x, 0) for i, x in own.items()}
    objective = Objective.of(
        model, gradient, own, last, state.excess_slope, state.excess_curvature
    )
    params, slopes = _sharding.replicated(
        ({i: model.inputs[i] for i in last}, objective.gradient)
    )

    squares = source.column_squares()
    before = _sharding.replicated(state.metric)
    sizes = metric.column_sizes([*before], squares, before, params, slopes, loss)
    roots = metric.roots(sizes, squares)

    def squared_size(x: Leaves) -> Array:
        scaled = {i: roots[i] * y for i, y in _sharding.replicated(x).items()}
        return dot(scaled, scaled)

    # The damping starts at the mean eigenvalue. Where the loss has no curvature, it
    # starts where a step would take the loss to about zero.
    trace = sum((x / roots[i] / roots[i]).sum() for i, x in squares.items())
    steep = sum(abs_square(x / roots[i]).sum() for i, x in slopes.items())
    mean = jnp.maximum(trace, steep / nonzero(2 * jnp.abs(loss)))
    mean = nonzero(mean / min(source.count, rows.size(source.like))).astype(dtype)
    least = mean * jnp.finfo(dtype).eps ** 3

    fresh = (state.pace.checksum != batch.checksum) & (state.pace.checksum != 0)
    undone = source.after(optax.tree.scale(-1, last))[0].astype(dtype)
    # A classifier whose loss falls towards zero is only growing overconfident.
    levels = (x + batch.dispersion for x in (loss, undone))
    paced = optax.tree.where(fresh, state.pace.observe(state.step, *levels), state.pace)
    noise = 2 * jnp.abs(loss) * (1 - paced.smooth)
    noise = jnp.maximum(noise, batch.dispersion) / source.count
    weights = squared_size(params) / rows.size(source.like)
    least = jnp.maximum(least, fresh * paced.least_damping(noise, weights)).astype(
        dtype
    )
    damping = jnp.maximum(jnp.where(state.damping > 0, state.damping, mean), least)

    # The diagonal curvature that the Jacobian lacks joins the damping, in the metric.
    lacking = {i: batch.penalties.get(i, 0) + objective.excess_curvature for i in last}
    lacking, moves = _sharding.replicated((lacking, moves))
    scales = {
        i: moves[i] / jnp.hypot(x, safe_sqrt(lacking[i] / damping))
        for i, x in roots.items()
    }
    system = System(source, scales)
    smooth = jax.lax.cond(
        fresh & (paced.seen == 0),
        lambda: (system.roughness() < pace.SMOOTH).astype(paced.smooth.dtype),
        lambda: paced.smooth,
    )

    # A fit that has ended, and has not been changed since, is not searched again.
    norm, ok = _norm(gradient).astype(dtype), _is_finite(gradient) & state.readable
    usable = ok & jnp.isfinite(system.trace + loss + mean)
    ended = jnp.isin(
        state.outcome.status,
        jnp.array([diagnostics.CONVERGED, diagnostics.LIMITED_BY_ROUNDING]),
    )
    ended &= (
        ~fresh & (state.outcome.loss == loss) & (state.outcome.gradient_norm == norm)
    )
    found = search(
        source,
        system,
        objective,
        lambda x: jnp.sqrt(squared_size(x) / nonzero(squared_size(params))),
        {i: -(i not in sizes) * paced.momentum * x for i, x in last.items()},
        jnp.maximum(damping, system.least),
        jnp.maximum(least, system.least),
        jnp.where(fresh, 1 - paced.shortening, 1),
        ~usable | ended,
    )

    status = jnp.where(ended, state.outcome.status, _status(found, loss))
    status = jnp.where(usable, status, diagnostics.NON_FINITE_DATA)
    momentum = jnp.minimum(MOMENTUM, _MOMENTUM_PER_REMAINDER * (1 - found.length))
    step = _sharding.shard_like(found.step, last)
    kept = {
        "last_update": step,
        "metric": sizes,
        "pace": paced._replace(
            checksum=batch.checksum, momentum=momentum / found.length, smooth=smooth
        ),
        "rule": state.with_damping(
            jnp.where(found.lowers, found.damping, damping)
        ).rule,
        **objective.memory(step),
    }
    return step, _concluded(
        state,
        ok,
        usable,
        Outcome(found.loss, norm, status),
        kept,
        rejected_steps=jnp.maximum(found.tries - found.lowers, 0),
        failed_factorizations=found.failures,
        rounded_steps=usable & ~ended & (status == diagnostics.LIMITED_BY_ROUNDING),
    )


def _status(found: Found, loss: Array) -> Array:
    """A search that fails has converged if no try promised more than rounding."""
    tolerance = jnp.finfo(loss.dtype).eps ** 0.5
    converged = (found.promise <= tolerance * jnp.abs(loss)) | (
        found.reach <= tolerance
    )
    stuck = jnp.where(converged, diagnostics.CONVERGED, diagnostics.LIMITED_BY_ROUNDING)
    return jnp.where(found.lowers, diagnostics.RUNNING, stuck)


def _concluded(
    state: GaussNewtonState,
    ok: Array,
    usable: Array,
    outcome: Outcome,
    kept: dict[str, Any],
    **counts: Array,
) -> GaussNewtonState:
    """Returns the state after a step. Only a `usable` one changes the fields `kept`."""
    old = {name: state.fields[name] for name in kept}
    counts["skipped_statistics"] = ok & ~usable
    outcome = optax.tree.where(
        usable, outcome, state.outcome._replace(status=outcome.status)
    )
    return state._replace(
        **optax.tree.where(usable, _sharding.cast_like(kept, old), old),
        **{name: saturating_add(state.fields[name], x) for name, x in counts.items()},
        outcome=_sharding.cast_like(outcome, state.outcome),
    ).counted(ok)


def _moves(given: Leaves, own: Leaves) -> Leaves:
    """An entry is frozen if its gradient was masked, as is a leaf that has none."""
    return {i: (x != 0).any() & ((x != 0) | (own[i] == 0)) for i, x in given.items()}


def _is_finite(x: Leaves) -> Array:
    return jnp.stack([jnp.isfinite(y).all() for y in x.values()]).all()


def _norm(x: Leaves) -> Array:
    """The square of a gradient in physical units can overflow."""
    scaled = unit(x)
    return dot(x, scaled) / nonzero(safe_sqrt(dot(scaled, scaled)))
