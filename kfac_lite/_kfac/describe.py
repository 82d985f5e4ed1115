"""Prints the plan that the optimizer follows, and what it costs in memory."""

import collections
import dataclasses
import inspect
import warnings
from typing import Any

import jax

from kfac_lite import tree
from kfac_lite._blocks.base import Block, Factor
from kfac_lite._kfac import plan as planning
from kfac_lite._kfac.optimizer import configure, kfac
from kfac_lite._kfac.plan import Plan
from kfac_lite._kfac.state import KfacState
from kfac_lite._tracing import modules, parameters
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.loss import LossFn


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """What `describe` found. Printed, it is a table.

    Attributes:
        blocks: The kind of block, by each parameter's path.
        reasons: Why, for each parameter that fell back to `tnt` or `diagonal`.
        estimator: The estimator in use.
        nbytes: The size of the factors that the optimizer keeps.
        state_nbytes: The size of its whole state, as `init` returns it.
    """

    blocks: dict[str, str]
    reasons: dict[str, str]
    estimator: str
    nbytes: int
    state_nbytes: int
    _table: str

    def __repr__(self) -> str:
        return self._table


def describe(
    loss_fn: LossFn | None, params: Any, batch: Any, **options: Any
) -> Description:
    """Returns the plan that `kfac` follows with these options. Shapes are enough.

    Each row gives a parameter's kind of block, its step rule, what is stored for it
    besides its averages of steps, and the bytes of all that, inverses included.

    Args:
        loss_fn: As in `kfac`. None, with None as the batch, describes `kfac` alone.
        params: The parameters that `init` would be given, or a model, of which its
            `nnx.Param`s or its inexact arrays are taken.
        batch: An example batch.
        **options: Any other arguments of `kfac`, by name.

    Examples:
        >>> import jax.numpy as jnp
        >>> from kfac_lite import losses
        >>> def loss_fn(p, x):
        ...     return losses.l2_loss((x @ p["w"] + p["b"]) * jnp.exp(p["t"])).mean()
        >>> params = {"w": jnp.ones((3, 2)), "b": jnp.ones(2), "t": jnp.ones(())}
        >>> describe(loss_fn, params, jnp.ones((8, 3)), step_rule="rms")
        parameter  block     rule  stored         bytes  note
        b          dense     rms                      8  the bias of w
        t          diagonal  adam  second moment      8  passes through `exp`, which...
        w          dense     rms   A 4x4, G 2x2     172
        Estimator: sampled. State: ... bytes, ... times the parameters' (Adam: 2).
    """
    example = options.pop("example_params", None)
    example = params if example is None and modules.is_model(params) else example
    params, shapes = modules.trainable(params), jax.tree.map(parameters.shape_of, batch)
    given = inspect.signature(kfac).bind(
        options.pop("learning_rate", 1.0),
        loss_fn,
        shapes,
        example_params=example,
        **options,
    )
    given.apply_defaults()
    optimizer, _, arguments = configure(**given.arguments)
    plan = planning.make(optimizer.options, params, arguments.at_init(params))
    with warnings.catch_warnings(action="ignore"):  # The table names the fallbacks.
        state, *rest = jax.eval_shape(kfac(**given.arguments).init, params)
    spell = parameters.names if modules.is_model(example) else parameters.paths
    paths = dict(zip(plan.owned, spell(params)))
    kinds, notes = dict.fromkeys(paths, "diagonal"), dict.fromkeys(paths, "is empty")
    reasons = {}
    for layer in plan.layers.values():
        own, bias = (
            [x.leaf for x in y.parts] if y else [] for y in (layer.kernel, layer.bias)
        )
        kinds |= dict.fromkeys([layer.leaf, *own, *bias], layer.kind)
        notes |= dict.fromkeys(own, f"the imaginary part of {paths[layer.leaf]}")
        notes |= dict.fromkeys(bias, f"the bias of {paths[layer.leaf]}")
        notes[layer.leaf] = layer.reason or _note(layer)
        if layer.reason:
            reasons[paths[layer.leaf]] = layer.reason

    rules = dict.fromkeys(plan.adam, "adam")
    stored = collections.defaultdict(list, {i: ["second moment"] for i in plan.adam})
    for block, direction in plan.directions.items():
        rules |= dict.fromkeys(block.leaves, direction.name)
        stored[block.leaf].append(_stored(plan, block))
    sizes = _bytes(plan, state)
    rows = [
        (x, kinds[i], rules.get(i, ""), "; ".join(stored[i]), f"{sizes[i]:,}", notes[i])
        for i, x in paths.items()
    ]
    total = tree.nbytes((state, rest))
    summary = (
        f"{_estimator(plan)} State: {total:,} bytes, "
        f"{total / max(tree.nbytes(params), 1):.1f} times the parameters' (Adam: 2)."
    )
    heading = ("parameter", "block", "rule", "stored", "bytes", "note")
    return Description(
        {path: kinds[i] for i, path in paths.items()},
        reasons,
        plan.estimator,
        tree.nbytes(state.estimates.factors),
        total,
        "\n".join([*_align([heading, *rows]), summary]),
    )


def _note(layer: Layer) -> str:
    if layer.unmarked:
        return "reaches only an unmarked loss, so its G is empirical"
    return "is rescaled or masked first" if layer.map else ""


def _estimator(plan: Plan) -> str:
    if plan.model is None:
        return "Factors come from the gradients alone."
    explained = plan.options.estimator == "auto" and not plan.model.marks
    why = f", because {plan.model.unmarked}" if explained else ""
    return f"Estimator: {plan.estimator}{why}."


def _stored(plan: Plan, block: Block) -> str:
    def one(factor: Factor) -> str:
        if factor.width:
            blocks = f"{factor.pieces} blocks of {factor.width}"
            return f"{factor.name} {factor.size} ({blocks})"
        if factor.full:
            return f"{factor.name} {factor.size}x{factor.size}"
        kind = "" if factor.name == "diagonal" else " (diagonal)"
        return f"{factor.name} {factor.size}{kind}"

    measured = ["eigenvalues"] * plan.directions[block].ekfac
    text = ", ".join([*map(one, plan.factors(block)), *measured])
    return text if block.stack == 1 else f"{block.stack} of ({text})"


def _bytes(plan: Plan, state: KfacState) -> dict[int, int]:
    """Returns each leaf's part of the state. Only a few counters belong to none."""
    sizes = dict(zip(plan.owned, map(tree.nbytes, jax.tree.leaves(state.first_moment))))
    others = state.second_moment | state.fields.get("drift", {})
    for i, name in plan.names.items():
        sizes[i] += tree.nbytes(others.get(name))
    for stack in plan.stacks:
        per_matrix = tree.nbytes(state.cache.inverses.get(stack.name)) // stack.count
        for block in stack.blocks:
            own = (
                state.estimates.factors[block.name],
                state.estimates.eigenbases.get(block.name),
            )
            sizes[block.leaf] += tree.nbytes(own) + per_matrix * block.stack
    return sizes


def _align(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(
            f"{x:{side}{n}}" for x, side, n in zip(row, "<<<<><", widths)
        ).rstrip()
        for row in rows
    ]
