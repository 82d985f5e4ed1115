"""The default step, which follows the noise. It is the only rule a release may change.

docs/mathematics.md states it, and docs/benchmarks.md says what each part is worth.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite._blocks.base import Block
from kfac_lite._kfac import adam, fading, precondition
from kfac_lite._kfac.factors import Refresh
from kfac_lite._kfac.inverses import Damped
from kfac_lite._kfac.matrices import Matrices, looked_up
from kfac_lite._kfac.momentum import Momentum
from kfac_lite._kfac.named import STEP_RMS, safe_powers
from kfac_lite._kfac.options import Rule
from kfac_lite._kfac.stacks import Direction, Stack
from kfac_lite._kfac.state import DefaultState, Estimates
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.parameters import Leaves
from kfac_lite.linalg._common import abs_square, nonzero, safe_sqrt
from kfac_lite.linalg._iterations import rough_polar

# What the user's damping is multiplied by, if there is a loss to measure. A layer takes
# the share of that which is its noise.
DAMPING_MULTIPLE = 10
# The number of steps over which that share is averaged, and its least value.
NOISE_MEMORY, QUIETEST = 20, 0.03
# The factors have evened the singular values out, so fewer than Muon's five will do.
ITERATIONS = 3
# The drift averages over the last part of the run of this size, and has at most this
# weight.
DRIFT_SPAN, MOST_DRIFT = 1 / 8, 16
# A hidden layer may move the predictions this many times as far as all the others do.
MOST_EFFECT = 2
# Under noise, this much of the identity is added to each inverse. A wide layer's top
# directions would otherwise be shrunk too far for the iterations to bring them back.
FLOOR = 0.2
# The floor and the projection begin at the first of these shares of noise, and are
# whole at the second.
QUIET, NOISY = 0.5, 0.7


def _direction(block: Block, layer: Layer, estimator: str) -> Direction | None:
    # Words differ so much in frequency that damping would stall the rare ones. So the
    # head that predicts them takes Adam's step, as the table that reads them does.
    if block.entrywise or layer.predicts_words:
        return None
    if len(block.dims) == 1 or (layer.uses and not layer.hidden):
        return Direction("linear", safe_powers(block, layer, estimator))
    powers = safe_powers(block, layer, estimator, empirical_power=-1.0)
    return Direction("polar", powers, ITERATIONS, bfloat16=block.dtype == jnp.float32)


RULE = Rule(_direction, budgeted=True)


def step(
    refresh: Refresh, state: DefaultState, gradient: Leaves, weights: Leaves
) -> tuple[Leaves, DefaultState]:
    """Returns the step, before the learning rate, and the state after it.

    Each lower-case quantity below is a vector, with a number for each matrix.
    """
    matrices, hyper = refresh.matrices, refresh.hyper
    plan = matrices.plan
    hidden = matrices.each(lambda block: plan.directions[block].iterations > 0)
    m = Momentum.of(plan, state, gradient, hyper.momentum)
    G, A, M, W = map(matrices.view, (m.gradient, m.average, m.nesterov, weights))
    g_size, a_size, m_size = matrices.means(lambda *x: [*map(jnp.abs, x)], G, A, M)
    ok = jnp.isfinite(jnp.append(m_size, m.adam_sizes)).all() & state.readable

    # 1. Noise. An average keeps a share w of the power of white noise, and w² of that
    # of a gradient which flips its sign on every step.
    w = (1 - hyper.momentum) / (1 + hyper.momentum)
    kept = jnp.square(a_size / nonzero(g_size))
    now = jnp.where(kept < w, (kept - w * w) / nonzero(w - w * w), 1)
    noise = 1 - matrices.by_stack(state.quietness)
    noise += jnp.where((g_size > 0) & (w < 1), now - noise, 0) / NOISE_MEMORY
    noise = jnp.maximum(noise, QUIETEST).astype(plan.dtype)
    noisy = ((noise - QUIET) / (NOISY - QUIET)).clip(0, 1)

    # 2. Damping, in proportion to the noise.
    def damping(estimates: Estimates, _: Array) -> Damped:
        own = hyper.damping * noise * _columns_per_row(matrices, estimates)
        # Less damping than this would be lost in the factors' rounding.
        return Damped(jnp.maximum(own, 1e-6), FLOOR * noisy)

    state = refresh(state, m.gradient, damping, ok)

    # 3. Direction: A⁻¹ M G⁻¹, which in a hidden layer is then made orthogonal.
    per_m = _reciprocal(m_size)
    X, _ = precondition.directions(
        matrices, state, damping, matrices.scale(M, per_m), _polar
    )
    xx, ww, xw, gw = matrices.means(_products, X, W, G)
    x_size, w_size = safe_sqrt(xx), jnp.sqrt(nonzero(ww))

    # 4. Size. A hidden layer's is fixed, and under noise it turns the weight more than
    # it grows it. A head's is linear in its momentum, so rare events count in full.
    gain = jnp.where(hidden, 1, x_size)
    before = matrices.by_stack(state.gradient_size)
    newest = jnp.where(before == 0, 1, adam.newest_weight(state))
    running = adam.root_mean_square(before, gain * g_size, newest)
    per_g = _reciprocal(running)
    of_x = jnp.where(hidden, STEP_RMS / nonzero(x_size), m_size * per_g)
    slope = (gw * per_m / w_size).clip(-1, 1)
    of_w = hidden * noisy * (STEP_RMS * slope - of_x * xw / w_size) / w_size

    # 5. Drift. Where there is little noise, the direction's long average is added.
    of_drift = (1 / noise - 2).clip(0, MOST_DRIFT)
    activity = jnp.append(matrices.by_name(m_size), m.adam_sizes)
    fractions, usual = fading.fade(state.usual_activity, activity)
    length = matrices.by_stack(fractions[: len(hidden)]) * _limits(matrices, m_size)
    length *= jax.lax.rsqrt(1 + of_drift)
    newest = 1 / (1 + DRIFT_SPAN * state.step.astype(plan.dtype))
    numbers = jnp.stack([of_x, of_w, of_drift, length, gain * per_g / w**0.5], 1)
    drift = {i: state.drift[name] for i, name in plan.preconditioned.items()}
    trees = weights, drift, m.gradient, m.nesterov
    combine = functools.partial(_combine, newest)
    steps, drift = matrices.map_leaves(combine, X, numbers, *trees)

    others, roots = adam.steps(plan, state, m, fractions[len(hidden) :])
    return state.stepped(
        ok & jnp.isfinite(of_x + of_w).all(),
        steps | others,
        rule=state.with_damping(hyper.damping).rule,
        second_moment=roots,
        usual_activity=usual,
        drift={name: drift[i] for i, name in plan.preconditioned.items()},
        quietness=matrices.by_name(1 - noise),
        gradient_size=matrices.by_name(running),
        **m.fields,
    )


@jax.jit  # So it is traced and lowered once for each shape.
def _combine(
    newest: Array, x: Array, numbers: Any, w: Array, drift: Array, g: Array, m: Array
) -> tuple[Array, Array]:
    numbers = jnp.expand_dims(numbers.astype(x.real.dtype), range(2, x.ndim))
    of_x, of_w, of_drift, length, per_typical = jnp.split(numbers, 5, 1)
    x = of_x * x + of_w * w
    drift += newest.astype(numbers.dtype) * (x - drift)
    # A preconditioner mixes entries. One that is frozen, pruned or masked has no
    # gradient, and comes to rest with its momentum as it would under Adam.
    left = jnp.abs(m) * per_typical
    moving = jax.lax.clamp((g != 0).astype(left.dtype), left, np.ones((), left.dtype))
    return moving * length * (x + of_drift * drift), drift


@jax.jit
def _reciprocal(size: Array) -> Array:
    return 1 / jnp.maximum(size, jnp.finfo(size.dtype).tiny)


def _polar(stack: Stack, x: Array) -> Array:
    return rough_polar(x, stack.direction.iterations)


def _products(x: Array, w: Array, g: Array) -> list[Array]:
    return [abs_square(x), abs_square(w), (x.conj() * w).real, (g.conj() * w).real]


def _columns_per_row(matrices: Matrices, estimates: Estimates) -> Array:
    """Returns how many times too few rows the example batch has for a factor, or 1.

    That batch never changes, so its accidents do not average out.
    """

    def columns(block: Block, axis: int) -> int:
        factor = block.factors[axis]
        measured = block.kernel is not None and not factor.diagonal
        return measured * min(factor.size, factor.width or factor.size)

    layers = matrices.each(matrices.plan.position.__getitem__)
    rows = looked_up(estimates.example_rows, layers)
    return jnp.maximum(
        matrices.table(columns).astype(rows.dtype) * (rows > 0) / nonzero(rows), 1
    )


def _limits(matrices: Matrices, m_size: Array) -> Any:
    """Shortens a hidden layer's step if it would outweigh the rest of its network.

    A SIREN's first layer does, as its output is multiplied by 30 or more. For steps of
    one size, a layer's effect on the predictions is in proportion to the norm of its
    gradient, and independent effects add up in squares. A layer is always left its
    share of its network's entries.
    """
    layers = matrices.plan.layers
    network = matrices.each(lambda block: layers[block.name].network)
    if (network < 0).all():
        return 1
    members = network == np.unique(network[network >= 0])[:, None]
    entries = members * matrices.sizes
    shares = (entries / entries.sum(1, keepdims=True)).astype(m_size.dtype)
    sizes = members.astype(m_size.dtype) * m_size
    effects = shares * jnp.square(sizes / nonzero(sizes.max(1, keepdims=True)))
    most = MOST_EFFECT**2 * (effects.sum(1, keepdims=True) - effects)
    allowed = jax.lax.clamp(shares * effects, most, effects)
    return jnp.sqrt((nonzero(allowed) / nonzero(effects)).min(0))
