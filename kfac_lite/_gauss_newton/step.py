"""One step of `gauss_newton`: with its own damping and length, or SPRING's."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._curvature.objective import Objective
from kfac_lite._curvature.quadratic import Quadratic, dot, unit
from kfac_lite._gauss_newton import metric, pace
from kfac_lite._gauss_newton.rows import Rows
from kfac_lite._gauss_newton.search import Found, search
from kfac_lite._gauss_newton.state import GaussNewtonState, Outcome
from kfac_lite._gauss_newton.system import System
from kfac_lite._gauss_newton.whitening import Request
from kfac_lite._tracing.parameters import Leaves
from kfac_lite._transformation import diagnostics
from kfac_lite._transformation.state import saturating_add
from kfac_lite.linalg._common import nonzero, safe_sqrt


class Hyperparameters(NamedTuple):
    """A `damping` of 0 is to be chosen on the first step."""

    learning_rate: Any
    damping: Any
    momentum: Any
    norm_constraint: Any


class Batch(NamedTuple):
    """What a step knows of the loss.

    Attributes:
        params: Unlike the model's inputs, these are known to be alike on all devices.
        penalties: The diagonal curvature of unmarked priors, if there are any.
        checksum: As in `Pace`.
        dispersion: Twice the loss that the noise in the labels is expected to cause,
            for the likelihoods that fix it. It does not fall as they are fitted.
    """

    params: Leaves
    model: Quadratic
    rows: Rows
    penalties: Leaves
    checksum: Array
    dispersion: Any


def spring(
    batch: Batch, hyper: Hyperparameters, state: GaussNewtonState, gradient: Leaves
) -> tuple[Leaves, GaussNewtonState]:
    """Here and below, the state's `last_update` and `metric` are by position."""
    model, source = batch.model, batch.rows
    moves = source.spread(_moves(gradient, model.gradient(gradient)))
    system = System(source, moves, Request())
    damping = jnp.asarray(hyper.damping, source.dtype)
    given, last = source.join(gradient), source.join(state.last_update)
    last *= jnp.asarray(0 if hyper.momentum is None else hyper.momentum, last.dtype)
    direction = system.solve(system.factor(damping), damping, given, last)
    ok = jnp.isfinite(given).all() & state.readable
    usable = ok & jnp.isfinite(system.trace)
    failed = usable & ~jnp.isfinite(direction).all()
    direction = jax.lax.cond(
        failed, lambda: system.solve_singular(damping, given, last), lambda: direction
    )

    rate, square = hyper.learning_rate, dot(direction, direction)
    if hyper.norm_constraint is not None:
        rate = jnp.minimum(
            rate, hyper.norm_constraint**0.5 / nonzero(safe_sqrt(square))
        )
    usable &= jnp.isfinite(square)
    step = source.split(jnp.where(usable, -rate * direction, 0))
    status = jnp.where(usable, diagnostics.RUNNING, diagnostics.NON_FINITE_DATA)
    return step, _concluded(
        state.with_damping(damping),
        ok,
        usable,
        Outcome(model.loss, _norm(given), status),
        {"last_update": source.split(direction)},
        failed_factorizations=failed,
        rounded_steps=failed | (usable & (damping <= system.least)),
    )


def levenberg_marquardt(
    batch: Batch, state: GaussNewtonState, gradient: Leaves
) -> tuple[Leaves, GaussNewtonState]:
    """Chooses the metric and the damping, and searches for a step."""
    model, source = batch.model, batch.rows
    loss, dtype = model.loss.astype(source.dtype), source.dtype
    own = model.gradient(gradient)
    moves = source.spread(_moves(gradient, own))
    params = _sharding.replicated(batch.params)
    given, last = source.join(gradient), source.join(state.last_update)
    excess = state.excess_slope, state.excess_curvature
    objective = Objective.of(
        model, given, jnp.where(moves, source.join(own), 0), last, *excess
    )

    squares, slopes = source.column_squares(), source.split(objective.gradient)
    before = _sharding.replicated(state.metric)
    sizes = metric.column_sizes([*before], squares, before, params, slopes, loss)
    roots = source.spread(metric.roots(sizes, squares))

    # Each parameter of a curve has a role of its own, so the largest change counts.
    weights = gradient.keys() - sizes
    is_curve = not weights
    norm_of = functools.partial(jnp.linalg.norm, ord=jnp.inf if is_curve else 2)
    here = roots * source.join(params)

    def relative_size(x: Array) -> Array:
        return norm_of(roots * x) / nonzero(norm_of(here))

    # The damping starts at the mean eigenvalue. Where the loss has no curvature, it
    # starts where a step would take the loss to about zero.
    trace = (source.join(squares) / roots / roots).sum()
    steep = jnp.square(objective.gradient / roots).sum()
    mean = jnp.maximum(trace, steep / nonzero(2 * jnp.abs(loss)))
    mean = nonzero(mean / min(source.count, len(given))).astype(dtype)
    least = mean * jnp.finfo(dtype).eps ** 3

    fresh = (state.pace.checksum != batch.checksum) & (state.pace.checksum != 0)
    undone = source.after(-last)[0].astype(dtype)
    # A classifier whose loss falls towards zero is only growing overconfident.
    levels = (x + batch.dispersion for x in (loss, undone))
    paced = optax.tree.where(fresh, state.pace.observe(state.step, *levels), state.pace)
    noise = 2 * jnp.abs(loss) * (1 - paced.smooth)
    noise = jnp.maximum(noise, batch.dispersion) / source.count
    for_noise = paced.least_damping(noise, dot(here, here) / len(given))
    least = jnp.maximum(least, fresh * for_noise).astype(dtype)
    damping = jnp.maximum(jnp.where(state.damping > 0, state.damping, mean), least)
    of_last, longest, identity = paced.restraint(fresh, least / damping)

    # The diagonal curvature that the Jacobian lacks joins the damping, in the metric.
    lacking = source.spread({i: batch.penalties.get(i, 0) for i in gradient})
    lacking += objective.excess_curvature
    scales = moves / jnp.hypot(roots, safe_sqrt(lacking / damping))
    system = System(source, scales, Request(weights, identity))
    smooth = jax.lax.cond(
        fresh & (paced.seen == 1),
        lambda: (system.roughness() < pace.SMOOTH).astype(paced.smooth.dtype),
        lambda: paced.smooth,
    )

    # While an amplitude is far too small, a rate or a position has almost no effect. A
    # free step would throw it to where it has none at all, and the fit would end there.
    radius = jnp.where(is_curve & here.any(), 1 + relative_size(last), jnp.inf)

    # A fit that has ended, and has not been changed since, is not searched again.
    norm, ok = _norm(given), jnp.isfinite(given).all() & state.readable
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
        lacking,
        relative_size,
        momentum=-of_last * last * source.spread({i: i in weights for i in gradient}),
        damping=jnp.maximum(damping, system.least),
        least=jnp.maximum(least, system.least),
        longest=longest,
        radius=radius,
        skipped=~usable | ended,
    )

    status = jnp.where(ended, state.outcome.status, _status(found, loss))
    status = jnp.where(usable, status, diagnostics.NON_FINITE_DATA)
    step = _sharding.shard_like(source.split(found.step), state.last_update)
    kept = {
        "last_update": step,
        "metric": sizes,
        "pace": paced.stepped(batch.checksum, found.length, smooth),
        "rule": state.with_damping(
            jnp.where(found.lowers, found.damping, damping)
        ).rule,
        **objective.memory(found.step),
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


def _norm(x: Array) -> Array:
    """The square of a gradient in physical units can overflow."""
    scaled = unit(x)
    return dot(x, scaled) / nonzero(safe_sqrt(dot(scaled, scaled)))
