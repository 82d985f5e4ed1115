"""`restore`: finds the optimizers in a stored tree, and fills a fresh tree from it."""

import itertools
from typing import Any, TypeVar

import jax
import numpy as np
from flax import serialization, traverse_util
from jax.tree_util import keystr

from kfac_lite._checkpoints import fitting, format_1, format_2, format_3
from kfac_lite._gauss_newton.state import GaussNewtonState
from kfac_lite._kfac.adaptive import AdaptiveState
from kfac_lite._kfac.state import DefaultState, KfacState
from kfac_lite._tracing import parameters
from kfac_lite._transformation import state as states

_Tree = TypeVar("_Tree")
_Path = tuple[str, ...]
_Flat = dict[_Path, Any]

# By version, what turns a state of that format into one of the next.
_UPGRADES = {1: format_1.upgrade, 2: format_2.upgrade, 3: format_3.upgrade}
_MOMENTS = ("first_moment",), ("last_update",)


def restore(target: _Tree, stored: Any) -> _Tree:
    """Opens optimizer state from any release, on any number of devices.

    `flax.serialization.from_bytes` calls this by itself. With Orbax, read the
    checkpoint into NumPy arrays of the shapes in its metadata, and pass those here.

    A run that this release saved goes on bit for bit. From any other, the moments and
    the factors carry over, and the next step builds the preconditioners again.

    Args:
        target: A fresh state, or any tree that holds one, such as a `TrainState`.
            Shapes are enough.
        stored: That tree as `flax.serialization.msgpack_restore` returns it, or as
            Orbax stored it.

    Returns:
        The stored values, with the structure, types and shardings of `target`.

    Raises:
        ValueError: If the state is from a newer release, is that of another model, or
            was made under another step rule.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import serialization
        >>> from kfac_lite import diagnostics, kfac
        >>> tx, w = kfac(1e-2), jnp.eye(2)
        >>> _, state = tx.update(w, tx.init(w))
        >>> stored = serialization.msgpack_restore(serialization.to_bytes(state))
        >>> int(diagnostics(restore(tx.init(w), stored)).step)
        1
    """
    leaves, treedef = jax.tree.flatten_with_path(target)
    keys = {_path(key): key for key, _ in leaves}
    wanted = {_path(key): leaf for key, leaf in leaves}
    found = {_path(key): leaf for key, leaf in jax.tree.leaves_with_path(stored)}
    values: _Flat = {}
    for root in _states_in(wanted):
        names = _parameter_names(keys, root)
        migrated = _migrate(_below(root, wanted), _below(root, found), names, root)
        values |= {root + path: x for path, x in migrated.items()}
        found = {path: x for path, x in found.items() if path[: len(root)] != root}
    others = {path: x for path, x in wanted.items() if path not in values}
    # Up to format 3, `inject_hyperparams` stored an example batch that is one array.
    for path in found.keys() - others.keys():
        if path[-2:] == ("hyperparams", "example_batch"):
            del found[path]
    values |= _match(others, found)
    return jax.tree.unflatten(
        treedef, [_place(values[k], x) for k, x in wanted.items()]
    )


def _path(key: tuple[Any, ...]) -> _Path:
    return tuple(keystr((part,), simple=True) for part in key)


def _below(root: _Path, flat: _Flat) -> _Flat:
    return {
        path[len(root) :]: x for path, x in flat.items() if path[: len(root)] == root
    }


def _states_in(flat: _Flat) -> list[_Path]:
    """Returns where the tree holds states of this package's optimizers."""
    marks = [path[:-1] if path[-1:] == ("value",) else path for path in flat]
    roots = [path[:-1] for path in marks if path[-1:] == ("format_version",)]
    return [root for root in roots if (*root, "skipped_steps") in marks]


def _parameter_names(keys: dict[_Path, Any], root: _Path) -> list[str]:
    """Returns the names of one state's parameters, in the order of their leaves."""
    paths = [
        key[len(root + field) :]
        for field in _MOMENTS
        for key in _below(root + field, keys).values()
    ]
    return parameters.name_paths(paths)


def _migrate(wanted: _Flat, found: _Flat, names: list[str], root: _Path) -> _Flat:
    """Returns a value for each path of one optimizer's state."""
    # `nnx.Optimizer` keeps each array in a `Variable`, which adds "value" to its path.
    suffix = ("value",) * (("format_version", "value") in wanted)
    wanted, found = _unwrapped(wanted), _unwrapped(found)
    if ("format_version",) not in found:
        raise ValueError(
            f"`target` has a K-FAC state at '{'/'.join(root)}', and `stored` has none "
            "there. Both must be the same kind of tree, with the same Optax wrappers."
        )
    version = found["format_version",]
    states.check_version(version, oldest=1)

    # Under `pmap` or `vmap`, every array has leading axes for the copies of the state.
    axes = np.ndim(wanted["format_version",])
    shapes = {
        path: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype)
        for path, x in wanted.items()
    }
    copies = np.shape(version)
    if not copies:
        result = _migrate_one(shapes, found, names)
    else:
        each = [
            _migrate_one(shapes, {path: x[i] for path, x in found.items()}, names)
            for i in itertools.product(*map(range, copies))
        ]
        result = jax.tree.map(
            lambda *parts: np.stack(parts).reshape(copies + np.shape(parts[0])), *each
        )
    return {path + suffix: result[path] for path in wanted}


def _migrate_one(wanted: _Flat, found: _Flat, names: list[str]) -> _Flat:
    target, state = map(traverse_util.unflatten_dict, (wanted, found))
    (rule,) = target["rule"]
    # Format 1 records no rule. Its fields still tell the two optimizers apart.
    presumed = "auto" if "rejected_steps" in target else rule
    presumed = "adaptive" if "rejected_steps" in state else presumed
    states.check_name(next(iter(state.get("rule", [presumed]))), rule)

    first = int(state["format_version"])
    field = _MOMENTS["rejected_steps" in target]
    wrapped = field == ("first_moment",) and first < 4
    stored_at = (*field, "value") if wrapped else field
    moments = _match(_below(field, wanted), _below(stored_at, found), "parameter ")
    by_name = dict(zip(names, moments.values()))
    try:
        for version in range(first, states.FORMAT_VERSION):
            state = _UPGRADES[version](state, rule, by_name)
        fitted = traverse_util.flatten_dict(fitting.fit(target, state, by_name))
        fitted |= {field + path: x for path, x in moments.items()}
        fitted = {path: fitted[path] for path in wanted}
    except KeyError as error:
        raise fitting.damaged(f"it lacks {error}") from error
    for path, x in fitted.items():
        if (shape := np.shape(x)) != wanted[path].shape:
            name = "/".join(path)
            raise fitting.damaged(
                f"its '{name}' has shape {shape}, and not {wanted[path].shape}"
            )
    return fitted


def _unwrapped(state: _Flat) -> _Flat:
    if ("format_version", "value") not in state:
        return state
    return {path[:-1]: x for path, x in state.items()}


def _match(wanted: _Flat, found: _Flat, kind: str = "") -> _Flat:
    """Returns the stored value for each path, if the two trees are alike."""

    def refuse(path: _Path, problem: str) -> ValueError:
        return ValueError(
            f"Cannot restore {kind}'{'/'.join(path) or 'params'}': {problem}. "
            "`target` must be built for the model and the optimizer that were stored."
        )

    values, left = {}, dict(found)
    for path, x in wanted.items():
        # One of the trees may hold NNX `Variable`s where the other has bare arrays.
        spellings = [path, (*path, "value"), *[path[:-1]] * (path[-1:] == ("value",))]
        stored_at = next((each for each in spellings if each in left), None)
        if stored_at is None:
            if hasattr(x, "shape") or isinstance(x, int | float):
                raise refuse(path, "it was not stored")
            values[path] = x  # An Equinox model's activation function, for example.
            continue
        value = values[path] = left.pop(stored_at)
        if parameters.is_key(x) and not parameters.is_key(value):
            x = jax.eval_shape(jax.random.key_data, x)
        if hasattr(x, "shape") and np.shape(value) != x.shape:
            raise refuse(
                path, f"it has shape {x.shape}, and was stored with {np.shape(value)}"
            )
    for path in left:
        raise refuse(path, "it was stored, and `target` has no place for it")
    return values


def _place(value: Any, like: Any) -> Any:
    """Gives a value the type and the devices of its place in the target."""
    if not hasattr(like, "dtype"):
        return value
    if parameters.is_key(like):
        if not parameters.is_key(value):
            value = jax.random.wrap_key_data(value, impl=jax.random.key_impl(like))
    elif isinstance(value, jax.Array) and not value.is_fully_addressable:
        value = value.astype(like.dtype)
    else:
        value = np.asarray(value, like.dtype)
    sharding = getattr(like, "sharding", None)
    placed = sharding is not None and getattr(like, "committed", True)
    if placed and value.shape == like.shape:
        return jax.device_put(value, sharding)
    # Unlike `jnp.asarray`, this compiles nothing for each new shape.
    return value if isinstance(like, np.ndarray) else jax.device_put(value)


def _to_dict(state: states.State) -> dict[str, Any]:
    return serialization.to_state_dict(state.fields)


for _kind in (KfacState, DefaultState, AdaptiveState, GaussNewtonState):
    serialization.register_serialization_state(_kind, _to_dict, restore)
