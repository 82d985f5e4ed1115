"""Reads jaxprs in the same way on every supported version of JAX."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

# An equation's address: its index, after those of the equations and branches around it.
Site = tuple[int, ...]


def shape_of(var: Any) -> tuple[int, ...]:
    return tuple(getattr(var.aval, "shape", ()))


def is_float(var: Any) -> bool:
    dtype = getattr(var.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def unpack(jaxpr: Any) -> tuple[Jaxpr, list[Any]]:
    """Returns an open or closed jaxpr's equations and constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """Counts a scan's constants and carries. Sequences differ in rank from slices."""
    body, _ = unpack(eqn.params["jaxpr"])

    def unsliced(outer: Any, inner: Any) -> int:
        return sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(outer, inner))

    carries = unsliced(eqn.outvars, body.outvars)
    return unsliced(eqn.invars, body.invars) - carries, carries


def nested(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields every equation inside `eqn`, at any depth."""
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from nested(inner)
