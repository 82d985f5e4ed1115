"""Compiles a function of a loss, for callers outside any `jit`.

Every call traces the loss, and so follows any Python value that it reads. The function
is compiled again only if that trace has changed. So that a step counter in the batch
does not change it, ints become arguments of the program wherever the loss allows that.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import Literal

from kfac_lite._tracing import jaxprs
from kfac_lite._tracing.loss import Call
from kfac_lite._tracing.parameters import Packed
from kfac_lite.linalg._common import usual_promotion
from kfac_lite.parallel._staging import is_tracing

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A larger array on a device is known by its identity, to save copying it to the host.
_LARGEST_HASHED = 100_000


@dataclasses.dataclass(frozen=True)
class _Keyed:
    """Carries a value into `jit`, whose cache sees only the key."""

    key: Hashable
    value: Any = dataclasses.field(compare=False)


def compiled_when_eager(function: _Function) -> _Function:
    """Decorates ``function(settings, call, *arrays)``, whose settings can be hashed.

    Inside a trace it does nothing, so the loss is always the one that the caller has
    just differentiated.
    """

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def compiled(settings: Any, structure: _Keyed, leaves: Any, *rest: Any) -> Any:
        return function(settings, structure.value.unflatten(leaves), *rest)

    @functools.wraps(function)
    @usual_promotion
    def run(settings: Any, call: Call | None, *rest: Any) -> Any:
        if is_tracing():
            return function(settings, call, *rest)
        key: Hashable = None
        if call:
            call = call.on(_with_arrays(call.batch, _traceable_ints(call)))
            key = _fingerprint(call)
        leaves, treedef = jax.tree.flatten(call)
        return compiled(settings, _Keyed(key, treedef), leaves, *rest)

    return cast(_Function, run)


def _with_arrays(batch: Packed, places: Collection[int]) -> Packed:
    """Returns the batch with the ints in these places among its arrays."""
    others = tuple((i, x) for i, x in batch.others if i not in places)
    leaves = batch.treedef.flatten_up_to(batch.unpack())
    arrays = tuple(x for i, x in enumerate(leaves) if i not in dict(others))
    return Packed(arrays, others, batch.treedef)


def _traceable_ints(call: Call) -> list[int]:
    """Returns the places of the batch's ints that the loss does not use as shapes."""

    def traceable(places: list[int]) -> list[int]:
        try:
            call.on(_with_arrays(call.batch, places)).jaxpr()
        except (TypeError, IndexError, ValueError):
            # If the loss fails for another reason, it does so again when it is run.
            half = len(places) // 2
            return traceable(places[:half]) + traceable(places[half:]) if half else []
        return places

    places = [i for i, x in call.batch.others if type(x) is int and abs(x) < 2**31]
    return traceable(places) if places else []


def _fingerprint(call: Call) -> Hashable:
    """Returns a value that is equal for two calls only if they compute the same."""
    jaxpr, constants = jaxprs.unpack(call.jaxpr())
    equations = [x for eqn in jaxpr.eqns for x in (eqn, *jaxprs.nested(eqn))]
    constants += [x.val for e in equations for x in e.invars if isinstance(x, Literal)]
    constants += [
        x for e in equations for x in getattr(e.params.get("jaxpr"), "consts", ())
    ]
    digest, large = hashlib.sha256(str(jaxpr).encode()), []
    for x in constants:
        if isinstance(x, jax.Array) and x.size > _LARGEST_HASHED:
            large.append(_Keyed(id(x), x))
        else:
            digest.update(jaxprs.digest(x))
    return call.loss, jax.tree.structure(call.params), digest.digest(), *large
