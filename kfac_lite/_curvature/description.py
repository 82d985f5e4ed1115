"""Tells a user which block each parameter gets, and why."""

import dataclasses
from typing import Any

import jax

from kfac_lite import _blocks
from kfac_lite._blocks.base import Block
from kfac_lite._curvature import likelihood
from kfac_lite._tracing import model as tracing
from kfac_lite._tracing import parameters
from kfac_lite._tracing.loss import Loss, LossFn
from kfac_lite._tracing.parameters import Packed


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """What `describe` found. Printed, it is a table.

    Attributes:
        blocks: The kind of block, by each parameter's path.
        reasons: Why, for each parameter that fell back to `tnt` or `diagonal`.
        estimator: The estimator in use.
        nbytes: The size of all factors. The optimizer also keeps their inverses.
    """

    blocks: dict[str, str]
    reasons: dict[str, str]
    estimator: str
    nbytes: int
    _table: str

    def __repr__(self) -> str:
        return self._table


def describe(
    loss_fn: LossFn,
    params: Any,
    batch: Any,
    *,
    estimator: str = "auto",
    max_factor_size: int | None = None,
    has_aux: bool = False,
) -> Description:
    """Returns the block that each parameter gets. Shapes alone will do as arguments.

    Examples:
        >>> import jax.numpy as jnp
        >>> from kfac_lite import losses
        >>> def loss_fn(p, x):
        ...     return losses.l2_loss((x @ p["w"] + p["b"]) * jnp.exp(p["t"])).mean()
        >>> params = {"w": jnp.ones((3, 2)), "b": jnp.ones(2), "t": jnp.ones(())}
        >>> describe(loss_fn, params, jnp.ones((8, 3)))
        parameter  block     factors       bytes  note
        b          dense                       0  the bias of w
        t          diagonal  diagonal 1        4  passes through `exp`, which is not...
        w          dense     A 4x4, G 2x2     80
        Estimator: sampled. Factors: 84 bytes; the optimizer also keeps their inverses.
    """
    loss, limit = Loss(loss_fn, has_aux), _blocks.factor_limit(max_factor_size)
    model = tracing.trace(
        loss, params, Packed.of(batch), empirical=estimator == "empirical"
    )
    used = likelihood.resolve(estimator, model)
    paths = parameters.paths(params)
    kinds = ["diagonal"] * len(paths)
    notes = {i: "is empty" for i, x in enumerate(jax.tree.leaves(params))}
    reasons, owned = {}, [list[Block]() for _ in paths]
    for block, layer in _blocks.build(model.layers, params, limit).items():
        kinds[block.leaf], notes[block.leaf] = block.kind, layer.reason or ""
        owned[block.leaf].append(block)
        if layer.reason:
            reasons[paths[block.leaf]] = layer.reason
        if block.bias:
            kinds[block.bias.leaf] = block.kind
            notes[block.bias.leaf] = f"the bias of {paths[block.leaf]}"

    sizes = [sum(block.nbytes for block in blocks) for blocks in owned]
    rows = [("parameter", "block", "factors", "bytes", "note")] + [
        (path, kinds[i], "; ".join(map(_factors, owned[i])), f"{sizes[i]:,}", notes[i])
        for i, path in enumerate(paths)
    ]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join(f"{x:{side}{n}}" for x, side, n in zip(row, "<<<><", widths)).rstrip()
        for row in rows
    ]
    why = (
        f", because {model.unmarked}" if estimator == "auto" and not model.marks else ""
    )
    lines.append(
        f"Estimator: {used}{why}. Factors: {sum(sizes):,} bytes; the optimizer also "
        "keeps their inverses."
    )
    return Description(
        dict(zip(paths, kinds)), reasons, used, sum(sizes), "\n".join(lines)
    )


def _factors(block: Block) -> str:
    def one(name: str, size: int, diagonal: bool) -> str:
        if not diagonal:
            return f"{name} {size}x{size}"
        return f"{name} {size}" + ("" if name == "diagonal" else " (diagonal)")

    text = ", ".join(one(*factor) for factor in block.factors)
    return text if block.stack == 1 else f"{block.stack} of ({text})"
