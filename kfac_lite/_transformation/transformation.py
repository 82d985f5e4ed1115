"""Optax's `init` and `update`, around any of the optimizers."""

from collections.abc import Hashable
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kfac_lite import _sharding
from kfac_lite._tracing import jaxprs, parameters
from kfac_lite._tracing.eager import compiled_when_eager
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.parameters import PyTree
from kfac_lite._transformation import arguments, options
from kfac_lite._transformation.arguments import Arguments
from kfac_lite._transformation.state import State, check_state
from kfac_lite.linalg._common import usual_promotion
from kfac_lite.parallel._collectives import bound_axes

# A step's batch is the example, or the user's own, or zeros in place of an empty one.
Source = Literal["example", "own", "empty"]


class Optimizer(Protocol):
    """An optimizer's options that decide which program is compiled. It can be hashed.

    Its other options, the *hyperparameters*, are numbers that may be traced.
    """

    @property
    def name(self) -> str:
        """What its state records, so that no other optimizer takes that state."""

    @property
    def axis_name(self) -> Any:
        """As the user gave it."""

    @property
    def state_type(self) -> type[State]: ...

    def init(self, hyper: Any, params: PyTree, call: Call | None) -> State: ...

    def update(
        self,
        hyper: Any,
        grads: PyTree,
        state: Any,
        weights: list[Array] | None,
        call: Any,
        source: Source,
    ) -> tuple[PyTree, State]:
        """`weights` has the parameter for each gradient, if the user passed them."""


def transformation(
    optimizer: Optimizer, hyperparameters: Any, given: Arguments
) -> optax.GradientTransformationExtraArgs:
    """Nothing but the state is kept between calls, as `inject_hyperparams` requires."""

    @usual_promotion
    def init(params: optax.Params) -> Any:
        if _is_placeholder(params):
            return optimizer.state_type.template(params)
        hyper = options.at_step(hyperparameters, jnp.zeros((), jnp.int32))
        return optimizer.init(hyper, params, given.at_init(params))

    @usual_promotion
    def update(
        updates: optax.Updates,
        state: Any,
        params: Any = None,
        *,
        batch: Any = None,
        full_params: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, Any]:
        check_state(state, optimizer.name)
        if not parameters.shapes(updates):
            return updates, state
        call = given.at_update(params, batch, full_params)
        _check_axes(
            optimizer.axis_name, call, batch is not None or given.example.traced
        )
        source: Source = "example" if call and batch is None else "own"
        if call and given.example.is_empty(call.batch):
            call, source = call.on(given.example.zeros()), "empty"
        hyper = options.at_step(hyperparameters, state.calls)
        weights = arguments.weights(updates, params)
        return _update((optimizer, source), call, hyper, updates, state, weights)

    return optax.GradientTransformationExtraArgs(init, update)


@compiled_when_eager
def _update(
    static: tuple[Optimizer, Source], call: Call | None, hyper: Any, *arrays: Any
) -> tuple[PyTree, State]:
    (optimizer, source), (grads, state, weights) = static, arrays
    grads = jax.tree.map(jnp.asarray, grads)
    return optimizer.update(hyper, grads, state, weights, call, source)


def _is_placeholder(params: Any) -> bool:
    """Whether `params` is an opaque object without leaves, as Optax's stand-in is."""
    container = hasattr(params, "__len__") or hasattr(params, "__dataclass_fields__")
    return params is not None and not container and not jax.tree.leaves(params)


def _check_axes(axis_name: Any, call: Call | None, traced_batch: bool) -> None:
    """Checks `axis_name` against the mapped axes that `update` is called under."""
    axes: tuple[Hashable, ...] = options.axes_of(axis_name)
    if missing := [axis for axis in axes if axis not in bound_axes(axes)]:
        raise ValueError(
            f"`axis_name` is {missing[0]!r}, but `update` was not called inside a "
            "`pmap` or `shard_map` with that axis. Correct the name or, under plain "
            "`jit`, leave it out."
        )
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    if call is None or not mapped or (axis_name is not None and not axes):
        return
    unnamed = _sharding.varying_in(call) - set(axes)
    # Without `check_vma`, devices are known to be alike only if their data is constant.
    unchecked = set(mapped) - _sharding.checked(mapped)
    if unchecked and not axes and (traced_batch or _closes_over_a_tracer(call)):
        unnamed |= {axis for axis in unchecked if jax.lax.axis_size(axis) > 1}
    if unnamed:
        raise ValueError(
            f"The batch or the parameters may differ along the mapped axis "
            f"{next(iter(unnamed))!r}, so the devices' steps would drift apart. Name "
            "it in `axis_name`. If each device trains a separate model, pass "
            "`axis_name=()`."
        )


def _closes_over_a_tracer(call: Call) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jaxprs.unpack(call.jaxpr())[1])
