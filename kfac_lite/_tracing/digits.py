"""Strided index maps, in mixed radix.

An axis of a rearranged array is a tuple of digits ``(size, stride)``, the most
significant first. Stepping a digit moves `stride` entries in the flattened source; a
stride of zero is a broadcast. Nothing here grows with the size of the array.
Sizes may be symbolic, as under `jax.export`, so they are divided and never ordered.
"""

import math
from collections.abc import Iterable, Sequence

Digit = tuple[int, int]
Axis = tuple[Digit, ...]


def size(axis: Iterable[Digit]) -> int:
    return math.prod(n for n, _ in axis)


def contiguous(shape: Sequence[int]) -> tuple[Axis, ...]:
    """Returns the axes of a row-major array."""
    return tuple(merge([(n, math.prod(shape[i + 1 :]))]) for i, n in enumerate(shape))


def merge(*axes: Iterable[Digit]) -> Axis:
    """Joins axes into one, in the canonical form that has the fewest digits."""
    merged: list[Digit] = []
    for n, stride in (digit for axis in axes for digit in axis):
        if merged and merged[-1][1] == n * stride:
            merged[-1] = (merged[-1][0] * n, stride)
        elif n != 1:
            merged.append((n, stride))
    return tuple(merged)


def regroup(axis: Axis, shape: Sequence[int]) -> tuple[Axis, ...] | None:
    """Splits an axis into `shape`, or returns None if strides cannot express that."""
    left, axes = list(merge(axis)), []
    for want in shape:
        taken = []
        while want != 1:
            n, stride = left.pop(0)
            if want % n != 0:
                if n % want != 0:
                    return None
                left.insert(0, (n // want, stride))
                n, stride = want, stride * (n // want)
            taken.append((n, stride))
            want //= n
        axes.append(tuple(taken))
    return tuple(axes)


def cut(axis: Axis, start: int, count: int, step: int = 1) -> tuple[int, Axis] | None:
    """Slices an axis. Returns the offset that this adds, and the new axis."""
    if not axis:
        return 0, ()
    (_, stride), rest = axis[0], axis[1:]
    inner = size(rest)
    first, within = divmod(start, inner)
    if inner == 1:
        return start * stride, merge([(count, stride * step)])
    if step == 1 and within == 0 and count % inner == 0:
        return first * stride, merge([(count // inner, stride)], rest)
    if within + (count - 1) * step < inner and (part := cut(rest, within, count, step)):
        return first * stride + part[0], part[1]
    return None


def pair(a: Axis, b: Axis) -> list[tuple[int, int, int]] | None:
    """Returns ``(size, stride in a, stride in b)`` over two axes of one size."""
    if not a:
        return []
    n = a[0][0] if b[0][0] % a[0][0] == 0 else b[0][0]
    split_a, split_b = (regroup(axis, (n, size(axis) // n)) for axis in (a, b))
    if not split_a or not split_b or (rest := pair(split_a[1], split_b[1])) is None:
        return None
    return [(n, split_a[0][0][1], split_b[0][0][1]), *rest]
