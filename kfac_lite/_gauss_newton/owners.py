"""Says whose cotangent each entry of an equation's operands is, from its result's.

An array's *owners* is an array of examples' numbers that broadcasts to it. An entry's
cotangent comes from that one example's predictions alone, or from none where the owner
is `NOBODY`. None stands for an array in which some entry has several owners.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from kfac_lite._tracing import jaxprs, views
from kfac_lite._tracing.jaxprs import shape_of

Owners = np.ndarray | None
NOBODY = -1

# The last two axes of their operands are matrices, and the others run over a stack.
_ON_MATRICES = ("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve")
# An axis that keeps its size under one of these is left alone.
_CUTS = ("dynamic_slice", "dynamic_update_slice", "tile")


def merged(a: Owners, b: Owners) -> Owners:
    """Returns the owners of a sum of two cotangents."""
    if a is None or b is None or ((a != b) & (a != NOBODY) & (b != NOBODY)).any():
        return None
    return np.maximum(a, b)


def moved(owners: Owners, places: Mapping[int, int], rank: int) -> Owners:
    """Moves axes to these places, in an array whose entries span the other axes."""
    if owners is None:
        return None
    others = tuple(i for i in range(owners.ndim) if i not in places)
    kept = owners.max(others, keepdims=True)
    if merged(owners, kept) is None:
        return None
    shape = [1] * rank
    for axis, place in places.items():
        shape[place] = owners.shape[axis]
    order = sorted(places, key=places.__getitem__)
    return kept.transpose(*order, *others).reshape(shape)


def of_operand(eqn: JaxprEqn, operand: int, result: int, owners: np.ndarray) -> Owners:
    """Returns an operand's owners. Any equation that is not known mixes examples."""
    name, params = jaxprs.kind(eqn), eqn.params
    before, after = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[result])
    if name == "squeeze" or (name == "reshape" and not params["dimensions"]):
        return _reshaped(owners, after, before)
    if name == "concatenate":
        axis = params["dimension"]
        start = sum(shape_of(x)[axis] for x in eqn.invars[:operand])
        own = range(start, start + before[axis])
        return owners.take(own, axis) if owners.shape[axis] > 1 else owners
    if name == "stack":
        return owners.take(
            min(operand, owners.shape[params["axis"]] - 1), params["axis"]
        )
    if name == "slice":
        steps = params["strides"] or [1] * len(before)
        box = [*map(slice, params["start_indices"], params["limit_indices"], steps)]
        return _embedded(owners, before, box)
    if name == "split":
        box, start = [slice(None)] * len(before), sum(params["sizes"][:result])
        box[params["axis"]] = slice(start, start + after[params["axis"]])
        return _embedded(owners, before, box)
    places = _places(eqn, operand, before, after)
    return None if places is None else moved(owners, places, len(before))


def _places(
    eqn: JaxprEqn, operand: int, before: Sequence[int], after: Sequence[int]
) -> dict[int, int] | None:
    """Returns the operand's axis for each axis of the result that only follows one."""
    name, params = jaxprs.kind(eqn), eqn.params

    def unchanged(touched: Any = ()) -> dict[int, int]:
        sizes = enumerate(zip(before, after))
        return {i: i for i, (m, n) in sizes if m == n and i not in touched}

    def without(axes: Sequence[int]) -> dict[int, int]:
        return dict(enumerate(i for i in range(len(before)) if i not in axes))

    if name in jaxprs.ENTRYWISE or name in (*views.IDENTITIES, *_CUTS, "stop_gradient"):
        return unchanged()
    if name == "transpose":
        return dict(enumerate(params["permutation"]))
    if name == "broadcast_in_dim":
        axes = enumerate(params["broadcast_dimensions"])
        return {new: old for old, new in axes if before[old] == after[new]}
    if name == "unstack":
        return without([params["axis"]])
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return without(params["axes"])
    if name.startswith("cum"):
        return unchanged([params["axis"]])
    if name in ("rev", "sort"):
        return unchanged(
            params["dimensions"] if name == "rev" else [params["dimension"]]
        )
    if name == "pad":
        return unchanged([i for i, x in enumerate(params["padding_config"]) if any(x)])
    if "window_dimensions" in params:
        windows = zip(
            params["window_dimensions"], params["window_strides"], params["padding"]
        )
        return unchanged([i for i, x in enumerate(windows) if x != (1, 1, (0, 0))])
    if name == "fft":
        return unchanged(range(len(before) - len(params["fft_lengths"]), len(before)))
    if name in _ON_MATRICES:
        return {i: i for i in range(len(before) - 2)}
    if name == "dot_general":
        contracted, batched = params["dimension_numbers"]
        free = without([*contracted[operand], *batched[operand]]).values()
        first = len(after) - len(free) if operand else len(batched[0])
        return dict(enumerate(batched[operand])) | dict(enumerate(free, first))
    if (
        name == "conv_general_dilated"
        and operand == 0
        and params["batch_group_count"] == 1
    ):
        numbers = params["dimension_numbers"]
        return {numbers.out_spec[0]: numbers.lhs_spec[0]}
    if name == "gather" and operand == 0:
        numbers = params["dimension_numbers"]
        sliced = without(
            [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
        )
        pairs = zip(numbers.offset_dims, sliced.values())
        rest = [i for i in range(len(after)) if i not in numbers.offset_dims]
        stacked = (rest[i] for i in numbers.start_indices_batching_dims)
        whole = {new: old for new, old in pairs if before[old] == after[new]}
        return whole | dict(zip(stacked, numbers.operand_batching_dims))
    if name.startswith("scatter") and operand != 1:
        if operand == 0:
            return unchanged()
        numbers = params["dimension_numbers"]
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        pairs = zip(
            (i for i in range(len(after)) if i not in dropped),
            numbers.update_window_dims,
        )
        rest = [i for i in range(len(before)) if i not in numbers.update_window_dims]
        stacked = (rest[i] for i in numbers.scatter_indices_batching_dims)
        whole = {new: old for new, old in pairs if before[old] == after[new]}
        return whole | dict(zip(numbers.operand_batching_dims, stacked))
    return None


def _embedded(owners: np.ndarray, shape: Sequence[int], box: Sequence[slice]) -> Owners:
    """Returns the owners of an array, from those of a box in it."""
    varies = [n > 1 for n in owners.shape]
    whole = np.full([n if x else 1 for n, x in zip(shape, varies)], NOBODY)
    whole[tuple(part if x else slice(None) for part, x in zip(box, varies))] = owners
    return whole


def _reshaped(owners: np.ndarray, old: Sequence[int], new: Sequence[int]) -> Owners:
    """Writes out only those runs of axes along which the owners vary."""
    ends = np.cumprod(old), np.cumprod(new)
    shared = np.intersect1d(*ends)
    runs = [np.searchsorted(shared, x) for x in ends]
    varying = {run for run, n in zip(runs[0], owners.shape) if n > 1}
    before, after = (
        [n if run in varying else 1 for n, run in zip(*x)]
        for x in zip((old, new), runs)
    )
    if math.prod(before) != math.prod(after):
        return None
    owners = np.broadcast_to(owners, before).reshape(after)
    for axis in range(owners.ndim):
        if (owners == (first := owners.take([0], axis))).all():
            owners = first
    return owners
