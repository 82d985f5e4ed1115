"""Splits wide factors into diagonal blocks, until the state fits beside the model.

A factor costs its width squared, however thin its weight is. So each is allowed a
number of entries in proportion to its weight's, and one that needs more is cut into
equal diagonal blocks, as in Shampoo and SOAP. The proportion is the largest that keeps
the whole state within its limit.
"""

import dataclasses
import math
import statistics
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp

from kfac_lite import _blocks
from kfac_lite._blocks.base import Block, Factor
from kfac_lite._optimizer.stacks import groups
from kfac_lite._optimizer.stacks.groups import Treatment

# The state's limit, over the trained parameters' bytes, with a margin for the counters.
# Adam's state has 2. A model of any size may have `_LEAST_BYTES`.
_LIMIT, _LARGE_MODEL_LIMIT, _LARGE_MODEL, _LEAST_BYTES = 5.9, 2.95, 500e6, 15.8e6
# The time to invert a block grows with the cube of its width.
_WIDEST, _NARROWEST = 4096, 8
# A side this long, and this many times the weight's other side, is a list such as a
# vocabulary. Its order means nothing, so blocks would only cost memory.
_LONG, _THIN = 16_384, 16


def fit(
    treatments: Mapping[Block, Treatment],
    leaves: Mapping[int, Any],
    adam: Collection[int],
) -> dict[Block, Treatment]:
    """Returns the blocks with their factors split. `adam` has a second moment."""
    sizes = {i: math.prod(jnp.shape(x)) for i, x in leaves.items()}
    own = sum(sizes[i] * jnp.result_type(x).itemsize for i, x in leaves.items())
    wide = {i: sizes[i] * _blocks.wide_dtype(x).itemsize for i, x in leaves.items()}
    limit = max(_LIMIT * own, _LEAST_BYTES)
    if sum(sizes.values()) >= _LARGE_MODEL:
        limit = _LARGE_MODEL_LIMIT * sum(wide.values())
    limit -= sum(wide.values()) + sum(wide[i] for i in adam)
    # A layer is allowed no less than the average one, so that a small head stays whole.
    average = statistics.fmean([math.prod(block.dims) for block in treatments] or [1])
    for proportion in (2 ** (k / 2) for k in range(24, -16, -1)):
        fitted = {_split(x, proportion, average): how for x, how in treatments.items()}
        if _bytes(fitted) <= limit:
            break
    return fitted


def _split(block: Block, proportion: float, average: float) -> Block:
    allowed = proportion * max(math.prod(block.dims), average)

    def width(factor: Factor, has_bias: bool) -> int | None:
        # A bias does not tip a factor over its allowance.
        size = factor.size - has_bias
        widest = min(allowed / size, _WIDEST)
        if factor.diagonal or size <= max(widest, _NARROWEST):
            return None
        other_side = math.prod(block.dims) / size
        if widest < _NARROWEST or size > max(_LONG, _THIN * other_side):
            return 1
        return 8 * math.ceil(factor.size / math.ceil(size / widest) / 8)

    biases = [block.bias is not None] + [False] * len(block.dims)
    return dataclasses.replace(block, widths=tuple(map(width, block.factors, biases)))


def _bytes(treatments: Mapping[Block, Treatment]) -> int:
    """Counts the factors, their inverses, and a few numbers for each matrix."""
    total = 0
    for group in groups.group(treatments):
        entries = 8 * group.count
        for axis, side, _ in group.factors:
            entries += math.prod(side.shape(group.count))
            entries += sum(
                math.prod(x.factors[axis].shape(x.stack)) for x in group.blocks
            )
        total += entries * jnp.dtype(group.dtype).itemsize
    return total
