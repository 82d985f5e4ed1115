"""All the factors of a model, as one array for each size and kind of root.

A number for each factor is an entry of one vector. A factor that is split into diagonal
blocks has one such number, and a matrix in its array for each of its pieces.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kfac_lite._blocks import kronecker
from kfac_lite._blocks.base import Block, Factor, Factors
from kfac_lite._optimizer.stacks.devices import Devices
from kfac_lite._optimizer.stacks.groups import Group
from kfac_lite.linalg._common import (
    adjoint,
    end_to_end,
    join,
    matmul,
    pad,
    places_by_key,
)

# Up to these sizes, a call costs more to compile and to launch than its arithmetic
# does. So smaller matrices are padded to share one, as are those of nearly equal sizes.
_SMALL_ON_A_CPU, _SMALL = 72, 600
_NEARLY_EQUAL = 1.15
# A longer stack, such as a depthwise convolution has, would cost too much to pad so.
_FEW = 64


class _Side(NamedTuple):
    """One factor of each matrix in a group."""

    group: Group
    axis: int
    factor: Factor
    power: float

    @property
    def width(self) -> int:
        return self.factor.width or self.factor.size

    @property
    def symmetric(self) -> bool:
        """Whether the inverse square root that is solved for must be symmetric.

        An inverse is ``RᵀR`` for any root R, so it shares the call of one that whitens.
        """
        assert self.power in (-1, -0.5), "No solver gives another power."
        return self.power != -1 and not self.group.direction.whitened

    @property
    def length(self) -> int:
        return self.group.count * self.factor.pieces


class FactorStacks:
    """Takes the groups' factors out of the state, and lays out their inverses.

    Attributes:
        matrix: For each factor, the place of its matrix among those of all the groups.
    """

    def __init__(self, groups: Sequence[Group], devices: Devices) -> None:
        self._devices = devices
        self._calls = _calls([_Side(x, *each) for x in groups for each in x.factors])
        self._sides = [side for call in self._calls for side in call]
        spans = dict(zip(groups, end_to_end([group.count for group in groups])))
        self.matrix = np.r_[*(spans[side.group] for side in self._sides)]
        pieces = [np.full(x.group.count, x.factor.pieces) for x in self._sides]
        self._owner = np.arange(len(self.matrix)).repeat(np.concatenate(pieces))

    def each(self, value: Callable[[Block, int], Any]) -> np.ndarray:
        """Returns a vector, from a value for each block and axis."""

        def of(side: _Side) -> np.ndarray:
            return side.group.each(lambda block: value(block, side.axis))

        return np.concatenate([*map(of, self._sides)])

    def take(self, factors: Mapping[str, Factors]) -> list[Array]:
        whole = functools.cache(lambda name: kronecker.with_bias(factors[name]))

        def one(block: Block, side: _Side, width: int) -> Array:
            x = pad(whole(block.name)[side.factor.name], side.factor.shape(1)[1:])
            x = x.reshape(-1, *x.shape[-2:]) if side.factor.width else x
            return self._devices.factors(pad(x, [width] * (x.ndim - 1)))

        return [
            self._devices.factors(
                join([one(b, x, call[0].width) for x in call for b in x.group.blocks])
            )
            for call in self._calls
        ]

    def sum(self, by_piece: Sequence[Array]) -> Array:
        """Returns a vector, from a number for each matrix of `take`'s arrays."""
        return gathered(jnp.concatenate(by_piece), self._owner, 0).sum(1)

    def solve(
        self, solver: Callable[..., Array], stacks: Sequence[Array], *vectors: Array
    ) -> list[Array]:
        """Has each device apply ``solver(symmetric, stack, padding, *vectors)``.

        `padding` says which entries of each diagonal lie past their factor's size.
        """
        vectors = jax.lax.optimization_barrier(tuple(v[self._owner] for v in vectors))
        sizes = np.concatenate([*map(_sizes, self._sides)])
        spans, results = end_to_end([len(x) for x in stacks]), []
        for (side, *_), x, span in zip(self._calls, stacks, spans):
            own = functools.partial(solver, side.symmetric)
            padding = jnp.arange(side.width)[None] >= sizes[span, None]
            numbers = [v[span].astype(x.real.dtype) for v in vectors]
            results.append(self._devices.map_factors(own, x, padding, *numbers))
        return results

    def put(
        self, stacks: Sequence[Array], good: Array, old: Mapping[str, Factors]
    ) -> dict[str, Factors]:
        """Returns the groups' inverses: the new ones where `good`, and else the old."""
        found: dict[str, Factors] = collections.defaultdict(dict)
        flags = iter(end_to_end([side.group.count for side in self._sides]))
        for call, stack in zip(self._calls, stacks):
            for side, span in zip(call, end_to_end([x.length for x in call])):
                group, name = side.group.name, side.factor.name
                x = stack[span, *[slice(side.width)] * (stack.ndim - 1)]
                if side.power == -1:
                    x = x * x if side.factor.diagonal else matmul(adjoint(x), x)
                x = x.reshape(old[group][name].shape)
                x = jnp.where(kronecker.each(good[next(flags)], x), x, old[group][name])
                found[group][name] = x
        return dict(found)


def gathered(values: Array, owners: np.ndarray, fill: Any, count: int = 0) -> Array:
    """Returns a row for each owner, with its values and then `fill`.

    Reducing those rows is repeatable on a GPU, as a scatter is not.
    """
    table = places_by_key(owners, count)
    if np.array_equal(owners, np.arange(len(table))):
        return values[:, None]
    table[table < 0] = len(owners)
    return jnp.append(values, jnp.full(1, fill, values.dtype))[table]


def _calls(sides: Sequence[_Side]) -> list[list[_Side]]:
    """Sorts the sides into those that are solved together, the widest of each first."""
    small = _SMALL_ON_A_CPU if jax.default_backend() == "cpu" else _SMALL
    calls: dict[Any, list[list[_Side]]] = collections.defaultdict(list)
    for side in sorted(sides, key=lambda side: -side.width):
        group = side.group
        own = calls[side.symmetric, group.dtype, side.factor.diagonal]
        widest = max(small * (side.length <= _FEW), _NEARLY_EQUAL * side.width)
        if own and own[-1][0].width <= widest:
            own[-1].append(side)
        else:
            own.append([side])
    return [call for each in calls.values() for call in each]


def _sizes(side: _Side) -> np.ndarray:
    """Returns the size of each piece, without its padding."""
    whole = side.group.each(lambda block: block.dims[side.axis])[:, None]
    return (
        (whole - side.width * np.arange(side.factor.pieces)).clip(0, side.width).ravel()
    )
