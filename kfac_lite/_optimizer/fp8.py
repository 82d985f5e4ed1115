"""Gives `loss_fn` the scales of Linen's fp8 layers.

They are among a model's variables, but Flax's `TrainState` keeps them from the
optimizer, whose state has no place for them. `init` takes no keywords, so they are
handed over here.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT as _KEY

from kfac_lite._tracing.loss import Loss
from kfac_lite._tracing.parameters import PyTree

_scales = contextvars.ContextVar[Any]("fp8 scales", default=None)


@contextlib.contextmanager
def scales_of(variables: PyTree) -> Iterator[None]:
    """Within this, an optimizer adds the scales in `variables` to its parameters."""
    token = _scales.set(variables.get(_KEY) if isinstance(variables, Mapping) else None)
    try:
        yield
    finally:
        _scales.reset(token)


def with_scales(loss: Loss, params: PyTree) -> tuple[Loss, PyTree]:
    """Returns the loss and all the arrays it takes. Parameters keep their names."""
    if (scales := _scales.get()) is None:
        return loss, params
    return dataclasses.replace(loss, skeleton=_variables), {**params, _KEY: scales}


def _variables(arrays: dict[str, Any]) -> dict[str, Any]:
    params = {name: x for name, x in arrays.items() if name != _KEY}
    return {"params": params, _KEY: arrays[_KEY]}
