"""Matches the parameters that the optimizer owns with the model that they are in."""

import dataclasses
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kfac_lite import _blocks, _sharding, parallel
from kfac_lite._blocks.base import Block
from kfac_lite._curvature import likelihood
from kfac_lite._optimizer import groups
from kfac_lite._optimizer.groups import Group
from kfac_lite._optimizer.options import Method
from kfac_lite._tracing import layers as layering
from kfac_lite._tracing import model as tracing
from kfac_lite._tracing import parameters, subsample
from kfac_lite._tracing.layers import Layer
from kfac_lite._tracing.model import Model
from kfac_lite._tracing.parameters import Packed, PyTree

Leaves = dict[int, Array]


@dataclasses.dataclass(frozen=True)
class Problem:
    """What one `init` or `update` works on. Leaves are numbered as in `whole`.

    Attributes:
        whole: The parameters that `loss_fn` takes, or the owned ones if there is none.
        owned: The number of each leaf that the optimizer was given, in their order.
        shapes: Those of the owned leaves that are not empty.
        entrywise: The names of the leaves that take Adam's step.
    """

    method: Method
    whole: PyTree
    batch: Packed
    owned: tuple[int, ...]
    shapes: dict[int, tuple[int, ...]]
    model: Model | None
    estimator: str
    layers: dict[Block, Layer]
    groups: tuple[Group, ...]
    entrywise: dict[int, str]

    @classmethod
    def of(cls, method: Method, own: PyTree, whole: PyTree, batch: Packed) -> "Problem":
        whole = _sharding.vary(whole, _sharding.checked(_bound(method)))
        owned = _locate(own, whole)
        shapes = parameters.shapes(whole, set(owned))
        model, estimator = None, "empirical"
        found: Sequence[Layer]
        if method.loss and shapes:
            model = _trace(method, whole, batch, owned)
            if method.step_rule == "natural":
                model.require_marks('`step_rule="natural"`', ', or use "rms"')
            if method.step_rule == "adaptive":
                model.require_marks("`adaptive_kfac`", ", or use `kfac`")
            estimator, found = likelihood.resolve(method.estimator, model), model.layers
        else:
            found = [layering.fallback(i, shape, None) for i, shape in shapes.items()]

        layers = _blocks.build(found, whole, method.limit)
        stacked = groups.form(layers, method, estimator)
        blocks = [block for group in stacked for block in group.blocks]
        covered = {b.leaf for b in blocks} | {b.bias.leaf for b in blocks if b.bias}
        names = parameters.names(whole)
        entrywise = {i: names[i] for i in shapes if i not in covered}
        return cls(
            *(method, whole, batch, owned, shapes, model, estimator),
            *(layers, stacked, entrywise),
        )

    @property
    def dtype(self) -> Any:
        """The type of the numbers that concern the whole model."""
        return jnp.result_type(jnp.float32, *(block.dtype for block in self.layers))

    def number(self, tree: PyTree) -> Leaves:
        """Returns the leaves of a tree like the owned parameters, by number."""
        return dict(zip(self.owned, jax.tree.leaves(tree), strict=True))

    def restore(self, leaves: Mapping[int, Array], like: PyTree) -> PyTree:
        """Undoes `number`, in the structure and types of `like`."""
        return jax.tree.unflatten(
            jax.tree.structure(like),
            (
                leaves[i].astype(jnp.result_type(x)) if i in leaves else x
                for i, x in self.number(like).items()
            ),
        )

    def inputs(self, batch: Packed) -> list[Array]:
        return [*jax.tree.leaves(self.whole), *batch.arrays]

    def for_statistics(self) -> tuple[Model, dict[Block, Layer], int]:
        """Returns the model to measure, its layers, and the stride of its examples."""
        assert self.model is not None
        # Thinning would change the scale of a summed loss, and spoil an exact estimate.
        if self.method.keeps_scale or self.estimator not in ("sampled", "empirical"):
            return self.model, self.layers, 1
        mesh = _sharding.mesh_of(self.batch.arrays)
        model, stride = subsample.choose(
            self.model,
            self.batch,
            lambda batch: _trace(self.method, self.whole, batch, self.owned),
            replicas=parallel.sum(1, self.method.axes),
            shards=mesh.size if mesh else 1,
        )
        return model, _blocks.build(model.layers, self.whole, self.method.limit), stride

    def warn_of_fallbacks(self) -> None:
        lines = [
            f"  '{block.name}' {layer.reason}."
            for block, layer in self.layers.items()
            if layer.reason and block.kind == "tnt"
        ]
        if lines:
            lines.insert(0, "These matrices get `tnt` blocks in place of K-FAC's:")
        if self.model and self.model.hides_mark and self.method.estimator == "auto":
            lines.append(f"The empirical Fisher is in use: {self.model.unmarked}.")
        if lines:
            lines.append("`kfac_lite.describe` lists every parameter.")
            warnings.warn("\n".join(lines), stacklevel=4)


def check_axes(method: Method, arrays: Any) -> None:
    """Checks `axis_name` against the mapped axes that `update` is called under."""
    if missing := [axis for axis in method.axes if axis not in _bound(method)]:
        raise ValueError(
            f"`axis_name` is {missing[0]!r}, but `update` was not called inside a "
            "`pmap` or `shard_map` with that axis. Correct the name or, under plain "
            "`jit`, leave it out."
        )
    if not method.loss:
        return
    varying = _sharding.varying_in(arrays)
    if unnamed := varying - set(method.axes):
        raise ValueError(
            f"The batch or the parameters differ along the mapped axis "
            f"{next(iter(unnamed))!r}, so the factors must be averaged over it. Name "
            "it in `axis_name`."
        )
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    if not method.axes and mapped and jax.lax.axis_size(mapped) > 1:
        warnings.warn(
            "`update` runs inside `pmap` or `shard_map` without `axis_name`, so each "
            "device keeps its own factors and their parameters will drift apart. "
            "Unless they train separate models, pass `axis_name`.",
            stacklevel=2,
        )


def _bound(method: Method) -> tuple[Hashable, ...]:
    return tuple(parallel._bound_axes(method.axes))


def _trace(method: Method, whole: PyTree, batch: Packed, owned: Sequence[int]) -> Model:
    assert method.loss is not None
    unbound = [(axis, 1) for axis in method.axes if axis not in _bound(method)]
    return tracing.trace(
        method.loss,
        whole,
        batch,
        empirical=method.estimator == "empirical",
        owned=set(owned),
        axis_env=unbound or None,
    )


def _locate(own: PyTree, whole: PyTree) -> tuple[int, ...]:
    """Returns where each leaf of `own` is in `whole`."""
    shapes = [
        jnp.shape(x) if hasattr(x, "shape") else () for x in jax.tree.leaves(whole)
    ]
    places = {name: i for i, name in enumerate(parameters.names(whole))}
    names = parameters.names(own)
    for name, leaf in zip(names, jax.tree.leaves(own)):
        if name not in places or shapes[places[name]] != getattr(leaf, "shape", ()):
            raise ValueError(
                f"The optimizer was given '{name}' of shape {jnp.shape(leaf)}, but the "
                "parameters for `loss_fn` have no such entry. The gradients, `params`, "
                "`full_params` and `example_params` must use the same paths and shapes."
            )
    return tuple(places[name] for name in names)
