"""Finds, among the arguments of `init` and `update`, what `loss_fn` needs."""

import dataclasses
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kfac_lite import _blocks, _sharding
from kfac_lite._optimizer import budget
from kfac_lite._optimizer import plan as planning
from kfac_lite._optimizer.options import Options
from kfac_lite._optimizer.plan import Plan
from kfac_lite._tracing import modules, parameters
from kfac_lite._tracing.parameters import Packed, PyTree
from kfac_lite.parallel._collectives import bound_axes

_GIVE_FULL = (
    "Pass all of it to each step: `tx.update(grads, state, params, batch=batch, "
    "full_params=params)`, or `full_params=model`."
)
_GIVE_BOTH = (
    "That takes two arguments: give the optimizer `example_params=params` (shapes are "
    "enough), and give each `update` `full_params=params`."
)


@dataclasses.dataclass(frozen=True)
class Arguments:
    """What the factory was given, to be joined with what each call is given."""

    options: Options
    example_batch: Any
    example_params: PyTree | None

    def plan(self, params: PyTree) -> Plan:
        """Returns the plan that `init` makes its state for."""
        options, whole = self.options, params
        if options.loss and parameters.shapes(params):
            if self.example_params is None:
                _require_whole(params, "params", _GIVE_BOTH)
            else:
                fix = "Pass the unmasked parameters."
                _require_whole(self.example_params, "example_params", fix)
                options, whole = self._unpacked(self.example_params)
        return make_plan(options, params, whole, _packed(self.example_batch))

    def is_empty(self, batch: Any) -> bool:
        """Whether the array that is largest in the example is empty in this batch."""
        example, given = (_packed(x).arrays for x in (self.example_batch, batch))
        sizes = [math.prod(np.shape(x)) for x in example]
        if not any(sizes) or len(given) != len(example):
            return False
        return 0 in np.shape(given[np.argmax(sizes)])

    def blank_batch(self) -> Packed:
        """Returns zeros shaped like the example, for a step that measures nothing."""
        example = Packed.of(self.example_batch)
        return dataclasses.replace(
            example, arrays=optax.tree.zeros_like(example.arrays)
        )

    def at_update(
        self, grads: PyTree, params: PyTree, batch: Any, full_params: PyTree
    ) -> tuple[Options, PyTree, Packed]:
        """Returns the options, with the parameters and the batch for their loss."""
        if not self.options.loss:
            return self.options, grads, Packed.of(None)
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
        if self.example_params is None:
            _require_whole(params, "params", _GIVE_BOTH)
            return self.options, params, _packed(batch)
        if full_params is None:
            # That will do if the optimizer trains every array of the model.
            _require_whole(params, "params", _GIVE_FULL)
            options, example = self._unpacked(self.example_params)
            if missing := set(parameters.names(example)) - set(
                parameters.names(params)
            ):
                raise ValueError(
                    f"Cannot run `loss_fn`: '{min(missing)}' is in `example_params`, "
                    f"and not among the parameters that are trained. {_GIVE_FULL}"
                )
            return options, modules.overlay(example, params), _packed(batch)
        fix = "Leave `mask_compatible_extra_args` off, and pass all the parameters."
        _require_whole(full_params, "full_params", fix)
        options, whole = self._unpacked(full_params)
        if options.loss and options.loss.skeleton:
            whole = modules.overlay(whole, params)
        elif modules.is_model(self.example_params):
            raise TypeError(
                "`example_params` is a model, so `full_params` must be that model too; "
                f"got {type(full_params).__name__}. Pass `full_params=model`."
            )
        return options, whole, _packed(batch)

    def _unpacked(self, params: Any) -> tuple[Options, PyTree]:
        """Returns a model's arrays, and options whose loss rebuilds it from them."""
        skeleton, arrays = modules.split(params, self.example_params)
        assert self.options.loss is not None
        loss = dataclasses.replace(self.options.loss, skeleton=skeleton)
        return dataclasses.replace(self.options, loss=loss), arrays


def _packed(batch: Any) -> Packed:
    try:
        return Packed.of(batch)
    except ValueError as error:
        if "old state" not in str(error):
            raise
        raise ValueError(
            "The batch holds an `eqx.nn.State` that the model has already used up. Put "
            "the new state in the batch that you give to `update`."
        ) from error


def make_plan(options: Options, own: PyTree, params: PyTree, batch: Packed) -> Plan:
    return budget.fit(planning.make(options, own, params, batch))


def wide_zeros(params: PyTree) -> PyTree:
    """Returns zeros shaped and sharded like `params`, in float32 or wider."""

    def zeros(x: Any) -> jax.Array:
        result = jnp.zeros_like(x, _blocks.wide_dtype(x))
        # Under `jit`, a sharding flows only through an operation that reads its array.
        hidden = isinstance(x, jax.core.Tracer) and _sharding.mesh_of(x)
        return jnp.where(x == 0, result, 0) if hidden else result

    return jax.tree.map(zeros, params)


def check_axes(options: Options, arrays: Any) -> None:
    """Checks `axis_name` against the mapped axes that `update` is called under."""
    bound = bound_axes(options.axes)
    if missing := [axis for axis in options.axes if axis not in bound]:
        raise ValueError(
            f"`axis_name` is {missing[0]!r}, but `update` was not called inside a "
            "`pmap` or `shard_map` with that axis. Correct the name or, under plain "
            "`jit`, leave it out."
        )
    if not options.loss:
        return
    if unnamed := _sharding.varying_in(arrays) - set(options.axes):
        raise ValueError(
            f"The batch or the parameters differ along the mapped axis "
            f"{next(iter(unnamed))!r}, so the factors must be averaged over it. Name "
            "it in `axis_name`."
        )
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    if not options.axes and mapped and jax.lax.axis_size(mapped) > 1:
        warnings.warn(
            "`update` runs inside `pmap` or `shard_map` without `axis_name`, so each "
            "device keeps its own factors and their parameters will drift apart. "
            "Unless they train separate models, pass `axis_name`.",
            stacklevel=2,
        )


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
