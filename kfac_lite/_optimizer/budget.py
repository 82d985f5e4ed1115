"""Splits wide factors into diagonal blocks, until the state fits beside the model.

A factor costs its width squared, however thin its weight is. So each is allowed a
number of entries in proportion to its weight's, and one that needs more is cut into
equal diagonal blocks, as in Shampoo and SOAP. The proportion is the largest that keeps
the whole state within its limit.
"""

import dataclasses
import math
import statistics

from kfac_lite._blocks.base import Factor
from kfac_lite._optimizer import batching
from kfac_lite._optimizer.plan import Entry, Plan

# The state's limit, in entries for each trained parameter, with a margin for the
# counters. Adam's state has 2.
_LIMIT, _LARGE_MODEL_LIMIT, _LARGE_MODEL = 5.9, 2.95, 500_000_000
# The users of a smaller model than this want accuracy, and have the memory. That stops
# at 256 MiB, since frozen weights can be hidden in the batch.
_SMALL_MODEL, _SMALL_STATE = 1_000_000, 2**26
# The time to invert a block grows with the cube of its width.
_WIDEST, _NARROWEST = 4096, 8
# A side this long, and this many times the weight's other side, is a list such as a
# vocabulary. Its order means nothing, so blocks would only cost memory.
_LONG, _THIN = 16_384, 16


def fit(plan: Plan) -> Plan:
    """Returns the plan with its factors split, if its rule and options ask for that."""
    options = plan.options
    if not (options.budgeted and plan.entries):
        return plan
    trained = sum(map(math.prod, plan.shapes.values()))
    limit = trained * (_LARGE_MODEL_LIMIT if trained >= _LARGE_MODEL else _LIMIT)
    # A layer is allowed no less than the average one, so that a small head stays whole.
    average = statistics.fmean(math.prod(entry.block.dims) for entry in plan.entries)

    def split(proportion: float, whole_up_to: int) -> tuple[Plan, int]:
        entries = (_split(x, proportion, average, whole_up_to) for x in plan.entries)
        fitted = dataclasses.replace(plan, entries=tuple(entries))
        return fitted, trained + _other_entries(fitted)

    if plan.model_size < _SMALL_MODEL:
        fitted, size = split(2, _WIDEST)
        if size <= _SMALL_STATE:
            return fitted
    for proportion in (2 ** (k / 2) for k in range(16, -12, -1)):
        fitted, size = split(proportion, _NARROWEST)
        if size <= limit:
            break
    return fitted


def _split(entry: Entry, proportion: float, average: float, whole_up_to: int) -> Entry:
    allowed = proportion * max(math.prod(entry.block.dims), average)

    def width(factor: Factor, has_bias: bool) -> int | None:
        # A bias does not tip a factor over its allowance.
        size = factor.size - has_bias
        widest = min(allowed / size, _WIDEST)
        if factor.diagonal or size <= max(widest, whole_up_to):
            return None
        other_side = math.prod(entry.block.dims) / size
        if widest < _NARROWEST or size > max(_LONG, _THIN * other_side):
            return 1
        pieces = math.ceil(size / widest)
        return 8 * math.ceil(factor.size / pieces / 8)

    biases = [entry.block.bias is not None] + [False] * len(entry.block.dims)
    widths = tuple(map(width, entry.block.factors, biases))
    return dataclasses.replace(
        entry, block=dataclasses.replace(entry.block, widths=widths)
    )


def _other_entries(plan: Plan) -> int:
    """Counts what the state holds besides the momentum."""
    total = sum(math.prod(plan.shapes[i]) for i in plan.adam)
    for group in batching.group(plan):
        total += sum(math.prod(side.shape(group.count)) for _, side, _ in group.factors)
        for entry in group.entries:
            stack = entry.block.stack
            total += sum(math.prod(factor.shape(stack)) for factor in entry.factors)
            total += stack * entry.block.dims[-1]  # The rule's own state.
    return total
