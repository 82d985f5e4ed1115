"""Names a model's parameters, and separates a batch's arrays from its settings."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, keystr

PyTree = Any
# Arrays by their position among the leaves of all the model's parameters.
Leaves = dict[int, jax.Array]

_TREE_FIX = "Move it out of `params`, or hide it with `optax.masked`."
_MODEL_FIX = (
    "Train only the model's parameters, with `nnx.Optimizer(model, tx, wrt=nnx.Param)` "
    "or `eqx.filter(model, eqx.is_inexact_array)`. Then give the optimizer "
    "`example_params=model`, and each `update` `full_params=model`."
)


def paths(params: PyTree) -> list[str]:
    """Returns each leaf's path, as users see it."""
    return [
        keystr(path, simple=True, separator="/")
        for path, _ in jax.tree.leaves_with_path(params)
    ]


def names(params: PyTree) -> list[str]:
    """Returns each leaf's unique name in the optimizer's state."""
    return name_paths([path for path, _ in jax.tree.leaves_with_path(params)])


def name_paths(key_paths: Sequence[tuple[Any, ...]]) -> list[str]:
    """Returns a unique name for each of JAX's key paths.

    NNX's parameters are `Variable`s at `init` and bare arrays at `update`, so a
    trailing ``.value`` is dropped.
    """
    found: dict[str, None] = {}
    for path in key_paths:
        if path and path[-1] == GetAttrKey("value"):
            path = path[:-1]
        name = keystr(path, simple=True, separator="/") or "params"
        while name in found:
            name += "'"
        found[name] = None
    return list(found)


def shapes(
    params: PyTree, owned: Collection[int] | None = None
) -> dict[int, tuple[int, ...]]:
    """Returns each owned, non-empty leaf's shape by its index, if its type will do."""
    every = {}
    for i, (path, leaf) in enumerate(zip(paths(params), jax.tree.leaves(params))):
        if owned is not None and i not in owned:
            continue
        every[i] = tuple(getattr(leaf, "shape", ()))
        dtype = getattr(
            leaf, "dtype", np.dtype(float if type(leaf) is float else object)
        )
        if not jnp.issubdtype(dtype, jnp.inexact):
            found = getattr(leaf, "dtype", type(leaf).__name__)
            raise TypeError(
                f"Parameter '{path}' is not a floating-point array (found {found}). "
                f"{_MODEL_FIX if _from_a_model(params) else _TREE_FIX}"
            )
    return {i: shape for i, shape in every.items() if 0 not in shape}


def locate(own: PyTree, params: PyTree) -> tuple[int, ...]:
    """Returns where each leaf of `own` is in `params`."""
    sizes = [getattr(x, "shape", ()) for x in jax.tree.leaves(params)]
    places = {name: i for i, name in enumerate(names(params))}
    for name, leaf in zip(names(own), jax.tree.leaves(own)):
        if name not in places or sizes[places[name]] != getattr(leaf, "shape", ()):
            raise ValueError(
                f"The optimizer was given '{name}' of shape {jnp.shape(leaf)}, but the "
                "parameters for `loss_fn` have no such entry. The gradients, `params`, "
                "`full_params` and `example_params` must use the same paths and shapes."
            )
    return tuple(places[name] for name in names(own))


def leaves_like(
    tree: PyTree,
    expected: Sequence[str],
    expected_shapes: Sequence[tuple[int, ...]],
    argument: str,
) -> list[jax.Array]:
    """Returns the leaves of a tree that must have the parameters' names and shapes."""
    found = dict(zip(names(tree), map(jnp.asarray, jax.tree.leaves(tree))))
    for name, shape in zip(expected, expected_shapes):
        if name not in found or found[name].shape != shape:
            problem = (
                f"has shape {found[name].shape}" if name in found else "is missing"
            )
            raise ValueError(
                f"`{argument}` must be shaped like the parameters, but '{name}' "
                f"{problem}. The parameter has shape {shape}."
            )
    if extra := found.keys() - set(expected):
        raise ValueError(
            f"`{argument}` must be shaped like the parameters, but it also has "
            f"'{min(extra)}'."
        )
    return [found[name] for name in expected]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Any pytree as a pytree of arrays, with its other leaves held static."""

    arrays: tuple[Any, ...]
    others: tuple[tuple[int, Any], ...] = dataclasses.field(metadata={"static": True})
    treedef: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> "Packed":
        leaves, treedef = jax.tree.flatten(tree)
        arrays = tuple(x for x in leaves if is_array(x))
        others = tuple((i, x) for i, x in enumerate(leaves) if not is_array(x))
        return cls(arrays, others, treedef)

    @property
    def examples(self) -> int:
        """The leading size of the largest array."""
        shapes = [np.shape(x) for x in self.arrays if np.ndim(x)]
        # The sizes are compared without the batch's, which may be symbolic.
        known = [[n if isinstance(n, int) else 2**20 for n in x] for x in shapes]
        return shapes[np.argmax([math.prod(x) for x in known])][0] if shapes else 1

    def unpack(self, arrays: Sequence[Any] | None = None) -> PyTree:
        leaves = list(self.arrays if arrays is None else arrays)
        for i, leaf in self.others:
            leaves.insert(i, leaf)
        return self.treedef.unflatten(leaves)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, float | jax.Array | jax.ShapeDtypeStruct)


def shape_of(x: Any) -> Any:
    """Returns an array's shape and type. Any other leaf is kept."""
    if isinstance(x, jax.ShapeDtypeStruct) or not is_array(x):
        return x
    found = jax.typeof(x)
    meshed = not found.sharding.mesh.empty and not isinstance(x, jax.core.Tracer)
    return jax.ShapeDtypeStruct(
        found.shape,
        found.dtype,
        weak_type=found.weak_type,
        sharding=found.sharding if meshed or any(found.sharding.spec) else None,
    )


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def copy(x: Any) -> Any:
    """Returns a copy that outlives the array's donation, or None for a mere shape."""
    if isinstance(x, jax.core.Tracer | float):
        return x
    if isinstance(x, jax.ShapeDtypeStruct) or (
        isinstance(x, jax.Array) and x.is_deleted()
    ):
        return None
    if isinstance(x, jax.Array) and (is_key(x) or not x.is_fully_addressable):
        return jnp.copy(x)
    return np.array(x)


def _from_a_model(params: PyTree) -> bool:
    origins = (kind.__module__ for kind in type(params).__mro__)
    return any(origin.startswith(("flax.nnx", "equinox")) for origin in origins)
