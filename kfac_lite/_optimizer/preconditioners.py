"""Builds each group's preconditioner from its factors, in one of two forms.

Both stand for the same thing: every factor is divided by its mean eigenvalue, damped,
and raised to the power that the rule asks for.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Factor, Factors
from kfac_lite._optimizer import solvers
from kfac_lite._optimizer.batching import Group
from kfac_lite._optimizer.devices import Devices
from kfac_lite._optimizer.plan import Entry, Plan
from kfac_lite._optimizer.rules.base import Measured, Preconditioner, RuleState
from kfac_lite._optimizer.state import Estimates
from kfac_lite.linalg._common import join, nonzero, pad, pseudo_power
from kfac_lite.linalg._sharing import LAUNCH_COST

# By the bits of its type, the largest entry that cannot overflow the step's norm. In
# float32, damping of 1e-12 stays below it.
_LARGEST_ENTRY = {32: 2e12, 64: 1e70}


class Stored(NamedTuple):
    """The parts of the state that a refresh changes.

    Attributes:
        rules: The rule's own state, by layer.
        inverses: As in the cache.
    """

    estimates: Estimates
    rules: dict[str, RuleState]
    inverses: dict[str, Factors]

    def arrays(self, group: Group) -> dict[str, Array]:
        """Returns what the group's preconditioner is made of."""
        if not group.ekfac:
            return self.inverses[group.name]
        bases = (self.estimates.eigenbases[entry.name] for entry in group.entries)
        return jax.tree.map(lambda *parts: join(parts), *bases)


@dataclasses.dataclass(frozen=True)
class _Inverses:
    """A matrix for each axis. For a rule that whitens, they have half the power."""

    matrices: Sequence[Array | None]
    precision: jax.lax.PrecisionLike
    rough: bool

    def __call__(self, x: Array, transpose: bool = False) -> Array:
        def multiply(dtype: Any) -> Array:
            matrices, y = optax.tree.cast((self.matrices, x), dtype)
            return kronecker.multiply(
                matrices, y, transpose=transpose, precision=self.precision
            ).astype(x.dtype)

        # For small matrices, converting them would cost more than it saves.
        if self.rough and x.size * max(x.shape[1:]) > LAUNCH_COST:
            return jax.lax.platform_dependent(
                cpu=lambda: multiply(None), default=lambda: multiply(jnp.bfloat16)
            )
        return multiply(None)

    def whiten(self, x: Array) -> Array:
        return self(x)

    def unwhiten(self, x: Array) -> Array:
        return self(x, transpose=True)


@dataclasses.dataclass(frozen=True)
class _Eigenbasis:
    """EKFAC (George et al., 2018): a rotation, and a scale for each entry."""

    rotate: _Inverses
    eigenvalues: Array
    power: float

    def __call__(self, x: Array) -> Array:
        scales = pseudo_power(self.eigenvalues, self.power)
        return self.rotate(self.rotate(x, transpose=True) * scales)

    def whiten(self, x: Array) -> Array:
        scales = pseudo_power(self.eigenvalues, self.power / 2)
        return self.rotate(x, transpose=True) * scales

    def unwhiten(self, x: Array) -> Array:
        return self.rotate(x * pseudo_power(self.eigenvalues, self.power / 2))


def identity(factor: Factor, stack: int, dtype: Any) -> Array:
    if factor.diagonal:
        return jnp.ones(factor.shape(stack), dtype)
    shape = factor.shape(stack)
    return jnp.broadcast_to(jnp.eye(shape[-1], dtype=dtype), shape)


def assemble(
    group: Group, arrays: Factors, state: RuleState, damping: Array, step: Array
) -> tuple[Preconditioner, RuleState]:
    """Returns the preconditioner to apply on this step.

    EKFAC's eigenvalues change between rebuilds, so they are damped here, and the rule
    is told their mean. Any other preconditioner is ready as it is stored.
    """
    rule = group.rule
    sides = [arrays.get(side.name) for side in group.sides]
    matrices = _Inverses(sides, rule.precision, group.entries[0].rough)
    if not group.ekfac:
        return matrices, state
    values = arrays["eigenvalues"]
    mean = values.mean((1, 2))
    means = {side.name: jnp.sqrt(mean) for side in group.sides}
    # Its eigenvalues are measured one by one, and so are never short of rows.
    scarcity = dict.fromkeys(means, jnp.zeros_like(mean))
    dampings, state = rule.refresh(state, Measured(means, scarcity, step), damping)
    a, g = (kronecker.each(jnp.where(mean == 0, 1, dampings[k]), values) for k in means)
    # For a Kronecker product of eigenvalues, this damps each factor by itself.
    values /= kronecker.each(nonzero(mean), values)
    values += (
        a * values.mean(1, keepdims=True) + g * values.mean(2, keepdims=True) + a * g
    )
    values /= _excess(group, a) * _excess(group, g)
    return _Eigenbasis(matrices, values, rule.powers[0]), state


def rebuild(
    plan: Plan,
    groups: Sequence[Group],
    old: Stored,
    damping: Array,
    step: Array,
    scheduled: Array,
    devices: Devices,
) -> Stored:
    """Builds every preconditioner again. One whose factorisation fails stays as it was.

    Args:
        scheduled: False if only a missing cache calls for this. EKFAC then keeps the
            eigenvectors that its eigenvalues were measured along.
    """
    work = solvers.Work(plan.options.inverse, damping, devices)
    position = {entry.name: i for i, entry in enumerate(plan.by_name)}
    layer_of = [
        group.each([position[e.name] for e in group.entries]) for group in groups
    ]
    rows = old.estimates.weights / np.array([plan.passes(x) for x in plan.by_name])
    pending = [
        _submit(group, devices, old, rows[layers], damping, step, work)
        for group, layers in zip(groups, layer_of)
    ]
    look_up = work.run()

    estimates, rules, inverses = old.estimates, dict(old.rules), {}
    eigenbases: dict[str, Factors] = {}
    built, failed = [], []
    for group, layers, (keys, means, state) in zip(groups, layer_of, pending):
        fresh = {name: look_up(each) for name, each in keys.items()}
        if group.ekfac:
            fresh = _start_eigenbasis(fresh, means)
        ok = _is_sound(fresh, state)
        failed.append(~ok)
        if group.ekfac:
            ok &= scheduled | (estimates.inverted_from[layers] == 0)
        built.append(ok)
        arrays = _where(ok, fresh, old.arrays(group))
        if group.ekfac:
            eigenbases |= group.unstack(arrays, estimates.eigenbases)
        else:
            inverses[group.name] = arrays
        if state:
            rules |= group.unstack(_where(ok, state, group.stack(old.rules)), old.rules)

    def any_in_layer(flags: list[Array]) -> Array:
        none = jnp.zeros(len(position), bool)
        return none.at[np.concatenate(layer_of)].max(jnp.concatenate(flags))

    failures = any_in_layer(failed).sum(dtype=jnp.int32)
    kept = any_in_layer([~ok for ok in built])
    estimates = estimates._replace(
        eigenbases=eigenbases,
        inverted_from=jnp.where(kept, estimates.inverted_from, estimates.measured_at),
        failed_factorizations=estimates.failed_factorizations + failures,
    )
    return Stored(estimates, rules, inverses)


class _Pending(NamedTuple):
    """By factor, where a group's results will be, and its mean eigenvalues.

    `state` is the rule's new state, if the rule changed it.
    """

    keys: dict[str, list[Hashable]]
    means: dict[str, Array]
    state: RuleState


def _submit(
    group: Group,
    devices: Devices,
    old: Stored,
    rows: Array,
    damping: Array,
    step: Array,
    work: solvers.Work,
) -> _Pending:
    """Adds the group's normalised factors, which rest on `rows`, to `work`."""
    stacks, sizes, means, scarcity = {}, {}, {}, {}
    keys: dict[str, list[Hashable]] = {}
    factors = [
        kronecker.with_bias(old.estimates.factors[e.name]) for e in group.entries
    ]
    for axis, side, _ in group.factors:
        own = [pad(x[side.name], side.shape(1)[1:]) for x in factors]
        x = stacks[side.name] = devices.factors(join([*map(devices.factors, own)]))
        sizes[side.name] = group.each([e.block.dims[axis] for e in group.entries])
        means[side.name] = kronecker.trace(x) / sizes[side.name].astype(x.dtype)
        # A diagonal needs few rows, and a factor made from gradients counts none.
        widest = group.each([bool(e.layer.uses) for e in group.entries]) * (
            0 if side.diagonal else side.width or side.size
        )
        widths = np.minimum(sizes[side.name], widest)
        scarcity[side.name] = (widths / nonzero(rows)).astype(x.dtype)
    before = group.stack(old.rules)
    dampings, state = group.rule.refresh(
        before, Measured(means, scarcity, step), damping.astype(group.dtype)
    )

    # A layer with no curvature yet gets the identity: zero factors, damped by 1.
    flat = functools.reduce(jnp.logical_or, [mean == 0 for mean in means.values()])
    for _, side, power in group.factors:
        name, x = side.name, stacks[side.name]
        excess = _excess(group, dampings[name])
        x *= kronecker.each(jnp.where(flat, 0, 1 / nonzero(means[name]) / excess), x)
        keys[name] = [
            (group.rule, side, _origin(entry, side), member)
            for entry in group.entries
            for member in range(entry.block.stack)
        ]
        work.add(
            keys[name],
            kronecker.pad_with_identity(x, sizes[name]),
            jnp.where(flat, 1, dampings[name] / excess),
            None if group.ekfac else power,
            group.rule.whitens,
        )
    return _Pending(keys, means, {} if state is before else state)


def _excess(group: Group, damping: Array) -> Array | int:
    """Returns what to divide a damped factor by, where the step is rescaled anyway.

    Under very heavy damping the direction would otherwise underflow to zero.
    """
    return 1 if group.rule.natural else jnp.maximum(damping, 1)


def _origin(entry: Entry, side: Factor) -> Any:
    """Returns a key that is equal for equal factors, as the A of q, k and v are."""
    block, uses = entry.block, entry.layer.uses
    shared = (
        uses and block.terms == 1 and all(use.input_key is not None for use in uses)
    )
    # A natural rule damps A by an amount that depends on G.
    if side.name != "A" or not shared or entry.rule.natural:
        return entry.name
    scales = [
        (use.piece.scale, block.bias and use.bias and use.bias.scale) for use in uses
    ]
    inputs = [use.input_key for use in uses]
    return block.factors[0], block.stack, block.dtype, *scales, *inputs


def _start_eigenbasis(pairs: Mapping[str, Any], means: Mapping[str, Array]) -> Factors:
    """Returns new bases, with the factors' own eigenvalues until some are measured."""
    values = [x * means[name][:, None] for name, (x, _) in pairs.items()]
    return {name: basis for name, (_, basis) in pairs.items()} | {
        "eigenvalues": kronecker.outer(values),
        "weight": jnp.zeros_like(values[0][:, 0]),
    }


def _is_sound(arrays: Factors, state: RuleState) -> Array:
    limits = {k: _LARGEST_ENTRY[jnp.finfo(x.dtype).bits] for k, x in arrays.items()}
    limits["eigenvalues"] = jnp.inf
    flags = [jnp.abs(x) < limits[name] for name, x in arrays.items()]
    flags += map(jnp.isfinite, state.values())
    return functools.reduce(jnp.logical_and, [x.all(range(1, x.ndim)) for x in flags])


def _where(flags: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(
        lambda x, y: jnp.where(kronecker.each(flags, y), x.astype(y.dtype), y), new, old
    )
