"""Fits a state of today's format to the blocks that the optimizer has now.

They differ if a release or an option changed a parameter's block or its rule. States
are nested dicts here, and the target holds only shapes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from kfac_lite._blocks import kronecker

Nested = dict[str, Any]

# A gradient that is all noise is this much larger than its average under a momentum of
# 0.85. Guessing a second moment too large only makes the first steps cautious.
_NOISE_OVER_MOMENTUM = 3.5


def fit(target: Nested, state: Nested, moments: Mapping[str, Any]) -> Nested:
    """Returns `state` with the shapes of `target`, keeping all that still applies."""
    if "estimates" not in target:
        parts = "metric", "outcome", "pace"
        stored = {x: state.get(x, {}) for x in parts}
        return state | {x: _kept_or_zeros(target.get(x, {}), stored[x]) for x in parts}
    _check_factors(state["estimates"])
    fitted = state | {
        "estimates": _fit_estimates(target["estimates"], state["estimates"])
    }
    alike = all(
        _shapes(state[part].get(field)) == _shapes(target[part].get(field))
        for part, field in [
            ("cache", "inverses"),
            ("cache", "curvatures"),
            ("estimates", "factors"),
            ("estimates", "eigenbases"),
        ]
    )
    if not alike:
        fitted["cache"] = _kept_or_zeros(target["cache"], None)
    if "usual_activity" in target:
        fitted |= _fit_by_matrix(target, state)
        roots, drifts = state.get("second_moment", {}), state.get("drift", {})
        fitted["second_moment"] = {
            name: roots[name] if name in roots else _guess_root(moments[name])
            for name in target.get("second_moment", {})
        }
        fitted["drift"] = _kept_or_zeros(target.get("drift", {}), None) | drifts
    return fitted


def check_lengths(vectors: Nested, length: int) -> None:
    """Refuses vectors that lack an entry. Where none is needed, they have one."""
    for name, x in vectors.items():
        if np.shape(x) not in ((length,), (max(length, 1),)):
            raise damaged(f"its '{name}' has shape {np.shape(x)}, and not ({length},)")


def damaged(problem: str) -> ValueError:
    return ValueError(
        f"The stored optimizer state is damaged: {problem}. Open an earlier checkpoint,"
        " or keep the parameters and start from a fresh state with `init`."
    )


def _check_factors(estimates: Nested) -> None:
    """Refuses factors that no block could have had."""
    factors = estimates.get("factors", {})
    vectors = "weights", "example_rows", "measured_at", "inverted_from"
    check_lengths({name: estimates[name] for name in vectors}, len(factors))
    for layer, own in factors.items():
        shapes = {name: np.shape(x) for name, x in own.items()}
        counts = {shape[:1] for shape in shapes.values()}
        sound = all(
            len(x) == 2 or (len(x) > 2 and x[-1] == x[-2]) for x in shapes.values()
        )
        if sound and kronecker.BIAS in shapes:
            sound = shapes[kronecker.BIAS][-1] == shapes["A"][-1] + 1
        if not sound or len(counts) > 1 or counts == {(0,)}:
            raise damaged(f"the factors of '{layer}' have the shapes {shapes}")


def matrices(state: Nested) -> list[tuple[str, int]]:
    """Lists what `usual_activity` has an entry for. Adam's leaves have the index -1."""
    layers = [
        (name, member)
        for name, factors in sorted(state["estimates"].get("factors", {}).items())
        for member in range(next(iter(factors.values())).shape[0])
    ]
    return layers + [(name, -1) for name in sorted(state.get("second_moment", {}))]


def _fit_estimates(target: Nested, stored: Nested) -> Nested:
    old_factors, old_bases = stored.get("factors", {}), stored.get("eigenbases", {})
    factors, complete = {}, {}
    for name, shapes in sorted(target.get("factors", {}).items()):
        found = _convert_layer(old_factors.get(name, {}), shapes)
        factors[name] = _kept_or_zeros(shapes, found)
        complete[name] = _shapes(found) == _shapes(shapes)
    bases = target.get("eigenbases", {})
    new_basis = {x for x in bases if _shapes(bases[x]) != _shapes(old_bases.get(x))}
    position = {name: i for i, name in enumerate(sorted(old_factors))}

    def vector(field: str, reset: set[str]) -> np.ndarray:
        # With no weight, a layer's factors are gathered again before they are used.
        values, old = np.zeros(target[field].shape), np.asarray(stored[field])
        for i, name in enumerate(factors):
            if complete[name] and name not in reset:
                values[i] = old[position[name]]
        return values

    return stored | {
        "factors": factors,
        "eigenbases": {
            name: _kept_or_zeros(x, None) if name in new_basis else old_bases[name]
            for name, x in bases.items()
        },
        "weights": vector("weights", set()),
        "example_rows": vector("example_rows", set()),
        "measured_at": vector("measured_at", set()),
        "inverted_from": vector("inverted_from", new_basis),
    }


def _fit_by_matrix(target: Nested, state: Nested) -> Nested:
    """Returns the vectors that have an entry for each of `matrices`."""
    old, new = matrices(state), matrices(target)
    position = {matrix: i for i, matrix in enumerate(old)}

    def fitted(like: Any, stored: Any) -> np.ndarray:
        values, stored = np.zeros(like.shape), np.asarray(stored)
        for i, matrix in enumerate(new[: len(values)]):
            if position.get(matrix, len(stored)) < len(stored):
                values[i] = stored[position[matrix]]
        return values

    # The default rule's own vectors end where Adam's leaves begin.
    names: list[str] = ["quietness", "gradient_size"]
    own = {x: state[x] for x in names if x in target}
    check_lengths(own, sum(member >= 0 for _, member in old))
    check_lengths(state["usual_activity"], len(old))
    own["usual_activity"] = state["usual_activity"]
    return jax.tree.map(fitted, {x: target[x] for x in own}, own)


def _convert_layer(stored: Nested, target: Nested) -> Nested:
    """Returns those of a layer's factors that can be put in the target's form."""
    if _shapes(stored) == _shapes(target):
        return stored
    whole = kronecker.with_bias(jax.tree.map(np.asarray, stored), np)
    found: Nested = {}
    for name in whole.keys() & target.keys():
        factor, shape = whole[name], target[name].shape
        if name == "A" and kronecker.BIAS in target and factor.ndim == 3:
            found |= {"A": factor[:, :-1, :-1], kronecker.BIAS: factor[:, -1]}
        elif len(shape) == 4 and len(factor) == shape[0]:
            found[name] = _kept_of_product([factor], shape)
        elif len(shape) == 2 and factor.ndim == 3:
            found[name] = np.diagonal(factor, axis1=1, axis2=2)
        else:
            found[name] = factor
    # A `FoldedTnt` names each factor after the axes that it joins.
    for name in target.keys() - whole.keys():
        axes = [whole.get(axis) for axis in name.split("_")]
        if all(x is not None and x.ndim < 4 for x in axes):
            found[name] = _kept_of_product(axes, target[name].shape)
    return found


def _kept_of_product(axes: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Returns what a factor of this shape keeps of the Kronecker product of `axes`.

    That product can be far too large to form. It is given the first factor's trace,
    since every factor of a gradient has the same. What `axes` did not keep is zero.
    """
    axes = [*map(_as_blocks, axes)]
    sizes = [x.shape[1] * x.shape[2] for x in axes]
    if len(shape) == 2:
        rows = columns = np.arange(shape[1])
    else:
        rows = np.arange(math.prod(shape[1:-1])).reshape(*shape[1:-1], 1)
        columns = rows.swapaxes(-1, -2)
    size = math.prod(sizes)
    product = (rows < size) & (columns < size)  # The last block may end in zeros.
    places = zip(*(np.unravel_index(x % size, sizes) for x in (rows, columns)))
    for axis, (blocks, (row, column)) in enumerate(zip(axes, places)):
        (piece, i), (other, j) = (np.divmod(x, blocks.shape[2]) for x in (row, column))
        trace = np.trace(blocks, 0, 2, 3, np.float64).sum() if axis else 1
        product = product * (blocks[:, piece, i, j] * (piece == other) / (trace or 1))
    return product


def _as_blocks(factor: np.ndarray) -> np.ndarray:
    """A full factor is one block, and a diagonal has blocks of 1."""
    if factor.ndim == 4:
        return factor
    return factor[:, None] if factor.ndim == 3 else factor[..., None, None]


def _guess_root(momentum: Any) -> np.ndarray:
    """Stands in for a second moment that was not kept, so that no step is too long."""
    momentum = np.abs(np.asarray(momentum)).astype(np.float64)
    rms = np.sqrt(np.mean(momentum**2))
    return _NOISE_OVER_MOMENTUM * np.maximum(momentum, rms)


def _kept_or_zeros(target: Any, stored: Any) -> Any:
    """Returns each stored array that has its target's shape, or else zeros."""
    if isinstance(target, dict):
        return {k: _kept_or_zeros(x, (stored or {}).get(k)) for k, x in target.items()}
    fits = stored is not None and stored.shape == target.shape
    return stored if fits else np.zeros(target.shape)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.shape, {} if tree is None else tree)
