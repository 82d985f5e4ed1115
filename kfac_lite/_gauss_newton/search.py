"""Finds a step that lowers the batch's loss, raising the damping until one does."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _sharding
from kfac_lite._curvature.objective import Objective
from kfac_lite._curvature.quadratic import dot
from kfac_lite._gauss_newton.rows import Rows
from kfac_lite._gauss_newton.system import System
from kfac_lite.linalg._common import nonzero

# These lengths are tried along the step, and the best says what to multiply the damping
# by. Short steps at a low damping fit the hard directions while the loss is still
# large. Left until it is small, they take many more steps.
_FACTORS = {1.0: 0.1, 0.63: 0.1, 0.4: 0.1, 0.25: 0.1, 0.16: 3.0, 0.1: 10.0}
# The residuals' second derivative is a finite difference over this part of the step.
_DIFFERENCE = 0.2
# What the bend leaves of their nonlinearity is measured at this length.
_PROBE = 0.5
# Each correction may be at most this part of the step.
_MOST_BEND = 0.5
_MOST_TRIES = 80


class Found(NamedTuple):
    """Where the search stands after a try.

    Attributes:
        step, loss: The step, and the loss after it. It is zero unless it `lowers` that.
        length: Its part of the whole Gauss-Newton step.
        damping: That of the next try or, once the search has ended, of the next step.
        probed: Whether the least damping has been tried.
        promise, reach: The largest gain that a try has predicted, and the largest size
            of its step, relative to the parameters.
    """

    step: Array
    loss: Array
    length: Array
    damping: Array
    tries: Array
    failures: Array
    lowers: Array
    ended: Array
    probed: Array
    promise: Array
    reach: Array


def search(
    rows: Rows,
    system: System,
    objective: Objective,
    lacking: Array,
    relative_size: Callable[[Array], Array],
    *,
    momentum: Array,
    damping: Array,
    least: Array,
    longest: Array,
    radius: Array,
    skipped: Array,
) -> Found:
    """Searches along the path ``-t v - t² a - t³ b``, for t up to `longest`.

    v is the damped Gauss-Newton direction nearest to `momentum`, and a and b are from
    `_corrections`. The `relative_size` of t v is at most `radius`, unless the residuals
    are linear along v, or rounding hides every such step.

    `system` holds the diagonal curvature `lacking` as a part of the first `damping`.
    """
    gradient, dtype = objective.gradient, damping.dtype
    lengths, factors = jnp.array([*_FACTORS.items()], dtype).T
    # Rounding can spoil a and b, so the whole step is also tried without them. The
    # length 0 gives the loss to compare with, rounded in the same way as the others.
    lengths = jnp.concatenate([lengths, jnp.array([1, longest, 0], dtype)])
    powers = jnp.stack([lengths**2, lengths**3], 1).at[-3].set(0)
    factors = jnp.append(factors, factors[0])

    rounding = jnp.finfo(dtype).eps * jnp.abs(objective.model.loss) / 4

    def attempt(old: Found) -> Found:
        factor = system.factor(old.damping)
        v = system.solve(factor, old.damping, gradient, (old.tries == 0) * momentum)
        a, b = _corrections(rows, functools.partial(system.fit, factor), v)
        promise, reach = dot(gradient, v) / 2, relative_size(v)
        turns = jnp.stack([relative_size(a), relative_size(b)])
        # A correction that is larger than the step itself could lead to another valley.
        small = powers * turns < _MOST_BEND * lengths[:, None] * reach
        points = jnp.column_stack([lengths, powers * (small & small[:, :1])])

        def along(point: Array) -> Array:
            return -(point[0] * v + point[1] * a + point[2] * b)

        def judge(point: Array) -> Array:
            step = along(point)
            loss = rows.after(step)[0]
            return jnp.stack([loss, objective.change(step, loss)])

        losses, changes = rows.map(judge, points).T
        free = old.probed | (2 * turns[0] <= jnp.finfo(dtype).eps ** 0.5 * reach)
        allowed = jnp.isfinite(changes) & (free | (lengths * reach <= radius))
        changes = jnp.where(allowed, changes - changes[-1], jnp.inf)[:-1]
        best = changes[:-1].argmin()
        taken = jnp.where(
            (lengths[best] > longest) & (changes[-1] < 0), len(changes) - 1, best
        )
        solved = jnp.isfinite(promise)

        # When the damping hides all progress under rounding, less of it may show some.
        hidden = objective.is_hidden(-jnp.abs(promise)) | (reach < jnp.finfo(dtype).eps)
        probes = hidden & ~old.probed & (old.damping > least)
        lowers = (changes[taken] < -rounding) & ~probes
        exhausted = (
            hidden
            | (old.probed & (old.damping >= damping))
            | (old.tries >= _MOST_TRIES)
        )
        # A damping that has just failed is not tried again on the very next step.
        change = jnp.maximum(factors[best], old.tries > 0)
        after = old.damping * jnp.where(lowers & ~hidden, change, 10)
        # Less damping has less of that curvature too, and so promises too much.
        lost = jnp.maximum(1 - old.damping / damping, 0) * dot(v, lacking * v) / 2
        promise /= 1 + lost / nonzero(jnp.abs(promise))
        return Found(
            step=jnp.where(lowers, along(points[taken]), old.step),
            loss=jnp.where(lowers, losses[taken], old.loss),
            length=lengths[taken],
            damping=jnp.where(probes, least, after),
            tries=old.tries + 1,
            failures=old.failures + ~solved,
            lowers=lowers,
            ended=lowers | (exhausted & ~probes),
            probed=old.probed | probes,
            promise=jnp.fmax(old.promise, promise),
            reach=jnp.fmax(old.reach, reach),
        )

    zero, count, no = jnp.zeros((), dtype), jnp.zeros((), jnp.int32), jnp.array(False)
    start = Found(
        step=jnp.zeros_like(gradient),
        loss=objective.model.loss,
        length=zero + 1,
        damping=damping,
        tries=count,
        failures=count,
        lowers=no,
        ended=skipped,
        probed=no,
        promise=zero,
        reach=zero,
    )
    start = _sharding.vary(start, _sharding.varying_in((gradient, damping, start)))
    return jax.lax.while_loop(lambda x: ~x.ended, attempt, start)


def _corrections(
    rows: Rows, fit: Callable[[Array], Array], v: Array
) -> tuple[Array, Array]:
    """Returns a and b, with which the residuals move in a straight line along the path.

    2 a is the geodesic acceleration (Transtrum and Sethna, 2012), which cancels their
    second derivative along v, and b cancels most of what is left.
    """

    def cancelling(x: Array) -> Array:
        return fit(jnp.where(jnp.isfinite(x).all(), x, 0))

    differences = jnp.array([_DIFFERENCE, -_DIFFERENCE], v.dtype)
    ahead, behind = rows.map(lambda t: rows.after(t * v)[1], differences)
    a = cancelling((ahead + behind) / (2 * _DIFFERENCE**2))
    straight = _PROBE * (behind - ahead) / (2 * _DIFFERENCE)
    bent = rows.after(-_PROBE * v - _PROBE**2 * a)[1]
    return a, cancelling((bent - straight) / _PROBE**3)
