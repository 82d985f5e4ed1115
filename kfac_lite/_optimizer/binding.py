"""Finds, among the arguments of `init` and `update`, what `loss_fn` needs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kfac_lite import _blocks, _sharding
from kfac_lite._optimizer.options import Method
from kfac_lite._optimizer.problem import Problem
from kfac_lite._tracing import parameters
from kfac_lite._tracing.parameters import Packed, PyTree


@dataclasses.dataclass(frozen=True)
class Binding:
    method: Method
    example_batch: Any
    example_params: PyTree | None

    def at_init(self, params: PyTree) -> Problem | None:
        """Returns the problem, or None if there is nothing to train."""
        if not parameters.shapes(params):
            return None
        whole = params
        if self.method.loss and self.example_params is not None:
            whole = self.example_params
            _require_whole(whole, "example_params", "Pass the unmasked parameters.")
        elif self.method.loss:
            fix = "Give the optimizer `example_params=params`; shapes are enough."
            _require_whole(whole, "params", fix)
        problem = Problem.of(self.method, params, whole, Packed.of(self.example_batch))
        problem.warn_of_fallbacks()
        return problem

    def at_update(
        self, grads: PyTree, params: PyTree, batch: Any, full_params: PyTree
    ) -> tuple[PyTree, Packed]:
        """Returns the parameters and the batch for `loss_fn`."""
        if not self.method.loss:
            return grads, Packed.of(None)
        if batch is None:
            raise ValueError(
                "`batch` is missing, and `loss_fn` needs it: call `tx.update(grads, "
                "state, params, batch=batch)`, or use `kfac_lite.TrainState`. If you "
                "did, a wrapper dropped it. Write `MultiSteps(chain(...))` and not "
                "`chain(MultiSteps(...))`; give `apply_if_finite` a `MultiSteps` as "
                "`optax.GradientTransformationExtraArgs(multi.init, multi.update)`; "
                "and under `lookahead` pass no `loss_fn`."
            )
        if params is None:
            raise ValueError(
                "`params` is missing, and `loss_fn` needs it: call `tx.update(grads, "
                "state, params, batch=batch)`."
            )
        if full_params is not None and self.example_params is not None:
            fix = "Leave `mask_compatible_extra_args` off, and pass all the parameters."
            _require_whole(full_params, "full_params", fix)
            return full_params, Packed.of(batch)
        fix = (
            "Pass it as well: `tx.update(grads, state, params, batch=batch, "
            "full_params=params)`, with `example_params` given to the optimizer."
        )
        _require_whole(params, "params", fix)
        return params, Packed.of(batch)


def wide_zeros(params: PyTree) -> PyTree:
    """Returns zeros shaped and sharded like `params`, in float32 or wider."""
    return jax.tree.map(lambda x: jnp.zeros_like(x, _blocks.wide_dtype(x)), params)


def beside(params: PyTree) -> Callable[[PyTree], PyTree]:
    """Returns a function that copies state to each device that holds `params`."""
    return lambda tree: _sharding.replicated(tree, jax.tree.leaves(params))


def _require_whole(tree: PyTree, argument: str, fix: str) -> None:
    def is_hidden(x: Any) -> bool:
        return isinstance(x, optax.MaskedNode)

    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_hidden):
        if is_hidden(leaf):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise ValueError(
                f"Cannot run `loss_fn`: '{name}' is hidden in `{argument}` by "
                "`optax.masked` or `optax.partition`, and curvature needs the whole "
                f"model. {fix}"
            )
