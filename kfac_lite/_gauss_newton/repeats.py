"""Finds the equations of a jaxpr that compute the same value.

A loss that calls a network, its gradient and its second derivative runs the same
forward pass three times.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from kfac_lite._tracing import jaxprs
from kfac_lite._tracing.jaxprs import Site


def first_sites(closed: Any) -> dict[Site, Site]:
    """Maps equations outside loops and branches to the first with the same results."""
    seen: dict[Hashable, Site] = {}
    found: dict[Site, Site] = {}

    def walk(closed: Any, inputs: Sequence[Hashable], site: Site) -> list[Hashable]:
        jaxpr, consts = jaxprs.unpack(closed)
        names = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*map(id, consts), *inputs))
        )

        def read(var: Any) -> Hashable:
            if isinstance(var, Literal):
                return var.aval, np.asarray(var.val).tobytes()
            return names[var]

        for i, eqn in enumerate(jaxpr.eqns):
            at, operands = (*site, i), tuple(map(read, eqn.invars))
            if (body := jaxprs.called(eqn) or eqn.params.get("call_jaxpr")) is not None:
                results = walk(body, jaxprs.arguments(eqn, operands), at)
            else:
                key = eqn.primitive, operands, *eqn.params.items()
                found[at] = at if eqn.effects else seen.setdefault(key, at)
                results = [(found[at], j) for j in range(len(eqn.outvars))]
            names.update(zip(eqn.outvars, results))
        return [*map(read, jaxpr.outvars)]

    walk(closed, [object() for _ in jaxprs.unpack(closed)[0].invars], ())
    return found
