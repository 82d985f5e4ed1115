"""Applies each group's rule to its stack of momenta."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite._blocks import kronecker
from kfac_lite._optimizer import batching, orthogonalizing, preconditioners
from kfac_lite._optimizer.batching import Group
from kfac_lite._optimizer.devices import Devices
from kfac_lite._optimizer.plan import Leaves, Plan
from kfac_lite._optimizer.preconditioners import Stored
from kfac_lite._optimizer.rules.base import RuleState
from kfac_lite.linalg._common import end_to_end, safe_sqrt

# Momentum that is this small beside its partner's is what remains of a frozen gradient.
_FROZEN = 1e-14


class Magnitudes(NamedTuple):
    """For each matrix, its kernel's and its bias's part of the mean ``|momentum|``."""

    kernel: Array
    bias: Array

    @classmethod
    def of(cls, groups: Sequence[Group], momentum: Leaves, devices: Devices) -> Any:
        stacks = [jnp.abs(group.take(momentum, devices.momenta)) for group in groups]
        rows = batching.row_means(groups, stacks)
        places = np.concatenate([np.zeros(0, int), *map(_bias_rows, groups)])
        is_bias = jnp.arange(rows.shape[1])[None] == places[:, None]
        return cls(rows.sum(1, where=~is_bias), rows.sum(1, where=is_bias))

    @property
    def total(self) -> Array:
        return self.kernel + self.bias


@dataclasses.dataclass(frozen=True)
class Directions:
    """What the rules made of the momentum. Lists have an array for each group.

    Attributes:
        lengths: What each matrix of `stacks` is multiplied by in a full step.
        activity: For each matrix, as in `Rule.activity`.
        rules: The rules' new state, by layer.
    """

    groups: Sequence[Group]
    magnitudes: Magnitudes
    stacks: list[Array]
    lengths: list[Array]
    activity: list[Array]
    rules: dict[str, RuleState]

    def step(self, plan: Plan, fractions: Array) -> Leaves:
        """Returns the step, of which each matrix takes its fraction."""
        # A preconditioner mixes a kernel with its bias, but one that is frozen stays.
        kernel, bias = self.magnitudes
        kernel_scale = jnp.where(kernel > _FROZEN * bias, fractions, 0)
        bias_scale = jnp.where(bias > _FROZEN * kernel, fractions, 0)
        step: Leaves = {}
        spans = end_to_end([group.count for group in self.groups])
        for group, span, x, length in zip(
            self.groups, spans, self.stacks, self.lengths
        ):
            scale = kronecker.each(length * kernel_scale[span], x)
            if ((rows := _bias_rows(group)) >= 0).any():
                is_bias = jnp.arange(x.shape[1])[None] == rows[:, None]
                own = kronecker.each(length * bias_scale[span], x)
                scale = jnp.where(is_bias[:, :, None], own, scale)
            x *= scale.astype(x.dtype)
            group.put(jnp.where(jnp.isfinite(x), x, 0), step, plan.shapes)
        return step


def find(
    groups: Sequence[Group],
    devices: Devices,
    stored: Stored,
    momentum: Leaves,
    magnitudes: Magnitudes,
    damping: Array,
    count: Array,
) -> Directions:
    """Applies the rules."""
    spans = end_to_end([group.count for group in groups])
    total = magnitudes.total
    inputs = [
        _Inputs(
            group.take(momentum, devices.momenta),
            stored.arrays(group),
            group.stack(stored.rules),
            total[span].astype(group.dtype),
            jnp.full(group.count, damping, group.dtype),
            jnp.full(group.count, count),
        )
        for group, span in zip(groups, spans)
    ]
    if devices.several:
        applied = [
            devices.map_momenta(functools.partial(_apply_one, group), *each)
            for group, each in zip(groups, inputs)
        ]
    else:
        applied = _apply(groups, inputs)
    stacks, states = [x for x, _ in applied], [state for _, state in applied]
    rules: dict[str, RuleState] = {}
    for group, state in zip(groups, states):
        rules |= group.unstack(state, stored.rules)
    rms = safe_sqrt(batching.row_means(groups, [x * x for x in stacks]).sum(1))
    each = list(zip((group.rule for group in groups), states, spans))
    lengths = [
        rule.length(state, rms[span], damping)
        * group.each([x.rule.step_multiple for x in group.entries]).astype(rms.dtype)
        for group, (rule, state, span) in zip(groups, each)
    ]
    return Directions(
        groups,
        magnitudes,
        stacks,
        lengths,
        [rule.activity(state, total[span]) for rule, state, span in each],
        rules,
    )


class _Inputs(NamedTuple):
    """What one group's rule works on. Every array has an entry for each matrix."""

    momentum: Array
    arrays: dict[str, Array]
    state: RuleState
    magnitude: Array
    damping: Array
    step: Array


def _apply(
    groups: Sequence[Group], inputs: Sequence[_Inputs]
) -> list[tuple[Array, RuleState]]:
    """Returns each group's direction, and its rule's new state."""
    assembled, stacks, states = [], [], []
    for group, own in zip(groups, inputs):
        preconditioner, state = preconditioners.assemble(
            group, own.arrays, own.state, own.damping, own.step
        )
        x, state = group.rule.apply(state, preconditioner, own.momentum, own.magnitude)
        assembled.append(preconditioner)
        stacks.append(x)
        states.append(state)
    stacks = orthogonalizing.apply(stacks, [x.rule.orthogonalization for x in groups])
    return [
        (group.rule.finish(preconditioner, x), state)
        for group, preconditioner, x, state in zip(groups, assembled, stacks, states)
    ]


def _apply_one(group: Group, *inputs: Any) -> tuple[Array, RuleState]:
    return _apply([group], [_Inputs(*inputs)])[0]


def _bias_rows(group: Group) -> np.ndarray:
    """Returns the row of each matrix that is its bias, or -1."""
    blocks = (entry.block for entry in group.entries)
    return group.each([block.dims[0] - 1 if block.bias else -1 for block in blocks])
