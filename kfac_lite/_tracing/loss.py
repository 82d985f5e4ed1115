"""The user's loss, checked, and fit to be a static argument."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.errors import FlaxError

from kfac_lite._tracing import fp8, modules
from kfac_lite._tracing.parameters import Packed, PyTree

LossFn = Callable[[Any, Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """Calls `function` and returns its scalar. Compares by that function's identity.

    Attributes:
        skeleton: If `function` takes a model, this builds it from its arrays.
    """

    function: LossFn
    has_aux: bool
    skeleton: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                "`loss_fn` must be a function `loss_fn(params, batch)` that returns a "
                f"scalar; got {type(self.function).__name__}. Under "
                '`optax.inject_hyperparams`, pass `static_args="loss_fn"`.'
            )
        if not isinstance(self.has_aux, bool):
            raise TypeError(f"`has_aux` must be True or False; got {self.has_aux!r}.")

    def __hash__(self) -> int:
        return hash((id(self.function), self.has_aux))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Loss):
            return NotImplemented
        settings = (self.has_aux, self.skeleton) == (other.has_aux, other.skeleton)
        return self.function is other.function and settings

    def __call__(self, params: Any, batch: Any) -> jax.Array:
        model = self.skeleton(params) if self.skeleton else params
        try:
            loss = fp8.call(self.function, model, batch)
        except (TypeError, AttributeError, ValueError, LookupError, FlaxError) as error:
            if advice := self._advice(params):
                raise TypeError(f"`loss_fn` failed: {error}\n{advice}") from error
            raise
        if self.has_aux and not (isinstance(loss, tuple | list) and len(loss) == 2):
            raise TypeError(
                "With `has_aux=True`, `loss_fn` must return a pair `(loss, aux)`; got "
                f"{type(loss).__name__}. Return one, or drop `has_aux`."
            )
        loss = loss[0] if self.has_aux else loss
        if not isinstance(loss, jax.Array | float):
            raise TypeError(
                f"`loss_fn` must return a scalar; got {type(loss).__name__}. If it "
                "returns `(loss, aux)`, pass `has_aux=True`."
            )
        loss = jnp.asarray(loss)
        if loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
            raise ValueError(
                f"`loss_fn` must return a real scalar; got {loss.dtype} of shape "
                f"{loss.shape}. Reduce it, for example with `.mean()`."
            )
        return loss

    def _advice(self, params: Any) -> str | None:
        """Names the likely reason that the function has failed, if one is known."""
        every = inspect.signature(self.function).parameters.values()
        names = [
            x.name
            for x in every
            if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        ]
        if len(names) > 2:
            return (
                "It is called as `loss_fn(params, batch)`. Wrap it as `lambda params, "
                f"batch: loss_fn(params, *batch)`, and pass `({', '.join(names[1:])})` "
                "as the batch."
            )
        if len(every) == len(names) == 1:
            return (
                "It is called as `loss_fn(params, batch)`. Wrap it as `lambda params, "
                "_: loss_fn(params)`, and pass `()` as the batch."
            )
        if not self.skeleton and modules.is_part_of_a_model(params):
            return (
                "It was given only the trained parameters. If it needs the whole "
                "model, write `kfac(rate, loss_fn, example_batch, example_params=model)"
                "`. `loss_fn(model, batch)` then needs no `nnx.merge` or `eqx.combine`."
                " If some weights are frozen, also pass `full_params=model` to each "
                "`update`."
            )
        if isinstance(params, jax.Array) and params.ndim == 1:
            return (
                "It was given the parameters as one vector. If `optax.flatten` made "
                "that, drop the wrapper: it hides the model's layers."
            )
        return None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """A loss with its arguments. Its leaves are the parameters', then the batch's."""

    loss: Loss = dataclasses.field(metadata={"static": True})
    params: PyTree
    batch: Packed

    def on(self, batch: Packed) -> "Call":
        return dataclasses.replace(self, batch=batch)

    def jaxpr(self) -> Any:
        def loss(params: Any, arrays: Any) -> Any:
            return self.loss(params, self.batch.unpack(arrays))

        return jax.make_jaxpr(loss)(self.params, self.batch.arrays)
