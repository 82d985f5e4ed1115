"""Curvature blocks, one kind a file."""

import collections
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kfac_lite._blocks.base import Block
from kfac_lite._blocks.conv import Conv
from kfac_lite._blocks.dense import Dense
from kfac_lite._blocks.diagonal import Diagonal
from kfac_lite._blocks.embedding import Embedding
from kfac_lite._blocks.scale_and_shift import ScaleAndShift
from kfac_lite._blocks.tnt import FoldedTnt, Tnt
from kfac_lite._tracing import parameters
from kfac_lite._tracing.layers import Layer

KINDS: dict[str, type[Block]] = {
    kind.kind: kind for kind in (Dense, Conv, Embedding, ScaleAndShift, Tnt, Diagonal)
}

_DEFAULT_LIMIT = 4096


def factor_limit(max_factor_size: Any) -> int:
    if max_factor_size is None:
        return _DEFAULT_LIMIT
    if not isinstance(max_factor_size, numbers.Integral) or int(max_factor_size) < 1:
        raise ValueError(
            f"`max_factor_size` must be a positive Python int; got {max_factor_size!r}."
            " It sets shapes, so under `optax.inject_hyperparams` name it in "
            "`static_args`."
        )
    return int(max_factor_size)


def build(
    layers: Sequence[Layer], params: Any, limit: int | None, as_matrices: bool = False
) -> dict[Block, Layer]:
    """Returns a block for each layer, named after its kernel.

    Args:
        as_matrices: Whether a `tnt` block has two factors however many axes it has.
    """
    names, leaves = parameters.names(params), jax.tree.leaves(params)
    counts = collections.Counter(layer.leaf for layer in layers)
    seen: collections.Counter[int] = collections.Counter()
    blocks = {}
    for layer in layers:
        i = layer.leaf
        name = names[i] if counts[i] == 1 else f"{names[i]}[{seen[i]}]"
        seen[i] += 1
        shape, dtype = jnp.shape(leaves[i]), wide_dtype(leaves[i])
        if layer.kernel and layer.kernel.imag:
            dtype = jnp.promote_types(dtype, jnp.complex64)
        places, terms = (
            (layer.kernel, layer.bias),
            len({x.term for x in layer.uses}) or 1,
        )
        kind = FoldedTnt if as_matrices and layer.kind == "tnt" else KINDS[layer.kind]
        blocks[kind(name, i, shape, *places, limit, dtype, terms)] = layer
    return blocks


def wide_dtype(leaf: Any) -> Any:
    """Returns the type to compute in for this parameter: float32 or wider."""
    return jnp.promote_types(jnp.result_type(leaf), jnp.float32)
