"""Takes statistics from every n-th example, where a batch has rows to spare."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Packed

ENOUGH_ROWS = 3000
# What is kept still divides among this many devices, whatever their actual number.
_EXAMPLES_MULTIPLE = 8


def examples(arrays: Sequence[Any]) -> int:
    """Returns the leading size of the batch's largest array."""
    shapes = [np.shape(x) for x in arrays if np.ndim(x)]
    return max(shapes, key=math.prod, default=(1,))[0]


def thin(batch: Packed, stride: int, phase: Array | int) -> Packed:
    """Keeps every `stride`-th example, starting from `phase` modulo `stride`."""
    count = examples(batch.arrays)

    def one(x: Any) -> Any:
        if np.shape(x)[:1] != (count,):
            return x
        x = x.reshape(count // stride, stride, *x.shape[1:])
        return jax.lax.dynamic_index_in_dim(x, phase % stride, 1, keepdims=False)

    if stride == 1:
        return batch
    return dataclasses.replace(batch, arrays=tuple(map(one, batch.arrays)))


def choose(
    model: Model,
    batch: Packed,
    retrace: Callable[[Packed], Model],
    *,
    replicas: int,
    shards: int,
) -> tuple[Model, int]:
    """Returns the model to measure and its stride, which is 1 unless more is safe.

    Nothing says that a batch's leading axis holds independent examples: it may be
    time, or the nodes of a graph. So the loss is traced again on the thinned batch,
    and must come out as the same layers on fewer rows.

    Args:
        model: The loss on the whole batch.
        batch: This replica's batch.
        retrace: Traces the loss on another batch.
        replicas: The size of the mapped axis.
        shards: The number of devices that `batch` may be sharded over.
    """
    count = examples(batch.arrays)
    rows, stride = _typical_rows(model) * replicas, 1
    while (
        rows >= 2 * stride * ENOUGH_ROWS
        and count * replicas % (2 * stride * _EXAMPLES_MULTIPLE) == 0
        and count % (2 * stride * math.gcd(count, shards)) == 0
    ):
        stride *= 2
    if stride == 1:
        return model, 1
    try:
        thinned = retrace(thin(batch, stride, 0))
    except Exception:  # The model insists on its batch size, in its own words.
        return model, 1
    same = _outline(thinned) == _outline(model)
    fewer = _typical_rows(thinned) * stride == _typical_rows(model)
    return (thinned, stride) if same and fewer else (model, 1)


def _typical_rows(model: Model) -> int:
    """Returns the rows a layer sees in one call: the median over kernels' entries."""
    layers = sorted(
        (sum(use.outputs.count for use in layer.uses), layer.kernel.size)
        for layer in model.layers
        if layer.kernel and layer.kind != "embedding"
    )
    left = sum(size for _, size in layers) / 2
    for rows, size in layers:
        if (left := left - size) <= 0:
            return rows
    return 0


def _outline(model: Model) -> tuple:
    layers = [(x.kind, x.leaf, x.kernel, x.bias, len(x.uses)) for x in model.layers]
    return layers, len(model.marks), model.couplings
