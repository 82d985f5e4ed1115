"""Makes a state a pytree, and one that `optax.tree_map_params` can map leaf by leaf.

That function calls `init` on a tree without leaves, and maps over the result and the
real state together. It expects a state of fixed size, in which whatever is shaped like
a parameter comes as a whole tree of them. Ours has arrays for each layer, and second
moments for only some parameters, so no ordinary result of `init` would match it.

So `init` returns a `template`. Flattening one leaves a request, which the next real
state answers by listing its children in Optax's form. Every other use sees an ordinary
dataclass.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from kfac_lite import _sharding
from kfac_lite._tracing import parameters

_State = TypeVar("_State")
Sharded = tuple[frozenset[Hashable], frozenset[Hashable]]
UNSHARDED: Sharded = frozenset(), frozenset()


@dataclasses.dataclass(unsafe_hash=True)
class _Node:
    """A state's auxiliary data, none of which takes part in comparisons.

    Attributes:
        sharded: As in `State`. It affects only speed.
        slots: In Optax's form, the number of arrays that are not moments.
        rebuild: Maps the children in that form to a state.
    """

    sharded: Sharded = dataclasses.field(compare=False, repr=False)
    slots: int = dataclasses.field(default=0, compare=False, repr=False)
    rebuild: Callable[..., Any] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )


class _Requests(threading.local):
    """The templates that wait for a state. JAX visits the states from last to first."""

    # A template cannot see how many arrays its state has, so it has room for as many as
    # any state that was made in this process.
    slots = 1

    def __init__(self) -> None:
        self.waiting: list[weakref.ref[_Node]] = []


_requests = _Requests()


def is_placeholder(params: Any) -> bool:
    """Whether `params` is an opaque object without leaves, as Optax's stand-in is."""
    container = (
        params is None or hasattr(params, "__len__") or dataclasses.is_dataclass(params)
    )
    return not container and not jax.tree.leaves(params)


def template(kind: type[_State], placeholder: Any) -> _State:
    found = object.__new__(kind)
    vars(found)["_placeholder"] = placeholder
    return found


def noted(state: _State) -> _State:
    _Requests.slots = max(_Requests.slots, len(jax.tree.leaves(children(state))))
    return state


def children(state: Any) -> dict[str, Any]:
    return {name: x for name, x in vars(state).items() if name != "sharded"}


def moments(state: Any) -> Any:
    """Returns the part of a state that is shaped like the parameters."""
    return state.last_update if hasattr(state, "last_update") else state.first_moment[0]


def register(kind: Any) -> None:
    fields = [x.name for x in dataclasses.fields(kind) if x.name != "sharded"]
    keys = [jax.tree_util.GetAttrKey(name) for name in fields]

    def flatten(state: Any) -> tuple[Any, _Node]:
        if (placeholder := vars(state).get("_placeholder")) is not None:
            node = _Node(UNSHARDED, _Requests.slots)
            _requests.waiting.append(weakref.ref(node))
            return (placeholder, placeholder, [0] * node.slots), node
        while _requests.waiting:
            if request := _requests.waiting.pop()():
                return _in_optaxs_form(state, request), request
        return [getattr(state, name) for name in fields], _Node(_sharded(state))

    def flatten_with_keys(state: Any) -> tuple[Any, _Node]:
        found, node = flatten(state)
        return list(zip(keys, found)), node

    def unflatten(node: _Node, found: Any) -> Any:
        return (
            node.rebuild(*found) if node.rebuild else kind(*found, sharded=node.sharded)
        )

    jax.tree_util.register_pytree_with_keys(kind, flatten_with_keys, unflatten, flatten)


def _sharded(state: Any) -> Any:
    # This runs on every call of a jitted step, so one device is told apart at once.
    if isinstance(state.step, jax.core.Tracer):
        return state.sharded
    if isinstance(state.step, jax.Array) and state.step.sharding.num_devices == 1:
        return UNSHARDED
    first = vars(state).get("last_update", vars(state).get("first_moment"))
    seen = map(_sharding.cut_over, (first, state.cache))
    return tuple(old if new is None else new for new, old in zip(seen, state.sharded))


def _in_optaxs_form(state: Any, request: _Node) -> tuple[Any, Any, list[Any]]:
    """Returns two trees like the parameters, and the other arrays in a fixed number.

    What is added to fill them up is a copy of another leaf, and its result is dropped.
    """
    first, rest = moments(state), children(state)
    roots, names = rest.pop("second_moment", {}), parameters.names(first)
    if rest.pop("last_update", None) is None:
        rest["first_moment"] = state.first_moment.weight
    treedef: Any
    leaves, treedef = jax.tree.flatten(first)
    second = (jax.tree.leaves(roots.get(name, x))[0] for name, x in zip(names, leaves))
    arrays, rest_treedef = jax.tree.flatten(rest)

    def rebuild(first: Any, second: Any, slots: list[Any]) -> Any:
        fields = jax.tree.unflatten(rest_treedef, slots[: len(arrays)])
        if "first_moment" not in fields:
            return state._replace(**fields, last_update=first)
        fields["first_moment"] = type(state.first_moment)(first, fields["first_moment"])
        mapped = dict(zip(names, treedef.flatten_up_to(second))) if roots else {}
        return state._replace(**fields, second_moment={x: mapped[x] for x in roots})

    request.rebuild = rebuild
    filler = arrays[:1] * (request.slots - len(arrays))
    return first, treedef.unflatten(second), arrays + filler
