"""Splits wide factors into diagonal blocks, until the state fits beside the model.

A factor costs its width squared, however thin its weight is. So each is allowed a
number of entries in proportion to its weight's, and one that needs more is cut into
equal diagonal blocks, as in Shampoo and SOAP. The proportion is the largest that keeps
the whole state within its limit.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from kfac_lite import _blocks, tree
from kfac_lite._blocks.base import Block, Factor
from kfac_lite._kfac import stacks
from kfac_lite._kfac.stacks import Direction, Stack

# The state's limit, over the trained parameters' bytes, with a margin for the counters.
# Adam's state has 2. A model of any size may have `_LEAST_BYTES`.
_LIMIT, _LARGE_MODEL_LIMIT, _LARGE_MODEL, _LEAST_BYTES = 5.9, 2.95, 500e6, 15.8e6
# The time to invert a block grows with the cube of its width.
_WIDEST, _NARROWEST = 4096, 8
# A side this long, and this many times the weight's other side, is a list such as a
# vocabulary. Its order means nothing, so blocks would only cost memory.
_LONG, _THIN = 16_384, 16


def room(leaves: Sequence[Any]) -> float:
    """Returns the bytes that are left for factors, beside two moments of each leaf."""
    sizes = [math.prod(jnp.shape(x)) for x in leaves]
    own = sum(n * jnp.result_type(x).itemsize for n, x in zip(sizes, leaves))
    wide = sum(n * _blocks.wide_dtype(x).itemsize for n, x in zip(sizes, leaves))
    if sum(sizes) >= _LARGE_MODEL:
        return (_LARGE_MODEL_LIMIT - 2) * wide
    return max(_LIMIT * own, _LEAST_BYTES) - 2 * wide


def split(
    directions: Mapping[Block, Direction], room: float, max_factor_size: int | None
) -> dict[Block, Direction]:
    """Returns the blocks with their factors split, in the same way on any device.

    A factor over `max_factor_size` then becomes diagonal, which only saves memory.
    """
    # A layer is allowed no less than the average one, so that a small head stays whole.
    average = statistics.fmean([math.prod(block.dims) for block in directions] or [1])
    wide = {block: x._replace(bfloat16=False) for block, x in directions.items()}
    for proportion in (2 ** (k / 2) for k in range(24, -16, -1)):
        fitted = {_split(block, proportion, average): x for block, x in wide.items()}
        if _bytes(stacks.arrange(fitted, stacks.CPU_OVERHEAD)) <= room:
            break
    limit = max_factor_size or math.inf
    return {_split(x, proportion, average, limit): directions[x] for x in directions}


def arrange(directions: Mapping[Block, Direction], room: float) -> tuple[Stack, ...]:
    """Returns the fewest stacks that are worth having, and whose padding fits."""
    overhead = stacks.overhead()
    while True:
        found = stacks.arrange(directions, overhead)
        if overhead <= stacks.CPU_OVERHEAD or _bytes(found) <= room:
            return found
        overhead //= 2


def _split(
    block: Block, proportion: float, average: float, limit: float = math.inf
) -> Block:
    allowed = proportion * max(math.prod(block.dims), average)

    def width(factor: Factor, has_bias: bool) -> int | None:
        # A bias does not tip a factor over its allowance.
        size = factor.size - has_bias
        widest = min(allowed / size, _WIDEST)
        if size > limit:
            return 1
        if factor.diagonal or size <= max(widest, _NARROWEST):
            return None
        other_side = math.prod(block.dims) / size
        if widest < _NARROWEST or size > max(_LONG, _THIN * other_side):
            return 1
        return 8 * math.ceil(factor.size / math.ceil(size / widest) / 8)

    biases = [block.bias is not None] + [False] * len(block.dims)
    return dataclasses.replace(block, widths=tuple(map(width, block.factors, biases)))


def _bytes(arranged: Sequence[Stack]) -> int:
    """Counts the factors, their inverses, and a few numbers for each matrix."""
    total = 0
    for stack in arranged:
        shapes = (x.factors[i].shape(x.stack) for x in stack.blocks for i in stack.axes)
        entries = 10 * stack.count + sum(map(math.prod, shapes))
        total += entries * jnp.dtype(stack.dtype).itemsize
        total += tree.nbytes(stack.inverse_shapes)
    return total
