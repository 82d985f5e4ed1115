"""The named step rules, whose definitions no release changes.

- "rms" is K-FAC's direction ``A⁻¹ M G⁻¹``, at a fixed root mean square.
- "polar" is that direction made orthogonal, ``polar(A⁻¹ M G⁻¹)``.
- "orthogonal" is ``A^-½ polar(A^-½ M G^-½) G^-½``.
- "natural" is ``(A ⊗ G + λ I)⁻¹ M``, as in Martens and Grosse (2015), and not rescaled.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import linalg
from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block
from kfac_lite._blocks.tnt import squarest_split
from kfac_lite._kfac import adam, effective, fading, precondition
from kfac_lite._kfac.factors import Refresh
from kfac_lite._kfac.inverses import Damped, Damping
from kfac_lite._kfac.matrices import Matrices
from kfac_lite._kfac.momentum import Momentum
from kfac_lite._kfac.options import Options, Rule
from kfac_lite._kfac.stacks import Direction, Stack
from kfac_lite._kfac.state import Estimates, KfacState
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.parameters import Leaves
from kfac_lite.linalg._common import abs_square, in_half_precision, nonzero, safe_sqrt

# The root mean square of a typical step of Adam's, so that learning rates carry over.
STEP_RMS = 0.2
# A preconditioner can multiply the momentum by anything from 1e-7 to 1e24. From this
# size, the square of the result fits in float32 at both ends.
_WORKING_SIZE = 1e-9
# Momentum that is this small beside its partner's is what remains of a frozen gradient.
_FROZEN = 1e-14


def safe_powers(
    block: Block, layer: Layer, estimator: str, empirical_power: float = 0.0
) -> tuple[float, ...]:
    """Returns the most negative powers that the layer's factors are safe to take.

    Only the true Fisher may be inverted whole. A factor made from real gradients
    shrinks along the directions that are nearly solved, so its inverse overshoots.

    Args:
        empirical_power: The power of G under the empirical Fisher.
    """
    if not layer.uses:
        return (-0.5,) * len(block.factors)
    return -1.0, empirical_power if estimator == "empirical" else -1.0


def _rms(block: Block, layer: Layer, estimator: str) -> Direction | None:
    if block.entrywise:
        return None
    return Direction("rms", safe_powers(block, layer, estimator))


def _polar(block: Block, layer: Layer, estimator: str) -> Direction | None:
    if block.entrywise or len(block.dims) == 1:
        return _rms(block, layer, estimator)
    # A small matrix that K-FAC has already evened out has no tiny singular values.
    iterations = 3 if layer.uses and min(block.dims) <= 128 else 5
    powers = safe_powers(block, layer, estimator, empirical_power=-0.5)
    return Direction("polar", powers, iterations)


def _orthogonal(block: Block, layer: Layer, estimator: str) -> Direction | None:
    # Factors made from gradients have only the power -½, so their step is polar.
    if block.entrywise or not layer.uses:
        return _polar(block, layer, estimator)
    halves = tuple(power / 2 for power in safe_powers(block, layer, estimator))
    return Direction("orthogonal", halves, iterations=5, whitened=True)


def _natural(block: Block, layer: Layer, estimator: str) -> Direction:
    return Direction("natural", (-1.0,) * len(block.factors))


RULES = {
    "rms": Rule(_rms),
    "polar": Rule(_polar),
    "orthogonal": Rule(_orthogonal),
    "natural": Rule(_natural, natural=True),
}


def step(
    refresh: Refresh, state: KfacState, gradient: Leaves, slopes: dict[str, Array]
) -> tuple[Leaves, KfacState]:
    """Returns the step, before the learning rate, and the state after it."""
    matrices, hyper = refresh.matrices, refresh.hyper
    plan, options = matrices.plan, matrices.plan.options
    m = Momentum.of(plan, state, gradient, hyper.momentum)
    momenta, biases = matrices.view(m.nesterov), [*map(_bias_rows, plan.stacks)]
    in_kernels, in_biases = matrices.means(
        lambda x, bias: [jnp.abs(x * (1 - bias)), jnp.abs(x * bias)], momenta, biases
    )
    sizes = in_kernels + in_biases
    ok = jnp.isfinite(jnp.append(sizes, m.adam_sizes)).all() & state.readable

    damping = factor_damping(matrices, lambda _: hyper.damping)
    state = refresh(state, m.gradient, damping, ok)
    reciprocals = effective.reciprocals(plan, slopes, m.gradient, hyper.damping)
    momenta = [
        x / kronecker.each(nonzero(sizes[span]), x).astype(x.dtype) * jnp.conj(e)
        for x, e, span in zip(momenta, reciprocals, matrices.spans.values())
    ]
    found, curvatures = precondition.directions(
        matrices,
        state,
        damping,
        [x * _WORKING_SIZE for x in momenta],
        _orthogonalize,
    )
    found = [x * e for x, e in zip(found, reciprocals)]

    # A step fades once its gradient, or for the natural step its curvature, dies away.
    activity = matrices.by_name(curvatures if options.rule.natural else sizes)
    fractions, usual = fading.fade(
        state.usual_activity,
        jnp.append(activity, m.adam_sizes),
        not options.rule.natural,
    )
    if options.absolute_damping:  # That already bounds the step.
        fractions, usual = jnp.ones_like(fractions), state.usual_activity
    steps, roots = adam.steps(plan, state, m, fractions[len(sizes) :])
    lengths = matrices.by_stack(fractions[: len(sizes)])
    (rms,) = safe_sqrt(matrices.means(lambda x: [abs_square(x)], found))
    if options.rule.natural:
        lengths *= (
            sizes / _WORKING_SIZE * over_curvature(options, curvatures, hyper.damping)
        )
    else:
        lengths *= STEP_RMS / nonzero(rms)

    # A preconditioner mixes a kernel with its bias, but one that is frozen stays.
    of_kernels = matrices.scale(found, lengths * (in_kernels > _FROZEN * in_biases))
    of_biases = matrices.scale(found, lengths * (in_biases > _FROZEN * in_kernels))
    steps |= matrices.put([*map(jnp.where, biases, of_biases, of_kernels)])
    return state.stepped(
        ok & jnp.isfinite(lengths * rms).all(),
        _capped(steps, m.nesterov, hyper.norm_constraint),
        rule=state.with_damping(hyper.damping).rule,
        second_moment=roots,
        usual_activity=usual,
        **m.fields,
    )


def factor_damping(matrices: Matrices, damping: Callable[[Estimates], Any]) -> Damping:
    """Under the natural rule, a block's λ is shared out between its factors.

    That λ is `damping` times the mean eigenvalue of ``A ⊗ G``, or with
    `absolute_damping` just `damping`.
    """

    options = matrices.plan.options

    def of(estimates: Estimates, curvature: Array) -> Damped:
        if not options.rule.natural:
            return Damped(damping(estimates))
        counts = matrices.each(lambda block: len(block.dims)).astype(curvature.dtype)
        shared = damping(estimates) ** (1 / counts)
        return Damped(
            shared / nonzero(curvature) if options.absolute_damping else shared
        )

    return of


def over_curvature(options: Options, curvatures: Array, damping: Any) -> Array:
    """Returns the natural step's lengths, since its factors were normalised."""
    flat = nonzero(damping) if options.absolute_damping else 1
    return 1 / jnp.where(curvatures == 0, flat, curvatures)


def _orthogonalize(stack: Stack, x: Array) -> Array:
    rows = math.prod(stack.dims[: squarest_split(stack.blocks[0].dims)])
    matrix = x.reshape(len(x), rows, -1)

    def iterate(x: Array) -> Array:
        return linalg.orthogonalize(x, stack.direction.iterations, x.dtype)

    return in_half_precision(iterate, matrix).reshape(x.shape)


def _bias_rows(stack: Stack) -> Array:
    """Returns whether each entry belongs to a bias."""
    rows = stack.each(lambda block: block.inputs if block.bias else -1)
    found = jnp.arange(stack.dims[0])[None] == rows[:, None]
    return kronecker.along(found, 0, len(stack.dims))


def _capped(steps: Leaves, momentum: Leaves, limit: Any) -> Leaves:
    """Caps the natural step's squared Fisher norm. An infinite limit caps nothing."""
    if limit is None:
        return steps
    squared_norm = optax.tree.vdot(steps, momentum).real
    excess = squared_norm / jnp.where(squared_norm > limit, limit, 1)
    return optax.tree.scale(
        jax.lax.rsqrt(jnp.where(squared_norm > limit, excess, 1)), steps
    )
