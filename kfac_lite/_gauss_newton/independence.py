"""Finds the example that each row of a layer belongs to, if examples do not interact.

It walks the loss backwards from one mark, as a cotangent would, with the rules of
`owners`. What it cannot prove to be independent counts as interacting.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from kfac_lite._gauss_newton import owners
from kfac_lite._gauss_newton.owners import Owners
from kfac_lite._tracing import jaxprs
from kfac_lite._tracing.jaxprs import Site, is_float, shape_of
from kfac_lite._tracing.records import Mark

# Examples may interact through this many numbers, such as their mean, at little cost.
_MOST_SHARED = 64
# An array that no cotangent reaches has no entry.
_Known = dict[Any, Owners]


@dataclasses.dataclass
class Independence:
    """What one mark's cotangents reach.

    Attributes:
        examples: The example that each of the mark's predictions is taken to belong to.
        common: The operands that are the same for all examples, as `common_operands`
            finds them.
        results: The owners of each equation's first result.
        turns: The lengths of the scans around each equation.
        inputs: The model's inputs that are reached.
        sums: The sums over all examples, which are held fixed, with their results.
        entries: Where a function of the parameters alone, such as a scale, is broadcast
            over the examples: by site and operand. The walk stops there.
    """

    mark: Mark
    examples: np.ndarray
    common: Collection[tuple[Site, int]] = ()
    results: dict[Site, Owners] = dataclasses.field(default_factory=dict)
    turns: dict[Site, dict[Site, int]] = dataclasses.field(default_factory=dict)
    inputs: set[int] = dataclasses.field(default_factory=set)
    sums: dict[Site, Any] = dataclasses.field(default_factory=dict)
    entries: dict[tuple[Site, int], JaxprEqn] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, jaxpr: Any, mark: Mark, examples: np.ndarray, common: Collection[Any]
    ) -> "Independence":
        found = cls(mark, examples, common)
        found.inputs = set(found._walk(jaxpr, {}, (), {}, frozenset()))
        return found

    def _walk(
        self,
        closed: Any,
        given: _Known,
        site: Site,
        turns: dict[Site, int],
        inside: frozenset[str],
    ) -> _Known:
        """Maps a jaxpr's results' owners to its inputs', both by position."""
        jaxpr, _ = jaxprs.unpack(closed)
        known: _Known = {}

        def add(variables: Sequence[Any], found: _Known) -> None:
            for i, x in found.items():
                var = variables[i]
                # A custom derivative may pass a cotangent where its function would not.
                if not isinstance(var, Literal) and (
                    is_float(var) or "custom" in inside
                ):
                    _merge(known, {var: x})

        add(jaxpr.outvars, given)
        for i, eqn in reversed(list(enumerate(jaxpr.eqns))):
            at = (*site, i)
            results = {j: known[x] for j, x in enumerate(eqn.outvars) if x in known}
            if at == self.mark.site:
                own = (
                    np.expand_dims(self.examples, self.mark.class_axis)
                    if not inside
                    else None
                )
                add(eqn.invars, {0: own})
            elif results or self.mark.site[: len(at)] == at:
                self.results[at] = None if "cond" in inside else results.get(0)
                self.turns[at] = turns
                add(eqn.invars, self._equation(eqn, results, at, turns, inside))
        return {i: known[x] for i, x in enumerate(jaxpr.invars) if x in known}

    def _equation(
        self,
        eqn: JaxprEqn,
        results: _Known,
        site: Site,
        turns: dict[Site, int],
        inside: frozenset[str],
    ) -> _Known:
        name, operands = jaxprs.kind(eqn), range(len(eqn.invars))
        mixed: _Known = dict.fromkeys(operands)
        if (body := jaxprs.called(eqn)) is not None:
            places = jaxprs.arguments(eqn, operands)
            return {
                places[i]: x
                for i, x in self._walk(body, results, site, turns, inside).items()
            }
        if name == "scan":
            return self._scan(eqn, results, site, turns, inside | {"scan"})
        if name == "cond":
            found: _Known = {}
            for i, branch in enumerate(eqn.params["branches"]):
                _merge(
                    found,
                    self._walk(branch, results, (*site, i), turns, inside | {"cond"}),
                )
            return {i + 1: x for i, x in found.items()}
        if name in jaxprs.CUSTOM_DERIVATIVES and "call_jaxpr" in eqn.params:
            body = eqn.params["call_jaxpr"]
            return mixed | self._walk(body, results, site, turns, inside | {"custom"})
        if name == "stop_gradient" and "custom" not in inside:
            return {}
        if (
            name == "reduce_sum"
            and not inside
            and results[0] is None
            and self._hold(eqn, site)
        ):
            return {}
        found = {}
        for j, x in results.items():
            # These pass each operand to one result.
            own = [j] if name in ("optimization_barrier", "device_put") else operands
            _merge(
                found,
                {i: x if x is None else owners.of_operand(eqn, i, j, x) for i in own},
            )
        for i in [
            i for i, x in found.items() if x is None and (site, i) in self.common
        ]:
            if _is_broadcast(eqn, i, results.get(0)):
                self.entries[site, i] = eqn
                del found[i]
        return found

    def _scan(
        self,
        eqn: JaxprEqn,
        results: _Known,
        site: Site,
        turns: dict[Site, int],
        inside: frozenset[str],
    ) -> _Known:
        consts, carries = jaxprs.scan_arity(eqn)
        given = dict(results)
        for j, x in results.items():
            if j >= carries and x is not None:
                given[j] = owners.moved(
                    x, {i + 1: i for i in range(x.ndim - 1)}, x.ndim - 1
                )
        while True:
            within = turns | {site: eqn.params["length"]}
            found = self._walk(eqn.params["jaxpr"], given, site, within, inside)
            before = dict(given)
            _merge(
                given,
                {j: found[consts + j] for j in range(carries) if consts + j in found},
            )
            if before.keys() == given.keys() and all(
                np.array_equal(np.asarray(before[j]), np.asarray(given[j]))
                for j in given
            ):
                return {
                    i: x if x is None or i < consts + carries else x[None]
                    for i, x in found.items()
                }

    def _hold(self, eqn: JaxprEqn, site: Site) -> bool:
        """Holds a sum fixed, if it runs over all the examples and is small."""
        summed = [shape_of(eqn.invars[0])[i] for i in eqn.params["axes"]]
        sums = [*self.sums.values(), eqn.outvars[0]]
        few = sum(math.prod(shape_of(x)) for x in sums) <= _MOST_SHARED
        if few and math.prod(summed) % self.examples.size == 0:
            self.sums[site] = eqn.outvars[0]
        return site in self.sums


class Sources(NamedTuple):
    """The model's inputs, and the equations' sites, that a value is computed from."""

    inputs: frozenset[int] = frozenset()
    sites: frozenset[Site] = frozenset()


def common_operands(
    closed: Any, parameters: int, examples: int
) -> dict[tuple[Site, int], Sources]:
    """Finds the operands that depend on parameters, and on no array of examples.

    Args:
        parameters: How many of the jaxpr's inputs come before the batch's.
        examples: A constant of this size may be data that the loss closes over.
    """
    found = {}

    def walk(closed: Any, inputs: Sequence[Sources | None], site: Site) -> list[Any]:
        jaxpr, _ = jaxprs.unpack(closed)
        known = dict(zip(jaxpr.invars, inputs))
        known |= {
            x: Sources() for x in jaxpr.constvars if math.prod(shape_of(x)) < examples
        }

        def read(var: Any) -> Sources | None:
            return Sources() if isinstance(var, Literal) else known.get(var)

        for i, eqn in enumerate(jaxpr.eqns):
            at, operands = (*site, i), [*map(read, eqn.invars)]
            if (body := jaxprs.called(eqn)) is not None:
                known |= zip(
                    eqn.outvars, walk(body, jaxprs.arguments(eqn, operands), at)
                )
                continue
            found.update({(at, j): x for j, x in enumerate(operands) if x and x.inputs})
            if None not in operands and jaxprs.kind(eqn) not in ("scan", "cond"):
                own = Sources(sites=frozenset([at]))
                joined = Sources(*map(frozenset.union, own, *filter(None, operands)))
                known |= dict.fromkeys(eqn.outvars, joined)
        return [*map(read, jaxpr.outvars)]

    inputs = range(len(closed.in_avals))
    walk(
        closed,
        [Sources(frozenset([i])) if i < parameters else None for i in inputs],
        (),
    )
    return found


def guesses(mark: Mark, batch_size: int) -> list[np.ndarray]:
    """Returns ways to assign a mark's predictions to examples, the finest first."""
    shape = mark.shape[:-1]
    rank, found = len(shape), []
    runs = {(0, i) for i in range(rank + 1)} | {(i, rank) for i in range(rank)}
    for first, last in sorted(runs):
        sizes = [n if first <= i < last else 1 for i, n in enumerate(shape)]
        found.append(np.arange(math.prod(sizes)).reshape(sizes))
    if shape and shape[0] > batch_size and shape[0] % batch_size == 0:
        merged = np.arange(batch_size).repeat(shape[0] // batch_size)
        found.append(merged.reshape(-1, *[1] * (rank - 1)))
    return sorted(found, key=lambda x: -x.max())


def _is_broadcast(eqn: JaxprEqn, operand: int, result: Owners) -> bool:
    """Whether each example meets the whole of an operand, entry by entry."""
    shape, name = shape_of(eqn.invars[operand]), jaxprs.kind(eqn)
    if result is None or name not in (*jaxprs.ENTRYWISE, "broadcast_in_dim"):
        return False
    axes = eqn.params.get("broadcast_dimensions", range(len(shape)))
    return all(n == 1 or result.shape[i] == 1 for i, n in zip(axes, shape))


def _merge(known: _Known, more: _Known) -> None:
    for i, x in more.items():
        known[i] = owners.merged(known[i], x) if i in known else x
