"""Reads jaxprs in the same way on every supported version of JAX."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from kfac_lite._tracing.parameters import is_key

# An equation's address: its index, after those of the equations and branches around it.
Site = tuple[int, ...]

# By primitive, the parameter that holds the jaxpr that it calls.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "compute_on": "jaxpr",
}


# Each entry of these primitives' results depends on the same entry of their operands.
ENTRYWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    cbrt ceil clamp complex conj cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min
    mul ne neg nextafter not one_minus_square or polygamma polynomial pow real rem
    round rsqrt select_n sign sin sinh sqrt square sub tan tanh xor
    """.split()  # noqa: SIM905
)
CUSTOM_DERIVATIVES = frozenset(
    ("custom_jvp_call", "custom_vjp_call", "CustomJVPTraced", "CustomVJPTraced")
)


def shape_of(var: Any) -> tuple[int, ...]:
    return tuple(getattr(var.aval, "shape", ()))


def is_float(var: Any) -> bool:
    dtype = getattr(var.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def is_complex(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.complexfloating)


def unpack(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """Returns an open or closed jaxpr's equations and constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def called(eqn: JaxprEqn) -> Any:
    """Returns the jaxpr that `eqn` does no more than call, or else None."""
    name = eqn.primitive.name
    if name == "cond" and (platforms := eqn.params.get("branches_platforms")):
        # All branches of `lax.platform_dependent` compute the same, and only this
        # machine's can be relied on to compile.
        backend = jax.default_backend()
        aliases = {"cuda", "rocm", "gpu"} if backend == "gpu" else {backend}
        usable = (i for i, x in enumerate(platforms) if x is None or aliases & set(x))
        return eqn.params["branches"][next(usable, 0)]
    if remat := rematerialised(eqn):
        return remat["jaxpr"]
    return eqn.params[_CALLS[name]] if name in _CALLS else None


def arguments(eqn: JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    """Returns those of a call's inputs that its jaxpr takes."""
    return inputs[1:] if eqn.primitive.name == "cond" else inputs


def rematerialised(eqn: JaxprEqn) -> Mapping[str, Any] | None:
    """Returns the settings of a `jax.checkpoint`, in either of JAX's two forms."""
    if kind(eqn) == "RematTraced":
        return eqn.params["_prim"].params
    return eqn.params if kind(eqn) == "remat2" else None


def kind(eqn: JaxprEqn) -> str:
    """Returns the primitive's name. JAX's newer primitives all share one, so they are
    known by their class."""
    name = eqn.primitive.name
    return type(eqn.params["_prim"]).__name__ if name == "call_hi_primitive" else name


def is_reference(var: Any) -> bool:
    return isinstance(var.aval, jax.ref.AbstractRef)


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """Counts a scan's constants and carries. Sequences differ in rank from slices."""
    body, _ = unpack(eqn.params["jaxpr"])

    def unsliced(outer: Any, inner: Any) -> int:
        return sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(outer, inner))

    carries = unsliced(eqn.outvars, body.outvars)
    return unsliced(eqn.invars, body.invars) - carries, carries


def nested(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields every equation inside `eqn`, at any depth."""
    params = eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params
    for jaxpr in jaxprs_in_params(params):
        for inner in jaxpr.eqns:
            yield inner
            yield from nested(inner)


def bind(eqn: JaxprEqn, values: Sequence[Any]) -> list[Any]:
    """Applies an equation to other values."""
    params: Any = eqn.primitive.get_bind_params(eqn.params)
    outputs = eqn.primitive.bind(*values, **params)
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def digest(constant: Any) -> bytes:
    """Returns a hash of a constant's entries."""
    if is_key(constant):
        constant = jax.random.key_data(constant)
    return hashlib.sha256(np.asarray(constant).tobytes()).digest()
