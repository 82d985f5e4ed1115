"""The shapes that a plan gives a state: to make a fresh one, and to check another."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

from kfac_lite import _blocks, _sharding
from kfac_lite._optimizer.plan.table import Plan
from kfac_lite._optimizer.stacks import devices
from kfac_lite._optimizer.state import pytree
from kfac_lite._optimizer.state.fields import (
    Cache,
    Estimates,
    ExactState,
    KfacState,
    State,
    UsualActivity,
)
from kfac_lite._tracing import parameters
from kfac_lite._tracing.parameters import PyTree
from kfac_lite.accumulators import MovingAverage

_State = TypeVar("_State", bound=State)


def make(
    kind: type[_State], plan: Plan, params: PyTree, seed: Any, damping: Any
) -> _State:
    """Returns the state before any step, on the devices that hold `params`."""
    fields = _shapes(kind, plan)
    fields, cache = devices.zeros(fields, fields.pop("cache"), params)
    moments = jax.tree.map(_wide_zeros, params)
    if kind is KfacState:
        leaves = plan.leaves(params)
        roots = {
            name: _wide_zeros(leaves[i], real=True) for i, name in plan.adam.items()
        }
        fields["second_moment"] = roots
        fields["first_moment"] = MovingAverage(moments, fields["first_moment"].weight)
    else:
        fields["last_update"] = moments
    return pytree.noted(kind(**fields, cache=cache).started(seed, damping))


def check(plan: Plan, state: State, grads: PyTree) -> None:
    """Refuses a state that was made for other blocks, or that was cast."""
    moments = pytree.moments(state)
    sizes = [jnp.shape(x) for x in jax.tree.leaves(moments)]
    parameters.leaves_like(grads, parameters.names(moments), sizes, "updates")

    def by_path(fields: Any) -> dict[str, Any]:
        return dict(zip(parameters.paths(fields), jax.tree.leaves(fields)))

    wanted = _shapes(type(state), plan)
    found = {name: getattr(state, name) for name in wanted}
    if isinstance(state, KfacState):
        found["first_moment"] = MovingAverage(None, state.first_moment.weight)
    wanted, found = by_path(wanted), by_path(found)
    for path in sorted(found | wanted, key=lambda x: ("/factors/" not in x, x)):
        has, needs = (
            jnp.shape(x[path]) if path in x else None for x in (found, wanted)
        )
        if has != needs:
            raise ValueError(
                f"The optimizer's state does not fit: its '{path}' has shape {has}, "
                f"and this step needs {needs}. The state must come from `init` with "
                "the same options and parameters, or from `kfac_lite.restore`, and "
                "`example_batch` must take the same path through `loss_fn` as `batch`."
            )
    types = {
        path: (jnp.result_type(x), wanted[path].dtype) for path, x in found.items()
    }
    for path, x in by_path({"moments": moments}).items():
        types[path] = jnp.result_type(x), _blocks.wide_dtype(x)
    for path, (dtype, own) in types.items():
        if dtype != own:
            raise TypeError(
                f"The optimizer's state has been cast: its '{path}' is {dtype}, and "
                f"must be {own}. Keep the types that `init` gave. After averaging "
                "states, cast each array back to its own type."
            )


def _shapes(kind: type[State], plan: Plan) -> dict[str, Any]:
    """Returns the fields that are not shaped like the parameters."""
    number: Any = Shape((), plan.dtype)
    count: Any = Shape((), jnp.int32)

    def vector(size: int, dtype: Any = plan.dtype) -> Any:
        return Shape((max(size, 1),), dtype)  # Orbax stores no empty array.

    factors: dict[str, Any] = {}
    eigenbases: dict[str, Any] = {}
    for block, treatment in plan.treatments.items():
        shapes = block.stored_shapes(plan.factors(block))
        factors[block.name] = {k: Shape(x, block.dtype) for k, x in shapes.items()}
        if treatment.ekfac:
            real = jnp.finfo(block.dtype).dtype
            eigenbases[block.name] = {
                **{
                    x.name: Shape(x.shape(block.stack), block.dtype)
                    for x in block.factors
                },
                "eigenvalues": Shape((block.stack, *block.dims), real),
                "weight": Shape((block.stack,), real),
            }
    inverses: dict[str, Any] = {
        group.name: {
            x.name: Shape(x.shape(group.count), group.dtype)
            for _, x, _ in group.factors
        }
        for group in plan.groups
        if not group.ekfac
    }
    layers, matrices = len(factors), sum(group.count for group in plan.groups)
    amounts, steps = vector(layers), vector(layers, jnp.int32)
    fields: dict[str, Any] = {
        **dict.fromkeys(("format_version", "step", "skipped_steps"), count),
        "overflow": Shape((), jnp.uint32),
        "key": Shape((2,), jnp.uint32),
        "rule": {plan.options.step_rule: {"last_damping": number}},
        "estimates": Estimates(
            factors, eigenbases, amounts, amounts, steps, steps, count, count
        ),
        "cache": Cache(
            count, inverses, vector(sum(x.count for x in plan.groups if not x.ekfac))
        ),
    }
    if kind is ExactState:
        return fields | {
            "excess_slope": number,
            "excess_curvature": number,
            "rejected_steps": count,
            "rounded_steps": count,
        }
    size = matrices + len(plan.adam)
    usual: Any = vector(size), vector(size, jnp.int32)
    return fields | {
        "first_moment": MovingAverage(None, number),
        "usual_activity": UsualActivity(*usual),
    }


def _wide_zeros(x: Any, real: bool = False) -> jax.Array:
    """Returns zeros shaped and sharded like `x`, in float32 or wider."""
    dtype = _blocks.wide_dtype(x)
    result = jnp.zeros_like(x, jnp.finfo(dtype).dtype if real else dtype)
    # Under `jit`, a sharding flows only through an operation that reads its array.
    hidden = isinstance(x, jax.core.Tracer) and _sharding.mesh_of(x)
    return jnp.where(x == 0, result, 0) if hidden else result
