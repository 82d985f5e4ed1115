"""Finds, among the arguments of `init` and `update`, what `loss_fn` needs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kfac_lite import _sharding
from kfac_lite._tracing import fp8, modules, parameters
from kfac_lite._tracing.loss import Call, Loss, LossFn
from kfac_lite._tracing.parameters import Packed, PyTree
from kfac_lite._transformation.example import ExampleBatch

_GIVE_FULL = (
    "Pass all of it to each step: `tx.update(grads, state, params, "
    "full_params=params)`, or `full_params=model`."
)
_GIVE_BOTH = (
    "That takes two arguments: give the optimizer `example_params=params` (shapes are "
    "enough), and give each `update` `full_params=params`."
)
_GIVE_BATCH = (
    "call `tx.update(grads, state, params, batch=batch)`, or use "
    "`kfac_lite.TrainState`. If you did, a wrapper dropped it: write "
    "`MultiSteps(chain(...))`, and not `chain(MultiSteps(...))`."
)


class Arguments:
    """What the factory was given, to be joined with what each call is given.

    Args:
        needs_batch: If the example batch cannot stand in for each step's own, the
            optimizer's name as the user spells it.
    """

    def __init__(
        self,
        loss_fn: LossFn | None,
        example_batch: Any,
        has_aux: bool,
        example_params: PyTree | None,
        needs_batch: str | None,
    ) -> None:
        self.loss = None if loss_fn is None else Loss(loss_fn, has_aux)
        if self.loss and example_batch is None:
            raise ValueError(
                "`example_batch` is missing. Pass one batch of your data. If `loss_fn` "
                "ignores its batch, pass `()`."
            )
        self.require_loss("`example_batch`", example_batch is not None)
        self.require_loss("`has_aux=True`", has_aux)
        self.require_loss(str(needs_batch), needs_batch is not None)
        self._needs_batch, self._example_params = needs_batch, example_params
        self.example = ExampleBatch(example_batch, keep_values=not needs_batch)
        self._buffers = modules.copy_of_buffers(example_params)

    def require_loss(self, option: str, is_given: bool) -> None:
        if is_given and not self.loss:
            raise ValueError(
                f"{option} needs a `loss_fn`: without one, the optimizer sees only "
                "gradients. Pass `loss_fn` and `example_batch`, or drop the option."
            )

    def at_init(self, params: PyTree) -> Call | None:
        """Returns the call of the loss that `init` makes its state for."""
        if not (self.loss and parameters.shapes(params)):
            return None
        if self._example_params is None:
            _require_whole(params, "params", _GIVE_BOTH)
            return _traceable(_call(self.loss, params, self.example.shapes))
        fix = "Pass the unmasked parameters."
        _require_whole(self._example_params, "example_params", fix)
        loss, whole = self._split(self._example_params, params)
        return _traceable(_call(loss, whole, self.example.shapes))

    def at_update(self, params: PyTree, batch: Any, full_params: PyTree) -> Call | None:
        """Returns the call of the loss that this step measures."""
        if not self.loss:
            return None
        if params is None:
            raise ValueError(
                "`params` is missing, and `loss_fn` needs it: call `tx.update(grads, "
                "state, params)`."
            )
        loss, whole = self._model(params, full_params)
        if batch is not None:
            return _call(loss, whole, Packed.of(batch))
        if self._needs_batch and self.example.shapes.arrays:
            raise ValueError(
                f"`batch` is missing. Under {self._needs_batch} the step's length "
                "rests on the curvature of the gradient's own batch. Use `kfac` with "
                f"its default step rule, or {_GIVE_BATCH}"
            )
        if self.example.flaw:
            raise ValueError(
                f"`batch` is missing, and `example_batch` {self.example.flaw}, so it "
                "cannot stand in. Give the optimizer a real batch of your data as "
                f"`example_batch`, or {_GIVE_BATCH}"
            )
        return _call(loss, whole, self.example.values(params))

    def _model(self, params: PyTree, full_params: PyTree) -> tuple[Loss, PyTree]:
        """Returns the loss, and all the arrays of the model that it takes."""
        assert self.loss is not None
        if self._example_params is None:
            _require_whole(params, "params", _GIVE_BOTH)
            return self.loss, params
        if full_params is None:
            _require_whole(params, "params", _GIVE_FULL)
            loss, example = self._split(self._example_params, params)
            given = {*parameters.names(params), *parameters.names(self._buffers)}
            if missing := set(parameters.names(example)) - given:
                raise ValueError(
                    f"Cannot run `loss_fn`: '{min(missing)}' is in `example_params`, "
                    "and not among the parameters that are trained. Frozen weights are "
                    f"not compiled into the step. {_GIVE_FULL}"
                )
            return loss, modules.overlay(
                modules.overlay(example, self._buffers), params
            )
        fix = "Leave `mask_compatible_extra_args` off, and pass all the parameters."
        _require_whole(full_params, "full_params", fix)
        loss, whole = self._split(full_params, params)
        if loss.skeleton:
            return loss, modules.overlay(whole, params)
        if modules.is_model(self._example_params):
            raise TypeError(
                "`example_params` is a model, so `full_params` must be that model too; "
                f"got {type(full_params).__name__}. Pass `full_params=model`."
            )
        return loss, whole

    def _split(self, whole: Any, own: PyTree) -> tuple[Loss, PyTree]:
        """Returns a loss that rebuilds a model from its arrays, and those arrays."""
        assert self.loss is not None
        skeleton, arrays = modules.split(fp8.like(own, whole), self._example_params)
        return dataclasses.replace(self.loss, skeleton=skeleton), arrays


def weights(grads: PyTree, params: Any) -> list[Any] | None:
    """Returns the parameter for each gradient, or None if `params` lacks one.

    `params` may hold more, as a whole Equinox model does.
    """
    given = dict(zip(parameters.names(params), jax.tree.leaves(params)))
    found = [given.get(name) for name in parameters.names(grads)]
    return None if any(x is None for x in found) else found


def _call(loss: Loss, params: PyTree, batch: Packed) -> Call:
    """A parameter may be a Python number, as a curve's first guess often is."""
    arrays = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, params)
    return Call(loss, arrays, batch)


def _traceable(call: Call) -> Call:
    """Under ZeRO-1, `init` is given sharded parameters that the loss cannot take."""
    if any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(call.params)):
        try:
            call.jaxpr()
        except Exception:  # JAX exports no class for it. Any other error will recur.
            whole = jax.eval_shape(_sharding.replicated, call.params)
            return dataclasses.replace(call, params=whole)
    return call


def _require_whole(tree: PyTree, argument: str, fix: str) -> None:
    def is_split(x: Any) -> bool:  # Optax does not export this class.
        return type(x).__name__ == "SplitRealAndImaginaryArrays"

    def is_hidden(x: Any) -> bool:
        return isinstance(x, optax.MaskedNode) or is_split(x)

    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_hidden):
        if is_split(leaf):
            raise ValueError(
                "Cannot run `loss_fn` on weights that `split_real_and_imaginary` has "
                "taken apart. Drop that wrapper: complex weights need none here."
            )
        if is_hidden(leaf):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise ValueError(
                f"Cannot run `loss_fn`: '{name}' is hidden in `{argument}` by "
                "`optax.masked` or `optax.partition`, and curvature needs the whole "
                f"model. {fix}"
            )
