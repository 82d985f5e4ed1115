"""Takes a whole NNX or Equinox model apart, and puts it together again for the loss.

Neither library is imported. A user who holds one of its models has imported it.
"""

import dataclasses
import sys
from typing import Any

import jax
import jax.numpy as jnp

from kfac_lite._tracing import parameters
from kfac_lite._tracing.parameters import PyTree


@dataclasses.dataclass(frozen=True)
class _NnxSkeleton:
    graph: Any

    def __call__(self, state: PyTree) -> Any:
        # The loss may change batch statistics and random streams, so it gets copies.
        return sys.modules["flax.nnx"].merge(self.graph, state, copy=True)


@dataclasses.dataclass(frozen=True)
class _EquinoxSkeleton:
    treedef: Any
    others: tuple[Any, ...]

    def __call__(self, arrays: PyTree) -> Any:
        static = jax.tree.unflatten(self.treedef, self.others)
        return sys.modules["equinox"].combine(arrays, static)


def is_nnx(x: Any, kind: str = "Module") -> bool:
    return isinstance(x, getattr(sys.modules.get("flax.nnx"), kind, ()))


def is_model(x: Any) -> bool:
    """Whether `x` is an NNX model, or a tree that holds an Equinox one."""

    def is_equinox(node: Any) -> bool:
        return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))

    return is_nnx(x) or any(map(is_equinox, jax.tree.leaves(x, is_leaf=is_equinox)))


def is_part_of_a_model(params: Any) -> bool:
    return is_nnx(params, "State") or is_model(params)


def split(model: Any, example: Any = None) -> tuple[Any, PyTree]:
    """Returns a hashable function that rebuilds the model, and the arrays it takes.

    Any other tree comes back as it is, with None for the function.

    Args:
        example: The model as its user built it. `nnx.Optimizer` hands on a copy that
            has bare arrays in place of its `Variable`s.
    """
    if is_nnx(model):
        if is_nnx(example):
            model = _with_variables(model, example)
        graph, state = sys.modules["flax.nnx"].split(model)
        return _NnxSkeleton(graph), state
    if not is_model(model):
        return None, model
    arrays, static = sys.modules["equinox"].partition(model, _is_array)
    others, treedef = jax.tree.flatten(static)
    return _EquinoxSkeleton(treedef, tuple(others)), arrays


def trainable(model: Any) -> PyTree:
    """Returns a model's `nnx.Param`s, or its inexact arrays. Any other tree is kept."""
    if is_nnx(model):
        nnx = sys.modules["flax.nnx"]
        params = nnx.state(model, nnx.Param)
        return model if parameters.names(params) == parameters.names(model) else params
    if is_model(model):
        return sys.modules["equinox"].filter(
            model, lambda x: _is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)
        )
    return model


def copy_of_buffers(model: Any) -> dict[str, Any]:
    """Returns a model's arrays that are no weights, by name.

    Those are its batch statistics and its random streams.
    """
    if not is_model(model):
        return {}
    arrays = split(model)[1]
    if is_nnx(model):
        nnx = sys.modules["flax.nnx"]
        weights = parameters.names(nnx.state(model, nnx.Param))
    else:
        weights = parameters.names(trainable(model))
    found = zip(parameters.names(arrays), jax.tree.leaves(arrays))
    with jax.core.eval_context():
        return {name: parameters.copy(x) for name, x in found if name not in weights}


def overlay(whole: PyTree, own: PyTree) -> PyTree:
    """Returns `whole` with the leaves that `own` has under the same names."""
    given = dict(zip(parameters.names(own), jax.tree.leaves(own)))
    leaves, treedef = jax.tree.flatten(whole)
    return jax.tree.unflatten(treedef, map(given.get, parameters.names(whole), leaves))


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _with_variables(model: Any, example: Any) -> Any:
    def is_variable(x: Any) -> bool:
        return is_nnx(x, "Variable")

    templates = dict(jax.tree.leaves_with_path(example, is_leaf=is_variable))
    # A variable that two layers share, such as a tied table, must stay one object.
    made: dict[int, Any] = {}

    def wrap(path: Any, x: Any) -> Any:
        template = templates.get(path)
        if is_variable(x) or not is_variable(template):
            return x
        if id(template) not in made:
            made[id(template)] = jax.tree.map(lambda _: x, template)
        return made[id(template)]

    leaves = jax.tree.leaves(model, is_leaf=is_variable)
    if all(is_variable(x) or x is model for x in leaves):
        return model
    return jax.tree.map_with_path(wrap, model, is_leaf=is_variable)
