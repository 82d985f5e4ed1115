"""Turns a state of format 1 into one of format 2.

Format 1 stacked the layers that were alike into groups, and kept three things only in
the order of those stacks: the inverses, EKFAC's bases and the usual activity. It named
each group after its first layer and did not list the others, so they are found here.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from kfac_lite._checkpoints.fitting import Nested, check_lengths, matrices


def upgrade(state: Nested, rule: str, moments: Mapping[str, Any]) -> Nested:
    """`moments` has each parameter's by its name, in the order of their leaves."""
    new: Nested = {
        field: state[field]
        for field in ("step", "skipped_steps", "key", "rejected_steps", "first_moment")
        if field in state
    } | {
        "format_version": 2,
        **dict.fromkeys(("overflow", "excess_slope", "excess_curvature"), 0),
        "rule": {rule: {"last_damping": state["last_damping"]}},
        "cache": {"layout": 0},
    }
    if not isinstance(state["estimates"], dict):  # The optimizer had no parameters.
        counts = {"skipped_statistics": 0, "failed_factorizations": 0}
        vectors = dict.fromkeys(("weights", "measured_at", "inverted_from"), ())
        usual = dict.fromkeys(("logarithms", "observations"), ())
        return new | {"usual_activity": usual, "estimates": counts | vectors}

    estimates = dict(state["estimates"])
    stacks = estimates.pop("preconditioners", {})
    groups = _find_groups(estimates.get("factors", {}), stacks, moments)
    estimates["eigenbases"] = {
        name: {part: x[span] for part, x in stacks[group].items()}
        for group, members in groups.items()
        for name, span in members.items()
        if "eigenvalues" in stacks[group]
    }
    new |= {"estimates": estimates, "second_moment": state.get("second_moment", {})}
    if "usual_sizes" in state:
        order = [
            (name, member)
            for members in groups.values()
            for name, span in members.items()
            for member in range(span.stop - span.start)
        ]
        order += [(name, -1) for name in _by_shape(new["second_moment"], moments)]
        check_lengths(state["usual_sizes"], len(order))
        position = {matrix: i for i, matrix in enumerate(order)}
        rows = np.array([position[matrix] for matrix in matrices(new)], int)
        new["usual_activity"] = {
            field: np.asarray(x)[rows] for field, x in state["usual_sizes"].items()
        }
    return new


def _by_shape(names: Mapping[str, Any], moments: Mapping[str, Any]) -> list[str]:
    """Orders Adam's leaves as format 1 did: those of one shape together."""
    alike: dict[tuple[int, ...], list[str]] = {}
    for name in (name for name in moments if name in names):
        alike.setdefault(moments[name].shape, []).append(name)
    return [name for each in alike.values() for name in each]


def _find_groups(
    factors: Nested, stacks: Nested, moments: Mapping[str, Any]
) -> dict[str, dict[str, slice]]:
    """Returns each group's layers in their old order, with their places in it."""
    leaves = {name: i for i, name in enumerate(moments)}

    def parameter(layer: str) -> tuple[str, int]:
        # A parameter that holds several layers names them "kernel[0]" and so on.
        part = None if layer in leaves else re.fullmatch(r"(.*)\[(\d+)\]", layer)
        return (part[1], int(part[2])) if part else (layer, 0)

    def count(arrays: Nested) -> int:
        return len(next(iter(arrays.values())))

    def outline(layer: str) -> Any:
        return {part: (x.shape[1:], x.dtype) for part, x in factors[layer].items()}

    def entries(layer: str) -> float:
        return moments[parameter(layer)[0]].size / count(factors[layer])

    groups: dict[str, dict[str, slice]] = {}
    filled: dict[str, int] = {}
    for layer in sorted(factors, key=lambda x: (leaves[parameter(x)[0]], parameter(x))):
        size, group = count(factors[layer]), layer
        if layer not in stacks:
            # Layers of one shape were in different groups if their steps differed. Then
            # a layer is in the one whose next preconditioner was made from its factors.
            candidates = {
                name: (
                    entries(name) != entries(layer),
                    _mismatch(factors[layer], stacks[name], start),
                )
                for name, start in filled.items()
                if outline(name) == outline(layer)
                and start + size <= count(stacks[name])
            }
            if not candidates:
                raise KeyError(f"a preconditioner for {layer}")
            group = min(candidates, key=candidates.__getitem__)
        start = filled.get(group, 0)
        groups.setdefault(group, {})[layer] = slice(start, start + size)
        filled[group] = start + size
    return groups


def _mismatch(factors: Nested, stack: Nested, index: int) -> float:
    """Returns a number that is lowest for the preconditioner of these very factors."""
    total = 0.0
    for name, stacked in factors.items():
        factor = np.asarray(stacked[0], np.float64)
        inverse = np.asarray(stack[name][index], np.float64)
        inverse = inverse[tuple(map(slice, factor.shape))]
        if "eigenvalues" not in stack:  # An inverse is large where its factor is small.
            overlap = np.sum(factor * inverse)
            total += overlap / (np.linalg.norm(factor) * np.linalg.norm(inverse) or 1)
        elif factor.ndim == 2:  # Eigenvectors make their factor diagonal.
            diagonal = np.sum(inverse * (factor @ inverse), axis=0)
            total -= np.linalg.norm(diagonal) / (np.linalg.norm(factor) or 1)
    return total
